"""Looks up a GPU in chips.toml, and normalises GPU names.

The `by_*` functions return True for integrated, False for discrete, and None for unknown.
"""

import re
import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

AMD, INTEL = "1002", "8086"  # PCI vendor ids

_KINDS = {"integrated": True, "discrete": False}


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("chips.toml").read_text(encoding="utf-8"))


def strip_trademarks(description: str) -> str:
    return " ".join(re.sub(r"\((?:R|TM)\)|[®™]", " ", description, flags=re.IGNORECASE).split())


def _name_matches(description: str, patterns: list[str]) -> bool:
    return bool(re.search("|".join(patterns), strip_trademarks(description), re.IGNORECASE))


def _look_up(key: str, word: str) -> bool | None:
    for kind, integrated in _KINDS.items():
        if any(_matches(word.lower(), pattern.lower()) for pattern in _table()[kind][key]):
            return integrated
    return None


def _matches(word: str, pattern: str) -> bool:
    # The prefix test avoids compiling a regular expression for nearly every pattern.
    return word.startswith(re.split(r"[*?]", pattern)[0]) and fnmatchcase(word, pattern)


def is_software(backend: str, description: str) -> bool:
    software = _table()["software"]
    return backend in software["backends"] or _name_matches(description, software["names"])


def is_slower_than_cpu(description: str) -> bool:
    """Whether this integrated GPU is known to be slower than the CPU."""
    return _name_matches(description, _table()["slow"]["names"])


def by_chip(chip: str) -> bool | None:
    return _look_up("chips", chip)


def by_pci_id(vendor: str, device: str) -> bool | None:
    return _look_up("pci_ids", f"{vendor}:{device}")


def by_capability(capability: tuple[int, int]) -> bool | None:
    return _look_up("capabilities", f"{capability[0]}.{capability[1]}")


def by_name(description: str) -> bool | None:
    for kind, integrated in _KINDS.items():
        if _name_matches(description, _table()[kind]["names"]):
            return integrated
    return None


def vendor_of(description: str) -> str | None:
    vendors: dict[str, str] = _table()["vendors"]
    return next(
        (vendor for vendor, name in vendors.items() if _name_matches(description, [name])), None
    )


def pci_id_in(description: str) -> str | None:
    """The PCI device id in a name.

    Intel's drivers append [0xe223] or (0xe223) for unknown chips.
    """
    match = re.search(r"[\[(]0x([0-9a-f]{4})[\])]", description.lower())
    return match[1] if match else None


def plain_name(description: str) -> str:
    """The name without the driver's name, (R) or (TM), so that it is the same on every backend."""
    return re.sub(r" \(.*", "", strip_trademarks(description))


def short_name(description: str) -> str:
    return re.sub(r"^(?:NVIDIA |GeForce |AMD |Intel )+", "", plain_name(description))
