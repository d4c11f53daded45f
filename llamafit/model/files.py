"""Finds the shards of a local model, and combines their headers."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from llamafit import storage
from llamafit.errors import InputError
from llamafit.model.drafts import FILE_PREFIXES
from llamafit.model.header import Header, Source, TokenizerSpans, read_header

SHARD = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf(?=$|\?)")
_COMPANIONS = ("mmproj", "imatrix", *FILE_PREFIXES.values())


class Download(NamedTuple):
    repo: str
    path: str


class File(NamedTuple):
    """A GGUF that the server will load, with all its shards."""

    name: str
    header: Header
    path: str | None  # None if it is not downloaded yet
    missing: tuple[Download, ...] = ()


class LocalFile:
    def __init__(self, path: str) -> None:
        self.name = path
        if not os.path.isfile(path):
            raise InputError(_missing_file_message(path))
        self.size_bytes = os.path.getsize(path)

    def read(self, offset: int, count: int) -> bytes:
        try:
            with open(self.name, "rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            raise InputError(_unreadable_message(self.name, error)) from None


def _unreadable_message(path: str, error: OSError) -> str:
    return f"cannot read {path}: {error.strerror}. Check the path and its permissions."


def _missing_file_message(path: str) -> str:
    try:
        os.stat(path)
    except (FileNotFoundError, ValueError):
        if not path:
            return "a file's path is empty. Give it, or leave its flag out."
        if os.path.islink(path):
            return f"{path} links to {os.readlink(path)}, which does not exist. Download it again."
        if SHARD.search(path):
            return f"the shard {path} does not exist. Put every part of the model in that folder."
        if re.fullmatch(r"\w[\w.-]*/[\w.:-]+", path) and not path.endswith(".gguf"):
            return f"{path} does not exist. For a Hugging Face repository, use -hf {path}."
        return f"{path} does not exist. Check the path."
    except OSError as error:
        return _unreadable_message(path, error)
    return f"{path} is not a regular file. Name a .gguf file."


def shard_names(name: str) -> list[str]:
    """The names of all shards of the model that this file name, path or URL belongs to."""
    match = SHARD.search(name)
    if not match or not int(match[2]):
        return [name]
    before, after = name[: match.start(1)], name[match.end(1) :]
    return [f"{before}{index + 1:05d}{after}" for index in range(int(match[2]))]


def link_as_shards(parts: Sequence[str]) -> str:
    """Link these files into the state folder, under names by which the server finds them all.

    Return the first link, or raise OSError."""
    folder = storage.state_subfolder("links") / storage.digest("\0".join(parts))[:16]
    folder.mkdir(exist_ok=True)
    first = f"model-00001-of-{len(parts):05d}.gguf" if len(parts) > 1 else "model.gguf"
    for part, name in zip(parts, shard_names(first), strict=True):
        if not os.path.lexists(folder / name):
            try:
                os.symlink(part, folder / name)
            except OSError:  # Windows allows symbolic links only in Developer Mode
                os.link(part, folder / name)
    return str(folder / first)


def name_stem(path: str) -> str:
    """The path without its shard number and `.gguf`."""
    return SHARD.sub("", path).removesuffix(".gguf")


def is_model_name(path: str) -> bool:
    """Mirrors llama.cpp's gguf_filename_is_model, but accepts only a model's first shard."""
    name = path.rpartition("/")[2]
    if not name.endswith(".gguf") or any(word in name for word in _COMPANIONS):
        return False
    return shard_names(name)[0] == name


def locate(path: str) -> str:
    """The file to give llama-server. Links are not resolved: shards are found next to the link."""
    if not os.path.lexists(path):
        path = os.path.expanduser(path) if "\0" not in path else path
    if not os.path.isdir(path):
        return shard_names(path)[0]
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        raise InputError(_unreadable_message(path, error)) from None
    models = [name for name in names if is_model_name(name)]
    if len(models) == 1:
        return str(Path(path, models[0]))
    if models:
        raise InputError(f"{path} is a folder of several models. Name one: {', '.join(models)}.")
    if any(name.endswith(".safetensors") for name in names):
        raise InputError(
            f"{path} is a folder of safetensors, not GGUF. "
            "Convert it with llama.cpp's convert_hf_to_gguf.py."
        )
    raise InputError(f"{path} is a folder with no GGUF model in it. Name a .gguf file.")


def read_parts(
    name: str, open_part: Callable[[str], Source] = LocalFile, spans: TokenizerSpans | None = None
) -> Header:
    sources = [open_part(part) for part in shard_names(name)]
    first, *others = (read_header(source, spans) for source in sources)
    count = first.metadata.get("split.count") or 1
    if count != len(sources):
        raise InputError(
            f"{sources[0].name} is one of {count} shards by its header, but not by its name. "
            "llama.cpp needs the parts named NAME-00001-of-0000N.gguf and so on."
        )
    return Header(first.metadata, sum((other.tensors for other in others), first.tensors))


def read_local(path: str) -> File:
    """Reads a local model. The tokenizer's extent is cached, since scanning it takes most time."""
    key = "spans", storage.file_stamp(path)
    known = json.loads(storage.read_cache(*key) or "[]")
    spans = {bytes.fromhex(start): (length, bytes.fromhex(end)) for start, length, end in known}
    header = read_parts(path, spans=spans)
    if len(spans) != len(known):
        rows = [(start.hex(), length, end.hex()) for start, (length, end) in spans.items()]
        storage.write_cache(json.dumps(rows), *key)
    return File(path, header, path)


def read_present_parts(path: str) -> File:
    """Reads a local model of which --shard may name parts in another folder."""
    others = filter(os.path.exists, shard_names(path)[1:])
    return add_parts(File(path, read_header(LocalFile(path)), path), others)


def add_parts(model: File, paths: Iterable[str]) -> File:
    """The model with the tensors of these files too."""
    tensors = {tensor.name: tensor for tensor in model.header.tensors}
    for path in paths:
        tensors |= {tensor.name: tensor for tensor in read_header(LocalFile(path)).tensors}
    return model._replace(header=Header(model.header.metadata, tuple(tensors.values())))
