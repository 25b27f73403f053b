"""The hooks. Each is called once, and returns `{name: factory}`.

A factory's keyword-only parameters are its recipe options. Given as a "module:attribute" string, it is imported
only when a recipe uses it.
"""

from collections.abc import Callable
from typing import Any

import pluggy

hookimpl = pluggy.HookimplMarker("kdforge")
hookspec = pluggy.HookspecMarker("kdforge")

Factories = dict[str, Callable[..., Any] | str]

HOOK_OF_KIND = {
    "dataset": "kdforge_datasets",
    "teacher": "kdforge_teachers",
    "student": "kdforge_students",
    "loss": "kdforge_losses",
    "evaluator": "kdforge_evaluators",
    "task": "kdforge_tasks",
    "transform": "kdforge_transforms",
    "candidates": "kdforge_candidates",
    "format": "kdforge_formats",
    "wrapper": "kdforge_wrappers",
}


@hookspec
def kdforge_datasets() -> Factories | None:
    """Subclasses of `Dataset`, built from a `DataContext`."""


@hookspec
def kdforge_teachers() -> Factories | None:
    """Factories that take a `ModelContext` and return a `Teacher`."""


@hookspec
def kdforge_students() -> Factories | None:
    """Factories that take a `ModelContext` and return a `Student`."""


@hookspec
def kdforge_losses() -> Factories | None:
    """Functions of `(student, teacher, targets)`, or modules built from a `LossContext` that are called so."""


@hookspec
def kdforge_evaluators() -> Factories | None:
    """Subclasses of `Evaluator`."""


@hookspec
def kdforge_tasks() -> Factories | None:
    """Subclasses of `Task`."""


@hookspec
def kdforge_transforms() -> Factories | None:
    """Functions that change a `Student` in place at a stage's start. They are replayed on resume and load."""


@hookspec
def kdforge_candidates() -> Factories | None:
    """Functions that take a `CandidateContext`, and give the `Candidate`s that they have for its task, if any."""


@hookspec
def kdforge_formats() -> Factories | None:
    """Subclasses of `Format`, for `export`."""


@hookspec
def kdforge_wrappers() -> Factories | None:
    """Functions of a user's module and example inputs that give a `Model` around it, or None, for `Distiller`."""
