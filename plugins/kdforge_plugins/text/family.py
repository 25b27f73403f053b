"""Text models from Hugging Face transformers, as teachers and students."""

import copy
import inspect
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from kdforge import ModelContext, Outputs, Split, Teacher, UserError, grouped_options
from kdforge_plugins.classify.known_rows import student_rows
from kdforge_plugins.classify.teacher import AdaptOptions, ClassifierTeacher, Finetune
from kdforge_plugins.embed.space import Space
from kdforge_plugins.loading.hub import SAFELY, downloading, load_classifier, transformers
from kdforge_plugins.text.model import TextModel
from kdforge_plugins.text.split import TextSpec, TextSplit

Name = Annotated[str, "a name on the hub, or a folder from `save_pretrained`"]
Pretrained = Annotated[bool, "start from its weights"]
LENGTH = Field(ge=8, le=32768)
_LONGEST_CHOSEN = 512
_PADS_LEFT = "kdforge_pads_left"  # in a saved configuration


def text_model(
    context: ModelContext, name: str, pretrained: bool, max_length: int | None, layers: Sequence[int] = ()
) -> TextModel:
    library, source, download = transformers(), str(context.saved or name), pretrained and not context.saved
    with downloading(name):
        config = library.AutoConfig.from_pretrained(source, **SAFELY)
        if config.is_encoder_decoder:
            raise UserError(f"{name} has an encoder and a decoder. Choose a model with one stack, as BERT.", "model")
        tokenizer = library.AutoTokenizer.from_pretrained(source, **SAFELY)
        net, has_head, namings = load_classifier(library.AutoModelForSequenceClassification, source, config, download)
    if layers and not context.saved:
        net = with_layers(net, layers)
    model = TextModel(net, tokenizer, spec_of(net, tokenizer, name, max_length, context), name)
    model.trained, model.has_head = download, has_head
    model.namings = namings + [[label.lower() for label in naming] for naming in namings]
    return model


def spec_of(
    net: Any, tokenizer: Any, name: str, max_length: int | None, context: ModelContext, usual: int = 0
) -> TextSpec:
    """With no `max_length`, it takes the `usual` one, or else one that suits the data."""
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer that the `tokenizers` library reads. Save one beside it.", "model")
    most = getattr(net.config, "max_position_embeddings", -1)
    most -= getattr(getattr(net.base_model, "embeddings", None), "padding_idx", -1) + 1  # RoBERTa counts from there
    if max_length and 0 < most < max_length:
        raise UserError(f"{name} takes at most {most} tokens.", "max_length")
    settings = json.dumps(json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None})
    if not max_length:
        wanted = usual or (tokenizer.model_max_length if context.saved else _length_for(context, settings))
        max_length = min(wanted, most) if most > 0 else wanted
    # A model that classifies its last position needs it real. The others find their own, and count from the left.
    pads_left = getattr(net.config, "summary_type", "") == "last"
    pads_left = getattr(net.config, _PADS_LEFT, False) if context.saved else pads_left
    setattr(net.config, _PADS_LEFT, pads_left)
    tokenizer.padding_side = "left" if pads_left else "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # GPT-2 has none
    net.config.pad_token_id = pad_id = tokenizer.pad_token_id
    segments = "token_type_ids" in set(tokenizer.model_input_names) & inspect.signature(net.forward).parameters.keys()
    return TextSpec(tokenizer=settings, max_length=max_length, pad_id=pad_id, segments=segments, pads_left=pads_left)


def _length_for(context: ModelContext, tokenizer: str) -> int:
    """The student's, or else enough for 99 in 100 of the training texts."""
    if isinstance(context.student_form, TextSpec):
        return context.student_form.max_length
    if not isinstance(context.train, TextSplit):
        return _LONGEST_CHOSEN
    return min(_LONGEST_CHOSEN, 16 * math.ceil(np.quantile(context.train.lengths(tokenizer), 0.99) / 16))


def with_layers(net: Any, layers: Sequence[int]) -> Any:
    """Built anew from its configuration, so that it is what `from_pretrained` will build."""
    config, depth = copy.deepcopy(net.config), net.config.num_hidden_layers
    stacks = [
        path for path, module in net.named_modules() if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    if max(layers) > depth or not stacks:
        raise UserError(f"the model has layers 1 to {depth}." if stacks else "its layers share weights.", "layers")
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[layer - 1] for layer in layers]
    config.num_hidden_layers = len(layers)
    net.set_submodule(stacks[0], nn.ModuleList(net.get_submodule(stacks[0])[layer - 1] for layer in layers))
    smaller = type(net)(config)
    if smaller.load_state_dict(net.state_dict(), strict=False).missing_keys:
        raise UserError("this model's first layer differs from the others. Begin with 1.", "layers")
    return smaller


def aimed(student: TextModel, context: ModelContext, keeps_its_head: bool = False) -> TextModel:
    if context.saved:
        student.set_classes(context.classes)
    student.aim_at(context, None if context.saved else student_rows(student, context, keeps_its_head))
    return student


def text_student(
    context: ModelContext,
    *,
    model: Name,
    pretrained: Pretrained = True,
    layers: Annotated[tuple[PositiveInt, ...], "keep only these of its layers, counted from 1; unset: all"] = (),
    max_length: Annotated[int | None, LENGTH, "in tokens; unset: enough for 99% of the texts, up to 512"] = None,
) -> TextModel:
    """A text model from Hugging Face, or some of its layers. Needs `kdforge[transformers]`."""
    if Space.of(context.facts):
        raise UserError(
            "classifies texts. For an encoder, take `sentence_transformers`, which loads the same models.", "use"
        )
    return aimed(text_model(context, model, pretrained, max_length, layers), context)


@dataclass(frozen=True, kw_only=True)
class TextFinetune(Finetune):
    epochs: PositiveInt = 3
    lr: Annotated[PositiveFloat, "of the classifier"] = 1e-4
    backbone_lr: PositiveFloat = 3e-5


@dataclass(frozen=True, kw_only=True)
class TextAdaptOptions(AdaptOptions):
    max_length: Annotated[int | None, LENGTH, "in tokens; unset: the student's"] = None
    finetune: TextFinetune = TextFinetune()

    def finetuning_split(self, train: Split) -> Split:
        return train.unmixed()


@dataclass(frozen=True, kw_only=True)
class TextTeacherOptions(TextAdaptOptions):
    model: Name
    pretrained: Pretrained = True


@grouped_options
def text_teacher(context: ModelContext, options: TextTeacherOptions) -> Teacher:
    """A text model from Hugging Face, such as a BERT. Needs `kdforge[transformers]`.

    Its layers are given to losses only if it has the student's tokenizer and `max_length`.
    """
    return TextTeacher(text_model(context, options.model, options.pretrained, options.max_length), context, options)


class TextTeacher(ClassifierTeacher):
    def __init__(self, model: TextModel, context: ModelContext, options: AdaptOptions) -> None:
        super().__init__(model, context, options)
        student = context.student_form
        self._differs = _difference(student, model.input_form) if isinstance(student, TextSpec) else ""

    def output(self, key: str, sources: Sequence[Outputs]) -> Tensor | None:
        return None if self._withholds(key) else super().output(key, sources)

    def why_missing(self, key: str) -> str:
        if self._withholds(key):
            return f"The models' {self._differs} differ, so their tokens don't line up. Use logits and the embedding."
        return super().why_missing(key)

    def _withholds(self, key: str) -> bool:
        return bool(self._differs) and (key == "mask" or key.startswith("features."))


def _difference(student: TextSpec, teacher: TextSpec) -> str:
    """What keeps their tokens from lining up, if anything."""
    if _cutting(student) != _cutting(teacher):
        return "tokenizers"
    if student.pads_left != teacher.pads_left:
        return "sides for padding"
    return "`max_length`s" if student.max_length != teacher.max_length else ""


def _cutting(spec: TextSpec) -> list[Any]:
    """What decides where a text is cut into tokens."""
    settings = json.loads(spec.tokenizer)
    return [settings[key] for key in ("normalizer", "pre_tokenizer", "model", "post_processor")]
