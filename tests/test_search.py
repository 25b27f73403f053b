import json
import math
import os
import shutil
import signal
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kdforge
from helpers import custom, dataset, distance, job_of, output, recipe
from kdforge import Candidate
from kdforge.artifacts.folder import RunFolder
from kdforge.data.unseen import set_aside
from kdforge.engine.step import Step
from kdforge.runtime.errors import Interrupted
from kdforge.runtime.hardware import Hardware
from kdforge.workflows.searching import field, journal
from kdforge.workflows.searching.frontier import frontier
from kdforge.workflows.searching.offers import offers_for
from kdforge.workflows.searching.race import Race, Trial, course_of
from kdforge.workflows.searching.request import Request
from kdforge.workflows.searching.students import StudentTiming, Timed
from kdforge_plugins.vision.classify.task import Classification
from kdforge_plugins.vision.images.split import ImageSplit

PLUGIN = {"plugins": [str(Path(__file__).with_name("search_plugin.py"))]}
COMMAND = ["--set", f"plugins={json.dumps(PLUGIN['plugins'])}", "--out", "out"]


def read(path):
    return (tomllib if str(path).endswith("toml") else json).loads(Path(path).read_text())


def test_it_races_on_training_samples_and_leaves_a_run_that_its_recipe_repeats(images, capsys, monkeypatch):
    inputs, validated_early = ImageSplit.inputs, []

    def watched(split, rows, *rest):
        if "/val/" in split.sources[rows[0]].name:
            done = read("out/search.json")["done"] if Path("out/search.json").exists() else {}
            validated_early.append(not any(step.endswith("alone") for step in done))
        return inputs(split, rows, *rest)

    monkeypatch.setattr(ImageSplit, "inputs", watched)
    models = [f"--student={name}" for name in ("blind", "plain", "wide", "resnet18.a1_in1k")]
    said = output(capsys, "search", images, *COMMAND, *models, "--teacher=blind", "--teacher=wide", "--threads=1")
    assert validated_early
    assert not any(validated_early)
    result, best = read("out/result.json"), read("out/best/recipe.toml")
    assert result["verdict"] in said
    assert "taught by wide" in result["verdict"]
    assert [(trial["round"], trial["training"]) for trial in result["trials"]] == [
        *[(1, "odds")] * 3,
        *[(2, "odds")] * 2,
        (2, "features and class odds"),
        (2, "class odds"),
        (2, "the labels alone"),
    ]
    ranked = sorted(result["trials"][:3], key=lambda trial: -trial["score"])
    assert [trial["student"] for trial in result["trials"][3:5]] == [trial["student"] for trial in ranked[:2]]
    assert result["trials"][-1]["steps"] in [trial["steps"] for trial in result["trials"][3:5]]
    assert ("tuning" in best, best["teacher"]["factory"], best["export"]["threads"]) == (False, "wide", 1)
    assert read("out/best/result.json")["samples"] == {"train": 60, "labelled": 48, "val": 23}
    assert result["file"]["score"] == pytest.approx(result["metrics"]["student.top1"])
    assert result["file"]["score"] > 0.9
    assert len(kdforge.load(Path("out", result["file"]["path"])).predict(images / "val")) == 23
    page = Path("out/report.html").read_text()
    assert all(text in page for text in ("frontier", "resnet18.a1_in1k</td><td></td><td></td><td></td><td>skipped"))
    assert str(images) not in page

    assert result["verdict"] in output(capsys, "resume", "out")
    assert "the run began with" in output(capsys, "search", images, *COMMAND, "--latency=5", code=2)
    assert "Give its winner" in output(capsys, "eval", "out", code=2)
    del best["export"]
    assert distance(kdforge.run(best).folder, "out/best") == 0


def test_ctrl_c_leaves_the_best_so_far_and_the_search_continues(images, monkeypatch):
    data, call, steps = shutil.copytree(images, "data"), Step.__call__, []

    def stopping(*arguments):
        if Path("out/unfinished/best").exists():
            steps.append(None)
            if len(steps) == 5:
                os.kill(os.getpid(), signal.SIGINT)
        return call(*arguments)

    monkeypatch.setattr(Step, "__call__", stopping)
    with pytest.raises(Interrupted, match="kdforge resume out"):
        kdforge.search(data, teacher="wide", student="plain", set=PLUGIN, out="out")
    assert "tuning" in read("out/best/recipe.toml")
    assert kdforge.load("out/best/exports/student.onnx").classes == ["blue", "green", "red"]
    assert "The search was stopped" in Path("out/report.html").read_text()
    before = read("out/search.json")

    result = kdforge.resume("out", data=Path(data).rename("moved"))
    assert read("out/search.json")["done"] == before["done"]
    assert len(steps) == read("out/best/result.json")["steps"] == 48
    assert result.record["seconds"] > before["spent"]
    assert not Path("out/unfinished").exists()


def test_what_cannot_be_met_is_refused_and_leaves_nothing(images, capsys, monkeypatch):
    def refusal(*arguments, data=images):
        return output(capsys, "search", data, *COMMAND, *arguments, code=2)

    said = refusal("--student=sized", "--latency=0.0001")
    assert "The nearest is sized, 32 px, at 0." in said
    assert "should be greater than 0" in refusal("--minutes=0")
    assert "is for the search to choose" in refusal("--set=train.epochs=3")
    assert "no such key" in refusal("--set=augment.flop=false")
    assert "labelled training samples" in refusal(data=images / "train/unlabelled")
    assert 'no model "resnet81"' in refusal("--student=plain", "--teacher=resnet81")
    assert "--minutes: is too few" in refusal("--student=plain", "--minutes=0.001")
    assert "name the data" in output(capsys, "search", code=2)
    assert not Path("out").exists()


def test_with_no_time_for_a_teacher_the_student_trains_alone_and_in_int8_if_it_must(images, monkeypatch):
    monkeypatch.setattr(field, "_TEACHER_SHARE", 0)
    monkeypatch.setattr(Request, "excess", lambda self, latency, size: (0, 0))
    monkeypatch.setattr(StudentTiming, "_fits", lambda self, ladder: [self._timed(ladder[0], int8=True)])
    result = kdforge.search(images, teacher="wide", student="plain", int8=True, set=PLUGIN).record
    assert "trained alone" in result["verdict"]
    assert (result["gain"], result["file"]["path"]) == (None, "best/exports/student.int8.onnx")
    assert result["file"]["score"] > 0.9


def test_a_teacher_whose_outputs_are_stored_needs_no_time(images, monkeypatch):
    kdforge.run(recipe(images, teacher=custom("wide"), loss={"hkd": {}}))
    monkeypatch.setattr(field, "_TEACHER_SHARE", 0)
    monkeypatch.setattr(Race, "run", lambda race: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(Interrupted):
        kdforge.search(images, teacher=["blind", "wide"], student="plain", set=PLUGIN, out="out")
    assert [row["remark"] for row in read("out/search.json")["done"]["field"]["teachers"]] == ["too slow here", ""]


def test_teachers_that_there_is_no_time_to_load_are_named(images):
    teachers = [Candidate("teacher", name, custom(name)) for name in ("absent", "wide", "plain")]
    with kdforge.Screen.open(Classification(), dataset(images), teachers, "fp32", kdforge.Console()) as screen:
        rows = screen.teachers(teachers, None, lambda row: False, seconds=1, loading_seconds=0)
    assert [(row.remark, row.score) for row in rows] == [("not available", None), ("", 1), ("no time to try it", None)]


def test_the_time_before_a_kill_is_on_disk(monkeypatch):
    monkeypatch.setattr(journal, "_SECONDS_BETWEEN_SAVES", 0.01)
    folder = RunFolder(Path(), Hardware())
    first = journal.Journal(folder, Request(), {}, {}, time.monotonic())
    first.once("step", int, lambda: 1)
    with first.keeping_time():
        first._started -= 600
        assert any(time.sleep(0.01) or read("search.json")["spent"] > 600 for _ in range(3000))
        second = journal.Journal(folder, Request(minutes=20), {}, {}, time.monotonic())
    assert (second.left < 600, second.once("step", int, lambda: 2)) == (True, 1)


def test_names_pin_or_extend_the_candidates(images):
    context = kdforge.CandidateContext("classification", dataset(images), {"device": "cpu", "precision": "fp32"})
    registry = kdforge.registry.registry.Registry(map(Path, PLUGIN["plugins"]))

    def students(*names):
        offers = offers_for(Request(student=names), Classification(), context, registry)
        return list(dict.fromkeys(each.name for each in offers.students))

    assert students()[:5] == ["blind", "plain", "wide", "sized", "mobilenetv4_conv_small.e2400_r224_in1k"]
    assert students("wide", "resnet50") == ["wide", "resnet50"]
    assert students("+resnet50") == ["resnet50", *students()]


class Bench(StudentTiming):
    """Files whose latency is a straight line in their work, and half of that in int8."""

    def _timed(self, candidate, int8):
        latency = (0.2 + candidate.work / 10_000) / (1 + int8)
        self.timed.append(Timed(candidate, int8, latency, 1, 0, float(latency <= self.request.latency)))
        return self.timed[-1]


@given(st.floats(0.31, 6))
def test_the_largest_variant_that_fits_is_found_in_a_few_exports(limit):
    sides = range(32, 225, 16)
    timing = Bench(Request(latency=limit, int8=True), None, None, None)
    entrants = timing.entrants([Candidate("student", "net", {}, "", side**2) for side in sides], lambda: False)
    largest = [max(side**2 for side in sides if 0.2 + side**2 / 10_000 <= most) for most in (limit, 2 * limit)]
    assert [each.student.work for each in entrants] == list(dict.fromkeys(largest))
    assert sum(not each.int8 for each in timing.timed) <= 5


@given(st.integers(1, 6), st.integers(1, 3), st.floats(50, 5000), st.floats(1, 12))
def test_a_race_halves_its_students_and_takes_the_time_that_it_is_given(entrants, methods, seconds, overhead):
    rounds, tried = course_of(entrants, methods, seconds, overhead)
    counts = [count for count, _ in rounds]
    assert counts[1:] == [math.ceil(count / 2) for count in counts[:-1]]
    assert counts[-1] <= 2
    training = sum(count * each for count, each in rounds) + tried * rounds[-1][1]
    assert training + overhead * (sum(counts) + tried) == pytest.approx(seconds)
    assert training >= seconds / 2 - 1e-6


def trial(right, method="usual", is_taught=True, latency=1.0):
    scores = (1.0 * (np.arange(1000) < right)).tolist()
    entrant = Timed(Candidate("student", "net", {}), False, latency, 1, 0, 1)
    return Trial(entrant, Candidate("method", method, {}), is_taught, 1, 10, "", scores, right / 1000, 0, 0)


@pytest.mark.parametrize(
    ("teacher", "usual", "other", "alone", "winner"),
    [
        (900, 800, 801, 801, "usual"),
        (900, 800, 850, 801, "other"),
        (900, 800, 801, 850, "the labels alone"),
        (700, 801, 801, 800, "the labels alone"),
        (700, 850, 801, 800, "usual"),
    ],
)
def test_a_challenger_must_be_measurably_ahead_unless_the_teacher_is_weak(teacher, usual, other, alone, winner):
    race = Race(SimpleNamespace(task=Classification(), journal=None), SimpleNamespace(teacher=None))
    race.teacher_scores = trial(teacher).scores
    race.trials = [trial(usual), trial(other, "other"), trial(alone, is_taught=False)]
    assert race.leader().training == winner


def test_the_frontier_has_the_trials_that_no_quicker_one_beats():
    trials = [trial(right, latency=latency) for right, latency in ((700, 2), (600, 1), (650, 3), (800, 4), (500, 1))]
    assert [each.score for each in frontier(trials)] == [0.6, 0.7, 0.8]


def test_withheld_samples_reach_no_view_and_smaller_subsets_nest(images):
    def names(split):
        return {source.name for source in split.sources}

    job = job_of(recipe(images, tuning=0.25, augment={"cutmix": 1.0}, teacher=custom("wide")))
    train, val = job.data.train, job.data.val
    assert (len(train), len(val), val.augment, train.augment.cutmix) == (48, 12, None, 1)
    assert names(train) | names(val) == names(dataset(images).train)
    small, large = dataset(images), dataset(images)
    set_aside(small, 0.25, 20, kdforge.Console())
    set_aside(large, None, 50, kdforge.Console())
    assert names(small.train) < names(large.train) - names(val)
    assert (large.train.labelled.sum(), len(large.val)) == (48, 23)
