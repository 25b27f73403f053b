"""The smallest member of every timm family, and every torchvision classifier, with random weights.

Each is a teacher, and then a student with `init`'s losses for a step, and is saved, loaded and exported. Each has a
process of its own, so a crash shows as one. The target: 95% pass, and the rest are refused before training.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import timm
import torch
import torchvision
from common import photograph, print_header, print_row

import kdforge

SMALL = {"use": "timm", "model": "test_resnet", "pretrained": False, "size": 64}
LOSSES = {"ce": {"weight": 0.1}, "hkd": {"weight": 2}, "hint": {"features": ["stage4", "embedding"], "weight": 10}}
PROCESSES = multiprocessing.get_context("forkserver")


def smallest_of(family: str) -> str:
    def parameters(name: str) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())

    return min(timm.list_models(module=family), key=parameters)


def run(data: Path, out: Path, model: dict, role: str) -> Path:
    """At a small size if the model takes one, and otherwise at its own."""
    tables = {"data": {"path": str(data)}, "teacher": SMALL, "student": SMALL, "loss": LOSSES, "report": False}
    tables |= {"train": {"max_steps": 1, "batch_size": 2}, "evaluator": {"accuracy": {}}}
    for size in (64, 84, 96, 112):
        try:
            return kdforge.run(tables | {role: model | {"size": size}}, out=out / role, quiet=True).folder
        except kdforge.UserError as error:
            if f"{role}.size" not in dict(error.problems):
                raise
    return kdforge.run(tables | {role: model}, out=out / role, quiet=True).folder


def attempt(library: str, name: str, data: Path, out: Path, exports: bool) -> None:
    torch.set_num_threads(1)
    os.environ["KDFORGE_CACHE"] = str(out / "cache")
    step, outcome = "teacher", ["passed", ""]
    try:
        name = smallest_of(name.removesuffix("*")) if name.endswith("*") else name
        model = {"use": library, "model": name, "pretrained": False}
        run(data, out, model, step)
        folder = run(data, out, model, step := "student")
        step = "load"
        kdforge.load(folder).predict(data / "val")
        if exports:
            step = "export"
            kdforge.export(folder, quiet=True)
    except kdforge.UserError as error:
        is_early = step in ("teacher", "student") and not (out / step / "metrics.jsonl").exists()
        outcome = ["refused" if is_early else "failed", f"{step}: {error}"]
    except Exception:
        outcome = ["failed", f"{step}: {traceback.format_exc(-2)}"]
    (out / "outcome.json").write_text(json.dumps([name, *outcome]))


def in_own_process(library: str, name: str, data: Path, arguments: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as out:
        process = PROCESSES.Process(target=attempt, args=(library, name, data, Path(out), not arguments.no_export))
        process.start()
        process.join(arguments.seconds)
        stopped = [name, "too slow", ""] if process.is_alive() else [name, "crashed", f"exit code {process.exitcode}"]
        process.kill()
        process.join()
        name, outcome, why = stopped if process.exitcode else json.loads(Path(out, "outcome.json").read_text())
    print_row(library, name, outcome, " ".join(why.split())[-400:])
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, each as LIBRARY or LIBRARY/NAME")
    parser.add_argument("--some", type=int, help="only so many timm families, always the same ones")
    parser.add_argument("--seconds", type=float, default=900, help="after which a model is given up")
    parser.add_argument("--no-export", action="store_true")
    arguments = parser.parse_args()
    families = [family for family in timm.list_modules() if timm.list_models(module=family)]
    every = {
        "timm": [f"{family}*" for family in families],
        "torchvision": torchvision.models.list_models(torchvision.models),
    }
    if arguments.some:
        every = {"timm": random.Random(0).sample(every["timm"], arguments.some)}
    named = (name.partition("/") for name in arguments.names or every)
    models = [(library, name) for library, _, one in named for name in ([one] if one else every[library])]
    PROCESSES.set_forkserver_preload(
        ["kdforge.workflows.execute", "kdforge_plugins.vision.models.timm_family", "onnxscript"]
    )
    print_header("Library", "Model", "Outcome", "Why")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.process_cpu_count()) as pool:
        data = Path(scratch)
        for number in range(6):
            (folder := data / ("train" if number < 4 else "val") / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            photograph(number, (80, 80)).save(folder / f"{number}.jpg")
        counts = Counter(pool.map(lambda model: in_own_process(*model, data, arguments), models))
    print(f"\nOf {len(models)}: {dict(counts)}")
    raise SystemExit(bool(counts["failed"] or counts["crashed"]))


if __name__ == "__main__":
    main()
