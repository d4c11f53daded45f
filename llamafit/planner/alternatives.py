"""What else could be asked for: changes that would fit, and a grid of contexts and cache types."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from llamafit.memory.setup import Setup
from llamafit.planner import policy
from llamafit.planner.plan import Plan
from llamafit.request import Request
from llamafit.units import GIB, round_up

_MOST_WAYS_OUT = 4
_GRID_ROWS = 6

# Pins that may be what stands in the way, each with the words for dropping it.
_DROPPABLE = {
    ("gpu_only",): "Let part of the model run on the CPU",
    ("gpu_layers",): "Let llamafit choose the layers",
    ("split",): "Let llamafit split the model",
    ("devices",): "Use every device",
    ("overrides",): "Let llamafit choose the tensors to move",
    ("cache_ram_mib", "checkpoints"): "Let llamafit size the host's caches",
    ("slots",): "Let llamafit choose the slots",
    ("type_k", "type_v"): "Let llamafit choose the cache type",
    ("flash",): "Use flash attention",
    ("ubatch",): "Use a smaller micro-batch",
    ("swa_full",): "Keep only the sliding window",
    ("least_context",): "Allow a shorter context",
    ("draft", "draft_repo", "speculation"): "Do without drafting",
}


class WayOut(NamedTuple):
    why: str
    changes: dict[str, Any]  # Request fields, and `ram_gib`; None drops what the user gave
    plan: Plan


def _with(setup: Setup, changes: dict[str, Any]) -> Plan | None:
    unset = Request()
    values = {
        key: getattr(unset, key) if value is None else value for key, value in changes.items()
    }
    changed = replace(setup, request=replace(setup.request, **values))
    if "draft" in changes:
        changed = replace(changed, draft=None)
    return policy.solve_fitting(changed)


def ways_out(plan: Plan) -> list[WayOut]:
    """The nearest requests that fit, each of them solved."""
    found = []
    for why, changes in _changes(plan.setup):
        if fitting := _with(plan.setup, changes):
            found.append(WayOut(why, changes, fitting))
    if not found:
        everything: dict[str, Any] = dict.fromkeys(key for keys in _DROPPABLE for key in keys)
        if fitting := _with(plan.setup, changes := everything | {"context": None}):
            found.append(WayOut("Leave every choice to llamafit", changes, fitting))
    return [*found, *_more_ram(plan)][:_MOST_WAYS_OUT]


def _changes(setup: Setup) -> Iterator[tuple[str, dict[str, Any]]]:
    request, unset = setup.request, Request()
    if context := policy.pinned_context(setup):
        shorter = range(policy.CONTEXT_STEP, context, policy.CONTEXT_STEP)
        if plan := policy.largest(shorter, lambda c: _with(setup, {"context": c})):
            yield "A shorter context", {"context": plan.settings.context}
    for keys, why in _DROPPABLE.items():
        if any(getattr(request, key) != getattr(unset, key) for key in keys):
            yield why, dict.fromkeys(keys)
    if policy.can_quantize(setup) and request.type_k != "q4_0":
        yield "A q4_0 cache, at a cost in quality", {"type_k": "q4_0", "type_v": "q4_0"}


def _more_ram(plan: Plan) -> Iterator[WayOut]:
    machine = plan.setup.machine
    if machine.ram_given and plan.shortfalls == [plan.host]:
        ram_bytes = round_up(machine.ram_bytes + plan.host.short_bytes, GIB)
        larger = replace(plan.setup, machine=replace(machine, ram_bytes=ram_bytes))
        why = "More RAM" if ram_bytes <= machine.ram_total_bytes else "A machine with more RAM"
        if fitting := policy.solve_fitting(larger):
            yield WayOut(why, {"ram_gib": ram_bytes // GIB}, fitting)


Grid = dict[int, dict[str, Plan | None]]


def grid(plan: Plan) -> Grid:
    """The plan for each context and cache type, with the user's other pins as they are."""
    setup = plan.setup
    top = policy.largest_context(setup)
    usual = [context for context in (4096 << step for step in range(19)) if context < top]
    nearest = sorted(usual, key=lambda c: max(c / plan.settings.context, plan.settings.context / c))
    contexts = sorted({*nearest[: _GRID_ROWS - 1], top, plan.settings.context})
    types = ("f16", "q8_0", "q4_0") if policy.can_quantize(setup) else ("f16",)
    chosen = plan.settings.context, plan.settings.type_k, plan.settings.type_v

    def cell(context: int, kind: str) -> Plan | None:
        if (context, kind, kind) == chosen:
            return plan if plan.fits else None
        return _with(setup, {"context": context, "type_k": kind, "type_v": kind})

    return {context: {kind: cell(context, kind) for kind in types} for context in contexts}
