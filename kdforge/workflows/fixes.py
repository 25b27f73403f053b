"""For the commands that choose for the user: take the keys that the data plainly needs."""

import json
from collections.abc import Callable
from typing import Any

from kdforge.recipe.source import Overrides, settings_of
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError


def with_fixes[Opened](open_with: Callable[[dict[str, Any]], Opened], overrides: Overrides, console: Console) -> Opened:
    """A key that the user has set is never changed."""
    settings = settings_of(overrides)
    try:
        return open_with(settings)
    except UserError as error:
        if not error.fixes or error.fixes.keys() & settings.keys():
            raise
        fixes = error.fixes
    console.note(f"Taking {', '.join(f'{key} = {json.dumps(fix)}' for key, fix in fixes.items())}, as the data needs.")
    return open_with(settings | fixes)
