"""What `explain` adds to the table: the layers, the reasons, the alternatives and the speed."""

import sys
from dataclasses import replace
from math import ceil
from pathlib import Path

from llamafit.hardware.machine import place_name
from llamafit.launch.alternatives import Explanation
from llamafit.launch.job import Job
from llamafit.llamacpp.backends import HOST
from llamafit.planner.plan import Plan
from llamafit.report.offers import show_offers, show_refusal
from llamafit.report.page import CAUTION, GOOD, HEADING, QUIET, Cell, Page, styled
from llamafit.report.reasons import explained_flags
from llamafit.report.speeds import show_grid, show_speed
from llamafit.report.table import show_table

_WHOLE, _ATTENTION, _TENSORS, _NOTHING = "█▄▀·"
_REASON_COLUMN = 24


def show_explanation(page: Page, job: Job, explanation: Explanation) -> None:
    (plan, command, warnings), grid, depth_speeds, suggested, offered = explanation
    show_table(page, plan)
    if warnings:
        page.line()
        page.warnings(warnings)
    if plan.is_refused:
        show_grid(page, plan, grid)
        show_refusal(page, plan, suggested)
        return
    if plan.placement.devices:
        show_layers(page, plan)
    show_decisions(page, plan)
    show_grid(page, plan, grid)
    show_speed(page, plan, depth_speeds)
    show_offers(page, plan, offered)
    page.heading("Command, confirmed by the probe" if plan.measured else "Command")
    # On Windows a bare name may find another server in the current folder, or none.
    if not job.options.server and sys.platform != "win32":
        command = replace(command, program=(Path(command.program[0]).stem, *command.program[1:]))
    page.command(command.for_shell())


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
            table.append([place_name(name), picture])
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
