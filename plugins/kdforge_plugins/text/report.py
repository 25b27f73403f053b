"""The report's panel of the texts that the models disagree on."""

from dataclasses import replace
from typing import Any

from kdforge import Panel
from kdforge_plugins.classify.report import Answers, ClassReport

_CHARACTERS = 300


class TextReport(ClassReport):
    def showing(self, panel: Panel, answers: Answers) -> Panel:
        split: Any = self._data.val
        rows = [[split.sources[row].shown[:_CHARACTERS], *named.values()] for row, named in answers.items()]
        return replace(
            panel, header=["Text", *map(str.title, next(iter(answers.values()), ()))], rows=rows, holds="texts"
        )
