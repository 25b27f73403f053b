from dataclasses import asdict
from typing import Any

from kdforge import Candidate, CandidateContext, Console, DefaultsContext, Panel, UserError
from kdforge_plugins.classify.report import Answers
from kdforge_plugins.classify.task import Classifying
from kdforge_plugins.classify.value_tasks import Numbers, SeveralLabels
from kdforge_plugins.loading.hub import config_of
from kdforge_plugins.text import offers, template
from kdforge_plugins.text.report import with_texts
from kdforge_plugins.text.split import TextAugment, TextSplit
from kdforge_plugins.text.text_task import OnTexts


class TextClassification(OnTexts, Classifying):
    """One class for each text, or pair of texts."""

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """Whole texts first: a part of one may not have its label."""
        whole = asdict(TextAugment())
        return [augment] if augment == whole or augment.keys() != whole.keys() else [whole, augment]

    def showing(self, split: Any, panel: Panel, answers: Answers) -> Panel:
        return with_texts(split, panel, answers) if isinstance(split, TextSplit) else panel

    def candidates_named(self, role: str, name: str, context: CandidateContext) -> list[Candidate]:
        if role == "teacher":
            return [offers.named("teacher", name)]
        return offers.shortened(name, config_of(name).num_hidden_layers)

    def template(
        self,
        data: Any,
        data_table: str,
        hardware: dict[str, Any],
        console: Console,
        *,
        teacher: str = "",
        student: str = template.MODEL,
    ) -> str:
        if not data.classes:
            raise UserError("the texts have no labels. Name their classes with --classes.")
        return template.recipe_for(data, data_table, teacher, student)

    def defaults(self, context: DefaultsContext) -> dict[str, Any]:
        return template.default_tables(context)


class TextMultilabel(SeveralLabels, TextClassification):
    """Any number of labels for each text, or pair of texts."""


class TextRegression(Numbers, TextClassification):
    """One or more numbers for each text, or pair of texts."""
