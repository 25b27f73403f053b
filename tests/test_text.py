import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import kdforge
from helpers import built, custom, dataset, distance, job_of, write_folders
from kdforge import Outputs, Targets, UserError, build_loss
from kdforge.cli import main
from kdforge_plugins.text.split import TextAugment

WORDS = {"0": ["bad", "awful"], "1": ["good", "great"], "": ["the", "film", "was", "very", "a"]}


def texts(count, seed):
    random = np.random.default_rng(seed)
    for number in range(count):
        label = str(number % 2)
        words = [*random.choice(WORDS[""], random.integers(2, 9)), *random.choice(WORDS[label], 3)]
        yield " ".join(random.permutation(words)), label


def write_table(path, rows, header=("text", "label"), **style):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **style).writerows([header, *rows])
    return Path(path)


def write_model(folder, family="Bert", extra=(), **settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *extra, *(w for each in WORDS.values() for w in each)]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "max_position_embeddings": 32}
    if family == "Bert":
        sizes |= {"intermediate_size": 32, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = getattr(transformers, f"{family}Config")(vocab_size=len(words), initializer_range=0.1, **sizes | settings)
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    (root / "data").mkdir()
    write_table(root / "data/train.csv", [*texts(64, 0), *((text, "") for text, _ in texts(11, 1))])
    write_table(root / "data/dev.csv", texts(23, 2))
    write_model(root / "bert")
    return root


def recipe(files, **changes):
    model = {"use": "transformers_text", "model": str(files / "bert")}
    return {
        "report": False,
        "data": {"path": str(files / "data")},
        "augment": {"views": 2, "drop": 0.1},
        "teacher": model,
        "student": model | {"layers": [1, 4], "max_length": 16},
        "train": {"epochs": 2, "batch_size": 15, "optimizer": "sgd", "lr": 0.05, "precision": "fp32"},
        "loss": {"ce": {}, "hkd": {}, "hidden": {}, "temporal_relation": {"features": ["layer1"]}, "rkd_distance": {}},
    } | changes


@pytest.fixture(scope="module")
def shipped(files):
    settings = {"teacher.model": str(files / "bert"), "student.model": str(files / "bert"), "student.layers": [1, 4]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KDFORGE_CACHE", str(files / "cache"))
        settings |= {"student.max_length": 16, "train.lr": 1e-2, "train.epochs": 10, "train.batch_size": 8}
        return kdforge.run("bert", data=files / "data", set=settings, out=files / "run")


def test_the_shipped_recipe_learns_and_reports(shipped):
    assert shipped.record["samples"] == {"train": 75, "labelled": 64, "val": 23}
    assert shipped.metrics["student.top1"] > 0.8
    assert "Results by class" in (shipped.folder / "report.html").read_text()


def test_plain_transformers_and_onnx_agree_with_predict(shipped):
    folder, given = shipped.folder / "student", ["a good film", "bad", "the film was very very awful " * 9]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        given, padding=True, truncation=True, return_tensors="pt"
    )
    confidences, labels = model(**tokens).logits.softmax(1).max(1)
    assert model.config.num_hidden_layers == 2
    for student in (shipped.folder, kdforge.export(shipped.folder)):
        rows = kdforge.load(student).predict(given)
        assert [row["label"] for row in rows] == [model.config.id2label[label] for label in labels.tolist()]
        assert [row["confidence"] for row in rows] == pytest.approx(confidences.tolist(), abs=1e-4)


def test_int8_leaves_the_mask_alone(shipped):
    rows = kdforge.load(kdforge.export(shipped.folder, int8=True)).predict(
        ["good great good", "the bad awful bad film"]
    )
    assert [row["label"] for row in rows] == ["1", "0"]


def test_predict_takes_words_and_files(shipped, files, capsys):
    Path("lines.txt").write_text("=good, great\n\nawful\n")
    assert (
        main(["predict", str(shipped.folder), "a bad film", "lines.txt", str(files / "data/dev.csv"), "--out=p.csv"])
        == 0
    )
    rows = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert (len(rows), [row["text"] for row in rows[:3]]) == (26, ["a bad film", "'=good, great", "awful"])
    assert main(["predict", str(shipped.folder), "line.txt"]) == 2
    assert "line.txt does not exist" in capsys.readouterr().err
    assert kdforge.load(shipped.folder).predict([("good", "bad \ud83d")])[0]["text"].startswith("good | bad")


def test_eval_repeats_the_runs_score(shipped, capsys):
    assert main(["eval", str(shipped.folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["student.top1"] == shipped.metrics["student.top1"]


def test_padding_the_store_and_processes_change_nothing(files):
    first = kdforge.run(recipe(files)).folder
    assert (
        distance(first, kdforge.run(recipe(files), set=["student.max_length=30", "teacher.cache=false"]).folder) < 1e-4
    )
    assert distance(first, kdforge.run(recipe(files), processes=2).folder) < 1e-4
    assert distance(first, kdforge.run(recipe(files), set=["loss.hidden.weight=0"]).folder) > 1e-3


@pytest.mark.parametrize("name", ["hidden", "temporal_relation"])
def test_what_lies_under_the_padding_never_reaches_a_loss(name):
    torch.manual_seed(0)
    ours, theirs, mask = torch.randn(3, 7, 5), torch.randn(3, 7, 5), torch.arange(7).expand(3, 7) < 4

    def value(length, mask=None):
        student, teacher = (Outputs(features={"x": side[:, :length]}, mask=mask) for side in (ours, theirs))
        return float(build_loss(name, student, teacher, features=["x"])(student, teacher, Targets()))

    assert value(7, mask) == pytest.approx(value(4))
    assert value(7) != pytest.approx(value(4))


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "GPT2"])
def test_a_student_of_chosen_layers_has_their_weights_and_ignores_its_batch(files, family):
    model = {"use": "transformers_text", "model": write_model(Path(family).absolute(), family)}
    job = job_of(recipe(files, teacher=model, student=model | {"layers": [1, 2], "max_length": 16}))
    (tokens,) = job.data.train.inputs(np.arange(20), 0, [job.student.input_form])
    ours, theirs = (
        job.student.eval()(tokens, ["features.layer1"]),
        job.teacher.models[0].model(tokens, ["features.layer1"]),
    )
    assert torch.allclose(ours.features["layer1"], theirs.features["layer1"], atol=1e-5)
    alone = job.student({key: part[5:6] for key, part in tokens.items()})
    assert torch.allclose(alone.embedding, ours.embedding[5], atol=1e-5)
    assert torch.allclose(alone.logits, ours.logits[5], atol=1e-5)


def test_another_tokenizer_allows_only_losses_on_whole_texts(files):
    other = write_model(Path("other").absolute(), extra=["so"], hidden_size=8)
    student = {"use": "transformers_text", "model": other, "max_length": 16}
    with pytest.raises(
        UserError, match=r"(?s)loss.hidden: .*tokenizers differ.*temporal_relation: .*tokenizers differ"
    ):
        kdforge.run(recipe(files, student=student))
    job = job_of(recipe(files, student=student, loss={"hkd": {}, "rkd_distance": {}}))
    ours, theirs = job.data.train.inputs(
        np.arange(1), 0, [job.student.input_form, job.teacher.models[0].model.input_form]
    )
    assert ours["input_ids"][0, 1] == theirs["input_ids"][0, 1] + 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [("student.layers=[1, 5]", "layers 1 to 4"), ("student.max_length=64", "at most 32"), ("loss.hint={}", "no map")],
)
def test_mistakes(files, setting, message):
    with pytest.raises(UserError, match=message):
        kdforge.run(recipe(files), set=[setting])


def test_a_model_of_another_kind_is_refused(files):
    with pytest.raises(UserError, match='"text" gives another kind of sample than plain takes'):
        kdforge.run(recipe(files, student=custom("plain")), set=["teacher.max_length=16"])


def test_every_format_gives_the_same_samples():
    rows = [*texts(30, 0), ('"Bad, I said', "0"), ('a "good" film"', "1"), ("NA", "1"), ("no label", None)]
    frame = pandas.DataFrame([(text, label and int(label)) for text, label in rows], columns=["Sentence", "label"])
    frame.to_csv("floats.csv", sep=";", index=False, encoding="utf-8-sig")
    frame.to_csv("quoted.tsv", sep="\t", index=False)
    frame.to_json("rows.jsonl", orient="records", lines=True)
    frame.to_parquet("rows.parquet")
    Path("bare.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t{label or ''}\n" for text, label in rows))
    Path("more.txt").write_text("no label\n")
    clean = dataset(write_table("clean.csv", rows))
    assert (clean.classes, len(clean.train) + len(clean.val)) == (["0", "1"], 34)
    for file in ("floats.csv", "quoted.tsv", "bare.tsv", "rows.jsonl"):
        assert dataset(file).contents() == clean.contents(), file
    assert built({"use": "text", "path": "rows.parquet"}).contents() == clean.contents()
    assert dataset(write_table("few.csv", rows[:-1]), unlabelled="more.txt").contents() == clean.contents()


def test_class_names_come_from_the_datasets_library():
    import datasets

    sentences, labels = zip(*texts(20, 0), strict=True)
    table = datasets.Dataset.from_dict(
        {"idx": range(21), "sentence": [*sentences, "a"], "label": [*map(int, labels), -1]}
    )
    table.cast_column("label", datasets.ClassLabel(names=["sour", "kind"])).to_parquet("hub/train.parquet")
    for place in ({"path": "hub"}, {"name": str(Path("hub").absolute())}):
        data = built({"use": "text"} | place)
        assert (data.classes, int((~data.train.labelled).sum())) == (["sour", "kind"], 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,stars\ngood,5\n", "which column .* holds the labels"),
        ("a.csv", "text,label\ngood,1\n,0\nbad,0\n", "a.csv, row 3: has no text"),
        ("a.csv", "text,label\ngood,1\nbad,0\nfilm,NA\n", "numbers, except 'NA'"),
        ("a.csv", "question,sentence,label\na,b,1\n", "could each be the text"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', "labels are lists"),
        ("a.jsonl", '{"text": "a", "label": 1}\n[1]\n', "line 2 of .* is not one JSON object"),
    ],
)
def test_bad_tables(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        dataset(name)


def test_notes_beside_images_leave_them_images():
    write_folders(Path("pets"), {"red": 4, "blue": 4})
    write_table("pets/notes.csv", [("fine", "me")], header=("comment", "by"))
    assert dataset("pets").task == "classification"


def test_init_writes_a_recipe_that_runs(files):
    assert main(["init", str(files / "data")]) == 0
    models = {f"{role}.model": str(files / "bert") for role in ("teacher", "student")}
    result = kdforge.run("data.toml", set=models | {"train.epochs": 1, "report": False, "teacher.allow_chance": True})
    assert result.record["models"]["teacher"].endswith("fine-tuned")


@given(st.text("ab \n", min_size=1), st.floats(0, 1), st.floats(0, 0.99), st.randoms())
def test_augmenting_keeps_some_words_in_their_order(text, span, drop, draw):
    kept, words = TextAugment(span=span, drop=drop).changed(text, draw).split(), iter(text.split())
    assert bool(kept) == bool(text.split())
    assert all(word in words for word in kept)


def numbered(count):
    """Different texts, whose last word gives the label."""
    words = WORDS[""]
    return [
        (f"{words[n % 5]} {words[n // 5 % 5]} {words[n // 25 % 5]} {WORDS[str(n % 2)][0]}", str(n % 2))
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("header", "key"), [(("body", "title", "label"), "text"), (("text", "title", "label"), "pair")]
)
def test_predict_reads_the_columns_that_were_trained_on(files, header, key):
    table = write_table("t.csv", [("the film", *row) for row in numbered(60)], header)
    tables = recipe(files, data={"use": "text", "path": "t.csv", f"{key}_column": "title"}, train={"epochs": 1})
    folder = kdforge.run(tables).folder
    expected = [f"{'the film | ' * (key == 'pair')}{text}" for text, _ in numbered(60)]
    assert [row["text"] for row in kdforge.load(folder).predict(table)] == expected
    other = write_table("other.csv", [("a film",)], ["text"])
    if key == "pair":
        with pytest.raises(UserError, match='no column "title"'):
            kdforge.load(folder).predict(other)
    else:
        assert kdforge.load(folder).predict(other)[0]["text"] == "a film"


def test_the_length_follows_the_texts_and_the_share_that_is_cut_is_told(files):
    model = {"use": "transformers_text", "model": write_model("long", max_position_embeddings=200)}
    write_table("t.csv", [(f"{'very ' * 140}{text}", label) for text, label in numbered(40)])
    tables = recipe(files, data={"path": "t.csv"}, teacher=model, student=model, train={"epochs": 1})
    result = kdforge.run(tables)
    assert (kdforge.load(result.folder).student.input_form.max_length, result.record["findings"]) == (160, [])
    cut = kdforge.run(tables, set={"student.max_length": 16}).record["findings"]
    assert cut == ["100.0% of the texts are cut at 16 tokens."]


@pytest.mark.parametrize(
    ("more", "message"),
    [([("a", "NA"), ("the", "?")] * 9, "except '\\?', 'NA'"), ([("Total", "20")], "row 42 is a row of totals")],
)
def test_marks_and_totals_are_no_classes(more, message):
    with pytest.raises(UserError, match=message):
        dataset(write_table("t.csv", numbered(40) + more))


@given(st.integers(0, 39), st.integers(0, 39), st.sampled_from(["\t", ","]))
def test_stray_quotes_never_lose_rows(opened, closed, separator):
    rows = [('"' * (n == opened) + text + '"' * (n == closed), label) for n, (text, label) in enumerate(numbered(40))]
    lines = ["text" + separator + "label", *map(separator.join, rows), "a last row with no label"]
    Path("t.csv").write_text("\n".join(lines))
    if separator == "," and opened != closed:
        with pytest.raises(UserError, match="quote"):
            dataset("t.csv")
    else:
        data = dataset("t.csv")
        assert len(data.train) + len(data.val) == 41


@pytest.mark.parametrize("separator", ["\t", ","])
def test_a_quoted_text_may_span_lines(separator):
    data = dataset(
        write_table("t.csv", [(f"{text}, yes\nand more", y) for text, y in numbered(40)], delimiter=separator)
    )
    assert len(data.train) + len(data.val) == 40


def test_a_model_that_classifies_its_last_token_is_padded_on_the_left(files):
    config = transformers.XLNetConfig(vocab_size=20, d_model=16, n_layer=2, n_head=2, d_inner=32, initializer_range=0.5)
    transformers.XLNetForSequenceClassification(config).save_pretrained(shutil.copytree(files / "bert", "xlnet"))
    model = {"use": "transformers_text", "model": str(Path("xlnet").absolute())}
    folder = kdforge.run(recipe(files, teacher=model, student=model)).folder
    given, plain = (
        ["bad", "the film was very very good"],
        transformers.pipeline("text-classification", folder / "student"),
    )
    confidences = [row["confidence"] for row in kdforge.load(folder).predict(given)]
    assert confidences == pytest.approx([plain(text)[0]["score"] for text in given], abs=1e-4)


def test_a_search_races_as_many_layers_as_the_size_allows(files):
    model = str(files / "bert")
    result = kdforge.search(files / "data", teacher=model, student=model, size=0.06, set={"train.batch_size": 32})
    assert result.record["file"]["bytes"] <= 60_000
    assert [trial["student"].rpartition(", ")[2] for trial in result.record["trials"][:2]] == ["2 layers", "1 layer"]
    assert not result.record["findings"]
    assert {trial["training"] for trial in result.record["trials"]} > {"class odds", "the labels alone"}


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_refitting_the_head_alone_tells_the_classes_apart(files, family):
    student = {"use": "transformers_text", "model": write_model("model", family)}
    job = job_of(recipe(files, student=student, teacher=student, loss={"ce": {}}))
    split, model = job.data.train.unmixed(), job.student
    rows = np.flatnonzero(split.labelled)

    def accuracy():
        logits = model.eval()(split.inputs(rows, 0, [model.input_form])[0]).logits
        return float((logits.argmax(1) == split.targets(rows, 0).labels).float().mean())

    before = accuracy()
    model.refit_head(split, rows)
    assert before < 0.7 < 0.85 < accuracy()
