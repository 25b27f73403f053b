"""An earlier run's student, as a teacher or as the student to go on from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from kdforge import ModelContext, Teacher, UserError, grouped_options, load
from kdforge_plugins.classify.known_rows import known_rows
from kdforge_plugins.classify.teacher import ClassifierTeacher
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models.image_model import ImageModel
from kdforge_plugins.vision.models.teacher import TeacherOptions


@dataclass(frozen=True, kw_only=True)
class EarlierRun:
    path: Annotated[Path, "the run's folder"]
    trust_code: Annotated[bool, "run its Python, even if it is someone else's"] = False

    def student(self) -> ImageModel:
        try:
            model = load(self.path, trust_code=self.trust_code).student.cpu()
        except UserError as error:
            raise UserError(str(error), "path") from error
        if not isinstance(model, ImageModel):
            raise UserError(f"the student in {self.path} is no image model.", "path")
        model.namings, model.trained, model.has_head = [model.classes or []], True, bool(model.classes)
        return model


@grouped_options
def run_teacher(context: ModelContext, run: EarlierRun, options: TeacherOptions) -> Teacher:
    """The student of an earlier run."""
    model = run.student()
    if isinstance(student := context.student_form, ImageSpec):
        model.set_input_spec(replace(model.input_form, fit=student.fit, frame_aspect=student.frame_aspect))
    return ClassifierTeacher(model, context, options)


@grouped_options
def run_student(context: ModelContext, run: EarlierRun) -> ImageModel:
    """The student of an earlier run, with new rows in its classifier for the classes that are new."""
    model = run.student()
    model.set_classes(context.classes, known_rows(model, context, model.namings))
    return model
