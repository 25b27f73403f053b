"""Downloads what a recipe needs."""

from kdforge.recipe.load import load_recipe
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.console import Console
from kdforge.runtime.files import PathLike
from kdforge.runtime.hardware import Hardware
from kdforge.workflows.build import built


def fetch(recipe: RecipeLike, data: PathLike | None = None, set: Overrides = ()) -> None:
    """Building the parts downloads exactly what a run will ask for."""
    console = Console()
    with built(load_recipe(recipe, data, set), Hardware(workers=0), console, pools=False):
        console.say(
            "The weights and the data are on this machine. With no network, HF_HUB_OFFLINE=1 saves the retries."
        )
