"""The planner's cost: the time of one token, as bytes read over bandwidth."""

from functools import lru_cache
from itertools import accumulate

from llamafit.machine.pools import HOST, Device, Machine
from llamafit.memory.setup import Placement, Settings, Setup
from llamafit.model.shape import Model

HOST_GBPS = 60.0  # two channels of DDR5. Only the firmware knows the real figure
DEPTH_TOKENS = 2048  # how full the context is taken to be
CARD_S = 0.0001  # passing a token from one card to the next

_UNKNOWN_GBPS = {False: 400.0, True: 200.0}  # a discrete card, a unified one
_DISK_GBPS = 2.0
_EFFICIENCY = 0.85
_HANDOFF_S = 0.001  # waking the CPU's threads, and doing without whole-graph launches
_NETWORK_S = 0.002
# Launching one block's kernels, fitted to published speeds (docs/figures.md).
_BLOCK_S = {"CUDA": 0.00006, "Vulkan": 0.0001, "ROCm": 0.00015, "Metal": 0.0002}


def device_gbps(device: Device) -> float:
    return device.bandwidth_gbps or _UNKNOWN_GBPS[device.unified]


def host_gbps(machine: Machine) -> float:
    """A CPU reaches about half of what the GPU beside it gets from the same memory."""
    return min([HOST_GBPS, *(device_gbps(d) / 2 for d in machine.devices if d.unified)])


def is_known(placement: Placement) -> bool:
    """Whether the estimate means tokens per second, and not only a ranking."""
    used = [device for device, start, end in placement.ranges() if start < end]
    return bool(used) and all(device.bandwidth_gbps for device in used)


@lru_cache(maxsize=64)
def _cache_reads(model: Model, tokens: int) -> list[int]:
    """Running sums, at f16 for every type: a smaller type spends the gain on unpacking."""
    reads = []
    for block in model.blocks:
        width = block.kv_heads * (block.head_k + (0 if model.latent else block.head_v))
        cells = min(tokens, model.window) if block.sliding else tokens
        reads.append(0 if block.nextn else 2 * width * cells + 2 * block.state_bytes)
    return list(accumulate([*reads, 0], initial=0))


class Clock:
    def __init__(self, setup: Setup, settings: Settings, depth: int = DEPTH_TOKENS) -> None:
        self.setup, self.weights = setup, setup.layout.read_before
        self.host_byte_s = _byte_s(host_gbps(setup.machine))
        self.cache = _cache_reads(setup.model, min(depth, settings.cells))
        # Attention that was pushed off a GPU is costed with the context full, where it hurts.
        self.host_cache = (
            _cache_reads(setup.model, settings.cells) if setup.machine.devices else self.cache
        )

    def device_s(self, device: Device, start: int, end: int, moved_read_bytes: float) -> float:
        """These units on this device, less the tensors that the host reads for it."""
        if start == end:
            return 0
        on_device = self.weights[end] - self.weights[start] - moved_read_bytes
        on_host = moved_read_bytes
        if self.setup.request.kv_offload:
            on_device += self.cache[end] - self.cache[start]
        else:
            on_host += self.host_cache[end] - self.host_cache[start]
        fixed = (end - start) * _BLOCK_S.get(device.backend, 0.00015)
        fixed += _NETWORK_S if device.backend == "RPC" else CARD_S
        return fixed + on_device * _byte_s(device_gbps(device)) + on_host * self.host_byte_s

    def token_s(self, placement: Placement, paged_share: float = 0) -> float:
        """`paged_share` of the host's experts is on disk when it is needed."""
        layout, units = self.setup.layout, self.setup.units
        on_host = layout.placed_read.get(HOST, 0)
        for start, end in ((0, placement.first), (placement.end, units)):
            on_host += self.weights[end] - self.weights[start]
            on_host += self.host_cache[end] - self.host_cache[start]
        total = on_host * self.host_byte_s
        for device, start, end in placement.ranges():
            moved = sum(piece.read_bytes for piece in placement.moved if start <= piece.unit < end)
            total += self.device_s(device, start, end, moved)
            total += layout.placed_read.get(device.name, 0) * _byte_s(device_gbps(device))
            on_host += moved
        total += on_host * paged_share * _byte_s(_DISK_GBPS)
        return total + (_HANDOFF_S if on_host else 0) or _HANDOFF_S


def _byte_s(gbps: float) -> float:
    return 1 / (gbps * _EFFICIENCY * 1e9)
