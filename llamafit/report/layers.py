"""The picture of where each layer is, for --details."""

from math import ceil

from llamafit.hardware.machine import place_name
from llamafit.llamacpp.backends import HOST
from llamafit.planner.plan import Plan
from llamafit.report.page import CAUTION, GOOD, QUIET, Cell, Page, styled

_WHOLE, _ATTENTION, _TENSORS, _NOTHING = "█▄▀·"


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
