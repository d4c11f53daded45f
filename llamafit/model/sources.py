"""Opens every file that a request names: on disk, on the hub or behind a URL."""

import contextlib
import os
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.model.files import Download, File, LocalFile, locate, read_local, read_parts
from llamafit.model.header import Source, read_header
from llamafit.model.hub_files import Wanted, endpoint, read_wanted
from llamafit.model.repository import Repository, is_offline
from llamafit.request import Request
from llamafit.text import without_credentials


class Files(NamedTuple):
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
        """The local files by role. The server downloads a hub's projector only with its model."""
        paths = {role: file.path for role, file in self._by_role().items() if file.path}
        if self.projector and self.projector.missing:
            paths.pop("model", None)
        return paths


def wanted_model(request: Request) -> Wanted:
    """Beside -hf, llama-server takes -m as the name of a file in the repository."""
    automatic = request.projector_auto and not (request.projector or request.projector_url)
    return read_wanted(request.hf_repo or "", request.hf_file or request.model, automatic)


def open_files(request: Request) -> Files:
    if not request.hf_repo:
        return with_addons(Files(_open(request.model, request.model_url, request)), request)
    wanted = wanted_model(request)
    repository = Repository(wanted.repo, request)
    model, projector = repository.choose(wanted)
    files = Files(repository.open(model), repository.open(projector) if projector else None)
    return with_addons(files, request)


def with_addons(files: Files, request: Request) -> Files:
    if request.projector_auto and (request.projector or request.projector_url):
        files = files._replace(projector=_open(request.projector, request.projector_url, request))
    if request.draft_repo:
        wanted = read_wanted(request.draft_repo, request.draft)
        repository = Repository(wanted.repo, request)
        files = files._replace(draft=repository.open(repository.choose(wanted).model))
    elif request.draft:
        files = files._replace(draft=_open(request.draft, None, request))
    for path in _split(request.control_vectors):
        read_header(LocalFile(path))
    adapters = (File(path, read_header(LocalFile(path)), path) for path in _split(request.adapters))
    return files._replace(adapters=tuple(adapters))


def _split(lists: tuple[str, ...]) -> list[str]:
    """A comma separates files, unless it is part of one's name."""
    return [
        path for text in lists for path in ([text] if os.path.exists(text) else text.split(","))
    ]


def _open(path: str | None, url: str | None, request: Request) -> File:
    """Beside a URL, the path is where the server keeps its download."""
    if not url or (path and os.path.isfile(path)):
        return read_local(locate(path or ""))
    name = without_credentials(url)
    if not url.startswith(("https://", "http://")):
        raise InputError(f"{name} is not a URL. Give one that starts with https://.")
    endpoint()  # a malformed one would break the import of the client
    if is_offline(request):
        raise InputError(f"offline, so {name} cannot be read. Name a local file instead.")
    from llamafit.model.remote import RemoteFile

    with contextlib.ExitStack() as stack:

        def open_part(part: str) -> Source:
            remote = RemoteFile(part, without_credentials(part), {})
            return stack.enter_context(contextlib.closing(remote))

        return File(name, read_parts(url, open_part), None)
