"""A language model, reduced to the sizes that decide its memory."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple

from llamafit.errors import InputError
from llamafit.model.architectures import ARCHITECTURES, DEEPSEEK_DFLASH, UNKNOWN, Architecture
from llamafit.model.header import Header, Keys, Skipped, Tensor
from llamafit.model.state import INDEXED_RATIO, state_bytes_by_block, state_width
from llamafit.model.types import type_tables

MAX_BLOCKS = 4096
_POOLINGS = {1: "mean", 2: "cls", 3: "last", 4: "rank"}


class Block(NamedTuple):
    heads: int
    kv_heads: int  # 0 where the block has no KV cache of its own
    head_k: int
    head_v: int
    sliding: bool
    state_bytes: int  # one slot's recurrent state
    nextn: bool  # only runs to draft tokens
    index_width: int = 0  # what an indexer caches beside each cell
    compression: int = 0  # tokens to one cell of a second cache, which has no window


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    quant: str
    architecture: str
    traits: Architecture
    tensors: tuple[Tensor, ...]
    blocks: tuple[Block, ...]
    trained_context: int
    window: int
    width: int
    vocabulary: int
    ffn_width: int
    expert_width: int
    experts: int
    experts_used: int
    pooling: str  # how the file would make one embedding of an input, in the words of --pooling
    latent: bool  # MLA: V is a view of K
    state_width: int  # the widest activation of a recurrent block
    residual_streams: int = 1  # hyper-connections carry several, each of the model's width
    layer_input_width: int = 0  # of the embeddings that a token has for each block, together
    possible_window: int = 0  # the file has a window, and we do not know which blocks use it
    tapped_layers: int = 0  # of a draft: how many of its model's layers it reads the inputs of

    @property
    def pools(self) -> bool:
        """One embedding an input, not one a token."""
        return self.pooling != "none"

    @property
    def layer_count(self) -> int:
        """What -ngl counts: the blocks, and the output layer after them."""
        return len(self.blocks) + 1

    def set_layer_count(self, count: int) -> "Model":
        """A looped model's added layers come after its blocks, with a cache and no weights."""
        return replace(self, blocks=tuple(islice(cycle(self.blocks), max(count - 1, 1))))

    @cached_property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    @cached_property
    def bits_per_weight(self) -> float:
        return 8 * self.size_bytes / max(sum(math.prod(t.shape) for t in self.tensors), 1)

    @cached_property
    def attention(self) -> frozenset[Block]:
        """The distinct kinds of block that attend."""
        return frozenset(b for b in self.blocks if b.heads and (b.kv_heads or not b.state_bytes))

    @cached_property
    def most_heads(self) -> int:
        return max((block.heads for block in self.attention), default=0)

    @cached_property
    def has_kv(self) -> bool:
        return any(block.kv_heads for block in self.blocks)

    @cached_property
    def largest_state_bytes(self) -> int:
        return max(block.state_bytes for block in self.blocks)


def read_model(name: str, header: Header, overrides: Iterable[tuple[str, object]] = ()) -> Model:
    """Mirrors llama_model::load_hparams. `overrides` are those of --override-kv."""
    metadata: dict[str, Any] = header.metadata | dict(overrides)
    architecture = str(metadata.get("general.architecture", ""))
    keys = Keys(name, metadata, architecture)
    _check_kind(name, header, keys)
    traits = _traits(keys)
    blocks = _blocks(keys, traits, _nextn_blocks(keys, header))
    tokens = metadata.get("tokenizer.ggml.tokens")
    width = keys.required("embedding_length")
    return Model(
        name=str(metadata.get("general.name") or os.path.basename(name))[:120],
        quant=type_tables().quant_names.get(metadata.get("general.file_type", -1), ""),
        architecture=architecture,
        traits=traits,
        tensors=header.tensors,
        blocks=blocks,
        trained_context=keys.required("context_length"),
        window=_window(keys, traits) if any(block.sliding for block in blocks) else 0,
        width=width,
        vocabulary=keys("vocab_size", tokens.length if isinstance(tokens, Skipped) else 0),
        ffn_width=max(keys("feed_forward_length"), keys("expert_shared_feed_forward_length")),
        expert_width=keys("expert_feed_forward_length") or keys("feed_forward_length"),
        experts=keys("expert_count"),
        experts_used=keys("expert_used_count"),
        pooling=_pooling(keys),
        latent=traits.keys_are_values
        or bool(keys("attention.key_length_mla") and keys("attention.value_length_mla")),
        state_width=state_width(keys, traits),
        residual_streams=keys("hyper_connection.count") or 1,
        layer_input_width=keys("embedding_length_per_layer_input") * len(blocks),
        possible_window=keys("attention.sliding_window") if traits is UNKNOWN else 0,
        tapped_layers=len(keys.listed("target_layers")),
    )


def _pooling(keys: Keys) -> str:
    number = keys.raw("pooling_type")
    return _POOLINGS.get(number, "none") if isinstance(number, int) else "none"


def _traits(keys: Keys) -> Architecture:
    if keys.prefix == "dflash" and keys("hyper_connection.count"):
        return DEEPSEEK_DFLASH
    return ARCHITECTURES.get(keys.prefix, UNKNOWN)


def _check_kind(name: str, header: Header, keys: Keys) -> None:
    kind = header.metadata.get("general.type")
    if keys.prefix == "clip" or kind == "mmproj":
        problem = "is a projector. Name the model, and pass this file with --mmproj."
    elif kind == "adapter":
        problem = "is a LoRA adapter. Name the model, and pass this file with --lora."
    elif keys.prefix == "controlvector":
        problem = "is a control vector. Name the model, and pass this file with --control-vector."
    elif not header.tensors:
        problem = "holds only a vocabulary and no weights. Name the whole model."
    elif keys.raw("block_count") is None and keys.prefix not in ARCHITECTURES:
        problem = (
            f"is not a language model (its architecture is {keys.prefix or 'not given'}). "
            "llama-server cannot run image models."
        )
    else:
        return
    raise InputError(f"{name} {problem}")


def _nextn_blocks(keys: Keys, header: Header) -> int:
    """Some files announce NextN blocks that were left out, and end in an ordinary block."""
    announced = keys("nextn_predict_layers")
    if not announced:
        return 0
    last = f"blk.{keys('block_count') - 1}."
    names = [tensor.name for tensor in header.tensors if tensor.name.startswith(last)]
    return 0 if names and not any(".nextn." in name for name in names) else announced


def _blocks(keys: Keys, traits: Architecture, nextn_blocks: int) -> tuple[Block, ...]:
    count = keys.required("block_count", MAX_BLOCKS)
    heads = keys.per_block("attention.head_count", count, [0] * count)
    kv_heads = keys.per_block("attention.head_count_kv", count, heads)
    ffn_widths = keys.per_block("feed_forward_length", count, [0] * count)
    interval = keys("full_attention_interval") or traits.interval
    by_interval = keys.per_block(
        "attention.recurrent_layers", count, [(i + 1) % interval for i in range(count)]
    )
    head = keys("embedding_length") // (heads[0] or max(heads)) if any(heads) else 0
    full = keys("attention.key_length", head), keys("attention.value_length", head)
    windowed = (
        keys("attention.key_length_swa", full[0]),
        keys("attention.value_length_swa", full[1]),
    )
    sliding = _sliding(keys, traits, count)
    ratios = [0] * count
    if traits.compresses:
        ratios = keys.per_block("attention.compress_ratios", count, ratios)
    index_widths = _index_widths(keys, traits, ratios)
    state_bytes = state_bytes_by_block(keys, traits, ratios, index_widths)
    main_blocks = count - nextn_blocks
    shared_blocks = 0 if traits.borrows_cache else keys("attention.shared_kv_layers")
    cached_blocks = traits.cached_blocks or count - shared_blocks

    blocks = []
    for i in range(count):
        nextn = i >= main_blocks
        recurrent = {
            "all": True,
            "beside": True,
            "interval": bool(by_interval[i]),
            "no heads": not kv_heads[i],
            "no heads or FFN": not kv_heads[i] and not ffn_widths[i],
        }[traits.recurrent] and (traits.state is not None and not nextn)
        only_ffn = traits.recurrent == "no heads or FFN" and ffn_widths[i] > 0 and not nextn
        attends = (traits.recurrent == "beside" or not recurrent) and not only_ffn
        cached = attends and traits.cache and i < cached_blocks
        head_k, head_v = windowed if sliding[i] else full
        blocks.append(
            Block(
                heads=heads[i] if attends else 0,
                kv_heads=kv_heads[i] if cached else 0,
                head_k=head_k,
                head_v=head_v,
                sliding=sliding[i] and attends,
                state_bytes=state_bytes[i] if recurrent or ratios[i] else 0,
                nextn=nextn,
                index_width=index_widths[i] if cached and kv_heads[i] else 0,
                compression=ratios[i],
            )
        )
    # A looped model runs its blocks again, and each run is a layer with a cache of its own.
    return tuple(blocks) * max(min(keys("num_loops"), MAX_BLOCKS // count), 1)


def _index_widths(keys: Keys, traits: Architecture, ratios: list[int]) -> list[int]:
    width, count = traits.index_keys * keys("attention.indexer.key_length"), len(ratios)
    if traits.compresses:
        return [width if ratio == INDEXED_RATIO else 0 for ratio in ratios]
    # The other blocks reuse the cells that an earlier one picked.
    has_own = keys.per_block("attention.indexer.types", count, [1] * count)
    return [width if own else 0 for own in has_own]


def _window(keys: Keys, traits: Architecture) -> int:
    window = keys("attention.sliding_window", traits.default_window)
    return window and (traits.fixed_window or window)


def _sliding(keys: Keys, traits: Architecture, count: int) -> list[bool]:
    never = [False] * count
    if not traits.slides or not _window(keys, traits):
        return never
    if traits.slides_with_blocks not in (0, count):
        return never
    pattern = "attention.sliding_window_pattern"
    if type(keys.raw(pattern)) is tuple:
        return [bool(slides) for slides in keys.per_block(pattern, count, [0] * count)]
    if traits.period == 1:
        return [True] * count
    period = keys(pattern, traits.period)
    dense = 0 if traits.dense_first else period - 1
    return [i % period != dense for i in range(count)] if period else never
