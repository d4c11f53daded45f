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
    draft_rows: Mapping[str, ProbeRow] = {}  # of a draft or MTP, on builds that measure it
    projector_bytes: Mapping[str, int] = {}  # by place: its weights, and buffers for the warm-up

    def renamed(self, names: Mapping[str, str]) -> "ProbeResult":
        """The result with other names for these devices."""
        return self._replace(
            rows={names.get(at, at): row for at, row in self.rows.items()},
            draft_rows={names.get(at, at): row for at, row in self.draft_rows.items()},
            projector_bytes={names.get(at, at): size for at, size in self.projector_bytes.items()},
        )
