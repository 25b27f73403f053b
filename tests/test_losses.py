"""Each loss against published values, or against its formula written out slowly."""

import json
import math
from itertools import permutations, product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import kdforge
from kdforge import Outputs, Targets, UserError, build_loss
from kdforge.registry.registry import Registry
from kdforge.testing import check_loss
from kdforge_plugins.losses import rkd_angle

REFERENCE = Path(__file__).with_name("reference")
TENSORS = load_file(REFERENCE / "losses.safetensors")
NO_TARGETS = Targets()


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(value, expected, inputs, tolerance=1e-6):
    """The values and their gradients."""
    assert value.item() == pytest.approx(expected.item(), rel=tolerance, abs=1e-12)
    gradients = (torch.autograd.grad(each, inputs, retain_graph=True) for each in (value, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-12


@pytest.mark.parametrize("case", json.loads((REFERENCE / "losses.json").read_text()), ids=lambda case: case["loss"])
def test_published_values_and_gradients(case):
    def outputs(role):
        parts = {name: TENSORS[f"{role}.{name}"].clone().requires_grad_() for name in ("logits", "embedding", "stage4")}
        return parts, Outputs(
            logits=parts["logits"], embedding=parts["embedding"], features={"stage4": parts["stage4"]}
        )

    (parts, student), (_, teacher) = outputs("student"), outputs("teacher")
    value = build_loss(case["loss"], student, teacher, **case["options"])(
        student, teacher, Targets(labels=TENSORS["labels"])
    )
    value.backward()
    expected = TENSORS[case["gradient"]]
    assert value.item() == pytest.approx(case["value"], rel=1e-4)
    assert (parts[case["reads"]].grad - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in Registry().names("loss") if name not in ("hidden", "bce", "mse", "align", "bank")]
    + [
        ("hidden", {"features": ["layer1"]}),
        ("hkd", {"standardize": True}),
        ("rkd_distance", {"form": "softmax"}),
        ("rkd_angle", {"form": "softmax"}),
        ("multiscale_relation", {"relation": "distance"}),
        ("feature", {"features": ["stage2", ["stage4", "stage3"]]}),
    ],
)
def test_contract(name, options):
    check_loss(name, **options)


@pytest.mark.parametrize("name", ["align", "bank"])
def test_contract_in_the_teachers_space(name):
    check_loss(name, extras={"teacher.target": torch.randn(40, 512)})


@pytest.mark.parametrize(
    ("loss", "complaint"),
    [
        (lambda s, t, y: F.mse_loss(s.logits, t.logits), "reaches the teacher"),
        (lambda s, t, y: (s.embedding[:, None] - s.embedding).square().sum(2).sqrt().mean(), "gradient is not finite"),
        (
            lambda s, t, y: (-torch.cdist(s.embedding, s.embedding) / 0.07).softmax(1).diagonal().mean(),
            "nothing to learn",
        ),
        (lambda s, t, y: s.logits[:20].square().mean(), "reordering"),
        (lambda s, t, y: F.cross_entropy(s.logits[y.labelled], y.labels[y.labelled]), "no labels"),
    ],
)
def test_the_contract_catches_faults(loss, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_loss(loss)


def test_sharpening_acts_on_the_teacher_alone():
    student, teacher = (Outputs(logits=torch.tensor([odds]).log()) for odds in ([0.9, 0.1], [0.75, 0.25]))
    loss = build_loss("hkd", student, teacher, temperature=1, sharpen=2)
    assert loss(student, teacher, NO_TARGETS).item() == pytest.approx(0, abs=1e-6)


def on_embeddings(name, ours, theirs, **options):
    student, teacher = Outputs(embedding=ours), Outputs(embedding=theirs)
    return build_loss(name, student, teacher, **options)(student, teacher, NO_TARGETS)


def angles(points):
    arms = points[None] - points[:, None]
    lengths = arms.square().sum(2, keepdim=True)
    units = torch.where(lengths > 0, arms / lengths.clamp(min=1e-200).sqrt(), 0)
    return units @ units.mT


def kl(ours, theirs):
    return F.kl_div(ours.log_softmax(0), theirs.log_softmax(0), log_target=True, reduction="sum")


def relative(points):
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    return distances / distances[~torch.eye(len(points), dtype=torch.bool)].mean()


def literal_angle(ours, theirs, form):
    if form == "huber":
        return F.huber_loss(angles(ours), angles(theirs))
    a, b, rows = angles(ours), angles(theirs), []
    for i, j in permutations(range(len(ours)), 2):
        others = [k for k in range(len(ours)) if k not in (i, j)]
        rows.append(kl(a[i, j, others] / 0.08, b[i, j, others] / 0.08))
    return torch.stack(rows).mean()


@given(st.integers(3, 12), st.integers(2, 20), st.sampled_from(["huber", "softmax"]), st.integers(1, 5))
def test_angles_in_blocks_of_any_size(count, width, form, anchors):
    ours, theirs = randn(count, width).requires_grad_(), randn(count, 7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(rkd_angle._BLOCK_NUMBERS, "cpu", anchors * count**2)
        assert_same(on_embeddings("rkd_angle", ours, theirs, form=form), literal_angle(ours, theirs, form), [ours])


@pytest.mark.parametrize("trouble", ["duplicates", "near duplicates", "offset", "tiny", "huge"])
def test_relations_in_float32_where_the_gram_form_cancels(trouble):
    ours, theirs = torch.randn(40, 64), torch.randn(40, 32)
    for side in (ours, theirs):
        if trouble == "duplicates":
            side[1::2] = side[::2]
        elif trouble == "near duplicates":
            side[1::2] = side[::2] + 1e-4 * torch.randn_like(side[::2])
        else:
            side.add_(1000) if trouble == "offset" else side.mul_(1e-12 if trouble == "tiny" else 1e12)
    ours.requires_grad_()
    exact = ours.double(), theirs.double()
    assert_same(on_embeddings("rkd_angle", ours, theirs), literal_angle(*exact, "huber"), [ours], 1e-4)
    assert_same(on_embeddings("rkd_distance", ours, theirs), F.huber_loss(*map(relative, exact)), [ours], 1e-4)


def test_softmax_distance():
    ours, theirs = randn(9, 5).requires_grad_(), 12 * randn(9, 8)
    a, b = relative(ours), relative(theirs)
    rows = [kl(*(-side[i, [j for j in range(9) if j != i]] / 0.07 for side in (a, b))) for i in range(9)]
    assert_same(on_embeddings("rkd_distance", ours, theirs, form="softmax"), torch.stack(rows).mean(), [ours])


@pytest.mark.parametrize(
    ("name", "form", "count"), list(product(["rkd_distance", "rkd_angle"], ["huber", "softmax"], [1, 2]))
)
def test_a_batch_too_small_for_a_relation_gives_zero(name, form, count):
    ours = torch.randn(count, 4, requires_grad=True)
    value = on_embeddings(name, ours, torch.randn(count, 6), form=form)
    value.backward()
    assert value.item() == pytest.approx(0, abs=1e-9)
    assert ours.grad.abs().max() < 1e-6


@pytest.mark.parametrize("name", ["rkd_distance", "rkd_angle", "pkt"])
def test_a_callers_autocast_changes_nothing(name):
    ours, theirs = torch.randn(32, 16).bfloat16(), torch.randn(32, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        value = on_embeddings(name, ours, theirs)
    assert value == on_embeddings(name, ours.float(), theirs.float())


@pytest.mark.parametrize("name", ["rkd_distance", "rkd_angle"])
def test_a_relation_does_not_hide_nan(name):
    ours = torch.randn(8, 4)
    ours[3, 1] = math.nan
    assert on_embeddings(name, ours, torch.randn(8, 4)).isnan()


def test_ce_with_unlabelled_mixed_and_weighted_rows():
    logits = randn(4, 3).requires_grad_()
    targets = Targets(
        labels=torch.tensor([0, 2, -1, 1]),
        mixed_labels=torch.tensor([1, 2, -1, 0]),
        mix=torch.tensor([0.75, 0.5, 0.5, 1.0]),
        weights=torch.tensor([2.0, 1, 1, 0.5]),
    )
    soft = torch.tensor([[0.75, 0.25, 0], [0, 0, 1], [0, 1, 0]]).double()
    rows = F.cross_entropy(logits[[0, 1, 3]], soft, label_smoothing=0.1, reduction="none")
    student = Outputs(logits=logits)
    value = build_loss("ce", student, Outputs(), label_smoothing=0.1)(student, Outputs(), targets)
    assert_same(value, (rows * torch.tensor([2, 1, 0.5])).mean(), [logits])


class Maps:
    """Two stages whose channels differ, and where the teacher's second is the larger."""

    def __init__(self, name, **options):
        self.ours = [randn(5, 3, 8, 8).requires_grad_(), randn(5, 6, 2, 2).requires_grad_()]
        theirs = [randn(5, 4, 8, 8), randn(5, 12, 4, 4)]
        self.theirs = [theirs[0], F.avg_pool2d(theirs[1], 2)]
        self.student, self.teacher = (Outputs(features={"stage3": a, "stage4": b}) for a, b in (self.ours, theirs))
        features = ["stage3", {"student": "stage4", "weight": 3}]
        self.loss = build_loss(name, self.student, self.teacher, **{"features": features} | options).double()

    def projected(self):
        return [project(maps) for project, maps in zip(self.loss.projections, self.ours, strict=True)]

    def assert_equals(self, expected):
        torch.manual_seed(5)
        assert_same(self.loss(self.student, self.teacher, NO_TARGETS), expected, self.ours)


def gram(maps):
    return torch.einsum("bchw,bdhw->bcd", maps, maps) / maps[0].numel()


def test_gram_projects_pools_and_sums():
    maps = Maps("gram")
    first, second = (F.mse_loss(gram(a), gram(b)) for a, b in zip(maps.projected(), maps.theirs, strict=True))
    maps.assert_equals(first + 3 * second)


def test_multiscale_gram():
    maps = Maps("multiscale_relation")
    first, second = (
        sum(F.mse_loss(gram(F.avg_pool2d(a, window)), gram(F.avg_pool2d(b, window))) for window in windows) / 3
        for a, b, windows in zip(maps.projected(), maps.theirs, [(1, 2, 4), (1, 2, 2)], strict=True)
    )
    maps.assert_equals((first + 3 * second) / 4)


def test_multiscale_distance():
    maps = Maps("multiscale_relation", relation="distance")
    ours = [relative(project(a.mean((2, 3)))) for project, a in zip(maps.loss.projections, maps.ours, strict=True)]
    theirs = [relative(b.mean((2, 3))) for b in maps.theirs]
    maps.assert_equals(F.huber_loss((ours[0] + 3 * ours[1]) / 4, (theirs[0] + 3 * theirs[1]) / 4))


def test_feature_with_settings_for_each_stage():
    maps = Maps("feature", features=[{"student": "stage3", "mse": 0, "cosine": 2}, "stage4"])
    (a, c), (b, d) = maps.projected(), maps.theirs

    def unlike(x, y):
        return 1 - sum((p * q).sum() / (p.norm() * q.norm()) for p, q in zip(x, y, strict=True)) / len(x)

    maps.assert_equals(2 * unlike(a, b) + 0.5 * (c - d).square().mean() + 0.5 * unlike(c, d))


def test_fsp():
    maps = Maps("fsp")
    flows = [torch.einsum("bchw,bdhw->bcd", F.avg_pool2d(a, 4), b) / 4 for a, b in (maps.projected(), maps.theirs)]
    maps.assert_equals(3 * F.mse_loss(*flows))


def test_nst_with_different_channels():
    maps = Maps("nst")

    def kernel(a, b):
        return (F.normalize(a.flatten(2), dim=2) @ F.normalize(b.flatten(2), dim=2).mT).square().mean()

    first, second = (
        kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in zip(maps.ours, maps.theirs, strict=True)
    )
    maps.assert_equals(first + 3 * second)


def test_mgd():
    maps = Maps("mgd", masked=0.4)
    torch.manual_seed(5)
    first, second = (
        (generate(a * (torch.rand(5, a.shape[1], 1, 1) >= 0.4)) - b).square().sum() / 5
        for generate, a, b in zip(maps.loss.generators, maps.projected(), maps.theirs, strict=True)
    )
    maps.assert_equals(first + 3 * second)


def test_review():
    maps = Maps("review")
    loss = maps.loss
    deep, shallow = loss.entries[1](maps.ours[1]), loss.entries[0](maps.ours[0])
    enlarged = deep.repeat_interleave(4, 2).repeat_interleave(4, 3)
    own, other = loss.gates[0](torch.cat([shallow, enlarged], 1)).sigmoid().split(1, 1)

    def levels(a, b, sides):
        errors = [F.mse_loss(F.adaptive_avg_pool2d(a, side), F.adaptive_avg_pool2d(b, side)) for side in sides]
        return sum(error / 2**n for n, error in enumerate(errors)) / sum(1 / 2**n for n in range(len(sides)))

    first = levels(loss.exits[0](shallow * own + enlarged * other), maps.theirs[0], [8, 4, 2, 1])
    maps.assert_equals(first + 3 * levels(loss.exits[1](deep), maps.theirs[1], [2, 1]))


def test_temporal_relation():
    ours, theirs = randn(3, 4, 5).requires_grad_(), randn(3, 4, 9)
    student, teacher = Outputs(features={"frames": ours}), Outputs(features={"frames": theirs})
    gaps = [
        F.cosine_similarity(ours[b, i], ours[b, j], 0) - F.cosine_similarity(theirs[b, i], theirs[b, j], 0)
        for b, i, j in product(range(3), range(4), range(4))
    ]
    value = build_loss("temporal_relation", student, teacher)(student, teacher, NO_TARGETS)
    assert_same(value, torch.stack(gaps).square().mean(), [ours])


def test_ofa():
    logits, maps, theirs = randn(4, 3).requires_grad_(), randn(4, 5, 2, 2).requires_grad_(), randn(4, 3)
    student, teacher = Outputs(logits=logits, features={"stage4": maps}), Outputs(logits=theirs)
    loss = build_loss("ofa", student, teacher, stages=["stage4"], exponent=1.5, temperature=2).double()
    hot = torch.tensor([[0, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 1]])
    goal = ((theirs / 2).softmax(1) + hot) ** 1.5 - hot
    expected = sum(-(goal * (each / 2).log_softmax(1)).sum(1).mean() for each in (logits, loss.branches[0](maps)))
    assert_same(loss(student, teacher, Targets(labels=torch.tensor([1, -1, 0, 2]))), expected, [logits, maps])


def test_dkd_uses_labelled_rows_and_blends_mixed_labels():
    student, teacher = Outputs(logits=randn(3, 5)), Outputs(logits=randn(3, 5))
    loss = build_loss("dkd", student, teacher)
    two = Outputs(logits=student.logits[:2]), Outputs(logits=teacher.logits[:2])
    own, other = (loss(*two, Targets(labels=torch.tensor(labels))) for labels in ([0, 1], [4, 2]))
    mixed = Targets(labels=torch.tensor([0, 1, -1]), mixed_labels=torch.tensor([4, 2, -1]), mix=torch.full((3,), 0.75))
    assert loss(student, teacher, mixed).item() == pytest.approx(0.75 * own.item() + 0.25 * other.item())


def test_rsd():
    ours, theirs = randn(12, 4).requires_grad_(), randn(12, 6)
    student, teacher = Outputs(embedding=ours), Outputs(embedding=theirs)
    loss = build_loss("rsd", student, teacher, kappa=0.3).double()
    a, b = ((side - side.mean(0)) / side.std(0, correction=0) for side in (loss.projection(ours), theirs))
    r = b.T @ a / 12
    expected = sum((r[i, j] - 1) ** 2 if i == j else 0.3 * r[i, j] ** 2 for i, j in product(range(6), repeat=2))
    assert_same(loss(student, teacher, NO_TARGETS), expected, [ours], 1e-3)


def test_crd_over_two_steps():
    from kdforge_plugins.losses.crd import Crd

    ours, theirs, labels = randn(4, 5).requires_grad_(), randn(4, 7), torch.tensor([0, 1, 2, -1] * 5)
    student, teacher, rows = Outputs(embedding=ours), Outputs(embedding=theirs), torch.tensor([2, 7, 9, 16])
    loss = Crd(kdforge.LossContext(student, teacher, 20, labels), width=6, negatives=300, temperature=0.5).double()
    banks, normalisers = loss.banks.clone(), {}
    for step in range(2):
        torch.manual_seed(step)
        drawn = loss.draw_negatives(rows)
        for row, negatives in zip(rows.tolist(), drawn, strict=True):
            assert set(negatives.tolist()) == {
                n for n in range(20) if n != row and (labels[n] != labels[row] or labels[row] < 0)
            }
        vectors = [F.normalize(project(side)) for project, side in zip(loss.projections, (ours, theirs), strict=True)]
        expected, c = 0, 300 / 20
        for side in (0, 1):
            memories = banks[1 - side][torch.cat([rows[:, None], drawn], 1)]
            exp = (torch.einsum("bd,bkd->bk", vectors[side], memories) / 0.5).exp()
            p = exp / normalisers.setdefault(side, 20 * exp.mean().item())
            expected -= ((p[:, 0] / (p[:, 0] + c)).log() + (c / (p[:, 1:] + c)).log().sum(1)).mean()
        torch.manual_seed(step)
        assert_same(loss(student, teacher, Targets(indices=rows)), expected, [ours])
        banks = banks.clone()
        banks[:, rows] = F.normalize(banks[:, rows] + torch.stack(vectors).detach(), dim=2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rkd_angel", {}, 'Did you mean "rkd_angle"'),
        ("hkd", {"temprature": 2}, 'Did you mean "temperature"'),
        ("hkd", {"temperature": 0}, "greater than 0"),
        ("gram", {"features": ["stage5"]}, 'no such stage "stage5"'),
        ("cwd", {"features": ["stage4"]}, "is 1x1"),
        ("nst", {"features": ["stage4"]}, "is 1x1"),
        ("attention", {"features": ["stage4"]}, "is 1x1"),
        ("fsp", {"features": ["stage4"]}, "two stages"),
        ("crd", {}, "`samples`"),
    ],
)
def test_build_loss_refuses(name, options, message):
    outputs = Outputs(embedding=randn(4, 3), features={"stage4": randn(4, 3, 1, 1)})
    with pytest.raises(UserError, match=message):
        build_loss(name, outputs, outputs, **options)
