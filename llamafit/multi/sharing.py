"""Divides a machine among several models, so that any `count` of them fit at once.

A model's plan is always the one with the best score in its share of the memory.

1. Every model gets its least plan: the minimum context, and no caches in RAM. Where even those are
   too much, the largest are lowered to a common level, sparing some if that makes the product of
   all scores better. From here on every such set fits.
2. The models that generate text share what is left in equal parts.
3. The models that only embed or rerank share what is left then.
"""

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

_BISECTIONS = 6  # finds a model's smallest share to within 2% of the distance searched
_WORTH_A_SEARCH = 1.02  # how much larger a share must be for its plan to be solved again
_OTHER_PROGRAMS_SHARE = 0.25  # of RAM, where the models live in it


@dataclass(frozen=True)
class Member:
    """A model that fits when it has the pools to itself."""

    inputs: PlanInputs
    pools: SharedPools
    alone: Plan
    _least_plans: dict[frozenset[tuple[str, int]], Plan | None] = field(default_factory=dict)

    @property
    def least(self) -> Plan:
        return self.least_within(self.pools.capacity) or self.alone

    def least_within(self, limits: PoolSizes) -> Plan | None:
        """Each attempt to share asks for many of the same limits, so the answers are kept."""
        key = frozenset(limits.items())
        if key not in self._least_plans:
            self._least_plans[key] = _plan_within(_least(self.inputs), self.pools, limits)
        return self._least_plans[key]

    @property
    def wanted_ram_bytes(self) -> int:
        """Beyond that of its least plan."""
        alone, least = (self.pools.pool_sizes(plan)[HOST] for plan in (self.alone, self.least))
        # A long context can cost the caches their room, so a short one may want more RAM.
        default_bytes = self.inputs.build.default_cache_ram_mib * MIB * self.inputs.generates
        return max(alone - least, needed_bytes(self.inputs, self.least.snapshot) + default_bytes)

    @property
    def only_embeds(self) -> bool:
        return not self.alone.config.generates

    def is_harmed_by(self, plan: Plan) -> bool:
        """Whether this plan pushes the model off the GPU, or takes what it must have."""
        alone = self.alone
        minimum = min(minimum_context(self.inputs), alone.candidate.context)
        return (
            plan.ram_weight_bytes > alone.ram_weight_bytes
            or plan.paged_bytes > alone.paged_bytes
            or (plan.candidate.projector_on_host and not alone.candidate.projector_on_host)
            or plan.candidate.context < minimum
            or len(plan.unreserved_limits) > len(alone.unreserved_limits)
        )


class OneMore(NamedTuple):
    """Why no further model is loaded at once."""

    pool: str  # that would be too small
    names: list[str]  # the models that take the most of it
    ram_bytes: int | None = None  # where they would fit, but leave too little for other programs


def as_member(inputs: PlanInputs, pools: SharedPools) -> Member | None:
    alone = _plan_within(inputs, pools, pools.capacity)
    return Member(inputs, pools, alone) if alone else None


def _least(inputs: PlanInputs) -> PlanInputs:
    return replace(inputs, longest_context=minimum_context(inputs), host_cache_bytes=0)


def _plan_within(inputs: PlanInputs, pools: SharedPools, limits: PoolSizes) -> Plan | None:
    plan = best_plan(pools.within(inputs, limits))
    return plan if plan and pools.fits_within(plan, limits) else None


@dataclass
class Sharing:
    """A plan for each model. A member that has none does not fit beside the others."""

    pools: SharedPools
    members: Mapping[str, Member]
    count: int

    def __post_init__(self) -> None:
        self.plans: dict[str, Plan] = {}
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
        """The most that a model may take of each pool while the others stay as they are."""
        return {
            pool: shares.room_bytes(name, self.sizes[pool], self.count, capacity)
            for pool, capacity in self.pools.capacity.items()
        }

    def harmed(self) -> list[str]:
        return [
            name
            for name, member in self.members.items()
            if name not in self.plans or member.is_harmed_by(self.plans[name])
        ]


def _fastest(levelled: Sharing) -> Sharing:
    """A dense model loses most of its speed with its first layers in RAM, and experts in RAM cost
    far less. So it is often better to spare some models, and to take more from the others."""
    pools, members, count = levelled.pools, levelled.members, levelled.count
    if not levelled.harmed():
        return levelled
    kept = {name: members[name] for name in levelled.plans}
    whole = [name for name, member in kept.items() if not member.least.ram_weight_bytes]
    dense = [name for name in whole if not members[name].inputs.model.experts]
    choices = dict.fromkeys(_smallest_that_fit(levelled, names) for names in (dense, whole))
    left_out = members.keys() - kept.keys()
    others = (_squeezed(pools, members, count, left_out, spared) for spared in choices if spared)
    return min([levelled, *filter(None, others)], key=_joint_score)


def _smallest_that_fit(sharing: Sharing, names: Sequence[str]) -> tuple[str, ...]:
    members, trial = sharing.members, Sharing(sharing.pools, sharing.members, sharing.count)
    for name in sorted(names, key=lambda name: (members[name].inputs.model.size_bytes, name)):
        trial.put(name, members[name].least)
        if trial.overfull():
            trial.remove(name)
    return tuple(trial.plans)


def _joint_score(sharing: Sharing) -> float:
    """The logarithm of all scores multiplied together."""
    return sum(math.log(score(plan).total) for plan in sharing.plans.values())


def _least_sharing(pools: SharedPools, members: Mapping[str, Member], count: int) -> Sharing:
    """Step 1."""
    # Where the models cannot all stay, the largest go, since that keeps the most.
    largest_last = _by_size(members)
    left_out: list[str] = []
    while not (sharing := _squeezed(pools, members, count, left_out)):
        left_out.append(largest_last.pop())
    for name in reversed(left_out[:-1]):  # it may not have been what was in the way
        if with_it := _squeezed(pools, members, count, set(left_out) - {name}):
            sharing = with_it
            left_out.remove(name)
    return sharing


def _by_size(members: Mapping[str, Member]) -> list[str]:
    return sorted(members, key=lambda name: (members[name].inputs.model.size_bytes, name))


def _squeezed(
    pools: SharedPools,
    members: Mapping[str, Member],
    count: int,
    left_out: Collection[str],
    spared: Collection[str] = (),
) -> Sharing | None:
    sharing = Sharing(pools, members, count)
    for name, member in members.items():
        if name not in left_out:
            sharing.put(name, member.least if count > 1 else member.alone)
    return sharing if _squeeze(sharing, set(spared), _lower) else None


def _squeeze(
    sharing: Sharing, rigid: set[str], lower: Callable[[Sharing, str, PoolSizes], bool]
) -> bool:
    """Lowers plans until every set fits, and says whether that was possible.

    `rigid` has the models that keep their size, and gains those that can go no lower."""
    count, capacity = sharing.count, sharing.pools.capacity
    while overfull := sharing.overfull():
        levels = {}
        for pool in overfull:
            sizes = sharing.sizes[pool]
            if shares.peak_bytes((sizes[name] for name in rigid), count) > capacity[pool]:
                return False
            levels[pool] = shares.level_bytes(sizes, rigid, count, capacity[pool])
        excess = {
            name: max(sharing.sizes[pool][name] - level for pool, level in levels.items())
            for name in sharing.plans
            if name not in rigid
        }
        name = max(excess, key=excess.__getitem__)
        if not lower(sharing, name, sharing.room(name) | levels):
            rigid.add(name)
    return True


def _lower(sharing: Sharing, name: str, limits: PoolSizes) -> bool:
    """Brings a model within the limits, or else as near to them as it goes."""
    member = sharing.members[name]
    if plan := member.least_within(limits):
        sharing.put(name, plan)
        return True
    too_little = dict(limits)
    enough = {pool: max(limit, sharing.sizes[pool][name]) for pool, limit in limits.items()}
    for _ in range(_BISECTIONS):
        middle = {pool: (too_little[pool] + enough[pool]) // 2 for pool in limits}
        if plan := member.least_within(middle):
            sharing.put(name, plan)
            enough = middle
        else:
            too_little = middle
    return False


def _lower_harmlessly(sharing: Sharing, name: str, limits: PoolSizes) -> bool:
    member = sharing.members[name]
    inputs = replace(_least(member.inputs), may_move_weights=not member.alone.fully_offloaded)
    plan = _plan_within(inputs, sharing.pools, limits)
    if not plan or member.is_harmed_by(plan):
        return False
    sharing.put(name, plan)
    return True


def _grown(sharing: Sharing) -> Sharing:
    """Steps 2 and 3."""
    if sharing.count <= 1:
        for name in list(sharing.plans):
            _leave_ram_to_other_programs(sharing, name)
        return sharing
    embedders = [name for name in sharing.plans if sharing.members[name].only_embeds]
    capacity = _capacity_to_grow_into(sharing.pools, sharing.peak_bytes(HOST))
    _grow(sharing, [name for name in sharing.plans if name not in embedders], capacity)
    _grow(sharing, embedders, capacity)
    return sharing


def _leave_ram_to_other_programs(sharing: Sharing, name: str) -> None:
    """A model that is loaded by itself starts from its plan for the whole machine."""
    member, pools = sharing.members[name], sharing.pools
    if sharing.sizes[HOST][name] <= pools.capacity[HOST] - other_programs_bytes(pools):
        return
    capacity = _capacity_to_grow_into(pools, pools.pool_sizes(member.least)[HOST])
    if sharing.sizes[HOST][name] > capacity[HOST]:
        plan = _plan_within(
            replace(member.inputs, may_move_weights=not member.alone.fully_offloaded),
            pools,
            capacity,
        )
        if plan and not member.is_harmed_by(plan):
            sharing.put(name, plan)


def _capacity_to_grow_into(pools: SharedPools, needed_ram_bytes: int) -> dict[str, int]:
    half_of_rest = (pools.capacity[HOST] - needed_ram_bytes) // 2
    kept_bytes = min(other_programs_bytes(pools), half_of_rest)
    return pools.capacity | {HOST: pools.capacity[HOST] - kept_bytes}


def other_programs_bytes(pools: SharedPools) -> int:
    """RAM that is not given to more models at once, or to longer contexts, unasked."""
    machine = pools.machine
    in_ram = machine.has_unified_memory or not machine.devices
    return int(machine.ram_bytes * _OTHER_PROGRAMS_SHARE) if in_ram and not machine.ram_given else 0


def _grow(sharing: Sharing, names: Sequence[str], capacity: PoolSizes) -> None:
    count = sharing.count
    wanted = {name: _wanted_more(sharing, name) for name in names}
    fair = {
        pool: shares.fair_shares(sizes, {n: wanted[n][pool] for n in names}, count, capacity[pool])
        for pool, sizes in sharing.sizes.items()
    }
    for name in names:
        _raise(sharing, name, {pool: fair[pool][name] for pool in capacity})
    # Plans seldom fill their shares, and a small model is in no largest set. So each may take
    # what is left on the cards. RAM that a plan left free stays free, for other programs.
    for name in names:
        if sharing.plans[name] is not sharing.members[name].alone:
            ram = shares.room_bytes(name, fair[HOST], count, capacity[HOST])
            limits = sharing.room(name) | {HOST: ram}
            if any(
                limits[pool] > fair[pool][name] * _WORTH_A_SEARCH for pool in sharing.pools.shown
            ):
                _raise(sharing, name, limits)
            fair[HOST][name] = max(fair[HOST][name], sharing.sizes[HOST][name])


def _wanted_more(sharing: Sharing, name: str) -> dict[str, int]:
    member, pools = sharing.members[name], sharing.pools
    alone = pools.pool_sizes(member.alone)
    cards = [pool for pool in alone if pool not in (*RAM_POOLS, COMMIT)]
    on_cards = sum(alone[pool] - sharing.sizes[pool][name] for pool in cards)
    in_ram = member.wanted_ram_bytes
    if not pools.machine.ram_given:
        in_ram *= 2  # a plan takes at most half of the RAM that its weights leave
    wanted = dict.fromkeys(cards, max(on_cards, 0)) | dict.fromkeys(RAM_POOLS, in_ram)
    return wanted | {COMMIT: max(on_cards, 0) + in_ram}


def _raise(sharing: Sharing, name: str, limits: PoolSizes) -> None:
    """Gives a model a better plan within the limits, if there is one."""
    member, pools, current = sharing.members[name], sharing.pools, sharing.plans[name]
    if pools.fits_within(member.alone, limits) and _leaves_half(sharing, member, limits[HOST]):
        sharing.put(name, member.alone)
        return
    # The score may want weights in RAM for a longer context. Where that is harm, only caches grow.
    longer = replace(member.inputs, may_move_weights=not current.fully_offloaded)
    for inputs in (longer, replace(longer, longest_context=current.context)):
        plan = _plan_within(inputs, pools, limits)
        if not plan or score(plan).total > score(current).total:
            continue
        if member.is_harmed_by(current) or not member.is_harmed_by(plan):
            sharing.put(name, plan)
            return


def _leaves_half(sharing: Sharing, member: Member, ram_bytes: int) -> bool:
    """Whether the model's plan for a whole machine is as modest in this share of RAM."""
    alone, least = (sharing.pools.pool_sizes(plan)[HOST] for plan in (member.alone, member.least))
    return sharing.pools.machine.ram_given or alone - least <= (ram_bytes - least) // 2


def largest_harmless(
    pools: SharedPools, members: Mapping[str, Member], least_count: int, most_count: int
) -> tuple[Sharing, OneMore | None]:
    """The sharing with the largest count that harms no model and does not fill RAM."""
    most_ram_bytes = pools.capacity[HOST] - other_programs_bytes(pools)
    best, why_not = None, None
    for count in range(least_count + 1, most_count + 1):
        sharing = Sharing(pools, members, count)
        if not _fill_harmlessly(sharing):
            why_not = _one_more(sharing, sharing.overfull()[0])
            break
        if (ram_bytes := sharing.peak_bytes(HOST)) > most_ram_bytes:
            why_not = _one_more(sharing, HOST)._replace(ram_bytes=ram_bytes)
            break
        best = sharing
    return _grown(best or _fastest(_least_sharing(pools, members, least_count))), why_not


def _fill_harmlessly(sharing: Sharing) -> bool:
    """The largest models are tried first, which settles most cases with little searching."""
    names = _by_size(sharing.members)
    for some in (names[-sharing.count :], names):
        for name in some:
            sharing.put(name, sharing.members[name].least)
        if not _squeeze(sharing, set(), _lower_harmlessly):
            return False
    return True


def _one_more(sharing: Sharing, pool: str) -> OneMore:
    sizes = sharing.sizes[pool]
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))[: sharing.count]
    return OneMore(HOST if pool in (*RAM_POOLS, COMMIT) else pool, largest)
