"""What `student/` holds besides the student's own files: how to build it, its source, and what it trained on."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from kdforge.api.hashes import SampleHashes
from kdforge.api.models import Origin
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import digest
from kdforge.runtime.records import read_json, write_json
from kdforge.user_code.sources import Code

ORIGIN_FILE, TRAINED_FILE = "kdforge.json", "trained.hashes"


def write_origin(origin: Origin, folder: Path, replacing: Path) -> None:
    """Into a folder that has the student's own files, and will replace the files of another."""
    code = []
    for each in origin.code:
        files = {name: f"{name}.{digest(text)[:8]}.py" for name, (_, text) in each.modules.items()}
        for name, file in files.items():
            (folder / file).write_bytes(each.modules[name][1])
        code.append({"entry": each.entry, "modules": {n: [str(each.modules[n][0]), f] for n, f in files.items()}})
    if origin.trained is not None:
        (folder / TRAINED_FILE).write_bytes(encoded(origin.trained))
    checked = (*folder.glob("*.safetensors"), *folder.glob(TRAINED_FILE))
    checksums = {file.name: [_checksum(file)] for file in checked}
    if is_whole(replacing):
        checksums = {name: [*new, _checksum(replacing / name)] for name, new in checksums.items()}
    write_json(folder / ORIGIN_FILE, origin.table | {"code": code, "checksums": checksums})


def read_origin(folder: Path) -> Origin:
    table = read_json(folder / ORIGIN_FILE) or {}
    try:
        for name, checksums in table.pop("checksums", {}).items():
            if _checksum(folder / name) not in checksums:
                raise ValueError(f"{name} is not as it was saved")
        code = [
            Code(each["entry"], {n: (Path(p), (folder / f).read_bytes()) for n, (p, f) in each["modules"].items()})
            for each in table.pop("code", ())
        ]
        file = folder / TRAINED_FILE
        return Origin(table, code, decoded(file.read_bytes()) if file.exists() else None)
    except (OSError, AttributeError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise UserError(f"can't load the student in {folder}, which is damaged: {error}.") from error


def is_whole(folder: Path) -> bool:
    with suppress(UserError):
        return bool(read_origin(folder).table)
    return False


def encoded(hashes: SampleHashes) -> bytes:
    return save({name: np.ascontiguousarray(part) for name, part in vars(hashes).items()})


def decoded(content: bytes) -> SampleHashes:
    return SampleHashes(**load(content))


def _checksum(file: Path) -> str:
    with suppress(FileNotFoundError), file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:32]
    return ""
