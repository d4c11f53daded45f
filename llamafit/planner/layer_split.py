"""Finds the fastest split of the layers over the devices.

Devices take consecutive runs of layers, so a split is a list of boundaries, and the best one is
a shortest path through them.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from llamafit.hardware.machine import Device
from llamafit.memory import expert_cache
from llamafit.memory.account import MemoryAccount
from llamafit.memory.draft import first_layer_with_output, may_hold_output
from llamafit.memory.placement import DeviceRole, Placement
from llamafit.memory.weights import MovableTensor
from llamafit.planner.inputs import Candidate, PlanInputs
from llamafit.planner.moved_tensors import tensor_chooser
from llamafit.speed.timer import TurnTimer

_EXHAUSTIVE_RUNS = 1500  # with more runs than this to cost, the search goes from coarse to fine
_BALANCE_S = 1e-9  # only breaks ties, in favour of cards that are equally full


class Evaluation(NamedTuple):
    """A candidate, with its memory model and its speed model."""

    inputs: PlanInputs
    candidate: Candidate
    account: MemoryAccount
    timer: TurnTimer


class MayMove(IntEnum):
    """What may move to the host from the layers that are on a GPU."""

    NOTHING = 0
    EXPERTS = 1  # as many as needed
    DENSE = 2  # all experts, and as many FFN tensors as needed


def kept_devices(evaluation: Evaluation, devices: Sequence[Device]) -> set[str]:
    """The devices that stay in the server's list even if they get no layers."""
    settings = evaluation.inputs.settings
    if settings.devices or settings.tensor_split or settings.split_mode != "layer":
        return {device.name for device in devices}  # the user's flags count positions in the list
    kept = {device.name for device in devices if evaluation.account.fixed_bytes(device.name)}
    if any(device.traits.is_remote for device in devices):
        kept.update([device.name for device in devices if not device.traits.is_remote][:1])
    return kept


def kept_open_bytes(evaluation: Evaluation, device: Device) -> int:
    """VRAM left free so that another process can open the card. None if the user set a limit."""
    machine = evaluation.inputs.machine
    if not evaluation.candidate.leaves_room or machine.margin_given:
        return 0
    if device.integrated or device.limited or device.traits.is_remote:
        return 0
    return max(device.context_bytes, machine.assumptions.cuda_context_bytes)


def split_boundaries(shares: Sequence[float], count: int, first: int, end: int) -> list[int]:
    """Where --tensor-split puts the boundaries. Mirrors load_tensors, float32 included."""
    padded = map(_f32, [*shares, *[0.0] * count][:count])
    sums = list(accumulate(padded, lambda total, share: _f32(total + share)))
    limits = [_f32(total / (sums[-1] or 1)) for total in sums]
    owners = [bisect_right(limits, _f32(layer / (end - first))) for layer in range(end - first)]
    return [first + bisect_left(owners, index) for index in range(count)] + [end]


def _f32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


class LayerSplitSearch:
    """Splits the layers from `first` to `end` over the devices. `may_move` may go to RAM."""

    def __init__(
        self,
        evaluation: Evaluation,
        devices: Sequence[Device],
        first: int,
        end: int,
        may_move: MayMove,
        pipelined: bool = False,
    ) -> None:
        self.pipelined = pipelined
        self.evaluation, self.account, self.timer = evaluation, evaluation.account, evaluation.timer
        self.devices, self.first, self.end = devices, first, end
        self.offloaded = range(first, end)
        self.layer_count = self.account.config.layer_count
        self.given_split = evaluation.inputs.settings.tensor_split
        self.first_with_output = first_layer_with_output(self.account.config)
        self.kept = kept_devices(evaluation, devices)
        self.main_gpu_role = self.account.main_gpu_role(
            first,
            end,
            moves_experts=may_move >= MayMove.EXPERTS,
            moves_dense=may_move >= MayMove.DENSE,
            moves_nextn=may_move >= MayMove.DENSE and self._has_nextn_experts(),
        )
        self.local = [index for index, device in enumerate(devices) if not device.traits.is_remote]
        self.last_main = next((i for i in self.local if devices[i].name in self.kept), len(devices))
        self.uploader = devices[self.local[0]] if self.local else None
        layout = self.account.layout
        self.always_moved = (
            tensor_chooser(layout, experts=True) if may_move == MayMove.DENSE else None
        )
        self.movable = (
            tensor_chooser(layout, experts=may_move == MayMove.EXPERTS) if may_move else None
        )
        self._rooms: dict[tuple[int, bool, bool, bool], int] = {}
        self._times: dict[tuple[int, int, int], float] = {}

    def _has_nextn_experts(self) -> bool:
        return any(t.layer in self.account.nextn_layers for t in self.account.layout.experts[-1:])

    def _movable_layers(self, start: int, end: int) -> tuple[int, int]:
        """These layers without those of MTP, which in RAM would need buffers on the main GPU."""
        if nextn_layers := self.account.nextn_layers:
            end = max(start, min(end, nextn_layers.start))
        return start, end

    def any_split(self) -> list[int] | None:
        """Boundaries that fit, if any do: each device takes all that it can."""
        if self._least_bytes() > sum(device.free_bytes for device in self.devices):
            return None  # saves sizing the buffers
        if self.given_split:
            bounds = split_boundaries(self.given_split, len(self.devices), self.first, self.end)
        else:
            bounds = [self.first]
            for index in range(len(self.devices)):
                bounds.append(self._furthest(index, bounds[-1]))
        return bounds if bounds[-1] == self.end and self.all_fit(bounds) else None

    def all_fit(self, bounds: Sequence[int]) -> bool:
        return all(self._fits(index, *run) for index, run in enumerate(pairwise(bounds)))

    def fastest(self) -> Placement:
        return self.placement_of(self.fastest_split())

    def fastest_split(self) -> list[int]:
        """Only for a search that has `any_split`."""
        bounds = self.any_split() or []
        if not self.given_split and len(self.devices) > 1:
            return self._search(bounds)
        return bounds

    def placement_of(self, bounds: Sequence[int]) -> Placement:
        devices, counts = [], []
        moved: list[MovableTensor] = []
        for index, (start, end) in enumerate(pairwise(bounds)):
            device = self.devices[index]
            if start < end or device.name in self.kept:
                devices.append(device)
                counts.append(end - start)
            if self.always_moved:
                moved += self.always_moved.all_tensors(start, end)
            if self.movable:
                short_bytes = self._short_bytes(index, start, end)
                moved += self.movable.tensors_for(*self._movable_layers(start, end), short_bytes)
        first = self.first if devices else self.layer_count
        return Placement(tuple(devices), tuple(counts), first, tuple(moved), self.pipelined)

    def _least_bytes(self) -> int:
        """The VRAM that the layers use once all movable tensors are in RAM."""
        choosers = filter(None, (self.always_moved, self.movable))
        movable_bytes = sum(chooser.total_bytes(self.first, self.end) for chooser in choosers)
        before = self.account.device_before
        return before[self.end] - before[self.first] - movable_bytes

    def _room_bytes(self, index: int, main_gpu: bool, idle: bool, output: bool) -> int:
        if (key := (index, main_gpu, idle, output)) not in self._rooms:
            self._rooms[key] = self._find_room_bytes(*key)
        return self._rooms[key]

    def _find_room_bytes(self, index: int, main_gpu: bool, idle: bool, output: bool) -> int:
        device = self.devices[index]
        role = self.main_gpu_role if main_gpu else DeviceRole()
        role = role._replace(idle=idle, output=output, pipelined=self.pipelined)
        taken = self.account.overhead(device, role).total()
        taken += self.account.fixed_bytes(device.name)
        kept_free = device.margin_bytes + kept_open_bytes(self.evaluation, device)
        return device.free_bytes - (kept_free + taken if taken else 0)

    def _short_bytes(self, index: int, start: int, end: int) -> int:
        """How many bytes of movable tensors must go to RAM for these layers to fit the device."""
        if start == end and self.devices[index].name not in self.kept:
            return 0
        # The main GPU is the first local device that stays in the list.
        may_be_main = index in self.local and index <= self.last_main
        main_gpu = may_be_main and (start == self.first or index == self.local[0])
        room = self._room_bytes(index, main_gpu, start == end, start < end == self.layer_count)
        need = self.account.device_before[end] - self.account.device_before[start]
        if self.account.config.settings.moe_cache_mib:
            need += expert_cache.upper_bound_bytes(
                self.account.config, range(start, end), self.offloaded, bool(self.movable)
            )
        if self.always_moved:
            need -= self.always_moved.total_bytes(start, end)
        return need - room

    def _suits_draft(self, index: int, start: int, end: int) -> bool:
        if self.given_split or end <= max(start, self.first_with_output):
            return True
        return end == self.end and may_hold_output(self.account.config, self.devices[index])

    def _fits(self, index: int, start: int, end: int) -> bool:
        has_room = self._can_move(self._short_bytes(index, start, end), start, end)
        return has_room and self._suits_draft(index, start, end)

    def _can_move(self, size_bytes: int, start: int, end: int) -> bool:
        if not self.movable:
            return size_bytes <= 0
        return size_bytes <= self.movable.total_bytes(*self._movable_layers(start, end))

    def _seconds(self, index: int, start: int, end: int) -> float:
        if (key := (index, start, end)) not in self._times:
            self._times[key] = self._find_seconds(*key)
        return self._times[key]

    def _find_seconds(self, index: int, start: int, end: int) -> float:
        short, moved, read = self._short_bytes(index, start, end), 0, 0.0
        if not self._can_move(short, start, end) or not self._suits_draft(index, start, end):
            return inf
        if self.movable and short > 0:
            moved = self.movable.bytes_for(*self._movable_layers(start, end), short)
            read = moved * self.movable.read_share
        if self.always_moved:
            experts = self.always_moved.total_bytes(start, end)
            moved, read = moved + experts, read + experts * self.always_moved.read_share
        device = self.devices[index]
        fullness = 1 + min(short, 0) / max(device.free_bytes, 1) if start < end else 0
        seconds = self.timer.device_seconds(device, start, end, moved, read, self.uploader)
        return seconds + _BALANCE_S * fullness**2

    def _furthest(self, index: int, start: int) -> int:
        if self._fits(index, start, self.end):
            return self.end
        ends = range(start + 1, self.end)
        return start + bisect_left(ends, True, key=lambda end: not self._fits(index, start, end))

    def _search(self, bounds: list[int]) -> list[int]:
        layers, inner = self.end - self.first, len(self.devices) - 1
        if (inner - 1) * layers**2 // 2 <= _EXHAUSTIVE_RUNS:
            return self._best_among([range(self.first, self.end + 1)] * inner)
        shares = [device.free_bytes + 1 for device in self.devices]
        even = split_boundaries(shares, len(shares), self.first, self.end)
        bounds = self._best_among([sorted({a, b}) for a, b in zip(bounds, even, strict=True)][1:-1])
        step = max(layers // 8, 1)
        while step:
            near = [range(bound - 2 * step, bound + 2 * step + 1, step) for bound in bounds[1:-1]]
            clipped = [sorted({min(max(b, self.first), self.end) for b in each}) for each in near]
            better = self._best_among(clipped)
            if step > 1 or self._total_s(better) >= self._total_s(bounds) - _BALANCE_S:
                step //= 2
            bounds = better
        return bounds

    def _total_s(self, bounds: list[int]) -> float:
        return sum(self._seconds(index, *run) for index, run in enumerate(pairwise(bounds)))

    def _best_among(self, choices: Sequence[Sequence[int]]) -> list[int]:
        """The shortest path through one choice for each inner boundary."""
        paths = {self.first: (0.0, [self.first])}
        for index, ends in enumerate([*choices, [self.end]]):
            reached = {}
            for end in ends:
                ways = [
                    (so_far_s + self._seconds(index, start, end), start)
                    for start, (so_far_s, _) in paths.items()
                    if start <= end
                ]
                total_s, start = min(ways, default=(inf, 0))
                if total_s < inf:
                    reached[end] = total_s, [*paths[start][1], end]
            paths = reached
        return paths[self.end][1]
