"""Judges a plan for a line that has little room. `launch/margins.py` acts on the answers."""

from llamafit.hardware.machine import DRIVER_MARGIN_BYTES, Machine
from llamafit.llamacpp.values import FALSE_WORDS
from llamafit.planner import choices
from llamafit.planner.candidates import trades_quality
from llamafit.planner.inputs import NO_LIMITS, PlanInputs, SearchLimits
from llamafit.planner.plan import AT_START, Plan, Pool
from llamafit.text import plural
from llamafit.units import format_size


def as_written(limits: SearchLimits = NO_LIMITS) -> SearchLimits:
    """Limit a search so that it saves no memory at the cost of speed or quality."""
    return limits._replace(may_move_weights=False, may_save_memory=False)


def leaving_the_margin(limits: SearchLimits = NO_LIMITS) -> SearchLimits:
    """Limit a search so that the margin goes to the user's line, and to nothing of llamafit's."""
    return limits._replace(may_choose_mtp=False, may_raise_ubatch=False, may_use_spare_memory=False)


def places_layers(inputs: PlanInputs) -> bool:
    """True if the line has a flag with which the server's own --fit would leave it as it is."""
    settings = inputs.settings
    return (
        settings.gpu_layers is not None
        or bool(settings.override_tensor or settings.tensor_split)
        or settings.fit in FALSE_WORDS
    )


def slows_line(plan: Plan) -> bool:
    """True if the plan gives up speed or quality on a line that has its own layers and context."""
    inputs = plan.inputs
    return places_layers(inputs) and bool(choices.given_context(inputs) and savings(plan))


def savings(plan: Plan) -> list[str]:
    """Name each way in which the plan gives up speed or quality to save memory."""
    inputs, chosen, found = plan.inputs, plan.candidate, []
    if plan.placement.moved:
        moved_bytes = sum(tensor.size_bytes for tensor in plan.placement.moved)
        found.append(f"{format_size(moved_bytes)} more of the weights in RAM")
    elif not plan.fully_offloaded:
        found.append(f"only {plural(plan.gpu_layers, 'layer')} on the GPU")
    if trades_quality(inputs, chosen._replace(projector_on_host=False)):
        found.append(f"a {chosen.type_k} cache")
    if trades_quality(inputs, chosen._replace(type_k="f16")):
        found.append("the projector on the CPU")
    # Without flash attention on Vulkan, a smaller -ub keeps attention on the GPU.
    has_smaller_ubatch = chosen.ubatch < choices.default_ubatch(inputs, chosen.context)
    if has_smaller_ubatch and not choices.has_vulkan_tensor_limit(inputs):
        found.append(f"-ub {chosen.ubatch}")
    return found


def may_fit(plan: Plan) -> bool:
    """True if the plan would fit without the RAM reserve and the driver's allowance."""
    if not would_load(plan):
        return False
    headroom_bytes = plan.inputs.machine.ram_headroom_bytes
    for pool in plan.shortfalls:
        if pool.short_bytes > (DRIVER_MARGIN_BYTES if pool.device else headroom_bytes):
            return False
    return True


def would_load(plan: Plan) -> bool:
    """True if the server would get through its start, whatever it lacks later."""
    machine = plan.inputs.machine
    for pool in plan.shortfalls:
        if _has_limit(pool, machine):
            return False
        if _has_no_work(pool, plan):
            continue
        room_bytes = pool.available_bytes
        if not pool.device:
            room_bytes += plan.mapped_bytes  # the system reads them again when it must
            if machine.commit_bytes is None:
                room_bytes += machine.ram_headroom_bytes
        if pool.bytes_of(*AT_START) > room_bytes:
            return False
    return True


def _has_no_work(pool: Pool, plan: Plan) -> bool:
    """True for a card such as the first with -ts 0,1. The server goes on even if it is full."""
    holds_data = pool.bytes_of("weights", "projector", "draft")
    return pool.device is not None and plan.fully_offloaded and not holds_data


def _has_limit(pool: Pool, machine: Machine) -> bool:
    """True under --vram, --ram or another server's reservation, which hold for every line."""
    if pool.device:
        return pool.device.limited or pool.device.reserved_bytes > 0
    return machine.ram_given or machine.reserved_bytes > 0
