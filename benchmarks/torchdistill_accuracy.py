"""Trains MobileNetV4 from ConvNeXt-tiny with a tuned torchdistill. Prints its seconds and top-1 as it goes, as JSON.

It gets the crops, sizes and rates that `kdforge init` chooses. Its clock runs only while it trains: start-up, fitting
the teacher's head, and evaluation are free. `--hints` adds kdforge's `hint`, written as a loss for torchdistill.
"""

import argparse
import json
import time
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from common import DEVICE, NATIVE_BF16, tuned_images
from torch import nn
from torchdistill.core.distillation import get_distillation_box
from torchdistill.losses.registry import register_mid_level_loss
from torchdistill_rate import configuration
from torchvision import datasets
from torchvision.transforms import v2

from kdforge.runtime.devices import keep_freed_memory
from kdforge_plugins.classify.probe import fit_probe

TEACHER, STUDENT = "convnext_tiny.fb_in22k", "mobilenetv4_conv_small.e2400_r224_in1k"
VIEW_SIDE, SCORED_SIDE, CROP_PCT = 160, 192, 0.75
HINTS = {"blocks": ("stages", 960, 768), "norm_head": ("head.pre_logits", 1280, 768)}  # by the student's module


@register_mid_level_loss
class Hints(nn.Module):
    def __init__(self, predictors: nn.ModuleDict) -> None:
        super().__init__()
        self.predictors = predictors

    def forward(self, student: dict, teacher: dict, *_: object) -> torch.Tensor:
        total = 0
        for path, (taught_by, *_) in HINTS.items():
            predicted, wanted = self.predictors[path](student[path]["output"]), teacher[taught_by]["output"].float()
            total += F.mse_loss(predicted.float(), F.batch_norm(wanted, None, None, training=True).view_as(predicted))
        return total


def prepared(images: torch.Tensor) -> torch.Tensor:
    pixels = images.to(DEVICE).contiguous(memory_format=torch.channels_last) / 255
    return v2.functional.normalize(pixels, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)


@torch.no_grad()
def outputs(model: nn.Module, data: datasets.ImageFolder) -> torch.Tensor:
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=NATIVE_BF16):
        return torch.cat([model.eval()(prepared(x)).float() for x, _ in torch.utils.data.DataLoader(data, 16)]).cpu()


def probed_teacher(data: datasets.ImageFolder) -> nn.Module:
    teacher = timm.create_model(TEACHER, pretrained=True, num_classes=0).to(DEVICE, memory_format=torch.channels_last)
    probe = fit_probe(outputs(teacher, data), torch.tensor(data.targets), len(data.classes))
    teacher.reset_classifier(len(data.classes))
    teacher.head.fc.load_state_dict({name: probe[name] for name in ("weight", "bias")})
    return teacher.to(DEVICE)


def box_for(data: datasets.ImageFolder, epochs: int, hints: bool):
    student = timm.create_model(STUDENT, pretrained=True, num_classes=len(data.classes))
    steps, config = epochs * (len(data) // 64), configuration(tuned=True)
    config["scheduler"] = {
        "key": "OneCycleLR",
        "kwargs": {"max_lr": 1e-3, "total_steps": steps + 1, "pct_start": 0.05, "cycle_momentum": False},
        "scheduling_step": 1,
    }
    terms = config["criterion"]["kwargs"]["sub_terms"]
    del terms["rkd"]
    terms["kd"]["criterion"]["kwargs"] |= {"alpha": 0.1, "beta": 2, "label_smoothing": 0.1}
    config["student"]["forward_hook"]["output"] = list(HINTS) * hints
    config["teacher"]["forward_hook"]["output"] = [path for path, *_ in HINTS.values()] * hints
    if hints:  # inside the student, whose parameters are the ones that torchdistill trains
        student.predictors = nn.ModuleDict(
            {
                path: nn.Sequential(nn.Conv2d(given, made, 1, bias=False), nn.BatchNorm2d(made))
                for path, (_, given, made) in HINTS.items()
            }
        )
        terms["hints"] = {"criterion": {"key": "Hints", "kwargs": {"predictors": student.predictors}}, "weight": 10}
    student.to(DEVICE, memory_format=torch.channels_last)
    return get_distillation_box(probed_teacher(data), student, {"train": data}, config, DEVICE, None, False, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="class folders")
    parser.add_argument("scored", type=Path, nargs="+", help="more class folders; each gets a top-1")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--hints", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    resize = v2.Resize(round(SCORED_SIDE / CROP_PCT), v2.InterpolationMode.BICUBIC)
    centre = v2.Compose([v2.PILToTensor(), resize, v2.CenterCrop(SCORED_SIDE)])
    scored = [datasets.ImageFolder(folder, centre) for folder in arguments.scored]
    box, seconds = box_for(tuned_images(arguments.train, VIEW_SIDE, 0.2), arguments.epochs, arguments.hints), 0.0
    for epoch in range(arguments.epochs):
        box.pre_epoch_process(epoch=epoch)
        started = time.perf_counter()
        for images, labels, extras in box.train_data_loader:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=NATIVE_BF16):
                loss = box.forward_process(prepared(images), labels.to(DEVICE), extras)
            box.post_forward_process(loss=loss)
            loss.item()
        seconds += time.perf_counter() - started
        if (arguments.epochs - 1 - epoch) % 2 == 0:
            right = (outputs(box.student_model, data).argmax(1) == torch.tensor(data.targets) for data in scored)
            top1 = [round(float(each.float().mean()), 4) for each in right]
            print(json.dumps({"epoch": epoch + 1, "seconds": round(seconds, 1), "top1": top1}), flush=True)


if __name__ == "__main__":
    main()
