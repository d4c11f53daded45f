"""Plans for a proxy that can be told exactly which models may run together.

Unlike the router, which only counts, it can keep the embedders beside every model that has room
for them, and give the whole machine to a model that has not.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from llamafit.core.machine import HOST
from llamafit.planner import shares
from llamafit.planner.inputs import PlanInputs
from llamafit.planner.pools import SharedPools
from llamafit.planner.sharing import Member, as_member, other_programs_bytes
from llamafit.planner.together import Confirm, JointPlan, ModelsAtOnce, plan_together

_RESIDENTS_SHARE = 0.25  # of each pool: the most that is kept for embedders at all times


def plan_for_sets(
    models: Mapping[str, PlanInputs], pools: SharedPools, counts: ModelsAtOnce, confirm: Confirm
) -> JointPlan:
    members = {name: as_member(inputs, pools) for name, inputs in models.items()}
    fitting = {name: member for name, member in members.items() if member}
    residents = _residents(fitting, pools)
    footprints = [pools.footprint(fitting[name].least) for name in residents]
    reserved = {pool: sum(sizes[pool] for sizes in footprints) for pool in pools.capacity}
    the_rest = replace(pools, reserved=reserved)

    sociable = {}
    for name, member in fitting.items():
        inputs = replace(member.inputs, may_spill=not member.alone.whole)
        beside = None if name in residents else as_member(inputs, the_rest)
        # A model that spills fills the cards whatever it is given, and leaves no room for more.
        if beside and not member.is_harmed_by(beside.alone):
            sociable[name] = replace(models[name], may_spill=inputs.may_spill)
    solitary = {name: models[name] for name in models if name not in (*sociable, *residents)}

    shared = plan_together(sociable, the_rest, counts, confirm)
    peaks = {pool: shared.peak_bytes(pool) for pool in pools.capacity}
    all_residents = ModelsAtOnce(len(residents), len(residents))
    resident_models = {name: models[name] for name in residents}
    resident = plan_together(
        resident_models, replace(pools, reserved=peaks), all_residents, confirm
    )
    parts = [shared, resident, plan_together(solitary, pools, ModelsAtOnce(1, 1), confirm)]
    plans = {name: plan for part in parts for name, plan in part.plans.items()}
    left_out = {name: why for part in parts for name, why in part.left_out.items()}
    in_order = {name: plans[name] for name in models if name in plans}
    free_bytes = pools.capacity[HOST] - peaks[HOST] - resident.peak_bytes(HOST)
    kept_bytes = min(other_programs_bytes(pools), free_bytes)
    return JointPlan(pools, shared.count, in_order, left_out, kept_ram_bytes=kept_bytes)


def _residents(members: Mapping[str, Member], pools: SharedPools) -> list[str]:
    """The embedders that stay loaded beside the other models, the smallest first."""
    embedders = [name for name, member in members.items() if member.only_embeds]
    left = {pool: int(size * _RESIDENTS_SHARE) for pool, size in pools.capacity.items()}
    residents = []
    for name in sorted(embedders, key=lambda name: members[name].inputs.model.size_bytes):
        if pools.holds(members[name].least, left):
            taken = pools.footprint(members[name].least)
            left = {pool: size - taken[pool] for pool, size in left.items()}
            residents.append(name)
    return residents


def sets_that_fit(joint: JointPlan, most_members: int, most_sets: int) -> list[tuple[str, ...]]:
    """Sets of two or more. There may be too many, so each model's best comes before the rest."""
    plans, capacity = joint.plans, dict(joint.pools.capacity)
    capacity[HOST] -= joint.kept_ram_bytes

    def embedders_first(name: str) -> tuple[bool, int]:
        return plans[name].config.generates, plans[name].inputs.model.size_bytes

    order = sorted(plans, key=embedders_first)
    footprints = {name: joint.pools.footprint(plans[name]) for name in order}
    best = (
        next(shares.largest_sets({name: footprints[name]} | footprints, capacity, most_members))
        for name in order
    )
    found: dict[tuple[str, ...], None] = {}
    for members in chain(best, shares.largest_sets(footprints, capacity, most_members)):
        if len(found) == most_sets:
            break
        if len(members) > 1:
            found[tuple(sorted(members, key=order.index))] = None
    return list(found)
