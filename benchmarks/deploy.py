"""int8, pruning and quantisation-aware distillation. Arguments: a finished run, and any of int8, prune and qat."""

import json
import sys
import tempfile
import tomllib
from pathlib import Path

from common import hardware, print_header, print_row

import kdforge

RUN = Path(sys.argv[1]).absolute()
RECIPE = tomllib.loads((RUN / "recipe.toml").read_text()) | {"report": False}
RECIPE["teacher"]["audition"] = 0


def show(title: str, run: Path, int8: bool = False) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        kdforge.export(run, int8=int8, max_drop=100, out=Path(scratch, "measured.onnx"), quiet=True)
    file = json.loads((run / "exports.json").read_text())["files"]["measured.onnx"]
    work = json.loads((run / "result.json").read_text())["costs"]["student"]["multiply_adds"]
    figures = f"{file['bytes'] / 1e6:.1f} MB", f"{work / 1e6:.0f} M", f"{file['latency_ms']:.2f} ms"
    print_row(title, *figures, f"{100 * file['score']:.1f}")


def continued(run: Path, out: Path, stage: dict, recipe: dict = RECIPE) -> Path:
    tables = recipe | {"student": {"use": "run", "path": str(run)}, "stage": [stage | {"eval_every": 100}]}
    return kdforge.run(tables, out=out, quiet=True).folder


def int8(_: Path) -> None:
    show("The student", RUN)
    show("int8", RUN, int8=True)


def prune(root: Path) -> None:
    stage = {"epochs": 10, "lr": 1e-3, "transform": {"prune": {"multiply_adds": 0.5}}}
    show("Pruned, recovered with the teacher", continued(RUN, root / "taught", stage))
    alone = {key: table for key, table in RECIPE.items() if key not in ("teacher", "augment")}
    alone["loss"] = {"ce": {"label_smoothing": 0.1}}
    show("Pruned, recovered on the labels", continued(RUN, root / "alone", stage, alone))


def qat(root: Path) -> None:
    student = {"use": "timm", "model": "mobilenetv3_small_100.lamb_in1k", "size": 64}
    settings = {"train.epochs": 8, "train.eval_every": 100}
    run = kdforge.run(RECIPE | {"student": student}, set=settings, out=root / "float", quiet=True).folder
    show("MobileNetV3-small", run)
    show("Plain int8", run, int8=True)
    stage = {"epochs": 3, "lr": 1e-3, "backbone_lr": 1e-4, "transform": {"quantize": {}}}
    show("int8 after `quantize`", continued(run, root / "quantised", stage))


if __name__ == "__main__":
    print(hardware())
    print_header("ONNX file", "Size", "Multiply-adds", "Latency", "Top-1")
    for part in (int8, prune, qat):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
