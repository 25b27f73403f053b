"""No run is ever lost."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import time
from itertools import count
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import kdforge
from helpers import KDFORGE, command, custom, distance, log, recipe, saved, stop_at
from kdforge import RunError, UserError
from kdforge.cli import main
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.step import Step
from kdforge.runtime.errors import Interrupted

CHECKPOINT = Path("out/checkpoints/last.safetensors")


def stateful(images, **train):
    """Batch norm, dropout, a loss with parameters and a bank, an average, a best score, and two stages."""
    stages = [{"ema": 0.8}, {"select": "relation.distance_correlation", "optimizer": "sgd", "lr": 1e-4}]
    losses = {"ce": {}, "hkd": {"temperature": {"start": 4, "end": 1}}, "crd": {"negatives": 8}, "mgd": {}}
    return recipe(images, student=custom("noisy"), loss=losses, stage=stages, train={"log_every": 3} | train)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_stopping_anywhere_ends_bit_for_bit_the_same(images, precision):
    tables = stateful(images, precision=precision)
    whole = kdforge.run(tables, out="whole")
    for step, number in zip((1, 4, 5, 8, 10, 13, 16), [signal.SIGINT, signal.SIGTERM] * 4, strict=False):
        stop_at(step, tables, number)
        with Path("out/metrics.jsonl").open("a") as file:
            file.write('{"step": 99, "loss": 1}\n{"step": 1')
    Path("out").rename("moved")
    shutil.rmtree("cache")
    assert kdforge.resume("moved").record["saved"] == whole.record["saved"]
    assert (distance("moved", "whole"), log("moved")) == (0, log("whole"))
    assert not Path("moved/checkpoints").exists()


def test_a_signal_during_an_evaluation_stops_at_once_and_loses_nothing(images):
    from kdforge.engine.evaluation import Evaluation

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Evaluation, "__call__", lambda self: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(60))
        kdforge.run(stateful(images), out="out")
    assert [row["step"] for row in log("out")] == [3, 4]
    kdforge.resume("out")
    assert log("out") == log(kdforge.run(stateful(images)).folder)


def test_sigkill_at_random_moments(images):
    name = saved(stateful(images, checkpoint_seconds=0, epochs=8) | {"augment": {"views": 16}})
    kdforge.run(name, out="whole")
    shutil.rmtree("cache")
    draw = random.Random(0)
    for sign in ("out/run.json", CHECKPOINT, "out/checkpoints/next.draft"):
        before = Path(sign).stat().st_mtime_ns if Path(sign).exists() else None
        child = subprocess.Popen([*KDFORGE, "run", name, "--out", "out", "--resume"])
        while child.poll() is None and (not Path(sign).exists() or _changed_at(sign) == before):
            time.sleep(0.0002)
        time.sleep(0 if "draft" in str(sign) else draw.uniform(0, 0.15))
        child.kill()
        assert child.wait() == -signal.SIGKILL
    kdforge.resume("out")
    assert (distance("out", "whole"), log("out")) == (0, log("whole"))


def _changed_at(path):
    try:
        return Path(path).stat().st_mtime_ns
    except FileNotFoundError:
        return None


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
def test_two_processes_save_on_sigterm_and_one_continues(images):
    tables = recipe(images, train={"optimizer": "sgd", "epochs": 40, "lr": 1e-4}, evaluator={})
    child = subprocess.Popen(
        [*KDFORGE, "run", saved(tables), "--out", "out", "--processes", "2"], stderr=subprocess.PIPE, text=True
    )
    while child.poll() is None and not CHECKPOINT.exists():
        time.sleep(0.01)
    child.terminate()
    said = child.communicate(timeout=60)[1]
    assert (child.returncode, said.splitlines()[-1]) == (143, "Stopped. Continue with: kdforge resume out")
    assert "Traceback" not in said
    kdforge.resume("out")
    assert distance("out", kdforge.run(tables).folder) < 1e-5


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
def test_two_processes_continue_from_the_middle_of_an_epoch(images):
    tables = recipe(images, train={"optimizer": "sgd"})
    stop_at(6, tables)
    assert command("resume", "out", "--processes", 2).returncode == 0
    assert distance("out", kdforge.run(tables).folder) < 1e-5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_spares_the_workers_until_the_run_is_saved(images, number):
    name = saved(recipe(images, train={"epochs": 500, "workers": 1}))
    child = subprocess.Popen(
        [*KDFORGE, "run", name, "--out", "out"], stderr=subprocess.PIPE, text=True, process_group=0
    )
    while child.poll() is None and not CHECKPOINT.exists():
        time.sleep(0.01)
    os.killpg(child.pid, number)
    said = child.communicate(timeout=60)[1]
    assert (child.returncode, said.splitlines()[-1]) == (128 + number, "Stopped. Continue with: kdforge resume out")
    assert "Traceback" not in said


def test_a_signal_during_an_evaluation_loses_no_step(images, monkeypatch, capsys):
    tables, call, calls = recipe(images, train={"epochs": 5, "ema": 0.5}), Evaluation.__call__, count(1)

    def signalled(*given, **options):
        if next(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return call(*given, **options)

    monkeypatch.setattr(Evaluation, "__call__", signalled)
    with pytest.raises(KeyboardInterrupt):
        kdforge.run(tables, out="out")
    resumed, whole = kdforge.resume("out").folder, kdforge.run(tables).folder
    assert "Continuing from step 12" in capsys.readouterr().err
    assert distance(resumed, whole) == 0
    assert log(resumed) == log(whole)


def test_changes_are_refused_by_name_but_moved_data_is_not(images):
    data = Path(shutil.copytree(images, "data"))
    tables = recipe(data)
    stop_at(3, tables)
    with pytest.raises(UserError, match=r"(?s)train\.lr: the run began with 0\.005, and now has 0\.1.*loss\.pkt"):
        kdforge.run(tables, set={"train.lr": 0.1, "loss.pkt": {}}, out="out", resume=True)
    written = Path("out/recipe.toml").read_text()
    Path("out/recipe.toml").write_text(written.replace("epochs = 2", "epochs = 3"))
    with pytest.raises(UserError, match=r"train\.epochs"):
        kdforge.resume("out")
    Path("out/recipe.toml").write_text(written)
    file = next(data.glob("train/red/*"))
    moved = file.rename(data / "train/blue" / file.name)
    with pytest.raises(UserError, match=r"changed since the run began: the training labels\."):
        kdforge.resume("out")
    moved.rename(file)
    assert kdforge.resume("out", data=data.rename("elsewhere"), set=["train.micro_batch=8"]).record["steps"] == 8


def test_the_automatic_precision_is_repeated(images, monkeypatch):
    monkeypatch.setattr("kdforge.runtime.devices.native_precision", lambda device: "bf16")
    stop_at(2, recipe(images, train={"precision": "auto"}))
    monkeypatch.setattr("kdforge.runtime.devices.native_precision", lambda device: "fp32")
    assert kdforge.resume("out").record["hardware"]["precision"] == "bf16"


def test_a_finished_run_is_left_alone_and_a_newer_format_is_refused(images, capsys):
    name = saved(recipe(images))
    kdforge.run(name, out="out")
    files = {file: file.stat().st_mtime_ns for file in Path("out").rglob("[!.]*")}
    assert main(["resume", "out"]) == main(["run", name, "--out", "out", "--resume"]) == 0
    assert capsys.readouterr().out.count("already finished") == 2
    assert files == {file: file.stat().st_mtime_ns for file in Path("out").rglob("[!.]*")}
    Path("out/result.json").write_text(json.dumps({"format": 99}))
    for arguments in (["resume", "out"], ["eval", "out"], ["predict", "out", str(images)]):
        assert main(arguments) == 2
        assert "written by a newer kdforge" in capsys.readouterr().err
    assert main(["resume", "absent"]) == main(["run", name, "--resume"]) == 2


def test_two_jobs_cannot_write_one_folder(images):
    stop_at(1, recipe(images))
    with FileLock("out/.lock"), pytest.raises(UserError, match="another job is writing"):
        kdforge.resume("out")


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(images):
    import resource

    stop_at(5, recipe(images))
    before = CHECKPOINT.read_bytes()
    most = len(before) // 2
    failed = command("resume", "out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most)))
    assert failed.returncode == 1
    assert "can't write a checkpoint" in failed.stderr
    assert os.strerror(errno.EFBIG) in failed.stderr
    assert "Traceback" not in failed.stderr
    assert (CHECKPOINT.read_bytes(), list(CHECKPOINT.parent.iterdir())) == (before, [CHECKPOINT])
    kdforge.resume("out")
    assert distance("out", kdforge.run(recipe(images)).folder) == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("student.logits.sum() / 0", r"^loss\.mine is not finite at step 7"),
        ("(student.logits * 0).sqrt().sum()", r"^the gradient of loss\.mine is not finite at step 7"),
        ("torch.empty(2**60, dtype=torch.uint8)", r"out of memory.*train\.micro_batch.*kdforge resume out"),
    ],
)
def test_a_fault_is_named_and_the_good_checkpoint_stays(images, fault, message):
    Path("mine.py").write_text(
        "import torch, kdforge\n"
        "def mine(student, teacher, targets, *, time: float = 0):\n"
        f"    return {fault} if time > 5.5 else student.logits.mean()\n"
        "kdforge_losses = kdforge.hookimpl(lambda: {'mine': mine})\n"
    )
    losses = {"ce": {}, "mine": {"time": {"start": 0, "end": 8}}, "hkd": {}}
    with pytest.raises(RunError, match=message):
        kdforge.run(recipe(images, plugins=["mine.py"], loss=losses, train={"checkpoint_seconds": 0}), out="out")
    assert all(tensor.isfinite().all() for tensor in load_file(CHECKPOINT).values())


def test_fp16_overflow_is_no_fault(images, monkeypatch):
    scales, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda self, *a: scales.append(self.scaler.get_scale()) or call(self, *a))
    settings = {"precision": "fp16", "epochs": 8, "optimizer": "sgd", "lr": 1e-3, "clip": 1.0}
    assert kdforge.run(recipe(images, loss={"ce": {"weight": 100}}, train=settings)).record["steps"] == 24
    assert scales[0] > scales[-3] == scales[-1]
