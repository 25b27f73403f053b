"""The modules that `distill` was given, as teachers and students. Each is copied, so the caller's stays as it is."""

import copy
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import timm
import torch
from torch import nn

from kdforge import ModelContext, Student, Teacher, UserError, digest, given, grouped_options, import_file, is_given
from kdforge_plugins.classify.teacher import ClassifierTeacher
from kdforge_plugins.loading.hub import SAFELY, downloading, namings_of, transformers
from kdforge_plugins.memory.blueprint import blueprint_of
from kdforge_plugins.memory.borrowed import backbone_of
from kdforge_plugins.memory.tensors import TensorModel, made_up
from kdforge_plugins.text.family import LENGTH, TextAdaptOptions, TextTeacher, aimed, spec_of, text_model
from kdforge_plugins.text.model import TextModel
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models.backbone import Backbone, read_config
from kdforge_plugins.vision.models.custom_family import AnyModule
from kdforge_plugins.vision.models.student import StudentOptions, as_student, image_student
from kdforge_plugins.vision.models.teacher import TeacherOptions, image_teacher
from kdforge_plugins.vision.models.timm_backbone import TimmBackbone
from kdforge_plugins.vision.models.timm_family import spec_in
from kdforge_plugins.vision.models.transformers_family import Transformers

_BLUEPRINT = Path("/kdforge.distill/blueprint.py")  # no file: the student's folder keeps its text


def _copy_of(module: Any) -> nn.Module:
    """On the CPU, in float32, and out of any wrapper for compiling or for several devices."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = module._orig_mod if hasattr(module, "_orig_mod") else module.module
    try:
        return copy.deepcopy(module).cpu().float().eval()
    except Exception as error:  # whatever the user's objects raise
        raise UserError(f"can't be copied ({type(error).__name__}: {error}).") from error


def _blueprint(module: nn.Module) -> bytes:
    return blueprint_of(_copy_of(module))


def _layers_key(module: nn.Module) -> str:
    """For the store: a class that no file holds can be edited while its weights stay."""
    with suppress(UserError):
        return digest(blueprint_of(module))
    return uuid.uuid4().hex


@dataclass(eq=False, repr=False, kw_only=True)
class _Given(AnyModule):
    keeps_its_head, source_key = True, ""

    def for_role(self, role: str, context: ModelContext) -> _Given:
        self._role, self._shapes, self._console = role, context.facts.get("inputs"), context.console
        return self

    def build(self, context: ModelContext) -> Backbone:
        """One of transformers' keeps its image processor and its own way of saving."""
        keys = {name: getattr(self, name) for name in ("size", "crop_pct", "interpolation", "mean", "std", "channels")}
        if context.saved and "takes_bgr" in read_config(context.saved):
            return Transformers(model="", **keys).build(context)
        module: Any = None if context.saved or self._shapes else given(self._role)
        if type(module).__name__.endswith("ForImageClassification") and hasattr(module, "save_pretrained"):
            return _GivenTransformers(model=module.name_or_path, module=_copy_of(module), **keys).build(context)
        return super().build(context)

    def create(self, classes: int, saved: Path | None) -> Backbone:
        module = self._rebuilt(saved) if saved else _copy_of(given(self._role))
        inputs = self._shapes and made_up(self._shapes, 1)
        backbone = backbone_of(module, inputs, None if self._shapes else self._spec_of(module))
        backbone.stages = list(self.stages) or backbone.stages
        backbone.takes_channels_last = backbone.runs_channels_last()
        if isinstance(backbone, TimmBackbone) and self._role == "student" and not (saved or _timm_builds(backbone)):
            backbone.architecture = ""
        if self._role == "student" and not saved and not getattr(backbone, "architecture", ""):
            import_file(_BLUEPRINT, given("student", _blueprint))
        if saved and isinstance(backbone, TimmBackbone):
            backbone.architecture = read_config(saved)["architecture"]
        return backbone

    def _rebuilt(self, saved: Path) -> nn.Module:
        if (config := read_config(saved)).get("architecture"):
            module: Any = timm.create_model(
                config["architecture"], num_classes=config["num_classes"], **config["model_args"]
            )
            module.pretrained_cfg = config["pretrained_cfg"] | {
                key: config[key] for key in ("architecture", "label_names")
            }
            return module
        blueprint = import_file(_BLUEPRINT)
        return _copy_of(given("student")) if is_given("student") else blueprint.build()  # the caller's own class

    def _spec_of(self, module: nn.Module) -> ImageSpec:
        stem = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
        family = replace(self, channels=1) if stem and stem.in_channels == 1 else self
        if own := getattr(module, "pretrained_cfg", None):
            return family.spec_from(spec_in(own))
        spec = family.spec_from(ImageSpec(size=(224, 224)))
        if self._role == "teacher" and not (self.mean and self.std):
            self._console.note(
                f"The teacher gets images of {spec.size[0]} x {spec.size[1]} with ImageNet's mean and deviation. For "
                "others, set teacher.size, teacher.mean and teacher.std, or give tensors."
            )
        return spec


def _timm_builds(backbone: TimmBackbone) -> bool:
    """Whether timm makes this very model from its name, so that it can be saved as timm saves it."""
    module: Any = backbone.module
    with suppress(Exception):  # whatever a changed model makes timm raise
        fresh = timm.create_model(backbone.architecture, num_classes=module.num_classes, **backbone.arguments)
        fresh.load_state_dict(module.state_dict())
        built, own = (replace(backbone, module=each).trace()[1] for each in (fresh, module))
        return list(map(type, fresh.modules())) == list(map(type, module.modules())) and torch.allclose(built, own)
    return False


@dataclass(eq=False, repr=False, kw_only=True)
class _GivenTransformers(Transformers):
    module: Any

    def config(self, library: Any, saved: Path | None) -> Any:
        return self.module.config

    def classifier(self, auto: Any, config: Any, download: bool) -> tuple[Any, bool, list[list[str]]]:
        return self.module, True, namings_of(config)


@grouped_options
def module_teacher(context: ModelContext, family: _Given, options: TeacherOptions) -> Teacher:
    """The `nn.Module` that `distill` was given."""
    family = family.for_role("teacher", context)
    if shapes := context.facts.get("inputs"):
        teacher: Teacher = ClassifierTeacher(TensorModel(family.build(context), None, shapes), context, options)
    else:
        teacher = image_teacher(context, family, options)
    teacher.models[0].layers_key = _layers_key(teacher.models[0].net)  # type: ignore[arg-type, assignment]
    return teacher


@grouped_options
def module_student(context: ModelContext, family: _Given, options: StudentOptions) -> Student:
    """The `nn.Module` that `distill` was given. Unless timm or transformers can build it, it is saved with a pickle."""
    family = family.for_role("student", context)
    if not (shapes := context.facts.get("inputs")):
        return image_student(context, family, options)
    return as_student(TensorModel(family.build(context), context.classes, shapes), context, options, True)


Tokenizer = Annotated[str | None, "a name on the hub, or a folder; unset: where the module came from"]


def _given_text_model(role: str, context: ModelContext, tokenizer: str | None, max_length: int | None) -> TextModel:
    net: Any = _copy_of(given(role))
    if not type(net).__name__.endswith("ForSequenceClassification"):
        raise UserError("should be one of transformers' sequence classifiers, to take texts. Or give tensors.")
    if not (source := tokenizer or net.name_or_path):
        raise UserError("can't be told, since the module was built from a configuration. Name one.", "tokenizer")
    library, name = transformers(), net.name_or_path or type(net).__name__
    with downloading(source):
        loaded = library.AutoTokenizer.from_pretrained(source, **SAFELY)
    model = TextModel(net, loaded, spec_of(net, loaded, name, max_length, context), name)
    model.trained, model.has_head, model.namings = True, True, namings_of(net.config)
    return model


def text_module_student(
    context: ModelContext, *, tokenizer: Tokenizer = None, max_length: Annotated[int | None, LENGTH, "in tokens"] = None
) -> Student:
    """The sequence classifier from transformers that `distill` was given."""
    if context.saved:
        return aimed(text_model(context, "student", True, max_length), context)
    return aimed(_given_text_model("student", context, tokenizer, max_length), context, keeps_its_head=True)


@dataclass(frozen=True, kw_only=True)
class _TextModuleOptions(TextAdaptOptions):
    tokenizer: Tokenizer = None


@grouped_options
def text_module_teacher(context: ModelContext, options: _TextModuleOptions) -> Teacher:
    """The sequence classifier from transformers that `distill` was given."""
    model = _given_text_model("teacher", context, options.tokenizer, options.max_length)
    model.layers_key = _layers_key(model.net)  # type: ignore[assignment]
    return TextTeacher(model, context, options)
