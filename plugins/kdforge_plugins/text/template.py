"""The recipe that `kdforge init` writes for texts, and that `distill` starts from."""

import tomllib
from typing import Any

import numpy as np
from torch import nn

from kdforge import Dataset, DefaultsContext
from kdforge_plugins.classify.kinds import LOSSES, kind_in
from kdforge_plugins.classify.template import line, model_lines

MODEL = "distilbert/distilbert-base-uncased"


def recipe_for(data: Dataset, data_table: str, teacher: str, student: str) -> str:
    epochs = int(np.clip(np.ceil(20_000 / len(data.train)), 2, 10))
    return "\n".join(
        [
            f"[data]\n{data_table}\n[teacher]",
            *model_lines(_table_of(teacher)),
            *line('adapt = "finetune"', "leave this out for a model that knows your classes"),
            "\n[student]",
            *model_lines(_table_of(student)),
            *line("layers = [1, 2, 3]", "half of its six", student == MODEL),
            *_settings_lines(data, epochs, are_alike=teacher == student),
            "",
        ]
    )


def default_tables(context: DefaultsContext) -> dict[str, Any]:
    """A teacher that is given as a module is taken to be trained, and one that is named is fine-tuned."""
    data, models = context.data, context.models
    are_alike = isinstance(models.get("teacher"), str) and models.get("teacher") == models.get("student")
    tables = tomllib.loads("\n".join(_settings_lines(data, context.epochs, are_alike)))
    tables |= {role: _table_of(model) for role, model in models.items()} | {"augment": {"views": 1}}
    if isinstance(models.get("teacher"), str) and data.train.labelled.any():
        tables["teacher"]["adapt"] = "finetune"
    return tables


def _table_of(model: str | nn.Module) -> dict[str, Any]:
    return {"use": "transformers_text", "model": model} if isinstance(model, str) else {"use": "text_module"}


def _settings_lines(data: Dataset, epochs: int, are_alike: bool) -> list[str]:
    labels, teacher = LOSSES[kind := kind_in(data.facts)]
    return [
        f"\n[train]\nepochs = {epochs}\nbatch_size = 32\nlr = 1e-4\n\n[loss]",
        *line(f"{labels} = {{ weight = 0.2 }}", "the labels", data.train.labelled.any()),
        *line(
            f"{teacher} = {{ weight = 0.4 }}",
            f"the teacher's {'class probabilities' if kind == 'class' else 'answers'}",
        ),
        *line("hidden = { weight = 0.3 }", "its hidden states; needs the same tokenizer on both sides", are_alike),
    ]
