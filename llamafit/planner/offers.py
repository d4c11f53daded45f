"""Changes that would make a plan faster, but that llamafit does not make unasked.

Each may fail on a build, or gains on some machines only, or undoes something the user chose.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from llamafit.advice import Advice, Offer
from llamafit.llamacpp.settings import AnySetting, Changes, Settings
from llamafit.model.drafts import MTP, kind_of
from llamafit.model.shape import Model
from llamafit.planner import choices
from llamafit.planner.expert_cache import expert_cache_settings
from llamafit.planner.inputs import mtp_ubatch
from llamafit.planner.plan import Plan
from llamafit.planner.score import score
from llamafit.planner.search import best_plan
from llamafit.speed.timer import TurnTimer

_LEAST_GAIN = 1.1  # in the speed of replies, whose estimate is better than that of prompts
_LEAST_MTP_GAIN = 1.05  # code gains more than the estimate says
_LEAST_TURN_GAIN = 1.02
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
    Settings.ubatch_size_draft,
)


class DraftFile(NamedTuple):
    """A draft for the plan's model, which the user did not name."""

    model: Model
    path: str | None  # None: it is not downloaded
    in_repository: bool = False  # of -hf, where --spec-type alone selects it


class _Change(NamedTuple):
    kind: Offer
    settings: Changes
    draft: DraftFile | None = None
    plan: Plan | None = None  # if it was found while choosing this change


def offers(plan: Plan, drafts: Sequence[DraftFile] = ()) -> list[Advice]:
    """The offers that apply, the largest gain first."""
    found = [offer for offer in possible_offers(plan, drafts) if is_worth_offering(plan, offer)]
    return sorted(found, key=lambda offer: -offer.facts["gain"])


def possible_offers(plan: Plan, drafts: Sequence[DraftFile] = ()) -> Iterator[Advice]:
    """Each change that applies and fits, whether or not it is estimated to gain."""
    if not plan.fits or plan.is_tight or not plan.config.generates:
        return
    drafting = [_with_draft_settings(plan, change) for change in _drafting_changes(plan, drafts)]
    changes = [*drafting, *_tensor_split_changes(plan, drafting)]
    if caches := [_Change(Offer.EXPERT_CACHE, each) for each in expert_cache_settings(plan)]:
        changes.append(_best_of(plan, caches))
    if plan.inputs.settings.drafts and not plan.fully_offloaded:
        changes.append(_Change(Offer.NO_DRAFT, dict.fromkeys(_DRAFT_SETTINGS)))
    for change in changes:
        if other := change.plan or _plan_with(plan, change):
            gain = plan.speed.turn_seconds / other.speed.turn_seconds
            yield Advice(
                change.kind, changes=change.settings, plan=other, gain=gain, draft=change.draft
            )


def _plan_with(plan: Plan, change: _Change) -> Plan | None:
    inputs = plan.inputs.change_settings(change.settings)
    return best_plan(replace(inputs, draft=change.draft.model) if change.draft else inputs)


def _best_of(plan: Plan, changes: Sequence[_Change]) -> _Change:
    planned = [change._replace(plan=_plan_with(plan, change)) for change in changes]
    return min(planned, key=lambda change: score(change.plan).total if change.plan else inf)


def is_worth_offering(plan: Plan, offer: Advice) -> bool:
    other: Plan = offer.facts["plan"]
    gain: float = offer.facts["gain"]
    reply_gain = other.speed.generation_tps / plan.speed.generation_tps
    if score(other).total >= score(plan).total or other.paged_bytes > plan.paged_bytes:
        return False
    if offer.kind is Offer.NO_DRAFT:
        return min(gain, reply_gain) > 1 and other.ram_weight_bytes < plan.ram_weight_bytes
    is_draft = offer.kind in (Offer.MTP, Offer.DRAFT_FILE)
    if is_draft and any(device.loses_with_drafts for device in other.placement.devices):
        return False
    if offer.kind is Offer.DRAFT_FILE:  # few published runs stand behind its estimate
        return gain >= _LEAST_GAIN
    least_gain = _LEAST_MTP_GAIN if offer.kind is Offer.MTP else _LEAST_GAIN
    return gain >= _LEAST_TURN_GAIN and reply_gain >= least_gain


def could_draft(plan: Plan) -> bool:
    """Whether drafting is off, other than by n-grams, and is neither declined nor useless."""
    settings, speculation = plan.inputs.settings, plan.config.speculation
    if plan.config.draft or (speculation and speculation.uses_own_nextn):
        return False
    if plan.inputs.projector and not plan.inputs.build.drafts_take_images:
        return False
    # The gain is gone at two to four requests at once.
    return settings.spec_type != ("none",) and plan.turn.users == 1


def _drafting_changes(plan: Plan, drafts: Sequence[DraftFile]) -> Iterator[_Change]:
    if not could_draft(plan):
        return
    inputs = plan.inputs
    given = tuple(kind for kind in inputs.settings.spec_type if kind != "none")
    by_kind = {kind_of(draft.model): draft for draft in reversed(drafts)}
    # The server prefers a file in the repository to the model's own blocks, but not one beside it.
    if choices.runs_own_mtp(inputs) and not (MTP in by_kind and by_kind[MTP].in_repository):
        by_kind.pop(MTP, None)
        yield _Change(Offer.MTP, {Settings.spec_type: (*given, MTP)})
    for kind, draft in by_kind.items():
        if kind and inputs.build.accepts("--spec-type", kind):
            changes: dict[AnySetting, Any] = {Settings.spec_type: (*given, kind)}
            if not draft.in_repository:
                changes[Settings.model_draft] = draft.path
            yield _Change(Offer.MTP if kind == MTP else Offer.DRAFT_FILE, changes, draft)


def _with_draft_settings(plan: Plan, change: _Change) -> _Change:
    """The change with the best --spec-draft-n-max, and a micro-batch that spares VRAM."""
    inputs = plan.inputs
    settings = dict(change.settings)
    if not change.draft and (ubatch := mtp_ubatch(inputs, plan.candidate.ubatch)):
        settings[Settings.ubatch_size_draft] = ubatch
    if inputs.settings.draft_max is not None:
        return change._replace(settings=settings)
    counts = choices.DRAFT_TOKENS if change.kind is Offer.MTP else choices.DRAFT_TOKENS[:1]
    lengths = (
        {} if tokens == inputs.build.default_draft_tokens else {Settings.draft_max: tokens}
        for tokens in counts
    )
    return _best_of(plan, [change._replace(settings=settings | length) for length in lengths])


def _tensor_split_changes(plan: Plan, drafting: Sequence[_Change]) -> Iterator[_Change]:
    if not _could_split_tensors(plan):
        return
    split: Changes = {Settings.split_mode: "tensor"}
    if plan.chooses_mtp:
        yield _Change(Offer.TENSOR_SPLIT, {**split, **plan.mtp_settings})
        return
    yield _Change(Offer.TENSOR_SPLIT, split)
    for change in drafting:
        if change.kind is Offer.MTP:
            yield _Change(Offer.TENSOR_SPLIT_AND_MTP, {**split, **change.settings}, change.draft)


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
