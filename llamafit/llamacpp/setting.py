"""The type of one row in the table of llama-server's settings, which is in `settings.py`."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T")


class Setting(Generic[T]):
    """One flag of llama-server. `T` is the type of its value.

    flags:     its spellings, the usual one first.
    variables: its environment variables, without LLAMA_ARG_. A leading $ marks a full name.
    read:      turns its text into the value, or raises a ValueError that says what is accepted.
               A switch has none.
    default:   the value when it is not given. None leaves the choice to llamafit or the server.
    off:       the spellings that turn a switch off.
    on:        the value of a switch that is on.
    since:     the first build that is known to have it, if a supported build lacks it. It only
               helps to word an error: the build's own help says what it accepts.
    probed:    it changes the probe's figures. The probe gets no other flags, and its figures
               replace ours.
    main_only: a draft model or MTP does not inherit it from the main model.
    secret:    its value never reaches a file, a table or a log.
    exposes:   it says where the server listens or logs, which `check` and `tune` replace.
    repeats:   its values are tuples that add up. Of any other flag the last one counts.
    adds_to:   it is a short form of that setting, as --cpu-moe is of -ot.
    """

    def __init__(
        self,
        flags: str,
        variables: str = "",
        read: Callable[[str], T] | None = None,
        *,
        default: T | None = None,
        off: str = "",
        on: Any = True,
        since: int | None = None,
        probed: bool = False,
        main_only: bool = False,
        secret: bool = False,
        exposes: bool = False,
        repeats: bool = False,
        adds_to: "Setting[T] | None" = None,
    ) -> None:
        self.flags, self.off_flags = tuple(flags.split()), tuple(off.split())
        self.variables = tuple(
            name[1:] if name.startswith("$") else f"LLAMA_ARG_{name}" for name in variables.split()
        )
        self.read, self.on, self.since = read, on, since
        self.main_only, self.secret, self.exposes = main_only, secret, exposes
        self.target: Setting[T] = adds_to or self
        self.probed: bool = adds_to.probed if adds_to else probed
        self.repeats: bool = adds_to.repeats if adds_to else repeats
        self.default = () if self.repeats else default

    def value_of(self, words: Sequence[str]) -> Any:
        """The value that a flag and the word after it give. Raises ValueError as `read` does."""
        if self.read and words[1:]:
            return self.read(words[1])
        return False if words[0] in self.off_flags else self.on

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, settings: None, owner: type) -> Self: ...

    @overload
    def __get__(self, settings: object, owner: type) -> T: ...

    def __get__(self, settings: object, owner: type) -> Any:
        """`Settings.ctx_size` is this row, and `settings.ctx_size` is its value."""
        return self if settings is None else vars(settings)[self.name]

    def __repr__(self) -> str:
        return f"Settings.{self.name}"
