"""Charts as pictures. Their titles are captions, so that users' names stay text."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kdforge.api.panel import Picture

STUDENT, TEACHER, ALONE = "#2563b0", "#d9730d", "#7b8499"
_INCHES, _DOTS_AN_INCH = 3.0, 150

Rows = Sequence[Mapping[str, Any]]


def chart(
    caption: str, draw: Callable[[Any], object], height: float = 0.7, axes: bool = True, scale: float = 1
) -> Picture:
    """`draw` gets matplotlib's axes. `height` is a share of the width, and `scale` enlarges both."""
    from matplotlib.figure import Figure

    figure = Figure((_INCHES * scale, _INCHES * scale * height), _DOTS_AN_INCH)
    left, below = 0.19 / scale, 0.13 / scale / height
    area = figure.add_axes((left, below, 0.96 - left, 0.95 - below) if axes else (0.02, 0.02, 0.96, 0.96))
    area.tick_params(labelsize=7.5)
    area.locator_params(nbins=4)
    area.spines[:].set_color("#b8bfcf")
    if not axes:
        area.set(xticks=[], yticks=[])
    draw(area)
    for label in (area.xaxis.label, area.yaxis.label):
        label.set_fontsize(7.5)
    area.yaxis.get_offset_text().set_fontsize(6)
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png")
    return Picture(encoded.getvalue(), caption, width=round(Picture.width * scale))


def curve(caption: str, lines: Sequence[tuple[str, str, Rows, str]]) -> Picture:
    """Each line is a label, a colour, a log's rows, and the key to draw against the step."""

    def draw(area: Any) -> None:
        for label, colour, rows, key in lines:
            if points := [(row["step"], row[key]) for row in rows if key in row]:
                area.plot(*zip(*points, strict=True), ".-" if len(points) < 30 else "-", color=colour, label=label)
        area.set_xlabel("step", labelpad=1)
        labelled = dict(zip(*reversed(area.get_legend_handles_labels()), strict=True))
        if len(labelled) > 1:
            area.legend(labelled.values(), labelled, fontsize=7.5, frameon=False)

    return chart(caption, draw)
