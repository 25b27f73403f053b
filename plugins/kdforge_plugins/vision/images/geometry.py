"""Which part of an image a view shows, as a value that boxes, masks and another model's maps can follow."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from kdforge_plugins.vision.images.augment import Box, View
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.resampling import Crop, Span


@dataclass(frozen=True, slots=True)
class ViewGeometry:
    """`box` is in the image, whose sides run from 0 to 1. What lies beyond them is padding. The flips come after."""

    box: Box = (0.0, 0.0, 1.0, 1.0)
    flip: bool = False
    vertical_flip: bool = False

    @classmethod
    def of(cls, height: int, width: int, spec: ImageSpec, view: View | None) -> ViewGeometry:
        """Of a training view, or else of the one for evaluation. Its edges lie between this image's pixels."""
        frame_width, frame_height = float(width), float(height)
        if spec.fit != "squash":
            frame_width = (min if spec.fit == "crop" else max)(width, height * spec.frame_aspect)
            frame_height = frame_width / spec.frame_aspect
        margin, slide = (1 - spec.crop_pct) / 2, view.slide if view and spec.fit == "crop" else 0.5
        box = view.box if view else (margin, margin, 1 - margin, 1 - margin)

        def along(size: int, frame: float, start: float, end: float) -> tuple[float, float]:
            first, length = round((size - frame) * slide + start * frame), max(1, round((end - start) * frame))
            return first / size, (first + length) / size

        (left, right), (top, bottom) = along(width, frame_width, *box[0::2]), along(height, frame_height, *box[1::2])
        return cls((left, top, right, bottom), bool(view and view.flip), bool(view and view.vertical_flip))

    def crop(self, pixels: np.ndarray, spec: ImageSpec) -> Crop:
        """The part of (H, W, 3) pixels that the view takes, and the part of the model's input that it fills."""

        def along(size: int, start: float, end: float, wanted: int, flip: bool) -> Span:
            first, last = round(start * size), round(end * size)
            low, high = min(max(first, 0), size), min(max(last, 0), size)
            filled = (round((low - first) / (last - first) * wanted), round((high - first) / (last - first) * wanted))
            return Span(low, high, *(filled if high > low else (0, 0)), flip)

        return Crop(
            pixels if spec.channels == 3 else np.array(spec.coloured(Image.fromarray(pixels)))[..., None],
            along(pixels.shape[0], *self.box[1::2], spec.size[0], self.vertical_flip),
            along(pixels.shape[1], *self.box[0::2], spec.size[1], self.flip),
        )

    def boxes(self, boxes: Tensor) -> Tensor:
        """(N, 4) boxes in the image, as boxes in the view. Both are as `box` is, and none is clipped."""
        corners = boxes.unflatten(1, (2, 2))
        corners = (corners - corners.new_tensor(self._origin)) / corners.new_tensor(self._extent)
        return torch.cat([corners.amin(1), corners.amax(1)], 1)

    def maps(
        self, maps: Tensor, size: tuple[int, int], seen_in: ViewGeometry | None = None, mode: str = "bilinear"
    ) -> tuple[Tensor, Tensor]:
        """(C, H, W) maps of the image, or of another view of it, at this `size` in this view.

        Also returns where they are known, as `size` booleans. For a mask of classes, `mode` is "nearest".
        """
        source = seen_in or ViewGeometry()
        down, across = ((torch.arange(side, device=maps.device) + 0.5) / side for side in size)
        points = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)
        in_image = points * points.new_tensor(self._extent) + points.new_tensor(self._origin)
        points = (in_image - points.new_tensor(source._origin)) / points.new_tensor(source._extent)
        mapped = F.grid_sample(maps[None].float(), 2 * points[None] - 1, mode, "border", align_corners=False)[0]
        return mapped.to(maps.dtype), (torch.cat([in_image, points], -1) - 0.5).abs().amax(-1) <= 0.5

    @property
    def _origin(self) -> tuple[float, float]:
        return self.box[2 * self.flip], self.box[1 + 2 * self.vertical_flip]

    @property
    def _extent(self) -> tuple[float, float]:
        left, top, right, bottom = self.box
        return (right - left) * (-1) ** self.flip, (bottom - top) * (-1) ** self.vertical_flip
