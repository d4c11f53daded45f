"""The two choices that set the speed of prompts: the micro-batch, and pinning."""

from typing import Any

from llamafit.core.machine import HOST
from llamafit.memory.loading import is_mapped, may_pin_weights
from llamafit.planner import choices
from llamafit.planner.evaluate import complete, evaluate, evaluation_of
from llamafit.planner.inputs import resolve
from llamafit.planner.plan import Plan
from llamafit.speed.timer import TurnTimer

_UBATCH_WORTH_IT = 1.05  # how much faster a turn must be to leave the server's default
_LARGER_WORTH_IT = 1.01  # of two larger sizes, the smaller stays unless the other gains this
_FREED_SHARE = 0.25  # of the spill: with buffers smaller than this, shrinking them gains nothing
_SPARE_RAM_SHARE = 0.25  # of the available RAM, which pinning leaves beside the rest of the plan


def with_best_ubatch(plan: Plan, whole: bool) -> Plan:
    """The placement is solved again for each size that could be faster. `whole`: as `evaluate`."""
    stays_whole = whole or plan.is_all_in_one_place
    best = _best_larger(plan, stays_whole)
    if not stays_whole and _buffers_crowd_out_weights(plan):
        for ubatch in choices.smaller_ubatches(plan.inputs):
            other = _with_ubatch(plan, ubatch, whole=False)
            if other and other.cost * _UBATCH_WORTH_IT <= plan.cost and other.cost < best.cost:
                best = other
                if best.whole and choices.needs_whole_input(plan.inputs):
                    break  # a smaller one would refuse more inputs
    return best


def _best_larger(plan: Plan, whole: bool) -> Plan:
    found: list[Plan] = []
    to_beat_s = plan.speed.turn_seconds / _UBATCH_WORTH_IT
    for ubatch in reversed(choices.larger_ubatches(plan.inputs, plan.candidate, plan.turn)):
        # Its buffers can only push weights out, so the present placement bounds its time.
        if _seconds_with(plan, ubatch=ubatch) > to_beat_s:
            break  # and so would each smaller size be
        other = _with_ubatch(plan, ubatch, whole)
        if other and other.speed.turn_seconds <= to_beat_s:
            found.append(other)
            to_beat_s = min(to_beat_s, other.speed.turn_seconds * _LARGER_WORTH_IT)
    return found[-1] if found else plan


def _with_ubatch(plan: Plan, ubatch: int, whole: bool) -> Plan | None:
    other = evaluate(plan.inputs, plan.candidate._replace(ubatch=ubatch), whole)
    if not other or not other.fits:
        return None
    return other if other.cache_grade.essentials >= plan.cache_grade.essentials else None


def _buffers_crowd_out_weights(plan: Plan) -> bool:
    if plan.whole:
        return False
    if plan.gpu_layers < plan.config.layer_count:
        return True
    buffer_bytes = sum(pool.bytes_of("compute", "scratch") for pool in plan.device_pools)
    return buffer_bytes >= plan.spilled_bytes * _FREED_SHARE


def with_pinning(plan: Plan) -> Plan:
    """A card uploads pinned weights directly, and mapped ones through the driver's buffer.

    The gain is judged at the usual micro-batch. A larger one hides the uploads of a long prompt,
    but not those of the short ones that follow it in a conversation.
    """
    if not may_pin(plan):
        return plan
    ubatch = min(plan.candidate.ubatch, choices.first_ubatch(plan.inputs, plan.context))
    mapped_s = _seconds_with(plan, ubatch=ubatch)
    if _seconds_with(plan, ubatch=ubatch, pinned_weights=True) * choices.WORTH_IT > mapped_s:
        return plan
    evaluation = evaluation_of(plan.inputs, plan.candidate._replace(pinned_weights=True))
    pinned = complete(evaluation, plan.placement)
    return pinned if pinned.fits and _has_ram_to_spare(pinned) else plan


def _seconds_with(plan: Plan, **changes: Any) -> float:
    """The time of a turn with these changes to the candidate, if no weight had to move for them."""
    config = resolve(plan.inputs, plan.candidate._replace(**changes))
    return TurnTimer(config, plan.turn).estimate(plan.placement, plan.paged_share).turn_seconds


def may_pin(plan: Plan) -> bool:
    asked, lead = plan.inputs.request.host_weights, plan.placement.lead
    if asked.load_mode not in (None, "auto") or asked.mmap is not None or asked.mlock:
        return False  # the user has chosen
    if not lead or lead.integrated or not lead.traits.has_pinned_buffer or asked.no_host:
        return False
    if not plan.spilled_bytes or plan.config.paging or not is_mapped(plan.config, plan.placement):
        return False
    has_room = may_pin_weights(plan.config, plan.placement, plan.tally[HOST, "weights"])
    return has_room and plan.inputs.machine.can_pin_ram


def _has_ram_to_spare(plan: Plan) -> bool:
    """The system can never take pinned memory back, not even for a moment."""
    host = plan.host
    if not plan.inputs.machine.ram_given and host.is_nearly_full:
        return False
    needed_bytes = host.planned_bytes - host.bytes_of("checkpoints", "prompt_cache")
    return needed_bytes <= host.available_bytes * (1 - _SPARE_RAM_SHARE)
