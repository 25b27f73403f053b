from typing import Any

from kdforge import Candidate, CandidateContext, Console, Dataset, Panel
from kdforge_plugins.embed.report import Found
from kdforge_plugins.embed.task import Embedding
from kdforge_plugins.vision.embed import template
from kdforge_plugins.vision.embed.report import with_neighbours
from kdforge_plugins.vision.image_task import OnImages
from kdforge_plugins.vision.images.split import ImageSplit


class ImageEmbedding(OnImages, Embedding):
    """A vector for each image, which stands in for the teacher's."""

    def showing(self, split: Any, panel: Panel, found: Found) -> Panel:
        return with_neighbours(split, panel, found) if isinstance(split, ImageSplit) else panel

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
        return template.recipe_for(self, data, data_table, hardware, console, teacher, student)

    def candidates_named(self, role: str, name: str, context: CandidateContext) -> list[Candidate]:
        return [template.teacher_named(name)] if role == "teacher" else template.students_named(name, context)
