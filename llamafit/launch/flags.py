"""Turns a plan's decisions into flags, spelled as the user's build accepts them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.settings import BY_FLAG, Settings
from llamafit.llamacpp.values import MANY_LAYERS
from llamafit.memory.weights import MovableTensor
from llamafit.planner.plan import Decision, Plan

NO_PIPELINE = "^no-pipeline$=CPU"
# It looks like a mistake, so this goes with it on every screen and in every config.
NO_PIPELINE_NOTE = (
    "^no-pipeline$ matches no tensor on purpose: any -ot turns off pipeline parallelism, "
    "and so saves its buffers."
)


def chosen_arguments(plan: Plan) -> list[Argument]:
    return [argument for _, argument in spelled_decisions(plan)]


def spelled_decisions(plan: Plan) -> list[tuple[Decision, Argument]]:
    """Return each decision that the build has a flag for, with that flag."""
    found = []
    for decision in plan.decisions:
        name, *values = _words(plan, decision)
        flag = BY_FLAG[name]
        spellings = (name, *(flag.off_flags if name in flag.off_flags else flag.flags))
        if known := next(filter(plan.inputs.build.has, spellings), None):
            found.append((decision, Argument((known, *values), flag)))
    return found


def _words(plan: Plan, decision: Decision) -> tuple[str, ...]:
    name, value = decision.setting.flags[0], decision.value
    flag = BY_FLAG[name]
    if decision.setting is Settings.override_tensor:
        return _override_words(plan, value)
    if decision.setting is Settings.gpu_layers and value == plan.config.layer_count:
        return name, _all_layers(plan)
    if decision.setting is Settings.flash_attn:
        return (name,) if plan.inputs.build.flash_is_switch else (name, "on" if value else "off")
    if flag.read is None:
        return (name if value else flag.off_flags[0],)
    if isinstance(value, tuple):
        return name, ",".join(map(str, value)) or "none"
    return name, str(value)


def _all_layers(plan: Plan) -> str:
    """The -ngl value for all layers. Avoids a count if it can: a looped model may have more.

    Too low a count would leave its weights in RAM."""
    build, model = plan.inputs.build, plan.inputs.model
    if build.counts_output_layer_first:  # these builds accept `all`
        return "all"
    return str(MANY_LAYERS if model.traits.needs_probe else model.layer_count)


def _override_words(plan: Plan, moved: Sequence[MovableTensor]) -> tuple[str, ...]:
    if not moved:
        return "-ot", NO_PIPELINE
    return _short_override(plan, set(moved)) or ("-ot", _override_rules(moved))


def _short_override(plan: Plan, moved: set[MovableTensor]) -> tuple[str, ...] | None:
    """The short flag, such as --n-cpu-moe, that moves exactly these tensors, if there is one."""
    build, layout = plan.inputs.build, plan.config.layout
    has_merged = any("gate_up" in tensor.stem for tensor in moved)
    if plan.config.overrides or (has_merged and not build.cpu_moe_moves_merged_experts):
        return None
    offloaded = range(plan.placement.first, plan.placement.end)
    movable = [tensor for tensor in layout.experts + layout.dense if tensor.layer in offloaded]
    count = str(max(tensor.layer for tensor in moved) + 1)
    for name, *values in (("--cpu-moe",), ("--n-cpu-moe", count), ("--n-cpu-ffn", count)):
        flag = BY_FLAG[name]
        rule = re.compile((flag.read(count) if flag.read else flag.on)[0].pattern)
        matched = {t for t in movable if rule.search(f"blk.{t.layer}.{t.stem}.weight")}
        if matched == moved and build.has(name):
            return name, *values
    return None


def _override_rules(moved: Sequence[MovableTensor]) -> str:
    """The value of -ot, with one rule per group of blocks that move the same tensors."""
    stems: dict[int, list[str]] = defaultdict(list)
    for tensor in sorted(moved):
        stems[tensor.layer].append(tensor.stem.removeprefix("ffn_"))
    layers: dict[str, list[int]] = defaultdict(list)
    for layer, names in stems.items():
        layers["|".join(names)].append(layer)
    rules = (rf"^blk\.({_any_of(blocks)})\.ffn_({names})\.=CPU" for names, blocks in layers.items())
    return ",".join(rules)


def _any_of(numbers: list[int]) -> str:
    """A pattern such as [0-9]|1[0-4]|17 for these ascending numbers."""
    parts = []
    # Within a run of consecutive numbers, number minus index is constant.
    for (tens, _), run in groupby(enumerate(numbers), lambda n: (n[1] // 10, n[1] - n[0])):
        first, *rest = (number for _, number in run)
        parts.append(f"{tens or ''}[{first % 10}-{rest[-1] % 10}]" if rest else str(first))
    return "|".join(parts)
