"""A plan's decisions: a value and a reason for each setting that the user left open."""

from dataclasses import replace

from llamafit.planner.decisions import addons, context, devices, loading
from llamafit.planner.inputs import NO_LIMITS, PlanInputs, SearchLimits
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan, log_ranking, nearest_plan


def solve(inputs: PlanInputs, limits: SearchLimits = NO_LIMITS) -> Plan:
    """Return the best plan that fits, or else the one that comes nearest, with its decisions."""
    log_ranking(inputs, limits)
    return add_decisions(best_plan(inputs, limits) or nearest_plan(inputs, limits))


def add_decisions(plan: Plan) -> Plan:
    """Add the plan's decisions, in the order of the command line."""
    decisions = [
        *context.kv_cache(plan),
        *context.batch(plan),
        *devices.flash_attention(plan),
        *devices.threads(plan),
        *context.ram_caches(plan),
        *loading.weights(plan),
        *addons.draft_kind(plan),
        loading.FIT_OFF,
    ]
    if plan.inputs.machine.listed:  # a build that lists no GPU may not know the flags for one
        decisions = [*devices.layers(plan), *decisions, *addons.places(plan)]
    decisions += [*addons.sizes(plan), *addons.mtp(plan)]
    return replace(plan, decisions=tuple(decisions))
