"""Gathers the router's models from its three sources: the cache, a folder and a preset."""

import os
from collections.abc import Iterator
from pathlib import Path

from llamafit import storage
from llamafit.errors import InputError
from llamafit.launch.job import Job
from llamafit.llamacpp import router
from llamafit.llamacpp.presets import ALL_MODELS, Section, read_preset, shorten_tag
from llamafit.llamacpp.router import ListedModel, cached_models, refused_flag, refuses_key
from llamafit.llamacpp.secrets import takes_secret
from llamafit.llamacpp.settings import BY_FLAG, AnySetting, Settings
from llamafit.model import hub_files, library
from llamafit.model.files import SHARD, is_model_name, shard_names
from llamafit.multi.models import last_value
from llamafit.text import nearest


def list_models(job: Job) -> tuple[list[ListedModel], Section]:
    """The models, and the settings of [*] that llamafit only passes on."""
    folder, preset_path = (_path(job, key) for key in (Settings.models_dir, Settings.models_preset))
    preset = read_preset(preset_path) if preset_path else {}
    listed = router.listed_models(cached_names(job), folder, preset, job.build)
    listed = [_with_cached_files(job, model) for model in listed if not _is_later_shard(model)]
    for_all = router.other_settings(preset.get(ALL_MODELS, {}))
    try:
        check_settings(job, for_all)
    except InputError as error:
        raise InputError(f"[*] in {preset_path}: {error}") from None
    return listed, for_all


def _path(job: Job, setting: AnySetting) -> str | None:
    argument = last_value(job, setting)
    return os.path.expanduser(argument.value) if argument else None


def _is_later_shard(model: ListedModel) -> bool:
    """The router lists each loose shard as a model, and can load only the first."""
    words = model.settings.get(Settings.model)
    if not words or not SHARD.search(f"{model.name}.gguf"):
        return False
    first = shard_names(words[1])[0]
    return first != words[1] and os.path.exists(first)


def cached_names(job: Job) -> list[str]:
    """Builds differ in the cache that they read, so the build is asked where there is one."""
    if job.found.server:
        return cached_models(job.found.server, job.environment.get("LLAMA_CACHE"))
    cache = hub_files.cache_folder(job.environment)
    stored = library.find_models([cache]) if cache.is_dir() else []
    in_hub = [m for m in stored if m.source == "hub" and is_model_name(Path(m.path).name)]
    return [shorten_tag(model.name) for model in in_hub]


def _with_cached_files(job: Job, model: ListedModel) -> ListedModel:
    """A model that the cache lists is planned from the cache, with no question to the hub."""
    repo_flag, model_flag = Settings.hf_repo, Settings.model
    own_choice = any(model.settings.get(BY_FLAG[name]) for name in ("-m", "--hf-file"))
    if not model.in_cache or own_choice or model.settings[repo_flag][1:] != (model.name,):
        return model
    if job.settings.spec_type or Settings.spec_type in model.settings:
        return model  # with -hf, the type of a draft chooses one more file of the repository
    paths = next(_in_caches(job, model.name), None)
    if not paths:
        return model
    settings = model.settings | {repo_flag: (), model_flag: ("--model", paths[0])}
    if paths[1] and not settings.get(Settings.mmproj):
        settings[Settings.mmproj] = ("--mmproj", paths[1])
    return model._replace(settings=settings)


def _in_caches(job: Job, name: str) -> Iterator[tuple[str, str | None]]:
    """The model's path and its projector's."""
    repo, _, tag = name.partition(":")
    # Builds from before the hub's layout keep a manifest for each tag, and the files beside it.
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
    import platformdirs

    given = job.environment.get("LLAMA_CACHE")
    return Path(given or platformdirs.user_cache_dir("llama.cpp", appauthor=False, opinion=False))


def check_settings(job: Job, settings: Section) -> None:
    """A key that the build lacks would stop the whole router, and a bad value one child's load."""
    server = job.found.server
    for key in router.unknown_keys(settings, job.build):
        # A slip in the name of a secret must not get its value into the preset either.
        if takes_secret(f"--{key}") or (server and refuses_key(server, key)):
            meant = nearest(f"--{key.replace('_', '-')}", job.build.arities)
            hint = f" Did you mean {meant.lstrip('-')}?" if meant else ""
            raise InputError(f"this llama-server has no setting `{key}`.{hint}")
    words = []
    for key, value in router.other_settings(settings).items():
        name = next((name for name in (f"--{key}", f"-{key}") if name in job.build.arities), None)
        if name and job.build.arities[name] == 1:
            words += [name, value]
    if words and server and (name := refused_flag(server, words)):
        raise InputError(
            f"this llama-server refuses the value of `{name.lstrip('-')}`. See its --help."
        )
