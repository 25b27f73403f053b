"""Hashes of all that a recipe only points at, so that a run or a comparison can refuse to go on with other things."""

from kdforge.engine.plan import Job
from kdforge.runtime.files import digest
from kdforge.teacher.identity import Hashes, code_hashes, identity, libraries_of


def contents_of(job: Job) -> Hashes:
    """Of a job whose models are as they were built."""
    recipe, student = job.recipe, job.student
    contents = job.data.contents() | {"classes": digest(job.data.classes)}
    contents |= {f"the plugin {file}": digest(file.read_bytes()) for file in recipe.plugins}
    contents["the student's layers"] = digest([(name, t.shape) for name, t in student.state_dict().items()])
    teacher = identity([frozen.model for frozen in job.frozen], job.frozen[0].code if job.frozen else {})
    named = {"the student's": student_identity(job), "the teacher's": teacher}
    named["the"] = code_hashes(factory for part in recipe.parts() for factory in part.factories())
    return contents | {f"{whose} {name}": value for whose, hashes in named.items() for name, value in hashes.items()}


def student_identity(job: Job) -> Hashes:
    student = job.student
    code = code_hashes(job.recipe.student.factories(), job.code["student"], [student])
    hashes = identity([student], code, inexact=[each for head in student.heads() for each in head.parameters()])
    return hashes | {"weights": f"{libraries_of(student)}/{hashes['weights']}"}  # others may draw other random ones
