"""An earlier run's student, as a teacher or as the student to go on from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from kdforge import ModelContext, Student, Teacher, UserError, grouped_options, load
from kdforge_plugins.classify.classifier import NEW, Classifier
from kdforge_plugins.classify.known_rows import known_rows, rows_by_name
from kdforge_plugins.classify.teacher import ClassifierTeacher
from kdforge_plugins.embed.space import Encoder, Space
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models.image_model import ImageModel
from kdforge_plugins.vision.models.student import train_at
from kdforge_plugins.vision.models.teacher import TeacherOptions


@dataclass(frozen=True, kw_only=True)
class EarlierRun:
    path: Annotated[Path, "the run's folder"]
    trust_code: Annotated[bool, "run its Python, even if it is someone else's"] = False

    def student(self) -> Student:
        try:
            earlier = load(self.path, trust_code=self.trust_code)
        except UserError as error:
            raise UserError(str(error), "path") from error
        if (model := earlier.student.cpu()).origin is None:
            raise UserError(f"{self.path} is an exported file. Give the run's folder.", "path")
        if isinstance(model, Classifier):
            model.namings, model.trained, model.has_head = [earlier.classes], True, bool(earlier.classes)
        return model


@grouped_options
def run_teacher(context: ModelContext, run: EarlierRun, options: TeacherOptions) -> Teacher:
    """The student of an earlier run."""
    model = run.student()
    if isinstance(model, ImageModel) and isinstance(student := context.student_form, ImageSpec):
        model.set_input_spec(replace(model.input_form, fit=student.fit, frame_aspect=student.frame_aspect))
    if Space.of(context.facts):
        return Teacher(model)
    if not isinstance(model, Classifier):
        raise UserError(f"the student in {run.path} is no classifier.", "path")
    return ClassifierTeacher(model, context, options)


@grouped_options
def run_student(context: ModelContext, run: EarlierRun) -> Student:
    """The student of an earlier run. Its classifier keeps the rows of the classes that remain, and gains new ones."""
    if not isinstance(model := run.student(), Classifier):
        if isinstance(model, Encoder) and (space := Space.of(context.facts)):
            model.embed_in(space, has_learned_it=True)
        return model
    rows = known_rows(model, context, model.namings)
    if context.choose("all that remains of an earlier run", lambda: True):  # a run that began without goes on so
        by_name = rows_by_name(context.classes, model.namings[0])
        if any(row != NEW for row in by_name) and model.label_kind == context.facts.get("labels", "class"):
            others = rows or by_name
            rows = [new if own == NEW and new not in by_name else own for own, new in zip(by_name, others, strict=True)]
        train_size = model.origin and model.origin.table["student"].get("train_size")
        if isinstance(model, ImageModel) and train_size:
            train_at(model.backbone, train_size)
            model.set_input_spec(model.backbone.spec)
    model.aim_at(context, rows)
    return model
