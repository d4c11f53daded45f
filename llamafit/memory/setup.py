"""The inputs of the memory model: what is given, what the planner chooses, and where layers go."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from llamafit.machine.pools import Device, Machine
from llamafit.memory.weights import Layout, Piece, lay_out
from llamafit.model.addons import Projector
from llamafit.model.shape import Model
from llamafit.request import Request
from llamafit.server.dialect import Dialect
from llamafit.units import round_up

# Bytes by place (a device's name, or HOST) and kind of item.
Tally = Counter[tuple[str, str]]


@dataclass(frozen=True)
class Correction:
    """What a dry run showed that the header did not."""

    flash: bool = True  # False: the build turns flash attention off on these devices
    kv_scale: float = 1
    # The part of the cache that does not grow with the context, for all slots together. When it
    # is known it replaces the computed windows and recurrent state.
    state_bytes: int | None = None
    residuals: Mapping[tuple[str, str], int] = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    model: Model
    request: Request
    machine: Machine
    dialect: Dialect
    projector: Projector | None = None
    draft: Model | None = None
    adapters: tuple[tuple[str, int], ...] = ()  # (base tensor, bytes)
    correction: Correction = Correction()

    @property
    def layout(self) -> Layout:
        # Late builds skip NextN blocks unless they draft; earlier ones only in some families.
        skips = self.dialect.late or self.model.traits.never_loads_nextn
        loads_nextn = self.request.mtp or not skips
        return lay_out(self.model, self.request.overrides, self.adapters, loads_nextn)

    @property
    def units(self) -> int:
        """What -ngl counts: the blocks, and the output layer after them."""
        return len(self.model.blocks) + 1

    @property
    def draft_tokens(self) -> int:
        request = self.request
        if not request.speculative:
            return 0
        given = request.draft_tokens
        return self.dialect.default_draft_tokens if given is None else given


class Settings(NamedTuple):
    context: int
    type_k: str = "f16"
    type_v: str = "f16"
    slots: int = 4
    unified: bool = True
    ubatch: int = 512
    flash: bool = True
    projector_on_host: bool = False
    paging: bool = False  # experts on the host may be dropped and read from disk again

    @property
    def streams(self) -> int:
        return 1 if self.unified else self.slots

    @property
    def cells(self) -> int:
        """Of one stream. Mirrors the constructor of llama_context."""
        return round_up(max(round_up(self.context, 256) // self.streams, 1), 256)


class Placement(NamedTuple):
    """Units from `first` on are dealt to the devices in order; the rest stay on the host."""

    devices: tuple[Device, ...]
    counts: tuple[int, ...]
    first: int
    moved: tuple[Piece, ...] = ()  # taken from their device to the host by an override
    pipelined: bool = False

    @property
    def end(self) -> int:
        return self.first + sum(self.counts)

    def ranges(self) -> list[tuple[Device, int, int]]:
        ranges, start = [], self.first
        for device, count in zip(self.devices, self.counts, strict=True):
            ranges.append((device, start, start + count))
            start += count
        return ranges


class Role(NamedTuple):
    """What a device does besides running its own layers, as far as it changes its buffers."""

    lead: bool = False  # the first GPU, which prepares the inputs
    idle: bool = False  # has no layers
    output: bool = False  # holds the output layer
    pipelined: bool = False
    # For long prompts the first GPU does the host's work too, on copies of the host's tensors.
    copied_bytes: int = 0
    copies_cache: bool = False
    copies_output: bool = False
