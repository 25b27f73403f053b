"""`--processes N`: starts the processes with torch's launcher, and reports the first failure as its own."""

import json
import logging
import os
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from kdforge.runtime.devices import cores_each, device_type
from kdforge.runtime.errors import Diverged, Interrupted, RunError, UserError
from kdforge.runtime.signals import signals_raised


def launch(arguments: dict[str, Any], processes: int) -> tuple[Path, dict[str, Any]]:
    if "LOCAL_RANK" in os.environ:
        raise UserError("a launcher has already started this run's processes. Leave out --processes.")
    if (gpus := {"cuda": torch.cuda.device_count(), "mps": 1}.get(device_type(), processes)) < processes:
        raise UserError(f"--processes is {processes}, but there are only {gpus} GPUs, and each process needs its own.")
    overrides = arguments.get("overrides", ())
    arguments["overrides"] = overrides if isinstance(overrides, str | dict) else list(overrides)
    threads = max(min(torch.get_num_threads(), cores_each()) // processes, 1)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
    )
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.launcher").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="kdforge-") as mailbox, signals_raised():
        Path(mailbox, "arguments").write_text(json.dumps(arguments, default=os.fspath))
        killed = ""
        try:
            with suppress(SignalException):  # it has been passed on, and the processes have saved
                elastic_launch(config, sys.executable)("-m", f"{__package__}.worker", mailbox, str(threads))
        except ChildFailedError as failure:
            first = failure.get_first_failure()[1].timestamp
            for rank, child in failure.failures.items():
                # One that dies much later was killed by the launcher, as it hung in NCCL for want of its partner.
                if child.exitcode < 0 and child.signal_name() != "SIGTERM" and child.timestamp <= first + 1:
                    killed = (
                        f"process {rank} was killed by {child.signal_name()}. If memory ran out, set train.micro_batch."
                    )
        if killed:
            raise RunError(killed)
        outcomes = [json.loads(file.read_text()) for file in sorted(Path(mailbox).glob("*.json"))]
    return _settle(outcomes)


def _settle(outcomes: list[dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The earliest failure is the cause: the other processes then fail only for want of a partner."""
    for outcome in outcomes:
        match outcome:
            case {"mistake": message}:
                raise UserError(message)
            case {"stopped": message, "exit_code": code}:
                raise Interrupted(message, code)
            case {"diverged": message}:
                raise Diverged(message)
            case {"failed": message}:
                raise RunError(message)
    finished = next((outcome for outcome in outcomes if outcome["rank"] == 0), None)
    if finished is None:
        raise Interrupted("Stopped.")
    return Path(finished["folder"]), finished["result"]
