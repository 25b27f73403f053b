from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kdforge import Student, TransformContext, UserError
from kdforge_plugins.transforms.rounding import Place, Rounding, rounded
from kdforge_plugins.vision.models.image_model import ImageModel

_BATCHES, _KEPT_VALUES = 16, 8192
_FUSED = (nn.BatchNorm2d, nn.ReLU, nn.ReLU6)  # a runtime merges these into what comes before, and rounds after
_POOLS = (nn.MaxPool2d, nn.AvgPool2d)  # their results keep their inputs' range
_UNROUNDED = (nn.AdaptiveAvgPool2d, nn.Flatten)  # the layer that reads their results rounds them


def quantize(student: Student, context: TransformContext) -> Any:
    """Train under fake int8 quantisation from this stage on. The ONNX export then uses the ranges that were learned.

    Weights are rounded to 7 bits with a scale a channel, and activations to 8 bits. A range starts where it rounds
    real activations best, and learns at `lr`; give the weights a much lower `backbone_lr`.
    """
    if not isinstance(student, ImageModel) or student.quantised:
        raise UserError("works on the built-in image students, once.")
    tensors = context.chosen or _ranges(student.eval(), context.batches(1 if context.trial else _BATCHES))
    student.ranges, student.quantised = Rounding(student, student.net, tensors), True
    return tensors


def _ranges(student: ImageModel, batches: Iterable[Any]) -> list[dict[str, Any]]:
    tensors = _rounded_tensors(student)
    values: dict[Place, list[Tensor]] = defaultdict(list)
    firsts, draw = {places[0] for places in tensors}, torch.Generator().manual_seed(0)

    def keep(place: Place, _: nn.Module, tensor: Tensor) -> None:
        if place in firsts:
            flat = tensor.flatten()
            values[place].append(flat[torch.randint(len(flat), (_KEPT_VALUES,), generator=draw)].float().cpu())

    for inputs in batches:
        with _watching(student.net, keep):
            student(inputs)
    return [{"places": places, **_best_range(torch.cat(values[places[0]]))} for places in tensors]


def _best_range(values: Tensor) -> dict[str, float]:
    """The extremes, drawn in for as long as finer steps gain more than clipping loses."""
    low, high = values.min().clamp(max=0), values.max().clamp(min=1e-6)
    share = min(torch.linspace(1, 0.3, 15), key=lambda s: float((rounded(values, s * low, s * high) - values).norm()))
    return {"low": float(share * low), "high": float(share * high)}


def _rounded_tensors(student: ImageModel) -> list[list[Place]]:
    """Each activation is rounded once where a module makes it, or else by every layer that reads it."""
    places: dict[tuple[int, int], list[Place]] = defaultdict(list)
    skipped, alive = set(), []

    def note(place: Place, module: nn.Module, tensor: Tensor) -> None:
        key, is_input = (id(tensor), tensor._version), place[1] == "input"  # an in-place result is a new tensor
        alive.append(tensor)
        if isinstance(module, _FUSED if is_input else _POOLS):
            skipped.add(key)
        elif isinstance(module, nn.Conv2d | nn.Linear) or not (is_input or isinstance(module, _UNROUNDED)):
            places[key].append(place)
        if place[0] == student.classifier_path and not is_input:
            skipped.add(key)  # the logits' scale may yet be calibrated

    spec = student.input_form
    with _watching(student.net, note):
        student.outputs_of(next(student.parameters()).new_zeros(1, spec.channels, *spec.size), ())
    found = (each for key, each in places.items() if each and key not in skipped)
    return [each[:1] if each[0][1] == "output" else [place for place in each if place[1] == "input"] for each in found]


@contextmanager
def _watching(net: nn.Module, see: Callable[[Place, nn.Module, Tensor], None]) -> Iterator[None]:
    """Show `see` what goes into and comes out of each innermost module and batch norm, in one pass."""
    calls: Counter[tuple[str, str]] = Counter()

    def show(path: str, side: str, module: nn.Module, given: Any, result: Any = None) -> None:
        tensor = given[0] if side == "input" and given else result
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            see((path, side, calls[path, side]), module, tensor)
        calls[path, side] += 1

    hooks = []
    for path, module in net.named_modules():
        if isinstance(module, nn.BatchNorm2d) or not list(module.children()):
            hooks.append(module.register_forward_pre_hook(partial(show, path, "input")))
            hooks.append(module.register_forward_hook(partial(show, path, "output")))
    try:
        with torch.no_grad():
            yield
    finally:
        for hook in hooks:
            hook.remove()
