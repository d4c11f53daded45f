"""llama-server's INI files, the router's presets and config.ini, as common/preset.cpp reads them.

configparser will not do: here `;` and `#` end a value anywhere, nothing can be escaped, and a
repeated section replaces the earlier one.
"""

import errno
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.text import printable

ALL_MODELS = "*"  # the section that applies to every model
UNNAMED = "default"  # the section of the keys that come before any

Section = dict[str, str]

_MOST_CHARACTERS = 1 << 24
_HEADER = re.compile(r"\s*\[[ \t]*([^]]*)")
# llama-server's grammar: a header, a setting or nothing, and then perhaps a comment.
_VALID_LINE = re.compile(
    r"(?:\[[^]\0]+\]|[A-Za-z_][A-Za-z0-9_.-]*[ \t]*=[^;#\0]*)?[ \t]*(?:[;#].*)?"
)
_LAST_WORD = re.compile(r"[-.]([A-Za-z0-9_]+)$")


class IniLine(NamedTuple):
    section: str
    key: str  # empty for a header, a comment or a blank line
    value: str
    is_header: bool
    is_valid: bool  # to llama-server, which is strict


def read_ini(path: str | Path) -> list[IniLine]:
    """Every line of the file. It raises OSError."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(_MOST_CHARACTERS)
    if len(text) == _MOST_CHARACTERS:
        raise OSError(errno.EFBIG, "it is too large to be an INI file")
    lines, section = [], UNNAMED
    for line in text.split("\n"):
        key = value = ""
        if header := _HEADER.match(line):
            section = header[1]
        else:
            key, _, value = re.split("[;#]", line)[0].partition("=")
        is_valid = bool(_VALID_LINE.fullmatch(line))
        lines.append(IniLine(section, key.strip(), value.strip(" \t"), bool(header), is_valid))
    return lines


def read_preset(path: str) -> dict[str, Section]:
    try:
        lines = read_ini(path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is no valid path"
        raise InputError(f"--models-preset: cannot read {path}: {cause}.") from None
    sections: dict[str, Section] = {}
    for number, line in enumerate(lines, start=1):
        if not line.is_valid:
            # Do not quote the line, since it may hold a key.
            raise InputError(
                f"line {number} of {path} is neither `[name]` nor `key = value`. The router allows "
                "no indent, no dashes before a key, and no key without `=`. It reads only UTF-8, "
                "and PowerShell's > writes UTF-16: use `llamafit config router --output FILE`."
            )
        if line.is_header:
            sections[line.section] = {}
        elif line.key not in ("", "version"):  # the latter is the format's own, and sets nothing
            sections.setdefault(line.section, {})[line.key] = line.value
    return sections


def can_hold(value: str) -> bool:
    """Whether the router would read this value back as it is, and a terminal show it so."""
    return value.isprintable() and value == value.strip() and not re.search("[;#]", value)


def shorten_tag(name: str) -> str:
    """The name that recent routers give a section: `a/b:UD-q4_0` becomes `a/b:Q4_0`."""
    before, colon, tag = name.rpartition(":")
    if not colon:
        return name
    if last_word := _LAST_WORD.search(tag):
        tag = last_word[1]
    return f"{before}:{tag.encode(errors='surrogateescape').upper().decode(errors='replace')}"


def section_name(name: str, others: Collection[str]) -> str:
    """The model's name, or the nearest one that a header can hold and no other section has."""
    taken = {shorten_tag(other) for other in others} | {ALL_MODELS}
    safe = "".join("_" if c == "]" or not c.isprintable() else c for c in name).lstrip(" ") or "_"
    if shorten_tag(safe) in taken:
        safe = safe.replace(":", "_")
    while shorten_tag(safe) in taken:
        safe += "_"
    return safe


def render_preset(sections: Mapping[str, Section], comments: Iterable[str] = ()) -> str:
    """Every name must be a `section_name`, and every value one that the format `can_hold`."""
    blocks = ["".join(f"; {printable(comment)}\n" for comment in comments)]
    for name, section in sections.items():
        lines = [f"{key} = {value}".rstrip(" ") for key, value in section.items()]
        blocks.append("\n".join([f"[{name}]", *lines, ""]))
    return "\n".join(block for block in blocks if block)
