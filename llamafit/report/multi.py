"""Several models on one machine: their table, and the JSON of a router or a config."""

from collections.abc import Mapping

from llamafit.advice import Advice
from llamafit.hardware.machine import place_name
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.command import words_of
from llamafit.multi.joint_plan import LeftOut
from llamafit.multi.models import SeveralPlans
from llamafit.multi.router import PlannedRouter
from llamafit.report.as_json import JsonObject, plan_object, planless
from llamafit.report.cells import SPEED_TITLES, context_cell, speed_cells, speed_note, where_cell
from llamafit.report.listing import show_by_name
from llamafit.report.page import BAD, HEADING, QUIET, Cell, Page, styled, titles
from llamafit.report.table import gib
from llamafit.report.warnings import shortfall, warning_texts
from llamafit.shell import ShellCommand
from llamafit.text import and_list, plural
from llamafit.units import GIB, format_size

NOTHING_TO_SERVE = "Every model is left out, so there is nothing to serve."


def show_router(page: Page, planned: PlannedRouter) -> None:
    several = planned.several
    count, total = several.joint.count, len(several.launches)
    if not total:
        return
    if several.joint.sets and min(count, total) > 1:
        at_once = f"up to {min(count, total)} at once, as memory allows"
    elif count == 1:
        at_once = "one at a time" if total > 1 else "loaded on demand"
    else:
        at_once = "all at once" if count >= total else f"any {count} at once"
    page.prose(f"A router with {plural(total, 'model')}, {at_once}", 0, HEADING)
    page.line()
    _show_table(page, several)
    if cost := cost_of_one_more(several):
        page.line()
        page.prose(f"{cost} Choose the number with --models-max.")
    if planned.from_cache:
        page.line()
        page.prose(
            f"The router also serves your downloads: {and_list(planned.from_cache)}. To leave them "
            "out, set LLAMA_CACHE to an empty folder."
        )


def _show_table(page: Page, several: SeveralPlans) -> None:
    pools = several.joint.pools
    used = [pool for pool in pools.shown if several.peak_bytes(pool)]
    names = (place_name(pool) for pool in used)
    rows = [titles("Model", "Where", "Context", *names, *SPEED_TITLES)]
    for name, (plan, *_) in several.launches.items():
        pool_sizes = several.pool_sizes(name)
        sizes = [gib(pool_sizes[pool]) if pool_sizes[pool] else "" for pool in used]
        rows.append([name, where_cell(plan), context_cell(plan), *sizes, *speed_cells(plan)])
    for label, size_of in (("Peak", several.peak_bytes), ("Available", pools.capacity.__getitem__)):
        totals: list[Cell] = [styled(f"{size_of(pool) / GIB:.2f}", HEADING) for pool in used]
        rows.append([styled(label, HEADING), "", "", *totals, "", ""])
    show_by_name(page, rows, "<<".ljust(len(rows[0]), ">"))
    plans = (planned.plan for planned in several.launches.values())
    page.prose(f"Memory is in GiB. {speed_note(plans)}", style=QUIET)


def show_left_out(page: Page, left_out: Mapping[str, LeftOut], has_causes: bool = True) -> None:
    if left_out and not has_causes:
        page.prose(f"{', '.join(sorted(left_out))}.", label=styled("Left out: ", BAD))
        return
    for name, why in sorted(left_out.items()):
        page.prose(f"{name}: {why_left_out(why)}", label=styled("Left out: ", BAD))


def show_flags_and_command(page: Page, planned: PlannedRouter, has_flags: bool) -> None:
    """What `explain` adds to the table."""
    if has_flags and planned.several.launches:
        page.heading("Chosen flags")
        for name, launch in planned.several.launches.items():
            page.prose(name)
            page.command(ShellCommand(list(words_of(launch.command.chosen))), 4)
    if planned.may_start:
        page.heading("Command")
        page.command(typed_command(planned, secrets=False))
    if not has_flags:
        page.line()
        page.prose("--details has the rest.", 0, QUIET)


def typed_command(planned: PlannedRouter, secrets: bool) -> ShellCommand:
    """The command with its changes to the environment."""
    words, unset = planned.command.for_shell(secrets)
    return ShellCommand(words, {**unset, **planned.public_variables})


def why_left_out(why: LeftOut) -> str:
    if why.nearest:
        return f"it does not fit. {shortfall(why.nearest)}"
    if why.problem:
        return why.problem
    if not why.beside:
        return "its probes did not settle on a plan that fits."
    return f"it fits alone, but not beside {plural(why.beside, 'other model')}. Lower --models-max."


def cost_of_one_more(several: SeveralPlans) -> str | None:
    if not (one_more := several.joint.one_more):
        return None
    pool, names, ram_bytes = one_more
    start = f"With {several.joint.count + 1} at once, {and_list(names)}"
    if ram_bytes:
        return (
            f"{start} would take {format_size(ram_bytes)} of RAM with a saved conversation each, "
            "which leaves too little for other programs."
        )
    if pool == HOST:
        return f"{start} would not fit in RAM together."
    return f"{start} would not fit on {pool} together, so weights would move to RAM."


def router_object(planned: PlannedRouter, secrets: bool) -> JsonObject:
    found = several_object(planned.several, planned.warnings)
    for model in found["models"]:
        model["starts"] |= model["name"] in planned.without_plan
    return found | {
        "starts": planned.may_start,
        "argv": planned.command.argv(secrets),
        "unset": list(planned.command.unset),
        "set": planned.public_variables,
        "models_max": planned.models_max,
        "preset": planned.preset_path,
        "one_more": cost_of_one_more(planned.several),
    }


def several_object(several: SeveralPlans, warnings: list[Advice]) -> JsonObject:
    pools = several.joint.pools
    models = []
    for name, planned in several.launches.items():
        pool_sizes = several.pool_sizes(name)
        takes = [{"name": pool, "bytes": pool_sizes[pool]} for pool in pools.shown]
        models.append({"name": name, **plan_object(planned), "takes": takes})
    for name, why in several.left_out.items():
        models.append({"name": name, **planless(refusal=why_left_out(why))})
    return planless(
        fits=bool(several.launches),
        starts=bool(several.launches),
        models=sorted(models, key=lambda model: str(model["name"])),
        models_max=several.joint.count,
        pools=[
            {"name": pool, "available": pools.capacity[pool], "planned": several.peak_bytes(pool)}
            for pool in pools.shown
        ],
        warnings=warning_texts(warnings),
        refusal=None if several.launches else NOTHING_TO_SERVE,
    )
