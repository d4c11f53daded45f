"""Parsers for the values of llama-server's flags. Each ValueError says what is accepted."""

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
_NEGATIVE = re.compile(r"-0*[1-9][0-9]{0,8}")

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


def whole_number(minimum: int, maximum: int = INT32_MAX) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"\s*[+-]?[0-9]{1,10}\s*", text) or not minimum <= int(text) <= maximum:
            end = "up" if maximum == INT32_MAX else f"to {maximum}"
            raise ValueError(f"a whole number from {minimum} {end}")
        return int(text)

    return read


def count(text: str) -> int:
    """A count that the server treats as off at zero or below."""
    return 0 if _NEGATIVE.fullmatch(text) else whole_number(0)(text)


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
    if text.lower() not in TRUE_WORDS + FALSE_WORDS:
        raise ValueError("on or off")
    return text.lower() in TRUE_WORDS


def on_off_auto(text: str) -> bool | None:
    if text.lower() not in (*TRUE_WORDS, *FALSE_WORDS, "auto", "-1"):
        raise ValueError("on, off or auto")
    return None if text.lower() in ("auto", "-1") else truth(text)


def batch(text: str) -> int:
    if not (count := parse_tokens(text)):
        raise ValueError("a number of tokens above 0")
    return count


def ubatch(text: str) -> int:
    return WHOLE_BATCH if text == "0" or _NEGATIVE.fullmatch(text) else batch(text)


def slots(text: str) -> int | None:
    if text.lower() == "auto" or _NEGATIVE.fullmatch(text):
        return None
    return whole_number(1, 256)(text)


def layers(text: str) -> int | None:
    if text.lower() in ("auto", "-1"):
        return None
    if text.lower() == "all" or _NEGATIVE.fullmatch(text):
        return ALL_LAYERS
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("a number of layers, all or auto")
    return int(text)


def mebibytes(text: str) -> int:
    if re.fullmatch(r"-?[0-9]{1,9}", text):
        return max(int(text), -1)
    try:
        size = parse_size(text)
    except ValueError:
        size = None
    if not size or size.share or size.size_bytes // MIB > INT32_MAX:
        raise ValueError("a number of MiB, or a size such as 4G")
    return size.size_bytes // MIB


def share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text)) <= 1:
            return value
    raise ValueError("a number from 0 to 1")


def numbers(text: str) -> tuple[float, ...]:
    try:
        values = tuple(float(part) for part in re.split(r"[,/]+", text.strip(",/")))
    except ValueError:
        values = (-1,)
    if not all(math.isfinite(value) and 0 <= value < 1e12 for value in values):
        raise ValueError("a number for each device, such as 3,1")
    return values


def margins(text: str) -> tuple[float, ...]:
    """A margin per device, in MiB. The server also accepts a unit, but ignores it."""
    with contextlib.suppress(ValueError):
        return numbers(text)
    sizes = tuple(mebibytes(part) for part in re.split(r"[,/]+", text.strip(",/")))
    if min(sizes) < 0:
        raise ValueError("a number of MiB for each device")
    return sizes


def words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(",") if word.strip())


def devices(text: str) -> tuple[str, ...]:
    names = words(text)
    if not names or len({name.lower() for name in names}) < len(names):
        raise ValueError("device names such as CUDA0,CUDA1, each once, or none")
    return () if text == "none" else names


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
        "int": int, "float": float, "bool": truth, "str": str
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
