"""The recipe that `kdforge init` writes for images or clips."""

import json
import tomllib
from typing import Any

import numpy as np

from kdforge import Console, Task
from kdforge_plugins.classify.kinds import LOSSES
from kdforge_plugins.classify.template import evaluator_lines, line, member_lines, model_lines, share_lines
from kdforge_plugins.vision.classify import candidates, scarce
from kdforge_plugins.vision.classify.plan import Budget, plan_for, plan_to_spread
from kdforge_plugins.vision.classify.survey import Survey

MOST_STORED_MAPS = 100_000  # at 150 kB each, about what the store takes by default
COMMENTS = {
    "size": "smaller is faster",
    "probe": "the earlier stages help on small images",
    "fit": "keep all of each image",
    "train_size": "crops enlarge things, so it trains on smaller views",
    "crop_pct": "the central share that evaluation keeps",
    "samples": "how many training images are guessed at, to fit the teacher's head",
    "adapt": "there are no labels to fit a classifier on",
}


def recipe_for(
    task: Task, data: Any, data_table: str, hardware: dict[str, Any], console: Console, teacher: str, student: str
) -> str:
    """`teacher` and `student` are the models that the user insists on, if any."""
    survey = Survey.of(data)
    counts, labelled, is_class = survey.counts, survey.labelled, survey.kind == "class"
    by_class = f", {counts.min():,} to {counts.max():,} labelled in a class" if labelled and is_class else ""
    typical = f"A typical image is {survey.width} x {survey.height} pixels."
    console.say(f"Found {len(data.classes):,} {getattr(data, 'classes_noun', 'classes')}{by_class}. {typical}")
    budget = Budget.of(survey, hardware)
    teachers, side = candidates.teachers(survey, budget.on_gpu, teacher), survey.side(224 if budget.on_gpu else 192)
    usual = [candidates.student(survey, name, side) for name in candidates.STUDENTS]
    students = candidates.pinned_student(survey, student, [side]) if student else usual
    pinned = {role for role, name in (("teacher", teacher), ("student", student)) if name}
    members = scarce.members(survey, data, teacher)
    if spreads := bool(members.teachers):
        if members.guide and members.guide.name == teacher:
            pinned = pinned - {"teacher"} | {"guide"}
        plan = plan_to_spread(task, data, members, students, pinned, budget, console)
    else:
        plan = plan_for(task, data, teachers, students, pinned, budget, console)
    time = f", in about {max(1, round(plan.seconds / 60))} min here" if plan.seconds else ""
    console.say(f"The student is {plan.student.name}, for {plan.epochs} epochs on {plan.views} views{time}.")
    audition, auditions = audition_steps(survey), labelled and not spreads
    return "\n".join(
        [
            "[data]",
            data_table.strip(),
            *balance_lines(survey),
            *line("# limit = 500", "uncomment for a quick trial"),
            "",
            *augment_lines(survey, plan.views),
            "",
            "[teacher]",
            *model_lines(plan.teacher.table, COMMENTS),
            *line(f"audition = {audition}", "steps of the student alone, to see if the teacher is ahead", auditions),
            *line('# adapt = "finetune"', "train it on your labels first, for unusual images", auditions),
            *line('# weights = "teacher.safetensors"', "your own checkpoint", "model" in plan.teacher.table),
            *member_lines(plan.teacher.table, COMMENTS),
            "",
            "[student]",
            *model_lines(plan.student.table, COMMENTS),
            "",
            *train_lines(survey, plan.epochs),
            f"eval_every = {max(1, plan.epochs // 5)}",
            "",
            *loss_lines(survey, data, plan.views, optional=bool(auditions), spreads=spreads),
            *evaluator_lines(data),
            "",
        ]
    )


def audition_steps(survey: Survey) -> int:
    return int(np.clip(4 * survey.labelled // survey.batch_size, 100, 400))


def settings_for(
    survey: Survey, data: Any, epochs: int, views: int, optional: bool, spreads: bool = False
) -> dict[str, Any]:
    """The recipe's tables, but for the models and where the data is."""
    lines = ["[data]", *balance_lines(survey), *augment_lines(survey, views), *train_lines(survey, epochs)]
    return tomllib.loads(
        "\n".join([*lines, *loss_lines(survey, data, views, optional, spreads), *evaluator_lines(data)])
    )


def balance_lines(survey: Survey) -> list[str]:
    return line('balance = "sampling"', "the classes are skewed, so draw them evenly", survey.is_skewed)


def augment_lines(survey: Survey, views: int) -> list[str]:
    crops = not survey.small and survey.kind == "class"
    return [
        "[augment]",
        *line(f"views = {views}", "the teacher runs once a view; more views augment more"),
        *line("scale = [0.2, 1.0]", "a crop's share of the area", crops),
        *line("scale = [0.9, 1.0]", "a smaller crop could change the number", survey.kind == "numbers"),
        *line("cutmix = 0.5", "new pictures for the teacher to judge", crops),
        *line("mix_every = 2", "in every second view", crops),
        *line("flip = true", "set false if mirroring changes the label, as with text"),
    ]


def train_lines(survey: Survey, epochs: int) -> list[str]:
    return [
        "[train]",
        f"epochs = {epochs}",
        *line(f"batch_size = {survey.batch_size}", "if memory runs out, add micro_batch = 16"),
        *share_lines(survey.labelled, survey.samples),
        f"lr = {'3e-3' if survey.small else '1e-3'}",
        *line("backbone_lr = 3e-4", "gentler, for what is already trained", survey.small),
    ]


def loss_lines(survey: Survey, data: Any, views: int, optional: bool, spreads: bool) -> list[str]:
    def weight(most: float) -> str:
        return f"weight = {{ up_to = {most} }}" if optional else f"weight = {most}"

    labelled, small = survey.labelled, survey.small
    # The teacher's guesses then stand in for most labels, and a student learns more from firm ones.
    softness = (
        "temperature = 1, sharpen = 3" if (labelled or spreads) and survey.is_mostly_unlabelled else "temperature = 4"
    )
    maps = ["stage3", "stage4"] if small else ["stage4"]
    features = json.dumps([*(maps if views * survey.samples <= MOST_STORED_MAPS else []), "embedding"])
    on_logits = [
        *line("ce = { label_smoothing = 0.1, weight = 0.1 }", "the labels", labelled),
        *line(
            f"hkd = {{ {softness}, {weight(2)} }}", "the teacher's class odds", labelled or spreads or not data.classes
        ),
    ]
    if survey.kind != "class":
        labels, teacher = LOSSES[survey.kind]
        on_logits = line(f"{labels} = {{ weight = 1 }}", "the labels")
        on_logits += line(f"{teacher} = {{ {weight(1)} }}", "the teacher's answers")
    hint = 1 if survey.kind == "numbers" else 30 if small else 10
    return [
        *line("[loss]", "the audition may drop a term whose weight is `up_to`" if optional else ""),
        *on_logits,
        *line(f"hint = {{ features = {features}, {weight(hint)} }}", "its features"),
        *line(f"temporal_relation = {{ {weight(1)} }}", "which frames it finds alike", "frames" in data.facts),
    ]
