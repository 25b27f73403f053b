"""The weighted losses of a stage."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from kdforge.api.loss import LossContext, traits_of
from kdforge.api.outputs import Outputs, Targets
from kdforge.recipe.options import validate
from kdforge.recipe.schema import Part, Ramp, Term, UpTo
from kdforge.registry.registry import Registry
from kdforge.runtime.errors import UserError, dotted, under

Loss = Callable[[Outputs, Outputs, Targets], Tensor]
Given = tuple[Outputs, Outputs, Targets]


def build_loss(name: str, student: Outputs, teacher: Outputs, *, samples: int = 0, **options: Any) -> Loss:
    """An installed loss as `loss(student, teacher, targets)`, unweighted, for use in your own loop.

    `student` and `teacher` are example outputs, from which a loss with parameters takes its sizes. Such a loss is
    an `nn.Module`: give its parameters to your optimiser. One that keeps a row for each sample needs `samples`.
    """
    key = dotted("loss", name)
    with under(key):
        factory = Registry().find("loss", name).load()
        part = Part("", name, factory, validate(factory, options))
        return instantiate(part, LossContext(student, teacher, samples))


def instantiate(part: Part, context: LossContext) -> Any:
    return part.build(context) if inspect.isclass(part.factory) else partial(part.factory, **part.options)


class Objective(nn.Module):
    """Holds the parameters of the losses that have any."""

    def __init__(self, terms: Sequence[Term], losses: Sequence[Any], epochs: int) -> None:
        super().__init__()
        self.terms, self._losses, self._epochs = terms, losses, epochs
        self.measured: dict[str, float] = {}  # the "auto" weights, by their terms' names
        self.is_capturable = all(traits_of(term.part.factory).capturable for term in terms)
        self.samplewise = [traits_of(term.part.factory).samplewise for term in terms]
        # Keyed by what the term is, so that a later stage with the same term finds its parameters.
        modules = {f"{t.name}:{t.part.use}".replace(".", "_"): loss for t, loss in zip(terms, losses, strict=True)}
        self.learned = nn.ModuleDict({name: loss for name, loss in modules.items() if isinstance(loss, nn.Module)})

    def inherit(self, earlier: Mapping[str, Tensor]) -> None:
        """Take over what the same terms learned in earlier stages, where it still has the right shape."""
        own = self.state_dict()
        fitting = {name: value for name, value in earlier.items() if name in own and own[name].shape == value.shape}
        self.load_state_dict(fitting, strict=False)

    def weights(self, epoch: float) -> list[float]:
        """Each term's weight, `epoch` epochs into the stage."""
        return [self._weight(term, epoch) for term in self.terms]

    def peak_weights(self) -> list[float]:
        """With ramps at their largest."""
        return [max(self._weight(term, end) for end in (-1, math.inf)) for term in self.terms]

    def _weight(self, term: Term, epoch: float) -> float:
        match term.weight:
            case Ramp() as ramp:
                return ramp.at(epoch, self._epochs)
            case UpTo(up_to=weight) | float(weight):
                return weight
        return self.measured.get(term.name, 0.0)

    def ramped(self, epoch: float) -> list[dict[str, float]]:
        """Each term's ramped options."""
        return [{option: ramp.at(epoch, self._epochs) for option, ramp in term.ramps.items()} for term in self.terms]

    def unweighted(self, whole: Given, own: Given, epoch: float) -> Iterator[Tensor]:
        """Each term's value, one at a time, so that only one term's graph is alive. A samplewise one gets `own`."""
        for loss, is_samplewise, ramped in zip(self._losses, self.samplewise, self.ramped(epoch), strict=True):
            yield call(loss, *(own if is_samplewise else whole), ramped)

    def parameters_of(self, samplewise: bool) -> list[nn.Parameter]:
        """Of the terms that are samplewise, or of those that are not."""
        losses = (loss for loss, each in zip(self._losses, self.samplewise, strict=True) if each == samplewise)
        return [parameter for loss in losses if isinstance(loss, nn.Module) for parameter in loss.parameters()]


def call(loss: Any, student: Outputs, teacher: Outputs, targets: Targets, ramped: Mapping[str, float]) -> Tensor:
    """A function takes a ramped option as a keyword; a module keeps it in an attribute of the same name."""
    if isinstance(loss, partial):
        return loss(student, teacher, targets, **ramped)
    for option, value in ramped.items():
        if not hasattr(loss, option):
            raise UserError("can't be a ramp, because this loss fixes it when it is built.", option)
        setattr(loss, option, value)
    return loss(student, teacher, targets)
