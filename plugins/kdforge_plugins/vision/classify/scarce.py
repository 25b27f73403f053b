"""The teacher for images with few labels or none: one model's features, and an image-text model as its guide."""

import importlib.util
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from kdforge import Candidate, UserError
from kdforge_plugins.loading.hub import SAFELY, downloading, transformers
from kdforge_plugins.vision.classify import candidates
from kdforge_plugins.vision.classify.survey import Survey


class Members(NamedTuple):
    """The choices for the model that teaches, and its guide. There are none where spreading doesn't apply."""

    teachers: list[Candidate]
    guide: Candidate | None = None


def members(survey: Survey, data: Any, pinned: str = "") -> Members:
    """A pinned classifier may know the classes already, so it is kept as it is unless the user has named them."""
    is_guide = _is_image_text(pinned)
    is_named = bool(getattr(data, "class_names", None))
    if not (survey.is_scarce or is_guide) or (pinned and not is_guide and (not is_named or candidates.is_run(pinned))):
        return Members([])
    teachers = candidates.feature_models(survey, "" if is_guide else pinned)
    if not (is_guide or is_named or _can_guess_from(data.classes)) or "frames" in data.facts:
        return Members(teachers if survey.labelled else [])
    guide = candidates.named("teacher", pinned if is_guide else candidates.SIGLIP)
    return Members(teachers, guide.with_options(use="image_text"))


def spreading(teacher: Candidate, guide: Candidate | None, **options: Any) -> Candidate:
    tables = [each.table for each in (teacher, guide) if each]
    return replace(teacher, table={"use": "spreading", **options, "members": tables})


def _can_guess_from(classes: list[str]) -> bool:
    """Names such as "7", "class_12" and "n01440764" tell a model nothing."""
    words = {" ".join(re.findall(r"[^\W\d_]{3,}", name)) for name in classes}
    return len(words) > max(1, len(classes) / 2) and importlib.util.find_spec("transformers") is not None


def _is_image_text(name: str) -> bool:
    with suppress(UserError):  # which building it will say
        if name and candidates.named("teacher", name).table["use"] == "transformers":
            with downloading(name):
                return hasattr(transformers().AutoConfig.from_pretrained(name, **SAFELY), "text_config")
    return False
