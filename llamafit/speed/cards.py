"""How several GPUs share one pass: one after the other, as a pipeline, or all at once."""

from collections.abc import Sequence

from llamafit.hardware.machine import Device
from llamafit.memory.configuration import Configuration
from llamafit.model.shape import Model
from llamafit.speed.passes import Pass
from llamafit.speed.prices import Prices
from llamafit.speed.processors import link_byte_seconds
from llamafit.speed.workload import Parts

# Assumed. The published runs are too few to tell these from the other constants.
_CARD_VISIT_SECONDS = 0.0001
_NETWORK_VISIT_SECONDS = 0.002
_NETWORK_BYTES_PER_SECOND = 110e6  # gigabit Ethernet

# How often the cards meet in a block: after attention and the FFN, or after every matrix.
_EXCHANGES_PER_BLOCK = {"tensor": 2, "row": 7}
_FLOAT_BYTES = 4

Holding = tuple[Device, Parts]  # a device, and the shares of the model in its layers


def visit_seconds(device: Device, model: Model, batch: Pass) -> float:
    """Bringing a pass to a device, whatever it does there."""
    if not device.traits.is_remote:
        return _CARD_VISIT_SECONDS
    there_and_back = 2 * batch.tokens * model.width * _FLOAT_BYTES
    return _NETWORK_VISIT_SECONDS + there_and_back / _NETWORK_BYTES_PER_SECOND


def seconds_together(
    config: Configuration, prices: Prices, held: Sequence[Holding], pipelined: bool
) -> float:
    if len(held) > 1 and config.split_mode in _EXCHANGES_PER_BLOCK:
        return _all_at_once(config, prices, held)
    stages = [
        prices.on_device(device).of(shares) + visit_seconds(device, config.model, prices.batch)
        for device, shares in held
    ]
    return pipeline_seconds(config, prices, stages) if pipelined and stages else sum(stages)


def pipeline_seconds(config: Configuration, prices: Prices, stages: Sequence[float]) -> float:
    """While one card works on a micro-batch the others can take the next, up to the batch's end."""
    in_flight = max(min(prices.batch.queued, config.batch / prices.batch.tokens), 1)
    ideal_saving = (sum(stages) - max(stages)) * (1 - 1 / in_flight)
    return sum(stages) - ideal_saving * prices.conditions.constants.pipeline_overlap


def _all_at_once(config: Configuration, prices: Prices, held: Sequence[Holding]) -> float:
    """Each card has a slice of every matrix, as large as its share of the layers."""
    constants, count = prices.conditions.constants, len(held)
    whole = Parts.total([shares for _, shares in held])
    slowest = in_turn = 0.0
    for device, shares in held:
        price = prices.on_device(device)
        sliced = whole.times(shares.blocks / whole.blocks if whole.blocks else 1 / count)
        sliced = sliced._replace(blocks=whole.blocks)  # each starts every kernel
        if config.split_mode == "row":  # only the matrices are sliced; caches stay with layers
            sliced = sliced._replace(full_attention=0, window_attention=0, recurrence=0)
            in_turn += price.of(shares._replace(blocks=0, dense=0, experts=0, output=0))
        slowest = max(slowest, price.of(sliced))

    # A ring of cards passes each result round twice, less the part that stays.
    result_bytes = prices.batch.tokens * config.model.width * _FLOAT_BYTES
    byte_seconds = max(link_byte_seconds(device) for device, _ in held)
    transfer = result_bytes * 2 * (count - 1) / count * byte_seconds / constants.exchange_link_share
    exchanges = _EXCHANGES_PER_BLOCK[config.split_mode] * whole.blocks * prices.work.blocks
    return slowest + in_turn + exchanges * (constants.exchange_seconds + transfer)
