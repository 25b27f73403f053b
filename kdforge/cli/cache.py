"""`kdforge cache`."""

import json
from collections.abc import Iterable
from typing import Any

from kdforge.runtime.console import Console
from kdforge.runtime.files import cache_folder
from kdforge.workflows import cache


def main(action: str, entries: list[str], as_json: bool) -> None:
    console, chosen = Console(), cache.entries(entries)
    if action == "clear":
        cleared, kept = cache.clear(chosen)
        console.say(f"Cleared {_total(cleared)} from {cache_folder()}")
        if kept:
            console.say(f"Kept {_total(kept)} that a running job may be using: {', '.join(row['id'] for row in kept)}")
    elif as_json:
        print(json.dumps(list(chosen.values()), indent=2))
    else:
        if chosen:
            console.table(["id", "kind", "model", "samples", "MB", "last used"], map(_cells, chosen.values()))
        console.say(f"{_total(chosen.values())} in {cache_folder()}")


def _cells(row: dict[str, Any]) -> list[str]:
    return [row["id"], row["kind"], row["model"], str(row["samples"] or ""), f"{row['bytes'] / 1e6:,.1f}", row["used"]]


def _total(rows: Iterable[dict[str, Any]]) -> str:
    return f"{sum(row['bytes'] for row in rows) / 1e6:,.1f} MB"
