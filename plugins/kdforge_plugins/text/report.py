"""Texts in a panel of the report."""

from dataclasses import replace

from kdforge import Panel
from kdforge_plugins.classify.report import Answers
from kdforge_plugins.text.split import TextSplit

_CHARACTERS = 300


def with_texts(split: TextSplit, panel: Panel, answers: Answers) -> Panel:
    rows = [[split.sources[row].shown[:_CHARACTERS], *named.values()] for row, named in answers.items()]
    return replace(panel, header=["Text", *map(str.title, next(iter(answers.values()), ()))], rows=rows, holds="texts")
