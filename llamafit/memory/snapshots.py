"""The caches in RAM, which grow as the server is used: context checkpoints and the prompt cache."""

from typing import NamedTuple

from llamafit.memory.caches import CacheSizes, streams, window_cells
from llamafit.memory.configuration import Configuration
from llamafit.units import MIB

_CELL_HEADER_BYTES = 12
_MIN_USEFUL_TOKENS = 512


class RamCacheLimits(NamedTuple):
    checkpoints: int
    cache_ram_mib: int


class SlotSnapshot(NamedTuple):
    """The sizes of the state that the server saves for a slot."""

    slots: int
    slot_tokens: int
    conversation_tokens: int  # the same, but at most what the server accepts
    total_tokens: int
    token_bytes: int
    state_bytes: int  # windows and recurrent state, which do not grow with the conversation
    checkpoint_bytes: int  # 0 if the model needs no checkpoints
    spare_checkpoints: int  # speculative decoding keeps one extra
    strict: bool  # the prompt cache evicts before it saves

    def entry_bytes(self, tokens: int, checkpoints: int) -> int:
        """The size of one conversation in the prompt cache. Mirrors server_prompt_cache::alloc."""
        tokens = min(tokens, self.slot_tokens)
        return tokens * self.token_bytes + self.state_bytes + checkpoints * self.checkpoint_bytes

    def min_prompt_cache_bytes(self, checkpoints: int) -> int:
        """The peak size of the smallest prompt cache that is useful and stays within its limit."""
        if self.strict:
            return self.entry_bytes(_MIN_USEFUL_TOKENS, min(checkpoints, 1))
        return 2 * self.entry_bytes(self.slot_tokens, checkpoints)

    def total_bytes(self, limits: RamCacheLimits) -> int:
        return self.checkpoints_bytes(limits) + self.prompt_cache_bytes(limits)

    def checkpoints_bytes(self, limits: RamCacheLimits) -> int:
        return self.slots * (limits.checkpoints + self.spare_checkpoints) * self.checkpoint_bytes

    def prompt_cache_bytes(self, limits: RamCacheLimits) -> int:
        largest = self.entry_bytes(self.slot_tokens, limits.checkpoints)
        limit = limits.cache_ram_mib * MIB
        if not limit or not largest:
            return 0
        # Without a strict limit, an entry is added before any is evicted, and the last is never
        # evicted.
        return limit if self.strict else max(limit, largest) + largest


def size_snapshot(
    config: Configuration, caches: CacheSizes, draft: SlotSnapshot | None = None
) -> SlotSnapshot:
    """Mirrors llama_kv_cache::state_write and the server's create_checkpoint."""
    model, build, cache = config.model, config.build, config.cache
    saved_cells = min(window_cells(config), cache.slot_tokens)
    if build.has_window_sized_checkpoints:
        saved_cells = min(saved_cells, model.window)
    window_bytes = saved_cells * (caches.window_cell_bytes + _CELL_HEADER_BYTES)
    state_bytes = window_bytes + caches.slot_state_bytes
    if config.correction.state_bytes is None:
        state_bytes += min(model.possible_window, cache.slot_tokens) * caches.full_cell_bytes
    makes_checkpoints = caches.slot_state_bytes or (model.window and not cache.swa_full)
    draft_token_bytes = 0
    if draft and not build.has_draft_context_per_slot:  # such builds do not save the draft's cache
        draft_token_bytes = draft.token_bytes
        state_bytes += draft.state_bytes
    checkpoint_bytes = state_bytes if makes_checkpoints else 0
    if checkpoint_bytes and not build.checkpoints_omit_draft_cache:
        checkpoint_bytes += draft_token_bytes * cache.slot_tokens
    header_bytes = _CELL_HEADER_BYTES if caches.full_cell_bytes else 0
    return SlotSnapshot(
        slots=cache.slots,
        slot_tokens=cache.slot_tokens,
        conversation_tokens=config.conversation_tokens,
        total_tokens=cache.cells * streams(config),
        token_bytes=caches.full_cell_bytes + header_bytes + draft_token_bytes,
        state_bytes=state_bytes,
        checkpoint_bytes=checkpoint_bytes,
        spare_checkpoints=1 if config.speculation else 0,
        strict=build.has_strict_prompt_cache,
    )
