"""The recipe that `kdforge init` writes for images or clips."""

import math
import statistics
from typing import Any

import numpy as np

from kdforge import Console

_MEASURED_IMAGES = 32
_MANY_IMAGES = 10_000  # from here a CPU takes half an hour over the teacher's views
_SKEW = 5  # the ratio of the largest class to the smallest at which sampling is evened out


def line(text: str, comment: str, present: object = True) -> list[str]:
    return [f"{text:<38} # {comment}" if comment else text] if present else []


def recipe_for(data: Any, data_table: str, hardware: dict[str, Any], console: Console) -> str:
    train, on_gpu = data.train, hardware["device"] == "cuda"
    sizes = [train.sources[row].image().size for row in range(min(len(train), _MEASURED_IMAGES))]
    width, height = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
    counts = np.bincount(train.labels[train.labelled], minlength=1)
    counts = counts[counts > 0]
    by_class = f", {counts.min():,} to {counts.max():,} labelled in a class" if len(counts) else ""
    console.say(f"Found {len(data.classes):,} classes{by_class}. A typical image is {width} x {height} pixels.")

    small = min(width, height) <= 96
    side = 64 if small else 224 if on_gpu else 128
    aspect = width / height
    is_oblong = max(aspect, 1 / aspect) > 1.9  # past 16:9 a square crop would miss half of each image
    size = [max(32, round(side * factor / 32) * 32) for factor in (aspect**-0.5, aspect**0.5)] if is_oblong else side
    batch = 64 if len(train) >= 256 else 32
    # About the same number of steps whatever the size of the data, within what a CPU does in an evening.
    epochs = int(
        np.clip(math.ceil((6000 if on_gpu else 500) * batch / len(train)), *((10, 100) if on_gpu else (5, 30)))
    )
    balance = len(counts) and counts.max() >= _SKEW * counts.min()
    labelled = bool(len(counts))
    teaches_logits = labelled or not data.classes
    teacher_side = 224 if on_gpu else 128 if small and len(train) >= _MANY_IMAGES else 160
    # The teacher's guesses then stand in for most labels, and a student learns more from firm ones.
    mostly_unlabelled = labelled and counts.sum() < len(train) / 2
    ce, hkd = (", weight = 0.25", ", sharpen = 3, weight = 2") if mostly_unlabelled else ("", "")

    return "\n".join(
        [
            "[data]",
            data_table.strip(),
            *line('balance = "sampling"', "the classes are skewed, so draw them evenly", balance),
            *line("# limit = 500", "uncomment for a quick trial"),
            "",
            "[augment]",
            *line(f"views = {8 if on_gpu else 4}", "the teacher runs once a view; more views augment more"),
            *line("flip = true", "set false if mirroring changes the class, as with text"),
            "",
            "[teacher]",
            *line('use = "coatnet"', "`kdforge list-plugins` shows the others"),
            'model = "coatnet_nano_rw_224.sw_in1k"',
            *line(f"size = {teacher_side}", "a multiple of 32; its weights were trained at 224"),
            *line('adapt = "probe"', 'fit a classifier; "finetune" suits unusual images', labelled),
            *line('probe = "stages"', "the earlier stages help on small images", labelled and small),
            *line('adapt = "none"', "there are no labels to fit a classifier on", not labelled),
            *line("audition = 150", "steps of the student alone, to see whether the teacher is ahead", labelled),
            *line('# weights = "teacher.safetensors"', "your own checkpoint of that model"),
            "",
            "[student]",
            'use = "resnet"',
            'model = "resnet18.a1_in1k"',
            *line(f"size = {size}", "smaller is faster, to train and to run"),
            *line('fit = "squash"', "the images are oblong, so keep all of each", is_oblong),
            "",
            "[train]",
            f"epochs = {epochs}",
            *line(f"batch_size = {batch}", "if memory runs out, add micro_batch = 16"),
            "lr = 2e-3",
            "",
            "[loss]",
            *line(f"ce = {{ label_smoothing = 0.1{ce} }}", "the labels", labelled),
            *line(f"hkd = {{ temperature = 1{hkd} }}", "the teacher's class probabilities", teaches_logits),
            *line("hint = {}", "the maps of its last two stages"),
            *line("temporal_relation = {}", "which frames of a clip it finds alike", "frames" in data.facts),
            *line("rkd_distance = { weight = 5 }", "the distances between its embeddings"),
            *line("rkd_angle = { weight = 10 }", "and their angles; raise both for closer geometry"),
            "",
        ]
    )
