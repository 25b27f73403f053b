"""The student's role."""

from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Annotated

from pydantic import PositiveInt

from kdforge import ModelContext
from kdforge_plugins.images.form import Fit
from kdforge_plugins.models.classifier import rows_by_name
from kdforge_plugins.models.image_model import ImageModel
from kdforge_plugins.models.network import Family


@dataclass(eq=False, repr=False)
class ImageStudent(Family, ImageModel):
    """Keeps the part of its classifier that is known to be for the data's classes, and otherwise gets a new one."""

    context: InitVar[ModelContext]
    _: KW_ONLY
    embedding: Annotated[PositiveInt | None, "width of a linear head under the classifier; unset: none"] = None
    fit: Annotated[
        Fit | None, "how an image of another shape fills the input; unset: the weights' own, usually `crop`"
    ] = None

    def __post_init__(self, context: ModelContext) -> None:
        network = self.build(len(context.classes), context.saved)
        network.form = self.framed(network.form, self.fit or network.form.fit, network.form.frame_aspect)
        ImageModel.__init__(self, network, context.classes)
        if not context.saved:
            self.set_classes(context.classes, rows_by_name(context.classes, network.namings))
        if self.embedding:
            self.add_embedding_head(self.embedding)
