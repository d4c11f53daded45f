"""What `check` found: whether the plan held, and the option with which it would have."""

from typing import NamedTuple

from llamafit.core.machine import Measurement
from llamafit.core.units import MIB, round_up
from llamafit.launch.check.meter import PoolReading

_MARGIN_STEP_BYTES = 64 * MIB


class Verdict(NamedTuple):
    readings: list[PoolReading]
    refused: list[str]  # parts of the workload that the server would not do
    failure: str | None = None  # how the server died, or that the driver spilled to RAM
    out_of_memory: bool = False
    tried_margin_bytes: int | None = None  # a wider margin with which it then held
    learnt: tuple[Measurement, ...] = ()  # what went into the profile
    warnings: tuple[str, ...] = ()  # about the profile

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

    def _has_margin(self, reading: PoolReading) -> bool:
        return bool(reading.pool.device) or len(self.readings) == 1
