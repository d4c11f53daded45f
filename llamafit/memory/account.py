"""Adds up what a placement takes on each device and on the host."""

from functools import cached_property
from typing import NamedTuple

from llamafit.core.machine import HOST, Device
from llamafit.core.units import MIB
from llamafit.memory import compute, late_graphs, outputs, scratch
from llamafit.memory.caches import cell_bytes, size_caches
from llamafit.memory.configuration import Configuration
from llamafit.memory.draft import draft_configuration, draft_placements
from llamafit.memory.loading import loads_tied_output_again
from llamafit.memory.placement import DeviceRole, Placement, Tally, bytes_at
from llamafit.memory.projector import tally_projector
from llamafit.memory.snapshots import SlotSnapshot, size_snapshot
from llamafit.memory.spread import Spread, role_with_shares

_VOCABULARY_ENTRY_BYTES = 400  # fitted: a token's text, its merges and the tables that find them
_SAMPLER_ENTRY_BYTES = 12
_CELL_RECORD_BYTES = 64  # a cell's position and sequences (llama_kv_cells)


class _LayerSums(NamedTuple):
    kind: str
    follows_layer: bool  # or else it stays on the host
    before: list[int]  # running sums, as in `WeightLayout`


class MemoryAccount:
    """The sums for one configuration. The search and the final plan both use them."""

    def __init__(self, config: Configuration) -> None:
        self.config, self.layout = config, config.layout
        self.caches = size_caches(config)

    def tally(self, placement: Placement) -> Tally:
        """Everything but the checkpoints and the prompt cache."""
        tally, config, layout = Tally(), self.config, self.layout
        self._add_layers(tally, HOST, 0, placement.first)
        self._add_layers(tally, HOST, placement.end, config.layer_count)
        lead = placement.lead
        lead_role = self.lead_role(
            placement.first,
            placement.end,
            moves_experts=any(tensor.expert for tensor in placement.moved),
            moves_dense=any(not tensor.expert for tensor in placement.moved),
        )
        for device, start, end in placement.ranges():
            self._add_layers(tally, device.name, start, end)
            moved = [tensor for tensor in placement.moved if start <= tensor.layer < end]
            for kind, size in (
                ("weights", sum(tensor.size_bytes for tensor in moved)),
                ("lora", sum(tensor.lora_bytes for tensor in moved)),
            ):
                tally[device.name, kind] -= size
                tally[HOST, kind] += size
            role = (lead_role if device is lead else DeviceRole())._replace(
                idle=start == end,
                output=start < end == config.layer_count,
                pipelined=placement.pipelined,
            )
            tally.update(self.overhead(device, role_with_shares(config, placement, role)))
        if placement.shares:
            tally.update(self._spread.moves(placement))
        for device in config.machine.others:
            tally.update(self.overhead(device, DeviceRole(idle=True)))
        if layout.tied and layout.output and not loads_tied_output_again(config, placement):
            tally[HOST, "weights"] -= layout.output.size_bytes
        tally.update(self._host_overhead(placement, lead_role if lead else None))
        tally.update(self.settled)
        return +tally

    def lead_role(self, first: int, end: int, moves_experts: bool, moves_dense: bool) -> DeviceRole:
        """What the first GPU copies from the host, when layers `first` to `end` are offloaded."""
        config, layout = self.config, self.layout
        if not config.host_weights.op_offload:
            return DeviceRole(lead=True)
        copied_bytes = max(
            layout.largest_placed_bytes,
            layout.largest_expert_bytes if moves_experts else 0,
            layout.largest_dense_bytes if moves_dense else 0,
            layout.largest_block_bytes if first > 0 else 0,
        )
        return DeviceRole(
            lead=True,
            copied_bytes=copied_bytes,
            copies_cache=first > 0 or not config.cache.offload,
            copies_output=not first < end == config.layer_count,
        )

    @cached_property
    def device_before(self) -> list[int]:
        """Running sums of what the layers take on the device that has them."""
        rows = [sums.before for sums in self._layer_sums if sums.follows_layer]
        return [sum(column) for column in zip(*rows, strict=True)]

    def overhead(self, device: Device, role: DeviceRole) -> Tally:
        """What a device takes beside its layers."""
        config, name, tally = self.config, device.name, Tally()
        if role.idle and not role.lead:
            if self.settled_bytes(name):
                tally[name, "driver"] = config.machine.driver_bytes(device)
            return tally
        tally[name, "compute"] = compute.device_bytes(config, self.caches, device, role)
        tally[name, "scratch"] = scratch.device_bytes(config, device, role)
        tally[name, "driver"] = config.machine.driver_bytes(device)
        if role.computes_logits:
            tally[name, "output"] = outputs.sampling_bytes(config)
        if config.loras:
            tally[name, "lora"] = compute.lora_graph_bytes(config)
        if config.uses_own_nextn and role.output:  # a second context, for the NextN blocks alone
            own = DeviceRole(lead=True, output=True, pipelined=role.pipelined)
            graph_bytes = compute.device_bytes(config, self.caches, device, own)
            tally[name, "draft"] = graph_bytes + tally[name, "scratch"]
        if role.copied_bytes:
            tally[name, "kv"] = config.host_weights.expert_cache_mib * MIB
        tally = self._corrected(tally, name)
        later_bytes = late_graphs.device_bytes(config, self.caches, device, role)
        tally[name, "scratch"] += max(later_bytes - tally[name, "compute"], 0)
        return tally

    def settled_bytes(self, place: str) -> int:
        return bytes_at(self.settled, place)

    @cached_property
    def settled(self) -> Tally:
        """What has its place however the layers are split."""
        tally = tally_projector(self.config)
        tally.update(self.layout.placed_bytes)
        tally.update(self._tally_draft())
        return tally

    @cached_property
    def snapshot(self) -> SlotSnapshot:
        config, draft_token_bytes = self.config, 0
        if draft := self._draft_account:
            draft_token_bytes = draft.caches.full_cell_bytes + draft.caches.window_cell_bytes
        elif config.uses_own_nextn:
            nextn = (block for block in config.model.blocks if block.nextn)
            draft_token_bytes = sum(cell_bytes(config, block) for block in nextn)
        return size_snapshot(config, self.caches, draft_token_bytes)

    def _corrected(self, tally: Tally, place: str) -> Tally:
        for (where, kind), residual in self.config.correction.residuals.items():
            if where == place:  # a residual of other settings must not cancel a whole buffer
                floor = -tally[place, kind] if kind == "compute" else residual
                tally[place, kind] += max(residual, floor)
        return tally

    @cached_property
    def _layer_sums(self) -> list[_LayerSums]:
        config, layout, caches = self.config, self.layout, self.caches
        # Control vectors are summed into one f32 vector a block.
        vector_bytes = 4 * config.model.width if config.has_control_vectors else 0
        lora_before = [size + layer * vector_bytes for layer, size in enumerate(layout.lora_before)]
        return [
            _LayerSums("weights", True, layout.size_before),
            _LayerSums("lora", True, lora_before),
            _LayerSums("kv", config.cache.offload, caches.kv_before),
            _LayerSums("recurrent", config.cache.offload, caches.recurrent_before),
            _LayerSums("draft", config.cache.offload, caches.draft_before),
        ]

    def _add_layers(self, tally: Tally, place: str, start: int, end: int) -> None:
        for kind, follows_layer, before in self._layer_sums:
            tally[place if follows_layer else HOST, kind] += before[end] - before[start]

    def _host_overhead(self, placement: Placement, lead_role: DeviceRole | None) -> Tally:
        config, tally = self.config, Tally()
        has_output = not placement.first < placement.end == config.layer_count
        has_tensors = bool(placement.moved or self.layout.largest_placed_bytes)
        gpu_takes_prompts = lead_role is not None and config.host_weights.op_offload
        runs_layers = (has_output or placement.first > 0 or has_tensors) and not gpu_takes_prompts
        role = DeviceRole(
            output=has_output,
            pipelined=placement.pipelined,
            copies_cache=lead_role is not None and lead_role.copies_cache,
        )
        tally[HOST, "compute"] = compute.host_bytes(config, role, runs_layers)
        tally[HOST, "output"] = outputs.buffer_bytes(config)
        if has_output:
            tally[HOST, "output"] += outputs.sampling_bytes(config)
        if runs_layers:
            tally[HOST, "scratch"] = scratch.blas_bytes(config)
        tally[HOST, "process"] = _process_bytes(config)
        if config.uses_own_nextn:
            tally[HOST, "draft"] = tally[HOST, "compute"] + tally[HOST, "output"]
        tally = self._corrected(tally, HOST)
        later_bytes = late_graphs.host_bytes(
            config, placement.first > 0 or not config.cache.offload
        )
        tally[HOST, "scratch"] += max(later_bytes - tally[HOST, "compute"], 0)
        return tally

    @cached_property
    def _spread(self) -> Spread:
        return Spread(self.config, self.caches)

    @cached_property
    def _draft_account(self) -> "MemoryAccount | None":
        config = self.config
        return MemoryAccount(draft_configuration(config, config.draft)) if config.draft else None

    def _tally_draft(self) -> Tally:
        tally, config, account = Tally(), self.config, self._draft_account
        if not account or not config.draft:
            return tally
        contexts = config.cache.slots if config.build.has_draft_context_per_slot else 1
        for placement in draft_placements(account.config, config.draft):
            part = Tally()
            for (place, kind), size in account.tally(placement).items():
                if kind == "process":
                    part[place, "draft"] += size - config.machine.assumptions.process_bytes
                elif kind != "driver":
                    part[place, "draft"] += size if kind == "weights" else size * contexts
            tally |= part
        return tally


def _process_bytes(config: Configuration) -> int:
    per_entry = _VOCABULARY_ENTRY_BYTES + _SAMPLER_ENTRY_BYTES * config.cache.slots
    size = config.machine.assumptions.process_bytes + per_entry * config.model.vocabulary
    if config.model.has_kv:
        size += _CELL_RECORD_BYTES * config.cache.context
    return size
