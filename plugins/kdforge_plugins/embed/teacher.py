"""Any teacher, as one whose embedding is to be imitated."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from kdforge import Adaptation, ModelContext, Outputs, Teacher, UserError
from kdforge_plugins.classify.evidence import output_of
from kdforge_plugins.embed.dataset import PlaceSpec
from kdforge_plugins.losses.align import TARGET

_MOST_ROWS, _TRIAL_ROWS, _PROBED_ROWS = 8192, 32, 4


class SpaceTeacher(Teacher):
    """With `data.dimensions`, its `TARGET` is the embedding on so many principal axes.

    The axes are found without centring, so that they keep cosines as well as any can.
    """

    def __init__(self, inner: Teacher, context: ModelContext) -> None:
        super().__init__(*inner.models)
        self._inner, self._width = inner, max(context.facts["vector_sizes"], default=0)
        vectors = self._some_vectors(context)
        if self._width > vectors.shape[1]:
            raise UserError(f"gives {vectors.shape[1]:,} dimensions, and data.dimensions asks for {self._width:,}.")
        self._axes = torch.eye(vectors.shape[1], self._width)
        is_unit = bool(((vectors.norm(dim=1) - 1).abs() < 0.02).all())
        if not context.facts.get("own_space"):
            self.own_facts = {"teacher_width": vectors.shape[1], "unit_length": is_unit}

    @torch.no_grad()
    def _some_vectors(self, context: ModelContext) -> Tensor:
        split: Any = context.train
        specs = [model.input_form for model in self.models]
        if not all(isinstance(spec, split.form_type) for spec in specs):
            raise UserError(f"{self.models[0].name} takes another kind of sample than the data has.")
        if PlaceSpec() in specs and split.augment:
            raise UserError(
                "has vectors of the samples as they are, so it can't teach changed ones. For texts leave out "
                '[augment], and for images set crop = "none" and flip = false there.'
            )
        inputs = send_to_device(split.inputs(np.arange(min(len(split), _PROBED_ROWS)), 0, specs), context.device)
        sources = [
            m.to(context.device).eval()(each, ["embedding"]) for m, each in zip(self.models, inputs, strict=True)
        ]
        vectors = self._inner.output("embedding", sources)
        if vectors is None or vectors.ndim != 2:
            raise UserError(f"gives no vector for a sample. {self._inner.why_missing('embedding')}".strip())
        return vectors.float()

    def fit(self, adaptation: Adaptation) -> None:
        self._inner.fit(adaptation)
        if self._width:
            vectors = output_of(adaptation, adaptation.data.train, sampled_rows(adaptation), self, "embedding")
            fitted = adaptation.remembered(lambda: {"axes": principal_axes(vectors)}, vectors)
            self._axes = fitted["axes"][:, : self._width]

    def output(self, key: str, sources: Sequence[Outputs]) -> Tensor | None:
        if key != TARGET:
            return self._inner.output(key, sources)
        vectors: Any = self._inner.output("embedding", sources)
        self._axes = self._axes.to(vectors.device)
        return vectors @ self._axes if self._width else vectors

    def why_missing(self, key: str) -> str:
        return self._inner.why_missing(key)

    def parameter_count(self) -> int:
        return self._inner.parameter_count()

    def describe(self) -> dict[str, str]:
        return self._inner.describe() | {"dimensions": str(len(self._axes))}


def sampled_rows(adaptation: Adaptation) -> np.ndarray:
    most = _TRIAL_ROWS if adaptation.trial else _MOST_ROWS
    return np.sort(np.random.default_rng(0).permutation(len(adaptation.data.train))[:most])


def principal_axes(vectors: Tensor) -> Tensor:
    """(width, width): a column each, by falling energy, with signs that don't depend on the machine."""
    axes = torch.linalg.eigh(vectors.double().T @ vectors.double()).eigenvectors.flip(1)
    return (axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()).float()
