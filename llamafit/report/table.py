"""The breakdown of a plan: a column for each pool and a row for each kind of item."""

from collections.abc import Iterator, Sequence

from llamafit.planner.plan import AT_START, LATER, Plan, Pool, summary
from llamafit.report import words
from llamafit.report.page import BAD, GOOD, HEADING, QUIET, Cell, Page, bar, styled
from llamafit.report.reasons import tradeoffs
from llamafit.units import GIB

_BAR_WIDTH = 12
_NEARLY_FULL = 0.8
_LATER = "Grows later: "


def gib(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.2f}" if size_bytes >= GIB / 200 or not size_bytes else "<0.01"


def show_table(page: Page, plan: Plan) -> None:
    page.prose(summary(plan), 0, HEADING)
    page.line()
    pools = [pool for pool in plan.pools if pool.items]
    rows: list[list[Cell]] = [
        [styled("GiB", QUIET), *(styled(words.pool_title(p), HEADING) for p in pools)]
    ]
    prefix = _LATER
    for kind in AT_START + LATER:
        sizes = [pool.bytes_of(kind) for pool in pools]
        if any(sizes):
            label = words.LABELS[kind] + (f" ({words.cache_type(plan)})" if kind == "kv" else "")
            if kind in LATER:
                label, prefix = prefix + label, " " * len(_LATER)
            rows.append([label, *(gib(size) if size else "" for size in sizes)])
    rows.append([styled("Peak / available", HEADING), *map(_total, pools)])
    rows.append(["", *map(_bar, pools)])
    rows += _limit_rows(plan, pools)
    page.table(rows, "<>")
    if lines := [] if plan.is_refused else tradeoffs(plan):
        page.line()
        for line in lines:
            page.prose(line)


def _limit_rows(plan: Plan, pools: Sequence[Pool]) -> Iterator[list[Cell]]:
    """An iGPU may use only a part of RAM. That shows where the plan comes up against it."""
    for pool in plan.device_pools:
        device = pool.device
        if not device or not device.integrated or not pool.items:
            continue
        is_near = pool.planned_bytes > pool.available_bytes * _NEARLY_FULL
        if pool.short_bytes or (is_near and pool.room_bytes < plan.host.room_bytes):
            is_metal = device.traits.has_working_set_limit and not device.limited
            label = "Metal's limit" if is_metal else f"{device.name}'s limit"
            yield [label, *("" if column.device else _total(pool) for column in pools)]


def _total(pool: Pool) -> Cell:
    digits = 2 if pool.available_bytes < 20 * GIB else 1
    text = f"{pool.planned_bytes / GIB:.{digits}f} / {pool.available_bytes / GIB:.{digits}f}"
    return styled(text, BAD if pool.short_bytes else HEADING)


def _bar(pool: Pool) -> Cell:
    share = pool.planned_bytes / max(pool.available_bytes, 1)
    return bar(share, _BAR_WIDTH, BAD if pool.short_bytes else GOOD)
