"""Speeds on screen: as the context fills, and for other contexts and cache types."""

from collections.abc import Sequence

from llamafit.advice.contexts import ContextGrid, DepthSpeeds
from llamafit.launch.wording import cache_type, has_rates, where
from llamafit.llamacpp.backends import HOST
from llamafit.planner.plan import Plan
from llamafit.report.cells import FROM_EMPTY_TO_FULL, speed_cells, where_cell, where_style
from llamafit.report.page import HEADING, QUIET, Cell, Page, styled, titles
from llamafit.report.words import context_label
from llamafit.units import format_duration, format_rate, format_size, format_tokens


def show_speed(page: Page, plan: Plan, depth_speeds: DepthSpeeds) -> None:
    page.heading("Speed")
    if plan.config.generates:
        _show_depths(page, plan, depth_speeds)
    if not has_rates(plan):
        page.prose(f"The GPU's speed is not known, so these are only relative. {_to_know(plan)}")
        return
    turn = plan.turn
    if plan.config.generates:
        users = f" for {turn.users} users at once" if turn.users > 1 else ""
        depth = f"after {turn.depth:,} earlier ones" if turn.depth else "in an empty context"
        page.prose(
            f"A prompt of {turn.prompt:,} tokens and a reply of {turn.reply:,}, "
            f"{depth}, take about {format_duration(plan.speed.turn_seconds)}{users}."
        )
    else:
        page.prose(f"It reads about {format_rate(plan.speed.prompt_tps)} tokens a second.")
    page.prose(estimate_note(plan, depth_speeds), style=QUIET)


def _show_depths(page: Page, plan: Plan, depth_speeds: DepthSpeeds) -> None:
    speeds, absolute = depth_speeds.by_depth.values(), has_rates(plan)
    each = ", each user" if plan.turn.users > 1 else ""
    depths = [format_tokens(depth) if depth else "empty" for depth in depth_speeds.by_depth]
    rows = [titles("Tokens a second" if absolute else "Context", *depths)]
    for label, rates in (
        ("Prompt", [speed.prompt_tps for speed in speeds]),
        (f"Reply{each}", [speed.generation_tps for speed in speeds]),
    ):
        rows.append(
            [label, *(format_rate(tps) if absolute else f"{tps / rates[0]:.0%}" for tps in rates)]
        )
    page.table(rows, "<>")


def _to_know(plan: Plan) -> str:
    if plan.inputs.machine.pretend:
        example = (
            '--unified "M4 Max:64G"' if plan.inputs.machine.has_unified_memory else "--gpu 3090"
        )
        return f"Give its name, as in {example}."
    return "`llamafit tune` measures it."


def estimate_note(plan: Plan, depth_speeds: DepthSpeeds) -> str:
    """What the speeds rest on."""
    machine = plan.inputs.machine
    if not has_rates(plan):
        return f"The GPU's speed is not known. {_to_know(plan)}"
    if plan.speed.source == "measured":
        return "Speeds are estimates from what `llamafit tune` measured on this machine."
    conditions = []
    if plan.ram_weight_bytes and not machine.has_unified_memory:
        if not machine.measured(HOST, "ram_gbps"):
            conditions.append(f"RAM of {depth_speeds.ram_gbps:.0f} GB/s (--ram-speed)")
        if depth_speeds.link_gbps:
            conditions.append(f"a link of {depth_speeds.link_gbps:.0f} GB/s (--pcie)")
    if plan.config.speculation:
        conditions.append("text that is no harder to draft than usual")
    return f"Speeds are estimates{', for ' if conditions else ''}{' and '.join(conditions)}."


def show_other_contexts(page: Page, plans: Sequence[Plan]) -> None:
    """Show a row for each plan, under the flag that gives it."""
    if not plans:
        return
    rows = [["  " + _context_flag(plan), *_context_cells(plan)] for plan in plans]
    page.line()
    heads = titles("Other contexts", "Where", "KV cache", "Prompt t/s", "Reply t/s")
    page.table([heads, *rows], "<<>", indent=0)
    if plans[0].config.generates:
        page.prose(FROM_EMPTY_TO_FULL, style=QUIET)


def _context_flag(plan: Plan) -> str:
    if users := plan.inputs.users:
        return f"--users {users.conversations}:{_as_typed(plan.context // users.conversations)}"
    return f"-c {_as_typed(plan.context)}"


def _as_typed(tokens: int) -> str:
    return format_tokens(tokens).replace(",", "")


def _context_cells(plan: Plan) -> list[Cell]:
    cache_bytes = sum(pool.bytes_of("kv", "recurrent") for pool in plan.pools)
    kind = "" if cache_type(plan) == "f16" else f"{cache_type(plan)}, "
    return [where_cell(plan), kind + format_size(cache_bytes), *speed_cells(plan)]


def show_grid(page: Page, plan: Plan, grid: ContextGrid) -> None:
    plans = [other for row in grid.values() for other in row.values() if other]
    if not plans:
        return
    absolute = all(map(has_rates, plans))
    least_seconds = min(map(_token_seconds, plans))

    def speed(other: Plan) -> str:
        if not absolute:
            return f"{least_seconds / _token_seconds(other):.0%}"
        prompt = format_rate(other.full_speed.prompt_tps)
        if not plan.config.generates:
            return prompt
        return f"{prompt}/{format_rate(other.full_speed.generation_tps)}"

    width = max(len(speed(other)) for other in plans)

    def text(other: Plan | None) -> Cell:
        if not other:
            return styled("  does not fit", QUIET)
        is_chosen = other is plan
        style = where_style(other)
        words = f"{'*' if is_chosen else ' '} {speed(other).rjust(width)} {where(other).label}"
        return styled(words, f"{style} {HEADING}" if is_chosen else style)

    page.heading("Other contexts and cache types")
    types = next(iter(grid.values()))
    rows: list[list[Cell]] = [["", *(styled(f"  {kind}", HEADING) for kind in types)]]
    for (context, streams), row in grid.items():
        rows.append([context_label(context, streams), *map(text, row.values())])
    page.table(rows, "><")
    legend = ["* this plan"] if any(other is plan for other in plans) else []
    page.prose("; ".join([*legend, _grid_legend(plan, absolute)]), style=QUIET)


def _token_seconds(plan: Plan) -> float:
    """The seconds for each token of the turn, of which a short context holds only a part."""
    return plan.full_speed.turn_seconds / (plan.turn.prompt + plan.turn.reply)


def _grid_legend(plan: Plan, absolute: bool) -> str:
    if not absolute:
        return "%: speed with the context full, against the best"
    if not plan.config.generates:
        return "tokens a second"
    return "prompt/reply tokens a second, with the context full"
