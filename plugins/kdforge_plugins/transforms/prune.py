import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from kdforge import Student, TransformContext, UserError
from kdforge_plugins.transforms.channels import Ranking
from kdforge_plugins.vision.models.image_model import ImageModel

_RANKING_BATCHES = 32
_WIDTHS = (
    "in_channels",
    "out_channels",
    "groups",
    "in_features",
    "out_features",
    "num_features",
    "normalized_shape",
    "num_parameters",
    "num_channels",
    "head_hidden_size",
)


def prune(
    student: Student,
    context: TransformContext,
    *,
    multiply_adds: Annotated[float | None, Field(gt=0, lt=1), "the share of them to keep"] = None,
    latency_ms: Annotated[PositiveFloat | None, "a budget for one image, in onnxruntime on this machine"] = None,
    int8: Annotated[bool, "the budget is for the int8 file"] = False,
    multiple: Annotated[PositiveInt | None, "of every new channel count; unset: 16 with AVX-512, or else 8"] = None,
) -> Any:
    """Remove channels from a convolutional student, down to a share of its multiply-adds or to a latency.

    The channels that change the outputs least for what they cost go first. Each layer keeps about a tenth or more.
    """
    if not isinstance(student, ImageModel) or student.quantised:
        raise UserError("works on the built-in image students, before they are quantised.")
    if context.chosen is not None:
        _reshape(student, context.chosen)
        student.lay_out()
        return context.chosen
    if (multiply_adds is None) == (latency_ms is None):
        raise UserError("set either multiply_adds or latency_ms.")
    multiple = multiple or (16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8)
    before, whole = _layout(student), context.cost(student)["multiply_adds"]

    def pruned(share: float) -> ImageModel:
        model = copy.deepcopy(student)
        with _refusing(student):
            ranking.remove(model, share)
            model.backbone.trace()
        return model

    def measured(model: ImageModel) -> float:
        return context.runtime_ms(model, int8) if latency_ms else context.cost(model)["multiply_adds"] / whole

    with _refusing(student):
        ranking = Ranking(student, context.batches(1 if context.trial else _RANKING_BATCHES), multiple)
    key, unit, goal = ("latency_ms", " ms", latency_ms) if latency_ms else ("multiply_adds", "", multiply_adds or 0)
    if (best := measured(pruned(1))) > goal:
        raise UserError(
            f"{goal:g}{unit} can't be met: the smallest that pruning makes this student is {best:.3g}{unit}.", key
        )
    if context.trial:
        return None
    share, reached = _least_share(lambda share: measured(pruned(share)), goal, best, 6 if latency_ms else 10, context)
    old_width = _classifier_width(student)
    ranking.remove(student, share)
    _note_width(student, old_width)
    student.lay_out()
    kept = context.cost(student)["multiply_adds"] / whole
    context.console.note(
        f"Pruned to {kept:.1%} of the multiply-adds" + (f", at {reached:.3g} ms" if latency_ms else "")
    )
    return {path: layout for path, layout in _layout(student).items() if layout != before[path]}


@contextmanager
def _refusing(student: ImageModel) -> Iterator[None]:
    """torch-pruning, and a model whose channels no longer fit, may fail in any way."""
    try:
        yield
    except Exception as error:
        raise UserError(f"can't remove channels from {student.name} ({type(error).__name__}: {error}).") from error


def _least_share(
    measure: Callable[[float], float], goal: float, at_most: float, halvings: int, context: TransformContext
) -> tuple[float, float]:
    """The least pruning that was seen to meet the goal, and its figure."""
    if (unpruned := measure(0)) <= goal:
        return 0, unpruned
    low, high, reached = 0.0, 1.0, at_most
    with context.console.progress("Choosing how much to prune", halvings, "trials") as meter:
        for _ in range(halvings):
            figure = measure(middle := (low + high) / 2)
            low, high, reached = (low, middle, figure) if figure <= goal else (middle, high, reached)
            meter.advance(1)
    return high, reached


def _classifier_width(student: ImageModel) -> int:
    return student.net.get_parameter(f"{student.classifier_path}.weight").shape[1]


def _note_width(student: ImageModel, old: int) -> None:
    """timm keeps the classifier's width in the modules above it too, and makes new classifiers from that."""
    names = student.classifier_path.split(".")
    new = _classifier_width(student)
    for module in (student.net.get_submodule(".".join(names[:depth])) for depth in range(len(names))):
        vars(module).update({name: new for name in _WIDTHS if vars(module).get(name) == old})


def _layout(student: nn.Module) -> dict[str, dict[str, Any]]:
    """Each module's widths and its own tensors' shapes: enough to build it again without torch-pruning."""
    return {
        path: {name: value for name, value in vars(module).items() if name in _WIDTHS}
        | {
            name: list(t.shape)
            for name, t in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        }
        for path, module in student.named_modules()
    }


def _reshape(student: nn.Module, layouts: dict[str, dict[str, Any]]) -> None:
    for path, layout in layouts.items():
        module = student.get_submodule(path)
        for name, value in layout.items():
            old = getattr(module, name)
            if isinstance(old, torch.Tensor):
                cut = old.detach()[tuple(map(slice, value))].clone()
                value = nn.Parameter(cut, old.requires_grad) if isinstance(old, nn.Parameter) else cut
            setattr(module, name, tuple(value) if isinstance(value, list) else value)
