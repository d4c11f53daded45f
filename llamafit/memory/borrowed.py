"""Lists the tensors of the main model that a draft uses. It aborts without their devices."""

import re
from functools import lru_cache
from typing import NamedTuple

from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.values import Override
from llamafit.memory.weights import place_of
from llamafit.model import drafts
from llamafit.model.shape import Model

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


class Borrowed(NamedTuple):
    """A weight, or one layer's KV cache."""

    weight: str | None  # the tensor's name; None for a cache
    layer: int
    place: str | None  # None: it is where its layer is


@lru_cache(maxsize=16)
def borrowed_tensors(
    draft: Model, model: Model, overrides: tuple[Override, ...], kv_offload: bool
) -> tuple[Borrowed, ...]:
    """Return what the draft takes from the model, but for what is in RAM whatever the layers."""

    def overridden_place(name: str) -> str | None:
        for pattern, buffer in overrides:
            if re.search(pattern, name):
                return place_of(buffer)
        return None

    found = []
    if drafts.borrows_output(draft):
        name = _OUTPUT if _OUTPUT in model.tensors_by_name else _EMBEDDING
        found.append(Borrowed(name, len(model.blocks), overridden_place(name)))
    if _borrows_embedding(draft):
        found.append(Borrowed(_EMBEDDING, 0, overridden_place(_EMBEDDING) or HOST))
    if draft.traits.borrows_cache and kv_offload:
        found += [Borrowed(None, layer, None) for layer in drafts.borrowed_cache_blocks(model)]
    return tuple(tensor for tensor in found if tensor.place != HOST)


def _borrows_embedding(draft: Model) -> bool:
    if draft.traits.borrows_cache:  # an assistant's own embedding is only its output
        return True
    is_head = draft.traits.draft_kind in (drafts.DFLASH, drafts.EAGLE)
    return is_head and _EMBEDDING not in draft.tensors_by_name
