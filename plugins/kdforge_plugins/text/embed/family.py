"""Models that sentence-transformers can load, as teachers and students."""

import json
import re
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from kdforge import Adaptation, ModelContext, Teacher, UserError
from kdforge_plugins.embed.space import Space
from kdforge_plugins.loading.hub import SAFELY, downloading
from kdforge_plugins.text.embed.encoder import SentenceModel, SentenceSpec, library, modules
from kdforge_plugins.text.embed.skipping import POST_NORM_FAMILIES, each_token, folded_embeddings
from kdforge_plugins.text.family import LENGTH, spec_of, with_layers
from kdforge_plugins.text.lengths import Tokens, in_groups

Name = Annotated[str, "a name on the hub, or a folder. A plain transformer gets mean pooling"]
MaxLength = Annotated[int | None, LENGTH, "in tokens; unset: the model's own limit"]
LONGEST_STATIC = 512
_TRIED = "A Text, to try."
_MOST_SIGHTINGS = 120_000
_NO_LIMIT = 10**9  # a tokenizer that has none gives a huge number
_E5 = re.compile(r"(^|[/-])e5-(small|base|large)(?!.*instruct)")  # trained with a prefix that its files don't tell


def loaded(name: str) -> Any:
    encoder = library().SentenceTransformer
    with downloading(name):
        net = encoder(name, device="cpu", **SAFELY).float()
    is_text = isinstance(net[0], modules().Transformer) and net[0].tokenizer is not None and "text" in net[0].modalities
    if not (is_text or isinstance(net[0], modules().StaticEmbedding)):
        raise UserError(f"{name} begins with a {type(net[0]).__name__}, and not with one encoder of text.", "model")
    return net


def sentence_spec(net: Any, name: str, max_length: int | None, context: ModelContext, prompt: str = "") -> SentenceSpec:
    """The model is given the same limit, so that the library cuts texts where kdforge does."""
    first = net[0]
    if isinstance(first, modules().StaticEmbedding):
        max_length = max_length or (first.tokenizer.truncation or {}).get("max_length", LONGEST_STATIC)
        first.tokenizer.enable_truncation(max_length)
        bare = json.loads(first.tokenizer.to_str()) | {"truncation": None, "padding": None, "post_processor": None}
        return SentenceSpec(tokenizer=json.dumps(bare), max_length=max_length, pad_id=0, segments=False, prompt=prompt)
    own = first.max_seq_length if (first.max_seq_length or _NO_LIMIT) < _NO_LIMIT else LONGEST_STATIC
    spec = spec_of(first.model, first.tokenizer, name, max_length, context, own)
    first.max_seq_length = spec.max_length
    spec, expected = SentenceSpec(**asdict(spec), prompt=prompt), net.preprocess([_TRIED], prompt=prompt or None)
    if in_groups(spec.encoded([(_TRIED,)]), spec)[0]["input_ids"].tolist() != expected["input_ids"].tolist():
        raise UserError(f"{name} prepares its texts in more ways than its tokenizer and a prompt tell.", "model")
    return spec


def sentence_teacher(
    context: ModelContext,
    *,
    model: Name,
    prompt: Annotated[str | None, "a text to put first, or the name of one of its own; unset: that for queries"] = None,
    max_length: MaxLength = None,
) -> Teacher:
    """A sentence encoder, with its own pooling, prompt, normalisation and length limit. Needs `kdforge[embedding]`."""
    net = loaded(model)
    if prompt is None:
        prompt = (
            net.prompts.get("query") or net.prompts.get(net.default_prompt_name) or "query: " * bool(_E5.search(model))
        )
    else:
        prompt = net.prompts.get(prompt, prompt)
    if prompt:
        context.console.note(f"The teacher reads each text after {prompt!r}.")
    spec = sentence_spec(net, model, max_length, context, prompt)
    prompt_length = int(net.preprocess([""], prompt=prompt).get("prompt_length", 0)) if prompt else 0
    return Teacher(SentenceModel(net, spec, model, prompt_length))


class _Skipping(SentenceModel):
    """A new student that lacks its model's first layers."""

    def __init__(self, skipped: int, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._skipped = skipped

    def begin(self, adaptation: Adaptation) -> None:
        split, spec = adaptation.data.train, self.input_form
        first_layers = with_layers(loaded(self.name)[0].model, range(1, self._skipped + 1)).eval()
        texts: list[Tokens] = []
        for rows in np.array_split(np.random.default_rng(0).permutation(len(split)), -(-len(split) // 512)):
            texts += in_groups(split.inputs(rows, 0, [spec])[0], spec)
            if sum(int(each["attention_mask"].sum()) for each in texts) >= _MOST_SIGHTINGS:
                break

        def compute() -> dict[str, Tensor]:
            total = 3 * first_layers.config.vocab_size + sum(int(each["attention_mask"].sum()) for each in texts)
            with adaptation.console.progress("Folding the first layers into a table", total, "tokens") as meter:
                return folded_embeddings(first_layers.to(adaptation.device), spec, texts, meter.advance)

        known = each_token, *first_layers.state_dict().values(), *(each["input_ids"] for each in texts)
        self.net[0].model.embeddings.load_state_dict(adaptation.remembered(compute, *known))


def sentence_student(
    context: ModelContext,
    *,
    model: Name,
    layers: Annotated[tuple[PositiveInt, ...], "keep only these of its layers, counted from 1; unset: all"] = (),
    max_length: MaxLength = None,
    dropout: Annotated[bool, "train with its dropout, which is slower"] = False,
) -> SentenceModel:
    """A sentence encoder or any text encoder, or some of its layers. Needs `kdforge[embedding]`.

    It takes no prompt: it learns the vectors that the teacher gives with its own. Where a BERT's `layers` begin after
    the first, its table of tokens is refitted to stand in for the earlier ones.
    """
    space, net = space_of(context), loaded(str(context.saved or model))
    net.prompts, net.default_prompt_name, net.truncate_dim = dict.fromkeys(net.prompts, ""), None, None
    if layers and not context.saved:
        if not isinstance(net[0], modules().Transformer):
            raise UserError(f"{model} has none.", "layers")
        net[0].model = with_layers(net[0].model, layers)
    skips = layers and layers[0] > 1 and not context.saved and net[0].config.model_type in POST_NORM_FAMILIES
    kind = partial(_Skipping, layers[0] - 1) if skips else SentenceModel
    student = kind(net, sentence_spec(net, model, max_length, context), model, dropout=dropout)
    if not context.saved:
        student.embed_in(space)
    return student


def space_of(context: ModelContext) -> Space:
    if not (space := Space.of(context.facts)):
        raise UserError("is for the embedding task. To classify texts, take `transformers_text`.", "use")
    return space
