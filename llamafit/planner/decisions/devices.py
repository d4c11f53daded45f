"""The decisions on what runs where: layers, devices, moved tensors, attention and threads."""

from collections.abc import Iterator

from llamafit.hardware.machine import Device
from llamafit.llamacpp.backends import MAX_SHARES
from llamafit.llamacpp.cache_types import is_quantized
from llamafit.llamacpp.settings import Settings
from llamafit.memory.account import MemoryAccount
from llamafit.planner.pipeline import can_pipeline
from llamafit.planner.placement import has_room_for_a_layer
from llamafit.planner.plan import Decision, Importance, Plan
from llamafit.text import plural

_ONLY_PLANNED_DEVICES = "Only the devices that the plan counts on."


def layers(plan: Plan) -> Iterator[Decision]:
    settings, placement = plan.inputs.settings, plan.placement
    if settings.gpu_layers is None:
        yield _layer_count(plan)
    if settings.devices is None:
        yield from _devices(plan)
    if not settings.tensor_split and 1 < len(placement.devices) <= MAX_SHARES and plan.gpu_layers:
        why = "The fastest split of the layers that fits."
        if placement.shares:
            why = "Each card's share of every layer, by its speed and its room."
        yield Decision(Settings.tensor_split, placement.shares or placement.counts, why)
    if placement.moved:
        why = "Moves weights to RAM, but keeps attention on the GPU."
        yield Decision(Settings.override_tensor, placement.moved, why, Importance.TRADEOFF)
    elif can_pipeline(plan.inputs, placement) and not placement.pipelined:
        # Any override turns the pipeline off, even one that moves nothing. Each screen that shows
        # the command explains it there.
        why = "No pipeline parallelism, to save its buffers: long prompts use one card at a time."
        yield Decision(Settings.override_tensor, (), why, Importance.ROUTINE)


def _layer_count(plan: Plan) -> Decision:
    count, most = plan.gpu_layers, plan.config.layer_count
    if not plan.placement.devices:
        return Decision(Settings.gpu_layers, count, "No GPU is in use.")
    if count == most:
        but = ", but not all of their weights" if plan.ram_weight_bytes else ""
        return Decision(Settings.gpu_layers, count, f"All {most} layers{but}.")
    why = f"Of {most} layers, as many as there is room for."
    return Decision(Settings.gpu_layers, count, why, Importance.TRADEOFF)


def _devices(plan: Plan) -> Iterator[Decision]:
    machine = plan.inputs.machine
    names = tuple(device.name for device in plan.placement.devices)
    must_name = names != machine.listed or machine.has_uncertain_device_choice
    if must_name and plan.inputs.settings.split_mode != "none":
        yield _device_list(plan, names)
    elif not all(device.can_open for device in machine.all_devices):
        # With -sm none the server still opens every card that --device does not rule out.
        yield Decision(Settings.devices, names, _ONLY_PLANNED_DEVICES)
        why = "It counts among the devices of --device, which keeps the server off a full card."
        yield Decision(Settings.main_gpu, 0 if names else -1, why)


def _device_list(plan: Plan, names: tuple[str, ...]) -> Decision:
    devices = plan.inputs.machine.devices
    left_out: dict[str, list[str]] = {}
    for device in devices:
        if device.name not in names:
            left_out.setdefault(_why_unused(plan, device), []).append(device.name)
    if left_out:
        sentences = (f"{', '.join(unused)} left out: {why}." for why, unused in left_out.items())
        return Decision(Settings.devices, names, " ".join(sentences), Importance.SURPRISING)
    if names != tuple(device.name for device in devices):
        why = f"{names[0]} comes first: it has the best link, and does every upload."
        return Decision(Settings.devices, names, why)
    return Decision(Settings.devices, names, _ONLY_PLANNED_DEVICES)


def _why_unused(plan: Plan, device: Device) -> str:
    if plan.inputs.settings.gpu_layers == 0:
        return "-ngl 0 offloads no layer"
    if not has_room_for_a_layer(MemoryAccount(plan.config), plan.placement, device):
        return "no room for a layer"
    return "the plan is faster without"


def flash_attention(plan: Plan) -> Iterator[Decision]:
    inputs, placement = plan.inputs, plan.placement
    if inputs.settings.flash_attn is not None:
        return
    if not plan.candidate.flash:
        if not inputs.build.flash_is_switch:
            why = "No flash attention: it does not work for this model here."
            yield Decision(Settings.flash_attn, False, why, Importance.SURPRISING)
        return
    # `auto` gives up when a block on the host has its attention sinks copied to a GPU.
    copies_blocks = bool(placement.devices) and placement.first > 0
    copies_sinks = copies_blocks and any("attn_sinks" in t.name for t in inputs.model.tensors)
    if copies_sinks or is_quantized(inputs.settings.cache_type_v or "f16"):
        why = "The plan needs flash attention, and `auto` could turn it off."
        yield Decision(Settings.flash_attn, True, why)


def threads(plan: Plan) -> Iterator[Decision]:
    ours, default = plan.inputs.machine.threads, plan.inputs.machine.server_threads
    if plan.inputs.settings.threads is not None or not ours or not default or ours == default:
        return
    if ours > default:
        why = (
            f"A thread for each performance core. The server would start {default}, since it "
            "expects these cores to have SMT."
        )
    else:
        why = (
            f"A CPU quota or an affinity mask leaves {plural(ours, 'core')}. The server would "
            f"start {default} threads, which is many times slower."
        )
    yield Decision(Settings.threads, ours, why)
