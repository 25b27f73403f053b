"""Writes docs/reference.md from the code. With --check, fails if that page is out of date."""

import sys
from collections import defaultdict
from pathlib import Path

from kdforge.cli.list_plugins import details_of, option_cells, options_table
from kdforge.recipe.schema import Export, Head, Teaching, Train, Views
from kdforge.registry.hooks import HOOK_OF_KIND
from kdforge.registry.registry import Registry

PAGE = Path(__file__).parent.parent / "docs/reference.md"
APART = ("run", "transformers_text", "edsr", "custom_enlarger", "text", "photographs", "clips", "text_module")
APART += ("given_texts", "given_tensors", "image_text")
SHARED_BY = 5  # an option that this many parts of a kind have is listed once


def table(rows: list[tuple[str, ...]]) -> list[str]:
    lines = [f"| `{name}` | {' | '.join(cells)} |" for name, *cells in rows]
    return ["| Key | Takes | Default | Meaning |", "|---|---|---|---|", *lines, ""] if rows else []


def cells_of(options: list[dict]) -> list[tuple[str, ...]]:
    return [tuple(option_cells(option)) for option in options]


def page() -> str:
    lines = [
        "# Reference",
        "",
        "Written by `python scripts/write_reference.py`. `kdforge list-plugins NAME` shows the same.",
        "",
    ]
    lines += ["## The core's keys", "", "### Above the first table", "", *table(cells_of(options_table(Head)))]
    lines += ["### `[train]`", "", *table(cells_of(options_table(Train)))]
    lines += ["### `[export]`", "", *table(cells_of(options_table(Export)))]
    lines += [
        "### In other tables",
        "",
        *table(cells_of(options_table(Views, "augment.") + options_table(Teaching, "teacher."))),
    ]
    parts = defaultdict(dict)
    for entry in Registry().entries:
        if entry.package == "kdforge":
            parts[entry.kind][entry.name] = details_of(entry)
    for kind in filter(parts.get, HOOK_OF_KIND):
        rows = {name: cells_of(details["options"]) for name, details in parts[kind].items()}
        sharing = [name for name, own in rows.items() if len(own) > SHARED_BY and name not in APART]
        common = (
            [row for row in rows[sharing[0]] if all(row in rows[name] for name in sharing)]
            if len(sharing) >= SHARED_BY
            else []
        )
        lines += [f"## {HOOK_OF_KIND[kind].removeprefix('kdforge_').title()}", ""]
        if common:
            lines += [f"These keys are shared by {', '.join(f'`{name}`' for name in sharing)}.", "", *table(common)]
        for name, details in parts[kind].items():
            own = [row for row in rows[name] if name not in sharing or row not in common]
            lines += [f"### {kind} `{name}`", "", details["description"], "", *table(own)]
    return "\n".join(lines)


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        raise SystemExit("docs/reference.md is out of date. Run: python scripts/write_reference.py")
