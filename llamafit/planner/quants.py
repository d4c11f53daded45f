"""Compares the quants of one model on one machine."""

from typing import NamedTuple

from llamafit.planner.choices import minimum_context
from llamafit.planner.plan import Plan

_LOSSLESS_BITS = 9  # past 8 bits and their scales, a larger file is only slower
_SPILLING_BITS = 5.2  # what is worth its size once the CPU has to read it


class Quant(NamedTuple):
    tag: str
    path: str
    plan: Plan


def best(quants: list[Quant]) -> Quant | None:
    """The largest that stays on the GPUs; else a middling one that is in memory; else any."""
    fitting = sorted(
        (q for q in quants if q.plan.fits), key=lambda q: q.plan.inputs.model.size_bytes
    )
    sound = [
        quant
        for quant in fitting
        if not quant.plan.paged_bytes
        and quant.plan.candidate.context
        >= (quant.plan.inputs.request.cache.context or minimum_context(quant.plan.inputs))
    ]
    on_gpus = [q for q in sound if q.plan.gpu_layers and q.plan.whole]
    for group, most_bits in ((on_gpus, _LOSSLESS_BITS), (sound, _SPILLING_BITS)):
        if worthwhile := [q for q in group if q.plan.inputs.model.bits_per_weight <= most_bits]:
            return worthwhile[-1]
    return next(iter(on_gpus or sound or fitting), None)
