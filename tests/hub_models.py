"""Hollow models in several quants, as a repository on the hub has them."""

from gguf import GGMLQuantizationType as Type

from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims, Experts

QUANTS = {
    "IQ2_XXS": Type.IQ2_XXS,
    "Q2_K": Type.Q2_K,
    "IQ3_XXS": Type.IQ3_XXS,
    "Q3_K_M": Type.Q3_K,
    "IQ4_XS": Type.IQ4_XS,
    "Q4_K_M": Type.Q4_K,
    "Q5_K_M": Type.Q5_K,
    "Q6_K": Type.Q6_K,
    "Q8_0": Type.Q8_0,
    "F16": Type.F16,
}
QWEN3 = {
    "4B": (Dims(36, 2560, 9728, 32, 8, 128, 40960, 1e6, tied=True),),
    "8B": (Dims(36, 4096, 12288, 32, 8, 128, 40960, 1e6),),
    "14B": (Dims(40, 5120, 17408, 40, 8, 128, 40960, 1e6),),
    "32B": (Dims(64, 5120, 25600, 64, 8, 128, 40960, 1e6),),
    "30B-A3B": (Dims(48, 2048, 6144, 32, 4, 128, 40960, 1e6), Experts(128, 8, 768)),
    "235B-A22B": (Dims(94, 4096, 12288, 64, 4, 128, 40960, 1e6), Experts(128, 8, 1536)),
}


def write_qwen3(folder, size, vocab, tags=QUANTS):
    """Return the files by their names in the repository."""
    files = {}
    for tag in tags:
        model = archs.qwen3(f"Qwen3 {size}", vocab, *QWEN3[size])
        matrices = [name for name, shape in model.shapes.items() if len(shape) > 1]
        model.stored_as("Q4_K_M", {name: QUANTS[tag] for name in matrices if "_inp" not in name})
        (path,) = model.write(folder / f"Qwen3-{size}-{tag}.gguf")
        files[path.name] = str(path)
    return files
