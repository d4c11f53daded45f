"""Reads llama-server's settings in its order: config files, variables, then the command line."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from llamafit.errors import InputError
from llamafit.llamacpp import presets, values
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.secrets import masked
from llamafit.llamacpp.settings import (
    BY_FLAG,
    FLAG_BY_INI_KEY,
    MODEL_SOURCES,
    SETTINGS,
    AnySetting,
    Settings,
)

_FLAG = re.compile(r"--?[A-Za-z]")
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
    --jinja --metrics --props --slots --verbose -v --log-verbose --log-disable --log-prefix
    --log-timestamps --cont-batching -cb -nocb --warmup --webui --ui --special -sp
    --ignore-eos --check-tensors --cache-prompt --cache-idle-slots --lora-init-without-apply --perf
    --escape -e --spm-infill --reuse-port --prefill-assistant --log-jsonl --cors-credentials
    --ui-mcp-proxy --webui-mcp-proxy -ag --agent -no-ag
    --models-autoload --reasoning-preserve --skip-chat-parsing
"""

_CACHE_TYPES = (
    Settings.cache_type_k,
    Settings.cache_type_v,
    Settings.cache_type_k_draft,
    Settings.cache_type_v_draft,
)


class Argument(NamedTuple):
    words: tuple[str, ...]  # as the server should get them
    row: AnySetting | None = None  # its row in the settings table; None if it is only passed on
    value: Any = None
    origin: Literal["line", "variable", "config"] = "line"
    variable: str | None = None
    rewritten: bool = False  # True if the server would misread the original spelling
    problem: str | None = None  # why its value could not be read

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


def split_line(
    words: Sequence[str], own_arities: Mapping[str, int], build: Capabilities
) -> SplitLine:
    """Groups the words into llamafit's options, the server's flags and loose words.

    As in llama-server, a flag's value is the next word, even if that looks like a flag."""
    line, rest = SplitLine([], [], []), list(reversed(words))
    while rest:
        word = rest.pop()
        if word == "--":
            own_arities = {}
            continue
        if not _FLAG.match(word):
            line.loose.append(word)
            continue
        name, equals, attached = word.partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name
        arity = own_arities.get(name, build.arities.get(name, usual_arity(name)))
        if rest and not equals and (arity is None or name in ("-fa", "--flash-attn")):
            arity = 1 if _is_value_of(name, rest[-1], has_model=bool(line.loose)) else 0
        group = [name, attached] if equals else [name]
        while rest and len(group) <= (arity or 0):
            group.append(rest.pop())
        (line.own if name in own_arities else line.server).append(tuple(group))
    return line


def _is_value_of(name: str, word: str, has_model: bool) -> bool:
    """Whether `word` is the value of a flag that may or may not take one."""
    if name in ("-fa", "--flash-attn"):  # it used to be a switch, and is still typed as one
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


def read_arguments(
    line: SplitLine, build: Capabilities, environment: Mapping[str, str], force: bool = False
) -> list[Argument]:
    """All arguments in the order in which the server applies them, so a later one wins.

    With `force`, a value that llamafit cannot parse is passed on."""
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
    return [_check_value(argument, force) for argument in inherited + typed]


def _check_value(argument: Argument, force: bool) -> Argument:
    """Raises InputError if the argument's value could not be parsed, unless `force` is set."""
    if not argument.problem:
        return argument
    if not force:
        raise InputError(f"{argument.problem} --force passes it on as it is.")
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
        return (given[0].lower() if build.counts_output_layer_first else str(values.MANY_LAYERS),)
    if value is None and flag.target is not Settings.flash_attn:
        return ("-1",)  # `auto`, in the form that every build reads
    if type(value) is int or (type(value) is str and flag.read is not str):
        return (str(value),)
    return (given[0].lower(),) if flag.target is Settings.flash_attn else given


def _from_key_value(
    flag: AnySetting, name: str, text: str, label: str, build: Capabilities
) -> Argument | None:
    """Parses a variable or a line of a config file. In those, a switch also has a value."""
    if flag.read:
        return _from_words((name, text), build, label)
    try:
        on = values.truth(text) != (name in flag.off_flags)
    except ValueError as error:
        raise InputError(f"{label} takes {error}, not '{masked(text)}'.") from None
    names = flag.flags if on else flag.off_flags
    if not names:
        return None
    argument = _from_words((names[0],), build)
    # An old build has only the switch that changes its default.
    return argument if build.has(names[0]) else argument._replace(words=())


def _from_variables(build: Capabilities, environment: Mapping[str, str]) -> Iterator[Argument]:
    for flag in SETTINGS:
        for variable in flag.variables:
            negated = variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
            read = build.variables is None or {variable, negated} & build.variables
            name = next((name for name in flag.flags if build.has(name)), flag.flags[0])
            argument = None
            if not read and flag.target not in MODEL_SOURCES | {Settings.mmproj_device}:
                continue
            if flag.off_flags and negated in environment:
                argument, variable = _from_key_value(flag, name, "off", negated, build), negated
            elif environment.get(variable):
                argument = _from_key_value(flag, name, environment[variable], variable, build)
            if argument:
                yield argument._replace(origin="variable", variable=variable)


def _from_config_files(build: Capabilities, environment: Mapping[str, str]) -> Iterator[Argument]:
    """The global settings of config.ini. Skips the router's named sections and unknown keys."""
    for path in config_files(environment):
        try:
            lines = presets.read_ini(path)
        except OSError:
            continue
        for line in lines:
            is_global = line.section.strip() in (presets.ALL_MODELS, presets.UNNAMED)
            if is_global and (name := FLAG_BY_INI_KEY.get(line.key)):
                label = f"{line.key} in {path}"
                argument = _from_key_value(BY_FLAG[name], name, line.value.strip(), label, build)
                if argument and all(map(build.has, argument.words[:1])):
                    yield argument._replace(origin="config")


def config_files(environment: Mapping[str, str]) -> list[Path]:
    if sys.platform == "win32":
        folders = [environment.get("PROGRAMDATA"), environment.get("APPDATA")]
    else:
        folders = ["/etc", environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")]
    return [Path(folder, "llama.cpp", "config.ini") for folder in folders if folder]
