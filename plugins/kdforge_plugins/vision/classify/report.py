"""The report's panel of the images that the models disagree on."""

import io
from dataclasses import replace
from pathlib import PurePath

from PIL import Image, ImageOps

from kdforge import Panel, Picture
from kdforge_plugins.classify.report import Answers, ClassReport
from kdforge_plugins.vision.images.split import ImageSplit

_SIDE = 120


class ImageReport(ClassReport):
    def showing(self, panel: Panel, answers: Answers) -> Panel:
        pictures, split = [], self._data.val
        for row, named in answers.items() if isinstance(split, ImageSplit) else ():
            source, encoded = split.sources[row], io.BytesIO()  # type: ignore[attr-defined]
            ImageOps.pad(source.image(_SIDE), (_SIDE, _SIDE), Image.Resampling.BICUBIC, "white").save(
                encoded, "JPEG", quality=88
            )
            lines = [*(f"{role}: {name}" for role, name in named.items() if name), PurePath(source.name).name]
            pictures.append(Picture(encoded.getvalue(), "\n".join(lines), "jpeg", _SIDE))
        return replace(panel, pictures=pictures, holds="images")
