"""The planner's cost: the time of a reply, as bytes read over bandwidth."""

from functools import lru_cache
from itertools import accumulate

from llamafit.core.machine import HOST, Device, Machine
from llamafit.memory.configuration import Configuration
from llamafit.memory.placement import Placement
from llamafit.model.shape import Model
from llamafit.speed.turn import Speed, Turn

# Fitted to published speeds (docs/figures.md).
_BANDWIDTH_SHARE = 0.85
_BLOCK_LAUNCH_S = {"CUDA": 0.00006, "Vulkan": 0.0001, "ROCm": 0.00015, "Metal": 0.0002}
_OTHER_BLOCK_LAUNCH_S = 0.00015
_CARD_HANDOVER_S = 0.0001
_CPU_HANDOVER_S = 0.001  # waking the CPU's threads, and doing without whole-graph launches
_NETWORK_HANDOVER_S = 0.002


def device_gbps(machine: Machine, device: Device) -> float:
    assumed = machine.assumptions
    unknown_gbps = assumed.integrated_gbps if device.integrated else assumed.card_gbps
    return device.bandwidth_gbps or unknown_gbps


def host_gbps(machine: Machine) -> float:
    """A CPU reaches about half of what the GPU beside it gets from the same memory."""
    shared = (device_gbps(machine, d) / 2 for d in machine.devices if d.integrated)
    return min([machine.assumptions.ram_gbps, *shared])


class TurnTimer:
    def __init__(self, config: Configuration, turn: Turn) -> None:
        self.config, self.turn, self._weights = config, turn, config.layout.read_before
        self._host_byte_s = _byte_s(host_gbps(config.machine))
        self._cache = _cache_reads(config.model, min(turn.depth, config.cache.cells))
        self._host_cache = self._cache
        if config.machine.devices:
            # Attention that was pushed off a GPU is costed with the context full, where it hurts.
            self._host_cache = _cache_reads(config.model, config.cache.cells)

    def device_seconds(
        self,
        device: Device,
        start: int,
        end: int,
        moved_bytes: int,
        moved_read_bytes: float,
        lead: Device | None,
    ) -> float:
        """The turn's time in these layers, of which some tensors were moved to the host.

        A token reads `moved_read_bytes` of those; `lead` is the card that uploads them.
        """
        if start == end:
            return 0
        on_device = self._weights[end] - self._weights[start] - moved_read_bytes
        on_host = moved_read_bytes
        if self.config.cache.offload:
            on_device += self._cache[end] - self._cache[start]
        else:
            on_host += self._host_cache[end] - self._host_cache[start]
        fixed_s = (end - start) * _BLOCK_LAUNCH_S.get(device.backend, _OTHER_BLOCK_LAUNCH_S)
        fixed_s += _NETWORK_HANDOVER_S if device.traits.is_remote else _CARD_HANDOVER_S
        token_s = fixed_s + on_device * self._device_byte_s(device) + on_host * self._host_byte_s
        return token_s * self.turn.reply

    def estimate(self, placement: Placement, paged_share: float = 0) -> Speed:
        """`paged_share` of the host's experts is on disk when it is needed."""
        config, layout, reply = self.config, self.config.layout, self.turn.reply
        on_host = layout.placed_read.get(HOST, 0)
        for start, end in ((0, placement.first), (placement.end, config.layer_count)):
            on_host += self._weights[end] - self._weights[start]
            on_host += self._host_cache[end] - self._host_cache[start]
        token_s = on_host * self._host_byte_s
        for device, start, end in placement.ranges():
            moved = [tensor for tensor in placement.moved if start <= tensor.layer < end]
            size, read = sum(t.size_bytes for t in moved), sum(t.read_bytes for t in moved)
            token_s += self.device_seconds(device, start, end, size, read, placement.lead) / reply
            token_s += layout.placed_read.get(device.name, 0) * self._device_byte_s(device)
            on_host += read
        token_s += on_host * paged_share * _byte_s(config.machine.assumptions.disk_gbps)
        if on_host or not token_s:
            token_s += _CPU_HANDOVER_S
        used = [device for device, start, end in placement.ranges() if start < end]
        known = bool(used) and all(device.bandwidth_gbps for device in used)
        return Speed(0, 1 / token_s, token_s * reply, "catalogue" if known else "assumed")

    def _device_byte_s(self, device: Device) -> float:
        return _byte_s(device_gbps(self.config.machine, device))


@lru_cache(maxsize=64)
def _cache_reads(model: Model, tokens: int) -> list[int]:
    """Running sums, at f16 for every type: a smaller type spends the gain on unpacking."""
    reads = []
    for block in model.blocks:
        width = block.kv_heads * (block.head_k + (0 if model.latent else block.head_v))
        cells = min(tokens, model.window) if block.sliding else tokens
        reads.append(0 if block.nextn else 2 * width * cells + 2 * block.state_bytes)
    return list(accumulate([*reads, 0], initial=0))


def _byte_s(gbps: float) -> float:
    return 1 / (gbps * _BANDWIDTH_SHARE * 1e9)
