from typing import Any

from kdforge import Candidate, CandidateContext, Console, Dataset, DefaultsContext, Panel
from kdforge_plugins.classify.report import Answers
from kdforge_plugins.classify.task import Classifying
from kdforge_plugins.classify.value_tasks import Numbers, SeveralLabels
from kdforge_plugins.vision.classify import offers
from kdforge_plugins.vision.classify.defaults import default_tables
from kdforge_plugins.vision.classify.report import with_images
from kdforge_plugins.vision.classify.template import recipe_for
from kdforge_plugins.vision.image_task import OnImages
from kdforge_plugins.vision.images.split import ImageSplit


class Classification(OnImages, Classifying):
    """One class for each image."""

    def showing(self, split: Any, panel: Panel, answers: Answers) -> Panel:
        return with_images(split, panel, answers) if isinstance(split, ImageSplit) else panel

    def defaults(self, context: DefaultsContext) -> dict[str, Any]:
        return default_tables(context)

    def template(
        self,
        data: Dataset,
        data_table: str,
        hardware: dict[str, Any],
        console: Console,
        *,
        teacher: str = "",
        student: str = "",
    ) -> str:
        return recipe_for(self, data, data_table, hardware, console, teacher, student)

    def candidates_named(self, role: str, name: str, context: CandidateContext) -> list[Candidate]:
        return offers.named(role, name, context)


class Multilabel(SeveralLabels, Classification):
    """Any number of labels for each image."""


class Regression(Numbers, Classification):
    """One or more numbers for each image."""
