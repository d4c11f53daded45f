"""Identifies companion files (projectors, drafts, adapters), and the models they belong to."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from llamafit.model.drafts import FILE_PREFIXES
from llamafit.model.files import is_model_name, name_stem
from llamafit.model.header import Header

Kind = Literal["model", "projector", "draft", "adapter", "other"]

_DRAFT_ARCHITECTURES = ("dflash", "dspark", "eagle3", "gemma4-assistant")
_DRAFT_PREFIXES = tuple(FILE_PREFIXES.values())
# Words in a file name that give its role or its quant, and so do not identify its model.
_ROLE_WORDS = "mmproj mtp dflash dspark eagle3 assistant draft lora adapter file model ggml"
_QUANT = re.compile(r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d\w*|b?fp?\d\d|(?:mx|nv)fp\d\w*)(?![a-z0-9])")


def kind_by_name(path: str) -> Kind:
    """The kind that llama-server infers from a file's name. The header may disagree."""
    name = os.path.basename(path)
    if "mmproj" in name:
        return "projector"
    return "draft" if name.startswith(_DRAFT_PREFIXES) else "model"


def kind_by_header(header: Header) -> Kind:
    metadata = header.metadata
    architecture, declared = metadata.get("general.architecture"), metadata.get("general.type")
    if architecture == "clip" or declared == "mmproj":
        return "projector"
    if declared == "adapter" or architecture == "controlvector":
        return "adapter"
    if declared == "imatrix":
        return "other"
    if architecture in _DRAFT_ARCHITECTURES:
        return "draft"
    if metadata.get(f"{architecture}.nextn_predict_layers"):
        # An MTP file has the main model's keys, but only the last block's tensors.
        has_first_block = any(tensor.name.startswith("blk.0.") for tensor in header.tensors)
        return "model" if has_first_block else "draft"
    return "model"


def owners(companion: str, models: Sequence[str]) -> list[str]:
    """The `models` that a companion file belongs to, judging by the file names."""
    wanted = _family(companion)
    families = {model: _family(model) for model in models}
    if not wanted:  # a generic name such as mmproj-F16.gguf needs an unambiguous model
        return list(models) if len(set(families.values())) == 1 else []
    same = [model for model, family in families.items() if family == wanted]
    return same or [model for model, family in families.items() if family[: len(wanted)] == wanted]


@functools.cache
def _family(path: str) -> tuple[str, ...]:
    """The words that the file names of one model's quants and companions have in common."""
    stem = name_stem(os.path.basename(path)).lower()
    words = re.findall(r"[^\W_]+", _QUANT.sub("", stem))
    return tuple(word for word in words if word not in _ROLE_WORDS.split())


def likely_companions(model: str) -> list[str]:
    """The files in a model's folder whose names suggest that they are its projector or draft.

    This runs at every launch, so it reads no headers.
    """
    folder = os.path.dirname(model)
    paths: list[str] = []
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder or "."))
        paths = [os.path.join(folder, name) for name in names if name.endswith(".gguf")]
    likely = [path for path in paths if path != model and _may_be_companion(path)]
    models = [model, *(path for path in paths if path != model and path not in likely)]
    return [path for path in likely if model in owners(path, models)]


def other_quants(model: str) -> list[str]:
    """The models beside this one whose names differ from its own only in the quant."""
    folder, name = os.path.split(model)
    with contextlib.suppress(OSError, ValueError):
        names = filter(is_model_name, sorted(os.listdir(folder or ".")))
        alike = (other for other in names if other != name and _family(other) == _family(name))
        return [os.path.join(folder, other) for other in alike]
    return []


def _may_be_companion(path: str) -> bool:
    words = "mmproj|mtp|assistant|dflash|dspark|eagle3"
    return bool(re.search(words, os.path.basename(path), re.IGNORECASE))


def best_projector(paths: Iterable[str]) -> str | None:
    """Prefers F16, which runs on every backend, and avoids F32: twice the size for no gain."""

    def rank(path: str) -> tuple[bool, bool]:
        words = re.split(r"[\W_]", os.path.basename(path).lower())
        return "f16" not in words, "f32" in words

    return min(paths, key=rank, default=None)
