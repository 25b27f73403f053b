"""What the benchmarks share: files to work on, a timed command, and the hardware's name."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tomli_w
import torch
from PIL import Image

import kdforge_plugins

TEACHER, STUDENT = "coatnet_nano_rw_224.sw_in1k", "resnet18.a1_in1k"
KDFORGE = [sys.executable, "-m", "kdforge"]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
_CPU = torch.cpu.get_capabilities()
_HELD_TO_AVX2 = os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"  # stands in for a CPU without bf16
_CPU_BF16 = bool(_CPU.get("avx512_bf16") or _CPU.get("amx_bf16")) and not _HELD_TO_AVX2
NATIVE_BF16 = torch.cuda.is_bf16_supported(False) if ON_GPU else _CPU_BF16


def hardware() -> str:
    name = torch.cuda.get_device_name() if ON_GPU else f"{_CPU.get('cpu_name')}, {torch.get_num_threads()} threads"
    return f"{name}, {'native' if NATIVE_BF16 else 'no'} bf16, torch {torch.__version__}"


def write_images(folder: Path, train: int, val: int, side: int = 256) -> Path:
    """The shipped sample as class folders of JPEG files, enlarged so that decoding and cropping cost something."""
    with np.load(Path(kdforge_plugins.__file__).parent / "datasets/fashion_mnist/sample.npz") as arrays:
        for split, count in (("train", train), ("val", val)):
            pairs = zip(arrays[f"{split}_images"][:count], arrays[f"{split}_labels"], strict=False)
            for number, (pixels, label) in enumerate(pairs):
                (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
                image = Image.fromarray(pixels).convert("RGB").resize((side, side), Image.Resampling.BICUBIC)
                image.save(folder / split / str(label) / f"{number}.jpg", quality=90)
    return folder


def write_recipe(path: Path, data: Path, size: int, epochs: int, views: int | None, pretrained: bool = True) -> Path:
    tables = {
        "data": {"use": "folder", "path": str(data)},
        "augment": {"views": views} if views else {},
        "teacher": {"use": "coatnet", "model": TEACHER, "pretrained": pretrained},
        "student": {"use": "resnet", "model": STUDENT, "pretrained": pretrained, "size": size},
        "train": {"epochs": epochs, "batch_size": 64, "precision": "fp32" if _HELD_TO_AVX2 else "auto"},
        "loss": {"ce": {}, "hkd": {}, "rkd_distance": {"weight": 25}, "rkd_angle": {"weight": 50}},
    }
    path.write_text(tomli_w.dumps(tables))
    return path


@dataclass
class Timed:
    seconds: float
    peak_bytes: int
    output: str


def timed(*command: object, cache: Path | None = None) -> Timed:
    """Run a command to its end, in a process of its own."""
    environment = os.environ | ({"KDFORGE_CACHE": str(cache)} if cache else {})
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
        with ThreadPoolExecutor(1) as watcher:
            peak = watcher.submit(_peak_bytes, child.pid)
            child.wait()
            seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    if child.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{text}")
    return Timed(seconds, peak.result(), text)


def peak_so_far(pid: int) -> int:
    """From Linux's own high-water mark, or 0 once the process has ended. `getrusage` would count the parent's too."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


def _peak_bytes(pid: int) -> int:
    peak = 0
    while now := peak_so_far(pid):
        peak = now
        time.sleep(0.1)
    return peak


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
