"""Between epochs: evaluates the student, keeps its best weights, and ends a stage that has stopped improving."""

import math

from kdforge.engine.evaluation import Evaluation
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.stage_state import StageState, copied, swap_weights


class Validation:
    def __init__(self, parts: Parts, plan: Plan, state: StageState, evaluation: Evaluation) -> None:
        self._state, self._evaluation, self._console = state, evaluation, parts.console
        stage = plan.recipe.stages[state.at.stage]
        self._settings, self._epochs = stage.train, plan.schedule(stage).epochs
        self._is_last_stage = state.at.stage == len(plan.recipe.stages) - 1
        self._sign = 1 if plan.higher_is_better.get(stage.train.select or "") else -1
        chooses_apart = stage.train.select and len(plan.withheld)  # a run that began in format 1 withholds nothing
        self._selection = Evaluation(parts, plan, plan.split.subset(plan.withheld)) if chooses_apart else None

    def run_if_due(self) -> dict[str, float]:
        at, settings = self._state.at, self._settings
        is_due = at.stage_epoch % settings.eval_every == 0
        if at.stage_epoch == self._epochs:  # the saved student gets an evaluation of its own
            is_due = bool(settings.select) or not self._is_last_stage
        metrics = self._run() if at.awaits_validation and is_due else {}
        at.awaits_validation = False
        if metrics:
            shown = (f"{name} {value:.4g}" for name, value in metrics.items() if not name.startswith("teacher."))
            self._console.note(f"Epoch {at.epoch}: {', '.join(shown)}")
        return metrics

    def _run(self) -> dict[str, float]:
        state, at, select = self._state, self._state.at, self._settings.select
        state.check_finite()
        with swap_weights(state.step.student, state.average):
            metrics = self._evaluation()
            score = (self._selection() if self._selection else metrics).get(select or "")
            if score is not None and self._selection:
                metrics[f"withheld.{select}"] = score
            if score is not None and (at.best_score is None or self._sign * (score - at.best_score) > 0):
                at.best_score, at.best_epoch, state.best = score, at.epoch, copied(state.step.student.state_dict())
        return metrics

    def is_out_of_patience(self) -> bool:
        at, settings = self._state.at, self._settings
        evaluated = at.batch == 0 and at.stage_epoch % settings.eval_every == 0
        if evaluated and at.epoch - (at.best_epoch or at.epoch) >= (settings.patience or math.inf):
            self._console.note(f"Stopping early: {settings.select} has not improved since epoch {at.best_epoch}")
            return True
        return False
