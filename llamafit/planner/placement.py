"""Solves -ngl, --tensor-split and the overrides together, for one choice of settings.

Devices take consecutive runs of units, so a placement is a list of boundaries. What may leave
the GPUs is widened step by step (`Spill`), and the first step that fits is searched for its
fastest boundaries.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from itertools import accumulate, pairwise
from math import inf

from llamafit.machine.pools import Device
from llamafit.memory.account import Account, gpu_units
from llamafit.memory.setup import Placement, Role
from llamafit.memory.weights import Piece
from llamafit.planner.shedding import shedder
from llamafit.planner.speed import Clock

_EXHAUSTIVE_RUNS = 1500  # with more runs than this to cost, the search goes from coarse to fine
_BALANCE_S = 1e-9  # only breaks ties, in favour of cards that are equally full


class Spill(IntEnum):
    NOTHING = 0
    EXPERTS = 1  # as many as needed
    DENSE = 2  # all experts, and as many FFN tensors as needed


def place(account: Account, devices: Sequence[Device], whole: bool) -> Placement | None:
    """The fastest placement that fits the devices. `whole`: move nothing that is not pinned."""
    setup, layout = account.setup, account.layout
    pinned = setup.request.gpu_layers
    first, end = gpu_units(setup, setup.units if pinned is None else pinned)
    if not devices:
        return None if setup.request.gpu_only else Placement((), (), setup.units)
    if pinned == 0 and (helping := _for_prompts_only(account, devices)):
        return helping
    spills = [Spill.NOTHING]
    if not whole:
        spills += [Spill.EXPERTS] * bool(layout.experts) + [Spill.DENSE] * bool(layout.dense)
    for spill in spills:
        dealer = _Dealer(account, devices, first, end, spill)
        if dealer.some_deal():
            return dealer.fastest()
    if whole or pinned:
        return None

    def with_layers(host_units: int) -> _Dealer:
        return _Dealer(account, devices, *gpu_units(setup, setup.units - host_units), spills[-1])

    choices = range(1, setup.units + 1) if pinned is None else ()
    index = bisect_left(choices, True, key=lambda count: bool(with_layers(count).some_deal()))
    if index < len(choices):
        return with_layers(choices[index]).fastest()
    return None if kept_devices(account, devices) else Placement((), (), setup.units)


def _for_prompts_only(account: Account, devices: Sequence[Device]) -> Placement | None:
    """A card with no layers still speeds up long prompts, if it has room for the buffers."""
    if kept_devices(account, devices) or not account.setup.request.op_offload:
        return None
    lead, placement = devices[0], Placement((devices[0],), (0,), account.setup.units)
    taken = sum(size for (place, _), size in account.tally(placement).items() if place == lead.name)
    return placement if taken + lead.margin_bytes <= lead.free_bytes else None


def overfull(account: Account) -> Placement:
    """When nothing fits, the placement that shows by how much."""
    setup = account.setup
    request, devices = setup.request, setup.machine.devices
    if not devices:
        return Placement((), (), setup.units)
    unpinned = setup.units if request.gpu_only else 0
    first, end = gpu_units(setup, unpinned if request.gpu_layers is None else request.gpu_layers)
    shares = request.split or [max(device.free_bytes, 1) for device in devices]
    counts = _counts(_split_boundaries(shares, len(devices), first, end))
    pieces = () if request.gpu_only else account.layout.experts + account.layout.dense
    return Placement(devices, counts, first, tuple(p for p in pieces if first <= p.unit < end))


def kept_devices(account: Account, devices: Sequence[Device]) -> set[str]:
    """Those that stay in the server's list even if they get no layers."""
    request = account.setup.request
    if request.devices or request.split or request.split_mode != "layer":
        return {device.name for device in devices}  # the user's flags count positions in the list
    kept = {device.name for device in devices if account.settled_bytes(device.name)}
    if any(device.backend == "RPC" for device in devices):
        kept.update([device.name for device in devices if device.backend != "RPC"][:1])
    return kept


def _f32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def _split_boundaries(shares: Sequence[float], count: int, first: int, end: int) -> list[int]:
    """Where --tensor-split puts the boundaries. Mirrors load_tensors, float32 included."""
    padded = map(_f32, [*shares, *[0.0] * count][:count])
    sums = list(accumulate(padded, lambda total, share: _f32(total + share)))
    limits = [_f32(total / (sums[-1] or 1)) for total in sums]
    owners = [bisect_right(limits, _f32(unit / (end - first))) for unit in range(end - first)]
    return [first + bisect_left(owners, index) for index in range(count)] + [end]


def _counts(boundaries: Sequence[int]) -> tuple[int, ...]:
    return tuple(end - start for start, end in pairwise(boundaries))


class _Dealer:
    """Deals the units from `first` to `end` to the devices, with one kind of spill allowed."""

    def __init__(
        self, account: Account, devices: Sequence[Device], first: int, end: int, spill: Spill
    ) -> None:
        self.account, self.devices, self.spill = account, devices, spill
        self.first, self.end = first, end
        self.clock = Clock(account.setup, account.settings)
        self.kept = kept_devices(account, devices)
        self.lead_role = account.lead_role(first, end, spill >= Spill.EXPERTS, spill >= Spill.DENSE)
        self.local = [index for index, device in enumerate(devices) if device.backend != "RPC"]
        self.last_lead = next((i for i in self.local if devices[i].name in self.kept), len(devices))
        self.experts = shedder(account.layout, True) if spill else None
        self.movable = shedder(account.layout, spill == Spill.EXPERTS) if spill else None
        self.room_bytes, self.cost_s = cache(self._room_bytes), cache(self._cost_s)

    def _room_bytes(self, index: int, lead: bool, idle: bool, output: bool) -> int:
        device = self.devices[index]
        role = (self.lead_role if lead else Role())._replace(idle=idle, output=output)
        taken = self.account.overhead(device, role).total() + self.account.settled_bytes(
            device.name
        )
        return device.free_bytes - (device.margin_bytes + taken if taken else 0)

    def _short_bytes(self, index: int, start: int, end: int) -> int:
        """What the device has to shed of the movable tensors to hold these units."""
        if start == end and self.devices[index].name not in self.kept:
            return 0
        # The first local device in the list leads, and those before it may have been dropped.
        lead = index in self.local and index <= self.last_lead
        lead = lead and (start == self.first or index == self.local[0])
        room = self.room_bytes(index, lead, start == end, start < end == self.account.setup.units)
        need = self.account.device_before[end] - self.account.device_before[start]
        if self.experts and self.spill == Spill.DENSE:
            need -= self.experts.total_bytes(start, end)
        return need - room

    def _fits(self, index: int, start: int, end: int) -> bool:
        movable = self.movable.total_bytes(start, end) if self.movable else 0
        return self._short_bytes(index, start, end) <= movable

    def _cost_s(self, index: int, start: int, end: int) -> float:
        short, read = self._short_bytes(index, start, end), 0.0
        if short > (self.movable.total_bytes(start, end) if self.movable else 0):
            return inf
        if self.movable:
            read = self.movable.shed_bytes(start, end, short) * self.movable.read_share
        if self.experts and self.spill == Spill.DENSE:
            read += self.experts.total_bytes(start, end) * self.experts.read_share
        device = self.devices[index]
        fullness = 1 + min(short, 0) / max(device.free_bytes, 1) if start < end else 0
        return self.clock.device_s(device, start, end, read) + _BALANCE_S * fullness**2

    def some_deal(self) -> list[int] | None:
        """Boundaries that fit, if any do: each device takes all that it can."""
        if shares := self.account.setup.request.split:
            bounds = _split_boundaries(shares, len(self.devices), self.first, self.end)
        else:
            bounds = [self.first]
            for index in range(len(self.devices)):
                bounds.append(self._furthest(index, bounds[-1]))
        runs = enumerate(pairwise(bounds))
        return (
            bounds
            if bounds[-1] == self.end and all(self._fits(i, *run) for i, run in runs)
            else None
        )

    def _furthest(self, index: int, start: int) -> int:
        ends = range(start + 1, self.end + 1)
        return start + bisect_left(ends, True, key=lambda end: not self._fits(index, start, end))

    def fastest(self) -> Placement:
        bounds = self.some_deal() or []
        if not self.account.setup.request.split and len(self.devices) > 1:
            bounds = self._search(bounds)
        devices, counts = [], []
        moved: list[Piece] = []
        for index, (start, end) in enumerate(pairwise(bounds)):
            device = self.devices[index]
            if start < end or device.name in self.kept:
                devices.append(device)
                counts.append(end - start)
            if self.experts and self.spill == Spill.DENSE:
                moved += self.experts.shed(start, end, self.experts.total_bytes(start, end))
            if self.movable:
                moved += self.movable.shed(start, end, self._short_bytes(index, start, end))
        first = self.first if devices else self.account.setup.units
        return Placement(tuple(devices), tuple(counts), first, tuple(moved))

    def _search(self, bounds: list[int]) -> list[int]:
        units, inner = self.end - self.first, len(self.devices) - 1
        if (inner - 1) * units**2 // 2 <= _EXHAUSTIVE_RUNS:
            return self._best_among([range(self.first, self.end + 1)] * inner)
        even = _split_boundaries(
            [d.free_bytes + 1 for d in self.devices], inner + 1, self.first, self.end
        )
        bounds = self._best_among([sorted({a, b}) for a, b in zip(bounds, even, strict=True)][1:-1])
        step = max(units // 8, 1)
        while step:
            near = [range(bound - 2 * step, bound + 2 * step + 1, step) for bound in bounds[1:-1]]
            clipped = [sorted({min(max(b, self.first), self.end) for b in each}) for each in near]
            better = self._best_among(clipped)
            if step > 1 or self._total_s(better) >= self._total_s(bounds) - _BALANCE_S:
                step //= 2
            bounds = better
        return bounds

    def _total_s(self, bounds: list[int]) -> float:
        return sum(self.cost_s(index, *run) for index, run in enumerate(pairwise(bounds)))

    def _best_among(self, choices: Sequence[Sequence[int]]) -> list[int]:
        """The shortest path through one choice for each inner boundary."""
        paths = {self.first: (0.0, [self.first])}
        for index, ends in enumerate([*choices, [self.end]]):
            reached = {}
            for end in ends:
                ways = [
                    (s + self.cost_s(index, start, end), start)
                    for start, (s, _) in paths.items()
                    if start <= end
                ]
                total_s, start = min(ways, default=(inf, 0))
                if total_s < inf:
                    reached[end] = total_s, [*paths[start][1], end]
            paths = reached
        return paths[self.end][1]
