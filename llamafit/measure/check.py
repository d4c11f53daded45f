"""`llamafit check`: starts a plan, drives it to its peak, and compares that with the plan."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

from llamafit import storage
from llamafit.advice import Advice, Warn
from llamafit.hardware.machine import Device, Measurement
from llamafit.hardware.measurements import store_measurements
from llamafit.hardware.nvidia import read_cards
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch, fetch, plan_launch
from llamafit.launch.record import record_plan
from llamafit.measure import profile, workload
from llamafit.measure.meter import MemoryMeter, PoolReading, spill_found
from llamafit.measure.server import ServerDiedError, TrialServer, start_private_server
from llamafit.model.sources import ModelFiles
from llamafit.planner.plan import Plan
from llamafit.units import GIB, MIB, Size, round_up

_MARGIN_STEP_BYTES = 64 * MIB

_WIDER_MARGINS = (512 * MIB, GIB, 2 * GIB, 4 * GIB)

# A request's time limit is there to end a server that hangs, so it is far beyond any estimate.
_LEAST_LIMIT_S = 120
_SLOWEST_SHARE = 0.05  # of the estimated speed
_SLOWEST_TPS = 20  # for a small model, whose estimate leaves out the server's own work

# A card reports the driver and the scratch pool as one figure, and the plan may have allowed
# more for the pool than it took. Up to this much of that allowance is put down to the driver.
_DOUBTFUL_SCRATCH_BYTES = 64 * MIB


class CheckResult(NamedTuple):
    readings: list[PoolReading]
    refused: list[Advice]  # parts of the workload that the server would not do
    failure: str | None = None  # how the server died, or that the driver spilled to RAM
    out_of_memory: bool = False
    tried_margin_bytes: int | None = None  # a wider margin with which it then held
    learnt: tuple[Measurement, ...] = ()  # what went into the profile
    warnings: tuple[Advice, ...] = ()  # about the profile

    @property
    def passed(self) -> bool:
        return not self.failure and not any(reading.over for reading in self.readings)

    @property
    def margin_bytes(self) -> int | None:
        """The --margin that would have held."""
        if self.failure or self.passed:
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


class CheckObserver(Protocol):
    """Whoever shows how the check goes."""

    def started(self, planned: PlannedLaunch) -> None: ...

    def retrying(self, margin_bytes: int) -> None: ...

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        """Gives a function that takes the stage and the share that is done."""


def run_check(job: Job, observer: CheckObserver) -> tuple[PlannedLaunch, CheckResult | None]:
    """No verdict: nothing was started."""
    files = fetch(job)
    if isinstance(files, PlannedLaunch):
        return files, None
    planned, result = _try(job, files, observer)
    if not result:
        return planned, None
    survivor = None if result.failure else result
    if result.out_of_memory and (found := _margin_that_holds(job, files, planned, observer)):
        margin_bytes, survivor = found
        result = result._replace(tried_margin_bytes=margin_bytes)
    return planned, learn(planned.plan, result, survivor)


def _try(
    job: Job, files: ModelFiles, observer: CheckObserver, is_retry: bool = False
) -> tuple[PlannedLaunch, CheckResult | None]:
    with contextlib.ExitStack() as stack:
        with storage.launch_lock():
            planned, cards = plan_launch(job, files), read_cards()
            if job.options.dry_run or not planned.may_start(job):
                return planned, None
            plan = planned.plan
            more_flags: list[tuple[str, ...]] = list(workload.SERVER_FLAGS)
            if not plan.inputs.model.traits.cache:
                more_flags.append(("--embeddings",))
            running = stack.enter_context(
                start_private_server(planned.command, job.build, job.environment, more_flags)
            )
            meter = MemoryMeter(record_plan(plan, planned.command, running.server.pid), cards)
        if not is_retry:
            observer.started(planned)
        try:
            with meter.running(), observer.progress() as advance:
                running.wait_until_ready()
                refused = _work(running, plan, advance)
            meter.finish(plan, job.list_devices)
        except ServerDiedError as death:
            return planned, CheckResult(meter.readings(plan), [], str(death), death.out_of_memory)
        readings = meter.readings(plan)
        # Managed memory is made to move, and NVML does not count it as the process's.
        is_managed = "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in job.environment
        spill = None if is_managed else spill_found(plan, readings, running.server.pid)
        return planned, CheckResult(readings, refused, spill, out_of_memory=bool(spill))


def _work(running: TrialServer, plan: Plan, advance: Callable[[str, float], None]) -> list[Advice]:
    """Reports each stage and the share that is done. Returns what the server refused."""
    total, done, refused = sum(step.work for step in workload.steps(plan)), 0, {}
    for step in workload.steps(plan):
        advance(step.stage, done / total)
        limit_s = _time_limit_s(plan, step)
        try:
            status, reply = running.call(step.path, step.body, limit_s)
        except TimeoutError:
            running.require_no_failed_allocation()
            if spill := spill_found(plan, [], running.server.pid):
                raise ServerDiedError(spill, out_of_memory=True) from None
            why = f"{step.stage}: the server did not answer in {limit_s:.0f} s, and was stopped."
            raise ServerDiedError(why, out_of_memory=False) from None
        if status != 200:
            refused[step.stage] = Advice(
                Warn.REQUEST_REFUSED, stage=step.stage, status=status, reply=reply
            )
        done += step.work
    running.require_no_failed_allocation()
    return list(refused.values())


def _time_limit_s(plan: Plan, step: workload.Step) -> float:
    return _LEAST_LIMIT_S + step.work / min(plan.speed.prompt_tps * _SLOWEST_SHARE, _SLOWEST_TPS)


def _margin_that_holds(
    job: Job, files: ModelFiles, failed: PlannedLaunch, observer: CheckObserver
) -> tuple[int, CheckResult] | None:
    """A server that died does not tell how much it lacked, so wider margins are tried."""
    widest = max(pool.margin_bytes for pool in failed.plan.pools)
    for margin in (margin for margin in _WIDER_MARGINS if margin > widest):
        observer.retrying(margin)
        options = replace(job.options, margin=Size(margin), force=False)
        _, result = _try(replace(job, options=options), files, observer, is_retry=True)
        if result is None:
            return None
        if result.passed:
            return margin, result
    return None


def learn(plan: Plan, result: CheckResult, survivor: CheckResult | None) -> CheckResult:
    """`survivor` is the run that lived to its end: `verdict` itself, or one with a wider margin."""
    if not survivor:
        return result
    machine = plan.inputs.machine
    found = dict(_measured(plan, survivor))
    if result.margin_bytes and not any(_explains_failure(plan, *entry) for entry in found.items()):
        # No card shows the excess, so all that is known is the margin that made up for it.
        for device in plan.placement.devices:
            lacking_bytes = max(result.margin_bytes - device.margin_bytes, 0)
            found[device] = _allowed_bytes(plan, device) + lacking_bytes
    # Another model may have made the driver load more of its kernels, so a figure only rises.
    measurements = [
        Measurement(device.name, "driver_bytes", size_bytes, time.time())
        for device, size_bytes in found.items()
        if size_bytes > (machine.measured(device.name, "driver_bytes") or 0)
    ]
    if not measurements:
        return result
    saved, warnings = profile.update(lambda kept: store_measurements(kept, machine, measurements))
    return result._replace(learnt=tuple(measurements) if saved else (), warnings=tuple(warnings))


def _allowed_bytes(plan: Plan, device: Device) -> int:
    return plan.inputs.machine.driver_bytes(device) - _context_bytes(device)


def _context_bytes(device: Device) -> int:
    """Under --vram, the plan and the reading both include what opening the device takes."""
    return device.context_bytes if device.limited else 0


def _explains_failure(plan: Plan, device: Device, driver_bytes: int) -> bool:
    return driver_bytes > _allowed_bytes(plan, device) + device.margin_bytes


def _measured(plan: Plan, survivor: CheckResult) -> Iterator[tuple[Device, int]]:
    devices = {device.name: device for device in plan.inputs.machine.all_devices}
    for reading in survivor.readings:
        device = devices.get(reading.pool.name)
        if not device or reading.measured_bytes is None:
            continue
        pool, allowed_bytes = reading.pool, _allowed_bytes(plan, device)
        least_bytes = allowed_bytes + reading.measured_bytes - pool.planned_bytes
        scratch_bytes = pool.bytes_of("scratch")
        if least_bytes > allowed_bytes:
            yield device, least_bytes + min(scratch_bytes, _DOUBTFUL_SCRATCH_BYTES)
        elif least_bytes + scratch_bytes < allowed_bytes and _is_exact(reading, survivor):
            yield device, least_bytes + scratch_bytes


def _is_exact(reading: PoolReading, result: CheckResult) -> bool:
    """Whether a reading below the plan can only be the driver's doing, or the scratch pool's."""
    others = (item for item in reading.pool.items if item.kind not in ("driver", "scratch"))
    return not result.refused and all(item.source == "measured" for item in others)
