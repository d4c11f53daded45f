"""Leaves more memory free for a model or a router that once lacked it.

`learning.py` says how much. What was learnt in passing is never a reason to refuse a model, or to
read experts from disk: a command that has worked goes on working.
"""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from llamafit.hardware.machine import Machine, place_name
from llamafit.hardware.measurements import ExtraRoom, driver_key
from llamafit.launch.job import Job
from llamafit.launch.setup import model_key
from llamafit.llamacpp.backends import HOST
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.search import best_plan
from llamafit.text import and_list
from llamafit.units import format_size

_SHARES = (1, 0.9, 0.75, 0.5, 0.25, 0.125, 0)
_DRIVER_SHARES = (0.875, 0.75, 0.5, 0)
_CAUSES = {
    "error": "ran out of memory",
    "kill": "may have been killed for lack of RAM",
    "excess": "took more than planned",
}
_FORGET = "`llamafit tune --forget` undoes that."
_LOWER_IT = "A lower -c, or fewer flags of your own, would make room."


def leave_extra_room(job: Job, inputs: PlanInputs) -> PlanInputs:
    """Return the inputs with as much as the model can spare of what was learnt."""
    for machine in machines_with_room(job, model_key(inputs.model), inputs.machine):
        roomy = replace(inputs, machine=machine)
        plan = best_plan(roomy)
        if plan and (not plan.paged_bytes or _pages_anyway(inputs)):
            return roomy
    for machine in _machines_with_smaller_drivers(job, inputs):
        tight = replace(inputs, machine=machine)
        if best_plan(tight):
            return tight
    return inputs


def _pages_anyway(inputs: PlanInputs) -> bool:
    plan = best_plan(inputs)
    return not plan or plan.paged_bytes > 0


def machines_with_room(job: Job, key: str, machine: Machine) -> Iterator[Machine]:
    """Yield the machine with all of the room and a warning of it, and then with ever less."""
    rooms = _rooms_by_place(job, key, machine)
    if not rooms:
        return
    cause = _CAUSES[max(rooms.values(), key=lambda room: room.learnt_at).cause]
    for share in _SHARES:
        sizes = {place: int(room.size_bytes * share) for place, room in rooms.items()}
        more = and_list(f"{format_size(n)} more of {place_name(at)}" for at, n in sizes.items())
        warning = f"An earlier start {cause}, so this plan leaves {more} free. {_FORGET}"
        if not share:
            warning = f"An earlier start {cause}, and this command has no memory to spare. "
            warning += _LOWER_IT
        elif share < 1:
            warning += f" It should leave more, but this command cannot spare it. {_LOWER_IT}"
        yield _add_warning(machine.leave_free(sizes), warning)


def _rooms_by_place(job: Job, key: str, machine: Machine) -> dict[str, ExtraRoom]:
    if not machine.parts:  # it was described, and not detected
        return {}
    places = {device.identity: device.name for device in machine.devices} | {HOST: HOST}
    rooms = {}
    for identity, room in job.profile.profile.rooms.get(key, {}).items():
        if identity in places and room.size_bytes > 0 and not room.has_expired:
            rooms[places[identity]] = room
    return rooms


def _machines_with_smaller_drivers(job: Job, inputs: PlanInputs) -> Iterator[Machine]:
    """If nothing fits, yield the machine with ever less for the drivers that launches showed."""
    machine, names = inputs.machine, []
    for device in machine.devices:
        figures = job.profile.profile.figures.get(driver_key(machine, device) or "", {})
        if "driver_bytes" in figures and figures["driver_bytes"].is_from_launch:
            names.append(device.name)
    if not names or best_plan(inputs):
        return
    warning = (
        f"An earlier server took more of {and_list(names)} than this command can allow for, so it "
        f"may run out of memory. {_LOWER_IT}"
    )
    for share in _DRIVER_SHARES:
        measurements = []
        for each in machine.measurements:
            if each.place not in names or each.figure != "driver_bytes":
                measurements.append(each)
            elif share:
                measurements.append(each._replace(value=each.value * share))
        yield _add_warning(structs.replace(machine, measurements=tuple(measurements)), warning)


def _add_warning(machine: Machine, warning: str) -> Machine:
    return structs.replace(machine, warnings=(*machine.warnings, warning))
