"""Heavy libraries are optional."""

from importlib import import_module
from typing import Any

from kdforge.runtime.errors import UserError


def require(module: str, extra: str, key: str = "use", package: str = "") -> Any:
    """`package` is the name to install, where that isn't the module's."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = package or (error.name or module).partition(".")[0]
        raise UserError(
            f'needs the {package} package. Install kdforge with its "{extra}" extra, or run: pip install {package}', key
        ) from error
