"""Turns the server's list of devices and NVML's cards into the devices that a plan may use."""

import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llamafit.core.assumptions import Assumptions
from llamafit.core.backends import DEFAULT_BACKEND, backend_of, device_name, traits_of
from llamafit.core.machine import WIDE_MARGIN_BYTES, Device, devices_named
from llamafit.core.request import Request
from llamafit.core.units import GIB, MIB
from llamafit.machine import known
from llamafit.machine.nvml import NvmlCard

_LISTED = re.compile(r"^ +(\S+?): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_VMM = re.compile(r"^ +Device (\d+): .*VMM: (yes|no)", re.MULTILINE)


def parse_listing(text: str) -> list[Device]:
    """The output of --list-devices. BLAS is in it too, with no memory."""
    devices, has_vmm = [], dict(_VMM.findall(text))
    for name, description, total_mib, free_mib in _LISTED.findall(text):
        backend = backend_of(name)
        total, free = int(total_mib) * MIB, int(free_mib) * MIB
        vmm = traits_of(backend).vmm_by_default
        if vmm is None:
            vmm = True
        elif logged := has_vmm.get(name.removeprefix(backend)):
            vmm = logged == "yes"
        devices.append(Device(name, description, total, min(free, total), backend, vmm=vmm))
    return devices


def visible_cards(cards: Sequence[NvmlCard], environment: Mapping[str, str]) -> list[NvmlCard]:
    """The cards that CUDA_VISIBLE_DEVICES may mean, the likeliest first."""
    wanted = environment.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return list(cards)
    chosen: list[NvmlCard] = []
    for entry in (entry.strip() for entry in wanted.split(",")):
        if entry.isdecimal():
            chosen += cards[int(entry) : int(entry) + 1]
        elif entry:
            chosen += [card for card in cards if (card.uuid or "").startswith(entry)]
    return chosen


def guess_listing(cards: Sequence[NvmlCard]) -> list[Device]:
    """What a CUDA build would list, for when there is no llama-server to ask."""
    return [
        Device(
            device_name(DEFAULT_BACKEND, index),
            card.name,
            card.total_bytes or 0,
            max((card.free_bytes or 0) - Assumptions().cuda_context_bytes, 0),
        )
        for index, card in enumerate(cards)
    ]


def describe(listed: Sequence[Device], cards: Sequence[NvmlCard], ram_bytes: int) -> list[Device]:
    """Add what the list leaves out, from NVML and from the devices' names.

    `cards` has the likeliest first: CUDA keeps PCI order among cards of one name.
    """
    devices, unmatched = [], list(cards)
    for device in listed:
        namesakes = [card for card in unmatched if card.name == device.description]
        card = namesakes[0] if namesakes and device.traits.has_nvml else None
        unmatched = [other for other in unmatched if other is not card]
        devices.append(_described(device, card, ram_bytes))
    return devices


def _described(device: Device, card: NvmlCard | None, ram_bytes: int) -> Device:
    total, free = device.total_bytes, device.free_bytes
    context = Assumptions().cuda_context_bytes if device.traits.has_nvml else 0
    integrated = not device.traits.is_remote and known.is_integrated(device.description)
    if card and card.total_bytes is None:  # NVML has no figure for memory that is the host's
        integrated = integrated or total == 0 or abs(total - ram_bytes) < ram_bytes // 8
    if integrated and device.traits.has_nvml:
        total = free = total or ram_bytes  # its "free" is the host's, which is counted there
    elif integrated and not device.traits.has_working_set_limit and total > ram_bytes * 5 // 4:
        # Most of it is carved out in the firmware, where the host cannot see it. The rest is
        # the half of the host's RAM that the driver may borrow, and is left to the host.
        integrated, free = False, max(free - ram_bytes // 2, 0)
    elif card and card.free_bytes is not None:
        if 0 < card.free_bytes - free < GIB:  # more is another program's doing
            context = card.free_bytes - free
        free = min(free, card.free_bytes)  # with managed memory the list shows the host's
    shared = sys.platform == "win32" or (card is not None and card.drives_display)
    return replace(
        device,
        total_bytes=total,
        free_bytes=free,
        integrated=integrated,
        context_bytes=context,
        margin_bytes=WIDE_MARGIN_BYTES if shared else device.margin_bytes,
        bandwidth_gbps=(card and card.bandwidth_gbps) or known.bandwidth_gbps(device.description),
        capability=card.capability if card else None,
        uuid=card.uuid if card else None,
    )


def in_use(devices: Sequence[Device], request: Request) -> list[Device]:
    """Mirrors llama_prepare_model_devices, before -sm none."""
    if request.placement.devices is not None:
        return devices_named(devices, request.placement.devices, "--device")
    local: list[Device] = []
    seen: Counter[tuple[str, str]] = Counter()
    for device in sorted(devices, key=lambda device: device.traits.is_fallback):
        name = known.plain_name(device.description)
        seen[name, device.backend] += 1
        kept = sum(known.plain_name(other.description) == name for other in local)
        if not device.traits.is_remote and (seen[name, device.backend] > kept or not name):
            local.append(device)  # otherwise another backend has listed this card
    discrete = [device for device in local if not known.is_integrated(device.description)]
    return [device for device in devices if device.traits.is_remote] + (discrete or local)
