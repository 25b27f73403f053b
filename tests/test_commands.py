"""From a folder to predictions."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import kdforge
from helpers import custom, output, recipe, saved, supervised, write_folders
from kdforge.recipe.load import load_recipe


@pytest.fixture
def run(images):
    return str(kdforge.run(supervised(images, train={"epochs": 8}), out="run", quiet=True).folder)


def test_predict_gives_the_same_as_a_table_json_csv_and_python(run, images, capsys):
    file, folder = next(images.glob("val/red/*")), images / "val/blue"
    rows = json.loads(output(capsys, "predict", run, file, folder, "--json"))
    assert [(row["path"], row["label"]) for row in rows] == [
        (str(f), f.parent.name) for f in (file, *sorted(folder.iterdir()))
    ]
    assert kdforge.load(run).predict([file, folder]) == rows
    assert kdforge.load(f"{run}/student").predict(Image.open(file))[0]["confidence"] == pytest.approx(
        rows[0]["confidence"], abs=1e-5
    )
    assert output(capsys, "predict", run, file).splitlines()[2].split()[:2] == [str(file), "red"]
    output(capsys, "predict", run, file, folder, "--out", "rows.csv")
    assert list(csv.DictReader(Path("rows.csv").read_text().splitlines())) == [
        {k: str(v) for k, v in row.items()} for row in rows
    ]
    assert "already exists" in output(capsys, "predict", run, file, "--out", "rows.csv", code=2)


def test_names_stay_text(run, images, capsys):
    names = ["=1+1.png", "[red]x\x1b.png"]
    for name in names:
        shutil.copy(next(images.glob("val/red/*")), name)
    assert "[red]x\\x1b.png" in output(capsys, "predict", run, *names)
    output(capsys, "predict", run, *names, "--out", "rows.csv")
    assert Path("rows.csv").read_text().splitlines()[1].startswith("'=1+1.png,")


def test_predictions_saved_among_the_images_are_not_taken_for_labels(run, images, capsys):
    data = shutil.copytree(images, "data")
    output(capsys, "predict", run, data, "--out", "data/guesses.csv")
    assert load_recipe("coatnet_resnet_rkd", data).data.use == "folder"


def test_predict_names_what_is_wrong(run, images, capsys):
    Path("bad").mkdir()
    assert "holds no images" in output(capsys, "predict", run, "bad", code=2)
    for name in ("a.jpg", "b.png"):
        Path("bad", name).write_text("text")
    assert output(capsys, "predict", run, images, "bad", code=2).count("not a readable") == 2
    assert "does not exist" in output(capsys, "predict", run, "absent.png", code=2)
    assert "holds no run" in output(capsys, "predict", "bad", images, code=2)
    Path(run, "student/model.safetensors").write_bytes(b"cut")
    assert "can't load the student" in output(capsys, "predict", run, images, code=2)


def test_eval_repeats_the_runs_score_and_scores_other_data(images, tmp_path, capsys):
    result = kdforge.run(
        recipe(images / "train", train={"epochs": 1}), set=["data.seed=5", "data.holdout=0.3"], out="run"
    )
    own = json.loads(output(capsys, "eval", "run", "--json"))
    assert own["metrics"] == {name: value for name, value in result.metrics.items() if name.startswith("student.")}
    assert own["samples"]["val"] == result.record["samples"]["val"]

    only_red = write_folders(tmp_path / "test", {"red": 9}, seed=7)
    expected = sum(row["label"] == "red" for row in kdforge.load("run").predict(only_red)) / 9
    assert (
        json.loads(output(capsys, "eval", "run", "--data", only_red, "--json"))["metrics"]["student.top1"] == expected
    )
    assert "on 23 samples" in output(capsys, "eval", "run", "--data", images)
    assert "run lacks: pink" in output(
        capsys, "eval", "run", "--data", write_folders(tmp_path / "new", {"pink": 2}), code=2
    )


def test_fetch_builds_every_part_and_trains_nothing(images, capsys):
    assert "on this machine" in output(capsys, "fetch", saved(recipe(images)))
    assert not Path("runs").exists()
    tables = recipe(images, teacher={"use": "timm", "model": "hf-hub:nobody/nothing"}, student=custom("plain"))
    assert "teacher.model: can't download" in output(capsys, "fetch", saved(tables), code=2)
