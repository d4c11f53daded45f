"""Gathers llama-server's arguments in its order: config files, variables, then the line."""

import re
from collections.abc import Callable, Iterator, Mapping

from llamafit.errors import InputError
from llamafit.llamacpp import config_file, load_mode, values
from llamafit.llamacpp.arguments import CACHE_TYPE_SETTINGS, Argument, Reading, Surprise, parse_flag
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.command_line import FLAG, SplitLine
from llamafit.llamacpp.secrets import masked, takes_secret
from llamafit.llamacpp.settings import (
    BY_FLAG,
    FLAG_BY_INI_KEY,
    MODEL_SOURCES,
    SETTINGS,
    AnySetting,
    Settings,
)

FORCE_PASSES_IT_ON = " --force passes it on as it is."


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
        if follows_secret_flag or (groups and len(groups[-1]) == 1 and not FLAG.match(word)):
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
    typed = [parse_flag(group, build) for group in line.server]
    if line.loose:
        extra = line.loose[1:] or [
            a.words[1] for a in typed if a.setting in (Settings.model, Settings.hf_repo)
        ]
        if extra:
            # Do not quote the word: it is often the rest of an API key.
            raise InputError(
                "the line has a second model, or a word that belongs to no flag. "
                "Name one model, and put quotes around a value that has spaces. To serve several, "
                "put them in one folder and give --models-dir, or list them in models.ini and "
                "run `llamafit serve` with no model."
            )
        is_url = re.match(r"https?://", line.loose[0])
        typed.insert(0, parse_flag(("-mu" if is_url else "-m", line.loose[0]), build))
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
        replacement = parse_flag(words, build)._replace(surprise=surprise)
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
    if argument.setting in CACHE_TYPE_SETTINGS:  # it can be planned at a safe upper bound
        return argument._replace(value=argument.words[1], problem=None)
    return argument


def _from_switch(flag: AnySetting, on: bool, build: Capabilities) -> Argument | None:
    names = flag.flags if on else flag.off_flags
    if not names:
        return None
    argument = parse_flag((names[0],), build)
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
        return parse_flag((name, text), build, variable)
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
    is_ignored = not build.reads_config_file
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
        return parse_flag((name, text), build, label)
    try:
        is_true = values.truth(text)
    except ValueError:
        is_true = False  # as in the server
    if is_true or _has_both_forms(flag, build) or not build.reads_config_file:
        return _from_switch(flag, is_true != (name in flag.off_flags), build)
    # The server turns on a switch that has no negative form, whatever its value.
    surprise = Surprise(Reading.OTHER_VALUE, f"The value of {label}")
    return parse_flag((name,), build)._replace(surprise=surprise)
