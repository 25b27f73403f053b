"""`kdforge init`."""

import os
import shlex

from kdforge.recipe.source import settings_of
from kdforge.runtime.console import UnrepeatingConsole
from kdforge.workflows.init import write_recipe


def main(
    data: str, set: list[str], classes: str | None, teacher: str | None, student: str | None, task: str | None
) -> None:
    console = UnrepeatingConsole()
    named = {} if classes is None else {"data.class_names": _names_or_file(classes)}
    target, layout = write_recipe(data, settings_of(set) | named, console, teacher, student, task)
    name = shlex.quote(str(target))
    console.say(f"Wrote {target}, for the {layout} layout.")
    console.say(
        f"`kdforge check {name}` estimates its time, and `kdforge compare {name}` tells whether it helps. Next:"
    )
    console.say(f"  kdforge run {name}")


def _names_or_file(classes: str) -> list[str] | str:
    is_file = "," not in classes or os.path.isfile(classes)  # noqa: PTH113
    return classes if is_file else [name.strip() for name in classes.split(",") if name.strip()]
