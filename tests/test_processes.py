"""One objective, whatever the processes and the parts."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.elastic.multiprocessing.api import SubprocessContext

import kdforge
from helpers import NOT_FOR_IMAGES, custom, distance, log, recipe, saved, weights
from kdforge import RunError, UserError
from kdforge.registry.registry import Registry

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")


def every_loss(images):
    """20 steps of SGD. The batch of 15 splits unevenly, and so do its labelled rows and the 23 validation samples."""
    losses = {name: {} for name in Registry().names("loss") if name not in NOT_FOR_IMAGES}
    settings = {"epochs": 5, "batch_size": 15, "optimizer": "sgd", "lr": 0.01, "clip": 1.0}
    return recipe(images, loss=losses, train=settings)


@pytest.fixture(scope="module")
def alone(images, tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KDFORGE_CACHE", str(root / "cache"))
        result = kdforge.run(every_loss(images), out=root / "run")
    assert result.record["steps"] == 20
    return result


def assert_same_run(folder, alone, processes):
    result = json.loads(Path(folder, "result.json").read_text())
    assert result["hardware"]["processes"] == processes
    assert distance(folder, alone.folder) < 1e-5
    assert result["metrics"] == pytest.approx(alone.metrics, abs=1e-4)
    assert log(folder) == [pytest.approx(row, rel=1e-3) for row in log(alone.folder)]


def test_micro_batches(images, alone):
    assert_same_run(kdforge.run(every_loss(images), set=["train.micro_batch=4"]).folder, alone, 1)


def test_two_processes(images, alone, capfd):
    assert_same_run(kdforge.run(every_loss(images), processes=2).folder, alone, 2)
    assert capfd.readouterr().out.count("is saved in") == 1
    assert len(list(Path("runs").iterdir())) == 1


def test_the_comparison_fails_without_the_gather(images, alone):
    """Each process repeats its own rows in place of the other's."""
    Path("sabotage.py").write_text(
        "import torch, kdforge.runtime.hardware as h\n"
        "real = h.Hardware.gather\n"
        "def gather(self, tensor, counts):\n"
        "    own = torch.cat([tensor.detach()] * 3)[: sum(counts)]\n"
        "    return own if tensor.requires_grad else real(self, tensor, counts)\n"
        "h.Hardware.gather = gather\n"
    )
    result = kdforge.run(every_loss(images) | {"plugins": ["sabotage.py"]}, processes=2)
    assert distance(result.folder, alone.folder) > 1e-3


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="both nodes would take the first GPU")
def test_torchrun_as_two_nodes_that_share_no_disk(images, alone, tmp_path):
    name, port, nodes = Path(saved(every_loss(images))).absolute(), free_port(), []
    for node in "01":
        Path(node).mkdir()
        launcher = [
            "torch.distributed.run",
            "--nnodes",
            "2",
            "--node-rank",
            node,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
        ]
        arguments = [
            sys.executable,
            "-m",
            *launcher,
            "-m",
            "kdforge",
            "run",
            name,
            "--out",
            "out",
            "--set",
            "train.micro_batch=3",
        ]
        nodes.append(
            subprocess.Popen(arguments, cwd=node, env=ONE_THREAD | {"KDFORGE_CACHE": str(tmp_path / node / "cache")})
        )
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert_same_run("0/out", alone, 2)
    assert not Path("1/out").exists()


def test_accelerate_launch_with_a_live_teacher(images, alone):
    launcher = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", free_port()]
    arguments = ["run", saved(every_loss(images)), "--out", "out", "--set", "teacher.cache=false"]
    subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "kdforge", *arguments], check=True, env=ONE_THREAD, timeout=200
    )
    assert_same_run("out", alone, 2)


def test_stages_freezing_averaging_and_fine_tuning_in_two_processes(images):
    teacher = custom("wide", adapt="finetune", finetune={"epochs": 3, "backbone_lr": 3e-3}, allow_chance=True)
    stages = [
        {"freeze": ["backbone"], "loss": {"hkd": {}}},
        {"ema": 0.5, "select": "rkd.loss", "loss": {"rkd_angle": {}}},
    ]
    tables = recipe(images, teacher=teacher, stage=stages, evaluator={"rkd": {}}, train={"optimizer": "sgd"})
    assert distance(kdforge.run(tables, processes=2).folder, kdforge.run(tables).folder) < 1e-5


def test_batch_norm_and_dropout_train_in_two_processes_with_parts(images):
    tables = recipe(
        images, student=custom("noisy"), train={"epochs": 12, "batch_size": 30, "micro_batch": 8, "lr": 0.02}
    )
    result = kdforge.run(tables, processes=2)
    right = [row["label"] in Path(row["path"]).name for row in kdforge.load(result.folder).predict(images / "val")]
    assert result.metrics["student.top1"] == sum(right) / 23 > 0.9


def test_a_failing_process_stops_all_with_its_error(images, monkeypatch):
    """As with NCCL, the first process notices nothing, and hangs where no signal stops it."""
    Path("mine.py").write_text(
        "import os, time, kdforge\n"
        "def mine(student, teacher, targets):\n"
        "    if len(student.logits) > 8:\n"
        "        assert os.environ['RANK'] == '0', 'only the second one'\n"
        "        time.sleep(200)\n"
        "    return student.logits.mean()\n"
        "kdforge_losses = kdforge.hookimpl(lambda: {'mine': mine})\n"
    )
    close = SubprocessContext._close
    monkeypatch.setattr(SubprocessContext, "_close", lambda self, death_sig, timeout: close(self, death_sig, 3))
    with pytest.raises(RunError, match=r"(?s)^process 1 failed.*only the second one"):
        kdforge.run(recipe(images, plugins=["mine.py"], loss={"mine": {}}), processes=2)


def test_one_process_of_a_machine_writes_the_store(images):
    Path("watch.py").write_text(
        "import os, kdforge.teacher.store as store\n"
        "write = store.Shards.write\n"
        "store.Shards.write = lambda *given: open('wrote' + os.environ['RANK'], 'w').close() or write(*given)\n"
    )
    kdforge.run(recipe(images, plugins=["watch.py"]), set=["teacher.cache=false"], processes=2)
    assert [file.name for file in Path().glob("wrote*")] == ["wrote0"]


def test_a_mistake_is_reported_once(images):
    with pytest.raises(UserError, match=r"^recipe: loss\.nope: no such loss[^\n]*$"):
        kdforge.run(recipe(images, loss={"nope": {}}), processes=2)


def test_micro_batches_repeat_their_random_numbers_and_update_statistics_once(images, monkeypatch):
    from kdforge.engine.step import SelectOutputs

    seen, forward = [], SelectOutputs.forward

    def watching(self, inputs):
        outputs = forward(self, inputs)
        if self.training:
            seen.append(outputs["logits"].detach())
        return outputs

    monkeypatch.setattr(SelectOutputs, "forward", watching)
    result = kdforge.run(
        recipe(images, student=custom("noisy"), train={"epochs": 1, "batch_size": 60, "micro_batch": 20})
    )
    assert [len(part) for part in seen] == [20] * 6
    assert torch.equal(torch.cat(seen[:3]), torch.cat(seen[3:]))
    assert weights(result.folder)["1.num_batches_tracked"] == 3
