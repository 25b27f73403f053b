"""Damaged files, full disks, odd names and signals at bad moments."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kdforge
from helpers import custom, dataset, distance, job_of, output, recipe, saved, stop_at, supervised
from kdforge import UserError
from kdforge.cli import main
from kdforge.engine.checkpoints import Checkpoints
from kdforge.engine.step import Step
from kdforge.runtime.errors import Interrupted

TUNED = custom("wide", adapt="finetune", finetune={"epochs": 2, "batch_size": 16}, allow_chance=True)


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def zero(file):
    file.write_bytes(file.read_bytes()[:-900] + bytes(900))


def test_a_zeroed_checkpoint_is_refused(images):
    stop_at(2, supervised(images))
    zero(Path("out/checkpoints/last.safetensors"))
    with pytest.raises(UserError, match=r"last\.safetensors is damaged"):
        kdforge.resume("out")


def test_a_cut_log_or_recipe_does_not_stop_a_resume(images):
    stop_at(5, supervised(images, report=True))
    halve(Path("out/metrics.jsonl")), halve(Path("out/recipe.toml"))
    assert distance(kdforge.resume("out").folder, kdforge.run(supervised(images)).folder) == 0


@pytest.mark.parametrize(
    ("name", "damage"),
    [("config.json", halve), ("kdforge.json", halve), ("model.safetensors", zero), ("trained.hashes", zero)],
)
def test_a_damaged_student_is_named(images, capsys, name, damage):
    damage(kdforge.run(supervised(images), out="out").folder / "student" / name)
    message = output(capsys, "predict", "out", images / "val", code=2)
    assert name in message
    assert "damaged" in message


@pytest.mark.parametrize("damage", [halve, zero])
def test_a_damaged_fine_tuned_teacher_is_trained_again(images, damage):
    first = kdforge.run(recipe(images, teacher=TUNED)).folder
    damage(next(Path("cache/finetuned").glob("*/student/model.safetensors")))
    assert distance(first, kdforge.run(recipe(images, teacher=TUNED)).folder) == 0


def test_a_signal_during_a_stages_last_checkpoint_stops_the_run(images, monkeypatch):
    save = Checkpoints.save

    def signalled(*arguments):
        monkeypatch.setattr(Checkpoints, "save", save)
        os.kill(os.getpid(), signal.SIGTERM)
        save(*arguments)

    monkeypatch.setattr(Checkpoints, "save", signalled)
    with pytest.raises(Interrupted):
        kdforge.run(supervised(images, stage=[{"epochs": 1}, {"epochs": 1}]), out="out")
    assert kdforge.resume("out").record["epochs"] == 2


def test_clearing_the_cache_spares_what_a_running_job_uses(images, monkeypatch, capsys):
    (old := Path("cache/teacher", 32 * "0")).mkdir(parents=True)
    os.utime(old, (0, 0))
    step = Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *arguments: main(["cache", "clear"]) or step(*arguments))
    kdforge.run(recipe(images, teacher=TUNED))
    assert "that a running job may be using" in capsys.readouterr().out
    assert not old.exists()
    output(capsys, "cache", "clear")
    assert json.loads(output(capsys, "cache", "--json")) == []


def test_a_cache_that_cannot_be_written_costs_only_time(images, monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setenv("KDFORGE_CACHE", "file/cache")
    for teacher in (custom("wide"), TUNED):
        folder = kdforge.run(recipe(images, teacher=teacher)).folder
    assert "kept for this run only" in capsys.readouterr().err
    assert "top1" in output(capsys, "eval", folder)


def test_a_full_disk_is_said_in_words(images, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    kdforge.run(supervised(images), out="out")
    before, name = kdforge.load("out").predict(images / "val"), saved(recipe(images))
    monkeypatch.setattr(os, "fsync", full)
    for arguments in (["calibrate", "out"], ["predict", "out", images, "--out", "p.csv"], ["compare", name]):
        assert "No space left" in output(capsys, *arguments, code=1)
    assert kdforge.load("out").predict(images / "val") == before


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("x = " + "[" * 2000 + "]" * 2000, "20 levels"),
        ("a." * 50 + "a = 1", "20 levels"),
        ("".join(f"k{number} = 1\n" for number in range(50_000)), "5,000 keys"),
    ],
    ids=["arrays", "tables", "keys"],
)
def test_a_deep_or_huge_recipe_is_refused(capsys, text, limit):
    Path("recipe.toml").write_text(text)
    assert limit in output(capsys, "check", "recipe.toml", code=2)


def test_odd_links_and_folder_names(images, capsys):
    Path(shutil.copytree(images, "~data"), "train/red/loop.png").symlink_to("loop.png")
    with pytest.raises(UserError, match=r"loop\.png: can't be read"):
        dataset("~data")
    assert len(dataset("~data", skip_damaged=True).train) == 60
    name = Path("~data").rename(os.fsdecode(b"caf\xe9"))
    assert "not UTF-8" in output(capsys, "init", name, code=2)
    assert "not UTF-8" in output(capsys, "run", saved(supervised(images)), "--data", name, code=2)


def test_asking_where_outputs_are_stored_leaves_the_teacher_as_it_is(images):
    job = job_of(recipe(images, teacher=custom("noisy")))
    (frozen,) = job.teacher.models
    before = list(frozen.model.state_dict())
    folder = job.teacher.cache_of(0, job.data.train, ["logits"]).folder
    assert list(frozen.model.state_dict()) == before
    frozen.finalise()
    assert list(frozen.model.state_dict()) != before
    assert job.teacher.cache_of(0, job.data.train, ["logits"]).folder == folder


IMPORT_EVERYTHING = """
import csv, importlib, io, os, pkgutil, sys, warnings
import kdforge, kdforge_plugins, torch
from PIL import Image

def state():
    ours = [each for each in warnings.filters if each[2].__module__.startswith("PIL")]
    return Image.MAX_IMAGE_PIXELS, csv.field_size_limit(), ours, torch.get_num_threads(), torch.get_rng_state().tolist()

before = state()
for package in (kdforge, kdforge_plugins):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
sys.modules["kdforge_plugins.vision.images.decode"].decode(open(sys.argv[1], "rb"))
assert state() == before
"""


def test_importing_and_decoding_change_no_global_state(images):
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING, next(images.rglob("*.png"))], check=True)
