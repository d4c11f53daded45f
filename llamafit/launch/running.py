"""The servers that llamafit has started, and what they use now."""

from typing import NamedTuple

from llamafit.machine import neighbours
from llamafit.machine.neighbours import LaunchRecord
from llamafit.machine.nvml import read_cards


class ServerStatus(NamedTuple):
    record: LaunchRecord
    used_bytes: dict[str, int | None] | None  # by pool; None for a server that has ended


def server_statuses() -> list[ServerStatus]:
    """Those that are running, or else the last one that ran."""
    records = neighbours.launches()
    running = [record for record in records if record.process()]
    if not running:
        return [ServerStatus(record, None) for record in records[-1:]]
    cards = read_cards()
    return [ServerStatus(record, neighbours.resident_bytes(record, cards)) for record in running]
