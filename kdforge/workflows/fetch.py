"""`kdforge fetch`: downloads what a recipe needs."""

from kdforge.recipe.load import load_recipe
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.console import Console
from kdforge.runtime.errors import in_file
from kdforge.runtime.files import cache_folder
from kdforge.runtime.hardware import Hardware
from kdforge.workflows.build import assemble
from kdforge.workflows.run import PathLike


def fetch(recipe: RecipeLike, data: PathLike | None = None, set: Overrides = ()) -> None:
    """Building the parts downloads exactly what a run will ask for."""
    resolved, console = load_recipe(recipe, data, set), Console()
    with in_file(resolved.source):
        assemble(resolved, Hardware(workers=0), console, cache_folder() / "teacher")
    console.say("The weights and the data are on this machine. With no network, HF_HUB_OFFLINE=1 saves the retries.")
