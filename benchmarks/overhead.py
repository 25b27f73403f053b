"""An epoch on stored outputs, against a bare PyTorch loop that trains the student on tensors already in memory.

The two take turns in one process, so that both get the same allocator and the same noise. kdforge's epoch repeats a
view, and includes loading it, four losses, logging and the checkpoint. Argument: the images, a multiple of 64.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
from common import DEVICE, NATIVE_BF16, ON_GPU, STUDENT, hardware, print_header, print_row, write_images, write_recipe

import kdforge
from kdforge.training.loop import StageRun

IMAGES = int(sys.argv[1]) if sys.argv[1:] else 3968 if ON_GPU else 640


def bare_epoch(size: int):
    model = timm.create_model(STUDENT, num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    images = torch.randn(64, 3, size, size, device=DEVICE).to(memory_format=torch.channels_last)
    labels = torch.randint(10, (64,), device=DEVICE)

    def epoch() -> None:
        for _ in range(IMAGES // 64):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=NATIVE_BF16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    return epoch


def measure(root: Path, size: int, turns: int) -> None:
    bare, save, ours, theirs, marks = bare_epoch(size), StageRun._save, [], [], []
    epochs = 2 * turns

    def save_and_take_turns(self: StageRun) -> None:
        """Every second epoch is timed: the one during which the checkpoint before it is written."""
        save(self)
        marks.append(time.perf_counter())
        if len(marks) % 2 == 0:
            ours.append(marks[-1] - marks[-2])
            self.folder.checkpoints.wait()  # or the bare loop would pay for this one
            started = time.perf_counter()
            bare()
            theirs.append(time.perf_counter() - started)

    recipe = write_recipe(root / "recipe.toml", root / "data", size, epochs, views=1, pretrained=False)
    StageRun._save = save_and_take_turns
    kdforge.run(recipe, set={"train.eval_every": epochs, "teacher.size": 64}, out=root / f"run{size}", quiet=True)
    StageRun._save = save
    rates = IMAGES / statistics.median(ours), IMAGES / statistics.median(theirs)
    print_row(f"{size} px", f"{rates[0]:.1f}", f"{rates[1]:.1f}", f"{rates[0] / rates[1]:.0%}")


if __name__ == "__main__":
    print(f"{hardware()}; {IMAGES} JPEG files of 256 px; rates in images a second")
    print_header("Student", "kdforge", "Bare loop", "Share (target 90%)")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KDFORGE_CACHE"] = f"{scratch}/cache"
        write_images(Path(scratch, "data"), IMAGES, val=64)
        measure(Path(scratch), 64, turns=max(3, 6000 // IMAGES))
        measure(Path(scratch), 224, turns=3)
