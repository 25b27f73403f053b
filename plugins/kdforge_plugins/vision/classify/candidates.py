"""The models that `init` chooses from, and those that the user names instead."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from timm.models import get_pretrained_cfg

from kdforge import Console, ModelContext, build_model

IMAGENET_TEACHER = "coatnet_nano_rw_224.sw_in1k"
"""For data with no labels, whose student learns the teacher's own classes."""

_CONVNEXT, _DINOV2 = "convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"
_SIGLIP = "google/siglip-base-patch16-224"
_STUDENTS = ("mobilenetv4_conv_small.e2400_r224_in1k", "resnet18.a1_in1k")
_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class Candidate:
    """A teacher or a student as a user names it, with more keys of its table."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def table(self) -> dict[str, Any]:
        if is_run(self.name):
            return {"use": "run", "path": Path(self.name).as_posix(), **self.options}
        if self.name.startswith(("hf-hub:", "local-dir:")) or not ("/" in self.name or Path(self.name).is_dir()):
            return {"use": "timm", "model": self.name, **self.options}
        model = Path(self.name).resolve().as_posix() if Path(self.name).is_dir() else self.name
        return {"use": "transformers", "model": model, **self.options}

    def with_options(self, **options: Any) -> Candidate:
        return replace(self, options=self.options | options)

    def build(self, role: str, context: ModelContext) -> Any:
        return build_model(role, self.table, context)


def is_run(name: str) -> bool:
    return any(Path(name, inner, "kdforge.json").is_file() for inner in ("", "student"))


def teachers(small: bool, on_gpu: bool, pinned: str | None) -> list[Candidate]:
    """The likeliest best comes first. What a model was pretrained on matters more than its size.

    On photographs a teacher takes twice as long at 224 px as at 160, and in short runs its student is no better.
    """
    sides = (128, 160) if small else (224, 160) if on_gpu or pinned else (160,)
    if pinned:  # at its own size as well, which may be the only one that it takes
        resized = [] if is_run(pinned) else [Candidate(pinned, {"size": side}) for side in sides]
        return [*resized, Candidate(pinned)]
    listed = [Candidate(_CONVNEXT, {"size": side}) for side in sides]
    patched = 112 if small else 14 * round(sides[0] / 14)
    listed += [Candidate(_DINOV2, {"size": patched}), Candidate(IMAGENET_TEACHER, {"size": sides[0]})]
    siglip = Candidate(_SIGLIP, {"size": 224 if small else sides[0]})
    return listed + ([siglip] if importlib.util.find_spec("transformers") else [])


def students(size: int | list[int], options: dict[str, Any], pinned: str | None) -> list[Candidate]:
    """In the order to try them. An earlier run's student stays as it is."""
    if pinned and is_run(pinned):
        return [Candidate(pinned)]
    sized = [Candidate(name, {"size": size, **options}) for name in ([pinned] if pinned else _STUDENTS)]
    if not pinned:
        return sized
    at_one_size = {key: value for key, value in options.items() if key != "train_size"}
    return [*sized, Candidate(pinned, {"size": size, **at_one_size}), Candidate(pinned, at_one_size)]


@contextmanager
def without_waiting_for_the_network(console: Console) -> Iterator[None]:
    """The hub's client would retry for half a minute over each file that isn't on disk."""
    was_offline = huggingface_hub.constants.HF_HUB_OFFLINE
    published: Any = get_pretrained_cfg(_STUDENTS[0])
    try:
        url = huggingface_hub.hf_hub_url(published.hf_hub_id, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS)
    except Exception:  # from the HTTP library or the hub, with no common base
        console.say("The model hub can't be reached, so only the models on disk are tried.")
        huggingface_hub.constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = was_offline
