"""Reads the server's list of devices, and gets one even where a card is too full to open.

To report a card's free memory the server opens it, which takes a few hundred MiB for a moment. On a
full card some builds abort, and on a nearly full one a running server could miss that memory.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from llamafit.errors import DoesNotFitError
from llamafit.hardware.machine import Device
from llamafit.hardware.nvidia import NvmlCard, match_by_name, showing_only
from llamafit.llamacpp.backends import backend_of, device_name, traits_of
from llamafit.units import MIB

_LISTED = re.compile(r"^ +(\S+?): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
# CUDA and ROCm log these as they start. ROCm has its target in place of the capability.
_FOUND = re.compile(r"found \d+ (\w+) devices")
_CARD = re.compile(
    r" Device (?P<index>\d+): (?P<name>.*?), "
    r"(?:compute capability (?P<major>\d+)\.(?P<minor>\d+)|(?P<target>gfx\w+))"
    r"(?:.*VMM: (?P<vmm>yes|no))?"
)
_VULKAN_GPU = re.compile(r"ggml_vulkan: (\d+) = (.*)\| uma: ([01])(.*)")


class DeviceLister(Protocol):
    """The server, as far as this layer needs it."""

    def list_devices(self, variables: Mapping[str, str]) -> str:
        """The output of --list-devices, with these added to the environment."""

    def log_backends(self, unset: str = "") -> str:
        """What the backends log as they start, without opening any card or seeing this variable."""


class ListedDevice(NamedTuple):
    """A line of the list, with what its backend logged about it."""

    device: Device
    uma: bool | None = None


def parse_listing(text: str) -> list[ListedDevice]:
    """BLAS is in the list too, with no memory."""
    cards = _logged_cards(text)
    vulkan = {f"Vulkan{line[1]}": line for line in _VULKAN_GPU.finditer(text)}
    found = []
    for name, description, total_mib, free_mib in _LISTED.findall(text):
        backend = backend_of(name)
        traits, logged = traits_of(backend), cards.get(name, {})
        total, free = int(total_mib) * MIB, int(free_mib) * MIB
        vmm = logged["vmm"] == "yes" if logged.get("vmm") else traits.vmm_by_default is not False
        capability = None
        if traits.has_nvml and logged.get("major"):
            capability = int(logged["major"]), int(logged["minor"])
        vulkan_line = vulkan.get(name)
        device = Device(
            name,
            description,
            total,
            min(free, total),
            backend,
            vmm=vmm,
            capability=capability,
            target=logged.get("target") or None,
            coopmat2="coopmat2" in vulkan_line[4] if vulkan_line else None,
            can_open=bool(total) or not traits.has_cuda_kernels,
        )
        found.append(ListedDevice(device, vulkan_line[3] == "1" if vulkan_line else None))
    return found


def logged_cuda_names(log: str) -> list[str]:
    """The product names of CUDA's or ROCm's cards, in its order."""
    return [card["name"] for card in _logged_cards(log).values()]


def logged_vulkan_names(log: str) -> list[str]:
    """Likewise. The driver's name follows each in brackets."""
    return [line[2].rpartition(" (")[0] for line in _VULKAN_GPU.finditer(log)]


def _logged_cards(text: str) -> dict[str, dict[str, str]]:
    """By device name. The first mention counts."""
    cards: dict[str, dict[str, str]] = {}
    backend = None
    for line in text.splitlines():
        if found := _FOUND.search(line):
            backend = found[1]
        elif card := _CARD.search(line):
            owner = backend or ("ROCm" if card["target"] else "CUDA")
            cards.setdefault(device_name(owner, int(card["index"])), card.groupdict(""))
    return cards


def ask_for_listing(
    lister: DeviceLister,
    cards: Sequence[NvmlCard],
    has_room: Callable[[NvmlCard], bool],
    environment: Mapping[str, str],
) -> str:
    """A card that was not opened is in it with no memory, as newer builds list such a card.

    `cards` has the likeliest first.
    """
    if not all(map(has_room, cards)):
        log = lister.log_backends()
        logged = _logged_cards(log)
        matched = match_by_name(logged_cuda_names(log), cards)
        roomy = [index for index, card in enumerate(matched) if not card or has_room(card)]
        if len(roomy) < len(logged):
            return _listing_of(roomy, log, lister, environment)
    try:
        return lister.list_devices({})
    except DoesNotFitError:  # with no NVML to say which card is full, try them one by one
        log = lister.log_backends()
        if not (count := len(_logged_cards(log))):
            raise
        roomy = [index for index in range(count) if _opens(index, lister, environment)]
        return _listing_of(roomy, log, lister, environment)


def _opens(index: int, lister: DeviceLister, environment: Mapping[str, str]) -> bool:
    try:
        lister.list_devices(showing_only([index], environment))
    except DoesNotFitError:
        return False
    return True


def _listing_of(
    indices: list[int], log: str, lister: DeviceLister, environment: Mapping[str, str]
) -> str:
    """Lists only these cards, and gives them back the names that they have beside the others."""
    text = lister.list_devices(showing_only(indices, environment))
    logged = _logged_cards(log)
    rows = {name: rest for name, *rest in _LISTED.findall(text)}
    shown = {index: rows.get(name) for index, name in zip(indices, logged, strict=False)}
    lines = []
    for index, (name, card) in enumerate(logged.items()):
        description, total_mib, free_mib = shown.get(index) or (card["name"], 0, 0)
        lines.append(f"  {name}: {description} ({total_mib} MiB, {free_mib} MiB free)")
    others = _LISTED.sub(lambda row: "" if row[1] in logged else row[0], text)
    return "\n".join([log, *lines, others])
