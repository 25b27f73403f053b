"""The recipe that trains the same student on the labels alone, for the same steps."""

import math
from collections.abc import Callable
from dataclasses import replace

from kdforge.api.data import Split
from kdforge.api.task import Task
from kdforge.artifacts.trained import students_named_in
from kdforge.engine.plan import Plan
from kdforge.recipe.load import supervised_term
from kdforge.recipe.schema import Stage, Table, Term, Train

_MOST_RATES = 5


def baseline_tables(plan: Plan, task: Task) -> list[Table]:
    """One for each augmentation that the baseline may choose."""
    recipe = plan.recipe
    stages = [_stage_alone(plan, task, stage) for stage in recipe.stages]
    tables = replace(recipe, views=None, teacher=None, stages=stages, export=None).to_table()
    # What an earlier run's teacher trained on decides the holdout, which must be the same without it.
    tables["trained_before"] += map(str, students_named_in({"teacher": recipe.to_table().get("teacher")}))
    tables["evaluator"] = {name: {} for name in task.evaluators}
    return [tables | {"augment": augment} for augment in task.baseline_augmentations(tables["augment"])]


def is_untrained(task: Task, split: Split) -> bool:
    """Whether the baseline is the student as it starts, since there are no labels to train it on."""
    return task.imitates and not split.labelled.any()


def _stage_alone(plan: Plan, task: Task, stage: Stage) -> Stage:
    terms = [supervised_term(plan.recipe, task.baseline_options())]
    if is_untrained(task, plan.split):
        return Stage(Train(epochs=0, batch_size=stage.train.batch_size, micro_batch=stage.train.micro_batch), terms)
    alone = with_terms(plan, stage, terms)
    select = stage.train.select and f"student.{task.score}"
    return replace(alone, train=replace(alone.train, select=select, patience=None))


def with_terms(plan: Plan, stage: Stage, terms: list[Term], steps: int | None = None) -> Stage:
    """Its epochs may pass over the labelled samples only, so whatever counts them is scaled to the same steps."""
    changed, settings, own = replace(stage, terms=terms), stage.train, plan.schedule(stage)
    if not own.steps:
        return changed
    steps, per_epoch = min(steps or own.steps, own.steps), plan.schedule(changed).order.steps
    scale = own.order.steps / per_epoch * steps / own.steps
    train = replace(
        settings,
        epochs=math.ceil(steps / per_epoch),
        max_steps=steps,
        warmup_epochs=settings.warmup_epochs and settings.warmup_epochs * scale,
        milestones=tuple(milestone * scale for milestone in settings.milestones),
        eval_every=max(1, round(settings.eval_every * scale)),
        patience=settings.patience and max(1, round(settings.patience * scale)),
    )
    return replace(changed, train=train)


def trains_of(tables: Table) -> list[Table]:
    return [stage["train"] for stage in tables.get("stage", [tables])]


def with_rates(tables: Table, factor: float) -> Table:
    def scaled(stage: Table) -> Table:
        rates = {key: stage["train"][key] * factor for key in ("lr", "backbone_lr") if key in stage["train"]}
        return stage | {"train": stage["train"] | rates}

    return tables | {"stage": [scaled(stage) for stage in tables["stage"]]} if "stage" in tables else scaled(tables)


def best_factor(score: Callable[[float], float]) -> float:
    """Try the rate, half of it, and then halve or double for as long as the best lies at an end."""
    scores = {factor: score(factor) for factor in (1.0, 0.5)}
    while len(scores) < _MOST_RATES:
        best = max(scores, key=scores.__getitem__)
        if min(scores) < best < max(scores):
            break
        factor = best * 2 if best == max(scores) and math.isfinite(scores[best]) else min(scores) / 2
        scores[factor] = score(factor)
    return max(scores, key=scores.__getitem__)
