"""The memory of the expert cache, which --moe-cache-mib puts on the GPUs (llama-moe-cache.cpp).

It caches the layers that run on a GPU and have all their experts in RAM. The GPUs that have such
layers divide its size by --tensor-split, and none takes more than its experts need.
"""

from collections import Counter
from functools import lru_cache

from llamafit.memory.configuration import Configuration
from llamafit.memory.placement import Placement, Usage
from llamafit.memory.weights import WeightLayout, is_expert, layer_and_stem
from llamafit.model.shape import Model
from llamafit.units import MIB


def usage(config: Configuration, placement: Placement) -> Usage:
    if not config.settings.moe_cache_mib:
        return Usage()
    cached = cached_expert_bytes(config, placement)
    names = (device.name for device in placement.devices)
    split = dict(zip(names, config.settings.tensor_split or placement.counts, strict=False))
    total = sum(split.get(name, 0) for name in cached) or 1
    sizes = Usage()
    for name, expert_bytes in cached.items():
        size = int(config.settings.moe_cache_mib * MIB * split.get(name, 0) / total)
        sizes[name, "expert_cache"] = min(size, _largest_cache_bytes(config, expert_bytes))
    return sizes


def cached_expert_bytes(config: Configuration, placement: Placement) -> dict[str, int]:
    """For each GPU that has a cache, the size of the experts in RAM that it serves."""
    on_gpus = {tensor.layer for tensor in set(config.layout.experts) - set(placement.moved)}
    sizes: Counter[str] = Counter()
    for device, start, end in placement.ranges():
        for layer, size in _expert_bytes_by_layer(config.model).items():
            if start <= layer < end and layer not in on_gpus and _is_loaded(config, layer):
                sizes[device.name] += size
    return sizes


def upper_bound_bytes(
    config: Configuration, layers: range, offloaded: range, may_move_experts: bool
) -> int:
    """The most that a GPU with these of the offloaded layers can need, whatever the others hold."""
    size = config.settings.moe_cache_mib * MIB
    by_layer, on_gpus = _expert_bytes_by_layer(config.model), _layers_with_experts(config.layout)
    in_ram = [layer for layer in by_layer if may_move_experts or layer not in on_gpus]
    expert_bytes = sum(by_layer[layer] for layer in in_ram if layer in layers)
    if expert_bytes and not on_gpus:  # every GPU that has experts takes its part
        count = len([layer for layer in by_layer if layer in offloaded])
        size = min(size * (len(layers) + 1) // count, size)  # a given split is rounded to layers
    return min(size, _largest_cache_bytes(config, expert_bytes))


def _largest_cache_bytes(config: Configuration, expert_bytes: int) -> int:
    """Room for all these experts, and one spare expert for each layer at most."""
    return expert_bytes + expert_bytes // max(config.model.experts, 1)


def _is_loaded(config: Configuration, layer: int) -> bool:
    return config.loads_nextn or not config.model.blocks[layer].nextn


@lru_cache(maxsize=16)
def _layers_with_experts(layout: WeightLayout) -> frozenset[int]:
    """The layers that have experts which no override of the user's has placed."""
    return frozenset(tensor.layer for tensor in layout.experts)


@lru_cache(maxsize=4)
def _expert_bytes_by_layer(model: Model) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for tensor in model.tensors:
        layer, stem = layer_and_stem(model, tensor)
        if is_expert(stem) and layer < len(model.blocks):
            sizes[layer] += tensor.size_bytes
    return sizes
