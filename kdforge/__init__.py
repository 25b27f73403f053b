"""Knowledge distillation from a TOML recipe.

Names load on first use, so that `import kdforge` imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kdforge.api.candidates import Candidate as Candidate
    from kdforge.api.candidates import CandidateContext as CandidateContext
    from kdforge.api.data import DataContext as DataContext
    from kdforge.api.data import Dataset as Dataset
    from kdforge.api.data import Facts as Facts
    from kdforge.api.data import PoolContext as PoolContext
    from kdforge.api.data import Reading as Reading
    from kdforge.api.data import Split as Split
    from kdforge.api.evaluator import Evaluator as Evaluator
    from kdforge.api.evaluator import EvaluatorContext as EvaluatorContext
    from kdforge.api.formats import Format as Format
    from kdforge.api.formats import Graph as Graph
    from kdforge.api.given import given as given
    from kdforge.api.given import is_given as is_given
    from kdforge.api.hashes import SampleHashes as SampleHashes
    from kdforge.api.loss import LossContext as LossContext
    from kdforge.api.loss import declare as declare
    from kdforge.api.models import Model as Model
    from kdforge.api.models import ModelContext as ModelContext
    from kdforge.api.models import Student as Student
    from kdforge.api.options import grouped_options as grouped_options
    from kdforge.api.outputs import LazyOutputs as LazyOutputs
    from kdforge.api.outputs import Outputs as Outputs
    from kdforge.api.outputs import Targets as Targets
    from kdforge.api.panel import Panel as Panel
    from kdforge.api.panel import Picture as Picture
    from kdforge.api.panel import Reporter as Reporter
    from kdforge.api.task import Calibration as Calibration
    from kdforge.api.task import DefaultsContext as DefaultsContext
    from kdforge.api.task import Fitting as Fitting
    from kdforge.api.task import Scorer as Scorer
    from kdforge.api.task import Task as Task
    from kdforge.api.teacher import Adaptation as Adaptation
    from kdforge.api.teacher import Teacher as Teacher
    from kdforge.api.transform import TransformContext as TransformContext
    from kdforge.artifacts.export.ranges import with_int8_range as with_int8_range
    from kdforge.artifacts.report.charts import chart as chart
    from kdforge.engine.objective import build_loss as build_loss
    from kdforge.recipe.build import build_model as build_model
    from kdforge.recipe.schema import Part as Part
    from kdforge.registry.hooks import hookimpl as hookimpl
    from kdforge.runtime.console import Console as Console
    from kdforge.runtime.errors import RunError as RunError
    from kdforge.runtime.errors import UserError as UserError
    from kdforge.runtime.errors import suggest as suggest
    from kdforge.runtime.errors import under as under
    from kdforge.runtime.extras import require as require
    from kdforge.runtime.files import cache_folder as cache_folder
    from kdforge.runtime.files import digest as digest
    from kdforge.runtime.files import replacing as replacing
    from kdforge.runtime.hub import licence_of as licence_of
    from kdforge.runtime.shards import Shards as Shards
    from kdforge.runtime.tensors import load_state as load_state
    from kdforge.user_code.importer import import_file as import_file
    from kdforge.workflows.calibrate import calibrate as calibrate
    from kdforge.workflows.compare import compare as compare
    from kdforge.workflows.distiller import Distiller as Distiller
    from kdforge.workflows.embed import embed as embed
    from kdforge.workflows.export import export as export
    from kdforge.workflows.from_objects import Distilled as Distilled
    from kdforge.workflows.from_objects import distill as distill
    from kdforge.workflows.predict import load as load
    from kdforge.workflows.resume import resume as resume
    from kdforge.workflows.run import run as run
    from kdforge.workflows.screening import Screen as Screen
    from kdforge.workflows.screening import Screened as Screened
    from kdforge.workflows.search import search as search
    from kdforge.workflows.start import Result as Result
    from kdforge.workflows.suggest import suggest_labels as suggest_labels

_NAMES_BY_MODULE = {
    "api.candidates": ["Candidate", "CandidateContext"],
    "api.data": ["DataContext", "Dataset", "Facts", "PoolContext", "Reading", "Split"],
    "api.evaluator": ["Evaluator", "EvaluatorContext"],
    "api.formats": ["Format", "Graph"],
    "api.given": ["given", "is_given"],
    "api.hashes": ["SampleHashes"],
    "api.loss": ["LossContext", "declare"],
    "api.models": ["Model", "ModelContext", "Student"],
    "api.options": ["grouped_options"],
    "api.outputs": ["LazyOutputs", "Outputs", "Targets"],
    "api.panel": ["Panel", "Picture", "Reporter"],
    "api.task": ["Calibration", "DefaultsContext", "Fitting", "Scorer", "Task"],
    "api.teacher": ["Teacher", "Adaptation"],
    "api.transform": ["TransformContext"],
    "artifacts.export.ranges": ["with_int8_range"],
    "artifacts.report.charts": ["chart"],
    "engine.objective": ["build_loss"],
    "recipe.build": ["build_model"],
    "recipe.schema": ["Part"],
    "registry.hooks": ["hookimpl"],
    "runtime.console": ["Console"],
    "runtime.errors": ["RunError", "UserError", "suggest", "under"],
    "runtime.extras": ["require"],
    "runtime.files": ["cache_folder", "digest", "replacing"],
    "runtime.hub": ["licence_of"],
    "runtime.shards": ["Shards"],
    "runtime.tensors": ["load_state"],
    "user_code.importer": ["import_file"],
    "workflows.calibrate": ["calibrate"],
    "workflows.compare": ["compare"],
    "workflows.distiller": ["Distiller"],
    "workflows.embed": ["embed"],
    "workflows.export": ["export"],
    "workflows.from_objects": ["Distilled", "distill"],
    "workflows.predict": ["load"],
    "workflows.resume": ["resume"],
    "workflows.run": ["run"],
    "workflows.screening": ["Screen", "Screened"],
    "workflows.search": ["search"],
    "workflows.start": ["Result"],
    "workflows.suggest": ["suggest_labels"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'kdforge' has no attribute {name!r}")
        return getattr(import_module(f"kdforge.{_MODULE_OF[name]}"), name)
