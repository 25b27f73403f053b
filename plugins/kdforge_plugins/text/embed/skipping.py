"""Lets a BERT begin at a later layer: its table of tokens is refitted to give what the earlier layers gave.

The kept layers then get the inputs that they were trained on, short of the context, and the student starts in the
teacher's space. A token's row is its mean hidden state in the training texts. Its state as a text of its own counts as
one more sighting, so that rare tokens have a row too.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kdforge import require
from kdforge_plugins.embed.start import ridge
from kdforge_plugins.text.lengths import Tokens
from kdforge_plugins.text.split import TextSpec

POST_NORM_FAMILIES = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")
"""Their embeddings and each of their layers end in a layer norm, so one can stand in for the other."""

_TOKENS_AT_ONCE = 512
_RARE, _POSITION_PRIOR = 3, 20  # in sightings
_SCALE = 0.05  # the norm undoes it, and a learning rate then moves these rows as it would the original ones


def each_token(spec: TextSpec, count: int) -> Iterator[tuple[Tokens, int]]:
    """Batches in which each token is a whole text, between the special ones, and the position that it is at."""
    example = require("tokenizers", "embedding").Tokenizer.from_str(spec.tokenizer).encode("a")
    before, after = (marks.index(0) for marks in (example.special_tokens_mask, example.special_tokens_mask[::-1]))
    frame = torch.tensor([*example.ids[:before], 0, *example.ids[len(example.ids) - after :]])
    for tokens in torch.arange(count).split(_TOKENS_AT_ONCE):
        ids = frame.repeat(len(tokens), 1)
        ids[:, before] = tokens
        yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, before


@torch.no_grad()
def folded_embeddings(
    skipped: Any, spec: TextSpec, texts: list[Tokens], advance: Callable[[int], None]
) -> dict[str, Tensor]:
    """The state of an `embeddings` module that stands in for `skipped`, a model of just the first layers."""
    *_, norm = (module for path, module in skipped.named_modules() if isinstance(module, nn.LayerNorm))
    embeddings, device = skipped.embeddings, norm.weight.device

    def hidden(inputs: Tokens) -> Tensor:
        states = skipped(**{name: part.to(device) for name, part in inputs.items()}).last_hidden_state
        advance(int(inputs["attention_mask"].sum()))
        return ((states - norm.bias) / norm.weight).nan_to_num(0, 0, 0).cpu()

    alone = torch.cat(
        [hidden(inputs)[:, at] for inputs, at in each_token(spec, len(embeddings.word_embeddings.weight))]
    )
    masks = [inputs["attention_mask"].bool() for inputs in texts]
    states = torch.cat([hidden(inputs)[mask] for inputs, mask in zip(texts, masks, strict=True)])
    tokens = torch.cat([inputs["input_ids"][mask] for inputs, mask in zip(texts, masks, strict=True)])
    positions = torch.cat([mask.nonzero()[:, 1] for mask in masks]) + getattr(embeddings, "padding_idx", -1) + 1

    sightings = tokens.bincount(minlength=len(alone))
    if (is_rare := sightings[tokens] <= _RARE).sum() > 2 * alone.shape[1]:  # enough to learn how a text changes a token
        weight, bias = ridge(alone[tokens[is_rare]], states[is_rare])
        alone = alone @ weight.T + bias
    words = alone.index_add(0, tokens, states) / (1 + sightings[:, None])
    places = torch.zeros(embeddings.position_embeddings.weight.shape).index_add(0, positions, states - words[tokens])
    places /= _POSITION_PRIOR + positions.bincount(minlength=len(places))[:, None]
    state = {
        name: torch.zeros_like(value) for name, value in embeddings.state_dict().items() if "token_type_emb" in name
    }
    state |= {f"LayerNorm.{name}": value.clone() for name, value in norm.state_dict().items()}
    return state | {"word_embeddings.weight": _SCALE * words, "position_embeddings.weight": _SCALE * places}
