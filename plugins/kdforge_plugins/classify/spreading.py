"""A teacher for few labels or none."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from kdforge import Adaptation, ModelContext, Outputs, Part, Teacher, UserError, under
from kdforge_plugins.classify.evidence import MOST_SAMPLES, Evidence, features_key, output_of
from kdforge_plugins.classify.guessing import Neighbours, guessed
from kdforge_plugins.classify.kinds import kind_in
from kdforge_plugins.classify.probe import fit_probe
from kdforge_plugins.classify.teacher import ClassifierTeacher
from kdforge_plugins.classify.zero_shot import ZeroShot

_TRIAL_ROWS = 64


class Spreading(Teacher):
    """For few labels or none: guesses every training sample's class, and fits the first member's head to the guesses.

    The labels, and the guesses of any member that knows the classes by name, are passed among neighbours in all the
    members' features. Only the first member runs on the views, so a slow one after it costs a single pass.
    """

    def __init__(
        self,
        context: ModelContext,
        *,
        members: Annotated[list[Part], "a [[teacher.members]] table for each"],
        balance: Annotated[bool, "correct the guesses from names for the classes that they favour"] = True,
        samples: Annotated[int, Field(ge=2, le=200_000), "most training samples to guess"] = MOST_SAMPLES,
    ) -> None:
        if not context.classes or kind_in(context.facts) != "class":
            raise UserError("needs one class a sample, and some labels or data.class_names.", "use")
        self._members: list[Teacher] = [part.build(context) for part in members]
        super().__init__(*(model for member in self._members for model in member.models))
        self._first, self._classes, self.balance, self._most = self._members[0], context.classes, balance, samples
        self._probe: dict[str, Tensor] = {}
        has_labels = context.train is None or context.train.labelled.any()
        if not (has_labels or any(isinstance(member, ZeroShot) for member in self._members)):
            raise UserError('has nothing to spread: add labels, or a member such as use = "image_text".', "members")
        if any(isinstance(each, ClassifierTeacher) and each.options.adapt == "finetune" for each in self._members):
            raise UserError("are only read, so none can be fine-tuned.", "members")

    def fit(self, adaptation: Adaptation) -> None:
        for number, member in enumerate(self._members):
            if isinstance(member, ZeroShot):
                with under(f"members.{number}"):
                    member.fit(adaptation)
        self.evidence = Evidence.of(self._members, adaptation, _TRIAL_ROWS if adaptation.trial else self._most)
        self._fit(self.evidence, adaptation)

    def unaware_of(self, rows: np.ndarray, adaptation: Adaptation) -> Teacher:
        unaware, hidden = copy.copy(self), torch.from_numpy(np.isin(self.evidence.rows, rows))
        unaware._fit(replace(self.evidence, labels=self.evidence.labels.masked_fill(hidden, -1)), adaptation)
        return unaware

    def _fit(self, evidence: Evidence, adaptation: Adaptation) -> None:
        """The head learns from a view of each sample too, since views are what it will judge."""
        views = output_of(
            adaptation, adaptation.data.train.unmixed(), evidence.rows, self._first, features_key(self._first)
        )
        given = (evidence.labels, len(self._classes), evidence.by_name, self.balance)

        def compute() -> dict[str, Tensor]:
            adaptation.console.note("Spreading the labels and guesses, and fitting the teacher's head to them")
            guesses = guessed(Neighbours(evidence.spaces), *given)
            features, labels = torch.cat([evidence.spaces[0], views]), guesses.argmax(1).repeat(2)
            probe = fit_probe(features.to(adaptation.device), labels.to(adaptation.device), len(self._classes))
            return probe | {"guesses": guesses}

        self._probe = adaptation.remembered(compute, views, *evidence.spaces, *given, guessed, fit_probe, Spreading.fit)
        self.guesses = self._probe.pop("guesses")

    def output(self, key: str, sources: Sequence[Outputs]) -> Tensor | None:
        own: Any = self._first.output(features_key(self._first) if key == "logits" else key, sources)
        if key != "logits":
            return own
        if not self._probe:  # a dry run, before `fit`
            return own.new_zeros(len(own), len(self._classes))
        self._probe = {name: part.to(own.device) for name, part in self._probe.items()}
        return F.linear(own, self._probe["weight"], self._probe["bias"])

    def why_missing(self, key: str) -> str:
        return self._first.why_missing(key)

    def parameter_count(self) -> int:
        return sum(member.parameter_count() for member in self._members)

    def describe(self) -> dict[str, str]:
        names = [self._first.models[0].name + " + spreading", *(model.name for model in self.models[1:])]
        return super().describe() | {"model": "\n".join(names)}
