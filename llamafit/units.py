"""Sizes, token counts and speeds as people type and read them."""

import re
from typing import Annotated, NamedTuple

from msgspec import Meta

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
INT32_MAX = (1 << 31) - 1
HIGHEST_PORT = 65535

# A stored file with a number beyond these is damaged. Later dates cannot be printed everywhere.
StoredNumber = Annotated[int, Meta(gt=-(1 << 56), lt=1 << 56)]
StoredTime = Annotated[float, Meta(ge=0, lt=1 << 34)]  # seconds since 1970

_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": 1 << 40}
_SIZE = re.compile(r"([0-9]{0,15}[.,]?[0-9]{0,15})\s*(%|b|[kmgt](?:i?b?)|)")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,_ ][0-9]{3})+")
_SIZE_EXAMPLES = "a size with a unit, such as 24G, 7.5GiB, 512M or 80%"


class Size(NamedTuple):
    """A number of bytes, or a share of a pool whose size is not known yet."""

    size_bytes: int = 0
    share: float = 0

    def of(self, total_bytes: int) -> int:
        return self.size_bytes + int(self.share * total_bytes)


def parse_size(text: str) -> Size:
    """Units are binary, as cards are sold. A ValueError says what is accepted."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or not match[1].strip(".,"):
        raise ValueError(_SIZE_EXAMPLES)
    digits, unit = match[1], match[2]
    if _GROUPED.fullmatch(digits):
        if unit[:1] in ("g", "t", "%"):
            raise ValueError("a decimal point here, since this comma could group thousands")
        digits = digits.replace(",", "")
    number = float(digits.replace(",", "."))
    if unit == "%":
        if number > 100:
            raise ValueError("at most 100%")
        return Size(share=number / 100)
    if not unit and 0 < number < 16 * MIB:  # too few to be bytes, and MiB or GiB would be a guess
        raise ValueError(_SIZE_EXAMPLES)
    return Size(int(number * _UNITS.get(unit[:1], 1)))


def split_sizes(text: str) -> list[str]:
    """A comma separates sizes after a unit, and is a decimal comma after a digit."""
    return re.split(r"(?<=[a-zA-Z%])\s*,", text)


def parse_sizes(text: str) -> tuple[Size, ...]:
    return tuple(map(parse_size, split_sizes(text)))


def parse_tokens(text: str) -> int:
    """32768, 32,768 or 32k."""
    text = text.strip().lower()
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[,_ ]", "", text)
    match = re.fullmatch(r"\+?([0-9]{1,10})|([0-9]{1,7}(?:[.,][0-9]{1,2})?) ?([km])", text)
    if match:
        count = int(match[1] or float(match[2].replace(",", ".")) * _UNITS[match[3]])
        if count <= INT32_MAX:
            return count
    raise ValueError("a number of tokens, such as 32768 or 32k")


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def format_size(size_bytes: float) -> str:
    if abs(size_bytes) >= GIB:
        return f"{size_bytes / GIB:,.1f} GiB"
    if abs(size_bytes) >= MIB or not size_bytes:
        return f"{size_bytes / MIB:.0f} MiB"
    return f"{size_bytes / KIB:.3g} KiB" if size_bytes < 999 * KIB else "1 MiB"


def format_tokens(count: int) -> str:
    return f"{count // KIB}k" if count % KIB == 0 else f"{count:,}"


def format_rate(value: float, digits: int = 2) -> str:
    """Round a rate, by default to the two digits that an estimate deserves."""
    if value < 9.95:
        return f"{value:.1f}"
    return f"{float(f'{value:.{digits}g}'):,.0f}"


def format_duration(seconds: float) -> str:
    if seconds >= 2 * 86400:
        return f"{seconds / 86400:,.0f} days"
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.0f} hours"
    if seconds >= 120:
        return f"{seconds / 60:.0f} minutes"
    return f"{format_rate(max(seconds, 0.1))} s"


def format_speedup(ratio: float) -> str:
    """Word a ratio of two speeds: 0.8 is "20% slower", and 2 is "2.0 times as fast"."""
    if ratio >= 10:
        return f"{ratio:.0f} times as fast"
    if ratio >= 1.5:
        return f"{ratio:.1f} times as fast"
    if round(ratio, 2) == 1:
        return "as fast"
    return f"{ratio - 1:.0%} faster" if ratio > 1 else f"{1 - ratio:.0%} slower"
