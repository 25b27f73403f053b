"""Prints torchdistill's steady rate in images a second.

Arguments: FOLDER STUDENT_SIZE stock|tuned STEPS [TEACHER_SIZE].
"""

import sys
import time
from itertools import chain, repeat

import timm
import torch
import torch.nn.functional as F
from common import DEVICE, NATIVE_BF16, STUDENT, TEACHER, normalised, tuned_images, tuned_loading
from torchdistill.core.distillation import get_distillation_box
from torchvision import datasets, transforms

WARM_UP_STEPS = 2 if DEVICE.type == "cpu" else 50


def configuration(tuned: bool) -> dict:
    """As torchdistill's own YAML files lay out a run."""
    logits = {
        f"{role}_module_{key}": value
        for role in ("student", "teacher")
        for key, value in (("path", "."), ("io", "output"))
    }
    relations = {"student_output_path": "global_pool", "teacher_output_path": "head.global_pool", "reduction": "mean"}
    loader = tuned_loading() | {"persistent_workers": tuned, "drop_last": True}

    def model(hooked: str, trains: bool) -> dict:
        return {
            "forward_proc": "forward_batch_only",
            "forward_hook": {"input": [], "output": [hooked]},
            "requires_grad": trains,
        }

    return {
        "num_epochs": 1,
        "train_data_loader": {
            "dataset_id": "train",
            "sampler": {"class_or_func": torch.utils.data.RandomSampler},
            "kwargs": loader,
        },
        "teacher": model("head.global_pool", trains=False),
        "student": model("global_pool", trains=True),
        "optimizer": {"key": "AdamW", "kwargs": {"lr": 1e-3, "weight_decay": 0.05, "fused": tuned or None}},
        "criterion": {
            "key": "WeightedSumLoss",
            "kwargs": {
                "sub_terms": {
                    "kd": {
                        "criterion": {"key": "KDLoss", "kwargs": logits | {"temperature": 4, "alpha": 1, "beta": 1}},
                        "weight": 1,
                    },
                    "rkd": {
                        "criterion": {"key": "RKDLoss", "kwargs": relations | {"dist_factor": 25, "angle_factor": 50}},
                        "weight": 1,
                    },
                }
            },
        },
    }


def main(folder: str, size: int, tuned: bool, steps: int, teacher_size: int = 224) -> None:
    augment = [
        transforms.RandomResizedCrop(teacher_size, (0.5, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
    data = datasets.ImageFolder(f"{folder}/train", transforms.Compose([*augment, transforms.Normalize(0.5, 0.5)]))
    data = tuned_images(f"{folder}/train", teacher_size) if tuned else data
    layout = torch.channels_last if tuned else torch.contiguous_format
    # The weights' values don't change the time, so none are downloaded.
    teacher, student = (
        timm.create_model(name, num_classes=len(data.classes), **arguments).to(DEVICE, memory_format=layout)
        for name, arguments in ((TEACHER, {"img_size": teacher_size}), (STUDENT, {}))
    )
    if size != teacher_size:  # torchdistill gives both models one batch
        student.register_forward_pre_hook(lambda _, given: F.interpolate(given[0], size, mode="bilinear"))
    torch.backends.cudnn.benchmark = True
    box = get_distillation_box(teacher, student, {"train": data}, configuration(tuned), DEVICE, None, False, 1)
    box.pre_epoch_process(epoch=0)
    batches = chain.from_iterable(repeat(box.train_data_loader))
    for step in range(WARM_UP_STEPS + steps):
        if step == WARM_UP_STEPS:
            started = time.perf_counter()
        images, labels, extras = next(batches)
        images = normalised(images) if tuned else images.to(DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=tuned and NATIVE_BF16):
            loss = box.forward_process(images, labels.to(DEVICE), extras)
        box.post_forward_process(loss=loss)
        loss.item()  # as its training script does, to log it
    print(64 * steps / (time.perf_counter() - started))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "tuned", *map(int, sys.argv[4:]))
