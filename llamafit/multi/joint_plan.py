"""Plans several models for one machine, and has a probe confirm each within its share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from llamafit.errors import InputError
from llamafit.multi import shares
from llamafit.multi.pools import SharedPools
from llamafit.multi.sharing import Member, OneMore, Sharing, as_member, largest_harmless
from llamafit.planner.decisions import solve
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.plan import Plan

_MOST_ROUNDS = 3

# Finishes the plan of the named model. It raises InputError if the server cannot load that.
Confirm = Callable[[str, PlanInputs], Plan]


class ModelsAtOnce(NamedTuple):
    """How many models may be loaded at once. The planner chooses between the two."""

    least: int
    most: int


class LeftOut(NamedTuple):
    """Why a model has no plan."""

    problem: str | None = None  # with its files or its settings
    nearest: Plan | None = None  # where it does not fit even alone
    beside: int = 0  # where it fits alone, but not beside this many others


@dataclass(frozen=True)
class JointPlan:
    pools: SharedPools
    count: int
    plans: dict[str, Plan]
    left_out: dict[str, LeftOut]
    one_more: OneMore | None = None
    kept_ram_bytes: int = 0  # for other programs: no set of models may take it

    def peak_bytes(self, pool: str) -> int:
        """The most that models loaded at once can take."""
        sizes = (self.pools.pool_sizes(plan)[pool] for plan in self.plans.values())
        return shares.peak_bytes(sizes, self.count)


def plan_together(
    models: Mapping[str, PlanInputs], pools: SharedPools, counts: ModelsAtOnce, confirm: Confirm
) -> JointPlan:
    return _Rounds(pools, confirm, models).plan(counts)


class _Rounds:
    """A probe can overturn a model's share. The memory is then shared again, with what it found."""

    def __init__(self, pools: SharedPools, confirm: Confirm, models: Mapping[str, PlanInputs]):
        self.pools, self.confirm, self.models = pools, confirm, models
        self.members: dict[str, Member] = {}
        self.left_out: dict[str, LeftOut] = {}
        for name, inputs in models.items():
            self._admit(name, inputs)

    def plan(self, counts: ModelsAtOnce) -> JointPlan:
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            present = max(len(self.members), 1)
            sharing, one_more = largest_harmless(
                self.pools, dict(self.members), *(min(count, present) for count in counts)
            )
            settled = [self._settle(sharing, name, rounds_left > 0) for name in list(sharing.plans)]
            if all(settled):
                break
        for name in self.members.keys() - sharing.plans.keys():
            self.left_out[name] = LeftOut(beside=sharing.count - 1)
        return JointPlan(self.pools, sharing.count, sharing.plans, self.left_out, one_more)

    def _admit(self, name: str, inputs: PlanInputs) -> None:
        may_move_weights = self.models[name].may_move_weights
        inputs = replace(
            inputs, longest_context=None, host_cache_bytes=None, may_move_weights=may_move_weights
        )
        inputs = self.pools.within(inputs, self.pools.capacity)
        member = None
        if not inputs.model.traits.needs_probe:
            member = as_member(inputs, self.pools)
            all_bytes = sum(self.pools.capacity[pool] for pool in self.pools.shown)
            if not member and inputs.model.size_bytes > all_bytes:  # no probe could save it
                self._leave_out(name, LeftOut(nearest=solve(inputs)))
                return
        if not member:  # the header alone may err on the large side
            if not (plan := self._confirmed(name, inputs)):
                return
            if not (member := as_member(plan.inputs, self.pools)):
                self._leave_out(name, LeftOut(nearest=plan))
                return
        self.members[name] = member

    def _leave_out(self, name: str, why: LeftOut) -> None:
        self.members.pop(name, None)
        self.left_out[name] = why

    def _confirmed(self, name: str, inputs: PlanInputs) -> Plan | None:
        try:
            return self.confirm(name, inputs)
        except InputError as error:
            self._leave_out(name, LeftOut(problem=str(error)))
            return None

    def _settle(self, sharing: Sharing, name: str, may_share_again: bool) -> bool:
        """Puts the confirmed plan in place of the computed one. False: that spoils the sharing."""
        member, computed, room = sharing.members[name], sharing.plans[name], sharing.room(name)
        plan = self._confirmed(name, computed.inputs)
        if plan and not self.pools.fits_within(plan, room):
            plan = self._confirmed(name, self.pools.within(plan.inputs, room))
        if not plan:
            sharing.remove(name)
            return False
        holds = self.pools.fits_within(plan, room)
        is_worse = (
            sharing.count > 1 and member.is_harmed_by(plan) and not member.is_harmed_by(computed)
        )
        if holds:
            sharing.put(name, plan)
        else:
            sharing.remove(name)
        if holds and not is_worse:
            return True
        if may_share_again:
            self._admit(name, plan.inputs)
        return False
