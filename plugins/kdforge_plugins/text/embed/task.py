from dataclasses import replace
from typing import Any

from kdforge import Candidate, CandidateContext, Console, Dataset, Panel
from kdforge_plugins.embed.report import Found
from kdforge_plugins.embed.task import Embedding
from kdforge_plugins.text.embed import template
from kdforge_plugins.text.embed.encoder import SentenceSpec
from kdforge_plugins.text.split import TextSplit
from kdforge_plugins.text.text_task import OnTexts

_CHARACTERS, _NEIGHBOURS = 200, 3


class TextEmbedding(OnTexts, Embedding):
    """A vector for each text, which stands in for the teacher's."""

    takes_pairs, takes_folders = False, True
    timed_batch = 128
    predicts_at_once = 256  # the more there are, the closer in length those that run together

    def input_form(self, preprocessing: dict[str, Any]) -> SentenceSpec:
        return SentenceSpec(**preprocessing)

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """Whole texts: a part of one may not have its label."""
        return [{}]

    def showing(self, split: Any, panel: Panel, found: Found) -> Panel:
        if not isinstance(split, TextSplit):
            return panel

        def text(row: int) -> str:
            return split.sources[row].shown[:_CHARACTERS]

        rows = [
            ["" if rank else text(query), *map(text, others)]
            for query, nearest in found.items()
            for rank, others in enumerate(list(zip(*nearest.values(), strict=True))[:_NEIGHBOURS])
        ]
        header = ["Query", *(f"The {role}'s nearest" for role in next(iter(found.values())))]
        return replace(panel, header=header, rows=rows, holds="texts")

    def template(
        self,
        data: Dataset,
        data_table: str,
        hardware: dict[str, Any],
        console: Console,
        *,
        teacher: str = template.TEACHER,
        student: str = "",
    ) -> str:
        return template.recipe_for(self, data, data_table, hardware, console, teacher, student)

    def candidates_named(self, role: str, name: str, context: CandidateContext) -> list[Candidate]:
        return [template.named("teacher", name)] if role == "teacher" else template.students_of(name)
