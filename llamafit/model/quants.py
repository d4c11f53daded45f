"""The usual quants, and an estimate of a model in a smaller one."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from llamafit.model.header import Tensor
from llamafit.model.shape import Model


class QuantKind(NamedTuple):
    name: str
    bits: float  # for each weight of the whole file
    tensor_type: str  # of most of its tensors


# The bits are those of Llama 3.1 8B, from llama.cpp's tools/quantize/README.md. Larger models have
# a little fewer, so an estimate errs on the large side.
USUAL_QUANTS = (
    QuantKind("Q8_0", 8.50, "Q8_0"),
    QuantKind("Q6_K", 6.56, "Q6_K"),
    QuantKind("Q5_K_M", 5.70, "Q5_K"),
    Q4_K_M := QuantKind("Q4_K_M", 4.89, "Q4_K"),
    QuantKind("Q4_K_S", 4.67, "Q4_K"),
    QuantKind("IQ4_XS", 4.46, "IQ4_XS"),
    QuantKind("Q3_K_M", 4.00, "Q3_K"),
    QuantKind("Q3_K_S", 3.64, "Q3_K"),
    QuantKind("IQ3_XXS", 3.25, "IQ3_XXS"),
    QuantKind("IQ2_M", 2.93, "IQ2_S"),
    QuantKind("IQ2_XXS", 2.38, "IQ2_XXS"),
)
# K and I quants need rows of whole blocks. llama-quantize gives other rows 4.5 bits or more.
_BLOCK, _FALLBACK = 256, QuantKind("", 4.5, "IQ4_NL")


def kind_of_file(name: str, size_bytes: int, model: Model) -> QuantKind:
    """For another file of this model, of which only the name and the size are known."""
    bits = 8 * size_bytes / model.parameters
    nearest = min(USUAL_QUANTS, key=lambda kind: abs(kind.bits - bits))
    return QuantKind(name, bits, nearest.tensor_type)


def requantized(model: Model, kind: QuantKind) -> Model:
    tensors = tuple(_shrunk(tensor, kind) for tensor in model.tensors)
    return replace(model, quant=kind.name, tensors=tensors)


def _shrunk(tensor: Tensor, kind: QuantKind) -> Tensor:
    if len(tensor.shape) < 2 or tensor.name.endswith(".bias"):
        return tensor
    if tensor.type == "MXFP4" and tensor.shape[0] % _BLOCK:  # gpt-oss has it in every quant
        return tensor
    if tensor.shape[0] % _BLOCK and kind.bits < _FALLBACK.bits:
        kind = _FALLBACK
    return tensor._replace(
        type=kind.tensor_type, size_bytes=int(prod(tensor.shape) * kind.bits / 8)
    )
