"""A backbone as a student."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import PositiveInt

from kdforge import ModelContext, UserError
from kdforge_plugins.classify.known_rows import student_rows
from kdforge_plugins.vision.images.input_spec import Fit
from kdforge_plugins.vision.models.backbone import Backbone
from kdforge_plugins.vision.models.family import Family, Side
from kdforge_plugins.vision.models.image_model import ImageModel
from kdforge_plugins.vision.models.network_model import NetworkModel


@dataclass(frozen=True, kw_only=True)
class StudentOptions:
    embedding: Annotated[PositiveInt | None, "width of a linear head under the classifier; unset: none"] = None
    fit: Annotated[
        Fit | None, "how an image of another shape fills the input; unset: the weights' own, usually `crop`"
    ] = None
    train_size: Annotated[Side | None, "the shorter side of its training views; unset: that of `size`"] = None


def image_student(context: ModelContext, family: Family, options: StudentOptions) -> ImageModel:
    """It keeps the part of its classifier that is known to be for the data's classes, and otherwise gets a new one."""
    backbone = family.build(context)
    backbone.spec = family.framed(backbone.spec, options.fit or backbone.spec.fit, backbone.spec.frame_aspect)
    if options.train_size:
        train_at(backbone, options.train_size)
    return as_student(ImageModel(backbone, context.classes), context, options, family.keeps_its_head)


def as_student[Network: NetworkModel](
    student: Network, context: ModelContext, options: StudentOptions, keeps_its_head: bool
) -> Network:
    rows = None if context.saved else student_rows(student, context, keeps_its_head)
    student.aim_at(context, rows)
    if options.embedding:
        student.add_embedding_head(options.embedding, keeps_answers=bool(rows))
    return student


def train_at(backbone: Backbone, shorter_side: int) -> None:
    """Crops enlarge what they show, so smaller views show things at the scale that the model is tested at."""
    height, width = (round(side * shorter_side / min(backbone.spec.size)) for side in backbone.spec.size)
    backbone.spec = replace(backbone.spec, view_size=(height, width))
    try:
        replace(backbone, spec=backbone.spec.for_views).trace()
    except UserError as error:
        raise UserError(f"{backbone.name} can't take inputs of {height} x {width} as well.", "train_size") from error
