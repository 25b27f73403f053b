from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kdforge
from helpers import COLOURS, built, custom, dataset, job_of, picture, recipe
from kdforge import Outputs, Targets, UserError
from kdforge_plugins.vision.clips.evaluator import Temporal
from kdforge_plugins.vision.clips.sources import clip_at, clips_under, moments
from kdforge_plugins.vision.images.input_spec import ImageSpec


def write_frames(folder, frames):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames):
        frame.save(folder / f"frame{number}.png")


def write_video(path, frames, rotation=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        codec, (width, height) = "libvpx-vp9" if path.suffix == ".webm" else "mpeg4", frames[0].size
        stream = container.add_stream(codec, rate=10, width=width, height=height)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))


def greys(count):
    return [Image.new("RGB", (32, 16), (20 * number,) * 3) for number in range(count)]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    for split, count in (("train", 6), ("val", 3)):
        for colour in COLOURS:
            for number in range(count):
                frames = [picture(colour if n % 3 else "", random).rotate(20 * n) for n in range(3 + number)]
                place = root / split / colour / str(number)
                write_frames(place, frames) if number else write_video(place.with_suffix(".mp4"), frames)
    return root


def tables(clips, **changes):
    return recipe(clips, data={"use": "clips", "path": str(clips), "frames": 4}, **changes)


def test_the_shipped_recipe_runs_and_predicts(clips):
    settings = {
        f"{role}.{key}": value
        for role in ("teacher", "student")
        for key, value in (("size", 32), ("pretrained", False))
    }
    result = kdforge.run(
        "clips", data=clips, set=settings | {"data.frames": 3, "train.epochs": 1, "train.precision": "fp32"}
    )
    assert -1 <= result.metrics["temporal.correlation"] <= 1
    predictor = kdforge.load(result.folder)
    rows = predictor.predict(clips / "val")
    assert np.mean([Path(r["path"]).parent.name == r["label"] for r in rows]) == result.metrics["student.top1"]
    assert [len(predictor.predict(clips / "val/red" / name)) for name in ("0.mp4", "1")] == [1, 1]


def test_the_loss_brings_the_relations_closer(clips):
    def error(weight):
        loss = {"ce": {}, "temporal_relation": {"weight": weight}}
        return kdforge.run(tables(clips, loss=loss, train={"epochs": 15})).metrics["temporal.error"]

    assert error(100) < 0.7 * error(0)


def test_a_clips_outputs_are_the_mean_of_its_frames(clips):
    job = job_of(tables(clips, student=custom("plain", embedding=5)))
    (batch,) = job.data.train.inputs(np.arange(2), 0, [job.student.input_form])
    whole, each = (job.student.cpu()(given, ["features.stage3"]) for given in (batch, batch[1]))
    assert torch.allclose(whole.features["frames"][1], each.embedding, atol=1e-5)
    for key in ("logits", "embedding", "features.stage3"):
        assert torch.allclose(whole.get(key)[1], each.get(key).mean(0), atol=1e-5)


def test_all_frames_of_a_view_are_augmented_alike():
    for number in range(4):
        write_frames(Path(f"still/{number}"), [picture("red", np.random.default_rng(number))] * 5)
    augment = {"jitter": 0.4, "policy": "randaugment", "erase": 1.0, "cutmix": 1.0}
    split = built({"use": "clips", "path": "still"}, augment).train
    first, second = (split.inputs(np.arange(3), view, [ImageSpec(size=(16, 16))])[0] for view in (0, 1))
    assert first.shape == (3, 8, 16, 16, 3)
    assert (first == first[:, :1]).all()
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", ["frames", "a.mp4", "a.avi", "a.webm"])
def test_frames_come_evenly_spaced_and_in_order(name):
    (write_video if "." in name else write_frames)(Path(name), greys(12))
    assert [np.mean(frame) for frame in clip_at(name).frames(4)] == pytest.approx([20, 80, 140, 200], abs=4)


def test_a_phones_video_is_turned_upright():
    frame = Image.new("RGB", (32, 16))
    frame.paste("white", (24, 0, 32, 16))
    write_video(Path("a.mp4"), [frame] * 3, rotation=90)
    upright = np.asarray(clip_at("a.mp4").image())
    assert upright.shape[:2] == (32, 16)
    assert upright[:6].mean() > 200 > upright[10:].mean()


def test_videos_are_recognised_and_bad_ones_named():
    for number in range(6):
        write_video(Path(f"videos/{number % 2}/{number}.mp4"), greys(2 + number))
    assert dataset("videos").task == "clip_classification"
    Path("videos/0/list.mp4").write_text("ffconcat version 1.0\nfile 0.mp4\n")
    write_video(Path("videos/1/short.mp4"), greys(1))
    with pytest.raises(UserError, match=r"(?s)list.mp4: not a readable video.*short.mp4: a clip has 2 to"):
        dataset("videos")


def test_covers_are_no_clips():
    write_video(Path("all/a/1.mp4"), greys(2))
    write_frames(Path("all/b/2"), greys(2))
    for folder in ("all", "all/a", "all/b"):
        greys(1)[0].save(f"{folder}/cover.jpg")
    assert clips_under(Path("all")) == [(("a",), "all/a/1.mp4"), (("b",), "all/b/2")]


def test_a_changed_frame_changes_the_fingerprint():
    for number in range(4):
        write_frames(Path(f"all/{number}"), greys(3 + number))
    before = built({"use": "clips", "path": "all"})
    greys(9)[8].save("all/1/frame1.png")
    assert built({"use": "clips", "path": "all"}).contents() != before.contents()
    assert (
        built({"use": "clips", "path": "all", "frames": 2}).val.fingerprint
        != built({"use": "clips", "path": "all"}).val.fingerprint
    )


def test_the_evaluator_leaves_out_a_frames_likeness_to_itself():
    ours, theirs, evaluator = torch.eye(2).expand(3, 2, 2), torch.ones(3, 2, 5), Temporal()
    evaluator.update(Outputs(features={"frames": ours}), Outputs(features={"frames": theirs}), Targets())
    assert evaluator.compute()["temporal.error"] == pytest.approx(1)


@given(st.integers(2, 20_000), st.integers(1, 256), st.floats(0, 1, exclude_max=True))
def test_moments_are_in_order_and_inside_the_clip(length, count, phase):
    chosen = moments(length, count, phase)
    assert chosen == sorted(chosen)
    assert 0 <= chosen[0] <= chosen[-1] < length
