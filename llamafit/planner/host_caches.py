"""Shares out the RAM that is left between context checkpoints and the prompt cache."""

from typing import NamedTuple

from llamafit.core.units import MIB, round_up
from llamafit.memory.snapshots import HostCacheLimits, SlotSnapshot
from llamafit.planner.inputs import PlanInputs

ORDINARY_TOKENS = 8192
A_COUPLE = 2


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
    if not _holds_conversations(inputs):
        return CacheGrade(True, True, True, True)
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
    wanted = _two_conversations_mib(inputs, snapshot, limits.checkpoints) * MIB
    return CacheGrade(
        checkpoints > 0, cache_bytes > 0, checkpoints >= A_COUPLE, cache_bytes >= wanted
    )


def choose_limits(inputs: PlanInputs, snapshot: SlotSnapshot, room_bytes: int) -> HostCacheLimits:
    """`room_bytes` is the RAM that the rest of the plan leaves. Half of it stays free."""
    asked = inputs.request.host_caches
    if not _holds_conversations(inputs):
        return HostCacheLimits(asked.checkpoints or 0, asked.cache_ram_mib or 0)
    if inputs.host_cache_bytes is not None:
        room_bytes = min(room_bytes, inputs.host_cache_bytes)
    elif not inputs.machine.ram_given:
        room_bytes = min(
            room_bytes, max(room_bytes // 2, _least_bytes(inputs, snapshot, room_bytes))
        )
    return _best_within(inputs, snapshot, room_bytes)


def _holds_conversations(inputs: PlanInputs) -> bool:
    return inputs.model.traits.cache and not inputs.request.outputs.embeddings


def _two_conversations_mib(inputs: PlanInputs, snapshot: SlotSnapshot, checkpoints: int) -> int:
    size_bytes = 2 * snapshot.entry_bytes(ORDINARY_TOKENS, checkpoints)
    return min(round_up(size_bytes, MIB) // MIB, inputs.build.default_cache_ram_mib)


def _least_bytes(inputs: PlanInputs, snapshot: SlotSnapshot, room_bytes: int) -> int:
    """For two checkpoints and two conversations; where those do not fit, the smallest cache."""
    checkpoints, cache_ram_mib = inputs.request.host_caches
    if checkpoints is None:
        checkpoints = min(A_COUPLE, inputs.build.default_checkpoints)
    mib = _two_conversations_mib(inputs, snapshot, checkpoints)
    limits = HostCacheLimits(checkpoints, mib if cache_ram_mib is None else cache_ram_mib)
    checkpoint_bytes = snapshot.checkpoints_bytes(limits) + MIB  # a limit is rounded down to MiB
    enough_bytes = checkpoint_bytes + snapshot.prompt_cache_bytes(limits)
    if enough_bytes <= room_bytes or cache_ram_mib is not None:
        return enough_bytes
    return checkpoint_bytes + snapshot.least_prompt_cache_bytes(checkpoints)


def _best_within(inputs: PlanInputs, snapshot: SlotSnapshot, room_bytes: int) -> HostCacheLimits:
    """The best limits that fit the room, up to the server's defaults; else the least allowed."""
    pinned, default = inputs.request.host_caches.checkpoints, inputs.build.default_checkpoints
    if pinned is not None or not snapshot.checkpoint_bytes:
        counts = [default if pinned is None else pinned]
    else:
        counts = list(range(default, -1, -1))
    grades: dict[HostCacheLimits, CacheGrade] = {}
    for count in counts:
        limits = HostCacheLimits(count, _cache_ram_mib(inputs, snapshot, count, room_bytes))
        if snapshot.checkpoints_bytes(limits) + snapshot.prompt_cache_bytes(limits) <= room_bytes:
            grades[limits] = grade(inputs, snapshot, limits)
            if all(grades[limits]):
                return limits
    if not grades:
        return limits
    top = max(grades.values())
    best = [limits for limits in grades if grades[limits] == top]
    # A saved conversation holds its checkpoints, so many would keep it out of a small cache.
    return best[-1] if top.a_prompt_cache and not top.two_conversations else best[0]


def _cache_ram_mib(
    inputs: PlanInputs, snapshot: SlotSnapshot, checkpoints: int, room_bytes: int
) -> int:
    if inputs.request.host_caches.cache_ram_mib is not None:
        return inputs.request.host_caches.cache_ram_mib
    room_bytes -= snapshot.checkpoints_bytes(HostCacheLimits(checkpoints, 0))
    if room_bytes < snapshot.least_prompt_cache_bytes(checkpoints):
        return 0
    if not snapshot.strict:  # one more entry comes on top of the limit
        room_bytes -= snapshot.entry_bytes(snapshot.slot_tokens, checkpoints)
    return min(room_bytes // MIB, inputs.build.default_cache_ram_mib)
