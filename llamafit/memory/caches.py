"""Sizes the KV cache and the recurrent state, block by block."""

from itertools import accumulate
from typing import NamedTuple

from llamafit.llamacpp.cache_types import bytes_of_32
from llamafit.memory.configuration import CELL_PADDING, Configuration
from llamafit.model.shape import Block
from llamafit.units import round_up


class CacheSizes(NamedTuple):
    """Sizes of the caches. The lists are running sums over the layers, as in `WeightLayout`."""

    kv_before: list[int]
    recurrent_before: list[int]
    undo_before: list[int]  # state kept to undo a draft
    largest_kv_bytes: int
    full_cell_bytes: int  # per token, over all blocks without a sliding window
    window_cell_bytes: int
    slot_state_bytes: int


class KvParts(NamedTuple):
    """The KV cache's size in a form to show the user: cells * cell_bytes + window_bytes."""

    cells: int  # of the blocks without a window, in all streams
    cell_bytes: int
    window_bytes: int


def kv_parts(config: Configuration) -> KvParts:
    caches, cells = size_caches(config), full_cells(config) * config.cache.streams
    window_bytes = caches.kv_before[-1] - cells * caches.full_cell_bytes
    return KvParts(cells, caches.full_cell_bytes, window_bytes)


def streams(config: Configuration) -> int:
    """The number of separate KV caches, allowing for models that never use unified KV."""
    return config.cache.slots if config.model.traits.never_shares_cache else config.cache.streams


def full_cells(config: Configuration) -> int:
    """The cells per stream in a block without a sliding window."""
    if config.model.largest_state_bytes and config.build.hybrid_slots_get_whole_context:
        return round_up(config.cache.context, CELL_PADDING)
    return config.cache.cells


def window_cells(config: Configuration) -> int:
    """The cells per stream in a sliding-window block. Mirrors llama_kv_cache_iswa's constructor."""
    window, cache = config.model.window, config.cache
    if not window:
        return 0
    if cache.swa_full:
        return cache.cells
    windows = window * cache.slots // streams(config)
    return round_up(min(cache.cells, windows + config.ubatch), CELL_PADDING)


def block_cells(config: Configuration, block: Block) -> int:
    return window_cells(config) if block.sliding else full_cells(config)


def cell_bytes(config: Configuration, block: Block) -> int:
    """The bytes for one token in one block. Mirrors the constructor of llama_kv_cache."""
    model, cache = config.model, config.cache
    k_width, v_width = block.kv_heads * block.head_k, block.kv_heads * block.head_v
    if model.latent and not config.build.latent_cache_has_v:
        v_width = 0
    elif v_width and not cache.flash:
        v_width = max(other.kv_heads * other.head_v for other in model.attention)
    return (k_width * bytes_of_32(cache.type_k) + v_width * bytes_of_32(cache.type_v)) // 32


def size_caches(config: Configuration) -> CacheSizes:
    blocks, slots = config.model.blocks, config.cache.slots
    probed_state = config.correction.state_bytes
    per_block = {block: _block_cache(config, block) for block in set(blocks)}
    caches = [per_block[block] for block in blocks]
    kv = [cache.stream_bytes * streams(config) for cache in caches]

    if probed_state is None:
        states = recurrent_states(config)
        recurrent = [block.state_bytes * states for block in blocks]
        slot_state_bytes = sum(block.state_bytes for block in blocks)
    else:
        recurrent = [probed_state * slots // len(blocks)] * len(blocks)
        slot_state_bytes = probed_state
        if config.cache.unified and not config.build.has_window_sized_checkpoints:
            slot_state_bytes *= slots  # it may be a window, which one slot can fill entirely

    undo = [0] * len(blocks)
    if config.speculation and not config.build.keeps_draft_undo_state_in_ram:
        undo = [block.state_bytes * slots for block in blocks]

    return CacheSizes(
        kv_before=_running_sums(kv),
        recurrent_before=_running_sums(recurrent),
        undo_before=_running_sums(undo),
        largest_kv_bytes=max(kv),
        full_cell_bytes=sum(cache.token_bytes for cache in caches),
        window_cell_bytes=sum(cache.window_cell_bytes for cache in caches),
        slot_state_bytes=slot_state_bytes,
    )


class _BlockCache(NamedTuple):
    stream_bytes: int = 0
    token_bytes: int = 0  # the part that grows with each token
    window_cell_bytes: int = 0


def _block_cache(config: Configuration, block: Block) -> _BlockCache:
    if block.nextn:
        return _BlockCache()  # its cache belongs to the draft's context
    correction, cell = config.correction, cell_bytes(config, block)
    growing_cell = block.index_width * bytes_of_32(config.cache.type_k) // 32
    if block.compression or not block.sliding:
        growing_cell += cell
    growing_cell = int(growing_cell * correction.kv_scale)
    tokens_per_cell = block.compression or 1
    growing_cells = round_up(full_cells(config) // tokens_per_cell, CELL_PADDING)
    # A state size from a probe already includes the windows.
    window_cell = cell if block.sliding and correction.state_bytes is None else 0
    return _BlockCache(
        stream_bytes=growing_cell * growing_cells + window_cell * window_cells(config),
        token_bytes=growing_cell // tokens_per_cell,
        window_cell_bytes=window_cell,
    )


def recurrent_states(config: Configuration) -> int:
    """The number of recurrent states.

    Mirrors llama_memory_recurrent, which keeps one for each token that it may have to roll back.
    """
    speculation = config.speculation
    if speculation and speculation.rolls_back_state and config.model.traits.rolls_back:
        return config.sampled_tokens
    return config.cache.slots


def _running_sums(block_sizes: list[int]) -> list[int]:
    return list(accumulate([*block_sizes, 0], initial=0))  # the output layer has no cache
