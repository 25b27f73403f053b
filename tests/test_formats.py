"""Run folders from each released format open whole. Never write these fixtures again: add one for a new format."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import kdforge
from helpers import weights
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
