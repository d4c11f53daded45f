"""Learns from a dry run what the header did not tell."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from llamafit.machine.pools import HOST
from llamafit.memory.account import Account
from llamafit.memory.setup import Correction, Setup
from llamafit.planner.evaluate import complete
from llamafit.planner.plan import Plan
from llamafit.units import MIB

_AGREES = 0.02  # of the cache; within this the computed shape of it is taken to be right


class Row(NamedTuple):
    """One line of the server's memory breakdown. Its figures are rounded down to whole MiB."""

    model_bytes: int
    context_bytes: int
    compute_bytes: int


@dataclass(frozen=True)
class Measurement:
    rows: dict[str, Row]  # by place
    plain_cache_bytes: int | None  # the cache that has a cell for each token, if it was logged
    flash: bool = True  # False: the build turned flash attention off


def corrected(plan: Plan, measurement: Measurement) -> Plan:
    """The same flags, with the measured figures in place of ours and the host's caches redone."""
    setup = replace(plan.setup, correction=Correction(flash=plan.setup.correction.flash))
    setup = replace(setup, correction=_cache_shape(setup, plan, measurement))
    # The dry run never maps the file, which decides whether a tied embedding is counted twice.
    as_run = replace(setup, request=replace(setup.request, mmap=False, load_mode=None))
    tally = Account(as_run, plan.settings).tally(plan.placement)

    residuals = {}
    for place, row in measurement.rows.items():
        compute = row.compute_bytes
        if place == HOST and setup.machine.blas and not plan.placement.devices:
            compute //= 2  # the BLAS backend shares the CPU's buffer, and reports it again
        cache_kind = "kv" if tally[place, "kv"] or not tally[place, "recurrent"] else "recurrent"
        for kind, ours, theirs in (
            ("weights", tally[place, "weights"], row.model_bytes),
            (cache_kind, tally[place, "kv"] + tally[place, "recurrent"], row.context_bytes),
            ("compute", tally[place, "compute"], compute),
        ):
            if not theirs <= ours < theirs + MIB:
                residuals[place, kind] = theirs + MIB - 1 - ours
    setup = replace(setup, correction=replace(setup.correction, residuals=residuals))
    return replace(complete(Account(setup, plan.settings), plan.placement), measured=True)


def _cache_shape(setup: Setup, plan: Plan, measurement: Measurement) -> Correction:
    """Split the measured cache into a part that grows with the context and one that does not."""
    caches = Account(setup, plan.settings).caches
    ours = caches.kv_before[-1] + caches.recurrent_before[-1]
    theirs = sum(row.context_bytes for row in measurement.rows.values())
    theirs -= setup.request.expert_cache_mib * MIB
    rounding = len(measurement.rows) * MIB
    if abs(theirs - ours) <= ours * _AGREES + rounding and not setup.model.traits.needs_dry_run:
        return setup.correction
    plain = measurement.plain_cache_bytes or 0
    # Whatever is not the plain cache may be in a checkpoint, so that bounds one from above.
    state_bytes = theirs - plain + rounding if theirs - plain > 0 else 0
    unscaled = replace(setup, correction=replace(setup.correction, state_bytes=0))
    ours_plain = Account(unscaled, plan.settings).caches.kv_before[-1]
    return replace(setup.correction, kv_scale=plain / (ours_plain or 1), state_bytes=state_bytes)
