"""The recipe that `kdforge init` writes for texts, and that `distill` starts from."""

import tomllib
from typing import Any

import numpy as np
from torch import nn

from kdforge import Dataset, DefaultsContext
from kdforge_plugins.classify.kinds import LOSSES, kind_in
from kdforge_plugins.classify.template import FEW_LABELS, evaluator_lines, line, member_lines, model_lines, share_lines
from kdforge_plugins.text.zero_shot import entailed_output

MODEL = "distilbert/distilbert-base-uncased"
_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"


def recipe_for(data: Dataset, data_table: str, teacher: str, student: str) -> str:
    epochs, by_name = int(np.clip(np.ceil(20_000 / len(data.train)), 2, 10)), _goes_by_name(data)
    table = _by_name(teacher) if by_name else _table_of(teacher or MODEL)
    return "\n".join(
        [
            f"[data]\n{data_table}\n[teacher]",
            *model_lines(table),
            *line('adapt = "finetune"', "leave this out for a model that knows your classes", not by_name),
            *member_lines(table),
            "\n[student]",
            *model_lines(_table_of(student)),
            *line("layers = [1, 2, 3]", "half of its six", student == MODEL),
            *_settings_lines(data, epochs, are_alike=table.get("model") == student and not by_name),
            "",
        ]
    )


def default_tables(context: DefaultsContext) -> dict[str, Any]:
    """A teacher that is given as a module is taken to be trained, and one that is named is fine-tuned."""
    data, models, teacher = context.data, context.models, context.models.get("teacher")
    by_name = bool(getattr(data, "class_names", None)) and _goes_by_name(data)
    are_alike = isinstance(teacher, str) and teacher == models.get("student") and not by_name
    tables = tomllib.loads("\n".join(_settings_lines(data, context.epochs, are_alike)))
    tables |= {role: _table_of(model) for role, model in models.items()} | {"augment": {"views": 1}}
    if isinstance(teacher, str) and by_name:
        tables["teacher"] = _by_name(teacher)
    elif isinstance(teacher, str) and data.train.labelled.any():
        tables["teacher"]["adapt"] = "finetune"
    return tables


def _goes_by_name(data: Dataset) -> bool:
    labelled, is_named = data.train.labelled.sum(), bool(getattr(data, "class_names", None))
    is_scarce = labelled < min(FEW_LABELS * len(data.classes), len(data.train) / 2)
    return kind_in(data.facts) == "class" and (not labelled or (is_named and is_scarce))


def _by_name(model: str) -> dict[str, Any]:
    """An entailment model's guesses are not spread: its classes needn't be what makes texts alike."""
    table = {"use": "zero_shot_text", "model": model or _EMBEDDER}
    return table if model and entailed_output(model) is not None else {"use": "spreading", "members": [table]}


def _table_of(model: str | nn.Module) -> dict[str, Any]:
    return {"use": "transformers_text", "model": model} if isinstance(model, str) else {"use": "text_module"}


def _settings_lines(data: Dataset, epochs: int, are_alike: bool) -> list[str]:
    labels, teacher = LOSSES[kind := kind_in(data.facts)]
    return [
        f"\n[train]\nepochs = {epochs}\nbatch_size = 32\nlr = 1e-4",
        *share_lines(int(data.train.labelled.sum()), len(data.train)),
        "\n[loss]",
        *line(f"{labels} = {{ weight = 0.2 }}", "the labels", data.train.labelled.any()),
        *line(
            f"{teacher} = {{ weight = 0.4 }}",
            f"the teacher's {'class probabilities' if kind == 'class' else 'answers'}",
        ),
        *line("hidden = { weight = 0.3 }", "its hidden states; needs the same tokenizer on both sides", are_alike),
        *evaluator_lines(data),
    ]
