"""`kdforge cache`: lists and clears what kdforge has stored."""

import json
import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from kdforge.console import Console
from kdforge.errors import UserError, suggest
from kdforge.files import cache_folder

# Only these are kdforge's: KDFORGE_CACHE may name a folder that holds other things too.
_WITH_ENTRIES = {"teacher": ("teacher outputs", "about.json"), "finetuned": ("fine-tuned teacher", "run.json")}
_WHOLE = {"fitted": "fitted probes", "scans": "checked files", "downloads": "data sets"}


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
    total = f"{sum(row['bytes'] for row in chosen.values()) / 1e6:,.1f} MB"
    if action == "clear":
        for path in chosen:
            shutil.rmtree(path)
        console.say(f"Cleared {total} from {cache_folder()}")
        return
    rows = [
        [row["id"], row["kind"], row["model"], str(row["samples"] or ""), f"{row['bytes'] / 1e6:,.1f}", row["used"]]
        for row in chosen.values()
    ]
    if rows:
        console.table(["id", "kind", "model", "samples", "MB", "last used"], rows)
    console.say(f"{total} in {cache_folder()}")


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
    files = [file.stat() for file in folder.rglob("*") if file.is_file()]
    used = datetime.fromtimestamp(max((file.st_mtime for file in files), default=folder.stat().st_mtime))
    size = sum(file.st_size for file in files)
    return {
        "id": name,
        "kind": kind,
        "model": about.get("model", ""),
        "samples": about.get("samples"),
        "bytes": size,
        "used": f"{used:%Y-%m-%d %H:%M}",
    }
