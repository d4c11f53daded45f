"""Drafting runs in a second context: that of a draft file, or of the model's own NextN blocks."""

from dataclasses import replace

from llamafit.hardware.machine import Device
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.cache_types import bytes_of_32
from llamafit.llamacpp.settings import Settings
from llamafit.memory import compute
from llamafit.memory.configuration import Configuration, DraftSettings, ProbeCorrection, Speculation
from llamafit.memory.placement import DeviceRole, Placement, Usage, offloaded_range, without_gpus
from llamafit.model import drafts
from llamafit.model.shape import Model

# Fitted to the resident size of servers with MTP, DFlash and EAGLE drafts, after a long prompt.
_BATCH_COPIES = 4  # of one activation for a whole batch, on its way from the model to the draft
_EAGLE_LOGIT_COPIES = 5  # of a micro-batch's logits, which its encoder makes room for

_NOT_INHERITED = (
    Settings.embeddings,
    Settings.pooling,
    Settings.backend_sampling,
    Settings.moe_cache_mib,
)


def draft_configuration(main: Configuration) -> Configuration | None:
    """Mirrors common_base_params_to_speculative: whatever is not named here is inherited."""
    draft, speculation = main.draft, main.speculation
    if not speculation or not (draft or speculation.uses_own_nextn):
        return None
    type_k, type_v = _cache_types(main, speculation)
    cache = main.cache._replace(type_k=type_k, type_v=type_v)
    if draft and main.build.has_draft_context_per_slot:
        cache = cache._replace(context=draft.context or cache.cells, slots=1)
    drafts_a_block = draft is not None and draft.kind in (drafts.DFLASH, drafts.DSPARK)
    return replace(
        main,
        model=_running_model(main),
        machine=replace(main.machine, blas=False),  # the main model's scratch serves both
        cache=cache,
        ubatch=min(speculation.ubatch or main.ubatch, main.batch),
        settings=main.settings.changed(dict.fromkeys(_NOT_INHERITED)),
        overrides=draft.overrides if draft else main.overrides,
        speculation=Speculation(speculation.tokens, False, False) if drafts_a_block else None,
        draft=None,
        projector=None,
        loras=(),
        has_control_vectors=False,
        correction=ProbeCorrection(),
    )


def _running_model(main: Configuration) -> Model:
    if not main.draft:
        return drafts.nextn_part(main.model)
    model = main.draft.model
    if main.draft.kind == drafts.MTP:
        return drafts.nextn_part(model)
    return drafts.with_output_of(model, main.model) if drafts.borrows_output(model) else model


def _cache_types(main: Configuration, speculation: Speculation) -> tuple[str, str]:
    cache = main.cache
    if not main.draft:  # earlier builds give the NextN blocks the model's types
        type_k = max(speculation.type_k, cache.type_k, key=bytes_of_32)
        return type_k, max(speculation.type_v, cache.type_v, key=bytes_of_32)
    if main.draft.model.traits.borrows_cache:
        return cache.type_k, cache.type_v
    return speculation.type_k, speculation.type_v


def needs_output_device(draft: Model) -> bool:
    """Whether it computes on tensors of its model, and aborts without their device."""
    return draft.traits.borrows_cache or drafts.borrows_output(draft)


def first_joined_layer(config: Configuration) -> int:
    """The layers from this one to the output have to be on one device, for the draft's sake."""
    blocks = config.model.blocks
    if config.draft and config.draft.model.traits.borrows_cache:
        return drafts.first_cache_read(config.model)
    if config.uses_own_nextn:
        return next((index for index, block in enumerate(blocks) if block.nextn), len(blocks))
    return len(blocks)


def may_hold_output(config: Configuration, device: Device) -> bool:
    """With --device-draft, the tensors that the draft borrows have to be on one of those named."""
    draft = config.draft
    if not draft or not draft.devices or not needs_output_device(draft.model):
        return True
    return device in draft.devices


def devices_of(config: Configuration, placement: Placement) -> tuple[Device, ...]:
    """Those that a draft file runs on."""
    if not config.draft or not config.draft.follows_output:
        return config.draft.devices if config.draft else ()
    joined = first_joined_layer(config)
    return tuple(device for device, start, end in placement.ranges() if end > max(start, joined))


def draft_placements(
    config: Configuration, draft: DraftSettings, devices: tuple[Device, ...]
) -> list[Placement]:
    """Spread over several devices, it is counted whole on each: its split follows the model's."""
    first, end = offloaded_range(config, draft.gpu_layers)
    pipelined = len(devices) > 1 and first == 0
    placements = [Placement((device,), (end - first,), first, (), pipelined) for device in devices]
    return placements or [without_gpus(config)]


def as_draft(main: Configuration, own: Configuration, placement: Placement, usage: Usage) -> Usage:
    """What a draft file adds to its model, from the tally that it would have as a server."""
    has_output = placement.first < placement.end == own.layer_count
    output = (placement.devices[-1].name if has_output else HOST), "compute"
    usage[output] = max(usage[output], _head_graph_bytes(main, own, placement.pipelined))
    contexts = main.cache.slots if main.build.has_draft_context_per_slot else 1
    added = Usage()
    for (place, kind), size in usage.items():
        if kind == "process":
            added[place, "draft"] += size - main.machine.assumptions.process_bytes
        elif kind == "weights":
            added[place, "draft"] += size
        elif kind != "driver" and not (kind == "kv" and own.model.traits.borrows_cache):
            added[place, "draft"] += size * contexts
    return added


def _head_graph_bytes(main: Configuration, own: Configuration, pipelined: bool) -> int:
    """DFlash, DSpark and EAGLE reserve logits for a whole micro-batch. Backend sampling then
    reserves the graph again with a copy of them, which the server's own --fit does not see."""
    if not own.model.tapped_layers:
        return 0
    vocabulary, output = own.model.vocabulary, own.layout.output
    rows = 2 * vocabulary if main.speculation and main.speculation.backend_sampling else vocabulary
    if output and output.shape[-1] < vocabulary:  # a short vocabulary is spread over the whole one
        rows += output.shape[-1]
    inputs = compute.host_bytes(own, DeviceRole(pipelined=pipelined), runs_layers=False)
    return 4 * own.ubatch * rows + inputs


def tapped_bytes(config: Configuration) -> int:
    """On a device: the first request reserves the model's graph again, and keeps in it the
    activations that the draft reads."""
    tapped_layers = config.draft.model.tapped_layers if config.draft else 0
    return tapped_layers * 4 * config.ubatch * config.model.width


def handover_bytes(config: Configuration) -> int:
    """In RAM: the model's activations for a whole batch, and their copies for the draft."""
    kind = config.draft.kind if config.draft else None
    if not (kind or config.uses_own_nextn):
        return 0
    model, layers = config.model, config.draft.model.tapped_layers if config.draft else 0
    row_bytes = 4 * model.width * (1 if layers else model.residual_streams)
    size = row_bytes * (config.batch * (layers + _BATCH_COPIES) + 2 * config.ubatch * (layers or 1))
    if kind == drafts.EAGLE:
        size += _EAGLE_LOGIT_COPIES * 4 * model.vocabulary * config.ubatch
    return size
