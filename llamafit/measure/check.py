"""`llamafit check`: runs a plan's server to its peak memory use, and compares that with the plan.

It saves what each GPU's driver used in the profile, for later plans.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

from llamafit import storage
from llamafit.hardware.machine import Device, Measurement
from llamafit.hardware.measurements import driver_bytes_after_excess, store_measurements
from llamafit.hardware.nvidia import read_cards
from llamafit.launch import profile
from llamafit.launch.job import Job
from llamafit.launch.start import reserve_memory
from llamafit.launch.steps import ModelLaunch, fetch_files, plan_launch
from llamafit.measure import workload
from llamafit.measure.meter import MemoryMeter, PoolReading, spill_found
from llamafit.measure.server import ServerDiedError, TrialServer, start_private_server
from llamafit.model.sources import ModelFiles
from llamafit.planner.plan import Plan
from llamafit.units import GIB, MIB, Size, round_up

_MARGIN_STEP_BYTES = 64 * MIB
_WIDER_MARGINS = (512 * MIB, GIB, 2 * GIB, 4 * GIB)

# A request's time limit only stops a server that hangs, so it is far above any estimate.
_MIN_LIMIT_S = 120
_SLOWEST_SHARE = 0.05  # of the estimated speed
_SLOWEST_TPS = 20  # for a small model, whose estimate omits the server's overhead


class CheckResult(NamedTuple):
    readings: list[PoolReading]
    refused: list[str]  # the parts of the workload that the server refused
    failure: str | None = None  # how the server died, or that the driver spilled to RAM
    out_of_memory: bool = False
    tried_margin_bytes: int | None = None  # a wider margin with which a retry passed
    learnt: tuple[Measurement, ...] = ()  # the measurements saved in the profile
    warnings: tuple[str, ...] = ()  # about the profile

    @property
    def passed(self) -> bool:
        return not self.failure and not any(reading.over for reading in self.readings)

    @property
    def margin_bytes(self) -> int | None:
        """The --margin with which the check would pass."""
        if self.failure or self.passed:
            return self.tried_margin_bytes
        over = [r for r in self.readings if r.over and self._has_margin(r)]
        return max((round_up(r.excess_bytes + 1, _MARGIN_STEP_BYTES) for r in over), default=None)

    @property
    def ram_bytes(self) -> int | None:
        """The --ram with which the check would pass. With discrete GPUs, RAM has no margin."""
        for reading in self.readings:
            if reading.over and not self._has_margin(reading):
                excess = round_up(reading.excess_bytes, _MARGIN_STEP_BYTES)
                return max(reading.pool.available_bytes - excess, 0)
        return None

    def _has_margin(self, reading: PoolReading) -> bool:
        return bool(reading.pool.device) or len(self.readings) == 1


class CheckObserver(Protocol):
    """Receives the check's progress, to display it."""

    def started(self, launch: ModelLaunch) -> None: ...

    def retrying(self, margin_bytes: int) -> None: ...

    def progress(self) -> contextlib.AbstractContextManager[Callable[[str, float], None]]:
        """Yields a function that takes the stage and the fraction done."""


def run_check(job: Job, observer: CheckObserver) -> tuple[ModelLaunch, CheckResult | None]:
    """Runs the check and saves its measurements. The result is None if no server was started."""
    job, files = fetch_files(job)
    launch, result = _run_once(job, files, observer)
    if not result:
        return launch, None
    completed = None if result.failure else result
    if result.out_of_memory and (found := _find_passing_margin(job, files, launch, observer)):
        margin_bytes, completed = found
        result = result._replace(tried_margin_bytes=margin_bytes)
    return launch, _save_driver_usage(launch.plan, result, completed)


def _run_once(
    job: Job, files: ModelFiles, observer: CheckObserver, is_retry: bool = False
) -> tuple[ModelLaunch, CheckResult | None]:
    """Plans, starts one server, and measures it under the workload."""
    with contextlib.ExitStack() as stack:
        with storage.launch_lock():
            launch, cards = plan_launch(job, files), read_cards()
            if job.options.dry_run or not launch.may_start:
                return launch, None
            plan = launch.plan
            more_flags: list[tuple[str, ...]] = list(workload.SERVER_FLAGS)
            if not plan.inputs.model.traits.cache:
                more_flags.append(("--embeddings",))
            server = stack.enter_context(
                start_private_server(launch.command, job.build, job.environment, more_flags)
            )
            meter = MemoryMeter(reserve_memory(launch, server.process.pid, is_trial=True), cards)
        if not is_retry:
            observer.started(launch)
        try:
            with meter.running(), observer.progress() as advance:
                server.wait_until_ready()
                refused = _run_workload(server, plan, advance)
            meter.finish(plan, job.list_devices)
        except ServerDiedError as error:
            return launch, CheckResult(meter.readings(plan), [], str(error), error.out_of_memory)
        readings = meter.readings(plan)
        # CUDA's managed memory moves by design, and NVML does not count it for the process.
        is_managed = "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in job.environment
        spill = None if is_managed else spill_found(plan, readings, server.process.pid)
        return launch, CheckResult(readings, refused, spill, out_of_memory=bool(spill))


def _run_workload(
    server: TrialServer, plan: Plan, advance: Callable[[str, float], None]
) -> list[str]:
    """Sends the workload's requests and reports progress. Returns what the server refused."""
    total, done, refused = sum(step.work for step in workload.steps(plan)), 0, {}
    for step in workload.steps(plan):
        advance(step.stage, done / total)
        limit_s = _time_limit_s(plan, step)
        try:
            status, reply = server.call(step.path, step.body, limit_s)
        except TimeoutError:
            server.require_no_failed_allocation()
            if spill := spill_found(plan, [], server.process.pid):
                raise ServerDiedError(spill, out_of_memory=True) from None
            why = f"{step.stage}: the server did not answer in {limit_s:.0f} s, and was stopped."
            raise ServerDiedError(why, out_of_memory=False) from None
        if status != 200:
            refused[step.stage] = f"{step.stage} got HTTP {status}: {reply:.160}"
        done += step.work
    server.require_no_failed_allocation()
    return list(refused.values())


def _time_limit_s(plan: Plan, step: workload.Step) -> float:
    return _MIN_LIMIT_S + step.work / min(plan.speed.prompt_tps * _SLOWEST_SHARE, _SLOWEST_TPS)


def _find_passing_margin(
    job: Job, files: ModelFiles, failed: ModelLaunch, observer: CheckObserver
) -> tuple[int, CheckResult] | None:
    """Retries with wider margins until one passes. A crash does not show how much was missing."""
    widest = max(pool.margin_bytes for pool in failed.plan.pools)
    for margin in (margin for margin in _WIDER_MARGINS if margin > widest):
        observer.retrying(margin)
        options = replace(job.options, margin=Size(margin), force=False)
        _, result = _run_once(replace(job, options=options), files, observer, is_retry=True)
        if result is None:
            return None
        if result.passed:
            return margin, result
    return None


def _save_driver_usage(
    plan: Plan, result: CheckResult, completed: CheckResult | None
) -> CheckResult:
    """Saves the drivers' memory use in the profile, and adds it to the result.

    `completed` is the run that did not fail: `result` itself, or a retry with a wider margin."""
    if not completed:
        return result
    machine = plan.inputs.machine
    found = dict(_measured_driver_bytes(plan, completed))
    is_explained = plan.is_tight or any(_explains_failure(plan, *entry) for entry in found.items())
    if result.margin_bytes and not is_explained:
        # No GPU's reading explains the failure, so attribute the extra margin to the drivers.
        for device in plan.placement.devices:
            lacking_bytes = max(result.margin_bytes - device.margin_bytes, 0)
            found[device] = plan.inputs.machine.allowed_driver_bytes(device) + lacking_bytes
    # Only raise a saved figure, since another model may have made the driver load more kernels.
    measurements = [
        Measurement(device.name, "driver_bytes", size_bytes, time.time())
        for device, size_bytes in found.items()
        if size_bytes > (machine.measured(device.name, "driver_bytes") or 0)
    ]
    if not measurements:
        return result
    saved, warnings = profile.update(
        lambda stored: store_measurements(stored, machine, measurements)
    )
    return result._replace(learnt=tuple(measurements) if saved else (), warnings=tuple(warnings))


def _explains_failure(plan: Plan, device: Device, driver_bytes: int) -> bool:
    return driver_bytes > plan.inputs.machine.allowed_driver_bytes(device) + device.margin_bytes


def _measured_driver_bytes(plan: Plan, completed: CheckResult) -> Iterator[tuple[Device, int]]:
    """The driver's memory use on each GPU whose reading differs from the plan."""
    devices = {device.name: device for device in plan.inputs.machine.all_devices}
    for reading in completed.readings:
        device = devices.get(reading.pool.name)
        if not device or reading.measured_bytes is None:
            continue
        pool, allowed_bytes = reading.pool, plan.inputs.machine.allowed_driver_bytes(device)
        excess_bytes = reading.measured_bytes - pool.planned_bytes
        scratch_bytes = pool.bytes_of("scratch")
        if excess_bytes > 0:
            yield device, driver_bytes_after_excess(allowed_bytes, excess_bytes, scratch_bytes)
        elif excess_bytes + scratch_bytes < 0 and _is_exact(reading, completed):
            yield device, allowed_bytes + excess_bytes + scratch_bytes


def _is_exact(reading: PoolReading, result: CheckResult) -> bool:
    """True if only the driver or the scratch pool can explain a reading below the plan."""
    others = (item for item in reading.pool.items if item.kind not in ("driver", "scratch"))
    return not result.refused and all(item.source == "measured" for item in others)
