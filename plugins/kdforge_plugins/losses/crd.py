import math
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, UserError, declare
from kdforge_plugins.losses.numerics import both, without_autocast


@declare(weight="auto", order_matters=True)
class Crd(nn.Module):
    """Pull each sample towards the other model's memory of it, and away from its memories of other classes.

    Both embeddings (B, D) are projected to unit vectors v. Against the other side's bank of N rows m,
    P = exp(v·m / τ) / Z, with Z fixed on the first batch as N · mean(exp). With K negatives and c = K / N, each
    direction gives -mean[log(P₊ / (P₊ + c)) + Σ log(c / (P₋ + c))]. An unlabelled sample's negatives are any others.
    Tian et al. 2020, "Contrastive Representation Distillation".
    """

    banks: Tensor
    normalisers: Tensor
    _by_class: Tensor
    _first: Tensor
    _count: Tensor

    def __init__(
        self,
        context: LossContext,
        *,
        width: PositiveInt = 128,
        negatives: PositiveInt = 16384,
        temperature: PositiveFloat = 0.07,
        momentum: Annotated[float, Field(ge=0, lt=1), "how much of a bank's row survives an update"] = 0.5,
    ) -> None:
        super().__init__()
        if context.samples < 2:
            raise UserError("keeps a row for each training sample, so build_loss needs their number as `samples`.")
        self.negatives, self.temperature, self.momentum = negatives, temperature, momentum
        self.projections = nn.ModuleList(
            nn.Linear(side.embedding.shape[1], width) for side in (context.student, context.teacher)
        )
        self.register_buffer("banks", F.normalize(torch.randn(2, context.samples, width), dim=2))
        self.register_buffer("normalisers", torch.zeros(2, 1, 1))
        # Sorted by class, a sample's own class is one run of rows, which a draw can skip. No label: a class of one.
        alone = -1 - torch.arange(context.samples)
        labels = alone if context.labels is None else torch.where(context.labels >= 0, context.labels, alone)
        ordered, by_class = (labels if len(labels.unique()) > 1 else alone).sort(stable=True)
        first = torch.searchsorted(ordered, ordered)
        count = torch.searchsorted(ordered, ordered, right=True) - first
        place = by_class.argsort()
        for name, value in (("_by_class", by_class), ("_first", first[place]), ("_count", count[place])):
            self.register_buffer(name, value, persistent=False)

    def draw_negatives(self, indices: Tensor) -> Tensor:
        """(B, K) rows of other classes."""
        first, count = self._first[indices, None], self._count[indices, None]
        others = len(self._by_class) - count
        draws = (torch.rand(len(indices), self.negatives, device=indices.device) * others).long().minimum(others - 1)
        return self._by_class[draws + count * (draws >= first)]

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        if targets.indices is None:
            raise UserError("needs `Targets.indices`, each sample's row in the training set.")
        sides = both(student.embedding, teacher.embedding)
        vectors = torch.stack(
            [F.normalize(project(side)) for project, side in zip(self.projections, sides, strict=True)]
        )
        batch, samples = len(targets.indices), self.banks.shape[1]
        # One product with the whole bank, and a count of how often each row was drawn: far less than K rows a sample.
        drawn = self.draw_negatives(targets.indices)
        times = vectors.new_zeros(batch, samples).scatter_add_(1, drawn, vectors.new_ones(()).expand_as(drawn))
        scores = vectors.flip(0) / self.temperature @ self.banks.mT  # the teacher's vectors meet the student's bank
        own = targets.indices.view(1, batch, 1).expand(2, batch, 1)
        with torch.no_grad():
            total = ((scores + times.scatter(1, own[0], 1).log()).flatten(1).logsumexp(1)).view(2, 1, 1)
            first = total + math.log(samples / (batch * (self.negatives + 1)))
            self.normalisers = torch.where(self.normalisers == 0, first, self.normalisers)  # log Z
            rows = self.momentum * self.banks[:, targets.indices] + (1 - self.momentum) * vectors
            self.banks = self.banks.index_copy(1, targets.indices, F.normalize(rows, dim=2))
        odds = scores - (self.normalisers + math.log(self.negatives / samples))  # log(P / c)
        return (F.softplus(-odds.gather(2, own)).sum() + (times * F.softplus(odds)).sum()) / batch
