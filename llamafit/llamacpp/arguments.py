"""One argument of llama-server: how its value is read and spelled, and the settings it makes."""

import os
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from llamafit.errors import InputError
from llamafit.llamacpp import values
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.command_line import usual_arity
from llamafit.llamacpp.secrets import masked
from llamafit.llamacpp.settings import (
    BY_FLAG,
    AnySetting,
    Settings,
)

CACHE_TYPE_SETTINGS = (
    Settings.cache_type_k,
    Settings.cache_type_v,
    Settings.cache_type_k_draft,
    Settings.cache_type_v_draft,
)


class Reading(Enum):
    """How an argument came to differ from what the user wrote."""

    OTHER_VALUE = auto()  # as with -ngl 100,100
    OFF = auto()  # a switch's variable has a word that does not turn it on
    TRANSLATED = auto()  # an old flag became --load-mode
    SUPERSEDED = auto()  # an old flag was dropped, since --load-mode is given too


class Surprise(NamedTuple):
    reading: Reading
    given: str  # what the user wrote, with secrets masked


class Argument(NamedTuple):
    words: tuple[str, ...]  # as the server should get them
    row: AnySetting | None = None  # its row in the settings table; None if it is only passed on
    value: Any = None
    origin: Literal["line", "variable", "config"] = "line"
    variable: str | None = None
    rewritten: bool = False  # True if the server would misread the original spelling
    problem: str | None = None  # why its value could not be read
    surprise: Surprise | None = None  # if `words`, which may be none, deserve a warning

    @property
    def setting(self) -> AnySetting | None:
        """The setting that it changes. For --cpu-moe, that is -ot."""
        return self.row.target if self.row else None

    @property
    def is_secret(self) -> bool:
        return self.row is not None and self.row.secret

    @property
    def repeats(self) -> bool:
        return self.row is not None and self.row.repeats


def last_argument(arguments: Sequence[Argument], setting: AnySetting) -> Argument | None:
    """Return the last argument that sets this setting, which is the one that takes effect."""
    return next((argument for argument in reversed(arguments) if argument.setting is setting), None)


def given_path(arguments: Sequence[Argument], setting: AnySetting) -> str | None:
    argument = last_argument(arguments, setting)
    return os.path.expanduser(argument.value) if argument else None


def to_settings(
    arguments: Iterable[Argument], gpu_only: bool = False, build: Capabilities | None = None
) -> Settings:
    given: dict[AnySetting, Any] = {Settings.gpu_only: gpu_only}
    for argument in arguments:
        setting = argument.setting
        if setting is None or argument.problem:
            continue
        if setting.repeats:
            given[setting] = given.get(setting, ()) + argument.value
        else:
            given[setting] = argument.value
        if setting is Settings.reranking:
            given |= {Settings.embeddings: True, Settings.pooling: "rank"}
    if not any(given.get(Settings.tensor_split) or ()):
        given.pop(Settings.tensor_split, None)  # llama-server takes all zeros for "not given"
    if given.get(Settings.ubatch_size) == values.WHOLE_BATCH:
        given[Settings.ubatch_size] = given.get(Settings.batch_size) or Capabilities().default_batch
    names_projector = given.get(Settings.mmproj) or given.get(Settings.mmproj_url)
    if names_projector and not (build or Capabilities()).no_mmproj_drops_named_projector:
        given.pop(Settings.mmproj_auto, None)
    return Settings().changed(given)


def parse_flags(groups: Iterable[tuple[str, ...]], build: Capabilities) -> list[Argument]:
    """Parses flags with their values, as if they were on the command line."""
    return [parse_flag(words, build) for words in groups]


def parse_flag(words: tuple[str, ...], build: Capabilities, label: str = "") -> Argument:
    """`label` is what a message calls the flag, if it came from a variable or a config file."""
    name, given = words[0], words[1:]
    flag, label = BY_FLAG.get(name), label or name
    if flag is None:
        if len(given) < build.arities.get(name, 0):
            raise InputError(f"{label} needs a value.")
        if given and build.arities.get(name, usual_arity(name)) == 0:
            raise InputError(f"{label} takes no value.")
        return Argument(words)
    if flag.read is None:
        if given:
            raise InputError(f"{label} takes no value.")
        return Argument(words, flag, flag.value_of(words))
    if flag.target is Settings.flash_attn and not given:
        given = ("on",)
    if not given:
        raise InputError(f"{label} needs a value.")
    read = flag.read
    if flag.target in CACHE_TYPE_SETTINGS and build.cache_types:
        read = values.one_of(*build.cache_types)
    try:
        value = read(given[0])
    except ValueError as error:
        return Argument(words, flag, problem=f"{label} takes {error}, not '{masked(given[0])}'.")
    if number := values.number_before_ignored_end(read, given[0]):
        spelled = (name, *_spelling(flag, (number,), value, build))
        text = masked(given[0])
        written = f"{name} {text}" if label == name else f"{text} ({label})"
        surprise = Surprise(Reading.OTHER_VALUE, written)
        return Argument(spelled, flag, value, rewritten=True, surprise=surprise)
    spelled = (name, *_spelling(flag, given, value, build))
    if flag.target is Settings.flash_attn and build.flash_is_switch:
        spelled = (name,) if value else ()
    return Argument(spelled, flag, value, rewritten=spelled != words)


def _spelling(
    flag: AnySetting, given: tuple[str, ...], value: Any, build: Capabilities
) -> tuple[str, ...]:
    """The value in a form that llama-server reads correctly.

    For example, it reads 32k as 32, and knows Q8_0 only in lower case."""
    if flag.target is Settings.gpu_layers and value == values.ALL_LAYERS:
        return ("all" if build.counts_output_layer_first else str(values.MANY_LAYERS),)
    if value is None and flag.target is not Settings.flash_attn:
        return ("-1",)  # `auto`, in the form that every build reads
    if type(value) is int or (type(value) is str and flag.read is not str):
        return (str(value),)
    if flag.target is Settings.flash_attn:
        word = given[0].strip().lower()
        return ({"yes": "on", "no": "off"}.get(word, word),)
    return given
