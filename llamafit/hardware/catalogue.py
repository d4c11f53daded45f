"""Finds a device in hardware.toml, by a name that the user typed or that the server listed."""

import re
import tomllib
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import Any

from llamafit.units import GIB

FILE = Path(__file__).with_name("hardware.toml")

# Words that do not distinguish one device from another.
_IGNORED_WORDS = frozenset((
    "nvidia", "geforce", "tesla", "amd", "ati", "radeon", "instinct", "radv", "intel", "apple",
    "mac", "macbook", "imac", "mini", "studio", "air", "graphics", "gpu", "series", "generation",
    "edition", "workstation", "with", "design", "oam", "vf",
    "asus", "msi", "gigabyte", "evga", "zotac", "pny", "sapphire", "asrock", "xfx", "powercolor",
    "founders", "fe", "oc",
))  # fmt: skip
# Words that users often omit. A name without them matches if it is still unambiguous.
_OPTIONAL_WORDS = frozenset((
    "rtx", "gtx", "quadro", "ada", "blackwell", "pcie", "jetson", "agx",
    "rx", "pro", "ryzen", "ai", "arc",
))  # fmt: skip
_SIZE_IN_NAME = re.compile(r"(?:\b|(?<=ti)|(?<=xt))(?<![.,])(\d{1,3}) ?gi?b?\b")
_CORES_IN_NAME = re.compile(r"\b(\d{1,2})[- ]?cores?\b(?! cpu)")
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\((?:r|tm)\)|\b(?:hbm|gddr)\d\w*|\b\d+[- ]?cores?(?: cpu)?", " "),
        (r"mobile|notebook|with max-q", " laptop "),
        (r"sxm\d", "sxm"),
        (r"macbook pro|mac pro", " "),
        (r"tisuper", "ti super"),
        (r"\b(rtx|rx|arc|tesla|quadro)(?=[a-z]+\d)", r"\1 "),  # rtxa6000
    ]
]
_MAX_SUGGESTIONS = 5
_MIN_SIMILARITY = 0.6


@dataclass(frozen=True)
class Hardware:
    """One row of the catalogue. The comment at the top of hardware.toml defines the fields."""

    name: str
    architecture: str
    backends: tuple[str, ...]  # the usual one first
    memory_gib: tuple[int, ...]
    bandwidth_gbps: float
    tflops: float
    source: str
    capability: tuple[int, int] | None = None
    pcie: tuple[int, int] | None = None
    unified: bool = False
    also: tuple[str, ...] = ()
    rare: bool = False
    ecc: bool = False
    cores: int | None = None

    @property
    def backend(self) -> str:
        return self.backends[0]


class UnclearNameError(ValueError):
    """A name matches no device, or several. `choices` are valid names to suggest."""

    def __init__(self, problem: str, choices: Sequence[str], is_known: bool = True) -> None:
        super().__init__(problem)
        self.choices, self.is_known = list(choices), is_known


@cache
def everything() -> tuple[Hardware, ...]:
    rows = []
    for family in tomllib.loads(FILE.read_text(encoding="utf-8"))["family"]:
        devices = family.pop("devices")
        rows += [_parse_row(family | device) for device in devices]
    return tuple(rows)


@cache
def _spellings() -> list[tuple[Hardware, Set[str]]]:
    """Return each row once for each of its names, with the words of that name."""
    return [(row, _words(name)) for row in everything() for name in (row.name, *row.also)]


def recognise(description: str, memory_bytes: int | None = None) -> Hardware | None:
    """The row for a device that the server lists.

    With unified memory, `memory_bytes` is the RAM size.
    """
    description = re.sub(r"\((?:r|tm)\)", " ", description.lower())
    # A driver that does not know a card's name still gives its chip: "Graphics (RADV GFX1201)".
    name, _, chip = description.partition("(")
    rows = _matching_rows(name) or _matching_rows(chip)
    if len({row.name for row in rows}) > 1 and not memory_bytes and not size_in_name(name):
        return None
    return _closest_in_size(rows, size_in_name(name) or memory_bytes) if rows else None


def choose(name: str, memory_bytes: int | None = None) -> tuple[Hardware, int]:
    """The row and memory size for a name that the user typed.

    Any size is accepted, because people modify cards.
    """
    memory_bytes = memory_bytes or size_in_name(name)
    rows = _matching_rows(name.lower())
    if not rows:
        raise UnclearNameError("is not in the catalogue", _similar_names(name), is_known=False)
    if memory_bytes:
        rows = [row for row in rows if round(memory_bytes / GIB) in row.memory_gib] or rows
    if len({row.name for row in rows}) > 1:
        raise UnclearNameError("could be several devices", _unambiguous_names(rows))
    if memory_bytes:
        return _closest_in_size(rows, memory_bytes), memory_bytes
    usual = [row for row in rows if not row.rare]
    sizes = {size for row in usual for size in row.memory_gib}
    if len(sizes) != 1:
        raise UnclearNameError("needs its size", _unambiguous_names(rows))
    return usual[0], sizes.pop() * GIB


def size_in_name(name: str) -> int | None:
    """The memory size in a name such as "RTX 3060 12 GB", in bytes."""
    match = _SIZE_IN_NAME.search(name.lower().replace("_", " "))
    return int(match[1]) * GIB if match else None


def _words(name: str) -> frozenset[str]:
    """The significant words of a name. Splits letters from digits, so "4060ti" equals "4060 Ti"."""
    name = name.lower().replace("_", " ")
    for pattern, replacement in _RESPELLINGS:
        name = pattern.sub(replacement, name)
    return frozenset(re.findall(r"[a-z]+|[0-9]+", _SIZE_IN_NAME.sub(" ", name))) - _IGNORED_WORDS


def _matching_rows(name: str) -> list[Hardware]:
    wanted = _words(name)
    if not wanted:
        return []
    named = _spellings()
    rows = [row for row, words in named if words == wanted]
    if not rows and wanted - _OPTIONAL_WORDS:
        rows = [
            row for row, words in named if wanted <= words and words - wanted <= _OPTIONAL_WORDS
        ]
    cores = _CORES_IN_NAME.search(name)
    if cores:
        rows = [row for row in rows if row.cores == int(cores[1])] or rows
    return list(dict.fromkeys(rows))


def _closest_in_size(rows: Sequence[Hardware], memory_bytes: int | None) -> Hardware:
    if not memory_bytes:
        return rows[0]
    gib = memory_bytes / GIB
    return min(rows, key=lambda row: min((abs(size - gib) for size in row.memory_gib), default=0))


def _unambiguous_names(rows: Iterable[Hardware]) -> list[str]:
    """An unambiguous name for each device, with its size where there are several."""
    sizes: dict[str, set[int]] = {}
    for row in rows:
        sizes.setdefault(row.name, set()).update(row.memory_gib)
    names = []
    for name, known in sizes.items():
        if len(known) == 1:
            names.append(name)
        else:
            names += [f"{name}:{size}G" for size in sorted(known or {32})]
    return names


def _similar_names(name: str) -> list[str]:
    def significant_text(text: str) -> str:
        words = _words(text) - _OPTIONAL_WORDS
        return "".join(w for w in re.findall(r"[a-z]+|[0-9]+", text.lower()) if w in words)

    def similarity(spelling: str) -> float:
        shared = (_words(name) & _words(spelling)) - _OPTIONAL_WORDS
        same_model = any(word.isdigit() and len(word) > 2 for word in shared)
        ratio = SequenceMatcher(None, significant_text(name), significant_text(spelling)).ratio()
        return ratio + 1 if same_model else ratio

    scores = {row.name: max(map(similarity, (row.name, *row.also))) for row in everything()}
    near = [name for name, score in scores.items() if score >= _MIN_SIMILARITY]
    return sorted(near, key=scores.__getitem__, reverse=True)[:_MAX_SUGGESTIONS]


def _parse_row(fields: dict[str, Any]) -> Hardware:
    frozen: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()
    }
    return Hardware(**frozen)
