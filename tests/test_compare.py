import json
import math
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import kdforge
from helpers import custom, log, recipe, saved, weights, write_folders
from kdforge.cli import main
from kdforge.engine.scores import paired_difference
from kdforge.engine.step import Step
from kdforge.runtime.errors import Interrupted
from kdforge.workflows.baseline import best_factor
from kdforge.workflows.comparison.grid import grid
from kdforge.workflows.comparison.outcome import Baseline, Entry, Trial, verdict
from kdforge_plugins.vision.classify.task import Classification


def read(path):
    return (tomllib if str(path).endswith("toml") else json).loads(Path(path).read_text())


def test_the_baseline_is_fair_and_shared_and_the_table_is_what_the_runs_scored(images, capsys):
    tables = recipe(images, augment={"views": 1, "crop": "none"}, train={"epochs": 2, "warmup_epochs": 1}, report=True)
    first, second = saved(tables, "soft.toml"), saved(tables | {"loss": {"ce": {}, "dist": {}}}, "other.toml")
    assert main(["compare", first, second, "--seeds", "2", "--out", "out", "--set", "report=false"]) == 0
    result, printed = read("out/result.json"), capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in printed[2:-1]] == ["teacher", "baseline", "soft", "other"]
    assert printed[-1] == result["verdict"]
    teacher, baseline, soft, _ = result["rows"]
    runs = [read(f"out/soft/seed-{seed}/result.json") for seed in (0, 1)]
    assert soft["scores"] == pytest.approx([run["metrics"]["student.top1"] for run in runs])
    assert teacher["mean"] == pytest.approx(runs[0]["metrics"]["teacher.top1"])
    assert soft["difference"]["mean"] == pytest.approx(soft["mean"] - baseline["mean"])
    assert "relation.distance_correlation" in baseline["metrics"]

    tried = result["baselines"]["baseline"]["tried"]
    assert len(tried) >= 3
    assert baseline["scores"][0] == max(tried.values())
    alone = list(Path("out").glob("baseline-*/*"))
    assert len(alone) == len(tried) + 1
    for folder in alone:
        used = read(folder / "recipe.toml")
        assert read(folder / "result.json")["steps"] == runs[0]["steps"] == 8
        assert (used["augment"]["crop"], "views" in used["augment"], "teacher" in used) == ("resized", False, False)
        assert used["loss"] == {"ce": {"use": "ce", "label_smoothing": 0.1, "weight": 1}}
        assert used["train"]["warmup_epochs"] * 3 == pytest.approx(4)  # three steps an epoch, against four


def test_an_interrupted_comparison_continues_and_takes_more_seeds_but_no_change(images, monkeypatch):
    data = shutil.copytree(images, "data")
    tables, steps, step = recipe(data, train={"epochs": 1}), [], Step.__call__

    def counted(*arguments):
        steps.append(None)
        if len(steps) == 11:
            raise Interrupted
        return step(*arguments)

    monkeypatch.setattr(Step, "__call__", counted)
    with pytest.raises(Interrupted, match="kdforge resume runs/compare-recipe-"):
        kdforge.compare(tables, seeds=1)
    result = kdforge.compare(tables, seeds=1)
    (folder,) = Path("runs").iterdir()
    runs = len(list(folder.glob("*/*/result.json")))
    assert len(steps) < 4 * (runs + 1)
    whole = kdforge.compare(tables, seeds=1, out="whole")
    assert [row["scores"] for row in result.record["rows"]] == [row["scores"] for row in whole.record["rows"]]
    assert weights(folder / "recipe/seed-0")["0.weight"].equal(weights("whole/recipe/seed-0")["0.weight"])

    before = len(steps)
    assert kdforge.resume(folder).record["verdict"] == result.record["verdict"]
    assert len(kdforge.compare(tables, seeds=2).record["rows"][-1]["scores"]) == 2
    assert len(steps) == before + 2 * 4
    with pytest.raises(kdforge.UserError, match=r"train\.lr: the run began with"):
        kdforge.compare(tables, set=["train.lr=0.1"], out=folder)
    write_folders(Path(data, "train"), {"red": 17})
    with pytest.raises(kdforge.UserError, match="the training images"):
        kdforge.compare(tables, out=folder)


def test_what_cannot_be_compared_is_refused_before_any_run(images):
    with pytest.raises(kdforge.UserError, match="other samples"):
        kdforge.compare(recipe(images), recipe(images / "train"), out="out")
    with pytest.raises(kdforge.UserError, match="needs labels"):
        kdforge.compare(
            recipe(images / "train/unlabelled", loss={"rkd_angle": {}}, teacher=custom("backbone")), out="out"
        )
    with pytest.raises(kdforge.UserError, match="--seeds"):
        kdforge.compare(recipe(images), seeds=0, out="out")
    assert not Path("out").exists()


@given(st.floats(-3, 3), st.floats(-3, 6))
def test_the_rate_search_finds_a_peak_among_three_or_more_rates(peak, diverges_above):
    tried = {}

    def score(factor):
        tried[factor] = -math.inf if math.log2(factor) > diverges_above else -abs(math.log2(factor) - peak)
        return tried[factor]

    best = best_factor(score)
    assert tried[best] == max(tried.values())
    assert len(tried) == 5 or min(tried) < best < max(tried)


def test_with_one_seed_the_interval_is_the_paired_t_tests():
    ours, theirs = np.random.default_rng(0).random((2, 1, 40))
    difference = paired_difference(Classification(), ours, theirs)
    assert (difference.low, difference.high) == pytest.approx(
        tuple(stats.ttest_rel(ours[0], theirs[0]).confidence_interval())
    )


@pytest.mark.parametrize(("by_seed", "by_sample"), [(0, 0), (0.04, 0), (0, 0.3), (0.02, 0.3)])
def test_the_interval_covers_the_truth_whether_seeds_or_samples_vary(by_seed, by_sample):
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        gaps = random.normal(0, by_seed, (3, 1)) + random.normal(0, by_sample, 200) + random.normal(0, 0.3, (3, 200))
        difference = paired_difference(Classification(), gaps + 0.1, [np.zeros(200)])
        covered += difference.low < 0.1 < difference.high
    assert 910 < covered < 990


@pytest.mark.parametrize(
    ("student", "teacher", "sentence"),
    [
        (700, 900, "Distillation helped: mine is 10.0 points above"),
        (601, 900, "There is no measurable gain: mine is 0.1 points above"),
        (500, 900, "Distillation hurt: mine is 10.0 points below"),
        (601, 590, "There is no measurable gain, and the teacher is no better than the student alone: advice."),
    ],
)
def test_the_verdict(student, teacher, sentence):
    def trials(right):
        return [Trial(Path(), {}, {}, 1.0 * (np.arange(1000) < right), 1.0 * (np.arange(1000) < teacher), [])] * 3

    entry = Entry("mine", Classification(), trials(student), Baseline("baseline", "", {}, trials(600)), 0, "advice")
    assert verdict(Classification(), [entry]).startswith(sentence)


@pytest.mark.parametrize("student", [300, 900])
def test_one_seed_gives_no_verdict(student):
    distilled, alone = ([Trial(Path(), {}, {}, 1.0 * (np.arange(1000) < right), None, [])] for right in (student, 600))
    sentence = verdict(
        Classification(), [Entry("mine", Classification(), distilled, Baseline("baseline", "", {}, alone), 0, "")]
    )
    assert sentence.startswith("With one seed, mine is 30.0 points")
    assert sentence.endswith("a verdict needs more seeds.")


@pytest.mark.parametrize("has_scores", [True, False])
def test_earlier_recipes_stay_in_the_table(images, has_scores):
    tables = recipe(images, train={"epochs": 1})
    before = kdforge.compare(saved(tables, "first.toml"), seeds=2, out="out").record["rows"]
    if not has_scores:  # as in format 1
        Path("out/first/scores.json").unlink()
    later = saved(tables | {"loss": {"dist": {}}, "report": True}, "later.toml")
    rows = kdforge.compare(later, seeds=1, out="out").record["rows"]
    assert [(row["name"], len(row["scores"])) for row in rows[1:]] == [("baseline", 2), ("first", 2), ("later", 1)]
    assert (rows[2]["scores"], rows[2]["difference"]) == (before[2]["scores"], before[2]["difference"])


def test_an_audition_finds_a_teacher_with_no_lead_and_leaves_the_run_as_it_was(images, capsys):
    tables = recipe(images, train={"epochs": 10}, teacher=custom("wide", adapt="none", allow_chance=True))
    result = kdforge.run(tables, set={"teacher.audition": 30})
    progress = capsys.readouterr().err
    assert progress.index("no better than the student alone") < progress.index("Epoch 1:")
    assert 'try `adapt = "finetune"`' in result.record["audition"]["finding"]
    assert log(result.folder) == log(kdforge.run(tables).folder)
    assert "is ahead" in kdforge.run(recipe(images), set={"teacher.audition": 1}).record["audition"]["finding"]


def test_max_steps_ends_inside_an_epoch_with_the_schedule_fitted(images):
    result = kdforge.run(recipe(images, train={"epochs": 50, "max_steps": 6, "log_every": 1, "lr": 0.01}))
    assert (result.record["steps"], result.record["epochs"]) == (6, 2)
    rates = [row["lr"] for row in log(result.folder) if "lr" in row]
    assert rates == pytest.approx([0.005 * (1 + math.cos(math.pi * step / 6)) for step in range(6)])


def test_varied_recipes_are_measured_against_another_and_every_side_is_tuned_on_training_samples(images, capsys):
    tables = recipe(images, train={"epochs": 1}, loss={"ce": {}, "hkd": {}}, report=True)
    mine, plain = saved(tables, "mine.toml"), saved(tables | {"report": False}, "plain.toml")
    arguments = ["compare", mine, "--against", plain, "--seeds", "1", "--out", "out", "--vary", "loss.hkd.weight=1,3"]
    assert main([*arguments, "--tune"]) == 0
    result = read("out/result.json")
    _, rival, same, heavier = result["rows"]
    assert [row["name"] for row in (rival, same, heavier)] == ["plain", *(f"mine,loss.hkd.weight={w}" for w in (1, 3))]
    assert same["difference"]["mean"] == 0
    assert heavier["difference"]["mean"] == pytest.approx(heavier["mean"] - rival["mean"])
    assert " plain (95%" in result["verdict"]
    assert not list(Path("out").glob("baseline*"))
    for name, tuned in (result["baselines"] | result["tuned"]).items():
        assert tuned["tried"][tuned["chosen"]] == max(tuned["tried"].values())
        assert f"lr {read(f'out/{name}/seed-0/recipe.toml')['train']['lr']:g}" == tuned["chosen"]
        samples = [read(file)["samples"] for file in Path("out", name).glob("*-tuning/result.json")]
        assert samples == [{"train": 51, "labelled": 39, "val": 9}] * len(tuned["tried"])
    assert read(f"out/{heavier['name']}/seed-0/recipe.toml")["loss"]["hkd"]["weight"] == 3
    assert kdforge.resume("out").record["verdict"] == result["verdict"]
    assert main(arguments) == 2
    assert "began with --against plain and --tune" in capsys.readouterr().err


def test_the_baseline_is_tuned_on_training_samples_too(images):
    result = kdforge.compare(recipe(images, train={"epochs": 1}), seeds=1, tune=True, out="out").record
    runs = [read(file)["samples"]["val"] for file in Path("out").glob("baseline-*/*/result.json")]
    assert sorted(runs) == [9] * len(result["baselines"]["baseline"]["tried"]) + [23]


def test_several_varied_keys_make_a_grid_with_names_that_stay_in_their_folder():
    rows = grid(["a.b=1,2e-3", 'c=["x","y"],["z"]'])
    assert [keys for _, keys in rows] == [{"a.b": b, "c": c} for b in (1, 0.002) for c in (["x", "y"], ["z"])]
    assert [name for name, _ in grid("d=adamw, ../up")] == [",d=adamw", ",d=.._up"]
    for wrong in (["a"], ["a="], ["a=1", "a=2"], {"a": range(11), "b": range(11)}):
        with pytest.raises(kdforge.UserError, match="--vary"):
            grid(wrong)
