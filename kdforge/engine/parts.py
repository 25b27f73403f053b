"""What the models decide from the data as they are built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Choices:
    """Once a run has begun they are final, so that it resumes as it began: one that wasn't made then is None."""

    made: dict[str, Any] = field(default_factory=dict)
    is_final: bool = False

    def choose(self, name: str, decide: Callable[[], Any]) -> Any:
        if name not in self.made and not self.is_final:
            self.made[name] = decide()
        return self.made.get(name)
