"""Images in a panel of the report."""

import io
from dataclasses import replace
from pathlib import PurePath

from PIL import Image, ImageOps

from kdforge import Panel, Picture
from kdforge_plugins.classify.report import Answers
from kdforge_plugins.vision.images.sources import Source
from kdforge_plugins.vision.images.split import ImageSplit

_SIDE = 120


def thumbnail(source: Source, side: int) -> Image.Image:
    return ImageOps.pad(source.image(side), (side, side), Image.Resampling.BICUBIC, "white")


def with_images(split: ImageSplit, panel: Panel, answers: Answers) -> Panel:
    pictures = []
    for row, named in answers.items():
        source, encoded = split.sources[row], io.BytesIO()
        thumbnail(source, _SIDE).save(encoded, "JPEG", quality=88)
        lines = [*(f"{role}: {name}" for role, name in named.items() if name), PurePath(source.name).name]
        pictures.append(Picture(encoded.getvalue(), "\n".join(lines), "jpeg", _SIDE))
    return replace(panel, pictures=pictures, holds="images")
