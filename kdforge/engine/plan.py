"""What the dry run settles: which rows train, for how long, and which outputs are read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kdforge.api.data import Split
from kdforge.api.loss import traits_of
from kdforge.data.order import Order, view_of
from kdforge.engine.parts import Parts
from kdforge.engine.required_outputs import RequiredOutputs
from kdforge.recipe.schema import Recipe, Stage
from kdforge.teacher.outputs import TeacherOutputs


@dataclass(frozen=True)
class Schedule:
    """`steps` can cut the last epoch short."""

    order: Order
    epochs: int
    steps: int


@dataclass(frozen=True)
class Plan:
    """`split` is trained on, but for its `withheld` rows. `stage_outputs` has an entry for each stage."""

    recipe: Recipe
    split: Split
    withheld: np.ndarray
    stage_outputs: tuple[RequiredOutputs, ...]
    evaluation_outputs: RequiredOutputs
    higher_is_better: Mapping[str, bool]

    def schedule(self, stage: Stage) -> Schedule:
        return schedule_of(stage, self.split, self.withheld, self.recipe.seed)

    def teacher_outputs(self, parts: Parts, stage: int = 0) -> TeacherOutputs:
        """Those that this stage reads, for the split that it trains on."""
        return TeacherOutputs(
            parts.teacher, self.split, self.stage_outputs[stage].teacher, parts.loaders, parts.console
        )

    def views_to_store(self, first_epoch: int, epochs: int) -> list[int]:
        cache, views = self.recipe.teaching.cache, self.recipe.views
        wanted = bool(views) if cache is None else cache
        return sorted({view_of(epoch, views) for epoch in range(first_epoch, first_epoch + epochs)}) if wanted else []


def schedule_of(stage: Stage, split: Split, withheld: np.ndarray, seed: int) -> Schedule:
    """A stage whose every loss needs labels gets full batches of labelled rows."""
    labelled_only = all(traits_of(term.part.factory).needs_labels for term in stage.terms)
    rows = np.flatnonzero(split.labelled) if labelled_only else np.arange(len(split))
    rows, share = np.setdiff1d(rows, withheld, assume_unique=True), stage.train.labelled_share or 0.0
    order = Order(rows, stage.train.batch_size, seed, split.sampling_weights, split.labelled, share)
    if not len(order.rows):
        return Schedule(order, 0, 0)
    steps = min(stage.train.epochs * order.steps, stage.train.max_steps or stage.train.epochs * order.steps)
    return Schedule(order, math.ceil(steps / order.steps), steps)
