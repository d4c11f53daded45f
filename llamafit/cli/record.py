"""Records what a launch claims of each device and of the host, for its neighbours to count."""

import time

import psutil

from llamafit.cli.planning import Outcome
from llamafit.machine.neighbours import Launch, Promise, process_start, save
from llamafit.machine.pools import HOST
from llamafit.memory.account import is_mapped, may_repack
from llamafit.memory.weights import repacked_bytes
from llamafit.planner.plan import AT_START, Plan
from llamafit.report.words import summary
from llamafit.server.command import words_of


def record(outcome: Outcome, pid: int) -> Launch:
    plan, chosen = outcome.plan, list(words_of(outcome.command.chosen))
    start = process_start(psutil.Process(pid))
    save(launch := Launch(pid, start, time.time(), summary(plan), chosen, _promises(plan)))
    return launch


def _promises(plan: Plan) -> list[Promise]:
    found = [
        Promise(
            name=device.name,
            identity=device.identity,
            pool=device.pool,
            planned_bytes=pool.planned_bytes,
            start_bytes=pool.bytes_of(*AT_START),
            free_bytes=device.free_bytes + device.promised_bytes,
            context_bytes=0 if device.limited else device.context_bytes,
            mapped_bytes=0,
        )
        for pool in plan.device_pools
        if (device := pool.device) and pool.items
    ]
    machine, items = plan.setup.machine, [i for i in plan.host.items if i.place == HOST]
    host = Promise(
        name=HOST,
        identity=HOST,
        pool=HOST,
        planned_bytes=sum(item.size_bytes for item in items),
        start_bytes=sum(item.size_bytes for item in items if item.when == "start"),
        free_bytes=machine.ram_bytes + machine.promised_bytes,
        context_bytes=0,
        mapped_bytes=_mapped_bytes(plan),
    )
    return [*found, host]


def _mapped_bytes(plan: Plan) -> int:
    setup = plan.setup
    if not is_mapped(setup, plan.placement):
        return 0
    weights = plan.tally[HOST, "weights"]
    if may_repack(setup, plan.placement) and not plan.settings.paging:
        weights -= repacked_bytes(setup.model, setup.machine.arm)
    return max(weights, 0)
