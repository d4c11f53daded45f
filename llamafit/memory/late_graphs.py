"""Graphs that the server builds only while serving, and that may outgrow its compute buffer.

The server then frees the buffer and allocates a larger one, so only the difference is extra memory.
If that allocation fails, the server crashes.
"""

from dataclasses import replace

from llamafit.hardware.machine import Device
from llamafit.llamacpp.cache_types import bytes_of_32, is_quantized
from llamafit.memory import compute, vulkan
from llamafit.memory.caches import CacheSizes, block_cells, window_cells
from llamafit.memory.configuration import Configuration
from llamafit.memory.outputs import embeds_without_logits, logit_rows, only_embeds
from llamafit.memory.placement import DeviceRole
from llamafit.model.shape import Block

_POSITION_BYTES = 4  # per cell: the distance to shift it


def device_bytes(
    config: Configuration, caches: CacheSizes, device: Device, role: DeviceRole
) -> int:
    """The size of the largest such graph on a device, or 0."""
    sizes = [0]
    if config.cache.offload and not role.idle:
        sizes.append(_shift_bytes(config, role, on_vulkan=device.traits.has_vulkan_shaders))
    if device.traits.has_vulkan_shaders:
        sizes.append(_below_vulkan_limit_bytes(config, caches, device, role))
    if not config.model.traits.cache and config.cache.context < config.ubatch:
        # An encoder reserves for one context, and later joins several inputs in a micro-batch.
        sizes.append(compute.device_bytes(config, caches, device, role))
    if role.computes_logits and embeds_without_logits(config) and not only_embeds(config):
        # The first text request needs the logits of a whole micro-batch again.
        with_logits = replace(config, build=replace(config.build, pooling_skips_logits=False))
        sizes.append(compute.device_bytes(with_logits, caches, device, role))
    return max(sizes)


def host_bytes(config: Configuration, has_cache: bool) -> int:
    sizes = [_shift_bytes(config, DeviceRole(output=True)) if has_cache else 0]
    if vulkan.attention_falls_to_cpu(config):
        sizes.append(compute.host_bytes(config, DeviceRole(), runs_layers=True))
    return max(sizes)


def _below_vulkan_limit_bytes(
    config: Configuration, caches: CacheSizes, device: Device, role: DeviceRole
) -> int:
    """The size of a graph that is just small enough to run entirely on Vulkan.

    The server reserves for its largest graph, in which oversized operations fall back to the CPU. A
    smaller graph runs them on the GPU, and so can need more VRAM.
    """
    if vulkan.attention_falls_to_cpu(config):
        context = vulkan.max_cells_without_flash(config.model, config.ubatch)
        shorter = replace(config, cache=config.cache._replace(context=context, unified=True))
        # Measured: such a graph holds the scores twice.
        return compute.device_bytes(shorter, caches, device, role) + vulkan.TENSOR_LIMIT_BYTES
    logits_bytes = 4 * config.model.vocabulary * logit_rows(config)
    if role.computes_logits and logits_bytes >= vulkan.TENSOR_LIMIT_BYTES:
        return compute.device_bytes(config, caches, device, role)
    return 0


def allows_shift(config: Configuration) -> bool:
    """True unless the server turns shifts off for this model. Mirrors get_can_shift."""
    model = config.model
    if not model.has_kv or not model.traits.shifts or model.has_mrope or config.projector:
        return False
    return not model.window or window_cells(config) >= config.cache.cells


def can_shift(config: Configuration) -> bool:
    """True if the plan has room for a shift, and the server would make one."""
    return config.cache.shifts and allows_shift(config)


def has_room_for_shift(config: Configuration) -> bool:
    """True if the plan counts a shift of the model's cache or of its draft's."""
    return config.cache.shifts or (config.speculation is not None and config.speculation.shifts)


def _shifted_width(config: Configuration, block: Block) -> int:
    """The values of one head that a shift converts. Earlier builds take those without RoPE too."""
    model = config.model
    width = block.head_k - block.head_v if model.latent else block.head_k
    if model.rope_width == 0 or (model.rope_width and config.build.rotates_quantized_cache):
        return min(width, model.rope_width)
    return width


def _shift_bytes(config: Configuration, role: DeviceRole, on_vulkan: bool = False) -> int:
    """The graph of a K-shift, which rotates one block at a time, as f32 if K is quantized.

    Mirrors build_rope_shift.
    """
    model, cache = config.model, config.cache
    if not is_quantized(cache.type_k) or not can_shift(config):
        return 0
    elements = cache.streams * max(
        block_cells(config, b) * b.kv_heads * _shifted_width(config, b) for b in model.attention
    )
    f32_bytes, quantized_bytes = 4 * elements, elements * bytes_of_32(cache.type_k) // 32
    f32_copies = 2 if config.build.rotates_quantized_cache else 1
    size = f32_copies * f32_bytes + _POSITION_BYTES * cache.cells * cache.streams
    if on_vulkan and not role.pipelined:
        size += f32_copies * f32_bytes  # measured; the pipeline's term below already covers it
    # At a boundary between two cards, the steps of one block's shift alternate between them.
    if role.pipelined:
        passed_bytes = (2 * f32_copies - 1) * f32_bytes + quantized_bytes
        size += compute.PIPELINE_COPIES * passed_bytes
    elif len(config.machine.devices) > 1 and not role.output:
        size += quantized_bytes
    return size
