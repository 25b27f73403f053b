"""Exports a student, and keeps the file only if it agrees with the student on real samples."""

import copy
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdforge.api.data import Dataset, Split
from kdforge.api.formats import Format, Graph, Inputs
from kdforge.api.hashes import SampleHashes
from kdforge.api.models import Student
from kdforge.api.outputs import Outputs
from kdforge.api.task import Task
from kdforge.artifacts.export.exported import Exported, fed_to_a_file, format_named
from kdforge.artifacts.student import facts_of
from kdforge.artifacts.trained import remember
from kdforge.data.loader import Loader, first_sample, sample_batches
from kdforge.data.order import in_chunks
from kdforge.engine.cost import latency_ms
from kdforge.engine.scores import Scores, paired_difference, shown
from kdforge.recipe.options import plain
from kdforge.recipe.schema import Export
from kdforge.runtime.console import Console
from kdforge.runtime.errors import RunError, UserError
from kdforge.runtime.files import replacing
from kdforge.runtime.records import FORMAT

_CPU = torch.device("cpu")
CALIBRATION_BATCHES, MOST_CHECKED = 32, 5000
_BATCH, _SIZED = 32, 65
_FLOAT_ERROR, _INT8_ERROR = 1e-3, 0.25  # of the outputs, relative; the second only where nothing can be scored
_RAW_ERROR = 0.03  # two ways of preparing a sample round apart here and there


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
    plugins: Sequence[Path] = ()

    def check(self, student: Student, settings: Export) -> Format:
        format = format_named(settings.format, self.plugins)
        if settings.int8 and not format.has_int8:
            raise UserError(f"the {settings.format} format has none.", "int8")
        format.check(student)
        self._example(self._spec(student, settings))
        return format

    def export(
        self, student: Student, settings: Export, target: Path, trained: SampleHashes | None
    ) -> list[dict[str, Any]]:
        """Write `target`. Returns the figures of each file that was made: an int8 one follows its float one."""
        format = self.check(student, settings)
        student = copy.deepcopy(student).cpu().eval()  # a GPU's convolutions are less exact than the check
        about, rows = self._about(student, settings), []
        about["trained"] = remember(trained)
        reference = self._answers(student, about["outputs"], "Running the student")
        with tempfile.TemporaryDirectory(prefix="kdforge-") as scratch:
            self.console.note(f"Exporting to {settings.format}")
            files = self._write(student, settings, format, about, Path(scratch), CALIBRATION_BATCHES)
            for kind, file in zip((settings.format, f"{settings.format} int8"), files, strict=False):
                exported = Exported(file, format, self.task, settings.threads)
                answers = self._answers(exported, about["outputs"], f"Checking {kind}")
                if file == files[-1] or not student.quantised:  # whose float file doesn't round, and is only a step
                    self._refuse_disagreement(reference, answers, settings, student.quantised or file != files[0])
                score = None if answers.scores is None else float(self.task.aggregate(answers.scores))
                figures = {"bytes": file.stat().st_size, "latency_ms": self.latency(exported), "score": score}
                rows.append({"kind": kind, **figures, "error": max(_errors(reference, answers).values())})
            with replacing(target) as draft:
                shutil.copyfile(file, draft)
        return [row | {"samples": len(next(iter(reference.outputs.values())))} for row in rows]

    def runtime_ms(self, student: Student, int8: bool) -> float:
        """One sample's latency in onnxruntime."""
        return self.latency(self.tried(student, Export(int8=int8))[0])

    def tried(self, student: Student, settings: Export, calibration_batches: int = 1) -> tuple[Exported, int]:
        """The file, opened but neither checked nor kept, and its bytes."""
        format, about = self.check(student, settings), self._about(student, settings)
        with tempfile.TemporaryDirectory(prefix="kdforge-") as scratch:
            *_, file = self._write(student, settings, format, about, Path(scratch), calibration_batches)
            return Exported(file, format, self.task, settings.threads), file.stat().st_size

    def _about(self, student: Student, settings: Export) -> dict[str, Any]:
        sample = first_sample(self.data.val, student.input_form, next(student.parameters()).device)
        with torch.no_grad():
            given = student.eval()(sample, self.task.predicts_from)
        outputs = [name for name in self.task.predicts_from if given.get(name) is not None]
        return {
            "kdforge_format": FORMAT,
            "task": self.task_name,
            "classes": self.data.classes,
            "facts": {**self.data.facts, **facts_of(student)},
            "preprocessing": plain(student.input_form),
            "outputs": list(dict.fromkeys(outputs + ["embedding"] * (settings.embedding or not outputs))),
            "raw": settings.raw,
            "parameters": student.parameter_count(),
        }

    def _write(
        self, student: Student, settings: Export, format: Format, about: dict[str, Any], folder: Path, batches: int
    ) -> list[Path]:
        """The float file, and then the int8 one if there is to be one."""
        task, spec, module = self.task, self._spec(student, settings), student.exportable(about["outputs"])
        free_axes = task.free_axes
        if settings.raw:
            preparation, free_axes = task.preparation(student.input_form)
            module = nn.Sequential(preparation, module).eval()
        graph = Graph(
            module, self._example(spec), free_axes, task.largest_sizes(spec), about["outputs"], about, settings.raw
        )
        files = [folder / f"float{format.suffix}"]
        format.write(graph, files[0])
        if is_int8(student, settings, format):
            files.append(folder / f"int8{format.suffix}")
            samples = sample_batches(self.calibration, spec, batches, _CPU)
            fed = (each for inputs in samples for each in fed_to_a_file(task, spec, inputs, not format.takes_batches))
            format.quantise(graph, files[0], files[1], fed, task.int8_operators)
        return files

    def _spec(self, student: Student, settings: Export) -> Any:
        return self.task.raw_form(student.input_form) if settings.raw else student.input_form

    def _example(self, spec: Any) -> Inputs:
        return fed_to_a_file(self.task, spec, first_sample(self.data.val, spec, _CPU))[0]

    def latency(self, exported: Exported) -> float:
        example = self._typical(exported)
        return latency_ms(lambda: exported.run(example), seconds=1, most_timings=1000)

    def _typical(self, student: Exported) -> Inputs:
        """Where samples differ in size, as texts do, one of the median size."""
        split, spec = self.calibration.unmixed(), student.input_form
        varies = len(self.task.free_axes) > 1 or student.about.get("raw")
        rows = np.random.default_rng(0).permutation(len(split))[: _SIZED if varies else 0]
        loader = Loader(split, _CPU, workers=0)
        examples = [fed_to_a_file(self.task, spec, loader.load_one(row, [spec])[0])[0] for row in in_chunks(rows, 1)]
        sizes = [sum(part.numel() for part in example.values()) for example in examples]
        return examples[sizes.index(statistics.median_low(sizes))] if len(set(sizes)) > 1 else self._example(spec)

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
        for name, error in _errors(student, file).items():
            if not error <= (_INT8_ERROR if rounds else _RAW_ERROR if settings.raw else _FLOAT_ERROR):
                fault = f"the exported {name} differ from the student's by {error:.2%}"
                raise RunError(f"{fault}, so no file was written.")


def is_int8(student: Student, settings: Export, format: Format) -> bool:
    return format.has_int8 and (settings.int8 or student.quantised)


def _errors(student: _Answers, file: _Answers) -> dict[str, float]:
    """Of each output, relative to its size."""
    return {
        name: float((file.outputs[name] - expected).norm() / expected.norm().clamp(min=1e-12))
        for name, expected in student.outputs.items()
    }
