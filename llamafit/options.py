"""llamafit's own options: the command line and `llamafit.plan` both read them from this table."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llamafit import hardware_options as hardware
from llamafit.errors import InputError
from llamafit.hardware_options import Link, PretendDevice, RamSpeed
from llamafit.turn import Turn, Users, parse_turn, parse_users
from llamafit.units import Size, parse_size, parse_sizes


@dataclass(frozen=True)
class Options:
    """A field for each row of `OPTIONS`."""

    server: str | None = None
    vram: tuple[Size, ...] = ()
    ram: Size | None = None
    margin: Size | None = None
    gpu: tuple[PretendDevice, ...] = ()
    unified: PretendDevice | None = None
    system_ram: int | None = None  # in bytes
    ram_speed: RamSpeed | None = None
    pcie: Link | None = None
    machine: str | None = None
    discrete: tuple[str, ...] = ()
    integrated: tuple[str, ...] = ()
    alone: bool = False
    turn: Turn | None = None
    users: Users | None = None
    gpu_only: bool = False
    no_probe: bool = False
    force: bool = False
    dry_run: bool = False
    json: bool = False
    details: bool = False
    quiet: bool = False
    debug: bool = False
    typed: tuple[tuple[str, ...], ...] = ()  # each name with its text, to repeat in a suggestion
    decimal_commas: tuple[tuple[str, str], ...] = ()  # each list option with such a size, as 20,6G

    @property
    def pretend(self) -> bool:
        return bool(self.gpu or self.unified or self.system_ram or self.machine)

    def with_typed(self, option: "Option", value: Any, text: str) -> "Options":
        """Return the options as if this one had been typed last, or left out for a false value."""
        typed = [group for group in self.typed if group[0] != option.name]
        if value:
            typed.append((option.name, text) if option.metavar else (option.name,))
        return replace(self, **{option.field: value}, typed=tuple(typed))


class Option(NamedTuple):
    name: str
    metavar: str  # empty for a switch
    parse: Callable[[str], Any]  # its ValueError says what is accepted
    help: str
    repeats: bool = False  # its values add up; of any other option the last one counts
    pretends: bool = False  # describes a machine that nothing can be started on

    @property
    def field(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def variable(self) -> str:
        return f"LLAMAFIT_{self.field.upper()}"

    def read(self, texts: Sequence[str], label: str) -> Any:
        """`label` is what an error calls the option: its name or its variable."""
        values = []
        for text in texts:
            try:
                values.append(self.parse(text))
            except ValueError as error:
                raise InputError(f"{label} takes {error}, not '{text}'.") from None
        return sum(values, ()) if self.repeats else values[-1]


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def _device_names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if not all(names):
        raise ValueError("a device's name, such as Vulkan0")
    return names


# fmt: off
OPTIONS = (
    Option("--server", "PATH", str, "The llama-server to use. Default: the one on PATH."),
    Option("--vram", "SIZE[,SIZE...]", parse_sizes, "Maximum VRAM per GPU."),
    Option("--ram", "SIZE", parse_size, "Maximum RAM."),
    Option("--margin", "SIZE", parse_size, "Memory to keep free on each device."),
    Option("--gpu", "[COUNTx][BACKEND:]NAME[:SIZE]", hardware.parse_cards,
           "Plan for this card, by name or size: 3090, 2x24G. Repeat it for more.",
           repeats=True, pretends=True),
    Option("--unified", "[BACKEND:]NAME[:SIZE]", hardware.parse_device,
           'Plan for a machine with unified memory, such as "M4 Max:64G".', pretends=True),
    Option("--system-ram", "SIZE", hardware.parse_installed,
           "Plan for a machine with this much RAM.", pretends=True),
    Option("--ram-speed", "SPEED", hardware.parse_ram_speed,
           "The speed of the RAM: DDR4-3200, DDR5-4800x8 or 80GB/s."),
    Option("--pcie", "GENxLANES", hardware.parse_link, "The first card's link, such as 4x16."),
    Option("--machine", "FILE", str, "Plan for the machine whose `devices --json` this is.",
           pretends=True),
    Option("--discrete", "DEVICE", _device_names, "Treat this GPU as having its own VRAM.",
           repeats=True),
    Option("--integrated", "DEVICE", _device_names, "Treat this GPU as sharing RAM.", repeats=True),
    Option("--alone", "", _switch, "Plan as if the running llamafit servers had stopped.",
           pretends=True),
    Option("--turn", "PROMPT:REPLY[@DEPTH]", parse_turn,
           "The request size to optimize for, in tokens. Default: 4096:512@8192."),
    Option("--users", "N[:CONTEXT]", parse_users,
           "Serve N conversations at once, each with its own context."),
    Option("--gpu-only", "", _switch, "Never put layers in RAM: shorten the context, or refuse."),
    Option("--no-probe", "", _switch, "Do not ask llama-server to confirm the plan's sizes."),
    Option("--force", "", _switch, "Continue even if the plan does not fit or cannot be made."),
    Option("--dry-run", "", _switch, "Print the quoted command and stop."),
    Option("--json", "", _switch, "Print one JSON object on stdout."),
    Option("--details", "", _switch, "Show every row of the table, and every flag's reason."),
    Option("--quiet", "", _switch, "Print no table, only warnings and errors."),
    Option("--debug", "", _switch, "Log what was detected, each probe and the best scores."),
)
# fmt: on
# Each describes a different machine, so any of them replaces the variables of all.
_WHOLE_MACHINES = ("gpu", "unified", "machine")


def from_variables(
    options: Iterable[Option], given: Collection[Option], environment: Mapping[str, str]
) -> dict[Option, list[str]]:
    """The texts of those options that are not `given`, and whose variable is set."""
    return {
        option: [environment[option.variable]]
        for option in options
        if option not in given and environment.get(option.variable)
    }


def make_options(
    given: Mapping[Option, Sequence[str]],
    inherited: Mapping[Option, Sequence[str]],
    typed: Sequence[tuple[str, ...]] = (),
) -> Options:
    """Parses the options. What is `given` overrides what is `inherited` from a variable."""
    values = {o.field: o.read(texts, o.variable) for o, texts in inherited.items()}
    if any(option.field in _WHOLE_MACHINES for option in given):
        values = {field: value for field, value in values.items() if field not in _WHOLE_MACHINES}
    values |= {option.field: option.read(texts, option.name) for option, texts in given.items()}
    commas = [
        (option.name, size)
        for option, texts in {**inherited, **given}.items()
        if option.field in ("gpu", "vram") and option.field in values
        for size in hardware.decimal_commas(" ".join(texts))
    ]
    return Options(**values, typed=tuple(typed), decimal_commas=tuple(commas))
