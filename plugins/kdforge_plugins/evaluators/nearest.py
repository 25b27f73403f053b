import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK_NUMBERS = 2**24
MOST_QUERIES = 10_000


def nearest(embeddings: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Query rows, and for each the rows of its nearest others by cosine, nearest first.

    Every row is a query up to 10,000. Past that the queries are spread evenly, so that time stays linear.
    """
    points = F.normalize(embeddings.flatten(1), dim=1)
    queries = torch.arange(0, len(points), -(-len(points) // MOST_QUERIES), device=points.device)
    found = [
        (points[block] @ points.T).scatter_(1, block[:, None], -torch.inf).topk(min(count, len(points) - 1)).indices
        for block in queries.split(max(1, _BLOCK_NUMBERS // len(points)))
    ]
    return queries, torch.cat(found)


def nearest_in(index: Tensor, queries: Tensor, count: int) -> Tensor:
    """For each query, the rows of its nearest in another set."""
    points, blocks = F.normalize(index, dim=1), queries.split(max(1, _BLOCK_NUMBERS // len(index)))
    return torch.cat([(block @ points.T).topk(min(count, len(points))).indices for block in blocks])
