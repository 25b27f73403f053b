"""Queries and their neighbours, as pictures."""

import io
from dataclasses import replace
from pathlib import PurePath

from PIL import Image

from kdforge import Panel, Picture
from kdforge_plugins.embed.report import Found
from kdforge_plugins.vision.classify.report import thumbnail
from kdforge_plugins.vision.images.split import ImageSplit

_SIDE, _GAP = 72, 8


def with_neighbours(split: ImageSplit, panel: Panel, found: Found) -> Panel:
    pictures = []
    for query, nearest in found.items():
        columns = 1 + max(map(len, nearest.values()))
        sheet, encoded = Image.new("RGB", (columns * _SIDE + _GAP, len(nearest) * _SIDE), "white"), io.BytesIO()
        sheet.paste(thumbnail(split.sources[query], _SIDE), (0, (sheet.height - _SIDE) // 2))
        for line, rows in enumerate(nearest.values()):
            for rank, row in enumerate(rows, 1):
                sheet.paste(thumbnail(split.sources[row], _SIDE), (_GAP + rank * _SIDE, line * _SIDE))
        sheet.save(encoded, "JPEG", quality=88)
        pictures.append(Picture(encoded.getvalue(), PurePath(split.sources[query].name).name, "jpeg", sheet.width))
    lines = " The teacher's are above, and the student's below." * (len(next(iter(found.values()))) > 1)
    return replace(panel, text=f"{panel.text} The query is on the left.{lines}", pictures=pictures, holds="images")
