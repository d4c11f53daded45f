"""What `check` found: planned against measured, and the option that would have held."""

from llamafit.measure.check import Verdict
from llamafit.report import words
from llamafit.report.as_json import JsonObject
from llamafit.report.page import BAD, GOOD, QUIET, Page, styled, titles
from llamafit.report.table import gib
from llamafit.units import MIB, format_size


def show_verdict(page: Page, verdict: Verdict) -> None:
    rows = [titles("GiB", "Planned", "Margin", "Measured", "")]
    for reading in verdict.readings:
        pool, measured = reading
        if measured is None:
            result = styled("nothing reports its use", QUIET)
        elif reading.over:
            result = styled(f"{format_size(reading.excess_bytes)} over the plan", BAD)
        else:
            result = styled("" if verdict.failure else "held", GOOD)
        sizes = (
            gib(pool.planned_bytes),
            gib(pool.margin_bytes),
            "" if measured is None else gib(measured),
        )
        rows.append([words.pool_title(pool), *sizes, result])
    page.table(rows, "<>>><")
    page.line()
    page.warnings([*verdict.refused, *verdict.warnings])
    if verdict.failure:
        page.prose(verdict.failure, 0, BAD)
    if verdict.held:
        whole = not verdict.refused and all(r.measured_bytes is not None for r in verdict.readings)
        page.prose(f"The plan held{'' if whole else ', as far as it was measured'}.", 0, GOOD)
    elif margin := verdict.margin_bytes:
        how = "held in a further run" if verdict.failure else "would have held"
        page.prose(f"The plan did not hold. --margin {margin // MIB}M {how}.", 0, BAD)
    elif verdict.out_of_memory:
        page.prose("No wider --margin held either. Try a shorter context or a smaller quant.", 0)
    if (ram := verdict.ram_bytes) is not None:
        page.prose(f"RAM went over. --ram {ram // MIB}M would leave room for that.", 0, BAD)
    if verdict.learnt:
        taken = (f"{format_size(int(m.value))} on {m.place}" for m in verdict.learnt)
        kept = f"Kept for later plans: the driver takes {', '.join(taken)}."
        page.prose(kept if verdict.held else f"{kept} They need no --margin for that.", 0)


def verdict_object(verdict: Verdict) -> JsonObject:
    return {
        "held": verdict.held,
        "measured": {reading.pool.name: reading.measured_bytes for reading in verdict.readings},
        "failure": verdict.failure,
        "margin_needed": verdict.margin_bytes,
        "ram_needed": verdict.ram_bytes,
        "untested": verdict.refused,
        "learnt": [measurement._asdict() for measurement in verdict.learnt],
    }
