"""Class names in place of labels, a few labels, suggestions, and pools."""

import csv
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kdforge
from helpers import COLOURS, custom, dataset, distance, job_of, output, picture, recipe, stop_at, write_folders
from kdforge import UserError
from kdforge.data.order import Order
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge_plugins.classify.guessing import Neighbours, guessed
from kdforge_plugins.classify.suggesting import doubted, most_informative
from kdforge_plugins.tables.class_names import described
from kdforge_plugins.vision.classify.offers import for_images
from kdforge_plugins.vision.datasets import pool
from test_text import texts, write_model, write_table

NAMES = list(COLOURS)


def write_image_text(folder, family="CLIP", steps=0):
    """With `steps`, it learns the colours' names."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "photo", "of", "crimson", *COLOURS]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(words), "max_position_embeddings": 16, "bos_token_id": 2, "eos_token_id": 3}
    config = getattr(transformers, f"{family}Config")(
        text_config=sizes | tokens | {"pad_token_id": 0}, vision_config=sizes | {"image_size": 32, "patch_size": 16}
    )
    torch.manual_seed(0)
    model, random = transformers.AutoModel.from_config(config), np.random.default_rng(0)
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    pixels = processor([picture(name, random) for name in NAMES], return_tensors="pt")["pixel_values"]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        prompt = ("{}", "a photo of {}.", "a photo of a {}.", "a close-up photo of the {}.")[step % 4]
        ids = tokenizer([prompt.format(name) for name in NAMES], return_tensors="pt")["input_ids"]
        optimizer.zero_grad()
        model(input_ids=ids, pixel_values=pixels, return_loss=True).loss.backward()
        optimizer.step()
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_image_text(tmp_path_factory.mktemp("clip"), steps=60)


def write_loose(root, counts, seed=0):
    """In one folder, with the truth only in each file's name."""
    root.mkdir(parents=True, exist_ok=True)
    for path in list(write_folders(root.with_name("sorted") / str(seed), counts, seed).glob("*/*")):
        path.rename(root / path.name)
    shutil.rmtree(root.with_name("sorted"))
    return root


def by_name(path, clip, names=NAMES, **changes):
    teacher = {"use": "spreading", "members": [custom("wide"), {"use": "image_text", "model": clip}]}
    data = {"use": "folder", "path": str(path), "class_names": names}
    return recipe(path, **{"data": data, "teacher": teacher, "loss": {"hkd": {"temperature": 1}}} | changes)


def logits_of(job, split):
    fit_teacher(job.parts, job.plan)
    teacher, rows = job.teacher.plugin, np.arange(len(split))
    inputs = split.inputs(rows, 0, [model.input_form for model in teacher.models])
    with torch.no_grad():
        return teacher.output("logits", [model(each, ()) for model, each in zip(teacher.models, inputs, strict=True)])


def clusters(sizes, seed=0, spread=0.25):
    random = torch.Generator().manual_seed(seed)
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    points = F.one_hot(truth, 16) + spread * torch.randn(len(truth), 16, generator=random)
    noise = torch.randn(len(truth), len(sizes), generator=random)
    return Neighbours([points]), truth, 2.0 * F.one_hot(truth, len(sizes)) + noise


def share_right(guesses, truth):
    return float((guesses.argmax(1) == truth).float().mean())


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_zero_shot_odds_are_the_librarys_own(tmp_path, family):
    folder, path = write_image_text(tmp_path / "model", family), tmp_path / "photos"
    path.mkdir()
    for number in range(12):
        picture(NAMES[number % 3], np.random.default_rng(number), (32, 32)).save(path / f"{number}.png")
    teacher = {"use": "image_text", "model": folder, "prompts": ["a photo of {}"], "crop_pct": 1.0}
    job = job_of(by_name(path, folder, teacher=teacher))
    images = [source.image() for source in job.data.val.sources]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")["pixel_values"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer([f"a photo of {name}" for name in NAMES], padding="max_length", max_length=16, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(folder)(ids["input_ids"], pixels).logits_per_image
    torch.testing.assert_close(logits_of(job, job.data.val).log_softmax(1), theirs.log_softmax(1), atol=1e-3, rtol=0)


def test_names_alone_give_a_student_and_no_accuracy(tmp_path, clip, capsys):
    photos = write_loose(tmp_path / "photos/2019", dict.fromkeys(NAMES, 14)).parent
    write_loose(photos / "2020", dict.fromkeys(NAMES, 14), seed=1)
    output(capsys, "init", photos, "--classes", "red, green,blue,", "--teacher", clip)
    tables = tomllib.loads(Path("photos.toml").read_text())
    assert tables["data"]["class_names"] == NAMES
    assert tables["teacher"]["members"][1] == {"use": "image_text", "model": clip}
    tables["teacher"]["members"][0], tables["student"] = custom("wide"), custom("plain")
    tables["train"] |= {"epochs": 12, "eval_every": 12, "batch_size": 16, "backbone_lr": 5e-3}
    tables["loss"].pop("hint")
    result = kdforge.run(tables, out="run")
    said, page = capsys.readouterr().out, Path("run/report.html").read_text()
    assert not [name for name in result.metrics if name.startswith(("student.top", "teacher.top"))]
    assert "agreement with the teacher is 100.0%. That is no accuracy" in said
    assert all(words in page for words in ("That is no accuracy", "least certain guesses", "guess: green"))
    fresh = [picture(name, np.random.default_rng(9)) for name in NAMES]
    assert [row["label"] for row in kdforge.load("run").predict(fresh)] == NAMES


def test_a_class_with_no_images_is_named_and_given_none(tmp_path, clip):
    photos = write_loose(tmp_path / "photos", {"red": 24, "blue": 24})
    findings = kdforge.run(by_name(photos, clip, train={"epochs": 1})).record["findings"]
    assert [finding for finding in findings if "gave no training sample to green," in finding]


def test_validation_labels_only_score(tmp_path, clip):
    for name, swapped in (("right", NAMES), ("wrong", NAMES[1:] + NAMES[:1])):
        write_loose(tmp_path / name / "train", dict.fromkeys(NAMES, 10))
        for true, given_as in zip(NAMES, swapped, strict=True):
            write_loose(tmp_path / name / "val" / given_as, {true: 8}, seed=1)
    right, wrong = (kdforge.run(by_name(tmp_path / name, clip)) for name in ("right", "wrong"))
    assert (right.metrics["teacher.top1"], wrong.metrics["teacher.top1"]) == (1, 0)
    assert distance(right.folder, wrong.folder) == 0
    with pytest.raises(UserError, match="give --against"):
        kdforge.compare(by_name(tmp_path / "right", clip))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff# flowers\r\nrose: a red rose; a rosebud\r\n\r\n tulip \r\n"),
        ("a.csv", "Class,Description,Prompt\nrose,a red rose,a rosebud\ntulip,,\n"),
        ("a.csv", "Flowers,,\nid,description,name\n1,a red rose,rose\n2,a rosebud,rose\n3,,tulip\n"),
        ("a.csv", "rose;a red rose\nrose;a rosebud\ntulip;\n"),
        ("a.json", json.dumps({"rose": ["a red rose", "a rosebud"], "tulip": []})),
    ],
)
def test_classes_come_from_a_file_as_people_write_one(name, text):
    Path(name).write_text(text, newline="")
    assert described(Path(name)) == {"rose": ["a red rose", "a rosebud"], "tulip": []}


def test_bad_names_are_refused_with_the_cause(images, capsys):
    for names, cause in (
        ("red", "does not exist"),
        ("red, Red, blue", "names both"),
        ("red, blue", "leaves out green"),
    ):
        assert cause in output(capsys, "init", images, "--classes", names, code=2)
    assert dataset(images, class_names=["Red", "Green", "Blue"]).classes == ["Red", "Green", "Blue"]


def test_spreading_and_balancing_improve_biased_guesses():
    neighbours, truth, by_name = clusters([80] * 5)
    by_name[:, 0] += 2
    none = torch.full_like(truth, -1)
    plain, balanced = (share_right(guessed(neighbours, none, 5, by_name, each), truth) for each in (False, True))
    assert share_right(by_name, truth) < 0.6
    assert balanced > max(plain, 0.9)


@pytest.mark.parametrize("sizes", [[400, 20], [400, 400, 20, 20], [400, 190, 90, 42, 20]])
def test_balancing_does_not_harm_classes_at_20_to_1(sizes):
    neighbours, truth, by_name = clusters(sizes)
    none = torch.full_like(truth, -1)
    plain, balanced = (guessed(neighbours, none, len(sizes), by_name, each) for each in (False, True))
    assert share_right(balanced, truth) >= max(share_right(plain, truth) - 0.01, share_right(by_name, truth))


def test_a_few_labels_spread_and_outweigh_names_that_mislead():
    neighbours, truth, by_name = clusters([80] * 5)
    labels = truth.masked_fill(torch.arange(400) % 80 >= 3, -1)
    for names in (None, by_name.roll(1, 1)):
        guesses = guessed(neighbours, labels, 5, names)
        assert share_right(guesses, truth) > 0.9
        assert share_right(guesses[labels >= 0], labels[labels >= 0]) == 1


def test_suggestions_cover_what_has_no_label_and_doubts_find_wrong_labels():
    neighbours, truth, _ = clusters([80, 80, 80, 30, 30], spread=0.15)
    labels = truth.masked_fill((truth > 1) | (torch.arange(300) % 8 > 0), -1)
    chosen = most_informative(neighbours, guessed(neighbours, labels, 5), labels, 6)
    assert set(truth[chosen].tolist()) >= {2, 3, 4}
    assert len(set(chosen)) == 6
    assert (labels[chosen] < 0).all()
    wrong = truth.clone()
    wrong[[5, 100]] = 2
    assert {row: int(odds.argmax()) for row, odds in doubted(neighbours, wrong, 5).items()} == {5: 0, 100: 1}


@given(st.integers(20, 200), st.integers(1, 19), st.integers(2, 16), st.floats(0.05, 0.9), st.integers(0, 3))
def test_each_batch_has_its_share_of_labels(count, labels, size, share, epoch):
    labelled = np.arange(count) < labels
    batches = Order(np.arange(count), size, 0, None, labelled, share).batches(epoch)
    quota = min(round(share * size), labels, size - 1)
    assert batches.shape == (-(-count // size), size)
    if quota > labels / count * size:
        assert (labelled[batches].sum(1) == quota).all()
        assert all(len(set(batch[labelled[batch]])) == quota for batch in batches)
    else:
        assert set(batches.ravel()) == set(range(count))


def test_suggest_writes_a_table_that_a_run_reads_back(tmp_path, clip, capsys):
    photos = write_loose(tmp_path / "photos", dict.fromkeys(NAMES, 12))
    before = kdforge.run(tables := by_name(photos, clip, train={"epochs": 1}), out="run")
    files = {path: path.read_bytes() for path in photos.iterdir()}
    output(capsys, "suggest", "run", "--count", 6)
    rows = list(csv.DictReader(Path("suggestions.csv").read_text().splitlines()))
    assert [row["guess"] for row in rows] == [Path(row["path"]).name.split("_")[1] for row in rows]
    assert {row["guess"] for row in rows} == set(NAMES)
    filled = [(row | {"label": row["guess"].upper() * (number < 5)}).values() for number, row in enumerate(rows)]
    write_table("suggestions.csv", filled, rows[0], delimiter=";")
    assert "already exists" in output(capsys, "suggest", "run", "--out", "suggestions.csv", code=2)
    assert files == {path: path.read_bytes() for path in photos.iterdir()}

    moved = photos.rename("moved")
    after = job_of(tables | {"data": tables["data"] | {"path": str(moved), "more_labels": "suggestions.csv"}}).data
    labelled = {Path(after.train.sources[row].name).name for row in np.flatnonzero(after.train.labelled)}
    assert labelled == {Path(row["path"]).name for row in rows[:5]}
    assert len(after.val) == before.record["samples"]["val"]
    again = kdforge.suggest_labels("run", count=99, data=moved, set={"data.more_labels": "suggestions.csv"})
    assert (again.name, len(again.read_text().splitlines())) == ("suggestions-2.csv", 1 + len(after.train) - 5)
    shutil.copy("suggestions.csv", moved)
    assert dataset(moved, class_names=NAMES).train.labelled.sum() == 5
    (moved / min(labelled)).unlink()
    with pytest.raises(UserError, match=r"no sample for suggestions\.csv, row"):
        dataset(moved, class_names=NAMES)


@given(st.integers(1, 40), st.integers(1, 12))
def test_the_nearest_do_not_depend_on_how_the_pool_is_cut(size, count):
    random = torch.Generator().manual_seed(0)
    queries, points = torch.randn(5, 4, generator=random), torch.randn(40, 4, generator=random)

    def found(size):
        parts = zip(torch.arange(40).split(size), points.split(size), strict=True)
        return pool.nearest(queries, ((list(map(str, rows.tolist())), part.clone) for rows, part in parts), count)

    assert found(size) == found(40)
    assert len(set(found(size))) == count


def test_a_pool_adds_its_nearest_images_and_no_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "AT_ONCE", 16)
    for split, seed in (("train", 0), ("val", 1)):
        write_folders(tmp_path / "data" / split, {"red": 16, "blue": 16}, seed)
    others = write_loose(tmp_path / "pool", dict.fromkeys(NAMES, 12), seed=2)
    for path in Path("data").glob("*/*/*"):
        Image.open(path).save(others / f"copy_{path.stem}.bmp")
    (others / "damaged.png").write_bytes(b"no image")
    tables = recipe(tmp_path / "data", data={"use": "folder", "path": "data", "pool": "pool", "pool_samples": 10})
    train = job_of(tables).data.train
    added = [Path(train.sources[row].name).name for row in np.flatnonzero(train.pooled)]
    assert (len(added), train.labelled.sum()) == (10, 32)
    assert {name.split("_")[1] for name in added} == {"red", "blue"}
    whole = kdforge.run(tables, out="whole")
    stop_at(3, tables)
    write_loose(others, {"red": 20}, seed=3)  # a run that has begun keeps what it drew
    assert distance(kdforge.resume("out").folder, whole.folder) == 0


def test_an_entailment_model_gives_the_pipelines_odds(tmp_path):
    labels = {0: "contradiction", 1: "entailment"}
    folder = write_model(tmp_path / "nli", id2label=labels, label2id={name: at for at, name in labels.items()})
    Path("texts.txt").write_text("\n".join(text for text, _ in texts(30, 0)))
    teacher = {"use": "zero_shot_text", "model": folder, "prompts": ["the film was {}"]}
    student, names = {"use": "transformers_text", "model": folder}, {"no": ["bad"], "yes": ["good"]}
    data = {"path": "texts.txt", "class_names": names}
    job = job_of(recipe(None, data=data, teacher=teacher, student=student, augment=None, loss={"hkd": {}}))
    pipeline = transformers.pipeline("zero-shot-classification", folder, device="cpu")
    for text, odds in zip(job.data.val.sources, logits_of(job, job.data.val).sigmoid(), strict=True):
        theirs = pipeline(text.parts[0], ["bad", "good"], hypothesis_template="the film was {}", multi_label=True)
        assert dict(zip(["bad", "good"], odds.tolist(), strict=True)) == pytest.approx(
            dict(zip(theirs["labels"], theirs["scores"], strict=True)), abs=1e-4
        )


def test_texts_go_from_names_to_a_student_and_to_suggestions(tmp_path, capsys):
    folder = write_model(tmp_path / "bert")
    write_table("reviews.csv", [("=" + text, "x") for text, _ in texts(40, 0)], ["review", "shop"])
    output(capsys, "init", "reviews.csv", "--classes", "bad, good", "--teacher", folder, "--student", folder)
    result = kdforge.run("reviews.toml", set={"train.epochs": 1, "report": False})
    assert (result.record["classes"], "agreement.top1" in result.metrics) == (["bad", "good"], True)
    rows = list(csv.DictReader(kdforge.suggest_labels(result.folder, count=3).read_text().splitlines()))
    assert [row["text"][:2] for row in rows] == ["'="] * 3
    write_table("suggestions.csv", [(row | {"label": "good"}).values() for row in rows], rows[0])
    assert dataset("reviews.csv", class_names=["bad", "good"], more_labels="suggestions.csv").train.labelled.sum() == 3


def test_init_and_search_spread_a_few_labels_by_themselves(tmp_path, capsys):
    write_folders(tmp_path / "pets", {"red": 4, "blue": 4, "unlabelled": 60})
    assert "names are not used" in output(capsys, "init", "pets")
    tables = tomllib.loads(Path("pets.toml").read_text())
    assert (tables["teacher"]["use"], len(tables["teacher"]["members"])) == ("spreading", 1)
    assert tables["train"]["labelled_share"] == 0.15
    context = kdforge.CandidateContext("classification", dataset("pets"), {"device": "cpu", "precision": "fp32"})
    assert {each.table["use"] for each in for_images(context) if each.role == "teacher"} == {"spreading"}
