import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.metrics import average_precision_score

import kdforge
from helpers import built, custom, distance, job_of, output, saved, stop_at, write_folders
from kdforge import EvaluatorContext, Outputs, Targets, UserError, build_loss
from kdforge_plugins.evaluators.index import Index
from kdforge_plugins.evaluators.neighbours import Neighbours
from kdforge_plugins.tables import streaming
from kdforge_plugins.text.lengths import _groups
from test_text import texts, write_model, write_table

GIVEN = ["a good film", "Bad", "the film was very very awful " * 9, "unknown words"]


def write_encoder(folder, base, pooling="mean", unit=True, prompts=None, dense=False, include_prompt=True):
    parts = [modules.Transformer(str(base), max_seq_length=20), modules.Pooling(16, pooling, include_prompt)]
    parts += [modules.Dense(16, 12)] * dense + [modules.Normalize()] * unit
    SentenceTransformer(modules=parts, prompts=prompts).save(str(folder), create_model_card=False)
    return str(folder)


def sentences(count, seed):
    return list(dict.fromkeys(text for text, _ in texts(count, seed)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedding")
    write_model(root / "bert", extra=("query", ":"))
    write_encoder(root / "teacher", root / "bert")
    (root / "corpus.txt").write_text("\n".join(sentences(160, 0)) + "\n")
    first, second = sentences(30, 1)[:24], sentences(30, 2)[:23]
    scores = np.random.default_rng(0).uniform(0, 5, 24).round(2)
    write_table(
        root / "pairs.csv", zip(first, [*second, first[0]], scores, strict=True), ("sentence1", "sentence2", "score")
    )
    return root


def recipe(files, **changes):
    model = {"use": "sentence_transformers", "model": str(files / "teacher")}
    return {
        "report": False,
        "data": {"use": "corpus", "path": str(files / "corpus.txt")},
        "augment": {"views": 2, "splice": 0.5, "span": 0.5},
        "teacher": model,
        "student": model | {"layers": [1, 2]},
        "train": {"epochs": 2, "batch_size": 32, "lr": 2e-3, "precision": "fp32"},
        "loss": {"align": {}, "bank": {"size": 100, "weight": 0.01}},
    } | changes


def of_images(images, **changes):
    tables = {
        "report": False,
        "data": {"use": "gallery", "path": str(images)},
        "augment": {"views": 1},
        "teacher": custom("wide", 48),
        "student": custom("plain"),
        "train": {"epochs": 2, "batch_size": 32, "precision": "fp32"},
        "loss": {"align": {}},
    } | changes
    return {key: table for key, table in tables.items() if table is not None}


@pytest.fixture(scope="module")
def shipped(files):
    settings = {"teacher.model": str(files / "teacher"), "student.model": str(files / "teacher")}
    settings |= {"student.layers": [3, 4], "train.batch_size": 32, "data.val_path": str(files / "pairs.csv")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KDFORGE_CACHE", str(files / "cache"))
        return kdforge.run("embedding", data=files / "corpus.txt", set=settings, out=files / "run")


def teacher_vectors(tables, given):
    (model,) = job_of(tables).teacher.plugin.models
    with torch.no_grad():
        return model(model.input_form.encoded([(text,) for text in given]), ["embedding"]).embedding.numpy()


@pytest.mark.parametrize(
    ("name", "settings", "prompt"),
    [
        ("mean", {}, None),
        ("cls", {"pooling": "cls", "unit": False, "dense": True}, None),
        ("prompted", {"prompts": {"query": "very good "}, "include_prompt": False}, "very good "),
        ("e5-small-v2", {}, "query: "),
    ],
)
def test_a_teacher_gives_its_librarys_vectors(files, name, settings, prompt):
    folder = write_encoder(Path(name).absolute(), files / "bert", **settings)
    tables = recipe(files, teacher={"use": "sentence_transformers", "model": folder})
    expected = SentenceTransformer(folder).encode(GIVEN, prompt=prompt)
    np.testing.assert_allclose(teacher_vectors(tables, GIVEN), expected, atol=1e-5)
    assert job_of(tables).data.facts["unit_length"] == settings.get("unit", True)


def test_the_shipped_recipe_scores_as_the_library_would(shipped, files):
    pairs, metrics = pandas.read_csv(files / "pairs.csv"), shipped.metrics
    corpus = list(dict.fromkeys((files / "corpus.txt").read_text().splitlines()))
    queries = list(dict.fromkeys([*pairs.sentence1, *pairs.sentence2]))
    corpus = [text for text in corpus if text not in queries]
    teacher, student = (SentenceTransformer(str(each)) for each in (files / "teacher", shipped.folder / "student"))
    for role, model in (("teacher", teacher), ("student", student)):
        cosines = (model.encode(list(pairs.sentence1)) * model.encode(list(pairs.sentence2))).sum(1)
        assert metrics[f"{role}.spearman"] == pytest.approx(spearmanr(cosines, pairs.score).statistic, abs=1e-3)
    assert shipped.record["scores"]["student"] == metrics["student.spearman"]
    wanted, found = (
        np.argsort(-model.encode(queries) @ teacher.encode(corpus).T)[:, :10] for model in (teacher, student)
    )
    overlap = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(wanted, found, strict=True)])
    assert metrics["student.teacher_index.overlap_at_10"] == pytest.approx(overlap, abs=0.01)
    assert overlap > 0.5
    assert "nearest" in (shipped.folder / "report.html").read_text()
    assert "student.embed(" in (shipped.folder / "student/README.md").read_text()


def assert_same_everywhere(run):
    """In kdforge, in the library and in an exported file. Returns the vectors."""
    vectors = kdforge.load(run).embed(GIVEN).numpy()
    np.testing.assert_allclose(SentenceTransformer(str(Path(run, "student"))).encode(GIVEN), vectors, atol=1e-5)
    file = kdforge.export(run, embedding=True, quiet=True)
    assert [each.name for each in onnxruntime.InferenceSession(file).get_outputs()] == ["embedding"]
    np.testing.assert_allclose(kdforge.load(file).embed(GIVEN), vectors, atol=1e-4)
    return vectors


def test_a_student_gives_the_same_unit_vectors_everywhere(shipped):
    np.testing.assert_allclose(np.linalg.norm(assert_same_everywhere(shipped.folder), axis=1), 1, atol=1e-5)


def test_a_static_student_with_nested_sizes(files, capsys):
    data = {"use": "corpus", "path": str(files / "corpus.txt"), "dimensions": [8, 4]}
    run = kdforge.run(recipe(files, data=data, student={"use": "static", "model": str(files / "teacher")}), out="out")
    assert run.metrics["student.overlap_at_10"] > 0.6 < run.metrics["student.overlap_at_10.4"]
    assert "student.teacher_index.overlap_at_10" not in run.metrics
    vectors = assert_same_everywhere("out")
    output(capsys, "embed", "out", *GIVEN, "--out", "short.npy", "--dimensions", 4)
    np.testing.assert_allclose(np.load("short.npy"), F.normalize(torch.tensor(vectors[:, :4])), atol=1e-6)
    assert "trained for 4, 8" in output(capsys, "embed", "out", "a", "--out", "x.npy", "--dimensions", 5, code=2)
    with pytest.raises(UserError, match="gives 16 dimensions"):
        job_of(recipe(files, data=data | {"dimensions": 17}))


def test_a_head_starts_at_the_least_squares_fit(files):
    student = {"use": "sentence_transformers", "model": str(files / "bert")}
    run = kdforge.run(recipe(files, student=student, train={"epochs": 0}), out="out")
    assert run.record["steps"] == 0
    assert run.metrics["student.cosine"] > 0.999


def test_embed_streams_every_kind_of_file_in_order(shipped, monkeypatch, capsys):
    monkeypatch.setattr(streaming, "_ROWS", 3)
    lines = [f'{text}, "very"\nbad' if number % 4 == 0 else text for number, text in enumerate(sentences(300, 5))]
    expected, frame = kdforge.load(shipped.folder).embed(lines).numpy(), pandas.DataFrame({"n": 1, "text": lines})
    Path("many").mkdir()
    frame.to_csv("many/a.csv", index=False)
    frame.to_json("many/b.jsonl", orient="records", lines=True)
    frame.to_parquet("many/c.parquet")
    Path("many/d.txt").write_text("\r\n".join(line.replace("\n", " ") for line in lines), encoding="utf-8-sig")
    output(capsys, "embed", shipped.folder, "many", "--out", "all.npy")
    np.testing.assert_allclose(np.load("all.npy"), np.tile(expected, (4, 1)), atol=1e-5)
    frame.rename(columns={"text": "asked"}).to_csv("other.csv", index=False)
    table = pandas.read_parquet(kdforge.embed(shipped.folder, Path("other.csv"), "a.parquet", column="asked"))
    assert list(table.text) == lines
    np.testing.assert_allclose(np.stack(table.embedding), expected, atol=1e-5)
    assert "--column" in output(capsys, "embed", shipped.folder, "other.csv", "--out", "x.npy", code=2)
    assert "already exists" in output(capsys, "embed", shipped.folder, "a", "--out", "all.npy", code=2)
    assert "kdforge embed" in output(capsys, "predict", shipped.folder, "a film", code=2)
    Path("gap.csv").write_text("text,n\n" + "good,1\n" * 7 + ",1\n")
    assert "row 9 has no text" in output(capsys, "embed", shipped.folder, "gap.csv", "--out", "gap.npy", code=2)
    assert not Path("gap.npy").exists()


def test_a_file_of_vectors_teaches_as_its_model_does(files):
    corpus = (files / "corpus.txt").read_text().splitlines()
    vectors = SentenceTransformer(str(files / "teacher")).encode(corpus)
    np.save("vectors.npy", vectors)
    pandas.DataFrame({"id": "x", "text": corpus, "vector": list(vectors)})[::-1].to_parquet("vectors.parquet")
    plain = recipe(files, augment={"views": 1}, train={"epochs": 1, "optimizer": "sgd", "precision": "fp32"})
    kdforge.run(plain, out="model")
    for name in ("vectors.npy", "vectors.parquet"):
        kdforge.run(plain | {"teacher": {"use": "vectors", "path": name}}, out=name[-3:])
        assert distance("model", name[-3:]) < 1e-3
    with pytest.raises(UserError, match="can't teach changed ones"):
        kdforge.run(recipe(files, teacher={"use": "vectors", "path": "vectors.npy"}))
    np.save("short.npy", vectors[1:])
    np.save("holed.npy", vectors * (np.arange(len(vectors)) != 3)[:, None])
    np.save("pickled.npy", np.array([{}]))
    pandas.DataFrame({"text": corpus, "vector": list(vectors)})[1:].to_parquet("short.parquet")
    faults = {"short.npy": "rows, and the data has", "holed.npy": corpus[3], "pickled.npy": "no .npy file"}
    for name, fault in (faults | {"short.parquet": f"no vector for 1 texts: '{corpus[0]}"}).items():
        with pytest.raises(UserError, match=fault):
            job_of(plain | {"teacher": {"use": "vectors", "path": name}})


def test_two_processes_train_the_same_encoder(files):
    tables = recipe(files, student=recipe(files)["student"] | {"layers": [3, 4]})
    tables["train"] |= {"optimizer": "sgd", "epochs": 1, "batch_size": 31}
    one, two = (kdforge.run(tables, processes=count, out=str(count)) for count in (1, 2))
    assert two.record["hardware"]["processes"] == 2
    assert distance("1", "2") < 1e-4
    assert two.metrics == pytest.approx(one.metrics, abs=0.01)


@pytest.mark.parametrize(
    ("family", "settings"), [("Bert", {}), ("Roberta", {"pad_token_id": 0, "intermediate_size": 32})]
)
def test_a_table_stands_in_for_the_first_layers(files, family, settings):
    model = {"use": "sentence_transformers", "model": write_model(Path("base").absolute(), family, **settings)}
    run = kdforge.run(recipe(files, teacher=model, student=model | {"layers": [4]}, train={"epochs": 0}))
    whole, student = (SentenceTransformer(str(each))[0] for each in ("base", run.folder / "student"))
    tokens = {key: part for key, part in whole.preprocess(sentences(50, 9)).items() if key != "modality"}
    real = tokens["attention_mask"].bool()
    with torch.no_grad():
        before, *_, wanted, _ = (each[real] for each in whole.model(**tokens, output_hidden_states=True).hidden_states)
        given = student.model(**tokens, output_hidden_states=True).hidden_states[0][real]
    assert (given - wanted).norm() < 0.7 * (before - wanted).norm()


def test_a_resumed_run_is_the_same_run(files):
    kdforge.run(recipe(files), out="whole")
    stop_at(7, recipe(files))
    kdforge.resume("out")
    assert distance("whole", "out") == 0


def test_an_earlier_encoder_goes_on_and_teaches(shipped, files):
    earlier = {"use": "run", "path": str(shipped.folder)}
    data = recipe(files)["data"] | {"val_path": str(files / "pairs.csv")}
    run = kdforge.run(recipe(files, data=data, teacher=earlier, student=earlier, train={"epochs": 0}), out="out")
    assert run.metrics["student.cosine"] == pytest.approx(1)
    torch.testing.assert_close(*(kdforge.load(each).embed(GIVEN) for each in ("out", shipped.folder)))


def test_without_labels_the_baseline_is_the_student_before_distillation(files):
    record = kdforge.compare(recipe(files, report=True), seeds=2, out="out").record
    teacher, baseline, distilled = record["rows"]
    assert (record["score"], teacher["mean"]) == ("overlap_at_10", 1)
    assert "the student before distillation" in record["verdict"]
    assert distilled["mean"] > baseline["mean"]
    (result,) = Path("out").glob("baseline*/*/result.json")
    assert json.loads(result.read_text())["steps"] == 0


def test_init_and_check_for_texts(files, capsys):
    output(capsys, "init", files / "corpus.txt", "--task", "embedding", "--teacher", files / "teacher")
    tables = tomllib.loads(Path("corpus.toml").read_text())
    assert (tables["data"]["use"], len(tables["student"]["layers"])) == ("corpus", 3)
    assert "align" in output(capsys, "check", "corpus.toml")
    assert "Did you mean" in output(capsys, "init", files / "corpus.txt", "--task", "text_embeding", code=2)


def test_a_search_needs_no_labels(files):
    model, settings = str(files / "teacher"), {"train.batch_size": 32}
    search = kdforge.search(
        files / "corpus.txt", task="embedding", teacher=model, student="static", set=settings, out="out", minutes=3
    )
    assert search.record["file"]["score"] == pytest.approx(search.record["metrics"]["student.overlap_at_10"], abs=0.02)
    assert [trial["steps"] > 0 for trial in search.record["trials"]] == [True, False]


def test_an_image_student_lives_in_the_teachers_space(images, capsys):
    run = kdforge.run(of_images(images, report=True, export={}), out="out")
    assert run.metrics["student.cosine"] > 0.9
    assert run.metrics["student.teacher_index.recall_at_1"] == run.metrics["student.recall_at_1"] == 1
    assert "3 of the scored classes" in run.record["findings"][0]
    assert "The query is on the left" in Path("out/report.html").read_text()
    output(capsys, "embed", "out/exports/student.onnx", images / "val", "--out", "val.parquet")
    table = pandas.read_parquet("val.parquet")
    np.testing.assert_allclose(np.stack(table.embedding), kdforge.load("out").embed(list(table.path)), atol=1e-3)
    assert len(table.embedding[0]) == job_of(of_images(images)).data.facts["teacher_width"]
    assert "recall_at_1" in output(capsys, "eval", "out")


def test_a_student_may_keep_its_own_space(images, capsys):
    output(capsys, "init", images, "--task", "embedding", "--set", "data.dimensions=own")
    tables = tomllib.loads(Path(f"{images.name}.toml").read_text())
    run = kdforge.run(of_images(images, data=tables["data"], loss=tables["loss"]), out="out")
    assert not [name for name in run.metrics if "teacher_index" in name or "cosine" in name]
    kdforge.run(of_images(images, teacher=None, loss=None, train={"epochs": 0}), out="plain")
    assert kdforge.load("out").embed(images).shape == kdforge.load("plain").embed(images).shape


def test_images_take_a_table_of_vectors_by_their_paths(images, capsys):
    paths = sorted(images.glob("*/*/*.png"))[::-1]
    vectors = [[1.0 * (colour in path.name) + 0.1 for colour in ("red", "green", "blue")] for path in paths]
    pandas.DataFrame({"file": [f"/elsewhere/{p.relative_to(images)}" for p in paths], "v": vectors}).to_parquet(
        "v.parquet"
    )
    output(capsys, "init", images, "--task", "embedding", "--teacher", "v.parquet")
    tables = tomllib.loads(Path(f"{images.name}.toml").read_text())
    tables |= {"student": custom("plain"), "train": {"epochs": 1}}
    assert kdforge.run(saved(tables)).metrics["teacher.index.recall_at_1"] == 1
    np.save("v.npy", vectors[::-1])
    assert kdforge.run(tables, set={"teacher.path": "v.npy"}).metrics["teacher.index.recall_at_1"] == 1


def test_with_labels_the_baseline_trains_on_them(images):
    record = kdforge.compare(of_images(images, train={"epochs": 1, "batch_size": 32}), seeds=1, out="out").record
    assert record["score"] == "recall_at_1"
    recipes = [json.loads(each.read_text())["recipe"] for each in Path("out").glob("baseline*/*/run.json")]
    assert {name for each in recipes for name in each["loss"]} == {"cosine_softmax"}


def test_a_holdout_takes_whole_classes_where_there_are_enough():
    write_folders(Path("many"), {f"class{number}": 3 for number in range(16)})
    data = built({"use": "gallery", "path": "many"})
    assert (len(set(data.val.labels)), len(data.val), data.findings) == (5, 15, ())
    assert set(data.val.labels).isdisjoint(data.train.labels)
    for number in range(4, 16):
        shutil.rmtree(f"many/class{number}")
    assert len(set(built({"use": "gallery", "path": "many"}).train.labels)) == 4


@pytest.mark.parametrize(
    ("rows", "fault"), [(slice(None), "row 2 of .* is its header"), (slice(1, 2), "holds no texts")]
)
def test_pairs_are_not_lost_silently(files, rows, fault):
    Path("pairs.csv").write_text("\n".join(["My pairs,,", *(files / "pairs.csv").read_text().splitlines()][rows]))
    with pytest.raises(UserError, match=fault):
        built({"use": "corpus", "path": str(files / "corpus.txt"), "val_path": "pairs.csv"})


def test_views_of_a_corpus_are_stored_by_their_words(files):
    table = {"use": "corpus", "path": str(files / "corpus.txt")}
    plain, spliced = built(table).train, built(table, {"splice": 1}).train
    assert plain.cache_keys(0)[0] == spliced.cache_keys(1)[0]
    assert (plain.cache_keys(0)[1] == spliced.cache_keys(0)[1]).all()
    is_same = [plain._viewed(row, 1)[0] == spliced._viewed(row, 1)[0] for row in range(len(plain))]
    assert (plain.cache_keys(1)[1] == spliced.cache_keys(1)[1]).tolist() == is_same
    assert np.mean(is_same) < 0.2


@given(st.integers(0, 1000))
def test_the_metrics_are_those_of_a_plain_search(seed):
    random = np.random.default_rng(seed)
    student, teacher, labels = random.normal(size=(40, 6)), random.normal(size=(40, 6)), random.integers(4, size=40)
    context = EvaluatorContext(dict, {"teacher_width": 6, "vector_sizes": []})
    neighbours, index = Neighbours(context), Index(context)
    for rows, show in ((slice(25), index.index), (slice(25, 40), index.update), (slice(40), neighbours.update)):
        sides = (Outputs(embedding=torch.tensor(side[rows])) for side in (student, teacher))
        show(*sides, Targets(labels=torch.tensor(labels[rows])))
    student, teacher = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (student, teacher))
    cosines, kin = student @ student.T - 9 * np.eye(40), labels[:, None] == labels
    has_kin, metrics = np.flatnonzero(kin.sum(1) > 1), neighbours.compute() | index.compute()
    precisions = [average_precision_score(np.delete(kin[row], row), np.delete(cosines[row], row)) for row in has_kin]
    assert metrics["student.map"] == pytest.approx(np.mean(precisions))
    assert metrics["student.recall_at_1"] == pytest.approx(kin[has_kin, cosines.argmax(1)[has_kin]].mean())
    hits = (labels[(student[25:] @ teacher[:25].T).argmax(1)] == labels[25:])[np.isin(labels[25:], labels[:25])]
    assert metrics["student.teacher_index.recall_at_1"] == pytest.approx(hits.mean())


def test_the_bank_ranks_earlier_batches_and_never_the_sample_itself():
    student, teacher = F.normalize(torch.randn(2, 12, 5), dim=2)
    loss = build_loss("bank", Outputs(embedding=student), Outputs(embedding=teacher), size=20, temperature=0.1)
    for rows in (torch.arange(8), torch.arange(6, 12)):
        value = loss(Outputs(embedding=student[rows]), Outputs(embedding=teacher[rows]), Targets(indices=rows))
    owners = torch.tensor([*range(6, 12), *range(8)])
    scale = 0.1 * (1 - teacher[owners].mean(0).square().sum())
    odds = [
        [(teacher[owners[owners != row]] @ side[row] / scale).log_softmax(0) for side in (student, teacher)]
        for row in rows
    ]
    assert value == pytest.approx(
        np.mean([F.kl_div(*pair, reduction="sum", log_target=True) for pair in odds]), rel=1e-4
    )


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=300))
def test_groups_by_length_cover_a_batch_in_bounded_calls(lengths):
    lengths.sort(reverse=True)
    groups = list(_groups(lengths))
    assert [row for start, end in groups for row in range(start, end)] == list(range(len(lengths)))
    assert all(end - start == 1 or (end - start) * lengths[start] <= 8192 for start, end in groups)
