"""A split of images: rows and view numbers in, batches of bytes out."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torch import Tensor

from kdforge import Split, Targets, digest
from kdforge_plugins.images import decode, on_device
from kdforge_plugins.images.augment import Augment, Mix, View, cropped, draw_mix, draw_view, finished, in_pixels
from kdforge_plugins.images.form import ImageForm
from kdforge_plugins.images.sources import Source

VERSION = 1  # of stored outputs: raise it whenever the same image would give another view
_SMALL_PIXELS = 128 * 128  # up to here Python's overhead is most of the work, so threads don't help
_KEPT_BYTES = min(4_000_000_000, psutil.virtual_memory().total // 6)


@dataclass(eq=False)
class ImageSplit(Split):
    """With no `augment`, every view is the evaluation view. `contents` is a hash of all the images, in order."""

    form_type = ImageForm

    sources: Sequence[Source]
    labels: np.ndarray
    contents: str = ""
    augment: Augment | None = None
    seed: int = 0
    class_weights: np.ndarray | None = None
    sampling_weights: np.ndarray | None = None
    for_device: bool = field(default_factory=torch.cuda.is_available)
    _kept: dict[tuple[ImageForm, int], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)
    _large: bool = True

    def __post_init__(self) -> None:
        self.labelled = self.labels >= 0
        self._mixing = self.augment if self.augment and self.augment.mixes else None

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        code = VERSION, decode.VERSION, self.sources[0].bits if self.sources else 0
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

    def inputs(self, rows: np.ndarray, view: int, forms: Sequence[ImageForm]) -> list[Any]:
        """(B, H, W, channels) bytes for each form, or what `on_device` makes those from."""
        forms = [form.for_views if self.augment else form for form in forms]
        if self.for_device and (left_to_device := self._for_device(rows, view, forms)):
            return left_to_device
        if len(forms) == 1 and (kept := self._kept.get((forms[0], view))):
            pixels, made = kept
            if len(new := rows[~made[rows]]):
                pixels[new], made[new] = self._made(new, view, forms)[0], True
            return [torch.from_numpy(pixels[rows])]
        return [torch.from_numpy(batch) for batch in self._made(rows, view, forms)]

    def expect_again(self, form: ImageForm, views: Sequence[int]) -> None:
        form = form.for_views if self.augment else form
        shape = (len(self), *self._sample_shape(form))
        for view in views:
            room = _KEPT_BYTES - sum(pixels.nbytes for pixels, _ in self._kept.values())
            if (form, view) not in self._kept and math.prod(shape) <= room:
                self._kept[form, view] = np.empty(shape, np.uint8), np.zeros(len(self), bool)

    def _sample_shape(self, form: ImageForm) -> tuple[int, ...]:
        return *form.size, form.channels

    def _made(self, rows: np.ndarray, view: int, forms: Sequence[ImageForm]) -> list[np.ndarray]:
        batches = self._unmixed_inputs(rows, view, forms)
        if mixing := self._mixing_in(view):
            mixes, partners = self._mixes(mixing, rows, view)
            for batch, others in zip(batches, self._unmixed_inputs(partners, view, forms), strict=True):
                for pixels, other, mix in zip(batch, others, mixes, strict=True):
                    _blend(pixels, other, mix)
        return batches

    def _for_device(self, rows: np.ndarray, number: int, forms: Sequence[ImageForm]) -> list[dict[str, Tensor]]:
        """Empty unless the images are small and only need moving."""
        augment, images = self.augment, []
        if not (augment and augment.only_moves and all(form.interpolation in on_device.KERNELS for form in forms)):
            return []
        for row in rows.tolist():
            images.append(self._decoded(row, math.inf))
            if images[-1].width * images[-1].height > _SMALL_PIXELS:
                self.for_device = False
                return []
        views = [draw_view(augment, self._seed_of(row, number)) for row in rows.tolist()]
        return [on_device.packed(images, views, form) for form in forms]

    def _unmixed_inputs(self, rows: np.ndarray, number: int, forms: Sequence[ImageForm]) -> list[np.ndarray]:
        augment, listed = self.augment, rows.tolist()
        views = [draw_view(augment, self._seed_of(row, number)) if augment else None for row in listed]
        batches = [np.empty((len(rows), *form.size, form.channels), np.uint8) for form in forms]
        threaded = self._large or any(form.size[0] * form.size[1] > _SMALL_PIXELS for form in forms)
        self._large = False
        framed = mapped(lambda row, view: self._framed(row, view, forms), listed, views, threaded)
        for position, (images, view) in enumerate(zip(framed, views, strict=True)):
            for batch, image, form in zip(batches, images, forms, strict=True):
                image = finished(image, view, form, augment) if view and augment else image
                batch[position] = np.frombuffer(image.tobytes(), np.uint8).reshape(batch.shape[1:])
        return batches

    def _framed(self, row: int, view: View | None, forms: Sequence[ImageForm]) -> list[Image.Image]:
        # Each form has a decoding of its own, so what the teacher sees never depends on the student's size.
        sides = [form.least_side(view.share if view else form.crop_pct) for form in forms]
        largest = self._decoded(row, max(sides))
        images = [
            largest if side == max(sides) or _serves(largest, side) else self._decoded(row, side) for side in sides
        ]
        return [
            cropped(im, view, form) if view else form.for_evaluation(im) for im, form in zip(images, forms, strict=True)
        ]

    def _decoded(self, row: int, least_side: float) -> Image.Image:
        with self.sources[row].blamed():
            image = self.sources[row].image(least_side)
        self._large |= image.width * image.height > _SMALL_PIXELS or "reduced" in image.info
        return image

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


def _serves(image: Image.Image, least_side: float) -> bool:
    """Whether decoding for `least_side` is sure to give this same image."""
    return "reduced" not in image.info and ("scalable" not in image.info or least_side / min(image.size) > 0.5)


def mapped(function: Callable[..., Any], rows: list[int], views: list[Any], threaded: bool) -> Iterable[Any]:
    """Pillow lets go of the interpreter while it decodes and resizes, so threads use the cores that torch would."""
    threads = torch.get_num_threads() if threaded else 1
    if threads == 1:
        return map(function, rows, views, strict=False)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, rows, views))


def _blend(pixels: np.ndarray, other: np.ndarray, mix: Mix) -> None:
    if mix.box:
        left, top, right, bottom = in_pixels(mix.box, pixels.shape[-2], pixels.shape[-3])
        pixels[..., top:bottom, left:right, :] = other[..., top:bottom, left:right, :]
    else:
        pixels[:] = np.float32(mix.own) * pixels + np.float32(1 - mix.own) * other + np.float32(0.5)
