"""`kdforge.Distiller`: the engine's objective as a module, for a training loop that isn't kdforge's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kdforge.api.given import Offer
from kdforge.api.loss import traits_of
from kdforge.api.models import Model
from kdforge.api.outputs import Outputs, Targets, present
from kdforge.engine.balance import measure_weights
from kdforge.engine.dry_run import build_objective
from kdforge.engine.required_outputs import GivenExamples
from kdforge.engine.step import buffers_restored
from kdforge.recipe.given_losses import Losses, loss_tables
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.schema import Ramp, Stage, Term, Train
from kdforge.recipe.source import read_source
from kdforge.registry.registry import Registry
from kdforge.runtime.errors import UserError, under
from kdforge.runtime.tensors import as_float32, count_of


class Distiller(nn.Module):
    """Gives the weighted sum of the losses for a batch. Its parameters are the student's and the losses' own.

    The teacher is frozen, follows `to`, and is no part of the state dict. `losses` are as for `distill`. `example` is a
    batch of inputs on the models' device: a tensor, or a dict or tuple of them. A loss that keeps a row for each
    sample needs `samples`, and then `indices` with each batch.

    After a call, `terms` has each loss's unweighted value and `logits` the student's, both detached. `weights` holds
    the terms' weights in that order. One that is "auto" is measured once, on the example.
    """

    weights: Tensor
    accepts_loss_kwargs = False  # or transformers' Trainer would leave gradient accumulation to this

    def __init__(
        self, teacher: nn.Module, student: nn.Module, losses: Losses = ("ce", "hkd"), *, example: Any, samples: int = 0
    ) -> None:
        super().__init__()
        example = {key: example[key] for key in example if key != "labels"} if isinstance(example, Mapping) else example
        if not (parts := tree_leaves(example)) or not all(isinstance(part, Tensor) for part in parts):
            raise UserError("should be a batch of inputs: a tensor, or a dict or tuple of tensors.", "example")
        if not set(teacher.parameters()).isdisjoint(student.parameters()):
            raise UserError("shares parameters with the student, which freezing would stop. Give a copy.", "teacher")
        terms, self.student = _terms(losses), student
        self._teacher = (teacher.eval().requires_grad_(False),)  # a tuple, which torch doesn't register
        with _modes_kept(student), torch.compiler.set_stance("force_eager"), torch.enable_grad():
            self._models = _wrapped("student", student, example), _wrapped("teacher", teacher, example)
            examples = GivenExamples(*self._models, example, samples)
            _, required = build_objective(Stage(Train(), terms), examples, 1, tries=True)
            self.objective, _ = build_objective(Stage(Train(), terms), examples, 1)
            has_logits = examples.student_has("logits")
            self._keys = present(required.student | {"logits": has_logits}), present(required.teacher[0])
            with (
                buffers_restored(self.train()),
                torch.random.fork_rng([examples.device] * (examples.device.type == "cuda")),
            ):
                measure_weights(self.objective, lambda weights: self._norms(example, examples.targets, weights))
        self.register_buffer("weights", torch.tensor(self.objective.weights(0), device=examples.device))
        self._names = [term.name for term in terms]
        self._needing_labels = [term.name for term in terms if traits_of(term.part.factory).needs_labels]
        self.terms: dict[str, Tensor] = {}
        self.logits: Tensor | None = None

    def forward(
        self, inputs: Any = None, labels: Tensor | None = None, *, indices: Tensor | None = None, **named: Tensor
    ) -> Any:
        """`labels` are classes, (B,), with a negative one for none, or floats in the shape of the student's output.

        With inputs by name, as transformers' Trainer gives them, it returns a dict of the "loss" and the "logits".
        """
        if inputs is None and not named:
            raise UserError("got no inputs. Under transformers' Trainer, set remove_unused_columns=False.")
        if labels is None and self._needing_labels:
            raise UserError(f"{self._needing_labels[0]} needs labels. Give -1 for each sample that has none.")
        inputs = named or (dict(inputs) if isinstance(inputs, Mapping) else inputs)
        values, student = self._values(inputs, _targets(inputs, labels, indices))
        self.terms = dict(zip(self._names, values.detach(), strict=True))
        self.logits = None if student.logits is None else student.logits.detach()
        loss = (values * self.weights).sum()
        return {"loss": loss, "logits": self.logits} if named else loss

    def _values(self, inputs: Any, targets: Targets) -> tuple[Tensor, Outputs]:
        if self._teacher[0].training:  # its owner has switched it along with everything else
            self._teacher[0].eval()
        with torch.no_grad():
            teacher = _outputs(self._models[1], inputs, self._keys[1])
        given = _outputs(self._models[0], inputs, self._keys[0]), teacher, targets
        with torch.autocast(tree_leaves(inputs)[0].device.type, enabled=False):
            return torch.stack([value.float() for value in self.objective.unweighted(given, given, 0)]), given[0]

    def _norms(self, example: Any, targets: Targets, weights: list[float]) -> Tensor:
        if count_of(example) < 3:
            raise UserError('should hold three samples or more, to measure a weight that is "auto" on.', "example")
        values, _ = self._values(example, targets)
        learning = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(values @ values.new_tensor(weights), learning, materialize_grads=True)
        return torch.stack([gradient.norm() for gradient in gradients])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._teacher[0]._apply(fn, recurse)
        return super()._apply(fn, recurse)


def _terms(losses: Losses) -> list[Term]:
    tables, own = loss_tables(losses)
    resolver = Resolver(read_source({"loss": tables}))
    with Offer(losses=own).made():
        resolver.registry = Registry()
    terms = resolver.terms("loss", resolver.source.tables["loss"])
    for term in (term for term in terms if term and (term.ramps or isinstance(term.weight, Ramp))):
        resolver.problems.add(
            f"loss.{term.name}", "takes no ramp, since only your loop knows the epoch. Change `weights`."
        )
    if not terms:
        resolver.problems.add("losses", "name at least one.")
    resolver.problems.raise_any()
    return terms


def _wrapped(role: str, module: nn.Module, example: Any) -> Model:
    """A later plugin's wrapper comes before the built-in one."""
    registry = Registry()
    with under(role):
        for name in reversed(registry.names("wrapper")):
            if (model := registry.find("wrapper", name).load()(module, example)) is not None:
                return model
        raise UserError("no plugin can read this module's outputs.")


def _outputs(model: Model, inputs: Any, keys: Sequence[str]) -> Outputs:
    outputs: Any = model(inputs, keys) if keys else Outputs()
    return Outputs.of({key: as_float32(outputs.get(key)) for key in keys})


def _targets(inputs: Any, labels: Tensor | None, indices: Any) -> Targets:
    if labels is None:
        labels = tree_leaves(inputs)[0].new_full((count_of(inputs),), -1, dtype=torch.long)
    if labels.is_floating_point() or (labels.ndim > 1 and labels.shape[1] > 1):
        return Targets(truth=labels.float() if labels.ndim > 1 else labels.float()[:, None], indices=indices)
    return Targets(labels=labels.long().flatten(), indices=indices)


@contextmanager
def _modes_kept(module: nn.Module) -> Iterator[None]:
    modes = [(inner, inner.training) for inner in module.modules()]
    try:
        yield
    finally:
        for inner, mode in modes:
            inner.training = mode
