"""What only a GPU can show. The rest of the suite also runs on one where there is one."""

import os
from pathlib import Path

import pytest
import torch

import kdforge
from helpers import NOT_FOR_IMAGES, command, custom, distance, log, recipe, saved
from kdforge import Outputs, Targets
from kdforge.engine.graphs import _Recording
from kdforge.engine.step import Step
from kdforge.registry.registry import Registry

LOSSES = [name for name in Registry().names("loss") if name not in NOT_FOR_IMAGES]
SGD = {"optimizer": "sgd", "lr": 0.01, "clip": 1.0, "log_every": 1}


@pytest.fixture
def replays(monkeypatch):
    made, replay = [], _Recording.replay
    monkeypatch.setattr(_Recording, "replay", lambda *given: made.append(1) or replay(*given))
    return made


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_learns(images, precision):
    result = kdforge.run(recipe(images, student=custom("noisy"), train={"precision": precision, "epochs": 12}))
    assert result.record["hardware"]["device"] == "cuda"
    assert result.metrics["student.top1"] > 0.9


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["huber", "softmax"])
def test_angles_match_the_cpu(form):
    torch.manual_seed(0)
    sides, results = (torch.randn(300, 64) + 50, torch.randn(300, 96)), []
    for device in ("cpu", "cuda"):
        student, teacher = (Outputs(embedding=side.to(device, copy=True).requires_grad_()) for side in sides)
        value = kdforge.build_loss("rkd_angle", student, teacher, form=form)(student, teacher, Targets())
        value.backward()
        results.append((value.item(), student.embedding.grad.cpu()))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-4)
    assert (results[1][1] - results[0][1]).norm() < 1e-3 * results[0][1].norm()


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device(images, monkeypatch):
    call, steps = Step.__call__, []

    def strict(self, *arguments):
        torch.cuda.set_sync_debug_mode("error" if steps else "default")  # the first step makes the optimiser's state
        try:
            return steps.append(1) or call(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Step, "__call__", strict)
    assert kdforge.run(recipe(images, train={"precision": "bf16"})).record["steps"] == len(steps)


@pytest.mark.gpu
def test_every_loss_learns_what_it_does_on_a_cpu(images):
    """But for those that draw random numbers, which each device has its own way of doing."""
    losses = {name: {} for name in LOSSES if name not in ("crd", "mgd")}
    tables = recipe(images, loss=losses, augment={"flip": False, "crop": "none"}, train=SGD)
    done = command("run", saved(tables), "--out", "cpu", env=os.environ | {"KDFORGE_DEVICE": "cpu"})
    assert done.returncode == 0, done.stderr
    result = kdforge.run(tables)
    assert log(result.folder)[0] == pytest.approx(log("cpu")[0], rel=2e-3)
    assert distance(result.folder, "cpu") < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_graphs_learn_what_plain_steps_do(images, replays, precision):
    """With dropout, batch norm, mixed labels, weights that are measured again, and a loss that draws numbers."""
    losses = {name: {} for name in LOSSES if name != "crd"}
    settings = SGD | {"epochs": 6, "precision": precision, "ema": 0.9}
    tables = recipe(images, student=custom("noisy"), loss=losses, augment={"views": 2, "mixup": 1}, train=settings)
    plain = kdforge.run(tables, set={"train.cuda_graphs": "auto"}).folder
    assert not replays  # a user's own network may depend on Python's state
    replayed = kdforge.run(tables, set=["train.cuda_graphs=true"]).folder
    assert len(replays) == 24 - 3 * 3
    assert distance(plain, replayed) < (1e-5 if precision == "fp32" else 5e-3)


@pytest.mark.gpu
def test_graphs_are_automatic_only_where_all_parts_allow_them(images, replays):
    student = {"use": "timm", "model": "test_efficientnet", "pretrained": False, "size": 32}
    ramp = {"hkd": {"temperature": {"start": 4, "end": 1}}}
    for losses, expected in (({"crd": {}}, 0), (ramp, 0), ({"ce": {}, "hint": {"features": ["embedding"]}}, 5)):
        kdforge.run(recipe(images, student=student, loss=losses, train={"cuda_graphs": "auto"}))
        assert len(replays) == expected


@pytest.mark.gpu
def test_a_loss_that_waits_for_the_device_is_never_replayed(images, replays):
    Path("mine.py").write_text(
        "import kdforge\n"
        "def mine(student, teacher, targets):\n"
        "    return student.logits[targets.labels > 0].square().sum()\n"
        "kdforge_losses = kdforge.hookimpl(lambda: {'mine': mine})\n"
    )
    result = kdforge.run(recipe(images, plugins=["mine.py"], loss={"mine": {}}, train={"cuda_graphs": True}))
    assert (result.record["steps"], replays) == (8, [])


@pytest.mark.gpu(2)
def test_nccl_with_synchronised_batch_norm_matches_one_gpu(images):
    student = {"use": "timm", "model": "test_efficientnet", "pretrained": False, "size": 32}
    tables = recipe(images, student=student, train={"optimizer": "sgd", "lr": 1e-4, "epochs": 1})
    two = kdforge.run(tables, processes=2)
    assert (two.record["hardware"]["device"], two.record["hardware"]["processes"]) == ("cuda", 2)
    assert distance(two.folder, kdforge.run(tables).folder) < 1e-3
