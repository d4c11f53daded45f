"""The servers that llamafit has started, and what they use now."""

from typing import NamedTuple

from llamafit.machine import neighbours
from llamafit.machine.fate import Fate, fate_of
from llamafit.machine.neighbours import LaunchRecord
from llamafit.machine.nvml import read_cards
from llamafit.server.address import addresses_of


class ServerStatus(NamedTuple):
    record: LaunchRecord
    used_bytes: dict[str, int | None] | None  # by pool; None for a server that has ended
    addresses: tuple[str, ...] = ()  # where a running one listens
    fate: Fate | None = None  # of one that has ended


def server_statuses() -> list[ServerStatus]:
    """Those that are running, or else the last one that ran."""
    records = neighbours.launches()
    running = [record for record in records if record.process()]
    if not running:
        return [
            ServerStatus(record, None, fate=fate_of(record.kill_counts, record.started_at))
            for record in records[-1:]
        ]
    cards = read_cards()
    return [
        ServerStatus(record, neighbours.resident_bytes(record, cards), addresses_of(record.pid))
        for record in running
    ]
