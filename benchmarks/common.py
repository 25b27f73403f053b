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
from torchvision import datasets
from torchvision.transforms import v2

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
    name += f", {os.process_cpu_count()} cores" * ON_GPU
    return f"{name}, {'native' if NATIVE_BF16 else 'no'} bf16, torch {torch.__version__}"


def write_images(folder: Path, train: int, val: int, side: int = 256) -> Path:
    """The shipped sample as class folders of JPEG files, enlarged so that decoding and cropping cost something."""
    with np.load(Path(kdforge_plugins.__file__).parent / "vision/datasets/fashion_mnist/sample.npz") as arrays:
        for split, count in (("train", train), ("val", val)):
            pairs = zip(arrays[f"{split}_images"][:count], arrays[f"{split}_labels"], strict=False)
            for number, (pixels, label) in enumerate(pairs):
                (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
                image = Image.fromarray(pixels).convert("RGB").resize((side, side), Image.Resampling.BICUBIC)
                image.save(folder / split / str(label) / f"{number}.jpg", quality=90)
    return folder


def photograph(seed: int, size: tuple[int, int]) -> Image.Image:
    """Detail at every scale, and sensor noise, so that its file is as large and as slow to decode as a camera's."""
    random = np.random.default_rng(seed)
    layers = (Image.frombytes("RGB", (4 * n, 3 * n), random.bytes(36 * n * n)).resize(size) for n in (3, 20, 100))
    pixels = sum(np.float32(weight) * np.asarray(layer) for weight, layer in zip((0.7, 0.2, 0.1), layers, strict=True))
    return Image.fromarray((pixels + 3 * random.standard_normal((*size[::-1], 1), "f")).clip(0, 255).astype(np.uint8))


def write_photographs(folder: Path, train: int, val: int, size: tuple[int, int] = (500, 375)) -> Path:
    """Ten classes of made-up photographs, by default of ImageNet's usual size."""

    def write(number: int) -> None:
        path = folder / ("train" if number < train else "val") / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photograph(number, size).save(path, quality=90)

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(write, range(train + val)))
    return folder


def tuned_images(folder: Path, size: int = 224, scale: float = 0.5) -> datasets.ImageFolder:
    """As torchvision's guide advises for speed: crops of tensors of bytes, which the device then normalises."""
    crop = v2.RandomResizedCrop(size, (scale, 1), interpolation=v2.InterpolationMode.BICUBIC)
    return datasets.ImageFolder(folder, v2.Compose([v2.PILToTensor(), crop, v2.RandomHorizontalFlip()]))


def tuned_loading(batch_size: int = 64) -> dict:
    workers = min(16, os.process_cpu_count())
    return {"batch_size": batch_size, "num_workers": workers, "pin_memory": ON_GPU, "persistent_workers": True}


def normalised(images: torch.Tensor) -> torch.Tensor:
    return images.to(DEVICE, non_blocking=True).contiguous(memory_format=torch.channels_last).mul(2 / 255).sub_(1)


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
