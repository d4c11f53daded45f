"""The published runs' models: the zoo's shapes, with the tensor sizes of each run's file."""

import functools
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from llamafit.model.files import read_parts
from llamafit.model.shape import read_model
from llamafit.units import GIB
from tests import support

ZOO_NAMES = {
    "Gemma 3 12B": "gemma-3-12b",
    "Gemma 4 26B-A4B": "gemma-4-26b-a4b",
    "GLM-4.7-Flash": "glm-4.7-flash",
    "gpt-oss 120b": "gpt-oss-120b",
    "gpt-oss 20b": "gpt-oss-20b",
    "Llama 3 70B": "llama-3.3-70b",
    "Llama 3 8B": "llama-3.1-8b",
    "Qwen3 30B-A3B": "qwen3-30b-a3b",
    "Qwen3-Coder 30B-A3B": "qwen3-30b-a3b",
    "Qwen3.5 35B-A3B": "qwen3.5-35b-a3b",
    "Qwen3.5/3.6 35B-A3B": "qwen3.5-35b-a3b",
    "Qwen3.6 27B": "qwen3.6-27b-mtp",
    "Qwen3.8 27B": "qwen3.5-27b",
}
BITS = {"Q4_0": 4.5, "IQ4_NL": 4.5, "Q6_K": 6.5625, "Q8_0": 8.5}
# For runs that do not state it: the size that another run states for the same model and quant.
FILE_GIB = {
    ("Qwen3.6 27B", "UD-Q8_K_XL"): 33.31,
    ("Qwen3.6 35B-A3B", "UD-Q4_K_XL"): 21.27,
    ("Qwen3.6 35B-A3B", "UD-Q4_K_M"): 20.6,
    ("Llama 2 7B", "Q4_0"): 3.56,
}


def published_model(run):
    key = run["model"], run["quant"]
    return _quantized(*key, run.get("file_gib") or FILE_GIB.get(key))


@functools.cache
def _quantized(name, quant, file_gib):
    name = ZOO_NAMES.get(name, name)
    model = support.model(name) if Path(support.zoo(name)).exists() else _outside_the_zoo(name)
    matrices = {t for t in model.tensors if len(t.shape) > 1 and t.type != "F32"}
    matrices -= {t for t in matrices if t.name.startswith("per_layer_token_embd")}  # stays on disk
    experts = {t for t in matrices if "_exps" in t.name}
    bits = dict.fromkeys(matrices, BITS[quant]) if quant in BITS else {}
    scaled = matrices
    if experts and quant.startswith(("UD-", "F16")):
        # Such files keep all but the experts at 8 bits or more, and a token reads mostly those.
        bits = dict.fromkeys(matrices - experts, 16 if quant.startswith("F16") else BITS["Q8_0"])
        scaled = matrices if "Q8" in quant else experts
    sizes = {
        t: math.prod(t.shape) * bits[t] / 8 if t in bits else t.size_bytes for t in model.tensors
    }
    if file_gib:
        factor = 1 + (file_gib * GIB - sum(sizes.values())) / sum(sizes[t] for t in scaled)
        sizes |= {t: sizes[t] * factor for t in scaled}
    family = "Q8_0" if "Q8" in quant else quant.removeprefix("UD-").removesuffix("_XL")
    types = dict.fromkeys(bits, "Q8_0")
    if "Q4_K" not in family:
        types |= dict.fromkeys(scaled, family)
    tensors = tuple(
        t._replace(size_bytes=int(sizes[t]), type=types.get(t, t.type)) for t in model.tensors
    )
    return replace(model, tensors=tensors)


@functools.cache
def _outside_the_zoo(name):
    """The shapes are from memory, and give the published numbers of parameters."""
    sys.path.insert(0, str(support.ROOT / "tests/lab"))
    from hollow import archs
    from hollow.blocks import Dims, Experts, State
    from hollow.vocab import Vocab

    def vocabulary(size):
        return Vocab("llama", size)

    builders = {
        "Llama 2 7B": lambda: archs.llama(
            name, vocabulary(32_000), Dims(32, 4096, 11008, 32, 32, 128, 131072)
        ),
        "Gemma 4 31B": lambda: archs.gemma4(
            name,
            vocabulary(262_144),
            Dims(60, 5376, 21504, 32, 4, 512, 262144, tied=True),
            window=1024,
            window_kv_heads=16,
            keys_are_values=True,
        ),
        "Qwen3.6 35B-A3B": lambda: archs.qwen35(
            name,
            vocabulary(248_320),
            Dims(40, 2048, 0, 16, 2, 256, 262144),
            State(inner=4096, size=128, heads=32, groups=16),
            Experts(count=256, used=8, ff=512, shared_ff=512),
            nextn=True,
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        (path,) = builders[name]().write(Path(folder, "model.gguf"))
        return read_model(name, read_parts(str(path)))
