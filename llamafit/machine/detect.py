"""Builds the Machine from what was detected and what the user gave instead."""

import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from llamafit.core.backends import APPLE_BACKEND, device_name
from llamafit.core.machine import HOST, Device, Machine
from llamafit.core.options import Options
from llamafit.core.request import Request
from llamafit.machine import devices as listing
from llamafit.machine.budgets import with_budgets
from llamafit.machine.host import Ram, detect_ram, metal_limit_bytes
from llamafit.machine.neighbours import Neighbours
from llamafit.machine.nvml import NvmlCard, read_cards
from llamafit.machine.pretend import pretend_machine

_NO_SERVER = "No llama-server was found, so its devices are a guess and there is no probe."


def detect(
    options: Options,
    request: Request,
    list_devices: Callable[[], str] | None,
    environment: Mapping[str, str],
) -> Machine:
    """`list_devices` asks the server, where there is one."""
    if options.pretend:
        return with_budgets(pretend_machine(options, detect_ram()), options, request)
    cards = read_cards()
    visible = listing.visible_cards(cards, environment)
    neighbours = Neighbours(cards)
    text = list_devices() if list_devices else None
    ram = detect_ram()
    listed = _guessed(visible, ram) if text is None else listing.parse_listing(text)
    blas = any(device.traits.is_cpu_library for device in listed)
    gpus = listing.describe(listed, visible + cards, ram.total_bytes)
    gpus = [device for device in gpus if device.total_bytes]

    devices = []
    for device in gpus:
        # CUDA's figure for unified memory is the host's, so it is lowered with the host's.
        mirrors_host = device.integrated and device.traits.has_nvml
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
    )
    if text is None:
        machine = replace(machine, warnings=(_NO_SERVER,))
    elif not gpus:
        machine = replace(machine, warnings=_unused_gpus(visible))
    return with_budgets(machine, options, request)


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _guessed(cards: Sequence[NvmlCard], ram: Ram) -> list[Device]:
    if _is_apple_silicon():
        ceiling = metal_limit_bytes(ram.total_bytes)
        return [
            Device(device_name(APPLE_BACKEND, 0), "Apple silicon", ceiling, ceiling, APPLE_BACKEND)
        ]
    return listing.guess_listing(cards)


def _unused_gpus(cards: Sequence[NvmlCard]) -> tuple[str, ...]:
    names = [card.name for card in cards]
    names += ["Apple GPU"] if _is_apple_silicon() else []
    if not names:
        return ()
    return (
        f"This llama-server sees no GPU, though the machine has one ({names[0]}), so it is "
        "likely a CPU-only build. Install a CUDA, Vulkan or Metal build to use the GPU.",
    )
