"""Plans a line that has little room, so that it runs no worse than with no launcher.

Someone who places the layers by hand has often tried the line, and llamafit's margin is no reason
to slow it down or refuse it. The *usual* plan keeps the margin, and saves memory where it must.
"""

from collections.abc import Callable
from dataclasses import replace

from llamafit.advice import Advice, Warn
from llamafit.hardware.machine import DRIVER_MARGIN_BYTES, Machine
from llamafit.llamacpp.settings import Settings
from llamafit.llamacpp.values import FALSE_WORDS
from llamafit.planner import choices
from llamafit.planner.candidates import trades_quality
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import AT_START, Plan, Pool
from llamafit.planner.search import best_plan, nearest_plan

Solve = Callable[[PlanInputs], Plan]


def plan_line(inputs: PlanInputs, solve: Solve, keeps_margin: bool, is_link: bool) -> Plan:
    """`keeps_margin`: the user gave --margin. `is_link`: the caller has no way to give --force."""
    usual = solve(inputs)
    if inputs.settings.gpu_only:
        return usual
    if usual.fits and slows_line(usual):
        return _instead_of_slowing(inputs, usual, solve, keeps_margin)
    if usual.fits or keeps_margin:
        return usual
    return _instead_of_refusing(inputs, solve, is_link) or usual


def best_plan_for_line(inputs: PlanInputs) -> Plan | None:
    """The best plan, or the line as written if that fits too. It keeps the margin."""
    usual = best_plan(inputs)
    if usual and slows_line(usual) and not inputs.settings.gpu_only:
        return best_plan(_as_written(inputs)) or usual
    return usual


def _instead_of_slowing(inputs: PlanInputs, usual: Plan, solve: Solve, keeps_margin: bool) -> Plan:
    """The line as written if it may fit. Otherwise the usual plan, which says why not."""
    # The usual plan's inputs have what its probe found, which spares probes that cannot help.
    if best_plan(_as_written(usual.inputs)) and (plan := solve(_as_written(inputs))).fits:
        return _unrestricted(plan)
    if keeps_margin:
        return usual
    if not _would_load(nearest_plan(_as_written(_without_margins(usual.inputs)))):
        return usual
    plan = solve(_as_written(_without_margins(inputs)))
    if _may_fit(plan) or (inputs.settings.fit in FALSE_WORDS and _would_load(plan)):
        return _tight(plan)
    if not _would_load(plan):
        return usual
    warning = Advice(Warn.WOULD_FAIL_LATER, plan=plan, context=_context_that_fits(plan))
    return replace(usual, warnings=(*usual.warnings, warning))


def _instead_of_refusing(inputs: PlanInputs, solve: Solve, is_link: bool) -> Plan | None:
    """With no margins: the line as written, any plan that fits, or else the nearest one."""
    # An automatic context stays short, or it would fill the margin.
    bare = replace(_without_margins(inputs), longest_context=choices.minimum_context(inputs))
    written = solve(_as_written(bare)) if _places_layers(inputs) else None
    if written and _may_fit(written):
        return _tight(written)
    if best_plan(bare) and (changed := solve(bare)).fits:
        return _tight(changed)
    nearest = written or solve(bare)
    if written or is_link:  # the user has chosen this, or cannot choose --force
        return _tight(nearest) if _would_load(nearest) else None
    return _tight(nearest) if _may_fit(nearest) else None


def _places_layers(inputs: PlanInputs) -> bool:
    """With any of these, the server's own --fit leaves the line as it is."""
    settings = inputs.settings
    return (
        settings.gpu_layers is not None
        or bool(settings.override_tensor or settings.tensor_split)
        or settings.fit in FALSE_WORDS
    )


def slows_line(plan: Plan) -> bool:
    """Whether it gives up speed or quality on a line that has its own layers and context."""
    inputs, chosen = plan.inputs, plan.candidate
    if not (_places_layers(inputs) and choices.given_context(inputs)):
        return False
    has_smaller_ubatch = chosen.ubatch < choices.default_ubatch(inputs, chosen.context)
    if has_smaller_ubatch and choices.has_vulkan_tensor_limit(inputs):
        return False  # it keeps attention on the GPU
    return has_smaller_ubatch or trades_quality(inputs, chosen) or not plan.fully_offloaded


def _as_written(inputs: PlanInputs) -> PlanInputs:
    return replace(inputs, may_move_weights=False, may_save_memory=False)


def _without_margins(inputs: PlanInputs) -> PlanInputs:
    """The margin goes to the user's line, and not to anything that llamafit would add."""
    machine = inputs.machine.without_margins()
    return replace(
        inputs,
        machine=machine,
        may_choose_mtp=False,
        may_raise_ubatch=False,
        may_use_spare_memory=False,
    )


def _unrestricted(plan: Plan) -> Plan:
    """So that the other contexts that `explain` shows are planned as they would be if given."""
    inputs = replace(plan.inputs, may_move_weights=True, may_save_memory=True, longest_context=None)
    return replace(plan, inputs=inputs)


def _tight(plan: Plan) -> Plan:
    plan = replace(_unrestricted(plan), is_tight=True)
    warning = Advice(Warn.NO_MARGIN) if plan.fits else Advice(Warn.MAY_FAIL_LATER, plan=plan)
    return replace(plan, warnings=(*plan.warnings, warning))


def _context_that_fits(plan: Plan) -> int | None:
    inputs = replace(plan.inputs, longest_context=plan.context - 1)
    shorter = best_plan(inputs.change_settings({Settings.ctx_size: None}))
    return shorter.context if shorter and shorter.context < plan.context else None


def _may_fit(plan: Plan) -> bool:
    """Whether it lacks only the RAM left to other programs, or what a driver may well not use."""
    headroom_bytes = plan.inputs.machine.ram_headroom_bytes
    return _would_load(plan) and all(
        pool.short_bytes <= (DRIVER_MARGIN_BYTES if pool.device else headroom_bytes)
        for pool in plan.shortfalls
    )


def _would_load(plan: Plan) -> bool:
    machine = plan.inputs.machine
    for pool in plan.shortfalls:
        if _has_no_work(pool, plan) and not _has_limit(pool, machine):
            continue
        room_bytes = pool.available_bytes
        if not pool.device and machine.commit_bytes is None:
            room_bytes += machine.ram_headroom_bytes
        if not pool.device:
            room_bytes += plan.mapped_bytes  # the system reads them again when it must
        if _has_limit(pool, machine) or pool.bytes_of(*AT_START) > room_bytes:
            return False
    return True


def _has_no_work(pool: Pool, plan: Plan) -> bool:
    """As for the first card with -ts 0,1. The server goes on even if that card is full."""
    holds_data = pool.bytes_of("weights", "projector", "draft")
    return pool.device is not None and plan.fully_offloaded and not holds_data


def _has_limit(pool: Pool, machine: Machine) -> bool:
    """--vram, --ram and the reservations of other servers hold for every line."""
    if pool.device:
        return pool.device.limited or pool.device.reserved_bytes > 0
    return machine.ram_given or machine.reserved_bytes > 0
