"""kdforge on a GPU: its speed beside tuned torchdistill and a bare loop, its host syncs, and its objective.

CoAtNet-nano teaches ResNet-18 at 224 px, with random weights and made-up photographs, so it needs no network. It takes
a few minutes. `--tiny` shrinks it until a CPU takes seconds, which shows only that it works.
"""

import argparse
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from common import (
    DEVICE,
    KDFORGE,
    ON_GPU,
    STUDENT,
    hardware,
    normalised,
    print_header,
    print_row,
    timed,
    tuned_images,
    tuned_loading,
    write_photographs,
    write_recipe,
)
from overhead import bare_loop, in_memory, in_turns

import kdforge
from kdforge.engine.log import read_log
from kdforge.engine.loop import StageRun
from kdforge.runtime.records import read_json

PARTS = ("loops", "syncs", "torchdistill", "objective")


class Benchmark:
    def __init__(self, root: Path, images: int, tiny: bool) -> None:
        self.root, self.images, self.size, self.epochs = root, images, 32 if tiny else 224, 2 if tiny else 60
        self.data, self.is_tiny = write_photographs(root / "data", images, val=20 if tiny else 256), tiny
        self.recipe = write_recipe(root / "recipe.toml", self.data, self.size, self.epochs, views=8, pretrained=False)
        self.keys = {"teacher.size": self.size}

    def loops(self) -> None:
        """Epochs on stored outputs, against the student alone on tensors in memory, and on the same files."""
        print_header("Student", "kdforge", "Bare loop", "Share (target 90%)", "Bare loop on the files")
        loader = torch.utils.data.DataLoader(
            tuned_images(self.data / "train", self.size), shuffle=True, drop_last=True, **tuned_loading()
        )
        students = [STUDENT, "mobilenetv4_conv_small"]
        for student, graphs in list(product(students, (False, True)))[: 1 if self.is_tiny else None]:
            keys = self.keys | {"augment.views": 1, "student.use": "timm", "student.model": student}
            keys["train.cuda_graphs"] = graphs
            bare = bare_loop(student)
            rival = partial(bare, in_memory(self.size, self.images))
            ours, theirs = in_turns(self.recipe, keys, rival, *((1, 1) if self.is_tiny else (3, 2)))
            on_files = max(
                bare((normalised(images), labels.to(DEVICE, non_blocking=True)) for images, labels in loader)
                for _ in range(2)
            )
            print_row(
                student.partition(".")[0] + ", with graphs" * graphs,
                f"{ours:,.0f}",
                f"{theirs:,.0f}",
                f"{ours / theirs:.0%}",
                f"{on_files:,.0f}",
            )

    def syncs(self) -> None:
        """Where the host waits for the device in a whole epoch, and how much of that epoch the device is busy."""
        epoch = StageRun._epoch

        def watched(run: StageRun, *arguments: object) -> None:
            if run.at.epoch == 0:
                return epoch(run, *arguments)
            with warnings.catch_warnings(record=True, action="always") as caught, torch.profiler.profile() as profile:
                started = time.perf_counter()
                ON_GPU and torch.cuda.set_sync_debug_mode("warn")
                epoch(run, *arguments)
                ON_GPU and torch.cuda.set_sync_debug_mode("default")
                seconds = time.perf_counter() - started
            waits = Counter(f"{Path(w.filename).name}:{w.lineno}" for w in caught if "synchronizing" in str(w.message))
            kernels = [event for event in profile.events() if event.device_type == torch.profiler.DeviceType.CUDA]
            busy = sum(event.device_time for event in kernels if not event.is_user_annotation) / 1e6
            print(f"\nIn {run.order.steps} steps the host waited {waits.total()} times: {dict(waits)}")
            print(f"Under the profiler they took {seconds:.3f} s, and their kernels and copies {busy:.3f} s.")

        keys = self.keys | {"augment.views": 1, "train.epochs": 2, "data.limit": 3200}
        with patch.object(StageRun, "_epoch", watched):
            kdforge.run(self.recipe, set=keys, out=self.root / "syncs", quiet=True)

    def torchdistill(self) -> None:
        """kdforge's whole command from an empty cache, against torchdistill's steady rate."""
        script, steps = Path(__file__).with_name("torchdistill_rate.py"), 1 if self.is_tiny else 200
        theirs = float(
            timed(sys.executable, script, self.data, self.size, "tuned", steps, self.size).output.split()[-1]
        )
        print_header("Work", "kdforge", "Its time", "Tuned torchdistill", "Ratio (target 3)", "Its seconds")
        for graphs in ("false", "true")[: 1 if self.is_tiny else None]:
            seconds = self._run(graphs, self.root / f"empty {graphs}", {"train.cuda_graphs": graphs})
            ours, result = self.images * self.epochs / seconds, read_json(self.root / graphs / "result.json")
            cells = f"{ours:,.0f}", f"{seconds:.0f} s", f"{theirs:,.0f}", f"{ours / theirs:.2f}x", result["timings"]
            print_row(f"{self.epochs} epochs, 8 views, cuda_graphs = {graphs}", *cells)

    def objective(self) -> None:
        """Each loss at each of the first steps, in float32, here and with the GPU hidden."""
        keys = {"data.limit": 64, "augment.views": 1, "train.batch_size": 32, "train.epochs": 1 if self.is_tiny else 4}
        keys |= {"train.log_every": 1, "train.precision": '"fp32"', "train.optimizer": '"sgd"', "report": "false"}
        self._run("here", self.root / "cache", keys)
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            self._run("cpu", self.root / "cache", keys)
        here, cpu = ([row for row in read_log(self.root / name) if "loss" in row] for name in ("here", "cpu"))
        print_header("Term", "On the CPU, first step", "Relative gap", f"Largest in {len(cpu)} steps")
        for term in (name for name in cpu[0] if name.startswith("loss.")):
            gaps = [abs(ours[term] / theirs[term] - 1) for ours, theirs in zip(here, cpu, strict=True)]
            print_row(term, f"{cpu[0][term]:.5g}", f"{gaps[0]:.1e}", f"{max(gaps):.1e}")

    def _run(self, name: str, cache: Path, keys: dict) -> float:
        changes = [word for key, value in (self.keys | keys).items() for word in ("--set", f"{key}={value}")]
        return timed(*KDFORGE, "run", self.recipe, "--out", self.root / name, *changes, cache=cache).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="by default all")
    parser.add_argument("--images", type=int, default=6400, help="training images, a multiple of 64")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    images = 64 if arguments.tiny else arguments.images
    print(f"{hardware()}; {images:,} JPEG files of 500 x 375; batch 64; rates in images a second")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KDFORGE_CACHE"] = f"{scratch}/cache"
        benchmark = Benchmark(Path(scratch), images, arguments.tiny)
        for part in arguments.parts or PARTS:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
