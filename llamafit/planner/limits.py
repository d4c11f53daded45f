"""Shares out the RAM that is left between context checkpoints and the prompt cache."""

from typing import NamedTuple

from llamafit.memory.growth import Limits, Saved
from llamafit.memory.setup import Setup
from llamafit.units import MIB

ORDINARY_TOKENS = 8192
A_COUPLE = 2
_SHORT_TOKENS = 512


class Grade(NamedTuple):
    """How well second turns are served, the most important first. Pins count as good enough."""

    a_checkpoint: bool
    a_prompt_cache: bool
    a_couple_of_checkpoints: bool
    two_conversations: bool


def grade(setup: Setup, saved: Saved, limits: Limits) -> Grade:
    request, dialect = setup.request, setup.dialect
    checkpoints, cache_bytes = limits.checkpoints, limits.cache_ram_mib * MIB
    if (
        request.checkpoints is not None
        or not saved.checkpoint_bytes
        or not dialect.default_checkpoints
    ):
        checkpoints = A_COUPLE
    if request.cache_ram_mib is not None or not dialect.default_cache_ram_mib:
        return Grade(checkpoints > 0, True, checkpoints >= A_COUPLE, True)
    wanted = min(
        2 * saved.entry_bytes(ORDINARY_TOKENS, limits.checkpoints),
        dialect.default_cache_ram_mib * MIB,
    )
    return Grade(checkpoints > 0, cache_bytes > 0, checkpoints >= A_COUPLE, cache_bytes >= wanted)


def choose_limits(setup: Setup, saved: Saved, room_bytes: int) -> Limits:
    """The best limits that fit the room, up to the server's defaults; else the least allowed."""
    pinned, default = setup.request.checkpoints, setup.dialect.default_checkpoints
    if pinned is not None or not saved.checkpoint_bytes:
        counts = [default if pinned is None else pinned]
    else:
        counts = list(range(default, -1, -1))
    options = [Limits(count, _cache_ram_mib(setup, saved, count, room_bytes)) for count in counts]
    fitting = [
        limits
        for limits in options
        if saved.checkpoints_bytes(limits) + saved.prompt_cache_bytes(limits) <= room_bytes
    ]
    return max(fitting, key=lambda limits: grade(setup, saved, limits), default=options[-1])


def _cache_ram_mib(setup: Setup, saved: Saved, checkpoints: int, room_bytes: int) -> int:
    if setup.request.cache_ram_mib is not None:
        return setup.request.cache_ram_mib
    room_bytes -= saved.checkpoints_bytes(Limits(checkpoints, 0))
    if saved.strict:
        least = saved.entry_bytes(_SHORT_TOKENS, min(checkpoints, 1))
    else:  # no limit below the largest entry holds, and one more entry comes on top
        least = saved.entry_bytes(saved.slot_tokens, checkpoints)
        room_bytes -= least
    return min(room_bytes // MIB, setup.dialect.default_cache_ram_mib) if room_bytes >= least else 0
