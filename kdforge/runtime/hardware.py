"""The device, the precision, and what processes tell each other."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import (
    DistributedDataParallelKwargs,
    InitProcessGroupKwargs,
    check_cuda_p2p_ib_support,
    parse_flag_from_env,
)
from torch import Tensor

from kdforge.runtime import devices
from kdforge.runtime.errors import RunError, UserError
from kdforge.runtime.files import digest
from kdforge.runtime.tensors import jagged, lengths_of, values_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PATIENCE = timedelta(hours=12)  # the others wait while the first process scans a large data set
_SHARDING = {
    "DEEPSPEED": "DeepSpeed",
    "FSDP": "FSDP",
    "MEGATRON_LM": "Megatron-LM",
    "PARALLELISM_CONFIG": "parallelism",
}


class Hardware:
    """Accelerate picks the device and joins the processes.

    Precision stays outside it: Accelerate fixes that once for a whole program, and only for prepared models.
    """

    def __init__(self, precision: str = "fp32", workers: int | None = None) -> None:
        _refuse_sharding()
        devices.keep_freed_memory()
        kind = "cpu" if parse_flag_from_env("ACCELERATE_USE_CPU") else devices.device_type()
        on_cpu = kind == "cpu"
        if kind == "cuda" and not check_cuda_p2p_ib_support():  # Accelerate refuses these GPUs unless told so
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
        self.device = torch.device("cpu") if on_cpu else devices.usable(self.accelerator.device)
        self.rank, self.world_size = self.accelerator.process_index, self.accelerator.num_processes
        self.is_main, self.is_local_main = self.rank == 0, self.accelerator.is_local_main_process
        devices.fit_threads_to_cores()
        self.workers = workers if workers is not None else 0 if on_cpu else min(8, devices.cores_each() - 1)
        self.synchronises_batch_norm = self.world_size > 1 and kind == "cuda"
        # Flags and objects go by the host, so that agreeing on them never waits for a GPU.
        self._host_group = _gloo_group() if self.world_size > 1 and not on_cpu else None
        self.precision = (
            self.on_main(lambda: devices.native_precision(self.device)) if precision == "auto" else precision
        )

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
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Leave the calling program's random state and cuDNN settings as they were."""
        forked = {} if self.device.type == "cpu" else {"device_type": self.device.type}
        with torch.random.fork_rng([self.device] * bool(forked), **forked), devices.without_tf32():
            yield

    def place(self, tensor: Tensor) -> Tensor:
        """To the device without waiting for it, which takes pinned memory."""
        is_pinned = tensor.is_cpu and self.device.type == "cuda" and not tensor.is_nested
        return (tensor.pin_memory() if is_pinned else tensor).to(self.device, non_blocking=is_pinned)

    def share_of(self, rows: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """This process's rows, and every process's count. One with none gets a filler row, which `gather` drops."""
        shares = np.array_split(rows, self.world_size)
        return shares[self.rank] if len(shares[self.rank]) else rows[:1], [len(share) for share in shares]

    def gather(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        """Every process's rows in order, with no gradient."""
        if self.world_size == 1:
            return tensor.detach()
        if tensor.is_nested:
            lengths = self.gather(lengths_of(tensor), counts)
            totals = [int(share.sum()) for share in lengths.split(list(counts))]
            return jagged(self.gather(values_of(tensor), totals), lengths)
        padded = tensor.new_zeros(max(counts), *tensor.shape[1:])
        padded[: counts[self.rank]] = tensor.detach()[: counts[self.rank]]
        shares = self.accelerator.gather(padded).chunk(self.world_size)
        return torch.cat([share[:count] for share, count in zip(shares, counts, strict=True)])

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            tensor.copy_(self.accelerator.reduce(tensor.contiguous(), "sum"))

    def all_reduce_max(self, values: np.ndarray) -> np.ndarray:
        """The elementwise maximum over the processes."""
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group)
        return tensor.numpy().astype(values.dtype)

    def on_main[Value](self, compute: Callable[[], Value]) -> Value:
        """Run `compute` in the first process. All get its result, or its error."""
        if self.world_size == 1:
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

    def from_local_main[Value](self, value: Value) -> Value:
        """That of this machine's first process. Every process waits here for all the others."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._host_group)
        return values[self.rank - self.accelerator.local_process_index]

    def wait_for_all(self) -> None:
        self.all_reduce_max(np.zeros(1))

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            shared = tensor.contiguous()
            dist.broadcast(shared, 0)
            tensor.copy_(shared)

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.device.type,
            "name": devices.device_name(self.device),
            "processes": self.world_size,
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "tf32": self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32",
        }


@cache
def _gloo_group() -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def _refuse_sharding() -> None:
    for flag, name in _SHARDING.items():
        if parse_flag_from_env(variable := f"ACCELERATE_USE_{flag}"):
            raise UserError(
                f"Accelerate is configured for {name} ({variable}), but kdforge keeps the whole student in every "
                "process. Launch with `--multi_gpu`, or use `kdforge run --processes N`."
            )
