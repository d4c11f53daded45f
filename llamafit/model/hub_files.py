"""Chooses the files that `-hf` refers to, and finds the hub's endpoint, cache and cached files.

Mirrors llama.cpp's common/download.cpp and common/hf-cache.cpp.
"""

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.llamacpp.settings import Settings
from llamafit.model.drafts import FILE_PREFIXES
from llamafit.model.files import is_model_name, name_stem, shard_names
from llamafit.text import from_os_text

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_TAG = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F\d\d|(?:MX|NV)FP\d\w*))$", re.IGNORECASE)


class HubSettings(NamedTuple):
    endpoint: str
    cache: Path
    token: str | None
    offline: bool


class HubModel(NamedTuple):
    """The model that -hf refers to."""

    repo: str
    tag: str = ""
    file: str = ""
    projector: bool = False


class ChosenFiles(NamedTuple):
    model: str
    projector: str | None

    @property
    def paths(self) -> list[str]:
        return shard_names(self.model) + ([self.projector] if self.projector else [])


def is_repository_name(text: str) -> bool:
    return bool(_REPO.fullmatch(text)) and "--" not in text and ".." not in text


def read_hub_model(text: str, file: str | None = None, projector: bool = False) -> HubModel:
    repo, _, tag = text.partition(":")
    if not is_repository_name(repo):
        raise InputError("-hf takes OWNER/REPOSITORY or OWNER/REPOSITORY:QUANT.")
    return HubModel(repo, "" if tag == "latest" else tag, file or "", projector)


def tag_of(path: str) -> str:
    """The tag that selects this file in `-hf REPO:TAG`."""
    return quant_in(path) or name_stem(path).rpartition("/")[2]


def quant_in(path: str) -> str:
    """The quant that the name of a file or a folder ends in, or "" if there is none."""
    match = _TAG.search(name_stem(path))
    return match[1].upper() if match else ""


def has_tag(path: str, tag: str) -> bool:
    return bool(re.search(re.escape(tag) + "[.-]", path, re.IGNORECASE))


def models(paths: Collection[str]) -> list[str]:
    return [path for path in paths if is_model_name(path)]


def choose(wanted: HubModel, paths: Collection[str]) -> ChosenFiles | None:
    if wanted.file:
        candidates = shard_names(wanted.file)[:1] if wanted.file in paths else []
    else:
        tags = [wanted.tag] if wanted.tag else DEFAULT_TAGS
        candidates = [path for tag in tags for path in models(paths) if has_tag(path, tag)]
        candidates += [] if wanted.tag else models(paths)
    if not candidates:
        return None
    return ChosenFiles(
        candidates[0], projector_for(candidates[0], paths) if wanted.projector else None
    )


def is_named_by_tag(path: str, paths: Collection[str]) -> bool:
    """Its tag alone may select another file, as with Q4_K_M beside UD-Q4_K_M."""
    by_tag = choose(HubModel("", tag_of(path)), paths)
    return by_tag is not None and by_tag.model == path


def projector_for(model: str, paths: Collection[str]) -> str | None:
    return _best_sibling(model, "mmproj", "", paths)


def choose_draft(wanted: HubModel, kinds: Collection[str], paths: Collection[str]) -> str | None:
    """The draft file that a repository ships for one of these values of --spec-type."""
    chosen = choose(wanted, paths)
    for kind, prefix in FILE_PREFIXES.items():
        found = _best_sibling(chosen.model if chosen else "", prefix, wanted.tag, paths)
        if found and kind in kinds:
            return shard_names(found)[0]
    return None


def _best_sibling(model: str, word: str, tag: str, paths: Collection[str]) -> str | None:
    """The file with `word` in its name, in the model's folder or the nearest one above it.

    Among several, prefers the one with the tag, then the closest quant in bits (find_best_sibling).
    """

    def bits(quant: str) -> int:
        match = re.search(r"[0-9]{1,3}", quant)
        return int(match[0]) if match else 0

    def distance(path: str) -> tuple[int, bool, int]:
        lacks_tag = not tag or f"-{tag}.".upper() not in path.upper()
        return -path.count("/"), lacks_tag, abs(bits(tag_of(path)) - bits(tag or tag_of(model)))

    found = [path for path in paths if path.endswith(".gguf") and word in path]
    above = [path for path in found if model.startswith(path[: path.rfind("/") + 1])]
    return min(above, key=distance, default=None)


def hub_settings(settings: Settings, environment: Mapping[str, str]) -> HubSettings:
    """Call this before importing the hub's client, whose import fails on a malformed endpoint."""
    offline = environment.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    return HubSettings(
        endpoint(environment),
        cache_folder(environment),
        settings.hf_token,
        settings.offline or offline,
    )


def given_endpoints(environment: Mapping[str, str]) -> dict[str, str]:
    names = ("MODEL_ENDPOINT", "HF_ENDPOINT")
    return {name: url for name in names if (url := environment.get(name))}


def endpoint(environment: Mapping[str, str]) -> str:
    """The hub's URL. Raises an InputError that names the variable if it is malformed."""
    given = given_endpoints(environment)
    for name, url in given.items():
        if not re.fullmatch(r"https?://([^\s\[\]/]+|\[[\da-fA-F:]+\](:\d+)?)(/\S*)?", url):
            raise InputError(f"{name} takes a URL such as https://hub.example.")
    return next(iter(given.values()), "https://huggingface.co").rstrip("/")


def cache_folder(environment: Mapping[str, str]) -> Path:
    for variable, below in (
        ("LLAMA_CACHE", ""),
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
    ):
        if base := environment.get(variable):
            return Path(os.path.expanduser(base), below)
    return Path(os.path.expanduser("~"), ".cache/huggingface/hub")


def repository_of(path: str) -> str:
    """The repository of a file in the hub's cache, or "" for a file elsewhere."""
    match = re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]", path)
    return f"{match[1]}/{match[2]}" if match else ""


def repository_folder(repo: str, cache: Path) -> Path:
    return cache / f"models--{repo.replace('/', '--')}"


def cached_files(repo: str, cache: Path) -> dict[str, str]:
    """The local path of each cached file, by its name in the repository. Prefers `main`."""
    root = repository_folder(repo, cache)
    main, found = "", {}
    with contextlib.suppress(OSError, ValueError):
        main = (root / "refs/main").read_text().strip()
    with contextlib.suppress(OSError):
        snapshots = (root / "snapshots").iterdir()
        for snapshot in sorted(snapshots, key=lambda s: (s.name == main, s.stat().st_mtime)):
            for path in snapshot.rglob("*.gguf"):
                if path.is_file():
                    found[from_os_text(path.relative_to(snapshot).as_posix())] = str(path)
    return dict(sorted(found.items()))
