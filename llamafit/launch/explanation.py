"""What `llamafit explain` works out beyond the plan, for a model or for the machine alone."""

from typing import NamedTuple

from llamafit.advice import Advice, Warn
from llamafit.hardware.machine import Machine
from llamafit.launch.alternatives import Alternatives, alternatives_for
from llamafit.launch.busy_cards import after_closing, busy_cards
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.launch.quants import QuantComparison
from llamafit.launch.smaller_quants import is_too_large
from llamafit.options import Options
from llamafit.planner.largest_models import LargestModels, largest_fast, largest_models
from llamafit.planner.plan import Plan
from llamafit.planner.speed_tables import (
    ContextGrid,
    DepthSpeeds,
    grid,
    other_contexts,
    speeds_by_depth,
)


class Explanation(NamedTuple):
    planned: PlannedLaunch
    alternatives: Alternatives
    depth_speeds: DepthSpeeds
    other_contexts: list[Plan]  # without --details
    grid: ContextGrid  # with --details


def explanation_of(job: Job, planned: PlannedLaunch) -> Explanation:
    plan, details = planned.plan, job.options.details
    return Explanation(
        planned,
        alternatives_for(job, plan, "explain"),
        speeds_by_depth(plan),
        other_contexts=[] if details or plan.is_refused else other_contexts(plan),
        grid=grid(plan) if details else {},
    )


def what_machine_can_run(job: Job) -> tuple[Machine, LargestModels]:
    machine = job.machine()
    largest = largest_models(machine, job.build, job.options)
    if cards := busy_cards(machine):
        idle = largest_models(after_closing(machine, cards), job.build, job.options)
        now, then = largest_fast(largest.dense), largest_fast(idle.dense)
        if then and (not now or then.size > now.size):
            warning = Advice(Warn.BUSY_CARDS_LIMIT_SIZE, cards=cards, billions=then.size.billions)
            largest = largest._replace(warnings=(warning,))
    return machine, largest


def models_that_run_well(comparison: QuantComparison) -> LargestModels | None:
    """None unless the repository's best quant is slow, or none fits."""
    plan = comparison.planned.plan
    if not is_too_large(plan):
        return None
    return largest_models(plan.inputs.machine, plan.inputs.build, Options())
