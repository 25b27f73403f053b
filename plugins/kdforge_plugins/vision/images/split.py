"""A split of images: rows and view numbers in, batches of bytes out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from kdforge import Console, Split, Targets, digest
from kdforge_plugins.vision.images import decode, effects, resampling, store
from kdforge_plugins.vision.images.augment import Augment, Box, Mix, View, crop_of, draw_mix, draw_view
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.sizing import WHOLE, ForEvaluation, ForViews, Sizing
from kdforge_plugins.vision.images.sources import Source
from kdforge_plugins.vision.images.threads import mapped

VERSION = 2  # of stored outputs: raise it whenever the same image would give another view
_SMALL_PIXELS = 128 * 128  # up to here Python's overhead is most of the work, so threads don't help
_KEPT_BYTES = min(4_000_000_000, psutil.virtual_memory().total // 6)

Pictures = list[list[np.ndarray]]
"""For each sizing, the pixels of every frame of every row."""


@dataclass(frozen=True)
class _Remaining:
    """What is still to be done to a batch's pixels. With `mixes`, its second half holds the partners."""

    packing: resampling.Packing | None = None
    jitter: np.ndarray | None = None
    erased: Sequence[Box | None] = ()
    mixes: Sequence[Mix] = ()


@dataclass(eq=False)
class ImageSplit(Split):
    """With no `augment`, every view is the evaluation view. `contents` is a hash of all the images, in order."""

    form_type = ImageSpec

    sources: Sequence[Source]
    labels: np.ndarray
    contents: str = ""
    augment: Augment | None = None
    seed: int = 0
    class_weights: np.ndarray | None = None
    sampling_weights: np.ndarray | None = None
    stored: store.PixelStore = field(default_factory=store.PixelStore)
    _kept: dict[tuple[ImageSpec, int], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)
    _large: bool = True

    def __post_init__(self) -> None:
        self.labelled = self.labels >= 0
        self._mixing = self.augment if self.augment and self.augment.mixes else None

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        code = VERSION, decode.VERSION, store.VERSION, self.sources[0].bits if self.sources else 0
        libraries = [version(name) for name in ("pillow", "timm", "torchvision")]
        views = (self.augment, self.seed) if self.augment else None
        return digest(self.contents, views, self.labelled.tobytes() if self._mixing else None, code, libraries)

    def unmixed(self) -> ImageSplit:
        mixing = self._mixing_in(0)
        return replace(self, augment=replace(mixing, mixup=0.0, cutmix=0.0)) if mixing else self

    def subset(self, rows: np.ndarray) -> ImageSplit:
        sources, contents = [self.sources[row] for row in rows], digest(self.contents, rows.tobytes())
        plain: dict[str, Any] = dict.fromkeys(("augment", "class_weights", "sampling_weights"))
        return replace(self, sources=sources, labels=self.labels[rows], contents=contents, **plain)

    def _mixing_in(self, view: int) -> Augment | None:
        return self._mixing if self._mixing and (view + 1) % self._mixing.mix_every == 0 else None

    def targets(self, rows: np.ndarray, view: int) -> Targets:
        labels = self.labels[rows]
        parts = {"labels": labels, "indices": rows}
        if self.class_weights is not None:
            parts["weights"] = self.class_weights[labels]
        if mixing := self._mixing_in(view):
            mixes, partners = self._mixes(mixing, rows, view)
            own = np.array([mix.own for mix in mixes], np.float32)
            parts |= {"mixed_labels": self.labels[partners], "mix": own}
            if self.class_weights is not None:
                parts["weights"] = own * parts["weights"] + (1 - own) * self.class_weights[parts["mixed_labels"]]
        elif self._mixing:  # so that a loss which takes no mixed labels says so on view 0
            parts |= {"mixed_labels": labels, "mix": np.ones(len(rows), np.float32)}
        return Targets(**{name: torch.tensor(part) for name, part in parts.items()})

    def prepare(self, rows: np.ndarray, spec: ImageSpec, cache: Path, console: Console, writes: bool) -> None:
        sources = [self.sources[row] for row in rows.tolist()]
        self.stored.fill(sources, self._sizing(self._shown(spec)), cache, console, writes)

    def expect_again(self, spec: ImageSpec, views: Sequence[int]) -> None:
        spec = self._shown(spec)
        shape = (len(self), *self._sample_shape(spec))
        for view in views:
            room = _KEPT_BYTES - sum(pixels.nbytes for pixels, _ in self._kept.values())
            if (spec, view) not in self._kept and math.prod(shape) <= room:
                self._kept[spec, view] = np.empty(shape, np.uint8), np.zeros(len(self), bool)

    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[ImageSpec]) -> list[Tensor]:
        """(B, H, W, channels) bytes for each form."""
        if len(specs) > 1 or not (kept := self._kept.get((self._shown(specs[0]), view))):
            return self.on_device(self._begun(rows, view, specs, resamples=True), specs)
        pixels, made = kept
        if len(new := rows[~made[rows]]):
            pixels[new], made[new] = self.on_device(self._begun(new, view, specs, resamples=True), specs)[0], True
        return [torch.from_numpy(pixels[rows])]

    def for_device(self, rows: np.ndarray, view: int, specs: Sequence[ImageSpec]) -> list[tuple[Tensor, _Remaining]]:
        return self._begun(rows, view, specs, resamples=False)

    def on_device(self, loaded: list[tuple[Tensor, _Remaining]], specs: Sequence[ImageSpec]) -> list[Tensor]:
        return [self._finished(*begun, self._shown(spec)) for begun, spec in zip(loaded, specs, strict=True)]

    def _shown(self, spec: ImageSpec) -> ImageSpec:
        return spec.for_views if self.augment else spec

    def _sizing(self, spec: ImageSpec) -> Sizing:
        """Each form has its own, so what the teacher sees never depends on the student's size."""
        return ForViews.of(spec, self.augment) if self.augment else ForEvaluation(spec)

    def _sample_shape(self, spec: ImageSpec) -> tuple[int, ...]:
        return *spec.size, spec.channels

    def _begun(
        self, rows: np.ndarray, number: int, specs: Sequence[ImageSpec], resamples: bool
    ) -> list[tuple[Tensor, _Remaining]]:
        """The host's part of the work."""
        augment, specs, mixes = self.augment, [self._shown(spec) for spec in specs], list[Mix]()
        if mixing := self._mixing_in(number):
            mixes, partners = self._mixes(mixing, rows, number)
            rows = np.append(rows, partners)
        pictures = self._pictures(rows.tolist(), number, [self._sizing(spec) for spec in specs])
        if not augment:
            return [(torch.from_numpy(np.stack(each)), _Remaining()) for each in pictures]
        views = [draw_view(augment, self._seed_of(row, number)) for row in rows.tolist()]
        views = [view for view in views for _ in range(len(pictures[0]) // len(rows))]
        jitter = effects.draw_jitter(augment, views) if augment.jitter else None
        remaining = _Remaining(None, jitter, [view.erased for view in views], mixes)
        return [
            _cropped(each, views, spec, augment, remaining, resamples)
            for each, spec in zip(pictures, specs, strict=True)
        ]

    def _finished(self, pixels: Tensor, remaining: _Remaining, spec: ImageSpec) -> Tensor:
        """The device's part."""
        if remaining.packing:
            pixels = resampling.resampled(pixels, remaining.packing, spec)
        if remaining.jitter is not None:
            effects.jitter(pixels, remaining.jitter)
        if any(remaining.erased):
            effects.erase(pixels, remaining.erased, spec)
        pixels = pixels.view(-1, *self._sample_shape(spec))
        if remaining.mixes:
            pixels, partners = pixels.chunk(2)
            effects.mix(pixels, partners, remaining.mixes)
        return pixels

    def _pictures(self, rows: list[int], number: int, sizings: list[Sizing]) -> Pictures:
        found: list[list[Any]] = [[self.stored.find(self.sources[row], sizing) for row in rows] for sizing in sizings]

        def decode_lacking(position: int, row: int) -> None:
            whole = None
            for each, sizing in zip(found, sizings, strict=True):
                if each[position] is None and whole is not None and sizing.keeps(whole.shape):
                    each[position] = whole
                elif each[position] is None:
                    kept_as, each[position] = store.decoded_for(self.sources[row], sizing)
                    whole = each[position] if kept_as == WHOLE else whole
                    self._large |= kept_as != WHOLE or math.prod(each[position].shape[:2]) > _SMALL_PIXELS

        if lacking := [at for at in range(len(rows)) if any(each[at] is None for each in found)]:
            threads, self._large = 0 if self._large else 1, False
            mapped(decode_lacking, lacking, [rows[at] for at in lacking], threads=threads)
        return found

    def _seed_of(self, row: int, view: int) -> str:
        return f"{self.seed}/{view}/{row}"

    def _mixes(self, augment: Augment, rows: np.ndarray, view: int) -> tuple[list[Mix], np.ndarray]:
        """Each row's mix and partner. Labelled rows mix with labelled ones, and the others among themselves."""
        mixes = [draw_mix(augment, self._seed_of(row, view)) for row in rows.tolist()]
        pools = (self._pools[int(labelled)] for labelled in self.labelled[rows])
        return mixes, np.array(
            [pool[int(mix.partner_draw * len(pool))] for pool, mix in zip(pools, mixes, strict=True)]
        )

    @cached_property
    def _pools(self) -> tuple[np.ndarray, np.ndarray]:
        return np.flatnonzero(~self.labelled), np.flatnonzero(self.labelled)


def _cropped(
    pictures: list[np.ndarray], views: list[View], spec: ImageSpec, augment: Augment, rest: _Remaining, resamples: bool
) -> tuple[Tensor, _Remaining]:
    crops = [crop_of(pixels, view, spec) for pixels, view in zip(pictures, views, strict=True)]
    if augment.policy == "none" and not resamples:
        flat, packing = resampling.packed(crops, spec)
        return flat, replace(rest, packing=packing)
    batch = resampling.on_host(crops, spec)
    if rest.jitter is not None:
        effects.jitter(batch, rest.jitter)
    if augment.policy != "none":
        effects.apply_policy(batch, views, spec, augment)
    return batch, replace(rest, jitter=None)
