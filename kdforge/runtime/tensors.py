"""Loading a plain dict of tensors into a module."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def load_state(module: nn.Module, state: Mapping[str, Tensor], strict: bool = True) -> None:
    """A plain dict lacks the version of each module's layout, and some modules refuse to load without one."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(module.state_dict(), "_metadata", None)
    module.load_state_dict(versioned, strict)
