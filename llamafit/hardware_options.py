"""Readers for the options that describe hardware. A ValueError says what is accepted."""

import contextlib
import re
from typing import NamedTuple

from llamafit.llamacpp.backends import BACKENDS
from llamafit.units import parse_size

_MOST_DEVICES = 16  # llama.cpp's limit
# The patterns are not compiled here, since most starts use none of them.
_COUNT_BEFORE = r"(?i)([0-9]{1,3})\s*[x×*]\s*(?=\S)"
_COUNT_AFTER = r"(?i)(?:(?<=[0-9gbi])|\s+)[x×*]\s*([0-9]{1,2})$"
# A size with a comma inside: 7,5G or 8,192MiB, but not the list 3090,24G.
_SIZE_WITH_COMMA = r"(?i)(?:^|(?<=[\s:,x×*]))(?:[0-9]{0,3},[0-9]{1,3}\s*[gt%]|[0-9]+,[0-9]+\s*[km])"
_SIZE = r"(?i)[-+]?[0-9.,]+\s*(?:%|b|[kmgt]i?b?)|[0-9.,]{8,}"
_TI_CARD = r"(?i)[0-9]{4}\s*ti"  # not 4,060 tebibytes

_RAM_MODULES = (
    r"(?:(?:lp)?ddr[2-6]x?)?[\s_@–-]*([0-9]{3,5})\s*(mhz|mt/?s)?(?:\s*[x×*]\s*([0-9]{1,2}))?"
)
_RAM_RATE = r"([0-9]{1,4}(?:[.,][0-9]{1,2})?)\s*(gi?b)(?:/s|ps)"
_USUAL_CHANNELS = 2
_CHANNEL_BYTES = 8
_MOST_TRANSFERS = 14400  # in MT/s. More is the MB/s on a module's label, as in PC4-25600

_LINK = r"(?:pci[ -]?e(?:xpress)?)?[\s-]*(?:gen)?\s*([1-6])(?:[.,]0)?\s*[x×*]\s*(1|2|4|8|16)"
# What a copy from pinned memory reaches on one lane of each generation: 78% of the wire's rate.
_LANE_GBPS = {1: 0.195, 2: 0.39, 3: 0.77, 4: 1.56, 5: 3.1, 6: 6.1}


class PretendDevice(NamedTuple):
    """What is left out comes from the catalogue, or for a bare size is the default."""

    backend: str | None
    size_bytes: int | None
    name: str = ""


class RamSpeed(NamedTuple):
    peak_gbps: float
    channels: int | None = None  # unknown where a rate was given


class Link(NamedTuple):
    generation: int
    lanes: int

    @property
    def gbps(self) -> float:
        return round(_LANE_GBPS[min(self.generation, max(_LANE_GBPS))] * self.lanes, 1)


def parse_cards(text: str) -> tuple[PretendDevice, ...]:
    """A list of [COUNTx][BACKEND:]NAME[:SIZE], where a size can stand for the name."""
    protected = re.sub(_SIZE_WITH_COMMA, lambda size: size[0].replace(",", "\0"), text)
    cards: list[PretendDevice] = []
    for item in re.split("[,;+]", protected):
        count, device = _counted(item.replace("\0", ",").strip())
        cards += [parse_device(device)] * count
    return tuple(cards)


def decimal_commas(text: str) -> list[str]:
    """The sizes such as 20,6G in a list. One such as 8,192M groups thousands."""
    sizes = re.findall(r"(?<![0-9.])[0-9]{1,3},[0-9]{1,2}\s*(?:[gt]i?b?|%)", text, re.IGNORECASE)
    return sizes + re.findall(r"(?<![0-9.])[0-9]{4,},[0-9]{4,}\s*mi?b?", text, re.IGNORECASE)


def _counted(text: str) -> tuple[int, str]:
    backend, rest = _backend_and_rest(text)
    match = re.match(_COUNT_BEFORE, rest) or re.search(_COUNT_AFTER, rest)
    if not match:
        return 1, text
    if not 1 <= int(match[1]) <= _MOST_DEVICES:
        raise ValueError(f"a count from 1 to {_MOST_DEVICES}")
    rest = rest[: match.start()] + rest[match.end() :]
    return int(match[1]), f"{backend}:{rest}" if backend else rest


def parse_device(text: str) -> PretendDevice:
    backend, rest = _backend_and_rest(text)
    name, colon, size_text = (part.strip() for part in rest.rpartition(":"))
    if not colon and (re.fullmatch(_TI_CARD, rest) or not re.fullmatch(_SIZE, rest)):
        name, size_text = rest, ""
    is_malformed = colon and not size_text.isdecimal() and not re.fullmatch(_SIZE, size_text)
    if ":" in name or is_malformed or not (name or size_text):
        backends = ", ".join(backend.lower() for backend in BACKENDS)
        raise ValueError(f"[BACKEND:]NAME[:SIZE] or [BACKEND:]SIZE, with one of {backends}")
    size_bytes = parse_size(size_text).size_bytes if size_text else None
    if size_bytes == 0:
        raise ValueError("a size such as 24G")
    return PretendDevice(backend, size_bytes, name)


def _backend_and_rest(text: str) -> tuple[str | None, str]:
    first, colon, rest = text.partition(":")
    for backend in BACKENDS:
        if colon and first.strip().lower() == backend.lower():
            return backend, rest.strip()
    return None, text.strip()


def parse_installed(text: str) -> int:
    with contextlib.suppress(ValueError):  # its examples have a share, which is no size here
        if size_bytes := parse_size(text).size_bytes:
            return size_bytes
    raise ValueError("a size such as 64G")


def parse_ram_speed(text: str) -> RamSpeed:
    text = text.strip().lower()
    if (rate := re.fullmatch(_RAM_RATE, text)) and (number := float(rate[1].replace(",", "."))):
        return RamSpeed(number * (2**30 / 1e9 if rate[2] == "gib" else 1))
    modules = re.fullmatch(_RAM_MODULES, text)
    # A bare number could be a rate as well.
    if modules and ("ddr" in text or modules[2]):
        channels = int(modules[3] or _USUAL_CHANNELS)
        if channels and 0 < int(modules[1]) <= _MOST_TRANSFERS:
            return RamSpeed(int(modules[1]) * _CHANNEL_BYTES * channels / 1000, channels)
    raise ValueError("a kind of RAM such as DDR4-3200, DDR5-4800x8 for eight channels, or 80GB/s")


def parse_link(text: str) -> Link:
    if not (match := re.fullmatch(_LINK, text.strip().lower())):
        raise ValueError("a generation and its lanes, such as 4x16 or 3x4")
    return Link(int(match[1]), int(match[2]))
