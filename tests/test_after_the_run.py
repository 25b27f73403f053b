"""Predicting, going on from an earlier run, the model card, and files for phones."""

import csv
import json
import re
import shutil
from contextlib import chdir
from itertools import count, islice
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kdforge
from helpers import ROOT, custom, dataset, output, recipe, supervised, write_folders
from kdforge import UserError
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.raw import Preparation

TINY_RESNET = {"use": "timm", "model": "test_resnet", "pretrained": False, "size": 32}


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    models = {
        "teacher": TINY_RESNET | {"adapt": "finetune", "allow_chance": True},
        "student": custom("plain", train_size=24),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KDFORGE_CACHE", str(folder / "cache"))
        tables = recipe(images, **models, loss={"ce": {}, "hkd": {"weight": 0.1}}, train={"epochs": 6})
        return kdforge.run(tables, out=folder / "run", quiet=True).folder


def test_top_k_and_probabilities_agree_and_reach_every_kind_of_output(run, images, capsys):
    shutil.copytree(images / "val", "data")
    rows = json.loads(output(capsys, "predict", run, "data", "--top-k", 9, "--probabilities", "--json"))
    assert rows == kdforge.load(run).predict("data", top_k=9, probabilities=True)
    for row in rows:
        ranked = sorted(row["probabilities"].items(), key=lambda pair: -pair[1])
        assert [tuple(each.values()) for each in row["top"]] == ranked
        assert (row["label"], row["confidence"]) == ranked[0]
        assert sum(row["probabilities"].values()) == pytest.approx(1, abs=1e-4)
    output(capsys, "predict", run, "data", "--top-k", 2, "--probabilities", "--out", "data/found.csv")
    first = next(csv.DictReader(Path("data/found.csv").read_text().splitlines()))
    assert (first["top.2.label"], float(first["probabilities.red"])) == (
        rows[0]["top"][1]["label"],
        rows[0]["probabilities"]["red"],
    )
    assert dataset("data").classes == ["blue", "green", "red"]  # the predictions are no table of labels


def test_arrays_and_tensors_are_the_images_that_they_hold(run, images):
    student, pictures = kdforge.load(run), [Image.open(file) for file in sorted(images.glob("val/*/*"))[::5]]
    expected, arrays = student.predict(pictures), np.stack(pictures)
    tensors = torch.tensor(arrays).permute(0, 3, 1, 2)
    for same in (arrays, list(arrays), tensors, tensors / 255, iter(tensors), arrays.astype(int)):
        assert student.predict(same) == expected
    assert student.predict(arrays[0])[0]["confidence"] == pytest.approx(expected[0]["confidence"], abs=1e-5)
    with pytest.raises(UserError, match="before normalising"):
        student.predict(tensors / 127.5 - 1)


def test_samples_are_taken_only_as_they_are_needed(run):
    numbers = count()
    endless = (np.full((8, 8, 3), next(numbers) % 255, np.uint8) for _ in count())
    assert [row["path"] for row in islice(kdforge.load(run).each(endless), 300)][-1] == "image 299"
    assert next(numbers) < 600


def test_from_keeps_what_it_knows_of_the_classes_that_remain(run, capsys):
    write_folders(Path("grown"), {"aqua": 12, "red": 12, "green": 12}, seed=5)
    still = ["--set", "train.lr=1e-12", "--set", "train.epochs=1", "--set", "teacher.adapt=probe"]
    output(capsys, "run", "--from", run, "--data", "grown", "--out", "next", *still)
    before, after = (kdforge.load(each) for each in (run, "next"))
    assert after.classes == ["aqua", "green", "red"]
    torch.testing.assert_close(after.student.classifier.weight[1:], before.student.classifier.weight[1:])
    torch.testing.assert_close(*(each.student.net[0].weight for each in (before, after)))
    assert "holds no run's recipe" in output(capsys, "run", "--from", "grown", code=2)


def test_from_takes_another_recipe_and_one_class_that_remains(run):
    data = write_folders(Path("other"), {"amber": 12, "red": 12}, seed=5)
    result = kdforge.run(supervised(data, train={"lr": 1e-12, "epochs": 1}), start_from=run)
    before, after = (kdforge.load(each).student.classifier.weight for each in (run, result.folder))
    torch.testing.assert_close(after[1], before[2])


def test_the_card_says_what_the_student_is_and_its_snippet_runs(run, images, capsys):
    card, result = (run / "student/README.md").read_text(), json.loads((run / "result.json").read_text())
    assert "on 60 samples, of which 48 were labelled" in card
    assert "| Teacher | `test_resnet, fine-tuned` | `apache-2.0` |" in card
    assert f"| `student.top1` | {result['metrics']['student.top1']:.4f} |" in card
    assert str(ROOT) not in card
    shutil.copy(next(images.glob("val/red/*")), shutil.copytree(run / "student", Path("alone")) / "photo.jpg")
    with chdir("alone"):
        exec(re.search("```python\n(.*)```", card, re.DOTALL)[1], {})
    assert "'label': 'red'" in capsys.readouterr().out


@given(
    st.tuples(st.integers(5, 90), st.integers(5, 90)),
    st.sampled_from([(16, 16), (12, 25)]),
    st.sampled_from(["crop", "pad", "squash"]),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from([1.0, 0.875, 0.7]),
    st.sampled_from([1, 3]),
)
def test_preparing_inside_a_file_is_preparing_with_pillow(shape, size, fit, interpolation, crop_pct, channels):
    statistics = {"mean": (0.4, 0.5, 0.6)[:channels], "std": (0.2, 0.3, 0.4)[:channels]}
    spec = ImageSpec(
        size=size, frame_aspect=size[1] / size[0], fit=fit, interpolation=interpolation, crop_pct=crop_pct, **statistics
    )
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    prepared = Preparation(spec)(torch.tensor(pixels)[None])[0].permute(1, 2, 0).numpy()
    expected = np.atleast_3d(spec.for_evaluation(Image.fromarray(pixels)))
    np.testing.assert_allclose((prepared * spec.std + spec.mean) * 255, expected, atol=2.01)


def test_a_raw_file_takes_the_bytes_of_an_image_of_any_size(run, images):
    file, student = kdforge.export(run, raw=True, out="raw.onnx"), kdforge.load(run)
    for size in ((24, 20), (90, 301)):
        image = Image.open(next(images.glob("val/red/*"))).resize(size)
        (logits,) = onnxruntime.InferenceSession(file).run(None, {"image": np.asarray(image)[None]})
        odds = student.predict(image, probabilities=True)[0]["probabilities"]
        assert torch.tensor(logits[0]).softmax(0).tolist() == pytest.approx(list(odds.values()), abs=2e-3)


def test_an_executorch_file_stands_in_for_its_run(run, images, capsys):
    output(capsys, "export", run, "--format", "executorch", "--raw", "--out", "phone.pte")
    ours, theirs = (kdforge.load(each).predict(images / "val") for each in ("phone.pte", run))
    assert ours == [row | {"confidence": pytest.approx(row["confidence"], abs=2e-3)} for row in theirs]
    scores = (json.loads(output(capsys, "eval", each, "--data", images, "--json")) for each in ("phone.pte", run))
    assert next(scores)["metrics"] == next(scores)["metrics"]
    assert "the executorch format has none" in output(capsys, "export", run, "--format", "executorch", "--int8", code=2)


def test_the_manuals_format_plugin_writes_a_checked_file(images):
    blocks = re.findall("```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
    Path("mine.py").write_text(next(block for block in blocks if "kdforge_formats" in block))
    folder = kdforge.run(supervised(images, plugins=["mine.py"], train={"epochs": 1})).folder
    assert kdforge.export(folder, format="fixed").name == "student.fixed.pt2"
    with pytest.raises(UserError, match=r'format: no such format\. Did you mean "onnx"'):
        kdforge.export(folder, format="onx")
