"""A config for llama-swap, after the config-schema.json of github.com/mostlygeek/llama-swap.

Plans for a proxy that can be told exactly which models may run together.

Unlike the router, which only counts, it can keep the embedders beside every model that has room
for them, and give the whole machine to a model that has not.
"""

import json
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from llamafit.llamacpp.backends import HOST
from llamafit.multi import shares
from llamafit.multi.joint_plan import Confirm, JointPlan, ModelsAtOnce, plan_together
from llamafit.multi.pools import SharedPools
from llamafit.multi.sharing import Member, as_member, other_programs_bytes
from llamafit.planner.inputs import PlanInputs
from llamafit.text import printable

MOST_SETS = 200  # llama-swap refuses a matrix of more than 1,000 combinations
_HOST = "127.0.0.1"
_MACRO_START = "${"  # llama-swap replaces ${NAME} and ${env.NAME} anywhere in the file's text
_LOAD_LIMIT_S = 600  # its default of 120 is too short for a large model on a slow disk

_RESIDENTS_SHARE = 0.25  # of each pool: the most that is kept for embedders at all times


def model_id(name: str, others: Collection[str]) -> str:
    """The model's name, or the nearest one that stays text and that no other model has."""
    safe = "".join(c if c.isprintable() else "_" for c in name).replace(_MACRO_START, "$_{")
    while safe in others:
        safe += "_"
    return safe


def can_hold(word: str) -> bool:
    """llama-swap drops comments and joins lines before it looks at quotes."""
    return word.isprintable() and _MACRO_START not in word


def render_config(
    commands: Mapping[str, Sequence[Sequence[str]]],
    sets: Sequence[Sequence[str]],
    comments: Iterable[str] = (),
) -> str:
    """`commands` has, by `model_id`, the program and then each flag with its values."""
    lines = [f"# {printable(comment).replace(_MACRO_START, '$_{')}" for comment in comments]
    lines += [f"healthCheckTimeout: {_LOAD_LIMIT_S}", "", "models:"]
    for name, groups in commands.items():
        lines += [f"  {_quoted(name)}:", f"    proxy: http://{_HOST}:${{PORT}}", "    cmd: |"]
        lines += [f"      {_command_line(words)}" for words in groups if words]
        lines += [f"      --host {_HOST} --port ${{PORT}}"]
    if sets:  # with none, llama-swap's default is right: one model at a time
        lines += ["", "routing:", "  router:", "    use: matrix", "    settings:", "      matrix:"]
        lines += [f"        {line}" for line in _matrix(list(commands), sets)]
    return "\n".join(lines) + "\n"


def _matrix(names: Sequence[str], sets: Sequence[Sequence[str]]) -> list[str]:
    """The expressions use short names, since a model's own may hold `&`, `|` or a bracket."""
    shared = [name for name in names if any(name in members for members in sets)]
    short = {name: f"m{number}" for number, name in enumerate(shared, start=1)}
    lines = ["vars:", *(f"  {short[name]}: {_quoted(name)}" for name in shared), "sets:"]
    for number, members in enumerate(sets, start=1):
        expression = " & ".join(short[name] for name in shared if name in members)
        lines.append(f"  set{number}: {_quoted(expression)}")
    return lines


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # a JSON string is a YAML string


def _command_line(words: Sequence[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(words)
    line = subprocess.list2cmdline(words)
    return f'{line}""' if line.endswith("\\") else line


def plan_for_sets(
    models: Mapping[str, PlanInputs], pools: SharedPools, counts: ModelsAtOnce, confirm: Confirm
) -> JointPlan:
    members = {name: as_member(inputs, pools) for name, inputs in models.items()}
    fitting = {name: member for name, member in members.items() if member}
    residents = _residents(fitting, pools)
    sizes_by_model = [pools.pool_sizes(fitting[name].least) for name in residents]
    reserved = {pool: sum(sizes[pool] for sizes in sizes_by_model) for pool in pools.capacity}
    the_rest = replace(pools, reserved=reserved)

    sociable = {}
    for name, member in fitting.items():
        inputs = replace(member.inputs, may_move_weights=not member.alone.fully_offloaded)
        beside = None if name in residents else as_member(inputs, the_rest)
        # A model that spills fills the cards whatever it is given, and leaves no room for more.
        if beside and not member.is_harmed_by(beside.alone):
            sociable[name] = replace(models[name], may_move_weights=inputs.may_move_weights)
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
        if pools.fits_within(members[name].least, left):
            taken = pools.pool_sizes(members[name].least)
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
    sizes_by_model = {name: joint.pools.pool_sizes(plans[name]) for name in order}
    best = (
        next(
            shares.largest_sets(
                {name: sizes_by_model[name]} | sizes_by_model, capacity, most_members
            )
        )
        for name in order
    )
    found: dict[tuple[str, ...], None] = {}
    for members in chain(best, shares.largest_sets(sizes_by_model, capacity, most_members)):
        if len(found) == most_sets:
            break
        if len(members) > 1:
            found[tuple(sorted(members, key=order.index))] = None
    return list(found)
