"""Downloads files into the hub's cache, and resumes where an earlier download stopped.

The hub's client never resumes. So the bytes go to blobs/HASH.downloadInProgress, as they do in
llama-server's common/download.cpp, and either program can finish what the other began.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
from huggingface_hub import get_hf_file_metadata, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers, tqdm

from llamafit.errors import DoesNotFitError, LlamafitError, UnreachableError
from llamafit.model.files import Download, shard_names
from llamafit.model.hub import NOT_A_HUB
from llamafit.model.hub_files import HubSettings, repository_folder
from llamafit.model.remote import TIMEOUT_S, explained, session
from llamafit.text import printable, to_os_text
from llamafit.units import GIB, format_size

_RANGE_BYTES = 4 * GIB  # the hub's storage refuses one request for over 50 GB
_TRIES = 4  # in a row that bring no byte
_PAUSE_S = 1
_HASH = re.compile(r"[\w-]{1,128}", re.ASCII)  # of any kind that can be a file's name
_SHA256 = re.compile(r"[0-9a-f]{64}")

# Where no logging is set up, as on the command line, a warning is one plain line on stderr.
log = logging.getLogger("llamafit")


class _HubFile(NamedTuple):
    """One version of a file on the hub, and its places in the cache."""

    name: str
    url: str
    size_bytes: int
    commit: str
    blob: Path  # named after the file's hash
    link: Path  # in the snapshot of the commit

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(".downloadInProgress")

    @property
    def received_bytes(self) -> int:
        if self.blob.exists() or self.link.exists():
            return self.size_bytes
        return self.partial.stat().st_size if self.partial.exists() else 0


def download(downloads: Sequence[Download], hub: HubSettings, quiet: bool) -> None:
    """Fetch these files. Raise DoesNotFitError before the first byte if the disk is too small."""
    # All shards have to be in one snapshot, even if the repository has changed since the first.
    wanted = dict.fromkeys((d.repo, part) for d in downloads for part in shard_names(d.path))
    files = [_look_up(repo, path, hub) for repo, path in wanted]
    try:
        _check_disk(files, hub.cache)
        for file in files:
            with _locked(file, hub.cache):
                _complete(file, hub, quiet)
    except OSError as error:
        raise LlamafitError(
            f"cannot download into {hub.cache}: {error.strerror or error}. "
            "Try again, or set HF_HUB_CACHE to another folder."
        ) from None


def _look_up(repo: str, path: str, hub: HubSettings) -> _HubFile:
    name, url = f"{repo}/{path}", hf_hub_url(repo, path, endpoint=hub.endpoint)
    with explained(name):
        session()  # checks the proxy and the port for the client, which the next call uses
        found = get_hf_file_metadata(url, hub.token, TIMEOUT_S, endpoint=hub.endpoint)
    commit, file_hash = found.commit_hash or "", found.etag or ""
    if not (_HASH.fullmatch(commit) and _HASH.fullmatch(file_hash) and found.size):
        raise UnreachableError(f"the answer for {name} {NOT_A_HUB}")
    folder = repository_folder(repo, hub.cache)
    return _HubFile(
        name,
        hf_hub_url(repo, path, revision=commit, endpoint=hub.endpoint),
        found.size,
        commit,
        blob=folder / "blobs" / file_hash,
        link=folder / "snapshots" / commit / to_os_text(path),
    )


def _check_disk(files: Sequence[_HubFile], cache: Path) -> None:
    existing = next(f for f in (cache, *cache.absolute().parents) if os.path.exists(f))
    needed_bytes = sum(file.size_bytes - file.received_bytes for file in files)
    free_bytes = shutil.disk_usage(existing).free
    if needed_bytes > free_bytes:
        raise DoesNotFitError(
            f"the download needs {format_size(needed_bytes)} of disk, and {cache} has "
            f"{format_size(free_bytes)} free. Make room, set HF_HUB_CACHE, or take a smaller quant."
        )


@contextlib.contextmanager
def _locked(file: _HubFile, cache: Path) -> Iterator[None]:
    """Hold the lock that the hub's client takes for this file."""
    path = cache / ".locks" / file.blob.parent.parent.name / f"{file.blob.name}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        log.warning("Waiting for another program that is downloading %s.", printable(file.name))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _complete(file: _HubFile, hub: HubSettings, quiet: bool) -> None:
    if not (file.blob.exists() or file.link.exists()):
        file.blob.parent.mkdir(parents=True, exist_ok=True)
        for leftover in file.blob.parent.glob(f"{file.blob.name}.*.incomplete"):
            leftover.unlink()  # from the hub's client, when it was killed
        if not _Transfer(file, hub, quiet).run():
            file.partial.unlink()
            if not quiet:
                log.warning("Its bytes do not match its hash, so it is fetched from the start.")
            if not _Transfer(file, hub, quiet).run():
                file.partial.unlink()
                raise UnreachableError(f"{file.name} arrived damaged twice. Check any proxy.")
        file.partial.replace(file.blob)
    if not file.link.exists():
        file.link.parent.mkdir(parents=True, exist_ok=True)
        file.link.unlink(missing_ok=True)  # its blob was deleted
        try:
            file.link.symlink_to(os.path.relpath(file.blob, file.link.parent))
        except OSError:  # Windows allows links only in Developer Mode
            file.blob.replace(file.link)
    refs = file.blob.parent.parent / "refs"
    refs.mkdir(exist_ok=True)
    (refs / "main").write_text(file.commit)


class _Transfer:
    """Fills one partial file, and hashes it on the way."""

    def __init__(self, file: _HubFile, hub: HubSettings, quiet: bool) -> None:
        self.file, self.hub, self.quiet = file, hub, quiet
        self.digest = hashlib.sha256()
        self.is_joined = False  # from several replies

    def run(self) -> bool:
        """Return False if the file is damaged, as by a power cut between two of its parts."""
        file, received_bytes = self.file, self.file.received_bytes
        if not self.quiet:
            resumed = f", from {format_size(received_bytes)} on" if received_bytes else ""
            size = format_size(file.size_bytes)
            log.warning("Downloading %s (%s)%s.", printable(file.name), size, resumed)
        if received_bytes:
            with file.partial.open("rb") as partial:
                self.digest, self.is_joined = hashlib.file_digest(partial, "sha256"), True
        bar = tqdm(  # type: ignore[no-untyped-call]
            total=file.size_bytes,
            initial=received_bytes,
            disable=self.quiet or None,  # None: unless stderr is a terminal
            unit="B",
            unit_scale=True,
            unit_divisor=1024,
        )
        with bar:
            self._receive_all(bar)
        if file.received_bytes != file.size_bytes:
            return False
        # One whole reply is taken as llama-server takes it, since a mirror may hash otherwise.
        is_checked = self.is_joined and _SHA256.fullmatch(file.blob.name)
        return not is_checked or self.digest.hexdigest() == file.blob.name

    def _receive_all(self, bar: tqdm) -> None:
        """A connection that fails is opened again, as long as new bytes arrive."""
        file, most_bytes, failures = self.file, self.file.received_bytes, 0
        while file.received_bytes < file.size_bytes:
            error = UnreachableError(f"no bytes came for {file.name}. Try again.")
            try:
                with explained(file.name):
                    self._receive_range(bar)
            except UnreachableError as failure:
                error = failure
            if file.received_bytes > most_bytes:
                most_bytes, failures = file.received_bytes, 0
                continue
            failures += 1
            if failures == _TRIES:
                raise UnreachableError(f"{error} The download will go on where it stopped.")
            time.sleep(_PAUSE_S * failures)

    def _receive_range(self, bar: tqdm) -> None:
        """Append the next range. The hub is asked for each, since it signs a link for one range."""
        file, start = self.file, self.file.received_bytes
        last = min(start + _RANGE_BYTES, file.size_bytes) - 1
        headers = build_hf_headers(token=self.hub.token)  # httpx keeps it from another host
        headers |= {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
        with session().stream("GET", file.url, headers=headers, timeout=TIMEOUT_S) as reply:
            hf_raise_for_status(reply)
            if reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                mode, self.is_joined = "ab", start > 0
            elif reply.headers.get("Content-Length") == str(file.size_bytes):  # it has no ranges
                mode, self.is_joined, self.digest = "wb", False, hashlib.sha256()
                bar.update(-start)
            else:  # such as the page of a proxy that wants a password
                raise UnreachableError(f"the answer for {file.name} {NOT_A_HUB}")
            with file.partial.open(mode) as partial:
                for piece in reply.iter_bytes():
                    partial.write(piece)
                    self.digest.update(piece)
                    bar.update(len(piece))
