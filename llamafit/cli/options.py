"""llamafit's own options. Click never reads a real line: it would split -ncmoe into -n -c."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llamafit.errors import InputError
from llamafit.machine.pools import BACKENDS
from llamafit.request import Options, PretendDevice
from llamafit.units import parse_size, parse_sizes, split_sizes


class Option(NamedTuple):
    name: str
    metavar: str  # empty for a switch
    read: Callable[[str], Any]
    help: str

    @property
    def field(self) -> str:
        return self.name[2:].replace("-", "_")

    @property
    def variable(self) -> str:
        return f"LLAMAFIT_{self.field.upper()}"


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def _pretend(text: str) -> PretendDevice:
    name, _, size_text = text.rpartition(":")
    backends = {backend.lower(): backend for backend in BACKENDS}
    if name and name.strip().lower() not in backends:
        raise ValueError(f"SIZE or BACKEND:SIZE, with one of {', '.join(backends)}")
    size_bytes = parse_size(size_text).size_bytes
    if not size_bytes:
        raise ValueError("a size such as 24G")
    return PretendDevice(backends[name.strip().lower() or "cuda"], size_bytes)


def _pretend_list(text: str) -> tuple[PretendDevice, ...]:
    return tuple(map(_pretend, split_sizes(text)))


# fmt: off
OPTIONS = (
    Option("--server", "PATH", str, "The llama-server to use. Default: the one on PATH."),
    Option("--vram", "SIZE[,SIZE...]", parse_sizes, "The most that it may take of each GPU."),
    Option("--ram", "SIZE", parse_size, "The most that it may take of RAM."),
    Option("--margin", "SIZE", parse_size, "Kept free on each device, on top of the plan."),
    Option("--gpu", "[BACKEND:]SIZE", _pretend_list, "A pretend card. Repeat it for more."),
    Option("--unified", "[BACKEND:]SIZE", _pretend, "A pretend machine with unified memory."),
    Option("--gpu-only", "", _switch, "Shrink or refuse rather than use the host for layers."),
    Option("--no-probe", "", _switch, "Skip the dry run."),
    Option("--force", "", _switch, "Go on though the plan does not fit or cannot be made."),
    Option("--dry-run", "", _switch, "Print the quoted command and stop."),
    Option("--json", "", _switch, "Print one JSON object on stdout."),
    Option("--quiet", "", _switch, "Print no table, only warnings and errors."),
)
# fmt: on
ARITIES = {option.name: int(bool(option.metavar)) for option in OPTIONS} | {"--help": 0, "-h": 0}
_PRETEND = ("--gpu", "--unified")


def options_of(command: str) -> list[Option]:
    real_only = command in ("serve", "check")
    return [option for option in OPTIONS if not (real_only and option.name in _PRETEND)]


def read_options(command: str, groups: Iterable[tuple[str, ...]]) -> Options:
    """The line wins over the variables. One that pretends is not read by a real start."""
    allowed = {option.name: option for option in options_of(command)}
    inherited = {
        option.field: _read(option, option.variable, text)
        for option in allowed.values()
        if (text := os.environ.get(option.variable))
    }
    typed: dict[str, Any] = {}
    for name, *values in groups:
        if not (option := allowed.get(name)):
            raise InputError(
                f"{name} describes a pretend machine, for explain and flags. "
                "To limit a real one, use --vram and --ram."
            )
        if option.metavar and not values:
            raise InputError(f"{name} needs a value: {option.metavar}.")
        value = _read(option, name, values[0] if values else "1")
        typed[option.field] = typed.get("gpu", ()) + value if name == "--gpu" else value
    if typed.keys() & {"gpu", "unified"}:
        inherited = {key: value for key, value in inherited.items() if f"--{key}" not in _PRETEND}
    return Options(**inherited | typed)


def _read(option: Option, label: str, text: str) -> Any:
    try:
        return option.read(text)
    except ValueError as error:
        raise InputError(f"{label} takes {error}, not '{text}'.") from None
