"""The recipe that trains the same student on the labels alone, for the same steps."""

import math
from collections.abc import Callable
from dataclasses import replace

from kdforge.artifacts.trained import students_named_in
from kdforge.engine.plan import Job
from kdforge.recipe.load import supervised_term
from kdforge.recipe.schema import Stage, Table, Term

_MOST_RATES = 5


def baseline_tables(job: Job) -> list[Table]:
    """One for each augmentation that the baseline may choose."""
    stages = [stage_alone(job, stage) for stage in job.recipe.stages]
    tables = replace(job.recipe, views=None, teacher=None, stages=stages, export=None).to_table()
    # What an earlier run's teacher trained on decides the holdout, which must be the same without it.
    tables["trained_before"] += map(str, students_named_in({"teacher": job.recipe.to_table().get("teacher")}))
    tables["evaluator"] = {name: {} for name in job.task.evaluators}
    return [tables | {"augment": augment} for augment in job.task.baseline_augmentations(tables["augment"])]


def stage_alone(job: Job, stage: Stage) -> Stage:
    alone = with_terms(job, stage, [labels_term(job)])
    select = stage.train.select and f"student.{job.task.score}"
    return replace(alone, train=replace(alone.train, select=select, patience=None))


def labels_term(job: Job) -> Term:
    return supervised_term(job.recipe, job.task.baseline_options())


def with_terms(job: Job, stage: Stage, terms: list[Term], steps: int | None = None) -> Stage:
    """Its epochs may pass over the labelled samples only, so whatever counts them is scaled to the same steps."""
    changed = replace(stage, terms=terms)
    settings, own_steps, per_epoch = stage.train, job.length(stage)[1], job.order(changed).steps
    steps = min(steps or own_steps, own_steps)
    scale = job.order(stage).steps / per_epoch * steps / own_steps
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
