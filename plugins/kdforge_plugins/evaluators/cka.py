from torch import Tensor

from kdforge_plugins.evaluators.embeddings import OnEmbeddings


class Cka(OnEmbeddings):
    """Linear centred kernel alignment, `cka.linear`, between the student's and the teacher's embeddings.

    It is 1 for embeddings that differ only by a rotation, a shift and a scale. Needs no labels.
    """

    def measure(self, student: Tensor, teacher: Tensor) -> dict[str, float]:
        student, teacher = ((side - side.mean(0)).flatten(1).double() for side in (student, teacher))
        return {
            "cka.linear": float(
                (student.T @ teacher).square().sum() / (student.T @ student).norm() / (teacher.T @ teacher).norm()
            )
        }
