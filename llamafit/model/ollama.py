"""Reads Ollama's store, where each name has a manifest that points to GGUF files by digest."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from llamafit.errors import InputError
from llamafit.model.files import link_as_shards
from llamafit.model.header import Header

MANIFEST_FOLDERS = ("manifests-v2", "manifests")  # Ollama 0.40 brought the first, and prefers it

_DEFAULT_REGISTRIES, _DEFAULT_OWNER = ("ollama.com", "registry.ollama.ai"), "library"
_RUNNERS = ("llamacpp", "ggml")  # those of a manifest list whose files are GGUF, the best first
_LAYER_TYPE = "application/vnd.ollama.image."
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama")
_MAX_MANIFEST_BYTES = 1 << 20
_BLOB = re.compile(r"sha256-[0-9a-f]{64}")

# Ollama's converter writes some models in forms that llama.cpp cannot read. These come from
# llama/compat in Ollama's repository, which lists what Ollama patches while loading them.
_OLLAMA_ONLY_ARCHITECTURES = (
    "gptoss",
    "qwen25vl",
    "glm4moelite",
    "deepseekocr",
    "glmocr",
    "olmo3",
    "mllama",
    "nemotron_h_omni",
)
_ENCODER_TENSORS = ("v.", "mm.", "a.")  # llama.cpp needs these in a separate file
_HINT = "Get a GGUF of it from Hugging Face, with -hf."
MAY_BE_OWN_FORMAT = f"Or the file is in Ollama's own format, which no build loads. {_HINT}"


class OllamaModel(NamedTuple):
    name: str
    path: str  # the manifest's path if there is a problem
    projectors: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()
    problem: str | None = None


def usual_stores(environment: Mapping[str, str], home: Path) -> list[Path]:
    if given := environment.get("OLLAMA_MODELS"):
        return [Path(given)]
    return [home / ".ollama/models", *map(Path, _SERVICE_STORES)]


def is_store(folder: Path) -> bool:
    has_manifests = any(os.path.isdir(folder / name) for name in MANIFEST_FOLDERS)
    return has_manifests and os.path.isdir(folder / "blobs")


def stored_models(store: Path) -> Iterator[OllamaModel]:
    manifests: dict[str, Path] = {}
    for folder in MANIFEST_FOLDERS:
        for name, manifest in _manifests_in(store / folder):
            manifests.setdefault(name, manifest)
    for name, manifest in manifests.items():
        if model := _read_manifest(name, manifest, store / "blobs"):
            yield model


def _manifests_in(root: Path) -> Iterator[tuple[str, Path]]:
    for folder, subfolders, tags in os.walk(root):
        subfolders.sort()
        parts = Path(folder).relative_to(root).parts
        if len(parts) == 3:  # the registry, the owner and the model
            for tag in sorted(tag for tag in tags if not tag.startswith(".")):
                yield _name(parts, tag), Path(folder, tag)


def _name(parts: tuple[str, ...], tag: str) -> str:
    """The model's name as `ollama list` shows it."""
    registry, owner, model = parts
    if registry not in _DEFAULT_REGISTRIES:
        return f"{registry}/{owner}/{model}:{tag}"
    return f"{model}:{tag}" if owner == _DEFAULT_OWNER else f"{owner}/{model}:{tag}"


def _read_manifest(name: str, manifest: Path, blobs: Path) -> OllamaModel | None:
    """Reads a manifest. Returns None for a model that runs in Ollama's cloud and has no files."""
    files: dict[str, list[str]] = {}
    try:
        document = _read_json(manifest)
        if "manifests" in document and not document.get("layers"):
            if not (child := _gguf_manifest(document["manifests"], blobs)):
                problem = "Ollama has pulled no GGUF of it, and llama.cpp loads no other form."
                return OllamaModel(name, str(manifest), problem=problem)
            document = _read_json(child)
        for layer in document["layers"] or ():
            kind = layer["mediaType"].removeprefix(_LAYER_TYPE)
            files.setdefault(kind, []).append(str(_blob(layer, blobs)))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        problem = f"its manifest cannot be read. Run `ollama pull {name}`."
        return OllamaModel(name, str(manifest), problem=problem)
    if "model" in files:
        projectors, adapters = tuple(files.get("projector", ())), tuple(files.get("adapter", ()))
        try:
            drafts = (_loadable_path(files["draft"]),) if "draft" in files else ()
            return OllamaModel(name, _loadable_path(files["model"]), projectors, adapters, drafts)
        except OSError as error:
            problem = f"its shards need links, which cannot be made: {error.strerror}. {_HINT}"
            return OllamaModel(name, str(manifest), problem=problem)
    if "tensor" in files:
        problem = "Ollama keeps it as safetensors, which llama.cpp cannot load."
        return OllamaModel(name, str(manifest), problem=problem)
    return None


def _loadable_path(layers: list[str]) -> str:
    """A split GGUF is several layers in order, and the server finds shards only by name."""
    return link_as_shards(list(map(os.path.abspath, layers))) if layers[1:] else layers[0]


def _gguf_manifest(entries: list[Any], blobs: Path) -> Path | None:
    """A list has a manifest for each runner, and only some of them were pulled."""
    listed = (_blob(e, blobs) for runner in _RUNNERS for e in entries if e.get("runner") == runner)
    return next(filter(os.path.isfile, listed), None)


def _read_json(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > _MAX_MANIFEST_BYTES:
        raise ValueError("not a manifest")
    return json.loads(path.read_bytes())


def _blob(entry: Any, blobs: Path) -> Path:
    name: str = entry["digest"].replace(":", "-")
    if not _BLOB.fullmatch(name):
        raise ValueError("not a digest")
    return blobs / name


def is_blob(path: str) -> bool:
    """True for a file in Ollama's store, or a link to one."""
    target = os.readlink(path) if os.path.islink(path) else path
    return any(_BLOB.fullmatch(os.path.basename(each)) for each in (path, target))


def check_loadable(name: str, header: Header) -> None:
    """Raises if the header shows an Ollama-only format. The probe catches the remaining cases."""
    architecture = str(header.metadata.get("general.architecture"))
    if architecture in _OLLAMA_ONLY_ARCHITECTURES:
        why = f"only Ollama knows the architecture {architecture}"
    elif any(tensor.name.startswith(_ENCODER_TENSORS) for tensor in header.tensors):
        why = "it holds the model and its image or audio encoder in one file"
    elif architecture == "gemma3" and "gemma3.rope.local.freq_base" in header.metadata:
        why = "its settings have names that only Ollama knows"
    else:
        return
    raise InputError(
        f"{name} is in Ollama's own format, which llama.cpp cannot load: {why}. {_HINT}"
    )
