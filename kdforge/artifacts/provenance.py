"""Where a run's parts came from, so that it can resume as it began, or refuse to go on with other things."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kdforge.api.hashes import SampleHashes
from kdforge.api.models import Student
from kdforge.engine.parts import Parts
from kdforge.recipe.schema import Recipe
from kdforge.runtime.files import digest
from kdforge.teacher.identity import Hashes, code_hashes, identity, libraries_of
from kdforge.user_code.sources import Code


@dataclass
class Provenance:
    """`choices` are what the models decided from the data. Once a run `has_begun`, one that wasn't made is None.

    `code` is what building each role ran, and `inherited` the samples that the models had trained on before.
    """

    choices: dict[str, Any] = field(default_factory=dict)
    has_begun: bool = False
    code: dict[str, list[Code]] = field(default_factory=dict)
    inherited: SampleHashes | None = None

    def choose(self, name: str, decide: Callable[[], Any]) -> Any:
        if name not in self.choices and not self.has_begun:
            self.choices[name] = decide()
        return self.choices.get(name)

    def all_code(self, recipe: Recipe) -> list[Code]:
        return [*recipe.plugin_code, *(code for role in self.code.values() for code in role)]

    def contents(self, recipe: Recipe, parts: Parts) -> Hashes:
        """Hashes of all that the recipe only points at. The models must be as they were built."""
        student, frozen = parts.student, parts.teacher.models
        contents = parts.data.contents() | {"classes": digest(parts.data.classes)}
        contents |= {f"the plugin {file}": digest(file.read_bytes()) for file in recipe.plugins}
        contents["the student's layers"] = digest([(name, t.shape) for name, t in student.state_dict().items()])
        named = {
            "the student's": self.student_identity(recipe, student),
            "the teacher's": identity([each.model for each in frozen], frozen[0].code if frozen else {}),
            "the": code_hashes(factory for part in recipe.parts() for factory in part.factories()),
        }
        return contents | {f"{whose} {name}": value for whose, each in named.items() for name, value in each.items()}

    def student_identity(self, recipe: Recipe, student: Student) -> Hashes:
        code = code_hashes(recipe.student.factories(), self.code["student"], [student])
        hashes = identity([student], code, inexact=[each for head in student.heads() for each in head.parameters()])
        return hashes | {"weights": f"{libraries_of(student)}/{hashes['weights']}"}  # others may draw other random ones
