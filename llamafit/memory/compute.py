"""Estimates the compute buffers of a forward pass, and corrects them from probes.

llama.cpp reserves the peak of its graph (llama_context::sched_reserve), which is the largest of
three phases: attention, the FFN and the logits. No formula can predict the gaps that its allocator
leaves, so these formulas overestimate and the probe corrects them.

Older builds convert an f32 attention mask to f16 and then free it. "Hole" means the gap that this
leaves, which later tensors can reuse. "Stranded" memory is free but cannot be reused.
"""

from typing import NamedTuple

from llamafit.hardware.machine import Device
from llamafit.memory.caches import (
    CacheSizes,
    block_cells,
    full_cells,
    recurrent_states,
    window_cells,
)
from llamafit.memory.configuration import Configuration, ProbedGraph
from llamafit.memory.outputs import reserved_logit_rows
from llamafit.memory.placement import DeviceRole

# Fitted to the allocator's results in benchmarks/accuracy.py, each for the case in its comment.
_LIVE_ACTIVATIONS = 3  # the residual stream, its norm and a block's result
_PIPELINE_ACTIVATIONS = 10  # several cards: copies of the tensors that pass between them
_SPLIT_GRAPH_SHARE = 0.75  # experts in RAM: the share of the FFN and of the hole that is not reused
_SPLIT_GRAPH_FFN_SHARE = 0.25  # a copied tensor is larger than the hole
_STRANDED_MASK_SHARE = 0.4  # on a card: the maximum stranded mask space, as a share of the logits
_HOST_STRANDED_MASK_SHARE = 0.5
_STRANDED_STATE_SHARE = 2 / 3  # of a recurrent block's buffers, stranded before the logits
_PIPELINE_FFN_SHARE = 0.5  # a pipeline with an f32 mask: the share of the FFN that is not reused
_JOINED_INPUT_ACTIVATIONS = 4  # in RAM; newer builds take tokens and embeddings in one batch
_ROTATED_QUERY_SHARE = 1.5  # a quantized cache is rotated, and so are the queries and the results
_ASSISTANT_ROTATED_SHARE = 0.25  # the same for Gemma's assistant, which writes no cache
_INDEXER_SCORE_BYTES = 6.5  # per token and indexed cell: GLM 5.3 Flash with four slots
_POOLING_ACTIVATIONS = 3.5  # Flash-Next: for its n-gram table and hyper-connections

_POOLED_CELLS = 4  # some indexers score this many cells as one
PIPELINE_COPIES = 4  # GGML_SCHED_MAX_COPIES


class _Phases(NamedTuple):
    """The bytes that each phase of the graph needs."""

    activation: int  # one f32 activation of the model's width
    mask_elements: int
    attention: int
    ffn: int
    recurrent: int
    logits: int
    queries: int  # the part of `attention` that does not grow with the context
    weighted_experts: int  # newer builds keep both the experts' results and weighted copies
    second_copy_bytes: int  # newer builds may also hold this much of a second tensor from the host
    layer_inputs: int  # Gemma's E models look up an embedding per block, and keep them all


class _Masks(NamedTuple):
    read_bytes: int  # the mask that attention reads
    f32_bytes: int  # its f32 source, which is freed early and leaves the hole

    @property
    def input_bytes(self) -> int:
        return self.f32_bytes or self.read_bytes


def attended_cells(config: Configuration) -> int:
    if not config.model.attention:
        return 0
    return full_cells(config) if config.model.traits.cache else config.ubatch


def indexed_cells(config: Configuration) -> int:
    """The maximum number of cells that an indexer scores for one token."""
    model, cells = config.model, attended_cells(config)
    pooled = _POOLED_CELLS if _pools_indexed_cells(config) else 1
    indexed = (cells // (b.compression or pooled) for b in model.attention if b.index_width)
    return max(indexed, default=0)


def _pools_indexed_cells(config: Configuration) -> bool:
    return config.model.traits.index_keys > 1 and config.model.residual_streams > 1


def f16_cache_copy_bytes(config: Configuration) -> int:
    """The size of one block's K and V as f16, which CUDA's flash attention converts them to."""
    cache, model = config.cache, config.model
    if not cache.flash or cache.type_k == cache.type_v == "f16":
        return 0
    sizes = (
        block_cells(config, b) * b.kv_heads * (b.head_k + (0 if model.latent else b.head_v))
        for b in model.attention
    )
    return 2 * cache.streams * max(sizes, default=0)


def device_bytes(
    config: Configuration, caches: CacheSizes, device: Device, role: DeviceRole
) -> int:
    """The compute buffer on a device."""
    phases = _phases(config)
    masks = _masks(config, phases)
    if not role.prepares_inputs:
        masks = masks._replace(f32_bytes=0)
    copies_as_f16 = config.build.reserves_f16_cache_copy and device.traits.has_cuda_kernels
    if copies_as_f16 and (f16_bytes := f16_cache_copy_bytes(config)):
        is_assistant = config.model.traits.borrows_cache
        share = _ASSISTANT_ROTATED_SHARE if is_assistant else _ROTATED_QUERY_SHARE
        rotated = int(share * phases.queries)
        phases = phases._replace(attention=phases.attention + f16_bytes + rotated)
    cache_copy = _cache_copy_bytes(config, caches) if role.copies_cache else 0
    peak = _block_peak_bytes(phases, masks, role.copied_bytes, cache_copy)
    if config.build.has_f16_mask:
        peak = max(
            peak, _peak_without_hole_bytes(phases, masks, 0 if cache_copy else role.copied_bytes)
        )
    peak += phases.layer_inputs * (PIPELINE_COPIES + 1 if role.pipelined else 2)
    if role.computes_logits and (output := config.layout.output):
        copied = output.size_bytes if role.copies_output else 0
        share = 1 if device.traits.strands_masks else _STRANDED_MASK_SHARE
        peak = max(peak, _logits_peak_bytes(phases, masks, copied, share))
    if role.pipelined:
        peak += (PIPELINE_COPIES - 1) * masks.input_bytes
        peak += _PIPELINE_ACTIVATIONS * phases.activation
        if not config.build.has_f16_mask:
            peak += max(phases.recurrent, int(phases.ffn * _PIPELINE_FFN_SHARE))
    return peak


def host_bytes(config: Configuration, role: DeviceRole, runs_layers: bool) -> int:
    """The compute buffer on the host. With `runs_layers`, the CPU processes long prompts too."""
    phases = _phases(config)
    masks = _masks(config, phases)
    inputs = 2 * phases.activation
    if config.build.joins_input_batches:
        count = _PIPELINE_ACTIVATIONS if role.pipelined else _JOINED_INPUT_ACTIVATIONS
        inputs = count * max(4 * config.ubatch * config.model.width, phases.activation // 2)
    peak = masks.input_bytes * (PIPELINE_COPIES if role.pipelined else 1) + inputs
    peak += phases.layer_inputs
    if runs_layers:
        peak = max(peak, _block_peak_bytes(phases, masks, 0, 0) + 2 * phases.layer_inputs)
        if config.build.has_f16_mask:
            peak = max(peak, _peak_without_hole_bytes(phases, masks, 0) + 2 * phases.layer_inputs)
        if role.output:
            peak = max(peak, _logits_peak_bytes(phases, masks, 0, _HOST_STRANDED_MASK_SHARE))
    elif role.copies_cache:  # recurrent state is updated in the place that stores it
        peak += phases.recurrent
    return peak


def lora_graph_bytes(config: Configuration) -> int:
    """What LoRA adds: changing the adapters reserves the graph again, with two f32 products."""
    return 2 * 4 * config.ubatch * max(config.model.ffn_width, config.model.width)


def _phases(config: Configuration) -> _Phases:
    model, row = config.model, 4 * config.ubatch
    cells = attended_cells(config)
    attention = row * max((b.heads * (b.head_k + b.head_v) for b in model.attention), default=0)
    if model.latent:  # the query exists both in parts and concatenated
        attention += attention // 4
    queries = attention
    if not config.cache.flash:
        attention += row * model.max_heads * cells
    if not model.traits.cache:  # K and V are activations too, with their f16 copies
        attention += 3 * row * model.width
    expert = max(3 * model.expert_width, model.expert_width + model.width)
    ffn = row * max(3 * model.ffn_width, model.experts_used * expert)
    states = config.cache.slots + recurrent_states(config)  # states that are read, plus written
    recurrent = 4 * row * model.state_width + states * model.largest_state_bytes
    activation = row * model.width * model.residual_streams
    mask_cells = cells + window_cells(config)
    indexed = (cells // (b.compression or 1) for b in model.attention if b.index_width)
    attention += int(_INDEXER_SCORE_BYTES * config.ubatch * max(indexed, default=0))
    pooling_bytes = 0
    if _pools_indexed_cells(config):  # with one mask for each slot that shares the cells
        mask_cells += cells * (config.cache.slots // config.cache.streams) // _POOLED_CELLS
        pooling_bytes = int(_POOLING_ACTIVATIONS * activation)
    weighted_experts = row * model.experts_used * (3 * model.expert_width + 2 * model.width)
    return _Phases(
        activation=activation,
        mask_elements=config.ubatch * mask_cells,
        attention=attention + pooling_bytes,
        ffn=max(ffn, recurrent) + pooling_bytes,
        recurrent=recurrent,
        queries=queries,
        weighted_experts=weighted_experts,
        # Fitted to Qwen3.5 35B, and to Gemma 4 26B with its merged experts.
        second_copy_bytes=max(2 * recurrent, weighted_experts if model.has_merged_experts else 0),
        layer_inputs=row * model.layer_input_width,
        logits=4 * model.vocabulary * reserved_logit_rows(config) if config.layout.output else 0,
    )


def _masks(config: Configuration, phases: _Phases) -> _Masks:
    elements = phases.mask_elements
    if not config.cache.flash:
        return _Masks(4 * elements, 0)
    return _Masks(2 * elements, 0 if config.build.has_f16_mask else 4 * elements)


def _cache_copy_bytes(config: Configuration, caches: CacheSizes) -> int:
    """The size of one block's cache, which the main GPU copies from the host for a long prompt."""
    size = caches.largest_kv_bytes
    if config.model.latent:
        return 2 * size  # once as K and once as V
    if not config.cache.flash:
        return size + size // 2  # V is made contiguous as well
    return size


def _block_peak_bytes(phases: _Phases, masks: _Masks, copied: int, cache_copy: int) -> int:
    """The peak within a block.

    `copied` is the size of the largest tensor copied from the host. Small ones reuse the hole.
    """
    hole = masks.f32_bytes
    attention, ffn = hole + phases.attention + cache_copy, phases.ffn + copied
    if copied:  # the graph is split into many parts, so the hole is only partly reused
        not_reused = int(phases.ffn * _SPLIT_GRAPH_SHARE) + phases.recurrent
        attention += min(not_reused, int(hole * _SPLIT_GRAPH_SHARE))
    if copied > hole:
        host_attention = phases.attention + cache_copy if cache_copy else 0
        ffn = copied + host_attention + max(hole, phases.ffn) + 2 * phases.activation
        ffn += int(min(phases.ffn, hole) * _SPLIT_GRAPH_FFN_SHARE)
    return masks.read_bytes + _LIVE_ACTIVATIONS * phases.activation + max(attention, ffn)


def _peak_without_hole_bytes(phases: _Phases, masks: _Masks, copied: int) -> int:
    """The peak within a block on newer builds, which have no hole to reuse.

    They keep the input in addition to the residual stream. A tensor from the host may arrive while
    attention runs, or while another such tensor is still in use.
    """
    second_copy = min(copied, phases.second_copy_bytes)
    work = max(
        phases.attention + copied, phases.ffn + copied + second_copy, phases.weighted_experts
    )
    return masks.read_bytes + (_LIVE_ACTIVATIONS + 1) * phases.activation + work


def _logits_peak_bytes(phases: _Phases, masks: _Masks, copied: int, share: float) -> int:
    """The peak for the logits. The last activation may lie just after the masks, stranding them."""
    stranded = min(masks.read_bytes + masks.f32_bytes, int(share * phases.logits))
    stranded += max(int(phases.recurrent * _STRANDED_STATE_SHARE), phases.ffn if copied else 0)
    return phases.logits + copied + phases.activation + stranded


def compute_residual(config: Configuration, place: str, role: DeviceRole) -> int:
    """The correction to add to the estimated compute buffer, from the most similar probe."""

    def distance(graph: ProbedGraph) -> tuple[int, ...]:
        return (
            graph.pipelined != role.pipelined,
            graph.role_flags != _role_flags(role),
            graph.ubatch != config.ubatch,
            graph.cache._replace(context=0) != config.cache._replace(context=0),
            abs(graph.cache.context - config.cache.context),
        )

    # A pipeline can add gigabytes, so its probes do not apply to a plan without one.
    graphs = [
        graph
        for graph in reversed(config.correction.graphs)
        if graph.place == place and (role.pipelined or not graph.pipelined)
    ]
    nearest = min(graphs, key=distance, default=None)
    if not nearest:
        return 0
    if nearest.residual_bytes < 0 and nearest.role_flags != _role_flags(role):
        return 0  # the overestimate came from the formula for another role
    return nearest.residual_bytes * config.ubatch // nearest.ubatch


def probed_graph(config: Configuration, place: str, role: DeviceRole, residual: int) -> ProbedGraph:
    return ProbedGraph(
        place, role.pipelined, _role_flags(role), config.ubatch, config.cache, residual
    )


def _role_flags(role: DeviceRole) -> tuple[bool, ...]:
    copies = role.copied_bytes > 0, role.copies_cache, role.copies_output
    return role.prepares_inputs, role.idle, role.output, *copies
