"""Panels to HTML."""

import base64
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from kdforge.api.panel import Panel
from kdforge.runtime.console import printable
from kdforge.runtime.files import replacing

REPORT_FILE = "report.html"


def write_page(
    folder: Path, title: str, verdict: str, findings: Sequence[str], panels: Sequence[Panel], with_samples: bool
) -> None:
    panels = [panel for panel in panels if with_samples or not panel.holds]
    held = sorted({panel.holds for panel in panels if panel.holds})
    with replacing(folder / REPORT_FILE) as draft:
        draft.write_text(_macros().page(title, verdict, findings, held, panels), encoding="utf-8")


def replace_panel(folder: Path, panel: Panel) -> None:
    """Bring the section of the same title up to date, if there is a report. Users' text can't pass for one."""
    path = folder / REPORT_FILE
    if path.exists():
        section = re.compile(f'<section data-title="{re.escape(panel.title)}">.*?</section>', re.DOTALL)
        page = section.sub(lambda _: _macros().section(panel), path.read_text(encoding="utf-8"), count=1)
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8")


@cache
def _macros() -> Any:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["base64"] = lambda encoded: base64.b64encode(encoded).decode()
    return environment.get_template("page.html").module
