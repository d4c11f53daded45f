"""Finds the mistakes in a section of the user's preset, and names each with its line."""

import os
from collections.abc import Sequence

from llamafit.errors import InputError
from llamafit.launch import names
from llamafit.launch.user_preset import UserPreset
from llamafit.llamacpp import router
from llamafit.llamacpp.arguments import Argument, parse_flag
from llamafit.llamacpp.presets import Section
from llamafit.llamacpp.router import Words
from llamafit.llamacpp.secrets import masked, takes_secret
from llamafit.llamacpp.settings import BY_FLAG, MODEL_SOURCES, Settings
from llamafit.model import hub_files
from llamafit.model.hub_links import read_link


def check_switches(preset: UserPreset, section: str) -> None:
    """Raise InputError for a switch that is neither on nor off. The router takes it for on."""
    for key, value in preset.keys_of(section).items():
        flag = router.flag_of(key, preset.build) or ""
        if preset.build.arities.get(flag) == 0 and value not in ("true", "false", ""):
            raise InputError(f"{preset.file.describe(section, key)} takes true or false.")


def check_values(preset: UserPreset, section: str, flags: Sequence[Words]) -> None:
    """Raise InputError for a value among these flags that cannot be read, or a missing file."""
    is_remote = any(BY_FLAG[words[0]] in MODEL_SOURCES - {Settings.model} for words in flags)
    for key, value in preset.keys_of(section).items():
        words = next((w for _, w in router.known_settings({key: value}, preset.build)), ())
        if not words[1:] or words not in flags:
            continue
        label = preset.file.describe(section, key)
        argument = parse_flag(words, preset.build, label)
        server = None if argument.setting is Settings.rpc else preset.server  # it would connect
        if argument.problem and not (server and server.accepts(words)):
            raise InputError(argument.problem)
        if problem := _source_problem(preset, argument, is_remote):
            raise InputError(f"{label}: {problem}")


def _source_problem(preset: UserPreset, argument: Argument, is_remote: bool) -> str | None:
    setting, text = argument.setting, argument.words[-1]
    try:
        endpoints = hub_files.given_endpoints(preset.environment).values()
        if setting in (Settings.model, Settings.hf_repo) and read_link(text, endpoints):
            return None
        if setting is Settings.hf_repo:
            hub_files.read_hub_model(text)
    except InputError as error:
        return str(error)
    if is_remote or setting not in (Settings.model, Settings.mmproj, Settings.model_draft):
        return None
    if os.path.lexists(text):
        return None
    if setting is Settings.model and names.may_be_name(text):
        if names.find(text, preset.environment):
            return None
        if hub_files.is_repository_name(text.partition(":")[0]):
            return f"{text} does not exist. For a Hugging Face repository, the key is `hf-repo`."
        if not names.looks_like_path(text):
            return str(names.unknown_name_error(text, preset.environment))
    hint = "" if text.endswith(".gguf") else ", in which `;` and `#` begin a comment"
    return f"{masked(text)} does not exist. Check the path{hint}."


def check_keys(preset: UserPreset, section: str, settings: Section) -> None:
    """Raise InputError for one of these keys, or a value, that the server would refuse.

    An unknown key would stop a whole router, and a bad value would stop one model."""
    server = preset.server
    for key in router.unknown_keys(settings, preset.build):
        # Also refuse a mistyped secret's key, so that its value never reaches a file.
        if takes_secret(f"--{key}") or (server and router.refuses_key(server, key)):
            raise preset.unknown_key_error(section, key)
    flags = (
        (flag, value)
        for key, value in router.other_settings(settings).items()
        if (flag := router.flag_of(key, preset.build)) and preset.build.arities[flag] == 1
    )
    check_flags(preset, section, list(flags))


def check_flags(preset: UserPreset, section: str, flags: Sequence[Words]) -> None:
    """Have the server parse these flags, and raise InputError for a value that it refuses."""
    words = [word for group in flags if group[1:] for word in group]
    if words and preset.server and (flag := router.refused_flag(preset.server, words)):
        keys = preset.keys_of(section)
        key = next((k for k in keys if router.flag_of(k, preset.build) == flag), flag.lstrip("-"))
        label = preset.file.describe(section, key)
        raise InputError(f"this llama-server refuses the value of {label}. See its --help.")
