"""Parsers for the values of llama-server's flags. Each ValueError says what is accepted.

The server reads a number with std::stoi or std::stof, which ignore whatever follows it. So do these
parsers, after trying the forms that the server would misread, such as 32k.
"""

import contextlib
import math
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

from llamafit.units import HIGHEST_PORT, INT32_MAX, MIB, parse_size, parse_tokens

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
DENSE_TENSORS = r"\.ffn_(up|down|gate)\."
ALL_LAYERS = 999_999
MANY_LAYERS = 999  # for a program that does not know the word `all`
WHOLE_BATCH = 0  # as a value of -ub
_MAX_LAYERS = 4096
_LEADING_INTEGER = re.compile(r"\s*([+-]?)0*([0-9]{1,10})(?![0-9])")
_LEADING_FLOAT = re.compile(r"\s*[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")

# C++ patterns have these, and Python's do not.
_POSIX_CLASSES = {
    "digit": "0-9", "d": "0-9", "lower": "a-z", "upper": "A-Z", "alpha": "a-zA-Z",
    "alnum": "a-zA-Z0-9", "w": r"\w", "punct": "._", "xdigit": "0-9a-fA-F",
}  # fmt: skip
TRUE_WORDS, FALSE_WORDS = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")


class Override(NamedTuple):
    """One rule of `-ot`: tensors whose name matches go to a buffer, `CPU` or a device."""

    pattern: str
    buffer: str


def _integer(text: str) -> int | None:
    """What std::stoi reads, or None where it fails."""
    match = _LEADING_INTEGER.match(text)
    number = int(match[1] + match[2]) if match else None
    return number if number is not None and -INT32_MAX - 1 <= number <= INT32_MAX else None


def _is_negative(text: str) -> bool:
    return (_integer(text) or 0) < 0


def _float(text: str) -> float:
    """What std::stof reads of a decimal number, or NaN."""
    match = _LEADING_FLOAT.match(text)
    return float(match[0]) if match and "0x" not in text.lower() else math.nan


def number_before_ignored_end(read: Callable[[str], object], text: str) -> str | None:
    """The number that `read` takes, if it drops something after it that may have been meant.

    That is so for 100,100 and 32.000, but not for 99.0."""
    for match in filter(None, (_LEADING_INTEGER.match(text), _LEADING_FLOAT.match(text))):
        if re.fullmatch(r"(\.0{0,2})?\s*", text[match.end() :]):
            return None
        with contextlib.suppress(ValueError):
            if read(match[0]) == read(text):
                return match[0].strip()
    return None


def whole_number(minimum: int, maximum: int = INT32_MAX) -> Callable[[str], int]:
    def read(text: str) -> int:
        number = _integer(text)
        if number is None or not minimum <= number <= maximum:
            end = "up" if maximum == INT32_MAX else f"to {maximum}"
            raise ValueError(f"a whole number from {minimum} {end}")
        return number

    return read


def integer(text: str) -> int:
    if (number := _integer(text)) is None:
        raise ValueError("a whole number")
    return number


def count(text: str) -> int:
    """A count that the server treats as off at zero or below."""
    return max(integer(text), 0)


def tokens(text: str) -> int:
    try:
        return parse_tokens(text)
    except ValueError:
        if (number := _integer(text)) is None or number < 0:
            raise
        return number


def optional_tokens(text: str) -> int:
    """A number of tokens that the server treats as off at zero or below."""
    return 0 if _is_negative(text) else tokens(text)


def minimum_tokens(text: str) -> int:
    """The server stores it unsigned, so a negative number is more than any context."""
    return INT32_MAX if _is_negative(text) else tokens(text)


def drafted_by(*kinds: str) -> Callable[[str], tuple[tuple[str, int], ...]]:
    """A parser for a number of draft tokens, which applies to each of these kinds of draft."""
    return lambda text: tuple((kind, whole_number(0, 4096)(text)) for kind in kinds)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError("one of " + ", ".join(choices))

    return read


def truth(text: str) -> bool:
    word = text.strip().lower()
    if word not in (*TRUE_WORDS, *FALSE_WORDS, "yes", "no"):
        raise ValueError("on or off")
    return word in (*TRUE_WORDS, "yes")


def on_off_auto(text: str) -> bool | None:
    try:
        return None if text.lower() in ("auto", "-1") else truth(text)
    except ValueError:
        raise ValueError("on, off or auto") from None


def batch(text: str) -> int:
    if not (count := tokens(text)):
        raise ValueError("a number of tokens above 0")
    return count


def ubatch(text: str) -> int:
    return optional_tokens(text) or WHOLE_BATCH


def slots(text: str) -> int | None:
    if text.lower() == "auto" or _is_negative(text):
        return None
    return whole_number(1, 256)(text)


def layers(text: str) -> int | None:
    number = _integer(text)
    if text.lower() == "auto" or number == -1:
        return None
    if text.lower() == "all" or _is_negative(text):
        return ALL_LAYERS
    if number is None:
        raise ValueError("a number of layers, all or auto")
    return number


def mebibytes(text: str) -> int:
    if re.search(r"[kmgt]i?b?\s*$", text, re.IGNORECASE):
        with contextlib.suppress(ValueError):
            return min(parse_size(text).size_bytes // MIB, INT32_MAX)
    if (number := _integer(text)) is None:
        raise ValueError("a number of MiB, or a size such as 4G")
    return max(number, -1)


def share(text: str) -> float:
    if not 0 <= (value := _float(text)) <= 1:
        raise ValueError("a number from 0 to 1")
    return value


def numbers(text: str) -> tuple[float, ...]:
    values = tuple(map(_float, _per_device(text)))
    if not all(0 <= value < 1e12 for value in values):
        raise ValueError("a number for each device, such as 3,1")
    return values


def margins(text: str) -> tuple[float, ...]:
    """A margin per device, in MiB. The server also accepts a unit, but ignores it."""
    sizes = tuple(map(mebibytes, _per_device(text)))
    if min(sizes) < 0:
        raise ValueError("a number of MiB for each device")
    return sizes


def _per_device(text: str) -> list[str]:
    return re.split(r"[,/]+", text.strip(",/"))


def words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(",") if word.strip())


def devices(text: str) -> tuple[str, ...]:
    """The server takes a device twice, for two runs of layers. Here it counts once."""
    names = {name.lower(): name for name in words(text)}
    if not names:
        raise ValueError("device names such as CUDA0,CUDA1, or none")
    return () if text == "none" else tuple(names.values())


def endpoints(text: str) -> str:
    ports = re.findall(r":([0-9]+)\s*(?:,|$)", text)
    if not all(len(port) <= 5 and 0 < int(port) <= HIGHEST_PORT for port in ports):
        raise ValueError(f"HOST:PORT, with a port from 1 to {HIGHEST_PORT}")
    return text


def paths(text: str) -> tuple[str, ...]:
    return (text,)  # the code that opens the files decides whether commas separate them


def scaled_paths(text: str) -> tuple[str, ...]:
    """FILE:SCALE,FILE:SCALE, or the FILE of an old build's FILE SCALE."""
    return tuple(part for part in re.split(r":[-+0-9.eE]+(?:,|$)", text) if part)


def overrides(text: str) -> tuple[Override, ...]:
    rules = []
    for rule in text.split(","):
        pattern, equals, buffer = rule.partition("=")
        if not equals or not buffer:
            raise ValueError("PATTERN=CPU or PATTERN=DEVICE, with no comma inside a pattern")
        pattern = re.sub(r"\[:(\w+):\]", lambda m: _POSIX_CLASSES.get(m[1], m[0]), pattern)
        try:
            if re.search(r"(?<!\\)\(\?[^:=!]", pattern):
                raise re.error("llama-server knows only (?:, (?= and (?!")
            with warnings.catch_warnings(action="ignore"):
                re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"a regular expression before the = ({error})") from None
        rules.append(Override(pattern, buffer))
    return tuple(rules)


def first_blocks(tensors: str) -> Callable[[str], tuple[Override, ...]]:
    """A parser that turns --n-cpu-moe or --n-cpu-ffn into the equivalent -ot rule."""

    def read(text: str) -> tuple[Override, ...]:
        blocks = "|".join(map(str, range(min(whole_number(0)(text), _MAX_LAYERS))))
        return (Override(rf"blk\.({blocks}){tensors}", "CPU"),) if blocks else ()

    return read


def key_overrides(text: str) -> tuple[tuple[str, object], ...]:
    readers: dict[str, Callable[[str], object]] = {
        "int": _long, "float": float, "bool": truth, "str": str
    }  # fmt: skip
    found = []
    for entry in re.split(r",(?=[^,=]+=\w+:)", text):
        key, _, typed = entry.partition("=")
        kind, colon, value = typed.partition(":")
        try:
            found.append((key, readers[kind if colon else ""](value)))
        except (KeyError, ValueError):
            raise ValueError("KEY=TYPE:VALUE, where TYPE is int, float, bool or str") from None
    return tuple(found)


def _long(text: str) -> int:
    """What std::atol reads. It never fails."""
    match = re.match(r"\s*[+-]?[0-9]{1,18}", text)
    return int(match[0]) if match else 0
