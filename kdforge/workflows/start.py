"""Starts a run in this process or in several. Nothing heavy is imported until then."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdforge.runtime.errors import UserError


@dataclass(frozen=True)
class Result:
    """A finished run or comparison: its folder, and what its `result.json` holds."""

    folder: Path
    record: dict[str, Any]

    @property
    def metrics(self) -> dict[str, float]:
        return self.record["metrics"]

    @property
    def report(self) -> str:
        """The HTML of its report, or nothing if the recipe wrote none."""
        page = self.folder / "report.html"
        return page.read_text(encoding="utf-8") if page.exists() else ""

    def _repr_html_(self) -> str | None:
        """For a notebook: the report, in a box that keeps its styles to itself."""
        style = "width: 100%; height: 42em; border: 1px solid #dde1ea; background: #fff"
        return (
            f'<iframe sandbox style="{style}" srcdoc="{html.escape(report)}"></iframe>'
            if (report := self.report)
            else None
        )


def check_processes(processes: int) -> None:
    if processes < 1:
        raise UserError(f"--processes should be 1 or more, not {processes}.")


def start(processes: int, **arguments: Any) -> Result:
    """`execute`, here or in several processes."""
    if processes > 1:
        from kdforge.workflows.launch import launch

        return Result(*launch(arguments, processes))
    from kdforge.workflows.execute import execute

    return Result(*execute(**arguments))
