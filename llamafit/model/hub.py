"""Searches the Hugging Face hub, and lists and opens the files of a repository.

The requests are those of the client's `list_models` and `list_repo_tree`, and go through its
session. Those two functions are avoided: they have no timeout, and sleep through a rate limit.
"""

from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import msgspec
from huggingface_hub import hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers, httpx

from llamafit.errors import UnreachableError
from llamafit.model.hub_files import HubSettings, is_repository_name
from llamafit.model.remote import TIMEOUT_S, RemoteFile, explained, same_origin, session

NOT_A_HUB = "is not a hub's. Check HF_ENDPOINT and any proxy."

_MAX_PAGES = 200
_SEARCH_LIMIT = 100
# GGUF holds these kinds of model too, but llama-server runs none of them.
_OTHER_TASKS = ("-to-image", "-to-video", "-to-3d", "-to-audio", "-to-speech")


class _SearchEntry(msgspec.Struct):
    id: str
    downloads: int | None = None
    pipeline_tag: str | None = None


class FoundRepository(NamedTuple):
    name: str
    downloads: int  # in the last 30 days


def search(words: list[str], hub: HubSettings) -> list[FoundRepository]:
    """Return the GGUF repositories whose names have all the words, the most downloaded first.

    With no words they are the trending ones."""
    found = _search(" ".join(words), hub)
    if found or len(words) < 2:
        return found
    # The hub promises only to find the text as it stands, and names have dashes for spaces.
    found = _search(max(words, key=len), hub)
    return [each for each in found if all(w.casefold() in each.name.casefold() for w in words)]


def _search(text: str, hub: HubSettings) -> list[FoundRepository]:
    query: dict[str, Any] = {"filter": "gguf", "sort": "trendingScore", "limit": _SEARCH_LIMIT}
    if text:
        query |= {"search": text, "sort": "downloads"}
    query["expand"] = ["downloads", "pipeline_tag"]
    what = "the hub's list of models"
    reply = _get(f"{hub.endpoint}/api/models", what, hub, query)
    try:
        entries = msgspec.json.decode(reply.content, type=list[_SearchEntry])
    except msgspec.MsgspecError:
        raise UnreachableError(f"the answer for {what} {NOT_A_HUB}") from None
    return [
        FoundRepository(entry.id, entry.downloads or 0)
        for entry in entries
        if is_repository_name(entry.id) and not (entry.pipeline_tag or "").endswith(_OTHER_TASKS)
    ]


def list_files(repo: str, hub: HubSettings) -> dict[str, int]:
    """Return the size of each GGUF."""
    sizes: dict[str, int] = {}
    url = f"{hub.endpoint}/api/models/{repo}/tree/main?recursive=true"
    for _ in range(_MAX_PAGES):
        reply = _get(url, repo, hub)
        try:
            for entry in reply.json():
                if entry["type"] == "file" and _is_gguf_inside(entry["path"]):
                    sizes[entry["path"]] = int(entry["size"])
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UnreachableError(f"the answer for {repo} {NOT_A_HUB}") from None
        url = reply.links.get("next", {}).get("url", "")
        if not same_origin(url, hub.endpoint):
            break
    return sizes


def _is_gguf_inside(path: str) -> bool:
    """False for a path that would lead out of the repository's folder, on any system."""
    parsed = PureWindowsPath(path)
    return path.endswith(".gguf") and not parsed.anchor and ".." not in parsed.parts


def _get(
    url: str, what: str, hub: HubSettings, query: dict[str, Any] | None = None
) -> httpx.Response:
    with explained(what):
        headers = build_hf_headers(token=hub.token)
        reply = session().get(url, params=query, headers=headers, timeout=TIMEOUT_S)
        hf_raise_for_status(reply)
    return reply


def open_file(repo: str, path: str, hub: HubSettings) -> RemoteFile:
    url = hf_hub_url(repo, path, endpoint=hub.endpoint)
    with explained(repo):
        headers = build_hf_headers(token=hub.token)
    return RemoteFile(url, f"{repo}/{path}", headers)
