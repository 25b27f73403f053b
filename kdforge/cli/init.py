"""`kdforge init`."""

import shlex

from kdforge.runtime.console import UnrepeatingConsole
from kdforge.workflows.init import write_recipe


def main(data: str, set: list[str], teacher: str | None, student: str | None) -> None:
    console = UnrepeatingConsole()
    target, layout = write_recipe(data, set, console, teacher, student)
    name = shlex.quote(str(target))
    console.say(f"Wrote {target}, for the {layout} layout.")
    console.say(
        f"`kdforge check {name}` estimates its time, and `kdforge compare {name}` tells whether it helps. Next:"
    )
    console.say(f"  kdforge run {name}")
