"""The time of one pass on several GPUs: in sequence, as a pipeline, or in parallel."""

from collections.abc import Sequence

from llamafit.hardware.machine import Device
from llamafit.memory.configuration import Configuration
from llamafit.model.shape import Model
from llamafit.speed.pass_times import PassTimes
from llamafit.speed.passes import Pass
from llamafit.speed.processors import link_byte_seconds
from llamafit.speed.workload import Parts

# Assumed: there are too few published runs to fit these separately from the other constants.
_CARD_DISPATCH_SECONDS = 0.0001
_NETWORK_DISPATCH_SECONDS = 0.002
_NETWORK_BYTES_PER_SECOND = 110e6  # gigabit Ethernet

# Cards exchange results after attention and the FFN (-sm tensor), or after every matrix (-sm row).
_EXCHANGES_PER_BLOCK = {"tensor": 2, "row": 7}
_FLOAT_BYTES = 4

DeviceShares = tuple[Device, Parts]  # a device, and the shares of the model that its layers hold


def dispatch_seconds(device: Device, model: Model, batch: Pass) -> float:
    """The fixed time to hand a pass to a device, regardless of the work done there."""
    if not device.traits.is_remote:
        return _CARD_DISPATCH_SECONDS
    round_trip_bytes = 2 * batch.tokens * model.width * _FLOAT_BYTES
    return _NETWORK_DISPATCH_SECONDS + round_trip_bytes / _NETWORK_BYTES_PER_SECOND


def multi_gpu_seconds(
    config: Configuration,
    pass_times: PassTimes,
    device_shares: Sequence[DeviceShares],
    pipelined: bool,
) -> float:
    """The time of one pass over all these devices, in the configuration's split mode."""
    if len(device_shares) > 1 and config.split_mode in _EXCHANGES_PER_BLOCK:
        return _parallel_seconds(config, pass_times, device_shares)
    stages = [
        pass_times.on_device(device).of(shares)
        + dispatch_seconds(device, config.model, pass_times.batch)
        for device, shares in device_shares
    ]
    return pipeline_seconds(config, pass_times, stages) if pipelined and stages else sum(stages)


def pipeline_seconds(
    config: Configuration, pass_times: PassTimes, stages: Sequence[float]
) -> float:
    """The time per micro-batch in a pipeline. Cards overlap the micro-batches of one batch."""
    in_flight = max(min(pass_times.batch.queued, config.batch / pass_times.batch.tokens), 1)
    ideal_saving = (sum(stages) - max(stages)) * (1 - 1 / in_flight)
    return sum(stages) - ideal_saving * pass_times.conditions.constants.pipeline_overlap


def _parallel_seconds(
    config: Configuration, pass_times: PassTimes, device_shares: Sequence[DeviceShares]
) -> float:
    """The time with -sm row or tensor, where each card has its share of every matrix."""
    constants, count = pass_times.conditions.constants, len(device_shares)
    total = Parts.total([shares for _, shares in device_shares])
    slowest = sequential = 0.0
    for device, shares in device_shares:
        costs = pass_times.on_device(device)
        sliced = total.times(shares.blocks / total.blocks if total.blocks else 1 / count)
        sliced = sliced._replace(blocks=total.blocks)  # every card launches every kernel
        if config.split_mode == "row":  # only the matrices are sliced; caches stay with layers
            sliced = sliced._replace(full_attention=0, window_attention=0, recurrence=0)
            sequential += costs.of(shares._replace(blocks=0, dense=0, experts=0, output=0))
        slowest = max(slowest, costs.of(sliced))

    # A ring all-reduce sends each result around twice, except for each card's own part.
    result_bytes = pass_times.batch.tokens * config.model.width * _FLOAT_BYTES
    byte_seconds = max(link_byte_seconds(device) for device, _ in device_shares)
    transfer = result_bytes * 2 * (count - 1) / count * byte_seconds / constants.exchange_link_share
    exchanges = _EXCHANGES_PER_BLOCK[config.split_mode] * total.blocks * pass_times.work.blocks
    return slowest + sequential + exchanges * (constants.exchange_seconds + transfer)
