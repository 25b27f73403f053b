"""Users' own Python: an edit is never missed, a saved student never changes, and nobody else's code runs unasked."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import kdforge
from helpers import command, output, recipe, saved, stop_at, supervised
from kdforge import UserError

NET = """
from torch import nn

import blocks.ops


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 8, 3, 2), nn.Linear(8, num_classes)

    def forward(self, x):
        return self.fc(self.conv(blocks.ops.prepare(x)).relu().mean((2, 3)))
"""
OPS = "def prepare(x):\n    from .settings import FACTOR\n\n    return x * FACTOR\n"
OWN = {"use": "custom", "file": "own/net.py", "factory": "Net", "size": 16}


def write_code(factor):
    """The number lies two imports away, one of them inside a function."""
    Path("own/blocks").mkdir(parents=True, exist_ok=True)
    for name, text in {"net": NET, "blocks/ops": OPS, "blocks/settings": f"FACTOR = {factor}\n"}.items():
        Path(f"own/{name}.py").write_text(text)


def test_an_edit_to_a_teachers_helper_is_not_replayed_over(images):
    scores = []
    for factor in (0, 1):
        write_code(factor)
        scores.append(kdforge.run(recipe(images, teacher=OWN | {"allow_chance": True})).metrics["teacher.top1"])
    assert scores[0] < 0.5 < 0.9 < scores[1]


@pytest.mark.parametrize("role", ["teacher", "student"])
def test_changed_code_is_refused_by_name_on_resume(images, role):
    write_code(1)
    tables = recipe(images, **{role: OWN})
    stop_at(2, tables)
    write_code(2)
    with pytest.raises(UserError, match=f"changed since the run began: the {role}'s code in blocks/settings.py"):
        kdforge.run(tables, out="out", resume=True)
    with pytest.raises(UserError, match="settings"):
        kdforge.resume("out")
    write_code(1)
    assert kdforge.resume("out").record["steps"] == 8


def test_an_installed_plugins_helper_counts_too(images, monkeypatch):
    package = Path("site-packages/my_losses")
    package.mkdir(parents=True)
    (package / "numbers.py").write_text("POWER = 2\n")
    (package / "loss.py").write_text(
        "from .numbers import POWER\ndef small(student, teacher, targets): return student.logits.pow(POWER).mean()"
    )
    (package / "__init__.py").write_text(
        "from kdforge import hookimpl\n@hookimpl\ndef kdforge_losses(): return {'small': 'my_losses.loss:small'}"
    )
    (about := package.with_name("my_losses-1.dist-info")).mkdir()
    (about / "METADATA").write_text("Name: my-losses\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[kdforge]\nmine = my_losses\n")
    monkeypatch.syspath_prepend(package.parent.absolute())
    stop_at(2, supervised(images, loss={"small": {}}))
    (package / "numbers.py").write_text("POWER = 4\n")
    with pytest.raises(UserError, match=r"the code in my_losses/numbers\.py"):
        kdforge.resume("out")
    for name in [name for name in sys.modules if name.startswith("my_losses")]:
        del sys.modules[name]


def test_replaced_student_weights_are_refused_and_get_their_own_baseline(images):
    import nets

    tables = recipe(images, train={"epochs": 1})
    tables["student"]["weights"] = "start.pt"
    torch.save(nets.plain(3).state_dict(), "start.pt")
    kdforge.compare(saved(tables, "a.toml"), seeds=1, out="both")
    torch.save(nets.plain(3).state_dict(), "start.pt")
    with pytest.raises(UserError, match="the student's weights"):
        kdforge.compare("a.toml", seeds=2, out="both")
    rows = kdforge.compare(saved(tables, "b.toml"), seeds=1, out="both").record["rows"]
    assert [row["name"] for row in rows if row["role"] != "teacher"] == ["baseline of a", "a", "baseline of b", "b"]


def test_a_saved_student_outlives_its_source(images):
    write_code(1)
    folder = kdforge.run(supervised(images, student=OWN)).folder
    before = kdforge.load(folder).predict(images / "val")
    write_code(-1)
    assert kdforge.load(folder).predict(images / "val") == before
    kdforge.run(supervised(images, student={"use": "run", "path": str(folder)}), out="second")
    shutil.rmtree("own"), shutil.rmtree(folder)
    assert len(json.loads(command("predict", "second", images / "val", "--json").stdout)) == len(before)


@pytest.fixture
def received(images):
    """A run whose recipe and student name a file that leaves a mark."""
    folder = kdforge.run(supervised(images), out="received").folder
    Path("received/net.py").write_text("from nets import plain\nopen('mark', 'w').close()\n")
    for name, model in (
        ("student/kdforge.json", lambda t: t["student"]),
        ("run.json", lambda t: t["recipe"]["student"]),
    ):
        table = json.loads((folder / name).read_text())
        model(table)["file"] = str(Path("received/net.py").absolute())
        (folder / name).write_text(json.dumps(table))
    (folder / "recipe.toml").unlink(), (folder / "result.json").unlink()
    return folder


@pytest.mark.parametrize("name", ["predict", "eval", "calibrate", "export", "resume"])
def test_someone_elses_code_runs_only_if_trusted(received, images, capsys, name):
    arguments = [name, received, *([images / "val"] if name == "predict" else [])]
    assert "received/net.py" in output(capsys, *arguments, code=2)
    assert not Path("mark").exists()
    if name in ("predict", "eval"):
        output(capsys, *arguments, "--trust-code")
        assert Path("mark").exists()
        output(capsys, *arguments, code=2)


def test_nor_as_an_earlier_run_or_as_a_folders_plugin(received, images):
    with pytest.raises(UserError, match="trust_code"):
        kdforge.run(supervised(images, student={"use": "run", "path": "received"}))
    record = json.loads((received / "run.json").read_text())
    record["recipe"]["plugins"] = [str(Path("received/net.py").absolute())]
    (received / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="trust_code"):
        kdforge.run(supervised(images), out=received, resume=True)
    assert not Path("mark").exists()
    kdforge.run(supervised(images, student={"use": "run", "path": "received", "trust_code": True}))


def test_a_folder_cannot_trust_itself(received):
    origin = Path(shutil.copytree(received / "student", "outer"), "kdforge.json")
    inner = {"use": "run", "path": "../received", "trust_code": True}
    origin.write_text(json.dumps(json.loads(origin.read_text()) | {"student": inner}))
    with pytest.raises(UserError, match="trust_code"):
        kdforge.load("outer")
    assert not Path("mark").exists()
