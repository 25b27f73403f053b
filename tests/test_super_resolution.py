import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import kdforge
from helpers import NETS, built, distance, job_of
from kdforge import UserError
from kdforge.cli import main
from kdforge_plugins.vision.super_resolution.edsr import Edsr
from kdforge_plugins.vision.super_resolution.fidelity import psnr, ssim
from kdforge_plugins.vision.super_resolution.pixels import as_bytes, shrunk


def shapes(seed, size):
    random, picture = np.random.default_rng(seed), Image.new("RGB", size, "grey")
    for _ in range(30):
        corner = random.integers(0, size)
        ImageDraw.Draw(picture).ellipse(
            [*corner - 9, *corner + random.integers(0, 20, 2)], (*random.integers(256, size=3),)
        )
    return picture


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    root = tmp_path_factory.mktemp("photographs")
    (root / "trip").mkdir()
    for number in range(20):
        shapes(number, (61 + number, 75)).save(root / ("trip" if number % 2 else "") / f"{number}.png")
    shapes(0, (16, 16)).save(root / "icon.png")
    (root / "labels.csv").write_text("path,label\n0.png,1\n")
    return root


def recipe(photographs, **changes):
    return {
        "report": False,
        "data": {"use": "photographs", "path": str(photographs), "patch": 8, "tiles": 45},
        "augment": {"views": 2},
        "teacher": {"use": "edsr", "width": 8, "depth": 2, "train": {"steps": 4}},
        "student": {"use": "edsr", "width": 4, "depth": 1},
        "train": {"epochs": 2, "batch_size": 15, "optimizer": "sgd", "lr": 0.1, "precision": "fp32"},
        "loss": {"l1": {}, "l1_teacher": {}, "multiscale_relation": {"weight": 30}},
    } | changes


@pytest.fixture(scope="module")
def shipped(photographs, tmp_path_factory):
    root = tmp_path_factory.mktemp("shipped")
    settings = {"data.patch": 8, "data.tiles": 512, "teacher.train.steps": 120, "teacher.depth": 2, "train.epochs": 4}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KDFORGE_CACHE", str(root / "cache"))
        return kdforge.run("super_resolution", data=photographs, set=settings, out=root / "run")


def test_without_its_extra_a_run_says_so_before_it_trains(photographs, monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage.color", None)
    with pytest.raises(UserError, match=r'scikit-image .* "super-resolution" extra'):
        job_of(recipe(photographs))


def test_the_shipped_recipe_beats_bicubic_and_shows_crops(shipped):
    metrics = shipped.metrics
    for role in ("student", "teacher"):
        assert metrics[f"{role}.psnr"] > metrics["bicubic.psnr"] + 0.1
        assert metrics[f"{role}.ssim"] > metrics["bicubic.ssim"]
    assert shipped.record["scores"]["student"] == pytest.approx(metrics["student.psnr"])
    page = (shipped.folder / "report.html").read_text()
    assert [page.count(f"<figcaption>{role}") for role in ("bicubic, ", "student, ", "teacher, ", "truth")] == [2] * 4


def test_predict_writes_enlarged_pictures_and_overwrites_nothing(shipped, capsys):
    Path("in/deeper").mkdir(parents=True)
    for name, size in (("in/a.png", (31, 17)), ("in/deeper/a.jpg", (1, 5))):
        shapes(1, size).save(name)
    before = Path("in/a.png").read_bytes()
    assert main(["predict", str(shipped.folder), "in", "--out", "in", "--json"]) == 0
    sizes = {row["enlarged"]: Image.open(row["enlarged"]).size for row in json.loads(capsys.readouterr().out)}
    assert sizes == {"in/a-2.png": (62, 34), "in/a-3.png": (2, 10)}
    assert Path("in/a.png").read_bytes() == before


def test_pieces_and_onnx_give_what_one_pass_does(shipped):
    picture, predictor = shapes(2, (800, 390)), kdforge.load(shipped.folder)
    whole = as_bytes(predictor.student.cpu().enlarged(torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255))
    for student in (shipped.folder, kdforge.export(shipped.folder)):
        made = np.asarray(kdforge.load(student).predict(picture)[0]["image"], int)
        assert np.abs(made - whole[0]).max() <= 1


def test_eval_repeats_the_runs_scores(shipped, capsys):
    assert main(["eval", str(shipped.folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"].items() <= shipped.metrics.items()


def test_int8_keeps_the_bicubic_filter_exact(shipped):
    grey = torch.full((1, 12, 12, 3), 200, dtype=torch.uint8)
    exact, rounded = (
        kdforge.load(path).student(grey).prediction
        for path in (shipped.folder, kdforge.export(shipped.folder, int8=True, out="int8.onnx"))
    )
    assert 255 * (exact - rounded).abs().mean() < 0.5


def test_an_exported_file_is_scored_on_its_own(shipped, capsys):
    kdforge.export(shipped.folder, out="alone.onnx", quiet=True)
    Path("new").mkdir()
    shapes(99, (80, 80)).save("new/0.png")
    assert main(["eval", "alone.onnx", "--data", "new", "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    assert metrics["student.psnr"] > metrics["bicubic.psnr"]


def test_a_view_is_a_pair_and_validation_has_pictures_of_its_own(photographs):
    data = built({"use": "photographs", "path": str(photographs), "patch": 8, "scale": 3, "tiles": 40})
    rows = np.arange(40)
    (small,), sharp = data.train.inputs(rows, 1, [None]), as_bytes(data.train.truth(rows, 1))
    assert small.shape == (40, 8, 8, 3)
    assert np.array_equal(small, [shrunk(tile, 3) for tile in sharp])
    assert not np.array_equal(sharp, as_bytes(data.train.truth(rows, 0)))
    assert len({source.name for source in (*data.train.sources, *data.val.sources)}) == 18 + 2


def test_psnr_and_ssim_have_their_usual_values():
    grey = np.full((32, 32, 3), 100, np.uint8)
    lighter = grey + 10
    lighter[:2] = 0  # in the border
    assert psnr(lighter, grey, 2) == pytest.approx(20 * np.log10(255 / (10 * 219 / 255)))
    assert (psnr(grey, grey, 2), ssim(grey, grey, 2)) == pytest.approx((58.92, 1), abs=0.01)


def test_the_store_and_processes_change_nothing(photographs):
    first = kdforge.run(recipe(photographs)).folder
    assert distance(first, kdforge.run(recipe(photographs), set=["teacher.cache=false"], processes=2).folder) < 1e-4


def test_a_teacher_with_weights_is_not_trained_and_is_stored_whole(photographs, shipped):
    teacher = {"use": "edsr", "width": 16, "depth": 4, "weights": str(shipped.folder / "student/model.safetensors")}
    result = kdforge.run(recipe(photographs, teacher=teacher))
    assert result.metrics["teacher.psnr"] == pytest.approx(shipped.metrics["student.psnr"], abs=0.01)
    job = job_of(recipe(photographs, teacher=teacher))
    job.hardware.precision = "bf16"
    assert job.teacher.cache_of(0, job.data.train, ["prediction"]).layouts["prediction"].dtype == torch.float32


def test_your_own_network(photographs, capsys):
    own = {"use": "custom_enlarger", "file": NETS, "factory": "enlarger", "stages": ["0", "1"]}
    tables = recipe(photographs, student=own, teacher=own | {"train": {"steps": 0}})
    folder = kdforge.run(tables, set=["data.scale=3"]).folder
    assert "dB below a bicubic" in capsys.readouterr().err
    assert kdforge.load(folder).predict(shapes(0, (5, 4)))[0]["image"].size == (15, 12)
    with pytest.raises(UserError, match=r"doubler should make \(4, 3, 24, 24\)"):
        kdforge.run(tables, set=["data.scale=3", "student.factory=doubler"])


def test_compare_goes_by_psnr(photographs):
    record = kdforge.compare(recipe(photographs), seeds=1).record
    assert (record["score"], [row["role"] for row in record["rows"]]) == ("psnr", ["teacher", "baseline", "recipe"])


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_edsr_adds_its_detail_to_torchs_bicubic_enlargement(scale):
    net, small = Edsr(scale, 4, 1), torch.rand(2, 3, 7, 9)
    for parameter in net.last.parameters():
        torch.nn.init.zeros_(parameter)
    expected = torch.nn.functional.interpolate(small, scale_factor=scale, mode="bicubic")
    torch.testing.assert_close(net(small), expected)
