"""Reads and writes llama-server's INI files (presets and config.ini), as in common/preset.cpp.

configparser does not fit this format: `;` and `#` end a value anywhere, nothing can be escaped, and
a repeated section replaces the earlier one.
"""

import codecs
import errno
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.text import is_printable, printable, replace_unprintable, to_os_text

ALL_MODELS = "*"  # the section that applies to every model
UNNAMED = "default"  # the section for keys that come before any header

Section = dict[str, str]

_MAX_CHARACTERS = 1 << 24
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
    is_valid: bool  # by llama-server's strict grammar
    text: str


def read_ini(path: str | Path) -> list[IniLine]:
    """Parses every line of the file. Raises OSError if it cannot be read.

    The server takes a value's bytes as a path or an argument, so they are decoded like one."""
    with open(path, encoding=sys.getfilesystemencoding(), errors="surrogateescape") as file:
        text = file.read(_MAX_CHARACTERS)
    if len(text) == _MAX_CHARACTERS:
        raise OSError(errno.EFBIG, "it is too large to be an INI file")
    lines, section = [], UNNAMED
    for line in text.removeprefix(os.fsdecode(codecs.BOM_UTF8)).split("\n"):
        key = value = ""
        if header := _HEADER.match(line):
            section = header[1]
        else:
            key, _, value = re.split("[;#]", line)[0].partition("=")
        is_valid = bool(_VALID_LINE.fullmatch(line))
        key, value = key.strip(), value.strip(" \t")
        lines.append(IniLine(section, key, value, bool(header), is_valid, line))
    return lines


class Preset(NamedTuple):
    path: str
    sections: dict[str, Section]
    line_numbers: dict[tuple[str, str], int]  # by section and key; a header has the key ""
    faults: dict[str, str]  # by section: its first line that llama-server could not read
    repeats: dict[str, int]  # by section: the line of a header that a later one replaces

    def describe(self, section: str, key: str) -> str:
        """Return words such as "`temp` in line 3 of models.ini", for a key here or in [*]."""
        number = self.line_numbers.get((section, key)) or self.line_numbers.get((ALL_MODELS, key))
        what = f"`{key}`" if key else f"[{section}]"
        return f"{what} in line {number} of {self.path}" if number else what


def read_preset(path: str) -> Preset:
    try:
        lines = read_ini(path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is no valid path"
        raise InputError(f"cannot read the preset {path}: {cause}.") from None
    preset = Preset(path, {}, {}, {}, {})
    for number, line in enumerate(lines, start=1):
        if line.is_header:
            if earlier := preset.line_numbers.get((line.section, "")):
                preset.repeats[line.section] = earlier
            preset.sections[line.section] = {}
            preset.line_numbers[line.section, ""] = number
        if not line.is_valid:
            preset.faults.setdefault(line.section, f"line {number} of {path} {_fault_of(line)}")
        elif line.key not in ("", "version"):  # `version` is the format's, and is no setting
            preset.sections.setdefault(line.section, {})[line.key] = line.value
            preset.line_numbers[line.section, line.key] = number
    return preset


def _fault_of(line: IniLine) -> str:
    """Say why a line is invalid. It is not quoted, since it may hold a key."""
    if "\0" in line.text:
        return (
            "is UTF-16, as PowerShell's > writes it. Save the file as UTF-8, or use "
            "`llamafit config router --output FILE`."
        )
    if line.text[0].isspace():
        return "begins with a space. Take the indent out."
    if line.text.startswith("-"):
        return "begins with a dash. Write the flag as `key = value`, with no dashes before it."
    if line.is_header:
        return "is no whole `[name]`. It needs its `]`, and nothing after that but a comment."
    if "=" not in line.text:
        return "has no `=`. Write `key = value`, or for a switch `key = true`."
    return "has more than one word before its `=`, or an odd character such as a no-break space."


def can_hold(value: str) -> bool:
    """Whether the router would read this value back unchanged, and it is safe to print."""
    return is_printable(value) and value == value.strip() and not re.search("[;#]", value)


def shorten_tag(name: str) -> str:
    """The name that recent routers give a section: `a/b:UD-q4_0` becomes `a/b:Q4_0`."""
    before, colon, tag = name.rpartition(":")
    if not colon:
        return name
    if last_word := _LAST_WORD.search(tag):
        tag = last_word[1]
    return before + colon + "".join(c.upper() if c.isascii() else c for c in tag)


def section_name(name: str, others: Collection[str]) -> str:
    """The model's name, changed if needed to be a valid and unique section header."""
    taken = {shorten_tag(other) for other in others} | {ALL_MODELS}
    safe = replace_unprintable(name).replace("]", "_").lstrip(" ") or "_"
    if shorten_tag(safe) in taken:
        safe = safe.replace(":", "_")
    while shorten_tag(safe) in taken:
        safe += "_"
    return safe


def render_preset(sections: Mapping[str, Section], comments: Iterable[str] = ()) -> str:
    """The INI text. Names must come from `section_name`, and values must pass `can_hold`."""
    blocks = ["".join(f"; {to_os_text(printable(comment))}\n" for comment in comments)]
    for name, section in sections.items():
        lines = [f"{key} = {value}".rstrip(" ") for key, value in section.items()]
        blocks.append("\n".join([f"[{name}]", *lines, ""]))
    return "\n".join(block for block in blocks if block)
