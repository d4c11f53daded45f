"""Finds the draft files that the user did not name: beside the model, or in its repository."""

import contextlib
import json
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from llamafit import storage
from llamafit.errors import LlamafitError
from llamafit.launch.job import Job
from llamafit.llamacpp.settings import Settings
from llamafit.model.companions import kind_by_header, likely_companions
from llamafit.model.drafts import FILE_PREFIXES, MTP
from llamafit.model.files import read_local
from llamafit.model.hub_files import hub_settings
from llamafit.model.repository import Repository
from llamafit.model.shape import Model, read_model
from llamafit.model.sources import ModelFiles, wanted_model


class DraftFile(NamedTuple):
    model: Model
    path: str | None  # None: it is not downloaded
    in_repository: bool = False  # of -hf, where --spec-type alone selects it


def find_unused_drafts(job: Job, model: Model, may_connect: bool) -> list[DraftFile]:
    """With `may_connect`, the hub is asked for the header of a draft that is not downloaded."""
    if job.settings.hf_repo:
        found = drafts_in_repository(job, may_connect)
    else:
        found = list(_drafts_beside(job.settings.model or ""))
    return [draft for draft in found if _belongs_to(draft.model, model)]


def _belongs_to(draft: Model, model: Model) -> bool:
    """Gemma's assistant is narrower than its model, and an EAGLE draft may know fewer tokens."""
    if draft.traits.borrows_cache:
        return draft.vocabulary == model.vocabulary
    return draft.width == model.width and draft.vocabulary <= model.vocabulary


def _drafts_beside(model_path: str) -> Iterator[DraftFile]:
    for path in likely_companions(model_path):
        with contextlib.suppress(LlamafitError):  # an unrelated broken file must not fail this plan
            header = read_local(path).header
            if kind_by_header(header) == "draft":
                yield DraftFile(read_model(path, header), path)


def would_fetch_mtp_file(job: Job, files: ModelFiles) -> bool:
    """True if the command keeps -hf, and MTP would make the server load one more file with it."""
    if not job.settings.hf_repo or Settings.model in files.paths:
        return False
    return bool(_repository(job).known_drafts(wanted_model(job.settings), [MTP]))


def _repository(job: Job) -> Repository:
    return Repository(wanted_model(job.settings).repo, hub_settings(job.settings, job.environment))


def drafts_in_repository(job: Job, may_connect: bool) -> list[DraftFile]:
    repository, found = _repository(job), []
    for path in repository.known_drafts(wanted_model(job.settings), FILE_PREFIXES):
        with contextlib.suppress(LlamafitError):  # nor must a hub that does not answer
            if model := _read_draft(repository, path, may_connect):
                found.append(DraftFile(model, repository.cached.get(path), in_repository=True))
    return found


def _read_draft(repository: Repository, path: str, may_connect: bool) -> Model | None:
    """What the hub says is cached, so that a downloaded model starts without the network."""
    if local := repository.cached.get(path):
        return read_model(local, read_local(local).header)
    key = "draft", repository.name, path
    if text := storage.read_cache(*key):
        with contextlib.suppress(ValueError):
            return msgspec.convert(json.loads(text), Model)
    if not may_connect or repository.settings.offline:
        return None
    file = repository.open(path)
    model = read_model(file.name, file.header)
    storage.write_cache(json.dumps(msgspec.to_builtins(model)), *key)
    return model
