"""Plans again with one change. Every offer, suggestion, hint and table of contexts asks this."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from llamafit.hardware.machine import Machine
from llamafit.llamacpp.settings import Changes
from llamafit.model.shape import Model
from llamafit.planner.inputs import NO_LIMITS, PlanInputs, SearchLimits
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan
from llamafit.planner.tight_lines import as_written, leaving_the_margin, slows_line
from llamafit.turn import Users


@dataclass(frozen=True, eq=False)
class Change:
    """Something that the user could do differently. What is not given stays as it is."""

    settings: Changes = field(default_factory=dict)  # llama-server's; None removes one
    users: Users | None = None
    machine: Machine | None = None
    draft: Model | None = None
    model: Model | None = None
    path: str | None = None  # of that model, if it is on disk


@lru_cache(maxsize=32)  # the search knows inputs by their identity, and so is not run twice
def changed_inputs(inputs: PlanInputs, change: Change) -> PlanInputs:
    inputs = inputs.change_settings(change.settings)
    return replace(
        inputs,
        users=change.users or inputs.users,
        machine=change.machine or inputs.machine,
        draft=change.draft or inputs.draft,
        draft_path=inputs.settings.model_draft if change.draft else inputs.draft_path,
        model=change.model or inputs.model,
        path=change.path if change.model else inputs.path,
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
    inputs = changed_inputs(plan.inputs, change)
    if plan.is_tight:  # its machine has no margins
        limits = leaving_the_margin(limits)
    after = best_plan(inputs, limits)
    if after and slows_line(after) and not inputs.settings.gpu_only:
        after = best_plan(inputs, as_written(limits)) or after
    return Outcome(change, plan, after) if after else None
