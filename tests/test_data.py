"""Data as users really have it."""

import gzip
import hashlib
import io
import os
import pickle
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from helpers import dataset, picture, write_folders
from kdforge import UserError
from kdforge.data.order import Order
from kdforge_plugins.tables.rows import Row
from kdforge_plugins.tables.splitting import clusters_of, held_out
from kdforge_plugins.vision.datasets import scan
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.sources import Source

THREE = {"blue": 10, "green": 10, "red": 10}


def seen(data):
    return data.classes, data.contents()


def names(split):
    return [Path(source.name).name for source in split.sources]


@pytest.fixture
def copy(images, tmp_path):
    return Path(shutil.copytree(images, tmp_path / "copy"))


@pytest.mark.parametrize(("train", "val"), [("Train", "VALID"), ("training", "Validation")])
def test_split_names_in_any_case(images, copy, train, val):
    (copy / "train").rename(copy / train)
    (copy / "val").rename(copy / val)
    assert seen(dataset(copy)) == seen(dataset(images))


def test_litter_and_odd_names_change_nothing(images, copy):
    some_image = next(copy.glob("train/red/*"))
    for litter in (
        "train/.ipynb_checkpoints/a.png",
        "__MACOSX/train/red/a.png",
        "train/__MACOSX/a.png",
        "val/red/.a.png",
    ):
        (copy / litter).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(some_image, copy / litter)
    for junk in ("train/red/._a.jpg", "train/red/Thumbs.db", "train/red/notes.txt", "train/.DS_Store", "README"):
        (copy / junk).write_bytes(b"\0junk")
    odd = ["no ending", "UPPER.JPG", "é [x]*.dat", os.fsdecode(b"\xff.png"), "deeper/still.png"]
    (copy / "train/blue/deeper").mkdir()
    for file, name in zip(sorted(copy.glob("train/blue/*.png")), odd, strict=False):
        file.rename(copy / "train/blue" / name)
    (copy / "train/green/loop").symlink_to(copy / "train")
    assert seen(dataset(copy)) == seen(dataset(images))


def test_a_holdout_is_stratified_seeded_and_announced_and_leaves_test_alone(tmp_path, capsys):
    write_folders(tmp_path / "data/train", {"blue": 30, "green": 10, "red": 1})
    write_folders(tmp_path / "data/test", THREE)
    data = dataset("data")
    assert np.bincount(data.val.labels, minlength=3).tolist() == [3, 1, 0]
    assert all(name.startswith("train_") for name in names(data.val) + names(data.train))
    assert "Holding out 4 training images" in capsys.readouterr().err
    assert names(dataset("data").val) == names(data.val) != names(dataset("data", seed=1).val)
    assert len(dataset("data", validation="test").val) == 30


def test_a_class_missing_from_validation_shifts_nothing(copy):
    shutil.rmtree(copy / "val/blue")
    data = dataset(copy)
    assert all(data.classes[label] in name for label, name in zip(data.val.labels, names(data.val), strict=True))


def test_a_class_may_be_called_train(tmp_path):
    assert dataset(write_folders(tmp_path / "vehicles", {"bus": 5, "train": 5})).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"train/cat": 3, "train/dog": 3, "val/cats": 2}, 'training lacks: cats. Did you mean "cat"'),
        ({"train/a": 3, "train/b": 3, "val/a": 2, "valid/a": 2}, "both name the val split"),
        ({"train/a": 3, "train/b": 3, "val": 2}, "validation images have no labels"),
        ({"train/a": 3, "train/b": 3, "other/a": 2}, "splits or classes"),
        ({"pets": 3}, 'only one class, "pets"'),
        ({"val/a": 3, "val/b": 3}, "no training images"),
        ({"a": 1, "b": 1}, "too few different images"),
        ({"a": 0}, "holds no images"),
    ],
)
def test_layouts_that_cannot_be_right(tmp_path, layout, message):
    for folder, count in layout.items():
        write_folders((tmp_path / "data" / folder).parent, {Path(folder).name: count})
    with pytest.raises(UserError, match=message):
        dataset("data")


def test_damaged_images_are_all_named_or_skipped(images, copy):
    (copy / "train/red/empty.jpg").touch()
    (copy / "val/blue/cut.png").write_bytes(next(copy.glob("val/red/*")).read_bytes()[:200])
    (copy / "train/red/gone.png").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"(?s)3 of the images.*skip_damaged.*empty\.jpg.*gone\.png.*cut\.png"):
        dataset(copy)
    assert seen(dataset(copy, skip_damaged=True)) == seen(dataset(images))


def test_copies_of_validation_images_are_left_out_and_named(images, copy, capsys):
    assert seen(dataset(copy, unlabelled=str(shutil.copytree(copy / "val", "more")))) == seen(dataset(images))
    shutil.copy(next(copy.glob("val/red/*")), copy / "train/red/twin.png")
    assert len(dataset(copy).train) == 60
    assert "twin.png" in capsys.readouterr().err


def test_an_extra_unlabelled_folder_and_a_limit(images, tmp_path):
    extra = write_folders(tmp_path / "extra", {"a": 4, "b": 3})
    assert (~dataset(images, unlabelled=str(extra)).train.labelled).sum() == 12 + 7
    small = dataset(images, limit=15)
    assert (np.bincount(small.train.labels + 1).tolist(), len(small.val)) == ([3, 4, 4, 4], 15)


def test_balance(tmp_path):
    write_folders(tmp_path / "data/train", {"blue": 45, "red": 5, "unlabelled": 10})
    write_folders(tmp_path / "data/val", {"blue": 2})
    split = dataset("data", balance="sampling").train
    drawn = Order(np.arange(60), 20, 0, split.sampling_weights).batches(0).ravel()
    assert np.bincount(split.labels[drawn] + 1) == pytest.approx([10, 25, 25], abs=4)
    targets = dataset("data", balance="weights").train.targets(np.arange(60), 0)
    assert [float(targets.weights[targets.labels == label].sum()) for label in (0, 1)] == pytest.approx([25, 25])


def test_hashes_are_remembered_until_a_file_changes(copy, monkeypatch):
    monkeypatch.setattr(scan, "_SETTLED_NS", 0)
    first, checked, check = dataset(copy), [], Source.checked_hash
    monkeypatch.setattr(Source, "checked_hash", lambda self: checked.append(self.name) or check(self))
    assert (seen(dataset(copy)), checked) == (seen(first), [])

    file = Path(first.train.sources[0].name)
    before = file.stat()
    picture("red", np.random.default_rng(9)).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert dataset(copy).train.fingerprint != first.train.fingerprint
    assert checked == [str(file)]
    with pytest.raises(UserError, match="changed while kdforge was using it"):
        first.train.inputs(np.array([0]), 0, [ImageSpec(size=(8, 8))])


@given(
    st.lists(st.tuples(st.integers(0, 3), st.none() | st.integers(0, 9), st.integers(0, 40)), min_size=1, max_size=60)
)
def test_groups_and_copies_never_straddle_a_holdout(samples):
    rows = [
        Row(None, str(label), "train", None if group is None else str(group), bytes([image]))
        for label, group, image in samples
    ]
    val = held_out(clusters_of(rows, [row.content for row in rows]), 0.25, seed=0)
    train = [row for row in rows if row not in val]
    assert {row.group for row in train} & {row.group for row in val} <= {None}
    assert not {row.content for row in train} & {row.content for row in val}
    assert {row.label for row in train} == {row.label for row in rows}


def listing(root):
    """(path, label, split) for each image."""
    files = sorted(file.relative_to(root) for file in root.glob("*/*/*.png"))
    return [(file, file.parts[1].replace("unlabelled", ""), file.parts[0]) for file in files]


@pytest.mark.parametrize(
    ("header", "line", "ending"),
    [
        ("path,label,split", "{file},{label},{split}", "\n"),
        ("\ufeffFile Name;Class;Split", "{windows};{label};{SPLIT}", "\r\n;;\r\n"),
        ("\n\nimage_id\tLABEL\tsplit", "{stem}\t{label}\t{split}", "\n\n"),
        ('"id","split","filename","target"', '"7","{split}","C:\\me\\{windows}","{label}"', "\r"),
        ("image, label, split, notes", "{name}, {label} , {split}, x", "\n"),
    ],
    ids=["clean", "excel", "ids", "quoted", "spaced"],
)
def test_a_table_as_people_save_it_gives_the_folders_samples(images, copy, header, line, ending):
    lines = [
        line.format(
            file=f, windows=str(f).replace("/", "\\"), stem=f.stem, name=f.name, label=label, split=s, SPLIT=s.upper()
        )
        for f, label, s in listing(copy)
    ]
    (copy / "labels.csv").write_bytes(ending.join([header, *lines, ""]).encode())
    for path in (copy, copy / "labels.csv"):
        data = dataset(path)
        assert (type(data).__name__, seen(data)) == ("Table", seen(dataset(images)))


def test_a_table_for_each_split(images, copy):
    for split in ("train", "val"):
        (copy / f"{split}.csv").write_text(
            "image,label\n" + "".join(f"{f.name},{y}\n" for f, y, s in listing(copy) if s == split)
        )
    assert seen(dataset(copy)) == seen(dataset(images))


@pytest.fixture
def table(tmp_path):
    """Writes a table over the images 0.png to 19.png, from a function that gives the cells after the first."""
    random = np.random.default_rng(0)
    for number in range(20):
        picture("red", random).save(tmp_path / f"{number}.png")

    def write(header, cells, more="", encoding="utf-8"):
        Path("t.csv").write_text(header + "\n" + "".join(f"{n},{cells(n)}\n" for n in range(20)) + more, encoding)
        return "t.csv"

    return write


def test_labels_stay_text(table):
    labels = ["007", "7", "NA", "None", "null"]
    assert dataset(table("id,label", lambda n: labels[n % 5])).classes == labels


@pytest.mark.parametrize("mark", ["NA", "?", "#N/A", "Total"])
def test_a_mark_beside_numeric_labels_is_no_class(table, mark):
    with pytest.raises(UserError, match="the labels are numbers, except"):
        dataset(table("id,label", lambda n: [0, 1, mark][n % 3]))


@pytest.mark.parametrize(
    ("first", "second", "sizes"),
    [("labels", "test", (12, 2)), ("train_labels", "val", (14, 6)), ("Train", "labels-valid", (14, 6))],
)
def test_a_table_named_for_validation_or_test_is_never_trained_on(table, tmp_path, first, second, sizes):
    header, *lines = Path(table("id,label", lambda n: n % 2)).read_text().splitlines()
    Path("t.csv").unlink()
    for name, part in ((first, lines[:14]), (second, lines[14:])):
        Path(f"{name}.csv").write_text("\n".join([header, *part]))
    data = dataset(tmp_path)
    assert (len(data.train), len(data.val)) == sizes
    assert max(int(Path(name).stem) for name in names(data.train)) < 14
    with pytest.raises(UserError, match="never trained on"):
        dataset(f"{second}.csv")


@pytest.mark.parametrize("cell", ["C:\\photos\\{label}\\{n}.png", "/home/me/{label}/{n}.png", "{n}.png", "{n}"])
def test_a_missing_image_is_not_replaced_by_its_namesake(cell):
    random, samples = np.random.default_rng(0), [(label, n) for label in ("cat", "dog") for n in range(5)]
    for label, n in samples:
        Path("data", label).mkdir(parents=True, exist_ok=True)
        picture("red", random).save(f"data/{label}/{n}.png")
    lines = [f"{cell.format(label=label, n=n)},{label}" for label, n in samples if (label, n) != ("dog", 3)]
    Path("data/labels.csv").write_text("\n".join(["path,label", *lines]))
    assert len(dataset("data").train) == 7
    Path("data/cat/3.png").unlink()
    with pytest.raises(UserError, match="row 5: no image"):
        dataset("data")


def test_folds_and_groups(table):
    folded = table("id,label,fold", lambda n: f"{n % 2},{n // 5}")
    assert sorted(names(dataset(folded).val)) == [f"{n}.png" for n in range(5)]
    assert sorted(names(dataset(folded, fold=2).val)) == [f"{n}.png" for n in range(10, 15)]
    val = dataset(table("id,label,group", lambda n: f"{n % 2},p{n // 4}"), holdout=0.2).val
    assert (len(val), len({int(Path(name).stem) // 4 for name in names(val)})) == (4, 1)


@pytest.mark.parametrize(
    ("header", "cells", "more", "message"),
    [
        ("id,breed,age", "{odd},{odd}2", "", r"label_column: can't tell which column.*'breed'"),
        ("id,label,class", "{odd},x", "", '"label" and "class"'),
        ("My export\nid,label", "{odd}", "", "My export"),
        ("id,label", "{odd}", "99,1\n98,0\n", r'(?s)2 of the rows.*row 22: no image "99".*row 23: no image "98"'),
        ("id,label", "{odd}", "0,1\n", "listed again"),
        ("id,label", "{odd}", "0,cat, tabby\n", "needs quotes"),
        ("id,label,split", "{odd},dev", "", 'the split "dev"'),
        ("id,label,split,group", "{odd},{split},g", "", "in training and in another split: g"),
        ("id,label", "{twin}", "", '"Cat" and "cat"'),
    ],
)
def test_tables_that_are_wrong_or_ambiguous(table, header, cells, more, message):
    path = table(
        header, lambda n: cells.format(odd=n % 2, split="val" if n < 4 else "train", twin=["cat", "Cat"][n % 2]), more
    )
    with pytest.raises(UserError, match=message):
        dataset(path)


def test_another_encoding_is_named_not_guessed(table):
    path = table("id,label", lambda n: "éa"[n % 2], encoding="cp1252")
    with pytest.raises(UserError, match=r"data\.encoding: .*Save it as \(CSV\) UTF-8"):
        dataset(path)
    assert dataset(path, encoding="cp1252").classes == ["a", "é"]


def test_an_id_that_fits_two_files_is_refused(table, tmp_path):
    shutil.copy("3.png", "3.jpg")
    with pytest.raises(UserError, match=r'"3" could be any of .*3\.jpg'):
        dataset(table("id,label", lambda n: n % 2))


def test_parquet_gives_the_folders_samples(images):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list(THREE))})
    for split, name in (("train", "train-00000-of-00001"), ("val", "validation-00000-of-00001")):
        rows = [(images / f, [*THREE].index(label) if label else -1) for f, label, s in listing(images) if s == split]
        columns = {"image": [{"bytes": f.read_bytes(), "path": f.name} for f, _ in rows], "label": [y for _, y in rows]}
        datasets.Dataset.from_dict(columns, features).to_parquet(f"hub/data/{name}.parquet")
    assert seen(dataset(use="huggingface", name="hub")) == seen(dataset(images))
    Path("hub").rename("hub [1]")
    assert seen(dataset("hub [1]")) == seen(dataset(images))
    assert seen(dataset("hub [1]", limit=12)) == seen(dataset(images, limit=12))
    with pytest.raises(UserError, match=r"data\.name: can't load nobody/nothing"):
        dataset(use="huggingface", name="nobody/nothing")


def test_webdataset_shards_give_the_folders_samples(images):
    Path("shards").mkdir()
    for split in ("train", "val"):
        with tarfile.open(f"shards/{split}-000.tar", "w") as shard:
            for file, label, _ in (row for row in listing(images) if row[2] == split):
                number = [*THREE].index(label) if label else -1
                for ending, content in (("png", (images / file).read_bytes()), ("cls", str(number).encode())):
                    member = tarfile.TarInfo(f"{file.stem}.{ending}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    assert dataset("shards").contents() == dataset(images).contents()


@pytest.mark.parametrize(
    ("use", "folder", "first"), [("mnist", "MNIST", "0"), ("fashion_mnist", "FashionMNIST", "T-shirt/top")]
)
def test_idx_files(use, folder, first):
    raw, random = Path("root", folder, "raw"), np.random.default_rng(0)
    raw.mkdir(parents=True)
    for part, count in (("train", 30), ("t10k", 10)):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, count, 28, 28) + random.bytes(count * 784)
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(range(10)) * (count // 10)
        )
    data = dataset("root")
    assert (data.classes[0], len(data.train), len(data.val)) == (first, 20, 10)
    assert seen(dataset(use=use, path=f"root/{folder}")) == seen(data)
    assert len(dataset("root", validation="test").train) == 30


@pytest.mark.parametrize("reader", [torchvision.datasets.CIFAR10, torchvision.datasets.CIFAR100])
def test_cifar_files_are_opened_only_with_the_published_checksums(reader, monkeypatch):
    folder, random = Path("root", reader.base_folder), np.random.default_rng(0)
    folder.mkdir(parents=True)

    def write(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return hashlib.md5(pickle.dumps(content)).hexdigest()

    def batch():
        red = random.integers(1, 256, (6, 1024), np.uint8)
        labels = "labels" if reader is torchvision.datasets.CIFAR10 else "fine_labels"
        return {"data": np.pad(red, ((0, 0), (0, 2048))), labels: [0, 1] * 3}

    lists = {
        name: [[file, write(file, batch())] for file, _ in getattr(reader, name)]
        for name in ("train_list", "test_list")
    }
    meta = reader.meta | {"md5": write(reader.meta["filename"], {reader.meta["key"]: ["plane", "car"]})}
    with pytest.raises(UserError, match="published files, unchanged"):
        dataset("root")
    for name, value in (lists | {"meta": meta}).items():
        monkeypatch.setattr(reader, name, value)
    data = dataset("root", validation="test")
    (pixels,) = data.val.inputs(np.arange(6), 0, [ImageSpec(size=(32, 32))])
    assert (data.classes, bool(pixels[..., 0].all()), bool(pixels[..., 1:].any())) == (["plane", "car"], True, False)


def test_the_imagenet_layout(tmp_path):
    for split in ("train", "val"):
        write_folders(tmp_path / "in" / split, {"n01440764": 3, "n01443537": 3})
    Path("in/ILSVRC2012_devkit_t12.tar.gz").write_bytes(gzip.compress(b""))
    data = dataset("in")
    assert (type(data).__name__, data.classes, len(data.val)) == ("ImageNet", ["n01440764", "n01443537"], 6)
    shutil.rmtree("in/val")
    with pytest.raises(UserError, match="has no val folder"):
        dataset("in")
