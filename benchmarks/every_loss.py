"""Every loss at its defaults beside `ce`, on one small job, against the student alone. Argument: a data set's path."""

import statistics
import sys
import tempfile
import time

from common import STUDENT, TEACHER, hardware, print_header, print_row

import kdforge
from kdforge.engine.step import Step
from kdforge.registry.registry import Registry

JOB = {
    "augment": {"views": 1},
    "teacher": {"use": "coatnet", "model": TEACHER, "size": 160},
    "student": {"use": "resnet", "model": STUDENT, "size": 64},
    "train": {"epochs": 5, "lr": 2e-3, "eval_every": 5},
}
VARIANTS = [
    ("hkd", {"standardize": True}),
    ("rkd_distance", {"form": "softmax"}),
    ("rkd_angle", {"form": "softmax"}),
    ("multiscale_relation", {"relation": "distance"}),
]


def main(data: str, only: list[str]) -> None:
    seconds, step = [], Step.__call__

    def timed_step(*arguments):
        started = time.perf_counter()
        report = step(*arguments)
        report.cpu()
        seconds.append(time.perf_counter() - started)
        return report

    Step.__call__ = timed_step
    for_other_tasks = ("align", "bank", "temporal_relation", "hidden", "l1", "l1_teacher")
    names = [name for name in Registry().names("loss") if name not in for_other_tasks]
    print(hardware())
    print_header("Beside `ce`", "Top-1", "Distance correlation", "Step, ms")
    for name, options in sorted([(name, {}) for name in names] + VARIANTS, key=lambda case: names.index(case[0])):
        if only and name not in only:
            continue
        seconds.clear()
        with tempfile.TemporaryDirectory() as out:
            metrics = kdforge.run(JOB | {"loss": {"ce": {}, name: options}}, data=data, out=out, quiet=True).metrics
        title = (
            "nothing"
            if name == "ce"
            else f"`{name}`" + "".join(f", {k if v is True else v}" for k, v in options.items())
        )
        scores = f"{100 * metrics['student.top1']:.1f}", f"{metrics['relation.distance_correlation']:.2f}"
        print_row(title, *scores, f"{1000 * statistics.median(seconds):.0f}")
    print(f"\nThe teacher's top-1 is {100 * metrics['teacher.top1']:.1f}.")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
