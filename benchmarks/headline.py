"""The headline recipe against the same student on the labels alone, at equal steps, over three seeds.

The baseline gets full batches of labelled images, fresh augmentation, label smoothing, and whichever of three learning
rates scores best on the very images that are reported, which can only favour it.
"""

import math
import statistics
import tempfile

from common import STUDENT, hardware, print_header, print_row

import kdforge

SEEDS = (0, 1, 2)


def run(recipe: object, settings: dict) -> dict:
    with tempfile.TemporaryDirectory() as out:
        return kdforge.run(recipe, set=settings | {"train.eval_every": 1000}, out=out, quiet=True).record


def alone(steps: int, seed: int, lr: float) -> dict:
    """The teacher is there only to be compared with: no loss reads it."""
    tables = {
        "seed": seed,
        "data": {"use": "sample"},
        "teacher": {"use": "coatnet", "crop_pct": 1.0},
        "student": {"use": "resnet", "model": STUDENT, "size": 64},
        "train": {"epochs": math.ceil(steps / math.ceil(200 / 64)), "lr": lr},
        "loss": {"ce": {"label_smoothing": 0.1}},
    }
    return run(tables, {})


def show(title: str, records: list[dict]) -> None:
    top1 = [100 * record["metrics"]["student.top1"] for record in records]
    correlation = statistics.mean(record["metrics"]["relation.distance_correlation"] for record in records)
    print_row(title, f"{statistics.mean(top1):.1f}", ", ".join(f"{score:.1f}" for score in top1), f"{correlation:.2f}")


if __name__ == "__main__":
    print(hardware())
    print_header("Model", "Top-1", "By seed", "Distance correlation")
    distilled = [run("coatnet_resnet_rkd", {"seed": seed}) for seed in SEEDS]
    print_row("Teacher, probed", f"{100 * distilled[0]['metrics']['teacher.top1']:.1f}", "", "")
    show("Student, distilled", distilled)
    tried = {lr: alone(distilled[0]["steps"], SEEDS[0], lr) for lr in (1e-3, 2e-3, 4e-3)}
    best = max(tried, key=lambda lr: tried[lr]["metrics"]["student.top1"])
    show(f"Student alone, lr {best}", [tried[best], *(alone(distilled[0]["steps"], seed, best) for seed in SEEDS[1:])])
    print("\nAlone, by learning rate:", {lr: round(100 * r["metrics"]["student.top1"], 1) for lr, r in tried.items()})
