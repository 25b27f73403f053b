"""Tasks on a user's own tensors, whose preparation kdforge doesn't know."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from kdforge import DefaultsContext, Split, UserError
from kdforge_plugins.classify.kinds import kind_in
from kdforge_plugins.classify.task import Classifying
from kdforge_plugins.classify.value_tasks import Numbers, SeveralLabels
from kdforge_plugins.memory.samples import as_tensors
from kdforge_plugins.memory.splits import TensorSplit
from kdforge_plugins.memory.tensors import made_up, picture_spec
from kdforge_plugins.vision.classify import candidates
from kdforge_plugins.vision.classify.defaults import settings_of
from kdforge_plugins.vision.classify.survey import Survey
from kdforge_plugins.vision.images.arrays import is_array


class _Held:
    def __init__(self, number: int, inputs: Any) -> None:
        self.name, self._inputs = f"sample {number}", inputs

    def read(self, seed: str | None) -> Any:
        return self._inputs


class TensorClassification(Classifying):
    """One class for each tensor, or dict of tensors, that `distill` was given."""

    named_by = "sample"

    def exported_inputs(self, spec: Any, inputs: Any) -> dict[str, Tensor]:
        return dict(inputs) if isinstance(inputs, Mapping) else {"inputs": inputs}

    def input_form(self, preprocessing: dict[str, Any]) -> Any:
        return preprocessing

    def example_item(self) -> str:
        made = {
            name: f"torch.ones({shape}, dtype=torch.{kind})" for name, (kind, *shape) in self.facts["inputs"].items()
        }
        return made.get("") or "{" + ", ".join(f"{name!r}: {text}" for name, text in made.items()) + "}"

    def samples_in(self, items: Any) -> Iterator[_Held]:
        """One sample or a batch, or an iterable of those."""
        is_one = is_array(items) or isinstance(items, str | Mapping) or not isinstance(items, Iterable)
        every = (sample for item in ([items] if is_one else items) for sample in self._samples_of(item))
        return (_Held(*numbered) for numbered in enumerate(every))

    def _samples_of(self, item: Any) -> list[Any]:
        wanted = made_up(self.facts["inputs"], 1)
        if isinstance(item, Mapping) == isinstance(wanted, dict) and (is_array(item) or isinstance(item, Mapping)):
            own = as_tensors(
                {name: item[name] for name in wanted if name in item} if isinstance(item, Mapping) else item
            )
            pairs = list(zip(tree_leaves(own), tree_leaves(wanted), strict=False))
            if len(pairs) == len(tree_leaves(wanted)) and all(
                a.is_floating_point() == b.is_floating_point() for a, b in pairs
            ):
                if all(part.shape == like.shape[1:] for part, like in pairs):
                    return [own]
                if all(part.shape[1:] == like.shape[1:] for part, like in pairs):
                    return [tree_map(lambda part, row=row: part[row], own) for row in range(len(pairs[0][0]))]
        raise UserError(
            "this student was trained on tensors that your own code prepared, so it takes those: "
            f"the like of {self.example_item()}, or a batch of them."
        )

    def to_predict(self, items: Sequence[_Held]) -> tuple[list[str], Split]:
        return [item.name for item in items], TensorSplit(items, np.full(len(items), -1))

    def defaults(self, context: DefaultsContext) -> dict[str, Any]:
        train: Any = context.data.train
        spec = picture_spec(made_up(self.facts["inputs"], 1))
        counts = np.bincount(train.labels[train.labelled], minlength=1)
        height, width = spec.size if spec else (224, 224)
        survey = Survey(width, height, len(train), counts[counts > 0], kind_in(self.facts))
        tables = settings_of(survey, context, views=1)
        tables["augment"] = {"views": 1} if train.repeatable else {}
        if not train.repeatable:
            tables["teacher"]["cache"] = False
        if not spec:
            tables["loss"]["hint"]["features"] = ["embedding"]
        for role, model in context.models.items():
            tables[role] = tables.get(role, {}) | _table_of(role, model, spec, context)
        return tables


def _table_of(role: Any, model: str | nn.Module, spec: Any, context: DefaultsContext) -> dict[str, Any]:
    if not isinstance(model, str):
        return {"use": "module"}
    if candidates.is_run(model):
        return candidates.named(role, model).table
    if not (spec and spec.channels in (1, 3)):
        raise UserError("is a name, which takes images or texts. For other tensors, give the module itself.", role)
    context.console.note(f"{model} gets your tensors as they are: normalise them as its weights expect.")
    return candidates.named(role, model, list(spec.size)).table | {"channels": spec.channels}


class TensorMultilabel(SeveralLabels, TensorClassification):
    """Any number of labels for each tensor, or dict of tensors, that `distill` was given."""


class TensorRegression(Numbers, TensorClassification):
    """One or more numbers for each tensor, or dict of tensors, that `distill` was given."""
