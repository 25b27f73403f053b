"""What a data set gives the core."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from kdforge.api.hashes import SampleHashes
from kdforge.api.outputs import Targets
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import digest
from kdforge.runtime.records import FORMAT

Facts = Mapping[str, Any]


@dataclass(frozen=True)
class DataContext:
    """`scored_classes` is set when a finished run is scored: number the labels by it, and only `val` is needed.

    scoring_everything: the data is not the run's own, so nothing in it needs to be held out.
    scored_split: the split that `val` should be, if the user named one: "train", "val", "test" or "all".
    scored_facts: the `facts` that the scored student was saved with.
    trained: samples that a model has already trained on. A holdout should take others; the core drops any from `val`.
    format: that of the run when it began, whose samples must be read, split and augmented as they were then.
    only_examples: nothing has to be scored, so data that is out of reach may stand in with a `val` of "noise".
    """

    console: Console
    scored_classes: list[str] | None = None
    scoring_everything: bool = False
    scored_split: str = ""
    scored_facts: Facts | None = None
    trained: SampleHashes | None = None
    format: int = FORMAT
    only_examples: bool = False


class Split(ABC):
    """Samples in a fixed order. What a model sees of one depends on its row and the view number alone."""

    labelled: np.ndarray
    """For each row, whether it has a label, or a `truth`."""

    fingerprint: str
    """Changes whenever `inputs` or `truth` would."""

    form_type: ClassVar[type] = object
    """What a model's `input_form` must be for `inputs` to serve it."""

    sampling_weights: np.ndarray | None = None
    """If set, an epoch draws rows with these odds instead of visiting each once."""

    hashes: SampleHashes | None = None
    """Of each row, or in training of whatever the rows are made from. Unset: the core hashes the student's inputs."""

    groups: np.ndarray | None = None
    """For each row, a number that it shares with the rows that it may not be parted from."""

    repeatable = True
    """False if the same row and view may give other inputs. The teacher then runs on the student's very batch."""

    def __len__(self) -> int:
        return len(self.labelled)

    @abstractmethod
    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[Any]) -> list[Any]:
        """A batch for each model's `input_form`: a tensor, or a dict or tuple of tensors, with a row a sample.

        Within a split, every sample's outputs must have the same shape.
        """

    @abstractmethod
    def targets(self, rows: np.ndarray, view: int) -> Targets:
        """Also asked for the whole split at once, so leave anything large to `truth`."""

    def truth(self, rows: np.ndarray, view: int) -> Tensor | None:
        """What a dense prediction should be. Asked for a batch at a time."""
        return None

    def extra_targets(self, rows: np.ndarray, view: int) -> dict[str, Tensor]:
        """`Targets.extras`, such as masks or boxes. Asked for a batch at a time."""
        return {}

    def batch_targets(self, rows: np.ndarray, view: int) -> Targets:
        targets, truth = self.targets(rows, view), self.truth(rows, view)
        extras = {**targets.extras, **self.extra_targets(rows, view)}
        return replace(targets, truth=targets.truth if truth is None else truth, extras=extras)

    def cache_keys(self, view: int) -> tuple[str, np.ndarray]:
        """What a teacher's stored outputs are found by: a hash of settings, and for each row a key of type "S16".

        Together they must decide the row's inputs in this view. The hash is the same for all views. Keys that come
        from the samples' contents let other data sets, and this one as it grows, reuse the outputs.
        """
        return self.fingerprint, np.arange(len(self), dtype="<u8").repeat(2).view("S16")

    def by_size(self, rows: np.ndarray, view: int) -> np.ndarray:
        """The rows in an order in which neighbours make a cheap batch. The store is filled in it."""
        return rows

    def for_device(self, rows: np.ndarray, view: int, specs: Sequence[Any]) -> Any:
        """Takes the place of `inputs` where the models are on a GPU, so that work can be left to `on_device`."""
        return self.inputs(rows, view, specs)

    def on_device(self, loaded: Any, specs: Sequence[Any]) -> list[Any]:
        """What `inputs` gives, made from what `for_device` gave, whose tensors have been moved there."""
        return loaded

    def prepare(self, rows: np.ndarray, spec: Any, cache: Path, console: Console, writes: bool) -> None:  # noqa: B027
        """Told before long work that these rows will be loaded for this `input_form` several times.

        What makes that quicker may be kept under `cache`. The process of each machine that `writes` is told first.
        """

    def expect_again(self, spec: Any, views: Sequence[int]) -> None:  # noqa: B027
        """A hint that these views will be loaded for this `input_form` more than once, and may be worth keeping."""

    def unmixed(self) -> Split:
        """The same samples, with a view 0 that blends none of them."""
        return self

    def subset(self, rows: np.ndarray) -> Split:
        """These rows, to be evaluated on."""
        return _Subset(self.unmixed(), rows)

    def training_subset(self, rows: np.ndarray) -> Split:
        """These rows, to be trained on. A split whose views blend samples must blend them only with each other."""
        return _Subset(self, rows)

    def findings(self, spec: Any) -> list[str]:
        """Sentences on what a model with this `input_form` misses of the samples."""
        return []


class _Subset(Split):
    def __init__(self, whole: Split, rows: np.ndarray) -> None:
        self._whole, self._rows, self.labelled = whole, rows, whole.labelled[rows]
        self.sampling_weights = None if whole.sampling_weights is None else whole.sampling_weights[rows]
        self.repeatable = whole.repeatable
        self.fingerprint = digest(whole.fingerprint, rows.tobytes())

    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[Any]) -> list[Any]:
        return self._whole.inputs(self._rows[rows], view, specs)

    def targets(self, rows: np.ndarray, view: int) -> Targets:
        return replace(self._whole.targets(self._rows[rows], view), indices=torch.tensor(rows))

    def truth(self, rows: np.ndarray, view: int) -> Tensor | None:
        return self._whole.truth(self._rows[rows], view)

    def extra_targets(self, rows: np.ndarray, view: int) -> dict[str, Tensor]:
        return self._whole.extra_targets(self._rows[rows], view)

    def cache_keys(self, view: int) -> tuple[str, np.ndarray]:
        settings, keys = self._whole.cache_keys(view)
        return settings, keys[self._rows]

    def unmixed(self) -> Split:
        return self if (whole := self._whole.unmixed()) is self._whole else _Subset(whole, self._rows)


@dataclass(frozen=True)
class Reading:
    """What a data set would make of a path. `fit` is as for `Dataset.fits`, and `makes` says it in a few words.

    `unexplained` names files that may hold what it lacks, such as labels. A reading with any is never just taken.
    """

    fit: float
    makes: str = ""
    unexplained: Sequence[str] = ()


@dataclass(frozen=True)
class PoolContext:
    """`embed(split)` gives the teacher's embeddings of view 0, by way of the store. `choose` is as for `ModelContext`.

    trial: it is for `kdforge check`, so look at only a few samples.
    """

    embed: Callable[[Split], Tensor]
    choose: Callable[[str, Callable[[], Any]], Any]
    trial: bool = False


class Dataset(ABC):
    """A subclass is its own factory: it takes a `DataContext` and keyword-only options.

    An option named `augment`, typed as a keyword-only dataclass, is filled from the recipe's `[augment]`.
    """

    task: ClassVar[str]
    located_by: ClassVar[tuple[str, ...]] = ("path",)
    """The options that say where the data is, which `--data` replaces."""

    needs_asking: ClassVar[bool] = False
    """It reads what others do, so it is recognised only where a recipe or `--task` asks for its task."""

    train: Split
    val: Split
    classes: list[str]
    """Empty where the task has none."""

    facts: Facts = MappingProxyType({})
    """JSON values that the task, the models and the evaluators are given. They are saved with the student."""

    val_name = "val"
    """What `val` is made of: the data's "val", "test" or "train" split, "all" of it, or a "holdout"."""

    findings: tuple[str, ...] = ()
    """Sentences that whoever reads the scores should know. They go into `result.json` and the report."""

    left_out: Mapping[str, int] = MappingProxyType({})
    """How many samples go unused, by cause."""

    @classmethod
    def task_with(cls, options: Mapping[str, Any]) -> str:
        """Its task, where that depends on these options."""
        return cls.task

    @classmethod
    def takes(cls, given: object) -> bool:
        """Whether it reads this object in memory, which `distill` then offers as `kdforge.given("train")`."""
        return False

    @classmethod
    def fits(cls, path: Path) -> float:
        """How well this data set fits what is at `path`: 0 for not at all, and more for a more particular match.

        The built-in default for a folder gives 1, so give less to be chosen only for a recipe of your own task.
        """
        return 0

    @classmethod
    def reading(cls, path: Path, options: Mapping[str, Any]) -> Reading:
        """More than `fits` can say. `options` are those of its keys that the user gave."""
        with suppress(UserError):  # such as a missing library, which stops only the recipes that name this data set
            return Reading(cls.fits(path))
        return Reading(0)

    @property
    def pool_size(self) -> int:
        """The most samples that `draw_from_pool` will add."""
        return 0

    def draw_from_pool(self, context: PoolContext) -> None:
        """Add to `train` the samples of a pool that lie nearest to its own. Called if the run has a teacher."""
        raise NotImplementedError

    def contents(self) -> dict[str, str]:
        """Named hashes of all that a run learns from, so that a resume can say what has changed."""
        return {"training samples": self.train.fingerprint, "validation samples": self.val.fingerprint}
