"""ggml's tensor types and quant names, from the `gguf` package.

Importing `gguf` loads numpy and takes as long as a whole plan, so its tables are cached.
"""

import importlib.util
import json
from functools import cache
from typing import NamedTuple

from llamafit import storage

# Types that `gguf` 0.19 lacks. Their sizes come from the file, since a fork has another layout.
LATER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}


class TensorType(NamedTuple):
    name: str
    block_elements: int
    block_bytes: int


class TypeTables(NamedTuple):
    tensor_types: dict[int, TensorType]
    quant_names: dict[int, str]  # by the value of `general.file_type`


@cache
def type_tables() -> TypeTables:
    package = importlib.util.find_spec("gguf")
    key = "gguf types", storage.file_stamp(package and package.origin or "")
    text = storage.read_cache(*key)
    if text is None:
        text = _read_from_gguf()
        storage.write_cache(text, *key)
    types, quants = json.loads(text)
    return TypeTables({number: TensorType(*row) for number, *row in types}, dict(quants))


def block_elements(type_name: str) -> int:
    """The number of values in one quantization block of this type."""
    kinds = type_tables().tensor_types.values()
    return next((kind.block_elements for kind in kinds if kind.name == type_name), 1)


def _read_from_gguf() -> str:
    from gguf.constants import GGML_QUANT_SIZES, LlamaFileType

    types = [(kind.value, kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()]
    # The names are ALL_F32, MOSTLY_Q4_K_M and so on.
    quants = [(kind.value, kind.name.partition("_")[2]) for kind in LlamaFileType]
    return json.dumps([types, quants])
