"""Holds the plan's devices against those that the server really takes, and spares full cards."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from llamafit.core.machine import HOST, Device, Machine
from llamafit.core.probe_result import ProbeError, ProbeResult
from llamafit.core.visibility import showing_only
from llamafit.launch.job import Job
from llamafit.machine.budgets import with_device_budgets
from llamafit.machine.selection import after_probe, distinct_gpus
from llamafit.server import probe
from llamafit.server.arguments import Argument
from llamafit.server.command import argument_for

_NAMING_DEVICES = ("devices", "device", "overrides")  # the ends of such flags' keys


class OtherDevicesError(Exception):
    """The server left out a device of the plan."""

    def __init__(self, used: Collection[str]) -> None:
        self.used = used


def with_devices(job: Job, machine: Machine, devices: Sequence[Device]) -> Machine:
    """The machine with these as its listed devices, and its choice among them made anew."""
    relisted = replace(machine, devices=tuple(devices), others=())
    chosen = with_device_budgets(relisted, job.options, job.request)
    # One model of several has only a share of --vram, which must not grow back to all of it.
    shares = {device.name: device.free_bytes for device in devices if device.limited}
    kept = (
        replace(device, free_bytes=min(device.free_bytes, shares[device.name]))
        if device.name in shares
        else device
        for device in chosen.devices
    )
    return replace(chosen, devices=tuple(kept))


def with_servers_choice(job: Job, machine: Machine, used: Collection[str]) -> Machine:
    return with_devices(job, machine, after_probe(machine.as_listed, used))


def surveyed(job: Job, shards: Sequence[str], machine: Machine) -> Machine:
    """Where a kind is a guess, the server is left to choose once: it knows which GPU is which."""
    gpus = distinct_gpus(machine.as_listed)
    in_doubt = len(gpus) > 1 and any(gpu.kind_is_guessed for gpu in gpus)
    if not in_doubt or not all(gpu.can_open for gpu in gpus) or job.request.placement.devices:
        return machine
    try:
        result = measure(job, shards, [argument_for("-c", "256")], machine, ())
    except (ProbeError, probe.RefusedError):
        return machine  # the plan's own probe will say what is wrong
    used = result.rows.keys() - {HOST}
    return with_servers_choice(job, machine, used) if used else machine


def check_devices(result: ProbeResult, planned: Sequence[Device], machine: Machine) -> None:
    """Only a plan that uses every listed device leaves the choice to the server."""
    used, names = result.rows.keys() - {HOST}, tuple(device.name for device in planned)
    if names == machine.listed and not machine.has_doubtful_devices and set() < used < set(names):
        raise OtherDevicesError(used)


def measure(
    job: Job,
    shards: Sequence[str],
    arguments: Sequence[Argument],
    machine: Machine,
    planned: Sequence[Device],
) -> ProbeResult:
    """A probe of a newer build opens every card, used or not, so it is not shown the full ones."""
    server = job.server()
    hardware = [(device.name, device.description) for device in machine.as_listed]
    full = [device for device in machine.as_listed if not device.can_open]
    if not full:
        return probe.measure(server, shards, arguments, hardware)
    if needed := [device.name for device in planned if not device.can_open]:
        raise ProbeError(f"cannot open {needed[0]}, which is full")
    cards = [device for device in machine.as_listed if device.backend == full[0].backend]
    shown = [index for index, card in enumerate(cards) if card.can_open]
    new_names = {cards[old].name: cards[new].name for new, old in enumerate(shown)}
    environment = {**server.environment, **showing_only(shown, server.environment)}
    # Named, since -mg and -ts would otherwise count among the cards that are shown.
    named = [argument_for("--device", ",".join(device.name for device in planned) or "none")]
    if job.request.placement.split_mode == "none":
        named.append(argument_for("-mg", "0" if planned else "-1"))
    keys = {argument.key for argument in named}
    kept = [argument for argument in arguments if argument.key not in keys]
    renamed = [_renamed(argument, new_names) for argument in (*kept, *named)]
    result = probe.measure(
        replace(server, environment=environment), shards, renamed, [*hardware, shown]
    )
    old_names = {new: old for old, new in new_names.items()}
    return result._replace(rows={old_names.get(at, at): row for at, row in result.rows.items()})


def _renamed(argument: Argument, names: Mapping[str, str]) -> Argument:
    if not (argument.key or "").endswith(_NAMING_DEVICES):
        return argument
    by_lower = {old.lower(): new for old, new in names.items()}

    def rename(word: str) -> str:
        return re.sub(r"[A-Za-z]+\d+", lambda name: by_lower.get(name[0].lower(), name[0]), word)

    return argument._replace(words=tuple(map(rename, argument.words)))
