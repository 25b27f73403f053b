"""Text models that guess from the classes' names: by entailment, or by the likeness of embeddings."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from kdforge import Model, ModelContext, Outputs, Teacher, licence_of
from kdforge_plugins.classify.zero_shot import ByLikeness, ZeroShot, phrases_of
from kdforge_plugins.loading.hub import SAFELY, config_of, downloading, load_classifier, transformers
from kdforge_plugins.text.family import LENGTH, Name, spec_of, text_model
from kdforge_plugins.text.split import TextSpec

_COSINE_SCALE = 20.0  # which sentence embeddings are usually trained with
_PAIRS_AT_ONCE, _ROOM_FOR_A_CLAIM = 64, 32


class _ByEmbedding(ByLikeness):
    def embedded(self, texts: list[str], device: torch.device) -> Tensor:
        model = self.models[0]
        return model(send_to_device(model.input_form.encoded([(text,) for text in texts]), device), ()).embedding


@dataclass(frozen=True, kw_only=True)
class _ClaimsSpec(TextSpec):
    """Each text is paired with every claim."""

    claims: tuple[str, ...]

    def encoded(self, texts: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        pairs = super().encoded([(" ".join(parts), claim) for parts in texts for claim in self.claims])
        return {name: part.unflatten(0, (len(texts), -1)) for name, part in pairs.items()}


class _Entailment(Model):
    """A class's logit is the mean, over its claims, of the log-odds that the text entails the claim."""

    version = 1

    def __init__(self, net: Any, spec: _ClaimsSpec, name: str, claims_by_class: list[int], entailed: int) -> None:
        super().__init__()
        self.net, self.input_form, self.name = net, spec, name
        self.claims_by_class, self.entailed = claims_by_class, entailed

    def forward(self, inputs: dict[str, Tensor], wanted: Collection[str] = ()) -> Outputs:
        real = self.input_form.real_part(int(inputs["attention_mask"].sum(2).max()))
        pairs = {name: part.flatten(0, 1)[:, real].split(_PAIRS_AT_ONCE) for name, part in inputs.items()}
        chunks = (dict(zip(pairs, parts, strict=True)) for parts in zip(*pairs.values(), strict=True))
        odds = torch.cat([self.net(**chunk).logits for chunk in chunks]).float().softmax(1)[:, self.entailed]
        by_claim = odds.logit(1e-6).view(len(inputs["attention_mask"]), -1)
        logits = torch.stack([each.mean(1) for each in by_claim.split(self.claims_by_class, 1)], 1)
        return Outputs(logits=logits, embedding=logits)

    def licence(self) -> str:
        return licence_of(self.name)


def entailed_output(model: str) -> int | None:
    """None for a model that doesn't judge entailment."""
    return next((at for at, name in config_of(model).id2label.items() if name.lower().startswith("entail")), None)


def zero_shot_text_teacher(
    context: ModelContext,
    *,
    model: Name,
    prompts: Annotated[tuple[str, ...], "each is put around a class's name; unset: some that suit the model"] = (),
    max_length: Annotated[int | None, LENGTH, "in tokens; unset: the student's"] = None,
) -> Teacher:
    """An entailment or a sentence embedding model that guesses from the classes' names. Needs `kdforge[transformers]`.

    An entailment model runs once for each class and prompt. An embedding is the mean of the last layer.
    """
    if (entailed := entailed_output(model)) is None:
        phrases = phrases_of(context, prompts or ("{}", "This text is about {}.", "This is {}."))
        embedder = text_model(context, model, True, max_length)
        return _ByEmbedding(embedder, phrases, embedder.net.base_model, _COSINE_SCALE)
    library, config = transformers(), config_of(model)
    phrases = phrases_of(context, prompts or ("This example is {}.",))
    with downloading(model):
        net, *_ = load_classifier(library.AutoModelForSequenceClassification, model, config, download=True)
        own = spec_of(net, library.AutoTokenizer.from_pretrained(model, **SAFELY), model, max_length, context)
    length = max_length or min(own.max_length + _ROOM_FOR_A_CLAIM, config.max_position_embeddings - 2)
    claims = tuple(claim for each in phrases for claim in each)
    spec = _ClaimsSpec(**asdict(replace(own, max_length=length)), claims=claims)
    return ZeroShot(_Entailment(net, spec, model, list(map(len, phrases)), entailed))
