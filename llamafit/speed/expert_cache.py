"""The time of the experts in RAM when --moe-cache-mib keeps the most used ones on a GPU."""

from math import exp, hypot

from llamafit.hardware.machine import Device
from llamafit.memory import expert_cache
from llamafit.memory.configuration import Configuration
from llamafit.memory.placement import Placement
from llamafit.speed.pass_times import OFFLOAD_TOKENS, PassTimes
from llamafit.speed.passes import weight_bytes

_CURVE_SHAPE = 0.7  # fitted by hand to the published hit rates of three models
_STALE_MISSES = 0.25  # more misses if the CPU computes them all, since those are not cached then


def saved_seconds(config: Configuration, pass_times: PassTimes, placement: Placement) -> float:
    """What the cache saves in one pass. Negative where its misses cost more than the CPU would."""
    if not config.settings.moe_cache_mib:
        return 0
    sizes, saved = expert_cache.usage(config, placement), 0.0
    expert_bytes = expert_cache.cached_expert_bytes(config, placement)
    for device in placement.devices:
        if cache_bytes := sizes[device.name, "expert_cache"]:
            cached_share = min(cache_bytes / expert_bytes[device.name], 1)
            served_share = min(expert_bytes[device.name] / pass_times.work.experts.size_bytes, 1)
            saved += served_share * _saved_on_all(config, pass_times, device, cached_share)
    return saved


def _saved_on_all(
    config: Configuration, pass_times: PassTimes, device: Device, cached_share: float
) -> float:
    """The saving if this device's cache served all the model's experts."""
    work, batch, conditions = pass_times.work, pass_times.batch, pass_times.conditions
    upload_seconds = weight_bytes(work, batch).experts * conditions.upload_byte_seconds
    if batch.tokens >= OFFLOAD_TOKENS:  # a prompt only copies the experts that are in the cache
        return cached_share * upload_seconds if device is pass_times.offload_gpu else 0

    cpu_share = config.settings.moe_cache_cpu_share
    tokens_held = cached_share / work.expert_share  # the cache's size, in experts of one token
    misses = exp(-((tokens_held / conditions.constants.cache_tokens) ** _CURVE_SHAPE))
    misses = min(misses * (1 - cached_share) ** 2 * (1 + _STALE_MISSES * cpu_share), 1)
    on_cpu = misses * cpu_share
    gpu_seconds = (1 - on_cpu) * pass_times.on_device(device).experts
    gpu_seconds += (misses - on_cpu) * upload_seconds
    seconds = hypot(gpu_seconds, on_cpu * pass_times.in_ram.experts)  # the two work at once

    # The CPU looks up the experts of every block, and is called again if it has one to compute.
    is_called_again = 1 - (1 - on_cpu) ** (config.model.experts_used * batch.tokens)
    seconds += work.blocks * (1 + is_called_again) * conditions.handover_seconds
    return float(pass_times.moved_to_ram.experts - seconds)
