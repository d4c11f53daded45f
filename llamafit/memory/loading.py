"""How weights in RAM are loaded: mapped from the file, or copied, pinned or repacked."""

from collections.abc import Sequence

from llamafit.hardware.machine import Device
from llamafit.memory.configuration import Configuration
from llamafit.memory.placement import Placement
from llamafit.memory.weights import enclosed_weights, repacked_bytes

_GTT_SHARE = 0.95  # the rest is for the other pinned buffers, and for the desktop


def is_mapped(config: Configuration, placement: Placement) -> bool:
    """Whether weights on the host are pages of the file, rather than a copy of it."""
    settings = config.settings
    if settings.load_mode not in (None, "auto"):
        return settings.load_mode in ("mmap", "mmap+mlock")
    if settings.mmap is False or settings.direct_io:
        return False
    if config.build.copies_weights_for_igpu:
        return not any(d.integrated and not d.traits.wraps_mapped_file for d in placement.devices)
    return settings.mmap or not metal_needs_copy(config, placement)


def metal_needs_copy(config: Configuration, placement: Placement) -> bool:
    """Whether Metal needs mmap off to leave tensors on the host.

    Earlier builds give Metal the whole range from its first tensor to its last, host ones included.
    """
    if not any(_maps_one_range(config, device) for device in placement.devices):
        return False
    if placement.moved or config.layout.overridden_bytes or config.layout.on_disk_bytes:
        return True
    return enclosed_weights(config.model, placement.first, placement.end).layer_bytes > 0


def inputs_in_metal_bytes(config: Configuration, device: Device) -> int:
    """The embeddings that count against Metal's limit when such a build offloads every layer.

    For Qwen3.5 27B at Q8_0 it logs 27,261 MiB, the whole file, though the host reads 1,288 of them.
    """
    if not _maps_one_range(config, device):
        return 0
    if not is_mapped(config, Placement((device,), (config.layer_count,), 0)):
        return 0
    return enclosed_weights(config.model, 0, config.layer_count).input_bytes


def _maps_one_range(config: Configuration, device: Device) -> bool:
    return device.traits.wraps_mapped_file and not config.build.maps_exact_ranges


def may_pin_weights(config: Configuration, placement: Placement, size_bytes: int) -> bool:
    """Whether the driver has room for this many bytes of weights in pinned RAM.

    amdgpu's GTT is half of RAM by default. Beyond that, ggml-vulkan puts the weights on the card.
    """
    main_gpu = placement.main_gpu
    if not main_gpu or not main_gpu.traits.has_vulkan_shaders:
        return True
    if main_gpu.integrated:  # they would count against the iGPU's own limit
        return False
    return size_bytes <= (main_gpu.gtt_bytes or config.machine.ram_total_bytes // 2) * _GTT_SHARE


def may_repack(config: Configuration, devices: Sequence[Device]) -> bool:
    """Whether the CPU would repack its weights, with the user's flags alone.

    In make_cpu_buft_list a GPU's pinned buffer has priority.
    """
    has_pinned_buffer = any(device.traits.has_pinned_buffer for device in devices)
    settings = config.settings
    return settings.repack is not False and (settings.no_host or not has_pinned_buffer)


def repacks(config: Configuration, devices: Sequence[Device]) -> bool:
    """Whether the CPU repacks its weights, once llamafit has added --no-repack where that helps.

    Repacked weights cannot be read from disk again, and a GPU cannot take them for a prompt.
    People give --no-host in order to have them repacked, so that stands."""
    settings = config.settings
    if not may_repack(config, devices):
        return False
    if settings.repack:
        return True
    has_local_gpu = any(not device.traits.is_remote for device in devices)
    gpu_reads_prompts = has_local_gpu and settings.op_offload and not settings.no_host
    return not (config.paging or gpu_reads_prompts)


def loads_tied_output_again(config: Configuration, placement: Placement) -> bool:
    """Whether a tied output layer needs its own copy of the embedding.

    On the host it shares the embedding's memory, unless their buffer types differ. On Metal it
    shares the pages of a mapped file.
    """
    if placement.first < placement.end == config.layer_count:
        device = next(device for device, start, end in reversed(placement.ranges()) if start < end)
        return not (device.traits.wraps_mapped_file and is_mapped(config, placement))
    if may_repack(config, placement.devices):
        is_repacked = config.layout.output_is_repacked(config.machine.arm)
        if is_repacked and repacks(config, placement.devices):
            return True
    elif placement.devices and not is_mapped(config, placement):
        return True
    return config.model.traits.reloads_embedding and not is_mapped(config, placement)


def mapped_bytes(config: Configuration, placement: Placement, host_weight_bytes: int) -> int:
    """The part of the host's weights that is mapped from the file."""
    if not is_mapped(config, placement):
        return 0
    if repacks(config, placement.devices):
        return max(host_weight_bytes - repacked_bytes(config.model, config.machine.arm), 0)
    return host_weight_bytes


def pageable_bytes(config: Configuration, placement: Placement) -> int:
    """The size of the experts in RAM, if they are mapped and the OS may page them out; else 0."""
    settings, layout = config.settings, config.layout
    repacked = settings.repack and may_repack(config, placement.devices)
    if settings.locks_weights or repacked or not is_mapped(config, placement):
        return 0
    in_host_layers = (tensor for tensor in layout.experts if tensor.layer < placement.first)
    experts = (*in_host_layers, *(tensor for tensor in placement.moved if tensor.expert))
    return layout.placed_expert_bytes + sum(tensor.size_bytes for tensor in experts)
