"""Divides a machine's memory among several models, so that any `count` of them fit at once.

The goal is the largest count at which no model is degraded (see `is_degraded_by`) and other
programs still have RAM. Each model gets the plan with the best score within its share.

1. Try each count above the minimum in turn. Start from every model's minimal plan (the minimum
   context, and no caches in RAM), and shrink plans only in ways that degrade no model. Stop at the
   first count that does not fit.
2. If none fits, use the minimum count and accept degraded models: shrink the largest plans to a
   common size, and leave out the largest models if that is not enough. Exempt some models from
   shrinking if that improves the product of all scores.
3. Every set of `count` models now fits. Divide the remaining memory equally among the models that
   generate text.
4. Divide what still remains among the models that only embed or rerank.
"""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llamafit.llamacpp.backends import HOST
from llamafit.multi import shares
from llamafit.multi.pools import COMMIT, RAM_POOLS, SharedPools
from llamafit.multi.shares import PoolSizes
from llamafit.planner.choices import minimum_context
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan
from llamafit.planner.ram_caches import needed_bytes
from llamafit.planner.score import score
from llamafit.planner.search import best_plan
from llamafit.units import MIB

log = logging.getLogger(__name__)

_BISECTIONS = 6  # finds a model's smallest share to within 2% of the distance searched
_REPLAN_FACTOR = 1.02  # plan again only if a share has grown by this factor
_OTHER_PROGRAMS_SHARE = 0.25  # of RAM, with unified memory or no GPU


@dataclass(frozen=True)
class SharedModel:
    """A model that fits when it is the only one loaded."""

    inputs: PlanInputs
    pools: SharedPools
    plan_alone: Plan  # its plan when it has all the memory
    _minimal_plans: dict[frozenset[tuple[str, int]], Plan | None] = field(default_factory=dict)

    @property
    def minimal_plan(self) -> Plan:
        """The plan with the minimum context and no caches in RAM."""
        return self.minimal_plan_within(self.pools.capacity) or self.plan_alone

    def minimal_plan_within(self, limits: PoolSizes) -> Plan | None:
        """The minimal plan within these limits. Cached, because the search repeats many limits."""
        key = frozenset(limits.items())
        if key not in self._minimal_plans:
            inputs = _minimal_inputs(self.inputs)
            self._minimal_plans[key] = _plan_within(inputs, self.pools, limits)
        return self._minimal_plans[key]

    @property
    def wanted_ram_bytes(self) -> int:
        """The RAM that the model could use on top of its minimal plan."""
        full = self.pools.pool_sizes(self.plan_alone)[HOST]
        minimal = self.pools.pool_sizes(self.minimal_plan)[HOST]
        # A long context can leave no room for the caches, so a short one may need more RAM.
        default_bytes = self.inputs.build.default_cache_ram_mib * MIB * self.inputs.generates
        cache_bytes = needed_bytes(self.inputs, self.minimal_plan.snapshot) + default_bytes
        return max(full - minimal, cache_bytes)

    @property
    def only_embeds(self) -> bool:
        return not self.plan_alone.config.generates

    def is_degraded_by(self, plan: Plan) -> bool:
        """Whether this plan is worse than the model's plan alone in a way that matters.

        That is: more is moved to RAM or paged from disk, the context is below the minimum, or a
        cache limit that the user gave no longer fits."""
        best = self.plan_alone
        minimum = min(minimum_context(self.inputs), best.candidate.context)
        return (
            plan.ram_weight_bytes > best.ram_weight_bytes
            or plan.paged_bytes > best.paged_bytes
            or (plan.candidate.projector_on_host and not best.candidate.projector_on_host)
            or plan.candidate.context < minimum
            or len(plan.unreserved_limits) > len(best.unreserved_limits)
        )


class CountLimit(NamedTuple):
    """Why the number of models loaded at once is not higher."""

    pool: str  # the pool that would overflow
    names: list[str]  # the models that use the most of it
    ram_bytes: int | None = None  # set if they fit, but leave other programs too little RAM


@dataclass
class Sharing:
    """A plan for each model. A model without a plan does not fit beside the others."""

    pools: SharedPools
    models: Mapping[str, SharedModel]
    count: int

    def __post_init__(self) -> None:
        self.plans: dict[str, Plan] = {}
        # Bytes by pool, then by model.
        self.sizes: dict[str, dict[str, int]] = {pool: {} for pool in self.pools.capacity}

    def put(self, name: str, plan: Plan) -> None:
        self.plans[name] = plan
        for pool, size in self.pools.pool_sizes(plan).items():
            self.sizes[pool][name] = size

    def remove(self, name: str) -> None:
        del self.plans[name]
        for sizes in self.sizes.values():
            del sizes[name]

    def peak_bytes(self, pool: str) -> int:
        return shares.peak_bytes(self.sizes[pool].values(), self.count)

    def overfull(self) -> list[str]:
        return [pool for pool, size in self.pools.capacity.items() if self.peak_bytes(pool) > size]

    def room(self, name: str) -> dict[str, int]:
        """The maximum size of this model in each pool, if the other models do not change."""
        return {
            pool: shares.room_bytes(name, self.sizes[pool], self.count, capacity)
            for pool, capacity in self.pools.capacity.items()
        }

    def degraded(self) -> list[str]:
        """The models that have a degraded plan, or no plan."""
        return [
            name
            for name, model in self.models.items()
            if name not in self.plans or model.is_degraded_by(self.plans[name])
        ]


def share_memory(
    pools: SharedPools, models: Mapping[str, SharedModel], min_count: int, max_count: int
) -> tuple[Sharing, CountLimit | None]:
    """Runs the steps above. Returns the plans, and why one more model at once was rejected."""
    max_ram_bytes = pools.capacity[HOST] - other_programs_bytes(pools)
    best, limit = None, None
    for count in range(min_count + 1, max_count + 1):  # step 1
        sharing = Sharing(pools, models, count)
        if not _fit_without_degrading(sharing):
            pool = sharing.overfull()[0]
            log.debug("sharing: %d at once would overflow %s or degrade a model", count, pool)
            limit = _count_limit(sharing, pool)
            break
        if (ram_bytes := sharing.peak_bytes(HOST)) > max_ram_bytes:
            log.debug("sharing: %d at once would leave other programs too little RAM", count)
            limit = _count_limit(sharing, HOST)._replace(ram_bytes=ram_bytes)
            break
        log.debug("sharing: %d at once fit, with no model degraded", count)
        best = sharing
    if not best:  # step 2
        best = _choose_exemptions(_share_minimal_plans(pools, models, min_count))
        log.debug("sharing: using the minimum of %d at once", min_count)
    _distribute_spare_memory(best)  # steps 3 and 4
    return best, limit


def _fit_without_degrading(sharing: Sharing) -> bool:
    """Step 1: fills `sharing` with minimal plans. False if they cannot fit without degrading one.

    The largest models are tried first, which decides most cases with little searching."""
    names = _smallest_first(sharing.models)
    for subset in (names[-sharing.count :], names):
        for name in subset:
            sharing.put(name, sharing.models[name].minimal_plan)
        if not _shrink_until_fits(sharing, set(), _shrink_without_degrading):
            return False
    return True


def _count_limit(sharing: Sharing, pool: str) -> CountLimit:
    sizes = sharing.sizes[pool]
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))[: sharing.count]
    return CountLimit(HOST if pool in (*RAM_POOLS, COMMIT) else pool, largest)


def _share_minimal_plans(
    pools: SharedPools, models: Mapping[str, SharedModel], count: int
) -> Sharing:
    """Step 2: minimal plans, shrunk as far as needed, for as many of the models as possible."""
    # Leave out the largest models first, because that keeps the most models.
    largest_last = _smallest_first(models)
    left_out: list[str] = []
    while not (sharing := _build_sharing(pools, models, count, left_out)):
        left_out.append(largest_last.pop())
    for name in reversed(left_out[:-1]):  # it may fit, now that a smaller model is left out
        if retried := _build_sharing(pools, models, count, set(left_out) - {name}):
            sharing = retried
            left_out.remove(name)
    if left_out:
        log.debug("sharing: no room for %s", ", ".join(left_out))
    return sharing


def _choose_exemptions(equal: Sharing) -> Sharing:
    """The best of `equal` and its variants in which some models are exempt from shrinking.

    A dense model loses most of its speed with its first layers in RAM, while experts in RAM cost
    far less. So it is often better to keep some models on the GPUs and shrink the others more."""
    pools, models, count = equal.pools, equal.models, equal.count
    if not equal.degraded():
        return equal
    offloaded = [name for name in equal.plans if not models[name].minimal_plan.ram_weight_bytes]
    dense = [name for name in offloaded if not models[name].inputs.model.experts]
    left_out = models.keys() - equal.plans.keys()
    variants = [equal]
    for exempt in dict.fromkeys(_smallest_that_fit(equal, names) for names in (dense, offloaded)):
        if exempt and (variant := _build_sharing(pools, models, count, left_out, exempt)):
            variants.append(variant)
    best = min(variants, key=_joint_score)
    log.debug("sharing: degraded or left out: %s", ", ".join(best.degraded()) or "none")
    return best


def _smallest_that_fit(sharing: Sharing, names: Sequence[str]) -> tuple[str, ...]:
    """Those of these models whose minimal plans fit together, taken from the smallest up."""
    models, trial = sharing.models, Sharing(sharing.pools, sharing.models, sharing.count)
    for name in _smallest_first({name: models[name] for name in names}):
        trial.put(name, models[name].minimal_plan)
        if trial.overfull():
            trial.remove(name)
    return tuple(trial.plans)


def _joint_score(sharing: Sharing) -> float:
    """The logarithm of the product of all scores. Lower is better."""
    return sum(math.log(score(plan).total) for plan in sharing.plans.values())


def _build_sharing(
    pools: SharedPools,
    models: Mapping[str, SharedModel],
    count: int,
    left_out: Collection[str],
    exempt: Collection[str] = (),
) -> Sharing | None:
    """A new sharing whose plans are shrunk until they fit, or None if that is impossible."""
    sharing = Sharing(pools, models, count)
    for name, model in models.items():
        if name not in left_out:
            sharing.put(name, model.minimal_plan if count > 1 else model.plan_alone)
    return sharing if _shrink_until_fits(sharing, set(exempt), _shrink) else None


def _shrink_until_fits(
    sharing: Sharing, fixed: set[str], shrink: Callable[[Sharing, str, PoolSizes], bool]
) -> bool:
    """Shrinks the largest plans until every set fits. Returns whether that was possible.

    `fixed` names the models that keep their size. A model that cannot shrink further is added."""
    count, capacity = sharing.count, sharing.pools.capacity
    while overfull := sharing.overfull():
        levels = {}
        for pool in overfull:
            sizes = sharing.sizes[pool]
            if shares.peak_bytes((sizes[name] for name in fixed), count) > capacity[pool]:
                return False
            levels[pool] = shares.level_bytes(sizes, fixed, count, capacity[pool])
        excess = {
            name: max(sharing.sizes[pool][name] - level for pool, level in levels.items())
            for name in sharing.plans
            if name not in fixed
        }
        name = max(excess, key=excess.__getitem__)
        if not shrink(sharing, name, sharing.room(name) | levels):
            fixed.add(name)
    return True


def _shrink(sharing: Sharing, name: str, limits: PoolSizes) -> bool:
    """Shrinks a model as close to the limits as it can. Returns whether it is within them."""
    model = sharing.models[name]
    if plan := model.minimal_plan_within(limits):
        sharing.put(name, plan)
        return True
    too_little = dict(limits)
    enough = {pool: max(limit, sharing.sizes[pool][name]) for pool, limit in limits.items()}
    for _ in range(_BISECTIONS):
        middle = {pool: (too_little[pool] + enough[pool]) // 2 for pool in limits}
        if plan := model.minimal_plan_within(middle):
            sharing.put(name, plan)
            enough = middle
        else:
            too_little = middle
    return False


def _shrink_without_degrading(sharing: Sharing, name: str, limits: PoolSizes) -> bool:
    """Shrinks a model to the limits, unless that degrades it. Returns whether it did."""
    model = sharing.models[name]
    inputs = replace(
        _minimal_inputs(model.inputs), may_move_weights=not model.plan_alone.fully_offloaded
    )
    plan = _plan_within(inputs, sharing.pools, limits)
    if not plan or model.is_degraded_by(plan):
        return False
    sharing.put(name, plan)
    return True


def _distribute_spare_memory(sharing: Sharing) -> None:
    """Steps 3 and 4."""
    if sharing.count <= 1:
        for name in list(sharing.plans):
            _leave_ram_to_other_programs(sharing, name)
        return
    embedders = [name for name in sharing.plans if sharing.models[name].only_embeds]
    capacity = _capacity_to_grow_into(sharing.pools, sharing.peak_bytes(HOST))
    _grow(sharing, [name for name in sharing.plans if name not in embedders], capacity)
    _grow(sharing, embedders, capacity)


def _leave_ram_to_other_programs(sharing: Sharing, name: str) -> None:
    """With one model at a time, each has its plan for all the memory. Reduces that plan's RAM."""
    model, pools = sharing.models[name], sharing.pools
    if sharing.sizes[HOST][name] <= pools.capacity[HOST] - other_programs_bytes(pools):
        return
    capacity = _capacity_to_grow_into(pools, pools.pool_sizes(model.minimal_plan)[HOST])
    if sharing.sizes[HOST][name] > capacity[HOST]:
        inputs = replace(model.inputs, may_move_weights=not model.plan_alone.fully_offloaded)
        plan = _plan_within(inputs, pools, capacity)
        if plan and not model.is_degraded_by(plan):
            sharing.put(name, plan)


def _capacity_to_grow_into(pools: SharedPools, needed_ram_bytes: int) -> dict[str, int]:
    """The pools' capacity, less the RAM for other programs (at most half of the spare RAM)."""
    half_of_rest = (pools.capacity[HOST] - needed_ram_bytes) // 2
    kept_bytes = min(other_programs_bytes(pools), half_of_rest)
    return pools.capacity | {HOST: pools.capacity[HOST] - kept_bytes}


def other_programs_bytes(pools: SharedPools) -> int:
    """RAM kept for other programs. More models or longer contexts get it only if the user asks."""
    machine = pools.machine
    in_ram = machine.has_unified_memory or not machine.devices
    return int(machine.ram_bytes * _OTHER_PROGRAMS_SHARE) if in_ram and not machine.ram_given else 0


def _grow(sharing: Sharing, names: Sequence[str], capacity: PoolSizes) -> None:
    """Divides the free memory equally among these models, and improves their plans with it."""
    count = sharing.count
    wanted = {name: _extra_bytes_wanted(sharing, name) for name in names}
    fair = {
        pool: shares.fair_shares(sizes, {n: wanted[n][pool] for n in names}, count, capacity[pool])
        for pool, sizes in sharing.sizes.items()
    }
    for name in names:
        _improve_plan(sharing, name, {pool: fair[pool][name] for pool in capacity})
    # Plans seldom fill their shares, and a small model is not in the largest set. So offer each
    # model what is left on the GPUs. RAM that a plan did not use stays free for other programs.
    for name in names:
        if sharing.plans[name] is not sharing.models[name].plan_alone:
            ram = shares.room_bytes(name, fair[HOST], count, capacity[HOST])
            limits = sharing.room(name) | {HOST: ram}
            if any(
                limits[pool] > fair[pool][name] * _REPLAN_FACTOR for pool in sharing.pools.shown
            ):
                _improve_plan(sharing, name, limits)
            fair[HOST][name] = max(fair[HOST][name], sharing.sizes[HOST][name])


def _extra_bytes_wanted(sharing: Sharing, name: str) -> dict[str, int]:
    """How many more bytes the model could use in each pool."""
    model, pools = sharing.models[name], sharing.pools
    full = pools.pool_sizes(model.plan_alone)
    cards = [pool for pool in full if pool not in (*RAM_POOLS, COMMIT)]
    on_cards = sum(full[pool] - sharing.sizes[pool][name] for pool in cards)
    in_ram = model.wanted_ram_bytes
    if not pools.machine.ram_given:
        in_ram *= 2  # a plan takes at most half of the RAM that its weights leave
    wanted = dict.fromkeys(cards, max(on_cards, 0)) | dict.fromkeys(RAM_POOLS, in_ram)
    return wanted | {COMMIT: max(on_cards, 0) + in_ram}


def _improve_plan(sharing: Sharing, name: str, limits: PoolSizes) -> None:
    """Gives a model a better plan within the limits, if there is one."""
    model, pools, current = sharing.models[name], sharing.pools, sharing.plans[name]
    if pools.fits_within(model.plan_alone, limits) and _leaves_half_of_ram(
        sharing, model, limits[HOST]
    ):
        sharing.put(name, model.plan_alone)
        return
    # The best plan may move weights to RAM for a longer context. If that degrades the model, try
    # again with the current context, so that only the caches grow.
    longer = replace(model.inputs, may_move_weights=not current.fully_offloaded)
    for inputs in (longer, replace(longer, longest_context=current.context)):
        plan = _plan_within(inputs, pools, limits)
        if not plan or score(plan).total > score(current).total:
            continue
        if model.is_degraded_by(current) or not model.is_degraded_by(plan):
            sharing.put(name, plan)
            return


def _leaves_half_of_ram(sharing: Sharing, model: SharedModel, ram_bytes: int) -> bool:
    """Whether the model's plan alone takes at most half of the spare RAM in this share."""
    full = sharing.pools.pool_sizes(model.plan_alone)[HOST]
    minimal = sharing.pools.pool_sizes(model.minimal_plan)[HOST]
    return sharing.pools.machine.ram_given or full - minimal <= (ram_bytes - minimal) // 2


def plan_model_alone(inputs: PlanInputs, pools: SharedPools) -> SharedModel | None:
    """None if the model does not fit even alone."""
    plan_alone = _plan_within(inputs, pools, pools.capacity)
    return SharedModel(inputs, pools, plan_alone) if plan_alone else None


def _minimal_inputs(inputs: PlanInputs) -> PlanInputs:
    return replace(inputs, longest_context=minimum_context(inputs), host_cache_bytes=0)


def _plan_within(inputs: PlanInputs, pools: SharedPools, limits: PoolSizes) -> Plan | None:
    plan = best_plan(pools.within(inputs, limits))
    return plan if plan and pools.fits_within(plan, limits) else None


def _smallest_first(models: Mapping[str, SharedModel]) -> list[str]:
    return sorted(models, key=lambda name: (models[name].inputs.model.size_bytes, name))
