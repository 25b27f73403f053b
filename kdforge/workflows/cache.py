"""Lists and clears what kdforge has stored."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from kdforge.runtime.cache_users import in_use_since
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


def entries(names: Sequence[str] = ()) -> dict[Path, dict[str, Any]]:
    """Those with these IDs, or all, by their folders."""
    stored = _stored()
    by_id = {row["id"]: path for path, row in stored.items()}
    for name in names:
        if name not in by_id:
            raise UserError(f'the cache has no entry "{name}". {suggest(name, by_id)}'.strip())
    return {by_id[name]: stored[by_id[name]] for name in names or by_id}


def clear(chosen: dict[Path, dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns those that were cleared, and those that were kept because a running job may be using them."""
    since, cleared, kept = in_use_since(), [], []
    for path, row in chosen.items():
        if since is not None and (row["id"] in _WHOLE or _last_used(path) >= since - 1):
            kept.append(row)
        else:
            shutil.rmtree(path)
            cleared.append(row)
    return cleared, kept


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
