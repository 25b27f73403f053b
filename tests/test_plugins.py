"""Plugins from packages and from files."""

import json
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kdforge
from helpers import ROOT, distance, log, recipe, supervised, weights
from kdforge import UserError
from kdforge.cli import main
from kdforge.engine.checkpoints import Checkpoints
from kdforge.registry.registry import Registry
from kdforge.testing import check_loss


def plugin(body, hook="losses", name="mine.py"):
    hooked = f"@kdforge.hookimpl\ndef kdforge_{hook}():\n    return {{'mine': mine}}\n"
    Path(name).write_text(f"import torch, kdforge\n{body}\n{hooked}")
    return [name]


def install(tmp_path, monkeypatch, package, source):
    """As little as Python needs to find a package's entry point."""
    info = tmp_path / "site" / f"{package}-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[kdforge]\n{package} = {package}\n")
    (tmp_path / "site" / f"{package}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "site")


def test_the_example_installs_lists_and_trains(images, tmp_path, monkeypatch, capsys):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", "site", ROOT / "plugins/example"], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert main(["list-plugins", "--json"]) == 0
    listed = {row["name"] for row in json.loads(capsys.readouterr().out) if row["package"] == "kdforge-example"}
    assert listed == {"logit_mse", "projected_cosine"}
    for name in listed:
        check_loss(name)

    seen, save = [], Checkpoints.save

    def watching(self, position, tensors):
        seen.append({name: value.clone() for name, value in tensors["losses"].items()})
        save(self, position, tensors)

    monkeypatch.setattr(Checkpoints, "save", watching)
    losses = {"logit_mse": {"scale": 0.1}, "projected_cosine": {"hidden": 8}}
    result = kdforge.run(recipe(images, loss=losses, train={"weight_decay": 0}))
    assert len(seen[0]) == 4
    assert not any(torch.equal(seen[0][name], seen[1][name]) for name in seen[0])
    first, last = (row["loss.projected_cosine"] for row in log(result.folder) if "loss" in row)
    assert last < first
    assert not any("projection" in name for name in weights(result.folder))


@pytest.mark.parametrize("arguments", [["--help"], ["list-plugins"], ["run", "--help"], ["cache"]])
def test_listing_and_help_import_no_torch(arguments):
    code = f"import sys, kdforge.cli\ntry: kdforge.cli.main({arguments})\nfinally: print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("\nFalse\n")


def test_every_public_name_loads():
    assert all(getattr(kdforge, name) for name in kdforge.__all__)


def test_the_core_knows_nothing_of_any_kind_of_sample():
    words = re.compile(r"\b(token|pixel|frame|image|video)(s|izer)?\b|\bPIL\b", re.IGNORECASE)
    lines = (line for file in (ROOT / "kdforge").rglob("*.py") for line in file.read_text().splitlines())
    assert not [line for line in lines if words.search(line)]


def follow_the_page_on_a_new_task():
    """Writes its files, and returns its commands."""
    page = (ROOT / "docs/new_task.md").read_text()
    Path("regression.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    Path("waves.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    make, *commands = map(shlex.split, re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[0].splitlines())
    exec(make[-1], {})
    return commands


def test_the_page_on_a_new_task_can_be_followed(capsys):
    for _, *arguments in follow_the_page_on_a_new_task():
        assert main(arguments) == 0
    assert "Lead closed" in capsys.readouterr().out
    assert kdforge.load("runs/waves").predict("0.5,0.25")[0]["value"] == pytest.approx(0.25 * math.sin(1.5), abs=0.1)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_serve_a_plugin_file_from_a_script_with_no_main_guard(method):
    follow_the_page_on_a_new_task()
    with Path("regression.py").open("a") as file:  # a form of its own, and something that plain pickle refuses
        file.write("class Form: ...\nMlp.input_form = Form()\nmake = Rows.__init__\n")
        file.write("Rows.__init__ = lambda self, table: make(self, table) or setattr(self, 'scale', lambda x: x)\n")
    Path("script.py").write_text(
        f"import multiprocessing, kdforge\nprint('started')\nmultiprocessing.set_start_method('{method}')\n"
        "kdforge.run('waves.toml', set=['train.workers=1', 'report=false'], out='workers', quiet=True)"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    assert distance("workers", kdforge.run("waves.toml", set="report=false").folder) == 0


def test_a_split_that_no_worker_can_take_is_refused():
    follow_the_page_on_a_new_task()
    source = Path("regression.py")
    source.write_text(source.read_text().replace("self.labelled =", "self.lines = (n for n in ()); self.labelled ="))
    with pytest.raises(UserError, match=r"train\.workers: the data set can't be sent to a worker.*generator"):
        kdforge.run("waves.toml", set="train.workers=1")


def test_one_parts_options_are_listed(capsys):
    assert main(["list-plugins", "--json", "rkd_angle"]) == 0
    (part,) = json.loads(capsys.readouterr().out)
    assert {option["name"]: option["default"] for option in part["options"]} == {
        "weight": "auto",
        "form": "huber",
        "temperature": 0.08,
    }
    assert main(["list-plugins", "rkd_angel"]) == 2


def test_a_broken_plugin_stops_only_recipes_that_use_it(images, tmp_path, monkeypatch, capsys):
    install(tmp_path, monkeypatch, "brittle", "import absent_library")
    assert main(["list-plugins"]) == 0
    assert "brittle failed to load (ModuleNotFoundError" in capsys.readouterr().err
    assert kdforge.run(supervised(images)).metrics
    with pytest.raises(UserError, match=r"loss\.its_loss: no such loss.*brittle failed to load"):
        kdforge.run(recipe(images, loss={"its_loss": {}}))


def test_two_plugins_that_claim_a_name_are_both_named(images, tmp_path, monkeypatch, capsys):
    install(
        tmp_path, monkeypatch, "rival", "import kdforge\n@kdforge.hookimpl\ndef kdforge_losses(): return {'hkd': abs}"
    )
    with pytest.raises(UserError, match=r"claimed by both (rival and kdforge|kdforge and rival)"):
        kdforge.run(recipe(images))
    assert main(["list-plugins"]) == 2
    assert "claimed by both" in capsys.readouterr().err


def test_a_recipes_own_loss_replaces_a_built_in_one_of_its_name():
    Path("mine.py").write_text("import kdforge\nkdforge_losses = kdforge.hookimpl(lambda: {'mse': abs})")
    assert Registry([Path("mine.py")]).find("loss", "mse").load() is abs
    assert Registry().find("loss", "mse").package == "kdforge"


def test_a_misspelt_hook_is_reported(images):
    with pytest.raises(UserError, match=r"mine\.py failed to load.*kdforge_loss"):
        kdforge.run(recipe(images, plugins=plugin("mine = abs", hook="loss")))


def test_a_loss_in_a_file_has_validated_options_and_ramps(images):
    files = plugin(
        "def mine(student, teacher, targets, *, scale: float = 1.0): return 0 * student.logits.sum() + scale"
    )
    ramp = {"scale": {"start": 0, "end": 8, "epochs": [1, 2]}, "weight": {"start": 1, "end": 3, "epochs": [2, 2]}}
    result = kdforge.run(recipe(images, plugins=files, loss={"mine": ramp}, train={"epochs": 3, "log_every": 1}))
    rows = [row for row in log(result.folder) if "loss" in row]
    assert [row["loss.mine"] for row in rows] == [0] * 4 + [0, 2, 4, 6] + [8] * 4
    assert [row["loss"] for row in rows[7:9]] == [6, 24]
    with pytest.raises(UserError, match=r"loss\.mine\.scale: should be a valid number"):
        kdforge.run(recipe(images, plugins=files, loss={"mine": {"scale": "two"}}))


def test_reading_an_output_that_the_dry_run_did_not_see_needs_a_declaration(images):
    body = "def mine(s, t, y): return s.logits.mean() + (t.features['stage4'].mean() if len(s.logits) > 8 else 0)"
    with pytest.raises(UserError, match=r'declare\(reads=\["teacher.features.stage4"\]\)'):
        kdforge.run(recipe(images, plugins=plugin(body), loss={"mine": {}}))
    declared = plugin(f"@kdforge.declare(reads=['teacher.features.stage4'])\n{body}")
    assert kdforge.run(recipe(images, plugins=declared, loss={"mine": {}})).metrics


def test_the_dry_run_leaves_no_trace(images):
    """Evaluators add passes to the dry run, and to the end of each epoch, that must change nothing."""
    from helpers import custom

    tables = recipe(images, student=custom("noisy"))
    assert distance(kdforge.run(tables).folder, kdforge.run(tables | {"evaluator": {}}).folder) == 0


def test_a_transform_is_applied_at_its_stage_and_replayed_on_load(images):
    body = "def mine(student, *, at: int): student.net[at] = torch.nn.Sequential(student.net[at], torch.nn.PReLU())"
    stages = [{}, {"transform": {"mine": {"at": 2}}}]
    result = kdforge.run(supervised(images, plugins=plugin(body, "transforms"), stage=stages))
    learned = weights(result.folder)["2.1.weight"]
    assert learned != 0.25
    assert kdforge.load(result.folder).student.net[2][1].weight.cpu() == learned
