"""The contract that every loss keeps. Check your own with `check_loss("my_loss")` in a test."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kdforge.api.loss import LossContext, traits_of
from kdforge.api.outputs import EXTRA_PREFIX, STAGES, Outputs, Targets
from kdforge.engine.objective import instantiate
from kdforge.recipe.options import validate
from kdforge.recipe.schema import Part
from kdforge.registry.registry import Registry

_BATCH, _CLASSES, _SAMPLES = 40, 10, 200  # past 25 rows, where `cdist` changes its method
_LARGEST_SOUND_WEIGHT = 1e5  # a loss that needs more has a gradient made mostly of rounding errors

Parts = dict[str, Tensor]


def check_loss(loss: str | Callable[..., Any], *, extras: Mapping[str, Tensor] | None = None, **options: Any) -> None:
    """Raise AssertionError unless a loss, given by its installed name or as its factory, keeps the contract.

    On outputs with the scales of a real ResNet and CoAtNet, and with labelled and unlabelled rows, it must give a
    finite value, a finite gradient that is large enough to learn from, and no gradient for the teacher. It must stay
    finite with duplicate samples, no labels, mixed labels, and outputs rounded to 16 bits. Unless it declares
    `order_matters`, reordering the batch must not change its value. If it declares `samplewise`, its value must be
    the mean of its values on two parts of the batch, weighted by their sizes.

    `extras` has examples of any other parts that it reads, by names such as "student.scores" and "targets.classes".
    "targets.truth" replaces the dense truth: for several labels or numbers, give (rows, 10).
    """
    factory = Registry().find("loss", loss).load() if isinstance(loss, str) else loss
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        part = Part("", getattr(factory, "__name__", "loss"), factory, validate(factory, options))
        student, teacher, targets = _student(), _teacher(), _targets()
        student, teacher = (
            student | _extras(extras, "student.", EXTRA_PREFIX),
            teacher | _extras(extras, "teacher.", EXTRA_PREFIX),
        )
        given = _extras(extras, "targets.")
        targets = replace(targets, truth=given.pop("truth", targets.truth), extras=given)
        labels = torch.cat([targets.labels, torch.arange(_SAMPLES - _BATCH) % _CLASSES])
        built = instantiate(part, LossContext(_outputs(student), _outputs(teacher), _SAMPLES, labels))
        weight = traits_of(factory).default_weight(part.options)
        weight = _LARGEST_SOUND_WEIGHT if weight == "auto" else weight

        value, gradient = _run(built, student, teacher, targets, "on ordinary outputs")
        _expect(
            weight * gradient > 1e-7,
            f"the gradient is {weight * gradient:.1e} at the default weight: nothing to learn from",
        )

        twins = torch.arange(_BATCH) // 2 * 2
        _run(built, _rows(student, twins), _rows(teacher, twins), targets, "with duplicate samples")
        same = torch.zeros(_BATCH, dtype=torch.long)
        _run(built, _rows(student, same), teacher, targets, "when the student gives every sample the same outputs")
        _run(built, student, teacher, replace(targets, labels=torch.full((_BATCH,), -1)), "with no labels")
        partners = torch.where(targets.labelled, (targets.labels + 1) % _CLASSES, -1)
        _run(
            built,
            student,
            teacher,
            replace(targets, mixed_labels=partners, mix=torch.rand(_BATCH)),
            "with mixed labels",
        )
        for dtype in (torch.bfloat16, torch.float16):
            rounded = (
                {key: part.to(dtype).float() if part.is_floating_point() else part for key, part in side.items()}
                for side in (student, teacher)
            )
            low, _ = _run(built, next(rounded), next(rounded), targets, f"with outputs rounded to {dtype}")
            _expect(
                abs(low - value) <= 0.05 * abs(value), f"rounding to {dtype} moves the value from {value:g} to {low:g}"
            )

        if not traits_of(factory).order_matters:
            order = torch.randperm(_BATCH)
            again = _value_on(order, built, student, teacher, targets)
            _expect(
                abs(again - value) <= 1e-4 * abs(value),
                f"reordering the batch moves the value from {value:g} to {again:g}",
            )

        if traits_of(factory).samplewise:
            shares = torch.arange(_BATCH).tensor_split([_BATCH // 3])
            mean = sum(len(rows) * _value_on(rows, built, student, teacher, targets) for rows in shares) / _BATCH
            _expect(
                abs(mean - value) <= 1e-4 * abs(value),
                f"it declares `samplewise`, but is {value:g} on a batch and {mean:g} on its parts",
            )


def _value_on(rows: Tensor, loss: Any, student: Parts, teacher: Parts, targets: Targets) -> float:
    taken = Targets(**tree_map_only(Tensor, lambda part: part[rows], vars(targets)))
    return _run(loss, _rows(student, rows), _rows(teacher, rows), taken, "on some of the rows")[0]


def _run(loss: Any, student: Parts, teacher: Parts, targets: Targets, case: str) -> tuple[float, float]:
    """The value and the norm of the student's gradient, from a fresh copy with the same random numbers."""
    loss = copy.deepcopy(loss)
    student, teacher = (
        {key: part.clone().requires_grad_(part.is_floating_point()) for key, part in side.items()}
        for side in (student, teacher)
    )
    torch.manual_seed(1)
    value = loss(_outputs(student), _outputs(teacher), targets)
    _expect(value.ndim == 0 and bool(value.isfinite()), f"the value is not one finite number {case}")
    if value.requires_grad:
        value.backward()
    own = list(loss.parameters()) if isinstance(loss, nn.Module) else []
    gradients = [part.grad for part in student.values() if part.grad is not None]
    finite = all(gradient.isfinite().all() for gradient in gradients + [p.grad for p in own if p.grad is not None])
    _expect(finite, f"the gradient is not finite {case}")
    leaked = [key for key, part in teacher.items() if part.grad is not None and part.grad.any()]
    _expect(not leaked, f"a gradient reaches the teacher's {', '.join(leaked)}: detach it")
    return value.item(), float(nn.utils.get_total_norm(gradients))


def _expect(holds: bool, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)


def _shaped(embedding: int, maps: list[tuple[int, int]]) -> Parts:
    parts = {"logits": 3 * torch.randn(_BATCH, _CLASSES), "embedding": torch.randn(_BATCH, embedding)}
    parts |= {f"stage{n}": torch.randn(_BATCH, width, side, side) for n, (width, side) in enumerate(maps, start=1)}
    return parts | {"sequence": torch.randn(_BATCH, 6, embedding), "prediction": torch.rand(_BATCH, 3, 8, 8)}


def _student() -> Parts:
    """Its features follow a ReLU."""
    parts = _shaped(512, [(8, 16), (16, 8), (24, 4), (32, 2)])
    return {key: part if key == "logits" else part.relu() for key, part in parts.items()}


def _teacher() -> Parts:
    """Its embeddings lie about 17 apart, and away from the origin."""
    parts = _shaped(384, [(12, 28), (16, 14), (40, 7), (48, 4)])
    return parts | {"embedding": 0.6 * parts["embedding"] + 0.3}


def _targets() -> Targets:
    labels = torch.randint(_CLASSES, (_BATCH,))
    labels = labels.masked_fill(torch.arange(_BATCH) % 4 == 3, -1)
    return Targets(labels=labels, indices=torch.arange(_BATCH), truth=torch.rand(_BATCH, 3, 8, 8))


def _extras(given: Mapping[str, Tensor] | None, old: str, new: str = "") -> Parts:
    """Those whose names begin with `old`, with a whole batch of rows."""
    own = {name.removeprefix(old): part for name, part in (given or {}).items() if name.startswith(old)}
    return {new + name: part.detach()[torch.arange(_BATCH) % len(part)] for name, part in own.items()}


def _rows(parts: Parts, rows: Tensor) -> Parts:
    return {key: part[rows] for key, part in parts.items()}


def _outputs(parts: Mapping[str, Tensor]) -> Outputs:
    """A feature that is no stage is a sequence, whatever its name."""
    extras = {key.removeprefix(EXTRA_PREFIX): part for key, part in parts.items() if key.startswith(EXTRA_PREFIX)}
    features = defaultdict(lambda: parts["sequence"], {name: parts[name] for name in STAGES})
    return Outputs(
        logits=parts["logits"],
        embedding=parts["embedding"],
        prediction=parts["prediction"],
        features=features,
        extras=extras,
    )
