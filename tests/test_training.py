"""The loop, from a recipe to a run folder."""

import json
import math
import os
import pty
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kdforge
from helpers import KDFORGE, NOT_FOR_IMAGES, ROOT, custom, distance, job_of, log, recipe, saved, supervised, weights
from kdforge import Outputs, Targets, UserError
from kdforge.cli import main
from kdforge.data.order import Order
from kdforge.engine.checkpoints import Checkpoints
from kdforge.engine.optimizer import rate_factor
from kdforge.recipe.schema import Train
from kdforge.registry.registry import Registry
from kdforge_plugins.evaluators.accuracy import Accuracy
from kdforge_plugins.evaluators.relation import Relation


def test_a_run_learns_and_leaves_its_folder(images, capsys):
    assert main(["run", saved(recipe(images, train={"epochs": 6})), "--out", "out"]) == 0
    result = json.loads(Path("out/result.json").read_text())
    assert (result["format"], result["classes"]) == (4, ["blue", "green", "red"])
    assert result["samples"] == {"train": 60, "labelled": 48, "val": 23}
    assert (
        min(result["metrics"][name] for name in ("student.top1", "teacher.top1", "relation.distance_correlation")) > 0.9
    )
    assert result["saved"]["choice"] == "last"
    steps = [row for row in log("out") if "loss" in row]
    assert [(row["step"], row["epoch"]) for row in steps] == [(4 * n, n) for n in range(1, 7)]
    assert all(f"loss.{name}" in steps[0] for name in ("ce", "hkd", "rkd_distance", "rkd_angle"))
    output = capsys.readouterr()
    assert output.out.split()[:2] == ["teacher", "student"]
    assert output.out.rstrip().endswith("out/student")
    assert "would see only 16 samples" in output.err
    assert "\x1b" not in output.out + output.err
    assert distance("out", kdforge.run("out/recipe.toml").folder) == 0


def test_a_terminal_gets_progress_bars(images):
    ours, theirs = pty.openpty()
    child = subprocess.Popen(
        [*KDFORGE, "run", saved(recipe(images))], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # Linux ends a terminal with an error
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert child.wait() == 0
    assert "━" in shown.decode()
    assert "Training: 128/128 samples" in shown.decode()


def test_a_run_never_overwrites(images):
    tables = supervised(images, train={"epochs": 1})
    assert kdforge.run(tables).folder != kdforge.run(tables).folder
    kdforge.run(tables, out="out")
    with pytest.raises(UserError, match="already holds a run"):
        kdforge.run(tables, out="out")
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    with pytest.raises(UserError, match="no run's"):
        kdforge.run(tables, out="mine", resume=True)
    assert [file.name for file in Path("mine").iterdir()] == ["notes.txt"]


def test_the_seed_decides_the_run_and_the_callers_random_state_is_kept(images):
    before = torch.get_rng_state()
    first, again, other = (kdforge.run(recipe(images, seed=seed, student=custom("noisy"))).folder for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert distance(first, again) == 0 < distance(first, other)


def test_loader_workers_change_nothing(images):
    augment = {"policy": "randaugment", "mixup": 0.5, "views": 1}  # with no workers, the view is kept
    assert distance(*(kdforge.run(recipe(images, augment=augment, train={"workers": n})).folder for n in (0, 2))) == 0


def test_without_a_teacher_batches_are_full_of_labelled_rows(images):
    result = kdforge.run(supervised(images, train={"epochs": 8}))
    assert result.record["steps"] == 8 * 3
    assert result.metrics.keys() == {"student.top1", "student.top5"}
    assert result.metrics["student.top1"] > 0.9


@given(st.integers(2, 90), st.integers(2, 40), st.integers(0, 5))
def test_every_batch_is_full_and_every_row_is_seen(count, size, epoch):
    batches = Order(np.arange(count), size, seed=0).batches(epoch)
    assert batches.shape == (math.ceil(count / size), min(size, count))
    assert set(batches.ravel()) == set(range(count))
    assert all(len(set(batch)) == len(batch) for batch in batches)


def test_schedules():
    def rates(**settings):
        return [rate_factor(Train(epochs=4, **settings), step, 2, 8) for step in range(8)]

    cosine = [0.5, 1, *((1 + math.cos(math.pi * n / 6)) / 2 for n in range(6))]
    assert rates(warmup_epochs=1) == pytest.approx(cosine)
    assert rates(schedule="constant", warmup_epochs=0) == [1] * 8
    assert rates(schedule="step", milestones=(1, 3), gamma=0.5, warmup_epochs=0) == [
        1,
        1,
        0.5,
        0.5,
        0.5,
        0.5,
        0.25,
        0.25,
    ]


def test_one_step_equals_a_plain_pytorch_step(images):
    settings = {
        "epochs": 1,
        "batch_size": 60,
        "optimizer": "sgd",
        "lr": 0.3,
        "backbone_lr": 0.1,
        "weight_decay": 0,
        "clip": 0.05,
    }
    tables = recipe(images, train=settings, loss={"ce": {"weight": 2}, "rkd_distance": {"weight": 25}})
    job, rows = job_of(tables), np.arange(60)
    models = job.student.cpu(), job.teacher.plugin.models[0].cpu()
    inputs = job.data.train.inputs(rows, 0, [model.input_form for model in models])
    student, teacher = (model(batch) for model, batch in zip(models, inputs, strict=True))
    terms = (
        kdforge.build_loss(name, student, teacher)(student, teacher, job.data.train.targets(rows, 0))
        for name in tables["loss"]
    )
    (2 * next(terms) + 25 * next(terms)).backward()
    assert torch.nn.utils.clip_grad_norm_(job.student.parameters(), 0.05) > 0.05
    after = weights(kdforge.run(tables).folder)
    for name, parameter in job.student.net.named_parameters():
        rate = 0.3 if name.startswith("15.") else 0.1
        torch.testing.assert_close(after[name], parameter - rate * parameter.grad, atol=2e-6, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(images, precision):
    result = kdforge.run(recipe(images, train={"precision": precision, "epochs": 8}))
    assert result.record["hardware"]["precision"] == precision
    assert result.metrics["student.top1"] > 0.9


@pytest.mark.parametrize(("capabilities", "expected"), [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16")])
def test_precision_is_reduced_only_where_it_is_native(monkeypatch, capabilities, expected):
    from kdforge.runtime.hardware import Hardware

    if torch.cuda.is_available():
        pytest.skip("about CPUs")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert Hardware("auto").precision == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"embedding": 24}, {"channels": 1, "size": [32, 64], "fit": "pad"}, {"model": "test_vit", "fit": "squash"}],
    ids=["plain", "head", "grey and oblong", "fixed size"],
)
def test_plain_timm_loads_the_student_and_gives_its_results(images, options):
    student = {"use": "timm", "model": "test_resnet", "pretrained": False, "size": 32} | options
    result = kdforge.run(recipe(images, student=student), out="out")
    model = timm.create_model("local-dir:out/student", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(images.glob("val/*/*"))
    mode = "L" if options.get("channels") else "RGB"
    with torch.no_grad():
        confidences, guesses = (
            model(torch.stack([transform(Image.open(file).convert(mode)) for file in files])).softmax(1).max(1)
        )
    right = [
        model.pretrained_cfg["label_names"][guess] == file.parent.name
        for guess, file in zip(guesses, files, strict=True)
    ]
    assert np.mean(right) == result.metrics["student.top1"]
    assert [row["confidence"] for row in kdforge.load("out").predict(files)] == pytest.approx(
        confidences.tolist(), abs=1e-4
    )


def test_every_loss_combines_with_stored_or_live_teachers_mixup_and_micro_batches(images):
    losses = {name: {} for name in Registry().names("loss") if name not in NOT_FOR_IMAGES}
    teacher = {"use": "timm", "model": "test_vit", "pretrained": False, "size": 64}
    settings = {"optimizer": "sgd", "lr": 1e-4, "clip": 1.0}
    tables = recipe(
        images, loss=losses, augment={"views": 1, "mixup": 1.0, "cutmix": 1.0}, teacher=teacher, train=settings
    )
    stored = kdforge.run(tables).folder
    assert all(row[f"loss.{name}"] > 0 for row in log(stored) if "loss" in row for name in losses)
    assert distance(stored, kdforge.run(tables, set={"teacher.cache": False, "train.micro_batch": 5}).folder) < 1e-6


@pytest.fixture
def checkpoints(monkeypatch):
    """Every checkpoint's tensors, as they were saved."""
    seen, save = [], Checkpoints.save

    def watching(self, position, tensors):
        seen.append(
            {group: {name: value.cpu().clone() for name, value in named.items()} for group, named in tensors.items()}
        )
        save(self, position, tensors)

    monkeypatch.setattr("kdforge.engine.loop._CHECKPOINT_GAP_SECONDS", 0)
    monkeypatch.setattr(Checkpoints, "save", watching)
    return seen


def test_stages_replace_losses_restart_schedules_and_keep_loss_parameters(images, checkpoints):
    stages = [
        {"epochs": 1, "loss": {"hkd": {}, "feature": {}}},
        {"train": {"epochs": 1}, "loss": {"ce": {}}},
        {"epochs": 1, "lr": 1e-12, "loss": {"feature": {"weight": 2}}},
    ]
    rows = [
        row for row in log(kdforge.run(recipe(images, stage=stages, train={"log_every": 1})).folder) if "loss" in row
    ]
    firsts = [rows[0], rows[4], rows[7]]
    assert [(row["stage"], row["epoch"], row["step"], row["lr"]) for row in firsts] == [
        (1, 1, 1, 5e-3),
        (2, 2, 5, 5e-3),
        (3, 3, 8, 1e-12),
    ]
    assert [[key[5:] for key in row if key.startswith("loss.")] for row in firsts] == [
        ["hkd", "feature"],
        ["ce"],
        ["feature"],
    ]
    assert checkpoints[0]["losses"]
    torch.testing.assert_close(checkpoints[2]["losses"], checkpoints[0]["losses"])


def test_frozen_layers_keep_their_weights_and_statistics_for_their_stage(images, checkpoints):
    tables = supervised(
        images, student=custom("noisy"), stage=[{"epochs": 1, "freeze": ["backbone"]}, {"epochs": 1, "freeze": ["1"]}]
    )
    start = {name: value.cpu() for name, value in job_of(tables).student.state_dict().items()}
    kdforge.run(tables)
    first, second = (
        {name for name in start if not torch.equal(start[name], each["student"][name])} for each in checkpoints
    )
    assert first == {"net.16.weight", "net.16.bias"}
    assert start.keys() - second == {name for name in start if name.startswith("net.1.")}


def test_the_average_of_the_weights_is_what_is_saved(images, checkpoints):
    tables = supervised(images, train={"epochs": 4, "batch_size": 48, "ema": 0.2})
    average = job_of(tables).student.net[0].weight.detach().cpu()
    result = kdforge.run(tables)
    for decay, checkpoint in zip([0.1, 2 / 11, 0.2, 0.2], checkpoints, strict=True):
        average = decay * average + (1 - decay) * checkpoint["student"]["net.0.weight"]
    torch.testing.assert_close(weights(result.folder)["0.weight"], average)
    assert result.record["saved"]["averaged"]


def test_early_stopping_saves_the_best_epoch(images):
    """Training on the labels alone moves the student away from the teacher's geometry."""
    settings = {"epochs": 30, "select": "rkd.loss", "patience": 2, "schedule": "constant"}
    result = kdforge.run(recipe(images, loss={"ce": {}}, evaluator={"rkd": {}}, train=settings))
    rows = [row for row in log(result.folder) if "withheld.rkd.loss" in row]
    best = int(np.argmin([row["withheld.rkd.loss"] for row in rows])) + 1
    assert result.record["saved"] == {
        "choice": "best",
        "epoch": best,
        "by": "rkd.loss",
        "withheld": 4,
        "averaged": False,
    }
    assert result.record["epochs"] == best + 2 < 30
    assert result.metrics["rkd.loss"] == pytest.approx(rows[best - 1]["rkd.loss"])


def test_check_needs_no_teacher_and_no_loss_that_reads_one(images, capsys):
    for tables in (supervised(images), recipe(images, loss={"ce": {}})):
        assert main(["check", saved(tables)]) == 0
        assert "ready to run" in capsys.readouterr().out


def test_check_shows_shapes_and_flags_terms_but_writes_nothing(images, capsys):
    losses = {"ce": {}, "hkd": {"weight": 1e4}, "gram": {"weight": 1e-9}}
    assert main(["check", saved(recipe(images, loss=losses))]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "16 x 4 x 4" in lines["student.features.stage3"]
    assert "drowns the others" in lines["hkd"]
    assert "dead" in lines["gram"]
    assert "about 0:00:" in lines["Time:"]
    assert not Path("runs").exists()
    assert not list(Path("cache").rglob("*.bin"))
    assert main(["check", saved(recipe(images, train={"batch_size": 8}))]) == 0
    assert "rkd_distance, rkd_angle would see only 8 samples" in capsys.readouterr().err


OF_OTHER_TASKS = ("embedding", "bert", "clips", "super_resolution")  # run with their tasks' tests


@pytest.mark.parametrize(
    "path", [p for p in sorted(ROOT.glob("recipes/*.toml")) if p.stem not in OF_OTHER_TASKS], ids=lambda path: path.stem
)
def test_shipped_recipes_run_shrunk(images, path):
    import tomllib

    text = path.read_text()
    assert text.startswith(f"# kdforge run {path.stem}")
    tables = tomllib.loads(text)
    shrunk = {
        "data.limit": 24 if "calibrate" in tables else 16,
        "data.validation": "auto",
        "train.batch_size": 8,
        "train.epochs": 1,
        "train.precision": "fp32",
    }
    shrunk |= {f"stage.{number}.epochs": 1 for number in range(len(tables.get("stage", [])))}
    for role in ("teacher", "student"):
        shrunk[f"{role}.size"] = 32
        if tables[role]["use"] not in ("cifar_resnet", "custom"):
            shrunk[f"{role}.pretrained"] = False
    if tables["teacher"].get("adapt") == "finetune":
        shrunk["teacher.finetune.epochs"] = 1
    assert "student.top1" in kdforge.run(path.stem, data=images, set=shrunk).metrics


def test_the_headline_recipe_is_short_and_its_sample_small():
    from helpers import dataset

    assert len((ROOT / "recipes/coatnet_resnet_rkd.toml").read_text().splitlines()) < 30
    assert next(ROOT.glob("plugins/**/sample.npz")).stat().st_size < 3_000_000
    sample = dataset(use="sample")
    assert (len(sample.train), len(sample.val)) == (4000, 1500)
    assert np.bincount(sample.train.labels + 1).tolist() == [3800] + [20] * 10


def test_accuracy_counts_labelled_rows_only():
    evaluator, logits = Accuracy(), torch.arange(7.0).expand(4, 7)
    evaluator.update(Outputs(logits=logits), Outputs(logits=-logits), Targets(labels=torch.tensor([6, 2, 0, -1])))
    assert evaluator.compute() == {
        "student.top1": 1 / 3,
        "student.top5": 2 / 3,
        "teacher.top1": 1 / 3,
        "teacher.top5": 2 / 3,
    }


@pytest.mark.parametrize(("neighbours", "tolerance"), [(5000, 1e-5), (400, 0.01)])
def test_relation_is_the_pearson_correlation_without_self_pairs(neighbours, tolerance):
    torch.manual_seed(0)
    theirs = torch.randn(1025, 20) + 300
    ours = theirs[:, :12] + torch.randn(1025, 12) / 2
    evaluator = Relation(neighbours=neighbours)
    for batch in zip(ours.split(100), theirs.split(100), strict=True):
        evaluator.update(Outputs(embedding=batch[0]), Outputs(embedding=batch[1]), Targets())
    expected = np.corrcoef(torch.pdist(ours.double()), torch.pdist(theirs.double()))[0, 1]
    assert evaluator.compute()["relation.distance_correlation"] == pytest.approx(expected, abs=tolerance)


def test_a_student_trains_at_one_size_and_is_scored_and_saved_at_another(images):
    tables = recipe(images, student=custom("plain", [32, 64], train_size=16), loss={"hint": {"features": ["stage2"]}})
    small = kdforge.run(tables | {"student": custom("plain", [16, 32])}).folder
    result = kdforge.run(tables)
    assert distance(result.folder, small) == 0
    assert (
        result.record["costs"]["student"]["multiply_adds"]
        > 3 * json.loads((small / "result.json").read_text())["costs"]["student"]["multiply_adds"]
    )
    assert kdforge.load(result.folder).student.input_form.size == (32, 64)
    with pytest.raises(UserError, match=r"student\.train_size: .* 16 x 16"):
        job_of(recipe(images, student=custom("Tutorial", train_size=16)))


@pytest.mark.skipif(not shutil.which("c++"), reason="compiling for a CPU needs a C++ compiler")
def test_a_compiled_student_learns_the_same_and_keeps_its_features(images):
    tables = recipe(images, loss={"ce": {}, "gram": {"features": ["stage3"]}}, train={"optimizer": "sgd", "epochs": 1})
    assert distance(kdforge.run(tables, set=["train.compile=true"]).folder, kdforge.run(tables).folder) < 1e-5
