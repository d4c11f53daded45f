"""Finds out whether times can be trusted: the machine was idle, and a repeat gave the same."""

import contextlib
import re
import time
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

import psutil

from llamafit.hardware.cpu import allowed_cpus
from llamafit.hardware.machine import Machine
from llamafit.hardware.nvidia import card_of, read_cards
from llamafit.measure.stopwatch import Timing

_SAMPLE_S = 0.3
_GPU_SAMPLE_S = 1.0  # NVML averages over this long at most
# The server's threads wait for each other, so a few busy CPUs slow all of them.
_BUSY_CPU_SHARE = 0.2
_LEAST_BUSY_CPUS = 0.5  # an idle desktop takes less
_BUSY_GPU_PERCENT = 50

_MOST_SPREAD = 1.15  # between the speeds of two runs
_MOST_DRAFTED_SPREAD = 1.5  # the speed of a drafted reply depends on its text


class CpuWatch:
    """Measures what other programs than this one and its server have used since it was made.

    `server_pids` are for a server that is no child of this process."""

    def __init__(self, server_pids: Collection[int] = ()) -> None:
        self._cpus, self._server_pids = allowed_cpus(), server_pids
        self._began, self._used_s = time.monotonic(), self._others_seconds()

    def doubt(self) -> str | None:
        percent = self.busy_percent()
        return _busy_warning(percent, "the CPU") if percent else None

    def wait_for_sample(self) -> None:
        time.sleep(max(self._began + _SAMPLE_S - time.monotonic(), 0))

    def busy_percent(self) -> float | None:
        """Return the others' share of the CPUs, or None if it is too small to slow a server."""
        elapsed_s = max(time.monotonic() - self._began, _SAMPLE_S)  # the clocks tick coarsely
        busy_cpus = (self._others_seconds() - self._used_s) / elapsed_s
        if busy_cpus < max(_LEAST_BUSY_CPUS, len(self._cpus) * _BUSY_CPU_SHARE):
            return None
        return min(100 * busy_cpus / len(self._cpus), 100)

    def _others_seconds(self) -> float:
        seconds = 0.0
        for cpu, times in enumerate(psutil.cpu_times(percpu=True)):
            if cpu in self._cpus:
                seconds += times.user + times.system
                # `steal` is what a virtual machine has lost to its neighbours.
                seconds += getattr(times, "nice", 0) + getattr(times, "steal", 0)
        own = psutil.Process()
        for pid in {
            own.pid,
            *(child.pid for child in own.children(recursive=True)),
            *self._server_pids,
        }:
            with contextlib.suppress(psutil.Error):
                used = psutil.Process(pid).cpu_times()
                seconds -= used.user + used.system
        return seconds


def doubt_about_cpu() -> str | None:
    watch = CpuWatch()
    watch.wait_for_sample()
    return watch.doubt()


def doubt_about_gpus(machine: Machine) -> str | None:
    """Ask before any server runs, since NVML does not tell whose work it is."""
    if not _busy_gpu(machine):
        return None
    time.sleep(_GPU_SAMPLE_S)  # a desktop has short bursts
    return _busy_gpu(machine)


def _busy_gpu(machine: Machine) -> str | None:
    cards = read_cards()
    for device in machine.devices:
        card = card_of(device, cards)
        if card and card.busy_percent >= _BUSY_GPU_PERCENT:
            return _busy_warning(card.busy_percent, device.name)
    return None


def _busy_warning(percent: float, name: str) -> str:
    return (
        f"Other programs are using {percent:.0f}% of {name}. What is timed meanwhile is not saved. "
        "Tune again when the machine is idle."
    )


def distinct_doubts(doubts: Iterable[str]) -> list[str]:
    """Return each doubt once. Of those that differ only in a percentage, the last is kept."""
    return list({re.sub(r"\d+%", "", doubt): doubt for doubt in doubts}.values())


def doubt_about_runs(timings: Sequence[Timing], drafts: bool) -> str | None:
    """Return a warning unless two of these runs of one turn agree, in both their speeds."""
    if len(timings) < 2:
        return "What was timed only once is not saved. Give it more --minutes."
    most_reply_spread = _MOST_DRAFTED_SPREAD if drafts else _MOST_SPREAD
    for one, other in combinations(timings, 2):
        prompts_agree = _spread(one.prompt_tps, other.prompt_tps) <= _MOST_SPREAD
        if prompts_agree and _spread(one.generation_tps, other.generation_tps) <= most_reply_spread:
            return None
    return (
        f"Runs of the same turn were over {_MOST_SPREAD - 1:.0%} apart, so their times are not "
        "saved. Tune again when the machine is idle and cool."
    )


def _spread(one: float, other: float) -> float:
    return max(one / other, other / one) if one and other else 1
