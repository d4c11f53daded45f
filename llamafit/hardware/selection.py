"""Which of the listed devices llama-server uses, and what changes that."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from llamafit.errors import InputError
from llamafit.hardware import chips
from llamafit.hardware.chips import short_name
from llamafit.hardware.machine import Device, Evidence, devices_named
from llamafit.llamacpp.settings import Settings
from llamafit.options import Options

_SAME_SIZE = 0.06  # two backends list one card with totals as far apart as this


def in_use(devices: Sequence[Device], settings: Settings) -> list[Device]:
    """Mirrors llama_prepare_model_devices, before -sm none."""
    if settings.devices is not None:
        return devices_named(devices, settings.devices, "--device")
    local = distinct_gpus(devices)
    discrete = [device for device in local if not device.integrated]
    integrated = [device for device in local if device.backend == local[0].backend]
    return [device for device in devices if device.traits.is_remote] + (discrete or integrated)


def distinct_gpus(devices: Sequence[Device]) -> list[Device]:
    """The local devices, less each card that an earlier backend has listed too."""
    kept: list[Device] = []
    for backend in dict.fromkeys(d.backend for d in sorted(devices, key=_is_fallback)):
        new = [d for d in devices if d.backend == backend and not d.traits.is_remote]
        for earlier in kept:
            if again := [device for device in new if _may_be_one_card(device, earlier)]:
                new.remove(min(again, key=lambda device: _difference(device, earlier)))
        kept += new
    return kept


def _is_fallback(device: Device) -> bool:
    return device.traits.is_fallback


def _may_be_one_card(one: Device, other: Device) -> bool:
    """Backends name a card differently, and the list has no PCI address."""
    if not one.description or one.integrated or other.integrated:
        return False
    if short_name(one.description) == short_name(other.description):
        return True
    vendor = chips.vendor_of(one.description)
    same_size = abs(one.total_bytes - other.total_bytes) <= one.total_bytes * _SAME_SIZE
    return same_size and vendor is not None and vendor == chips.vendor_of(other.description)


def _difference(one: Device, other: Device) -> tuple[bool, int]:
    named_otherwise = short_name(one.description) != short_name(other.description)
    return named_otherwise, abs(one.free_bytes - other.free_bytes)


def given_kinds(devices: Sequence[Device], options: Options) -> dict[str, bool]:
    """Whether each device that --discrete or --integrated names is integrated."""
    discrete = devices_named(devices, options.discrete, "--discrete")
    integrated = devices_named(devices, options.integrated, "--integrated")
    for device in integrated:
        if device in discrete:
            raise InputError(f"--discrete and --integrated both name {device.name}. Give one.")
        if device.traits.is_remote:
            raise InputError(f"--integrated names {device.name}, which is on another machine.")
    return {device.name: device in integrated for device in (*discrete, *integrated)}


def given_evidence(integrated: bool) -> Evidence:
    return Evidence("given", "--integrated" if integrated else "--discrete")


def set_kind(device: Device, integrated: bool, evidence: Evidence) -> Device:
    carve_out = device.carve_out if integrated else None
    return replace(device, integrated=integrated, evidence=evidence, carve_out=carve_out)


def after_probe(devices: Sequence[Device], used: Collection[str]) -> list[Device]:
    """`used` names the devices that the server took when it was left to choose.

    It leaves an iGPU out where there is a card, if the iGPU's backend marks it as one.
    """
    local = distinct_gpus(devices)
    left_out = [device for device in local if device.name not in used]
    known_cards = [d for d in local if d.name in used and not (d.integrated or d.kind_is_guessed)]
    used_are_cards = bool(left_out or known_cards)
    learnt = []
    for device in devices:
        is_open = device in local and (not device.evidence or device.evidence.source != "given")
        if is_open and device in left_out:
            device = set_kind(device, True, Evidence("measured", "llama-server leaves it out"))
        elif is_open and used_are_cards and device.kind_is_guessed and device.traits.marks_igpus:
            evidence = Evidence("measured", "llama-server takes it for a card")
            device = set_kind(device, False, evidence)
        learnt.append(device)
    return learnt
