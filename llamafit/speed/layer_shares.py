"""How a model's work is spread over its layers."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from llamafit.core.machine import HOST
from llamafit.memory.weights import WeightLayout
from llamafit.model.shape import Model
from llamafit.speed.constants import FITTED
from llamafit.speed.parts import Parts, share
from llamafit.speed.workload import attention_flops, workload_of


class Shares(NamedTuple):
    """Where a model's work lies."""

    before: list[Parts]  # running sums over the layers
    placed: Mapping[str, Parts]  # the weights that the user's overrides send to each place

    def between(self, start: int, end: int) -> Parts:
        return self.before[end].minus(self.before[start])


@lru_cache(maxsize=64)
def shares_of(model: Model, layout: WeightLayout) -> Shares:
    work = workload_of(model, FITTED)  # for its totals, which no constant changes
    running = [block for block in model.blocks if not block.nextn]
    layers = []
    for layer, block in enumerate(model.blocks):
        if block.nextn:
            layers.append(Parts())
            continue
        size_bytes = layout.size_before[layer + 1] - layout.size_before[layer]
        read_bytes = layout.read_before[layer + 1] - layout.read_before[layer]
        full, window = (attention_flops(model, block, windowed) for windowed in (False, True))
        layers.append(
            work.weight_shares(size_bytes, read_bytes)._replace(
                blocks=1 / len(running),
                full_attention=share(full, work.full_attention.flops),
                window_attention=share(window, work.window_attention.flops),
                recurrence=share(block.state_bytes, work.state_bytes),
            )
        )
    output_bytes = layout.read_before[-1] - layout.read_before[-2]
    layers.append(Parts(output=min(share(output_bytes, work.output.size_bytes), 1)))
    placed = {
        place: work.weight_shares(
            layout.overridden_bytes if place == HOST else layout.placed_bytes[place, "weights"],
            read_bytes,
        )
        for place, read_bytes in layout.placed_read.items()
    }
    return Shares(list(accumulate(layers, Parts.plus, initial=Parts())), placed)
