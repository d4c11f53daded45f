"""The memory that several servers share, and what one plan takes of it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from llamafit.hardware.machine import Device, Machine
from llamafit.llamacpp.backends import HOST
from llamafit.multi.shares import PoolSizes
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan

# The part of RAM that the CPU can use. It is less than all where an iGPU has a carve-out.
CPU_RAM = "cpu"
RAM_POOLS = (HOST, CPU_RAM)
COMMIT = "commit"  # Windows' commit limit, a pool only where the machine has one


@dataclass(frozen=True)
class SharedPools:
    """RAM, and each device's own memory or, for an integrated one, its ceiling within RAM."""

    machine: Machine
    reserved: PoolSizes = field(default_factory=dict)  # for what runs beside the models

    @property
    def shown(self) -> list[str]:
        """The pools that a person would name: the cards, and RAM."""
        return [*(d.name for d in self.machine.all_devices if not d.integrated), HOST]

    @cached_property
    def margins(self) -> dict[str, int]:
        """Kept free once, however many models are loaded."""
        return _margins(self.machine)

    @cached_property
    def capacity(self) -> dict[str, int]:
        machine = self.machine
        carved = sum(d.carve_out.free_bytes for d in machine.devices if d.carve_out)
        free = {HOST: machine.ram_bytes + carved, CPU_RAM: machine.ram_bytes}
        if machine.commit_bytes is not None:
            free[COMMIT] = machine.commit_bytes
        for device in machine.all_devices:
            # A device was measured by a process that had opened it, and that has gone since.
            free[device.name] = device.free_bytes
            if not device.limited:
                free[device.name] += self.opening_bytes(device)
        return {
            pool: max(size - self.margins[pool] - self.reserved.get(pool, 0), 0)
            for pool, size in free.items()
        }

    def opening_bytes(self, device: Device) -> int:
        """What each process takes by opening a card, where its plan does not count that."""
        if device.integrated:
            return 0
        if device.context_bytes:
            return 0 if device.limited else device.context_bytes
        return self.machine.assumptions.cuda_context_bytes if device.traits.has_nvml else 0

    def pool_sizes(self, plan: Plan) -> dict[str, int]:
        """What the plan's process takes of each pool, with any wider margin that it asks for."""
        sizes = dict.fromkeys(self.capacity, 0)
        for pool in (*plan.device_pools, plan.host):
            if pool.items:
                opening = self.opening_bytes(pool.device) if pool.device else 0
                wider_margin = max(pool.margin_bytes - self.margins[pool.name], 0)
                sizes[pool.name] = pool.planned_bytes + opening + wider_margin
        sizes[CPU_RAM] = sum(item.size_bytes for item in plan.host.items if item.place == HOST)
        if COMMIT in sizes:
            sizes[COMMIT] = plan.committed_bytes
        return sizes

    def fits_within(self, plan: Plan, limits: PoolSizes) -> bool:
        sizes = self.pool_sizes(plan)
        return plan.fits and all(size <= max(limits[pool], 0) for pool, size in sizes.items())

    def within(self, inputs: PlanInputs, limits: PoolSizes) -> PlanInputs:
        """The same inputs, on a machine that has room for only this footprint."""
        machine, own_margins = inputs.machine, _margins(inputs.machine)

        def with_margin(pool: str) -> int:
            return limits[pool] + min(self.margins[pool], own_margins[pool])

        ram_bytes = max(min(with_margin(HOST), with_margin(CPU_RAM)), 0)

        def narrowed(device: Device) -> Device:
            if carve_out := device.carve_out:
                carved = max(with_margin(HOST) - ram_bytes, 0)
                device = replace(device, carve_out=replace(carve_out, free_bytes=carved))
            free = with_margin(device.name) - self.opening_bytes(device)
            return replace(device, free_bytes=max(free, 0))

        machine = replace(
            machine,
            devices=tuple(map(narrowed, machine.devices)),
            others=tuple(map(narrowed, machine.others)),
            ram_bytes=ram_bytes,
            commit_bytes=max(limits[COMMIT], 0) if COMMIT in limits else None,
        )
        return replace(inputs, machine=machine)


def _margins(machine: Machine) -> dict[str, int]:
    margins = {device.name: device.margin_bytes for device in machine.all_devices} | {COMMIT: 0}
    in_ram = sum(device.margin_bytes for device in machine.devices if device.integrated)
    return margins | dict.fromkeys(RAM_POOLS, in_ram if machine.devices else machine.margin_bytes)
