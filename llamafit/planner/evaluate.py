"""Turns one candidate into a whole plan."""

from dataclasses import replace

from llamafit.core.machine import HOST, Device
from llamafit.memory.account import MemoryAccount
from llamafit.memory.loading import pageable_bytes
from llamafit.memory.placement import Placement, Tally
from llamafit.memory.snapshots import HostCacheLimits
from llamafit.memory.vulkan import attention_falls_to_cpu
from llamafit.planner import choices
from llamafit.planner.host_caches import choose_limits
from llamafit.planner.inputs import Candidate, PlanInputs, resolve
from llamafit.planner.placement import overfull, place
from llamafit.planner.plan import Plan
from llamafit.planner.split_search import Evaluation, kept_devices, kept_open_bytes
from llamafit.speed.processors import device_gbps, host_gbps
from llamafit.speed.timer import TurnTimer

_PAGING_CACHE_SHARE = 0.1  # of RAM: all the rest is better spent on experts
_LEAST_RESIDENT_SHARE = 0.1  # of the host's experts; with less, every token waits for the disk


def evaluation_of(inputs: PlanInputs, candidate: Candidate) -> Evaluation:
    config = resolve(inputs, candidate)
    turn = inputs.turn.within(config.cache.slot_tokens)
    if inputs.users:
        turn = turn._replace(users=inputs.users.conversations)
    return Evaluation(inputs, candidate, MemoryAccount(config), TurnTimer(config, turn))


def evaluate(inputs: PlanInputs, candidate: Candidate, whole: bool = False) -> Plan | None:
    """The plan may be short of RAM. None: the devices cannot hold what they must.

    `whole`: nothing may move to the host that the user did not put there.
    """
    evaluation, plan = evaluation_of(inputs, candidate), None
    if attention_falls_to_cpu(evaluation.account.config) and _could_be_smaller(inputs, candidate):
        return None
    whole = whole or inputs.request.placement.gpu_only
    for devices in _device_choices(evaluation):
        if placement := place(evaluation, devices, whole):
            plan = _with_pipelining(evaluation, placement)
            if plan.fits:
                return _with_best_link_first(evaluation, plan, devices, whole)
    return plan


def _could_be_smaller(inputs: PlanInputs, candidate: Candidate) -> bool:
    """Whether llamafit chose this context or this micro-batch, and could choose a smaller one."""
    if candidate.ubatch > choices.first_ubatch(inputs, candidate.context):
        return True
    return not choices.pinned_context(inputs) and candidate.context > choices.useful_context(inputs)


def _with_best_link_first(
    evaluation: Evaluation, plan: Plan, devices: list[Device], whole: bool
) -> Plan:
    """The first card does every upload, so its link sets the speed of prompts."""
    lead, asked, projector = (
        plan.placement.lead,
        plan.inputs.request.placement,
        plan.config.projector,
    )
    is_order_pinned = asked.devices or asked.split or asked.split_mode != "layer"
    # Newer builds put the projector on whichever card is named first.
    if (
        not lead
        or not plan.spilled_bytes
        or is_order_pinned
        or (projector and projector.place != HOST)
    ):
        return plan
    local = [device for device in devices if not device.traits.is_remote]
    best = max(local, key=lambda device: device.link_gbps or 0)
    if not lead.link_gbps or (best.link_gbps or 0) <= lead.link_gbps:
        return plan
    order = sorted(devices, key=lambda device: (not device.traits.is_remote, device is not best))
    placement = place(evaluation, order, whole)
    other = placement and complete(evaluation, placement)
    return other if other and other.fits and other.cost < plan.cost else plan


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
        keeps_prompt_cache = pipelined.limits.cache_ram_mib or not plan.limits.cache_ram_mib
        keeps_cards_open = all(
            pool.spare_bytes >= kept_open_bytes(evaluation, pool.device)
            for pool in pipelined.device_pools
            if pool.device and pool.items
        )
        if pipelined.fits and keeps_prompt_cache and keeps_cards_open:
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
        turn=timer.turn,
        speed=timer.estimate(placement),
    )
    room = bare.host.spare_bytes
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
        return replace(
            plan, tally=tally, paged_bytes=paged, paged_share=paged / pageable, speed=speed
        )
    return plan
