"""A run's folder, held by one job at a time and written by its first process."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from kdforge.api.models import Origin, Student
from kdforge.artifacts.origin import ORIGIN_FILE, write_origin
from kdforge.engine.checkpoints import Checkpoints
from kdforge.engine.log import LOG_FILE
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import publish, replacing
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.records import read_json, write_json

_LOCK = ".lock"


def new_folder(name: str) -> Path:
    """Make a folder under `runs/` that no other run has."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


class RunFolder:
    def __init__(self, path: Path, hardware: Hardware) -> None:
        self.path, self._hardware = path, hardware
        self.student = path / "student"
        self.checkpoints = Checkpoints(path, hardware)

    @classmethod
    @contextmanager
    def claim(
        cls, path: Path, hardware: Hardware, resume: bool, wait: bool = False, kind: str = "run"
    ) -> Iterator[RunFolder]:
        """Hold the folder, which `KIND.json` marks. If the job fails before it writes anything, no folder is left."""
        with ExitStack() as stack:
            hardware.on_main(lambda: stack.enter_context(_locked(path, resume, wait, kind)))
            folder = cls(path, hardware)
            stack.callback(folder.checkpoints.close)
            yield folder

    def read(self, name: str) -> dict[str, Any] | None:
        return self._hardware.on_main(lambda: read_json(self.path / name))

    def write(self, name: str, content: dict[str, Any]) -> None:
        if self._hardware.is_main:
            write_json(self.path / name, content)

    @contextmanager
    def begun(self, recipe: dict[str, Any], record: dict[str, Any]) -> Iterator[None]:
        """Mark the folder as a run's. After a mistake it is freed for the corrected recipe, unless it holds work."""
        self.write("run.json", {"recipe": recipe, **record})
        if self._hardware.is_main:
            with replacing(self.path / "recipe.toml") as draft:
                draft.write_text(tomli_w.dumps(recipe), encoding="utf-8")
        try:
            yield
        except UserError:
            if self._hardware.is_main and not (self.checkpoints.log.size() or self.checkpoints.exist()):
                for name in ("audition.json", LOG_FILE, "recipe.toml", "run.json"):
                    (self.path / name).unlink(missing_ok=True)
            raise

    def save_student(self, student: Student, origin: Origin) -> None:
        if not self._hardware.is_main:
            return
        draft = self.path / ".student.draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        student.save(draft)
        write_origin(origin, draft, replacing=self.student)
        for file in draft.iterdir():
            if file.is_file():
                shutil.copymode(draft / ORIGIN_FILE, file)  # safetensors makes its files readable by their owner alone
                publish(file, file)
        if not self.student.exists():
            draft.rename(self.student)
            return
        # One by one, so that there is never no student. The origin goes first, and has both versions' checksums.
        for file in sorted(draft.iterdir(), key=lambda file: file.name != ORIGIN_FILE):
            file.replace(self.student / file.name)
        draft.rmdir()


@contextmanager
def _locked(path: Path, resume: bool, wait: bool, kind: str) -> Iterator[None]:
    def is_empty() -> bool:
        return all(file.name == _LOCK or file.match(".*.draft") for file in path.iterdir())

    def refuse_others_files() -> None:
        if not (path / f"{kind}.json").exists() and not is_empty():
            raise UserError(f"{path} already holds files that are no {kind}'s. Give --out a new or empty folder.")

    was_there = path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
        refuse_others_files()
        lock = FileLock(path / _LOCK)
        lock.acquire(blocking=wait)
    except Timeout:
        raise UserError(f"another job is writing to {path}. Wait for it, or give --out another folder.") from None
    except OSError as error:
        raise UserError(f"can't write the run to {path}: {error.strerror}. Give --out another folder.") from error
    try:
        if not resume and not is_empty():
            raise UserError(f"{path} already holds a run. Add --resume to continue it, or give --out a new folder.")
        yield
    finally:
        if is_empty():
            (path / _LOCK).unlink(missing_ok=True)
        lock.release()
        if not was_there:
            with suppress(OSError):
                path.rmdir()  # fails unless it is empty
