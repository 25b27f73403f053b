"""The device, the precision, and what processes tell each other."""

import ctypes
import os
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs, check_cuda_p2p_ib_support
from torch import Tensor

from kdforge.errors import RunError, UserError
from kdforge.files import digest

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PATIENCE = timedelta(hours=12)  # the others wait while the first process scans a large data set


class Hardware:
    """Accelerate picks the device and joins the processes.

    Precision stays outside it: Accelerate fixes that once for a whole program, and only for prepared models.
    """

    def __init__(self, precision: str = "fp32", workers: int | None = None) -> None:
        keep_freed_memory()
        on_cpu = not torch.cuda.is_available()
        if not on_cpu and not check_cuda_p2p_ib_support():  # Accelerate refuses these GPUs unless told so
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
        handlers: list[Any] = [
            DistributedDataParallelKwargs(find_unused_parameters=True),
            InitProcessGroupKwargs(backend=None, timeout=_PATIENCE),  # a named one would be used by a lone process too
        ]
        self.accelerator = Accelerator(
            cpu=on_cpu,
            mixed_precision="no",
            gradient_accumulation_steps=1,
            dynamo_backend="no",
            kwargs_handlers=handlers,
        )
        self.device = torch.device("cpu") if on_cpu else self.accelerator.device
        self.rank, self.world = self.accelerator.process_index, self.accelerator.num_processes
        self.is_main = self.rank == 0
        cores_each = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.workers = workers if workers is not None else 0 if on_cpu else min(8, max(cores_each - 1, 0))
        # Flags and objects go by the host, so that agreeing on them never waits for a GPU.
        self._host_group = _gloo_group() if self.world > 1 and not on_cpu else None
        self.precision = self.on_main(self._native_precision) if precision == "auto" else precision
        if not on_cpu:
            torch.backends.cudnn.benchmark = True  # every training batch has the same shape

    def _native_precision(self) -> str:
        if self.device.type == "cuda":
            major, _ = torch.cuda.get_device_capability(self.device)
            return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
        capabilities = torch.cpu.get_capabilities()
        return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        reduced = enabled and self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if reduced else None, enabled=reduced)

    def seed(self, *key: object) -> None:
        """Make the next random numbers a function of `key` alone, so that no random state needs saving."""
        seed = int(digest(*key)[:15], 16)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def own_random_numbers(self) -> AbstractContextManager[Any]:
        """Leave the calling program's random state as it was."""
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def place(self, tensor: Tensor) -> Tensor:
        """To the device without waiting for it, which takes pinned memory."""
        goes_to_gpu = tensor.is_cpu and self.device.type == "cuda"
        return tensor.pin_memory().to(self.device, non_blocking=True) if goes_to_gpu else tensor

    def share_of(self, rows: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """This process's rows, and every process's count. One with none gets a filler row, which `gather` drops."""
        shares = np.array_split(rows, self.world)
        return shares[self.rank] if len(shares[self.rank]) else rows[:1], [len(share) for share in shares]

    def gather(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        """Every process's rows in order, with no gradient."""
        if self.world == 1:
            return tensor.detach()
        padded = tensor.new_zeros(max(counts), *tensor.shape[1:])
        padded[: counts[self.rank]] = tensor.detach()[: counts[self.rank]]
        shares = self.accelerator.gather(padded).chunk(self.world)
        return torch.cat([share[:count] for share, count in zip(shares, counts, strict=True)])

    def largest(self, values: np.ndarray) -> np.ndarray:
        """The elementwise maximum over the processes."""
        if self.world == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group)
        return tensor.numpy().astype(values.dtype)

    def on_main[Value](self, compute: Callable[[], Value]) -> Value:
        """Run `compute` in the first process. All get its result, or its error."""
        if self.world == 1:
            return compute()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [compute()]
            except (UserError, RunError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self._host_group)
        if isinstance(outcome[0], UserError | RunError):
            raise outcome[0]
        return outcome[0]

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.world > 1 else ():
            shared = tensor.contiguous()
            dist.broadcast(shared, 0)
            tensor.copy_(shared)

    def describe(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "device": self.device.type,
            "name": torch.cuda.get_device_name(self.device) if on_gpu else torch.cpu.get_capabilities().get("cpu_name"),
            "processes": self.world,
            "threads": torch.get_num_threads(),
            "precision": self.precision,
        }


@cache
def _gloo_group() -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def keep_freed_memory() -> None:
    """Stop glibc from handing large tensors back to the system, whose page faults then cost a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
