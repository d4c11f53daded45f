"""Finds the machine's figures: those with which the speed model gives the times that were seen."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from llamafit.core.machine import HOST, Device, Machine, Measurement
from llamafit.core.measurements import with_measurements
from llamafit.core.turn import Turn
from llamafit.launch.tuning.fitting import fit
from llamafit.launch.tuning.stopwatch import Timing
from llamafit.planner.plan import Plan
from llamafit.speed import processors
from llamafit.speed.constants import FITTED
from llamafit.speed.prices import upload_gbps
from llamafit.speed.timer import TurnTimer
from llamafit.speed.turn import Speed

# How far off a figure may be before it is measured, in natural logarithms: 0.7 is a factor of two.
_DOUBTS = {
    "ram_gbps": 1.0,
    "cpu_tflops": 1.5,
    "upload_gbps": 1.5,
    "mapped_upload_gbps": 1.5,
    "bandwidth_gbps": 0.3,
    "tflops": 0.5,
}
_UNKNOWN_DEVICE_DOUBT = 1.0


class Observation(NamedTuple):
    plan: Plan
    timing: Timing


class _Unknown(NamedTuple):
    """One factor, for this figure in each of these places."""

    figure: str
    places: tuple[str, ...]


def learn(machine: Machine, observations: Sequence[Observation]) -> list[Measurement]:
    """Only the figures that the observations determine."""
    now = time.time()

    def scaled(factors: Mapping[_Unknown, float]) -> list[Measurement]:
        return [
            Measurement(place, figure, _present_value(machine, place, figure) * factor, now)
            for (figure, places), factor in factors.items()
            for place in places
        ]

    def predict(factors: Mapping[_Unknown, float]) -> list[float]:
        tried = with_measurements(machine, scaled(factors))
        return [
            seconds
            for plan, timing in observations
            for seconds in _token_seconds(estimate(plan, timing.turn, tried), timing)
        ]

    measured = [s for _, timing in observations for s in _token_seconds(timing, timing)]
    found = scaled(fit(dict(_doubts(machine, observations)), predict, measured))
    return [m._replace(value=float(f"{m.value:.4g}")) for m in found]


def estimate(plan: Plan, turn: Turn, machine: Machine) -> Speed:
    """The speed of this very placement, for another turn and with another machine's figures."""
    devices = {device.name: device for device in machine.all_devices}
    placement = plan.placement._replace(
        devices=tuple(devices[device.name] for device in plan.placement.devices)
    )
    timer = TurnTimer(replace(plan.config, machine=machine), turn)
    return timer.estimate(placement, plan.paged_share)


def _token_seconds(speed: Speed | Timing, seen: Timing) -> list[float]:
    if not seen.generation_tps:
        return [1 / speed.prompt_tps]
    return [1 / speed.prompt_tps, 1 / speed.generation_tps]


def _doubts(
    machine: Machine, observations: Sequence[Observation]
) -> Iterator[tuple[_Unknown, float]]:
    for figure in ("ram_gbps", "cpu_tflops"):
        yield _Unknown(figure, (HOST,)), _DOUBTS[figure]
    leads = (plan.placement.lead for plan, _ in observations)
    for name in dict.fromkeys(lead.name for lead in leads if lead and not lead.integrated):
        for figure in ("upload_gbps", "mapped_upload_gbps"):
            yield _Unknown(figure, (name,)), _DOUBTS[figure]
    for group in _device_groups(machine, observations):
        is_known = all(device.bandwidth_gbps for device in group)
        for figure in ("bandwidth_gbps", "tflops"):
            doubt = _DOUBTS[figure] if is_known else _UNKNOWN_DEVICE_DOUBT
            yield _Unknown(figure, tuple(device.name for device in group)), doubt


def _device_groups(machine: Machine, observations: Sequence[Observation]) -> list[list[Device]]:
    """Cards of one kind share a factor. So do all, unless each kind was also timed alone."""
    used = [
        {device.description for device, start, end in plan.placement.ranges() if start < end}
        for plan, _ in observations
    ]
    kinds = sorted(set[str]().union(*used))
    groups = [[d for d in machine.devices if d.description == kind] for kind in kinds]
    if all({kind} in used for kind in kinds):
        return groups
    return [[device for group in groups for device in group]]


def _present_value(machine: Machine, place: str, figure: str) -> float:
    if place == HOST:
        is_ram = figure == "ram_gbps"
        return processors.host_gbps(machine) if is_ram else machine.assumptions.cpu_tflops
    device = next(device for device in machine.all_devices if device.name == place)
    if figure == "bandwidth_gbps":
        return processors.device_gbps(machine, device)
    if figure == "tflops":
        return processors.device_tflops(machine, device)
    return upload_gbps(machine, device, figure == "mapped_upload_gbps", FITTED)
