"""A device's name, without what its driver adds."""

import re

from llamafit.machine.chips import without_marks


def plain_name(description: str) -> str:
    """The same for every backend that lists the device: no driver name, no (R) or (TM)."""
    return re.sub(r" \(.*", "", without_marks(description))


def short_name(description: str) -> str:
    return re.sub(r"^(?:NVIDIA |GeForce |AMD |Intel )+", "", plain_name(description))
