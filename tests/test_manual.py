"""The manual's commands and recipes, followed on tiny data with tiny models."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

from helpers import ROOT, output, saved, write_folders
from kdforge.recipe.load import load_recipe
from kdforge.recipe.source import shipped_recipes

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
TINY = {"model": "test_resnet", "pretrained": False, "size": 64}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def shrink(name):
    tables = tomllib.loads(Path(name).read_text())
    tables["teacher"] |= TINY | {"audition": 0}
    tables["student"] |= TINY
    tables["train"] |= {"max_steps": 2}
    saved(tables, name)


def follow(page, recipe, capsys):
    """Runs its kdforge commands, and returns what each printed."""
    said = []
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("kdforge "):
            if Path(recipe).exists():
                shrink(recipe)
            said.append(output(capsys, *shlex.split(line, comments=True)[1:]))
    return said


def test_the_tutorial_can_be_followed(images, capsys):
    shutil.copytree(images, "fruit")
    shutil.copy(next(images.glob("val/red/*")), "photo.jpg")
    *_, compared, _, from_file = said = follow("tutorial.md", "fruit.toml", capsys)
    assert len(said) == 7
    assert "Lead closed" in compared
    assert from_file.split()[-3:-1] == said[3].split()[-3:-1]
    exec(blocks("tutorial.md", "python")[0], {})
    assert "photo.jpg" in capsys.readouterr().out


def test_the_example_for_images_can_be_followed(capsys):
    write_folders(Path("pets"), {"red": 12, "blue": 12})
    write_folders(Path("more_pets"), {"green": 2})
    shutil.copy(next(Path("pets/red").iterdir()), "cat.jpg")
    Path("pets.toml").write_text(blocks("images.md", "toml")[0])
    assert follow("images.md", "pets.toml", capsys)[-1].count(".png") == 2


def test_the_example_for_dense_outputs_can_be_followed(capsys):
    Path("segment.py").write_text(blocks("dense.md", "python")[0])
    Path("segment.toml").write_text(blocks("dense.md", "toml")[0])
    assert "segmenter" in follow("dense.md", "none", capsys)[0]
    assert json.loads(Path("runs/segment/result.json").read_text())["scores"]["student"] > 0.9


@pytest.mark.parametrize(
    ("page", "shipped"), [("text", "bert"), ("super_resolution",) * 2, ("clips",) * 2, ("embedding",) * 2]
)
def test_a_tasks_example_is_its_shipped_recipe(page, shipped):
    tables = tomllib.loads(blocks(f"{page}.md", "toml")[0])
    Path(tables["data"]["path"]).mkdir()
    changes = {"data": tables["data"]}
    assert load_recipe(tables).to_table() == load_recipe(shipped_recipes()[shipped], overrides=changes).to_table()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
