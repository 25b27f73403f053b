"""Data as it is published: every reading must explain what is there."""

import io
import json
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import xlsxwriter

import kdforge
from helpers import custom, dataset, picture, saved
from kdforge import UserError
from kdforge.recipe.load import load_recipe
from kdforge_plugins.tables import archives

PETS = ["cat", "dog", "fox"]


def put(*paths):
    for path in paths:
        Path("d", path).parent.mkdir(parents=True, exist_ok=True)
        picture("any", np.random.default_rng(zlib.crc32(path.encode()))).save(Path("d", path), "PNG")


def fill(*folders, count=4):
    put(*(f"{folder}/{number}.png" for folder in folders for number in range(count)))


def write(name, lines):
    Path("d", name).parent.mkdir(parents=True, exist_ok=True)
    Path("d", name).write_text("".join(f"{line}\n" for line in lines))


def samples(prefix, count=9):
    """(stem, label), with the label in the stem so that a test can tell if each image got its own."""
    return [(f"{prefix}{number}{PETS[number % 3]}", PETS[number % 3]) for number in range(count)]


def assert_pets(data, train, val=None):
    assert data.classes == PETS
    assert (len(data.train), len(data.val)) == (train, val) if val else len(data.train) + len(data.val) == train
    for split in (data.train, data.val):
        assert all(
            PETS[y] in source.name.partition("/d/")[2] for y, source in zip(split.labels, split.sources, strict=True)
        )


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train/seg_train/{}", "seg_val/seg_val/{}"),
        ("pets/pets/train/{}", "pets/pets/val/{}"),
        ("TrainingSet/{}", "Validation Set/{}"),
        ("train/{}/images", "val/images/{}"),
        ("train/{}/2019", "val/{}/2020"),
        ("train2017/{}", "val/{}"),
    ],
)
def test_wrapped_and_decorated_folders(train, val):
    fill(*map(train.format, PETS))
    fill(*map(val.format, PETS), count=2)
    assert_pets(dataset("d"), 12, 6)


def test_classes_with_a_splits_word_in_their_names_stay_classes():
    fill("bullet_train", "test_tube", "cat")
    assert dataset("d").classes == ["bullet_train", "cat", "test_tube"]


def test_nested_classes_are_the_innermost_unless_a_level_is_given(capsys):
    leaves = ["Fruit/Apple/Golden", "Fruit/Apple/Gala", "Fruit/Avocado", "Milk/Oat"]
    fill(*(f"{split}/{leaf}" for split in ("train", "val") for leaf in leaves))
    assert dataset("d").classes == ["Avocado", "Gala", "Golden", "Oat"]
    assert "data.class_level = 1 would give Fruit, Milk" in capsys.readouterr().err
    assert dataset("d", class_level=1).classes == ["Fruit", "Milk"]
    assert dataset("d", class_level=2).classes == ["Apple", "Avocado", "Oat"]


@pytest.mark.parametrize(
    ("folders", "key", "settled", "classes"),
    [
        (["p1/sick", "p1/well", "p2/sick", "p2/well"], "class_level", -1, ["sick", "well"]),
        (["cat/video1", "cat/video2", "dog/video3", "dog/video4"], "class_level", 1, ["cat", "dog"]),
        (["cat/images", "cat/masks", "dog/images", "dog/masks"], "exclude", ["masks"], ["cat", "dog"]),
    ],
)
def test_folders_that_can_be_read_two_ways_name_the_key(folders, key, settled, classes):
    fill(*folders)
    with pytest.raises(UserError, match=f"data.{key}: "):
        dataset("d")
    assert dataset("d", **{key: settled}).classes == classes


def test_a_run_from_an_earlier_format_reads_its_data_as_it_did():
    fill(*(f"{number}/{inner}" for number in (1, 2, 10) for inner in "ab"))
    part = load_recipe({"data": {"path": "d"}, "student": {"use": "resnet"}}).data
    assert part.build(kdforge.DataContext(kdforge.Console(), format=2)).classes == ["1", "10", "2"]
    assert dataset("d", class_level=1).classes == ["1", "2", "10"]


def as_workbook(name, rows):
    with xlsxwriter.Workbook(f"d/{name}") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows, 2):
            sheet.write_row(number, 1, row)


TABLES = {
    "unusual columns": lambda rows: write("t.csv", ["id,code,diagnosis", *(f"x{s},{s},{y}" for s, y in rows)]),
    "no header": lambda rows: write("t.csv", [f"{s}.png,{y}" for s, y in rows]),
    "list": lambda rows: write("meta/all.txt", ["# comment", *(f"my photos/{s}.png {y}" for s, y in rows)]),
    "boxes": lambda rows: write("t.txt", [f"{s}.png\t{y}\t0\t{len(s) % 2}\t{s.count('a')}" for s, y in rows]),
    "one-hot": lambda rows: write(
        "_classes.csv",
        ["filename, cat, dog, fox", *(f"{s}.png, " + ", ".join(str(int(y == c)) for c in PETS) for s, y in rows)],
    ),
    "json": lambda rows: write("t.json", [json.dumps([{"photo": s, "label": y} for s, y in rows], indent=1)]),
    "json in an object": lambda rows: write(
        "t.json", [json.dumps({"v": 1, "rows": [{"a": s, "b": y} for s, y in rows]})]
    ),
    "json by name": lambda rows: write("t.json", [json.dumps(dict(rows))]),
    "json lines": lambda rows: write(
        "metadata.jsonl", [json.dumps({"file_name": f"{s}.png", "label": y}) for s, y in rows]
    ),
    "workbook": lambda rows: as_workbook("t.xlsx", [("Photo", "Animal"), *rows]),
}


@pytest.mark.parametrize("kind", TABLES)
def test_labels_beside_the_images(kind, capsys):
    rows = samples("n", 12)
    put(*(f"my photos/{stem}.png" for stem, _ in rows), "my photos/extra.png")
    TABLES[kind](rows)
    write("README.txt", ["Three kinds of pets, as in n0cat.png."])
    assert_pets(dataset("d"), 12)
    assert "Not using README.txt, 1 unlisted images" in capsys.readouterr().err


def test_kaggles_tables_beside_folders_that_are_no_classes():
    put(*(f"train_images/{stem}.png" for stem, _ in samples("a", 12)), *(f"test_images/b{n}.png" for n in range(5)))
    write("train.csv", ["id_code,diagnosis", *map(",".join, samples("a", 12))])
    write("test.csv", ["id_code", *(f"b{n}" for n in range(5))])
    write("sample_submission.csv", ["id_code,diagnosis", *(f"b{n},cat" for n in range(5))])
    assert_pets(dataset("d"), 12)


def test_a_table_in_each_split_folder():
    for split, count in (("train", 9), ("validation", 3)):
        put(*(f"data/{split}/{stem}.png" for stem, _ in samples("", count)))
        write(f"data/{split}/metadata.csv", ["file_name,animal", *(f"{s}.png,{y}" for s, y in samples("", count))])
    assert_pets(dataset("d"), 9, 3)


def test_class_folders_for_training_and_a_list_for_validation():
    fill(*(f"train/{name}/images" for name in PETS), "test/images")
    put(*(f"val/images/{stem}.png" for stem, _ in samples("v")))
    write("val/val_annotations.txt", [f"{stem}.png\t{label}\t0\t0\t9\t9" for stem, label in samples("v")])
    assert_pets(dataset("d"), 12, 9)


def test_lists_that_split_class_folders():
    fill(*(f"images/{name}" for name in PETS))
    for split, numbers in (("train", (0, 1, 2)), ("val", (3,))):
        write(f"meta/{split}.txt", [f"{name}/{number}" for name in PETS for number in numbers])
    assert_pets(dataset("d"), 9, 3)


def test_a_column_of_flags_gives_the_split():
    put(*(f"{stem}.png" for stem, _ in samples("n", 12)))
    write("t.csv", ["path,label,is_valid", *(f"{s}.png,{y},{n > 8}" for n, (s, y) in enumerate(samples("n", 12)))])
    assert_pets(dataset("d"), 9, 3)


def test_a_table_that_disagrees_with_the_folders_needs_a_key():
    rows = samples("n", 12)
    put(*(f"part{number // 6}/{stem}.png" for number, (stem, _) in enumerate(rows)))
    write("meta.csv", ["image_id,dx,sex", *(f"{s},{y},{'mf'[n % 2]}" for n, (s, y) in enumerate(rows))])
    with pytest.raises(
        UserError, match=r'(?s)more than one way.*"folder".*part0, part1.*"table".*label_column among "dx", "sex"'
    ):
        dataset("d")
    assert_pets(dataset("d", label_column="dx"), 12)
    assert dataset("d", use="folder").classes == ["part0", "part1"]
    write("meta.csv", ["image_id,batch", *(f"{s},b{n // 6}" for n, (s, _) in enumerate(rows))])
    assert dataset("d").classes == ["part0", "part1"]


@pytest.mark.parametrize("name", ["imagelabels.mat", "labels.xlsx", "annotations.json"])
def test_images_are_not_taken_for_unlabelled_beside_a_file_that_is_not_read(name):
    fill("jpg", count=12)
    write(name, [json.dumps({"images": [{"file_name": f"{n}.png"} for n in range(12)], "annotations": [{}]})])
    with pytest.raises(UserError, match=f"doesn't read {name}"):
        dataset("d")
    assert dataset("d", use="folder").classes == []


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("label", ["\"['cat']\"", "\"['cat', 'dog']\""], "are lists"),
        ("label", ["cat", "dog", "cat|dog"], "are lists"),
        ("label", ["cat", "dog", "fox", "cat dog", "dog fox"], "are lists"),
        ("label", ["0.5", "1", "2.25"], "are scores"),
        ("cat,dog", ["1,0", "0,1", "1,1"], "several labels"),
    ],
)
def test_scores_and_lists_are_no_classes(header, cells, message):
    fill(".", count=15)
    write("t.csv", [f"image,{header}", *(f"{n}.png,{cells[n % len(cells)]}" for n in range(15))])
    with pytest.raises(UserError, match=message):
        dataset("d")


def test_names_of_several_words_are_classes():
    names = ["apple", "apple pie", "pie", "hot dog", "fish, fried"]
    fill(".", count=15)
    write("t.csv", ["image,label", *(f'{n}.png,"{names[n % 5]}"' for n in range(15))])
    assert dataset("d").classes == sorted(names)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_gives_its_folders_samples(images, kind, capsys):
    archive = shutil.make_archive("pets", kind, images.parent, images.name)
    assert dataset(archive).contents() == dataset(archive).contents() == dataset(images).contents()
    assert capsys.readouterr().err.count("Unpacking") == 1


def test_an_archive_writes_nothing_outside_its_folder_and_has_limits(monkeypatch, tmp_path):
    with tarfile.open("bad.tar", "w") as tar:
        member = tarfile.TarInfo("../../escaped.png")
        tar.addfile(member, io.BytesIO())
    with pytest.raises(UserError, match="can't unpack"):
        dataset("bad.tar")
    with zipfile.ZipFile("bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../../escaped.txt", bytes(5000))
    monkeypatch.setattr(archives, "MOST_BYTES", 4000)
    with pytest.raises(UserError, match="more than the limits"):
        dataset("bad.zip")
    assert not list(tmp_path.rglob("escaped*"))
    monkeypatch.setattr(archives, "MOST_BYTES", 6000)
    assert list(tmp_path.rglob("escaped*")) == [] != list(archives.unpacked(Path("bad.zip")).iterdir())
    assert [file.parent.parent.name for file in tmp_path.rglob("escaped*")] == ["kdforge-unpacked"]


def questions(prefix, count):
    return [
        {"id": n, "question": f"is {prefix}{n} even", "passage": f"Some say that {n} is.", "answer": n % 2 == 0}
        for n in range(count)
    ]


def test_text_in_json_arrays_with_a_second_text_and_several_dev_files():
    for name, count in (("train", 20), ("dev_matched", 4), ("dev_mismatched", 6)):
        write(f"{name}.json", [json.dumps(questions(name, count), indent=2)])
    write("info.json", [json.dumps({"name": "questions"})])
    data = dataset("d")
    assert (data.classes, len(data.train), len(data.val)) == (["False", "True"], 20, 10)
    assert ("is train0 even", "Some say that 0 is.") in [text.parts for text in data.train.sources]
    assert {len(text.parts) for text in dataset("d", pair_column="").train.sources} == {1}


def test_two_more_columns_of_text_need_a_key():
    write("train.jsonl", [json.dumps(row | {"why": f"since {row['id']} is so"}) for row in questions("", 20)])
    with pytest.raises(UserError, match='pair_column: "passage", "why"'):
        dataset("d")


def test_a_sample_submission_is_no_table_of_labels():
    fill(*(f"train/{name}" for name in PETS), "test")
    write("sampleSubmission.csv", ["id,label", *(f"test/{n}.png,{PETS[n % 2]}" for n in range(4))])
    assert_pets(dataset("d"), 12)


@pytest.mark.parametrize("key", ["class_level", "exclude", "encoding", "separator"])
def test_a_key_of_the_wrong_type_is_named(key):
    fill(*PETS)
    write("t.csv", ["path,batch", *(f"cat/{n}.png,{n % 2}" for n in range(4))])
    with pytest.raises(UserError, match=r"data\.(use|" + key + ")"):
        dataset("d", **{key: 0.5})


def test_classes_in_file_names_are_not_taken_for_none():
    put(*[f"train/{name}.{n}.png" for name in ("cat", "basset_hound") for n in range(6)] + ["test1/1.png"])
    with pytest.raises(UserError, match=r'\(basset_hound, cat\) unless data.class_level = "name"'):
        dataset("d")
    assert dataset("d", class_level="name").classes == ["basset_hound", "cat"]
    assert dataset("d", use="folder").classes == []


def test_names_from_cameras_are_no_classes():
    put(*[f"{name}_{n}.png" for name in ("IMG", "DSC", "Screenshot") for n in range(6)])
    assert dataset("d").classes == []


def test_whole_paths_as_classes():
    classes = ["a/abbey", "a/arena/outdoor", "b/bazaar/outdoor"]
    put(*[f"{name}/{n}.png" for name in classes for n in range(4)])
    with pytest.raises(UserError, match='"path" for the 3 whole paths'):
        dataset("d")
    assert dataset("d", class_level="path").classes == classes


def test_one_of_several_sets_of_lists_is_chosen_by_its_key():
    names = [f"{name}/{name}{n}.png" for n in range(6) for name in "ab"]
    put(*(f"images/{name}" for name in names))
    Path("d/labels").mkdir()
    for fold, cut in ((1, 8), (2, 6)):
        Path(f"d/labels/train{fold}.txt").write_text("\n".join(names[:cut]))
        Path(f"d/labels/val{fold}.txt").write_text("\n".join(names[cut:]))
    with pytest.raises(UserError, match=r"data\.tables: .* several tables"):
        dataset("d")
    with pytest.raises(UserError, match="matches no file"):
        dataset("d", tables=["*3.txt"])
    data = dataset("d", tables=["*1.txt"])
    assert (len(data.train), len(data.val), data.classes) == (8, 4, ["a", "b"])


def test_a_recipes_relative_images_are_found_while_its_layout_is_chosen():
    put(*(f"pictures/{n}.png" for n in range(12)))
    Path("d/lists").mkdir()
    Path("d/lists/all.txt").write_text("\n".join(f"{n}.png {'ab'[n % 2]}" for n in range(12)))
    tables = {"data": {"path": "lists/all.txt", "images": "pictures"}, "student": custom("plain")}
    assert load_recipe(saved(tables, "d/recipe.toml")).data.use == "table"
