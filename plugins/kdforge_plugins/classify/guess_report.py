"""The report's panels about a teacher's guesses at unlabelled training samples."""

from functools import partial

import numpy as np
from torch import Tensor

from kdforge import Adaptation, Panel, Teacher
from kdforge_plugins.classify.evidence import output_of, own_rows
from kdforge_plugins.classify.report import SHOWN, Answers, Showing
from kdforge_plugins.classify.spreading import Spreading
from kdforge_plugins.classify.zero_shot import ZeroShot
from kdforge_plugins.tables.rows import some

_MOST_SHOWN, _MOST_OF_A_CLASS = 250, 7


def review(teacher: Teacher, adaptation: Adaptation, showing: Showing) -> list[Panel]:
    data = adaptation.data
    if isinstance(teacher, Spreading):
        rows, guesses = teacher.evidence.rows, teacher.guesses
    elif isinstance(teacher, ZeroShot):
        rows = own_rows(data.train)
        guesses = output_of(adaptation, data.train.unmixed(), rows, teacher, "logits").softmax(1)
    else:
        return []
    is_labelled = data.train.labelled[rows]
    labelled = data.train.targets(rows, 0).labels[is_labelled].bincount(minlength=len(data.classes))
    guessed = guesses[~is_labelled].argmax(1).bincount(minlength=len(data.classes))
    if empty := [name for name, count in zip(data.classes, labelled + guessed, strict=True) if not count]:
        finding = f"The teacher gave no training sample to {some(empty)}, so the student will hardly learn that."
        data.findings += (finding,) * (finding not in data.findings)
        adaptation.console.warn(finding)
    counts = Panel(
        title="The teacher's guesses",
        text="Training samples in each class, the fewest first. The guesses are model-labelled, and some are wrong.",
        header=["Class", "Labelled", "Guessed"],
        rows=[
            [data.classes[at], f"{labelled[at]:,}", f"{guessed[at]:,}"]
            for at in (labelled + guessed).argsort(stable=True)
        ],
    )
    if is_labelled.all():
        return [counts]
    rows, guesses = rows[~is_labelled], guesses[~is_labelled]
    sureness, chosen = (part.numpy() for part in guesses.max(1))
    queue, answers = sureness.argsort(kind="stable"), partial(_answers, rows, guesses, data.classes)
    typical = Panel(title="Each class's guesses", text="From its surest to its least sure, in even steps.")
    unsure = Panel(title="The least certain guesses", text="`kdforge suggest` finds the samples most worth labelling.")
    return [counts, showing(typical, answers(_across(chosen, queue[::-1]))), showing(unsure, answers(queue[:SHOWN]))]


def _across(chosen: np.ndarray, queue: np.ndarray) -> np.ndarray:
    classes = np.unique(chosen)[:_MOST_SHOWN]
    each = min(_MOST_SHOWN // len(classes), _MOST_OF_A_CLASS)
    members = (queue[chosen[queue] == number] for number in classes)
    return np.concatenate([own[np.unique(np.arange(each) * len(own) // each)] for own in members])


def _answers(rows: np.ndarray, guesses: Tensor, classes: list[str], places: np.ndarray) -> Answers:
    return {
        int(rows[at]): {"guess": classes[guesses[at].argmax()], "confidence": f"{guesses[at].max():.0%}"}
        for at in places
    }
