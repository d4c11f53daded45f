"""A machine that the options describe, for asking "what if"."""

from llamafit.core.assumptions import Assumptions
from llamafit.core.backends import device_name, traits_of
from llamafit.core.errors import InputError
from llamafit.core.machine import Device, Machine
from llamafit.core.options import Options, PretendDevice
from llamafit.machine.host import Ram, metal_limit_bytes, reserve_bytes


def pretend_machine(options: Options, real_ram: Ram) -> Machine:
    if options.gpu and options.unified:
        raise InputError("--gpu and --unified describe different machines. Give one of them.")
    devices: list[Device] = []
    ram = real_ram
    for gpu in options.gpu:
        index = sum(device.backend == gpu.backend for device in devices)
        devices.append(_device(gpu, index, integrated=False))
    if options.unified:
        size = options.unified.size_bytes
        ram = Ram(size, max(size - reserve_bytes(size), 0))
        devices.append(_device(options.unified, 0, integrated=True))
    names = tuple(device.name for device in devices)
    return Machine(tuple(devices), ram.usable_bytes, ram.total_bytes, listed=names, pretend=True)


def _device(pretend: PretendDevice, index: int, integrated: bool) -> Device:
    traits, free_bytes = traits_of(pretend.backend), pretend.size_bytes
    if integrated and traits.has_working_set_limit:
        free_bytes = metal_limit_bytes(pretend.size_bytes)
    elif not integrated and traits.has_nvml:
        free_bytes -= Assumptions().cuda_context_bytes
    return Device(
        name=device_name(pretend.backend, index),
        description="",
        total_bytes=pretend.size_bytes,
        free_bytes=max(free_bytes, 0),
        backend=pretend.backend,
        integrated=integrated,
        vmm=traits.vmm_by_default is not False,
    )
