"""Host memory that the server takes as it is used: context checkpoints and the prompt cache."""

from typing import NamedTuple

from llamafit.memory.caches import Caches, window_cells
from llamafit.memory.setup import Settings, Setup
from llamafit.units import MIB

_CELL_HEADER_BYTES = 12
_SHORT_CONVERSATION = 2048  # what --cache-ram -1, which only limits tokens, is taken to fill with


class Limits(NamedTuple):
    checkpoints: int
    cache_ram_mib: int


class Saved(NamedTuple):
    """The sizes of what the server saves of a slot."""

    slots: int
    slot_tokens: int
    total_tokens: int
    token_bytes: int
    state_bytes: int  # windows and recurrent state, which do not grow with the conversation
    checkpoint_bytes: int  # 0 where the model makes none
    spare_checkpoints: int  # speculation keeps one of its own
    strict: bool

    def entry_bytes(self, tokens: int, checkpoints: int) -> int:
        """One conversation in the prompt cache. Mirrors server_prompt_cache::alloc."""
        tokens = min(tokens, self.slot_tokens)
        return tokens * self.token_bytes + self.state_bytes + checkpoints * self.checkpoint_bytes

    def checkpoints_bytes(self, limits: Limits) -> int:
        return self.slots * (limits.checkpoints + self.spare_checkpoints) * self.checkpoint_bytes

    def prompt_cache_bytes(self, limits: Limits) -> int:
        largest = self.entry_bytes(self.slot_tokens, limits.checkpoints)
        limit = limits.cache_ram_mib * MIB
        if not limit or not largest:
            return 0
        if limit < 0:
            conversations = -(-self.total_tokens // _SHORT_CONVERSATION)
            return (
                conversations * self.entry_bytes(_SHORT_CONVERSATION, limits.checkpoints) + largest
            )
        # Until late builds an entry is made before any is evicted, and one always stays.
        return limit if self.strict else max(limit, largest) + largest


def size_saved(
    setup: Setup, settings: Settings, caches: Caches, draft_token_bytes: int = 0
) -> Saved:
    """Mirrors llama_kv_cache::state_write and the server's create_checkpoint."""
    model, dialect = setup.model, setup.dialect
    slot_tokens = min(settings.cells, setup.request.slot_context or settings.cells)
    saved_cells = min(window_cells(setup, settings), slot_tokens)
    if dialect.late:
        saved_cells = min(saved_cells, model.window)
    window_bytes = saved_cells * (caches.window_cell_bytes + _CELL_HEADER_BYTES)
    state_bytes = window_bytes + caches.slot_state_bytes
    makes_checkpoints = caches.slot_state_bytes or (model.window and not setup.request.swa_full)
    checkpoint_bytes = state_bytes if makes_checkpoints else 0
    if dialect.draft_per_slot:
        draft_token_bytes = 0  # such builds do not save the draft's cache
    elif checkpoint_bytes and not dialect.late:
        checkpoint_bytes += draft_token_bytes * slot_tokens
    header_bytes = _CELL_HEADER_BYTES if caches.full_cell_bytes else 0
    return Saved(
        slots=settings.slots,
        slot_tokens=slot_tokens,
        total_tokens=settings.cells * settings.streams,
        token_bytes=caches.full_cell_bytes + header_bytes + draft_token_bytes,
        state_bytes=state_bytes,
        checkpoint_bytes=checkpoint_bytes,
        spare_checkpoints=int(setup.request.speculative),
        strict=dialect.late,
    )
