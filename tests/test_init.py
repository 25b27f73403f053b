"""The recipe that `init` writes, and how it chooses. No published model is on disk here."""

from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import kdforge
from helpers import custom, output, supervised, write_folders
from kdforge.recipe.load import load_recipe
from kdforge_plugins.vision.classify import candidates
from kdforge_plugins.vision.classify.plan import Budget


def model_on_disk(name, is_blind=False):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet")
    if is_blind:
        torch.nn.init.zeros_(model.conv1[0].weight)
    save_for_hf(model, name, safe_serialization=True)
    return f"local-dir:{Path(name).resolve()}"


def test_it_writes_a_recipe_that_runs_and_overwrites_nothing(tmp_path, capsys):
    data = write_folders(tmp_path / 'my "pets"', {"red": 30, "blue": 4})
    Path("my_pets.toml").write_text("mine")
    said = output(capsys, "init", data.name)
    assert "Found 2 classes" in said
    assert "only the models on disk" in said
    assert "is taken unmeasured" in said
    assert said.rstrip().endswith("kdforge run my_pets-2.toml")
    assert Path("my_pets.toml").read_text() == "mine"
    assert load_recipe("my_pets-2.toml").data.options["balance"] == "sampling"
    shrunk = [
        "teacher.pretrained=false",
        "teacher.size=32",
        "student.pretrained=false",
        "student.size=32",
        "train.epochs=1",
    ]
    assert kdforge.run("my_pets-2.toml", set=shrunk).record["classes"] == ["blue", "red"]


@pytest.mark.parametrize(("unlabelled", "sharpen"), [(4, 1), (40, 3)])
def test_it_leans_on_the_teacher_where_most_images_have_no_label(tmp_path, capsys, unlabelled, sharpen):
    write_folders(tmp_path / "pets", {"red": 12, "blue": 12, "unlabelled": unlabelled})
    output(capsys, "init", "pets")
    resolved = load_recipe("pets.toml")
    assert resolved.teacher.options["probe"] == "stages"
    assert resolved.stages[0].to_table()["loss"]["hkd"]["sharpen"] == sharpen


def test_it_fits_unlabelled_oblong_images_and_takes_data_keys(tmp_path, capsys):
    for number in range(12):
        Image.new("RGB", (400, 100), (number, 0, 0)).save(tmp_path / f"{number}.png")
    Path("t.csv").write_text("id,breed\n" + "".join(f"{number},\n" for number in range(12)))
    assert "data.label_column" in output(capsys, "init", "t.csv", code=2)
    output(capsys, "init", "t.csv", "--set", "data.label_column=breed")
    resolved = load_recipe("t.toml")
    height, width = resolved.student.options["size"]
    assert (width / height, resolved.teacher.options["adapt"]) == (4, "none")
    assert "ce" not in [term.name for term in resolved.stages[0].terms]
    assert "does not exist" in output(capsys, "init", "absent", code=2)


def test_it_takes_the_teacher_that_probes_best_among_those_on_disk(images, capsys, monkeypatch):
    blind, sighted = model_on_disk("blind", is_blind=True), model_on_disk("sighted")
    listed = [candidates.named("teacher", name, 32) for name in ("resnet18.a1_in1k", blind, sighted)]
    monkeypatch.setattr(candidates, "teachers", lambda *_: listed)
    monkeypatch.setenv("COLUMNS", "250")
    said = output(capsys, "init", images, "--student", sighted).splitlines()
    absent, weak, chosen = (next(row for row in said if row.startswith(each.name)) for each in listed)
    assert ("not available" in absent, "33.3" in weak, "100.0" in chosen, "chosen" in chosen) == (True,) * 4
    resolved = load_recipe(f"{images.name}.toml")
    assert resolved.teacher.options["model"] == resolved.student.options["model"] == sighted


def test_earlier_runs_can_be_pinned_and_a_wrong_name_is_refused(images, capsys):
    kdforge.run(supervised(images, student=custom("wide"), train={"epochs": 8}), out="first")
    assert 'no model "resnet81"' in output(capsys, "init", images, "--teacher", "resnet81", code=2)
    assert "can't download" in output(capsys, "init", images, "--student", "resnet18.a1_in1k", code=2)
    assert not list(Path().glob("*.toml"))
    output(capsys, "init", images, "--teacher", "first", "--student", "first")
    result = kdforge.run(f"{images.name}.toml", set={"train.epochs": 1, "train.lr": 1e-9, "train.backbone_lr": 1e-9})
    assert result.metrics["teacher.top1"] == result.metrics["student.top1"] == 1


def test_its_recipe_for_photographs_runs(tmp_path, capsys):
    for colour in ("red", "blue"):
        (tmp_path / "photos" / colour).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (300 + number, 240), colour).save(tmp_path / "photos" / colour / f"{number}.jpg")
    model = model_on_disk("model")
    output(capsys, "init", "photos", "--teacher", model, "--student", model)
    result = kdforge.run("photos.toml", set={"train.epochs": 2, "teacher.audition": 2})
    assert "withheld training samples" in result.record["audition"]["finding"]
    assert kdforge.load(result.folder).student.input_form.size == (192, 192)


def test_a_slower_teacher_gets_fewer_views_and_must_be_better_to_win():
    budget = Budget(3000, 64, {"device": "cpu", "precision": "bf16"})
    assert [budget.views(speed, 40) for speed in (1, 20, 1000)] == [2, 4, 10]
    fast, slow, slow_and_better = (
        budget.worth(kdforge.Screened(candidates.named("teacher", "any"), speed=speed, score=score), 30)
        for speed, score in ((80, 0.8), (20, 0.81), (20, 0.85))
    )
    assert slow < fast < slow_and_better
