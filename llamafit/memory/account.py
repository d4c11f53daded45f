"""Adds up the memory that a placement needs on each device and on the host."""

from functools import cached_property
from typing import NamedTuple

from llamafit.hardware.machine import Device
from llamafit.llamacpp.backends import HOST
from llamafit.memory import compute, draft, expert_cache, late_graphs, outputs, projector, scratch
from llamafit.memory.caches import size_caches
from llamafit.memory.compute import compute_residual
from llamafit.memory.configuration import Configuration
from llamafit.memory.loading import inputs_in_metal_bytes, loads_tied_output_again
from llamafit.memory.placement import DeviceRole, Placement, Usage, bytes_at
from llamafit.memory.slices import Slices, role_when_sliced
from llamafit.memory.snapshots import SlotSnapshot, size_snapshot

PROBED_KINDS = ("weights", "kv", "recurrent", "compute")

_VOCABULARY_ENTRY_BYTES = 400  # fitted: a token's text, its merges and their lookup tables
_SAMPLER_ENTRY_BYTES = 12
_CELL_RECORD_BYTES = 64  # a cell's position and sequences (llama_kv_cells)


class _LayerSums(NamedTuple):
    kind: str
    follows_layer: bool  # False: it stays on the host
    before: list[int]  # running sums, as in `WeightLayout`


class MemoryAccount:
    """The memory use of one configuration, for any placement of its layers.

    Both the search and the final plan use it.
    """

    def __init__(self, config: Configuration) -> None:
        self.config, self.layout = config, config.layout
        self.caches = size_caches(config)
        self._overheads: dict[tuple[str, DeviceRole], Usage] = {}

    def usage(self, placement: Placement) -> Usage:
        """Memory use by place and kind, except for the checkpoints and the prompt cache."""
        usage, config, layout = Usage(), self.config, self.layout
        self._add_layers(usage, HOST, 0, placement.first)
        self._add_layers(usage, HOST, placement.end, config.layer_count)
        roles = self.roles(placement)
        for device, start, end in placement.ranges():
            self._add_layers(usage, device.name, start, end)
            moved = [tensor for tensor in placement.moved if start <= tensor.layer < end]
            for kind, size in (
                ("weights", sum(tensor.size_bytes for tensor in moved)),
                ("lora", sum(tensor.lora_bytes for tensor in moved)),
            ):
                usage[device.name, kind] -= size
                usage[HOST, kind] += size
            role = role_when_sliced(config, placement, roles[device.name])
            usage.update(self.overhead(device, role))
            usage[HOST, "weights"] -= self._inputs_in_metal_bytes(device, role)
        usage.update(expert_cache.usage(config, placement))
        if placement.shares:
            usage.update(self._slices.moves(placement))
        for device in config.machine.others:
            usage.update(self.overhead(device, DeviceRole(idle=True)))
        if layout.tied and layout.output and not loads_tied_output_again(config, placement):
            usage[HOST, "weights"] -= layout.output.size_bytes
        usage.update(self._host_overhead(placement, roles[HOST]))
        usage.update(self.fixed_usage)
        return +usage

    def roles(self, placement: Placement) -> dict[str, DeviceRole]:
        """The role of each device in the placement, and of the host."""
        layer_count, main_gpu = self.config.layer_count, placement.main_gpu
        main_gpu_role = self.main_gpu_role(
            placement.first,
            placement.end,
            moves_experts=any(tensor.expert for tensor in placement.moved),
            moves_dense=any(not tensor.expert for tensor in placement.moved),
            moves_nextn=any(tensor.layer in self.nextn_layers for tensor in placement.moved),
        )
        roles = {
            device.name: (main_gpu_role if device is main_gpu else DeviceRole())._replace(
                idle=start == end, output=start < end == layer_count, pipelined=placement.pipelined
            )
            for device, start, end in placement.ranges()
        }
        roles[HOST] = DeviceRole(
            output=not placement.first < placement.end == layer_count,
            pipelined=placement.pipelined,
            copies_cache=main_gpu is not None and main_gpu_role.copies_cache,
        )
        return roles

    def main_gpu_role(
        self, first: int, end: int, moves_experts: bool, moves_dense: bool, moves_nextn: bool
    ) -> DeviceRole:
        """What the main GPU copies from the host if layers `first` to `end` are offloaded."""
        config, layout = self.config, self.layout
        if not config.settings.op_offload:
            return DeviceRole(main_gpu=True)
        copied_bytes = max(
            layout.largest_placed_bytes,
            layout.largest_expert_bytes if moves_experts else 0,
            layout.largest_dense_bytes if moves_dense else 0,
            layout.largest_block_bytes if first > 0 else 0,
        )
        nextn_is_in_ram = moves_nextn or any(
            not first <= layer < end or layer in layout.overridden_layers
            for layer in self.nextn_layers
        )
        return DeviceRole(
            main_gpu=True,
            copied_bytes=copied_bytes,
            copies_cache=first > 0 or not config.cache.offload,
            copies_output=not first < end == config.layer_count,
            copies_nextn=nextn_is_in_ram or (config.uses_own_nextn and not config.cache.offload),
        )

    @cached_property
    def nextn_layers(self) -> range:
        """The layers that MTP runs: the NextN blocks and the output. Empty without MTP."""
        config = self.config
        if not config.uses_own_nextn:
            return range(0)
        return range(draft.first_layer_with_output(config), config.layer_count)

    @cached_property
    def device_before(self) -> list[int]:
        """Running sums of the bytes that each layer needs on its device."""
        rows = [sums.before for sums in self._layer_sums if sums.follows_layer]
        return [sum(column) for column in zip(*rows, strict=True)]

    def overhead(self, device: Device, role: DeviceRole) -> Usage:
        """The memory that a device needs in addition to its layers."""
        if (device.name, role) not in self._overheads:
            self._overheads[device.name, role] = self._device_overhead(device, role)
        return self._overheads[device.name, role]

    def _device_overhead(self, device: Device, role: DeviceRole) -> Usage:
        config, name, usage = self.config, device.name, Usage()
        if role.idle and not role.prepares_inputs:
            if self.fixed_bytes(name):
                usage[name, "driver"] = config.machine.driver_bytes(device)
            return usage
        usage[name, "compute"] = compute.device_bytes(config, self.caches, device, role)
        usage[name, "scratch"] = scratch.device_bytes(config, device, role)
        usage[name, "scratch"] += scratch.nccl_bytes(config)
        usage[name, "driver"] = config.machine.driver_bytes(device)
        usage[name, "weights"] = self._inputs_in_metal_bytes(device, role)
        if role.computes_logits:
            usage[name, "output"] = outputs.sampling_bytes(config)
        if config.loras:
            usage[name, "lora"] = compute.lora_graph_bytes(config)
        usage[name, "draft"] = self._drafting_bytes(device, role)
        usage = self._apply_correction(usage, name, role)
        late_graph_bytes = late_graphs.device_bytes(config, self.caches, device, role)
        usage[name, "scratch"] += max(late_graph_bytes - usage[name, "compute"], 0)
        if role.prepares_inputs and device.integrated and device.traits.has_vulkan_shaders:
            usage[name, "scratch"] += self._pinned_bytes
        return usage

    def _inputs_in_metal_bytes(self, device: Device, role: DeviceRole) -> int:
        has_all_weights = role.output and not role.copied_bytes
        return inputs_in_metal_bytes(self.config, device) if has_all_weights else 0

    @cached_property
    def _pinned_bytes(self) -> int:
        """The host's input and output buffers, which count against a Vulkan iGPU's limit."""
        size = compute.host_bytes(self.config, DeviceRole(), runs_layers=False)
        size += outputs.buffer_bytes(self.config)
        if self.config.uses_own_nextn:  # a draft file's buffers are counted in its own account
            size *= 2
        return size

    def fixed_bytes(self, place: str) -> int:
        return bytes_at(self.fixed_usage, place)

    @cached_property
    def fixed_usage(self) -> Usage:
        """The memory whose place does not depend on how the layers are split."""
        usage = projector.usage(self.config)
        usage.update(self.layout.placed_bytes)
        if self.config.draft and not self.config.draft.follows_output:
            usage.update(self._draft_file_usage(self.config.draft.devices))
        return usage

    @cached_property
    def snapshot(self) -> SlotSnapshot:
        draft_account = self._draft_account
        has_cache = draft_account and not draft_account.config.model.traits.borrows_cache
        draft_snapshot = draft_account.snapshot if draft_account and has_cache else None
        return size_snapshot(self.config, self.caches, draft_snapshot)

    def _apply_correction(self, usage: Usage, place: str, role: DeviceRole) -> Usage:
        for (where, kind), residual in self.config.correction.residuals.items():
            if where == place:
                usage[place, kind] += residual
        residual = compute_residual(self.config, place, role)
        usage[place, "compute"] = max(usage[place, "compute"] + residual, 0)
        return usage

    @cached_property
    def _layer_sums(self) -> list[_LayerSums]:
        config, layout, caches = self.config, self.layout, self.caches
        # Control vectors are summed into one f32 vector per block.
        vector_bytes = 4 * config.model.width if config.has_control_vectors else 0
        lora_before = [size + layer * vector_bytes for layer, size in enumerate(layout.lora_before)]
        return [
            _LayerSums("weights", True, layout.size_before),
            _LayerSums("lora", True, lora_before),
            _LayerSums("kv", config.cache.offload, caches.kv_before),
            _LayerSums("recurrent", config.cache.offload, caches.recurrent_before),
            _LayerSums("draft", config.cache.offload, self._draft_before),
            _LayerSums("draft", True, draft.target_activations_before(config)),
        ]

    @cached_property
    def _draft_before(self) -> list[int]:
        """Running sums of the state kept to undo a draft, and of the NextN blocks' cache."""
        undo, draft_account = self.caches.undo_before, self._draft_account
        if draft_account and self.config.uses_own_nextn:
            return [sum(pair) for pair in zip(undo, draft_account.caches.kv_before, strict=True)]
        return undo

    def _add_layers(self, usage: Usage, place: str, start: int, end: int) -> None:
        for kind, follows_layer, before in self._layer_sums:
            usage[place if follows_layer else HOST, kind] += before[end] - before[start]

    def _host_overhead(self, placement: Placement, role: DeviceRole) -> Usage:
        config, usage = self.config, Usage()
        has_tensors = bool(placement.moved or self.layout.largest_placed_bytes)
        gpu_runs_prompts = placement.main_gpu is not None and config.settings.op_offload
        runs_layers = (role.output or placement.first > 0 or has_tensors) and not gpu_runs_prompts
        runs_layers = runs_layers or self.layout.cpu_only_bytes > 0
        usage[HOST, "compute"] = compute.host_bytes(config, role, runs_layers)
        output_bytes = outputs.buffer_bytes(config)
        if role.output:
            output_bytes += outputs.sampling_bytes(config)
        usage[HOST, "output"] = output_bytes
        if runs_layers:
            usage[HOST, "scratch"] = scratch.blas_bytes(config)
        usage[HOST, "process"] = _process_bytes(config)
        usage[HOST, "draft"] = draft.host_activation_bytes(config)
        if config.uses_own_nextn and (draft_account := self._draft_account):
            usage[HOST, "draft"] += compute.host_bytes(draft_account.config, role, runs_layers)
            usage[HOST, "draft"] += output_bytes  # its context has an output buffer too
        elif config.draft and config.draft.follows_output:
            devices = draft.draft_devices(config, placement)
            usage[HOST, "draft"] += bytes_at(self._draft_file_usage(devices), HOST)
        usage = self._apply_correction(usage, HOST, role)
        late_graph_bytes = late_graphs.host_bytes(
            config, placement.first > 0 or not config.cache.offload
        )
        usage[HOST, "scratch"] += max(late_graph_bytes - usage[HOST, "compute"], 0)
        return usage

    @cached_property
    def _slices(self) -> Slices:
        return Slices(self.config, self.caches, self._draft_before)

    @cached_property
    def _draft_account(self) -> "MemoryAccount | None":
        config = draft.draft_configuration(self.config)
        return MemoryAccount(config) if config else None

    def _drafting_bytes(self, device: Device, role: DeviceRole) -> int:
        """The memory that drafting adds to a device with this role."""
        config, draft_account = self.config, self._draft_account
        size = draft.target_activation_bytes(config, role)
        if draft_account and config.uses_own_nextn and (own_role := draft.nextn_role(config, role)):
            nextn, caches = draft_account.config, draft_account.caches
            compute_bytes = compute.device_bytes(nextn, caches, device, own_role)
            compute_bytes += config.correction.draft_residuals.get(device.name, 0)
            size += max(compute_bytes, late_graphs.device_bytes(nextn, caches, device, own_role))
            size += scratch.device_bytes(nextn, device, own_role) + scratch.SECOND_CONTEXT_BYTES
        if config.draft and config.draft.follows_output and role.output:
            size += bytes_at(self._draft_file_usage((device,)), device.name)
        return size

    def _draft_file_usage(self, devices: tuple[Device, ...]) -> Usage:
        usage, config, draft_account = Usage(), self.config, self._draft_account
        if draft_account and config.draft:
            for placement in draft.draft_placements(draft_account.config, config.draft, devices):
                usage |= draft.draft_usage(
                    config, draft_account.config, placement, draft_account.usage(placement)
                )
            for device in devices:
                residual = config.correction.draft_residuals.get(device.name, 0)
                usage[device.name, "draft"] += residual + scratch.SECOND_CONTEXT_BYTES
        return usage

    def draft_buffer_bytes(self, placement: Placement) -> dict[str, int]:
        """Our figure for what a probe lists for the draft on each device, before any correction.

        That is its cache and its compute buffer, and for a file its weights."""
        config, draft_account, sizes = self.config, self._draft_account, {}
        if draft_account and config.draft:
            devices = draft.draft_devices(config, placement)
            for each in draft.draft_placements(draft_account.config, config.draft, devices):
                usage = draft_account.usage(each)
                for device in each.devices:
                    sizes[device.name] = sum(usage[device.name, kind] for kind in PROBED_KINDS)
        elif draft_account:
            nextn, caches, roles = draft_account.config, draft_account.caches, self.roles(placement)
            for device, start, end in placement.ranges():
                if role := draft.nextn_role(config, roles[device.name]):
                    sizes[device.name] = compute.device_bytes(nextn, caches, device, role)
                    if config.cache.offload:
                        sizes[device.name] += caches.kv_before[end] - caches.kv_before[start]
        return sizes


def _process_bytes(config: Configuration) -> int:
    per_entry = _VOCABULARY_ENTRY_BYTES + _SAMPLER_ENTRY_BYTES * config.cache.slots
    size = config.machine.assumptions.process_bytes + per_entry * config.model.vocabulary
    if config.model.has_kv:
        size += _CELL_RECORD_BYTES * config.cache.context
    return size
