"""Reads links to the hub as people paste them: hf.co/OWNER/REPO:QUANT, or the URL of a page."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from llamafit.errors import InputError
from llamafit.model.hub_files import quant_in

_HUB = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
_NOT_OWNERS = ("datasets", "spaces", "collections", "papers", "docs", "blog")
MAIN = "main"


class HubLink(NamedTuple):
    repo: str  # as -hf takes it, with any :QUANT
    file: str = ""
    revision: str = MAIN


def is_download(url: str) -> bool:
    """Whether this is the URL of a file itself, and not of a page."""
    path = re.split("[?#]", url)[0]
    if "/resolve/" in path:
        return True
    is_own_hub = not re.match(_HUB, url, re.IGNORECASE)  # it may serve plain files too
    return is_own_hub and path.endswith(".gguf") and "/blob/" not in path


def read_link(text: str, endpoints: Iterable[str] = ()) -> HubLink | None:
    """None if the text does not lead to Hugging Face, or to one of the user's own hubs."""
    hubs = [_HUB, *(re.escape(url.rstrip("/") + "/") for url in endpoints)]
    pattern = rf"(?:{'|'.join(hubs)})([^?#]*)(?:\?([^#]*))?(?:#.*)?"
    if not (match := re.fullmatch(pattern, text.strip(), re.IGNORECASE)):
        return None
    parts = [unquote(part) for part in match[1].split("/") if part]
    if len(parts) < 2 or parts[0] in _NOT_OWNERS:
        raise InputError(
            "that link is not a model's page. Give one such as hf.co/OWNER/REPO or "
            "hf.co/OWNER/REPO:QUANT."
        )
    repo, below = "/".join(parts[:2]), parts[2:]
    revision = MAIN
    if len(below) >= 2 and below[0] in ("tree", "blob", "resolve", "raw"):
        revision, *below = below[1:]
    # On the model's page, a click on a quant adds its file to the URL.
    path = parse_qs(match[2]).get("show_file_info", ["/".join(below)])[0]
    if path.endswith(".gguf"):
        return HubLink(repo, path, revision)
    quant = quant_in(path)  # large quants have a folder each
    return HubLink(f"{repo}:{quant}" if quant else repo, revision=revision)
