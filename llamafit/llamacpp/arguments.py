"""Reads llama-server's settings in its order: config files, variables, then the command line."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from llamafit.errors import InputError
from llamafit.llamacpp import config_file, load_mode, values
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.secrets import masked, takes_secret
from llamafit.llamacpp.settings import (
    BY_FLAG,
    FLAG_BY_INI_KEY,
    MODEL_SOURCES,
    SETTINGS,
    AnySetting,
    Settings,
)

_FLAG = re.compile(r"--?[A-Za-z]")
FORCE_PASSES_IT_ON = " --force passes it on as it is."
# With one of these the server prints something and exits, so there is nothing to plan.
PRINT_AND_EXIT_FLAGS = (
    "--version",
    "--list-devices",
    "--cache-list",
    "-cl",
    "--completion-bash",
    "--license",
    "--usage",
    "--help",
    "-h",
)

# Flags that take no value. Used only if there is no build whose --help can be read.
_SWITCHES = """
    --jinja --metrics --props --slots --log-disable --log-prefix
    --log-timestamps --cont-batching -cb -nocb --warmup --webui --ui --special -sp
    --ignore-eos --check-tensors --cache-prompt --cache-idle-slots --lora-init-without-apply --perf
    --escape -e --spm-infill --reuse-port --prefill-assistant --log-jsonl --cors-credentials
    --ui-mcp-proxy --webui-mcp-proxy -ag --agent -no-ag
    --models-autoload --reasoning-preserve --skip-chat-parsing
"""

# -fa used to be a switch, and is still typed as one. --fit is one in ik_llama.cpp.
_SOMETIMES_SWITCHES = ("-fa", "--flash-attn", "--fit")

_CACHE_TYPES = (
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


class SplitLine(NamedTuple):
    own: list[tuple[str, ...]]  # llamafit's options, each with its value
    server: list[tuple[str, ...]]  # llama-server's flags, each with its values
    loose: list[str]  # words that belong to no flag, such as the model
    as_typed: Sequence[str] = ()  # every word but llamafit's options, unchanged and in order


def split_line(
    words: Sequence[str], own_arities: Mapping[str, int], build: Capabilities
) -> SplitLine:
    """Groups the words into llamafit's options, the server's flags and loose words.

    As in llama-server, a flag's value is the next word, even if that looks like a flag."""
    as_typed: list[str] = []
    line, rest = SplitLine([], [], [], as_typed), list(reversed(words))
    while rest:
        word = rest.pop()
        if word == "--":
            own_arities = {}
            continue
        if not _FLAG.match(word):
            line.loose.append(word)
            as_typed.append(word)
            continue
        name, equals, attached = word.partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name
        arity = own_arities.get(name, build.arities.get(name, usual_arity(name)))
        if rest and not equals and (arity is None or name in _SOMETIMES_SWITCHES):
            arity = 1 if _is_value_of(name, rest[-1], has_model=bool(line.loose)) else 0
        group = [name, attached] if equals else [name]
        while rest and len(group) <= (arity or 0):
            group.append(rest.pop())
        if name in own_arities:
            line.own.append(tuple(group))
        else:
            line.server.append(tuple(group))
            as_typed += [word, *group[2 if equals else 1 :]]
    return line


def _is_value_of(name: str, word: str, has_model: bool) -> bool:
    """Whether `word` is the value of a flag that may or may not take one."""
    if name in _SOMETIMES_SWITCHES:
        return word in ("0", "1", "-1") or (word.isalpha() and not os.path.exists(word))
    is_model = word.endswith(".gguf") and not has_model
    return not (_FLAG.match(word) or word == "--" or is_model)


def usual_arity(name: str) -> int | None:
    """How many values a flag takes in recent builds, if we know."""
    if flag := BY_FLAG.get(name):
        return 0 if flag.read is None else 1
    if name in _SWITCHES.split() or name.startswith("--no-") or is_preset(name):
        return 0
    return 2 if name == "--control-vector-layer-range" else None


def is_preset(name: str) -> bool:
    """Whether this is a built-in preset's flag. Its model and settings are unknown to llamafit."""
    return (
        name.startswith("--") and name.endswith(("-default", "-spec")) and name != "--spec-default"
    )


def unread_arguments(line: SplitLine) -> list[Argument]:
    """The server's words as they were typed, for a line that llamafit cannot read.

    Only a model that stands by itself gets its flag. The groups serve to mask secrets."""
    words = list(line.as_typed)
    sources = {flag for setting in MODEL_SOURCES for flag in setting.flags}
    if len(line.loose) == 1 and sources.isdisjoint(words):
        words.insert(words.index(line.loose[0]), "-m")
    groups: list[list[str]] = []
    for word in words:
        follows_secret_flag = groups and len(groups[-1]) == 1 and takes_secret(groups[-1][0])
        if follows_secret_flag or (groups and len(groups[-1]) == 1 and not _FLAG.match(word)):
            groups[-1].append(word)
        else:
            groups.append([word])
    return [Argument(tuple(group)) for group in groups]


def read_arguments(
    line: SplitLine,
    build: Capabilities,
    environment: Mapping[str, str],
    is_accepted: Callable[[Argument], bool] = lambda argument: False,
) -> list[Argument]:
    """All arguments in the order in which the server applies them, so a later one wins.

    A value that llamafit cannot parse is passed on if it `is_accepted`, and is an error if not."""
    typed = [_from_words(group, build) for group in line.server]
    if line.loose:
        extra = line.loose[1:] or [
            a.words[1] for a in typed if a.setting in (Settings.model, Settings.hf_repo)
        ]
        if extra:
            # Do not quote the word: it is often the rest of an API key.
            raise InputError(
                "the line has a second model, or a word that belongs to no flag. "
                "Name one model, and put quotes around a value that has spaces."
            )
        is_url = re.match(r"https?://", line.loose[0])
        typed.insert(0, _from_words(("-mu" if is_url else "-m", line.loose[0]), build))
    inherited = [*_from_config_files(build, environment), *_from_variables(build, environment)]
    if any(argument.setting in MODEL_SOURCES - {Settings.hf_file} for argument in typed):
        inherited = [argument for argument in inherited if argument.setting not in MODEL_SOURCES]
    arguments = _merge_repeated_devices(inherited + _translate_dropped_flags(typed, build))
    return [_check_value(argument, is_accepted) for argument in arguments]


def _translate_dropped_flags(typed: list[Argument], build: Capabilities) -> list[Argument]:
    """Replaces --no-mmap and its like with --load-mode, unless that is given too."""
    dropped = [a for a in typed if a.words and load_mode.was_dropped(a.words[0], build)]
    if not dropped:
        return typed
    flags = [argument.words[0] for argument in dropped]
    given = " ".join(flags)
    if any(argument.setting is Settings.load_mode for argument in typed):
        replacement = Argument((), surprise=Surprise(Reading.SUPERSEDED, given))
    else:
        words = "--load-mode", load_mode.load_mode_for(flags)
        surprise = Surprise(Reading.TRANSLATED, given)
        replacement = _from_words(words, build)._replace(surprise=surprise)
    kept = [argument for argument in typed if argument not in dropped]
    kept.insert(typed.index(dropped[0]), replacement)
    return kept


def _merge_repeated_devices(arguments: list[Argument]) -> list[Argument]:
    """Names each device once, unless -ts or -mg counts on its places in the list."""
    counts_places = any(a.setting in (Settings.tensor_split, Settings.main_gpu) for a in arguments)
    merged = []
    for argument in arguments:
        is_list = argument.setting in (Settings.devices, Settings.devices_draft) and argument.value
        if is_list and len(argument.value) < len(values.words(argument.words[1])):
            name, text = argument.words
            if counts_places:
                problem = f"{name} names a device twice, and -ts or -mg goes by that list."
                argument = argument._replace(problem=problem)
            else:
                words = name, ",".join(argument.value)
                surprise = Surprise(Reading.OTHER_VALUE, f"{name} {masked(text)}")
                argument = argument._replace(words=words, rewritten=True, surprise=surprise)
        merged.append(argument)
    return merged


def _check_value(argument: Argument, is_accepted: Callable[[Argument], bool]) -> Argument:
    if not argument.problem:
        return argument
    if not is_accepted(argument):
        way_out = "" if argument.origin == "config" else FORCE_PASSES_IT_ON
        raise InputError(argument.problem + way_out)
    if argument.setting in _CACHE_TYPES:  # its size has a safe upper bound, so it can be planned
        return argument._replace(value=argument.words[1], problem=None)
    return argument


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
    return [_from_words(words, build) for words in groups]


def _from_words(words: tuple[str, ...], build: Capabilities, label: str = "") -> Argument:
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
    if flag.target in _CACHE_TYPES and build.cache_types:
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


def _from_switch(flag: AnySetting, on: bool, build: Capabilities) -> Argument | None:
    names = flag.flags if on else flag.off_flags
    if not names:
        return None
    argument = _from_words((names[0],), build)
    # An old build has only the switch that changes its default.
    return argument if build.has(names[0]) else argument._replace(words=())


def _has_both_forms(flag: AnySetting, build: Capabilities) -> bool:
    return any(map(build.has, flag.flags)) and any(map(build.has, flag.off_flags))


def _from_variables(build: Capabilities, environment: Mapping[str, str]) -> Iterator[Argument]:
    for flag in SETTINGS:
        for variable in flag.variables:
            negated = variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
            read = build.variables is None or {variable, negated} & build.variables
            argument = None
            if not read and flag.target not in MODEL_SOURCES | {Settings.mmproj_device}:
                continue
            if flag.off_flags and negated in environment:
                argument, variable = _from_switch(flag, False, build), negated
            elif environment.get(variable):
                argument = _from_variable(flag, variable, environment[variable], build)
            if argument:
                yield argument._replace(origin="variable", variable=variable)


def _from_variable(
    flag: AnySetting, variable: str, text: str, build: Capabilities
) -> Argument | None:
    if flag.read:
        name = next(filter(build.has, flag.flags), flag.flags[0])
        return _from_words((name, text), build, variable)
    if text in values.TRUE_WORDS + values.FALSE_WORDS:
        return _from_switch(flag, text in values.TRUE_WORDS, build)
    if not _has_both_forms(flag, build):  # the server takes every other word for off
        if text.lower() in ("no", *values.FALSE_WORDS):
            return None
        return Argument((), surprise=Surprise(Reading.OFF, f"{variable}={masked(text)}"))
    try:  # the server would refuse this word, so the switch moves to the line
        argument = _from_switch(flag, values.truth(text), build)
    except ValueError as error:
        raise InputError(f"{variable} takes {error}, not '{masked(text)}'.") from None
    return argument and argument._replace(rewritten=True)


def _from_config_files(build: Capabilities, environment: Mapping[str, str]) -> Iterator[Argument]:
    """The global settings of config.ini. Skips the router's named sections and unknown keys."""
    is_ignored = bool(build.arities) and not build.reads_config_file
    for path in config_file.config_files(environment):
        for number, line in config_file.global_lines(path):
            if not (name := FLAG_BY_INI_KEY.get(line.key)):
                continue
            label = f"{line.key} in line {number} of {path}"
            argument = _from_config_line(name, line.value.strip(), label, build)
            if not argument or (argument.problem and is_ignored):
                continue
            if all(map(build.has, argument.words[:1])):
                yield argument._replace(origin="config")


def _from_config_line(name: str, text: str, label: str, build: Capabilities) -> Argument | None:
    flag = BY_FLAG[name]
    if flag.read:
        return _from_words((name, text), build, label)
    try:
        is_true = values.truth(text)
    except ValueError:
        is_true = False  # as in the server
    if is_true or _has_both_forms(flag, build) or not build.reads_config_file:
        return _from_switch(flag, is_true != (name in flag.off_flags), build)
    # The server turns on a switch that has no negative form, whatever its value.
    surprise = Surprise(Reading.OTHER_VALUE, f"The value of {label}")
    return _from_words((name,), build)._replace(surprise=surprise)
