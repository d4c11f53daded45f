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
    odd_row_bits: float = 4.5  # of llama-quantize's fallback for rows that are not whole blocks


# The bits are those of Llama 3.1 8B, from llama.cpp's tools/quantize/README.md. Larger models have
# a little fewer, so an estimate errs on the large side.
USUAL_QUANTS = (
    QuantKind("Q8_0", 8.50, "Q8_0", 8.5),
    QuantKind("Q6_K", 6.56, "Q6_K", 8.5),
    QuantKind("Q5_K_M", 5.70, "Q5_K", 6.0),
    Q4_K_M := QuantKind("Q4_K_M", 4.89, "Q4_K", 5.5),
    QuantKind("Q4_K_S", 4.67, "Q4_K", 5.5),
    QuantKind("IQ4_XS", 4.46, "IQ4_XS"),
    QuantKind("Q3_K_M", 4.00, "Q3_K"),
    QuantKind("Q3_K_S", 3.64, "Q3_K"),
    QuantKind("IQ3_XXS", 3.25, "IQ3_XXS"),
    QuantKind("IQ2_M", 2.93, "IQ2_S"),
    QuantKind("IQ2_XXS", 2.38, "IQ2_XXS"),
)
_BLOCK = 256  # weights, in K and I quants


def kind_of_file(name: str, size_bytes: int, model: Model) -> QuantKind:
    """For another file of this model, of which only the name and the size are known."""
    bits = 8 * size_bytes / model.parameters
    nearest = min(USUAL_QUANTS, key=lambda kind: abs(kind.bits - bits))
    return QuantKind(name, bits, nearest.tensor_type, bits)


def requantized(model: Model, kind: QuantKind) -> Model:
    tensors = tuple(_shrunk(tensor, kind) for tensor in model.tensors)
    return replace(model, quant=kind.name, tensors=tensors)


def _shrunk(tensor: Tensor, kind: QuantKind) -> Tensor:
    if len(tensor.shape) < 2 or tensor.name.endswith(".bias"):
        return tensor
    has_odd_rows = bool(tensor.shape[0] % _BLOCK)
    if has_odd_rows and tensor.type == "MXFP4":  # published quants of gpt-oss leave these alone
        return tensor
    bits = kind.odd_row_bits if has_odd_rows else kind.bits
    return tensor._replace(type=kind.tensor_type, size_bytes=int(prod(tensor.shape) * bits / 8))
