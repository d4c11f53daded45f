"""What the probe reports: llama-server's own sizes for a command, with nothing allocated."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ProbeError(Exception):
    """The probe gave no figures. The message says how it ended."""


class ProbeRow(NamedTuple):
    """One line of the server's memory breakdown. Its figures are rounded down to whole MiB."""

    model_bytes: int
    context_bytes: int
    compute_bytes: int


class ProbeResult(NamedTuple):
    rows: dict[str, ProbeRow]  # by place
    flash: bool = True  # False: the build turned flash attention off
    capabilities: Mapping[str, Any] = {}  # the fields of `Capabilities` that the log reveals
    layer_count: int | None = None  # the M of its `offloaded N/M layers`
