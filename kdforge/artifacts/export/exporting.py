"""Exports a student, and keeps the file only if it agrees with the student on real samples."""

import copy
import shutil
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge.api.data import Dataset, Split
from kdforge.api.hashes import SampleHashes
from kdforge.api.models import Student
from kdforge.api.outputs import Outputs
from kdforge.api.task import Task
from kdforge.artifacts.export.exported import Exported, open_onnx, open_own_pt2
from kdforge.artifacts.export.formats import Inputs, quantise, write_onnx, write_pt2
from kdforge.artifacts.trained import remember
from kdforge.data.loader import Loader, first_sample, sample_batches
from kdforge.data.order import in_chunks
from kdforge.engine.cost import latency_ms
from kdforge.engine.scores import Scores, paired_difference, shown
from kdforge.recipe.options import plain
from kdforge.recipe.schema import Export
from kdforge.runtime.console import Console
from kdforge.runtime.errors import RunError, UserError
from kdforge.runtime.extras import require
from kdforge.runtime.files import replacing
from kdforge.runtime.records import FORMAT

_CPU = torch.device("cpu")
CALIBRATION_BATCHES, MOST_CHECKED = 32, 5000
_BATCH, _SIZED = 32, 65
_MOST_ONNX_BYTES = 2**31  # protobuf's limit
_FLOAT_ERROR, _INT8_ERROR = 1e-3, 0.25  # of the outputs, relative; the second only where nothing can be scored


@dataclass(frozen=True)
class _Answers:
    outputs: dict[str, Tensor]
    scores: np.ndarray | None


@dataclass(frozen=True)
class Exporter:
    """A file is checked on `data.val`, and an int8 one takes its ranges from `calibration`."""

    task_name: str
    task: Task
    data: Dataset
    calibration: Split
    console: Console

    def check(self, student: Student, settings: Export) -> None:
        if settings.format == "onnx":
            for module in ("onnxscript", "onnxruntime"):
                require(module, "export", key="format")
            if sum(tensor.nbytes for tensor in student.state_dict().values()) > _MOST_ONNX_BYTES:
                raise UserError('the student is larger than the 2 GB that one ONNX file holds. Take "pt2".', "format")
        self._example(student)

    def export(
        self, student: Student, settings: Export, target: Path, trained: SampleHashes | None
    ) -> list[dict[str, Any]]:
        """Write `target`. Returns the figures of each file that was made: an int8 one follows its float one."""
        self.check(student, settings)
        student = copy.deepcopy(student).cpu().eval()  # a GPU's convolutions are less exact than the check
        about, rows = self._about(student, settings.embedding), []
        about["trained"] = remember(trained)
        reference = self._answers(student, about["outputs"], "Running the student")
        with tempfile.TemporaryDirectory(prefix="kdforge-") as scratch:
            self.console.note(f"Exporting to {settings.format}")
            for kind, file in self._write(student, settings, about, Path(scratch), CALIBRATION_BATCHES).items():
                if kind == "pt2":
                    exported = open_own_pt2(file, about, self.task)
                else:
                    exported = open_onnx(file, self.task, settings.threads)[0]
                answers = self._answers(exported, about["outputs"], f"Checking {kind}")
                if not (student.quantised and kind == "onnx"):  # which doesn't round, and is only a step on the way
                    self._refuse_disagreement(reference, answers, settings, student.quantised or kind == "onnx int8")
                score = None if answers.scores is None else float(self.task.aggregate(answers.scores))
                size, latency = file.stat().st_size, self.latency(exported)
                rows.append({"kind": kind, "bytes": size, "latency_ms": latency, "score": score})
            with replacing(target) as draft:
                shutil.copyfile(file, draft)
        return [row | {"samples": len(next(iter(reference.outputs.values())))} for row in rows]

    def runtime_ms(self, student: Student, int8: bool) -> float:
        """One sample's latency in onnxruntime."""
        return self.latency(self.tried(student, Export(int8=int8))[0])

    def tried(self, student: Student, settings: Export, calibration_batches: int = 1) -> tuple[Exported, int]:
        """The ONNX file, opened but neither checked nor kept, and its bytes."""
        self.check(student, settings)
        about = self._about(student, embedding=False)
        with tempfile.TemporaryDirectory(prefix="kdforge-") as scratch:
            *_, file = self._write(student, settings, about, Path(scratch), calibration_batches).values()
            return open_onnx(file, self.task, settings.threads)[0], file.stat().st_size

    def _about(self, student: Student, embedding: bool) -> dict[str, Any]:
        sample = first_sample(self.data.val, student.input_form, next(student.parameters()).device)
        with torch.no_grad():
            given = student.eval()(sample, self.task.predicts_from)
        outputs = [name for name in self.task.predicts_from if given.get(name) is not None]
        return {
            "kdforge_format": FORMAT,
            "task": self.task_name,
            "classes": self.data.classes,
            "facts": dict(self.data.facts),
            "preprocessing": plain(student.input_form),
            "outputs": outputs + ["embedding"] * (embedding or not outputs),
            "parameters": student.parameter_count(),
        }

    def _write(
        self, student: Student, settings: Export, about: dict[str, Any], folder: Path, calibration_batches: int
    ) -> dict[str, Path]:
        task, module, example = self.task, student.exportable(about["outputs"]), self._example(student)
        files: dict[str, Path] = {settings.format: folder / f"float.{settings.format}"}
        if settings.format == "pt2":
            write_pt2(module, example, task.free_axes, about, files["pt2"])
            return files
        ranges = write_onnx(module, example, task.free_axes, about["outputs"], about, files["onnx"])
        if settings.int8 or student.quantised:
            files["onnx int8"], spec = folder / "int8.onnx", student.input_form
            batches = sample_batches(self.calibration, spec, calibration_batches, _CPU)
            fed = (task.exported_inputs(spec, inputs) for inputs in batches)
            quantise(files["onnx"], files["onnx int8"], fed, ranges, task.int8_operators, dict(module.named_buffers()))
        return files

    def _example(self, student: Student) -> Inputs:
        return self.task.exported_inputs(student.input_form, first_sample(self.data.val, student.input_form, _CPU))

    def latency(self, exported: Exported) -> float:
        example = self._typical(exported)
        return latency_ms(lambda: exported.run(example), seconds=1, most_timings=1000)

    def _typical(self, student: Student) -> Inputs:
        """Where samples differ in size, as texts do, one of the median size."""
        split, spec = self.calibration.unmixed(), student.input_form
        rows = np.random.default_rng(0).permutation(len(split))[: _SIZED if len(self.task.free_axes) > 1 else 0]
        loader = Loader(split, _CPU, workers=0)
        examples = [self.task.exported_inputs(spec, loader.load_one(row, [spec])[0]) for row in in_chunks(rows, 1)]
        sizes = [sum(part.numel() for part in example.values()) for example in examples]
        return examples[sizes.index(statistics.median_low(sizes))] if len(set(sizes)) > 1 else self._example(student)

    def _answers(self, model: Student, wanted: list[str], title: str) -> _Answers:
        """On validation samples, the first of them alone, which shows that the batch is free."""
        split, scores = self.data.val, Scores(self.task)
        rows, loader = np.arange(0, len(split), -(-len(split) // MOST_CHECKED)), Loader(split, _CPU, workers=0)
        kept: dict[str, list[Tensor]] = {name: [] for name in wanted}
        with torch.no_grad(), self.console.progress(title, len(rows)) as meter:
            for chunk in (rows[:1], *in_chunks(rows[1:], _BATCH)):
                outputs = model(loader.load_one(chunk, [model.input_form])[0], wanted)
                scores.update(outputs, Outputs(), split.batch_targets(chunk, 0))
                for name in wanted:
                    kept[name].append(outputs.get(name))
                meter.advance(len(chunk))
        return _Answers({name: torch.cat(parts) for name, parts in kept.items()}, scores.of("student"))

    def _refuse_disagreement(self, student: _Answers, file: _Answers, settings: Export, rounds: bool) -> None:
        task = self.task
        if rounds and student.scores is not None and file.scores is not None and len(file.scores) > 1:
            change = paired_difference(task, [file.scores], [student.scores])
            if change.high < 0 and -change.mean * task.score_scale > settings.max_drop:
                before, after = (shown(task, task.aggregate(each)) for each in (student.scores, file.scores))
                raise RunError(
                    f"in int8, {task.score} falls from {before} to {after}, so no file was written. Train a last "
                    f"stage with the `quantize` transform, or allow more than {settings.max_drop:g} with --max-drop."
                )
            return
        for name, expected in student.outputs.items():
            error = float((file.outputs[name] - expected).norm() / expected.norm().clamp(min=1e-12))
            if not error <= (_INT8_ERROR if rounds else _FLOAT_ERROR):
                fault = f"the exported {name} differ from the student's by {error:.2%}"
                raise RunError(f"{fault}, so no file was written.")
