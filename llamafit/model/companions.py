"""Tells the files that go with a model from models, and finds the model that each goes with."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from llamafit.model.drafts import FILE_PREFIXES
from llamafit.model.files import SHARD
from llamafit.model.header import Header

Kind = Literal["model", "projector", "draft", "adapter", "other"]

_DRAFT_ARCHITECTURES = ("dflash", "dspark", "eagle3", "gemma4-assistant")
_DRAFT_PREFIXES = tuple(FILE_PREFIXES.values())
# The words of a file's name that tell its role or its quant, and so nothing of its model.
_ROLE_WORDS = "mmproj mtp dflash dspark eagle3 assistant draft lora adapter file model ggml"
_QUANT = re.compile(r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d\w*|b?fp?\d\d|(?:mx|nv)fp\d\w*)(?![a-z0-9])")


def kind_by_name(path: str) -> Kind:
    """What llama-server takes a file for. Its header may say otherwise."""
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
        # An MTP file has its model's keys, and the tensors of only the last block.
        has_first_block = any(tensor.name.startswith("blk.0.") for tensor in header.tensors)
        return "model" if has_first_block else "draft"
    return "model"


def owners(companion: str, models: Sequence[str]) -> list[str]:
    """Of the models near a companion file, those that its name says it was made for."""
    wanted = _family(companion)
    families = {model: _family(model) for model in models}
    if not wanted:  # such as mmproj-F16.gguf, which only a folder of one model explains
        return list(models) if len(set(families.values())) == 1 else []
    same = [model for model, family in families.items() if family == wanted]
    return same or [model for model, family in families.items() if family[: len(wanted)] == wanted]


@functools.cache
def _family(path: str) -> tuple[str, ...]:
    """What the quants and the companions of one model have in common in their names."""
    stem = SHARD.sub("", os.path.basename(path)).removesuffix(".gguf").lower()
    words = re.findall(r"[^\W_]+", _QUANT.sub("", stem))
    return tuple(word for word in words if word not in _ROLE_WORDS.split())


def suspects_beside(model: str) -> list[str]:
    """The files in a model's folder whose names say that they may be its projector or draft.

    Only names are read, since every start of a model pays for this."""
    folder = os.path.dirname(model)
    paths: list[str] = []
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder or "."))
        paths = [os.path.join(folder, name) for name in names if name.endswith(".gguf")]
    suspects = [path for path in paths if path != model and _may_be_companion(path)]
    models = [model, *(path for path in paths if path != model and path not in suspects)]
    return [path for path in suspects if model in owners(path, models)]


def _may_be_companion(path: str) -> bool:
    return bool(re.search("mmproj|mtp|assistant", os.path.basename(path), re.IGNORECASE))


def best_projector(paths: Iterable[str]) -> str | None:
    """F16 runs on every backend, and F32 is twice the size for the same answers."""

    def rank(path: str) -> tuple[bool, bool]:
        words = re.split(r"[\W_]", os.path.basename(path).lower())
        return "f16" not in words, "f32" in words

    return min(paths, key=rank, default=None)
