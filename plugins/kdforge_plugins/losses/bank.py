from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, declare
from kdforge_plugins.losses.align import nested, target_of
from kdforge_plugins.losses.numerics import MASKED, kl_rows, without_autocast


@declare(relational=True, order_matters=True)
class Bank(nn.Module):
    """Rank the teacher's vectors of other samples as the teacher does, which is what a search in its index asks.

    The mean KL between softmaxes of cos(t, b) / T and of cos(s, b) / T, over the vectors b in a bank of the teacher's
    latest `size`, without the sample's own. Koohpayegani et al. 2020, "CompRess", with one queue. Here cosines are
    divided by the teacher's mean cosine distance, so that one temperature suits teachers whose vectors lie close.
    """

    vectors: Tensor
    owners: Tensor

    def __init__(
        self,
        context: LossContext,
        *,
        size: Annotated[int, Field(ge=2, le=1_000_000)] = 4096,
        temperature: PositiveFloat = 0.1,
    ) -> None:
        super().__init__()
        self.temperature, self._sizes = temperature, context.facts.get("vector_sizes", ())
        self.register_buffer("vectors", torch.zeros(size, target_of(context.teacher).shape[1]))
        self.register_buffer("owners", torch.full([size], -1))

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        latest, size = F.normalize(target_of(teacher).detach().float(), dim=1), len(self.owners)
        rows = torch.arange(len(latest), device=latest.device) if targets.indices is None else targets.indices
        self.vectors, self.owners = torch.cat([latest, self.vectors])[:size], torch.cat([rows, self.owners])[:size]
        is_hidden, terms = (self.owners == rows[:, None]) | (self.owners < 0), []
        for sides in nested(student, teacher, self._sizes):
            bank = F.normalize(self.vectors[:, : sides[0].shape[1]], dim=1).to(sides[0].dtype)
            spread = (1 - (bank.sum(0) / (self.owners >= 0).sum()).square().sum()).clamp(min=1e-4)
            queries = (F.normalize(side, dim=1) / (spread * self.temperature) for side in sides)
            terms.append(kl_rows(*((side @ bank.T).masked_fill(is_hidden, MASKED) for side in queries)).mean())
        return torch.stack(terms).mean()
