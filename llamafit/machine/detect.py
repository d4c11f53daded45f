"""Builds the Machine from what was detected and what the user gave instead."""

import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from llamafit.errors import InputError
from llamafit.machine import devices as listing
from llamafit.machine.host import Ram, detect_ram, reserve_bytes
from llamafit.machine.neighbours import Neighbours
from llamafit.machine.nvml import Card, read_cards
from llamafit.machine.pools import CUDA_CONTEXT_BYTES, HOST, Device, Machine
from llamafit.request import Options, PretendDevice, Request
from llamafit.text import plural
from llamafit.units import MIB, format_size

_NO_SERVER = "No llama-server was found, so its devices are a guess and there is no dry run."


def detect(options: Options, request: Request, list_devices: Callable[[], str] | None) -> Machine:
    """`list_devices` asks the server, where there is one."""
    if options.pretend:
        return _with_overrides(_pretend(options), options, request)
    cards = read_cards()
    neighbours = Neighbours(cards)
    text = list_devices() if list_devices else None
    ram = detect_ram()
    listed = _guessed(cards, ram) if text is None else listing.parse_listing(text)
    blas = any(device.backend == "BLAS" for device in listed)
    gpus = listing.describe(listed, cards, ram.total_bytes)
    gpus = [device for device in gpus if device.total_bytes]

    devices = []
    for device in gpus:
        # CUDA's figure for unified memory is the host's, so it is lowered with the host's.
        mirrors_host = device.unified and device.backend == "CUDA"
        owed = 0 if mirrors_host else neighbours.owed_bytes(device.identity, device.free_bytes)
        free = max(device.free_bytes - owed, 0)
        devices.append(replace(device, free_bytes=free, promised_bytes=owed))
    owed = neighbours.owed_bytes(HOST, ram.usable_bytes)
    machine = Machine(
        devices=tuple(devices),
        ram_bytes=max(ram.usable_bytes - owed, 0),
        ram_total_bytes=ram.total_bytes,
        listed=tuple(device.name for device in gpus),
        blas=blas,
        arm=platform.machine().lower() in ("arm64", "aarch64"),
        promised_bytes=owed,
        warnings=(_NO_SERVER,) if text is None else () if gpus else _unused_gpus(cards),
    )
    return _with_overrides(machine, options, request)


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _metal_ceiling_bytes(ram_bytes: int) -> int:
    """macOS's default for recommendedMaxWorkingSetSize."""
    return ram_bytes * 3 // 4 if ram_bytes > 32 << 30 else ram_bytes * 2 // 3


def _guessed(cards: Sequence[Card], ram: Ram) -> list[Device]:
    if _is_apple_silicon():
        ceiling = _metal_ceiling_bytes(ram.total_bytes)
        return [Device("MTL0", "Apple silicon", ceiling, ceiling, "Metal")]
    return listing.guess_listing(cards)


def _unused_gpus(cards: Sequence[Card]) -> tuple[str, ...]:
    names = [card.name for card in listing.visible_cards(cards)]
    names += ["Apple GPU"] if _is_apple_silicon() else []
    if not names:
        return ()
    return (
        f"This llama-server sees no GPU, though the machine has one ({names[0]}), so it is "
        "likely a CPU-only build. Install a CUDA, Vulkan or Metal build to use the GPU.",
    )


def _pretend(options: Options) -> Machine:
    if options.gpu and options.unified:
        raise InputError("--gpu and --unified describe different machines. Give one of them.")
    devices: list[Device] = []

    def add(pretend: PretendDevice, free_bytes: int, unified: bool) -> None:
        index = sum(device.backend == pretend.backend for device in devices)
        name = f"{pretend.backend.replace('Metal', 'MTL')}{index}"
        total, backend = pretend.size_bytes, pretend.backend
        free, vmm = max(free_bytes, 0), backend != "ROCm"
        devices.append(Device(name, "", total, free, backend, unified=unified, vmm=vmm))

    for gpu in options.gpu:
        add(gpu, gpu.size_bytes - (CUDA_CONTEXT_BYTES if gpu.backend == "CUDA" else 0), False)
    if options.unified:
        size = options.unified.size_bytes
        ram = Ram(size, max(size - reserve_bytes(size), 0))
        metal = options.unified.backend == "Metal"
        add(options.unified, _metal_ceiling_bytes(size) if metal else size, True)
    else:
        ram = detect_ram()
    names = tuple(device.name for device in devices)
    return Machine(tuple(devices), ram.usable_bytes, ram.total_bytes, listed=names, pretend=True)


def _with_overrides(machine: Machine, options: Options, request: Request) -> Machine:
    devices = listing.in_use(machine.devices, request)
    fit_targets = request.margins_mib or ()
    for flag, values in (("--vram", options.vram), ("--fit-target", fit_targets)):
        if len(values) > max(len(devices), flag == "--fit-target"):
            raise InputError(_too_many(flag, len(values), devices))
    if request.split and any(request.split[max(len(devices), 1) :]):
        raise InputError(_too_many("--tensor-split (-ts)", len(request.split), devices))

    for index, device in enumerate(devices):
        if vram := options.vram[index : index + 1] or options.vram[: len(options.vram) == 1]:
            free, detected = (
                vram[0].of(device.total_bytes),
                device.free_bytes + device.context_bytes,
            )
            if device.promised_bytes:  # a limit does not give away what a neighbour was promised
                free = min(free, detected)
            device = replace(device, free_bytes=free, limited=True, detected_bytes=detected)
        if options.margin:
            device = replace(device, margin_bytes=options.margin.of(device.total_bytes))
        elif target := fit_targets[index : index + 1] or fit_targets[: len(fit_targets) == 1]:
            device = replace(device, margin_bytes=int(target[0] * MIB))
        devices[index] = device

    if request.split_mode == "none" and devices:
        if request.main_gpu >= len(devices):
            raise InputError(f"--main-gpu (-mg) takes 0 to {len(devices) - 1} on this machine.")
        devices = [devices[request.main_gpu]] if request.main_gpu >= 0 else []
    machine = replace(
        machine,
        devices=tuple(devices),
        others=tuple(d for d in machine.devices if all(d.name != used.name for used in devices)),
        margin_bytes=options.margin.of(machine.ram_total_bytes) if options.margin else 0,
        margin_given=bool(options.margin or fit_targets),
    )
    if options.ram:
        ram_bytes = options.ram.of(machine.ram_total_bytes)
        machine = replace(
            machine,
            ram_bytes=ram_bytes,
            ram_total_bytes=max(machine.ram_total_bytes, ram_bytes * machine.pretend),
            ram_given=True,
            detected_ram_bytes=machine.ram_bytes + reserve_bytes(machine.ram_total_bytes),
            promised_bytes=0,
        )
    return replace(machine, warnings=(*machine.warnings, *_promised(machine)))


def _promised(machine: Machine) -> Iterator[str]:
    promised = [(device.name, device.promised_bytes) for device in machine.devices]
    for name, size in [*promised, ("the host", machine.promised_bytes)]:
        if size:
            yield f"Other llamafit servers may still take {format_size(size)} of {name}."


def _too_many(flag: str, count: int, devices: Sequence[Device]) -> str:
    if not devices:
        return f"{flag} is for GPUs, and there is none to use here. Leave it out."
    names = ", ".join(device.name for device in devices)
    return (
        f"{flag} has {plural(count, 'value')} for {plural(len(devices), 'device')} ({names}). "
        "It takes one for each."
    )
