"""No score counts what a model trained on. The labels here are random, so a student can only remember them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import kdforge
from helpers import custom, dataset, log, output, supervised, write_noise
from kdforge import SampleHashes, UserError
from kdforge.recipe.load import load_recipe
from kdforge_plugins.tables.rows import Row
from kdforge_plugins.tables.splitting import clusters_of, held_out
from kdforge_plugins.vision.images.likeness import likeness, sample_hashes

CLASSES, EACH, HELD = "abcd", 30, 48
NOT_MUCH_ABOVE_CHANCE = 0.5


def blotches(path, seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(coarse).resize((48, 48), Image.Resampling.BICUBIC).save(path)


def write(root, each=EACH, seed=0):
    for label, name in enumerate(CLASSES):
        for number in range(each):
            blotches(Path(root, name, f"{number}.png"), (seed, label, number))
    return Path(root)


def tables(data, epochs=1, **changes):
    changes = {"student": custom("flat", 8), "augment": {"crop": "none", "flip": False}} | changes
    settings = {"epochs": epochs, "eval_every": epochs, "lr": 2e-2} | changes.pop("train", {})
    return supervised(data, data={"use": "folder", "path": str(data), "holdout": 0.4}, train=settings, **changes)


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    root = tmp_path_factory.mktemp("memorised")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KDFORGE_CACHE", str(root / "cache"))
        return kdforge.run(tables(write(root / "data"), 40), out=root / "run", quiet=True).folder


@pytest.fixture
def run(memorised):
    """A copy of the run, whose data is a copy in `data`."""
    shutil.copytree(memorised.with_name("data"), "data")
    record = Path(shutil.copytree(memorised, "run"), "run.json")
    record.write_text(record.read_text().replace(str(memorised.with_name("data")), str(Path("data").absolute())))
    return Path("run")


def scored(capsys, *arguments):
    result = json.loads(output(capsys, "eval", *arguments, "--json"))
    return result | {"top1": result["metrics"]["student.top1"], "count": result["samples"]["val"]}


def re_encode(file, random):
    image, side = Image.open(file).convert("RGB"), int(random.choice([32, 48, 100]))
    other = file.with_name(f"{random.integers(10**9)}.{random.choice(['jpg', 'webp', 'bmp'])}")
    image.resize((side, side), Image.Resampling.LANCZOS).save(other, quality=int(random.integers(75, 96)))


def disturb(root, random):
    """Adds, removes, copies, re-encodes and renames files."""
    odds = random.dirichlet(np.full(6, 0.5))
    for file in sorted(root.glob("*/*")):
        act = random.choice(["keep", "add", "remove", "copy", "re-encode", "both"], p=odds)
        if act == "add":
            blotches(file.with_name(f"new-{file.name}"), random.integers(10**9))
        if act == "copy":
            shutil.copy(file, file.with_name(f"copy-{file.name}"))
        if act in ("re-encode", "both"):
            re_encode(file, random)
        if act == "re-encode" or (act == "remove" and random.random() < 0.5):
            file.unlink()


@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_to_the_files_no_command_scores_much_above_chance(run, capsys, seed):
    disturb(Path("data"), np.random.default_rng(seed))
    scores = [scored(capsys, run)["top1"]]
    Path("data").rename("moved")
    scores.append(scored(capsys, run, "--data", "moved")["top1"])
    kdforge.calibrate(run, data="moved")
    scores.append(json.loads((run / "result.json").read_text())["metrics"]["student.top1"])
    more = tables("moved", student={"use": "run", "path": "run"}, train={"lr": 1e-5})
    scores.append(kdforge.run(more, set={"data.seed": seed}, out="more").metrics["student.top1"])
    scores.append(scored(capsys, "more", "--data", "moved")["top1"])
    if seed == 0:
        file = kdforge.export(run, data="moved", out="file.onnx")
        scores.append(json.loads((run / "exports.json").read_text())["files"]["file.onnx"]["score"])
        scores.append(scored(capsys, file, "--data", "moved")["top1"])
    assert max(scores) < NOT_MUCH_ABOVE_CHANCE


def test_eval_says_what_it_left_out_and_what_it_counted(run, capsys):
    own, other, every = (scored(capsys, run, *more) for more in ([], ["--data", "data"], ["--split", "all"]))
    assert (own["split"], own["count"], own["left_out"]) == ("holdout", HELD, {})
    assert (other["top1"], other["count"], other["left_out"]) == (own["top1"], HELD, {"trained_on": 120 - HELD})
    assert (every["count"], every["findings"]) == (
        120,
        ["The student trained on 72 of these samples, which flatters it."],
    )
    assert scored(capsys, run, "--split", "train")["top1"] > 0.9
    assert "72 samples of the train split. The student trained on 72" in output(capsys, "eval", run, "--split", "train")
    assert "has no test split" in output(capsys, "eval", run, "--split", "test", code=2)


def test_data_that_was_all_trained_on_is_refused_but_still_exports(run, capsys):
    for source in dataset("data", holdout=0.4).val.sources:
        Path(source.name).unlink()
    assert "trained on every sample" in output(capsys, "eval", run, "--data", "data", code=2)
    kdforge.export(run, data="data", out="file.onnx")
    assert json.loads((run / "exports.json").read_text())["files"]["file.onnx"]["score"] is None
    output(capsys, "cache", "clear")
    assert "can't tell which" in output(capsys, "eval", "file.onnx", "--data", "data", code=2)
    assert "may have trained" in output(capsys, "eval", "file.onnx", "--data", "data", "--split", "all")


def test_eval_with_the_runs_own_folder_takes_its_test_split(capsys):
    write("data/train", 10), write("data/test", 3, seed=1)
    kdforge.run(tables("data"), out="run")
    assert [scored(capsys, "run", *more)["count"] for more in ([], ["--data", "data"], ["--split", "test"])] == [
        16,
        12,
        12,
    ]


@pytest.mark.parametrize("role", ["teacher", "weights"])
def test_a_run_inherits_what_its_models_trained_on(run, role):
    write("given/train", 5, seed=1), shutil.copytree("data", "given/val")
    models = {
        "teacher": {"teacher": {"use": "run", "path": "run", "allow_chance": True}, "loss": {"hkd": {}}},
        "weights": {"student": custom("flat", 8, weights="run/student/model.safetensors")},
    }[role]
    result = kdforge.run(tables("given", **models)).record
    assert (result["samples"]["val"], result["left_out"]) == (HELD, {"trained_on": 120 - HELD})
    assert max(filter(None, result["scores"].values())) < NOT_MUCH_ABOVE_CHANCE


def test_a_baseline_has_the_holdout_of_a_recipe_whose_teacher_is_an_earlier_run(run):
    recipe = tables("data", teacher={"use": "run", "path": "run", "allow_chance": True}, loss={"hkd": {}})
    folder = kdforge.compare(recipe, seeds=1, set={"data.seed": 5}).folder
    records = [json.loads(file.read_text())["contents"] for file in folder.glob("*/*/run.json")]
    assert len(records) > 2
    assert len({record["the validation images"] for record in records}) == 1


def test_copies_of_validation_images_leave_training_on_the_record():
    write("data/train", 10), write("data/val", 3, seed=1)
    shutil.copy("data/val/a/0.png", "data/train/a/same.png")
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", "an editor")
    Image.open("data/val/b/0.png").save("data/train/b/noted.png", pnginfo=notes)
    Image.open("data/val/c/0.png").resize((90, 90)).save("data/train/d/larger.jpg", quality=80)
    result = kdforge.run(tables("data", report=True))
    assert (result.record["samples"]["train"], result.record["left_out"]) == (40, {"copies": 3})
    assert "Training leaves out 3 images" in (result.folder / "report.html").read_text()
    assert dataset("data", near_copies=False).left_out == {"copies": 2}
    shutil.rmtree("data/train"), shutil.copytree("data/val", "data/train")
    with pytest.raises(UserError, match="all the training images have copies in validation"):
        dataset("data")


def test_a_holdout_keeps_near_copies_together():
    for file in list(write("data", 10).glob("*/*")):
        Image.open(file).save(file.with_suffix(".jpg"), quality=80)
    data = dataset("data", holdout=0.4)
    train, val = ({Path(source.name).with_suffix("") for source in split.sources} for split in (data.train, data.val))
    assert (len(val), train & val) == (16, set())


def test_pictures_that_are_all_alike_are_no_copies():
    """As from a fixed camera, or flat colours."""
    random = np.random.default_rng(0)
    blotches("scene.png", 0)
    scene = np.asarray(Image.open("scene.png"))
    shots = [Image.fromarray((scene + random.normal(0, 1, scene.shape)).clip(0, 255).astype("u1")) for _ in range(60)]
    flat = [Image.new("RGB", (9, 9), (200 + number, 0, 0)) for number in range(5)]
    assert len(set(sample_hashes([likeness([image]) for image in shots + flat], True).clusters())) == 65


def rows_of(numbers, groups=None):
    return [Row(None, str(n % 3), group=groups and groups(n), likeness=n.to_bytes(8)) for n in numbers]


def validated(rows, seed=0):
    return {row.likeness for row in held_out(clusters_of(rows, [row.likeness for row in rows]), 0.2, seed)}


@given(st.sets(st.integers(0, 400), min_size=30, max_size=200), st.sets(st.integers(0, 400), max_size=4))
def test_a_changed_sample_moves_at_most_one_other_across_the_holdout(numbers, changed):
    kept = {number.to_bytes(8) for number in numbers - changed}
    before, after = validated(rows_of(numbers)), validated(rows_of(numbers ^ changed))
    assert len((before ^ after) & kept) <= len(changed)


@pytest.mark.parametrize("seed", range(10))
def test_every_class_that_groups_allow_is_validated(seed):
    rows = rows_of(range(120), lambda n: f"small {n % 30}" if n % 3 == 0 and n < 60 else f"large {n % 2}")
    assert {int.from_bytes(each) % 3 for each in validated(rows, seed)} == {0, 1, 2}


def test_classes_that_cannot_be_validated_are_named_with_the_scores():
    lines = (
        f"{f},{f.parent.name},{f.stem if f.parent.name == 'a' else f.parent.name}" for f in write(".", 8).glob("?/*")
    )
    Path("labels.csv").write_text("\n".join(["path,label,group", *lines]))
    (finding,) = dataset("labels.csv").findings
    assert "cover 1 of 4 classes" in finding
    assert finding.endswith("b, c, d.")


def test_select_chooses_on_withheld_training_samples():
    result = kdforge.run(tables(write("data"), 6, train={"select": "student.top1", "eval_every": 1}))
    chosen_on = [row["withheld.student.top1"] for row in log(result.folder) if "withheld.student.top1" in row]
    assert result.record["saved"] | {"by": ""} == {
        "choice": "best", "epoch": np.argmax(chosen_on) + 1, "by": "", "withheld": 7, "averaged": False
    }  # fmt: skip
    assert max(chosen_on) < 0.9  # so they weren't trained on
    assert result.record["samples"]["val"] == HELD


@given(st.sets(st.integers(0, 50)), st.sets(st.integers(0, 50)), st.sets(st.integers(0, 50)))
def test_a_union_of_records_holds_what_either_does(first, second, sought):
    first_hashes, second_hashes, hashes = (SampleHashes.of([n.to_bytes(8) for n in s]) for s in (first, second, sought))
    assert hashes.among(first_hashes | second_hashes).tolist() == [n in first | second for n in sought]


def test_a_holdout_takes_only_samples_that_no_model_trained_on():
    data = write_noise("data")
    first = dataset(data, holdout=0.25)
    tables = {"data": {"path": str(data), "holdout": 0.25, "seed": 1}, "student": custom("plain")}
    context = kdforge.DataContext(kdforge.Console(), trained=first.train.hashes)
    assert set(load_recipe(tables).data.build(context).val.hashes.exact) == set(first.val.hashes.exact)
