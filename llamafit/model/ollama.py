"""Reads Ollama's store, where each name has a manifest that points to GGUF files by digest."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.model.header import Header

_DEFAULT_REGISTRY, _DEFAULT_OWNER = "registry.ollama.ai", "library"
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
    problem: str | None = None


def usual_stores(environment: Mapping[str, str], home: Path) -> list[Path]:
    if given := environment.get("OLLAMA_MODELS"):
        return [Path(given)]
    return [home / ".ollama/models", *map(Path, _SERVICE_STORES)]


def is_store(folder: Path) -> bool:
    return os.path.isdir(folder / "manifests") and os.path.isdir(folder / "blobs")


def stored_models(store: Path) -> Iterator[OllamaModel]:
    manifests = store / "manifests"
    for folder, subfolders, tags in os.walk(manifests):
        subfolders.sort()
        parts = Path(folder).relative_to(manifests).parts
        if len(parts) != 3:  # the registry, the owner and the model
            continue
        for tag in sorted(tag for tag in tags if not tag.startswith(".")):
            if model := _read_manifest(_name(parts, tag), Path(folder, tag), store / "blobs"):
                yield model


def _name(parts: tuple[str, ...], tag: str) -> str:
    """The model's name as `ollama list` shows it."""
    registry, owner, model = parts
    if registry != _DEFAULT_REGISTRY:
        return f"{registry}/{owner}/{model}:{tag}"
    return f"{model}:{tag}" if owner == _DEFAULT_OWNER else f"{owner}/{model}:{tag}"


def _read_manifest(name: str, manifest: Path, blobs: Path) -> OllamaModel | None:
    """Reads a manifest. Returns None for a model that runs in Ollama's cloud and has no files."""
    files: dict[str, list[str]] = {}
    try:
        if not manifest.is_file() or manifest.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError("not a manifest")
        for layer in json.loads(manifest.read_bytes())["layers"] or ():
            blob = layer["digest"].replace(":", "-")
            if not _BLOB.fullmatch(blob):
                raise ValueError("not a digest")
            kind = layer["mediaType"].removeprefix(_LAYER_TYPE)
            files.setdefault(kind, []).append(str(blobs / blob))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        problem = f"its manifest cannot be read. Run `ollama pull {name}`."
        return OllamaModel(name, str(manifest), problem=problem)
    if "model" in files:
        projectors, adapters = files.get("projector", ()), files.get("adapter", ())
        return OllamaModel(name, files["model"][0], tuple(projectors), tuple(adapters))
    if "tensor" in files:
        problem = "Ollama keeps it as safetensors, which llama.cpp cannot load."
        return OllamaModel(name, str(manifest), problem=problem)
    return None


def is_blob(path: str) -> bool:
    return bool(_BLOB.fullmatch(os.path.basename(path)))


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
