"""What users wait for besides training, on small and large inputs. Name parts to run only those."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tomli_w
import torch
from common import (
    DEVICE,
    KDFORGE,
    STUDENT,
    hardware,
    peak_so_far,
    photograph,
    print_header,
    print_row,
    timed,
    write_images,
    write_photographs,
)
from PIL import Image

import kdforge
from kdforge import Outputs, Targets
from kdforge.engine.cost import latency_ms
from kdforge.runtime.devices import keep_freed_memory
from kdforge_plugins.classify.probe import fit_probe
from kdforge_plugins.evaluators.relation import Relation


def supervised(root: Path, data: Path, model: str = STUDENT, size: int = 64, **train: object) -> Path:
    student = {"use": "resnet", "model": model, "pretrained": False, "size": size}
    tables = {"data": {"use": "folder", "path": str(data)}, "student": student, "train": {"epochs": 1} | train}
    (root / "recipe.toml").write_text(tomli_w.dumps(tables))
    return root / "recipe.toml"


def write_noise(folder: Path, first: int, last: int) -> None:
    random = np.random.default_rng(first)
    for number in range(first, last):
        (folder / str(number % 100)).mkdir(parents=True, exist_ok=True)
        image = Image.frombytes("RGB", (32, 32), random.bytes(3072))
        image.save(folder / str(number % 100) / f"{number}.jpg")


def first_step(recipe: Path, out: Path) -> str:
    started, log = time.perf_counter(), out / "metrics.jsonl"
    environment = os.environ | {"KDFORGE_CACHE": str(recipe.parent / "cache")}
    child = subprocess.Popen([*KDFORGE, "run", recipe, "--out", out], stderr=subprocess.DEVNULL, env=environment)
    peak = 0
    while not (log.exists() and log.stat().st_size):
        if child.poll() is not None:
            raise SystemExit("the run failed")
        peak = max(peak, peak_so_far(child.pid))
        time.sleep(0.05)
    child.kill()
    child.wait()
    return f"{time.perf_counter() - started:.1f} s, {peak / 1e6:,.0f} MB"


def files(root: Path) -> None:
    for before, count in ((0, 20_000), (20_000, 200_000)):
        write_noise(root / "data", before, count)
        time.sleep(2)  # files newer than that are not remembered
        recipe = supervised(root, root / "data", log_every=1)
        for scans in root.glob("cache/*/*.npz"):
            scans.unlink()
        for attempt in ("first", "second"):
            print_row(
                f"To the first step, {count:,} files, {attempt} time", first_step(recipe, root / f"{attempt}{count}")
            )


def enlarging(root: Path) -> None:
    """The shipped recipe's student, against its convolutions alone in torch."""
    write_photographs(root / "data", 20, 0)
    tables = {"data": {"use": "photographs", "path": str(root / "data/train")}, "student": {"use": "edsr"}}
    run = kdforge.run(tables | {"train": {"max_steps": 1, "batch_size": 16}}, out=root / "run", quiet=True).folder
    net, exported = kdforge.load(run).student.net, kdforge.load(kdforge.export(run, quiet=True)).student
    small, bare = torch.rand(1, 3, 94, 94), torch.nn.Sequential(net.first, net.blocks, net.join, net.last)
    with torch.no_grad():
        theirs = latency_ms(lambda: bare(small), 2, 1000)
    ours = latency_ms(lambda: exported.run({"pixels": small}), 2, 1000)
    print_row("An exported enlarger on 94 px", f"{ours:.1f} ms; the bare network {theirs:.1f}: {ours / theirs:.2f}x")
    photograph(0, (4000, 3000)).save(root / "large.jpg", quality=92)
    whole = timed(*KDFORGE, "predict", run, root / "large.jpg", "--out", root / "enlarged")
    pieces = torch.rand(1, 3, 250, 250).to(memory_format=torch.channels_last)
    with torch.no_grad():
        theirs = 192 * latency_ms(lambda: bare(pieces), 2, 1000) / 1000
    figures = f"{whole.seconds:.1f} s, {whole.peak_bytes / 1e9:.1f} GB; the bare network {theirs:.1f} s"
    print_row("`predict`, enlarging 12 megapixels", figures)


def probe(_: Path) -> None:
    torch.manual_seed(0)
    for count, classes in ((2000, 20), (100_000, 1000)):
        labels = torch.arange(count) % classes
        mixing = torch.randn(768, 768) * torch.arange(1, 769)[:, None] ** -0.5  # real embeddings' spectra decay too
        embeddings = (torch.randn(count, 768) + 0.2 * torch.randn(classes, 768)[labels]) @ mixing
        took = seconds(
            lambda given=(embeddings.to(DEVICE), labels.to(DEVICE), classes): fit_probe(*given, lambda _: None)
        )
        print_row(f"The probe, {count:,} x 768, {classes:,} classes", f"{took:.1f} s")


def relation(_: Path) -> None:
    for count in (2000, 50_000):
        evaluator = Relation()
        evaluator.update(
            Outputs(embedding=torch.randn(count, 512)), Outputs(embedding=torch.randn(count, 768)), Targets()
        )
        print_row(f"`relation`, {count:,} samples", f"{seconds(evaluator.compute):.1f} s")


def commands(root: Path) -> None:
    data, run, cache = write_images(root / "data", 64, 1500), root / "run", root / "cache"
    write_noise(root / "many", 0, 10_000)
    recipe = supervised(root, data)
    for title, arguments in {
        "`--help`": ["--help"],
        "`list-plugins`": ["list-plugins"],
        "`check`": ["check", recipe],
        "`run`, one step and 1,500 validation images": ["run", recipe, "--out", run],
        "`eval`, 1,500 images": ["eval", run],
        "`predict`, 1 image": ["predict", run, next(data.rglob("*.jpg"))],
        "`predict`, 10,000 images": ["predict", run, root / "many"],
    }.items():
        print_row(title, f"{timed(*KDFORGE, *arguments, cache=cache).seconds:.2f} s")


def memory(root: Path) -> None:
    data = write_images(root / "data", 256, 10)
    for micro_batch in (16, 256):
        recipe = supervised(root, data, "resnet50", 224, batch_size=256, micro_batch=micro_batch)
        run = timed(*KDFORGE, "run", recipe, "--out", root / f"run{micro_batch}", cache=root / "cache")
        print_row(
            f"ResNet-50 at 224 px, batch 256, `micro_batch = {micro_batch}`",
            f"{run.peak_bytes / 1e9:.2f} GB, {run.seconds:.0f} s",
        )


def seconds(work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


if __name__ == "__main__":
    keep_freed_memory()
    print(hardware())
    print_header("What", "Result")
    for part in (commands, files, enlarging, probe, relation, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
