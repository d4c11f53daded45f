"""The INI files of llama-server's router, read and written as its common/preset.cpp reads them.

configparser will not do: here `;` and `#` end a value anywhere, nothing can be escaped, and a
repeated section replaces the earlier one.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from llamafit.errors import InputError
from llamafit.text import printable

ALL_MODELS = "*"  # the section that applies to every model
UNNAMED = "default"  # the section of the keys that come before any

Section = dict[str, str]

_LARGEST_FILE_BYTES = 1 << 24
_COMMENT = r"[ \t]*(?:[;#].*)?"
_HEADER = re.compile(rf"\[[ \t]*([^]]+)\]{_COMMENT}")
_SETTING = re.compile(r"([A-Za-z_][A-Za-z0-9_.-]*)[ \t]*=([^;#]*).*")
_LAST_WORD = re.compile(r"[-.]([A-Za-z0-9_]+)$")


def read_preset(path: str) -> dict[str, Section]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is no valid path"
        raise InputError(f"--models-preset: cannot read {path}: {cause}.") from None
    if len(data) > _LARGEST_FILE_BYTES or b"\0" in data:
        raise InputError(
            f"--models-preset: {path} is not an INI file in UTF-8. PowerShell's > writes UTF-16: "
            "save it as UTF-8, or write it with `llamafit config router --output FILE`."
        )
    return parse_preset(data.decode("utf-8-sig", "surrogateescape"), path)


def parse_preset(text: str, path: str) -> dict[str, Section]:
    sections: dict[str, Section] = {}
    name = UNNAMED
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        if header := _HEADER.fullmatch(line):
            name = header[1]
            sections[name] = {}
        elif setting := _SETTING.fullmatch(line):
            if setting[1] != "version":  # the format's own key, which sets nothing
                sections.setdefault(name, {})[setting[1]] = setting[2].strip(" \t")
        elif not re.fullmatch(_COMMENT, line):
            # The line is not quoted back, since it may hold a key.
            raise InputError(
                f"line {number} of {path} is neither `[name]` nor `key = value`. "
                "The router allows no indent, no dashes before a key, and no key without `=`."
            )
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
