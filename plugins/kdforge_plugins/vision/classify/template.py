"""The recipe that `kdforge init` writes for images or clips."""

import json
import statistics
from typing import Any

import numpy as np

from kdforge import Console
from kdforge_plugins.classify.template import line, model_lines
from kdforge_plugins.vision.classify import candidates
from kdforge_plugins.vision.classify.candidates import IMAGENET_TEACHER, Candidate
from kdforge_plugins.vision.classify.plan import Budget, plan_for

_MEASURED_IMAGES = 32
_SKEW = 5  # the ratio of the largest class to the smallest at which sampling is evened out
_SMALL_SIDE = 96
_MOST_STORED_MAPS = 100_000  # at 150 kB each, about what the store takes by default
_COMMENTS = {
    "size": "smaller is faster",
    "probe": "the earlier stages help on small images",
    "fit": "the images are oblong, so keep all of each",
    "train_size": "crops enlarge things, so it trains on smaller views",
    "crop_pct": "the central share that evaluation keeps",
    "adapt": "there are no labels to fit a classifier on",
}


def recipe_for(
    data: Any, data_table: str, hardware: dict[str, Any], console: Console, teacher: str = "", student: str = ""
) -> str:
    """`teacher` and `student` are the models that the user insists on, if any."""
    train = data.train
    sizes = [train.sources[row].image().size for row in range(min(len(train), _MEASURED_IMAGES))]
    width, height = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
    counts = np.bincount(train.labels[train.labelled], minlength=1)
    counts = counts[counts > 0]
    by_class = f", {counts.min():,} to {counts.max():,} labelled in a class" if len(counts) else ""
    console.say(f"Found {len(data.classes):,} classes{by_class}. A typical image is {width} x {height} pixels.")

    small, labelled = min(width, height) <= _SMALL_SIDE, bool(len(counts))
    budget = Budget(len(train), 64 if len(train) >= 256 else 32, hardware, small)
    teachers = _teachers(small, budget.on_gpu, labelled, teacher)
    students = _students(width, height, hardware, student)
    pinned = {role for role, name in (("teacher", teacher), ("student", student)) if name}
    plan = plan_for(data, teachers, students, pinned, budget, console)
    time = f", in about {max(1, round(plan.seconds / 60))} min here" if plan.seconds else ""
    console.say(f"The student is {plan.student.name}, for {plan.epochs} epochs on {plan.views} views{time}.")

    audition = int(np.clip(4 * counts.sum() // budget.batch_size, 100, 400))
    return "\n".join(
        [
            "[data]",
            data_table.strip(),
            *line('balance = "sampling"', "the classes are skewed, so draw them evenly", _is_skewed(counts)),
            *line("# limit = 500", "uncomment for a quick trial"),
            "",
            "[augment]",
            *line(f"views = {plan.views}", "the teacher runs once a view; more views augment more"),
            *line("scale = [0.2, 1.0]", "a crop's share of the area", not small),
            *line("cutmix = 0.5", "new pictures for the teacher to judge", not small),
            *line("mix_every = 2", "in every second view", not small),
            *line("flip = true", "set false if mirroring changes the class, as with text"),
            "",
            "[teacher]",
            *model_lines(plan.teacher.table, _COMMENTS),
            *line(f"audition = {audition}", "steps of the student alone, to see if the teacher is ahead", labelled),
            *line('# adapt = "finetune"', "train it on your labels first, for unusual images", labelled),
            *line('# weights = "teacher.safetensors"', "your own checkpoint", "model" in plan.teacher.table),
            "",
            "[student]",
            *model_lines(plan.student.table, _COMMENTS),
            "",
            "[train]",
            f"epochs = {plan.epochs}",
            *line(f"batch_size = {budget.batch_size}", "if memory runs out, add micro_batch = 16"),
            f"lr = {'3e-3' if small else '1e-3'}",
            *line("backbone_lr = 3e-4", "gentler, for what is already trained", small),
            f"eval_every = {max(1, plan.epochs // 5)}",
            "",
            *line("[loss]", "the audition may drop a term whose weight is `up_to`" if labelled else ""),
            *_losses(data, int(counts.sum()), plan.views, small),
            "",
        ]
    )


def _is_skewed(counts: np.ndarray) -> bool:
    return bool(len(counts) and counts.max() >= _SKEW * counts.min())


def _teachers(small: bool, on_gpu: bool, labelled: bool, pinned: str) -> list[Candidate]:
    if not labelled:
        listed = candidates.teachers(small, on_gpu, pinned or IMAGENET_TEACHER)
        return [each.with_options(adapt="none") for each in listed]
    listed = candidates.teachers(small, on_gpu, pinned)
    return [each.with_options(probe="stages") if small else each for each in listed]


def _students(width: int, height: int, hardware: dict[str, Any], pinned: str) -> list[Candidate]:
    small, aspect = min(width, height) <= _SMALL_SIDE, width / height
    side = 128 if small else min(224 if hardware["device"] == "cuda" else 192, 32 * -(-min(width, height) // 32))
    if max(aspect, 1 / aspect) > 1.9:  # past 16:9 a square crop would miss half of each image
        size = [max(32, round(side * factor / 32) * 32) for factor in (aspect**-0.5, aspect**0.5)]
        return candidates.students(size, {"fit": "squash"}, pinned)
    shrunk = {"train_size": side - 32} if side >= 160 else {}
    return candidates.students(side, {} if small else shrunk | {"crop_pct": 0.75}, pinned)


def _losses(data: Any, labelled: int, views: int, small: bool) -> list[str]:
    def weight(most: float) -> str:
        return f"weight = {{ up_to = {most} }}" if labelled else f"weight = {most}"

    # The teacher's guesses then stand in for most labels, and a student learns more from firm ones.
    softness = "temperature = 1, sharpen = 3" if 0 < labelled < len(data.train) / 2 else "temperature = 4"
    maps = ["stage3", "stage4"] if small else ["stage4"]
    features = json.dumps([*(maps if views * len(data.train) <= _MOST_STORED_MAPS else []), "embedding"])
    return [
        *line("ce = { label_smoothing = 0.1, weight = 0.1 }", "the labels", labelled),
        *line(f"hkd = {{ {softness}, {weight(2)} }}", "the teacher's class odds", labelled or not data.classes),
        *line(f"hint = {{ features = {features}, {weight(30 if small else 10)} }}", "its features"),
        *line(f"temporal_relation = {{ {weight(1)} }}", "which frames it finds alike", "frames" in data.facts),
    ]
