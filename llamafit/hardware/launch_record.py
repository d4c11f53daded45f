"""What is stored of one launch: its process, its memory, its plan and what became of it.

`launch/record.py` reads and writes the files. A field that is added needs a default, so that the
records of earlier releases still open.
"""

import contextlib
from dataclasses import dataclass
from typing import Annotated

import psutil
from msgspec import Meta, Struct, field

from llamafit.hardware.exit_cause import ExitCause, KillCounts
from llamafit.hardware.linux import read_boot_id
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.metrics import Metrics
from llamafit.units import StoredNumber, StoredTime

_BOOT_TIME_ERROR_S = 5  # Linux gives it in whole seconds, and it moves as the clock is corrected

Rate = Annotated[float, Meta(ge=1e-9, le=1e15)]


@dataclass(frozen=True)
class Reservation:
    """The memory that one launch reserves on one device, or on the host."""

    name: str
    identity: str
    pool: str
    planned_bytes: StoredNumber
    start_bytes: StoredNumber  # the part that is allocated while the model loads
    free_bytes: StoredNumber  # before the launch
    context_bytes: StoredNumber  # the CUDA context, which is not included in planned_bytes
    mapped_bytes: StoredNumber  # the part that is mapped from the model's file
    carved_bytes: StoredNumber = 0  # the part that is in an iGPU's carve-out, and so not in RAM
    description: str = ""  # such as RTX 3090; empty for RAM and for a remote GPU
    pci_address: str | None = None  # of an AMD or Intel card on Linux
    is_limited: bool = False  # free_bytes is a limit, such as --vram, and not what was free
    room_bytes: StoredNumber = 0  # the extra room that the plan left, after an earlier failure
    # For one model's card: what the plan allows the driver and the scratch pool, and the key under
    # which the profile keeps that driver's figure.
    driver_bytes: StoredNumber = 0
    scratch_bytes: StoredNumber = 0
    profile_key: str | None = None


class Rates(Struct, frozen=True):
    """Tokens a second, in an empty context and in a full one."""

    empty: Rate
    full: Rate

    def at(self, share: float) -> float:
        """The rate with this share of the context filled. A token's time grows evenly with it."""
        return 1 / ((1 - share) / self.empty + share / self.full)


class PlannedModel(Struct, frozen=True):
    """What the plan promised for one model."""

    name: str
    ram_weight_bytes: StoredNumber
    slots: StoredNumber
    conversation_tokens: StoredNumber
    saved_tokens: StoredNumber  # the longest conversation that the prompt cache keeps
    context_is_given: bool = False  # by the user
    generates: bool = True
    prompt_rates: Rates | None = None  # None where the GPU's speed is not known
    reply_rates: Rates | None = None
    users: StoredNumber = 1  # at once, for each of whom the replies are that fast
    # With a draft: the tokens that a step should yield, and its time over that of a plain step.
    tokens_per_step: Rate = 1
    step_cost: Rate | None = None


class Setup(Struct, frozen=True):
    """What was started, to compare it with what it does and with the start before."""

    key: str = ""  # the same at each start of one model, or of one router
    title: str = ""
    build: str = ""
    gpus: tuple[str, ...] = ()  # all that the server listed, used or not
    models: tuple[PlannedModel, ...] = ()
    log_file: str | None = None
    is_forced: bool = False  # it did not fit, so nothing is to be learnt from it
    may_ask_metrics: bool = False  # False if that could wake a model, or keep it awake
    changes: tuple[str, ...] = ()  # since the start before, such as "the build was 11669"


class Reading(Struct, frozen=True):
    """A model's /metrics as `status` last saw them."""

    pid: int  # a router's model counts from zero each time that it is loaded
    metrics: Metrics
    read_at: StoredTime
    # The speed of the latest replies, and the totals from which the next such speed is taken.
    recent_tps: Rate | None = None
    counted: Metrics | None = None


class LaunchRecord(Struct, frozen=True):
    pid: int
    process_start: float  # together with the PID, this identifies the process within one boot
    started_at: StoredTime
    summary: str
    flags: list[str]  # only llamafit's choices: the user's flags may contain secrets
    reservations: list[Reservation] = field(name="promises")
    kill_counts: KillCounts = field(default_factory=KillCounts)  # when it was last seen to answer
    is_router: bool = False  # a router loads no model itself; its child processes do
    # Releases up to 0.3.0 stored none of the rest.
    boot_id: str | None = None  # only on Linux
    is_trial: bool = False  # started by `check` or `tune`, and so no part of the history
    setup: Setup = Setup()
    readings: dict[str, Reading] = field(default_factory=dict)  # by the model's name
    end: ExitCause | None = None  # as it was known when llamafit first found the server gone

    @property
    def cards(self) -> list[Reservation]:
        """The reservations on GPUs that have memory of their own, and that the plan uses."""
        return [each for each in self.reservations if each.pool != HOST and each.planned_bytes]

    @property
    def can_teach(self) -> bool:
        """True if later plans may learn from it: it was served with a plan that fitted."""
        return bool(self.setup.key) and not (self.setup.is_forced or self.is_trial)

    @property
    def has_other_boot_id(self) -> bool:
        return self.boot_id is not None and self.boot_id != read_boot_id()

    def process(self, may_be_zombie: bool = False) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            process = psutil.Process(self.pid)
            if self._is_of(process) and (may_be_zombie or process.status() != psutil.STATUS_ZOMBIE):
                return process
        return None

    def _is_of(self, process: psutil.Process) -> bool:
        """A service gets much the same PID and start time at each boot, so those are not enough."""
        if self.has_other_boot_id or abs(process_start(process) - self.process_start) >= 0.5:
            return False
        if process.create_time() < self.started_at + _BOOT_TIME_ERROR_S:
            return True
        # It seems younger than its record: the machine was restarted, or only the clock was set.
        return bool(self.flags) and " ".join(self.flags) in " ".join(process.cmdline())

    def pids(self) -> set[int]:
        """Of the server and its children."""
        children = []
        with contextlib.suppress(psutil.Error):
            if process := self.process():
                children = process.children(recursive=True)
        return {self.pid, *(child.pid for child in children)}


def process_start(process: psutil.Process) -> float:
    """The process's start time.

    On Linux it is relative to boot, so setting the clock has no effect.
    """
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)
