"""Changes that would make a plan faster, but that llamafit does not make unasked.

Each may fail on a build, or change which tokens are sampled, or undoes something the user chose.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from llamafit.advice import Advice, Offer
from llamafit.llamacpp.settings import AnySetting, Settings
from llamafit.model.drafts import MTP, can_run_mtp
from llamafit.model.shape import Model
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.score import score
from llamafit.planner.search import best_plan
from llamafit.speed.timer import TurnTimer

_LEAST_GAIN = 1.1  # for a change that may fail or sample other tokens
_MTP_TOKENS = 3  # the best of the published runs, and the default of the builds that have MTP
# -sm tensor refuses many architectures, and only after reading the file. These are known to work.
_TENSOR_SPLIT_ARCHITECTURES = (
    *("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe"),
    *("gemma3", "gemma4", "gpt-oss", "glm4moe"),
)
_DRAFT_SETTINGS = (
    Settings.model_draft,
    Settings.hf_repo_draft,
    Settings.spec_type,
    Settings.draft_max,
    Settings.ctx_size_draft,
)


class MtpFile(NamedTuple):
    """A file with the model's NextN blocks, which the user did not name."""

    path: str
    model: Model


def offers(plan: Plan, mtp_file: MtpFile | None = None) -> list[Advice]:
    """The offers that apply, the largest gain first."""
    if not plan.fits or not plan.config.generates:
        return []
    found = []
    for kind, changes in _changes(plan, mtp_file):
        inputs = plan.inputs.change_settings(changes)
        if mtp_file and changes.get(Settings.model_draft):
            inputs = replace(inputs, draft=mtp_file.model)
        if other := best_plan(inputs):
            gain = plan.speed.turn_seconds / other.speed.turn_seconds
            if _is_worth_offering(kind, plan, other, gain):
                found.append(Advice(kind, changes=changes, plan=other, gain=gain))
    return sorted(found, key=lambda offer: -offer.facts["gain"])


def could_draft(inputs: PlanInputs) -> bool:
    """Whether the build has MTP, and no drafting other than by n-grams is on."""
    settings = inputs.settings
    is_drafting = settings.has_draft_file or any(
        kind.startswith("draft-") for kind in settings.spec_type
    )
    return not is_drafting and inputs.build.accepts("--spec-type", MTP)


def _changes(plan: Plan, mtp_file: MtpFile | None) -> Iterator[tuple[Offer, dict[AnySetting, Any]]]:
    inputs, settings = plan.inputs, plan.inputs.settings
    has_own_blocks = can_run_mtp(inputs.model) and not inputs.model.traits.skips_unused_nextn
    if could_draft(inputs) and (has_own_blocks or mtp_file):
        kinds = (*(kind for kind in settings.spec_type if kind != "none"), MTP)
        changes: dict[AnySetting, Any] = {Settings.spec_type: kinds}
        if mtp_file and not has_own_blocks:
            changes[Settings.model_draft] = mtp_file.path
        if settings.draft_max is None and inputs.build.default_draft_tokens != _MTP_TOKENS:
            changes[Settings.draft_max] = _MTP_TOKENS
        yield Offer.MTP, changes
    if _could_split_tensors(plan):
        yield Offer.TENSOR_SPLIT, {Settings.split_mode: "tensor"}
    if plan.config.speculation and not plan.fully_offloaded:
        yield Offer.NO_DRAFT, dict.fromkeys(_DRAFT_SETTINGS)


def _could_split_tensors(plan: Plan) -> bool:
    inputs, config = plan.inputs, plan.config
    devices = inputs.machine.devices
    if len(devices) < 2 or config.split_mode != "layer" or plan.ram_weight_bytes:
        return False
    if not inputs.build.accepts("--split-mode", "tensor") or not config.cache.flash:
        return False
    if inputs.model.architecture not in _TENSOR_SPLIT_ARCHITECTURES:
        return False
    # The other backends add up the cards' results by way of RAM, which costs more than it gains.
    if not all(d.traits.has_cuda_kernels and d.backend == devices[0].backend for d in devices):
        return False
    if len(plan.placement.devices) < len(devices):
        return True
    # Timing the same placement is far cheaper than solving, and rules out most models.
    timer = TurnTimer(replace(config, split_mode="tensor"), plan.turn)
    return timer.estimate(plan.placement).turn_seconds < plan.speed.turn_seconds


def _is_worth_offering(kind: Offer, plan: Plan, other: Plan, gain: float) -> bool:
    if score(other).total >= score(plan).total:
        return False
    if kind is Offer.NO_DRAFT:
        return gain > 1 and other.ram_weight_bytes < plan.ram_weight_bytes
    return gain >= _LEAST_GAIN
