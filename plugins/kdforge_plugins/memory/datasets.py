"""The data sets that read what `distill` was given."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from kdforge import UserError, given, is_given, under
from kdforge_plugins.memory import splits
from kdforge_plugins.memory.labels import kind_of_labels, named
from kdforge_plugins.memory.samples import Samples
from kdforge_plugins.memory.tensors import made_up
from kdforge_plugins.tables.contents import misread
from kdforge_plugins.tables.rows import SPLITS_WITH_DEV, Row
from kdforge_plugins.tables.valued import ValuedDataset
from kdforge_plugins.text.dataset import Texts
from kdforge_plugins.text.split import Text, TextAugment, TextSplit
from kdforge_plugins.vision.datasets.image_set import ValuedImages
from kdforge_plugins.vision.images.sources import File
from kdforge_plugins.vision.images.store import PixelStore

_MADE_UP = 16


def _by_split(offered: Any) -> dict[str, Samples]:
    """Hugging Face keeps a data set's splits in a dict."""
    if not (isinstance(offered, Mapping) and "train" in offered):
        return {"train": Samples(offered)}
    return {SPLITS_WITH_DEV[name]: Samples(part) for name, part in offered.items() if name in SPLITS_WITH_DEV}


@dataclass(eq=False, kw_only=True)
class _InMemory(ValuedDataset):
    located_by = ("path", "val_path", "random")

    random: Annotated[bool, "take it for random even if two readings seem alike, and so run the teacher live"] = False

    @classmethod
    def takes(cls, offered: object) -> bool:
        with under("train_set"):
            return given("train", _by_split)["train"].kind == cls.noun

    def __post_init__(self) -> None:
        self._is_made_up = self.context.only_examples and not is_given("train")
        super().__post_init__()
        if self._is_made_up:
            self.val_name = "noise"
        elif not self.val.repeatable:
            self.add_finding("The validation samples pass through random transforms, which may lower the scores.")

    def made_up(self) -> Any:
        """Inputs that stand in for those that are no longer in memory."""
        raise NotImplementedError

    def source_of(self, samples: Samples, index: int, name: str) -> Any:
        return splits.Sample(samples, index, name)

    def _splits(self) -> Iterator[tuple[str, Samples]]:
        if self._is_made_up:
            yield "val", Samples((self.made_up(),))
            return
        own = given("train", _by_split)
        with under("val_set"):
            apart = {"val": given("val", Samples)} if is_given("val") else {}
        yield from ((name, each) for name, each in (own | apart).items() if name != "test" or self.validation == "test")

    def rows(self) -> list[Row]:
        self._samples = dict(self._splits())
        for split, samples in self._samples.items():
            with under(f"{split}_set"):
                if samples.kind != self.noun:
                    raise UserError(f"holds {samples.kind}, where the training set holds {self.noun}.")
                samples.survey(self.console)
        labels = [label for samples in self._samples.values() for label in samples.labels]
        if not self.has_values and (kind := kind_of_labels(labels)) != "class":
            raise misread(f"the labels, such as {labels[0]!r:.60}, are no single classes.", kind)
        names = self.class_order or next(iter(self._samples.values())).names
        if any(each.names and each.names != list(names) for each in self._samples.values() if not self.class_order):
            raise UserError("names other classes than the training set, or has them in another order.", "val_set")
        labels, self._names = named(labels, self.labels, names)
        places = [(split, samples, index) for split, samples in self._samples.items() for index in range(len(samples))]
        return [
            Row(self.source_of(samples, index, f"{split} sample {index}"), label, split)
            for (split, samples, index), label in zip(places, labels, strict=True)
        ]

    def declared_classes(self) -> list[str]:
        return self._names

    def is_random(self, sources: list[Any]) -> bool:
        return any(isinstance(each, splits.Sample) and (self.random or each.samples.is_random) for each in sources[:1])

    def summary(self) -> str:
        live = ". The data has random transforms of its own, so the teacher runs live"
        return super().summary() + live * (not self.train.repeatable)


@dataclass(eq=False, kw_only=True)
class GivenImages(_InMemory, ValuedImages):
    """Pillow images, arrays of bytes or image files that `distill` was given. kdforge makes the views."""

    def made_up(self) -> Any:
        return np.random.default_rng(0).integers(0, 256, (_MADE_UP, 8, 8, 3), np.uint8).repeat(32, 1).repeat(32, 2)

    def source_of(self, samples: Samples, index: int, name: str) -> Any:
        if (file := samples.files.get(index)) is None:
            return super().source_of(samples, index, name)
        return File(file) if isinstance(file, str) else splits.Encoded(file, samples.hashes[index], name)

    def new_split(self, sources: list[Any], labels: np.ndarray, contents: str, training: bool) -> Any:
        split = super().new_split(sources, labels, contents, training)
        if self.is_random(sources):
            return splits.RandomImages(sources, labels, contents, split.augment, self.seed)
        is_at_hand = sources and isinstance(sources[0], splits.Sample) and sources[0].samples.is_fixed
        return replace(split, stored=PixelStore()) if is_at_hand else split


@dataclass(eq=False, kw_only=True)
class GivenTexts(_InMemory):
    """Texts, or pairs of them, that `distill` was given."""

    task, other_tasks, noun = Texts.task, Texts.other_tasks, "texts"

    augment: TextAugment = TextAugment()

    def made_up(self) -> Any:
        return [" ".join(["a few made-up words"] * length) for length in range(1, _MADE_UP + 1)]

    def source_of(self, samples: Samples, index: int, name: str) -> Any:
        is_random = self.random or samples.is_random
        return super().source_of(samples, index, name) if is_random else Text(name, samples.read(index))

    def scanned(self, sources: list[Any]) -> list[bytes | str]:
        return [each.hashed() if isinstance(each, Text) else each.checked_hash() for each in sources]

    def new_split(self, sources: list[Any], labels: np.ndarray, contents: str, training: bool) -> TextSplit:
        kind = splits.RandomTexts if self.is_random(sources) else TextSplit
        return kind(sources, labels, contents, self.augment if training else None, self.seed)


@dataclass(eq=False, kw_only=True)
class GivenTensors(_InMemory):
    """Tensors, or dicts of them, that `distill` was given. Both models get them as they are."""

    task, noun = "tensor_classification", "tensors"
    other_tasks = {"several": "tensor_multilabel", "numbers": "tensor_regression"}  # noqa: RUF012

    def made_up(self) -> Any:
        return made_up((self.context.scored_facts or {})["inputs"], _MADE_UP)

    def rows(self) -> list[Row]:
        rows, (first, *others) = super().rows(), self._samples.values()
        if other := next((each for each in others if each.shapes != first.shapes), None):
            raise UserError(f"has samples of {other.shapes}, and the training set of {first.shapes}.", "val_set")
        self.facts = {"inputs": first.shapes}
        return rows

    def scanned(self, sources: list[Any]) -> list[bytes | str]:
        return [each.checked_hash() for each in sources]

    def new_split(self, sources: list[Any], labels: np.ndarray, contents: str, training: bool) -> splits.TensorSplit:
        kind = splits.RandomTensors if self.is_random(sources) else splits.TensorSplit
        return kind(sources, labels, contents, seed=self.seed)
