"""The machine's memory."""

from collections.abc import Iterator

from llamafit.core.machine import Device, Evidence, Machine
from llamafit.core.units import format_size
from llamafit.machine.device_names import short_name
from llamafit.report.measurements import show_measurements
from llamafit.report.page import Page, titles

_SOURCES = {"catalogue": "known", "assumed": "a guess"}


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
    for device in machine.as_listed:
        for sentence in _evidence(device):
            page.prose(sentence)
    page.warnings(machine.warnings)


def _evidence(device: Device) -> Iterator[str]:
    if device.evidence:
        kind = "shares RAM" if device.integrated else "has memory of its own"
        yield f"{device.name} {kind} ({_told(device.evidence)})."
    if device.kind_is_guessed:
        yield f"If not, add {'--discrete' if device.integrated else '--integrated'} {device.name}."
    if found := device.carve_out:
        yield (
            f"{device.name} has {format_size(found.total_bytes)} set aside beside that RAM "
            f"({_told(found.evidence)})."
        )
    if not device.can_open:
        yield f"{device.name} is too full now for one more process."


def _told(evidence: Evidence) -> str:
    return f"{_SOURCES.get(evidence.source, evidence.source)}: {evidence.detail}"


def show_first_steps(page: Page, machine: Machine) -> None:
    show_machine(page, machine)
    page.heading("No server has been started yet. Next:")
    steps = [
        ["llamafit explain MODEL.gguf", "see a plan and its reasons"],
        ["llamafit explain -hf OWNER/REPO", "see which quant fits"],
        ["llamafit serve MODEL.gguf", "start the server"],
    ]
    page.table(steps, "<")
