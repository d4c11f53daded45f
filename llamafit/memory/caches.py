"""The KV cache and the recurrent state, block by block."""

from itertools import accumulate
from typing import NamedTuple

from llamafit.memory.setup import Settings, Setup
from llamafit.model.shape import Block
from llamafit.model.types import CACHE_TYPES
from llamafit.units import round_up


class Caches(NamedTuple):
    """Running sums over the units, as in `Layout`."""

    kv_before: list[int]
    recurrent_before: list[int]
    draft_before: list[int]  # the NextN blocks' cache, and state kept to undo a draft
    largest_kv_bytes: int
    full_cell_bytes: int  # one token in all blocks without a window
    window_cell_bytes: int
    slot_state_bytes: int


def full_cells(setup: Setup, settings: Settings) -> int:
    if setup.model.largest_state_bytes and setup.dialect.hybrid_streams_are_whole:
        return round_up(settings.context, 256)
    return settings.cells


def window_cells(setup: Setup, settings: Settings) -> int:
    """Mirrors the constructor of llama_kv_cache_iswa."""
    if not setup.model.window or setup.request.swa_full:
        return settings.cells if setup.model.window else 0
    windows = setup.model.window * (settings.slots if settings.unified else 1)
    return round_up(min(settings.cells, windows + settings.ubatch), 256)


def cell_bytes(setup: Setup, settings: Settings, block: Block) -> int:
    """One token in one block. Mirrors the constructor of llama_kv_cache."""
    model = setup.model
    k_width, v_width = block.kv_heads * block.head_k, block.kv_heads * block.head_v
    if model.latent and not setup.dialect.latent_has_v:
        v_width = 0
    elif v_width and not settings.flash:
        v_width = max(other.kv_heads * other.head_v for other in model.attention)
    return (k_width * CACHE_TYPES[settings.type_k] + v_width * CACHE_TYPES[settings.type_v]) // 32


def size_caches(setup: Setup, settings: Settings) -> Caches:
    model, request, correction = setup.model, setup.request, setup.correction
    cells = {False: full_cells(setup, settings), True: window_cells(setup, settings)}
    per_cell = {block: cell_bytes(setup, settings, block) for block in set(model.blocks)}
    # Mirrors llama_memory_recurrent, which keeps a state for each token that it may take back.
    undoable = any(
        kind.startswith("draft-") and kind != "draft-simple" for kind in request.speculation
    )
    states = settings.slots * (1 + setup.draft_tokens * (undoable and model.traits.rolls_back))
    spare_states = settings.slots * (request.speculative and not setup.dialect.late)
    measured = correction.state_bytes is not None
    spread_bytes = (correction.state_bytes or 0) // len(model.blocks)

    kv, recurrent, draft = [], [], []
    cell_totals = {False: 0, True: 0}
    for block in model.blocks:
        cell = 0 if measured and block.sliding else int(per_cell[block] * correction.kv_scale)
        size = cell * cells[block.sliding] * settings.streams
        kv.append(0 if block.nextn else size)
        recurrent.append(spread_bytes if measured else block.state_bytes * states)
        draft.append(size * (block.nextn and request.mtp) + block.state_bytes * spare_states)
        cell_totals[block.sliding] += 0 if block.nextn else cell
    kv_before, recurrent_before, draft_before = (
        list(accumulate([*sizes, 0], initial=0)) for sizes in (kv, recurrent, draft)
    )
    slot_state = sum(block.state_bytes for block in model.blocks)
    if correction.state_bytes is not None:  # one slot may hold all of a unified cache
        slot_state = correction.state_bytes // settings.streams
    full_cell, window_cell = cell_totals[False], cell_totals[True]
    return Caches(
        kv_before, recurrent_before, draft_before, max(kv), full_cell, window_cell, slot_state
    )
