"""One of the processes of `--processes N`. It leaves its outcome in the launcher's mailbox."""

import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from kdforge.runtime.errors import Diverged, RunError, UserError
from kdforge.workflows.execute import execute


def _work(mailbox: Path, threads: int) -> None:
    rank = int(os.environ["RANK"])
    os.environ["OMP_NUM_THREADS"] = str(threads)  # or Accelerate picks its own number
    torch.set_num_threads(threads)
    outcome: dict[str, Any]
    try:
        folder, result = execute(**json.loads((mailbox / "arguments").read_text()))
        outcome = {"folder": str(folder), "result": result}
    except UserError as error:
        outcome = {"mistake": str(error)}
    except KeyboardInterrupt as stop:
        outcome = {"stopped": str(stop), "exit_code": getattr(stop, "exit_code", 130)}
    except RunError as error:
        outcome = {"diverged" if isinstance(error, Diverged) else "failed": str(error)}
    except Exception:
        outcome = {"failed": f"process {rank} failed:\n{traceback.format_exc()}"}
    draft = mailbox / f"{rank}.draft"
    draft.write_text(json.dumps(outcome | {"rank": rank}))
    draft.rename(mailbox / f"{time.time_ns()}-{rank}.json")
    if "result" not in outcome:
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)  # NCCL's clean-up would wait for the other processes, which wait for this one
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _work(Path(sys.argv[1]), int(sys.argv[2]))
