"""What the planner is given, what it chooses, and the configuration that the two make."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llamafit.hardware.machine import Device, Machine, devices_named
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.request import Request
from llamafit.memory.configuration import (
    CacheSettings,
    Configuration,
    DraftSettings,
    PlacedProjector,
    ProbeCorrection,
    Speculation,
)
from llamafit.memory.draft import needs_output_device
from llamafit.memory.weights import on_disk_bytes
from llamafit.model import drafts
from llamafit.model.addons import Projector
from llamafit.model.shape import Model
from llamafit.turn import Turn, Users

# How many tokens each kind drafts at a time, unless a flag says.
_NGRAM_TOKENS = {
    "ngram-mod": 64, "ngram-simple": 48, "ngram-map-k": 48, "ngram-map-k4v": 48, "ngram-cache": 8,
}  # fmt: skip

_CROWDED_RAM_SHARE = 0.75  # a model that takes more leaves too little for its context and caches


@dataclass(frozen=True, eq=False)
class PlanInputs:
    model: Model
    request: Request
    machine: Machine
    build: Capabilities
    projector: Projector | None = None
    draft: Model | None = None
    loras: tuple[tuple[str, int], ...] = ()  # (base tensor, bytes)
    correction: ProbeCorrection = ProbeCorrection()
    turn: Turn = Turn()
    turn_is_given: bool = False  # so an automatic context holds all of it
    users: Users | None = None
    # Ceilings for a model that shares its machine. Unlike pins, they leave the choice open.
    longest_context: int | None = None  # of an automatic context
    host_cache_bytes: int | None = None  # for the checkpoints and the prompt cache together
    may_move_weights: bool = True  # False: no more weights go to RAM than the user put there

    @property
    def generates(self) -> bool:
        """False for a server that only embeds or reranks."""
        return self.model.traits.cache and not self.request.outputs.embeddings

    def turn_within(self, tokens: int) -> Turn:
        """As much of the turn as a conversation of so many tokens holds, for all users."""
        return self.turn.within(tokens)._replace(
            users=self.users.conversations if self.users else 1
        )

    def change_settings(self, changes: dict[str, Any]) -> "PlanInputs":
        """As if the user had given these settings too; None takes one away."""
        request = self.request.changed(changes)
        return replace(self, request=request, draft=self.draft if request.draft.is_on else None)


class Candidate(NamedTuple):
    """One choice of every setting that the planner decides, the user's pins among them."""

    context: int
    type_k: str = "f16"
    type_v: str = "f16"
    slots: int = 4
    kv_unified: bool = True
    ubatch: int = 512
    flash: bool = True
    projector_on_host: bool = False
    draft_type: str = "f16"  # of the draft's cache, where the user gave none
    # No weight is moved to RAM, and each card keeps room for another process to open it.
    leaves_room: bool = False
    # How the weights in RAM are loaded. `evaluate` chooses this once the layers are placed.
    paging: bool = False  # experts may be dropped and read from disk again
    pinned_weights: bool = False  # they are a copy that a card can upload directly


def resolve(inputs: PlanInputs, candidate: Candidate) -> Configuration:
    """The only place where the request and the choices meet."""
    request, projector = inputs.request, None
    if inputs.projector:
        place = HOST if candidate.projector_on_host else projector_place(inputs)
        projector = PlacedProjector(inputs.projector, place)
    host_weights = request.host_weights
    if candidate.pinned_weights:
        host_weights = host_weights._replace(load_mode="none")
    if request.placement.split_mode == "tensor":  # its one joint device takes no work from RAM
        host_weights = host_weights._replace(op_offload=False)
    cache = CacheSettings(
        context=candidate.context,
        type_k=candidate.type_k,
        type_v=candidate.type_v,
        slots=candidate.slots,
        unified=candidate.kv_unified,
        flash=candidate.flash,
        swa_full=request.cache.swa_full,
        offload=request.cache.offload,
        slot_context=request.cache.slot_context,
        shifts=_shifts(inputs),
    )
    return Configuration(
        model=inputs.model,
        build=inputs.build,
        machine=inputs.machine,
        cache=cache,
        ubatch=candidate.ubatch,
        batch=request.batch.size or max(inputs.build.default_batch, candidate.ubatch),
        split_mode=_split_mode(inputs),
        outputs=request.outputs,
        host_weights=host_weights,
        paging=candidate.paging,
        lazy_mode=lazy_mode(inputs),
        overrides=request.placement.overrides,
        speculation=_speculation(inputs, candidate),
        draft=_draft(inputs, candidate),
        projector=projector,
        loras=inputs.loras,
        has_control_vectors=bool(request.adapters.control_vectors),
        context_is_given=request.cache.context is not None,
        correction=inputs.correction,
    )


def _shifts(inputs: PlanInputs) -> bool:
    asked = inputs.request.cache
    shift = inputs.build.shifts_context_by_default if asked.shift is None else asked.shift
    return shift or asked.reuse_tokens > 0


def _split_mode(inputs: PlanInputs) -> str:
    """Where a backend cannot split rows, a build either splits by layer or refuses the probe."""
    mode = inputs.request.placement.split_mode
    if mode == "row" and not all(d.traits.has_split_buffers for d in inputs.machine.devices):
        return "layer"
    return mode


def projector_place(inputs: PlanInputs) -> str:
    """All of it goes to one device, whatever -ngl and --tensor-split say (clip_ctx)."""
    machine, asked = inputs.machine, inputs.request.projector
    local = [device for device in machine.all_devices if not device.traits.is_remote]
    if asked.device:
        local = [device for device in local if device.name == asked.device]
    elif not (inputs.build.projector_follows_device_flag and inputs.request.placement.devices):
        local.sort(key=lambda device: (device.integrated, machine.listed.index(device.name)))
    if local and (asked.device or asked.offload or local[0] in machine.devices):
        return local[0].name
    return HOST


def lazy_mode(inputs: PlanInputs) -> str:
    """Beside an integrated GPU the server takes `auto` for `off`, since prompts are faster so.

    llamafit then turns it on for a model that would crowd the memory.
    """
    asked, machine = inputs.request.host_weights.lazy_mode, inputs.machine
    if not inputs.build.has("--lazy-mode"):
        return "off"
    if asked in ("on", "off"):
        return asked
    if not any(d.integrated and not d.traits.wraps_mapped_file for d in machine.devices):
        return "auto"
    crowded = inputs.model.size_bytes > _CROWDED_RAM_SHARE * machine.ram_bytes
    return "on" if not asked and crowded and on_disk_bytes(inputs.model, "auto") else "off"


def draft_kinds(inputs: PlanInputs) -> tuple[str, ...]:
    """Those of --spec-type, or else the one that the draft file's header calls for."""
    given = tuple(kind for kind in inputs.request.draft.kinds if kind != "none")
    from_header = drafts.kind_of(inputs.draft) if inputs.draft and not given else None
    return (from_header,) if from_header else given


def _speculation(inputs: PlanInputs, candidate: Candidate) -> Speculation | None:
    asked = inputs.request.draft
    if not asked.is_on:
        return None
    kinds = draft_kinds(inputs)
    return Speculation(
        tokens=inputs.build.default_draft_tokens if asked.tokens is None else asked.tokens,
        uses_own_nextn=drafts.MTP in kinds and not inputs.draft,
        rolls_back_state=any(k.startswith("draft-") and k != "draft-simple" for k in kinds),
        loads_nextn=drafts.MTP in kinds,
        type_k=asked.type_k or candidate.draft_type,
        type_v=asked.type_v or candidate.draft_type,
        ubatch=asked.ubatch,
        backend_sampling=asked.backend_sampling,
        ngram_tokens=_ngram_tokens(inputs),
    )


def _ngram_tokens(inputs: PlanInputs) -> int:
    asked = inputs.request.draft
    tokens = _NGRAM_TOKENS | dict(asked.ngram_tokens)
    return max((tokens.get(kind, 0) for kind in asked.kinds), default=0)


def _draft(inputs: PlanInputs, candidate: Candidate) -> DraftSettings | None:
    asked = inputs.request.draft
    if not inputs.draft:
        return None
    # A file with NextN blocks may be a whole model, which is run as one unless MTP is asked for.
    kind = drafts.MTP if drafts.MTP in draft_kinds(inputs) else inputs.draft.traits.draft_kind
    by_layer = inputs.request.placement.split_mode != "tensor"
    follows_output = asked.devices is None and by_layer and needs_output_device(inputs.draft)
    return DraftSettings(
        model=inputs.draft,
        devices=() if follows_output else tuple(_draft_devices(inputs)),
        gpu_layers=asked.gpu_layers,
        context=asked.context,
        overrides=asked.overrides,
        kind=kind or None,
        follows_output=follows_output,
    )


def _draft_devices(inputs: PlanInputs) -> list[Device]:
    """Those that the user named, or else the local one with the most room."""
    machine, names = inputs.machine, inputs.request.draft.devices
    if names is not None:
        return devices_named(machine.all_devices, names, "--device-draft")
    if inputs.draft and needs_output_device(inputs.draft):
        return list(machine.devices)  # -sm tensor puts a slice of what it borrows on each
    return sorted(machine.devices, key=lambda d: (d.traits.is_remote, -d.free_bytes))[:1]
