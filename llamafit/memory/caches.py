"""The KV cache and the recurrent state, block by block."""

from itertools import accumulate
from typing import NamedTuple

from llamafit.core.cache_types import bytes_of_32
from llamafit.core.units import round_up
from llamafit.memory.configuration import CELL_PADDING, Configuration
from llamafit.model.shape import Block


class CacheSizes(NamedTuple):
    """The lists are running sums over the layers, as in `WeightLayout`."""

    kv_before: list[int]
    recurrent_before: list[int]
    draft_before: list[int]  # the NextN blocks' cache, and state kept to undo a draft
    largest_kv_bytes: int
    full_cell_bytes: int  # one token in all blocks without a window
    window_cell_bytes: int
    slot_state_bytes: int


def full_cells(config: Configuration) -> int:
    if config.model.largest_state_bytes and config.build.hybrid_slots_get_whole_context:
        return round_up(config.cache.context, CELL_PADDING)
    return config.cache.cells


def window_cells(config: Configuration) -> int:
    """Mirrors the constructor of llama_kv_cache_iswa."""
    window, cache = config.model.window, config.cache
    if not window:
        return 0
    if cache.swa_full:
        return cache.cells
    windows = window * cache.slots if cache.shared else window
    return round_up(min(cache.cells, windows + config.ubatch), CELL_PADDING)


def block_cells(config: Configuration, block: Block) -> int:
    return window_cells(config) if block.sliding else full_cells(config)


def cell_bytes(config: Configuration, block: Block) -> int:
    """One token in one block. Mirrors the constructor of llama_kv_cache."""
    model, cache = config.model, config.cache
    k_width, v_width = block.kv_heads * block.head_k, block.kv_heads * block.head_v
    if model.latent and not config.build.latent_cache_has_v:
        v_width = 0
    elif v_width and not cache.flash:
        v_width = max(other.kv_heads * other.head_v for other in model.attention)
    return (k_width * bytes_of_32(cache.type_k) + v_width * bytes_of_32(cache.type_v)) // 32


def size_caches(config: Configuration) -> CacheSizes:
    blocks, cache, probed_state = config.model.blocks, config.cache, config.correction.state_bytes
    per_cell = {block: _corrected_cell_bytes(config, block) for block in set(blocks)}
    per_block = {b: per_cell[b] * block_cells(config, b) * cache.streams for b in per_cell}
    kv = [0 if block.nextn else per_block[block] for block in blocks]

    if probed_state is None:
        states = _recurrent_states(config)
        recurrent = [block.state_bytes * states for block in blocks]
        slot_state_bytes = sum(block.state_bytes for block in blocks)
    else:
        recurrent = [probed_state // len(blocks)] * len(blocks)
        slot_state_bytes = probed_state // cache.streams  # one slot may hold all of a shared cache

    draft = [0] * len(blocks)
    if config.speculation and not config.build.keeps_draft_undo_state_in_ram:
        draft = [block.state_bytes * cache.slots for block in blocks]
    if config.uses_own_nextn:
        for index, block in enumerate(blocks):
            draft[index] += per_block[block] if block.nextn else 0

    return CacheSizes(
        kv_before=_running_sums(kv),
        recurrent_before=_running_sums(recurrent),
        draft_before=_running_sums(draft),
        largest_kv_bytes=max(kv),
        full_cell_bytes=sum(per_cell[b] for b in blocks if not b.nextn and not b.sliding),
        window_cell_bytes=sum(per_cell[b] for b in blocks if not b.nextn and b.sliding),
        slot_state_bytes=slot_state_bytes,
    )


def _corrected_cell_bytes(config: Configuration, block: Block) -> int:
    if block.sliding and config.correction.state_bytes is not None:
        return 0  # the windows are part of the state that the probe found
    return int(cell_bytes(config, block) * config.correction.kv_scale)


def _recurrent_states(config: Configuration) -> int:
    """Mirrors llama_memory_recurrent, which keeps a state for each token that it may take back."""
    speculation = config.speculation
    if speculation and speculation.rolls_back_state and config.model.traits.rolls_back:
        return config.sampled_tokens
    return config.cache.slots


def _running_sums(block_sizes: list[int]) -> list[int]:
    return list(accumulate([*block_sizes, 0], initial=0))  # the output layer has no cache
