"""Gets and parses the server's device list, even if a card is too full to open.

To report a card's free memory the server opens it, which briefly takes a few hundred MiB. On a full
card some builds abort, and on a nearly full one a running server could run out of memory.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from llamafit.errors import DoesNotFitError
from llamafit.hardware.machine import Device
from llamafit.hardware.nvidia import NvmlCard, match_by_name, visible_devices_variables
from llamafit.llamacpp.backends import backend_of, device_name, traits_of
from llamafit.units import MIB

_LISTED = re.compile(r"^ +(\S+?): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
# CUDA and ROCm log these lines at start-up. ROCm logs its target instead of a capability.
_FOUND = re.compile(r"found \d+ (\w+) devices")
_CARD = re.compile(
    r" Device (?P<index>\d+): (?P<name>.*?), "
    r"(?:compute capability (?P<major>\d+)\.(?P<minor>\d+)|(?P<target>gfx\w+))"
    r"(?:.*VMM: (?P<vmm>yes|no))?"
)
_VULKAN_GPU = re.compile(r"ggml_vulkan: (\d+) = (.*)\| uma: ([01])(.*)")


class DeviceLister(Protocol):
    """The part of a llama-server build that this package needs."""

    @property
    def server_path(self) -> str: ...

    def list_devices(self, variables: Mapping[str, str]) -> str:
        """The output of --list-devices, with `variables` added to the environment."""

    def log_backends(self, unset: str = "") -> str:
        """The backends' start-up log, without opening any card. `unset` is a variable to remove."""


class ListedDevice(NamedTuple):
    """One device of the list, with what its backend logged about it."""

    device: Device
    uma: bool | None = None


def parse_listing(text: str) -> list[ListedDevice]:
    """Parses the output of --list-devices. The result may include BLAS, which has no memory."""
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
    """The product names of the CUDA or ROCm cards, in the backend's order."""
    return [card["name"] for card in _logged_cards(log).values()]


def logged_vulkan_names(log: str) -> list[str]:
    """The product names of the Vulkan GPUs, without the driver's name that follows in brackets."""
    return [line[2].rpartition(" (")[0] for line in _VULKAN_GPU.finditer(log)]


def _logged_cards(text: str) -> dict[str, dict[str, str]]:
    """The logged fields of each CUDA or ROCm card, by device name, from its first mention."""
    cards: dict[str, dict[str, str]] = {}
    backend = None
    for line in text.splitlines():
        if found := _FOUND.search(line):
            backend = found[1]
        elif card := _CARD.search(line):
            owner = backend or ("ROCm" if card["target"] else "CUDA")
            cards.setdefault(device_name(owner, int(card["index"])), card.groupdict(""))
    return cards


def get_listing(
    lister: DeviceLister,
    cards: Sequence[NvmlCard],
    has_room: Callable[[NvmlCard], bool],
    environment: Mapping[str, str],
) -> str:
    """Runs --list-devices without opening any card that is too full.

    Such a card is listed with no memory, as newer builds do. `cards` has the visible cards first.
    """
    if not all(map(has_room, cards)):
        log = lister.log_backends()
        logged = _logged_cards(log)
        matched = match_by_name(logged_cuda_names(log), cards)
        usable = [index for index, card in enumerate(matched) if not card or has_room(card)]
        if len(usable) < len(logged):
            return _list_only(usable, log, lister, environment)
    try:
        return lister.list_devices({})
    except DoesNotFitError:  # NVML did not show which card is full, so try each in turn
        log = lister.log_backends()
        if not (count := len(_logged_cards(log))):
            raise
        usable = [index for index in range(count) if _can_open(index, lister, environment)]
        return _list_only(usable, log, lister, environment)


def _can_open(index: int, lister: DeviceLister, environment: Mapping[str, str]) -> bool:
    try:
        lister.list_devices(visible_devices_variables([index], environment))
    except DoesNotFitError:
        return False
    return True


def _list_only(
    indices: list[int], log: str, lister: DeviceLister, environment: Mapping[str, str]
) -> str:
    """Lists only these cards, but under the device names that they have in the full list."""
    text = lister.list_devices(visible_devices_variables(indices, environment))
    logged = _logged_cards(log)
    rows = {name: rest for name, *rest in _LISTED.findall(text)}
    shown = {index: rows.get(name) for index, name in zip(indices, logged, strict=False)}
    lines = []
    for index, (name, card) in enumerate(logged.items()):
        description, total_mib, free_mib = shown.get(index) or (card["name"], 0, 0)
        lines.append(f"  {name}: {description} ({total_mib} MiB, {free_mib} MiB free)")
    others = _LISTED.sub(lambda row: "" if row[1] in logged else row[0], text)
    return "\n".join([log, *lines, others])
