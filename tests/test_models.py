"""Each family of models, checkpoints, and fitting a teacher to the data."""

import argparse
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

import kdforge
import nets
from helpers import custom, distance, job_of, recipe, stop_at, supervised, weights, write_folders
from kdforge import UserError
from kdforge.recipe.load import load_recipe
from kdforge_plugins.classify import probe
from kdforge_plugins.vision.models import convolutions
from kdforge_plugins.vision.models.convolutions import cpu_convolutions
from kdforge_plugins.vision.models.processor import spec_of

STAGES = [f"features.stage{number}" for number in (1, 2, 3, 4)]


def student_of(table):
    part = load_recipe({"data": {"use": "sample"}, "student": table}).student
    return part.build(kdforge.ModelContext(["a", "b", "c"], kdforge.Console()))


def pixels(model):
    return torch.randint(256, (2, *model.input_form.size, model.input_form.channels), dtype=torch.uint8)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Tiny transformers models, saved as the hub holds them."""
    import transformers as hf

    root = tmp_path_factory.mktemp("hub")
    small = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 64, "patch_size": 16}
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[2] * 4, layer_type="basic")
    swin = hf.SwinConfig(image_size=64, embed_dim=8, depths=[2] * 4, num_heads=[1] * 4, window_size=2)
    for name, model in {
        "vit": hf.ViTForImageClassification(hf.ViTConfig(**small, intermediate_size=16)),
        "dino": hf.Dinov2Model(hf.Dinov2Config(**small)),
        "resnet": hf.ResNetForImageClassification(resnet),
        "swin": hf.SwinForImageClassification(swin),
    }.items():
        model.save_pretrained(root / name)
        hf.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(root / name)
    return root


@pytest.mark.parametrize(
    ("use", "model", "size", "channels", "sides", "width"),
    [
        ("timm", "resnet18", 64, [64, 128, 256, 512], [16, 8, 4, 2], 512),
        ("timm", "coatnet_nano_rw_224", 96, [64, 128, 256, 512], [24, 12, 6, 3], 512),
        ("timm", "swin_tiny_patch4_window7_224", 224, [96, 192, 384, 768], [56, 28, 14, 7], 768),
        ("timm", "vit_tiny_patch16_224", 64, [192] * 4, [4] * 4, 192),
        ("timm", "deit_tiny_distilled_patch16_224", 32, [192] * 4, [2] * 4, 192),
        ("timm", "mobilenetv3_small_100", 64, [16, 24, 48, 576], [16, 8, 4, 2], 1024),
        ("timm", "convnext_atto", 64, [40, 80, 160, 320], [16, 8, 4, 2], 320),
        ("torchvision", "resnet50", 32, [256, 512, 1024, 2048], [8, 4, 2, 1], 2048),
        ("torchvision", "mobilenet_v2", 64, [24, 32, 96, 1280], [16, 8, 4, 2], 1280),
        ("torchvision", "swin_t", 64, [96, 192, 384, 768], [16, 8, 4, 2], 768),
        ("torchvision", "vit_b_32", 64, [768] * 4, [2] * 4, 768),
        ("cifar_resnet", "resnet8x4", 32, [32, 64, 128, 256], [32, 32, 16, 8], 256),
        ("transformers", "resnet", 64, [8, 16, 24, 32], [16, 8, 4, 2], 32),
        ("transformers", "swin", 64, [8, 16, 32, 64], [16, 8, 4, 2], 64),
        ("transformers", "vit", 48, [16] * 4, [3] * 4, 16),
        ("transformers", "dino", 64, [16] * 4, [4] * 4, 32),
    ],
)
def test_stages_and_embedding(hub, use, model, size, channels, sides, width):
    source = {"model": str(hub / model)} if use == "transformers" else {"model": model}
    student = student_of({"use": use, "size": size} | source | ({} if use == "cifar_resnet" else {"pretrained": False}))
    outputs = student.eval()(pixels(student), [*STAGES, "features.stage_means"])
    means = [outputs.get(key).mean((2, 3)) for key in STAGES[:3]]
    assert torch.equal(outputs.features["stage_means"], torch.cat([*means, outputs.embedding], 1))
    assert [tuple(outputs.get(key).shape[1:]) for key in STAGES] == [
        (c, s, s) for c, s in zip(channels, sides, strict=True)
    ]
    assert (outputs.embedding.shape, outputs.logits.shape) == ((2, width), (2, 3))
    assert len(set(student.stage_paths.values())) == 4


@pytest.mark.parametrize(("model", "taps"), [("resnet18", [1, 2, 3, 4]), ("vit_tiny_patch16_224", [2, 5, 8, 11])])
def test_stages_hold_timms_own_intermediates_on_oblong_inputs(model, taps):
    student = student_of({"use": "timm", "model": model, "pretrained": False, "size": [32, 96]}).eval()
    inputs, form = pixels(student), student.input_form
    normalised = ((inputs / 255 - torch.tensor(form.mean)) / torch.tensor(form.std)).permute(0, 3, 1, 2)
    outputs = student(inputs, STAGES)
    expected = student.net.forward_intermediates(normalised, indices=taps, intermediates_only=True)
    torch.testing.assert_close([outputs.get(key) for key in STAGES], expected, atol=1e-4, rtol=1e-4)


def test_features_and_the_embedding_survive_in_place_layers():
    student = student_of({"use": "torchvision", "model": "mobilenet_v3_small", "pretrained": False, "size": 32}).train()
    outputs = student(pixels(student), ["features.features.0.1"])
    assert outputs.features["features.0.1"].min() < -0.5  # the Hardswish after it goes no lower than -0.375
    assert (outputs.embedding == 0).float().mean() < 0.05  # the dropout after it zeroes a fifth


def test_each_model_gets_its_own_preprocessing(images):
    job = job_of(
        recipe(images, teacher={"use": "coatnet", "pretrained": False}, student={"use": "resnet", "pretrained": False})
    )
    teacher, student = job.teacher.plugin.models[0].input_form, job.student.input_form
    assert (teacher.size, teacher.mean, student.mean, student.crop_pct) == (
        (224, 224),
        (0.5,) * 3,
        (0.485, 0.456, 0.406),
        0.95,
    )


@pytest.mark.parametrize(
    ("model", "millions"), [("resnet20", 0.28), ("resnet56", 0.86), ("resnet8x4", 1.23), ("resnet32x4", 7.43)]
)
def test_cifar_resnets_have_the_published_sizes(model, millions):
    student = student_of({"use": "cifar_resnet", "model": model})
    student.set_classes([str(n) for n in range(100)])
    assert sum(p.numel() for p in student.parameters()) / 1e6 == pytest.approx(millions, abs=0.006)


@pytest.mark.parametrize("family", ["torchvision", "transformers", "cifar_resnet", "Tutorial", "backbone"])
def test_each_family_teaches_learns_saves_and_loads(images, hub, family, capsys):
    from kdforge.cli import main

    source = Path(shutil.copytree(hub / "dino", "dino")).absolute()
    table = {
        "torchvision": {"use": family, "model": "shufflenet_v2_x0_5", "pretrained": False, "size": 32, "channels": 1},
        "transformers": {"use": family, "model": str(source)},
        "cifar_resnet": {"use": family, "model": "resnet8", "size": 16},
    }.get(family) or custom(family)
    tables = recipe(
        images, teacher=table, student=table | {"embedding": 12}, loss={"hkd": {}, "gram": {}}, train={"epochs": 1}
    )
    result = kdforge.run(tables, out="out")
    shutil.rmtree(source)
    capsys.readouterr()
    assert main(["eval", "out", "--json"]) == 0
    assert f'"student.top1": {result.metrics["student.top1"]}' in capsys.readouterr().out
    assert kdforge.load("out").embed(images / "val").shape == (23, 12)


@pytest.fixture(scope="module")
def trained(images, tmp_path_factory):
    """A run whose student is a good teacher."""
    root = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("KDFORGE_CACHE", str(root / "cache"))
        result = kdforge.run(supervised(images, student=custom("wide"), train={"epochs": 8}), out=root / "run")
    assert result.metrics["student.top1"] == 1
    return result.folder


@pytest.fixture
def state(trained):
    return weights(trained)


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed(state, "module._orig_mod."),
        lambda state: {"model": prefixed(state, "module."), "epoch": 3, "args": argparse.Namespace(lr=1)},
        lambda state: {"state_dict": prefixed(state, "net.model."), "pytorch-lightning_version": "2.5"},
    ],
)
def test_checkpoints_in_common_wrappers(images, state, wrap):
    torch.save(wrap(state), "weights.ckpt")
    job = job_of(recipe(images, teacher=custom("wide", weights="weights.ckpt")))
    torch.testing.assert_close(dict(job.teacher.plugin.models[0].net.cpu().state_dict()), state)


def test_checkpoints_load_strictly(images, state):
    tables = recipe(images, teacher=custom("wide", weights="w.bin"))
    del state["0.bias"]
    save_file(state | {"extra": torch.zeros(1), "3.bias": torch.zeros(5)}, "w.bin")
    with pytest.raises(
        UserError, match=r"(?s)teacher\.weights.*missing: 0\.bias.*unexpected: extra.*3\.bias is \(5,\)"
    ):
        job_of(tables)
    for content in (b"", b"not a checkpoint", Path("w.bin").read_bytes()[:300]):
        Path("w.bin").write_bytes(content)
        with pytest.raises(UserError, match=r"teacher\.weights"):
            job_of(tables)


def test_a_checkpoint_never_runs_code(images):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"model": nets.wide(3), "more": Payload()}, "whole.pt")
    with pytest.raises(UserError, match="could run code"):
        job_of(recipe(images, teacher=custom("wide", weights="whole.pt")))
    assert not Path("ran").exists()


def test_class_order_is_matched_by_name_and_a_wrong_order_stops_the_run(images, state):
    order = [2, 0, 1]
    save_file(state | {name: state[name][order] for name in ("15.weight", "15.bias")}, "w.safetensors")
    teacher = custom("wide", weights="w.safetensors")
    assert (
        kdforge.run(recipe(images, teacher=teacher | {"classes": ["red", "blue", "green"]})).metrics["teacher.top1"]
        == 1
    )
    with pytest.raises(UserError, match=r"gets 0\.0% .* guessing gets 33\.3%.*teacher\.classes"):
        kdforge.run(recipe(images, teacher=teacher | {"adapt": "none"}), out="out")
    assert not Path("out").exists()


def scores_before_training(data, state, student=(), **changes):
    save_file(state, "w.safetensors")
    model = custom("wide", weights="w.safetensors")
    result = kdforge.run(
        recipe(data, teacher=model, student=model | dict(student), train={"epochs": 1, "lr": 1e-9}, **changes)
    )
    return result, result.metrics["teacher.top1"], result.metrics["student.top1"]


@pytest.mark.parametrize(("order", "student"), [([0, 1, 2], {}), ([2, 0, 1], {}), ([1, 2, 0], {"embedding": 8})])
def test_a_checkpoint_that_knows_the_classes_keeps_its_classifier(images, state, order, student):
    reordered = state | {name: state[name][order] for name in ("15.weight", "15.bias")}
    result, *scores = scores_before_training(images, reordered, student)
    assert scores == [1, 1]
    assert "probe" not in result.record["models"]["teacher"]


def test_known_rows_stay_beside_new_classes_and_without_old_ones(images, state, tmp_path):
    two = write_folders(tmp_path / "two", {"red": 20, "blue": 20})
    assert scores_before_training(two, state)[1:] == (1, 1)

    blue_and_red = state | {name: state[name][[0, 2]] for name in ("15.weight", "15.bias")}
    result, teacher, student = scores_before_training(images, blue_and_red)
    assert (teacher, student) == (1, 15 / 23)
    torch.testing.assert_close(weights(result.folder)["15.weight"][[0, 2]], blue_and_red["15.weight"])


def test_a_classifier_that_knows_nothing_is_replaced_and_a_probe_can_be_asked_for(images, state):
    result, teacher, _ = scores_before_training(images, state | {"15.weight": torch.zeros_like(state["15.weight"])})
    assert (teacher, result.record["models"]["teacher"].endswith("probe")) == (1, True)
    assert weights(result.folder)["15.weight"].abs().max() > 0.01
    save_file(state, "w.safetensors")
    asked = job_of(recipe(images, teacher=custom("wide", weights="w.safetensors", adapt="probe")))
    assert asked.teacher.plugin.describe()["model"].endswith("probe")


def test_no_random_classifier_passes_for_one_that_knows_easy_classes(images):
    for seed in range(8):
        torch.manual_seed(seed)
        save_file(nets.wide(3).state_dict(), "w.safetensors")
        assert (
            "probe"
            in job_of(recipe(images, teacher=custom("wide", weights="w.safetensors"))).teacher.plugin.describe()[
                "model"
            ]
        )


def test_a_run_that_began_with_a_probe_resumes_with_one(images, state):
    save_file(state, "w.safetensors")
    stop_at(2, recipe(images, teacher=custom("wide", weights="w.safetensors")))
    record = json.loads(Path("out/run.json").read_text())
    del record["choices"]  # as 0.1.0 wrote it
    Path("out/run.json").write_text(json.dumps(record))
    assert kdforge.resume("out").record["models"]["teacher"].endswith("probe")


def test_a_head_for_other_classes_is_probed_or_withheld(images):
    teacher = {"use": "timm", "model": "test_resnet", "pretrained": False, "size": 32}
    assert job_of(recipe(images, teacher=teacher)).plan.stage_outputs[0].shapes["teacher.logits"] == (3,)
    metrics = kdforge.run(recipe(images, teacher=teacher | {"adapt": "none"}, loss={"rkd_angle": {}})).metrics
    assert "teacher.top1" not in metrics


def test_a_probe_on_the_stages_sees_what_the_embedding_has_lost(images):
    def top1(**options):
        teacher = custom("blind", allow_chance=True, **options)
        return kdforge.run(recipe(images, teacher=teacher, train={"epochs": 1})).metrics["teacher.top1"]

    assert top1() < 0.4
    assert top1(probe="stages") == 1


def test_an_earlier_run_as_teacher_and_as_student(images, trained, tmp_path):
    earlier = Path(shutil.copytree(trained, "earlier"))
    two = write_folders(tmp_path / "two", {"red": 12, "blue": 12})
    table = {"use": "run", "path": "earlier"}
    result = kdforge.run(recipe(two, teacher=table, student=table, train={"epochs": 1, "lr": 1e-9}))
    assert result.metrics["teacher.top1"] == result.metrics["student.top1"] == 1
    shutil.rmtree(earlier)
    assert {row["label"] for row in kdforge.load(result.folder).predict(images / "val/red")} == {"red"}


def test_with_no_labels_the_student_learns_the_teachers_classes(images, trained, tmp_path):
    loose = write_folders(tmp_path / "all", {"loose": 60}) / "loose"
    tables = recipe(
        loose, teacher={"use": "run", "path": str(trained)}, loss={"hkd": {}, "rkd_distance": {}}, train={"epochs": 8}
    )
    result = kdforge.run(tables)
    assert result.metrics.keys() == {"relation.distance_correlation"}
    assert {row["label"] for row in kdforge.load(result.folder).predict(images / "val/green")} == {"green"}
    with pytest.raises(UserError, match=r"loss\.ce: needs labels"):
        kdforge.run(tables, set={"loss.ce": {}})
    headless = kdforge.run(recipe(loose, teacher=custom("backbone"), loss={"rkd_distance": {}})).folder
    with pytest.raises(UserError, match="no classes"):
        kdforge.load(headless).predict(loose)


def test_an_ensemble_averages_probabilities_and_shares_its_members_store(images, trained):
    members = [{"use": "run", "path": str(trained)}, custom("plain", 48)]
    tables = recipe(images, teacher={"use": "ensemble", "members": members})
    assert kdforge.run(tables).metrics["teacher.top1"] == 1
    stored = sorted(Path("cache").rglob("*.bin"))
    kdforge.run(recipe(images, teacher=members[1]))
    assert sorted(Path("cache").rglob("*.bin")) == stored

    sources = [
        kdforge.Outputs(logits=torch.tensor([[0.8, 0.1, 0.1]]).log() + 5),
        kdforge.Outputs(embedding=torch.ones(1, 16)),
    ]
    expected = (torch.tensor([[0.8, 0.1, 0.1]]) + 1 / 3) / 2  # a probe that isn't fitted yet is uniform
    torch.testing.assert_close(job_of(tables).teacher.plugin.output("logits", sources).exp(), expected)
    with pytest.raises(UserError, match=r"teacher\.members\.1\.factory: .*defines no"):
        kdforge.run(tables, set={"teacher.members.1.factory": "absent"})


def test_the_teacher_is_fine_tuned_once(images, capsys):
    teacher = custom(
        "noisy", adapt="finetune", finetune={"epochs": 12, "backbone_lr": 1e-2, "lr": 1e-2, "batch_size": 16}
    )
    first = kdforge.run(recipe(images, teacher=teacher))
    assert first.metrics["teacher.top1"] > 0.9
    assert "Reusing" not in capsys.readouterr().err
    shutil.rmtree("cache/teacher")
    assert distance(first.folder, kdforge.run(recipe(images, teacher=teacher)).folder) == 0
    assert "Reusing the teacher trained" in capsys.readouterr().err
    kdforge.run(recipe(images, teacher=teacher, seed=4), set=["teacher.finetune.policy=augmix"])
    assert len(list(Path("cache/finetuned").iterdir())) == 2


def test_a_timm_folder_brings_its_class_names(images):
    student = {"use": "timm", "model": "test_resnet", "pretrained": False, "size": 32}
    first = kdforge.run(supervised(images, student=student, train={"epochs": 15}), out="first")
    job = job_of(recipe(images, teacher={"use": "timm", "model": "local-dir:first/student"}))
    assert "probe" not in job.teacher.plugin.describe()["model"]
    assert timm.is_model(job.teacher.plugin.models[0].backbone.architecture)
    assert kdforge.run(job.plan.recipe.to_table()).metrics["teacher.top1"] == first.metrics["student.top1"]


@pytest.mark.parametrize("adds", [False, True])
def test_a_large_probe_takes_a_short_cut_to_much_the_same_fit(monkeypatch, adds):
    torch.manual_seed(0)
    labels = torch.arange(9000) % 30
    points = torch.randn(9000, 40) + 0.4 * torch.randn(30, 40)[labels]
    given = (torch.zeros(6000, 30), torch.arange(30) >= 5) if adds else None
    whole = probe.fit_probe(points[:6000], labels[:6000], 30, given=given)
    monkeypatch.setattr(probe, "_LARGE", 1000)
    monkeypatch.setattr(probe, "_PART_CLASSES", 10)
    fits = []
    quick = probe.fit_probe(points[:6000], labels[:6000], 30, fits.append, given)
    losses = [F.cross_entropy(F.linear(points[6000:], p["weight"], p["bias"]), labels[6000:]) for p in (quick, whole)]
    assert abs(losses[0] / losses[1] - 1) < 0.04
    assert quick["weight"][:5].any() != adds
    assert sum(fits) == len(probe.PENALTIES) + 1


def test_the_probe_is_the_penalised_optimum_and_regularises_noise_hardest():
    torch.manual_seed(0)
    labels = torch.arange(300) % 4
    noise = 5 + torch.randn(300, 30) * torch.logspace(-1, 1, 30)
    signal = noise + torch.randn(4, 30)[labels] * 0.3
    on_noise, fit = (probe.fit_probe(points, labels, 4, lambda _: None) for points in (noise, signal))
    assert fit["penalty"] < 100 < on_noise["penalty"]

    standard = ((signal - signal.mean(0)) / signal.std(0, correction=0)).double()
    exact = torch.nn.Linear(30, 4).double()
    solver = torch.optim.LBFGS(exact.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def objective():
        solver.zero_grad()
        loss = torch.nn.functional.cross_entropy(exact(standard), labels, reduction="sum")
        (loss := loss + fit["penalty"] / 2 * exact.weight.square().sum()).backward()
        return loss

    solver.step(objective)
    ours = (signal @ fit["weight"].T + fit["bias"]).softmax(1)
    assert np.abs(ours.numpy() - exact(standard).softmax(1).detach().numpy()).max() < 0.03


@pytest.mark.parametrize("model", ["coatnet_pico_rw_224", "resnet10t"])
def test_folding_batch_norms_changes_no_output(model):
    teacher = student_of({"use": "timm", "model": model, "pretrained": False, "size": 64}).eval()
    norms = [module for module in teacher.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.5, 2), norm.weight.data.uniform_(0.5, 1)
    inputs, keys = pixels(teacher), [*STAGES, "embedding", "features.conv1.0", "features.stem.conv1"]
    before = teacher(inputs, keys)
    teacher.prepare_frozen(torch.float32)
    after = teacher(inputs, keys)
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in teacher.modules()) < len(norms) / 2
    torch.testing.assert_close(
        [after.get(key) for key in keys], [before.get(key) for key in keys], atol=1e-4, rtol=1e-3
    )


def test_a_convolution_whose_result_is_used_twice_is_not_folded():
    Path("own.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.conv, self.norm, self.fc = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 3)\n"
        "        self.norm.running_mean += 1\n"
        "    def forward(self, x):\n"
        "        x = self.conv(x)\n"
        "        return self.fc((x + self.norm(x)).mean((2, 3)))\n"
    )
    teacher = student_of(custom("Net", file="own.py")).eval()
    before = teacher(inputs := pixels(teacher)).logits
    teacher.prepare_frozen(torch.float32)
    assert torch.equal(teacher(inputs).logits, before)


@pytest.mark.parametrize(
    ("shape", "bias"),
    [((9, 64, 12, 12), False), ((70, 72, 7, 11), True), ((2, 64, 70, 65), False), ((5, 72, 2, 2), True)],
)
def test_faster_convolutions_give_the_same_values_and_gradients(shape, bias, monkeypatch):
    monkeypatch.setattr(convolutions, "_has_only_avx2", lambda: True)
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(shape[1], 80, 3, padding=1, bias=bias)
    maps = torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_()
    with cpu_convolutions(layer):
        faster = layer(maps).relu_()
    plain, slope = layer(maps).relu_(), torch.randn_like(faster) * (faster > 1e-3)
    assert not torch.equal(faster, plain)
    sides = ([made, *torch.autograd.grad(made, [maps, *layer.parameters()], slope)] for made in (faster, plain))
    for ours, theirs in zip(*sides, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(4, 7)) | st.just((3, 3)),
    stride=st.sampled_from([1, 2, (2, 1), 3]),
    padding=st.integers(0, 3),
    size=st.tuples(st.integers(7, 12), st.integers(7, 12)),
    reduced=st.booleans(),
)
def test_depthwise_convolutions_have_the_same_gradients(kernel, stride, padding, size, reduced):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(16, 16, kernel, stride, padding, groups=16)
    maps = torch.randn(3, 16, *size).to(memory_format=torch.channels_last).requires_grad_()
    wide = patch.object(convolutions, "_has_only_avx2", lambda: False)
    with wide, cpu_convolutions(layer), torch.autocast("cpu", enabled=reduced):
        faster = layer(maps)
    plain, slope = layer(maps), torch.randn(faster.shape)
    assert faster.dtype == (torch.bfloat16 if reduced else torch.float32)
    assert (type(faster.grad_fn) is not type(plain.grad_fn)) == (
        padding < min(kernel) and (kernel, stride) != ((3, 3), 1)
    )
    sides = ([made, *torch.autograd.grad(made.float(), [maps, *layer.parameters()], slope)] for made in (faster, plain))
    for made, expected in zip(*sides, strict=True):
        assert (made - expected).norm() < (2e-2 if reduced else 1e-5) * expected.norm()


def image_classifiers():
    """A timm wrapper is left out: it has no settings without a checkpoint."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    return sorted(MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.keys() - {"timm_wrapper"})


BORROWED_PROCESSORS = {"dinov2_with_registers": "dinov2", "hgnet_v2": "rt_detr"}
MOBILEVIT = {"size": {"shortest_edge": 288}}  # as published: the class's own default is smaller than its crop
PROCESSOR_SETTINGS = {
    "mobilevit": MOBILEVIT,
    "mobilevitv2": MOBILEVIT,
    "donut-swin": {"size": {"height": 320, "width": 320}},
    "imagegpt": {"clusters": [[0, 0, 0], [1, 1, 1]]},
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, PROCESSOR_SETTINGS.get(family, {})) for family in image_classifiers()),
        ("efficientnet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
        ("convnext", {"size": {"shortest_edge": 224}}),
    ],
)
def test_the_input_is_what_the_familys_own_processor_gives(family, settings):
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    name = IMAGE_PROCESSOR_MAPPING_NAMES[BORROWED_PROCESSORS.get(family, family)]["torchvision"]
    processor = getattr(transformers, name)(**settings)
    if family in ("imagegpt", "siglip2"):
        with pytest.raises(UserError, match="doesn't give plain pixels"):
            spec_of(processor)
        return
    form, takes_bgr = spec_of(processor)
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    image = Image.fromarray(coarse).resize((600 if family == "textnet" else 800, 600))  # which keeps any shape
    expected = processor(images=image, return_tensors="pt")["pixel_values"][0].numpy().transpose(1, 2, 0)
    expected = (expected[..., ::-1] if takes_bgr else expected) * form.std + form.mean
    errors = np.abs(np.asarray(form.for_evaluation(image)) / 255 - expected)
    assert (errors[40:-40] if form.fit == "pad" else errors).mean() < 0.006  # padding has the mean colour here


@pytest.mark.parametrize("only_avx2", [False, True])
@pytest.mark.parametrize("model", ["tf_efficientnet_lite0", "mobileone_s0", "resnet10t"])
def test_swapped_convolutions_compute_the_same_and_are_put_back(model, only_avx2, monkeypatch):
    monkeypatch.setattr(convolutions, "_has_only_avx2", lambda: only_avx2)
    net = timm.create_model(model).eval().to(memory_format=torch.channels_last)
    images = torch.randn(2, 3, 64, 64).to(memory_format=torch.channels_last)
    before, plain = repr(net), net(images)
    with cpu_convolutions(net):
        swapped = net(images)
    assert (swapped - plain).norm() < 1e-4 * plain.norm()
    assert repr(net) == before
    assert torch.equal(net(images), plain)


def test_a_probed_teachers_size_leaves_out_the_classes_that_it_does_not_use(images):
    teacher = {"use": "timm", "model": "test_resnet", "pretrained": False, "size": 32}
    counted = kdforge.run(recipe(images, teacher=teacher, train={"max_steps": 1})).record["costs"]["teacher"]
    assert counted["parameters"] == sum(p.numel() for p in timm.create_model("test_resnet", num_classes=3).parameters())
