"""Has a dry run check the plan, and solves again where the two disagree."""

from collections.abc import Callable
from dataclasses import replace

from llamafit.machine.pools import WIDE_MARGIN_BYTES
from llamafit.memory.setup import Correction, Setup
from llamafit.planner.correction import Measurement, corrected
from llamafit.planner.plan import Plan
from llamafit.planner.policy import solve
from llamafit.units import format_size

MOST_RUNS = 3
# A plan that holds is only given up, at the price of another run, for one this much better.
_FASTER, _LONGER = 1.02, 1.05
_LARGEST_HOPELESS_CONTEXT = 1 << 20  # even a dry run allocates a record for each cell


class DryRunError(Exception):
    """The dry run gave no figures. The message says how it ended."""


def confirmed(setup: Setup, measure: Callable[[Plan], Measurement]) -> Plan:
    plan, held = solve(setup), None
    for _ in range(MOST_RUNS):
        if not plan.fits and plan.settings.context > _LARGEST_HOPELESS_CONTEXT:
            return plan
        try:
            measurement = measure(plan)
        except DryRunError as error:
            return held or unconfirmed(plan.setup, f"The dry run {error}".rstrip(".") + ".")
        if plan.settings.flash and not measurement.flash:
            plan = solve(replace(setup, correction=Correction(flash=False)))
            continue
        checked = _noted(corrected(plan, measurement))
        held = checked if checked.fits else held
        plan = solve(checked.setup)
        if held and not (plan.fits and _is_better(plan, held)):
            return held
        if not plan.fits:
            same = (plan.settings, plan.placement) == (checked.settings, checked.placement)
            return checked if same else _noted(plan)
    return held or unconfirmed(plan.setup, f"{MOST_RUNS} dry runs did not settle on a plan.")


def _is_better(plan: Plan, held: Plan) -> bool:
    ratio = plan.settings.context / held.settings.context
    other_policy = plan.settings._replace(context=0) != held.settings._replace(context=0)
    return other_policy or max(ratio, 1 / ratio) > _LONGER or plan.token_s * _FASTER < held.token_s


def _noted(plan: Plan) -> Plan:
    if not plan.setup.model.traits.needs_dry_run:
        return plan
    return replace(plan, notes=(f"{_unknown(plan.setup)} The plan rests on the dry run.",))


def _unknown(setup: Setup) -> str:
    return f"llamafit has no rules for the caches of the architecture {setup.model.architecture}."


def unconfirmed(setup: Setup, why: str = "") -> Plan:
    """A plan from the header alone. `why`: the reason that a wanted dry run was not had."""
    doubts = [why] if why else []
    if setup.model.traits.needs_dry_run:
        doubts.append(f"{_unknown(setup)} With no dry run, it errs on the large side.")
    if doubts and not setup.machine.margin_given:
        setup = replace(setup, machine=setup.machine.with_margin(WIDE_MARGIN_BYTES))
        doubts.append(f"The margin is widened to up to {format_size(WIDE_MARGIN_BYTES)}.")
    return replace(solve(setup), notes=(" ".join(doubts),) if doubts else ())
