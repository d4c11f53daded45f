"""Opens every file that the settings name: on disk, on the hub or at a URL."""

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.llamacpp.settings import AnySetting, FilePaths, Settings
from llamafit.model.drafts import FILE_PREFIXES
from llamafit.model.files import (
    Download,
    File,
    LocalFile,
    add_parts,
    locate,
    read_local,
    read_parts,
    read_present_parts,
)
from llamafit.model.header import Source, read_header
from llamafit.model.hub_files import HubModel, hub_settings, read_hub_model
from llamafit.model.repository import Repository
from llamafit.text import without_credentials


class _ShippedDraft(File):
    """A draft file that -hf fetches automatically, without a flag that names it."""


class ModelFiles(NamedTuple):
    model: File
    projector: File | None = None
    draft: File | None = None
    adapters: tuple[File, ...] = ()

    def _by_setting(self) -> dict[AnySetting, File]:
        files = {
            Settings.model: self.model,
            Settings.mmproj: self.projector,
            Settings.model_draft: self.draft,
        }
        return {setting: file for setting, file in files.items() if file}

    @property
    def missing(self) -> list[Download]:
        return [part for file in self._by_setting().values() for part in file.missing]

    @property
    def paths(self) -> FilePaths:
        """The local files to pass to the server.

        The model is omitted if its projector or draft is not downloaded yet, because the server
        fetches those only with -hf.
        """
        paths = {setting: file.path for setting, file in self._by_setting().items() if file.path}
        lacks_draft = isinstance(self.draft, _ShippedDraft) and self.draft.missing
        if lacks_draft or (self.projector and self.projector.missing):
            paths.pop(Settings.model, None)
        return paths


def wanted_model(settings: Settings) -> HubModel:
    """The model that -hf selects. With -hf, llama-server treats -m as a file in the repository."""
    automatic = settings.mmproj_auto and not (settings.mmproj or settings.mmproj_url)
    return read_hub_model(settings.hf_repo or "", settings.hf_file or settings.model, automatic)


def open_files(settings: Settings, environment: Mapping[str, str]) -> ModelFiles:
    if settings.hf_repo:
        wanted = wanted_model(settings)
        repository = Repository(wanted.repo, hub_settings(settings, environment))
        model, projector = repository.choose(wanted)
        files = ModelFiles(
            repository.open(model),
            repository.open(projector) if projector else None,
            shipped_draft(repository, wanted, settings),
        )
    elif settings.shards and not settings.model_url:
        files = ModelFiles(read_present_parts(locate(settings.model or "")))
    else:
        files = ModelFiles(_open(settings.model, settings.model_url, settings, environment))
    return open_addons(files, settings, environment)


def shipped_draft(repository: Repository, wanted: HubModel, settings: Settings) -> File | None:
    """The draft file that --spec-type makes the server fetch from the model's own repository."""
    if settings.has_draft_file or not FILE_PREFIXES.keys() & set(settings.spec_type):
        return None
    path = repository.choose_draft(wanted, settings.spec_type)
    return _ShippedDraft(*repository.open(path)) if path else None


def open_addons(
    files: ModelFiles, settings: Settings, environment: Mapping[str, str]
) -> ModelFiles:
    if settings.shards:
        files = files._replace(model=add_parts(files.model, split_paths(settings.shards)))
    if settings.mmproj_auto and (settings.mmproj or settings.mmproj_url):
        files = files._replace(
            projector=_open(settings.mmproj, settings.mmproj_url, settings, environment)
        )
    if settings.hf_repo_draft:
        wanted = read_hub_model(settings.hf_repo_draft, settings.model_draft)
        repository = Repository(wanted.repo, hub_settings(settings, environment))
        # Prefer a draft file to a standalone model. Without --spec-type, accept any kind of draft.
        kinds = set(settings.spec_type) - {"none"} or set(FILE_PREFIXES)
        shipped = None if wanted.file else repository.choose_draft(wanted, kinds)
        files = files._replace(draft=repository.open(shipped or repository.choose(wanted).model))
    elif settings.model_draft:
        files = files._replace(draft=_open(settings.model_draft, None, settings, environment))
    for path in split_paths(settings.control_vector):
        read_header(LocalFile(path))
    loras = split_paths(settings.lora)
    return files._replace(adapters=tuple(File(p, read_header(LocalFile(p)), p) for p in loras))


def split_paths(lists: tuple[str, ...]) -> list[str]:
    """Splits comma-separated paths, except where the comma is part of an existing file's name."""
    return [
        path for text in lists for path in ([text] if os.path.exists(text) else text.split(","))
    ]


def _open(
    path: str | None, url: str | None, settings: Settings, environment: Mapping[str, str]
) -> File:
    """Opens a path or a URL.

    If both are given, the path is where the server stores the download.
    """
    if not url or (path and os.path.isfile(path)):
        return read_local(locate(path or ""))
    name = without_credentials(url)
    if not url.startswith(("https://", "http://")):
        raise InputError(f"{name} is not a URL. Give one that starts with https://.")
    if hub_settings(settings, environment).offline:
        raise InputError(f"offline, so {name} cannot be read. Name a local file instead.")
    from llamafit.model.remote import RemoteFile

    with contextlib.ExitStack() as stack:

        def open_part(part: str) -> Source:
            remote = RemoteFile(part, without_credentials(part), {})
            return stack.enter_context(contextlib.closing(remote))

        return File(name, read_parts(url, open_part), None)
