"""llamafit's own options: the command line and `llamafit.plan` both read them from this table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llamafit.core.backends import BACKENDS, DEFAULT_BACKEND
from llamafit.core.errors import InputError
from llamafit.core.units import Size, parse_size, parse_sizes, split_sizes


class PretendDevice(NamedTuple):
    backend: str
    size_bytes: int


@dataclass(frozen=True)
class Options:
    """A field for each row of `OPTIONS`."""

    server: str | None = None
    vram: tuple[Size, ...] = ()
    ram: Size | None = None
    margin: Size | None = None
    gpu: tuple[PretendDevice, ...] = ()
    unified: PretendDevice | None = None
    gpu_only: bool = False
    no_probe: bool = False
    force: bool = False
    dry_run: bool = False
    json: bool = False
    quiet: bool = False
    typed: tuple[tuple[str, ...], ...] = ()  # each name with its text, to repeat in a suggestion

    @property
    def pretend(self) -> bool:
        return bool(self.gpu or self.unified)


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


def _pretend(text: str) -> PretendDevice:
    name, _, size_text = text.rpartition(":")
    backends = {backend.lower(): backend for backend in BACKENDS}
    if name and name.strip().lower() not in backends:
        raise ValueError(f"SIZE or BACKEND:SIZE, with one of {', '.join(backends)}")
    size_bytes = parse_size(size_text).size_bytes
    if not size_bytes:
        raise ValueError("a size such as 24G")
    return PretendDevice(backends.get(name.strip().lower(), DEFAULT_BACKEND), size_bytes)


def _pretend_list(text: str) -> tuple[PretendDevice, ...]:
    return tuple(map(_pretend, split_sizes(text)))


# fmt: off
OPTIONS = (
    Option("--server", "PATH", str, "The llama-server to use. Default: the one on PATH."),
    Option("--vram", "SIZE[,SIZE...]", parse_sizes, "The most that it may take of each GPU."),
    Option("--ram", "SIZE", parse_size, "The most that it may take of RAM."),
    Option("--margin", "SIZE", parse_size, "Kept free on each device, on top of the plan."),
    Option("--gpu", "[BACKEND:]SIZE", _pretend_list, "A pretend card. Repeat it for more.",
           repeats=True, pretends=True),
    Option("--unified", "[BACKEND:]SIZE", _pretend, "A pretend machine with unified memory.",
           pretends=True),
    Option("--gpu-only", "", _switch, "Shrink or refuse rather than put layers in RAM."),
    Option("--no-probe", "", _switch, "Do not ask llama-server to confirm the plan's sizes."),
    Option("--force", "", _switch, "Go on though the plan does not fit or cannot be made."),
    Option("--dry-run", "", _switch, "Print the quoted command and stop."),
    Option("--json", "", _switch, "Print one JSON object on stdout."),
    Option("--quiet", "", _switch, "Print no table, only warnings and errors."),
)
# fmt: on


def make_options(
    given: Mapping[Option, Sequence[str]],
    inherited: Mapping[Option, Sequence[str]],
    typed: Sequence[tuple[str, ...]] = (),
) -> Options:
    """What is `given` overrides what is `inherited` from the option's environment variable."""
    values = {o.field: o.read(texts, o.variable) for o, texts in inherited.items()}
    if any(option.field in ("gpu", "unified") for option in given):
        # These two describe different machines, so either replaces both variables.
        values.pop("gpu", None)
        values.pop("unified", None)
    values |= {option.field: option.read(texts, option.name) for option, texts in given.items()}
    return Options(**values, typed=tuple(typed))
