"""Builds the Machine from what was detected and what the user gave instead."""

import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llamafit.errors import InputError
from llamafit.hardware.card_order import cards_of_devices, cuda_cards, with_the_rest
from llamafit.hardware.cpu import read_cpu
from llamafit.hardware.devices import SystemReadings, describe, guess_listing
from llamafit.hardware.limits import with_budgets, with_overruled_kinds
from llamafit.hardware.linux import read_gpus
from llamafit.hardware.listing import DeviceLister, ListedDevice, ask_for_listing, parse_listing
from llamafit.hardware.machine import CORE_TFLOPS, Assumptions, Device, Machine
from llamafit.hardware.macos import default_metal_limit_bytes
from llamafit.hardware.measurements import with_profile
from llamafit.hardware.nvidia import NvmlCard, read_cards
from llamafit.hardware.pretend import pretend_machine
from llamafit.hardware.ram import Ram, detect_ram, lockable_bytes
from llamafit.hardware.rates import with_rates
from llamafit.hardware.reservations import Neighbours
from llamafit.hardware.selection import overruled_kinds
from llamafit.llamacpp.backends import APPLE_BACKEND, DEFAULT_BACKEND, HOST, device_name
from llamafit.llamacpp.request import Request
from llamafit.options import Options
from llamafit.units import MIB

_NO_SERVER = "No llama-server was found, so its devices are a guess and there is no probe."


def detect(
    options: Options,
    request: Request,
    lister: DeviceLister | None,
    environment: Mapping[str, str],
) -> Machine:
    """`lister` is the server, where there is one."""
    if options.gpu or options.unified:
        machine = with_overruled_kinds(pretend_machine(options, detect_ram()), options)
    else:
        machine = _real_machine(options, lister, environment)
    return with_budgets(machine, options, request)


def described_machine(machine: Machine, options: Options, request: Request) -> Machine:
    """The machine of a --machine file, under this run's options."""
    if options.gpu or options.unified:
        other = "--gpu" if options.gpu else "--unified"
        raise InputError(f"--machine and {other} describe different machines. Give one of them.")
    machine = machine.without(machine.neighbours if options.alone else ())
    return with_budgets(with_overruled_kinds(machine, options), options, request)


def _real_machine(
    options: Options, lister: DeviceLister | None, environment: Mapping[str, str]
) -> Machine:
    cards, cpu, system = read_cards(), read_cpu(), _system()
    visible = cuda_cards(cards, lister, environment)
    neighbours = Neighbours(cards)
    if lister:
        likeliest_first = with_the_rest(visible, cards)
        text = ask_for_listing(
            lister, likeliest_first, lambda card: _has_room(card, neighbours), environment
        )
        listed, ram = parse_listing(text), detect_ram()
    else:
        ram = detect_ram()
        listed = [ListedDevice(device) for device in _guessed(visible, ram)]
    gpus = [entry for entry in listed if not entry.device.traits.is_cpu_library]
    devices = [gpu.device for gpu in gpus]
    matched = cards_of_devices(devices, cards, visible, lister, environment)
    readings = SystemReadings(system, ram, matched, read_gpus(), environment)
    devices = describe(gpus, readings, overruled_kinds(devices, options))
    devices = with_rates(devices, cards, ram.total_bytes)
    machine = Machine(
        devices=tuple(devices),
        ram_bytes=ram.usable_bytes,
        ram_total_bytes=ram.total_bytes,
        listed=tuple(device.name for device in devices),
        blas=len(gpus) < len(listed),
        arm=platform.machine().lower() in ("arm64", "aarch64"),
        cores=cpu.cores,
        server_threads=cpu.server_threads,
        numa_nodes=cpu.numa_nodes,
        lockable_bytes=lockable_bytes(),
        commit_bytes=ram.commit_bytes,
        system=system,
    )
    # Beside a GPU the CPU mostly waits for its RAM, and both are taken for a usual desktop's.
    if not devices:
        machine = replace(machine, assumptions=Assumptions(cpu_tflops=cpu.cores * CORE_TFLOPS))
    if not lister:
        machine = replace(machine, warnings=(_NO_SERVER,))
    elif not devices:
        machine = replace(machine, warnings=_unused_gpus(visible))
    return _among(with_profile(machine, cpu, cards), neighbours, options.alone)


def _has_room(card: NvmlCard, neighbours: Neighbours) -> bool:
    """Whether a new process could open the card and run on it, with nothing that was promised."""
    if card.free_bytes is None:
        return True
    assumed = Assumptions()
    least_bytes = assumed.cuda_context_bytes + assumed.driver_mib[DEFAULT_BACKEND] * MIB
    return card.free_bytes - neighbours.owed_bytes(card.uuid or "", card.free_bytes) >= least_bytes


def _among(machine: Machine, neighbours: Neighbours, alone: bool) -> Machine:
    """Less what running servers may still take; or, if `alone`, with all that they have."""
    neighbours.recognise(machine.devices)
    devices = []
    for device in machine.devices:
        # CUDA's figure for unified memory is RAM's, so it is lowered with RAM's.
        mirrors_ram = device.integrated and device.traits.has_nvml
        owed = 0 if mirrors_ram else neighbours.owed_bytes(device.identity, device.free_bytes)
        devices.append(device.with_promise(owed))
    owed = neighbours.owed_bytes(HOST, machine.ram_bytes)
    machine = replace(
        machine,
        devices=tuple(devices),
        ram_bytes=machine.ram_bytes - owed,
        promised_bytes=owed,
        neighbours=neighbours.described(devices),
    )
    machine = machine.with_more_commit(-owed - sum(d.promised_bytes for d in devices))
    return machine.without(machine.neighbours if alone else ())


def _system() -> str:
    if sys.platform == "linux" and "microsoft" in platform.release().lower():
        return "wsl"
    return {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _guessed(cards: Sequence[NvmlCard], ram: Ram) -> list[Device]:
    if _is_apple_silicon():
        limit = default_metal_limit_bytes(ram.total_bytes)
        return [Device(device_name(APPLE_BACKEND, 0), "Apple silicon", limit, limit, APPLE_BACKEND)]
    return guess_listing(cards)


def _unused_gpus(cards: Sequence[NvmlCard]) -> tuple[str, ...]:
    names = [card.name for card in cards]
    names += ["Apple GPU"] if _is_apple_silicon() else []
    if not names:
        return ()
    return (
        f"This llama-server sees no GPU, though the machine has one ({names[0]}), so it is "
        "likely a CPU-only build. Install a CUDA, Vulkan or Metal build to use the GPU.",
    )
