"""The keys that the core itself reads, and a recipe once it is resolved."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kdforge.recipe.options import options_of, plain
from kdforge.runtime.errors import under
from kdforge.user_code.sources import Code

Share = Annotated[float, Field(ge=0, lt=1)]
Table = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Head:
    """The keys above a recipe's first table."""

    seed: Annotated[NonNegativeInt, "of the order of batches and the first weights"] = 0
    plugins: Annotated[tuple[Path, ...], "Python files with hooks"] = ()
    calibrate: Annotated[bool, "fit the student's confidence on half of the validation set"] = False
    report: Annotated[bool, "write `report.html`"] = True
    report_samples: Annotated[bool, "let the report show some validation samples"] = True
    trained_before: Annotated[tuple[Path, ...], "other runs whose training samples are not to be scored on"] = ()
    trackers: Annotated[tuple[str, ...], 'Accelerate\'s trackers to log to, such as "tensorboard" or "wandb"'] = ()
    tuning: Annotated[
        float | None, Field(gt=0, lt=1), "score on this share of the training samples, and not on the validation set"
    ] = None
    most_samples: Annotated[int | None, Field(ge=2), "train on at most this many samples, labelled ones first"] = None


@dataclass(frozen=True, kw_only=True)
class Train:
    """How a stage trains."""

    epochs: Annotated[int, Field(ge=0, le=1_000_000), "passes over the training samples; 0: save it as it starts"] = 10
    max_steps: Annotated[PositiveInt | None, "end after this many steps, with the schedule fitted to them"] = None
    batch_size: Annotated[int, Field(ge=2), "the batch that every loss sees, whatever the hardware"] = 64
    labelled_share: Annotated[
        float | None, Field(gt=0, lt=1), "the least share of each batch that is labelled; unset: as it falls"
    ] = None
    micro_batch: Annotated[PositiveInt | None, "most samples that a process holds activations for"] = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: Annotated[PositiveFloat, "peak learning rate"] = 1e-3
    backbone_lr: Annotated[PositiveFloat | None, "peak rate for all but the heads; unset: `lr`"] = None
    weight_decay: Annotated[NonNegativeFloat | None, "unset: 0.05 for AdamW, 5e-4 for SGD"] = None
    momentum: Annotated[Share, "SGD's momentum, or AdamW's first beta"] = 0.9
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    warmup_epochs: Annotated[NonNegativeFloat | None, "linear warm-up; unset: 5% of the epochs"] = None
    milestones: Annotated[tuple[PositiveFloat, ...], "epochs after which the `step` schedule cuts the rate"] = ()
    gamma: Annotated[PositiveFloat, "the factor of each cut"] = 0.1
    clip: Annotated[PositiveFloat | None, "largest gradient norm; unset: no clipping"] = None
    freeze: Annotated[tuple[str, ...], 'parts of the student to hold still: "backbone", or module paths'] = ()
    ema: Annotated[Share | None, "decay of an average of the weights, which is evaluated and saved"] = None
    select: Annotated[str | None, "keep the epoch that is best on this metric, on withheld samples"] = None
    patience: Annotated[PositiveInt | None, "end after this many epochs with no better `select`"] = None
    eval_every: Annotated[PositiveInt, "epochs between evaluations"] = 1
    log_every: Annotated[PositiveInt, "steps between rows of `metrics.jsonl`"] = 50
    checkpoint_seconds: Annotated[NonNegativeFloat, "longest time between checkpoints"] = 600.0
    compile: Annotated[bool, "compile the student with `torch.compile`"] = False
    cuda_graphs: Annotated[bool | Literal["auto"], "replay steps on a GPU; `auto`: if every part allows it"] = False
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], "`auto`: reduced only where native"] = "auto"
    workers: Annotated[int | None, Field(ge=0, le=256), "loader processes; unset: none on a CPU, up to 8 a GPU"] = None


@dataclass(frozen=True, kw_only=True)
class Views:
    """The core's key in `[augment]`; the data set owns the others."""

    views: Annotated[PositiveInt | None, "distinct views of each sample; unset: a new one every epoch"] = None


@dataclass(frozen=True, kw_only=True)
class Teaching:
    """The core's keys in `[teacher]`."""

    cache: Annotated[bool | None, "store the outputs; unset: only when `augment.views` is set"] = None
    cache_gb: Annotated[PositiveFloat, "most that one run stores; past it the teacher runs live"] = 20.0
    audition: Annotated[
        NonNegativeInt, "steps of a short run of the student alone, to check that the teacher is better"
    ] = 0


@dataclass(frozen=True, kw_only=True)
class Export:
    """The file that a run ends with. `kdforge export` takes the same."""

    format: Annotated[str, "`onnx`, `pt2`, `executorch`, or a plugin's"] = "onnx"
    int8: Annotated[bool, "quantise it; an ONNX file of a student that trained quantised always is"] = False
    embedding: Annotated[bool, "add the embedding as an output"] = False
    raw: Annotated[bool, "prepare the samples inside the file, so that it takes plain bytes"] = False
    max_drop: Annotated[NonNegativeFloat, "the points that int8 may lose before the file is refused"] = 3.0
    threads: Annotated[int | None, Field(ge=1, le=1024), "to time an ONNX file with; unset: as many as torch has"] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class Ramp:
    """A number that moves linearly from `start` to `end` between two epochs, by default over the whole stage."""

    start: float
    end: float
    epochs: tuple[NonNegativeFloat, NonNegativeFloat] | None = None

    def at(self, epoch: float, stage_epochs: int) -> float:
        first, last = self.epochs or (0, stage_epochs)
        if epoch >= last:
            return self.end
        return self.start if epoch <= first else self.start + (self.end - self.start) * (epoch - first) / (last - first)


@dataclass(frozen=True, kw_only=True)
class UpTo:
    """A weight that the audition may withdraw."""

    up_to: NonNegativeFloat


@dataclass(frozen=True)
class Part:
    """A plugin's factory with its validated options. An option typed `list[Part]` holds parts of the same kind."""

    key: str
    use: str
    factory: Callable[..., Any]
    options: dict[str, Any]

    def build(self, *context: object) -> Any:
        """Call the factory, with as much of the context as it takes."""
        taken = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in inspect.signature(self.factory).parameters.values())
        with under(self.key):
            return self.factory(*context[:taken], **self.options)

    def factories(self) -> list[Callable[..., Any]]:
        """Its own, and those of the parts inside it."""
        inner = (item for value in self.options.values() if isinstance(value, list) for item in value)
        return [self.factory, *(factory for item in inner if isinstance(item, Part) for factory in item.factories())]

    def to_table(self) -> Table:
        def nested(value: Any) -> Any:
            is_parts = isinstance(value, list) and any(isinstance(item, Part) for item in value)
            return [part.to_table() for part in value] if is_parts else value

        return plain({"use": self.use} | {name: nested(value) for name, value in self.options.items()})


@dataclass(frozen=True)
class Term:
    """One loss in the objective. A ramped option's value in `part` is its ramp's start."""

    name: str
    part: Part
    weight: float | Ramp | UpTo | Literal["auto"]
    ramps: dict[str, Ramp] = field(default_factory=dict)

    @property
    def is_optional(self) -> bool:
        """Whether the recipe leaves it to the audition to keep this term or not."""
        return self.weight == "auto" or isinstance(self.weight, UpTo)

    def to_table(self) -> Table:
        return self.part.to_table() | plain({"weight": self.weight, **self.ramps})


@dataclass(frozen=True)
class Stage:
    train: Train
    terms: list[Term]
    transforms: dict[str, Part] = field(default_factory=dict)

    def to_table(self) -> Table:
        table = {"train": plain(self.train), "loss": {term.name: term.to_table() for term in self.terms}}
        transforms = {name: part.to_table() for name, part in self.transforms.items()}
        return table | ({"transform": transforms} if transforms else {})


@dataclass(frozen=True)
class Recipe:
    source: str
    seed: int
    plugins: tuple[Path, ...]
    calibrate: bool
    report: bool
    report_samples: bool
    trained_before: tuple[Path, ...]
    trackers: tuple[str, ...]
    tuning: float | None
    most_samples: int | None
    task: Part
    data: Part
    views: int | None
    teacher: Part | None
    teaching: Teaching
    student: Part
    stages: list[Stage]
    evaluators: dict[str, Part]
    export: Export | None
    plugin_code: list[Code]

    def parts(self) -> list[Part]:
        """All that decide what a run learns."""
        stages = ([*(term.part for term in stage.terms), *stage.transforms.values()] for stage in self.stages)
        every = [self.task, self.data, self.teacher, self.student, *(part for stage in stages for part in stage)]
        return [part for part in every if part]

    def training_only(self, stage: Stage) -> Recipe:
        """For a run inside another, which has this one stage and shows nothing but its progress."""
        return replace(self, stages=[stage], evaluators={}, report=False, trackers=(), calibrate=False)

    def to_table(self) -> Table:
        """The recipe with every default and absolute paths, which resolves to itself."""
        data = self.data.to_table()
        table = plain({key: getattr(self, key) for key in options_of(Head)})
        table |= {"data": data, "augment": plain({"views": self.views}) | data.pop("augment", {})}
        if self.teacher:
            table["teacher"] = self.teacher.to_table() | plain(self.teaching)
        if self.student:  # a recipe for scoring has none
            table["student"] = self.student.to_table()
        stages = [stage.to_table() for stage in self.stages]
        table |= stages[0] if len(stages) == 1 and not self.stages[0].transforms else {"stage": stages}
        table |= {"export": plain(self.export)} if self.export else {}
        return table | {"evaluator": {name: part.to_table() for name, part in self.evaluators.items()}}
