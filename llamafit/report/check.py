"""What `check` found: planned against measured, and the option with which the plan would pass."""

from llamafit.measure.check import CheckResult
from llamafit.report import words
from llamafit.report.as_json import JsonObject
from llamafit.report.page import BAD, GOOD, QUIET, Page, styled, titles
from llamafit.report.table import gib
from llamafit.units import MIB, format_size


def show_check(page: Page, result: CheckResult) -> None:
    rows = [titles("GiB", "Planned", "Margin", "Measured", "")]
    for reading in result.readings:
        pool, measured = reading
        if measured is None:
            outcome = styled("nothing reports its use", QUIET)
        elif reading.over:
            outcome = styled(f"{format_size(reading.excess_bytes)} over the plan", BAD)
        else:
            outcome = styled("" if result.failure else "passed", GOOD)
        sizes = (
            gib(pool.planned_bytes),
            gib(pool.margin_bytes),
            "" if measured is None else gib(measured),
        )
        rows.append([words.pool_title(pool), *sizes, outcome])
    page.table(rows, "<>>><")
    page.line()
    page.warnings([*result.refused, *result.warnings])
    if result.failure:
        page.prose(result.failure, 0, BAD)
    if result.passed:
        is_complete = not result.refused and all(
            r.measured_bytes is not None for r in result.readings
        )
        page.prose(
            f"The plan passed{'' if is_complete else ', as far as it was measured'}.", 0, GOOD
        )
    elif margin := result.margin_bytes:
        how = "passed in a further run" if result.failure else "would have passed"
        page.prose(f"The plan failed. --margin {margin // MIB}M {how}.", 0, BAD)
    elif result.out_of_memory:
        page.prose("No wider --margin passed either. Try a shorter context or a smaller quant.", 0)
    if (ram := result.ram_bytes) is not None:
        page.prose(f"RAM went over. --ram {ram // MIB}M would leave room for that.", 0, BAD)
    if result.learnt:
        taken = (f"{format_size(int(m.value))} on {m.place}" for m in result.learnt)
        kept = f"Kept for later plans: the driver takes {', '.join(taken)}."
        page.prose(kept if result.passed else f"{kept} They need no --margin for that.", 0)


def check_object(result: CheckResult) -> JsonObject:
    return {
        "held": result.passed,
        "measured": {reading.pool.name: reading.measured_bytes for reading in result.readings},
        "failure": result.failure,
        "margin_needed": result.margin_bytes,
        "ram_needed": result.ram_bytes,
        "untested": list(result.refused),
        "learnt": [measurement._asdict() for measurement in result.learnt],
    }
