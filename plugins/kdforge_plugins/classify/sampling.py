"""Trying a model on a sample of the training data, before there is a run to store its outputs."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from kdforge import Model, Split

_CHUNK = {"cpu": 8, "cuda": 64, "mps": 16}


def sample_by_class(split: Split, most: int, least_in_class: int) -> tuple[np.ndarray, Tensor]:
    """Labelled rows, sorted by class, and their labels. Classes get equal numbers, and some none if there are many."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(split.labelled))
    labels = split.targets(rows, 0).labels
    classes = list(dict.fromkeys(labels.tolist()))[: most // least_in_class]
    taken = [(labels == label).nonzero()[: most // len(classes), 0] for label in sorted(classes)]
    places = torch.cat(taken or [torch.zeros(0, dtype=torch.long)])
    return rows[places.numpy()], labels[places]


@torch.no_grad()
def outputs_on(
    model: Model,
    split: Split,
    rows: np.ndarray,
    keys: Sequence[str],
    device: torch.device,
    advance: Callable[[int], None] = lambda count: None,
) -> list[Tensor]:
    """These outputs for view 0 of the rows, in float32 on the CPU."""
    chunks, size = [], _CHUNK[device.type]
    for start in range(0, len(rows), size):
        (inputs,) = split.inputs(rows[start : start + size], 0, [model.input_form])
        outputs = model.eval()(send_to_device(inputs, device), keys)
        chunks.append([outputs.get(key).float().cpu() for key in keys])
        advance(len(chunks[-1][0]))
    return [torch.cat(parts) for parts in zip(*chunks, strict=True)]
