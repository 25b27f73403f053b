"""Each evaluator against a library's or a literal form of its metric."""

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.neighbors import NearestNeighbors

import kdforge
from helpers import custom, log, recipe
from kdforge import Outputs, Targets
from kdforge.engine.cost import multiply_adds
from kdforge.registry.registry import Registry

EVERY = {name: {} for name in Registry().names("evaluator") if name not in ("fidelity", "multilabel", "regression")}


@pytest.fixture
def sides():
    torch.manual_seed(0)
    labels = torch.multinomial(torch.tensor([8.0, 3, 1, 1]), 150, replacement=True)
    hot = torch.eye(4)[labels]
    student, teacher = (
        Outputs(logits=2 * hot + torch.randn(150, 4), embedding=hot @ torch.randn(4, d) + torch.randn(150, d))
        for d in (6, 9)
    )
    return student, teacher, labels.masked_fill(torch.arange(150) % 7 == 0, -1)


def measured(name, student, teacher, labels, **options):
    evaluator = Registry().find("evaluator", name).load()(**options)
    for rows in torch.arange(len(labels)).split(32):
        parts = (Outputs(logits=side.logits[rows], embedding=side.embedding[rows]) for side in (student, teacher))
        evaluator.update(*parts, Targets(labels=labels[rows]))
    return evaluator.compute()


def neighbours(points, k):
    return NearestNeighbors(n_neighbors=k, metric="cosine").fit(points).kneighbors(return_distance=False)


def test_balanced_accuracy_and_macro_f1(sides):
    _, teacher, labels = sides
    truth, guesses = labels[labels >= 0], teacher.logits.argmax(1)[labels >= 0]
    metrics = measured("balanced", *sides)
    assert metrics["teacher.balanced_accuracy"] == pytest.approx(balanced_accuracy_score(truth, guesses))
    assert metrics["teacher.macro_f1"] == pytest.approx(f1_score(truth, guesses, average="macro"))


def test_agreement(sides):
    ours, theirs = (side.logits.softmax(1) for side in sides[:2])
    assert measured("agreement", *sides) == pytest.approx(
        {
            "agreement.top1": float((ours.argmax(1) == theirs.argmax(1)).double().mean()),
            "agreement.kl": float((theirs * (theirs / ours).log()).sum(1).mean()),
        }
    )


def test_calibration_error(sides):
    student, _, labels = sides
    confidence, guesses = student.logits[labels >= 0].softmax(1).max(1)
    right = (guesses == labels[labels >= 0]).float()
    bins = [(confidence >= low / 5) & (confidence < (low + 1) / 5) for low in range(5)]
    literal = sum(b.float().mean() * (confidence[b].mean() - right[b].mean()).abs() for b in bins if b.any())
    assert measured("calibration", *sides, bins=5)["student.ece"] == pytest.approx(float(literal), rel=1e-4)


def test_nearest_neighbour_accuracy_and_recall(sides):
    student, teacher, labels = sides
    known = labels[labels >= 0].numpy()
    votes = known[neighbours(student.embedding[labels >= 0], 5)]
    winners = [max(row, key=row.count) for row in votes.tolist()]
    assert measured("knn", *sides)["student.knn"] == pytest.approx(np.mean(winners == known))
    metrics = measured("retrieval", *sides, k=(2,))
    assert metrics["student.recall_at_2"] == pytest.approx((votes[:, :2] == known[:, None]).any(1).mean())
    pairs = zip(neighbours(student.embedding, 2), neighbours(teacher.embedding, 2), strict=True)
    assert metrics["retrieval.overlap_at_2"] == pytest.approx(np.mean([len({*a} & {*b}) / 2 for a, b in pairs]))


def test_cka_is_that_of_centred_gram_matrices(sides):
    centring = torch.eye(150) - 1 / 150
    ours, theirs = (centring @ side.embedding @ side.embedding.T @ centring for side in sides[:2])
    literal = (ours * theirs).sum() / ours.norm() / theirs.norm()
    assert measured("cka", *sides)["cka.linear"] == pytest.approx(float(literal), rel=1e-4)


def test_multiply_adds_count_convolutions_and_fused_attention():
    assert multiply_adds(lambda: torch.nn.Conv2d(3, 8, 3, padding=1)(torch.zeros(1, 3, 5, 5))) == 25 * 8 * 27
    tokens = torch.zeros(1, 2, 7, 16)
    assert multiply_adds(lambda: torch.nn.functional.scaled_dot_product_attention(*[tokens] * 3)) == 2 * 2 * 49 * 16


def test_all_run_together_and_cost_is_measured_once(images):
    result = kdforge.run(recipe(images, evaluator=EVERY))
    assert {"teacher.macro_f1", "student.knn", "cka.linear", "teacher.latency_ms"} <= result.metrics.keys()
    assert result.metrics["student.parameters"] == sum(
        p.numel() for p in kdforge.load(result.folder).student.parameters()
    )
    assert result.metrics["teacher.multiply_adds"] > result.metrics["student.multiply_adds"] > 0
    assert ["student.latency_ms" in row for row in log(result.folder) if "student.top1" in row] == [False, True]


def test_without_labels_only_those_that_need_none_report(images):
    tables = recipe(images / "train/unlabelled", evaluator=EVERY, loss={"hkd": {}}, teacher=custom("Tutorial"))
    metrics = kdforge.run(tables, set={"data.holdout": 0.4}).metrics
    assert {"agreement.top1", "cka.linear", "retrieval.overlap_at_1", "rkd.loss"} <= metrics.keys()
    assert not {"student.top1", "student.knn", "student.ece", "student.macro_f1"} & metrics.keys()
