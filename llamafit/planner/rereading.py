"""Estimates the tokens of a conversation that the server reads a second time.

It reads them again when it cannot go back to where the new prompt differs from the old one, or when
another request took the slot and the prompt cache had no room for the conversation.
"""

from math import ceil
from statistics import fmean
from typing import NamedTuple

from llamafit.memory.configuration import CELL_PADDING
from llamafit.memory.snapshots import RamCacheLimits, SlotSnapshot
from llamafit.units import MIB, round_up

# The server makes these for every prompt: one at its last message, and two near its end.
PROMPT_CHECKPOINTS = 3
LEAST_CHECKPOINTS = PROMPT_CHECKPOINTS + 2  # with fewer, none lies inside the history
FINEST_STEP = 1024  # an agent's edits then cost no more than its new tokens (docs/figures.md)
_SHORT_REQUEST_TOKENS = 1024  # such as a chat client's request for a title

# A conversation is taken to spend as many turns at each of these shares of its full length.
_DEPTHS = (0.25, 0.5, 0.75, 1.0)
# The shares of the turns that read the history again. All are assumed.
# Chat templates rewrite the last reply. These are the turns that find no checkpoint before it.
_REWRITE_SHARE_BY_CHECKPOINTS = {0: 1.0, 1: 0.5}
_EDIT_SHARE = 0.02  # an older message has changed
_LOST_SLOT_SHARE = 0.2  # another request has used the slot


class RereadTokens(NamedTuple):
    """The tokens that an average turn reads again, by their cause."""

    rewritten_reply: float
    edit: float
    lost_slot: float


def reread_tokens(snapshot: SlotSnapshot, limits: RamCacheLimits) -> RereadTokens:
    """For example, with 32,768 tokens, 11 checkpoints and a prompt cache that holds 20,000:

    edit      = 0.02 × half a step of 4,096    =    41
    lost_slot = 0.2 × (24,576 + 32,768) / 4    = 2,867
    """
    depths = [share * snapshot.conversation_tokens for share in _DEPTHS]
    rewritten_reply = edit = 0.0
    if snapshot.checkpoint_bytes:
        rewritten_reply = _REWRITE_SHARE_BY_CHECKPOINTS.get(limits.checkpoints, 0) * fmean(depths)
        edit = _EDIT_SHARE * min(checkpoint_step(snapshot, limits.checkpoints), fmean(depths)) / 2
    saved = saved_tokens(snapshot, limits)
    lost_slot = _LOST_SLOT_SHARE * fmean(depth if depth > saved else 0 for depth in depths)
    return RereadTokens(rewritten_reply, edit, lost_slot)


def checkpoint_step(snapshot: SlotSnapshot, checkpoints: int) -> int:
    """Return the spacing at which so many checkpoints cover a full conversation.

    When a slot's list is full, the server drops those that are closer than this, and then the
    oldest. So 19 checkpoints cover 65,536 tokens with a step of 65,536 / (19 - 3) = 4,096."""
    spread = max(checkpoints - PROMPT_CHECKPOINTS, 1)
    return max(round_up(ceil(snapshot.conversation_tokens / spread), CELL_PADDING), FINEST_STEP)


def checkpoints_to_cover(snapshot: SlotSnapshot, step: int) -> int:
    return ceil(snapshot.conversation_tokens / step) + PROMPT_CHECKPOINTS


def saved_tokens(snapshot: SlotSnapshot, limits: RamCacheLimits) -> int:
    """Return the length of the longest conversation that survives a short request in its slot."""
    if not limits.cache_ram_mib:
        return 0
    if not snapshot.strict:  # such builds keep one conversation of any size
        return snapshot.conversation_tokens
    room_bytes = limits.cache_ram_mib * MIB - _short_request_bytes(snapshot, limits.checkpoints)
    room_bytes -= snapshot.entry_bytes(0, limits.checkpoints)
    if room_bytes < 0:
        return 0
    if not snapshot.token_bytes:
        return snapshot.conversation_tokens
    return min(room_bytes // snapshot.token_bytes, snapshot.conversation_tokens)


def cache_ram_mib_for(snapshot: SlotSnapshot, checkpoints: int, conversations: int) -> int:
    """Return the --cache-ram that keeps so many full conversations, each with its checkpoints."""
    size_bytes = conversations * snapshot.entry_bytes(snapshot.conversation_tokens, checkpoints)
    if snapshot.strict:
        size_bytes += _short_request_bytes(snapshot, checkpoints)
    return ceil(size_bytes / MIB)


def _short_request_bytes(snapshot: SlotSnapshot, checkpoints: int) -> int:
    """The server saves the short request before it restores the conversation, so both must fit."""
    return snapshot.entry_bytes(_SHORT_REQUEST_TOKENS, min(checkpoints, PROMPT_CHECKPOINTS))
