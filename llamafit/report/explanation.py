"""What `explain` adds to the table: the layers, the reasons, the alternatives and the speed."""

from collections.abc import Iterable
from math import ceil

from llamafit.machine.pools import HOST
from llamafit.planner.alternatives import Grid
from llamafit.planner.plan import Plan
from llamafit.planner.speed import DEPTH_TOKENS, HOST_GBPS, is_known
from llamafit.report import words
from llamafit.report.decisions import Decision
from llamafit.report.page import CAUTION, GOOD, HEADING, QUIET, Cell, Page, styled
from llamafit.units import format_size, format_tokens

_WHOLE, _ATTENTION, _TENSORS, _NOTHING = "█▄▀·"
_REASON_COLUMN = 24


def show_layers(page: Page, plan: Plan) -> None:
    setup, placement = plan.setup, plan.placement
    cut = {piece.unit for piece in placement.moved} | setup.layout.overridden_units
    rows = {d.name: [_NOTHING] * setup.units for d in placement.devices}
    rows[HOST] = [_WHOLE] * setup.units
    for device, start, end in placement.ranges():
        for unit in range(start, end):
            on_device, on_host = (_ATTENTION, _TENSORS) if unit in cut else (_WHOLE, _NOTHING)
            rows[device.name][unit], rows[HOST][unit] = on_device, on_host

    page.heading(f"Layers: 0 to {setup.units - 2}, then the output")
    per_line = ceil(setup.units / ceil(setup.units / max(page.width - 12, 8)))
    for start in range(0, setup.units, per_line):
        table: list[list[Cell]] = []
        for name, marks in rows.items():
            picture = styled(
                "".join(marks[start : start + per_line]), CAUTION if name == HOST else GOOD
            )
            picture.highlight_words([_NOTHING], f"default {QUIET}")
            table.append([name.replace(HOST, "Host"), picture])
        if start:
            page.line()
        page.table(table, "<")
    if _TENSORS in rows[HOST]:
        legend = (
            f"{_WHOLE} all of it   {_ATTENTION} attention and the rest   {_TENSORS} moved tensors"
        )
        page.line(f"  {legend}", QUIET)


def show_decisions(page: Page, decisions: Iterable[Decision]) -> None:
    page.heading("Chosen flags")
    for flag, value, reason in decisions:
        label = f"{flag} {value or ''}".strip()
        if len(label) + 4 > _REASON_COLUMN:
            page.line(f"  {label}", HEADING)
            label = ""
        page.prose(reason, label=styled(label.ljust(_REASON_COLUMN - 2), HEADING))


def show_grid(page: Page, plan: Plan, grid: Grid) -> None:
    plans = [other for row in grid.values() for other in row.values() if other]
    if not plans:
        return
    absolute = all(is_known(other.placement) for other in plans)
    best_s = min(other.token_s for other in plans)

    def cell(other: Plan | None) -> Cell:
        if not other:
            return styled("  does not fit", QUIET)
        place = "CPU" if not other.gpu_units else "GPU"
        if other.gpu_units and other.spilled_bytes:
            place = f"{format_size(other.spilled_bytes)} off"
        speed = words.speed(other, best_s, absolute).rjust(7 if absolute else 4)
        text = f"{'*' if other is plan else ' '} {speed} {place}"
        style = GOOD if other.whole and not other.paged_bytes else CAUTION
        return styled(text, f"{style} {HEADING}" if other is plan else style)

    page.heading("Other contexts and cache types")
    types = next(iter(grid.values()))
    rows: list[list[Cell]] = [["", *(styled(f"  {kind}", HEADING) for kind in types)]]
    rows += [[format_tokens(context), *map(cell, row.values())] for context, row in grid.items()]
    page.table(rows, "><")
    legend = ["* this plan"] * plan.fits
    legend += ["off: weights on the host"] * any(p.gpu_units and p.spilled_bytes for p in plans)
    page.prose("; ".join([*legend, words.speed_legend(absolute)]), style=QUIET)


def show_speed(page: Page, plan: Plan) -> None:
    page.heading("Speed")
    if not is_known(plan.placement):
        page.prose("The memory bandwidth here is not known, so speeds are only relative.")
        return
    host = f", if the host's RAM reads {HOST_GBPS:.0f} GB/s" if plan.spilled_bytes else ""
    page.prose(
        f"An estimate: about {words.speed(plan, 0, True)} for one conversation "
        f"of {format_tokens(DEPTH_TOKENS)} tokens{host}."
    )
