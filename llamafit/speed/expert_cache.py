"""The time of the experts in RAM when --moe-cache-mib keeps the most used ones on a GPU."""

from math import exp, hypot

from llamafit.hardware.machine import Device
from llamafit.memory import expert_cache
from llamafit.memory.configuration import Configuration
from llamafit.memory.placement import Placement
from llamafit.speed.pass_times import PassTimes
from llamafit.speed.passes import weight_bytes

MOST_TOKENS = 32  # a larger micro-batch uploads its experts as it does without a cache
_CURVE_SHAPE = 0.7  # fitted by hand to the published hit rates of three models
_STALE_MISSES = 0.25  # more misses if the CPU computes them all, since those are not cached then


def saved_seconds(config: Configuration, pass_times: PassTimes, placement: Placement) -> float:
    """What the cache saves in one pass, against the CPU. Negative where misses cost too much."""
    if not config.settings.moe_cache_mib or pass_times.batch.tokens > MOST_TOKENS:
        return 0
    sizes, saved = expert_cache.usage(config, placement), 0.0
    expert_bytes = expert_cache.cached_expert_bytes(config, placement)
    for device in placement.devices:
        if cache_bytes := sizes[device.name, "expert_cache"]:
            cached_share = min(cache_bytes / expert_bytes[device.name], 1)
            with_cache = _seconds(config, pass_times, device, cached_share)
            share = min(expert_bytes[device.name] / pass_times.work.experts.size_bytes, 1)
            saved += share * (pass_times.moved_to_ram.experts - with_cache)
    return saved


def _seconds(
    config: Configuration, pass_times: PassTimes, device: Device, cached_share: float
) -> float:
    """The time of all the model's experts. The CPU computes some misses while the GPU works."""
    work, conditions = pass_times.work, pass_times.conditions
    constants, cpu_share = conditions.constants, config.settings.moe_cache_cpu_share
    tokens_held = cached_share / work.expert_share  # the cache's size, in experts of one token
    misses = exp(-((tokens_held / constants.cache_tokens) ** _CURVE_SHAPE))
    misses = min(misses * (1 - cached_share) ** 2 * (1 + _STALE_MISSES * cpu_share), 1)
    on_cpu = misses * cpu_share
    uploaded_bytes = (misses - on_cpu) * weight_bytes(work, pass_times.batch).experts
    gpu_seconds = (1 - on_cpu) * pass_times.on_device(device).experts
    gpu_seconds += uploaded_bytes * conditions.upload_byte_seconds
    # The CPU looks up which experts a block has picked, and is called again to compute its share.
    handovers = work.blocks * (2 if cpu_share else 1) * conditions.handover_seconds
    return handovers + hypot(gpu_seconds, on_cpu * pass_times.in_ram.experts)
