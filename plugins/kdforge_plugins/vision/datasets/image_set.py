"""What every data set of images with classes shares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat

from kdforge import PoolContext, SampleHashes, UserError
from kdforge_plugins.tables.labelled import ClassDataset
from kdforge_plugins.tables.rows import Row
from kdforge_plugins.tables.valued import ValuedDataset
from kdforge_plugins.vision.datasets import pool
from kdforge_plugins.vision.datasets.files import images_under
from kdforge_plugins.vision.datasets.pictured import Pictured
from kdforge_plugins.vision.datasets.scan import scan
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.sources import File, Pixels, with_bits
from kdforge_plugins.vision.images.split import ImageSplit
from kdforge_plugins.vision.images.store import PixelStore


@dataclass(eq=False, kw_only=True)
class ImageDataset(Pictured, ClassDataset):
    task, noun = "classification", "images"

    unlabelled: Annotated[Path | None, "a folder of more training images, without labels"] = None
    pool: Annotated[Path | None, "a large folder of any images, of which those nearest to the task are added"] = None
    pool_samples: Annotated[int | None, Field(ge=1, le=1_000_000), "most to add; unset: as many as it has"] = None
    cache_gb: Annotated[NonNegativeFloat, "most decoded pixels that a run keeps on disk; 0: none"] = 20.0
    augment: Augment = Augment()

    @cached_property
    def _stored(self) -> PixelStore:
        return PixelStore(str(getattr(self, "path", None) or type(self).__name__), self.cache_gb)

    def prepare(self, rows: list[Row]) -> None:
        super().prepare(rows)
        for row in rows:
            if not isinstance(row.source, Pixels):  # which need no decoding
                row.source.content = row.content

    def new_split(self, sources: list[Any], labels: np.ndarray, contents: str, training: bool) -> ImageSplit:
        return ImageSplit(sources, labels, contents, self.augment if training else None, self.seed, stored=self._stored)

    def extra_rows(self, listed: list[Row]) -> list[Row]:
        paths = [path for _, path in images_under(self.unlabelled)] if self.unlabelled else []
        if self.unlabelled and not paths:
            raise UserError(f"{self.unlabelled} holds no images.", "unlabelled")
        known = {row.source.name for row in listed}
        return [Row(File(path)) for path in paths if path not in known]

    def split_of(self, rows: list[Row], training: bool) -> Any:
        if self.pool and not training:  # kept here, since `tuning` puts another split in its place
            self._validation_hashes = self.hashes_of(rows)
        return super().split_of(rows, training)

    @property
    def pool_size(self) -> int:
        return self.pool_samples or len(self.train) if self.pool else 0

    def draw_from_pool(self, context: PoolContext) -> None:
        folder, own = Path(self.pool or ""), self.train
        if not own.repeatable:
            raise UserError("can't join data that has random transforms of its own.", "pool")
        names = context.choose("pool", partial(self._nearest_in, folder, context)) or []
        rows = self._usable([str(folder / name) for name in names], "kept")
        with_bits((row.source for row in rows), self.facts)
        for row in rows:
            row.source.content = row.content
        self.train = own.with_pooled([row.source for row in rows], b"".join(row.content for row in rows))
        self.train.hashes = own.hashes | self.hashes_of(rows) if rows else own.hashes
        self.train.groups = np.append(own.groups, own.groups.max() + 1 + np.arange(len(rows)))
        self.console.note(f"Adding the {len(rows):,} images of the pool that lie nearest to the training images.")

    def _nearest_in(self, folder: Path, context: PoolContext) -> list[str]:
        if not folder.is_dir() or not next(pool.parts_of(folder), None):
            raise UserError(f"{folder} is no folder of images.", "pool")

        def parts() -> Iterator[tuple[list[str], Any]]:
            for number, paths in enumerate(islice(pool.parts_of(folder), 1 if context.trial else None)):
                if rows := self._usable(paths[: 64 if context.trial else None], number):
                    split = self.new_split(
                        with_bits([row.source for row in rows], self.facts), np.full(len(rows), -1), "", False
                    )
                    split.keys = np.frombuffer(b"".join(row.content for row in rows), "S16")
                    yield [row.source.name for row in rows], partial(context.embed, split)

        some = np.random.default_rng(0).permutation(len(self.train))[: 64 if context.trial else pool.MOST_QUERIES]
        found = pool.nearest(context.embed(self.train.subset(np.sort(some))), parts(), self.pool_size)
        return [Path(name).relative_to(folder).as_posix() for name in found]

    def _usable(self, paths: Sequence[str], part: object) -> list[Row]:
        """Without damaged files, and without copies of each other or of the data's own images."""
        sources = list(map(File, paths))
        results = scan(sources, (self.pool, part), "the pool's images", self.console)
        whole = {
            each[:16]: Row(source, content=each[:16], likeness=each[16:])
            for source, each in zip(sources, results, strict=True)
            if isinstance(each, bytes)
        }
        if damaged := sum(isinstance(each, str) for each in results):
            self.console.note(f"Passing over {damaged:,} of the pool's images that can't be read.")
        rows = list(whole.values())
        known: SampleHashes = self.train.hashes | self._validation_hashes
        return list(compress(rows, ~self.hashes_of(rows).among(known))) if rows else []


@dataclass(eq=False, kw_only=True)
class ValuedImages(ValuedDataset, ImageDataset):
    other_tasks = {"several": "image_multilabel", "numbers": "image_regression"}  # noqa: RUF012
