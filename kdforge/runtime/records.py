"""Versioned JSON files. Nothing here imports torch."""

import json
from pathlib import Path
from typing import Any

from kdforge.runtime.errors import UserError
from kdforge.runtime.files import replacing

FORMAT = 4


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT} | content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """None if the file isn't there."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format"])
    except FileNotFoundError, NotADirectoryError:
        return None
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged, or is not kdforge's: {error!r}.") from error
    refuse_newer(version, path.parent)
    return content


def refuse_newer(version: int, path: Path) -> None:
    if version > FORMAT:
        raise UserError(
            f"{path} was written by a newer kdforge: its format is {version}, and this version reads up to "
            f"{FORMAT}. Upgrade kdforge."
        )
