"""Predicts the models, names and settings of llama-server's router, and tests keys on the build.

The listing mirrors server_models::load_models in tools/server/server-models.cpp.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from llamafit import storage
from llamafit.errors import InputError
from llamafit.llamacpp import process, values
from llamafit.llamacpp.build import ANSWER_LIMIT_S, Server
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.presets import ALL_MODELS, UNNAMED, Section, shorten_tag
from llamafit.llamacpp.settings import BY_FLAG, FLAG_BY_INI_KEY, MODEL_SOURCES, AnySetting

DEFAULT_MODELS_MAX = 4
LOAD_ON_STARTUP = "load-on-startup"

PRESET_ONLY_KEYS = (LOAD_ON_STARTUP, "stop-timeout", "dedup-cache-models")
_DRAFT_PREFIXES = ("mtp-", "dflash-", "dspark-")

# The hub's client reads HF_TOKEN itself, so the settings table does not list it.
_NAME_BY_KEY = FLAG_BY_INI_KEY | {"HF_TOKEN": "--hf-token"}

Words = tuple[str, ...]

_START_LIMIT_S = 10.0
_CACHED_MODEL = re.compile(r"^ *\d+\. (\S+/\S+)$", re.MULTILINE)
_REFUSED_FLAG = re.compile(r'error while handling argument "(-[\w-]+)"')


class ListedModel(NamedTuple):
    name: str
    settings: dict[AnySetting, Words]  # those that llamafit knows; no words for a switch left off
    other_settings: Section  # the rest of its own section, as it was written
    in_cache: bool  # if so, the router lists it regardless of the preset
    is_nested: bool = False  # it lies too deep for the router, and no section names it
    section: str = ""  # the header of its own section, if it has one
    in_folder: bool = False  # if so, a router with --models-dir lists it
    from_subfolder: Mapping[str, str] = {}  # the files that the router finds there, by key

    @property
    def loads_at_start(self) -> bool:
        return self.other_settings.get(LOAD_ON_STARTUP) in values.TRUE_WORDS


def listed_models(
    cached: Iterable[str],
    folder: str | None,
    preset: Mapping[str, Section],
    build: Capabilities,
    nested: Mapping[str, Section] = {},
) -> list[ListedModel]:
    """The models of the cache, the folder and the preset, each with its merged settings.

    `nested` has more models of the folder, under names that no other model has."""
    cached = list(cached)
    sources: dict[str, Section] = {name: {"hf-repo": name} for name in cached}
    in_folder = _in_folder(folder, build) if folder else {}
    sources |= in_folder
    sources |= nested
    for_all = preset.get(ALL_MODELS, {})
    headers = {
        shorten_tag(name) if build.router_shortens_tags else name: name
        for name, section in sorted(preset.items())
        if name != ALL_MODELS and (section or name != UNNAMED)
    }
    sections = {name: preset[header] for name, header in headers.items()}
    models = []
    for name in sorted(sources.keys() | sections.keys()):
        layers = [for_all, sources.get(name, {})]
        if name in sections:
            layers += [for_all, sections[name]]
        settings = dict(item for layer in layers for item in known_settings(layer, build))
        others = other_settings(sections.get(name, {}))
        if LOAD_ON_STARTUP in for_all:
            others.setdefault(LOAD_ON_STARTUP, for_all[LOAD_ON_STARTUP])
        is_subfolder = name in in_folder and os.path.isdir(os.path.join(folder or "", name))
        model = ListedModel(
            name,
            settings,
            others,
            in_cache=name in cached,
            is_nested=name in nested and name not in sections,
            section=headers.get(name, ""),
            in_folder=name in in_folder,
            from_subfolder=in_folder[name] if is_subfolder else {},
        )
        models.append(model)
    return models


def settings_for_all(preset: Mapping[str, Section], build: Capabilities) -> ListedModel:
    """The [*] section, as the model that has no other settings."""
    section = preset.get(ALL_MODELS, {})
    settings = dict(known_settings(section, build))
    return ListedModel(ALL_MODELS, settings, other_settings(section), in_cache=False)


def names_model(section: Section) -> bool:
    flags = (BY_FLAG[_NAME_BY_KEY[key]] for key in section if key in _NAME_BY_KEY)
    return any(flag.target in MODEL_SOURCES for flag in flags)


def known_settings(section: Section, build: Capabilities) -> Iterator[tuple[AnySetting, Words]]:
    """The keys of a section that llamafit knows, as flags with their values."""
    for key, value in sorted(section.items()):  # of two spellings, the router takes the later
        name = _NAME_BY_KEY.get(key)
        if name is None:
            continue
        flag = BY_FLAG[name]
        if not key.startswith("LLAMA_") or build.has(name):
            names: Words = (name,)
        else:
            names = flag.flags
        if flag.read:
            yield flag, (_known_name(names, build), value) if value else ()
        elif _is_on(value, negated=name in flag.off_flags):
            yield flag, (_known_name(flag.flags, build),)
        else:
            yield flag, (_known_name(flag.off_flags, build),) if flag.off_flags else ()


def _known_name(names: Words, build: Capabilities) -> str:
    return next(filter(build.has, names), names[0])


def _is_on(value: str, negated: bool) -> bool:
    return value not in values.TRUE_WORDS if negated else value not in values.FALSE_WORDS


def _in_folder(folder: str, build: Capabilities) -> dict[str, Section]:
    """The models of --models-dir: each .gguf file, and each subfolder that has one."""
    try:
        names = sorted(os.listdir(folder))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is no valid path"
        raise InputError(f"--models-dir: cannot read {folder}: {cause}.") from None
    models = {}
    for name in names:
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            if section := _in_subfolder(path, build):
                models[name] = section
        elif name.endswith(".gguf") and _role(name) == "model":
            models[name.replace(".gguf", "")] = {"model": path}
    return models


def _in_subfolder(folder: str, build: Capabilities) -> Section | None:
    """A subfolder's model. As in the router, directory order decides among files of one role."""
    try:
        names = [name for name in os.listdir(folder) if name.endswith(".gguf")]
    except OSError:
        return None
    section: Section = {}
    for name in sorted(names, key=lambda name: "-00001-of-" in name):
        path, role = os.path.join(folder, name), _role(name)
        if not os.path.isfile(path):
            continue
        if role != "model-draft":
            section[role] = path
        elif build.router_loads_drafts:
            section.setdefault(role, path)
    return section if "model" in section else None


def _role(name: str) -> str:
    if "mmproj" in name:
        return "mmproj"
    return "model-draft" if name.startswith(_DRAFT_PREFIXES) else "model"


def flag_of(key: str, build: Capabilities) -> str | None:
    """Return the flag that a key stands for. A key may also be the flag's variable."""
    names = [f"--{key}", f"-{key}"]
    if key.startswith("LLAMA_"):
        names = [build.flag_of_variable(key)]
    return _NAME_BY_KEY.get(key) or next(filter(build.has, names), None)


def other_settings(section: Section) -> Section:
    """The keys that llamafit only passes on. They do not affect memory and are not secret."""
    return {key: value for key, value in section.items() if key not in _NAME_BY_KEY}


def unknown_keys(section: Section, build: Capabilities) -> Iterator[str]:
    if build.variables is None:
        return
    for key in section:
        is_flag = build.has(f"--{key}") or build.has(f"-{key}")
        is_variable = key.replace("LLAMA_ARG_NO_", "LLAMA_ARG_") in build.variables
        if not (is_flag or is_variable or key in PRESET_ONLY_KEYS):
            yield key


def as_setting(words: Words, build: Capabilities) -> tuple[str, str]:
    """A flag and its value as a line of a preset, under a long name where the build has one."""
    name = words[0]
    if (flag := BY_FLAG.get(name)) and not name.startswith("--"):
        names = flag.off_flags if name in flag.off_flags else flag.flags
        name = next((other for other in names if other.startswith("--") and build.has(other)), name)
    return name.lstrip("-"), words[1] if words[1:] else "true"


def cached_models(server: Server, cache_folder: str | None) -> list[str]:
    """The names under which the router lists its cache. `cache_folder` is LLAMA_CACHE."""
    if not server.capabilities.has("--cache-list"):
        return []
    environment = dict(server.environment)
    if cache_folder:
        environment["LLAMA_CACHE"] = cache_folder
    output = process.run([*server.program, "--cache-list"], environment, ANSWER_LIMIT_S)
    return _CACHED_MODEL.findall(output.text)


def refused_flag(server: Server, words: Sequence[str]) -> str | None:
    """The flag whose value the server rejects, if any. A final --version exits after parsing."""
    key = "parsed", server.stamp, *words
    if storage.read_cache(*key):
        return None
    argv = [*server.program, *words, "--version"]
    refusal = _REFUSED_FLAG.search(process.run(argv, server.environment, ANSWER_LIMIT_S).text)
    if not refusal and not any(map(os.path.exists, words)):  # a file may be gone next time
        storage.write_cache("yes", *key)
    return refusal[1] if refusal else None


def refuses_key(server: Server, key: str) -> bool:
    """Whether the router rejects this key. Starts one, since --help omits preset-only keys."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        preset = Path(folder, "preset.ini")
        preset.write_text(f"[model]\n{key} = 0\n")
        argv = [*server.program, "--models-preset", str(preset)]
        argv += ["--host", "127.0.0.1", "--port", "0"]
        output = process.run(
            argv, server.environment, _START_LIMIT_S, lambda line: "listening" in line
        )
        return f"option '{key}' not recognized" in output.text
    return False  # the disk is full, so the router itself will tell
