"""Divides the remaining RAM between context checkpoints and the prompt cache.

They get it in this order: two checkpoints, a prompt cache for two conversations, the server's
default count of checkpoints, and a prompt cache of the server's default size or for one full
conversation, whichever is larger.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from llamafit.memory.snapshots import RamCacheLimits, SlotSnapshot
from llamafit.planner import choices
from llamafit.planner.inputs import PlanInputs
from llamafit.units import MIB, round_up

NEEDED_CHECKPOINTS = 2  # the server makes two near the end of each prompt
_ORDINARY_TOKENS = 8192


class _Given(NamedTuple):
    """The user's limits."""

    checkpoints: int | None = None
    cache_ram_mib: int | None = None


def choose_limits(
    inputs: PlanInputs, snapshot: SlotSnapshot, room_bytes: int, free_bytes: int = 0
) -> RamCacheLimits:
    """Chooses --ctx-checkpoints and --cache-ram for the RAM that the plan leaves, `room_bytes`.

    The caches use half of it, or more if a conversation needs that, but leave `free_bytes`.

    A user's limit that is unlimited or does not fit is planned as if it were not given."""
    asked = _Given(inputs.settings.ctx_checkpoints, inputs.settings.cache_ram)
    given = asked._replace(cache_ram_mib=None) if (asked.cache_ram_mib or 0) < 0 else asked
    for reserved in (given, given._replace(cache_ram_mib=None), given._replace(checkpoints=None)):
        limits = _Sizer(inputs, snapshot, reserved).limits(room_bytes, free_bytes)
        if snapshot.total_bytes(limits) <= room_bytes or reserved == _Given():
            break
    else:
        limits = _Sizer(inputs, snapshot, _Given()).limits(room_bytes, free_bytes)
    # The server still keeps to the user's limits.
    pairs = zip(limits, given, strict=True)
    return RamCacheLimits(*(ours if most is None else min(ours, most) for ours, most in pairs))


def needed_bytes(inputs: PlanInputs, snapshot: SlotSnapshot) -> int:
    """The RAM for two checkpoints and two conversations."""
    return _Sizer(inputs, snapshot, _Given()).needed_bytes()


class _Sizer:
    """Chooses the limits that are not `reserved`."""

    def __init__(self, inputs: PlanInputs, snapshot: SlotSnapshot, reserved: _Given) -> None:
        self.inputs, self.snapshot = inputs, snapshot
        if not inputs.generates:  # so it has no conversation to keep
            reserved = _Given(reserved.checkpoints or 0, reserved.cache_ram_mib or 0)
        self.checkpoints, self.cache_ram_mib = reserved
        if self.checkpoints is None and not snapshot.checkpoint_bytes:
            self.checkpoints = inputs.build.default_checkpoints
        has_prompt_cache = inputs.build.default_cache_ram_mib and not inputs.model.is_decision_model
        if self.cache_ram_mib is None and not has_prompt_cache:
            self.cache_ram_mib = 0

    def limits(self, room_bytes: int, free_bytes: int) -> RamCacheLimits:
        if self.inputs.host_cache_bytes is not None:
            usual_bytes = most_bytes = min(room_bytes, self.inputs.host_cache_bytes)
        elif self.inputs.machine.ram_given:
            usual_bytes = most_bytes = room_bytes
        else:
            usual_bytes = room_bytes // 2
            most_bytes = max(usual_bytes, min(self.needed_bytes(), room_bytes - free_bytes))
        checkpoints = self.checkpoints
        if checkpoints is None:
            checkpoints = self._checkpoints_within(usual_bytes, most_bytes)
        return RamCacheLimits(checkpoints, self._cache_ram_mib(checkpoints, most_bytes))

    def needed_bytes(self) -> int:
        checkpoints = self.checkpoints
        if checkpoints is None:
            checkpoints = min(NEEDED_CHECKPOINTS, self.inputs.build.default_checkpoints)
        return self._two_conversations_bytes(checkpoints)

    def _checkpoints_within(self, usual_bytes: int, most_bytes: int) -> int:
        def most_that_fit(size_of: Callable[[int], int], room_bytes: int) -> int:
            counts = range(1, self.inputs.build.default_checkpoints + 1)
            return bisect_right(counts, room_bytes, key=size_of)

        def alone_bytes(count: int) -> int:
            return self.snapshot.total_bytes(RamCacheLimits(count, self.cache_ram_mib or 0))

        needed = min(most_that_fit(alone_bytes, most_bytes), NEEDED_CHECKPOINTS)
        if not self._cache_ram_mib(needed, most_bytes):
            return max(most_that_fit(alone_bytes, usual_bytes), needed)
        return max(most_that_fit(self._two_conversations_bytes, usual_bytes), needed)

    def _two_conversations_bytes(self, checkpoints: int) -> int:
        """The server saves one conversation before it restores another, so both must fit."""
        mib, snapshot = self.cache_ram_mib, self.snapshot
        if mib is None:
            turn_bytes = snapshot.entry_bytes(choices.scored_turn(self.inputs).tokens, checkpoints)
            size_bytes = max(2 * snapshot.entry_bytes(_ORDINARY_TOKENS, checkpoints), turn_bytes)
            mib = min(round_up(size_bytes, MIB) // MIB, self._most_mib(checkpoints))
        return snapshot.total_bytes(RamCacheLimits(checkpoints, mib))

    def _cache_ram_mib(self, checkpoints: int, room_bytes: int) -> int:
        if self.cache_ram_mib is not None:
            return self.cache_ram_mib
        snapshot = self.snapshot
        room_bytes -= snapshot.checkpoints_bytes(RamCacheLimits(checkpoints, 0))
        if room_bytes < snapshot.min_prompt_cache_bytes(checkpoints):
            return 0
        if not snapshot.strict:  # one more entry comes on top of the limit
            room_bytes -= snapshot.entry_bytes(snapshot.slot_tokens, checkpoints)
        return min(room_bytes // MIB, self._most_mib(checkpoints))

    def _most_mib(self, checkpoints: int) -> int:
        snapshot, default_mib = self.snapshot, self.inputs.build.default_cache_ram_mib
        if not snapshot.strict:  # such builds keep one conversation of any size
            return default_mib
        full_bytes = snapshot.entry_bytes(snapshot.slot_tokens, checkpoints)
        return max(default_mib, round_up(full_bytes, MIB) // MIB)
