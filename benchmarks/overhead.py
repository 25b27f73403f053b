"""Epochs on stored outputs, against a bare PyTorch loop that trains the student on tensors already in memory.

The two take turns in one process, so that both get the same allocator, convolutions and noise. kdforge's turn includes
loading its views, four losses, logging, and the checkpoints that fall due. Argument: the images, a multiple of 64.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import timm
import torch
from common import (
    DEVICE,
    NATIVE_BF16,
    ON_GPU,
    STUDENT,
    hardware,
    print_header,
    print_row,
    write_photographs,
    write_recipe,
)

import kdforge
from kdforge.engine.loop import StageRun
from kdforge_plugins.vision.models.convolutions import cpu_convolutions

Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


def bare_loop(student: str = STUDENT, swap: Callable = cpu_convolutions) -> Callable[[Batches], float]:
    """A function that trains on some batches, and returns its rate in images a second."""
    model = timm.create_model(student, num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(batches: Batches) -> float:
        count, started = 0, time.perf_counter()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True), nullcontext() if ON_GPU else swap(model):
            for images, labels in batches:
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=NATIVE_BF16):
                    loss = torch.nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                count += len(images)
        loss.item()
        return count / (time.perf_counter() - started)

    return train


def in_memory(size: int, images: int, batch_size: int = 64) -> Batches:
    pixels = torch.randn(batch_size, 3, size, size, device=DEVICE).to(memory_format=torch.channels_last)
    return [(pixels, torch.randint(10, (batch_size,), device=DEVICE))] * (images // batch_size)


def in_turns(recipe: Path, keys: dict, rival: Callable[[], float], turns: int, epochs: int) -> tuple[float, float]:
    """kdforge's rate over all its turns of `epochs` epochs, and the rival's median. A first turn warms both up."""
    epoch, ours, theirs, started = StageRun._epoch, [], [], time.perf_counter()

    def taking_turns(self: StageRun, *arguments: object) -> None:
        nonlocal started
        if self.at.epoch and self.at.epoch % epochs == 0:
            self.state.checkpoints.wait()  # or the rival would pay for this one
            ours.append(epochs * self.order.steps * self.order.size / (time.perf_counter() - started))
            theirs.append(rival())
            started = time.perf_counter()
        epoch(self, *arguments)

    length = (turns + 1) * epochs + 1
    with patch.object(StageRun, "_epoch", taking_turns), tempfile.TemporaryDirectory() as out:
        kdforge.run(recipe, set=keys | {"train.epochs": length, "train.eval_every": length}, out=out, quiet=True)
    return statistics.harmonic_mean(ours[1:]), statistics.median(theirs[1:])


def main(images: int) -> None:
    print(f"{hardware()}; {images} JPEG files of 500 x 375; rates in images a second")
    print_header("Student", "kdforge", "Bare loop", "Share (target 95%)")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KDFORGE_CACHE"] = f"{scratch}/cache"
        data = write_photographs(Path(scratch, "data"), images, val=64)
        for size, turns, epochs in ((64, 5, 4), (224, 3, 1)):
            recipe = write_recipe(Path(scratch, "recipe.toml"), data, size, 1, views=1, pretrained=False)
            bare = partial(bare_loop(), in_memory(size, images * epochs))
            ours, theirs = in_turns(recipe, {"teacher.size": 64}, bare, turns, epochs)
            print_row(f"{size} px", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.0%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 640)
