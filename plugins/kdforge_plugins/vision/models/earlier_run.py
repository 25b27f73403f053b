"""An earlier run's student, as a teacher or as the student to go on from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from kdforge import ModelContext, UserError, load
from kdforge_plugins.classify.known_rows import known_rows
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models.image_model import ImageModel
from kdforge_plugins.vision.models.teacher import ImageAdapting

RunPath = Annotated[Path, "the run's folder"]
TrustCode = Annotated[bool, "run its Python, even if it is someone else's"]


def _student_at(path: Path, trust_code: bool) -> ImageModel:
    try:
        model = load(path, trust_code=trust_code).student.cpu()
    except UserError as error:
        raise UserError(str(error), "path") from error
    if not isinstance(model, ImageModel):
        raise UserError(f"the student in {path} is no image model.", "path")
    model.namings, model.trained, model.has_head = [model.classes or []], True, bool(model.classes)
    return model


@dataclass(eq=False, repr=False, kw_only=True)
class RunTeacher(ImageAdapting):
    """The student of an earlier run."""

    path: RunPath
    trust_code: TrustCode = False

    def classifier(self, context: ModelContext) -> ImageModel:
        model = _student_at(self.path, self.trust_code)
        if isinstance(frame := context.student_form, ImageSpec):
            model.set_input_spec(replace(model.input_form, fit=frame.fit, frame_aspect=frame.frame_aspect))
        return model


def run_student(context: ModelContext, *, path: RunPath, trust_code: TrustCode = False) -> ImageModel:
    """The student of an earlier run, with new rows in its classifier for the classes that are new."""
    model = _student_at(path, trust_code)
    model.set_classes(context.classes, known_rows(model, context, model.namings))
    return model
