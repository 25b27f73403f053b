"""What goes wrong on GPUs and clusters, as far as a CPU can show it."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kdforge
from helpers import custom, distance, output, recipe, saved, weights
from kdforge import UserError
from kdforge.engine.checkpoints import Checkpoints
from kdforge.engine.step import Step
from kdforge.runtime import devices
from kdforge.runtime.hardware import Hardware


def test_synchronised_batch_norms_can_be_folded_pruned_quantised_and_exported(images, monkeypatch):
    model = {"use": "timm", "model": "test_efficientnet", "pretrained": False, "size": 32}
    stages = [{}, {"transform": {"prune": {"multiply_adds": 0.7}}}, {"transform": {"quantize": {}}}]
    teacher = model | {"adapt": "finetune", "finetune": {"epochs": 1}, "allow_chance": True}
    tables = recipe(images, teacher=teacher, student=model, stage=stages, train={"epochs": 1, "optimizer": "sgd"})
    plain = kdforge.run(tables, out="plain").folder
    start, call, synchronised = Hardware.__init__, Step.__call__, []

    def forcing(self, *given):
        start(self, *given)
        self.synchronises_batch_norm = True

    def watching(self, *given):
        norms = [module for module in self._plain.modules() if hasattr(module, "running_mean")]
        synchronised.append(all(isinstance(module, torch.nn.SyncBatchNorm) for module in norms))
        return call(self, *given)

    monkeypatch.setattr(Hardware, "__init__", forcing)
    monkeypatch.setattr(Step, "__call__", watching)
    monkeypatch.setenv("KDFORGE_CACHE", "other")
    folder = kdforge.run(tables | {"export": {"max_drop": 100}}).folder
    assert synchronised == [True] * (2 + 3 * 4)
    assert distance(folder, plain) < (0.05 if torch.cuda.is_available() else 1e-6)
    assert (folder / "exports/student.int8.onnx").exists()


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_an_overflow_in_fp16_skips_its_step_and_lowers_the_scale(images, monkeypatch, optimizer):
    call, steps = Step.__call__, []

    def watching(self, *given):
        before, scale = self.optimizer.parameters[0].detach().clone(), self.scaler.get_scale()
        report = call(self, *given)
        steps.append((torch.equal(before, self.optimizer.parameters[0]), self.scaler.get_scale() / scale))
        return report

    monkeypatch.setattr(Step, "__call__", watching)
    settings = {"precision": "fp16", "optimizer": optimizer, "epochs": 10, "clip": 1.0, "lr": 0.02}
    result = kdforge.run(recipe(images, loss={"ce": {"weight": 200}}, train=settings))
    assert steps[:3] == [(True, 0.5)] * 3
    assert set(steps) == {(True, 0.5), (False, 1)}
    assert all(value.isfinite().all() for value in weights(result.folder).values())
    assert result.metrics["student.top1"] > 0.9


def test_an_overflow_in_the_forward_pass_names_fp32(images):
    with pytest.raises(kdforge.RunError, match=r'not finite at step 1.*precision = "fp32"'):
        kdforge.run(recipe(images, student=custom("plain", std=[1e-6]), train={"precision": "fp16"}))


@pytest.mark.parametrize(("flag", "name"), [("DEEPSPEED", "DeepSpeed"), ("FSDP", "FSDP")])
def test_sharding_is_refused_by_name(images, monkeypatch, capsys, flag, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{flag}", "true")
    assert f"configured for {name}" in output(capsys, "run", saved(recipe(images)), code=2)


def test_a_gpu_with_no_kernels_is_refused(monkeypatch):
    def failing(*_, **__):
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nSearch")

    monkeypatch.setattr(torch, "ones", failing)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
    with pytest.raises(UserError, match=r"GTX 1080: CUDA error: no kernel image .*device\. .*KDFORGE_DEVICE=cpu"):
        devices.usable(torch.device("cuda"))


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="about a device that is missing")
@pytest.mark.parametrize(("name", "message"), [("mps", "finds no such device"), ("gpu", "no kind of device")])
def test_a_device_that_is_not_there_is_refused(images, monkeypatch, capsys, name, message):
    monkeypatch.setenv("KDFORGE_DEVICE", name)
    assert message in output(capsys, "run", saved(recipe(images)), code=2)


def test_tf32_is_off_in_a_run_and_as_it_was_after(images, monkeypatch):
    seen, forward = set(), torch.nn.Conv2d.forward
    monkeypatch.setattr(
        torch.nn.Conv2d, "forward", lambda *given: seen.add(torch.backends.cudnn.allow_tf32) or forward(*given)
    )
    result = kdforge.run(recipe(images))
    predictor = kdforge.load(result.folder)
    assert (result.record["hardware"]["tf32"], torch.backends.cudnn.allow_tf32) == (False, True)
    seen.clear()
    kdforge.run(recipe(images))
    predictor.predict(images / "val")
    assert seen == {False}


def test_threads_keep_to_the_cores_that_are_allowed():
    script = (
        "import os, torch; torch.set_num_threads(2); os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "from kdforge.runtime.hardware import Hardware; print(Hardware().describe()['threads'])"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "1"


@pytest.mark.filterwarnings("ignore:flock")
def test_a_file_system_with_no_locks(images, monkeypatch, capsys):
    def failing(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", failing)
    code = errno.ENOSYS  # as Lustre answers
    assert kdforge.run(recipe(images)).record["steps"] == 8
    assert list(Path("cache/teacher").rglob("view1-*"))
    code = errno.ENOLCK  # as NFS does with no lock service
    assert "No locks available" in output(capsys, "run", saved(recipe(images)), "--out", "out", code=2)


@pytest.mark.parametrize(("seconds", "epochs"), [(600.0, [1, 6]), (1e-9, [1, 2, 3, 4, 5, 6])])
def test_short_epochs_are_not_each_saved(images, monkeypatch, seconds, epochs):
    saves, save = [], Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", lambda self, at, tensors: saves.append(at) or save(self, at, tensors))
    monkeypatch.setattr("kdforge.engine.loop._CHECKPOINT_GAP_SECONDS", 600)
    kdforge.run(recipe(images, train={"epochs": 6, "checkpoint_seconds": seconds}))
    assert [at["epoch"] for at in saves if not at["batch"]] == epochs
