"""Matches each GPU that llama-server lists to a card that NVML reports.

The server's list has names only. NVML lists every card in PCI order, while CUDA puts the fastest
first, and each backend has an environment variable that selects cards by their index in its own
order. All of them keep PCI order among cards with the same name.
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
    """The cards that are visible to CUDA, in CUDA's order."""
    entries = environment.get(_CUDA_VARIABLE)
    ordered = list(cards)
    if environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        ordered.sort(key=_speed_rank, reverse=True)
        if entries and lister and _order_matters(cards):  # CUDA may rank their speed differently
            names = logged_cuda_names(lister.log_backends(unset=_CUDA_VARIABLE))
            found = [card for card in match_by_name(names, cards) if card]
            ordered = found if len(found) == len(cards) else ordered
    # Cards with the same name may differ in clock speed, but must stay in PCI order.
    ordered = [card for card in match_by_name([c.name for c in ordered], cards) if card]
    return ordered if entries is None else _select_cards(entries, ordered)


def _speed_rank(card: NvmlCard) -> tuple[float, tuple[int, int], int]:
    return card.tflops or 0, card.capability or (0, 0), card.total_bytes or 0


def _order_matters(cards: Sequence[NvmlCard]) -> bool:
    """Whether cards with the same name are mixed with others, which affects their indices."""
    return 1 < len({card.name for card in cards}) < len(cards)


def _select_cards(entries: str, ordered: Sequence[NvmlCard | None]) -> list[NvmlCard]:
    """The cards that a *_VISIBLE_DEVICES value selects. Each entry is an index or a UUID prefix."""
    selected: list[NvmlCard | None] = []
    for entry in entries.replace(",", " ").split():
        if entry.isdecimal():
            selected += ordered[int(entry) : int(entry) + 1]
        else:
            selected += [card for card in ordered if card and (card.uuid or "").startswith(entry)]
    return [card for card in selected if card]


def visible_cards_first(visible: Sequence[NvmlCard], cards: Sequence[NvmlCard]) -> list[NvmlCard]:
    """The visible cards, then the rest, so that names still match if the assumed order is wrong."""
    return [*visible, *(card for card in cards if card not in visible)]


def cards_of_devices(
    devices: Sequence[Device],
    cards: Sequence[NvmlCard],
    visible_to_cuda: Sequence[NvmlCard],
    lister: DeviceLister | None,
    environment: Mapping[str, str],
) -> dict[str, NvmlCard]:
    """The NVML card of each device, by device name. CUDA and Vulkan may both list one card."""
    on_cuda = [device for device in devices if device.traits.has_nvml]
    names = {card.name for card in cards}
    on_vulkan = [d for d in devices if d.traits.has_vulkan_shaders and d.description in names]
    visible_to_vulkan = list(cards)
    entries = environment.get(_VULKAN_VARIABLE)
    if on_vulkan and entries and lister and len(names) < len(cards):
        logged = logged_vulkan_names(lister.log_backends(unset=_VULKAN_VARIABLE))
        visible_to_vulkan = _select_cards(entries, match_by_name(logged, cards))
    by_cuda = _match_devices(on_cuda, visible_cards_first(visible_to_cuda, cards))
    by_vulkan = _match_devices(on_vulkan, visible_cards_first(visible_to_vulkan, cards))
    return by_cuda | _rematch_by_free_memory(on_vulkan, by_vulkan)


def _match_devices(devices: Sequence[Device], cards: Sequence[NvmlCard]) -> dict[str, NvmlCard]:
    found = match_by_name([device.description for device in devices], cards)
    return {device.name: card for device, card in zip(devices, found, strict=True) if card}


def _rematch_by_free_memory(
    devices: Sequence[Device], matched: dict[str, NvmlCard]
) -> dict[str, NvmlCard]:
    """Corrects the matches among identical cards, since Vulkan may list the display's card first.

    If their free memory differs clearly, they are paired with NVML's cards in order of free memory.
    """
    matched = dict(matched)
    for description in {device.description for device in devices}:
        identical = [d for d in devices if d.description == description and d.name in matched]
        identical.sort(key=lambda device: device.free_bytes)
        if identical and identical[-1].free_bytes - identical[0].free_bytes > _SAME_FREE_BYTES:
            cards = sorted(
                (matched[d.name] for d in identical), key=lambda card: card.free_bytes or 0
            )
            matched.update(zip((device.name for device in identical), cards, strict=True))
    return matched
