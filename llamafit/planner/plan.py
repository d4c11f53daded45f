"""A plan, and its memory pool by pool."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llamafit.machine.pools import HOST, Device
from llamafit.memory.growth import Limits, Saved
from llamafit.memory.setup import Placement, Settings, Setup, Tally

AT_START = ("weights", "kv", "recurrent", "compute", "output", "projector", "lora", "draft")
LATER = ("scratch", "driver", "process", "checkpoints", "prompt_cache")
IN_DRY_RUN = ("weights", "kv", "recurrent", "compute")
_ASSUMED = ("driver", "process")


class Item(NamedTuple):
    kind: str
    size_bytes: int
    when: str
    source: str
    place: str  # on unified memory, a device's items are in the host's pool


class Pool(NamedTuple):
    name: str
    device: Device | None
    available_bytes: int
    margin_bytes: int
    items: tuple[Item, ...]

    @property
    def planned_bytes(self) -> int:
        return sum(item.size_bytes for item in self.items)

    @property
    def short_bytes(self) -> int:
        return max(self.planned_bytes + self.margin_bytes - self.available_bytes, 0)

    def bytes_of(self, *kinds: str) -> int:
        return sum(item.size_bytes for item in self.items if item.kind in kinds)


@dataclass(frozen=True)
class Plan:
    setup: Setup
    settings: Settings
    placement: Placement
    tally: Tally
    saved: Saved
    limits: Limits
    token_s: float
    paged_bytes: int = 0  # experts that RAM has no room for; not in the tally
    measured: bool = False  # a dry run confirmed these very flags
    notes: tuple[str, ...] = ()  # how the dry run went, where that is worth a warning

    def _items(self, places: list[str]) -> tuple[Item, ...]:
        items = []
        for kind in AT_START + LATER:
            source = "measured" if self.measured and kind in IN_DRY_RUN else "computed"
            source = "assumed" if kind in _ASSUMED else source
            when = "start" if kind in AT_START else "later"
            sizes = ((place, self.tally[place, kind]) for place in places)
            items += [Item(kind, size, when, source, place) for place, size in sizes if size > 0]
        return tuple(items)

    @cached_property
    def device_pools(self) -> list[Pool]:
        """For a unified device this is its ceiling within the host's pool."""
        pools = []
        for device in self.setup.machine.all_devices:
            items = self._items([device.name])
            if not items and device in self.setup.machine.others:
                continue
            margin = device.margin_bytes if items else 0
            pools.append(Pool(device.name, device, device.free_bytes, margin, items))
        return pools

    @cached_property
    def host(self) -> Pool:
        unified = [pool for pool in self.device_pools if pool.device and pool.device.unified]
        items = self._items([*(pool.name for pool in unified), HOST])
        machine = self.setup.machine
        margin = sum(pool.margin_bytes for pool in unified)
        margin += 0 if machine.devices else machine.margin_bytes
        return Pool(HOST, None, machine.ram_bytes, margin, items)

    @property
    def pools(self) -> list[Pool]:
        discrete = [pool for pool in self.device_pools if pool.device and not pool.device.unified]
        return [*discrete, self.host]

    @cached_property
    def shortfalls(self) -> list[Pool]:
        return [pool for pool in (*self.device_pools, self.host) if pool.short_bytes]

    @cached_property
    def fits(self) -> bool:
        return not self.shortfalls and not (
            self.setup.request.gpu_only and not self.placement.devices
        )

    @property
    def gpu_units(self) -> int:
        return sum(self.placement.counts)

    @property
    def whole(self) -> bool:
        """Whether llamafit moved nothing to the host beyond what the user put there."""
        setup = self.setup
        if not setup.machine.devices:
            return True
        asked = setup.request.gpu_layers
        wanted = setup.units if asked is None else min(asked, setup.units)
        return not self.placement.moved and self.gpu_units == wanted

    @cached_property
    def spilled_bytes(self) -> int:
        """Weights that are read on the host for each token, or would be on a GPU."""
        layout, placement = self.setup.layout, self.placement
        on_devices = layout.size_before[placement.end] - layout.size_before[placement.first]
        moved = sum(piece.size_bytes for piece in placement.moved)
        return layout.size_before[-1] - on_devices + moved + layout.overridden_bytes
