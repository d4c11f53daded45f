"""Describes a launch for its record: the build, the GPUs, and what each plan promises."""

import os
from collections.abc import Iterable
from dataclasses import replace

from llamafit import storage
from llamafit.hardware.chips import short_name
from llamafit.hardware.launch_record import PlannedModel, Rates, Reservation, Setup
from llamafit.hardware.machine import Device, Machine
from llamafit.hardware.measurements import driver_key
from llamafit.hardware.programs import pci_address_of
from llamafit.launch.hidden_cards import cards_only_opened
from llamafit.launch.job import Job
from llamafit.launch.wording import has_rates, title
from llamafit.llamacpp.arguments import given_path
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.settings import Settings
from llamafit.memory.loading import is_mapped
from llamafit.model.shape import Model
from llamafit.planner.plan import AT_START, Plan
from llamafit.speed.timer import TurnTimer


def model_key(model: Model) -> str:
    """Return a key that is the same for this file under any path or name."""
    return storage.digest((model.name, model.quant, model.size_bytes))


def router_key(job: Job) -> str:
    """Return a key that is the same for each router of this folder and preset."""
    paths = (
        given_path(job.arguments, row) for row in (Settings.models_dir, Settings.models_preset)
    )
    return storage.digest([path and os.path.abspath(path) for path in paths])


def setup_of_model(job: Job, plan: Plan) -> Setup:
    name, key = title(plan.inputs.model), model_key(plan.inputs.model)
    models = [planned_model(name, plan)]
    return describe_setup(job, name, key, plan.inputs.machine, models, is_forced=plan.is_refused)


def describe_setup(
    job: Job,
    name: str,
    key: str = "",
    machine: Machine | None = None,
    models: Iterable[PlannedModel] = (),
    may_sleep: bool = False,
    is_forced: bool = False,
) -> Setup:
    """`may_sleep` is for a --sleep-idle-seconds that the job's own settings would not show."""
    server, log_file = job.found.server, job.settings.log_file
    devices = machine.as_listed if machine else []
    may_sleep = may_sleep or job.settings.sleep_idle_seconds >= 0
    return Setup(
        key=key,
        title=name,
        build=server.version if server else "",
        gpus=tuple(_gpu_name(device) for device in devices if not device.traits.is_remote),
        models=tuple(models),
        log_file=os.path.abspath(log_file) if log_file else None,
        is_forced=is_forced,
        may_ask_metrics=not may_sleep or bool(server and job.build.metrics_let_it_sleep),
    )


def _gpu_name(device: Device) -> str:
    return short_name(device.description) or device.name


def planned_model(name: str, plan: Plan) -> PlannedModel:
    prompt_rates = reply_rates = None
    if has_rates(plan):
        empty, full = plan.empty_speed, plan.full_speed
        prompt_rates = Rates(empty.prompt_tps, full.prompt_tps)
        if plan.config.generates:
            reply_rates = Rates(empty.generation_tps, full.generation_tps)
    timer = TurnTimer(plan.config, plan.turn)
    return PlannedModel(
        name=name,
        ram_weight_bytes=plan.ram_weight_bytes,
        slots=plan.config.cache.slots,
        conversation_tokens=plan.conversation_tokens,
        saved_tokens=plan.saved_tokens,
        context_is_given=plan.config.context_is_given,
        generates=plan.config.generates,
        prompt_rates=prompt_rates,
        reply_rates=reply_rates,
        users=plan.turn.users,
        tokens_per_step=timer.tokens_per_step,
        step_cost=timer.step_cost(plan.placement, plan.paged_share),
    )


def reservations_for(plan: Plan) -> tuple[Reservation, ...]:
    """Return what a server for one model reserves on each GPU and in RAM."""
    machine, reservations = plan.inputs.machine, []
    for pool in plan.device_pools:
        if (device := pool.device) and pool.items:
            can_map = device.traits.wraps_mapped_file
            maps_weights = can_map and is_mapped(plan.config, plan.placement)
            reservation = replace(
                reserve_device(machine, device, pool.planned_bytes, pool.bytes_of(*AT_START)),
                context_bytes=0 if device.limited else device.context_bytes,
                mapped_bytes=pool.bytes_of("weights") if maps_weights else 0,
                driver_bytes=machine.allowed_driver_bytes(device),
                scratch_bytes=pool.bytes_of("scratch"),
                profile_key=driver_key(machine, device),
            )
            reservations.append(reservation)
    for card in cards_only_opened(plan):
        opened = reserve_device(machine, card, 0, 0)
        reservations.append(replace(opened, context_bytes=card.context_bytes))
    in_ram = [item for item in plan.host.items if item.place == HOST]
    ram = reserve_ram(
        machine,
        sum(item.size_bytes for item in in_ram),
        start_bytes=sum(item.size_bytes for item in in_ram if item.when == "start"),
        mapped_bytes=plan.mapped_bytes,
    )
    return *reservations, ram


def reserve_device(
    machine: Machine, device: Device, planned_bytes: int, start_bytes: int
) -> Reservation:
    is_local_card = not (device.integrated or device.traits.is_remote)
    return Reservation(
        name=device.name,
        identity=device.identity,
        pool=device.pool,
        planned_bytes=planned_bytes,
        start_bytes=start_bytes,
        free_bytes=device.free_bytes + device.reserved_bytes,
        context_bytes=0,
        mapped_bytes=0,
        carved_bytes=device.carved_bytes(planned_bytes),
        description="" if device.traits.is_remote else short_name(device.description),
        pci_address=pci_address_of(device) if is_local_card and not device.uuid else None,
        is_limited=device.limited,
        room_bytes=machine.extra_room.get(device.name, 0),
    )


def reserve_ram(
    machine: Machine, planned_bytes: int, start_bytes: int = 0, mapped_bytes: int = 0
) -> Reservation:
    return Reservation(
        name=HOST,
        identity=HOST,
        pool=HOST,
        planned_bytes=planned_bytes,
        start_bytes=start_bytes,
        free_bytes=machine.ram_bytes + machine.reserved_bytes,
        context_bytes=0,
        mapped_bytes=mapped_bytes,
        is_limited=machine.ram_given,
        room_bytes=machine.extra_room.get(HOST, 0),
    )
