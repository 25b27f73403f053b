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

from kdforge import Console, Targets, digest
from kdforge_plugins.tables.split import ClassSplit
from kdforge_plugins.vision.images import decode, effects, resampling, store
from kdforge_plugins.vision.images.augment import Augment, Box, Mix, View, draw_mix, draw_view
from kdforge_plugins.vision.images.geometry import ViewGeometry
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.raw import RawSpec
from kdforge_plugins.vision.images.sizing import WHOLE, ForEvaluation, ForViews, Sizing
from kdforge_plugins.vision.images.sources import Source
from kdforge_plugins.vision.images.threads import mapped

VERSION = 2  # of stored outputs: raise it whenever the same image would give another view
_SMALL_PIXELS = 128 * 128  # up to here Python's overhead is most of the work, so threads don't help
_ODD = np.uint64(0x9E3779B97F4A7C15)  # so that a pair's key tells which of the two is the partner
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
class ImageSplit(ClassSplit):
    form_type = ImageSpec | RawSpec

    sources: Sequence[Source]
    augment: Augment | None = None
    stored: store.PixelStore = field(default_factory=store.PixelStore)
    _kept: dict[tuple[ImageSpec, int], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)
    _large: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._mixing = self.augment if self.augment and self.augment.mixes else None
        self._last_ring: tuple[int, np.ndarray] | None = None

    def code_versions(self) -> object:
        libraries = [version(name) for name in ("pillow", "timm", "torchvision")]
        return VERSION, decode.VERSION, store.VERSION, self.sources[0].bits if self.sources else 0, libraries

    def cache_keys(self, view: int) -> tuple[str, np.ndarray]:
        settings, keys = super().cache_keys(view)
        if self.keys is None or not self._mixing_in(view):
            return settings, keys
        words = keys.view("<u8").reshape(-1, 2)
        return settings, (words ^ words[self._ring(keys, view)] * _ODD).view("S16")[:, 0]

    def geometry(self, row: int, view: int, spec: ImageSpec) -> ViewGeometry:
        """Of what `inputs` shows of the row's own image."""
        spec = self._shown(spec)
        if not self.augment:  # whose kept pixels are cropped already
            with self.sources[row].with_filename():
                return ViewGeometry.of(*self.sources[row].image(spec.least_side).size[::-1], spec, None)
        height, width = self._pictures([row], view, [self._sizing(spec)])[0][0].shape[:2]
        return ViewGeometry.of(height, width, spec, draw_view(self.augment, self.seed_of(row, view)))

    def unmixed(self) -> ImageSplit:
        mixing = self._mixing_in(0)
        return replace(self, augment=replace(mixing, mixup=0.0, cutmix=0.0)) if mixing else self

    def _mixing_in(self, view: int) -> Augment | None:
        return self._mixing if self._mixing and (view + 1) % self._mixing.mix_every == 0 else None

    def targets(self, rows: np.ndarray, view: int) -> Targets:
        targets = super().targets(rows, view)
        if self.values is not None:
            return targets
        if not (mixing := self._mixing_in(view)):
            unmixed: dict[str, Any] = {"mixed_labels": targets.labels, "mix": torch.ones(len(rows))}
            return replace(targets, **unmixed) if self._mixing else targets  # so that view 0 shows that some are
        mixes, partners = self._mixes(mixing, rows, view)
        own, other = torch.tensor([mix.own for mix in mixes]), super().targets(partners, view)
        weights: Any = None if targets.weights is None else own * targets.weights + (1 - own) * other.weights
        return replace(targets, mixed_labels=other.labels, mix=own, weights=weights)

    def truth(self, rows: np.ndarray, view: int) -> Tensor | None:
        truth = super().truth(rows, view)
        if truth is None or not (mixing := self._mixing_in(view)):
            return truth
        mixes, partners = self._mixes(mixing, rows, view)
        other: Any = super().truth(partners, view)
        return other.lerp(truth, torch.tensor([[mix.own] for mix in mixes]))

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

    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[Any]) -> list[Any]:
        """(B, H, W, channels) bytes for each spec."""
        if isinstance(raw := specs[0], RawSpec):
            return [mapped(raw.of, [self.sources[row] for row in rows.tolist()])]
        if len(specs) > 1 or not (kept := self._kept.get((self._shown(specs[0]), view))):
            return self.on_device(self._begun(rows, view, specs, resamples=True), specs)
        pixels, made = kept
        if len(new := rows[~made[rows]]):
            pixels[new], made[new] = self.on_device(self._begun(new, view, specs, resamples=True), specs)[0], True
        return [torch.from_numpy(pixels[rows])]

    def for_device(self, rows: np.ndarray, view: int, specs: Sequence[Any]) -> list[Any]:
        return (
            self.inputs(rows, view, specs) if isinstance(specs[0], RawSpec) else self._begun(rows, view, specs, False)
        )

    def on_device(self, loaded: list[Any], specs: Sequence[Any]) -> list[Tensor]:
        if isinstance(specs[0], RawSpec):
            return loaded
        return [
            self._finished(pixels, rest, self._shown(spec)) for (pixels, rest), spec in zip(loaded, specs, strict=True)
        ]

    def _shown(self, spec: ImageSpec) -> ImageSpec:
        return spec.for_views if self.augment else spec

    def _sizing(self, spec: ImageSpec) -> Sizing:
        """Each spec has its own, so what the teacher sees never depends on the student's size."""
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
        views = [draw_view(augment, self.seed_of(row, number)) for row in rows.tolist()]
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

    def _mixes(self, augment: Augment, rows: np.ndarray, view: int) -> tuple[list[Mix], np.ndarray]:
        """Each row's mix and partner. Labelled rows mix with labelled ones, and the others among themselves."""
        mixes = [draw_mix(augment, self.seed_of(row, view)) for row in rows.tolist()]
        if self.keys is not None:
            return mixes, self._ring(self.keys, view)[rows]
        pools = (self._pools[int(labelled)] for labelled in self.labelled[rows])
        return mixes, np.array(
            [pool[int(mix.partner_draw * len(pool))] for pool, mix in zip(pools, mixes, strict=True)]
        )

    def _ring(self, keys: np.ndarray, view: int) -> np.ndarray:
        """Each row's partner is the next in an order that the view draws, so a new row changes just one other's."""
        if not self._last_ring or self._last_ring[0] != view:
            lots = keys.view("<u8")[::2] * np.uint64(int(digest(self.seed, view)[:16], 16) | 1)
            self._last_ring = view, np.empty(len(self), int)
            for pool in self._pools:
                order = pool[lots[pool].argsort(kind="stable")]
                self._last_ring[1][order] = np.roll(order, -1)
        return self._last_ring[1]

    @cached_property
    def _pools(self) -> tuple[np.ndarray, np.ndarray]:
        return np.flatnonzero(~self.labelled), np.flatnonzero(self.labelled)


def _cropped(
    pictures: list[np.ndarray], views: list[View], spec: ImageSpec, augment: Augment, rest: _Remaining, resamples: bool
) -> tuple[Tensor, _Remaining]:
    crops = [
        ViewGeometry.of(len(pixels), pixels.shape[1], spec, view).crop(pixels, spec)
        for pixels, view in zip(pictures, views, strict=True)
    ]
    if augment.policy == "none" and not resamples:
        flat, packing = resampling.packed(crops, spec)
        return flat, replace(rest, packing=packing)
    batch = resampling.on_host(crops, spec)
    if rest.jitter is not None:
        effects.jitter(batch, rest.jitter)
    if augment.policy != "none":
        effects.apply_policy(batch, views, spec, augment)
    return batch, replace(rest, jitter=None)
