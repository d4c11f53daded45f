"""The breakdown of a plan's memory: a column for each GPU and for RAM, and a row for each use."""

from collections.abc import Iterator, Sequence
from math import ceil

from llamafit.advice.ram_sizes import RamSize
from llamafit.launch.wording import cache_type
from llamafit.planner.plan import AT_START, LATER, Plan, Pool
from llamafit.report import words
from llamafit.report.page import BAD, GOOD, HEADING, QUIET, Cell, Page, bar, styled, titles
from llamafit.text import and_list
from llamafit.units import GIB

_BAR_WIDTH = 12
_NEARLY_FULL = 0.8
_LATER = "Grows later: "
_PEAK = "Peak / available"
_MOST_COLUMNS = 3  # of pools; more get a row each

# Without --details, a row adds up these kinds.
_ROWS = {
    "Weights": ("weights",),
    "Expert cache": ("expert_cache",),
    "KV cache": ("kv", "recurrent"),
    "Compute": ("compute", "output", "scratch"),
    "Projector": ("projector",),
    "Adapters": ("lora",),
    "Draft": ("draft",),
    "Driver and server": ("driver", "process"),
    "Checkpoints": ("checkpoints",),
    "Prompt cache": ("prompt_cache",),
}


def gib(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.2f}" if size_bytes >= GIB / 200 or not size_bytes else "<0.01"


def show_table(page: Page, plan: Plan, details: bool) -> None:
    page.line()
    pools = [pool for pool in plan.pools if pool.items]
    if len(pools) > _MOST_COLUMNS and not details:
        _show_row_for_each_pool(page, plan, pools)
        return
    rows: list[list[Cell]] = [[styled("GiB", QUIET), *titles(*map(words.pool_title, pools))]]
    for label, kinds in _detailed_rows(plan) if details else _brief_rows(plan):
        rows.append([label, *(_size(pool.bytes_of(*kinds)) for pool in pools)])
    rows.append([styled(_PEAK, HEADING), *map(_total, pools)])
    rows.append(["", *map(_bar, pools)])
    for label, limit in _limits(plan):
        rows.append([label, *("" if pool.device else _total(limit) for pool in pools)])
    page.table(rows, "<>")


def show_ram_sizes(page: Page, sizes: Sequence[RamSize], details: bool) -> None:
    """Show what RAM a service needs: in one sentence, or with `details` as a table."""
    page.line()
    if details:
        rows = [titles("--ram", "Container's limit", "At this context, that")]
        rows += [[_as_option(size), _as_option(limit), gives] for size, limit, gives in sizes]
        page.table(rows, ">><")
        return
    least, *others = sizes
    text = f"At this context it runs with --ram {_as_option(least.size_bytes)}."
    if others:
        text += f" {and_list(f'{_as_option(size)} {gives}' for size, _, gives in others)}."
    page.prose(text)


def _as_option(size_bytes: int) -> str:
    """Round up, so that the size can be typed and is enough."""
    return f"{ceil(size_bytes / GIB * 10) / 10:g}G"


def _has(plan: Plan, *kinds: str) -> bool:
    return any(pool.bytes_of(*kinds) for pool in plan.pools)


def _brief_rows(plan: Plan) -> Iterator[tuple[str, Sequence[str]]]:
    for label, kinds in _ROWS.items():
        if _has(plan, *kinds):
            yield _cache_label(plan) if "kv" in kinds else label, kinds


def _cache_label(plan: Plan) -> str:
    if not _has(plan, "kv"):
        return words.LABELS["recurrent"]
    return f"KV cache ({cache_type(plan)}){' and state' if _has(plan, 'recurrent') else ''}"


def _detailed_rows(plan: Plan) -> Iterator[tuple[str, Sequence[str]]]:
    prefix = _LATER
    for kind in AT_START + LATER:
        if _has(plan, kind):
            label = words.LABELS[kind] + (f" ({cache_type(plan)})" if kind == "kv" else "")
            if kind in LATER:
                label, prefix = prefix + label, " " * len(_LATER)
            yield label, [kind]


def _show_row_for_each_pool(page: Page, plan: Plan, pools: Sequence[Pool]) -> None:
    rows: list[list[Cell]] = [
        [styled("GiB", QUIET), *titles("Weights", "KV cache", "Other", _PEAK, "")]
    ]
    for pool in pools:
        weights, cache = (pool.bytes_of(*_ROWS[label]) for label in ("Weights", "KV cache"))
        sizes = map(_size, (weights, cache, pool.planned_bytes - weights - cache))
        rows.append([words.pool_title(pool), *sizes, _total(pool), _bar(pool, _BAR_WIDTH // 2)])
    rows += [[label, "", "", "", _total(limit), ""] for label, limit in _limits(plan)]
    page.table(rows, "<>")


def _limits(plan: Plan) -> Iterator[tuple[str, Pool]]:
    """An iGPU may use only a part of RAM. That shows where the plan comes up against it."""
    for pool in plan.device_pools:
        device = pool.device
        if not device or not device.integrated or not pool.items:
            continue
        is_near = pool.planned_bytes > pool.available_bytes * _NEARLY_FULL
        if pool.short_bytes or (is_near and pool.room_bytes < plan.host.room_bytes):
            is_metal = device.traits.has_working_set_limit and not device.limited
            yield "Metal's limit" if is_metal else f"{device.name}'s limit", pool


def _size(size_bytes: int) -> str:
    return gib(size_bytes) if size_bytes else ""


def _total(pool: Pool) -> Cell:
    digits = 2 if pool.available_bytes < 20 * GIB else 1
    text = f"{pool.planned_bytes / GIB:.{digits}f} / {pool.available_bytes / GIB:.{digits}f}"
    return styled(text, BAD if pool.short_bytes else HEADING)


def _bar(pool: Pool, width: int = _BAR_WIDTH) -> Cell:
    share = pool.planned_bytes / max(pool.available_bytes, 1)
    return bar(share, width, BAD if pool.short_bytes else GOOD)
