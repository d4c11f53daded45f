"""Identifies the kind of a draft file, and which parts of it and of the main model it runs."""

from dataclasses import replace
from functools import lru_cache

from llamafit.model.shape import Block, Model

MTP, SIMPLE = "draft-mtp", "draft-simple"
DFLASH, DSPARK, EAGLE = "draft-dflash", "draft-dspark", "draft-eagle3"
# The file name prefix for each --spec-type, in the server's order of preference.
FILE_PREFIXES = {MTP: "mtp-", DSPARK: "dspark-", DFLASH: "dflash-", EAGLE: "eagle3-"}

_NOT_RUN = Block(heads=0, kv_heads=0, head_k=0, head_v=0, sliding=False, state_bytes=0, nextn=False)


def kind_of(draft: Model) -> str | None:
    """The --spec-type that a draft's header implies (common_speculative_types_from_gguf).

    None for a standalone model.
    """
    if kind := draft.traits.draft_kind:
        return DSPARK if kind == DFLASH and _has_tensor(draft, "markov_w1.weight") else kind
    return MTP if _has_tensor(draft, f"blk.{len(draft.blocks) - 1}.nextn.eh_proj.weight") else None


def can_run_mtp(model: Model) -> bool:
    return model.traits.draft_kind == MTP or any(block.nextn for block in model.blocks)


def borrows_output(draft: Model) -> bool:
    """Whether the draft computes its logits with the main model's output tensor."""
    return draft.traits.draft_kind in (DFLASH, EAGLE) and not _has_tensor(draft, "output.weight")


@lru_cache(maxsize=4)
def nextn_part(model: Model) -> Model:
    """The model as an MTP context sees it: only the NextN blocks run and have a cache."""
    if not any(block.nextn for block in model.blocks):
        return model
    blocks = tuple(b._replace(nextn=False) if b.nextn else _NOT_RUN for b in model.blocks)
    window = model.window if any(block.sliding for block in blocks) else 0
    return replace(model, blocks=blocks, window=window, state_width=0)


@lru_cache(maxsize=4)
def add_borrowed_output(draft: Model, model: Model) -> Model:
    """The draft plus the main model's output tensor, which sizes buffers but adds no weights."""
    output = model.output_tensor
    if not output:
        return draft
    borrowed = output._replace(name="output.weight", size_bytes=0)
    return replace(draft, tensors=(*draft.tensors, borrowed))


def borrowed_cache_blocks(model: Model) -> list[int]:
    """Return the blocks whose caches an assistant draft reads, in order.

    Such a draft attends to the last sliding-window cache and the last full cache.
    """
    last = {b.sliding: index for index, b in enumerate(model.blocks) if b.kv_heads and not b.nextn}
    return sorted(last.values())


def _has_tensor(model: Model, tensor_name: str) -> bool:
    return tensor_name in model.tensors_by_name
