"""What `kdforge search` chooses from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from kdforge.api.data import Dataset

Role = Literal["teacher", "student", "method"]


@dataclass(frozen=True)
class CandidateContext:
    """`task` is the task's name, and `hardware` has the "device" and the "precision" that training will use.

    `teachers` are those that the user named.
    """

    task: str
    data: Dataset
    hardware: Mapping[str, Any]
    teachers: Sequence[str] = ()


@dataclass(frozen=True)
class Candidate:
    """A teacher, a student, or a method of training. Within a role, the likeliest best is listed first.

    table: a model's table in a recipe. A method's holds whole tables: `loss`, and `train`, `augment` and `data` if
        it likes. Its `train.epochs` and `augment.views` are the most that are worth having.
    variant: tells models of one name apart, as "160 px" or "3 layers" does.
    work: what the latency of a student's variants grows in step with, such as their number of layers.
    hub: its repository on the Hugging Face hub, which gives its licence.
    """

    role: Role
    name: str
    table: dict[str, Any]
    variant: str = ""
    work: float = 1.0
    hub: str = ""

    @property
    def title(self) -> str:
        return f"{self.name}, {self.variant}" if self.variant else self.name

    def with_options(self, **options: Any) -> Candidate:
        return replace(self, table=self.table | options)
