"""A plan's decisions as flags: only what the user left open, and only what the build has."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from llamafit.memory.account import draft_devices, may_repack, metal_needs_copy
from llamafit.model.types import is_quantized
from llamafit.planner.evaluate import can_pipeline
from llamafit.planner.plan import Plan
from llamafit.planner.policy import lowered_ubatch
from llamafit.server import flags
from llamafit.server.arguments import Argument

NO_PIPELINE = "^no-pipeline$=CPU"  # matches no tensor, and any override turns the pipeline off

_Words = tuple[object, ...]


def choices(plan: Plan) -> list[Argument]:
    found = []
    for part in (_placement, _cache, _host, _addons):
        for name, *values in part(plan):
            flag = flags.BY_NAME[str(name)]
            names = (str(name), *(flag.off_names if name in flag.off_names else flag.names))
            if known := next(filter(plan.setup.dialect.has, names), None):
                found.append(Argument((known, *map(str, values)), flag))
    return found


def _placement(plan: Plan) -> Iterator[_Words]:
    setup, placement = plan.setup, plan.placement
    request, listed = setup.request, setup.machine.listed
    if not listed:
        return
    if request.gpu_layers is None:
        yield "-ngl", plan.gpu_units
    names = tuple(device.name for device in placement.devices)
    if request.devices is None and request.split_mode != "none" and names != listed:
        yield "--device", ",".join(names) or "none"
    if not request.split and len(names) > 1 and plan.gpu_units:
        yield "--tensor-split", ",".join(map(str, placement.counts))
    if placement.moved:
        yield _short_override(plan) or ("-ot", _override_rules(plan))
    elif can_pipeline(setup, placement) and not placement.pipelined:
        yield "-ot", NO_PIPELINE


def _short_override(plan: Plan) -> _Words | None:
    """The flag that moves exactly the plan's tensors, if there is one."""
    setup, moved = plan.setup, set(plan.placement.moved)
    # Which builds' --cpu-moe covers merged gate and up tensors is not in their help.
    merged = any("gate_up" in piece.stem for piece in moved) and not setup.dialect.late
    if setup.request.overrides or merged:
        return None
    on_devices = range(plan.placement.first, plan.placement.end)
    pieces = [p for p in setup.layout.experts + setup.layout.dense if p.unit in on_devices]
    count = str(max(piece.unit for piece in moved) + 1)
    for name, *values in (("--cpu-moe",), ("--n-cpu-moe", count), ("--n-cpu-ffn", count)):
        flag = flags.BY_NAME[name]
        rule = re.compile((flag.read(count) if flag.read else flag.on)[0].pattern)
        matched = {p for p in pieces if rule.search(f"blk.{p.unit}.{p.stem}.weight")}
        if matched == moved and setup.dialect.has(name):
            return name, *values
    return None


def _override_rules(plan: Plan) -> str:
    """One rule for all the blocks that lose the same tensors."""
    stems: dict[int, list[str]] = defaultdict(list)
    for piece in sorted(plan.placement.moved):
        stems[piece.unit].append(piece.stem.removeprefix("ffn_"))
    units: dict[str, list[int]] = defaultdict(list)
    for unit, names in stems.items():
        units["|".join(names)].append(unit)
    return ",".join(rf"^blk\.({_any_of(u)})\.ffn_({names})\.=CPU" for names, u in units.items())


def _any_of(numbers: list[int]) -> str:
    """A pattern such as [0-9]|1[0-4]|17 for these ascending numbers."""
    parts = []
    for (tens, _), run in groupby(enumerate(numbers), lambda n: (n[1] // 10, n[1] - n[0])):
        first, *rest = (number for _, number in run)
        parts.append(f"{tens or ''}[{first % 10}-{rest[-1] % 10}]" if rest else str(first))
    return "|".join(parts)


def _cache(plan: Plan) -> Iterator[_Words]:
    setup, settings = plan.setup, plan.settings
    request = setup.request
    if request.context is None:
        yield "-c", settings.context
    if request.type_k is None:
        yield "-ctk", settings.type_k
    if request.type_v is None:
        yield "-ctv", settings.type_v
    if request.slots is None:
        yield "-np", settings.slots
    if settings.unified and not request.unified:
        yield ("-kvu",)
    if lowered_ubatch(plan):
        yield "-ub", settings.ubatch
    if request.flash is None:
        is_switch = setup.dialect.arities.get("-fa") == 0
        if settings.flash and _must_force_flash(plan):
            yield ("-fa",) if is_switch else ("-fa", "on")
        elif not settings.flash and not is_switch:
            yield "-fa", "off"


def _must_force_flash(plan: Plan) -> bool:
    """`auto` gives up when a block on the host has its attention sinks copied to a GPU."""
    on_host = bool(plan.placement.devices) and plan.placement.first > 0
    sinks = on_host and any("attn_sinks" in tensor.name for tensor in plan.setup.model.tensors)
    return sinks or is_quantized(plan.setup.request.type_v or "f16")


def _host(plan: Plan) -> Iterator[_Words]:
    setup, request = plan.setup, plan.setup.request
    if request.cache_ram_mib is None:
        yield "--cache-ram", plan.limits.cache_ram_mib
    if request.checkpoints is None:
        yield "--ctx-checkpoints", plan.limits.checkpoints
    if plan.settings.paging and request.repack is None and may_repack(setup, plan.placement):
        yield ("--no-repack",)
    if request.mmap is None and metal_needs_copy(setup, plan.placement):
        yield ("--no-mmap",)
    yield "--fit", "off"


def _addons(plan: Plan) -> Iterator[_Words]:
    setup = plan.setup
    request, listed = setup.request, setup.machine.listed
    if not listed:
        return
    if plan.settings.projector_on_host and request.projector_offload is None:
        yield ("--no-mmproj-offload",)
    if setup.draft:
        names = tuple(device.name for device in draft_devices(setup))
        if request.draft_devices is None and request.split_mode != "none" and names != listed:
            yield "--device-draft", ",".join(names) or "none"
        if request.draft_gpu_layers is None:
            yield "-ngld", 999
