"""Checks that every image decodes and hashes it, and remembers both until the file changes."""

import hashlib
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from kdforge import Console, cache_folder, digest, replacing
from kdforge_plugins.vision.images import decode
from kdforge_plugins.vision.images.sources import Source

_CHUNK = 64
_SETTLED_NS = 2_000_000_000  # a file changed more recently could change again without its times moving
_SLOW_SECONDS = 0.001  # for one image; below it, threads only fight over the interpreter


def scan(sources: Sequence[Source], name: object, noun: str, console: Console) -> list[bytes | str]:
    """For each source, its `checked_hash`, or else what is wrong with it. `name` tells the data set."""
    path = cache_folder() / "kdforge-scans" / f"{digest(name, noun, decode.VERSION)}.npz"
    known, started = _recalled(path), time.time_ns()
    keys = [_key(source, started) for source in sources]
    results: list[bytes | str] = [known.get(key, b"") for key in keys]
    todo = [number for number, result in enumerate(results) if not result]
    if not todo:
        return results

    def check(number: int) -> None:
        try:
            results[number] = sources[number].checked_hash()
        except decode.BadImage as error:
            results[number] = str(error)

    try:
        with (
            console.progress(f"Checking {noun}", len(todo), noun) as meter,
            ThreadPoolExecutor(torch.get_num_threads()) as pool,
        ):
            slow = False
            for start in range(0, len(todo), _CHUNK):
                chunk, cpu_before, wall_before = todo[start : start + _CHUNK], time.process_time(), time.monotonic()
                list((pool.map if slow else map)(check, chunk))
                slow = max(time.process_time() - cpu_before, time.monotonic() - wall_before) > _SLOW_SECONDS * len(
                    chunk
                )
                meter.advance(len(chunk))
    finally:  # an interrupted scan keeps what it has done
        found = {
            key: result
            for key, result in zip(keys, results, strict=True)
            if key and result and isinstance(result, bytes)
        }
        if found.keys() - known.keys():
            _remember(path, known | found if len(known) <= 2 * max(len(sources), 1_000_000) else found)
    return results


def _key(source: Source, now_ns: int) -> bytes:
    stamp = source.stamp()
    if stamp is None or now_ns - source.changed_ns < _SETTLED_NS:
        return b""
    return hashlib.sha256(f"{source.name}\0{stamp}".encode(errors="surrogateescape")).digest()[:16]


def _recalled(path: Path) -> dict[bytes, bytes]:
    with suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile), path.open("rb") as file:
        table = np.load(file)["rows"]
        packed, width = table.tobytes(), table.shape[1]
        return {packed[at : at + 16]: packed[at + 16 : at + width] for at in range(0, len(packed), width)}
    return {}


def _remember(path: Path, known: dict[bytes, bytes]) -> None:
    packed = np.frombuffer(b"".join(key + value for key, value in known.items()), np.uint8)
    with suppress(OSError), replacing(path) as draft, draft.open("wb") as file:  # it only saves time
        np.savez(file, rows=packed.reshape(len(known), -1))
