"""The student's role."""

from dataclasses import KW_ONLY, InitVar, dataclass, replace
from typing import Annotated

from pydantic import PositiveInt

from kdforge import ModelContext, UserError
from kdforge_plugins.classify.known_rows import known_rows
from kdforge_plugins.vision.images.input_spec import Fit
from kdforge_plugins.vision.models.backbone import Backbone, Family, Side
from kdforge_plugins.vision.models.image_model import ImageModel


@dataclass(eq=False, repr=False)
class ImageStudent(Family, ImageModel):
    """Keeps the part of its classifier that is known to be for the data's classes, and otherwise gets a new one."""

    context: InitVar[ModelContext]
    _: KW_ONLY
    embedding: Annotated[PositiveInt | None, "width of a linear head under the classifier; unset: none"] = None
    fit: Annotated[
        Fit | None, "how an image of another shape fills the input; unset: the weights' own, usually `crop`"
    ] = None
    train_size: Annotated[Side | None, "the shorter side of its training views; unset: that of `size`"] = None

    def __post_init__(self, context: ModelContext) -> None:
        backbone = self.build(context)
        backbone.spec = self.framed(backbone.spec, self.fit or backbone.spec.fit, backbone.spec.frame_aspect)
        if self.train_size:
            _train_at(backbone, self.train_size)
        ImageModel.__init__(self, backbone, context.classes)
        rows = None if context.saved else known_rows(self, context, backbone.namings)
        if not context.saved:
            self.set_classes(context.classes, rows)
        if self.embedding:
            self.add_embedding_head(self.embedding, keeps_answers=bool(rows))


def _train_at(backbone: Backbone, shorter_side: int) -> None:
    """Crops enlarge what they show, so smaller views show things at the scale that the model is tested at."""
    height, width = (round(side * shorter_side / min(backbone.spec.size)) for side in backbone.spec.size)
    backbone.spec = replace(backbone.spec, view_size=(height, width))
    try:
        replace(backbone, spec=backbone.spec.for_views).trace()
    except UserError as error:
        raise UserError(f"{backbone.name} can't take inputs of {height} x {width} as well.", "train_size") from error
