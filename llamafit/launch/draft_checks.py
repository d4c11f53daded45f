"""Refuses a draft that would abort the server, since it cannot reach a tensor of its model."""

from bisect import bisect_right
from collections.abc import Sequence

from llamafit.errors import InputError
from llamafit.hardware.machine import devices_named
from llamafit.llamacpp.backends import HOST
from llamafit.memory.borrowed import Borrowed, borrowed_tensors
from llamafit.memory.placement import offloaded_range
from llamafit.model import drafts
from llamafit.planner.inputs import Candidate, PlanInputs, resolve
from llamafit.planner.layer_split import split_boundaries
from llamafit.text import and_list


def check_draft_devices(inputs: PlanInputs) -> None:
    """Raise InputError if the user's flags keep the draft from a tensor that it borrows."""
    draft, settings = inputs.draft, inputs.settings
    if not draft or not inputs.machine.devices:
        return
    is_tensor_split = settings.split_mode == "tensor"
    if is_tensor_split and settings.devices_draft == ():
        raise InputError(
            "-sm tensor applies to the draft too, and -devd none leaves it no device. "
            "Leave out -devd, or use -sm layer."
        )
    overrides = settings.override_tensor
    for tensor in borrowed_tensors(draft, inputs.model, overrides, settings.kv_offload):
        places = _possible_places(inputs, tensor)
        if HOST in places:
            continue
        if is_tensor_split and not tensor.place:
            _check_split_tensor(inputs, tensor)
        elif settings.devices_draft is not None:
            _check_whole_tensor(inputs, tensor, places)


def draft_would_abort(inputs: PlanInputs) -> bool:
    try:
        check_draft_devices(inputs)
    except InputError:
        return True
    return False


def _possible_places(inputs: PlanInputs, tensor: Borrowed) -> list[str]:
    """Return the places among which the user's flags let the planner choose for this tensor."""
    if tensor.place:
        return [tensor.place]
    settings, names = inputs.settings, [device.name for device in inputs.machine.devices]
    first, end = offloaded_range(resolve(inputs, Candidate(context=1)), settings.gpu_layers)
    if not first <= tensor.layer < end:
        return [HOST]
    if not settings.tensor_split or settings.split_mode == "none":
        return names
    boundaries = split_boundaries(settings.tensor_split, len(names), first, end)
    return [names[bisect_right(boundaries, tensor.layer) - 1]]


def _check_whole_tensor(inputs: PlanInputs, tensor: Borrowed, places: Sequence[str]) -> None:
    given = _given_draft_devices(inputs)
    used, cause = given, f"-devd {_as_value(given)}"
    if inputs.settings.split_mode == "none" and len(given) > 1:  # -mg picks among these too
        index = inputs.settings.main_gpu
        used, cause = given[index : index + 1], f"{cause} with -sm none -mg {index}"
    if set(used).isdisjoint(places):
        raise InputError(
            f"the draft uses {_describe(tensor)}, which is on {' or '.join(places)}, and "
            f"llama-server aborts since {cause} keeps the draft off it. "
            f"Leave out -devd, or {_way_to_ram(tensor)}."
        )


def _check_split_tensor(inputs: PlanInputs, tensor: Borrowed) -> None:
    """Under -sm tensor, a draft reaches the slices only from the same devices in the same order.

    A draft that is given one device is not split at all, even if the model has only that one."""
    names = [device.name for device in inputs.machine.devices]
    if inputs.draft and drafts.kind_of(inputs.draft) == drafts.DSPARK:
        raise InputError(
            f"a DSpark draft needs {_describe(tensor)} whole, and llama-server aborts since "
            f"-sm tensor splits it. Use -sm layer, or {_way_to_ram(tensor)}."
        )
    if inputs.settings.devices_draft is None:
        return
    given = _given_draft_devices(inputs)
    if given != names or len(given) == 1:
        raise InputError(
            f"the draft uses {_describe(tensor)}, which -sm tensor splits over {and_list(names)}, "
            f"and llama-server aborts since -devd {_as_value(given)} does not split the draft in "
            f"the same way. Leave out -devd, or {_way_to_ram(tensor)}."
        )


def _given_draft_devices(inputs: PlanInputs) -> list[str]:
    names = inputs.settings.devices_draft or ()
    return [d.name for d in devices_named(inputs.machine.all_devices, names, "--device-draft")]


def _as_value(names: Sequence[str]) -> str:
    return ",".join(names) or "none"


def _describe(tensor: Borrowed) -> str:
    if tensor.weight:
        return f"the model's {tensor.weight}"
    return f"the KV cache of the model's layer {tensor.layer}"


def _way_to_ram(tensor: Borrowed) -> str:
    if tensor.place:
        return "take that weight out of -ot"
    if tensor.weight:
        return f'keep that weight in RAM with -ot "^{tensor.weight}=CPU"'
    return "keep the cache in RAM with -nkvo"
