"""What the system and the records say of each launch. No server is asked here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llamafit.hardware.exit_cause import ExitCause
from llamafit.hardware.launch_record import LaunchRecord, PlannedModel, Reading
from llamafit.hardware.nvidia import NvmlCard, read_cards
from llamafit.hardware.reservations import reported_bytes
from llamafit.launch.learning import UsedBytes, find_end
from llamafit.launch.record import launches
from llamafit.llamacpp.address import Address, address_of


@dataclass
class ModelStatus:
    name: str
    state: str  # docs/json.md lists them
    planned: PlannedModel | None = None
    reading: Reading | None = None
    is_current: bool = False  # or else the reading is an earlier one
    exit_code: int | None = None  # of a router's model that died

    @property
    def estimated_prompt_tps(self) -> float | None:
        rates = self.planned and self.planned.prompt_rates
        return rates.at(self.filled_share / 2) if rates else None

    @property
    def estimated_generation_tps(self) -> float | None:
        """The estimate for half of the longest request so far, where the average token lies."""
        rates = self.planned and self.planned.reply_rates
        return rates.at(self.filled_share / 2) if rates else None

    @property
    def filled_share(self) -> float:
        """The share of the context that the longest request has filled."""
        if not self.reading or not self.planned:
            return 0
        return min(
            self.reading.metrics.longest_tokens / max(self.planned.conversation_tokens, 1), 1
        )


@dataclass(eq=False)
class ServerStatus:
    record: LaunchRecord
    state: str  # docs/json.md lists them
    used_bytes: UsedBytes | None = None  # None for a server that has ended
    address: Address | None = None  # where a running server listens
    end: ExitCause | None = None
    cards: Sequence[NvmlCard] = ()
    models: list[ModelStatus] = field(default_factory=list)  # one, unless it is a router
    is_router: bool = False
    refuses_us: bool = False  # it wants an API key, and got no right one
    findings: list[str] = field(default_factory=list)

    @property
    def is_running(self) -> bool:
        return self.used_bytes is not None

    @property
    def busiest_model(self) -> ModelStatus:
        """The model that has read the most, which stands for a router's speed."""

        def tokens(model: ModelStatus) -> float:
            return model.reading.metrics.read_tokens if model.reading else -1

        return max(self.models, key=tokens, default=ModelStatus("", self.state))


class Status(NamedTuple):
    servers: Sequence[ServerStatus]  # those that run, or else the last launch
    history: Sequence[ServerStatus]  # the oldest first, and with those that run
    profile_warnings: Sequence[str]


def read_launches() -> list[ServerStatus]:
    """Return the running servers and those that have ended, the oldest first."""
    records = [(record, record.process()) for record in launches()]
    cards = read_cards() if any(process and record.cards for record, process in records) else []
    statuses = []
    for record, process in records:
        if process:
            used, address = reported_bytes(record, cards), address_of(record.pid)
            status = ServerStatus(record, "running" if address else "starting", used, address)
        elif record.is_trial:
            continue
        else:
            status = ServerStatus(record, "ended", end=record.end or find_end(record))
        status.cards, status.is_router = cards, record.is_router
        status.models = _models_of(record, status.state)
        statuses.append(status)
    return statuses


def _models_of(record: LaunchRecord, server_state: str) -> list[ModelStatus]:
    planned = {model.name: model for model in record.setup.models}
    if record.is_router:
        names, state = list(planned), "unloaded"
    else:
        names, state = [record.setup.title], server_state
    return [ModelStatus(n, state, planned.get(n), record.readings.get(n)) for n in names]


def running_or_last(statuses: Sequence[ServerStatus]) -> Sequence[ServerStatus]:
    return [status for status in statuses if status.is_running] or statuses[-1:]
