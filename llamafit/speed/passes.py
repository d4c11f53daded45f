"""The time of one pass through a whole model, on one processor, part by part.

A pass takes one micro-batch: hundreds of a prompt's tokens, or one token of each reply. Its first
token waits for the weights to be read, and each further one only adds arithmetic.
"""

from functools import lru_cache
from math import hypot
from typing import NamedTuple

from llamafit.speed.processors import Processor
from llamafit.speed.workload import Attention, Matrices, Parts, Workload

# Without flash attention each score is written, normalised in place and read again, as a float.
_SCORE_TRAFFIC_BYTES = 16
_Q8_BYTES_PER_FLOP = 34 / 32 / 2  # wider weights are floats, whose kernels vary from build to build
_VECTOR_TOKENS = 8  # up to here the kernels take tokens one by one, and fill no tiles


class Pass(NamedTuple):
    tokens: float
    sequences: int  # each reads a cache of its own
    depth: float  # the tokens that each of them has behind it
    outputs: float  # the tokens that need logits
    queued: int = 1  # the passes that could start before this one has ended, itself included


class CacheFormat(NamedTuple):
    key_bytes: float  # for each value
    value_bytes: float
    flash: bool

    @property
    def quantized(self) -> bool:
        return min(self.key_bytes, self.value_bytes) < 2


@lru_cache(maxsize=1024)  # the candidates of one plan ask for the same few
def compute_seconds(work: Workload, batch: Pass, cache: CacheFormat, on: Processor) -> Parts:
    launches = work.launches if cache.flash else work.unfused_launches
    return Parts(
        blocks=launches * on.block_seconds,
        dense=_dense_seconds(work.dense, batch.tokens, on),
        experts=_expert_seconds(work, batch.tokens, on),
        output=_dense_seconds(work.output, batch.outputs, on),
        full_attention=_attention_seconds(work.full_attention, batch, cache, on),
        window_attention=_attention_seconds(work.window_attention, batch, cache, on),
        recurrence=_recurrence_seconds(work.state_bytes, batch, on),
    )


def weight_bytes(work: Workload, batch: Pass) -> Parts:
    """The weights that a pass needs, wherever they have to come from."""
    experts = work.experts.size_bytes * work.experts_in_use(batch.tokens)
    return Parts(dense=work.dense.size_bytes, experts=experts)


def cache_bytes(work: Workload, batch: Pass, cache: CacheFormat) -> Parts:
    """The cache and the state that a pass needs."""
    return Parts(
        full_attention=_cached_bytes(work.full_attention, batch, cache) * batch.sequences,
        window_attention=_cached_bytes(work.window_attention, batch, cache) * batch.sequences,
        recurrence=2 * work.state_bytes * batch.sequences,  # read, and written back
    )


def _read_seconds(size_bytes: float, flops: float, flops_per_second: float, on: Processor) -> float:
    """Reading overlaps with unpacking and multiplying, so the slower of the two counts most."""
    return hypot(size_bytes / on.bytes_per_second, flops / flops_per_second)


def _multiply_seconds(matrices: Matrices, on: Processor) -> float:
    """For one more token of a batch."""
    size_bytes = min(matrices.size_bytes, matrices.flops * _Q8_BYTES_PER_FLOP)
    return max(matrices.flops / on.matrix_flops, size_bytes * on.batch_byte_seconds)


def _dense_seconds(matrices: Matrices, tokens: float, on: Processor) -> float:
    first = _read_seconds(matrices.size_bytes, matrices.vector_flops, on.vector_flops, on)
    if tokens <= 1:
        return first * tokens
    further = _multiply_seconds(matrices, on) + matrices.activations * on.activation_seconds
    return first + (tokens - 1) * further


def _expert_seconds(work: Workload, tokens: float, on: Processor) -> float:
    """Each expert gets a few of the tokens, so experts gain most from a large micro-batch."""
    experts, in_use = work.experts, work.experts_in_use(tokens)
    reading = in_use * _read_seconds(experts.size_bytes, experts.vector_flops, on.vector_flops, on)
    routed = (tokens - 1) * work.expert_share
    tiled = max(tokens - _VECTOR_TOKENS, 0)
    padding = in_use * on.padding_tokens * tiled / (tiled + on.padding_tokens)
    multiplying = (routed + padding) * _multiply_seconds(experts, on)
    return reading + multiplying + routed * experts.activations * on.expert_activation_seconds


def _cells(attention: Attention, batch: Pass) -> float:
    if not attention.window:
        return batch.depth
    # A micro-batch is masked as a whole, so its tokens also pay for each other's windows.
    return min(batch.depth, attention.window + batch.tokens / batch.sequences / 2)


def _cached_bytes(attention: Attention, batch: Pass, cache: CacheFormat) -> float:
    cell_bytes = attention.keys * cache.key_bytes + attention.values * cache.value_bytes
    return cell_bytes * _cells(attention, batch)


def _attention_seconds(
    attention: Attention, batch: Pass, cache: CacheFormat, on: Processor
) -> float:
    cells = _cells(attention, batch)
    flops = attention.flops * cells
    # The kernels for a quantized cache unpack it once for each head. MLA's does so once for all.
    rates = on.quantized_attention if cache.quantized and not attention.latent else on.attention
    size_bytes = _cached_bytes(attention, batch, cache)
    first = _read_seconds(size_bytes, flops, rates.token_flops, on)
    further = _read_seconds(size_bytes / on.attention_tile_tokens, flops, rates.batch_flops, on)
    seconds = batch.sequences * first + (batch.tokens - batch.sequences) * further
    if not cache.flash:
        scores = batch.tokens * attention.heads * cells
        seconds += scores * _SCORE_TRAFFIC_BYTES / on.bytes_per_second
    return seconds


def _recurrence_seconds(state_bytes: float, batch: Pass, on: Processor) -> float:
    reading = 2 * state_bytes * batch.sequences / on.bytes_per_second
    return reading + batch.tokens * state_bytes * on.state_byte_seconds
