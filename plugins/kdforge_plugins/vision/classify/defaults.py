"""What `distill` starts from on images: `init`'s recipe for these models, with nothing timed."""

from contextlib import suppress
from typing import Any

from torch import nn

from kdforge import Console, DefaultsContext, ModelContext, UserError, build_model
from kdforge_plugins.vision.classify import candidates, scarce, template
from kdforge_plugins.vision.classify.plan import Budget
from kdforge_plugins.vision.classify.survey import Survey

Table = dict[str, Any]


def default_tables(context: DefaultsContext) -> Table:
    survey, epochs = Survey.of(context.data), context.epochs
    budget, teacher = Budget.of(survey, context.hardware), context.models.get("teacher")
    members, guide = scarce.members(survey, context.data, teacher) if isinstance(teacher, str) else ([], None)
    tables = settings_of(survey, context, min(epochs, budget.views(0, epochs)), spreads=bool(members))
    for role, model in context.models.items():
        if role == "teacher" and members:
            options = [scarce.spreading(member, guide).table for member in members]
        else:
            options = (_teachers if role == "teacher" else _students)(model, survey, budget.on_gpu)
        tables[role] = tables.get(role, {}) | _first_that_builds(role, options, context)
    return tables


def settings_of(survey: Survey, context: DefaultsContext, views: int, spreads: bool = False) -> Table:
    auditions = bool(survey.labelled) and not spreads
    tables = template.settings_for(survey, context.data, context.epochs, views, auditions, spreads)
    tables["train"]["eval_every"] = max(1, context.epochs // 5)
    return tables | {"teacher": {"audition": template.audition_steps(survey) if auditions else 0}}


def _teachers(model: str | nn.Module, survey: Survey, on_gpu: bool) -> list[Table]:
    if not isinstance(model, str):  # it may have been trained on this data, so it keeps its own size
        return [{"use": "module"}] if _knows_its_input(model) else _plain(survey)
    tables = [each.table for each in candidates.teachers(survey, on_gpu, model)]
    return [table for table in tables if on_gpu or table.get("size") != 224]


def _students(model: str | nn.Module, survey: Survey, on_gpu: bool) -> list[Table]:
    sides = [survey.side(224 if on_gpu else 192)]
    if isinstance(model, str):
        return [each.table for each in candidates.pinned_student(survey, model, sides)]
    if not _knows_its_input(model):
        return [table | {"fit": "crop" if survey.kind == "class" else "squash"} for table in _plain(survey)]
    sized = (each.table for each in candidates.pinned_student(survey, "module", sides))
    return [{key: value for key, value in table.items() if key != "model"} | {"use": "module"} for table in sized]


def _knows_its_input(module: nn.Module) -> bool:
    """As those of timm and transformers do."""
    return hasattr(module, "pretrained_cfg") or hasattr(module, "save_pretrained")


def _plain(survey: Survey) -> list[Table]:
    """A module of the user's own was most likely made for small images as they are, and for others at 224 px."""
    sizes = [[survey.height, survey.width], 224]
    return [{"use": "module", "size": size} for size in (sizes if survey.small else sizes[::-1])]


def _first_that_builds(role: str, tables: list[Table], context: DefaultsContext) -> Table:
    """The last is taken untried: if it fails too, the run says why."""
    for table in tables[:-1]:
        with suppress(UserError):
            build_model(role, table, ModelContext(context.data.classes, Console(quiet=True), facts=context.data.facts))
            return table
    return tables[-1]
