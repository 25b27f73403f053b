"""What is changed in the student for the length of a stage."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from kdforge.api.models import Student
from kdforge.engine.optimizer import frozen_modules
from kdforge.recipe.schema import Train
from kdforge.runtime.hardware import Hardware


@contextmanager
def set_up_for_stage(student: Student, settings: Train, hardware: Hardware) -> Iterator[list[nn.Module]]:
    """Freeze what `train.freeze` names, and swap in the modules that suit the hardware. Yields the frozen ones."""
    frozen = frozen_modules(student, settings)
    with student.training_modules(hardware.device), ExitStack() as undo:
        for parameter in (p for module in frozen for p in module.parameters(recurse=False) if p.requires_grad):
            undo.callback(parameter.requires_grad_(False).requires_grad_, True)
        for module in student.modules() if hardware.synchronises_batch_norm else ():
            if kind := student.synchronised_norm(module):  # it stays the same object, and so keeps its hooks
                undo.callback(setattr, module, "__class__", type(module))
                undo.callback(delattr, module, "process_group")
                module.__class__, vars(module)["process_group"] = kind, None
        yield frozen
