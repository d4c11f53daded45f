"""The machine's memory."""

from llamafit.core.machine import Machine
from llamafit.core.units import format_size
from llamafit.machine.known import short_name
from llamafit.report.measurements import show_measurements
from llamafit.report.page import Page, titles


def show_machine(page: Page, machine: Machine) -> None:
    rows = [titles("Pool", "", "Total", "Available", "Bandwidth")]
    for device in machine.devices:
        name = short_name(device.description)[:24]
        if device.integrated:
            name += " (shares RAM)"
        sizes = map(format_size, (device.total_bytes, device.free_bytes))
        bandwidth = f"{device.bandwidth_gbps:.0f} GB/s" if device.bandwidth_gbps else "unknown"
        rows.append([device.name, name.strip(), *sizes, bandwidth])
    rows.append(["RAM", "", *map(format_size, (machine.ram_total_bytes, machine.ram_bytes)), ""])
    page.table(rows, "<<>")
    if unused := [device.name for device in machine.others]:
        page.prose(f"Listed by llama-server but not used: {', '.join(unused)}.")
    if machine.measurements:
        page.line()
        show_measurements(page, machine.measurements)
    page.warnings(machine.warnings)


def show_first_steps(page: Page, machine: Machine) -> None:
    show_machine(page, machine)
    page.heading("No server has been started yet. Next:")
    steps = [
        ["llamafit explain MODEL.gguf", "see a plan and its reasons"],
        ["llamafit explain -hf OWNER/REPO", "see which quant fits"],
        ["llamafit serve MODEL.gguf", "start the server"],
    ]
    page.table(steps, "<")
