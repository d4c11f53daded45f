"""What a draft file is, and which parts of it and of its model it runs."""

from dataclasses import replace
from functools import lru_cache

from llamafit.model.shape import Block, Model

MTP = "draft-mtp"
DFLASH, DSPARK, EAGLE = "draft-dflash", "draft-dspark", "draft-eagle3"
# How a repository names the file for each --spec-type, in the order that the server prefers.
FILE_PREFIXES = {MTP: "mtp-", DSPARK: "dspark-", DFLASH: "dflash-", EAGLE: "eagle3-"}

_NOT_RUN = Block(heads=0, kv_heads=0, head_k=0, head_v=0, sliding=False, state_bytes=0, nextn=False)


def kind_of(draft: Model) -> str | None:
    """The --spec-type that its header calls for (common_speculative_types_from_gguf).

    None for a whole model, which drafts on its own.
    """
    if kind := draft.traits.draft_kind:
        return DSPARK if kind == DFLASH and _has(draft, "markov_w1.weight") else kind
    return MTP if _has(draft, f"blk.{len(draft.blocks) - 1}.nextn.eh_proj.weight") else None


def can_run_mtp(model: Model) -> bool:
    return model.traits.draft_kind == MTP or any(block.nextn for block in model.blocks)


def borrows_output(draft: Model) -> bool:
    """Whether it computes its logits with its model's output tensor."""
    return draft.traits.draft_kind in (DFLASH, EAGLE) and not _has(draft, "output.weight")


@lru_cache(maxsize=4)
def nextn_part(model: Model) -> Model:
    """The model as an MTP context sees it: only the NextN blocks run, and have a cache."""
    if not any(block.nextn for block in model.blocks):
        return model
    blocks = tuple(b._replace(nextn=False) if b.nextn else _NOT_RUN for b in model.blocks)
    window = model.window if any(block.sliding for block in blocks) else 0
    return replace(model, blocks=blocks, window=window, state_width=0)


@lru_cache(maxsize=4)
def with_output_of(draft: Model, model: Model) -> Model:
    """The borrowed tensor takes no memory again, but its shape and type size the buffers."""
    tensors = {tensor.name: tensor for tensor in model.tensors}
    output = tensors.get("output.weight") or tensors.get("token_embd.weight")
    if not output:
        return draft
    borrowed = output._replace(name="output.weight", size_bytes=0)
    return replace(draft, tensors=(*draft.tensors, borrowed))


def first_cache_read(model: Model) -> int:
    """The earlier of the last windowed and the last full cache, which an assistant attends to."""
    last = {b.sliding: index for index, b in enumerate(model.blocks) if b.kv_heads and not b.nextn}
    return min(last.values(), default=len(model.blocks))


def _has(model: Model, tensor_name: str) -> bool:
    return any(tensor.name == tensor_name for tensor in model.tensors)
