"""Adds up what a placement takes on each device and on the host."""

from dataclasses import replace
from functools import cached_property

from llamafit.machine.devices import named
from llamafit.machine.pools import HOST, Device
from llamafit.memory import compute
from llamafit.memory.caches import cell_bytes, size_caches
from llamafit.memory.growth import Saved, size_saved
from llamafit.memory.projector import tally_projector
from llamafit.memory.setup import Placement, Role, Settings, Setup, Tally
from llamafit.request import Request
from llamafit.units import MIB

PROCESS_BYTES = 200 * MIB
_VOCABULARY_ENTRY_BYTES = 400  # a token's text, its merges and the tables that find them
_SAMPLER_ENTRY_BYTES = 12
_CELL_BYTES = 64  # a cell's position and sequences (llama_kv_cells)


def gpu_units(setup: Setup, gpu_layers: int) -> tuple[int, int]:
    """The first unit that -ngl offloads, and the one after the last (load_tensors)."""
    end = setup.units
    if gpu_layers < setup.units and not setup.dialect.output_first:
        end -= 1
    return max(end - gpu_layers, 0), end


def is_mapped(setup: Setup, placement: Placement) -> bool:
    """Whether weights on the host are pages of the file, rather than a copy of it."""
    request = setup.request
    if request.load_mode not in (None, "auto"):
        return request.load_mode in ("mmap", "mmap+mlock")
    if request.mmap is False or request.direct_io:
        return False
    if setup.dialect.late:
        return not any(d.unified and d.backend != "Metal" for d in placement.devices)
    return request.mmap or not metal_needs_copy(setup, placement)


def metal_needs_copy(setup: Setup, placement: Placement) -> bool:
    """Earlier builds hand Metal the file from its first tensor to its last, host ones too."""
    overridden = bool(placement.moved or setup.request.overrides)
    on_metal = any(device.backend == "Metal" for device in placement.devices)
    return on_metal and overridden and not setup.dialect.late


def may_repack(setup: Setup, placement: Placement) -> bool:
    """Mirrors make_cpu_buft_list: a GPU's pinned buffer comes before the repacked one."""
    pinned = any(device.backend not in ("Metal", "RPC") for device in placement.devices)
    return setup.request.repack is not False and (setup.request.no_host or not pinned)


class Account:
    """The sums for one choice of settings. The search and the final plan both use them."""

    def __init__(self, setup: Setup, settings: Settings) -> None:
        self.setup, self.settings, self.layout = setup, settings, setup.layout
        self.caches = size_caches(setup, settings)

    def tally(self, placement: Placement) -> Tally:
        """Everything but the checkpoints and the prompt cache."""
        tally, layout = Tally(), self.layout
        self._add_units(tally, HOST, 0, placement.first)
        self._add_units(tally, HOST, placement.end, self.setup.units)
        lead = next((d for d in placement.devices if d.backend != "RPC"), None)
        experts = any(piece.expert for piece in placement.moved)
        dense = any(not piece.expert for piece in placement.moved)
        lead_role = self.lead_role(placement.first, placement.end, experts, dense)
        for device, start, end in placement.ranges():
            self._add_units(tally, device.name, start, end)
            for piece in placement.moved:
                if start <= piece.unit < end:
                    for kind, size in (("weights", piece.size_bytes), ("lora", piece.lora_bytes)):
                        tally[device.name, kind] -= size
                        tally[HOST, kind] += size
            role = lead_role if device is lead else Role()
            output, pipelined = start < end == self.setup.units, placement.pipelined
            role = role._replace(idle=start == end, output=output, pipelined=pipelined)
            tally.update(self.overhead(device, role))
        for device in self.setup.machine.others:
            tally.update(self.overhead(device, Role(idle=True)))
        if layout.tied and layout.output and not self._loads_output_again(placement):
            tally[HOST, "weights"] -= layout.output.size_bytes
        tally.update(self._host_overhead(placement, lead_role if lead else None))
        tally.update(self.settled)
        return +tally

    def lead_role(self, first: int, end: int, experts: bool, dense: bool) -> Role:
        """What the first GPU copies from the host, when these kinds of tensor are there."""
        setup, layout = self.setup, self.layout
        if not setup.request.op_offload:
            return Role(lead=True)
        copied = max(
            layout.largest_placed_bytes,
            layout.largest_expert_bytes * experts,
            layout.largest_dense_bytes * dense,
            layout.largest_block_bytes * (first > 0),
        )
        copies_cache = first > 0 or not setup.request.kv_offload
        copies_output = not first < end == setup.units
        return Role(
            True, copied_bytes=copied, copies_cache=copies_cache, copies_output=copies_output
        )

    @cached_property
    def device_before(self) -> list[int]:
        """Running sums of what the units take on the device that has them."""
        rows = [before for _, follows, before in self._rows if follows]
        return [sum(column) for column in zip(*rows, strict=True)]

    def overhead(self, device: Device, role: Role) -> Tally:
        """What a device takes beside its units."""
        setup, settings, name = self.setup, self.settings, device.name
        tally = Tally()
        if role.idle and not role.lead:
            tally[name, "driver"] = device.driver_bytes * (self.settled_bytes(name) > 0)
            return tally
        tally[name, "compute"] = compute.device_bytes(setup, settings, self.caches, device, role)
        tally[name, "scratch"] = compute.scratch_bytes(setup, settings, device, role)
        tally[name, "driver"] = device.driver_bytes
        if role.output or role.copies_output:
            tally[name, "output"] = compute.sampling_bytes(setup, settings)
        if setup.adapters:
            # Changing the set of adapters reserves the graph again, with their products in it.
            tally[name, "lora"] = (
                8 * settings.ubatch * max(setup.model.ffn_width, setup.model.width)
            )
        if setup.request.mtp and role.output:  # a second context, for the NextN blocks alone
            own = Role(lead=True, output=True, pipelined=role.pipelined)
            graph_bytes = compute.device_bytes(setup, settings, self.caches, device, own)
            tally[name, "draft"] = graph_bytes + tally[name, "scratch"]
        if role.copied_bytes:
            tally[name, "kv"] = setup.request.expert_cache_mib * MIB
        return self._corrected(tally, name)

    def _corrected(self, tally: Tally, place: str) -> Tally:
        for (where, kind), residual in self.setup.correction.residuals.items():
            if where == place:  # a residual of other settings must not cancel a whole buffer
                floor = -tally[place, kind] if kind == "compute" else residual
                tally[place, kind] += max(residual, floor)
        return tally

    def settled_bytes(self, place: str) -> int:
        return sum(size for (where, _), size in self.settled.items() if where == place)

    @cached_property
    def settled(self) -> Tally:
        """What has its place whichever way the layers are dealt."""
        tally = tally_projector(self.setup, self.settings)
        tally.update(self.layout.placed_bytes)
        tally.update(self._tally_draft())
        return tally

    @cached_property
    def saved(self) -> Saved:
        setup, token_bytes = self.setup, 0
        if self._draft:
            token_bytes = self._draft.caches.full_cell_bytes + self._draft.caches.window_cell_bytes
        elif setup.request.mtp:
            nextn = (block for block in setup.model.blocks if block.nextn)
            token_bytes = sum(cell_bytes(setup, self.settings, block) for block in nextn)
        return size_saved(setup, self.settings, self.caches, token_bytes)

    @cached_property
    def _rows(self) -> list[tuple[str, bool, list[int]]]:
        """Each kind that units hold, whether it follows them to a device, and its running sums."""
        layout, caches, request = self.layout, self.caches, self.setup.request
        # Control vectors are summed into one f32 vector a block.
        vector_bytes = 4 * self.setup.model.width * bool(request.control_vectors)
        lora_before = [size + unit * vector_bytes for unit, size in enumerate(layout.lora_before)]
        return [
            ("weights", True, layout.size_before),
            ("lora", True, lora_before),
            ("kv", request.kv_offload, caches.kv_before),
            ("recurrent", request.kv_offload, caches.recurrent_before),
            ("draft", request.kv_offload, caches.draft_before),
        ]

    def _add_units(self, tally: Tally, place: str, start: int, end: int) -> None:
        for kind, follows, before in self._rows:
            tally[place if follows else HOST, kind] += before[end] - before[start]

    def _loads_output_again(self, placement: Placement) -> bool:
        """A tied output layer on the host shares the embedding, unless its buffer differs."""
        setup = self.setup
        if placement.first < placement.end == setup.units:
            return True
        if may_repack(setup, placement):
            if self.layout.output_is_repacked(setup.machine.arm) and not self.settings.paging:
                return True
        elif placement.devices and not is_mapped(setup, placement):
            return True
        return setup.model.traits.reloads_embedding and not is_mapped(setup, placement)

    def _host_overhead(self, placement: Placement, lead_role: Role | None) -> Tally:
        setup, settings, tally = self.setup, self.settings, Tally()
        output = not placement.first < placement.end == setup.units
        has_work = (
            output or placement.first > 0 or placement.moved or self.layout.largest_placed_bytes
        )
        runs_layers = bool(has_work) and not (lead_role and setup.request.op_offload)
        copies_cache = bool(lead_role and lead_role.copies_cache)
        role = Role(output=output, pipelined=placement.pipelined, copies_cache=copies_cache)
        tally[HOST, "compute"] = compute.host_bytes(setup, settings, role, runs_layers)
        tally[HOST, "output"] = compute.output_bytes(setup, settings)
        tally[HOST, "output"] += compute.sampling_bytes(setup, settings) * output
        tally[HOST, "scratch"] = compute.blas_bytes(setup) if runs_layers else 0
        per_entry = _VOCABULARY_ENTRY_BYTES + _SAMPLER_ENTRY_BYTES * settings.slots
        tally[HOST, "process"] = PROCESS_BYTES + per_entry * setup.model.vocabulary
        tally[HOST, "process"] += _CELL_BYTES * settings.context * setup.model.has_kv
        if setup.request.mtp:
            tally[HOST, "draft"] = tally[HOST, "compute"] + tally[HOST, "output"]
        return self._corrected(tally, HOST)

    @cached_property
    def _draft(self) -> "Account | None":
        """Mirrors common_base_params_to_speculative."""
        setup, request, settings = self.setup, self.setup.request, self.settings
        if not setup.draft:
            return None
        own = Request(overrides=request.draft_overrides, kv_offload=request.kv_offload)
        settings = settings._replace(type_k=request.draft_type_k, type_v=request.draft_type_v)
        if setup.dialect.draft_per_slot:
            settings = settings._replace(context=request.draft_context or settings.cells, slots=1)
        machine = replace(setup.machine, blas=False)
        return Account(Setup(setup.draft, own, machine, setup.dialect), settings)

    def _tally_draft(self) -> Tally:
        """Spread over several devices, it is counted whole on each: its split follows ours."""
        tally, draft = Tally(), self._draft
        if not draft:
            return tally
        layers = self.setup.request.draft_gpu_layers
        first, end = gpu_units(draft.setup, draft.setup.units if layers is None else layers)
        placements = [Placement((d,), (end - first,), first) for d in draft_devices(self.setup)]
        contexts = self.settings.slots if self.setup.dialect.draft_per_slot else 1
        for placement in placements or [Placement((), (), draft.setup.units)]:
            part = Tally()
            for (place, kind), size in draft.tally(placement).items():
                if kind == "process":
                    part[place, "draft"] += size - PROCESS_BYTES
                elif kind != "driver":
                    part[place, "draft"] += size if kind == "weights" else size * contexts
            tally |= part
        return tally


def draft_devices(setup: Setup) -> list[Device]:
    """Those that the user named, or else the one with the most room."""
    devices, names = setup.machine.devices, setup.request.draft_devices
    if not setup.draft:
        return []
    if names is not None:
        return named(setup.machine.all_devices, names, "--device-draft")
    return sorted(devices, key=lambda d: (d.backend == "RPC", -d.free_bytes))[:1]
