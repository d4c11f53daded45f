"""How a launch ended: as a sentence, and as a cell of a table."""

from llamafit.hardware.exit_cause import ExitCause
from llamafit.hardware.launch_record import LaunchRecord
from llamafit.units import format_size

_SHORT_ENDS = {
    "restart": "machine restarted",
    "stopped": "stopped",
    "vram_error": "out of VRAM",
    "ram_error": "out of RAM",
    "load_error": "did not load",
    "cgroup": "killed for RAM",
    "machine": "killed for RAM?",
}


def end_cell(end: ExitCause | None) -> str:
    return _SHORT_ENDS.get(end.cause if end else "", "not known")


def end_text(end: ExitCause, record: LaunchRecord) -> str | None:
    """Say how a server ended, as far as that is known."""
    limit = f"its cgroup's limit of {format_size(end.limit_bytes or 0)}"
    more_room = " Later starts leave more room." if record.can_teach else ""
    match end.cause:
        case "restart":
            return "The machine has restarted since."
        case "stopped":
            return "It was stopped."
        case "vram_error":
            return f"Its log ends with an error: the GPU ran out of memory.{more_room}"
        case "ram_error":
            return f"Its log ends with an error: RAM ran out.{more_room}"
        case "load_error":
            return "It could not load the model. The end of its log has the reason."
        case "cgroup":
            return f"It was probably killed: the kernel has killed a process at {limit}.{more_room}"
        case "machine":
            where = f", perhaps at {limit}" if end.limit_bytes else ""
            return (
                "It may have been killed: the kernel has killed a process for lack of "
                f"RAM{where}. `journalctl -k` names it.{more_room}"
            )
        case "other":
            return (
                "The kernel did not kill it for lack of RAM. If you did not stop it, the end of "
                "its log has the reason."
            )
    return None
