"""What dense tasks need: named and jagged parts, losses that skip the gather, scores that are no mean, and geometry."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kdforge
from helpers import distance, log
from kdforge import Outputs, Targets, Task, declare
from kdforge.engine.scores import Scores, paired_difference
from kdforge.testing import check_loss
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.geometry import ViewGeometry
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.sources import Pixels
from kdforge_plugins.vision.images.split import ImageSplit

RECIPE = {
    "plugins": [str(Path(__file__).with_name("dense_task.py"))],
    "report": False,
    "data": {"use": "points"},
    "augment": {"views": 1},
    "teacher": {"use": "detector"},
    "student": {"use": "detector"},
    "train": {"epochs": 4, "batch_size": 15, "optimizer": "sgd", "lr": 0.03, "precision": "fp32"},
    "loss": {"truth": {}, "gathered_boxes": {"weight": 0.1}, "maps": {"weight": "auto"}},
}

# The maps, (B, 5, 2), are read only by a samplewise loss.
REFUSE_MAPS = """
from kdforge.runtime.hardware import Hardware
gather = Hardware.gather
Hardware.gather = lambda self, part, counts: 1 / 0 if part.shape[1:] == (5, 2) else gather(self, part, counts)
"""


@pytest.mark.parametrize("change", [{"teacher.cache": False, "teacher.cache_gb": 1e-9}, {"train.micro_batch": 4}])
def test_jagged_parts_learn_the_same_stored_live_and_in_pieces(change):
    stored = kdforge.run(RECIPE)
    assert log(stored.folder)[-2]["loss.truth"] < log(stored.folder)[0]["loss.truth"] / 2
    assert distance(stored.folder, kdforge.run(RECIPE, set=change).folder) < 1e-6


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
def test_a_samplewise_loss_skips_the_gather_and_learns_the_same():
    Path("refuse.py").write_text(REFUSE_MAPS)
    live = {"plugins": [*RECIPE["plugins"], "refuse.py"], "teacher.cache_gb": 1e-9}
    two, one = kdforge.run(RECIPE, set=live, processes=2), kdforge.run(RECIPE)
    assert distance(one.folder, two.folder) < 1e-5
    assert log(two.folder) == [pytest.approx(row, rel=1e-4) for row in log(one.folder)]


def test_a_loss_that_is_not_samplewise_may_not_say_so():
    @declare(samplewise=True)
    def centred(student, teacher, targets):
        return (student.logits.mean(0) - teacher.logits.detach().mean(0)).square().sum()

    with pytest.raises(AssertionError, match="declares `samplewise`"):
        check_loss(centred)


def test_a_loss_on_extras_can_be_checked():
    def pixels(student, teacher, targets):
        return torch.nn.functional.cross_entropy(student.extras["scores"], targets.extras["classes"], ignore_index=0)

    extras = {"student.scores": torch.randn(7, 3, 2, 2), "targets.classes": torch.randint(3, (7, 2, 2))}
    check_loss(pixels, extras=extras)
    with pytest.raises(AssertionError, match="declares `samplewise`"):
        check_loss(declare(samplewise=True)(pixels), extras=extras)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def aggregate", "def unused", "needs its own `aggregate`"),
        ("*scores.T", "scores.clamp()", "failed on a NumPy"),
    ],
)
def test_a_mistake_in_a_tasks_score_shows_before_training(old, new, message):
    Path("mine.py").write_text(Path(RECIPE["plugins"][0]).read_text().replace(old, new))
    with pytest.raises(kdforge.UserError, match=message):
        kdforge.run(RECIPE | {"plugins": ["mine.py"]}, out="out")
    assert not Path("out").exists()


def test_a_comparison_goes_by_the_tasks_own_score():
    result = kdforge.compare(RECIPE, seeds=2, out="out")
    row = next(row for row in result.record["rows"] if row["role"] == "recipe")
    recorded = [json.loads(Path(f"out/recipe/seed-{seed}/result.json").read_text()) for seed in range(2)]
    assert row["scores"] == pytest.approx([each["scores"]["student"] for each in recorded])
    assert 0.5 < row["mean"] <= 1
    assert row["difference"]["low"] < row["difference"]["mean"] < row["difference"]["high"]
    Path("other.toml").write_text(Path("out/recipe/seed-0/recipe.toml").read_text())
    again = kdforge.compare("other.toml", seeds=2, out="out").record["rows"]
    assert next(each for each in again if each["name"] == "recipe")["difference"] == row["difference"]


class MeanByBootstrap(Task):
    def aggregate(self, scores):
        return scores.mean()


@pytest.mark.parametrize(("seeds", "by_seed"), [(1, 0), (3, 0), (3, 0.05)])
def test_the_bootstrap_of_a_mean_agrees_with_its_exact_interval(seeds, by_seed):
    random = np.random.default_rng(0)
    shared = random.normal(0, 3, 300)  # which only pairing takes out
    scores = (
        shared
        + random.normal(0, by_seed, (seeds, 1))
        + random.normal(0, 0.3, 300)
        + random.normal(0, 0.3, (seeds, 300))
    )
    exact, resampled = (paired_difference(task, scores, [shared]) for task in (Task(), MeanByBootstrap()))
    assert resampled.mean == pytest.approx(exact.mean)
    assert resampled.high - resampled.low == pytest.approx(exact.high - exact.low, rel=0.1)


def test_jagged_scores_are_padded_across_batches():
    class Detection(Task):
        def scores(self, outputs, targets):
            return outputs.extras.get("hits")

        def aggregate(self, scores):
            return np.nansum(scores)

    scores = Scores(Detection())
    for batch in ([[1.0], []], [[2.0, 3.0]]):
        hits = torch.nested.nested_tensor(list(map(torch.tensor, batch)), layout=torch.jagged)
        scores.update(Outputs(extras={"hits": hits}), Outputs(), Targets())
    np.testing.assert_array_equal(scores.of("student"), [[1, math.nan], [math.nan, math.nan], [2, 3]])
    assert scores.total("student") == 6


@given(
    view=st.integers(0, 100),
    fit=st.sampled_from(["crop", "pad", "squash"]),
    augment=st.sampled_from([None, Augment(vertical_flip=True), Augment(crop="padded")]),
    size=st.sampled_from([(90, 120), (400, 300)]),
)
def test_masks_and_boxes_follow_the_view(view, fit, augment, size):
    box, (height, width) = (0.4, 0.3, 0.7, 0.6), size
    image = Image.new("RGB", (width, height))
    image.paste("white", [round(edge * side) for edge, side in zip(box, (width, height) * 2, strict=True)])
    split = ImageSplit([Pixels(np.asarray(image), "")], np.zeros(1, int), augment=augment)
    spec = ImageSpec(size=(64, 64), fit=fit, crop_pct=0.9, interpolation="bilinear")
    shown, geometry = split.inputs(np.zeros(1, int), view, [spec])[0][0, ..., 2], split.geometry(0, view, spec)

    mask, known = geometry.maps(torch.tensor(np.asarray(image))[None, ..., 0] // 255, (64, 64), mode="nearest")
    assert (mask[0].bool() != (shown > 128))[known].float().mean() < 0.025
    assert (shown[~known] == spec.fill[2]).sum() >= (~known).sum() - 2 * 64
    down, across = (shown > 128).nonzero().T.tolist()
    found = [min(across), min(down), max(across) + 1, max(down) + 1]
    assert (64 * geometry.boxes(torch.tensor([box])).clamp(0, 1))[0].tolist() == pytest.approx(found, abs=1.6)


def test_maps_from_one_view_are_put_into_another():
    ramp = torch.stack(torch.meshgrid(*[(torch.arange(200) + 0.5) / 200] * 2, indexing="ij"))
    teacher, student = ViewGeometry((0.1, 0.2, 0.7, 1.0), flip=True), ViewGeometry((0.4, 0.3, 0.9, 0.8), False, True)
    mapped, known = student.maps(teacher.maps(ramp, (100, 100))[0], (20, 20), seen_in=teacher)
    assert known.float().mean() == pytest.approx(0.6)
    torch.testing.assert_close(mapped[:, known], student.maps(ramp, (20, 20))[0][:, known], atol=1e-4, rtol=0)
