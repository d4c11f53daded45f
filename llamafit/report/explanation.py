"""What `explain` adds to the table: the layers, the reasons, the alternatives and the speed."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path

from llamafit.core.machine import HOST
from llamafit.core.units import format_size, format_tokens
from llamafit.launch.job import Job
from llamafit.launch.planning import PlannedLaunch
from llamafit.launch.suggestions import Suggestion
from llamafit.planner.alternatives import ContextGrid
from llamafit.planner.plan import Plan
from llamafit.report import words
from llamafit.report.page import CAUTION, GOOD, HEADING, QUIET, Cell, Page, styled
from llamafit.report.reasons import explained_flags
from llamafit.report.refusal import show_refusal
from llamafit.report.table import show_table
from llamafit.server.command import without_variables

_WHOLE, _ATTENTION, _TENSORS, _NOTHING = "█▄▀·"
_REASON_COLUMN = 24


def show_explanation(
    page: Page, job: Job, planned: PlannedLaunch, grid: ContextGrid, ways_out: Sequence[Suggestion]
) -> None:
    plan, command, warnings = planned
    show_table(page, plan)
    if warnings:
        page.line()
        page.warnings(warnings)
    if not plan.fits:
        show_grid(page, plan, grid)
        show_refusal(page, plan, ways_out)
        return
    if plan.placement.devices:
        show_layers(page, plan)
    show_decisions(page, plan)
    show_grid(page, plan, grid)
    show_speed(page, plan)
    page.heading("Command, confirmed by the probe" if plan.measured else "Command")
    if not job.options.server:
        command = replace(command, program=(Path(command.program[0]).stem, *command.program[1:]))
    page.command(without_variables(command.unset, command.argv()))


def show_layers(page: Page, plan: Plan) -> None:
    config, placement = plan.config, plan.placement
    cut = {tensor.layer for tensor in placement.moved} | config.layout.overridden_layers
    rows = {d.name: [_NOTHING] * config.layer_count for d in placement.devices}
    rows[HOST] = [_WHOLE] * config.layer_count
    for device, start, end in placement.ranges():
        offloaded = range(placement.first, placement.end)
        for layer in offloaded if placement.shares else range(start, end):
            on_device, on_host = (_ATTENTION, _TENSORS) if layer in cut else (_WHOLE, _NOTHING)
            rows[device.name][layer], rows[HOST][layer] = on_device, on_host

    page.heading(f"Layers: 0 to {config.layer_count - 2}, then the output")
    per_line = ceil(config.layer_count / ceil(config.layer_count / max(page.width - 12, 8)))
    for start in range(0, config.layer_count, per_line):
        table: list[list[Cell]] = []
        for name, marks in rows.items():
            picture = styled(
                "".join(marks[start : start + per_line]), CAUTION if name == HOST else GOOD
            )
            picture.highlight_words([_NOTHING], f"default {QUIET}")
            table.append([words.place_name(name), picture])
        if start:
            page.line()
        page.table(table, "<")
    if len(placement.shares) > 1:
        page.line(f"  With -sm {config.split_mode}, each card has slices of these layers.", QUIET)
    if _TENSORS in rows[HOST]:
        legend = (
            f"{_WHOLE} all of it   {_ATTENTION} attention and the rest   {_TENSORS} moved tensors"
        )
        page.line(f"  {legend}", QUIET)


def show_decisions(page: Page, plan: Plan) -> None:
    page.heading("Chosen flags")
    for flag, value, reason in explained_flags(plan):
        label = f"{flag} {value or ''}".strip()
        if len(label) + 4 > _REASON_COLUMN:
            page.line(f"  {label}", HEADING)
            label = ""
        page.prose(reason, label=styled(label.ljust(_REASON_COLUMN - 2), HEADING))


def show_grid(page: Page, plan: Plan, grid: ContextGrid) -> None:
    plans = [other for row in grid.values() for other in row.values() if other]
    if not plans:
        return
    absolute = all(other.speed.is_absolute for other in plans)
    best_s = min(other.speed.turn_seconds for other in plans)

    def cell(other: Plan | None) -> Cell:
        if not other:
            return styled("  does not fit", QUIET)
        place = "CPU" if not other.gpu_layers else "GPU"
        if other.gpu_layers and other.spilled_bytes:
            place = f"{format_size(other.spilled_bytes)} in RAM"
        speed = words.speed(other, best_s, absolute).rjust(7 if absolute else 4)
        text = f"{'*' if other is plan else ' '} {speed} {place}"
        style = GOOD if other.whole and not other.paged_bytes else CAUTION
        return styled(text, f"{style} {HEADING}" if other is plan else style)

    page.heading("Other contexts and cache types")
    types = next(iter(grid.values()))
    rows: list[list[Cell]] = [["", *(styled(f"  {kind}", HEADING) for kind in types)]]
    rows += [[format_tokens(context), *map(cell, row.values())] for context, row in grid.items()]
    page.table(rows, "><")
    legend = ["* this plan"] if plan.fits else []
    page.prose("; ".join([*legend, words.speed_legend(absolute)]), style=QUIET)


def show_speed(page: Page, plan: Plan) -> None:
    page.heading("Speed")
    if not plan.speed.is_absolute:
        page.prose("The memory bandwidth here is not known, so speeds are only relative.")
        return
    ram_gbps = plan.inputs.machine.assumptions.ram_gbps
    host = f", if RAM reads {ram_gbps:.0f} GB/s" if plan.spilled_bytes else ""
    page.prose(
        f"An estimate: about {words.speed(plan, 0, True)} for one conversation "
        f"of {format_tokens(plan.inputs.turn.depth)} tokens{host}."
    )
