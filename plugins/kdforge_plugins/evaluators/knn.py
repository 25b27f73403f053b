from typing import Annotated

from pydantic import Field
from torch import Tensor

from kdforge import Outputs
from kdforge_plugins.evaluators.each_model import EachModel
from kdforge_plugins.evaluators.nearest import nearest


class Knn(EachModel):
    """Nearest-neighbour accuracy, `knn`, of the student's and the teacher's embeddings.

    Each validation sample takes the commonest label among its `k` nearest others by cosine, and a tie goes to the
    nearer. Past 10,000 samples, that many are scored, against all.
    """

    def __init__(self, *, k: Annotated[int, Field(ge=1, le=100)] = 5) -> None:
        super().__init__()
        self._k = k

    def keep(self, outputs: Outputs) -> Tensor | None:
        return outputs.embedding

    def measure(self, kept: Tensor, labels: Tensor) -> dict[str, float]:
        queries, others = nearest(kept, self._k)
        votes = labels[others]
        winners = (votes[:, :, None] == votes[:, None]).sum(2).argmax(1, keepdim=True)
        return {"knn": float((votes.gather(1, winners)[:, 0] == labels[queries]).double().mean())}
