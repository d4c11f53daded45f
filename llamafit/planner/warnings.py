"""What the user should know about a plan before relying on it."""

from collections.abc import Iterator

from llamafit.hardware.machine import place_name
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.cache_types import is_quantized
from llamafit.memory.vulkan import most_cells_without_flash
from llamafit.planner.choices import announced_context, given_context, needs_f16, needs_whole_input
from llamafit.planner.plan import Plan
from llamafit.speed.prices import FLASH_TYPES, cuda_lacks_kernel
from llamafit.text import plural
from llamafit.units import MIB, format_size

_SHORT_CONTEXT = 4096


def warnings(plan: Plan) -> list[str]:
    found = [*plan.inputs.machine.warnings, *plan.notes, *_of_machine(plan), *_of_settings(plan)]
    return [*found, *plan.hints] if plan.fits else found  # a refusal has them itself


def _of_machine(plan: Plan) -> Iterator[str]:
    for pool in plan.device_pools:
        if (
            (device := pool.device)
            and not pool.items
            and device.free_bytes < device.total_bytes // 4
        ):
            yield f"{device.name} is left out: only {format_size(device.free_bytes)} of it is free."
    machine = plan.inputs.machine
    for pool in plan.pools if plan.fits and not machine.pretend else ():
        free = pool.device.detected_bytes if pool.device else machine.detected_ram_bytes
        if free is not None and pool.planned_bytes > free:
            option = "--vram" if pool.device else "--ram"
            name = place_name(pool.name)
            yield f"{option} allows more than is free: {name} has {format_size(free)} now."
    if plan.misplaced_bytes:
        yield (
            f"llama-server puts {format_size(plan.misplaced_bytes)} of weights elsewhere than "
            "planned, so the plan counts them in both places and may be much slower than "
            "estimated. Add -lv 4 to see where they go."
        )
    if plan.paged_bytes:
        yield (
            f"{format_size(plan.paged_bytes)} of experts do not fit in RAM and will be read from "
            "disk as they are needed. Expect it to be slow."
        )


def _of_settings(plan: Plan) -> Iterator[str]:
    inputs, cache = plan.inputs, plan.config.cache
    model = inputs.model
    on_cuda = any(device.traits.has_cuda_kernels for device in plan.placement.devices)
    if on_cuda and cuda_lacks_kernel(plan.config):
        yield (
            f"With K as {cache.type_k} and V as {cache.type_v}, most builds run attention on the "
            f"CPU, several times slower. Give both one of {', '.join(FLASH_TYPES)}."
        )
    if plan.placement.devices and plan.passes_vulkan_limit:
        most = most_cells_without_flash(model, plan.config.ubatch)
        yield (
            f"Without flash attention, Vulkan runs attention on the CPU past {most:,} tokens, many "
            "times slower. Use -fa on, or a smaller -ub or -c."
        )
    if is_quantized(cache.type_k) and needs_f16(inputs):
        yield "This model is known to lose quality with a quantized KV cache."
    is_past_training = cache.context // cache.streams > model.trained_context
    if is_past_training and not inputs.request.cache.stretches_positions:
        yield (
            f"The context is past the {model.trained_context:,} tokens that the model was trained "
            "on. The rest takes memory, and one conversation can use it only with RoPE scaling."
        )
    is_automatic = given_context(inputs) is None and not inputs.users
    if is_automatic and cache.streams > 1 and cache.cells < _SHORT_CONTEXT:
        yield f"Each slot gets only {cache.cells:,} tokens. Add -kvu to share them, or set -c."
    yield from _of_batch(plan)
    yield from _of_threads(plan)
    yield from _of_weights_in_ram(plan)
    yield from _of_unreserved_limits(plan)


def _of_unreserved_limits(plan: Plan) -> Iterator[str]:
    unreserved, planned = plan.unreserved_limits if plan.fits else {}, plan.limits
    if mib := unreserved.get("cache_ram_mib"):
        fault = "has no limit in bytes" if mib < 0 else "is more than RAM has room for"
        yield (
            f"--cache-ram {mib} {fault}, so the server may run out of RAM as conversations are "
            f"saved. The plan counts on {format_size(planned.cache_ram_mib * MIB)}: to be safe, "
            "leave the flag out."
        )
    if count := unreserved.get("checkpoints"):
        size = plan.snapshot.checkpoints_bytes(planned._replace(checkpoints=count))
        yield (
            f"--ctx-checkpoints {count} could take {format_size(size)}, so the server may run out "
            f"of RAM in long conversations. The plan counts on {planned.checkpoints}: to be safe, "
            "leave the flag out."
        )


def _of_threads(plan: Plan) -> Iterator[str]:
    machine, threads = plan.inputs.machine, plan.inputs.request.cpu.threads
    cores = machine.cores
    if threads is None or not cores:
        return
    if threads <= 0 and cores < (machine.server_threads or 0):
        yield (
            f"-t {threads} starts a thread for every CPU, but the server can use only "
            f"{plural(cores, 'physical core')}. Give -t {cores}, or leave -t out."
        )
    if threads > cores:
        yield (
            f"-t {threads} is above the {plural(cores, 'physical core')} that the server can use, "
            f"which can make it many times slower. Give -t {cores}, or leave -t out."
        )


def _of_weights_in_ram(plan: Plan) -> Iterator[str]:
    machine, request = plan.inputs.machine, plan.inputs.request
    size, limit = plan.usage[HOST, "weights"], machine.lockable_bytes
    if request.host_weights.locked and limit is not None and size > limit:
        yield (
            f"mlock cannot lock {format_size(size)} of weights: the MEMLOCK limit is "
            f"{format_size(limit)}. Raise it with `ulimit -l`, systemd's LimitMEMLOCK or Docker's "
            "--ulimit memlock=-1."
        )
    if machine.numa_nodes > 1 and plan.ram_weight_bytes and not request.cpu.numa:
        yield (
            f"This machine has {machine.numa_nodes} NUMA nodes, and a core reads weights on "
            "another node slowly. Try --numa distribute, or keep to one node with numactl."
        )


def _of_batch(plan: Plan) -> Iterator[str]:
    size, ubatch = plan.inputs.request.batch
    if size and ubatch and ubatch > size:
        yield (
            f"-ub {ubatch} is above -b {size}, so llama-server lowers it to {size}. "
            f"Give -b {ubatch}, or leave -b out."
        )
    longest, announced = plan.config.ubatch, announced_context(plan.inputs, plan.context)
    if needs_whole_input(plan.inputs) and longest < announced:
        yield (
            f"An input to embed or rerank must fit in one micro-batch. The server announces "
            f"{announced:,} tokens and will refuse more than {longest:,}; -ub and -b raise that."
        )
