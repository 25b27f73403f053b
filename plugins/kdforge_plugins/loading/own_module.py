"""The user's own module, from a function in a file."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from torch import nn

from kdforge import UserError, import_file, suggest


@dataclass(eq=False, repr=False, kw_only=True)
class OwnModule:
    file: Annotated[Path, "a Python file"]
    factory: str
    stages: tuple[str, ...] = ()

    def module(self, **offered: Any) -> nn.Module:
        """The factory is passed those of `offered` that it takes."""
        try:
            namespace = vars(import_file(self.file))
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{self.file} failed to load ({type(error).__name__}: {error}).", "file") from error
        if not callable(factory := namespace.get(self.factory)):
            names = [name for name, value in namespace.items() if callable(value)]
            raise UserError(f'{self.file} defines no "{self.factory}". {suggest(self.factory, names)}', "factory")
        try:
            module = factory(**{key: offered[key] for key in inspect.signature(factory).parameters if key in offered})
        except Exception as error:
            raise UserError(f"{self.factory} failed ({type(error).__name__}: {error}).", "factory") from error
        if not isinstance(module, nn.Module):
            raise UserError(f"should give an nn.Module, not a {type(module).__name__}.", "factory")
        paths = dict(module.named_modules())
        for stage in self.stages:
            if stage not in paths:
                raise UserError(f'the model has no module "{stage}". {suggest(stage, paths)}', "stages")
        return module
