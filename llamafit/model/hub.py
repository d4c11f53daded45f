"""Lists, reads and downloads the files of a Hugging Face repository."""

import os
import shutil
from collections.abc import Sequence

from huggingface_hub import (
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.utils import build_hf_headers, disable_progress_bars

from llamafit.errors import DoesNotFitError, LlamafitError, UnreachableError
from llamafit.model.files import Download
from llamafit.model.hub_files import HubSettings
from llamafit.model.remote import TIMEOUT_S, RemoteFile, explained, same_origin, session
from llamafit.units import format_size

_MAX_PAGES = 200


def list_files(repo: str, hub: HubSettings) -> dict[str, int]:
    """The size of each GGUF. The hub client's own listing is avoided: it sleeps on a rate limit."""
    sizes: dict[str, int] = {}
    url = f"{hub.endpoint}/api/models/{repo}/tree/main?recursive=true"
    for _ in range(_MAX_PAGES):
        with explained(repo):
            headers = build_hf_headers(token=hub.token)
            reply = session().get(url, headers=headers, timeout=TIMEOUT_S)
            hf_raise_for_status(reply)
        try:
            for entry in reply.json():
                if entry["type"] == "file" and entry["path"].endswith(".gguf"):
                    sizes[entry["path"]] = int(entry["size"])
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UnreachableError(
                f"the answer for {repo} is not a hub's. Check HF_ENDPOINT and any proxy."
            ) from None
        url = reply.links.get("next", {}).get("url", "")
        if not same_origin(url, hub.endpoint):
            break
    return sizes


def open_file(repo: str, path: str, hub: HubSettings) -> RemoteFile:
    url = hf_hub_url(repo, path, endpoint=hub.endpoint)
    with explained(repo):
        headers = build_hf_headers(token=hub.token)
    return RemoteFile(url, f"{repo}/{path}", headers)


def check_disk(downloads: Sequence[Download], hub: HubSettings) -> None:
    cache = hub.cache
    existing = next(f for f in (cache, *cache.absolute().parents) if os.path.exists(f))
    needed, free = sum(d.size_bytes for d in downloads), shutil.disk_usage(existing).free
    if needed > free:
        raise DoesNotFitError(
            f"the download needs {format_size(needed)} of disk, and {cache} has "
            f"{format_size(free)} free. Make room, set HF_HUB_CACHE, or take a smaller quant."
        )


def download(downloads: Sequence[Download], hub: HubSettings, quiet: bool) -> None:
    cache = hub.cache
    if quiet:
        disable_progress_bars()
    for repo, path, _ in downloads:
        try:
            with explained(f"{repo}/{path}"):
                hf_hub_download(repo, path, cache_dir=cache, token=hub.token, endpoint=hub.endpoint)
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or "the transfer did not finish"
            raise LlamafitError(
                f"cannot download {repo}/{path} into {cache}: {cause}. "
                "Try again, or set HF_HUB_CACHE to another folder."
            ) from None
