"""Images are decoded once, and a view is the same whether its pixels were stored or not."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import kdforge
from helpers import dataset, distance, output, recipe
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.sources import Source

FORMS = [ImageSpec(size=(48, 48)), ImageSpec(size=(96, 96), mean=(0.5,), std=(0.5,))]
SIZES = [(640, 480), (200, 300), (120, 100), (30, 20)]


@pytest.fixture
def photos():
    for number in range(32):
        path = Path("photos", "train" if number < 24 else "val", "ab"[number % 2], f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(number).integers(0, 256, (9, 12, 3), np.uint8)
        Image.fromarray(coarse).resize(SIZES[number // 2 % 4]).save(path)
    return Path("photos")


@pytest.fixture
def decoded(monkeypatch):
    names, image = [], Source.image
    monkeypatch.setattr(Source, "image", lambda self, *given: names.append(self.name) or image(self, *given))
    return names


def prepared(photos, **options):
    data = dataset(photos, {"cutmix": 1.0}, **options)
    for split in (data.train, data.val):
        for spec in FORMS:
            split.prepare(np.arange(len(split)), spec, Path("cache/kdforge-decoded"), kdforge.Console(), writes=True)
    return data


def views(data):
    splits = (pickle.loads(pickle.dumps(split)) for split in (data.train, data.val))  # as a worker gets them
    return torch.cat([batch.flatten() for split in splits for batch in split.inputs(np.arange(len(split)), 3, FORMS)])


def test_stored_pixels_give_the_same_views_with_no_decoding(photos, decoded):
    live = views(prepared(photos, cache_gb=0))
    assert not Path("cache/kdforge-decoded").exists()
    decoded.clear()
    prepared(photos)
    assert len(decoded) == 2 * 32 - 6  # the smallest are kept whole, for both forms
    decoded.clear()
    assert torch.equal(views(prepared(photos)), live)
    assert not decoded


def test_past_the_budget_images_are_decoded_live(photos, decoded, capsys):
    data = prepared(photos, cache_gb=2e-4)
    assert "images are decoded anew for every view: data.cache_gb is 0.0002." in capsys.readouterr().err
    assert 150_000 < sum(file.stat().st_size for file in Path("cache").rglob("*.safetensors")) < 205_000
    assert torch.equal(views(data), views(prepared(photos, cache_gb=0)))


def test_only_new_and_changed_images_are_decoded(photos, decoded):
    prepared(photos)
    Image.new("RGB", (20, 20), "red").save(photos / "train/a/0.jpg")
    Image.new("RGB", (20, 20), "blue").save(photos / "train/a/new.jpg")
    decoded.clear()
    data = prepared(photos)
    assert sorted(Path(name).name for name in decoded) == ["0.jpg", "new.jpg"]
    assert torch.equal(views(data), views(prepared(photos, cache_gb=0)))


@pytest.mark.parametrize("damage", ["flip", "cut", "empty"])
def test_a_damaged_shard_is_made_again(photos, damage):
    expected = views(prepared(photos))
    for shard in Path("cache").rglob("*.safetensors"):
        whole = shard.read_bytes()
        shard.write_bytes({"flip": whole[:-900] + bytes(900), "cut": whole[:-900], "empty": b""}[damage])
    assert torch.equal(views(prepared(photos)), expected)


def test_workers_do_without_a_store_that_was_removed(photos):
    data = prepared(photos)
    expected = views(data)
    shutil.rmtree("cache")
    assert torch.equal(views(data), expected)


def test_a_run_stores_what_it_will_load_again_and_learns_the_same(photos, capsys):
    def entries():
        rows = json.loads(output(capsys, "cache", "--json"))
        return sorted((row["model"], row["samples"]) for row in rows if row["kind"] == "decoded samples")

    kdforge.run(recipe(photos, train={"epochs": 1}))
    live = kdforge.run(recipe(photos), set=["teacher.cache=false", "data.cache_gb=0"]).folder
    kdforge.run(recipe(photos), set=["teacher.cache=false"])
    assert entries() == []
    assert distance(kdforge.run(recipe(photos)).folder, live) < 1e-5
    assert entries() == [
        ("photos at 32 x 32", 8),
        ("photos at 64 px", 18),
        ("photos at 68 px", 18),
        ("photos whole", 6),
    ]
