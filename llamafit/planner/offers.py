"""Changes that would make a plan faster, but that llamafit does not make unasked.

Each may fail on a build, or change which tokens are sampled, or undoes something the user chose.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from llamafit.model.drafts import MTP, can_run_mtp
from llamafit.model.shape import Model
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.score import score
from llamafit.planner.search import best_plan
from llamafit.speed.timer import TurnTimer

Kind = Literal["mtp", "tensor-split", "no-draft"]

_LEAST_GAIN = 1.1  # for a change that may fail or sample other tokens
_MTP_TOKENS = 3  # the best of the published runs, and the default of the builds that have MTP
# -sm tensor refuses many architectures, and only after reading the file. These it is known to take.
_TENSOR_SPLIT_ARCHITECTURES = (
    *("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe"),
    *("gemma3", "gemma4", "gpt-oss", "glm4moe"),
)
_DRAFT_SETTINGS = ("draft.path", "draft.repo", "draft.kinds", "draft.tokens", "draft.context")


class MtpFile(NamedTuple):
    """A file with the model's NextN blocks, which the user did not name."""

    path: str
    model: Model


class Offer(NamedTuple):
    kind: Kind
    changes: dict[str, Any]  # settings of the Request; None drops what the user gave
    plan: Plan  # solved with them
    gain: float  # the seconds of a turn now, over those then


def offers(plan: Plan, mtp_file: MtpFile | None = None) -> list[Offer]:
    """The largest gain first."""
    if not plan.fits or not plan.config.generates:
        return []
    found = []
    for kind, changes in _changes(plan, mtp_file):
        inputs = plan.inputs.change_settings(changes)
        if mtp_file and changes.get("draft.path"):
            inputs = replace(inputs, draft=mtp_file.model)
        if other := best_plan(inputs):
            offer = Offer(kind, changes, other, plan.speed.turn_seconds / other.speed.turn_seconds)
            if _is_worth_offering(plan, offer):
                found.append(offer)
    return sorted(found, key=lambda offer: -offer.gain)


def could_draft(inputs: PlanInputs) -> bool:
    """Whether the build has MTP, and nothing but n-grams drafts yet."""
    asked = inputs.request.draft
    is_drafting = asked.has_file or any(kind.startswith("draft-") for kind in asked.kinds)
    return not is_drafting and inputs.build.accepts("--spec-type", MTP)


def _changes(plan: Plan, mtp_file: MtpFile | None) -> Iterator[tuple[Kind, dict[str, Any]]]:
    inputs, asked = plan.inputs, plan.inputs.request.draft
    has_own_blocks = can_run_mtp(inputs.model) and not inputs.model.traits.never_loads_nextn
    if could_draft(inputs) and (has_own_blocks or mtp_file):
        kinds = (*(kind for kind in asked.kinds if kind != "none"), MTP)
        changes: dict[str, Any] = {"draft.kinds": kinds}
        if mtp_file and not has_own_blocks:
            changes["draft.path"] = mtp_file.path
        if asked.tokens is None and inputs.build.default_draft_tokens != _MTP_TOKENS:
            changes["draft.tokens"] = _MTP_TOKENS
        yield "mtp", changes
    if _could_split_tensors(plan):
        yield "tensor-split", {"placement.split_mode": "tensor"}
    if plan.config.speculation and not plan.fully_offloaded:
        yield "no-draft", dict.fromkeys(_DRAFT_SETTINGS)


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


def _is_worth_offering(plan: Plan, offer: Offer) -> bool:
    if score(offer.plan).total >= score(plan).total:
        return False
    if offer.kind == "no-draft":
        return offer.gain > 1 and offer.plan.ram_weight_bytes < plan.ram_weight_bytes
    return offer.gain >= _LEAST_GAIN
