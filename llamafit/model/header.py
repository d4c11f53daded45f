"""Reads a GGUF header in one pass, skipping the tokenizer, and gives checked access to its keys."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

from llamafit.errors import CannotPlanError, InputError
from llamafit.model.types import LATER_TYPES, type_tables
from llamafit.units import INT32_MAX, KIB, MIB, format_size, round_up

# Each limit is at least ten times what any published model needs.
MAX_KEYS = 16_384
MAX_TENSORS = 131_072
MAX_ARRAY_ITEMS = 1 << 24  # also limits the total strings in all arrays
MAX_NAME_BYTES = 1 * KIB
MAX_HEADER_BYTES = 1024 * MIB
MAX_KEPT_BYTES = 4 * MIB

_KEPT_VALUE_BYTES = 16 * KIB  # longer values (templates, vocabularies) do not affect memory
_FIRST_CHUNK_BYTES, _CHUNK_BYTES = 64 * KIB, 1 * MIB
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class Source(Protocol):
    """A file, either local or on a web server."""

    name: str
    size_bytes: int

    def read(self, offset: int, count: int) -> bytes: ...


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # ggml's order: the input width first
    type: str
    size_bytes: int


class Skipped(NamedTuple):
    """A placeholder for an array that is too long to keep."""

    length: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]


# Maps the first bytes of a string array to its length in bytes and its last bytes. The quants in a
# repository share a tokenizer, so this lets all but the first skip downloading it.
TokenizerSpans = dict[bytes, tuple[int, bytes]]


def read_header(source: Source, spans: TokenizerSpans | None = None) -> Header:
    cursor = _Cursor(source, {} if spans is None else spans)
    _check_format(source, cursor.peek(KIB))
    tensor_count, key_count = cursor.unpack("8xQQ")
    cursor.limit("tensors", tensor_count, MAX_TENSORS)
    cursor.limit("metadata keys", key_count, MAX_KEYS)
    metadata = {}
    for _ in range(key_count):
        key = cursor.name()
        metadata[key] = cursor.value(*cursor.unpack("I"))
    rows = [cursor.tensor_row() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        cursor.raise_damaged("its alignment is not a positive number")
    return Header(metadata, _size_tensors(source, rows, round_up(cursor.offset, alignment)))


class _Row(NamedTuple):
    offset: int
    name: str
    shape: tuple[int, ...]
    type_id: int


def _size_tensors(source: Source, rows: list[_Row], data_offset: int) -> tuple[Tensor, ...]:
    """Computes the tensors' sizes.

    One of unknown type extends to the next, or to the file's end.
    """
    rows.sort()
    ends = [row.offset for row in rows[1:]] + [source.size_bytes - data_offset]
    tensors, needed_bytes, known_types = [], 0, type_tables().tensor_types
    for row, end in zip(rows, ends, strict=False):
        elements = math.prod(row.shape)
        type_name = LATER_TYPES.get(row.type_id, f"type {row.type_id}")
        size_bytes = max(end - row.offset, elements // 16)
        if row.type_id in known_types:
            type_name, block, block_bytes = known_types[row.type_id]
            size_bytes = elements // block * block_bytes
        tensors.append(Tensor(row.name, row.shape, type_name, size_bytes))
        needed_bytes = max(needed_bytes, data_offset + row.offset + size_bytes)
    if needed_bytes > source.size_bytes:
        have, need = format_size(source.size_bytes), format_size(needed_bytes)
        if have == need:
            have, need = f"{source.size_bytes:,}", f"{needed_bytes:,} bytes"
        elif have[-3:] == need[-3:]:
            have = have[:-4]
        raise InputError(f"{source.name} is incomplete: {have} of {need}. Finish its download.")
    return tuple(tensors)


def _check_format(source: Source, start: bytes) -> None:
    version = start[4:8]
    if start[:4] == b"GGUF" and (version in (b"\2\0\0\0", b"\3\0\0\0") or len(version) < 4):
        return
    again, convert = "Download it again.", "Convert it with llama.cpp's convert_hf_to_gguf.py."
    if not start:
        problem = f"is empty. {again}"
    elif start[:4] == b"GGUF" and version == b"\1\0\0\0":
        problem = "is GGUF version 1, which llama.cpp no longer reads. Get a newer conversion."
    elif start[:7] == b"GGUF\0\0\0" and version[3]:
        problem = "is a big-endian GGUF. Get the usual little-endian file."
    elif start[:4] == b"GGUF":
        number = int.from_bytes(version, "little")
        raise CannotPlanError(
            f"{source.name} is GGUF version {number}, and llamafit reads 2 and 3. Update llamafit."
        )
    elif start.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the model. Run `git lfs pull`."
    elif start[:4] in (b"lmgg", b"fmgg", b"tjgg", b"algg"):
        problem = "is in the old GGML format, which llama.cpp no longer reads. Get a GGUF."
    elif start[8:9] == b"{" and start[5:8] == bytes(3):
        problem = f"is a safetensors file, not GGUF. {convert}"
    elif start.startswith(b"PK\3\4"):
        problem = f"is a PyTorch checkpoint or a zip file, not GGUF. {convert}"
    elif start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        problem = "is an HTML page, not a model. Download it from the file's direct link."
    else:
        problem = "is not a GGUF file. Name a .gguf model."
    raise InputError(f"{source.name} {problem}")


class _Cursor:
    """Reads the header one chunk at a time, so that memory does not grow with the vocabulary."""

    def __init__(self, source: Source, spans: TokenizerSpans) -> None:
        self.source, self.spans = source, spans
        self.offset = self.chunk_offset = self.kept_bytes = self.strings = 0
        self.chunk = b""

    def raise_damaged(self, problem: str) -> NoReturn:
        raise InputError(f"{self.source.name} is damaged: {problem}. Download it again.")

    def limit(self, what: str, count: int, maximum: int) -> None:
        if count > maximum:
            self.raise_damaged(f"it claims {count:,} {what}, and the limit is {maximum:,}")

    def peek(self, count: int) -> bytes:
        start = self.offset - self.chunk_offset
        if start < 0 or start + count > len(self.chunk):
            self.limit("bytes of header", self.offset, MAX_HEADER_BYTES)
            # Chunks start small and grow during sequential reads, so a small header is a small
            # download.
            grown = 2 * len(self.chunk) if start < len(self.chunk) + KIB else 0
            wanted = min(max(grown, _FIRST_CHUNK_BYTES), _CHUNK_BYTES)
            wanted = min(wanted, self.source.size_bytes - self.offset)
            self.chunk = self.source.read(self.offset, wanted) if wanted > 0 else b""
            self.chunk_offset, start = self.offset, 0
        return self.chunk[start : start + count]

    def take(self, count: int) -> bytes:
        data = self.peek(count)
        if len(data) < count:
            raise InputError(
                f"{self.source.name} is incomplete: it ends inside its header, after "
                f"{format_size(self.source.size_bytes)}. Finish its download."
            )
        self.offset += count
        return data

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))

    def name(self) -> str:
        (length,) = self.unpack("Q")
        self.limit("bytes in a name", length, MAX_NAME_BYTES)
        return self.take(length).decode(errors="replace")

    def value(self, type_id: int) -> Any:
        if type_id == _STRING:
            (length,) = self.unpack("Q")
            return self.take(length).decode(errors="replace") if self.keep_or_skip(length) else ""
        if type_id != _ARRAY:
            return self.unpack(self.scalar(type_id))[0]
        item_type, count = self.unpack("IQ")
        self.limit("items in an array", count, MAX_ARRAY_ITEMS)
        if item_type == _STRING:
            self.skip_strings(count)
            return Skipped(count)
        layout = f"{count}{self.scalar(item_type)}"
        return (
            self.unpack(layout)
            if self.keep_or_skip(struct.calcsize("<" + layout))
            else Skipped(count)
        )

    def scalar(self, type_id: int) -> str:
        if type_id not in _SCALARS:
            self.raise_damaged(
                "it nests arrays" if type_id == _ARRAY else f"no value has type {type_id}"
            )
        return _SCALARS[type_id]

    def keep_or_skip(self, size_bytes: int) -> bool:
        """Whether to read a value of this size. If it is too long to matter, skips it instead."""
        if size_bytes > _KEPT_VALUE_BYTES:
            self.limit("bytes in a value", size_bytes, MAX_HEADER_BYTES)
            self.offset += size_bytes
            return False
        self.kept_bytes += size_bytes
        self.limit("bytes of settings", self.kept_bytes, MAX_KEPT_BYTES)
        return True

    def skip_strings(self, count: int) -> None:
        self.strings += count
        self.limit("strings", self.strings, MAX_ARRAY_ITEMS)
        start, first_bytes = self.offset, b"%d:" % count + self.peek(KIB)
        if first_bytes in self.spans:
            length, last_bytes = self.spans[first_bytes]
            self.offset = start + length - len(last_bytes)
            if self.peek(len(last_bytes)) == last_bytes:
                self.offset += len(last_bytes)
                return
            self.offset = start
        length_at = struct.Struct("<Q").unpack_from
        while count:
            self.take(8)  # loads the chunk that holds the next length
            chunk, position, done = self.chunk, self.offset - 8 - self.chunk_offset, 0
            try:
                while done < count:  # llamafit's hottest loop
                    position += length_at(chunk, position)[0] + 8
                    done += 1
            except (struct.error, OverflowError):
                pass  # reached the end of the chunk
            count -= done
            self.offset = self.chunk_offset + position
            if not count and position <= len(chunk) and self.offset - start > _FIRST_CHUNK_BYTES:
                self.spans[first_bytes] = (
                    self.offset - start,
                    chunk[max(position - KIB, 0) : position],
                )

    def tensor_row(self) -> _Row:
        name = self.name()
        (rank,) = self.unpack("I")
        self.limit("dimensions in a tensor", rank, 4)
        *shape, type_id, offset = self.unpack(f"{rank}QIQ")
        return _Row(offset, name, tuple(shape) or (1,), type_id)


class Keys:
    """`keys("block_count")` is the value of `PREFIX.block_count`."""

    def __init__(self, file_name: str, metadata: Mapping[str, Any], prefix: str) -> None:
        self.file_name, self.metadata, self.prefix = file_name, metadata, prefix

    def raw(self, key: str) -> Any:
        return self.metadata.get(f"{self.prefix}.{key}")

    def __call__(self, key: str, default: int = 0) -> int:
        """The key's value. For a key with one value per block, the largest."""
        value = self.raw(key)
        values = value if type(value) is tuple else () if value is None else (value,)
        return max((self._checked(key, item) for item in values), default=default)

    def per_block(self, key: str, count: int, default: list[int]) -> list[int]:
        value = self.raw(key)
        if type(value) is not tuple:
            return default if value is None else [self(key)] * count
        return [self._checked(key, item) for item in value[:count]] + default[len(value) :]

    def listed(self, key: str) -> list[int]:
        value = self.raw(key)
        return [self._checked(key, item) for item in value] if type(value) is tuple else []

    def required(self, key: str, maximum: int = INT32_MAX) -> int:
        if not 0 < self(key) <= maximum:
            raise self._error(key, f"between 1 and {maximum:,}")
        return self(key)

    def _checked(self, key: str, value: object) -> int:
        if not isinstance(value, int) or not 0 <= value < 1 << 32:
            raise self._error(key, "a count")
        return int(value)

    def _error(self, key: str, wanted: str) -> InputError:
        found = "missing" if self.raw(key) is None else f"not {wanted}"
        return InputError(
            f"{self.file_name} is damaged: {self.prefix}.{key} is {found}. "
            "Download it again, or set the key with --override-kv."
        )
