"""`distill` against `run` on the same work, and `Distiller` against the same losses written by hand.

    python benchmarks/from_python.py [distill] [distiller] [--data FOLDER]

Each pair takes turns in one process, and the median of each side counts. FOLDER has `train` and `val` class folders.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
import tomllib
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from common import DEVICE, hardware, print_header, print_row, write_photographs
from torchvision.datasets import ImageFolder

import kdforge

TEACHER, STUDENT = "resnet18.a1_in1k", "mobilenetv4_conv_small.e2400_r224_in1k"


def in_turns(works: dict, turns: int) -> dict[str, float]:
    seconds = {name: [] for name in works}
    for _ in range(turns):
        for name, work in works.items():
            started = time.perf_counter()
            work()
            torch.get_device_module(DEVICE).synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in seconds.items()}


def show(seconds: dict[str, float]) -> None:
    print_header("", "Seconds", "Against the first")
    for name, each in seconds.items():
        print_row(name, f"{each:.3f}", f"{each / next(iter(seconds.values())) - 1:+.1%}")


def distill(data: Path, scratch: Path) -> None:
    """Each from an empty cache. `run` gets the recipe that `distill` wrote for the names."""
    teacher, student = (timm.create_model(name, pretrained=True) for name in (TEACHER, STUDENT))
    keys = {"teacher.size": 160, "teacher.audition": 0, "teacher.allow_chance": True, "augment.views": 2}
    keys["train.batch_size"] = 64  # or the first, smaller run would choose another
    options = {"epochs": 4, "set": keys, "quiet": True}

    def afresh(work):
        def timed():
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                os.environ["KDFORGE_CACHE"] = f"{folder}/cache"
                work(Path(folder, "run"))

        return timed

    os.environ["KDFORGE_CACHE"] = str(scratch / "cache")
    small = options | {"epochs": 1, "set": keys | {"data.limit": 200}}
    kdforge.distill(TEACHER, STUDENT, data, **small, out=scratch / "first")  # which also pays for the imports
    tables = tomllib.loads((scratch / "first/recipe.toml").read_text())
    del tables["data"]["limit"]
    tables["train"]["epochs"] = options["epochs"]
    sets = [ImageFolder(data / split) for split in ("train", "val")]
    works = {
        "`run`": lambda out: kdforge.run(tables, out=out, quiet=True),
        "`distill`, with names and a path": lambda out: kdforge.distill(TEACHER, STUDENT, data, **options, out=out),
        "`distill`, with modules and data sets": lambda out: kdforge.distill(
            teacher, student, *sets, **options, out=out
        ),
    }
    show(in_turns({name: afresh(work) for name, work in works.items()}, turns=2))


def distiller(batch: int, side: int) -> None:
    teacher, student = (timm.create_model(name, num_classes=100).to(DEVICE) for name in (TEACHER, STUDENT))
    images, labels = torch.randn(batch, 3, side, side, device=DEVICE), torch.randint(100, (batch,), device=DEVICE)
    losses = {"ce": {}, "hkd": {}, "hint": {"features": ["stage4"]}}
    ours = kdforge.Distiller(teacher, copy.deepcopy(student), losses, example=images)
    predictor = copy.deepcopy(next(iter(ours.objective.learned.values())).predictors[0])

    def by_hand():
        with torch.no_grad():
            taught = teacher.forward_head(wanted := teacher.forward_features(images))
        logits = student.forward_head(maps := student.forward_features(images))
        hkd = 16 * F.kl_div((logits / 4).log_softmax(1), (taught / 4).softmax(1), reduction="batchmean")
        hint = F.mse_loss(predictor(maps), F.batch_norm(wanted, None, None, training=True))
        return F.cross_entropy(logits, labels) + hkd + 5 * hint

    torch.testing.assert_close(ours(images, labels), by_hand(), rtol=1e-3, atol=0)
    works = {f"By hand, {batch} images of {side} px": by_hand, "`Distiller`": lambda: ours(images, labels)}
    show(in_turns({name: lambda loss=loss: loss().backward() for name, loss in works.items()}, 9 if side > 64 else 41))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["distill", "distiller"])
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    print(hardware())
    if "distiller" in arguments.parts:
        distiller(32, 160)
        distiller(8, 64)
    if "distill" in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            distill(arguments.data or write_photographs(Path(scratch, "data"), 640, 160), Path(scratch))
