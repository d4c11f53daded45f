"""The fitted constants of the speed model: what each one means, and its value.

The values are in `fitted.py`, which `python -m benchmarks.published_speeds --write` makes. One
that no published run bears on stays at its starting value in `benchmarks/speeds/fitting.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamafit.speed.fitted import VALUES

OTHER = "other"  # the entry for a backend or an architecture that has none of its own


@dataclass(frozen=True)
class BackendConstants:
    """How well one of llama.cpp's backends uses a GPU."""

    block_seconds: float  # launching the kernels of one dense block
    bandwidth_share: float  # of the memory's peak rate
    matrix_factor: float  # on the architecture's `matrix_multiple`
    padding_tokens: float  # an expert in use computes this many tokens more than it was given
    attention_factor: float  # on the architecture's `attention_multiple`
    attention_tile_tokens: float  # a prompt reads the cache once for this many tokens
    token_attention_share: float  # of the FP32 rate, for a single token
    quantized_token_attention_share: float  # the same, with a quantized cache
    quantized_attention_factor: float  # on `attention_factor`, with a quantized cache


@dataclass(frozen=True)
class ArchitectureConstants:
    """What a generation of GPUs reaches with quantized weights, as multiples of its FP32 rate."""

    matrix_multiple: float  # for a batch of tokens, on matrix units where it has them
    vector_multiple: float  # for a single token
    attention_multiple: float  # for a batch of tokens


@dataclass(frozen=True, eq=False)
class Constants:
    backends: Mapping[str, BackendConstants]
    architectures: Mapping[str, ArchitectureConstants]

    expert_block_launches: float  # what routing adds to a block's kernels, in dense blocks
    recurrent_block_launches: float  # the same for a recurrent block
    unfused_block_launches: float  # the same for attention without flash attention
    k_quant_unpacking: float  # what a K-quant adds to a single token's arithmetic, as a share
    i_quant_unpacking: float
    k_quant_scaling: float  # what a K-quant's two levels of scales add in a batch, as a share
    recurrent_flops: float  # a token's work for each float of recurrent state, at the FP32 rate
    activation_bytes: float  # memory traffic for each value that enters or leaves a matrix
    expert_activation_bytes: float  # the same for an expert, whose tokens are sorted and summed
    expert_evenness: float  # low: a few experts get most of the tokens

    ram_share: float  # of the RAM's peak rate, which the CPU reaches
    cpu_vector_share: float  # of the CPU's rate for prompts, which it reaches for a single token
    handover_seconds: float  # from a GPU to the CPU and back, for one block
    staging_gbps: float  # the driver copying mapped weights to where a card can fetch them

    pipeline_overlap: float  # the share of the ideal saving that a pipeline of cards makes
    exchange_seconds: float  # cards that split a tensor adding up their results, once
    exchange_link_share: float  # of the slowest link's rate, which such an exchange reaches

    mtp_acceptance: float  # the chance that a drafted token is right, if those before it were
    draft_token_seconds: float  # sampling a drafted token, and the server's bookkeeping for it

    def backend(self, name: str) -> BackendConstants:
        return self.backends.get(name) or self.backends[OTHER]

    def architecture(self, name: str) -> ArchitectureConstants:
        return self.architectures.get(name) or self.architectures[OTHER]


def constants_from(values: Mapping[str, Any]) -> Constants:
    backends = {name: BackendConstants(**row) for name, row in values["backends"].items()}
    architectures = {
        name: ArchitectureConstants(**row) for name, row in values["architectures"].items()
    }
    return Constants(backends, architectures, **values["general"])


FITTED = constants_from(VALUES)
