"""Several labels a sample, and numbers to predict."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, mean_absolute_error, r2_score

import kdforge
from helpers import custom, dataset, distance, job_of, output, recipe, stop_at
from kdforge import Outputs, Targets, UserError, build_loss
from kdforge.testing import check_loss
from kdforge_plugins.classify.probe import fit_probe
from kdforge_plugins.classify.thresholds import Thresholds
from kdforge_plugins.evaluators.multilabel import average_precisions
from test_text import texts, write_model, write_table

CHANNELS = ["red", "green", "blue"]
TINY_RESNET = {"use": "timm", "model": "test_resnet", "pretrained": False, "size": 32}
LOSSES = {"several": {"bce": {}, "bce_teacher": {}}, "numbers": {"mse": {}, "mse_teacher": {}}}


@pytest.fixture(scope="module")
def lamps(tmp_path_factory):
    """Each channel is lit or not. The numbers are how bright two of them are, in very different units."""
    root, random, rows = tmp_path_factory.mktemp("lamps"), np.random.default_rng(0), []
    for number in range(120):
        lit = random.random(3) < 0.5
        levels = np.where(lit, random.uniform(150, 220, 3), random.uniform(20, 60, 3))
        pixels = (levels + random.normal(0, 15, (16, 16, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(root / f"{number}.png")
        tags = json.dumps([name for name, on in zip(CHANNELS, lit, strict=True) if on])
        rows.append([f"{number}.png", "val" if number >= 90 else "train", tags, 5000 + levels[0], levels[2] / 1e4])
    write_table(root / "all.csv", rows, ["image", "split", "tags", "lux", "watts"])
    return root


def on_lamps(lamps, kind, **changes):
    columns = {"label_column": "tags"} if kind == "several" else {"label_columns": ["lux", "watts"]}
    data = {"path": str(lamps / "all.csv"), "labels": kind, **columns}
    return recipe(lamps, **{"data": data, "loss": LOSSES[kind], "student": TINY_RESNET} | changes)


def trained(lamps, kind, folder, **changes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KDFORGE_CACHE", str(folder / "cache"))
        tables = on_lamps(lamps, kind, report=True, train={"epochs": 8, "eval_every": 8}, **changes)
        return kdforge.run(tables, out=folder / "run", quiet=True)


@pytest.fixture(scope="module")
def tagger(lamps, tmp_path_factory):
    return trained(lamps, "several", tmp_path_factory.mktemp("tagger"))


@pytest.fixture(scope="module")
def meter(lamps, tmp_path_factory):
    return trained(lamps, "numbers", tmp_path_factory.mktemp("meter"), student=TINY_RESNET | {"embedding": 8})


def validation(lamps):
    table = pandas.read_csv(lamps / "all.csv").query("split == 'val'")
    return table, [lamps / name for name in table["image"]]


def test_several_labels_are_learned_and_scored_as_scikit_learn_scores_their_predictions(tagger, lamps, capsys):
    table, files = validation(lamps)
    classes, rows = tagger.record["classes"], kdforge.load(tagger.folder).predict(files, probabilities=True)
    truth = np.array([[name in json.loads(tags) for name in classes] for tags in table["tags"]])
    odds = [list(row["probabilities"].values()) for row in rows]
    found = np.array([[name in row["labels"] for name in classes] for row in rows])
    assert min(tagger.metrics["student.map"], tagger.metrics["teacher.map"], tagger.metrics["student.micro_f1"]) > 0.9
    assert tagger.metrics["student.map"] == pytest.approx(average_precision_score(truth, odds))
    for average in ("micro", "macro"):
        assert tagger.metrics[f"student.{average}_f1"] == pytest.approx(f1_score(truth, found, average=average))
    assert json.loads(output(capsys, "eval", tagger.folder, "--json"))["metrics"].items() <= tagger.metrics.items()
    assert "Results by label" in tagger.report


def test_thresholds_come_from_training_samples_that_no_step_takes(lamps):
    plan = job_of(on_lamps(lamps, "several")).plan
    assert len(plan.withheld) == 9
    assert set(plan.withheld).isdisjoint(plan.schedule(plan.recipe.stages[0]).order.rows)
    table = pandas.read_csv(shutil.copytree(lamps, "other") / Path("all.csv"))
    table.loc[table["split"] == "val", "tags"] = '["red"]'
    table.to_csv("other/all.csv", index=False)
    runs = [kdforge.run(on_lamps(each, "several", train={"epochs": 1})) for each in (lamps, Path("other"))]
    first, second = (kdforge.load(run.folder).task.facts["thresholds"] for run in runs)
    assert first == second != [0.5] * 3


def test_a_common_label_gets_its_own_threshold_and_a_rare_one_the_shared():
    logits = torch.linspace(-5, 5, 101)[:, None].repeat(1, 3)
    fit = Thresholds()
    fit.update(Outputs(logits=logits), Outputs(), Targets(truth=(logits > torch.tensor([-2.05, 2.05, 4.85])).float()))
    low, high, rare = torch.tensor(fit.facts()["thresholds"]).logit().tolist()
    assert (low, high) == pytest.approx((-2.05, 2.05), abs=1e-3)
    assert rare < 3


def test_numbers_come_in_their_own_units_from_predict_and_plain_timm(meter, lamps):
    table, files = validation(lamps)
    given = [list(row["values"].values()) for row in kdforge.load(meter.folder).predict(files)]
    assert min(meter.metrics["student.r2"], meter.metrics["teacher.r2"]) > 0.85
    assert meter.metrics["student.r2"] == pytest.approx(r2_score(table[["lux", "watts"]], given), abs=1e-4)
    assert meter.metrics["student.mae"] == pytest.approx(mean_absolute_error(table[["lux", "watts"]], given), rel=1e-3)
    plain = timm.create_model(f"local-dir:{meter.folder}/student", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(plain))
    assert plain(prepare(Image.open(files[0]))[None])[0].tolist() == pytest.approx(given[0], rel=1e-4)
    assert "Results by column" in meter.report


def test_int8_keeps_a_small_number_beside_a_large_one(meter, lamps):
    table, files = validation(lamps)
    rows = kdforge.load(kdforge.export(meter.folder, int8=True, raw=True, out="m.onnx")).predict(files)
    assert r2_score(table["watts"], [row["values"]["watts"] for row in rows]) > 0.8


def test_an_exported_file_keeps_the_thresholds_and_can_be_scored_alone(tagger, lamps, capsys):
    file, files = kdforge.export(tagger.folder, out="t.onnx"), validation(lamps)[1]
    first, second = ([row["labels"] for row in kdforge.load(each).predict(files)] for each in (file, tagger.folder))
    assert list(map(set, first)) == list(map(set, second))
    output(capsys, "predict", file, *files[:3], "--top-k", 2, "--out", "found.csv")
    assert Path("found.csv").read_text().startswith("path,labels,confidences,top.1.label,top.1.confidence,top.2.label")


def test_a_student_goes_on_with_the_columns_that_remain(meter, lamps):
    changes = {"data.label_columns": ["watts"], "train.lr": 1e-12, "train.epochs": 1, "train.freeze": ["backbone"]}
    again, files = kdforge.run(start_from=meter.folder, set=changes), validation(lamps)[1]
    before, after = (
        [row["values"]["watts"] for row in kdforge.load(run.folder).predict(files)] for run in (meter, again)
    )
    assert after == pytest.approx(before, rel=1e-3)


def test_a_stopped_run_on_numbers_ends_where_it_would_have(lamps):
    tables = on_lamps(lamps, "numbers", augment={"views": 2, "cutmix": 1}, student=custom("plain"))
    stop_at(7, tables)
    assert distance(kdforge.resume("out").folder, kdforge.run(tables).folder) == 0


@pytest.mark.parametrize("kind", LOSSES)
def test_compare_gives_a_table(lamps, kind):
    tables = on_lamps(lamps, kind, student=custom("plain"), train={"epochs": 1}, report=kind == "several")
    result = kdforge.compare(tables, seeds=1, quiet=True).record
    assert result["score"] == {"several": "map", "numbers": "r2"}[kind]
    *_, row = result["rows"]
    assert row["difference"]["low"] < row["difference"]["mean"] < row["difference"]["high"]


@pytest.mark.parametrize(("kind", "loss"), [("several", "ce"), ("numbers", "hkd")])
def test_a_loss_for_classes_is_refused(lamps, kind, loss):
    with pytest.raises(UserError, match=f"loss.{loss}: is for one class"):
        job_of(on_lamps(lamps, kind, loss={loss: {}}))


def table_of(header, cells, name="t.csv", **style):
    """Eight images, whose labels are these cells in turn."""
    for number in range(8):
        Image.new("RGB", (4, 4), (30 * number, 0, 0)).save(f"{number}.png")
    rows = [[f"{n}.png", "val" if n > 5 else "train", *cells[n % len(cells)]] for n in range(8)]
    return write_table(name, rows, ["image", "split", *header], **style)


def values_by_file(data):
    truth = data.train.truth(np.arange(len(data.train)), 0).tolist()
    return [own for _, own in sorted(zip((source.name for source in data.train.sources), truth, strict=True))]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        (["labels"], [["a b|c"], ["a b"], ["c"]]),
        (["tags"], [["c; a b;"], [" a b"], ["c"]]),
        (["label"], [["a b, c"], ["a b"], ["c"]]),
        (["label"], [['["a\\u0020b", "c"]'], ['["a b"]'], ['["c"]']]),
        (["label"], [["['a b' 'c']"], ["('a b',)"], ["{'c'}"]]),
        (["label"], [["[a b, c]"], ["[a b]"], ["[c]"]]),
        (["a b", "c"], [["1", "1.0"], ["TRUE", "0"], ["", "yes"]]),
    ],
)
def test_several_labels_are_read_as_people_write_them_and_init_finds_that_out(header, cells):
    path = table_of(header, cells)
    with pytest.raises(UserError) as refusal:
        dataset(path)
    assert refusal.value.fixes == {"data.labels": "several"}
    data = dataset(path, labels="several")
    assert (data.classes, values_by_file(data)[:3]) == (["a b", "c"], [[1, 1], [1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("cells", "classes", "first"),
    [
        (["0 10", "2", "10"], ["0", "2", "10"], [1, 0, 1]),
        (["[0, 1]", "[1, 0]", "[1, 1]"], ["0", "1"], [0, 1]),
        (["[0, 2]", "[1]", "[]"], ["0", "1", "2"], [1, 0, 1]),
        (["sky sea", "sky", "sea"], ["sea", "sky"], [1, 1]),
    ],
)
def test_lists_of_numbers_are_places_unless_they_are_flags(cells, classes, first):
    data = dataset(table_of(["label"], [[cell] for cell in cells]), labels="several")
    assert (data.classes, values_by_file(data)[0]) == (classes, first)


def test_an_empty_cell_is_never_guessed_at():
    path = table_of(["label"], [["a|b"], [""], ["b"]])
    with pytest.raises(UserError, match=r"empty_labels: can't tell .*t\.csv, row 3"):
        dataset(path, labels="several")
    assert dataset(path, labels="several", empty_labels="unlabelled").train.labelled.sum() == 4
    assert values_by_file(dataset(path, labels="several", empty_labels="none"))[1] == [0, 0]


def test_an_image_may_have_a_row_for_each_label():
    path = table_of(["label"], [["traffic light"], ["car"]])
    path.write_text(path.read_text() + "0.png,train,car\n")
    assert values_by_file(dataset(path, labels="several"))[:2] == [[1, 1], [1, 0]]


def test_numbers_may_have_gaps_and_a_decimal_comma_but_no_words():
    path = table_of(["x", "y"], [["2,5", "1e3"], ["NA", "-4"], ["3", ""]], delimiter=";")
    data = dataset(path, labels="numbers", label_columns=["X", "y"])
    np.testing.assert_equal(values_by_file(data)[:3], [[2.5, 1000], [np.nan, -4], [3, np.nan]])
    assert (data.facts["offsets"], data.facts["scales"]) == ([2.75, 498], [0.25, 502])
    for cell in ("1,250", "inf", "3 kg"):
        with pytest.raises(UserError, match=f'row 2: "{cell}"'):
            dataset(table_of(["label"], [[cell], ["3"]]), labels="numbers")
    with pytest.raises(UserError, match="doesn't vary"):
        dataset(table_of(["label"], [["3"]]), labels="numbers")
    with pytest.raises(UserError, match='could be any of "a", "b"'):
        dataset(table_of(["a", "b"], [["1", "2"], ["3", "5"]]), labels="numbers")


def test_parquet_gives_lists_of_classes_by_name():
    datasets = pytest.importorskip("datasets")
    pictures = [Image.new("RGB", (4, 4), (12 * number, 0, 0)) for number in range(20)]
    features = {"image": datasets.Image(), "labels": datasets.List(datasets.ClassLabel(names=["cat", "dog"]))}
    columns = {"image": pictures, "labels": [[0, 1], [1], [], None] * 5}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("train.parquet")
    data = dataset("train.parquet", labels="several")
    assert data.classes == ["cat", "dog"]
    assert (data.train.values.sum(0) + data.val.values.sum(0)).tolist() == [5, 10]
    assert data.train.labelled.sum() + data.val.labelled.sum() == 15


def test_init_finds_scores_beside_images(capsys):
    table_of(["price"], [[f"{number}.5"] for number in range(8)])
    output(capsys, "init", "t.csv")
    tables = tomllib.loads(Path("t.toml").read_text())
    assert (tables["data"]["labels"], list(tables["loss"])) == ("numbers", ["mse", "mse_teacher", "hint"])
    assert (tables["student"]["fit"], "cutmix" in tables["augment"]) == ("squash", False)


@pytest.mark.parametrize("kind", LOSSES)
def test_texts_go_from_init_to_plain_transformers(kind, capsys):
    def labels(text):
        if kind == "numbers":
            return 100.5 + 10 * ("good" in text or "great" in text) + text.count("the") / 10
        return json.dumps([word for word in ("good", "awful") if word in text])

    write_table("t.csv", [(text, labels(text)) for text, _ in texts(120, 0)], ("text", "label"))
    model = write_model(Path("bert").absolute(), num_hidden_layers=1)
    output(capsys, "init", "t.csv", "--teacher", model, "--student", model)
    rates = {"train.lr": 1e-2, "teacher.finetune": {"lr": 1e-2, "backbone_lr": 1e-2, "epochs": 6, "batch_size": 16}}
    result = kdforge.run("t.toml", set=rates | {"train.eval_every": 10, "train.batch_size": 16}, quiet=True)
    assert min(result.record["scores"].values()) > 0.8
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(result.folder / "student")
    tokens = transformers.AutoTokenizer.from_pretrained(result.folder / "student")("a good film", return_tensors="pt")
    student, logits = kdforge.load(result.folder), plain(**tokens).logits[0]
    if kind == "numbers":
        assert student.predict("a good film")[0]["values"] == {"label": pytest.approx(logits.item(), rel=1e-5)}
    else:
        odds = student.predict("a good film", probabilities=True)[0]["probabilities"]
        assert list(odds.values()) == pytest.approx(logits.sigmoid().tolist(), abs=1e-4)
        assert plain.config.problem_type == "multi_label_classification"


@given(st.integers(0, 10**6), st.integers(2, 30))
def test_average_precision_is_scikit_learns_even_with_ties(seed, count):
    random = np.random.default_rng(seed)
    scores, truth = random.integers(0, 5, (count, 3)), random.random((count, 3)) < 0.4
    expected = [
        average_precision_score(has, own) if has.any() else np.nan for has, own in zip(truth.T, scores.T, strict=True)
    ]
    np.testing.assert_allclose(average_precisions(scores, truth), expected)


def test_the_probe_for_several_labels_is_logistic_regression():
    points = torch.randn(300, 6)
    points = (points - points.mean(0)) / points.std(0, correction=0)
    truth = (points[:, :2] + torch.randn(300, 2) > torch.tensor([0.0, 1.5])).float()
    probe = fit_probe(points, truth, 2)
    for label in range(2):
        fit = LogisticRegression(alpha=float(probe["penalty"])).fit(points, truth[:, label])
        np.testing.assert_allclose(probe["weight"][label], fit.coef_[0], atol=0.03)


def test_the_losses_are_what_torch_gives_and_keep_the_contract():
    student, teacher = Outputs(logits=torch.randn(6, 3)), Outputs(logits=torch.randn(6, 3))
    truth = torch.rand(6, 3).round().index_fill(0, torch.tensor([5]), torch.nan)
    targets = Targets(truth=truth, extras={"scale": torch.full((6, 3), 2.0)})

    def value(name):
        return build_loss(name, student, teacher)(student, teacher, targets)

    yes_or_no = (torch.distributions.Bernoulli(logits=side.logits / 2) for side in (teacher, student))
    expected = {
        "bce": 3 * torch.nn.functional.binary_cross_entropy_with_logits(student.logits[:5], truth[:5]),
        "bce_teacher": 4 * torch.distributions.kl_divergence(*yes_or_no).sum(1).mean(),
        "mse": (student.logits - truth)[:5].square().mean() / 4,
        "mse_teacher": (student.logits - teacher.logits).square().mean() / 4,
    }
    for name, wanted in expected.items():
        torch.testing.assert_close(value(name), wanted)
        check_loss(name, extras={"targets.truth": torch.rand(7, 10).round()})
