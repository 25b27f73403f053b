"""Questions to the Hugging Face hub that must not hold a command up."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import huggingface_hub

from kdforge.runtime.console import Console

_PATIENCE_SECONDS = 5


@contextmanager
def without_waiting_for_the_network(repository: str, console: Console) -> Iterator[None]:
    """The hub's client would retry for half a minute over each file that isn't on disk. `repository` is tried first."""
    was_offline = huggingface_hub.constants.HF_HUB_OFFLINE
    try:
        if repository:
            url = huggingface_hub.hf_hub_url(repository, "config.json")
            huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS)
    except huggingface_hub.errors.HfHubHTTPError:
        pass  # it answered, if only to refuse this one
    except Exception:  # from the HTTP library or the hub, with no common base
        console.say("The model hub can't be reached, so only the models on disk are tried.")
        huggingface_hub.constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = was_offline


@cache
def licence_of(repository: str) -> str:
    """As its model card on the hub gives it, or empty. A local folder's name is never sent there."""
    if not repository or Path(repository).exists():
        return ""
    try:
        card = huggingface_hub.model_info(repository, timeout=_PATIENCE_SECONDS).card_data
    except Exception:
        return ""
    return str(card.license_name or card.license or "") if card else ""
