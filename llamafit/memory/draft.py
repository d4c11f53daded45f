"""Memory for speculative decoding.

Drafting runs in a second context, for either a draft file or the model's own NextN blocks.
"""

from dataclasses import replace
from itertools import accumulate

from msgspec import structs

from llamafit.hardware.machine import Device
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.cache_types import bytes_of_32
from llamafit.llamacpp.settings import MAIN_ONLY
from llamafit.memory import compute, late_graphs
from llamafit.memory.borrowed import borrowed_tensors
from llamafit.memory.caches import size_caches
from llamafit.memory.configuration import Configuration, DraftSettings, ProbeCorrection, Speculation
from llamafit.memory.placement import DeviceRole, Placement, Usage, offloaded_range, without_gpus
from llamafit.memory.vulkan import PART_BYTES
from llamafit.model import drafts
from llamafit.model.shape import Model

# Fitted to the resident size of servers with MTP, DFlash and EAGLE drafts, after a long prompt.
_BATCH_COPIES = 4  # copies of a whole batch's activation, passed from the model to the draft
_HEAD_ACTIVATIONS = 2  # on the card, beside the logits of such a draft
_EAGLE_LOGIT_COPIES = 5  # copies of a micro-batch's logits that EAGLE's encoder allocates


def draft_configuration(main: Configuration) -> Configuration | None:
    """The configuration of the draft's context, or None if there is none.

    Mirrors common_base_params_to_speculative: it inherits all else but `main_only` rows.
    """
    draft, speculation = main.draft, main.speculation
    if not speculation or not (draft or speculation.uses_own_nextn):
        return None
    type_k, type_v = _cache_types(main, speculation)
    # The server shifts a draft's cache together with the model's, or not at all.
    shifts = speculation.shifts and late_graphs.allows_shift(main)
    if draft and draft.model.traits.borrows_cache:
        shifts = False
    cache = main.cache._replace(type_k=type_k, type_v=type_v, shifts=shifts)
    if draft and main.build.has_draft_context_per_slot:
        cache = cache._replace(context=draft.context or cache.cells, slots=1)
    drafts_a_block = draft is not None and draft.drafts_a_block
    return replace(
        main,
        model=_draft_model(main),
        machine=structs.replace(main.machine, blas=False),  # the main model's scratch serves both
        cache=cache,
        ubatch=min(speculation.ubatch or main.ubatch, main.batch),
        settings=main.settings.changed(dict.fromkeys(MAIN_ONLY)),
        overrides=draft.overrides if draft else main.overrides,
        speculation=Speculation(speculation.tokens, False, False) if drafts_a_block else None,
        draft=None,
        projector=None,
        loras=(),
        has_control_vectors=False,
        correction=ProbeCorrection(),
    )


def _draft_model(main: Configuration) -> Model:
    if not main.draft:
        return drafts.nextn_part(main.model)
    model = main.draft.model
    if main.draft.kind == drafts.MTP:
        return drafts.nextn_part(model)
    return drafts.add_borrowed_output(model, main.model) if drafts.borrows_output(model) else model


def _cache_types(main: Configuration, speculation: Speculation) -> tuple[str, str]:
    cache = main.cache
    if not main.draft:  # earlier builds give the NextN blocks the model's types
        type_k = max(speculation.type_k, cache.type_k, key=bytes_of_32)
        return type_k, max(speculation.type_v, cache.type_v, key=bytes_of_32)
    if main.draft.model.traits.borrows_cache:
        return cache.type_k, cache.type_v
    return speculation.type_k, speculation.type_v


def needs_output_device(draft: Model) -> bool:
    """Whether the draft uses tensors of the main model, and so aborts without their device."""
    return draft.traits.borrows_cache or drafts.borrows_output(draft)


def can_be_probed(config: Configuration) -> bool:
    """True if the server's --fit measures the draft. It cannot run one that needs the model."""
    if config.split_mode == "tensor":
        return False
    if config.draft:
        model = config.draft.model
        return not model.target_layers and not needs_output_device(model)
    return config.uses_own_nextn


def nextn_role(config: Configuration, role: DeviceRole) -> DeviceRole | None:
    """The role of a device in the context of the model's own NextN blocks, if it has one."""
    if role.copies_nextn:
        return role._replace(own_inputs=True)
    if role.output:
        copies_cache = role.copies_cache and not config.cache.offload
        return role._replace(own_inputs=True, copied_bytes=0, copies_cache=copies_cache)
    return None


def first_layer_with_output(config: Configuration) -> int:
    """The first of the layers that the draft needs on one device, together with the output."""
    blocks = config.model.blocks
    if config.draft and config.draft.model.traits.borrows_cache:
        return min(drafts.borrowed_cache_blocks(config.model), default=len(config.model.blocks))
    if config.uses_own_nextn:
        return next((index for index, block in enumerate(blocks) if block.nextn), len(blocks))
    return len(blocks)


def may_hold_output(config: Configuration, device: Device) -> bool:
    """Whether the output layer may go on this device.

    With --device-draft, tensors that the draft shares must be on one of the devices that it names.
    """
    draft = config.draft
    if not draft or not draft.devices or device in draft.devices:
        return True
    borrowed = borrowed_tensors(draft.model, config.model, config.overrides, config.cache.offload)
    return all(tensor.place for tensor in borrowed)


def draft_devices(config: Configuration, placement: Placement) -> tuple[Device, ...]:
    """The devices that a draft file runs on."""
    if not config.draft or not config.draft.follows_output:
        return config.draft.devices if config.draft else ()
    joined = first_layer_with_output(config)
    return tuple(device for device, start, end in placement.ranges() if end > max(start, joined))


def draft_placements(
    config: Configuration, draft: DraftSettings, devices: tuple[Device, ...]
) -> list[Placement]:
    """One placement per device, each with the whole draft.

    This is an upper bound, since the draft's real split follows that of the main model.
    """
    first, end = offloaded_range(config, draft.gpu_layers)
    pipelined = len(devices) > 1 and first == 0
    placements = [Placement((device,), (end - first,), first, (), pipelined) for device in devices]
    return placements or [without_gpus(config)]


def draft_usage(
    main: Configuration, draft_config: Configuration, placement: Placement, usage: Usage
) -> Usage:
    """The memory that a draft file adds, given the `usage` that it would have as its own server."""
    has_output = placement.first < placement.end == draft_config.layer_count
    device = placement.devices[-1] if has_output else None
    output = (device.name if device else HOST), "compute"
    usage[output] = max(usage[output], _head_graph_bytes(main, draft_config, device))
    contexts = main.cache.slots if main.build.has_draft_context_per_slot else 1
    added = Usage()
    for (place, kind), size in usage.items():
        if kind == "process":
            added[place, "draft"] += size - main.machine.assumptions.process_bytes
        elif kind == "weights":
            added[place, "draft"] += size
        elif kind != "driver" and not (kind == "kv" and draft_config.model.traits.borrows_cache):
            added[place, "draft"] += size * contexts
    return added


def _head_graph_bytes(
    main: Configuration, draft_config: Configuration, device: Device | None
) -> int:
    """The compute buffer of a DFlash, DSpark or EAGLE draft, or 0 for other kinds.

    These reserve logits for a whole micro-batch. Backend sampling then reserves the graph again
    with a copy of them, which the server's own --fit does not count.
    """
    model, output, row_bytes = (
        draft_config.model,
        draft_config.layout.output,
        4 * draft_config.ubatch,
    )
    if not model.target_layers:
        return 0
    logits_bytes = row_bytes * model.vocabulary
    other_bytes = row_bytes * _HEAD_ACTIVATIONS * model.width
    if main.draft and main.draft.kind == drafts.EAGLE:  # half of its f16 mask is not reused
        other_bytes = max(other_bytes, draft_config.ubatch * draft_config.cache.cells)
    if output and output.shape[-1] < model.vocabulary:  # that is expanded to the full vocabulary
        other_bytes += row_bytes * output.shape[-1]
    if device and device.traits.has_vulkan_shaders and logits_bytes + other_bytes > PART_BYTES:
        caches, role = size_caches(draft_config), DeviceRole(own_inputs=True)
        other_bytes = max(other_bytes, compute.device_bytes(draft_config, caches, device, role))
    copies = 2 if main.speculation and main.speculation.backend_sampling else 1
    return copies * logits_bytes + other_bytes


def target_activation_bytes(config: Configuration, role: DeviceRole) -> int:
    """Device memory for the main model's activations that the draft reads, beyond its own layers'.

    The first request reserves the main model's graph again, to keep them. A GPU that also works
    for other layers than its own may get any of them.
    """
    if _keeps_activations_by_layer(config) and not role.copied_bytes:
        return 0
    layers = config.draft.model.target_layers if config.draft else ()
    return len(layers) * 4 * config.ubatch * config.model.width


def target_activations_before(config: Configuration) -> list[int]:
    """Running sums of those activations. Each is the result of the layer before the draft's."""
    sizes = [0] * config.layer_count
    if config.draft and _keeps_activations_by_layer(config):
        for layer in config.draft.model.target_layers:
            sizes[min(max(layer - 1, 0), len(sizes) - 1)] += 4 * config.ubatch * config.model.width
    return list(accumulate(sizes, initial=0))


def _keeps_activations_by_layer(config: Configuration) -> bool:
    return config.split_mode == "layer" and len(config.machine.devices) > 1


def host_activation_bytes(config: Configuration) -> int:
    """RAM for the main model's activations for a whole batch, and their copies for the draft."""
    kind = config.draft.kind if config.draft else None
    if not (kind or config.uses_own_nextn):
        return 0
    model, layers = config.model, len(config.draft.model.target_layers) if config.draft else 0
    row_bytes = 4 * model.width * (1 if layers else model.residual_streams)
    size = row_bytes * (config.batch * (layers + _BATCH_COPIES) + 2 * config.ubatch * (layers or 1))
    if kind == drafts.EAGLE:
        size += _EAGLE_LOGIT_COPIES * 4 * model.vocabulary * config.ubatch
    return size
