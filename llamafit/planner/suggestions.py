"""When nothing fits: the smallest changes to the user's settings that would fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from llamafit.planner import choices
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.search import best_plan
from llamafit.units import GIB, round_up

_MOST_WAYS_OUT = 4

# Pins that may be what stands in the way, each with the words for dropping it.
_DROPPABLE = {
    ("placement.gpu_only",): "Let part of the model run on the CPU",
    ("placement.gpu_layers",): "Let llamafit choose the layers",
    ("placement.split",): "Let llamafit split the model",
    ("placement.devices",): "Use every device",
    ("placement.overrides",): "Let llamafit choose the tensors to move",
    ("host_caches.cache_ram_mib", "host_caches.checkpoints"): "Let llamafit size the caches in RAM",
    ("cache.slots",): "Let llamafit choose the slots",
    ("cache.type_k", "cache.type_v"): "Let llamafit choose the cache type",
    ("cache.flash",): "Use flash attention",
    ("batch.ubatch",): "Use a smaller micro-batch",
    ("cache.swa_full",): "Keep only the sliding window",
    ("cache.least_context",): "Allow a shorter context",
    ("draft.path", "draft.repo", "draft.kinds"): "Do without drafting",
}


class WayOut(NamedTuple):
    why: str
    changes: dict[str, Any]  # settings of the Request; None drops what the user gave
    plan: Plan
    options: tuple[tuple[str, str], ...] = ()  # llamafit's own, each with its new text


def best_plan_with(inputs: PlanInputs, changes: dict[str, Any]) -> Plan | None:
    return best_plan(inputs.change_settings(changes))


def _largest(values: range, plan_for: Callable[[int], Plan | None]) -> Plan | None:
    """The plan of the largest of these values that has one."""
    if not values or not plan_for(values[0]):
        return None
    first_without = bisect_left(values, True, lo=1, key=lambda value: plan_for(value) is None)
    return plan_for(values[first_without - 1])


def ways_out(plan: Plan) -> list[WayOut]:
    """The nearest requests that fit, each of them solved."""
    found = list(_less_for_users(plan.inputs))
    for why, changes in _changes(plan.inputs):
        if fitting := best_plan_with(plan.inputs, changes):
            found.append(WayOut(why, changes, fitting))
    if not found:
        everything: dict[str, Any] = dict.fromkeys(key for keys in _DROPPABLE for key in keys)
        if fitting := best_plan_with(plan.inputs, changes := everything | {"cache.context": None}):
            found.append(WayOut("Leave every choice to llamafit", changes, fitting))
    return [*found, *_more_ram(plan)][:_MOST_WAYS_OUT]


def _changes(inputs: PlanInputs) -> Iterator[tuple[str, dict[str, Any]]]:
    request = inputs.request
    context = choices.given_context(inputs)
    if context and not (inputs.users and inputs.users.context):
        shorter = range(choices.CONTEXT_STEP, context, choices.CONTEXT_STEP)
        if plan := _largest(shorter, lambda c: best_plan_with(inputs, {"cache.context": c})):
            yield "A shorter context", {"cache.context": plan.candidate.context}
    for keys, why in _DROPPABLE.items():
        if any(map(request.is_given, keys)):
            yield why, dict.fromkeys(keys)
    if choices.can_quantize(inputs) and request.cache.type_k != "q4_0":
        yield "A q4_0 cache, at a cost in quality", {"cache.type_k": "q4_0", "cache.type_v": "q4_0"}


def _less_for_users(inputs: PlanInputs) -> Iterator[WayOut]:
    users = inputs.users
    if not users:
        return

    def plan_for(**changes: int) -> Plan | None:
        return best_plan(replace(inputs, users=users._replace(**changes)))

    longest = users.context or choices.SHORTEST_USER_CONTEXT
    shorter = range(choices.CONTEXT_STEP, longest, choices.CONTEXT_STEP)
    fewer = range(1, users.conversations)
    for why, plan in (
        ("A shorter context for each", _largest(shorter, lambda tokens: plan_for(context=tokens))),
        ("Fewer users", _largest(fewer, lambda count: plan_for(conversations=count))),
    ):
        if plan and (fitting := plan.inputs.users):
            text = ":".join(str(part) for part in fitting if part)
            yield WayOut(why, {}, plan, (("--users", text),))


def _more_ram(plan: Plan) -> Iterator[WayOut]:
    machine = plan.inputs.machine
    if machine.ram_given and plan.shortfalls == [plan.host]:
        ram_bytes = round_up(machine.ram_bytes + plan.host.short_bytes, GIB)
        larger = replace(plan.inputs, machine=replace(machine, ram_bytes=ram_bytes))
        why = "More RAM" if ram_bytes <= machine.ram_total_bytes else "A machine with more RAM"
        if fitting := best_plan(larger):
            yield WayOut(why, {}, fitting, (("--ram", f"{ram_bytes // GIB}G"),))
