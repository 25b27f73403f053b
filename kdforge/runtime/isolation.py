"""Leaves the calling program as it was."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState


@contextmanager
def caller_left_alone() -> Iterator[None]:
    """Its random states, its threads, its environment, and the settings that Accelerate keeps for a whole program."""
    with ExitStack() as undo, torch.random.fork_rng(devices=[]), torch.enable_grad():
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(_restore, os.environ, dict(os.environ))
        for state in (AcceleratorState._shared_state, GradientState._shared_state, PartialState._shared_state):
            undo.callback(_restore, state, dict(state))
            state.clear()
        yield


def _restore(mapping: Any, before: dict[str, Any]) -> None:
    for key in mapping.keys() - before.keys():
        del mapping[key]
    mapping.update(before)
