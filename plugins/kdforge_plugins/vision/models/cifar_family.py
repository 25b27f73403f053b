"""The small ResNets that distillation papers use on 32 px images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from kdforge import ModelContext, Student, Teacher, grouped_options
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models.backbone import Backbone
from kdforge_plugins.vision.models.family import Family
from kdforge_plugins.vision.models.student import StudentOptions, image_student
from kdforge_plugins.vision.models.teacher import TeacherOptions, image_teacher

_CIFAR100 = ImageSpec(
    size=(32, 32), interpolation="bilinear", mean=(0.5071, 0.4867, 0.4408), std=(0.2675, 0.2565, 0.2761)
)


class CifarResNet(nn.Module):
    """He et al. 2016, with projection shortcuts. The parameters have the usual names, so published checkpoints load."""

    def __init__(self, depth: int, widths: tuple[int, int, int, int], channels: int, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, widths[0], 3, padding=1, bias=False)
        self.bn1, self.relu = nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True)
        blocks = (depth - 2) // 6
        self.layer1 = _stage(widths[0], widths[1], blocks, stride=1)
        self.layer2 = _stage(widths[1], widths[2], blocks, stride=2)
        self.layer3 = _stage(widths[2], widths[3], blocks, stride=2)
        self.fc = nn.Linear(widths[3], classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, pixels: Tensor) -> Tensor:
        stem = self.relu(self.bn1(self.conv1(pixels)))
        return self.fc(self.layer3(self.layer2(self.layer1(stem))).mean((2, 3)))


def _stage(given: int, width: int, blocks: int, stride: int) -> nn.Sequential:
    reshapes = stride > 1 or given != width
    shortcut = (
        nn.Sequential(nn.Conv2d(given, width, 1, stride, bias=False), nn.BatchNorm2d(width)) if reshapes else None
    )
    return nn.Sequential(
        BasicBlock(given, width, stride, shortcut), *(BasicBlock(width, width) for _ in range(blocks - 1))
    )


@dataclass(eq=False, repr=False, kw_only=True)
class Cifar(Family):
    model: Literal[
        "resnet8", "resnet14", "resnet20", "resnet32", "resnet44", "resnet56", "resnet110", "resnet8x4", "resnet32x4"
    ]

    def create(self, classes: int, saved: Path | None) -> Backbone:
        depth, wide, _ = self.model.removeprefix("resnet").partition("x4")
        module = CifarResNet(int(depth), (32, 64, 128, 256) if wide else (16, 16, 32, 64), self.channels, classes)
        stages = ["relu", "layer1", "layer2", "layer3"]
        return Backbone(module, self.model, self.spec_from(_CIFAR100), stages=stages, capturable=True)


@grouped_options
def cifar_teacher(context: ModelContext, family: Cifar, options: TeacherOptions) -> Teacher:
    """A ResNet for 32 px images. It has no published weights: give `weights`, or `adapt = "finetune"`."""
    return image_teacher(context, family, options)


@grouped_options
def cifar_student(context: ModelContext, family: Cifar, options: StudentOptions) -> Student:
    """A ResNet for 32 px images, from scratch. Its `stage1` is the stem."""
    return image_student(context, family, options)
