"""Sets each `weight = "auto"` from its term's gradient, so that nobody has to find a loss's scale."""

import math
from collections.abc import Callable

from torch import Tensor

from kdforge.engine.batch import Batch
from kdforge.engine.objective import Objective
from kdforge.engine.step import Step

_SHARE = 0.1  # of the other terms' gradient
_FIRST_REPEAT = 8


def is_due(stage_step: int) -> bool:
    """At steps 0, 8, 16, 32 and so on: gradients change fastest at first, and a long run pays next to nothing."""
    return stage_step == 0 or (stage_step >= _FIRST_REPEAT and stage_step.bit_count() == 1)


def balance(step: Step, batch: Batch, number: int, epoch: float) -> None:
    measure_weights(step.objective, lambda weights: step.gradient_norms(batch, number, epoch, weights)[1])


def measure_weights(objective: Objective, norms: Callable[[list[float]], Tensor]) -> None:
    """`norms` gives the gradient's norm on each parameter of the student, for some weights of the terms.

    The gradients are compared on the parameters that the term reaches, since AdamW scales each parameter apart. A term
    keeps its last weight if there is nothing to go by.
    """
    names = [term.name for term in objective.terms]
    automatic = [term.name for term in objective.terms if term.weight == "auto"]
    if not automatic:
        return
    given = [0.0 if name in automatic else weight for name, weight in zip(names, objective.peak_weights(), strict=True)]
    if not any(given):  # the first sets the scale for the others
        anchor = automatic.pop(0)
        given[names.index(anchor)] = objective.measured[anchor] = 1.0
    others = norms(given)
    for name in automatic:
        own = norms([float(each == name) for each in names])
        weight = float(_SHARE * (others[own > 0].norm() or others.norm()) / own.norm())
        if 0 < weight < math.inf:
            objective.measured[name] = weight
