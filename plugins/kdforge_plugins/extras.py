"""Heavy libraries are optional."""

from importlib import import_module
from typing import Any

from kdforge import UserError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'needs the {module} package. Install kdforge with its "{extra}" extra, or run: pip install {module}', "use"
        ) from error
