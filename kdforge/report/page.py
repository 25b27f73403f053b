"""Panels to HTML."""

import base64
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from kdforge.console import printable
from kdforge.files import replacing
from kdforge.parts.panel import Panel

REPORT_FILE = "report.html"


def write_page(folder: Path, title: str, verdict: str, panels: Sequence[Panel]) -> None:
    with replacing(folder / REPORT_FILE) as draft:
        draft.write_text(_macros().page(title, verdict, panels), encoding="utf-8")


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
