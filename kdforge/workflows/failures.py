"""Failures of the machine, put in words."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from kdforge.runtime.errors import DISK_FULL, Interrupted, RunError, UserError


@contextmanager
def resumable(path: Path) -> Iterator[None]:
    command = f"Continue with: kdforge resume {shlex.quote(str(path))}"
    try:
        yield
    except Interrupted as stop:
        raise Interrupted(f"Stopped. {command}", stop.exit_code) from None
    except RunError as error:
        raise (RunError(f"{error} {command}") if error.resumable else error) from error.__cause__


@contextmanager
def explained() -> Iterator[None]:
    """Turn the failures that a machine's limits cause into words that name the fix."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            advice = "Set train.micro_batch, or lower it: the losses still see the whole batch."
            raise RunError(f"out of memory. {advice}", resumable=True) from error
        raise
    except ValueError as error:
        if "more than 1 value per channel" in str(error):
            message = "batch norm got a single sample. Give each process and each train.micro_batch two or more."
            raise UserError(message, "train.batch_size") from error
        raise
    except (OSError, SafetensorError) as error:
        if isinstance(error, SafetensorError) or error.errno in DISK_FULL:
            raise RunError(f"can't write to disk: {error}. What was saved is whole.", resumable=True) from error
        raise
