"""The teacher store: shared where it may be, and never stale."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import kdforge
from helpers import KDFORGE, NETS, custom, dataset, distance, recipe, saved, write_folders
from kdforge import Shards
from kdforge.cli import main
from kdforge.teacher.frozen import FrozenModel
from kdforge_plugins.vision.images.input_spec import ImageSpec

EVERYTHING = 2 * 60 + 23  # two views of the training images, and the validation images


@pytest.fixture
def computed(monkeypatch):
    """Runs a recipe, and gives the number of samples that went through the teacher after the dry run."""
    counts, call = [], FrozenModel.__call__

    def counting(self, inputs, keys):
        assert not any(module.training for module in self.model.modules())
        assert not any(parameter.requires_grad for parameter in self.model.parameters())
        counts.append(len(inputs))
        return call(self, inputs, keys)

    def run(tables, **options):
        counts.clear()
        kdforge.run(tables, **options)
        return sum(count for count in counts if count > 4)

    monkeypatch.setattr(FrozenModel, "__call__", counting)
    return run


def test_the_teacher_runs_once_a_view_and_other_runs_share_that(images, computed):
    assert computed(recipe(images, train={"epochs": 5})) == EVERYTHING
    assert computed(recipe(images, seed=3, student=custom("noisy", 16), loss={"rkd_angle": {}})) == 0
    assert computed(recipe(images, augment={"views": 3}, train={"epochs": 3})) == 60
    assert computed(recipe(images, loss={"gram": {}})) == 2 * 60
    assert computed(recipe(images, augment={}, train={"epochs": 5})) == 2 * 64  # views 3 and 4, live


def test_moving_or_relabelling_the_images_keeps_the_store(images, computed):
    computed(recipe(images))
    moved = Path(shutil.copytree(images, "moved"))
    next(moved.glob("train/unlabelled/*")).rename(moved / "train/red/new.png")
    assert computed(recipe(moved)) == 0


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"teacher.size": 40}, EVERYTHING),
        ({"teacher.mean": [0.1]}, EVERYTHING),
        ({"teacher.interpolation": "bilinear"}, EVERYTHING),
        ({"student.fit": "pad"}, EVERYTHING),
        ({"train.precision": "bf16"}, EVERYTHING),
        ({"data.seed": 1}, 120),
        ({"augment.flip": False}, 120),
        ({"augment.mixup": 0.2}, 120),
    ],
    ids=str,
)
def test_whatever_changes_the_outputs_changes_the_key(images, computed, change, expected):
    computed(recipe(images))
    assert computed(recipe(images), set=change) == expected


def test_weights_code_and_images_replaced_in_place_are_noticed(images, computed):
    import nets

    data, code = Path(shutil.copytree(images, "data")), Path(shutil.copy(NETS, "own.py"))
    tables = recipe(data, teacher=custom("Tutorial", file="own.py", weights="w.pt"))
    for _ in range(2):
        torch.save(nets.Tutorial().state_dict(), "w.pt")
        assert computed(tables) == EVERYTHING
    code.write_text(code.read_text().replace("relu_", "tanh_"))
    assert computed(tables) == EVERYTHING
    from PIL import Image

    for number, file in enumerate(sorted(data.glob("train/red/*"))[:5]):
        Image.new("RGB", (24, 20), (255, number, 0)).save(file)
    assert computed(tables) == 2 * 5


@pytest.mark.parametrize(("augment", "most"), [({}, 2 * 6), ({"cutmix": 1.0}, 2 * 2 * 6)], ids=["plain", "mixed"])
def test_new_images_cost_only_their_own_outputs(images, computed, monkeypatch, augment, most):
    """Each of them is also one other image's new partner in a mixed view."""
    data = Path(shutil.copytree(images, "data"))
    tables = recipe(data, augment={"views": 2} | augment, teacher=custom("wide", 48, adapt="probe"))
    computed(tables)
    shutil.copytree(write_folders(Path("more"), {"red": 6}), data / "train", dirs_exist_ok=True)
    assert 2 * 6 <= computed(tables, out="grown") <= most + 6 * bool(augment)  # the probe reads unmixed views
    monkeypatch.setenv("KDFORGE_CACHE", "empty")
    assert distance("grown", kdforge.run(tables).folder) < 1e-4


def test_a_view_does_not_depend_on_the_other_samples(images):
    data = Path(shutil.copytree(images, "data"))
    whole, spec = dataset(data).train, ImageSpec(size=(16, 16))
    shutil.rmtree(data / "train/unlabelled")
    fewer = dataset(data).train
    assert torch.equal(
        fewer.inputs(np.arange(48), 1, [spec])[0], whole.inputs(np.flatnonzero(whole.labelled), 1, [spec])[0]
    )


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap"])
def test_a_damaged_entry_is_computed_again(images, computed, damage):
    computed(recipe(images), out="first")
    file = next(Path("cache").rglob("view1-*/*"))
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flip" else content[:-100])
    if damage in ("delete", "swap"):
        file.unlink()
    if damage == "swap":
        shutil.copy(next(Path("cache").rglob(f"view0{file.parent.name[5:]}/*")), file.parent)
    probe = next(Path("cache/kdforge-fitted").iterdir())
    probe.write_bytes(probe.read_bytes()[:-40] + bytes(40))
    assert computed(recipe(images), out="second") == 60
    assert distance("first", "second") == 0


@pytest.mark.parametrize("change", [{"teacher.cache": False}, {"teacher.cache_gb": 1e-6}], ids=str)
def test_live_and_stored_runs_learn_the_same(images, change, capsys):
    tables = recipe(images, train={"optimizer": "sgd", "epochs": 4}, loss={"hkd": {}, "rkd_angle": {}, "gram": {}})
    live = kdforge.run(tables, set=change).folder
    assert not list(Path("cache").rglob("view1-*"))
    assert ("The teacher runs live: its outputs would take" in capsys.readouterr().err) == (
        "teacher.cache_gb" in change
    )
    assert distance(live, kdforge.run(tables).folder) < 1e-6


def test_outputs_that_vanish_are_never_taken_from_another_sample(images, monkeypatch):
    write = Shards.write
    monkeypatch.setattr(Shards, "write", lambda folder, keys, arrays: write(folder, keys[16:], arrays[1:]))
    with pytest.raises(kdforge.RunError, match="removed from the cache"):
        kdforge.run(recipe(images))


def test_two_runs_fill_one_store_at_the_same_time(images):
    name = saved(recipe(images, augment={"views": 12}, train={"epochs": 12}))
    runs = [
        subprocess.Popen([*KDFORGE, "run", name, "--out", out], env=os.environ | {"OMP_NUM_THREADS": "1"})
        for out in "ab"
    ]
    assert [run.wait() for run in runs] == [0, 0]
    assert distance("a", "b") == 0


def test_cache_lists_and_clears_only_what_is_its_own(images, capsys):
    kdforge.run(recipe(images), quiet=True)
    Path("cache/teacher/notes.txt").write_text("mine")
    assert main(["cache", "--json"]) == 0
    entries = [row for row in json.loads(capsys.readouterr().out) if row["kind"] == "teacher outputs"]
    assert sorted((row["model"], row["samples"]) for row in entries) == [("wide", 23), ("wide", 60)]
    assert main(["cache", "clear", "nonsense"]) == 2
    assert main(["cache", "clear", entries[0]["id"]]) == 0
    assert len(list(Path("cache/teacher").rglob("about.json"))) == 1
    assert main(["cache", "clear"]) == 0
    assert [file.name for file in Path("cache").rglob("*") if file.is_file()] == ["notes.txt"]
