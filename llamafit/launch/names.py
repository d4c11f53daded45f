"""Lets a model be named as `llamafit list` shows it, such as `llama3.1:8b`."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from llamafit import storage
from llamafit.errors import InputError
from llamafit.llamacpp.arguments import Argument, parse_flags
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import Settings
from llamafit.model import library
from llamafit.model.library import StoredModel

_MAX_NAMES = 4096


def resolve_model_name(
    arguments: Sequence[Argument], name: str, build: Capabilities, environment: Mapping[str, str]
) -> list[Argument]:
    """Replaces a model's name in the arguments with its files. An unknown name is left as it is."""
    model = find(name, environment)
    if not model:
        return list(arguments)
    if model.problem:
        raise InputError(f"{name}: {model.problem}")
    given = {argument.setting for argument in arguments}
    chose_projector = given & {Settings.mmproj, Settings.mmproj_url, Settings.mmproj_auto}
    own = flags_for(model, model.owns_companions and not chose_projector)
    if Settings.alias not in given:
        own.append(("--alias", name))
    others = [argument for argument in arguments if argument.setting is not Settings.model]
    return [*parse_flags(own, build), *others]


def find(name: str, environment: Mapping[str, str]) -> StoredModel | None:
    """The model with this name, or None. Raises InputError if the name looks like a typo."""
    remembered = _remembered()
    path = remembered.get(name, "")
    if os.path.isfile(path):
        return StoredModel(name, path)
    folders = [path] if os.path.isdir(path) else []
    stored = library.find_models([*folders, *library.usual_folders(environment)])
    for wanted in (name, f"{name}:latest"):  # Ollama's name for a model with no tag
        for model in stored:
            if model.name.casefold() == wanted.casefold():
                return model
    nearest = difflib.get_close_matches(name, [*remembered, *(m.name for m in stored)], n=1)
    if nearest and nearest[0] != name and "/" not in name:
        raise InputError(
            f"{name} is no file, and no name that `llamafit list` shows. Did you mean {nearest[0]}?"
        )
    return None


def search_command(name: str) -> str:
    """Return the command that looks for a model of this name on the hub. It needs no quoting."""
    words = re.findall(r"[a-z0-9][a-z0-9.]*", name.lower().removesuffix(":latest"))
    return " ".join(["llamafit search", *words])


def flags_for(model: StoredModel, with_projector: bool) -> list[tuple[str, ...]]:
    found: list[tuple[str, ...]] = [("--model", model.path)]
    if model.projector and with_projector:
        found.append(("--mmproj", model.projector))
    if model.source == "ollama" and model.adapters:  # an Ollama name includes its adapters
        found.append(("--lora", ",".join(model.adapters)))
    return found


def remember(models: Iterable[StoredModel]) -> None:
    """Saves the models' names and paths, since a folder given to `list` is not searched again."""
    paths = {m.name: os.path.abspath(m.path) for m in models if m.source == "folder"}
    paths |= {m.name: os.path.abspath(m.store) for m in models if m.store}
    earlier = _remembered()
    if (state := storage.folder("state")) and not paths.items() <= earlier.items():
        kept = [item for item in earlier.items() if item[0] not in paths] + list(paths.items())
        storage.write_json(state / "names.json", dict(kept[-_MAX_NAMES:]))


def _remembered() -> dict[str, str]:
    """The saved names, each with the model's file or the store that contains it."""
    with contextlib.suppress(ValueError):  # `list` rewrites a damaged file
        if state := storage.folder("state"):
            return msgspec.convert(storage.read_json(state / "names.json"), dict[str, str])
    return {}
