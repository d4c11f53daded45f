"""Turns one candidate into a whole plan."""

from dataclasses import replace

from llamafit.core.machine import HOST, Device
from llamafit.memory.account import MemoryAccount
from llamafit.memory.loading import pageable_bytes
from llamafit.memory.placement import Placement, Tally
from llamafit.memory.snapshots import HostCacheLimits
from llamafit.planner.host_caches import choose_limits
from llamafit.planner.inputs import Candidate, PlanInputs, resolve
from llamafit.planner.placement import overfull, place
from llamafit.planner.plan import Plan
from llamafit.planner.split_search import Evaluation, kept_devices
from llamafit.speed.processors import device_gbps, host_gbps
from llamafit.speed.timer import TurnTimer

_PAGING_CACHE_SHARE = 0.1  # of RAM: all the rest is better spent on experts
_LEAST_RESIDENT_SHARE = 0.1  # of the host's experts; with less, every token waits for the disk


def evaluation_of(inputs: PlanInputs, candidate: Candidate) -> Evaluation:
    config = resolve(inputs, candidate)
    return Evaluation(inputs, candidate, MemoryAccount(config), TurnTimer(config, inputs.turn))


def evaluate(inputs: PlanInputs, candidate: Candidate, whole: bool = False) -> Plan | None:
    """The plan may be short of RAM. None: the devices cannot hold what they must.

    `whole`: nothing may move to the host that the user did not put there.
    """
    evaluation, plan = evaluation_of(inputs, candidate), None
    for devices in _device_choices(evaluation):
        if placement := place(evaluation, devices, whole or inputs.request.placement.gpu_only):
            plan = _with_pipelining(evaluation, placement)
            if plan.fits:
                break
    return plan


def evaluate_anyway(inputs: PlanInputs, candidate: Candidate) -> Plan:
    """As `evaluate`, with a plan that overfills its devices in place of None."""
    if plan := evaluate(inputs, candidate):
        return plan
    evaluation = evaluation_of(inputs, candidate)
    return complete(evaluation, overfull(evaluation))


def _device_choices(evaluation: Evaluation) -> list[list[Device]]:
    """A card that is slower than the host is only used when its memory is needed."""
    machine = evaluation.inputs.machine
    everything, kept = list(machine.devices), kept_devices(evaluation, machine.devices)
    useful = [
        device
        for device in everything
        if device.name in kept or device_gbps(machine, device) > host_gbps(machine)
    ]
    return [useful, everything] if useful and useful != everything else [everything]


def can_pipeline(inputs: PlanInputs, placement: Placement) -> bool:
    """Whether the server would run the cards as a pipeline (the constructor of llama_context)."""
    request = inputs.request
    return (
        len(placement.devices) > 1
        and sum(placement.counts) == inputs.model.layer_count
        and request.placement.split_mode == "layer"
        and request.cache.offload
        and not (placement.moved or request.placement.overrides)
    )


def _with_pipelining(evaluation: Evaluation, placement: Placement) -> Plan:
    """It speeds up long prompts for four copies of the inputs, so it gets memory that is spare."""
    plan = complete(evaluation, placement)
    if can_pipeline(evaluation.inputs, placement):
        pipelined = complete(evaluation, placement._replace(pipelined=True))
        if pipelined.fits and (pipelined.limits.cache_ram_mib or not plan.limits.cache_ram_mib):
            return pipelined
    return plan


def complete(evaluation: Evaluation, placement: Placement) -> Plan:
    """Add the host's caches and the speed to a placement."""
    inputs, candidate, account, timer = evaluation
    config, snapshot = account.config, account.snapshot
    bare = Plan(
        inputs=inputs,
        candidate=candidate,
        config=config,
        placement=placement,
        tally=account.tally(placement),
        snapshot=snapshot,
        limits=HostCacheLimits(0, 0),
        speed=timer.estimate(placement),
    )
    room = bare.host.available_bytes - bare.host.margin_bytes - bare.host.planned_bytes
    pageable = pageable_bytes(config, placement) if config.paging else 0
    spare = room + int(pageable * (1 - _LEAST_RESIDENT_SHARE))
    cache_room = max(room, min(spare, int(bare.host.available_bytes * _PAGING_CACHE_SHARE)))
    limits = choose_limits(inputs, snapshot, cache_room if pageable else room)

    caches = Tally()
    caches[HOST, "checkpoints"] = snapshot.checkpoints_bytes(limits)
    caches[HOST, "prompt_cache"] = snapshot.prompt_cache_bytes(limits)
    plan = replace(bare, tally=bare.tally + caches, limits=limits)
    if room < caches.total() <= spare:
        paged = caches.total() - room
        tally = plan.tally - Tally({(HOST, "weights"): paged})
        speed = timer.estimate(placement, paged / pageable)
        return replace(plan, tally=tally, paged_bytes=paged, speed=speed)
    return plan
