"""What a loss may declare about itself, and what one with parameters is built from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from kdforge.api.outputs import Outputs

Options = Mapping[str, Any]
type Weight = float | Literal["auto"]


@dataclass(frozen=True)
class LossContext:
    """Example outputs of both models, the number of training samples, and their labels (-1 for none) if known.

    `facts` are the data set's.
    """

    student: Outputs
    teacher: Outputs
    samples: int
    labels: Tensor | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Traits:
    weight: Weight | Callable[[Options], Weight] = 1.0
    relational: bool | Callable[[Options], bool] = False
    needs_labels: bool = False
    order_matters: bool = False
    reads: Sequence[str] = ()
    capturable: bool = False
    samplewise: bool = False

    def default_weight(self, options: Options) -> Weight:
        weight = self.weight(options) if callable(self.weight) else self.weight
        return "auto" if weight == "auto" else float(weight)

    def is_relational(self, options: Options) -> bool:
        return self.relational(options) if callable(self.relational) else self.relational


def declare[Declared](
    *,
    weight: Weight | Callable[[Options], Weight] = 1.0,
    relational: bool | Callable[[Options], bool] = False,
    needs_labels: bool = False,
    order_matters: bool = False,
    reads: Sequence[str] = (),
    capturable: bool = False,
    samplewise: bool = False,
) -> Callable[[Declared], Declared]:
    """Tell the core what it can't see by running a loss.

    weight: the default weight, or a function from the options to it. "auto" has it measured as the student trains.
    relational: it compares samples with each other, so a small batch starves it. May be a function too.
    needs_labels: unlabelled samples give it nothing.
    order_matters: its value changes when the batch is reordered, as it does with random numbers drawn by row.
    reads: outputs that it reads only now and then, such as "teacher.embedding". Evaluators may declare this too.
    capturable: it may be replayed as a CUDA graph: it keeps no state in Python, and draws only torch's random numbers.
    samplewise: it is the mean over the batch of one term for each sample. Each process then computes it on its
        own samples, and nothing is gathered for it.
    """

    def decorate(factory: Declared) -> Declared:
        traits = Traits(weight, relational, needs_labels, order_matters, reads, capturable, samplewise)
        setattr(factory, "kdforge_traits", traits)  # noqa: B010
        return factory

    return decorate


def traits_of(factory: object) -> Traits:
    return getattr(factory, "kdforge_traits", Traits())
