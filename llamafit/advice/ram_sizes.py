"""The least RAM in which a plan runs, and what more of it buys: the figures for a service's limit.

Each size is for the plan's own context and placement.
"""

from math import ceil
from typing import NamedTuple

from llamafit.hardware.ram import container_limit_bytes
from llamafit.llamacpp.backends import HOST
from llamafit.planner.evaluate import UNPINNED_SHARE
from llamafit.planner.plan import Plan
from llamafit.planner.ram_caches import MOST_CONVERSATIONS, choose_limits, needed_bytes

_ANY_RAM_BYTES = 1 << 50


class RamSize(NamedTuple):
    size_bytes: int  # for --ram
    limit_bytes: int  # for a container or a service, which holds llamafit itself at first
    gives: str  # such as "saves a full conversation"


def ram_sizes(plan: Plan) -> list[RamSize]:
    """Return the least RAM and each size that buys something, from small to large."""
    if plan.is_refused:
        return []
    inputs, snapshot = plan.inputs, plan.snapshot
    least_bytes = plan.least_bytes(plan.host)
    sizes = {least_bytes: "runs it"}
    resident_bytes = least_bytes + plan.paged_bytes
    room_bytes = inputs.machine.extra_room.get(HOST, 0)  # the least RAM does without it
    if plan.paged_bytes:
        sizes[resident_bytes] = "reads no experts from disk"
    if plan.candidate.pinned_weights:
        pinned_bytes = ceil(resident_bytes / (1 - UNPINNED_SHARE))
        sizes[pinned_bytes + room_bytes] = "pins the weights for faster prompts"

    without_caches = resident_bytes + room_bytes - snapshot.total_bytes(plan.smallest_limits)
    if inputs.has_prompt_cache and inputs.settings.cache_ram is None:
        for_one = needed_bytes(inputs, plan.search_limits, snapshot)
        sizes.setdefault(without_caches + for_one, "saves a full conversation")
    largest = choose_limits(inputs, snapshot, _ANY_RAM_BYTES)
    if snapshot.total_bytes(largest) > snapshot.total_bytes(plan.smallest_limits):
        sizes.setdefault(without_caches + snapshot.total_bytes(largest), _what_is_kept(plan))

    return [
        RamSize(size, container_limit_bytes(size), gives) for size, gives in sorted(sizes.items())
    ]


def _what_is_kept(plan: Plan) -> str:
    """Say what the largest caches give. The user's --cache-ram is part of the least RAM."""
    if plan.inputs.has_prompt_cache and plan.inputs.settings.cache_ram is None:
        return f"saves {MOST_CONVERSATIONS} conversations"
    return "holds every checkpoint"
