"""Loading and saving a transformers classifier, of images or of text."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from kdforge import UserError, require

SAFELY = {"trust_remote_code": False}
_LONGEST_WAIT = 86_400  # seconds; one of years, meant as "no limit", overflows in the hub's HTTP client


def transformers() -> Any:
    return require("transformers", "transformers")


@contextmanager
def hushed() -> Iterator[None]:
    """What transformers would warn of is checked on loading."""
    own, pytree = getattr(sys.modules.get("transformers"), "logging", None), logging.getLogger("torch.utils._pytree")
    sentences = logging.getLogger("sentence_transformers")
    with ExitStack() as undo:
        undo.callback(pytree.setLevel, pytree.level)
        pytree.setLevel(logging.ERROR)  # it imports torchao where that is installed, which warns of its own insides
        undo.callback(sentences.setLevel, sentences.level)
        sentences.setLevel(logging.ERROR)
        if own:
            undo.callback(own.set_verbosity, own.get_verbosity())
            own.set_verbosity_error()
        if own and own.is_progress_bar_enabled():
            undo.callback(own.enable_progress_bar)
            own.disable_progress_bar()
        yield


def config_of(name: str) -> Any:
    library = transformers()
    with downloading(name):
        return library.AutoConfig.from_pretrained(name, **SAFELY)


def load_classifier(auto: Any, name: str, config: Any, download: bool) -> tuple[Any, bool, list[list[str]]]:
    """The module, whether the weights held its classifier, and the names of that one's outputs if they are known."""
    if not download:
        return auto.from_config(config, dtype="float32", **SAFELY), True, []
    module, report = auto.from_pretrained(name, dtype="float32", output_loading_info=True, **SAFELY)
    base = f"{module.base_model_prefix}."
    if lost := sorted(key for key in report["missing_keys"] if key.startswith(base) and ".pooler." not in key):
        raise UserError(f"the weights of {name} lack {', '.join(lost[:10])}.", "model")
    return module, not report["missing_keys"], [] if report["missing_keys"] else namings_of(config)


def namings_of(config: Any) -> list[list[str]]:
    names = [config.id2label[number] for number in sorted(config.id2label)]
    return [names] if names[0] != "LABEL_0" else []


@hushed()
def save_classifier(module: Any, folder: Path, classes: list[str]) -> None:
    module.config.id2label = dict(enumerate(classes or ["none"]))
    module.config.label2id = {name: number for number, name in module.config.id2label.items()}
    module.save_pretrained(folder)


@hushed()
def read_classifier(module: Any, folder: Path) -> None:
    # The library renames keys between its files and its modules, so only it can read them.
    module.load_state_dict(type(module).from_pretrained(folder, use_safetensors=True).state_dict())


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Each library has errors of its own for a network that fails, and no common base for them."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    try:
        with hushed():
            yield
    except UserError:
        raise
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), "")
        raise UserError(
            f'can\'t download or read the weights of "{name}" ({type(error).__name__}: {reason}). '
            "Check the name and the network, or give local weights.",
            "model",
        ) from error
