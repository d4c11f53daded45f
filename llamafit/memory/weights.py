"""Which layer each tensor belongs to, and which of them llamafit may move to the host."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from llamafit.machine.pools import HOST
from llamafit.model.header import Tensor
from llamafit.model.shape import Model
from llamafit.request import Override

_INPUTS = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.")
_BLOCK = re.compile(r"blk\.([0-9]{1,6})\.([^.]*)")
_EXPERTS = re.compile(r"ffn_(up|down|gate|gate_up)_(ch)?exps")
_DENSE = re.compile(r"ffn_(up|down|gate)(_shexp)?")
# Matrices that the CPU backend copies into a layout of its own (ggml-cpu/repack.cpp).
_REPACKED = ("Q4_0", "Q4_K", "IQ4_NL", "MXFP4", "Q2_K")
_REPACKED_ON_ARM = (*_REPACKED, "Q5_K", "Q6_K", "Q8_0")


class Piece(NamedTuple):
    """A matrix with its bias and scale: the smallest thing that llamafit moves."""

    unit: int
    stem: str
    expert: bool
    size_bytes: int
    lora_bytes: int
    read_bytes: float  # for each token


@dataclass(frozen=True, eq=False)
class Layout:
    """The `*_before` lists are running sums: units a to b hold `list[b] - list[a]`."""

    size_before: list[int]
    lora_before: list[int]
    read_before: list[float]
    experts: tuple[Piece, ...]
    dense: tuple[Piece, ...]
    # Tensors whose place is settled: the inputs, and those that the user's overrides match.
    placed_bytes: Counter[tuple[str, str]]  # by place and kind
    placed_read: dict[str, float]
    overridden_bytes: int  # on the host
    overridden_units: set[int]
    placed_expert_bytes: int  # on the host
    largest_placed_bytes: int  # on the host
    largest_dense_bytes: int
    largest_expert_bytes: int
    largest_block_bytes: int  # of any tensor in a block
    output: Tensor | None
    tied: bool

    def output_is_repacked(self, arm: bool) -> bool:
        return bool(self.output and self.output.type in (_REPACKED_ON_ARM if arm else _REPACKED))


def place_of(buffer: str) -> str:
    return HOST if buffer.startswith("CPU") or buffer.endswith("_Host") else buffer


def repacked_bytes(model: Model, arm: bool) -> int:
    types = _REPACKED_ON_ARM if arm else _REPACKED
    return sum(
        t.size_bytes for t in model.tensors if t.type in types and not t.name.startswith(_INPUTS)
    )


@lru_cache(maxsize=4)
def lay_out(
    model: Model,
    overrides: tuple[Override, ...],
    adapters: tuple[tuple[str, int], ...],
    loads_nextn: bool,
) -> Layout:
    """Mirrors llama_model_loader::create_tensor."""
    output_unit = len(model.blocks)
    rules = [(re.compile(pattern), buffer) for pattern, buffer in overrides]
    lora: Counter[str] = Counter()
    for base, size_bytes in adapters:
        lora[base] += size_bytes
    by_name = {tensor.name: tensor for tensor in model.tensors}
    tied = "output.weight" not in by_name and model.traits.cache
    output = by_name.get("token_embd.weight" if tied else "output.weight")

    sizes, loras, reads = (
        [0] * (output_unit + 1),
        [0] * (output_unit + 1),
        [0.0] * (output_unit + 1),
    )
    pieces: dict[tuple[int, str], Piece] = {}
    placed: Counter[tuple[str, str]] = Counter()
    placed_read: dict[str, float] = {}
    overridden = placed_experts = largest_placed = largest_block = 0
    overridden_units = set()
    # A tied model loads its embedding a second time, as the output layer.
    loaded = [(tensor, tensor.name.startswith(_INPUTS)) for tensor in model.tensors]
    for tensor, is_input in loaded + ([(output, False)] if tied and output else []):
        block = _BLOCK.match(tensor.name)
        unit, stem = (min(int(block[1]), output_unit), block[2]) if block else (output_unit, "")
        nextn = unit < output_unit and model.blocks[unit].nextn
        if nextn and not loads_nextn:
            continue
        expert = bool(_EXPERTS.fullmatch(stem))
        size, extra = tensor.size_bytes, lora[tensor.name]
        share = min(model.experts_used / model.experts, 1) if expert and model.experts else 1
        read = 0 if is_input or nextn else size * share
        place = next((buffer for rule, buffer in rules if rule.search(tensor.name)), None)
        if place or is_input:
            place = place_of(place or "CPU")
            placed[place, "weights"] += size
            placed[place, "lora"] += extra
            placed_read[place] = placed_read.get(place, 0) + read
            if place == HOST and not is_input:
                largest_placed = max(largest_placed, size)
                overridden += size
                overridden_units.add(unit)
                placed_experts += size * expert
            continue
        sizes[unit] += size
        loras[unit] += extra
        reads[unit] += read
        if block and not nextn:
            largest_block = max(largest_block, size)
        if expert or _DENSE.fullmatch(stem):
            *_, size_so_far, lora_so_far, read_so_far = pieces.get((unit, stem), (0, 0, 0.0))
            pieces[unit, stem] = Piece(
                unit, stem, expert, size + size_so_far, extra + lora_so_far, read + read_so_far
            )

    experts = tuple(sorted(piece for piece in pieces.values() if piece.expert))
    dense = tuple(sorted(piece for piece in pieces.values() if not piece.expert))
    return Layout(
        size_before=list(accumulate(sizes, initial=0)),
        lora_before=list(accumulate(loras, initial=0)),
        read_before=list(accumulate(reads, initial=0.0)),
        experts=experts,
        dense=dense,
        placed_bytes=+placed,
        placed_read=placed_read,
        overridden_bytes=overridden,
        overridden_units=overridden_units,
        placed_expert_bytes=placed_experts,
        largest_placed_bytes=largest_placed,
        largest_dense_bytes=max((piece.size_bytes for piece in dense), default=0),
        largest_expert_bytes=max((piece.size_bytes for piece in experts), default=0),
        largest_block_bytes=largest_block,
        output=output,
        tied=tied,
    )
