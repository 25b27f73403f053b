import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, UserError, declare
from kdforge_plugins.losses.labels import labelled_mean, over_labels
from kdforge_plugins.losses.numerics import precise


@declare(needs_labels=True, capturable=True)
class CosineSoftmax(nn.Module):
    """Draw each embedding towards a learned vector for its class. It trains an encoder on labels alone.

    Cross-entropy over the cosines of embeddings (B, D) with one vector a class, divided by T, and the mean over nested
    `data.dimensions`. Zhai and Wu 2019, "Classification is a Strong Baseline for Deep Metric Learning".
    """

    def __init__(self, context: LossContext, *, temperature: PositiveFloat = 0.05) -> None:
        super().__init__()
        if context.labels is None:
            raise UserError("needs a class for each sample.")
        width = context.student.embedding.shape[1]
        self.temperature, self._sizes = temperature, context.facts.get("vector_sizes") or [width]
        self.classes = nn.Parameter(torch.randn(max(int(context.labels.max()), 0) + 1, width) / width**0.5)

    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        vectors = precise(student.embedding)
        cosines = [
            F.normalize(vectors[:, :size], dim=1) @ F.normalize(self.classes[:, :size], dim=1).T for size in self._sizes
        ]
        logits = torch.stack(cosines, 2) / self.temperature

        def by_row(labels: Tensor) -> Tensor:
            return F.cross_entropy(logits, labels[:, None].expand(-1, len(cosines)), reduction="none").mean(1)

        return labelled_mean(over_labels(targets, by_row), targets)
