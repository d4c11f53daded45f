"""Narrows a machine to the devices that the user chose and the memory that they allow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from llamafit.core.errors import InputError
from llamafit.core.machine import Device, Machine
from llamafit.core.options import Options
from llamafit.core.request import PlacementRequest, Request
from llamafit.core.text import plural
from llamafit.core.units import MIB, Size, format_size
from llamafit.machine.devices import in_use
from llamafit.machine.host import reserve_bytes

T = TypeVar("T")


def with_budgets(machine: Machine, options: Options, request: Request) -> Machine:
    asked = request.placement
    devices = in_use(machine.devices, request)
    _check_counts(devices, options, asked)
    for index, device in enumerate(devices):
        if limit := _for_device(options.vram, index):
            device = _limited(device, limit)
        if options.margin:
            device = replace(device, margin_bytes=options.margin.of(device.total_bytes))
        elif (target_mib := _for_device(asked.margins_mib or (), index)) is not None:
            device = replace(device, margin_bytes=int(target_mib * MIB))
        devices[index] = device
    if asked.split_mode == "none" and devices:
        devices = _main_gpu(devices, asked.main_gpu)

    used = {device.name for device in devices}
    machine = replace(
        machine,
        devices=tuple(devices),
        others=tuple(device for device in machine.devices if device.name not in used),
        margin_bytes=options.margin.of(machine.ram_total_bytes) if options.margin else 0,
        margin_given=bool(options.margin or asked.margins_mib),
    )
    if options.ram:
        machine = _with_ram(machine, options.ram.of(machine.ram_total_bytes))
    return replace(machine, warnings=(*machine.warnings, *_promised(machine)))


def _for_device(values: Sequence[T], index: int) -> T | None:
    if len(values) == 1:  # one value stands for every card
        return values[0]
    return values[index] if index < len(values) else None


def _limited(device: Device, limit: Size) -> Device:
    free, detected = limit.of(device.total_bytes), device.free_bytes + device.context_bytes
    if device.promised_bytes:  # a limit does not give away what a neighbour was promised
        free = min(free, detected)
    return replace(device, free_bytes=free, limited=True, detected_bytes=detected)


def _main_gpu(devices: list[Device], index: int) -> list[Device]:
    if index >= len(devices):
        raise InputError(f"--main-gpu (-mg) takes 0 to {len(devices) - 1} on this machine.")
    return [devices[index]] if index >= 0 else []


def _with_ram(machine: Machine, ram_bytes: int) -> Machine:
    total_bytes = machine.ram_total_bytes
    return replace(
        machine,
        ram_bytes=ram_bytes,
        ram_total_bytes=max(total_bytes, ram_bytes) if machine.pretend else total_bytes,
        ram_given=True,
        detected_ram_bytes=machine.ram_bytes + reserve_bytes(total_bytes),
        promised_bytes=0,
    )


def _check_counts(devices: Sequence[Device], options: Options, asked: PlacementRequest) -> None:
    if len(options.vram) > len(devices):
        raise _too_many("--vram", len(options.vram), devices)
    most = max(len(devices), 1)  # llama-server takes one value even with no GPU
    if asked.margins_mib and len(asked.margins_mib) > most:
        raise _too_many("--fit-target", len(asked.margins_mib), devices)
    if asked.split and any(asked.split[most:]):
        raise _too_many("--tensor-split (-ts)", len(asked.split), devices)


def _too_many(flag: str, count: int, devices: Sequence[Device]) -> InputError:
    if not devices:
        return InputError(f"{flag} is for GPUs, and there is none to use here. Leave it out.")
    names = ", ".join(device.name for device in devices)
    return InputError(
        f"{flag} has {plural(count, 'value')} for {plural(len(devices), 'device')} ({names}). "
        "It takes one for each."
    )


def _promised(machine: Machine) -> Iterator[str]:
    promised = [(device.name, device.promised_bytes) for device in machine.devices]
    for name, size in [*promised, ("RAM", machine.promised_bytes)]:
        if size:
            yield f"Other llamafit servers may still take {format_size(size)} of {name}."
