"""Lets a model be named as `llamafit list` shows it, such as `llama3.1:8b`."""

import contextlib
import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec

from llamafit import storage
from llamafit.errors import InputError
from llamafit.llamacpp.arguments import Argument, parse_flags
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.model import drafts, library
from llamafit.model.files import read_local
from llamafit.model.library import StoredModel
from llamafit.model.shape import read_model

_MAX_NAMES = 4096
_MAX_FOLDERS = 32
_PROJECTOR_SETTINGS = {Settings.mmproj, Settings.mmproj_url, Settings.mmproj_auto}
_DRAFT_SETTINGS = {Settings.model_draft, Settings.hf_repo_draft, Settings.spec_type}

T = TypeVar("T")


def resolve_model_name(
    arguments: Sequence[Argument], name: str, build: Capabilities, environment: Mapping[str, str]
) -> list[Argument]:
    """Replace a model's name in the arguments with its files. A path or a link is left as it is."""
    model = find(name, environment)
    if not model:
        if not looks_like_path(name):
            raise unknown_name_error(name, environment)
        return list(arguments)
    if model.problem:
        raise InputError(f"{name}: {model.problem}")
    given = {argument.setting for argument in arguments}
    own = flags_for(model, model.owns_companions, given, build)
    if Settings.alias not in given:
        own.append(("--alias", name))
    others = [argument for argument in arguments if argument.setting is not Settings.model]
    return [*parse_flags(own, build), *others]


def may_be_name(word: str) -> bool:
    return not (word.endswith(".gguf") or os.path.lexists(os.path.expanduser(word)))


def looks_like_path(word: str) -> bool:
    return "/" in word or "\\" in word


def find(name: str, environment: Mapping[str, str]) -> StoredModel | None:
    """Return the model that `list` shows under this name, or None."""
    path = _remembered().get(name, "")
    if os.path.isfile(path):
        return StoredModel(name, path)
    stores = [path] if os.path.isdir(path) else []
    stores += map(str, library.usual_folders(environment))
    for folders in (stores, _shown_folders()):
        stored = library.find_models(folders)
        for wanted in (name, f"{name}:latest"):  # Ollama's name for a model with no tag
            for model in stored:
                if model.name.casefold() == wanted.casefold():
                    return model
    return None


def unknown_name_error(
    name: str, environment: Mapping[str, str], sections: Iterable[str] = ()
) -> InputError:
    stored = library.find_models(library.usual_folders(environment))
    known = [*sections, *_remembered(), *(model.name for model in stored)]
    others = [other for other in known if other != name]
    containing = [other for other in others if name.casefold() in other.casefold()]
    nearest = difflib.get_close_matches(name, others, n=1) or containing
    meant = f" Did you mean {nearest[0]}?" if nearest else ""
    if os.path.isfile("models.ini"):
        meant += " For a section of this folder's models.ini, add --models-preset models.ini."
    return InputError(
        f"{name} is no file, and no name that `llamafit list` shows.{meant} "
        f"To find it on Hugging Face, run `{search_command(name)}`."
    )


def search_command(name: str) -> str:
    """Return the command that looks for a model of this name on the hub. It needs no quoting."""
    words = re.findall(r"[a-z0-9][a-z0-9.]*", name.lower().removesuffix(":latest"))
    return " ".join(["llamafit search", *words])


def flags_for(
    model: StoredModel,
    with_projector: bool,
    given: Collection[AnySetting | None],
    build: Capabilities,
) -> list[tuple[str, ...]]:
    """Return the flags that load the model, apart from files that the `given` settings choose."""
    found: list[tuple[str, ...]] = [("--model", model.path)]
    if model.projector and with_projector and _PROJECTOR_SETTINGS.isdisjoint(given):
        found.append(("--mmproj", model.projector))
    if model.source == "ollama":  # a name there includes its adapters and its draft
        if model.adapters:
            found.append(("--lora", ",".join(model.adapters)))
        if model.drafts and _DRAFT_SETTINGS.isdisjoint(given):
            found += _draft_flags(model.drafts[0], build)
    return found


def _draft_flags(path: str, build: Capabilities) -> list[tuple[str, ...]]:
    """Return no flag if the build cannot run this draft. The model answers the same without."""
    try:
        kind = drafts.kind_of(read_model(path, read_local(path).header))
    except InputError:
        return []
    if build.accepts("--spec-type", kind or drafts.SIMPLE):
        return [("-md", path), ("--spec-type", kind or drafts.SIMPLE)]
    return [] if kind else [("-md", path)]


def folders_to_list(environment: Mapping[str, str]) -> list[str]:
    """Return the usual folders, and those that `list` was given before."""
    return list(dict.fromkeys([*map(str, library.usual_folders(environment)), *_shown_folders()]))


def remember_folders(paths: Iterable[str]) -> None:
    new = [os.path.abspath(path) for path in paths if os.path.isdir(path)]
    earlier = _read_state("folders.json", list[str]) or []
    if (state := storage.folder("state")) and not set(new) <= set(earlier):
        kept = [folder for folder in earlier if folder not in new] + new
        storage.write_json(state / "folders.json", kept[-_MAX_FOLDERS:])


def _shown_folders() -> list[str]:
    """A folder that is missing stays in the file, since its disk may come back."""
    return list(filter(os.path.isdir, _read_state("folders.json", list[str]) or ()))


def remember(models: Iterable[StoredModel]) -> None:
    """Save the models' names and paths, so that a name is found without searching its folder."""
    paths = {m.name: os.path.abspath(m.path) for m in models if m.source == "folder"}
    paths |= {m.name: os.path.abspath(m.store) for m in models if m.store}
    earlier = _remembered()
    if (state := storage.folder("state")) and not paths.items() <= earlier.items():
        kept = [item for item in earlier.items() if item[0] not in paths] + list(paths.items())
        storage.write_json(state / "names.json", dict(kept[-_MAX_NAMES:]))


def _remembered() -> dict[str, str]:
    """The saved names, each with the model's file or the store that contains it."""
    return _read_state("names.json", dict[str, str]) or {}


def _read_state(name: str, kind: type[T]) -> T | None:
    with contextlib.suppress(ValueError):  # `list` rewrites a damaged file
        if state := storage.folder("state"):
            return msgspec.convert(storage.read_json(state / name), kind)
    return None
