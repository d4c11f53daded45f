"""What the planner chose for one setting, why, and what lost. Flags and prose come from this."""

from enum import Enum, auto
from typing import Any, NamedTuple


class Cause(Enum):
    BEST = auto()  # nothing better exists, or it is the server's default and fits
    FOLLOWS_PIN = auto()  # another setting of the user's leaves no choice
    REQUIRED = auto()  # the server would not keep to the plan without it
    UNSUPPORTED = auto()  # the model, the build or the device cannot do the alternative
    TENSOR_TOO_LARGE = auto()  # the alternative has a tensor that Vulkan leaves to the CPU
    NO_GPU = auto()
    NO_ROOM = auto()  # the alternative does not fit
    SPILLS = auto()  # the alternative puts more weights in RAM
    PAGES = auto()  # the alternative reads more experts from disk
    SLOWER = auto()
    TAKES_RAM = auto()  # the alternative takes RAM that the host's caches or other programs need
    LEAVES_ROOM = auto()  # the alternative fits, but leaves too little for other programs
    SHORTENS_CONTEXT = auto()
    UNUSED = auto()  # this server would make no use of the alternative
    NOT_WORTH_A_PROBE = auto()  # the alternative gains too little to be confirmed
    TUNED = auto()  # `llamafit tune` timed it on this machine, and it won


class Alternative(NamedTuple):
    """The value that lost, with the figures of its plan where it has one."""

    value: Any
    spilled_bytes: int = 0
    turn_seconds: float = 0
    prompt_tps: float = 0


class UnusedDevice(NamedTuple):
    """A device that gets no layers. The alternative of `placement.devices` is a tuple of these."""

    name: str
    cause: Cause


class Decision(NamedTuple):
    setting: str  # of the Request, such as `cache.context`; or `fit`, which it lacks
    value: Any
    cause: Cause
    alternative: Alternative | None = None
