"""Shares out the RAM that is left between context checkpoints and the prompt cache."""

from typing import NamedTuple

from llamafit.core.units import MIB
from llamafit.memory.snapshots import HostCacheLimits, SlotSnapshot
from llamafit.planner.inputs import PlanInputs

ORDINARY_TOKENS = 8192
A_COUPLE = 2
_SHORT_TOKENS = 512


class CacheGrade(NamedTuple):
    """How well second turns are served, the most important first. Pins count as good enough."""

    a_checkpoint: bool
    a_prompt_cache: bool
    a_couple_of_checkpoints: bool
    two_conversations: bool

    @property
    def essentials(self) -> tuple[bool, ...]:
        """What a longer context may not cost."""
        return self.a_checkpoint, self.a_prompt_cache, self.a_couple_of_checkpoints


def grade(inputs: PlanInputs, snapshot: SlotSnapshot, limits: HostCacheLimits) -> CacheGrade:
    request, build = inputs.request, inputs.build
    checkpoints, cache_bytes = limits.checkpoints, limits.cache_ram_mib * MIB
    if (
        request.host_caches.checkpoints is not None
        or not snapshot.checkpoint_bytes
        or not build.default_checkpoints
    ):
        checkpoints = A_COUPLE
    if request.host_caches.cache_ram_mib is not None or not build.default_cache_ram_mib:
        return CacheGrade(checkpoints > 0, True, checkpoints >= A_COUPLE, True)
    wanted = min(
        2 * snapshot.entry_bytes(ORDINARY_TOKENS, limits.checkpoints),
        build.default_cache_ram_mib * MIB,
    )
    return CacheGrade(
        checkpoints > 0, cache_bytes > 0, checkpoints >= A_COUPLE, cache_bytes >= wanted
    )


def choose_limits(inputs: PlanInputs, snapshot: SlotSnapshot, room_bytes: int) -> HostCacheLimits:
    """The best limits that fit the room, up to the server's defaults; else the least allowed."""
    pinned, default = inputs.request.host_caches.checkpoints, inputs.build.default_checkpoints
    if pinned is not None or not snapshot.checkpoint_bytes:
        counts = [default if pinned is None else pinned]
    else:
        counts = list(range(default, -1, -1))
    options = [
        HostCacheLimits(count, _cache_ram_mib(inputs, snapshot, count, room_bytes))
        for count in counts
    ]
    fitting = [
        limits
        for limits in options
        if snapshot.checkpoints_bytes(limits) + snapshot.prompt_cache_bytes(limits) <= room_bytes
    ]
    return max(fitting, key=lambda limits: grade(inputs, snapshot, limits), default=options[-1])


def _cache_ram_mib(
    inputs: PlanInputs, snapshot: SlotSnapshot, checkpoints: int, room_bytes: int
) -> int:
    if inputs.request.host_caches.cache_ram_mib is not None:
        return inputs.request.host_caches.cache_ram_mib
    room_bytes -= snapshot.checkpoints_bytes(HostCacheLimits(checkpoints, 0))
    if snapshot.strict:
        least = snapshot.entry_bytes(_SHORT_TOKENS, min(checkpoints, 1))
    else:  # no limit below the largest entry holds, and one more entry comes on top
        least = snapshot.entry_bytes(snapshot.slot_tokens, checkpoints)
        room_bytes -= least
    return min(room_bytes // MIB, inputs.build.default_cache_ram_mib) if room_bytes >= least else 0
