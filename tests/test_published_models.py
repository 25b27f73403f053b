"""Checkpoints and models as they are published."""

import collections
import os
import subprocess
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import pytest
import torch
import torchvision
import transformers

import kdforge
import nets
from helpers import KDFORGE, custom, job_of, recipe, saved, stop_at, supervised, weights, write_noise
from kdforge import UserError


def teacher_of(table):
    return kdforge.build_model("teacher", table, kdforge.ModelContext(list("abc"), kdforge.Console())).models[0]


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def teacher_state(saved_value, **keys):
    torch.save(saved_value, "w.ckpt")
    return dict(teacher_of(custom("wide", weights="w.ckpt", **keys)).net.state_dict())


@pytest.fixture
def states():
    return [dict(nets.wide(3).state_dict()) for _ in range(2)]


class Settings:
    def __reduce__(self):
        return open, ("ran", "w")


def test_values_beside_the_weights_are_passed_over_and_never_run(states):
    beside = {"best": np.mean([0.9]), "curve": np.arange(3), "path": PurePosixPath("a"), "settings": Settings()}
    beside |= {"history": collections.defaultdict(list, a=[1]), "last": collections.deque([1, 2])}
    torch.testing.assert_close(teacher_state(beside | {"state_dict": states[0]}), states[0])
    assert not Path("ran").exists()


def test_lightnings_other_modules_are_left_and_named(states, capsys):
    state = prefixed("model.", states[0]) | {"criterion.weight": torch.ones(3)}
    torch.testing.assert_close(teacher_state({"state_dict": state}), states[0])
    assert 'Taking "state_dict.model" from w.ckpt, and leaving state_dict.criterion' in capsys.readouterr().err


def test_averaged_weights_come_first_unless_another_entry_is_named(states):
    both = {"state_dict": states[0], "state_dict_ema": prefixed("module.", states[1])}
    torch.testing.assert_close(teacher_state(both), states[1])
    torch.testing.assert_close(teacher_state(both, weights_entry="state_dict"), states[0])
    two = {"teacher": states[0], "student": states[1]}
    with pytest.raises(UserError, match=r'weights_entry: .*"teacher", "student"'):
        teacher_state(two)
    torch.testing.assert_close(teacher_state(two, weights_entry="student"), states[1])


def test_torchvisions_side_classifiers_are_left(images):
    torch.save(torchvision.models.googlenet(num_classes=3, init_weights=False).state_dict(), "w.pt")
    teacher = {"use": "torchvision", "model": "googlenet", "size": 32, "weights": "w.pt", "adapt": "none"}
    model = job_of(recipe(images, teacher=teacher)).teacher.models[0].model
    assert torch.equal(model.classifier.weight.cpu(), torch.load("w.pt")["fc.weight"])


def test_a_saved_folder_with_no_processor(capsys):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained("vit")
    form = teacher_of({"use": "transformers", "model": str(Path("vit").absolute())}).input_form
    assert (form.size, form.mean) == ((32, 32), (0.5,) * 3)
    assert "has no image processor" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("returned", "keys"),
    [
        ("features, self.fc(features)", {}),
        ("{'features': features, 'logits': self.fc(features)}", {}),
        ("BaseModelOutputWithPooling(features[:, None], features)", {}),
        ("[features[:, :2], features]", {"part": 1}),
    ],
)
def test_a_module_that_returns_several_things(images, returned, keys):
    Path("several.py").write_text(
        "from torch import nn\nimport nets\nfrom transformers.modeling_outputs import BaseModelOutputWithPooling\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.body, self.fc = nets.plain(1)[:14], nn.Linear(16, 5)\n"
        "    def forward(self, x):\n"
        "        features = self.body(x)\n"
        f"        return {returned}\n"
    )
    model = custom("Net", file="several.py", **keys)
    result = kdforge.run(recipe(images, teacher=model, student=model, train={"epochs": 8}))
    assert result.metrics["student.top1"] > 0.9
    assert kdforge.load(result.folder).embed(images / "val").shape == (23, 16)
    if keys:
        with pytest.raises(UserError, match=r"student\.part: .*0 is \(2,\), 1 is \(16,\)"):
            job_of(supervised(images, student=custom("Net", file="several.py")))


def test_an_onnx_file_teaches_what_its_network_does(images):
    first = kdforge.run(supervised(images, student=custom("wide"), train={"epochs": 8}), out="first")
    file = kdforge.export(first.folder, embedding=True)
    by_run = kdforge.run(recipe(images, teacher={"use": "run", "path": "first"}, train={"optimizer": "sgd"}))
    by_file = kdforge.run(recipe(images, teacher={"use": "onnx", "path": str(file)}, train={"optimizer": "sgd"}))
    torch.testing.assert_close(weights(by_file.folder), weights(by_run.folder), atol=1e-4, rtol=0)
    costs = [result.record["costs"]["teacher"]["multiply_adds"] for result in (by_file, by_run)]
    assert costs[0] == costs[1]


def test_an_onnx_file_with_a_fixed_batch_odds_and_inner_values(images):
    net = torch.nn.Sequential(*nets.wide(7), torch.nn.Softmax(1)).eval()
    torch.onnx.export(net, (torch.zeros(3, 3, 32, 32),), "t.onnx", verbose=False)
    nodes = onnx.load("t.onnx").graph.node
    last_map = next(node.output[0] for node in reversed(nodes) if node.op_type == "Conv")
    teacher = {"use": "onnx", "path": "t.onnx", "embedding": last_map, "features": {"stage4": last_map}}
    tables = recipe(images, teacher=teacher, loss={"hkd": {}, "hint": {"features": ["stage4"]}})
    assert kdforge.run(tables).metrics["teacher.top1"] > 0.9
    pixels = torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8)
    model = job_of(tables).teacher.models[0].model
    mean, std = (torch.tensor(values) for values in (model.input_form.mean, model.input_form.std))
    torch.testing.assert_close(model(pixels).logits.exp(), net(((pixels / 255 - mean) / std).movedim(-1, 1)))
    with pytest.raises(UserError, match=r'teacher\.embedding: .*no value "nope"'):
        job_of(recipe(images, teacher=teacher | {"embedding": "nope"}))


def test_a_student_with_training_branches_survives_avx2_and_leaves_without_them(images):
    student = {"use": "timm", "model": "mobileone_s0", "pretrained": False, "size": 64}
    name = saved(supervised(images, student=student, train={"max_steps": 2}, export={}))
    subprocess.run([*KDFORGE, "run", name, "--out", "out"], check=True, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert sum(node.op_type == "Conv" for node in onnx.load("out/exports/student.onnx").graph.node) <= 44


def test_stages_that_timm_lists_wrongly_come_from_its_intermediates():
    table, context = {"use": "timm", "model": "hrnet_w18_small", "pretrained": False, "size": 64}, kdforge.ModelContext
    new = kdforge.build_model("student", table, context(["a", "b"], kdforge.Console()))
    resumed = kdforge.build_model("student", table, context(["a", "b"], kdforge.Console(), choose=lambda *_: None))
    assert (new.stage_paths["stage4"], resumed.stage_paths["stage4"]) == ("incre_modules.3", "stage4.0.branches.3")


def test_attention_over_five_dimensions_is_exported():
    Path("own.py").write_text(
        "from timm.models.nest import Nest\n"
        "def nest(num_classes):\n"
        "    sizes = {'num_levels': 2, 'embed_dims': (8, 8), 'num_heads': (1, 1), 'depths': (1, 1)}\n"
        "    return Nest(16, num_classes=num_classes, **sizes)\n"
    )
    tables = supervised(write_noise("data"), student=custom("nest", 16, file="own.py"), train={"max_steps": 1})
    assert kdforge.export(kdforge.run(tables).folder).exists()


@pytest.mark.parametrize("model", ["ghostnet_050", "test_nfnet"])
def test_joined_maps_and_gains_can_be_pruned(images, model):
    student = {"use": "timm", "model": model, "pretrained": False, "size": 32}
    whole = job_of(supervised(images, student=student)).costs()["student"]["multiply_adds"]
    stages = [{"transform": {"prune": {"multiply_adds": 0.6, "multiple": 4}}}]
    result = kdforge.run(supervised(images, student=student, stage=stages, train={"max_steps": 1}))
    assert 0.4 < result.record["costs"]["student"]["multiply_adds"] / whole <= 0.6
    assert len(kdforge.load(result.folder).predict(images / "val")) == 23


@pytest.mark.parametrize("model", ["pit_ti_224", "repvit_m1", "xcit_nano_12_p16_224", "cait_xxs24_224"])
def test_students_with_class_tokens_and_two_heads(images, model):
    student = {"use": "timm", "model": model, "pretrained": False, "size": 32}
    result = kdforge.run(recipe(images, student=student, loss={"ce": {}, "hint": {}}, train={"max_steps": 1}))
    assert len(kdforge.load(result.folder).predict(images / "val")) == 23


@pytest.mark.parametrize("model", ["mnasnet0_5", "squeezenet1_1"])
def test_torchvisions_students_resume_and_load(images, model):
    student = {"use": "torchvision", "model": model, "pretrained": False, "size": 32}
    stop_at(2, supervised(images, student=student, train={"epochs": 1, "ema": 0.5}))
    folder = kdforge.resume("out").folder
    torch.testing.assert_close(dict(kdforge.load(folder).student.net.cpu().state_dict()), weights(folder))


def test_a_size_that_no_patch_divides_is_blamed_on_the_size(images):
    student = {"use": "torchvision", "model": "vit_b_32", "pretrained": False, "size": 48}
    with pytest.raises(UserError, match=r"student\.size: vit_b_32 can't take"):
        job_of(supervised(images, student=student))
