"""Reads llama-server's settings the way it does: config files, then variables, then the line."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from llamafit.errors import InputError
from llamafit.llamacpp import flags, values
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.flags import Flag
from llamafit.llamacpp.request import Request
from llamafit.llamacpp.secrets import masked

_FLAG = re.compile(r"--?[A-Za-z]")


class Argument(NamedTuple):
    words: tuple[str, ...]  # as the server should get them
    flag: Flag | None = None  # None where we only pass it on
    value: Any = None
    origin: Literal["line", "variable", "config"] = "line"
    variable: str | None = None
    rewritten: bool = False  # the server would misread it as it was given
    problem: str | None = None  # why its value could not be read

    @property
    def key(self) -> str | None:
        return self.flag.key if self.flag else None


class SplitLine(NamedTuple):
    own: list[tuple[str, ...]]  # llamafit's options, each with its value
    server: list[tuple[str, ...]]  # llama-server's flags, each with its values
    loose: list[str]


def split_line(
    words: Sequence[str], own_arities: Mapping[str, int], build: Capabilities
) -> SplitLine:
    """A flag's value is whatever comes next, even if it looks like a flag, as in llama-server."""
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
        arity = own_arities.get(name, build.arities.get(name, flags.usual_arity(name)))
        if rest and not equals and (arity is None or name in ("-fa", "--flash-attn")):
            arity = 1 if _is_value_of(name, rest[-1], has_model=bool(line.loose)) else 0
        group = [name, attached] if equals else [name]
        while rest and len(group) <= (arity or 0):
            group.append(rest.pop())
        (line.own if name in own_arities else line.server).append(tuple(group))
    return line


def _is_value_of(name: str, word: str, has_model: bool) -> bool:
    """For a flag that may or may not take the word after it."""
    if name in ("-fa", "--flash-attn"):  # once a switch, and still typed as one
        return word in ("0", "1", "-1") or (word.isalpha() and not os.path.exists(word))
    is_model = word.endswith(".gguf") and not has_model
    return not (_FLAG.match(word) or word == "--" or is_model)


def read_arguments(
    line: SplitLine, build: Capabilities, environment: Mapping[str, str], force: bool = False
) -> list[Argument]:
    """Every setting in the order in which the server applies them, so that a later one wins.

    `force`: a value that we do not know is passed on.
    """
    typed = [_from_words(group, build) for group in line.server]
    if line.loose:
        extra = line.loose[1:] or [
            a.words[1] for a in typed if a.key in ("model.path", "model.repo")
        ]
        if extra:
            # Not quoted back: a stray word is often the rest of an API key.
            raise InputError(
                "the line has a second model, or a word that belongs to no flag. "
                "Name one model, and put quotes around a value that has spaces."
            )
        is_url = re.match(r"https?://", line.loose[0])
        typed.insert(0, _from_words(("-mu" if is_url else "-m", line.loose[0]), build))
    inherited = [*_from_config_files(build, environment), *_from_variables(build, environment)]
    if any(argument.key in flags.MODEL_SOURCES - {"model.repo_file"} for argument in typed):
        inherited = [argument for argument in inherited if argument.key not in flags.MODEL_SOURCES]
    return [_passed_on(argument, force) for argument in inherited + typed]


def as_typed(groups: Iterable[tuple[str, ...]], build: Capabilities) -> list[Argument]:
    """Flags with their values, read as if they were on the line."""
    return [_from_words(words, build) for words in groups]


def _passed_on(argument: Argument, force: bool) -> Argument:
    if not argument.problem:
        return argument
    if not force:
        raise InputError(f"{argument.problem} --force passes it on as it is.")
    if argument.key in flags.CACHE_TYPE_KEYS:  # its size has a safe bound, so it can be planned
        return argument._replace(value=argument.words[1], problem=None)
    return argument


def to_request(
    arguments: Iterable[Argument], gpu_only: bool = False, build: Capabilities | None = None
) -> Request:
    settings: dict[str, Any] = {}
    for argument in arguments:
        key = argument.key
        if argument.problem:
            continue
        if key == "reranking":
            settings |= {"outputs.embeddings": True, "outputs.pooling": "rank"}
        elif key in ("rope_scale", "rope_freq_scale"):
            settings["cache.stretches_positions"] = True
        elif key in flags.ACCUMULATING:
            settings[key] = settings.get(key, ()) + argument.value
        elif key and "." in key:
            settings[key] = argument.value
    if not any(settings.get("placement.split") or ()):
        settings.pop("placement.split", None)  # all zeros is how llama-server says "not given"
    if settings.get("batch.ubatch") == values.WHOLE_BATCH:
        settings["batch.ubatch"] = settings.get("batch.size") or Capabilities().default_batch
    names_projector = settings.get("projector.path") or settings.get("projector.url")
    if names_projector and not (build or Capabilities()).no_mmproj_drops_named_projector:
        settings.pop("projector.automatic", None)
    return Request().changed(settings | {"placement.gpu_only": gpu_only})


def _from_words(words: tuple[str, ...], build: Capabilities, label: str = "") -> Argument:
    name, given = words[0], words[1:]
    flag, label = flags.BY_NAME.get(name), label or name
    if flag is None:
        if len(given) < build.arities.get(name, 0):
            raise InputError(f"{label} needs a value.")
        if given and build.arities.get(name, flags.usual_arity(name)) == 0:
            raise InputError(f"{label} takes no value.")
        return Argument(words)
    if flag.read is None:
        if given:
            raise InputError(f"{label} takes no value.")
        return Argument(words, flag, False if name in flag.off_names else flag.on)
    if flag.key == "cache.flash" and not given:
        given = ("on",)
    if not given:
        raise InputError(f"{label} needs a value.")
    read = flag.read
    if flag.key in flags.CACHE_TYPE_KEYS and build.cache_types:
        read = values.one_of(*build.cache_types)
    try:
        value = read(given[0])
    except ValueError as error:
        return Argument(words, flag, problem=f"{label} takes {error}, not '{masked(given[0])}'.")
    spelled = (name, *_spelling(flag, given, value, build))
    if flag.key == "cache.flash" and build.flash_is_switch:
        spelled = (name,) if value else ()
    return Argument(spelled, flag, value, rewritten=spelled != words)


def _spelling(
    flag: Flag, given: tuple[str, ...], value: Any, build: Capabilities
) -> tuple[str, ...]:
    """llama-server reads 32k as 32, and knows Q8_0 only in lower case."""
    if flag.key == "placement.gpu_layers" and value == values.ALL_LAYERS:
        return (given[0].lower() if build.counts_output_layer_first else str(values.MANY_LAYERS),)
    if value is None and flag.key != "cache.flash":
        return ("-1",)  # `auto`, in the form that every build reads
    if type(value) is int or (type(value) is str and flag.read is not str):
        return (str(value),)
    return (given[0].lower(),) if flag.key == "cache.flash" else given


def _from_setting(
    flag: Flag, name: str, text: str, label: str, build: Capabilities
) -> Argument | None:
    """A variable or a line of a config file, where a switch too has a value."""
    if flag.read:
        return _from_words((name, text), build, label)
    try:
        on = values.truth(text) != (name in flag.off_names)
    except ValueError as error:
        raise InputError(f"{label} takes {error}, not '{masked(text)}'.") from None
    names = flag.names if on else flag.off_names
    if not names:
        return None
    argument = _from_words((names[0],), build)
    # An old build has only the switch that changes its default.
    return argument if build.has(names[0]) else argument._replace(words=())


def _from_variables(build: Capabilities, environment: Mapping[str, str]) -> Iterator[Argument]:
    for flag in flags.FLAGS:
        for variable in flag.variables:
            negated = variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
            read = build.variables is None or {variable, negated} & build.variables
            name = next((name for name in flag.names if build.has(name)), flag.names[0])
            argument = None
            if not read and flag.key not in flags.MODEL_SOURCES | {"projector.device"}:
                continue
            if flag.off_names and negated in environment:
                argument, variable = _from_setting(flag, name, "off", negated, build), negated
            elif environment.get(variable):
                argument = _from_setting(flag, name, environment[variable], variable, build)
            if argument:
                yield argument._replace(origin="variable", variable=variable)


def config_files(environment: Mapping[str, str]) -> list[Path]:
    if sys.platform == "win32":
        folders = [environment.get("PROGRAMDATA"), environment.get("APPDATA")]
    else:
        folders = ["/etc", environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")]
    return [Path(folder, "llama.cpp", "config.ini") for folder in folders if folder]


def _from_config_files(build: Capabilities, environment: Mapping[str, str]) -> Iterator[Argument]:
    """Named sections are the router's."""
    for path in config_files(environment):
        try:
            lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        except OSError:
            continue
        section = "*"
        for line in (re.split("[;#]", line)[0].strip() for line in lines):
            key, _, text = (part.strip() for part in line.partition("="))
            if line.startswith("["):
                section = line.strip("[] \t")
            elif section in ("*", "default") and (name := flags.NAME_BY_KEY.get(key)):
                flag = flags.BY_NAME[name]
                argument = _from_setting(flag, name, text, f"{key} in {path}", build)
                if argument and all(map(build.has, argument.words[:1])):
                    yield argument._replace(origin="config")
