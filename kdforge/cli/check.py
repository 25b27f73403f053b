"""`kdforge check`."""

import math

from kdforge.runtime.console import Console, duration
from kdforge.workflows.check import TermTrial, check

_DEAD_SHARE, _DROWNING_SHARE = 0.001, 0.95


def main(recipe: str, data: str | None, set: list[str]) -> None:
    console = Console()
    estimate = check(recipe, data, set, console)
    shapes = sorted(estimate.shapes.items())
    console.table(["output", "shape of one sample"], ([key, " x ".join(map(str, shape))] for key, shape in shapes))
    for number, stage in enumerate(estimate.stages, 1):
        if len(estimate.stages) > 1:
            console.say(f"Stage {number}")
        rows = (_cells(term, len(stage.terms)) for term in stage.terms)
        console.table(["loss", "weight", "value", "share of gradient", ""], rows)
        if stage.why_live:
            console.say(f"The teacher will run live: {stage.why_live}.")
    seconds = estimate.decoding_seconds + sum(stage.seconds for stage in estimate.stages)
    besides = ", besides training the teacher" * estimate.trains_teacher
    console.say(f"Time: about {duration(seconds)} {estimate.machine}, from an empty store{besides}.")
    cached = f"{sum(stage.stored_bytes for stage in estimate.stages) / 1e6:,.1f} MB of teacher outputs"
    cached += f", up to {estimate.decoded_bytes / 1e6:,.1f} MB of decoded samples" * bool(estimate.decoded_bytes)
    console.say(f"Disk: {cached}, and about {estimate.run_bytes / 1e6:,.0f} MB for the run.")
    console.say("The recipe is ready to run.")


def _cells(term: TermTrial, terms: int) -> list[str]:
    verdict = "drowns the others: lower its weight" if term.share > _DROWNING_SHARE and terms > 1 else ""
    if not math.isfinite(term.value + term.share):
        verdict = "not finite: the run would stop"
    elif term.share < _DEAD_SHARE:
        verdict = "dead: raise its weight, or remove it"
    weight = f"{term.weight:.3g} (auto)" if term.is_measured else f"{term.weight:g}"
    return [term.name, weight, f"{term.value:.4g}", f"{term.share:.1%}", verdict]
