"""Turns the server's list of devices and NVML's cards into the devices that a plan may use."""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from llamafit.errors import InputError
from llamafit.machine import known
from llamafit.machine.nvml import Card
from llamafit.machine.pools import CUDA_CONTEXT_BYTES, WIDE_MARGIN_BYTES, Device
from llamafit.request import Request
from llamafit.units import GIB, MIB

_LISTED = re.compile(r"^ +(\S+?): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_VMM = re.compile(r"^ +Device (\d+): .*VMM: (yes|no)", re.MULTILINE)


def parse_listing(text: str) -> list[Device]:
    """The output of --list-devices. BLAS is in it too, with no memory."""
    devices, has_vmm = [], dict(_VMM.findall(text))
    for name, description, total_mib, free_mib in _LISTED.findall(text):
        backend = re.sub(r"[0-9\[].*", "", name).replace("MTL", "Metal")
        total, free = int(total_mib) * MIB, int(free_mib) * MIB
        usual = {"CUDA": "yes", "ROCm": "no"}.get(backend)
        vmm = not usual or has_vmm.get(name.removeprefix(backend), usual) == "yes"
        devices.append(Device(name, description, total, min(free, total), backend, vmm=vmm))
    return devices


def visible_cards(cards: Sequence[Card]) -> list[Card]:
    """The cards that CUDA_VISIBLE_DEVICES may mean, the likeliest first."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return list(cards)
    chosen: list[Card] = []
    for entry in (entry.strip() for entry in wanted.split(",")):
        if entry.isdecimal():
            chosen += cards[int(entry) : int(entry) + 1]
        elif entry:
            chosen += [card for card in cards if (card.uuid or "").startswith(entry)]
    return chosen


def guess_listing(cards: Sequence[Card]) -> list[Device]:
    """What a CUDA build would list, for when there is no llama-server to ask."""
    return [
        Device(
            f"CUDA{index}",
            card.name,
            card.total_bytes or 0,
            max((card.free_bytes or 0) - CUDA_CONTEXT_BYTES, 0),
        )
        for index, card in enumerate(visible_cards(cards))
    ]


def describe(listed: Sequence[Device], cards: Sequence[Card], ram_bytes: int) -> list[Device]:
    """Add what the list leaves out, from NVML and from the devices' names."""
    devices, unmatched = [], list(cards)
    for device in listed:
        card = _card_of(device, unmatched) if device.backend == "CUDA" else None
        if card:
            unmatched.remove(card)
        devices.append(_described(device, card, ram_bytes))
    return devices


def _card_of(device: Device, cards: list[Card]) -> Card | None:
    """CUDA puts its fastest card first and keeps PCI order among equals; NVML has PCI order."""
    return next((c for c in visible_cards(cards) + cards if c.name == device.description), None)


def _described(device: Device, card: Card | None, ram_bytes: int) -> Device:
    total, free = device.total_bytes, device.free_bytes
    context = CUDA_CONTEXT_BYTES if device.backend == "CUDA" else 0
    unified = device.backend != "RPC" and known.is_integrated(device.description)
    if card and card.total_bytes is None:  # NVML has no figure for memory that is the host's
        unified |= total == 0 or abs(total - ram_bytes) < ram_bytes // 8
    if unified and device.backend == "CUDA":
        total = free = total or ram_bytes  # its "free" is the host's, which is counted there
    elif unified and device.backend != "Metal" and total > ram_bytes * 5 // 4:
        # Most of it is carved out in the firmware, where the host cannot see it. The rest is
        # the half of the host's RAM that the driver may borrow, and is left to the host.
        unified, free = False, max(free - ram_bytes // 2, 0)
    elif card and card.free_bytes is not None:
        if 0 < card.free_bytes - free < GIB:  # more is another program's doing
            context = card.free_bytes - free
        free = min(free, card.free_bytes)  # with managed memory the list shows the host's
    shared = sys.platform == "win32" or (card is not None and card.drives_display)
    return replace(
        device,
        total_bytes=total,
        free_bytes=free,
        unified=unified,
        context_bytes=context,
        margin_bytes=WIDE_MARGIN_BYTES if shared else device.margin_bytes,
        bandwidth_gbps=(card and card.bandwidth_gbps) or known.bandwidth_gbps(device.description),
        capability=card.capability if card else None,
        uuid=card.uuid if card else None,
    )


def named(devices: Sequence[Device], names: Sequence[str], flag: str) -> list[Device]:
    by_name = {device.name.lower(): device for device in devices}
    for name in names:
        if name.lower() not in by_name:
            choices = ", ".join([*(device.name for device in devices), "none"])
            raise InputError(f"{flag} names {name}, which is no device here. It takes {choices}.")
    return [by_name[name.lower()] for name in names]


def in_use(devices: Sequence[Device], request: Request) -> list[Device]:
    """Mirrors llama_prepare_model_devices, before -sm none."""
    if request.devices is not None:
        return named(devices, request.devices, "--device")
    local: list[Device] = []
    seen: Counter[tuple[str, str]] = Counter()
    for device in sorted(devices, key=lambda device: device.backend == "Vulkan"):
        name = known.plain_name(device.description)
        seen[name, device.backend] += 1
        kept = sum(known.plain_name(other.description) == name for other in local)
        if device.backend != "RPC" and (seen[name, device.backend] > kept or not name):
            local.append(device)  # otherwise another backend has listed this card
    discrete = [device for device in local if not known.is_integrated(device.description)]
    return [device for device in devices if device.backend == "RPC"] + (discrete or local)
