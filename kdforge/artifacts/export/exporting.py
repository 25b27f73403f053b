"""Exports a student, and keeps the file only if it agrees with the student on real samples."""

import copy
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kdforge.api.models import Student
from kdforge.api.outputs import Outputs
from kdforge.artifacts.export.exported import Exported, open_onnx, open_own_pt2
from kdforge.artifacts.export.formats import Inputs, quantise, write_onnx, write_pt2
from kdforge.artifacts.record import FORMAT
from kdforge.artifacts.trained import remember
from kdforge.data.loader import Loader
from kdforge.data.order import in_chunks
from kdforge.engine.cost import latency_ms
from kdforge.engine.scores import Scores, paired_difference, shown
from kdforge.recipe.options import plain
from kdforge.recipe.schema import Export
from kdforge.runtime.errors import RunError
from kdforge.runtime.extras import require
from kdforge.runtime.files import replacing

if TYPE_CHECKING:
    from kdforge.engine.plan import Job

_CPU = torch.device("cpu")
_MOST_CHECKED, _BATCH, _CALIBRATION_BATCHES = 5000, 32, 32
_FLOAT_ERROR, _INT8_ERROR = 1e-3, 0.25  # of the outputs, relative; the second only where nothing can be scored


@dataclass(frozen=True)
class _Answers:
    outputs: dict[str, Tensor]
    scores: np.ndarray | None


def check_export(job: Job, settings: Export) -> None:
    if settings.format == "onnx":
        for module in ("onnxscript", "onnxruntime"):
            require(module, "export", key="format")
    job.task.exported_inputs(job.student.input_form, job.sample(job.student, _CPU))


def export_student(job: Job, settings: Export, target: Path) -> list[dict[str, Any]]:
    """Write `target`. Returns the figures of each file that was made: an int8 one follows its float one."""
    check_export(job, settings)
    student = copy.deepcopy(job.student).cpu().eval()  # a GPU's convolutions are less exact than the check
    trained = (student.origin and student.origin.trained) or job.inherited
    about, rows = _about(job, student, settings.embedding), []
    about["trained"] = remember(trained)
    reference = _answers(job, student, about["outputs"], "Running the student")
    with tempfile.TemporaryDirectory(prefix="kdforge-") as scratch:
        job.console.note(f"Exporting to {settings.format}")
        files = _write(job, student, settings, about, Path(scratch), _CALIBRATION_BATCHES)
        for kind, file in files.items():
            exported = open_own_pt2(file, about, job.task) if kind == "pt2" else open_onnx(file, job.task)[0]
            answers = _answers(job, exported, about["outputs"], f"Checking {kind}")
            if not (student.quantised and kind == "onnx"):  # which doesn't round, and is only a step on the way
                _refuse_disagreement(job, reference, answers, settings, student.quantised or kind == "onnx int8")
            score = float(answers.scores.mean()) if job.may_score and answers.scores is not None else None
            rows.append(
                {"kind": kind, "bytes": file.stat().st_size, "latency_ms": _latency(job, exported), "score": score}
            )
        with replacing(target) as draft:
            shutil.copyfile(file, draft)
    return [row | {"samples": len(next(iter(reference.outputs.values())))} for row in rows]


def runtime_ms(job: Job, student: Student, int8: bool) -> float:
    """One sample's latency in onnxruntime."""
    settings, about = Export(int8=int8), _about(job, student, embedding=False)
    check_export(job, settings)
    with tempfile.TemporaryDirectory(prefix="kdforge-") as scratch:
        *_, file = _write(job, student, settings, about, Path(scratch), calibration_batches=1).values()
        return _latency(job, open_onnx(file, job.task)[0])


def _about(job: Job, student: Student, embedding: bool) -> dict[str, Any]:
    with torch.no_grad():
        given = student.eval()(job.sample(student, next(student.parameters()).device), job.task.predicts_from)
    outputs = [name for name in job.task.predicts_from if given.get(name) is not None]
    return {
        "kdforge_format": FORMAT,
        "task": job.recipe.task.use,
        "classes": job.data.classes,
        "facts": dict(job.data.facts),
        "preprocessing": plain(student.input_form),
        "outputs": outputs + ["embedding"] * (embedding or not outputs),
        "parameters": student.parameter_count(),
    }


def _write(
    job: Job, student: Student, settings: Export, about: dict[str, Any], folder: Path, calibration_batches: int
) -> dict[str, Path]:
    module, example = student.exportable(about["outputs"]), _fed(job, job.sample(student, _CPU))
    files: dict[str, Path] = {settings.format: folder / f"float.{settings.format}"}
    if settings.format == "pt2":
        write_pt2(module, example, job.task.free_axes, about, files["pt2"])
        return files
    ranges = write_onnx(module, example, job.task.free_axes, about["outputs"], about, files["onnx"])
    if settings.int8 or student.quantised:
        files["onnx int8"] = folder / "int8.onnx"
        batches = (_fed(job, inputs) for inputs in job.sample_batches(calibration_batches, _CPU))
        quantise(
            files["onnx"], files["onnx int8"], batches, ranges, job.task.int8_operators, dict(module.named_buffers())
        )
    return files


def _fed(job: Job, inputs: Any) -> Inputs:
    return job.task.exported_inputs(job.student.input_form, inputs)


def _latency(job: Job, exported: Exported) -> float:
    fed = _fed(job, job.sample(job.student, _CPU))
    return latency_ms(lambda: exported.run(fed), seconds=1, most_timings=1000)


def _answers(job: Job, model: Student, wanted: list[str], title: str) -> _Answers:
    """On validation samples, the first of them alone, which shows that the batch is free."""
    split, scores = job.data.val, Scores(job.task)
    rows, loader = np.arange(0, len(split), -(-len(split) // _MOST_CHECKED)), Loader(split, _CPU, workers=0)
    kept: dict[str, list[Tensor]] = {name: [] for name in wanted}
    with torch.no_grad(), job.console.progress(title, len(rows)) as meter:
        for chunk in (rows[:1], *in_chunks(rows[1:], _BATCH)):
            outputs = model(loader.load_one(chunk, [model.input_form])[0], wanted)
            scores.update(outputs, Outputs(), split.batch_targets(chunk, 0))
            for name in wanted:
                kept[name].append(outputs.get(name))
            meter.advance(len(chunk))
    return _Answers({name: torch.cat(parts) for name, parts in kept.items()}, scores.of("student"))


def _refuse_disagreement(job: Job, student: _Answers, file: _Answers, settings: Export, rounds: bool) -> None:
    task = job.task
    if rounds and student.scores is not None and file.scores is not None and len(file.scores) > 1:
        change = paired_difference(file.scores, student.scores)
        if change.high < 0 and -change.mean * task.score_scale > settings.max_drop:
            raise RunError(
                f"in int8, {task.score} falls from {shown(task, student.scores.mean())} to "
                f"{shown(task, file.scores.mean())}, so no file was written. Train a last stage with the `quantize` "
                f"transform, or allow more than {settings.max_drop:g} with --max-drop."
            )
        return
    for name, expected in student.outputs.items():
        error = float((file.outputs[name] - expected).norm() / expected.norm().clamp(min=1e-12))
        if not error <= (_INT8_ERROR if rounds else _FLOAT_ERROR):
            raise RunError(f"the exported {name} differ from the student's by {error:.2%}, so no file was written.")
