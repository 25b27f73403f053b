"""Export, int8, pruning, fake quantisation and calibration."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import timm
import torch
from onnx.numpy_helper import to_array

import kdforge
from helpers import ROOT, custom, distance, recipe, supervised
from kdforge import Outputs, Targets
from kdforge.cli import main
from kdforge.engine.step import Step
from kdforge.runtime.errors import Interrupted
from kdforge_plugins.classify.temperature import Temperature
from kdforge_plugins.formats import onnx_file

TINY_RESNET = {"use": "timm", "model": "test_resnet", "pretrained": False, "size": 32}
PRUNE = {"transform": {"prune": {"multiply_adds": 0.6, "multiple": 4}}}
QUANTIZE = {"transform": {"quantize": {}}}


@pytest.fixture
def run(images):
    tables = supervised(images, student=TINY_RESNET | {"embedding": 8}, train={"epochs": 6}, report=True)
    return kdforge.run(tables, out="run", quiet=True).folder


def same_predictions(first, second, images, tolerance=1e-4):
    ours, theirs = (kdforge.load(each).predict(images / "val") for each in (first, second))
    assert ours == [row | {"confidence": pytest.approx(row["confidence"], abs=tolerance)} for row in theirs]


def test_an_onnx_file_stands_in_for_its_run_and_needs_no_torch(run, images, capsys):
    assert main(["export", "run", "--embedding", "--out", "student.onnx"]) == 0
    assert "student.onnx" in (run / "report.html").read_text()
    assert str(ROOT).encode() not in Path("student.onnx").read_bytes()
    same_predictions("student.onnx", run, images)
    torch.testing.assert_close(*(kdforge.load(each).embed(images / "val") for each in (run, "student.onnx")))
    scores = []
    for arguments in (["run"], ["student.onnx", "--data", str(images)]):
        capsys.readouterr()
        assert main(["eval", *arguments, "--json"]) == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0] == scores[1]
    assert main(["eval", "student.onnx"]) == main(["export", "run", "--out", "student.onnx"]) == 2

    documented = (ROOT / "docs/deploy.md").read_text().split("```python")[1].split("```")[0]
    script = documented.replace("cat.jpg", str(file := next(images.glob("val/red/*"))))
    script += "print(np.exp(logits).max() / np.exp(logits).sum()); import sys; assert 'torch' not in sys.modules"
    label, confidence = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    (row,) = kdforge.load(run).predict(file)
    assert (label, float(confidence)) == (row["label"], pytest.approx(row["confidence"], abs=1e-4))


def test_a_pt2_file_takes_any_batch_and_is_never_loaded_for_a_user(run):
    file, about = kdforge.export(run, format="pt2"), {"kdforge.json": ""}
    module = torch.export.load(file, extra_files=about).module()
    assert json.loads(about["kdforge.json"])["classes"] == ["blue", "green", "red"]
    pixels = torch.randn(5, 3, 32, 32)
    plain = timm.create_model(f"local-dir:{run}/student", pretrained=True).eval()
    torch.testing.assert_close(module(pixels)[0], plain(pixels), atol=1e-4, rtol=1e-4)
    with pytest.raises(kdforge.UserError, match="can run code"):
        kdforge.load(file)


def test_int8_is_smaller_cannot_saturate_and_is_scored_on_its_runs_data(run, images):
    file = kdforge.export(run, int8=True)
    weights = [to_array(t) for t in onnx.load(file).graph.initializer if t.data_type == onnx.TensorProto.INT8]
    assert sum(part.size for part in weights) > 0.9 * kdforge.load(run).student.parameter_count()
    assert 2 * 255 * max(int(abs(part).max()) for part in weights) < 2**15
    same_predictions(file, run, images, tolerance=0.1)
    assert main(["eval", str(file)]) == 0


@pytest.mark.parametrize(("int8", "words"), [(False, "differ from the student's"), (True, "top1 falls")])
def test_a_file_that_disagrees_is_not_kept(run, monkeypatch, int8, words):
    name = "quantise" if int8 else "write"
    write = getattr(onnx_file.Onnx, name)

    def spoiled(*arguments):
        outcome, path = write(*arguments), arguments[3 if int8 else 2]
        model = onnx.load(path)
        next(node for node in model.graph.node if "logits" in node.output).output[0] = "right"
        model.graph.node.append(onnx.helper.make_node("Neg", ["right"], ["logits"]))
        onnx.save(model, path)
        return outcome

    monkeypatch.setattr(onnx_file.Onnx, name, spoiled)
    with pytest.raises(kdforge.RunError, match=words):
        kdforge.export(run, int8=int8)
    assert not list(run.rglob("*.onnx"))


@pytest.mark.parametrize(
    "student", [TINY_RESNET | {"embedding": 8}, TINY_RESNET | {"model": "test_efficientnet"}, custom("Tutorial")]
)
def test_a_pruned_student_is_smaller_trains_with_projections_and_loads(images, student):
    losses = {"ce": {}, "feature": {"features": ["stage4"]}}
    prune = {"transform": {"prune": {"multiply_adds": 0.6, "multiple": 1}}}
    whole = kdforge.run(recipe(images, student=student, loss=losses, train={"epochs": 1}))
    pruned = kdforge.run(recipe(images, student=student, loss=losses, train={"epochs": 1}, stage=[{}, prune]))
    before, after = (result.record["costs"]["student"] for result in (whole, pruned))
    assert 0.3 < after["multiply_adds"] / before["multiply_adds"] <= 0.6
    assert kdforge.load(pruned.folder).student.parameter_count() == after["parameters"] < before["parameters"]


def test_a_latency_budget_that_cannot_be_met_is_refused_before_training(images):
    stages = [{}, {"transform": {"prune": {"latency_ms": 1e-6}}}]
    with pytest.raises(kdforge.UserError, match=r"prune\.latency_ms: 1e-06 ms can't be met.* is [\d.]+ ms"):
        kdforge.run(supervised(images, stage=stages), out="run")
    assert not Path("run").exists()


def test_a_run_that_prunes_and_quantises_resumes_exactly_and_exports_its_own_ranges(images, monkeypatch):
    tables = recipe(images, student=TINY_RESNET, stage=[{"epochs": 4}, PRUNE, QUANTIZE], calibrate=True)
    kdforge.run(tables, out="whole")
    step, stops = Step.__call__, [21, 29]

    def stopping(self, batch, number, *others):
        if number in stops:
            stops.remove(number)
            raise Interrupted
        return step(self, batch, number, *others)

    monkeypatch.setattr(Step, "__call__", stopping)
    for _ in range(2):
        with pytest.raises(Interrupted):
            kdforge.run(tables, out="run", resume=True)
    kdforge.run(tables | {"export": {}}, out="run", resume=True)
    assert distance("run", "whole") == 0
    same_predictions("run/exports/student.int8.onnx", "run", images, tolerance=0.05)
    ranges = kdforge.load("run").student.ranges
    assert ranges.log_factors.abs().max() > 1e-3
    scales = [float(to_array(t)) for t in onnx.load("run/exports/student.int8.onnx").graph.initializer if not t.dims]
    assert all(pytest.approx((high - low) / 255, rel=1e-4) in scales for low, high in ranges._fixed)


def test_two_processes_prune_and_quantise_alike(images):
    tables = recipe(images, stage=[PRUNE, QUANTIZE], train={"epochs": 1, "optimizer": "sgd", "lr": 1e-3})
    assert distance(kdforge.run(tables).folder, kdforge.run(tables, processes=2).folder) < 1e-3


def test_a_temperature_undoes_known_overconfidence(run):
    torch.manual_seed(0)
    logits = 2 * torch.randn(8000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    data = type("Data", (), {"val": Targets(labels=labels)})
    fit = Temperature(kdforge.load(run).student, data)
    fit.update(Outputs(logits=3 * logits), Outputs(), Targets(labels=labels))
    metrics = fit.compute()
    assert metrics["calibration.temperature"] == pytest.approx(3, rel=0.06)
    assert metrics["calibration.ece_after"] < 0.03 < 0.15 < metrics["calibration.ece_before"]


def test_calibration_reaches_predict_and_plain_timm(run, images):
    shutil.copytree(run, "before")
    temperature, pixels = kdforge.calibrate(run)["calibration.temperature"], torch.randn(2, 3, 32, 32)
    old, new = (
        timm.create_model(f"local-dir:{each}/student", pretrained=True).eval()(pixels) for each in ("before", run)
    )
    assert abs(temperature - 1) > 0.01
    torch.testing.assert_close(new, old / temperature)
    torch.testing.assert_close(kdforge.load(run).student.outputs_of(pixels, ()).logits, new, atol=1e-4, rtol=1e-4)
    assert "calibration.ece_after" in (run / "report.html").read_text()


def test_a_temperature_that_harms_the_other_half_is_not_kept(run):
    student, labels = kdforge.load(run).student, torch.zeros(40, dtype=torch.long)
    before = student.classifier.weight.clone()
    logits = torch.tensor([[6.0, 0, 0]]).repeat(40, 1)
    logits[::4] = logits[0].roll(1)  # mistakes in the fitted half alone
    calibration = Temperature(student, SimpleNamespace(val=SimpleNamespace(labelled=labels >= 0)))
    calibration.update(kdforge.Outputs(logits=logits), kdforge.Outputs(), kdforge.Targets(labels=labels))
    calibration.apply(metrics := calibration.compute())
    assert metrics["calibration.ece_after"] == metrics["calibration.ece_before"]
    assert student.classifier.weight.equal(before)


def test_a_run_stopped_during_its_export_finishes_it_on_resume(images):
    folder = kdforge.run(recipe(images, export={"format": "pt2"})).folder
    before = (folder / "student/model.safetensors").stat().st_mtime_ns
    for file in ("exports.json", "exports/student.pt2"):
        (folder / file).unlink()
    kdforge.resume(folder)
    assert (folder / "exports/student.pt2").exists()
    assert (folder / "student/model.safetensors").stat().st_mtime_ns == before


def test_a_student_too_large_for_onnx_is_refused_before_it_trains(images, monkeypatch):
    monkeypatch.setattr(onnx_file, "MOST_BYTES", 100)
    with pytest.raises(kdforge.UserError, match=r"export\.format: .* 2 GB"):
        kdforge.run(supervised(images, export={}), out="out")
    assert not Path("out").exists()
