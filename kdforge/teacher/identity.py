"""What makes a model the same model: its weights, its preprocessing, and all of the user's code that it runs.

The store, fine-tuned teachers, `resume` and `compare` all go by this.
"""

import inspect
import platform
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kdforge.api.models import Model
from kdforge.runtime.files import digest
from kdforge.runtime.tensors import bytes_of
from kdforge.user_code.importer import code_of_module
from kdforge.user_code.sources import Code, Modules, is_builtin, is_library, root_on_path, with_imports

type Hashes = dict[str, str]
"""Named, so that a refusal can say what has changed."""


def identity(models: Sequence[Model], code: Hashes, inexact: Collection[Tensor] = ()) -> Hashes:
    """`inexact` weights may differ in their last digits from one machine to another."""
    named = {"weights": digest([_weights(model, set(map(id, inexact))) for model in models])}
    for spec in (model.input_form for model in models):  # by field, so that a new field is no change
        values = {f" ({f.name})": getattr(spec, f.name) for f in fields(spec)} if is_dataclass(spec) else {"": spec}
        for name, value in values.items():
            named[f"preprocessing{name}"] = digest(named.get(f"preprocessing{name}"), value)
    return named | code


def outputs_key(model: Model, code: Hashes) -> str:
    """The identity, and what else could move the outputs: each module's plain settings, and the libraries."""
    settings = [
        (
            name,
            type(module).__name__,
            [(key, _setting(value)) for key, value in vars(module).items() if _is_setting(key, value)],
        )
        for name, module in model.named_modules()
    ]
    return digest(identity([model], code), settings, model.version, libraries_of(model))


def code_hashes(factories: Iterable[Any], files: Iterable[Code] = (), models: Iterable[nn.Module] = ()) -> Hashes:
    """Of these factories' plugins, these files, these models' classes, and the user's modules that they import."""
    plugins = {getattr(factory, "__module__", None) or "builtins" for factory in factories}
    classes = {kind.__module__ for model in models for kind in _classes(model)}
    groups: list[Modules] = [code.modules for code in files]
    for name in plugins | classes:
        top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        if code := code_of_module(name):
            groups.append(code.modules)
        elif file and file.endswith(".py") and not (is_builtin if name in plugins else is_library)(top):
            groups.append({name: (Path(file), Path(file).read_bytes())})
    texts = defaultdict(set)
    for group in groups:
        own = {name.partition(".")[0] for name in group} & {name.partition(".")[0] for name in plugins}

        def root_of(top: str, group: Modules = group, own: set[str] = own) -> Path | None:
            return root_on_path(top) if top in own or not (top in group or is_library(top)) else None

        for name, (path, text) in with_imports(group, root_of).items():
            packages = name.split(".")[: None if path.name == "__init__.py" else -1]
            texts["/".join([*packages, path.name])].add(digest(text))
    return {f"code in {file}": digest(sorted(texts[file])) for file in sorted(texts)}


def libraries_of(model: nn.Module) -> str:
    files = set()
    for kind in _classes(model):
        top = kind.__module__.partition(".")[0]
        with suppress(OSError, TypeError):  # defined at a prompt, or in C
            files |= {Path(inspect.getfile(kind))} if is_library(top) and not is_builtin(top) else set()
    sources = sorted(digest(file.read_bytes()) for file in files if file.is_file())
    return digest(sources, torch.__version__, platform.machine())


def _classes(model: nn.Module) -> set[type]:
    return {ancestor for module in model.modules() for ancestor in type(module).__mro__}


def _weights(model: nn.Module, inexact: set[int]) -> str:
    def hashed(tensor: Tensor) -> str:
        return digest(bytes_of(tensor.detach().cpu().double().norm().bfloat16() if id(tensor) in inexact else tensor))

    tensors = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    return digest([(name, tensor.shape, tensor.dtype, hashed(tensor)) for name, tensor in tensors.items()])


def _is_setting(key: str, value: Any) -> bool:
    return key[0] != "_" and key not in ("training", "name") and _setting(value) is not None


def _setting(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    return value if isinstance(value, bool | int | float | str) else getattr(value, "__qualname__", None)
