"""Finds the models on this machine: in folders, the hub's cache, LM Studio and Ollama."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from llamafit import storage
from llamafit.errors import InputError
from llamafit.model import companions, hub_files, ollama
from llamafit.model.companions import Kind
from llamafit.model.files import File, name_stem, read_local, shard_names
from llamafit.text import to_os_text

_HUB_PREFIX = "models--"


@dataclass(frozen=True)
class StoredModel:
    name: str
    path: str  # of the first shard
    source: Literal["folder", "hub", "ollama", "preset"] = "folder"
    projector: str | None = None
    drafts: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    file: File | None = None  # None if there is a problem
    problem: str | None = None
    store: str | None = None  # the hub repository or Ollama store that its name comes from

    @property
    def owns_companions(self) -> bool:
        """Whether its name also selects its projector, as on the hub and in Ollama."""
        return self.source != "folder"


class Library(NamedTuple):
    models: list[StoredModel]
    strays: list[str]  # projectors, adapters and drafts with no matching model nearby


def usual_folders(environment: Mapping[str, str]) -> list[Path]:
    home = Path(os.path.expanduser("~"))
    folders = [
        hub_files.cache_folder(environment),
        *_lm_studio_folders(home),
        *ollama.usual_stores(environment, home),
    ]
    return [folder for folder in folders if os.path.isdir(folder)]


def _lm_studio_folders(home: Path) -> Iterator[Path]:
    homes = [home / ".lmstudio", home / ".cache/lm-studio"]
    with contextlib.suppress(OSError, ValueError):
        if moved := os.fsdecode((home / ".lmstudio-home-pointer").read_bytes()).strip().strip('"'):
            homes.insert(0, Path(moved))
    for folder in homes:
        match storage.read_json(folder / "settings.json"):
            case {"downloadsFolder": str(chosen)} if chosen:
                yield Path(to_os_text(chosen))
        yield folder / "models"


def find_models(
    paths: Iterable[str | Path], on_folder: Callable[[str], None] = lambda folder: None
) -> list[StoredModel]:
    """Every GGUF under these paths, sorted by name. Reads no headers, so includes companions."""
    found: dict[tuple[str, str], StoredModel] = {}
    visited: set[str] = set()
    for path in map(Path, paths):
        if not os.path.lexists(path):
            raise InputError(f"{path} does not exist. Name a folder of models, or a .gguf file.")
        models = _walk(path, visited, on_folder) if os.path.isdir(path) else [_from_file(str(path))]
        for model in models:
            found.setdefault((model.name, os.path.abspath(model.path)), model)
    return _make_names_unique(list(found.values()))


def _walk(root: Path, visited: set[str], on_folder: Callable[[str], None]) -> Iterator[StoredModel]:
    unreadable: list[OSError] = []
    for folder, subfolders, names in os.walk(root, onerror=unreadable.append, followlinks=True):
        real = os.path.realpath(folder)
        below, subfolders[:] = sorted(subfolders), []
        if real in visited:
            continue
        visited.add(real)
        on_folder(folder)
        if os.path.basename(folder).startswith(_HUB_PREFIX) and "snapshots" in below:
            yield from _in_repository(Path(folder))
            continue
        if ollama.is_store(Path(folder)):
            yield from _in_ollama_store(Path(folder))
            below = [name for name in below if name not in (*ollama.MANIFEST_FOLDERS, "blobs")]
        subfolders[:] = below
        for name in sorted(names):
            if name.endswith(".gguf") and not name.startswith("._"):  # macOS's resource forks
                yield _from_file(os.path.join(folder, name))
    for error in unreadable:
        problem = f"cannot read this folder: {error.strerror}."
        yield StoredModel(str(error.filename), str(error.filename), problem=problem)


def _from_file(path: str) -> StoredModel:
    first = shard_names(path)[0]
    return StoredModel(_stem(os.path.basename(first)), first)


def _stem(path: str) -> str:
    return name_stem(path) or path


def _in_repository(root: Path) -> Iterator[StoredModel]:
    repo = root.name.removeprefix(_HUB_PREFIX).replace("--", "/")
    cached = hub_files.cached_files(repo, root.parent)
    for name, path in cached.items():
        projector = cached.get(hub_files.projector_for(name, cached) or "")
        listed = f"{repo}:{hub_files.tag_of(name)}"
        yield StoredModel(listed, shard_names(path)[0], "hub", projector, store=str(root))


def _in_ollama_store(folder: Path) -> Iterator[StoredModel]:
    for model in ollama.stored_models(folder):
        yield StoredModel(
            model.name,
            model.path,
            "ollama",
            projector=next(iter(model.projectors), None),
            drafts=model.drafts,
            adapters=model.adapters,
            problem=model.problem,
            store=str(folder),
        )


def _make_names_unique(models: list[StoredModel]) -> list[StoredModel]:
    """Makes duplicate names unique, by using more and more of each model's path."""
    for depth in range(1, max((len(Path(m.path).absolute().parts) for m in models), default=0) + 1):
        counts = Counter(model.name for model in models if _is_named_like_a_model(model))
        if max(counts.values(), default=1) == 1:
            break
        models = [
            _rename_by_path(model, depth) if counts[model.name] > 1 else model for model in models
        ]
    return sorted(models, key=lambda model: (model.name.casefold(), model.name))


def _is_named_like_a_model(model: StoredModel) -> bool:
    return companions.kind_by_name(model.path) == "model"


def _rename_by_path(model: StoredModel, depth: int) -> StoredModel:
    parts = Path(model.path).absolute().parts
    tail = Path(*parts[-depth:]).as_posix()
    if depth >= len(parts):  # only a file and shards with the same stem can still collide
        return replace(model, name=tail)
    if model.source == "hub":
        return replace(model, name=f"{model.name.partition(':')[0]}:{_stem(tail)}")
    return replace(model, name=_stem(tail))


def read_library(
    found: Sequence[StoredModel], on_progress: Callable[[str, float], None]
) -> Library:
    """Reads each header, and attaches each companion file to its model."""
    models: list[StoredModel] = []
    others: list[tuple[Kind, StoredModel]] = []
    for index, stored in enumerate(found):
        on_progress(f"Reading {stored.name}", index / len(found))
        stored = load_header(stored)
        kind = companions.kind_by_header(stored.file.header) if stored.file else "model"
        if kind == "model":
            models.append(stored)
        elif kind != "other":
            others.append((kind, stored))
    return _attach_companions(models, others)


def load_header(model: StoredModel) -> StoredModel:
    if model.problem:
        return model
    try:
        file = read_local(model.path)
        if ollama.is_blob(model.path):
            ollama.check_loadable(model.name, file.header)
    except InputError as error:
        return replace(model, problem=str(error))
    return replace(model, file=file)


def _attach_companions(
    models: list[StoredModel], others: list[tuple[Kind, StoredModel]]
) -> Library:
    beside: dict[str, list[str]] = {}  # by folder
    below: dict[str, list[str]] = {}  # by parent folder: large quants often have a subfolder
    for model in models:
        if model.source != "ollama" and _is_named_like_a_model(model):
            folder = os.path.dirname(model.path)
            beside.setdefault(folder, []).append(model.path)
            below.setdefault(os.path.dirname(folder), []).append(model.path)

    owned: dict[tuple[str, Kind], list[str]] = {}
    strays = []
    for kind, other in others:
        folder = os.path.dirname(other.path)
        near = beside.get(folder, []) + below.get(folder, [])
        owners = companions.owners(other.path, near or beside.get(os.path.dirname(folder), []))
        for owner in owners:
            owned.setdefault((owner, kind), []).append(other.path)
        if not owners and not (kind == "projector" and other.source == "hub"):
            strays.append(other.path)

    def attach(model: StoredModel) -> StoredModel:
        projectors = owned.get((model.path, "projector"), ())
        return replace(
            model,
            projector=model.projector or companions.best_projector(projectors),
            drafts=model.drafts or tuple(owned.get((model.path, "draft"), ())),
            adapters=model.adapters or tuple(owned.get((model.path, "adapter"), ())),
        )

    return Library([attach(model) for model in models], strays)
