"""The student's role."""

from dataclasses import KW_ONLY, InitVar, dataclass, replace
from typing import Annotated

from pydantic import PositiveInt

from kdforge import ModelContext, UserError
from kdforge_plugins.images.form import Fit
from kdforge_plugins.models.image_model import ImageModel
from kdforge_plugins.models.known_rows import known_rows
from kdforge_plugins.models.network import Family, Network, Side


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
        network = self.build(context)
        network.form = self.framed(network.form, self.fit or network.form.fit, network.form.frame_aspect)
        if self.train_size:
            _train_at(network, self.train_size)
        ImageModel.__init__(self, network, context.classes)
        rows = None if context.saved else known_rows(self, context, network.namings)
        if not context.saved:
            self.set_classes(context.classes, rows)
        if self.embedding:
            self.add_embedding_head(self.embedding, keeps_answers=bool(rows))


def _train_at(network: Network, shorter_side: int) -> None:
    """Crops enlarge what they show, so smaller views show things at the scale that the model is tested at."""
    height, width = (round(side * shorter_side / min(network.form.size)) for side in network.form.size)
    network.form = replace(network.form, view_size=(height, width))
    try:
        replace(network, form=network.form.for_views).trace()
    except UserError as error:
        raise UserError(f"{network.name} can't take inputs of {height} x {width} as well.", "train_size") from error
