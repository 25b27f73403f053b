from typing import Annotated

from pydantic import Field
from torch import Tensor

from kdforge import Outputs
from kdforge_plugins.evaluators.each_model import EachModel
from kdforge_plugins.evaluators.embedded import shared_share
from kdforge_plugins.evaluators.nearest import nearest

Count = Annotated[int, Field(ge=1, le=100)]


class Retrieval(EachModel):
    """Recall at k, searching the validation set by the cosine of embeddings.

    `recall_at_K`, for the student and the teacher, is the share of samples with one of their class among their K
    nearest. `retrieval.overlap_at_K` needs no labels: it is the share of the teacher's K nearest that are the
    student's too. Past 10,000 samples, that many are queries.
    """

    def __init__(self, *, k: Annotated[tuple[Count, ...], Field(min_length=1)] = (1, 5, 10)) -> None:
        super().__init__()
        self._ks = k

    def keep(self, outputs: Outputs) -> Tensor | None:
        return outputs.embedding

    def measure(self, kept: Tensor, labels: Tensor) -> dict[str, float]:
        queries, others = nearest(kept, max(self._ks))
        hits = labels[others] == labels[queries, None]
        return {f"recall_at_{k}": float(hits[:, :k].any(1).double().mean()) for k in self._ks}

    def compute(self) -> dict[str, float]:
        metrics, (kept, labels) = super().compute(), self.gathered()
        if len(kept) == 2 and len(labels) > 1:
            student, teacher = (nearest(side, max(self._ks))[1] for side in kept.values())
            for k in self._ks:
                metrics[f"retrieval.overlap_at_{k}"] = float(shared_share(student[:, :k], teacher[:, :k]).mean())
        return metrics
