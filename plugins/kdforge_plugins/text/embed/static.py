"""A student with no attention: the mean of a vector for each token."""

from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor

from kdforge import Adaptation, ModelContext, require
from kdforge_plugins.text.embed.encoder import SentenceModel, library, modules
from kdforge_plugins.text.embed.family import LONGEST_STATIC, loaded, sentence_spec, space_of
from kdforge_plugins.text.family import LENGTH

_TOKENS_AT_ONCE = 512


class StaticModel(SentenceModel):
    """A mean is linear, so a new one's head is folded into the table."""

    is_new = False

    def add_head(self, width: int) -> None:
        if self.is_new:  # its real rows come in `begin`
            self._set_table(torch.randn(len(self._table), width) / width**0.5)
        else:
            super().add_head(width)

    @property
    def _table(self) -> Tensor:
        return self.net[0].embedding.weight

    def _set_table(self, table: Tensor) -> None:
        first = self.net[0]
        first.embedding.weight.data = table.to(self._table.device).contiguous()
        first.embedding_dim = first.embedding.embedding_dim = table.shape[1]

    def begin(self, adaptation: Adaptation) -> None:
        if not self.is_new:
            return
        net = loaded(self.name)
        source = SentenceModel(
            net, sentence_spec(net, self.name, None, ModelContext([], adaptation.console)), self.name
        )

        def compute() -> dict[str, Tensor]:
            with adaptation.console.progress("Embedding each token", len(self._table), "tokens") as meter:
                return {"table": _token_vectors(source.to(adaptation.device), len(self._table), meter.advance)}

        known = source.settings, source.input_form.tokenizer, *net.state_dict().values()
        self._set_table(adaptation.remembered(compute, _token_vectors, *known)["table"])

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        if self.is_new:
            self._set_table(self._table.detach().cpu() @ weight.T + bias)
        else:
            super().set_head(weight, bias)


@torch.no_grad()
def _token_vectors(source: SentenceModel, count: int, advance: Callable[[int], None]) -> Tensor:
    """Each token as a whole text, between the special ones that any text gets."""
    if source.is_static:
        return source.net[0].embedding.weight.clone()
    tokenizer = require("tokenizers", "embedding").Tokenizer.from_str(source.input_form.tokenizer)
    example, device, vectors = tokenizer.encode("a"), next(source.parameters()).device, []
    before = example.special_tokens_mask.index(0)
    after = example.special_tokens_mask[::-1].index(0)
    frame = torch.tensor([*example.ids[:before], 0, *example.ids[len(example.ids) - after :]], device=device)
    for tokens in torch.arange(count).split(_TOKENS_AT_ONCE):
        ids = frame.repeat(len(tokens), 1)
        ids[:, before] = tokens
        vectors.append(source.eval().run({"input_ids": ids, "attention_mask": torch.ones_like(ids)})[0].cpu())
        advance(len(tokens))
    return torch.cat(vectors)


def static_student(
    context: ModelContext,
    *,
    model: Annotated[str, "the sentence encoder whose tokenizer it takes, and whose vector each token starts from"],
    max_length: Annotated[int, LENGTH, "in tokens"] = LONGEST_STATIC,
) -> StaticModel:
    """A table of token vectors, of which a text gets the mean. Needs `kdforge[embedding]`."""
    space, net = space_of(context), loaded(str(context.saved or model))
    if not context.saved:
        width = net.get_embedding_dimension()
        net = library().SentenceTransformer(
            modules=[modules().StaticEmbedding(net[0].tokenizer, embedding_dim=width)], device="cpu"
        )
    student = StaticModel(net, sentence_spec(net, model, max_length, context), model)
    if not context.saved:
        student.is_new = True
        student.embed_in(space)
    return student
