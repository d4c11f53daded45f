"""Gives up the margin for a line that has little room, so that it runs as well as with no launcher.

Someone who places the layers by hand has often tried the line, and llamafit's margin is no reason
to slow it down or refuse it. The *usual* plan keeps the margin, and saves memory where it must.
"""

from dataclasses import replace

from llamafit.hardware.machine import place_name
from llamafit.launch.confirm import confirm_plan
from llamafit.launch.job import Job
from llamafit.llamacpp.settings import Settings
from llamafit.llamacpp.values import FALSE_WORDS
from llamafit.planner import choices
from llamafit.planner.inputs import PlanInputs, SearchLimits
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan, nearest_plan
from llamafit.planner.tight_lines import (
    as_written,
    leaving_the_margin,
    may_fit,
    places_layers,
    savings,
    slows_line,
    would_load,
)
from llamafit.planner.what_if import Change, what_if
from llamafit.text import and_list
from llamafit.units import format_size

_TRY_IT = "`llamafit check` with this model and its flags tries it."


def give_up_margin_if_needed(job: Job, inputs: PlanInputs, usual: Plan) -> Plan:
    """Return the usual plan, unless it slows down or refuses a line that may run as it is."""
    if inputs.settings.gpu_only:
        return usual
    if usual.fits and slows_line(usual):
        plan = _instead_of_slowing(job, inputs, usual)
        return _warn_of_changes(plan) if plan is usual else plan
    if usual.fits and places_layers(inputs) and savings(usual):
        return _warn_of_changes(usual)
    if usual.fits or job.options.margin is not None:
        return usual
    return _instead_of_refusing(job, inputs) or usual


def _instead_of_slowing(job: Job, inputs: PlanInputs, usual: Plan) -> Plan:
    """Return the line as written if it may fit. Otherwise the usual plan, which says why not."""
    # The usual plan's inputs have what its probe found, which spares probes that cannot help.
    if best_plan(usual.inputs, as_written()):
        plan = confirm_plan(job, inputs, as_written())
        if plan.fits:
            return plan
    limits = as_written(leaving_the_margin())
    if job.options.margin is not None or inputs.machine.extra_room:
        return usual
    if not would_load(nearest_plan(_without_margins(usual.inputs), limits)):
        return usual
    plan = confirm_plan(job, _without_margins(inputs), limits)
    if may_fit(plan) or (inputs.settings.fit in FALSE_WORDS and would_load(plan)):
        return _mark_tight(plan)
    if not would_load(plan):
        return usual
    context = _context_that_fits(plan, limits)
    shorter = f"It fits with -c {context}. " if context else ""
    return usual.add_warning(
        f"The plan saves memory, since with the line as written {_late_shortfall(plan)}. "
        f"{shorter}To keep it as it is, add --fit off, and try that with `llamafit check`."
    )


def _warn_of_changes(plan: Plan) -> Plan:
    """Say how the plan departs from a line that places its own layers."""
    if plan.inputs.steady_context:
        cause = f"With --slot-save-path and no -c, the context stays at {plan.context:,} tokens"
    elif choices.given_context(plan.inputs):
        cause = "Your line does not fit as it is"
    else:
        cause = f"Your line leaves no room for {plan.context:,} tokens of context"
    return plan.add_warning(f"{cause}, so the plan has {and_list(savings(plan))}.")


def _instead_of_refusing(job: Job, inputs: PlanInputs) -> Plan | None:
    """With no margins, return the line as written, any plan that fits, or else the nearest one."""
    # An automatic context stays short, or it would fill the margin.
    limits = leaving_the_margin(SearchLimits(longest_context=choices.minimum_context(inputs)))
    inputs = _without_margins(inputs)
    written = confirm_plan(job, inputs, as_written(limits)) if places_layers(inputs) else None
    if written and may_fit(written):
        return _mark_tight(written)
    if best_plan(inputs, limits):
        changed = confirm_plan(job, inputs, limits)
        if changed.fits and places_layers(inputs) and savings(changed):
            return _mark_tight(_warn_of_changes(changed))
        if changed.fits:
            return _mark_tight(changed)
    nearest = written or confirm_plan(job, inputs, limits)
    if written or job.is_link:  # the user has chosen this, or cannot choose --force
        return _mark_tight(nearest) if would_load(nearest) else None
    return _mark_tight(nearest) if may_fit(nearest) else None


def _without_margins(inputs: PlanInputs) -> PlanInputs:
    return replace(inputs, machine=inputs.machine.without_margins())


def _mark_tight(plan: Plan) -> Plan:
    plan = replace(plan, is_tight=True)
    if not plan.fits:
        return plan.add_warning(f"This should load, but {_late_shortfall(plan)}. {_TRY_IT}")
    return plan.add_warning(
        "This fits only with no margin, so another program that takes memory could end the "
        f"server. {_TRY_IT}"
    )


def _context_that_fits(plan: Plan, limits: SearchLimits) -> int | None:
    shorter = limits._replace(longest_context=plan.context - 1)
    outcome = what_if(plan, Change({Settings.ctx_size: None}), shorter)
    if outcome and outcome.after.context < plan.context:
        return outcome.after.context
    return None


def _late_shortfall(plan: Plan) -> str:
    """Say at what a plan that loads would run out of memory."""
    pool = max(plan.shortfalls, key=lambda pool: pool.short_bytes)
    short = f"{place_name(pool.name)} may be {format_size(pool.short_bytes)} short"
    if not pool.device and pool.short_bytes <= plan.inputs.machine.ram_headroom_bytes:
        return f"it takes {format_size(pool.short_bytes)} of the RAM left for other programs"
    if not pool.device and pool.short_bytes <= plan.mapped_bytes:
        return f"{short}, so that weights are read from disk again and again"
    if pool.device and not pool.bytes_of("weights"):
        return f"{short}; it has no layers, so --device could leave it out"
    if pool.short_bytes > pool.bytes_of("scratch", "checkpoints", "prompt_cache"):
        return f"{short} at the first request"
    if pool.bytes_of("projector"):
        return f"{short} at a large image or a long prompt"
    return f"{short} at a long prompt"
