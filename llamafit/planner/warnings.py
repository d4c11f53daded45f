"""Finds what the user should know about a plan before relying on it."""

from collections.abc import Iterator
from typing import NamedTuple

from llamafit.advice import Advice, Reason, Warn
from llamafit.hardware.machine import place_name
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.cache_types import is_quantized
from llamafit.llamacpp.settings import Settings
from llamafit.memory.vulkan import max_cells_without_flash
from llamafit.planner.choices import announced_context, given_context, needs_f16, needs_whole_input
from llamafit.planner.plan import Plan
from llamafit.planner.ram_caches import choose_limits, needed_checkpoints
from llamafit.planner.rereading import cache_ram_mib_for, saved_tokens
from llamafit.speed.pass_times import FLASH_TYPES, cuda_lacks_kernel
from llamafit.units import MIB

_SHORT_CONTEXT = 4096


class RereadCost(NamedTuple):
    saved_tokens: int  # a longer conversation is read again
    seconds: float  # to read a full one


def warnings(plan: Plan) -> list[Advice]:
    found = [*plan.inputs.machine.warnings, *plan.warnings]
    for check in (_memory, _kv_cache, _batch, _drafting, _threads, _weights_in_ram, _ram_caches):
        found += check(plan)
    if not plan.is_refused:
        found += [*_lost_conversations(plan), *_missing_checkpoints(plan)]
    return found if plan.is_refused else [*found, *plan.hints]  # a refusal shows the hints itself


def _memory(plan: Plan) -> Iterator[Advice]:
    for pool in plan.device_pools:
        device = pool.device
        if not device or pool.items or device.limited:
            continue
        if device.free_bytes < device.total_bytes // 4:
            yield Advice(Warn.GPU_LEFT_OUT, name=device.name, free_bytes=device.free_bytes)
    machine = plan.inputs.machine
    for pool in plan.pools if plan.fits and not machine.pretend else ():
        free = pool.device.detected_bytes if pool.device else machine.detected_ram_bytes
        if free is not None and pool.planned_bytes > free:
            option, name = "--vram" if pool.device else "--ram", place_name(pool.name)
            yield Advice(Warn.LIMIT_ABOVE_FREE, option=option, name=name, free_bytes=free)
    if plan.misplaced_bytes:
        yield Advice(Warn.MISPLACED_WEIGHTS, size_bytes=plan.misplaced_bytes)
    if plan.paged_bytes:
        yield Advice(Warn.EXPERTS_ON_DISK, size_bytes=plan.paged_bytes)


def _kv_cache(plan: Plan) -> Iterator[Advice]:
    inputs, cache, model = plan.inputs, plan.config.cache, plan.inputs.model
    on_cuda = any(device.traits.has_cuda_kernels for device in plan.placement.devices)
    if on_cuda and cuda_lacks_kernel(plan.config):
        yield Advice(
            Warn.MIXED_CACHE_TYPES, type_k=cache.type_k, type_v=cache.type_v, supported=FLASH_TYPES
        )
    if plan.placement.devices and plan.passes_vulkan_limit:
        tokens = max_cells_without_flash(model, plan.config.ubatch)
        yield Advice(Warn.VULKAN_ATTENTION_LIMIT, tokens=tokens)
    if is_quantized(cache.type_k) and needs_f16(inputs):
        yield Advice(Warn.QUANTIZED_CACHE_QUALITY)
    is_past_training = cache.context // cache.streams > model.trained_context
    if is_past_training and not inputs.settings.has_rope_scaling:
        yield Advice(Warn.PAST_TRAINED_CONTEXT, tokens=model.trained_context)
    is_automatic = given_context(inputs) is None and not inputs.users
    if is_automatic and cache.streams > 1 and cache.cells < _SHORT_CONTEXT:
        yield Advice(Warn.SHORT_SLOTS, tokens=cache.cells)


def _batch(plan: Plan) -> Iterator[Advice]:
    batch, ubatch = plan.inputs.settings.batch_size, plan.inputs.settings.ubatch_size
    if batch and ubatch and ubatch > batch:
        yield Advice(Warn.UBATCH_ABOVE_BATCH, ubatch=ubatch, batch=batch)
    announced = announced_context(plan.inputs, plan.context)
    if needs_whole_input(plan.inputs) and plan.config.ubatch < announced:
        yield Advice(Warn.INPUT_ABOVE_UBATCH, announced=announced, ubatch=plan.config.ubatch)


def _drafting(plan: Plan) -> Iterator[Advice]:
    """Only for drafting that `tune` turned on. The user may not know of that."""
    is_tuned = any(
        decision.setting is Settings.spec_type and decision.reason.kind is Reason.TUNED
        for decision in plan.decisions
    )
    if is_tuned and plan.config.speculation and not plan.inputs.build.drafts_keep_logprobs:
        yield Advice(Warn.DRAFT_LOSES_LOGPROBS)


def _threads(plan: Plan) -> Iterator[Advice]:
    machine, threads = plan.inputs.machine, plan.inputs.settings.threads
    if threads is None or not machine.cores:
        return
    if threads <= 0 and machine.cores < (machine.server_threads or 0):
        yield Advice(Warn.THREAD_FOR_EVERY_CPU, threads=threads, cores=machine.cores)
    if threads > machine.cores:
        yield Advice(Warn.TOO_MANY_THREADS, threads=threads, cores=machine.cores)


def _weights_in_ram(plan: Plan) -> Iterator[Advice]:
    machine, settings = plan.inputs.machine, plan.inputs.settings
    size_bytes, limit_bytes = plan.usage[HOST, "weights"], machine.lockable_bytes
    if settings.locks_weights and limit_bytes is not None and size_bytes > limit_bytes:
        yield Advice(Warn.MLOCK_LIMIT, size_bytes=size_bytes, limit_bytes=limit_bytes)
    if machine.numa_nodes > 1 and plan.ram_weight_bytes and not settings.numa:
        yield Advice(Warn.NUMA, nodes=machine.numa_nodes)


def _ram_caches(plan: Plan) -> Iterator[Advice]:
    unreserved, planned = {} if plan.is_refused else plan.unreserved_limits, plan.limits
    if mib := unreserved.get(Settings.cache_ram):
        yield Advice(Warn.CACHE_RAM_TOO_LARGE, mib=mib, planned_bytes=planned.cache_ram_mib * MIB)
    if count := unreserved.get(Settings.ctx_checkpoints):
        size = plan.snapshot.checkpoints_bytes(planned._replace(checkpoints=count))
        yield Advice(
            Warn.TOO_MANY_CHECKPOINTS, count=count, size_bytes=size, planned=planned.checkpoints
        )


def _lost_conversations(plan: Plan) -> Iterator[Advice]:
    """A warning if a full conversation is lost to the next request, which names the cause."""
    settings = plan.inputs.settings
    if not plan.loses_conversations or Settings.cache_ram in plan.unreserved_limits:
        return
    cost = RereadCost(plan.saved_tokens, plan.fill_seconds)
    if settings.cache_ram is not None:
        checkpoints = needed_checkpoints(plan.inputs, plan.snapshot)
        needed_mib = cache_ram_mib_for(plan.snapshot, checkpoints, conversations=1)
        yield Advice(
            Warn.CACHE_RAM_TOO_SMALL, mib=settings.cache_ram, needed_mib=needed_mib, cost=cost
        )
    elif settings.ctx_checkpoints and _would_save_without_given_checkpoints(plan):
        yield Advice(Warn.CHECKPOINTS_CROWD_PROMPT_CACHE, count=settings.ctx_checkpoints, cost=cost)
    else:
        yield Advice(Warn.NO_RAM_FOR_CONVERSATION, cost=cost)


def _would_save_without_given_checkpoints(plan: Plan) -> bool:
    inputs = plan.inputs.change_settings({Settings.ctx_checkpoints: None})
    room_bytes = plan.host.spare_bytes + plan.host.bytes_of("checkpoints", "prompt_cache")
    limits = choose_limits(inputs, plan.snapshot, room_bytes)
    return saved_tokens(plan.snapshot, limits) == plan.conversation_tokens


def _missing_checkpoints(plan: Plan) -> Iterator[Advice]:
    if not plan.lacks_checkpoints or Settings.ctx_checkpoints in plan.unreserved_limits:
        return
    is_given = plan.inputs.settings.ctx_checkpoints is not None
    kind = Warn.TOO_FEW_CHECKPOINTS if is_given else Warn.NO_RAM_FOR_CHECKPOINTS
    yield Advice(kind, count=plan.limits.checkpoints, seconds=plan.fill_seconds)
