"""SelectOutputs recipes, and what a mistake in one says."""

import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kdforge
from helpers import custom, recipe, saved, supervised, write_folders
from kdforge import UserError
from kdforge.cli import main
from kdforge.recipe.load import load_recipe
from kdforge.recipe.schema import Ramp


def test_all_mistakes_come_at_once_with_file_key_and_fix(images, capsys):
    tables = recipe(
        "nowhere",
        sead=1,
        augment={"veiws": 2},
        teacher={"use": "coatnet", "model": "coatnet_nano_rw_244"},
        student={"use": "resnet", "size": "big"},
        train={"epochs": -1, "lr": "0.1", "optimiser": "sgd"},
        loss={"rkd_angel": {}, "hkd": {"temperature": -1}, "gram": {"features": ["stage7"]}},
    )
    assert main(["run", saved(tables, "run.toml")]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert 'run.toml: loss.rkd_angel: no such loss. Did you mean "rkd_angle"?' in lines
    assert 'run.toml: augment.veiws: no such key. Did you mean "views"?' in lines
    assert 'run.toml: train.lr: should be a valid number, not "0.1".' in lines
    assert sorted(line.split(": ")[1] for line in lines) == [
        "augment.veiws",
        "data.path",
        "loss.gram.features.0",
        "loss.hkd.temperature",
        "loss.rkd_angel",
        "sead",
        "student.size",
        "teacher.model",
        "train.epochs",
        "train.lr",
        "train.optimiser",
    ]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, r"loss\.hkd: reads the teacher's logits, but the recipe has no \[teacher\]"),
        ({"loss": None}, "loss: name at least one loss"),
        ({"loss": {"ce": 1}}, r"loss\.ce: should be inside a table"),
        ({"student": None}, r"student\.use: should name a student"),
        ({"student": "resnet"}, r"student: should be a table"),
        ({"student": {"use": "resnet"}}, r"student\.model: can't download .* local weights"),
        ({"student": {"use": "resnet", "model": "resnet18.a9"}}, r'timm has no weights "resnet18\.a9"'),
        ({"student": {"use": "resnet", "model": "vit_tiny_patch16_224"}}, 'use = "timm"'),
        ({"teacher": {"use": "coatnet", "model": "coatnet_0_224"}}, "no published weights"),
        ({"teacher": {"use": "coatnet", "pretrained": False, "size": 100}}, r"teacher\.size: .* can't take"),
        ({"teacher": custom("Tutorial", adapt="none")}, "has 10 classes, and the data has 3.*probe"),
        ({"loss": {"gram": {"features": ["blocks.9"]}}}, 'the student has no "blocks.9". Name one of stage1'),
        ({"loss": {"temporal_relation": {}}}, "single images have no time"),
        ({"loss": {"hkd": {"temperature": {"start": 4, "end": 0}}}}, r"hkd\.temperature: should be greater than 0"),
        ({"loss": {"ce": {"weight": {"start": 0}}}}, r"ce\.weight\.end: is required"),
        ({"loss": {"ce": {"weight": {"start": 0, "end": 1, "epochs": [3, 1]}}}}, "in that order"),
        ({"loss": {"ce": {"weight": -1}}}, r"ce\.weight: should be greater than or equal to 0"),
        ({"train": {"epochs": True}}, "valid integer, not true"),
        ({"train": {"lr": float("nan")}}, "finite"),
        ({"train": {"schedule": "step"}}, "milestones"),
        ({"train": {"patience": 2}}, "needs `select`"),
        ({"train": {"select": "student.top2"}}, 'Did you mean "student.top'),
        ({"train": {"freeze": ["nothing"]}}, 'no module "nothing"'),
        ({"stage": {"epochs": 1}}, "double brackets"),
        ({"stage": [{}, {"precision": "bf16"}]}, "same in every stage"),
        ({"plugins": ["absent.py"]}, "plugins: .* does not exist"),
    ],
)
def test_a_mistake_is_named_before_any_work(images, changes, message):
    with pytest.raises(UserError, match=message):
        kdforge.run(recipe(images, **changes), out="out")
    assert not Path("out").exists()
    assert not list(Path("cache").rglob("*.bin"))


def test_dkd_is_refused_for_two_classes(tmp_path):
    with pytest.raises(UserError, match=r"loss\.dkd: needs three classes"):
        kdforge.run(recipe(write_folders(tmp_path / "two", {"red": 9, "blue": 9}), loss={"dkd": {}}))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"[data", "not valid TOML"), ("seed = 1".encode("utf-16"), "UTF-8"), (b'a = "C:\\Users"', "single quotes")],
)
def test_unreadable_text(content, message):
    Path("bad.toml").write_bytes(content)
    with pytest.raises(UserError, match=rf"bad\.toml: .*{message}"):
        load_recipe("bad.toml")


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(images):
    text = Path(saved(recipe(images))).read_bytes()
    Path("windows.toml").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert load_recipe("windows.toml").to_table() == load_recipe("recipe.toml").to_table()


def test_set_takes_toml_values_and_bare_words(images):
    settings = ["train.epochs=7", "train.optimizer=sgd", "student.size=[32, 64]", "loss.ce.weight={start=0, end=2}"]
    resolved = load_recipe(saved(recipe(images)), overrides=settings)
    (stage,) = resolved.stages
    assert (stage.train.epochs, stage.train.optimizer, resolved.student.options["size"]) == (7, "sgd", (32, 64))
    assert stage.terms[0].weight == Ramp(start=0, end=2)
    for setting in ("train.epochs", "train.epochs.x=1"):
        with pytest.raises(UserError, match="--set"):
            load_recipe("recipe.toml", overrides=[setting])


def test_paths_are_relative_to_where_they_were_written(tmp_path):
    for folder in ("project/pets", "pets"):
        Path(folder).mkdir(parents=True)
    name = saved(supervised("pets"), "project/run.toml")
    assert load_recipe(name).data.options["path"] == tmp_path / "project/pets"
    assert load_recipe(name, data="pets").data.options["path"] == tmp_path / "pets"
    assert load_recipe(name, overrides=["data.path=pets"]).data.options["path"] == tmp_path / "pets"


def test_shipped_recipes_are_found_by_name_unless_a_file_has_it(images):
    for name in ("coatnet_resnet_rkd", "recipes/coatnet_resnet_rkd.toml"):
        assert load_recipe(name).data.use == "sample"
    assert load_recipe("coatnet_resnet_rkd", images, ["data.seed=3"]).data.use == "folder"
    assert load_recipe(saved(recipe(images), "coatnet_resnet_rkd.toml")).data.use == "folder"
    with pytest.raises(UserError, match='Did you mean "coatnet_resnet_rkd"'):
        load_recipe("coatnet_resnet_rk")


def test_default_weights_follow_the_options(images):
    losses = {"hkd": {"standardize": True}, "rkd_angle": {}}
    weights = [term.weight for term in load_recipe(recipe(images, loss=losses)).stages[0].terms]
    assert weights == [9, "auto"]


def test_the_resolved_recipe_resolves_to_itself(images):
    ramped = {"hkd": {"temperature": {"start": 4, "end": 1}}, "gram": {"features": [["stage3", "stage2"]]}}
    teacher = {"use": "ensemble", "members": [custom("wide"), custom("plain")]}
    table = load_recipe(recipe(images, teacher=teacher, stage=[{"epochs": 1}, {"loss": ramped}])).to_table()
    assert load_recipe(saved(table)).to_table() == table == tomllib.loads(Path("recipe.toml").read_text())


@given(st.floats(0, 50), st.floats(0, 50), st.integers(0, 5), st.integers(0, 5), st.floats(0, 12))
def test_a_ramp_stays_between_its_ends(start, end, first, length, epoch):
    ramp = Ramp(start=start, end=end, epochs=(first, first + length))
    assert min(start, end) - 1e-9 <= ramp.at(epoch, 12) <= max(start, end) + 1e-9
    assert (ramp.at(first - 0.5, 12), ramp.at(first + length, 12)) == (start, end)
