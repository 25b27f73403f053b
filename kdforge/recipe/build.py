"""Builds one model outside a recipe."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kdforge.api.models import ModelContext
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.source import Source
from kdforge.registry.registry import Registry


def build_model(role: str, table: dict[str, Any], context: ModelContext, plugins: Iterable[Path] = ()) -> Any:
    """The "teacher" or "student" that a recipe's table of that name would give, with these plugin files."""
    resolver = Resolver(Source("", {}, Path.cwd()))
    resolver.registry = Registry(plugins)
    part = resolver.part(role, role, table)
    resolver.problems.raise_any()
    return part.build(context)
