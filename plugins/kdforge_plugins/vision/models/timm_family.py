"""Models from timm."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import timm
from pydantic import AfterValidator
from timm.data import infer_imagenet_subset
from timm.models import get_pretrained_cfg, load_model_config_from_hf, split_model_name_tag
from timm.models._hub import load_model_config_from_path

from kdforge import ModelContext, Student, Teacher, UserError, grouped_options, suggest
from kdforge_plugins.loading.hub import downloading
from kdforge_plugins.vision.images.input_spec import TIMM_CROP_MODES, ImageSpec
from kdforge_plugins.vision.models import tracing
from kdforge_plugins.vision.models.backbone import Backbone, at_size, read_config
from kdforge_plugins.vision.models.family import Family, imagenet_namings
from kdforge_plugins.vision.models.student import StudentOptions, image_student
from kdforge_plugins.vision.models.teacher import TeacherOptions, image_teacher
from kdforge_plugins.vision.models.timm_backbone import TimmBackbone

_HUB, _LOCAL = "hf-hub:", "local-dir:"


def _known(*families: str) -> AfterValidator:
    """Checks a model's name along with the rest of the recipe."""

    def check(name: str) -> str:
        if name.startswith((_HUB, _LOCAL)):
            return name
        architecture, tag = split_model_name_tag(name)
        if not timm.is_model(architecture):
            hint = suggest(name, timm.list_pretrained() if tag else timm.list_models())
            raise ValueError(f'timm has no model "{name}". {hint}'.strip())
        if families and not any(family in architecture for family in families):
            raise ValueError(f'"{name}" is of another family. Set use = "timm" to take any model.')
        tagged = timm.list_models(f"{architecture}.*", include_tags=True)
        if tag and name not in tagged:
            raise ValueError(f'timm has no weights "{name}". {suggest(name, tagged)}'.strip())
        return name

    return AfterValidator(check)


@dataclass(eq=False, repr=False, kw_only=True)
class Timm(Family):
    model: Annotated[str, _known(), "a timm name, `hf-hub:owner/name`, or `local-dir:folder`"]
    pretrained: Annotated[bool, "start from the published weights"] = True

    def build(self, context: ModelContext) -> Backbone:
        backbone = super().build(context)
        # A run that began before this choice goes on with the stages that it had.
        backbone.traces_unlisted_stages = not (backbone.stages or context.choose("timm's stages", lambda: True))
        return backbone

    def create(self, classes: int, saved: Path | None) -> Backbone:
        if saved:
            config = read_config(saved)
            own, architecture, arguments = config["pretrained_cfg"], config["architecture"], config["model_args"]
        else:
            own, architecture, arguments = self._published()
        spec = self.spec_from(spec_in(own))
        arguments = arguments | ({"in_chans": self.channels} if self.channels != 3 else {})
        if own.get("fixed_input_size"):
            arguments["img_size"] = spec.size

        download = self.pretrained and not (self.weights or saved)
        if download and not any(own.get(source) for source in ("url", "hf_hub_id", "file")):
            hint = suggest(self.model, timm.list_pretrained())
            raise UserError(
                f'"{self.model}" has no published weights. Set pretrained = false, or choose another. {hint}', "model"
            )
        has_head = bool(own.get("num_classes", 1))
        outputs = classes if saved or not has_head else own.get("num_classes")
        module: Any = self._instantiate(
            architecture if saved else self.model, download, spec, num_classes=outputs, **arguments
        )
        return TimmBackbone(
            module,
            self.model,
            spec,
            namings_in(own, self.model) if download and has_head else [],
            download,
            listed_stages(module),
            has_head,
            capturable=True,
            architecture=architecture,
            arguments=arguments,
        )

    def _published(self) -> tuple[dict[str, Any], str, dict[str, Any]]:
        """The weights' configuration, the architecture, and the arguments that it was made with."""
        with downloading(self.model):
            if self.model.startswith(_HUB):
                return load_model_config_from_hf(self.model.removeprefix(_HUB))
            if self.model.startswith(_LOCAL):
                return load_model_config_from_path(self.model.removeprefix(_LOCAL))
        own = get_pretrained_cfg(self.model)
        return own.to_dict() if own else {}, split_model_name_tag(self.model)[0], {}

    def _instantiate(self, name: str, download: bool, spec: ImageSpec, **arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="timm.layers.interpolate")  # about timm's own use of torch
            try:
                with downloading(name):
                    return timm.create_model(name, pretrained=download, **arguments)
            except UserError:
                with at_size(name, spec.size):  # fails too if the size is to blame
                    timm.create_model(name, pretrained=False, **arguments)
                raise


def spec_in(own: dict[str, Any]) -> ImageSpec:
    """From a `pretrained_cfg`."""
    fit = next(fit for fit, mode in TIMM_CROP_MODES.items() if mode == own.get("crop_mode", "center"))
    defaults = {key: own[key] for key in ("interpolation", "crop_pct", "mean", "std") if own.get(key)}
    return ImageSpec(size=tuple(own.get("input_size", (3, 224, 224))[1:]), fit=fit, **defaults)


def namings_in(own: dict[str, Any], name: str) -> list[list[str]]:
    if names := own.get("label_names"):
        return [[names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else list(names)]
    is_imagenet = infer_imagenet_subset(own) == "imagenet-1k" and "in1k" in f"{own.get('tag')}{name}"
    return imagenet_namings() if is_imagenet else []


def listed_stages(module: Any) -> list[str]:
    """From timm's own list of feature taps, which has a stem for some families and every block for others."""
    taps = getattr(module, "feature_info", None)
    paths = dict(module.named_modules())
    if not isinstance(taps, list) or not taps or not all(tap.get("module") and tap["module"] in paths for tap in taps):
        return []
    if len({tap["reduction"] for tap in taps}) == 1:
        return tracing.quarters([tap["module"] for tap in taps])
    return [tap["module"] for tap in taps]


@grouped_options
def timm_teacher(context: ModelContext, family: Timm, options: TeacherOptions) -> Teacher:
    """Any timm model."""
    return image_teacher(context, family, options)


@grouped_options
def timm_student(context: ModelContext, family: Timm, options: StudentOptions) -> Student:
    """Any timm model."""
    return image_student(context, family, options)


@dataclass(eq=False, repr=False, kw_only=True)
class CoAtNet(Timm):
    model: Annotated[str, _known("coatne")] = "coatnet_nano_rw_224.sw_in1k"


@grouped_options
def coatnet_teacher(context: ModelContext, family: CoAtNet, options: TeacherOptions) -> Teacher:
    """A CoAtNet from timm (Dai et al. 2021), at any size that is a multiple of 32."""
    return image_teacher(context, family, options)


@dataclass(eq=False, repr=False, kw_only=True)
class ResNet(Timm):
    model: Annotated[str, _known("resne")] = "resnet18.a1_in1k"


@grouped_options
def resnet_student(context: ModelContext, family: ResNet, options: StudentOptions) -> Student:
    """A ResNet from timm (He et al. 2016)."""
    return image_student(context, family, options)
