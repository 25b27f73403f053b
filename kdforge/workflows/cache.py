"""`kdforge cache`: lists and clears what kdforge has stored."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from kdforge.runtime.cache_users import in_use_since
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError, suggest
from kdforge.runtime.files import cache_folder

# Only these are kdforge's: KDFORGE_CACHE may name a folder that holds other things too.
_WITH_ENTRIES = {
    "teacher": ("teacher outputs", "about.json"),
    "finetuned": ("fine-tuned teacher", "run.json"),
    "kdforge-decoded": ("decoded samples", "about.json"),
}
_WHOLE = {
    "fitted": "fitted probes",
    "scans": "checked files",
    "downloads": "data sets",
    "trained": "exports' samples",
    "unpacked": "unpacked archives",
}


def cache(action: str = "list", entries: list[str] | None = None, as_json: bool = False) -> None:
    console, stored = Console(), _stored()
    if action == "list" and as_json:
        print(json.dumps(list(stored.values()), indent=2))
        return
    by_id = {row["id"]: path for path, row in stored.items()}
    for entry in entries or ():
        if entry not in by_id:
            raise UserError(f'the cache has no entry "{entry}". {suggest(entry, by_id)}'.strip())
    chosen = {by_id[entry]: stored[by_id[entry]] for entry in entries or by_id}
    if action == "clear":
        _clear(chosen, console)
        return
    rows = [
        [row["id"], row["kind"], row["model"], str(row["samples"] or ""), f"{row['bytes'] / 1e6:,.1f}", row["used"]]
        for row in chosen.values()
    ]
    if rows:
        console.table(["id", "kind", "model", "samples", "MB", "last used"], rows)
    console.say(f"{_total(chosen.values())} in {cache_folder()}")


def _clear(chosen: dict[Path, dict[str, Any]], console: Console) -> None:
    since, cleared, kept = in_use_since(), [], []
    for path, row in chosen.items():
        if since is not None and (row["id"] in _WHOLE or _last_used(path) >= since - 1):
            kept.append(row)
        else:
            shutil.rmtree(path)
            cleared.append(row)
    console.say(f"Cleared {_total(cleared)} from {cache_folder()}")
    if kept:
        console.say(f"Kept {_total(kept)} that a running job may be using: {', '.join(row['id'] for row in kept)}")


def _total(rows: Iterable[dict[str, Any]]) -> str:
    return f"{sum(row['bytes'] for row in rows) / 1e6:,.1f} MB"


def _files(folder: Path) -> Iterator[os.stat_result]:
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a running job's draft
            yield from [file.stat()] if file.is_file() else []


def _last_used(folder: Path) -> float:
    return max((file.st_mtime for file in _files(folder)), default=folder.stat().st_mtime)


def _stored() -> dict[Path, dict[str, Any]]:
    root, stored = cache_folder(), {}
    for name, (kind, about_file) in _WITH_ENTRIES.items():
        for folder in sorted(root.glob(f"{name}/{'[0-9a-f]' * 32}")):
            about = {}
            with suppress(OSError, ValueError):
                about = json.loads((folder / about_file).read_bytes())
            stored[folder] = _row(folder, folder.name[:12], kind, about)
    for name, kind in _WHOLE.items():
        if (root / f"kdforge-{name}").is_dir():
            stored[root / f"kdforge-{name}"] = _row(root / f"kdforge-{name}", name, kind, {})
    return stored


def _row(folder: Path, name: str, kind: str, about: dict[str, Any]) -> dict[str, Any]:
    used, size = datetime.fromtimestamp(_last_used(folder)), sum(file.st_size for file in _files(folder))
    return {
        "id": name,
        "kind": kind,
        "model": about.get("model", ""),
        "samples": about.get("samples"),
        "bytes": size,
        "used": f"{used:%Y-%m-%d %H:%M}",
    }
