"""Plans again with one change. Every offer, suggestion, hint and table of contexts asks this."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llamafit.hardware.machine import Machine
from llamafit.llamacpp.settings import Changes
from llamafit.model.shape import Model
from llamafit.planner.inputs import NO_LIMITS, PlanInputs, SearchLimits
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan
from llamafit.planner.tight_lines import as_written, leaving_the_margin, slows_line
from llamafit.turn import Users


@dataclass(frozen=True)
class Change:
    """Something that the user could do differently. What is not given stays as it is."""

    settings: Changes = field(default_factory=dict)  # llama-server's; None removes one
    users: Users | None = None
    machine: Machine | None = None
    draft: Model | None = None
    model: Model | None = None
    path: str | None = None  # of that model, if it is on disk

    def apply_to(self, inputs: PlanInputs) -> PlanInputs:
        inputs = inputs.change_settings(self.settings)
        return replace(
            inputs,
            users=self.users or inputs.users,
            machine=self.machine or inputs.machine,
            draft=self.draft or inputs.draft,
            model=self.model or inputs.model,
            path=self.path if self.model else inputs.path,
        )


class Outcome(NamedTuple):
    """The plans before and after a change."""

    change: Change
    before: Plan
    after: Plan

    @property
    def gain(self) -> float:
        """The seconds of a request before the change, over those after it."""
        return self.before.speed.turn_seconds / self.after.speed.turn_seconds

    @property
    def reply_gain(self) -> float:
        return self.after.speed.generation_tps / self.before.speed.generation_tps


def what_if(plan: Plan, change: Change, limits: SearchLimits = NO_LIMITS) -> Outcome | None:
    """Return the best plan with this change, or None if nothing fits then.

    The result is an estimate, since no probe has sized it. Before its figures are quoted beside a
    command, `advice.alternatives.confirm` plans that command in full."""
    inputs = change.apply_to(plan.inputs)
    if plan.is_tight:  # its machine has no margins
        limits = leaving_the_margin(limits)
    after = best_plan(inputs, limits)
    if after and slows_line(after) and not inputs.settings.gpu_only:
        after = best_plan(inputs, as_written(limits)) or after
    return Outcome(change, plan, after) if after else None
