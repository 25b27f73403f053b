"""Which rows of a model's classifier are already for the data's classes."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from kdforge import ModelContext, digest
from kdforge_plugins.classify.classifier import NEW, Classifier
from kdforge_plugins.classify.kinds import kind_in
from kdforge_plugins.classify.probe import held_out_hits
from kdforge_plugins.classify.sampling import outputs_on, sample_by_class
from kdforge_plugins.tables.rows import some

_SAMPLES, _LEAST_IN_CLASS = 256, 4
_GENERAL_CLASSES = 1000  # a classifier this large is ImageNet's or the like, unless the data has as many


def known_rows(model: Classifier, context: ModelContext, namings: list[list[str]]) -> list[int] | None:
    """A row for each class, or `NEW`; None if it knows too few to matter.

    Names settle it where they cover every class. Otherwise its answers on training samples do.
    """
    classes, outputs = context.classes, len(model.classifier.weight)
    by_name = max((rows_by_name(classes, naming) for naming in namings), key=_count_known, default=[])
    if (kind := kind_in(context.facts)) != "class":  # logits of another kind mean something else
        return by_name if model.label_kind == kind and _count_known(by_name) else None
    if classes and _count_known(by_name) == len(classes):
        return by_name
    is_named = _count_known(by_name) > 1
    is_general = outputs >= _GENERAL_CLASSES and outputs != len(classes)
    if not (classes and model.trained and model.has_head) or (is_general and not is_named):
        return None
    which = digest(model.classifier.weight.detach().float().cpu().numpy().tobytes())[:8]
    rows = context.choose(f"rows of {model.name} {which}", lambda: _tried(model, context, by_name if is_named else []))
    if rows:
        new = [name for name, row in zip(classes, rows, strict=True) if row == NEW]
        but = f", with new rows for {some(new, 5)}" if new else ""
        context.console.note(f"{model.name} already tells the classes apart, and keeps its classifier{but}.")
    return rows


def student_rows(model: Classifier, context: ModelContext, keeps_its_head: bool) -> list[int] | None:
    """With `keeps_its_head`, a classifier with an output for each class stays as the user made it, trained or not."""
    count = len(model.classifier.weight)
    if keeps_its_head and kind_in(context.facts) == "class" and count == len(context.classes):
        by_name = (rows_by_name(context.classes, naming) for naming in model.namings)
        return next((rows for rows in by_name if NEW not in rows), list(range(count)))
    return known_rows(model, context, model.namings)


def rows_by_name(classes: list[str], naming: list[str]) -> list[int]:
    """A name that stands twice tells nothing."""
    rows: dict[str, int] = {}
    for row, name in enumerate(naming):
        rows[name] = NEW if name in rows else row
    return [rows.get(name, NEW) for name in classes]


def _count_known(rows: list[int]) -> int:
    return sum(row != NEW for row in rows)


def _tried(model: Classifier, context: ModelContext, by_name: list[int]) -> list[int] | None:
    """Its rows count as known if they do far better than chance, firmly, and nearly as well as a new probe."""
    split, classes = context.train, len(context.classes)
    if split is None or not isinstance(model.input_form, split.form_type):
        return None
    split = split.unmixed()
    sample, labels = sample_by_class(split, max(_SAMPLES, _LEAST_IN_CLASS * classes), _LEAST_IN_CLASS)
    if len(labels.unique()) < 2:
        return None
    logits, embeddings = outputs_on(model.to(context.device), split, sample, ("logits", "embedding"), context.device)
    model.cpu()
    if not (logits.isfinite().all() and embeddings.isfinite().all()):
        return None
    probed = held_out_hits(embeddings, labels, classes)
    rows, hits = (torch.tensor(by_name), None) if by_name else _matched(logits, labels, classes)
    hits = _hits(logits, labels, rows) if hits is None else hits
    matched = int((rows != NEW).sum())
    rows[_by_class(hits, labels, classes) < _by_class(probed, labels, classes) / 2] = NEW
    judged = (rows != NEW)[labels]
    if (known := len(labels[judged].unique())) < max(2, matched / 2):
        return None
    own, new = (float(_by_class(each[judged], labels[judged], classes).nanmean()) for each in (hits, probed))
    # On easy classes some order of random rows is often right, but never sure of it.
    firmness = float(_in_order(logits, rows)[judged].softmax(1).gather(1, labels[judged, None]).mean())
    chance = 1 / known
    is_known = min(own, firmness) - chance >= 0.3 * (1 - chance) and own - chance >= 0.8 * (new - chance)
    return rows.tolist() if is_known else None


def _matched(logits: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The rows in the data's order or in the order that fits best, and which samples they get right.

    A fitted order is scored on the half of the samples that didn't choose it.
    """
    odd, fitted = torch.arange(len(labels)) % 2 == 1, torch.zeros(len(labels))
    for half in (odd, ~odd):
        fitted[half] = _hits(logits[half], labels[half], _best_order(logits[~half], labels[~half], classes))
    if logits.shape[1] == classes:
        plain = _hits(logits, labels, torch.arange(classes))
        if plain.sum() >= fitted.sum():
            return torch.arange(classes), plain
    return _best_order(logits, labels, classes), fitted


def _best_order(logits: Tensor, labels: Tensor, classes: int) -> Tensor:
    odds = logits.new_zeros(classes, logits.shape[1]).index_add_(0, labels, logits.softmax(1))
    taken, chosen = linear_sum_assignment(odds / labels.bincount(minlength=classes).clamp(min=1)[:, None], True)
    rows = np.full(classes, NEW)
    rows[taken] = chosen
    return torch.from_numpy(rows)


def _in_order(logits: Tensor, rows: Tensor) -> Tensor:
    return logits[:, rows].masked_fill(rows == NEW, -torch.inf)


def _hits(logits: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    return (_in_order(logits, rows).argmax(1) == labels).float()


def _by_class(hits: Tensor, labels: Tensor, classes: int) -> Tensor:
    """NaN for a class with no sample."""
    return labels.bincount(hits, classes) / labels.bincount(minlength=classes)
