"""Plans for llama-swap: the plans, the sets of models that may run together, and the config.

The router limits only the number of loaded models, but llama-swap can be told exactly which ones
may run together. So the models are planned in three groups:

1. Small embedders, which stay loaded beside every model of the second group.
2. Models that are not degraded beside those embedders. They share the remaining memory.
3. All other models. Each gets the whole machine.

The config follows the config-schema.json of github.com/mostlygeek/llama-swap.
"""

import json
import logging
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from llamafit.llamacpp.backends import HOST
from llamafit.multi import shares
from llamafit.multi.joint_plan import Confirm, JointPlan, ModelsAtOnce, plan_together
from llamafit.multi.pools import SharedPools
from llamafit.multi.shared_plans import SharedModel, other_programs_bytes, plan_model_alone
from llamafit.planner.inputs import PlanInputs
from llamafit.text import is_printable, printable, replace_unprintable, to_os_text

log = logging.getLogger(__name__)

MAX_SETS = 200  # llama-swap refuses a matrix of more than 1,000 combinations
_HOST = "127.0.0.1"
_MACRO_START = "${"  # llama-swap replaces ${NAME} and ${env.NAME} anywhere in the file's text
_LOAD_LIMIT_S = 600  # its default of 120 is too short for a large model on a slow disk
_EMBEDDERS_SHARE = 0.25  # the maximum share of each pool for always-loaded embedders


class ModelCommand(NamedTuple):
    groups: Sequence[Sequence[str]]  # the program, then each flag with its values
    variables: Mapping[str, str]


def plan_for_sets(
    models: Mapping[str, PlanInputs], pools: SharedPools, counts: ModelsAtOnce, confirm: Confirm
) -> JointPlan:
    """Plans the models in the three groups above."""
    fitting = {}
    for name, inputs in models.items():
        if model := plan_model_alone(inputs, pools):
            fitting[name] = model
    embedders = {name: models[name] for name in _always_loaded_embedders(fitting, pools)}
    sizes_by_model = [pools.pool_sizes(fitting[name].minimal_plan) for name in embedders]
    reserved = {pool: sum(sizes[pool] for sizes in sizes_by_model) for pool in pools.capacity}
    remaining = replace(pools, reserved=reserved)

    search_limits = {name: model.keeping_offload for name, model in fitting.items()}
    sharing = {}
    for name, model in fitting.items():
        if name in embedders:
            continue
        beside = plan_model_alone(model.inputs, remaining, search_limits[name])
        # A model with weights in RAM fills the GPUs whatever its share, and leaves no room.
        if beside and not model.is_degraded_by(beside.plan_alone):
            sharing[name] = model.inputs
    exclusive = {name: models[name] for name in models if name not in (*sharing, *embedders)}
    log.debug("llama-swap: always loaded: %s", ", ".join(embedders) or "none")
    log.debug("llama-swap: given the whole machine: %s", ", ".join(exclusive) or "none")

    shared = plan_together(sharing, remaining, counts, confirm, search_limits)
    peaks = {pool: shared.peak_bytes(pool) for pool in pools.capacity}
    all_at_once = ModelsAtOnce(len(embedders), len(embedders))
    always_loaded = plan_together(embedders, replace(pools, reserved=peaks), all_at_once, confirm)
    groups = [shared, always_loaded, plan_together(exclusive, pools, ModelsAtOnce(1, 1), confirm)]
    plans = {name: plan for group in groups for name, plan in group.plans.items()}
    left_out = {name: why for group in groups for name, why in group.left_out.items()}
    in_order = {name: plans[name] for name in models if name in plans}
    free_bytes = pools.capacity[HOST] - peaks[HOST] - always_loaded.peak_bytes(HOST)
    kept_bytes = min(other_programs_bytes(pools), free_bytes)
    return JointPlan(pools, shared.count, in_order, left_out, kept_ram_bytes=kept_bytes)


def _always_loaded_embedders(models: Mapping[str, SharedModel], pools: SharedPools) -> list[str]:
    """The embedders that stay loaded beside the other models, the smallest first."""
    embedders = [name for name, model in models.items() if model.only_embeds]
    left = {pool: int(size * _EMBEDDERS_SHARE) for pool, size in pools.capacity.items()}
    chosen = []
    for name in sorted(embedders, key=lambda name: models[name].inputs.model.size_bytes):
        if pools.fits_within(models[name].minimal_plan, left):
            taken = pools.pool_sizes(models[name].minimal_plan)
            left = {pool: size - taken[pool] for pool, size in left.items()}
            chosen.append(name)
    return chosen


def sets_that_fit(joint: JointPlan, max_models: int, max_sets: int) -> list[tuple[str, ...]]:
    """Sets of two or more models that fit together.

    There may be more than `max_sets`, so the best set for each model is listed first."""
    plans, capacity = joint.plans, dict(joint.pools.capacity)
    capacity[HOST] -= joint.kept_ram_bytes

    def embedders_first(name: str) -> tuple[bool, int]:
        return plans[name].config.generates, plans[name].inputs.model.size_bytes

    order = sorted(plans, key=embedders_first)
    sizes_by_model = {name: joint.pools.pool_sizes(plans[name]) for name in order}

    def best_set(name: str) -> tuple[str, ...]:
        this_model_first = {name: sizes_by_model[name]} | sizes_by_model
        return next(shares.largest_sets(this_model_first, capacity, max_models))

    best = (best_set(name) for name in order)
    found: dict[tuple[str, ...], None] = {}
    for group in chain(best, shares.largest_sets(sizes_by_model, capacity, max_models)):
        if len(found) == max_sets:
            break
        if len(group) > 1:
            found[tuple(sorted(group, key=order.index))] = None
    return list(found)


def render_config(
    commands: Mapping[str, ModelCommand],
    sets: Sequence[Sequence[str]],
    comments: Iterable[str] = (),
) -> str:
    """The YAML text. `commands` has one for each `model_id`."""
    lines = [
        f"# {to_os_text(printable(comment)).replace(_MACRO_START, '$_{')}" for comment in comments
    ]
    lines += [f"healthCheckTimeout: {_LOAD_LIMIT_S}", "", "models:"]
    for name, (groups, variables) in commands.items():
        lines += [f"  {_quoted(name)}:", f"    proxy: http://{_HOST}:${{PORT}}"]
        if variables:
            lines.append("    env:")
            lines += [f"      - {_quoted(f'{key}={value}')}" for key, value in variables.items()]
        lines += ["    cmd: |", *(f"      {_command_line(words)}" for words in groups if words)]
        lines += [f"      --host {_HOST} --port ${{PORT}}"]
    if sets:  # with none, llama-swap's default is right: one model at a time
        # Versions from 202 read this. Those before 225 ignore a matrix under `routing`.
        lines += ["", "matrix:", *(f"  {line}" for line in _matrix(list(commands), sets))]
    return "\n".join(lines) + "\n"


def _matrix(names: Sequence[str], sets: Sequence[Sequence[str]]) -> list[str]:
    """The matrix's lines. It uses short names, since a model's may have `&`, `|` or brackets."""
    shared = [name for name in names if any(name in group for group in sets)]
    short = {name: f"m{number}" for number, name in enumerate(shared, start=1)}
    lines = ["vars:", *(f"  {short[name]}: {_quoted(name)}" for name in shared), "sets:"]
    for number, group in enumerate(sets, start=1):
        expression = " & ".join(short[name] for name in shared if name in group)
        lines.append(f"  set{number}: {_quoted(expression)}")
    return lines


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # a JSON string is a YAML string


def _command_line(words: Sequence[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(words)
    line = subprocess.list2cmdline(words)
    return f'{line}""' if line.endswith("\\") else line


def model_id(name: str, others: Collection[str]) -> str:
    """The model's name, changed if needed to be printable, unique and free of macros."""
    safe = replace_unprintable(name).replace(_MACRO_START, "$_{")
    while safe in others:
        safe += "_"
    return safe


def can_hold(word: str) -> bool:
    """True if llama-swap keeps this word. It drops comments and joins lines even in quotes."""
    return is_printable(word) and _MACRO_START not in word
