"""Knowledge distillation from a TOML recipe.

Names load on first use, so that `import kdforge` imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kdforge.commands.calibrate import calibrate as calibrate
    from kdforge.commands.compare import compare as compare
    from kdforge.commands.export import export as export
    from kdforge.commands.predict import load as load
    from kdforge.commands.run import Result as Result
    from kdforge.commands.run import resume as resume
    from kdforge.commands.run import run as run
    from kdforge.console import Console as Console
    from kdforge.deploy.ranges import with_int8_range as with_int8_range
    from kdforge.errors import RunError as RunError
    from kdforge.errors import UserError as UserError
    from kdforge.errors import suggest as suggest
    from kdforge.errors import under as under
    from kdforge.extras import require as require
    from kdforge.files import cache_folder as cache_folder
    from kdforge.files import digest as digest
    from kdforge.files import replacing as replacing
    from kdforge.parts.data import DataContext as DataContext
    from kdforge.parts.data import Dataset as Dataset
    from kdforge.parts.data import Facts as Facts
    from kdforge.parts.data import Reading as Reading
    from kdforge.parts.data import Split as Split
    from kdforge.parts.evaluator import Evaluator as Evaluator
    from kdforge.parts.evaluator import EvaluatorContext as EvaluatorContext
    from kdforge.parts.hashes import SampleHashes as SampleHashes
    from kdforge.parts.loss import LossContext as LossContext
    from kdforge.parts.loss import declare as declare
    from kdforge.parts.models import Model as Model
    from kdforge.parts.models import ModelContext as ModelContext
    from kdforge.parts.models import Student as Student
    from kdforge.parts.models import Teacher as Teacher
    from kdforge.parts.outputs import Outputs as Outputs
    from kdforge.parts.outputs import Targets as Targets
    from kdforge.parts.panel import Panel as Panel
    from kdforge.parts.panel import Picture as Picture
    from kdforge.parts.panel import Reporter as Reporter
    from kdforge.parts.state import load_state as load_state
    from kdforge.parts.task import Calibration as Calibration
    from kdforge.parts.task import Task as Task
    from kdforge.parts.transform import TransformContext as TransformContext
    from kdforge.recipe.build import build_model as build_model
    from kdforge.recipe.schema import Part as Part
    from kdforge.registry.hooks import hookimpl as hookimpl
    from kdforge.teacher.adaptation import Adaptation as Adaptation
    from kdforge.training.objective import build_loss as build_loss
    from kdforge.user_code.importer import import_file as import_file

_NAMES_BY_MODULE = {
    "commands.calibrate": ["calibrate"],
    "commands.compare": ["compare"],
    "commands.export": ["export"],
    "commands.predict": ["load"],
    "commands.run": ["Result", "resume", "run"],
    "console": ["Console"],
    "deploy.ranges": ["with_int8_range"],
    "errors": ["RunError", "UserError", "suggest", "under"],
    "extras": ["require"],
    "files": ["cache_folder", "digest", "replacing"],
    "parts.data": ["DataContext", "Dataset", "Facts", "Reading", "Split"],
    "parts.evaluator": ["Evaluator", "EvaluatorContext"],
    "parts.hashes": ["SampleHashes"],
    "parts.loss": ["LossContext", "declare"],
    "parts.models": ["Model", "ModelContext", "Student", "Teacher"],
    "parts.outputs": ["Outputs", "Targets"],
    "parts.panel": ["Panel", "Picture", "Reporter"],
    "parts.state": ["load_state"],
    "parts.task": ["Calibration", "Task"],
    "parts.transform": ["TransformContext"],
    "recipe.build": ["build_model"],
    "recipe.schema": ["Part"],
    "registry.hooks": ["hookimpl"],
    "teacher.adaptation": ["Adaptation"],
    "training.objective": ["build_loss"],
    "user_code.importer": ["import_file"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'kdforge' has no attribute {name!r}")
        return getattr(import_module(f"kdforge.{_MODULE_OF[name]}"), name)
