"""`kdforge.distill`, on modules and data in memory."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils import data
from torchvision import datasets
from torchvision.transforms import v2

import kdforge
import nets
from helpers import custom, distance, log, output, picture
from kdforge import UserError
from test_text import texts, write_model

QUICK = {"epochs": 2, "batch_size": 16, "quiet": True}
LOGITS = QUICK | {"losses": ["ce", "hkd"]}


def points(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


def mlp(width=16, outputs=3):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, outputs))


def pictures(count, seed=0):
    draw, names = np.random.default_rng(seed), ["red", "green", "blue"] * (count // 3)
    return [picture(name, draw, (16, 16)) for name in names], [0, 1, 2] * (count // 3)


def copies_teacher(student, teacher, targets, *, scale: float = 1.0):
    return scale * (student.logits - teacher.logits).square().mean()


def test_it_trains_a_copy_and_leaves_the_caller_as_it_was(monkeypatch):
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(4, 16), nn.ReLU()), nn.Linear(16, 3, bias=False)

        def forward(self, inputs):
            return self.head(self.body(inputs))

    teacher, student, forward = mlp(64).train(), Mine(), Mine.forward
    monkeypatch.setitem(AcceleratorState._shared_state, "_mixed_precision", "bf16")

    def state():
        weights = [each.tolist() for model in (teacher, student) for each in model.parameters()]
        modes = (
            teacher.training,
            teacher[0].weight.requires_grad,
            list(teacher[2]._forward_hooks),
            Mine.forward is forward,
        )
        draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return weights, modes, draws, dict(os.environ), dict(AcceleratorState._shared_state), list(sys.path)

    before = state()
    result = kdforge.distill(teacher, student, points(200), points(60, 1), epochs=6, lr=0.03, quiet=True, out="run")
    inputs, labels = points(60, 1)
    rows = kdforge.load("run").predict(inputs)
    assert state() == before
    assert type(result.student) is Mine
    assert result.student.head.bias is None
    answers = result.student(inputs).argmax(1)
    assert result.metrics["student.top1"] == pytest.approx((answers == labels).float().mean().item())
    assert result.metrics["student.top1"] > 0.85
    assert [int(row["label"]) for row in rows] == answers.tolist()
    assert "Results by class" in result._repr_html_()
    with pytest.raises(UserError, match="tensors that your own code prepared"):
        result.predict("photo.jpg")


def test_on_a_path_it_is_the_run_of_the_recipe_that_it_leaves(images):
    models = custom("wide", 48), custom("plain")
    result = kdforge.distill(*models, images / "train", images / "val", **LOGITS, out="first")
    assert result.record["samples"] == {"train": 60, "labelled": 48, "val": 23}
    assert distance("first", kdforge.run("first/recipe.toml").folder) == 0


def test_a_class_from_a_script_is_saved_and_runs_elsewhere_only_if_trusted(capsys, monkeypatch):
    Path("script.py").write_text(
        "import kdforge, torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.layer, self.gain = torch.nn.Linear(4, 2), torch.tensor([1.0, 2, 3, 4])\n"
        "    def forward(self, x):\n"
        "        return self.layer(x * self.gain)\n"
        "x = torch.randn(40, 4)\n"
        "result = kdforge.distill(None, Net(), (x, x[:, 0] > 0), epochs=1, out='run', set={'report': False})\n"
        "print(result.student(torch.ones(1, 4)).softmax(1).max().item())\n"
    )
    expected = float(subprocess.check_output([sys.executable, "script.py"], text=True).split()[-1])
    Path("script.py").unlink()
    assert "16 made-up samples" in output(capsys, "export", "run", "--out", "net.onnx")
    for student in ("run", "net.onnx"):
        assert kdforge.load(student).predict(torch.ones(4))[0]["confidence"] == pytest.approx(expected, abs=1e-5)
    assert "object in memory" in output(capsys, "eval", "run", code=2)
    monkeypatch.setenv("XDG_STATE_HOME", "elsewhere")
    monkeypatch.setattr(kdforge.user_code.trust, "_named_by_the_user", set())
    monkeypatch.setattr(kdforge.user_code.trust.platformdirs, "user_state_path", Path)
    with pytest.raises(UserError, match="trust_code"):
        kdforge.load("run")


class Jittered(data.Dataset):
    """`noise` moves each sample anew whenever it is read."""

    def __init__(self, noise, count=48):
        self.noise, (self.inputs, self.labels) = noise, points(count)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + self.noise(), int(self.labels[index])


def teacher_gaps(train_set, model, **options):
    """With a student that is the teacher and doesn't learn: how far their logits are apart at each step."""
    gaps = []

    def gap(student, teacher, targets):
        gaps.append(float((student.logits - teacher.logits).detach().abs().max()))
        return 0 * student.logits.sum()

    keys = {"teacher.adapt": "none", "teacher.allow_chance": True, "train.weight_decay": 0, "report": False}
    keys |= {"train.precision": "fp32"} | options.pop("set", {})
    kdforge.distill(model, model, train_set, losses=gap, set=keys, **QUICK | options)
    return gaps


@pytest.mark.parametrize(
    "noise",
    [lambda: torch.randn(4), lambda: random.random() < 0.02, lambda own=np.random.default_rng(): own.normal()],
    ids=["torch", "seldom", "own generator"],
)
def test_random_data_gets_the_teachers_outputs_for_the_very_batch(noise):
    gaps = teacher_gaps(Jittered(noise), mlp(), set={"augment.views": 1, "teacher.cache": True})
    assert len(gaps) > 6
    assert max(gaps) < 1e-5
    assert not list(Path("cache").glob("teacher/*/view*"))


def test_random_images_get_it_too(images):
    folder = datasets.ImageFolder(images / "val", v2.RandomRotation(90))
    sizes = {"teacher.size": 16, "student.size": 16}
    assert max(teacher_gaps(folder, nets.plain(3), set=sizes, epochs=5)) < 1e-4


def test_steady_data_is_stored_and_a_sample_that_changes_after_all_is_refused():
    assert max(teacher_gaps(Jittered(lambda: 0), mlp())) < 1e-5
    assert list(Path("cache").glob("teacher/*/view*"))
    readings = iter(range(10**6))
    with pytest.raises(UserError, match=r"data\.random: sample \d+ is not as it was"):
        teacher_gaps(Jittered(lambda: next(readings) > 200), mlp())


def test_an_edited_class_with_the_same_weights_is_another_teacher():
    def model(factor):
        class Scaled(nn.Sequential):
            def forward(self, inputs):
                return super().forward(inputs * factor)

        torch.manual_seed(0)
        return Scaled(*mlp())

    assert max(teacher_gaps(points(40), model(1)) + teacher_gaps(points(40), model(3))) < 1e-5


def test_the_same_images_give_the_same_student_whatever_holds_them():
    import datasets as hugging_face

    images, labels = pictures(24)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path("d", str(label)).mkdir(parents=True, exist_ok=True)
        image.save(f"d/{label}/{number}.png")
    arrays, student = np.stack(images), nets.plain(3)
    table = hugging_face.Dataset.from_dict({"image": images[::-1], "label": labels[::-1]}).shuffle(0)
    for same in (
        [
            (arrays, np.array(labels)),
            data.TensorDataset(torch.tensor(arrays).permute(0, 3, 1, 2), torch.tensor(labels)),
        ],
        ["d", datasets.ImageFolder("d")],
        [table, table.flatten_indices()],
    ):
        first, second = (kdforge.distill(None, student, each, **QUICK, set={"report": False}) for each in same)
        assert first.record["classes"] == ["0", "1", "2"]
        assert distance(first.folder, second.folder) == 0


def test_a_timm_module_gets_a_head_for_the_classes_and_is_saved_as_timms(capsys):
    teacher, student = timm.create_model("test_resnet", num_classes=3), timm.create_model("test_resnet")
    sizes = {"teacher.size": 32, "student.size": 32, "teacher.allow_chance": True, "teacher.audition": 2}
    result = kdforge.distill(teacher, student, pictures(30), classes=["r", "g", "b"], out="run", set=sizes, **QUICK)
    image = pictures(3)[0][0]
    (row,) = result.predict(image, probabilities=True)
    assert not list(Path("run/student").glob("*.py"))
    for model in (result.student, timm.create_model("local-dir:run/student", pretrained=True).eval()):
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        odds = model(prepare(image)[None]).softmax(1)[0].tolist()
        assert dict(zip("rgb", odds, strict=True)) == pytest.approx(row["probabilities"], abs=1e-4)


def test_transformers_modules_take_texts_or_tokens():
    import datasets as hugging_face

    folder = write_model(Path("bert").absolute(), num_hidden_layers=1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    words, labels = zip(*texts(60, 0), strict=True)
    table = hugging_face.Dataset.from_dict({"sentence": words, "label": list(map(int, labels))})
    tokenised = table.map(lambda row: tokenizer(row["sentence"], padding="max_length", max_length=16))
    options = QUICK | {"epochs": 8, "lr": 1e-2, "losses": {"ce": 1, "hidden": 0.1}}
    keys = {"teacher.allow_chance": True, "report": False, "train.eval_every": 8}
    transformers.logging.set_verbosity_warning()
    for each in (table, tokenised):
        result = kdforge.distill(model, model, each, **options, set=keys)
        logits = result.student(**tokenizer(["good great good", "bad awful bad"], return_tensors="pt")).logits
        assert logits.argmax(1).tolist() == [1, 0]
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING
    with pytest.raises(UserError, match="pad them alike"):
        kdforge.distill(model, model, table.map(lambda row: tokenizer(row["sentence"])), **options)


@pytest.mark.parametrize(
    ("labels", "task"),
    [(lambda x: 1000 + 50 * x[:, 0], "tensor_regression"), (lambda x: (x[:, :2] > 0).float(), "tensor_multilabel")],
)
def test_the_labels_type_tells_the_task(labels, task):
    inputs, _ = points(200)
    result = kdforge.distill(mlp(64), mlp(), (inputs, labels(inputs)), epochs=8, lr=0.03, batch_size=16, quiet=True)
    assert result.record["task"] == task
    assert result.record["scores"]["student"] > 0.9
    if task == "tensor_regression":
        assert result.student(torch.zeros(1, 4)).item() == pytest.approx(1000, abs=15)


def test_losses_are_names_options_or_functions():
    losses = ["ce", {"hkd": {"temperature": 2}}, {"use": copies_teacher, "scale": 2, "weight": 0.5}, copies_teacher]
    result = kdforge.distill(
        mlp(), mlp(), points(40), losses=losses, out="run", set={"teacher.allow_chance": True}, **QUICK
    )
    row = log(result.folder)[0]
    assert row["loss.copies_teacher"] == pytest.approx(2 * row["loss.copies_teacher_2"])
    assert row["loss"] == pytest.approx(row["loss.ce"] + row["loss.hkd"] + 2 * row["loss.copies_teacher_2"], rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_set": data.DataLoader(range(3))}, "train_set: is a DataLoader"),
        ({"train_set": (torch.zeros(3, 4), [0, 1])}, "different lengths"),
        ({"train_set": (torch.full((9, 4), torch.nan), [0, 1, 2] * 3)}, "sample 0 .* not finite"),
        ({"val_set": (torch.zeros(3, 5), [0, 1, 2])}, "val_set: has samples of"),
        ({"losses": [lambda student, teacher: 0]}, r"should take \(student, teacher, targets\)"),
        ({"losses": ["hdk"]}, 'Did you mean "hkd"'),
        ({"teacher": "resnet18"}, "give the module itself"),
        ({"student": nn.Linear(5, 3)}, "can't take inputs of 4"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        kdforge.distill(**{"teacher": mlp(), "student": mlp(), "train_set": points(40)} | changes, quiet=True)


def test_a_stopped_call_continues_to_the_same_end():
    steps, models = [], (mlp(), mlp())

    def stopping(student, teacher, targets):
        steps.append(1)
        if len(steps) == 6:
            os.kill(os.getpid(), 2)
        return copies_teacher(student, teacher, targets)

    def call(out):
        keys = {"report": False, "teacher.allow_chance": True}
        return kdforge.distill(
            *models, Jittered(lambda: torch.randn(4)), losses=stopping, out=out, resume=True, set=keys, **QUICK
        )

    with pytest.raises(KeyboardInterrupt):
        call("stopped")
    assert distance(call("stopped").folder, call("whole").folder) == 0
