"""The figures that `tune` and `check` measured, and since when they are known."""

import time
from collections.abc import Sequence

from llamafit.core.machine import HOST, Measurement
from llamafit.core.units import format_size
from llamafit.report.page import Page, titles

# The label and the unit of each figure.
_FIGURES = {
    "ram_gbps": ("RAM bandwidth", "GB/s"),
    "cpu_tflops": ("CPU compute", "TFLOP/s"),
    "bandwidth_gbps": ("bandwidth", "GB/s"),
    "tflops": ("compute", "TFLOP/s"),
    "upload_gbps": ("upload, pinned", "GB/s"),
    "mapped_upload_gbps": ("upload, mapped", "GB/s"),
    "driver_bytes": ("driver", ""),
}


def show_measurements(page: Page, measurements: Sequence[Measurement]) -> None:
    rows = [titles("Measured", "", "Since")]
    for place, figure, value, measured_at in measurements:
        label, unit = _FIGURES[figure]
        rows.append(
            [
                label if place == HOST else f"{place} {label}",
                f"{float(f'{value:.3g}'):,g} {unit}" if unit else format_size(int(value)),
                time.strftime("%Y-%m-%d %H:%M", time.localtime(measured_at)),
            ]
        )
    page.table(rows, "<><")
