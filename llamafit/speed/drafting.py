"""The gain and cost of speculative decoding, which verifies several drafted tokens in one pass."""

from dataclasses import dataclass

from llamafit.hardware.machine import Device
from llamafit.memory.configuration import Configuration
from llamafit.memory.draft import draft_devices
from llamafit.memory.placement import Placement
from llamafit.model.drafts import EAGLE
from llamafit.speed.constants import Constants
from llamafit.speed.pass_times import PassTimes
from llamafit.speed.passes import Pass
from llamafit.speed.workload import Parts, Workload, workload_of

# Assumed: EAGLE, or a small model of the same family. Code does better, and prose worse.
_SEPARATE_ACCEPTANCE = 0.7
# More are timed as this many: they gain and lose little, and older builds stop when unsure.
_MAX_DRAFTED = 4


@dataclass(frozen=True)
class Drafting:
    config: Configuration
    work: Workload  # the drafter's
    tokens: int  # drafted for each step
    acceptance: float
    reads_activations: bool  # of the main model, for every token of the prompt

    @property
    def tokens_per_step(self) -> float:
        """The expected tokens per step: the accepted draft tokens, plus one from the main model."""
        return sum(self.acceptance**count for count in range(self.tokens + 1))

    def prompt_seconds(self, main: PassTimes, placement: Placement) -> float:
        """The drafter's time per micro-batch of the prompt, which it has to process too."""
        return self._pass_seconds(main, main.batch, placement)

    def step_seconds(self, main: PassTimes, placement: Placement) -> float:
        users = main.batch.sequences
        passes = 1 if self.config.draft and self.config.draft.drafts_a_block else self.tokens
        tokens = users * self.tokens / passes
        batch = main.batch._replace(tokens=tokens, outputs=tokens)
        bookkeeping = users * self.tokens * main.conditions.constants.draft_token_seconds
        return passes * self._pass_seconds(main, batch, placement) + bookkeeping

    def _pass_seconds(self, main: PassTimes, batch: Pass, placement: Placement) -> float:
        pass_times = PassTimes(self.work, batch, main.conditions)
        device, on_device = self._place(placement)
        seconds = sum(pass_times.in_ram)
        if device:
            seconds += pass_times.on_device(device).minus(pass_times.in_ram).of(on_device)
        return seconds

    def _place(self, placement: Placement) -> tuple[Device | None, Parts]:
        """The drafter's device, and the shares of the drafter that are on it."""
        config, shares = self.config, Parts._make([1] * len(Parts._fields))
        if config.draft:
            layers, offloaded = config.draft.model.layer_count, config.draft.gpu_layers
            share = 1 if offloaded is None else min(offloaded / layers, 1)
            return next(iter(draft_devices(config, placement)), None), shares.times(share)
        last = len(config.model.blocks) - 1  # the NextN blocks come last
        devices = (device for device, start, end in placement.ranges() if start <= last < end)
        moved = any(tensor.layer == last for tensor in placement.moved)
        if moved or last in config.layout.overridden_layers:
            shares = shares._replace(experts=0)
        return next(devices, None), shares


def drafting_of(config: Configuration, constants: Constants) -> Drafting | None:
    """The configuration's drafting, or None.

    N-gram drafts give None too: they cost little, and only help where text repeats.
    """
    speculation = config.speculation
    if not speculation or speculation.tokens < 1 or not config.generates:
        return None
    drafter = config.draft.model if config.draft else config.model
    has_nextn = any(block.nextn for block in drafter.blocks)
    if not config.draft and not (speculation.uses_own_nextn and has_nextn):
        return None
    is_head = speculation.rolls_back_state  # MTP, DFlash and the like, trained on the main model
    is_accurate = is_head and not (config.draft and config.draft.kind == EAGLE)
    return Drafting(
        config,
        work=workload_of(drafter, constants, nextn=is_head and has_nextn),
        tokens=min(speculation.tokens, _MAX_DRAFTED),
        acceptance=constants.mtp_acceptance if is_accurate else _SEPARATE_ACCEPTANCE,
        reads_activations=is_head,
    )
