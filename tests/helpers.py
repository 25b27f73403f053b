import json
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tomli_w
import torch
from PIL import Image
from safetensors.torch import load_file

import kdforge
from kdforge.cli import main
from kdforge.engine.step import Step
from kdforge.recipe.load import load_recipe
from kdforge.runtime.errors import Interrupted
from kdforge.runtime.hardware import Hardware
from kdforge.workflows import build

ROOT = Path(__file__).parent.parent
NETS = str(Path(__file__).with_name("nets.py"))
KDFORGE = [sys.executable, "-m", "kdforge"]
NOT_FOR_IMAGES = ("temporal_relation", "hidden", "l1", "l1_teacher", "bce", "mse", "align", "bank")
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def picture(colour, random, size=(24, 20)):
    base = COLOURS.get(colour) or list(COLOURS.values())[random.integers(3)]
    return Image.fromarray((base + random.normal(0, 40, (size[1], size[0], 3))).clip(0, 255).astype(np.uint8))


def write_folders(root, counts, seed=0):
    for name, count in counts.items():
        random = np.random.default_rng([seed, zlib.crc32(f"{root.name}/{name}".encode())])
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture(name, random).save(root / name / f"{root.name}_{name}_{number}.png")
    return root


def write_noise(root):
    """Three classes that can only be learned by heart, in a format whose bytes no library changes."""
    for name in "abc":
        Path(root, name).mkdir(parents=True)
        for number in range(16):
            pixels = np.random.default_rng([ord(name), number]).integers(0, 256, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{number}.bmp"))
    return Path(root)


def custom(factory, size=32, **options):
    return {"use": "custom", "file": NETS, "factory": factory, "size": size, **options}


def recipe(images, **changes):
    """A tiny distillation. A table in `changes` replaces that table, but adds to `train`; None removes one."""
    tables = {
        "report": False,
        "data": {"use": "folder", "path": str(images)},
        "augment": {"views": 2},
        "teacher": custom("wide", 48),
        "student": custom("plain"),
        "loss": {"ce": {}, "hkd": {}, "rkd_distance": {"weight": 25}, "rkd_angle": {"weight": 50}},
    } | changes
    tables["train"] = {"epochs": 2, "batch_size": 16, "lr": 5e-3, "precision": "fp32"} | changes.get("train", {})
    return {key: table for key, table in tables.items() if table is not None}


def supervised(images, **changes):
    return recipe(images, **{"teacher": None, "loss": None} | changes)


def saved(tables, name="recipe.toml"):
    Path(name).write_text(tomli_w.dumps(tables))
    return name


def job_of(tables):
    """What a run has built just before it trains: its parts, and their `plan`."""
    with build.built(load_recipe(tables), Hardware(), kdforge.Console(quiet=True)) as (parts, plan, _):
        return SimpleNamespace(**vars(parts), plan=plan, costs=parts.costs, parts=parts)


def dataset(path=None, augment=None, **options):
    """The data set that `--data path` would give."""
    tables = {"data": options, "augment": augment or {}, "student": custom("plain")}
    return load_recipe(tables, data=path).data.build(kdforge.DataContext(kdforge.Console()))


def built(table, augment=None):
    """The data set that this [data] table gives."""
    tables = {"data": table, "augment": augment or {}, "student": custom("plain")}
    return load_recipe(tables).data.build(kdforge.DataContext(kdforge.Console()))


def command(*arguments, **options):
    return subprocess.run([*KDFORGE, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def weights(folder):
    return load_file(Path(folder) / "student/model.safetensors")


def distance(first, second):
    """The largest difference in any weight between two runs' students."""
    ours, theirs = weights(first), weights(second)
    assert ours.keys() == theirs.keys()
    return float(torch.stack([(ours[key].double() - theirs[key].double()).abs().max() for key in ours]).max())


def log(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def stop_at(step, tables, number=signal.SIGINT):
    """Run until this step is done, and then get a signal."""
    call = Step.__call__

    def signalling(self, batch, done, *arguments):
        if done + 1 == step:
            os.kill(os.getpid(), number)
        return call(self, batch, done, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match="kdforge resume out") as stop:
        patch.setattr(Step, "__call__", signalling)
        kdforge.run(tables, out="out", resume=True)
    assert stop.value.exit_code == 128 + number


def output(capsys, *arguments, code=0):
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == code
    captured = capsys.readouterr()
    return captured.err if code else captured.out
