"""Runs texts of like length together, so that little time goes to padding, whoever shares the batch."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from kdforge_plugins.text.split import TextSpec

_CALL_TOKENS = 160  # about what one more call costs
_MOST_TOKENS = 8192  # in a call, past which attention only takes more memory

Tokens = dict[str, Tensor]


def by_length(run: Callable[[Tokens], list[Tensor]], inputs: Tokens, spec: TextSpec) -> list[Tensor]:
    """What `run` gives for the whole batch. Its results are (B, width), or (B, tokens, width) with zero padding."""
    mask = inputs["attention_mask"]
    # Finding the lengths would make a GPU wait, and a compiled model would be compiled again for each.
    if not mask.is_cpu or torch.compiler.is_compiling():
        return run(inputs)
    rows, groups = zip(*_grouped(inputs, spec), strict=True)
    results = []
    for group in groups:
        gap = mask.shape[1] - group["attention_mask"].shape[1]
        padding = (gap, 0) if spec.pads_left else (0, gap)
        results.append([F.pad(each, (0, 0, *padding)) if each.ndim == 3 else each for each in run(group)])
    return [torch.cat(parts)[torch.cat(rows).argsort()] for parts in zip(*results, strict=True)]


def in_groups(inputs: Tokens, spec: TextSpec) -> list[Tokens]:
    """For work that doesn't need the batch's order."""
    return [group for _, group in _grouped(inputs, spec)]


def _grouped(inputs: Tokens, spec: TextSpec) -> Iterator[tuple[Tensor, Tokens]]:
    lengths, order = inputs["attention_mask"].sum(1).clamp(min=1).sort(stable=True, descending=True)
    for start, end in _groups(lengths.tolist()):
        rows, real = order[start:end], spec.real_part(int(lengths[start]))
        yield rows, {key: part[rows, real] for key, part in inputs.items()}


def _groups(lengths: list[int]) -> Iterator[tuple[int, int]]:
    """Of falling lengths. A group ends where padding the rest to its length would cost more than another call."""
    start = wasted = 0
    for at, length in enumerate(lengths):
        wasted += lengths[start] - length
        is_worth_it = wasted > _CALL_TOKENS / 2 and (lengths[start] - length) * (len(lengths) - at) > _CALL_TOKENS
        if at > start and (is_worth_it or lengths[start] * (at - start + 1) > _MOST_TOKENS):
            yield start, at
            start, wasted = at, 0
    yield start, len(lengths)
