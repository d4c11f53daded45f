"""Lists the router's models from the cache, --models-dir and the preset, and checks their keys."""

import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from llamafit import storage
from llamafit.launch.job import Job
from llamafit.launch.preset_checks import check_keys
from llamafit.launch.user_preset import UserPreset
from llamafit.llamacpp import router
from llamafit.llamacpp.arguments import given_path
from llamafit.llamacpp.presets import ALL_MODELS, Section, shorten_tag
from llamafit.llamacpp.router import ListedModel, cached_models
from llamafit.llamacpp.settings import Settings
from llamafit.model import hub_files, library
from llamafit.model.files import SHARD, is_model_name, name_stem, shard_names
from llamafit.multi.models import no_progress


def list_models(job: Job) -> tuple[list[ListedModel], ListedModel, UserPreset]:
    """Return the models, the settings of [*], and the preset that they come from."""
    folder, path = models_folder(job), given_path(job.arguments, Settings.models_preset)
    preset = UserPreset(path, job.build, job.found.server, job.environment)
    preset.require_valid()
    sections, cached = preset.sections, [] if job.serves_only_sections else cached_names(job)
    taken = {*cached, *(name for name, section in sections.items() if router.names_model(section))}
    nested = _nested_models(folder, taken) if folder and _can_list(folder) else {}
    listed = router.listed_models(cached, folder, sections, job.build, nested)
    listed = [_resolve_cached_files(job, model) for model in listed if not _is_later_shard(model)]
    for_all = router.settings_for_all(sections, job.build)
    check_keys(preset, ALL_MODELS, for_all.other_settings)
    return listed, for_all, preset


def models_folder(job: Job) -> str | None:
    return given_path(job.arguments, Settings.models_dir)


def _can_list(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.R_OK)


def _nested_models(folder: str, taken: set[str]) -> dict[str, Section]:
    """The models that lie too deep for the router, as LM Studio's PUBLISHER/REPOSITORY/FILE do."""

    def is_nested(model: library.StoredModel) -> bool:
        parts = Path(os.path.relpath(model.path, folder)).parts
        is_hidden = any(part.startswith(".") for part in parts)
        return model.source == "folder" and len(parts) > 2 and not is_hidden

    taken = taken | {name.replace(".gguf", "") for name in os.listdir(folder)}
    found = list(filter(is_nested, library.find_models([folder])))
    sections = {}
    for model in library.read_library(found, no_progress).models:
        long_name = name_stem(Path(os.path.relpath(model.path, folder)).as_posix())
        name = long_name if model.name in taken else model.name
        if name not in taken:
            sections[name] = {"model": model.path}
            if model.projector:
                sections[name]["mmproj"] = model.projector
    return sections


def _is_later_shard(model: ListedModel) -> bool:
    """True if this is a shard after the first. The router lists those too, but cannot load them."""
    words = model.settings.get(Settings.model)
    if not words or not SHARD.search(f"{model.name}.gguf"):
        return False
    first = shard_names(words[1])[0]
    return first != words[1] and os.path.exists(first)


def cached_names(job: Job) -> list[str]:
    """The models in llama.cpp's cache. Builds differ in their cache, so the build is asked."""
    if job.found.server:
        return cached_models(job.found.server, job.environment.get("LLAMA_CACHE"))
    cache = hub_files.cache_folder(job.environment)
    stored = library.find_models([cache]) if cache.is_dir() else []
    in_hub = [m for m in stored if m.source == "hub" and is_model_name(Path(m.path).name)]
    return [shorten_tag(model.name) for model in in_hub]


def _resolve_cached_files(job: Job, model: ListedModel) -> ListedModel:
    """Replaces a cached model's repository with its files, so that the hub is not contacted."""
    names_file = any(model.settings.get(setting) for setting in (Settings.model, Settings.hf_file))
    if not model.in_cache or names_file or model.settings[Settings.hf_repo][1:] != (model.name,):
        return model
    if job.settings.spec_type or Settings.spec_type in model.settings:
        return model  # with -hf, --spec-type selects one more file of the repository
    paths = next(_cached_paths(job, model.name), None)
    if not paths:
        return model
    settings = model.settings | {Settings.hf_repo: (), Settings.model: ("--model", paths[0])}
    if paths[1] and not settings.get(Settings.mmproj):
        settings[Settings.mmproj] = ("--mmproj", paths[1])
    return model._replace(settings=settings)


def _cached_paths(job: Job, name: str) -> Iterator[tuple[str, str | None]]:
    """Yields the paths of the model and its projector, for each cache that has the model."""
    repo, _, tag = name.partition(":")
    # Builds that predate the hub's cache layout keep a manifest per tag, with the files beside it.
    folder = _older_cache(job)
    owner_and_name = repo.replace("/", "=")
    manifest = storage.read_json(folder / f"manifest={owner_and_name}={tag or 'latest'}.json")

    def beside_manifest(role: str) -> str | None:
        match manifest.get(role) if isinstance(manifest, dict) else None:
            case {"rfilename": str(file)}:
                return str(folder / f"{repo}_{file}".replace("/", "_"))
        return None

    cached = hub_files.cached_files(repo, hub_files.cache_folder(job.environment))
    if choice := hub_files.choose(hub_files.HubModel(repo, tag, projector=True), cached):
        yield cached[choice.model], cached.get(choice.projector or "")
    if path := beside_manifest("ggufFile"):
        yield path, beside_manifest("mmprojFile")


def _older_cache(job: Job) -> Path:
    given = job.environment.get("LLAMA_CACHE")
    return Path(given or platformdirs.user_cache_dir("llama.cpp", appauthor=False, opinion=False))
