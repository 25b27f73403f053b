"""A plugin whose outputs and targets have named parts, some jagged, and whose score is no mean."""

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import nn

from kdforge import Dataset, Outputs, Split, Student, Targets, Task, Teacher, declare, digest, hookimpl


def jagged(samples):
    return torch.nested.as_nested_tensor(list(samples), layout=torch.jagged)


def positive(points):
    """Of (B, 5, 2) points, those that a sample has: from none to all."""
    return points[..., 0] > 0.3


class Clouds(Split):
    def __init__(self, count, seed):
        self.points = torch.tensor(np.random.default_rng(seed).normal(size=(count, 5, 2)), dtype=torch.float32)
        self.labelled, self.fingerprint = np.ones(count, bool), digest(count, seed)

    def inputs(self, rows, view, forms):
        return [self.points[rows] for _ in forms]

    def targets(self, rows, view):
        return Targets(indices=torch.tensor(rows))

    def extra_targets(self, rows, view):
        points = self.points[rows]
        boxes = jagged(2 * each[kept] for each, kept in zip(points, positive(points), strict=True))
        return {"boxes": boxes, "size": points.sum((1, 2))}


class Points(Dataset):
    task = "ranking"

    def __init__(self, context):
        self.train, self.val, self.classes = Clouds(45, 0), Clouds(21, 1), []


class Detector(Student):
    def __init__(self, context):
        super().__init__()
        self.body, self.size = nn.Linear(2, 2), nn.Linear(10, 1)

    def forward(self, inputs, wanted):
        moved = self.body(inputs)
        boxes = jagged(each[kept] for each, kept in zip(moved, positive(inputs), strict=True))
        return Outputs(extras={"boxes": boxes, "map": moved, "size": self.size(moved.flatten(1))[:, 0]})


def by_sample(first, second):
    return (first.values() - second.values()).square().sum() / len(first)


@declare(needs_labels=True, samplewise=True)
def truth(student, teacher, targets):
    size = (student.extras["size"] - targets.extras["size"]).square().mean()
    return size + by_sample(student.extras["boxes"], targets.extras["boxes"])


def gathered_boxes(student, teacher, targets):
    return by_sample(student.extras["boxes"], teacher.extras["boxes"])


@declare(samplewise=True)
class Maps(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.projection = nn.Linear(2, 2)

    def forward(self, student, teacher, targets):
        return (self.projection(student.extras["map"]) - teacher.extras["map"]).square().mean()


class Ranking(Task):
    baseline_loss, score = "truth", "spearman"

    def scores(self, outputs, targets):
        size = outputs.extras.get("size")
        return None if size is None else torch.stack([size, targets.extras["size"]], 1)

    def aggregate(self, scores):
        return spearmanr(*scores.T).statistic


kdforge_datasets = hookimpl(lambda: {"points": Points})
kdforge_teachers = hookimpl(lambda: {"detector": lambda context: Teacher(Detector(context))})
kdforge_students = hookimpl(lambda: {"detector": Detector})
kdforge_losses = hookimpl(lambda: {"truth": truth, "gathered_boxes": gathered_boxes, "maps": Maps})
kdforge_tasks = hookimpl(lambda: {"ranking": Ranking})
