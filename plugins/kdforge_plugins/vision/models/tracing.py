"""Finds a network's classifier and stages by watching one forward pass, and turns any stage's output into a map."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Size = tuple[int, int]
_MOST_PREFIX_TOKENS = 8


@dataclass(frozen=True)
class Call:
    path: str
    module: nn.Module
    given: Tensor | None
    result: Tensor


def first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return first_tensor(value[0]) if value else None
    return value if isinstance(value, Tensor) else None


def parts_of(value: Any) -> dict[Any, Tensor]:
    """The tensors in a tuple, a dict or a Hugging Face output, by place or key."""
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {key: part for key, part in pairs if isinstance(part, Tensor)}


def part_of(value: Any, key: str | int | None) -> Tensor | None:
    """Many models return their other parts only in one mode, and just this one in the other."""
    return first_tensor(value if key is None or isinstance(value, Tensor) else value[key])


def trace(network: nn.Module, run: Callable[[], Tensor]) -> tuple[list[Call], Tensor]:
    """Every module's call in the order that they end, in evaluation mode so that no statistics move."""
    calls, paths = [], {module: path for path, module in network.named_modules() if path}

    def note(module: nn.Module, given: Any, result: Any) -> None:
        if (tensor := first_tensor(result)) is not None:
            calls.append(Call(paths[module], module, first_tensor(given), tensor))

    hooks = [module.register_forward_hook(note) for module in paths]
    try:
        with torch.no_grad():
            network.eval()
            return calls, run()
    finally:
        for hook in hooks:
            hook.remove()


def find_classifier(calls: list[Call], output: Tensor) -> Call | None:
    """The last layer with weights, if it is linear and as wide as the output."""
    last = next((call for call in reversed(calls) if isinstance(call.module, nn.Linear | nn.Conv2d)), None)
    if last is None or output.ndim != 2 or last.result.shape[1] != output.shape[1] or last.result.ndim == 3:
        return None
    pointwise = (
        isinstance(last.module, nn.Conv2d) and last.module.kernel_size == (1, 1) and last.module.bias is not None
    )
    return last if pointwise or isinstance(last.module, nn.Linear) else None


def find_embedding(calls: list[Call], classifier: Call) -> str:
    """The module whose input is the embedding: the classifier, or a dropout just before it."""
    counts = Counter(call.path for call in calls)
    dropouts = (call for call in calls if isinstance(call.module, nn.Dropout) and counts[call.path] == 1)
    return next((call.path for call in dropouts if call.result is classifier.given), classifier.path)


def ends_in(classifier: Call, output: Tensor) -> bool:
    """A softmax at the end is overlooked; pooling after the classifier, or a second classifier, is not."""
    scores = classifier.result.flatten(1)
    return scores.shape == output.shape and any(
        torch.allclose(output, candidate, atol=1e-6)
        for candidate in (scores, scores.softmax(1), scores.log_softmax(1), scores.sigmoid())
    )


def pooled(part: Tensor) -> Tensor:
    """(B, width) from that, from a map, or from a sequence."""
    return part.mean((2, 3)) if part.ndim == 4 else part.mean(1) if part.ndim == 3 else part


def stage_names(paths: list[str]) -> dict[str, str]:
    """Stage names and their modules' paths. A network with fewer than four lacks the first ones."""
    return {f"stage{number}": path for number, path in enumerate(paths[-4:], start=5 - len(paths[-4:]))}


def quarters(blocks: list[str]) -> list[str]:
    """The blocks that end each quarter of a network that keeps one resolution."""
    return list(dict.fromkeys(blocks[-(-len(blocks) * quarter // 4) - 1] for quarter in (1, 2, 3, 4)))


def find_stages(calls: list[Call], size: Size) -> list[str]:
    """At each resolution, the last block that keeps its input's shape, or failing that the last module."""
    counts = Counter(call.path for call in calls)
    resolution: dict[str, int] = {}
    last: dict[int, str] = {}
    last_block: dict[int, str] = {}
    siblings: dict[tuple[str, type], list[str]] = defaultdict(list)
    for call in calls:
        maps = as_map(call.result, size)
        if counts[call.path] > 1 or maps.ndim != 4 or len(maps) != len(calls[-1].result):
            continue
        positions, inner = maps.shape[2] * maps.shape[3], list(call.module.modules())[1:]
        is_block = (
            call.given is not None and call.given.shape == call.result.shape and any(_has_weights(m) for m in inner)
        )
        if is_block and (positions > 1 or any(getattr(m, "kernel_size", 1) not in (1, (1, 1)) for m in inner)):
            last_block[positions] = call.path
            siblings[call.path.rpartition(".")[0], type(call.module)].append(call.path)
        resolution[call.path] = positions
        if positions > 1:
            last[positions] = call.path
    longest = max(siblings.values(), key=len, default=[])
    if len(last_block) == 1 and len(last) == 1 and len(longest) > 1:
        return quarters(longest)

    def outermost(path: str) -> str:
        """A block that keeps its shape may be just a piece of a larger one."""
        parts = path.split(".")
        around = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        return next(outer for outer in around if resolution.get(outer) == resolution[path])

    return [outermost(path) for _, path in sorted((last | last_block).items(), reverse=True)][-4:]


def _has_weights(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv2d)


def as_map(tensor: Tensor, size: Size, channels_last: bool = False, prefix_tokens: int | None = None) -> Tensor:
    """(B, C, H, W) from that, from (B, H, W, C), or from tokens (B, N, C). Anything else stays as it is."""
    if tensor.ndim == 4:
        first = _misfit(tensor.shape[2], tensor.shape[3], size) <= 1
        last = _misfit(tensor.shape[1], tensor.shape[2], size) <= 1
        return tensor.permute(0, 3, 1, 2) if last and (channels_last or not first) else tensor
    if tensor.ndim != 3:
        return tensor
    for prefix in range(_MOST_PREFIX_TOKENS + 1) if prefix_tokens is None else [prefix_tokens, 0]:  # some join it late
        patches = tensor.shape[1] - prefix
        grids = [(rows, patches // rows) for rows in range(1, patches + 1) if patches % rows == 0]
        grid = min(grids, key=lambda grid: _misfit(grid[0], grid[1], size), default=None)
        if grid and _misfit(grid[0], grid[1], size) <= 1 and (size[0] != size[1] or grid[0] == grid[1]):
            return tensor[:, prefix:].mT.unflatten(2, grid)
    return tensor


def _misfit(rows: int, columns: int, size: Size) -> float:
    """How far a grid is from the image's shape. Rounding at each stride, and unpadded kernels, stay within 1."""
    aspect = size[1] / size[0]
    return abs(columns - rows * aspect) / (0.5 if aspect == 1 else 1 + aspect + 0.2 * columns)
