"""The image models that `init` and `search` choose from, and those that the user names instead."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from timm.models import get_pretrained_cfg

from kdforge import Candidate
from kdforge_plugins.vision.classify.survey import Survey

IMAGENET_TEACHER = "coatnet_nano_rw_224.sw_in1k"
"""For data with no labels, whose student learns the teacher's own classes."""
STUDENTS = (
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
)
CONVNEXT, _DINOV2 = "convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"
SIGLIP = "google/siglip-base-patch16-224"


def named(role: Literal["teacher", "student"], name: str, size: int | list[int] | None = None) -> Candidate:
    """A model as a user names it, at this size or at its own."""
    table: dict[str, Any]
    is_local = Path(name).is_dir() or name.startswith("local-dir:")
    if is_run(name):
        table, hub = {"use": "run", "path": Path(name).as_posix()}, ""
    elif name.startswith(("hf-hub:", "local-dir:")):
        table, hub = {"use": "timm", "model": name}, name.partition(":")[2]
    elif is_local or "/" in name:
        table, hub = {"use": "transformers", "model": Path(name).resolve().as_posix() if is_local else name}, name
    else:
        table, hub = {"use": "timm", "model": name}, _timm_repository(name)
    model = Candidate(role, name, table, hub="" if is_local else hub)
    if not size:
        return model
    height, width = (size, size) if isinstance(size, int) else size
    variant = f"{height} px" if height == width else f"{height} x {width} px"
    return replace(model.with_options(size=size), variant=variant, work=height * width)


def _timm_repository(name: str) -> str:
    try:
        published = get_pretrained_cfg(name)
    except RuntimeError:  # no such weights, which building it will say
        return ""
    return (published and published.hf_hub_id) or ""


def is_run(name: str) -> bool:
    return any(Path(name, inner, "kdforge.json").is_file() for inner in ("", "student"))


def teachers(survey: Survey, on_gpu: bool, pinned: str = "") -> list[Candidate]:
    """The likeliest best comes first. What a model was pretrained on matters more than its size.

    On photographs a teacher takes twice as long at 224 px as at 160, and in short runs its student is no better.
    """
    small, pinned = survey.small, pinned or ("" if survey.labelled else IMAGENET_TEACHER)
    sides = (128, 160) if small else (224, 160) if on_gpu or pinned else (160,)
    sized: list[tuple[str, int | None]]
    if pinned:  # at its own size as well, which may be the only one that it takes
        sized = [(pinned, side) for side in (*(() if is_run(pinned) else sides), None)]
    else:
        sized = [(CONVNEXT, side) for side in sides]
        sized += [(_DINOV2, 112 if small else 14 * round(sides[0] / 14)), (IMAGENET_TEACHER, sides[0])]
        sized += [(SIGLIP, 224 if small else sides[0])] if importlib.util.find_spec("transformers") else []
    options = {"adapt": "none"} if not survey.labelled else {"probe": "stages"} if small else {}
    return [named("teacher", *each).with_options(**options) for each in sized]


def feature_models(survey: Survey, pinned: str = "") -> list[Candidate]:
    """To spread labels by, in the order to try them. Few labels can't choose among them, and detail matters more."""
    names, side = [pinned] if pinned else [CONVNEXT, _DINOV2], 128 if survey.small else 224
    return [named("teacher", name, size) for name in names for size in (side, None)]


def student(survey: Survey, name: str, side: int) -> Candidate:
    """With about `side` squared pixels."""
    aspect = survey.width / survey.height
    if max(aspect, 1 / aspect) > 1.9:  # past 16:9 a square crop would miss half of each image
        size = [max(32, round(side * factor / 32) * 32) for factor in (aspect**-0.5, aspect**0.5)]
        return named("student", name, size).with_options(fit="squash")
    if survey.kind != "class":  # what a label or a number is about may lie at the edge
        return named("student", name, side).with_options(fit="squash")
    shrunk = {"train_size": side - 32} if side >= 160 else {}
    return named("student", name, side).with_options(**({} if survey.small else shrunk | {"crop_pct": 0.75}))


def pinned_student(survey: Survey, name: str, sides: list[int]) -> list[Candidate]:
    """In the order to try them: it may train at only one size, or take only its own. An earlier run's is as it is."""
    if is_run(name):
        return [named("student", name)]

    def without(candidate: Candidate, key: str) -> Candidate:
        return replace(candidate, table={name: value for name, value in candidate.table.items() if name != key})

    sized = [student(survey, name, side) for side in sides]
    at_one_size = [without(each, "train_size") for each in sized if "train_size" in each.table]
    return [*sized, *at_one_size, replace(without(without(sized[0], "train_size"), "size"), variant="", work=0)]
