"""Run folders from each released format open whole. Never write these fixtures again: add one for a new format."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import kdforge
from helpers import output, supervised, weights, write_noise
from kdforge.artifacts.origin import read_origin
from kdforge.cli import main

FORMATS = sorted(Path(__file__).with_name("formats").iterdir())


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_finished_run_predicts_and_scores_as_it_did(folder, capsys):
    expected = json.loads((folder / "predictions.json").read_text())
    rows = kdforge.load(folder / "finished").predict([Image.new("RGB", (20, 20), colour) for colour in expected])
    assert [[row["label"], pytest.approx(row["confidence"], abs=1e-3)] for row in rows] == list(expected.values())
    assert main(["eval", str(folder / "finished"), "--json"]) == 0
    recorded = json.loads((folder / "finished/result.json").read_text())["metrics"]
    assert json.loads(capsys.readouterr().out)["metrics"] == pytest.approx(recorded, abs=0.03)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stopped_run_continues_to_the_same_end(folder):
    kdforge.resume(shutil.copytree(folder / "stopped", "run"))
    ours, theirs = weights("run"), weights(folder / "finished")
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 1e-3


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_run_keeps_the_holdout_that_it_began_with(folder, capsys):
    data, recorded = write_noise("data"), json.loads((folder / "held_out/result.json").read_text())
    resumed = kdforge.resume(shutil.copytree(folder / "held_out_stopped", "run"), data=data)
    assert resumed.metrics == pytest.approx(recorded["metrics"], abs=0.03)
    for run, arguments in ((folder / "held_out", ["--data", data]), ("run", [])):
        scored = json.loads(output(capsys, "eval", run, *arguments, "--json"))
        assert scored["samples"]["val"] == recorded["samples"]["val"]
        assert scored["metrics"] == pytest.approx(recorded["metrics"], abs=0.03)
    finished = shutil.copytree(folder / "held_out", "finished")
    assert kdforge.export(finished, data=data).exists()
    more = supervised(data, student={"use": "run", "path": "finished"}, data={"path": "data", "holdout": 0.25})
    assert kdforge.run(more, out="more").record["samples"]["val"] == 12
    first, second = (set(read_origin(Path(run, "student")).trained.exact) for run in ("run", "more"))
    assert first == second


def test_format_1_is_not_scored_once_its_data_has_changed(capsys):
    data, run = write_noise("data"), shutil.copytree(FORMATS[0] / "held_out", "run")
    Path("data/a/0.bmp").unlink()
    for command in ("eval", "calibrate"):
        assert "can't tell which" in output(capsys, command, run, "--data", data, code=2)
    with pytest.raises(kdforge.UserError, match="can't tell which"):
        kdforge.run(supervised(data, student={"use": "run", "path": "run"}))
