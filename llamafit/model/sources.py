"""Opens every file that a request names: on disk, on the hub or behind a URL."""

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.llamacpp.request import DraftRequest, HubRequest, Request
from llamafit.model.drafts import FILE_PREFIXES
from llamafit.model.files import Download, File, LocalFile, locate, read_local, read_parts
from llamafit.model.header import Source, read_header
from llamafit.model.hub_files import HubModel, hub_settings, read_hub_model
from llamafit.model.repository import Repository
from llamafit.text import without_credentials


class _ShippedDraft(File):
    """A draft file that came with -hf, and that no flag names."""


class ModelFiles(NamedTuple):
    model: File
    projector: File | None = None
    draft: File | None = None
    adapters: tuple[File, ...] = ()

    def _by_role(self) -> dict[str, File]:
        roles = {"model": self.model, "projector": self.projector, "draft": self.draft}
        return {role: file for role, file in roles.items() if file}

    @property
    def missing(self) -> list[Download]:
        return [part for file in self._by_role().values() for part in file.missing]

    @property
    def paths(self) -> dict[str, str]:
        """The local files by role. The server fetches what comes with a hub's model only by -hf."""
        paths = {role: file.path for role, file in self._by_role().items() if file.path}
        lacks_draft = isinstance(self.draft, _ShippedDraft) and self.draft.missing
        if lacks_draft or (self.projector and self.projector.missing):
            paths.pop("model", None)
        return paths


def wanted_model(request: Request) -> HubModel:
    """Beside -hf, llama-server takes -m as the name of a file in the repository."""
    model, projector = request.model, request.projector
    automatic = projector.automatic and not (projector.path or projector.url)
    return read_hub_model(model.repo or "", model.repo_file or model.path, automatic)


def open_files(request: Request, environment: Mapping[str, str]) -> ModelFiles:
    if request.model.repo:
        wanted = wanted_model(request)
        repository = Repository(wanted.repo, hub_settings(request.hub, environment))
        model, projector = repository.choose(wanted)
        files = ModelFiles(
            repository.open(model),
            repository.open(projector) if projector else None,
            shipped_draft(repository, wanted, request.draft),
        )
    else:
        files = ModelFiles(_open(request.model.path, request.model.url, request.hub, environment))
    return open_addons(files, request, environment)


def shipped_draft(repository: Repository, wanted: HubModel, asked: DraftRequest) -> File | None:
    """The draft file that --spec-type makes the server fetch from the model's own repository."""
    if asked.has_file or not FILE_PREFIXES.keys() & set(asked.kinds):
        return None
    path = repository.choose_draft(wanted, asked.kinds)
    return _ShippedDraft(*repository.open(path)) if path else None


def open_addons(files: ModelFiles, request: Request, environment: Mapping[str, str]) -> ModelFiles:
    projector, draft, hub = request.projector, request.draft, request.hub
    if projector.automatic and (projector.path or projector.url):
        files = files._replace(projector=_open(projector.path, projector.url, hub, environment))
    if draft.repo:
        wanted = read_hub_model(draft.repo, draft.path)
        repository = Repository(wanted.repo, hub_settings(hub, environment))
        # A draft file comes before a whole model; with no --spec-type, one of any kind does.
        kinds = set(draft.kinds) - {"none"} or set(FILE_PREFIXES)
        shipped = None if wanted.file else repository.choose_draft(wanted, kinds)
        files = files._replace(draft=repository.open(shipped or repository.choose(wanted).model))
    elif draft.path:
        files = files._replace(draft=_open(draft.path, None, hub, environment))
    for path in _split(request.adapters.control_vectors):
        read_header(LocalFile(path))
    loras = _split(request.adapters.loras)
    return files._replace(adapters=tuple(File(p, read_header(LocalFile(p)), p) for p in loras))


def _split(lists: tuple[str, ...]) -> list[str]:
    """A comma separates files, unless it is part of one's name."""
    return [
        path for text in lists for path in ([text] if os.path.exists(text) else text.split(","))
    ]


def _open(
    path: str | None, url: str | None, hub: HubRequest, environment: Mapping[str, str]
) -> File:
    """Beside a URL, the path is where the server keeps its download."""
    if not url or (path and os.path.isfile(path)):
        return read_local(locate(path or ""))
    name = without_credentials(url)
    if not url.startswith(("https://", "http://")):
        raise InputError(f"{name} is not a URL. Give one that starts with https://.")
    if hub_settings(hub, environment).offline:
        raise InputError(f"offline, so {name} cannot be read. Name a local file instead.")
    from llamafit.model.remote import RemoteFile

    with contextlib.ExitStack() as stack:

        def open_part(part: str) -> Source:
            remote = RemoteFile(part, without_credentials(part), {})
            return stack.enter_context(contextlib.closing(remote))

        return File(name, read_parts(url, open_part), None)
