"""Which of the listed devices llama-server uses, and overrides of a device's kind.

The kind (integrated or discrete) can be overridden by the user's options or by a probe.
"""

from collections.abc import Collection, Sequence

from msgspec import structs

from llamafit.errors import CannotPlanError, InputError, OptionError
from llamafit.hardware import chips
from llamafit.hardware.chips import short_name
from llamafit.hardware.machine import Device, Evidence, devices_named
from llamafit.llamacpp.backends import MAX_BACKENDS
from llamafit.llamacpp.settings import Settings
from llamafit.options import Options

_SIZE_TOLERANCE = 0.06  # the totals that two backends list for one card can differ by this share


def in_use(devices: Sequence[Device], settings: Settings) -> list[Device]:
    """The devices that the server uses. Mirrors llama_prepare_model_devices, before -sm none."""
    if settings.devices is not None:
        return devices_named(devices, settings.devices, "--device")
    local = distinct_gpus(devices)
    discrete = [device for device in local if not device.integrated]
    integrated = [device for device in local if device.backend == local[0].backend]
    return [device for device in devices if device.traits.is_remote] + (discrete or integrated)


def most_devices(settings: Settings, blas: bool) -> int:
    """Return the number of devices above which the server aborts."""
    if settings.split_mode == "tensor":  # they make one backend, of GGML_BACKEND_META_MAX_DEVICES
        return MAX_BACKENDS
    return MAX_BACKENDS - 2 if blas else MAX_BACKENDS - 1


def keep_at_most(
    count: int, devices: list[Device], settings: Settings, force: bool
) -> list[Device]:
    """Return the devices with the most room, in their order. Raises if --device names too many."""
    if len(devices) <= count:
        return devices
    if settings.devices is not None:
        why = f"--device names {len(devices)} devices, and llama-server aborts with over {count}"
        if force:  # a build can be compiled for more
            raise CannotPlanError(why)
        raise InputError(f"{why}. Name fewer, or leave the flag out.")
    if settings.tensor_split:  # its values are for the first ones
        return devices[:count]
    named = {buffer for _, buffer in settings.override_tensor} | set(settings.devices_draft or ())
    best_first = sorted(devices, key=lambda d: (d.name not in named, -d.free_bytes))
    return [device for device in devices if device in best_first[:count]]


def distinct_gpus(devices: Sequence[Device]) -> list[Device]:
    """The local devices, without duplicates of a card that an earlier backend also lists."""
    kept: list[Device] = []
    for backend in dict.fromkeys(d.backend for d in sorted(devices, key=_is_fallback)):
        new = [d for d in devices if d.backend == backend and not d.traits.is_remote]
        for earlier in kept:
            if duplicates := [device for device in new if _may_be_same_card(device, earlier)]:
                new.remove(min(duplicates, key=lambda device: _difference(device, earlier)))
        kept += new
    return kept


def _is_fallback(device: Device) -> bool:
    return device.traits.is_fallback


def _may_be_same_card(one: Device, other: Device) -> bool:
    """Whether these may be the same card. Names differ by backend, and no PCI address is listed."""
    if not one.description or one.integrated or other.integrated:
        return False
    if short_name(one.description) == short_name(other.description):
        return True
    vendor = chips.vendor_of(one.description)
    same_size = abs(one.total_bytes - other.total_bytes) <= one.total_bytes * _SIZE_TOLERANCE
    return same_size and vendor is not None and vendor == chips.vendor_of(other.description)


def _difference(one: Device, other: Device) -> tuple[bool, int]:
    names_differ = short_name(one.description) != short_name(other.description)
    return names_differ, abs(one.free_bytes - other.free_bytes)


def given_kinds(devices: Sequence[Device], options: Options) -> dict[str, bool]:
    """Whether each device that --discrete or --integrated names is integrated."""
    try:
        discrete = devices_named(devices, options.discrete, "--discrete")
        integrated = devices_named(devices, options.integrated, "--integrated")
    except InputError as error:
        raise OptionError(str(error)) from None
    for device in integrated:
        if device in discrete:
            raise OptionError(f"--discrete and --integrated both name {device.name}. Give one.")
        if device.traits.is_remote:
            raise OptionError(f"--integrated names {device.name}, which is on another machine.")
    return {device.name: device in integrated for device in (*discrete, *integrated)}


def given_evidence(integrated: bool) -> Evidence:
    return Evidence("given", "--integrated" if integrated else "--discrete")


def set_kind(device: Device, integrated: bool, evidence: Evidence) -> Device:
    carve_out = device.carve_out if integrated else None
    return structs.replace(device, integrated=integrated, evidence=evidence, carve_out=carve_out)


def kinds_from_probe(devices: Sequence[Device], used: Collection[str]) -> list[Device]:
    """Corrects the devices' kinds from a probe, in which the server itself chose the `used` ones.

    If there is a discrete card, the server skips each GPU that its backend marks as integrated.
    """
    local = distinct_gpus(devices)
    left_out = [device for device in local if device.name not in used]
    known_cards = [d for d in local if d.name in used and not (d.integrated or d.kind_is_guessed)]
    used_are_cards = bool(left_out or known_cards)
    corrected = []
    for device in devices:
        may_change = device in local and (not device.evidence or device.evidence.source != "given")
        if may_change and device in left_out:
            device = set_kind(device, True, Evidence("measured", "llama-server leaves it out"))
        elif may_change and used_are_cards and device.kind_is_guessed and device.traits.marks_igpus:
            evidence = Evidence("measured", "llama-server takes it for a card")
            device = set_kind(device, False, evidence)
        corrected.append(device)
    return corrected
