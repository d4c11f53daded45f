"""Leaves more memory free for a model or a router that once lacked it.

`learning.py` says how much. It is never a reason to refuse a model, or to read experts from disk.
"""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from llamafit.hardware.machine import Machine, place_name
from llamafit.launch.job import Job
from llamafit.launch.setup import model_key
from llamafit.llamacpp.backends import HOST
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.search import best_plan
from llamafit.text import and_list
from llamafit.units import format_size

_SHARES = (1, 0.75, 0.5, 0.25, 0.125)


def leave_extra_room(job: Job, inputs: PlanInputs) -> PlanInputs:
    """Return the inputs with as much of the model's extra room as it can spare."""
    for machine in machines_with_room(job, model_key(inputs.model), inputs.machine):
        roomy = replace(inputs, machine=machine)
        plan = best_plan(roomy)
        if plan and (not plan.paged_bytes or _pages_anyway(inputs)):
            return roomy
    return inputs


def _pages_anyway(inputs: PlanInputs) -> bool:
    plan = best_plan(inputs)
    return not plan or plan.paged_bytes > 0


def machines_with_room(job: Job, key: str, machine: Machine) -> Iterator[Machine]:
    """Yield the machine with all of the room and a warning of it, and then with ever less."""
    room = job.profile.profile.rooms.get(key)
    if not room or not machine.parts:  # it was described, and not detected
        return
    places = {device.identity: device.name for device in machine.devices} | {HOST: HOST}
    cause = "ran out of memory" if room.failed_at else "took more than planned"
    wanted = {at: size for at, size in room.sizes.items() if at in places and size > 0}
    for share in _SHARES if wanted else ():
        sizes = {at: int(size * share) for at, size in wanted.items()}
        more = [f"{format_size(n)} more of {place_name(places[at])}" for at, n in sizes.items()]
        warning = (
            f"An earlier start {cause}, so this plan leaves {and_list(more)} free. "
            "`llamafit tune --forget` undoes that."
        )
        yield structs.replace(machine.leave_free(sizes), warnings=(*machine.warnings, warning))
