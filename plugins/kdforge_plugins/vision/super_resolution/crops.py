"""The report's crops, side by side."""

import io

import numpy as np
from PIL import Image

from kdforge import Outputs, Panel, Picture, Reporter, Targets
from kdforge_plugins.vision.super_resolution.fidelity import psnr, versions
from kdforge_plugins.vision.super_resolution.pixels import as_bytes

_PICTURES, _SIDE, _ZOOM = 6, 56, 4


class Crops(Reporter):
    def __init__(self, scale: int) -> None:
        self._scale = scale
        self._rows: list[list[Picture]] = []

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        if len(self._rows) == _PICTURES:
            return
        sharp = as_bytes(targets.truth)
        made = versions(student, teacher, sharp, self._scale)
        for number, truth in enumerate(sharp[: _PICTURES - len(self._rows)]):
            box = _hardest_box(made["bicubic"][number], truth)
            shown = {f"{role}, {psnr(b[number], truth, self._scale):.2f} dB": b[number] for role, b in made.items()}
            self._rows.append([_crop(picture, box, title) for title, picture in (shown | {"truth": truth}).items()])

    def panels(self) -> list[Panel]:
        text = "From the first validation pictures, where a bicubic enlargement errs most. Each PSNR is the picture's."
        pictures = [crop for row in self._rows for crop in row]
        return [Panel(title="Crops side by side", text=text, pictures=pictures, holds="images")]


def _hardest_box(blurred: np.ndarray, sharp: np.ndarray) -> tuple[int, int, int, int]:
    errors, side = np.abs(blurred.astype(int) - sharp), min(_SIDE, len(sharp))
    starts = range(0, len(sharp) - side + 1, side // 2)
    boxes = [(left, top, left + side, top + side) for left in starts for top in starts]
    return max(boxes, key=lambda box: errors[box[1] : box[3], box[0] : box[2]].sum())


def _crop(picture: np.ndarray, box: tuple[int, int, int, int], title: str) -> Picture:
    encoded, shown = io.BytesIO(), _SIDE * _ZOOM
    Image.fromarray(picture).crop(box).resize((shown, shown), Image.Resampling.NEAREST).save(encoded, "PNG")
    return Picture(encoded.getvalue(), title, "png", shown)
