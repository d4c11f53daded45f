"""What `check` found: planned against measured, and the option that would have held."""

from typing import NamedTuple

from llamafit.proof.meter import Reading
from llamafit.report import words
from llamafit.report.as_json import Object
from llamafit.report.page import BAD, GOOD, QUIET, Page, styled, titles
from llamafit.report.table import gib
from llamafit.units import MIB, format_size, round_up

_MARGIN_STEP_BYTES = 64 * MIB


class Verdict(NamedTuple):
    readings: list[Reading]
    refused: list[str]  # parts of the workload that the server would not do
    failure: str | None = None  # how the server died
    out_of_memory: bool = False
    tried_margin_bytes: int | None = None  # a wider margin with which it then held

    @property
    def held(self) -> bool:
        return not self.failure and not any(reading.over for reading in self.readings)

    @property
    def margin_bytes(self) -> int | None:
        """The --margin that would have held."""
        if self.failure or self.held:
            return self.tried_margin_bytes
        over = [r for r in self.readings if r.over and self._has_margin(r)]
        return max((round_up(r.excess_bytes + 1, _MARGIN_STEP_BYTES) for r in over), default=None)

    @property
    def ram_bytes(self) -> int | None:
        """Beside discrete cards the host has no margin: a lower --ram leaves it the room."""
        for reading in self.readings:
            if reading.over and not self._has_margin(reading):
                excess = round_up(reading.excess_bytes, _MARGIN_STEP_BYTES)
                return max(reading.pool.available_bytes - excess, 0)
        return None

    def _has_margin(self, reading: Reading) -> bool:
        return bool(reading.pool.device) or len(self.readings) == 1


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
    page.warnings(verdict.refused)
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
        page.prose(f"The host went over. --ram {ram // MIB}M would leave room for that.", 0, BAD)


def verdict_object(verdict: Verdict) -> Object:
    return {
        "held": verdict.held,
        "measured": {reading.pool.name: reading.measured_bytes for reading in verdict.readings},
        "failure": verdict.failure,
        "margin_needed": verdict.margin_bytes,
        "ram_needed": verdict.ram_bytes,
        "untested": verdict.refused,
    }
