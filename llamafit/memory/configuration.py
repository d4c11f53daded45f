"""The input of the memory model: every setting resolved, whether by the user or by llamafit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from llamafit.hardware.machine import Device, Machine
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import Settings
from llamafit.llamacpp.values import Override
from llamafit.memory.weights import WeightLayout, lay_out
from llamafit.model.addons import Projector
from llamafit.model.drafts import DFLASH, DSPARK
from llamafit.model.shape import Model
from llamafit.units import round_up

CELL_PADDING = 256  # llama.cpp rounds every cell count up to a multiple of this


class CacheSettings(NamedTuple):
    context: int
    type_k: str = "f16"
    type_v: str = "f16"
    slots: int = 4
    unified: bool = True  # one cache for all slots
    flash: bool = True
    swa_full: bool = False
    offload: bool = True
    slot_context: int | None = None  # maximum tokens per slot with unified KV
    shifts: bool = False  # the plan has room to shift it, for --context-shift or cache reuse

    @property
    def streams(self) -> int:
        """The number of separate KV caches."""
        return 1 if self.unified else self.slots

    @property
    def cells(self) -> int:
        """The cells per stream. Mirrors the constructor of llama_context."""
        per_stream = round_up(self.context, CELL_PADDING) // self.streams
        return round_up(max(per_stream, 1), CELL_PADDING)

    @property
    def slot_tokens(self) -> int:
        """The cells that one slot can fill."""
        return min(self.cells, self.slot_context or self.cells)

    def conversation_tokens(self, model: Model, settings: Settings) -> int:
        """The longest request that the server takes. It cuts a slot to the trained context."""
        if settings.has_rope_scaling:
            return self.slot_tokens
        return min(self.slot_tokens, model.trained_context)


class Speculation(NamedTuple):
    """The settings of speculative decoding, for any kind of draft."""

    tokens: int  # tokens drafted per step
    uses_own_nextn: bool  # MTP: a second context runs the model's NextN blocks
    rolls_back_state: bool  # a recurrent model keeps a state for each drafted token
    loads_nextn: bool = False  # with MTP the model's NextN blocks load, even with an MTP file
    # Settings of the second context, which runs the draft file or the NextN blocks.
    type_k: str = "f16"
    type_v: str = "f16"
    ubatch: int | None = None  # None: the model's
    shifts: bool = False  # as in `CacheSettings`
    backend_sampling: bool = True
    ngram_tokens: int = 0  # tokens drafted per step from n-grams, which need no state


class DraftSettings(NamedTuple):
    """The settings that a separate draft model does not inherit from the main model."""

    model: Model
    devices: tuple[Device, ...]
    gpu_layers: int | None  # None: all
    context: int | None  # None: the same as one slot
    overrides: tuple[Override, ...]
    kind: str | None = None  # its --spec-type; None for a standalone model
    follows_output: bool = False  # runs on the output layer's device; `devices` is empty

    @property
    def drafts_a_block(self) -> bool:
        """Whether one pass drafts all the tokens of a step."""
        return self.kind in (DFLASH, DSPARK)


class PlacedProjector(NamedTuple):
    projector: Projector
    place: str


class ProbedGraph(NamedTuple):
    """The difference between a probed compute buffer and its estimate, for one place."""

    place: str
    pipelined: bool
    role_flags: tuple[bool, ...]  # the other fields of the place's DeviceRole
    ubatch: int
    cache: CacheSettings
    residual_bytes: int


@dataclass(frozen=True)
class ProbeCorrection:
    """Corrections from probes to the estimates that are based on the GGUF header."""

    flash: bool = True  # False: the build turns flash attention off on these devices
    kv_scale: float = 1
    # The memory per slot that does not grow with the context. If known, it replaces the computed
    # windows and recurrent state.
    state_bytes: int | None = None
    # Probed minus estimated bytes of the weights and caches in the last probe, by place and kind.
    residuals: Mapping[tuple[str, str], int] = field(default_factory=dict)
    graphs: tuple[ProbedGraph, ...] = ()  # among equally similar probes, the last one is used
    draft_residuals: Mapping[str, int] = field(default_factory=dict)  # the same, by device
    # The projector's weights and its buffers at warm-up, for each place where a probe has had it.
    projector_bytes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Configuration:
    """Everything about a server's launch except where its layers go, which is the `Placement`."""

    model: Model
    build: Capabilities
    machine: Machine
    cache: CacheSettings
    ubatch: int = 512
    batch: int = 2048
    split_mode: str = "layer"
    # The user's settings. Read only those that llamafit never decides: the others have fields here.
    settings: Settings = field(default_factory=Settings)
    paging: bool = False  # experts in RAM may be dropped and read from disk again
    lazy_mode: str = "off"  # which tables stay on disk: all with `on`, the large ones with `auto`
    overrides: tuple[Override, ...] = ()  # the user's; llamafit's own are in the placement
    speculation: Speculation | None = None
    draft: DraftSettings | None = None
    projector: PlacedProjector | None = None
    loras: tuple[tuple[str, int], ...] = ()  # (base tensor, bytes)
    has_control_vectors: bool = False
    context_is_given: bool = False  # by the user
    correction: ProbeCorrection = ProbeCorrection()

    @cached_property
    def layout(self) -> WeightLayout:
        return lay_out(
            self.model, self.overrides, self.loras, self.loads_nextn, self.lazy_mode, self.cpu_types
        )

    @cached_property
    def cpu_types(self) -> frozenset[str]:
        """The model's weight types that the GPUs have no kernel for, and that so stay in RAM."""
        types = self.build.types_without_kernel
        if types is None:
            types = tuple(t for d in self.machine.devices for t in d.traits.types_without_kernel)
        return self.model.weight_types.intersection(types if self.machine.devices else ())

    @property
    def loads_nextn(self) -> bool:
        skips_nextn = self.build.skips_unused_nextn or self.model.traits.skips_unused_nextn
        return not skips_nextn or bool(self.speculation and self.speculation.loads_nextn)

    @property
    def layer_count(self) -> int:
        return self.model.layer_count

    @property
    def generates(self) -> bool:
        """False for a server that only embeds or reranks."""
        return self.model.traits.cache and not self.settings.embeddings

    @property
    def conversation_tokens(self) -> int:
        return self.cache.conversation_tokens(self.model, self.settings)

    @property
    def uses_own_nextn(self) -> bool:
        return self.speculation is not None and self.speculation.uses_own_nextn

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens whose logits one generation step reads, over all slots."""
        drafted = self.speculation.tokens if self.speculation else 0
        return self.cache.slots * (1 + drafted)
