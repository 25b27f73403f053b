"""A student with no attention: the mean of a vector for each token."""

from collections.abc import Callable
from typing import Annotated

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from kdforge import Adaptation, ModelContext
from kdforge_plugins.text.embed.encoder import SentenceModel, library, modules
from kdforge_plugins.text.embed.family import LONGEST_STATIC, loaded, sentence_spec, space_of
from kdforge_plugins.text.embed.skipping import each_token
from kdforge_plugins.text.family import LENGTH


class StaticModel(SentenceModel):
    """A mean is linear, so a new one's head is folded into the table."""

    is_new = False

    def heads(self) -> list[nn.Module]:
        return [self.net]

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
        self._set_table(adaptation.remembered(compute, static_student, each_token, *known)["table"])

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        if self.is_new:
            self._set_table(self._table.detach().cpu() @ weight.T + bias)
        else:
            super().set_head(weight, bias)


@torch.no_grad()
def _token_vectors(source: SentenceModel, count: int, advance: Callable[[int], None]) -> Tensor:
    if source.is_static:
        return source.net[0].embedding.weight.clone()
    device, vectors = next(source.parameters()).device, []
    for inputs, _ in each_token(source.input_form, count):
        vectors.append(source.eval().run(send_to_device(inputs, device))[0].cpu())
        advance(len(vectors[-1]))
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
