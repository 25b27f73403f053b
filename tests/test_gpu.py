"""What only a GPU can show. The rest of the suite also runs on one where there is one."""

import pytest
import torch

import kdforge
from helpers import custom, distance, recipe
from kdforge import Outputs, Targets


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
    from kdforge.training.step import Step

    call, steps = Step.__call__, []

    def strict(self, *arguments):
        torch.cuda.set_sync_debug_mode("error" if steps else "default")  # the first step makes the optimiser's state
        try:
            return steps.append(1) or call(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Step, "__call__", strict)
    assert kdforge.run(recipe(images, train={"precision": "bf16"})).record["steps"] == len(steps)


@pytest.mark.gpu(2)
def test_nccl_with_synchronised_batch_norm_matches_one_gpu(images):
    student = {"use": "timm", "model": "test_efficientnet", "pretrained": False, "size": 32}
    tables = recipe(images, student=student, train={"optimizer": "sgd", "lr": 1e-4, "epochs": 1})
    two = kdforge.run(tables, processes=2)
    assert (two.record["hardware"]["device"], two.record["hardware"]["processes"]) == ("cuda", 2)
    assert distance(two.folder, kdforge.run(tables).folder) < 1e-3
