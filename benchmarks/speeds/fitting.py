"""Fits the speed model's constants to published runs."""

import math

import numpy as np

# The starting values. They are round figures from the makers' data, from llama.cpp's kernels and
# from a first look at the runs. A constant stays here unless the runs pull it away.
BACKEND_COLUMNS = (
    "block_seconds",
    "bandwidth_share",
    "matrix_factor",
    "padding_tokens",
    "attention_factor",
    "attention_tile_tokens",
    "token_attention_share",
    "quantized_token_attention_share",
    "quantized_attention_factor",
)
BACKENDS = {
    "CUDA": (30e-6, 0.9, 1.0, 64, 1.0, 256, 0.25, 0.07, 1.0),
    "ROCm": (60e-6, 0.9, 1.0, 32, 1.0, 32, 0.25, 0.05, 1.0),
    "Vulkan": (60e-6, 0.9, 0.8, 32, 0.8, 32, 0.25, 0.25, 0.8),
    "Metal": (80e-6, 0.9, 1.0, 16, 1.0, 64, 0.1, 0.08, 0.8),
    "other": (100e-6, 0.7, 0.8, 64, 0.6, 32, 0.1, 0.05, 1.0),
}
ARCHITECTURE_COLUMNS = (
    "matrix_multiple",
    "vector_multiple",
    "attention_multiple",
    "small_batch_share",
)
ARCHITECTURES = {
    "maxwell": (0.6, 0.07, 0.4, 0.1),
    "pascal": (1.2, 0.1, 0.5, 0.1),
    "volta": (3.0, 0.2, 2.0, 0.1),
    "turing-gtx": (1.2, 0.15, 0.5, 0.1),
    "turing": (3.0, 0.15, 2.0, 0.1),
    "ampere": (2.7, 0.25, 1.5, 0.1),
    "ampere-hbm": (4.0, 0.2, 5.0, 0.1),
    "ada": (2.7, 0.25, 1.5, 0.1),
    "hopper": (2.7, 0.15, 3.0, 0.1),
    "blackwell": (2.7, 0.25, 1.5, 0.1),
    "gcn": (1.1, 0.15, 0.4, 0.1),
    "cdna": (1.7, 0.12, 0.7, 0.1),
    "rdna1": (0.9, 0.2, 0.4, 0.1),
    "rdna2": (1.0, 0.2, 0.5, 0.1),
    "rdna3": (1.6, 0.3, 0.7, 0.1),
    "rdna4": (2.7, 0.3, 0.7, 0.1),
    "xe": (0.9, 0.06, 0.25, 0.1),
    "xe2": (1.3, 0.1, 0.4, 0.1),
    "apple": (0.8, 0.15, 0.5, 0.7),
    "apple-m5": (2.2, 0.15, 0.7, 0.2),
    "other": (1.5, 0.15, 0.7, 0.1),
}
GENERAL = {
    "expert_block_launches": 0.7,
    "recurrent_block_launches": 0.7,
    "unfused_block_launches": 0.3,
    "k_quant_unpacking": 0.3,
    "i_quant_unpacking": 0.6,
    "k_quant_scaling": 0.15,
    "recurrent_flops": 30,
    "activation_bytes": 4,
    "expert_activation_bytes": 16,
    "expert_evenness": 0.25,
    "ram_share": 0.8,
    "cpu_vector_share": 0.4,
    "handover_seconds": 100e-6,
    "staging_gbps": 23,
    "cache_tokens": 2.6,
    "pipeline_overlap": 0.8,
    "exchange_seconds": 30e-6,
    "exchange_link_share": 0.9,
    "mtp_acceptance": 0.8,
    "draft_token_seconds": 1e-3,
    "draft_prompt_share": 0.08,
}

# How far a constant is expected to lie from its start, in natural logarithms.
USUAL_SPREAD = 0.5
NARROW_SPREADS = {
    "bandwidth_share": 0.05,
    "ram_share": 0.1,
    "pipeline_overlap": 0.1,
    "mtp_acceptance": 0.05,
    "matrix_factor": 0.15,
    "attention_factor": 0.15,
    "quantized_attention_factor": 0.15,
    "matrix_multiple": 0.25,
    "staging_gbps": 0.2,
    "expert_evenness": 0.2,
}
# The runs of one sweep share a machine and a build, and so most of their error. Its level counts
# once, and its shape is trusted more. Beyond these spreads an error counts less and less.
# Like CPUs with like RAM differ by half, so there the fit is to find the middle and not the best.
LEVEL_SPREADS = {"generation": 0.06, "prompt": 0.12, "ram": 0.25}
SHAPE_SPREADS = {"generation": 0.05, "prompt": 0.1, "ram": 0.15}
_STEP = 1e-4

STARTS = {
    **{
        ("backends", name, column): value
        for name, row in BACKENDS.items()
        for column, value in zip(BACKEND_COLUMNS, row, strict=True)
    },
    **{
        ("architectures", name, column): value
        for name, row in ARCHITECTURES.items()
        for column, value in zip(ARCHITECTURE_COLUMNS, row, strict=True)
    },
    **{("general", name): value for name, value in GENERAL.items()},
}
SPREADS = np.array([NARROW_SPREADS.get(path[-1], USUAL_SPREAD) for path in STARTS])


def as_values(shifts, digits=17):
    """The contents of fitted.py, for these logarithms of value over start."""
    values = {}
    for (path, start), shift in zip(STARTS.items(), shifts, strict=True):
        table = values
        for key in path[:-1]:
            table = table.setdefault(key, {})
        table[path[-1]] = float(f"{start * math.exp(shift):.{digits}g}")
    return values


class Fit:
    """Robust least squares on the logarithms of the speeds, by Gauss-Newton steps."""

    def __init__(self, points, errors):
        """`errors(values, points)` gives the logarithm of estimated over published speed."""
        self.points, self.errors = points, errors
        sweeps = np.array([point.sweep for point in points])
        same_sweep = sweeps[:, None] == sweeps[None, :]
        sizes = same_sweep.sum(axis=1)
        level = same_sweep / sizes[:, None]
        self.split = np.vstack([level, np.eye(len(points)) - level])
        tables = LEVEL_SPREADS, SHAPE_SPREADS
        self.spreads = np.array([table[point.limit] for table in tables for point in points])
        trust = np.array([point.weight for point in points])
        self.weights = np.concatenate([trust / sizes, trust / np.sqrt(sizes)])

    def residuals(self, shifts):
        return np.array(self.errors(as_values(shifts), self.points))

    def slopes(self, shifts):
        base = self.residuals(shifts)
        steps = np.eye(len(shifts)) * _STEP
        return np.array([(self.residuals(shifts + step) - base) / _STEP for step in steps]).T

    def solve(self, kept, slopes, steps=8):
        """From the starting values, on the points that are `kept`. One set of slopes serves."""
        shifts = np.zeros(len(STARTS))
        for _ in range(steps):
            residuals = self.split @ self.residuals(shifts)
            jacobian = self.split @ slopes
            weights = np.tile(kept, 2) * self.weights / (self.spreads**2 + residuals**2)  # Cauchy
            curvature = jacobian.T @ (weights[:, None] * jacobian) + np.diag(SPREADS**-2.0)
            gradient = jacobian.T @ (weights * residuals) + shifts / SPREADS**2
            shifts -= np.linalg.solve(curvature, gradient)
        return shifts
