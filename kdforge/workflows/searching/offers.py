"""The candidates that the plugins offer, as the user has pinned or extended them."""

from dataclasses import dataclass

from kdforge.api.candidates import Candidate, CandidateContext, Role
from kdforge.api.task import Task
from kdforge.registry.registry import Registry
from kdforge.runtime.errors import UserError, under
from kdforge.workflows.searching.request import Request


@dataclass(frozen=True)
class Offers:
    teachers: list[Candidate]
    students: list[Candidate]
    methods: list[Candidate]


def offers_for(request: Request, task: Task, context: CandidateContext, registry: Registry) -> Offers:
    """A later plugin's come before the built-in ones, so that a short search doesn't leave them out."""
    listed: list[Candidate] = []
    for name in registry.names("candidates"):
        entry = registry.find("candidates", name)
        offered = list(entry.load()(context) or ())
        listed = [*listed, *offered] if entry.package == "kdforge" else [*offered, *listed]

    def chosen(role: Role, names: tuple[str, ...]) -> list[Candidate]:
        own, taken = [each for each in listed if each.role == role], []
        for name in (name.removeprefix("+") for name in names):
            with under(f"--{role}"):
                taken += [each for each in own if each.name == name] or task.candidates_named(role, name, context)
        taken += own if all(name.startswith("+") for name in names) else []
        return [each for number, each in enumerate(taken) if each not in taken[:number]]

    offers = Offers(chosen("teacher", request.teacher), chosen("student", request.student), chosen("method", ()))
    if not (offers.students and offers.methods):
        raise UserError(f'no plugin offers students and methods to search for the task "{context.task}".')
    return offers
