"""Tries the parts together on a few samples, so that mistakes show before any long work."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kdforge.api.data import Split
from kdforge.api.evaluator import Observer
from kdforge.api.loss import LossContext, traits_of
from kdforge.engine.evaluation import observable
from kdforge.engine.objective import Objective, call, instantiate
from kdforge.engine.optimizer import frozen_modules
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan, schedule_of
from kdforge.engine.required_outputs import Examples, RequiredOutputs
from kdforge.engine.scores import Scores
from kdforge.recipe.schema import Recipe, Stage
from kdforge.runtime.errors import Problems, UserError, dotted, suggest

_LEAST_RELATIONAL_BATCH = 32


def dry_run(
    recipe: Recipe, parts: Parts, split: Split, withheld: np.ndarray | None = None, reporters: Sequence[Observer] = ()
) -> Plan:
    """Raises all the mistakes at once. `split` is the one to train on."""
    problems, stage_outputs, withheld = Problems(), [], np.zeros(0, int) if withheld is None else withheld
    for model in (parts.student, *(frozen.model for frozen in parts.teacher.models)):
        if not isinstance(model.input_form, split.form_type):
            raise UserError(f'"{recipe.data.use}" gives another kind of sample than {model.name} takes.', "data.use")
    if recipe.stages:
        examples = Examples(parts, split)
    for stage in recipe.stages:
        with problems.under():
            epochs = schedule_of(stage, split, withheld, recipe.seed).epochs
            stage_outputs.append(build_objective(stage, examples, epochs, tries=True)[1])
    plan = Plan(recipe, split, withheld, tuple(stage_outputs), *_try_evaluation(recipe, parts, reporters, problems))
    if recipe.calibrate:
        with problems.under("calibrate"):
            parts.task.calibration(parts.student, parts.data)
    for number, stage in enumerate(recipe.stages):
        with problems.under(dotted("stage", number) if len(recipe.stages) > 1 else "train"):
            _check_stage(stage, parts, plan)
    problems.raise_any()
    return plan


def build_objective(
    stage: Stage, examples: Examples, epochs: int, tries: bool = False
) -> tuple[Objective, RequiredOutputs]:
    """With `tries`, each loss is also run once: such an objective is fit only to be thrown away."""
    problems, required, losses, labels = Problems(), examples.nothing_required(), [], examples.labels()
    for term in stage.terms:
        with problems.under(term.part.key), examples.trying(term.part.factory, required) as (student, teacher):
            if traits_of(term.part.factory).needs_labels and stage.train.epochs and not examples.has_labels:
                raise UserError("needs labels, but no training sample has one. Remove it, or label some samples.")
            context = LossContext(student, teacher, examples.samples, labels, examples.facts)
            loss = instantiate(replace(term.part, key=""), context)
            losses.append(loss.to(examples.device) if isinstance(loss, torch.nn.Module) else loss)
            if tries:
                starts = {name: ramp.start for name, ramp in term.ramps.items()}
                value = call(loss, student, teacher, examples.targets, starts)
                if not (isinstance(value, Tensor) and value.ndim == 0):
                    raise UserError("should return one number, as a tensor with no dimensions.")
    problems.raise_any()
    return Objective(stage.terms, losses, epochs), required


def _try_evaluation(
    recipe: Recipe, parts: Parts, reporters: Sequence[Observer], problems: Problems
) -> tuple[RequiredOutputs, dict[str, bool]]:
    """Also returns, for each metric that every epoch gives, whether higher is better."""
    examples, higher_is_better = Examples(parts, parts.data.val), dict[str, bool]()
    required = examples.nothing_required()
    for part in recipe.evaluators.values():
        with problems.under(part.key), examples.trying(part.factory, required) as outputs, torch.no_grad():
            evaluator = replace(part, key="").build(parts.evaluator_context())
            evaluator.update(*observable(*outputs, examples.targets, examples.device))
            names = () if evaluator.final_only else evaluator.compute()
            higher_is_better |= {name: name not in evaluator.lower_is_better for name in names}
    for observer in (scores := Scores(parts.task), *reporters):
        with problems.under(), examples.trying(observer, required) as outputs, torch.no_grad():
            observer.update(*observable(*outputs, examples.targets, examples.device))
    try:
        with warnings.catch_warnings(action="ignore"):  # so few samples may leave a score undefined
            scores.total("student")
    except Exception as error:
        problems.add("", f"the task's `aggregate` failed on a NumPy array of scores: {type(error).__name__}: {error}")
    return required, higher_is_better


def _check_stage(stage: Stage, parts: Parts, plan: Plan) -> None:
    frozen_modules(parts.student, stage.train)
    if (select := stage.train.select) and select not in plan.higher_is_better:
        hint = suggest(select, plan.higher_is_better)
        raise UserError(f"no evaluator gives this metric every epoch. {hint}", "select")
    size, processes = plan.schedule(stage).order.size, parts.hardware.world_size
    if 0 < size < max(2, processes):
        need = f"it needs two or more, and one for each of {processes} processes"
        raise UserError(f"a batch holds {size} samples here, but {need}.", "batch_size")
    relational = [term.name for term in stage.terms if traits_of(term.part.factory).is_relational(term.part.options)]
    if relational and size < _LEAST_RELATIONAL_BATCH:
        parts.console.warn(
            f"{', '.join(relational)} would see only {size} samples a batch, and relations need "
            f"{_LEAST_RELATIONAL_BATCH} or more. Raise train.batch_size; train.micro_batch keeps the memory small."
        )
