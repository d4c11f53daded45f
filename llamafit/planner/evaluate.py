"""Turns one choice of settings into a whole plan."""

from dataclasses import replace

from llamafit.machine.pools import HOST, Device
from llamafit.memory.account import Account, is_mapped, may_repack
from llamafit.memory.growth import Limits
from llamafit.memory.setup import Placement, Settings, Setup, Tally
from llamafit.planner import speed
from llamafit.planner.limits import choose_limits
from llamafit.planner.placement import kept_devices, overfull, place
from llamafit.planner.plan import Plan

_PAGING_CACHE_SHARE = 0.1  # of RAM: all the rest is better spent on experts
_LEAST_RESIDENT_SHARE = 0.1  # of the host's experts; with less, every token waits for the disk


def evaluate(setup: Setup, settings: Settings, whole: bool = False) -> Plan | None:
    """The plan may be short of host RAM. None: the devices cannot hold what they must."""
    account = Account(setup, settings)
    whole = whole or setup.request.gpu_only
    plan = None
    for devices in _device_choices(account):
        if placement := place(account, devices, whole):
            plan = _with_pipelining(account, placement)
            if plan.fits:
                break
    return plan


def evaluate_anyway(setup: Setup, settings: Settings) -> Plan:
    """As `evaluate`, with a plan that overfills its devices in place of None."""
    account = Account(setup, settings)
    return evaluate(setup, settings) or complete(account, overfull(account))


def _device_choices(account: Account) -> list[list[Device]]:
    """A card that is slower than the host is only used when its memory is needed."""
    machine = account.setup.machine
    kept, host_gbps = kept_devices(account, machine.devices), speed.host_gbps(machine)
    useful = [d for d in machine.devices if d.name in kept or speed.device_gbps(d) > host_gbps]
    everything = list(machine.devices)
    return [useful, everything] if useful and useful != everything else [everything]


def can_pipeline(setup: Setup, placement: Placement) -> bool:
    """Whether the server would run the cards as a pipeline (the constructor of llama_context)."""
    request = setup.request
    return (
        len(placement.devices) > 1
        and sum(placement.counts) == setup.units
        and request.split_mode == "layer"
        and request.kv_offload
        and not (placement.moved or request.overrides)
    )


def _with_pipelining(account: Account, placement: Placement) -> Plan:
    """It speeds up long prompts for four copies of the inputs, so it gets memory that is spare."""
    plan = complete(account, placement)
    if can_pipeline(account.setup, placement):
        pipelined = complete(account, placement._replace(pipelined=True))
        if pipelined.fits and (pipelined.limits.cache_ram_mib or not plan.limits.cache_ram_mib):
            return pipelined
    return plan


def complete(account: Account, placement: Placement) -> Plan:
    """Add the host's caches and the speed to a placement."""
    setup, settings, saved = account.setup, account.settings, account.saved
    clock, tally = speed.Clock(setup, settings), account.tally(placement)
    bare = Plan(setup, settings, placement, tally, saved, Limits(0, 0), clock.token_s(placement))
    room = bare.host.available_bytes - bare.host.margin_bytes - bare.host.planned_bytes
    pageable = _pageable_bytes(account, placement) if settings.paging else 0
    spare = room + int(pageable * (1 - _LEAST_RESIDENT_SHARE))
    cache_room = max(room, min(spare, int(bare.host.available_bytes * _PAGING_CACHE_SHARE)))
    limits = choose_limits(setup, saved, cache_room if pageable else room)

    caches = Tally()
    caches[HOST, "checkpoints"] = saved.checkpoints_bytes(limits)
    caches[HOST, "prompt_cache"] = saved.prompt_cache_bytes(limits)
    plan = replace(bare, tally=tally + caches, limits=limits)
    if room < caches.total() <= spare:
        paged = caches.total() - room
        tally = plan.tally - Tally({(HOST, "weights"): paged})
        return replace(
            plan, tally=tally, paged_bytes=paged, token_s=clock.token_s(placement, paged / pageable)
        )
    return plan


def _pageable_bytes(account: Account, placement: Placement) -> int:
    """The host's experts, if they are pages of the file that the system may drop."""
    setup, layout = account.setup, account.layout
    request = setup.request
    locked = request.mlock or "mlock" in (request.load_mode or "")
    repacked = request.repack and may_repack(setup, placement)
    if locked or repacked or not is_mapped(setup, placement):
        return 0
    in_host_layers = (piece for piece in layout.experts if piece.unit < placement.first)
    pieces = (*in_host_layers, *(piece for piece in placement.moved if piece.expert))
    return layout.placed_expert_bytes + sum(piece.size_bytes for piece in pieces)
