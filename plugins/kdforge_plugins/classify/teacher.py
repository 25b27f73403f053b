"""Getting logits for the data's classes out of a model that may know other ones."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from timm.utils import natural_key
from torch import Tensor, nn

from kdforge import Adaptation, ModelContext, Outputs, Split, Teacher, UserError
from kdforge_plugins.classify.classifier import NEW, Classifier
from kdforge_plugins.classify.kinds import fit_head, kind_in, labels_at
from kdforge_plugins.classify.known_rows import known_rows, rows_by_name
from kdforge_plugins.classify.probe import PENALTIES, VERSION
from kdforge_plugins.evaluators.multilabel import mean_average_precision
from kdforge_plugins.evaluators.regression import mean_r2
from kdforge_plugins.tables.rows import some

_TRIAL_ROWS = 256
_SCORED_ROWS = 2048  # of the validation set: plenty to tell a teacher from chance
_LEAST_SCORED_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class Finetune:
    epochs: PositiveInt = 5
    batch_size: Annotated[int, Field(ge=2)] = 32
    lr: Annotated[PositiveFloat, "of the classifier"] = 1e-3
    backbone_lr: Annotated[PositiveFloat, "raise it to `lr` for a model with no trained weights"] = 1e-4


@dataclass(frozen=True, kw_only=True)
class AdaptOptions:
    adapt: Annotated[
        Literal["probe", "finetune", "none"] | None,
        "fit a classifier, train the whole model, or keep its classifier; unset: keep what it knows, probe the rest",
    ] = None
    classes: Annotated[tuple[str, ...], "the names of its classifier's outputs, in order"] = ()
    finetune: Finetune = Finetune()
    allow_chance: Annotated[bool, "go on even if it scores near chance"] = False

    def probed_output(self) -> str:
        return "embedding"

    def finetuning_split(self, train: Split) -> Split:
        return train


class ClassifierTeacher(Teacher):
    """A model, and a head for the data's classes: some rows of its own classifier, a linear probe, or both."""

    def __init__(self, model: Classifier, context: ModelContext, options: AdaptOptions) -> None:
        super().__init__(model)
        self._model, self.options = model, options
        self._data_classes, self._why_no_logits = context.classes, ""
        self._kind = kind_in(context.facts)
        self._columns: Tensor | None = None
        self._probe: dict[str, Tensor] = {}
        outputs = len(model.classifier.weight)
        if options.classes and len(options.classes) != outputs:
            raise UserError(f"names {len(options.classes)} classes, but the classifier has {outputs}.", "classes")
        namings = [list(options.classes)] if options.classes else model.namings
        self._is_encoder = "vector_sizes" in context.facts
        if self._is_encoder:
            if options.adapt not in (None, "none"):
                raise UserError("is for classes. An encoder imitates the teacher as it is.", "adapt")
            self._mode, self._why_no_logits = "none", "An encoder has no classes."
            return
        if not context.classes and options.adapt in (None, "none"):
            self._teach_own_classes(namings)
            return
        rows = self._known_rows(context, namings)
        is_whole = bool(rows and NEW not in rows)
        self._mode = options.adapt or ("none" if is_whole or (options.classes and not rows) else "probe")
        if self._mode == "finetune":
            model.aim_at(context, rows)
        elif rows and (is_whole or self._kind == "class"):
            self._columns = torch.tensor(rows)
        elif self._mode == "none":
            self._why_no_logits = self._mismatch(namings, outputs)
        if not model.trained and self._mode != "finetune":
            context.console.warn(f"the teacher {model.name} has random weights, so it has nothing to teach.")

    def _known_rows(self, context: ModelContext, namings: list[list[str]]) -> list[int] | None:
        if self.options.adapt == "probe":
            return None
        # The user has said that it knows the classes, so only names can reorder them.
        if self.options.adapt == "none" or (self.options.classes and self._kind != "class"):
            by_name = (rows_by_name(context.classes, naming) for naming in namings)
            return next((rows for rows in by_name if NEW not in rows), None)
        return known_rows(self._model, context, namings)

    def _teach_own_classes(self, namings: list[list[str]]) -> None:
        """With no labels in the data, the student learns the teacher's classes."""
        self._mode = "none"
        if not self._model.has_head:
            self._why_no_logits = (
                "It has no classifier, and the data has no labels to fit one on. Distil the embedding."
            )
        else:
            self.own_classes = namings[0] if namings else [str(n) for n in range(len(self._model.classifier.weight))]

    def _mismatch(self, namings: list[list[str]], outputs: int) -> str:
        """Why the classifier can't be used as it is. Empty if its outputs can be taken in the data's order."""
        classes, fix = self._data_classes, 'Set teacher.adapt = "probe" to fit one for these classes'
        if not self._model.has_head:
            return f"Its weights hold no classifier. {fix}."
        if outputs != len(classes):
            return f"Its classifier has {outputs} classes, and the data has {len(classes)}. {fix}."
        if namings:
            unknown = some(name for name in classes if name not in namings[-1])
            return f"Its classifier doesn't know {unknown}. {fix}, or name its outputs in teacher.classes."
        if classes == sorted(classes) and classes != sorted(classes, key=natural_key):
            return "Libraries sort such class names differently. Name its outputs, in order, in teacher.classes."
        return ""

    def output(self, key: str, sources: Sequence[Outputs]) -> Tensor | None:
        if key != "logits":
            return sources[0].get(key)
        return None if self._why_no_logits else self._logits(sources[0].get)

    def _logits(self, read: Callable[[str], Any]) -> Tensor:
        if self._mode != "probe":
            return self._own_logits(read)
        source, own = read(self.options.probed_output()), 0 if self._columns is None else self._own_logits(read)
        if not self._probe:  # a dry run, before `fit`
            return source.new_zeros(len(source), len(self._data_classes))
        self._probe = {name: part.to(source.device) for name, part in self._probe.items()}
        return F.linear(source, self._probe["weight"], self._probe["bias"]) + own

    def _own_logits(self, read: Callable[[str], Any]) -> Tensor:
        """From its own classifier, in the data's order, with 0 for a class that is new to it."""
        logits = read("logits")
        if self._columns is None:
            return logits
        self._columns = self._columns.to(logits.device)
        return logits[:, self._columns].masked_fill(self._columns == NEW, 0)

    def why_missing(self, key: str) -> str:
        return self._why_no_logits if key == "logits" else self._model.why_missing(key)

    def fit(self, adaptation: Adaptation) -> None:
        train = adaptation.data.train
        if self._mode != "none" and not train.labelled.any():
            raise UserError(
                f'"{self._mode}" needs labelled training samples, and there are none. Set this to "none".', "adapt"
            )
        if self._mode == "probe":
            self._fit_probe(adaptation)
        elif self._mode == "finetune":
            settings = {name: getattr(self.options.finetune, name) for name in vars(Finetune())}
            adaptation.train(self._model, self.options.finetuning_split(train), **settings)
        trained = self._model.trained or self._mode == "finetune"
        if trained and not (adaptation.trial or self.options.allow_chance or self._why_no_logits):
            self._refuse_chance(adaptation)

    def unaware_of(self, rows: np.ndarray, adaptation: Adaptation) -> Teacher:
        unaware = copy.copy(self)
        if self._mode == "probe":
            unaware._fit_probe(adaptation, without=rows)
        return unaware

    def _fit_probe(self, adaptation: Adaptation, without: Any = ()) -> None:
        """Where the classifier knows some of the classes, the probe adds only the others."""
        split, classes, device = adaptation.data.train.unmixed(), len(self._data_classes), adaptation.device
        rows = np.setdiff1d(np.flatnonzero(split.labelled), without)[: _TRIAL_ROWS if adaptation.trial else None]
        read, labels = partial(adaptation.outputs, self._model, split, rows), labels_at(split, rows)
        embeddings = read(self.options.probed_output())
        given = () if self._columns is None else (self._own_logits(read), self._columns == NEW)
        kind = () if self._kind == "class" else (self._kind,)

        def compute() -> dict[str, Tensor]:
            with adaptation.console.progress("Fitting the probe", len(PENALTIES) + 1, "fits") as meter:
                known: Any = tuple(part.to(device) for part in given) or None
                return fit_head(self._kind, embeddings.to(device), labels.to(device), classes, meter.advance, known)

        self._probe = adaptation.remembered(compute, embeddings, labels, classes, VERSION, *given, *kind)

    def _refuse_chance(self, adaptation: Adaptation) -> None:
        val = adaptation.data.val
        rows = np.flatnonzero(val.labelled)[:_SCORED_ROWS]
        # A head that was fitted to hard values may honestly score little, and the audition judges that.
        if len(rows) < _LEAST_SCORED_ROWS or (self._kind != "class" and self._mode != "none"):
            return
        logits = self._logits(partial(adaptation.outputs, self._model, val, rows))
        if figures := _near_chance(self._kind, logits, labels_at(val, rows)):
            causes = "teacher.classes (the order of its outputs), " if self._mode == "none" else "the labels, "
            raise UserError(
                f"{figures}. Check {causes}its weights and its preprocessing, or set teacher.allow_chance = true."
            )

    def parameter_count(self) -> int:
        """With a row of the classifier for each of the data's classes, and not for the thousands that it may know."""
        head, count = self._model.classifier, self._model.parameter_count()
        if not (isinstance(head, nn.Linear | nn.Conv2d) and (self._data_classes or self._is_encoder)):
            return count
        own = sum(parameter.numel() for parameter in head.parameters())
        return count - own + own // len(head.weight) * len(self._data_classes)

    def describe(self) -> dict[str, str]:
        suffix = {"probe": " + probe", "finetune": ", fine-tuned", "none": ""}[self._mode]
        return super().describe() | {"model": self._model.name + suffix}


def _near_chance(kind: str, logits: Tensor, labels: Tensor) -> str:
    """The figures in words, if they are."""
    if kind == "numbers":
        r2 = mean_r2(logits.numpy(), labels.numpy())
        return f"has an R² of {r2:.2f} on the validation samples, where their mean has 0" * (r2 < 0)
    if kind == "several":
        score, chance = (mean_average_precision(each.numpy(), labels.numpy()) for each in (logits, 0 * labels))
        words = f"has a mAP of {score:.1%} on the validation samples"
    else:
        counts, hits = labels.bincount(), labels.bincount((logits.argmax(1) == labels).float())
        score, chance = float((hits / counts)[counts > 0].mean()), 1 / logits.shape[1]
        words = f"gets {score:.1%} of the validation samples right, by class"
    return f"{words}, where guessing gets {chance:.1%}" * (score < chance + min(max(chance, 0.02), 0.1))
