"""Solves -ngl, --device, --tensor-split and the overrides together, for one candidate.

The goal is the fastest placement that fits every device. It keeps to the user's -ngl, --device and
--tensor-split, and it moves as little as it can to RAM, in this order: nothing, experts, dense FFN
tensors, and then entire layers. The first of those steps that fits is searched for its best split.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf

from llamafit.hardware.machine import Device
from llamafit.llamacpp.backends import HOST
from llamafit.memory.account import MemoryAccount
from llamafit.memory.placement import (
    DeviceRole,
    Placement,
    bytes_at,
    offloaded_range,
    ram_weight_bytes,
    without_gpus,
)
from llamafit.planner.layer_split import (
    Evaluation,
    LayerSplitSearch,
    MayMove,
    kept_devices,
    split_boundaries,
)
from llamafit.planner.pipeline import balanced_pipeline
from llamafit.planner.tensor_split import place_by_shares
from llamafit.units import GIB

_SHARED_MODES = ("row", "tensor")  # every device has a share of each layer


def placements(evaluation: Evaluation) -> Iterator[Placement]:
    """The placements that fit the devices and could have the best score.

    A slow card can cost more than weights in RAM, so the slowest are left out in turn."""
    inputs, candidate, account, timer = evaluation
    settings = inputs.settings
    may_move_weights = candidate.search_limits.may_move_weights
    full_offload = candidate.leaves_room or settings.gpu_only or not may_move_weights
    devices: Sequence[Device] = inputs.machine.devices
    kept = kept_devices(evaluation, devices)
    last_seconds, is_on_gpus = inf, False
    while devices and (found := _placements_on(evaluation, devices, full_offload)):
        yield from found
        is_on_gpus = is_on_gpus or not ram_weight_bytes(account.config, found[0])
        fastest = min(found, key=lambda placement: timer.estimate(placement).turn_seconds)
        if (seconds := timer.estimate(fastest).turn_seconds) > last_seconds:
            break
        last_seconds, devices = seconds, _faster_devices(evaluation, fastest, devices, kept)
    # A CPU's speed is assumed, so it is never preferred to GPUs that hold the whole model.
    needs_gpus = full_offload or kept or settings.gpu_layers is not None or is_on_gpus
    if not inputs.machine.devices or not needs_gpus:
        yield without_gpus(account.config)


def _faster_devices(
    evaluation: Evaluation, placement: Placement, devices: Sequence[Device], kept: set[str]
) -> list[Device]:
    """The devices that are faster than the placement's slowest optional one."""
    if len(placement.devices) < 2:
        return []
    timer, layer_count = evaluation.timer, evaluation.inputs.model.layer_count
    seconds = {
        d.name: timer.device_seconds(d, 0, layer_count, 0, 0, placement.main_gpu) for d in devices
    }
    slowest = max((seconds[d.name] for d in placement.devices if d.name not in kept), default=0)
    if slowest <= min(seconds.values()):
        return []
    return [device for device in devices if seconds[device.name] < slowest or device.name in kept]


def _placements_on(
    evaluation: Evaluation, devices: Sequence[Device], full_offload: bool
) -> list[Placement]:
    fastest = _place(evaluation, devices, full_offload)
    if not fastest:
        return []
    reordered = _best_link_first(evaluation, devices, fastest)
    found = (
        balanced_pipeline(evaluation, devices, fastest),  # first, since it needs no flag
        fastest,
        _place(evaluation, reordered, full_offload) if reordered else None,
    )
    return [placement for placement in found if placement]


def _best_link_first(
    evaluation: Evaluation, devices: Sequence[Device], placement: Placement
) -> list[Device] | None:
    """The first card does every upload, so its link sets the speed of prompts."""
    config, settings = evaluation.account.config, evaluation.inputs.settings
    if settings.devices or settings.tensor_split or settings.split_mode != "layer":
        return None
    # Newer builds put the projector on whichever card is named first.
    if config.projector and config.projector.place != HOST:
        return None
    main_gpu = placement.main_gpu
    if not main_gpu or not main_gpu.link_gbps or not ram_weight_bytes(config, placement):
        return None
    local = [device for device in devices if not device.traits.is_remote]
    best = max(local, key=lambda device: device.link_gbps or 0)
    if (best.link_gbps or 0) <= main_gpu.link_gbps:
        return None
    return sorted(devices, key=lambda device: (not device.traits.is_remote, device is not best))


def _place(
    evaluation: Evaluation, devices: Sequence[Device], full_offload: bool
) -> Placement | None:
    """The fastest placement that fits the devices. `full_offload`: move no weights to RAM."""
    config, settings = evaluation.account.config, evaluation.inputs.settings
    if settings.gpu_layers == 0 and (helping := _gpu_for_prompts_only(evaluation, devices)):
        return helping
    if config.split_mode in _SHARED_MODES and settings.gpu_layers != 0:
        return place_by_shares(evaluation, devices, full_offload)

    def search(gpu_layers: int | None, may_move: MayMove) -> LayerSplitSearch:
        return LayerSplitSearch(evaluation, devices, *offloaded_range(config, gpu_layers), may_move)

    # Step 1: every layer that was asked for, with more and more of their tensors in RAM.
    steps = [MayMove.NOTHING]
    if config.layout.experts and not full_offload:
        steps.append(MayMove.EXPERTS)
    if config.layout.dense and not full_offload:
        steps.append(MayMove.DENSE)
    for may_move in steps:
        if (found := search(settings.gpu_layers, may_move)).any_split():
            return found.fastest()
    if full_offload or settings.gpu_layers:
        return None

    # Step 2: as many layers as fit.
    counts = range(config.layer_count - 1, -1, -1) if settings.gpu_layers is None else ()
    index = bisect_left(counts, True, key=lambda count: bool(search(count, steps[-1]).any_split()))
    if index < len(counts):
        return search(counts[index], steps[-1]).fastest()
    return None if kept_devices(evaluation, devices) else without_gpus(config)


def _gpu_for_prompts_only(evaluation: Evaluation, devices: Sequence[Device]) -> Placement | None:
    """A card with no layers still speeds up long prompts, if it has room for the buffers."""
    account, main_gpu = evaluation.account, devices[0]
    if kept_devices(evaluation, devices) or not account.config.settings.op_offload:
        return None
    placement = Placement((main_gpu,), (0,), account.config.layer_count)
    taken = bytes_at(account.usage(placement), main_gpu.name)
    return placement if taken + main_gpu.margin_bytes <= main_gpu.free_bytes else None


def overfull(evaluation: Evaluation) -> Placement:
    """A placement that shows how much memory is lacking, for when nothing fits."""
    config, settings = evaluation.account.config, evaluation.inputs.settings
    devices = config.machine.devices
    if (
        settings.devices is None and not settings.tensor_split
    ):  # a full card would only add its overhead
        devices = tuple(device for device in devices if device.can_open) or devices
    if not devices:
        return without_gpus(config)
    gpu_layers = settings.gpu_layers
    full_offload = settings.gpu_only or not evaluation.candidate.search_limits.may_move_weights
    if gpu_layers is None and not full_offload:
        gpu_layers = 0
    first, end = offloaded_range(config, gpu_layers)
    shares = settings.tensor_split or [max(device.free_bytes, 1) for device in devices]
    counts = tuple(b - a for a, b in pairwise(split_boundaries(shares, len(devices), first, end)))
    movable = () if full_offload else config.layout.experts + config.layout.dense
    placement = Placement(
        devices, counts, first, tuple(t for t in movable if first <= t.layer < end)
    )
    if config.split_mode in _SHARED_MODES and first < end:
        return placement._replace(
            shares=tuple(settings.tensor_split or (max(s // GIB, 1) for s in shares))
        )
    return placement


def has_room_for_a_layer(account: MemoryAccount, placement: Placement, device: Device) -> bool:
    """True if a device that this placement leaves out could hold its buffers and one block."""
    order = account.config.machine.devices
    is_main = not placement.main_gpu or order.index(device) < order.index(placement.main_gpu)
    overhead = account.overhead(device, DeviceRole(main_gpu=is_main)).total()
    block_sizes = [b - a for a, b in pairwise(account.device_before[:-1])]
    for tensor in placement.moved:
        if tensor.layer < len(block_sizes):
            block_sizes[tensor.layer] -= tensor.size_bytes
    smallest = min((size for size in block_sizes if size > 0), default=0)
    return overhead + smallest + device.margin_bytes <= device.free_bytes
