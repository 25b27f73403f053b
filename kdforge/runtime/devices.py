"""Which device this machine offers, and how many cores a process may use."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from typing import Any

import joblib
import torch

from kdforge.runtime.errors import UserError, suggest

_VARIABLE = "KDFORGE_DEVICE"


def device_type() -> str:
    """The one that `KDFORGE_DEVICE` names, or else an NVIDIA GPU if there is one."""
    present = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    named = os.environ.get(_VARIABLE) or ("cuda" if present["cuda"] else "cpu")
    if named not in present:
        raise UserError(f'{_VARIABLE} is "{named}", which is no kind of device. {suggest(named, present)}')
    if not present[named]:
        raise UserError(f'{_VARIABLE} is "{named}", but torch {torch.__version__} finds no such device here.')
    return named


def usable(device: torch.device) -> torch.device:
    """torch counts a GPU as available even if it was built with no kernels for it."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        cause = f"torch {torch.__version__} can't compute on {device_name(device)}: {str(error).splitlines()[0]}"
        fix = f"If it was not built for this GPU, install a build that was, or set {_VARIABLE}=cpu."
        raise UserError(f"{cause}. {fix}") from error
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "Apple GPU" if device.type == "mps" else torch.cpu.get_capabilities().get("cpu_name", "")


def native_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"


def without_tf32(benchmark: bool = False) -> AbstractContextManager[Any]:
    """cuDNN would round float32 to 10 bits, and a GPU's losses and scores would then differ from a CPU's."""
    cudnn = torch.backends.cudnn
    return cudnn.flags(cudnn.enabled, benchmark, deterministic=cudnn.deterministic, allow_tf32=False)


def cores_each() -> int:
    """This process's share of the cores that its affinity and its container's quota allow."""
    return max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def fit_threads_to_cores() -> None:
    """torch and Accelerate count the machine's cores, and threads beyond those that are allowed fight each other."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > cores_each():
        torch.set_num_threads(cores_each())


def keep_freed_memory() -> None:
    """Stop glibc from handing large tensors back to the system, whose page faults then cost a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
