"""Which of NVML's cards each GPU of the server is.

The server's list has names only. NVML lists every card in PCI order, while CUDA puts the fastest
first, and each backend has a variable that picks cards by their index in its own order. Among
cards of one name, all keep PCI order.
"""

from collections.abc import Mapping, Sequence

from llamafit.hardware.listing import DeviceLister, logged_cuda_names, logged_vulkan_names
from llamafit.hardware.machine import Device
from llamafit.hardware.nvidia import NvmlCard, match_by_name
from llamafit.units import MIB

_CUDA_VARIABLE, _VULKAN_VARIABLE = "CUDA_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"
_SAME_FREE_BYTES = 256 * MIB


def cuda_cards(
    cards: Sequence[NvmlCard], lister: DeviceLister | None, environment: Mapping[str, str]
) -> list[NvmlCard]:
    """The cards that CUDA shows."""
    entries = environment.get(_CUDA_VARIABLE)
    ordered = list(cards)
    if environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        ordered.sort(key=_speed, reverse=True)
        if entries and lister and _order_matters(cards):  # CUDA's idea of speed is its own
            names = logged_cuda_names(lister.log_backends(unset=_CUDA_VARIABLE))
            found = [card for card in match_by_name(names, cards) if card]
            ordered = found if len(found) == len(cards) else ordered
    # Cards of one name may differ in their clocks, which must not reorder them.
    ordered = [card for card in match_by_name([c.name for c in ordered], cards) if card]
    return ordered if entries is None else _picked(entries, ordered)


def _speed(card: NvmlCard) -> tuple[float, tuple[int, int], int]:
    return card.tflops or 0, card.capability or (0, 0), card.total_bytes or 0


def _order_matters(cards: Sequence[NvmlCard]) -> bool:
    """Whether some cards have one name, and an index among them depends on the other cards."""
    return 1 < len({card.name for card in cards}) < len(cards)


def _picked(entries: str, ordered: Sequence[NvmlCard | None]) -> list[NvmlCard]:
    """Each entry is an index, or the start of a UUID."""
    picked: list[NvmlCard | None] = []
    for entry in entries.replace(",", " ").split():
        if entry.isdecimal():
            picked += ordered[int(entry) : int(entry) + 1]
        else:
            picked += [card for card in ordered if card and (card.uuid or "").startswith(entry)]
    return [card for card in picked if card]


def shown_first(shown: Sequence[NvmlCard], cards: Sequence[NvmlCard]) -> list[NvmlCard]:
    """For matching by name, should the order that was assumed be wrong."""
    return [*shown, *(card for card in cards if card not in shown)]


def cards_of_devices(
    devices: Sequence[Device],
    cards: Sequence[NvmlCard],
    shown_by_cuda: Sequence[NvmlCard],
    lister: DeviceLister | None,
    environment: Mapping[str, str],
) -> dict[str, NvmlCard]:
    """By the name of the device. One card may be listed by both CUDA and Vulkan."""
    on_cuda = [device for device in devices if device.traits.has_nvml]
    names = {card.name for card in cards}
    on_vulkan = [d for d in devices if d.traits.has_vulkan_shaders and d.description in names]
    shown_by_vulkan = list(cards)
    entries = environment.get(_VULKAN_VARIABLE)
    if on_vulkan and entries and lister and len(names) < len(cards):
        logged = logged_vulkan_names(lister.log_backends(unset=_VULKAN_VARIABLE))
        shown_by_vulkan = _picked(entries, match_by_name(logged, cards))
    by_cuda = _matched(on_cuda, shown_first(shown_by_cuda, cards))
    by_vulkan = _matched(on_vulkan, shown_first(shown_by_vulkan, cards))
    return by_cuda | _by_free_memory(on_vulkan, by_vulkan)


def _matched(devices: Sequence[Device], cards: Sequence[NvmlCard]) -> dict[str, NvmlCard]:
    found = match_by_name([device.description for device in devices], cards)
    return {device.name: card for device, card in zip(devices, found, strict=True) if card}


def _by_free_memory(devices: Sequence[Device], matched: dict[str, NvmlCard]) -> dict[str, NvmlCard]:
    """Vulkan may put the card with the display first. Where it lists twins with clearly
    different free memory, the fuller one is NVML's fuller one."""
    matched = dict(matched)
    for description in {device.description for device in devices}:
        twins = [d for d in devices if d.description == description and d.name in matched]
        twins.sort(key=lambda device: device.free_bytes)
        if twins and twins[-1].free_bytes - twins[0].free_bytes > _SAME_FREE_BYTES:
            cards = sorted((matched[d.name] for d in twins), key=lambda card: card.free_bytes or 0)
            matched.update(zip((device.name for device in twins), cards, strict=True))
    return matched
