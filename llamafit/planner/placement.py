"""Solves -ngl, --tensor-split and the overrides together, for one candidate.

What may leave the GPUs is widened step by step, and the first step that fits is searched for its
fastest split.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from llamafit.core.machine import Device
from llamafit.core.units import GIB
from llamafit.memory.account import MemoryAccount
from llamafit.memory.placement import (
    DeviceRole,
    Placement,
    bytes_at,
    offloaded_range,
    without_gpus,
)
from llamafit.planner.slice_search import place_by_shares
from llamafit.planner.split_search import (
    Evaluation,
    LayerSplitSearch,
    Spill,
    kept_devices,
    split_boundaries,
)

_SHARED_MODES = ("row", "tensor")  # every device has a share of each layer


def place(evaluation: Evaluation, devices: Sequence[Device], whole: bool) -> Placement | None:
    """The fastest placement that fits the devices. `whole`: move nothing that is not pinned."""
    config, asked = evaluation.account.config, evaluation.inputs.request.placement
    if not devices:
        return None if asked.gpu_only else without_gpus(config)
    if asked.gpu_layers == 0 and (helping := _for_prompts_only(evaluation, devices)):
        return helping
    if config.split_mode in _SHARED_MODES and asked.gpu_layers != 0:
        return place_by_shares(evaluation, devices, whole)

    def search(gpu_layers: int | None, spill: Spill) -> LayerSplitSearch:
        return LayerSplitSearch(evaluation, devices, *offloaded_range(config, gpu_layers), spill)

    # Step 1: every layer that was asked for, with more and more of their tensors in RAM.
    spills = [Spill.NOTHING]
    if config.layout.experts and not whole:
        spills.append(Spill.EXPERTS)
    if config.layout.dense and not whole:
        spills.append(Spill.DENSE)
    for spill in spills:
        if (found := search(asked.gpu_layers, spill)).any_split():
            return found.fastest()
    if whole or asked.gpu_layers:
        return None

    # Step 2: as many layers as fit.
    counts = range(config.layer_count - 1, -1, -1) if asked.gpu_layers is None else ()
    index = bisect_left(counts, True, key=lambda count: bool(search(count, spills[-1]).any_split()))
    if index < len(counts):
        return search(counts[index], spills[-1]).fastest()
    return None if kept_devices(evaluation, devices) else without_gpus(config)


def _for_prompts_only(evaluation: Evaluation, devices: Sequence[Device]) -> Placement | None:
    """A card with no layers still speeds up long prompts, if it has room for the buffers."""
    account, lead = evaluation.account, devices[0]
    if kept_devices(evaluation, devices) or not account.config.host_weights.op_offload:
        return None
    placement = Placement((lead,), (0,), account.config.layer_count)
    taken = bytes_at(account.tally(placement), lead.name)
    return placement if taken + lead.margin_bytes <= lead.free_bytes else None


def overfull(evaluation: Evaluation) -> Placement:
    """When nothing fits, the placement that shows by how much."""
    config, asked = evaluation.account.config, evaluation.inputs.request.placement
    devices = config.machine.devices
    if asked.devices is None and not asked.split:  # a full card would only add its overhead
        devices = tuple(device for device in devices if device.can_open) or devices
    if not devices:
        return without_gpus(config)
    gpu_layers = asked.gpu_layers
    if gpu_layers is None and not asked.gpu_only:
        gpu_layers = 0
    first, end = offloaded_range(config, gpu_layers)
    shares = asked.split or [max(device.free_bytes, 1) for device in devices]
    counts = tuple(b - a for a, b in pairwise(split_boundaries(shares, len(devices), first, end)))
    movable = () if asked.gpu_only else config.layout.experts + config.layout.dense
    placement = Placement(
        devices, counts, first, tuple(t for t in movable if first <= t.layer < end)
    )
    if config.split_mode in _SHARED_MODES and first < end:
        return placement._replace(shares=tuple(asked.split or (max(s // GIB, 1) for s in shares)))
    return placement


def has_room_for_a_layer(account: MemoryAccount, placement: Placement, device: Device) -> bool:
    """Whether a device that this placement leaves out could hold its buffers and one block."""
    order = account.config.machine.devices
    leads = not placement.lead or order.index(device) < order.index(placement.lead)
    overhead = account.overhead(device, DeviceRole(lead=leads)).total()
    block_sizes = [b - a for a, b in pairwise(account.device_before[:-1])]
    for tensor in placement.moved:
        if tensor.layer < len(block_sizes):
            block_sizes[tensor.layer] -= tensor.size_bytes
    smallest = min((size for size in block_sizes if size > 0), default=0)
    return overhead + smallest + device.margin_bytes <= device.free_bytes
