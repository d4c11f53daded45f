"""What the planner chose for one setting, why, and what lost. Flags and prose come from this."""

from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from llamafit.planner.plan import Plan


class Cause(Enum):
    BEST = auto()  # nothing better exists, or it is the server's default and fits
    SCORE = auto()  # the best plan with the alternative has a worse score, or there is none
    FOLLOWS_PIN = auto()  # another setting of the user's leaves no choice
    REQUIRED = auto()  # the server would not keep to the plan without it
    UNSUPPORTED = auto()  # the model, the build or the device cannot do the alternative
    NO_GPU = auto()
    NO_ROOM = auto()  # the alternative does not fit
    SLOWER = auto()
    LEAVES_ROOM = auto()  # the alternative fits, but leaves too little for other programs
    UNUSED = auto()  # this server would make no use of the alternative
    TUNED = auto()  # `llamafit tune` timed it on this machine, and it won


class Alternative(NamedTuple):
    """The value that lost."""

    value: Any
    # With Cause.SCORE: the best plan that has it. It is searched for only when a reason is shown.
    best_plan: "Callable[[], Plan | None]" = lambda: None


class UnusedDevice(NamedTuple):
    """A device that gets no layers. The alternative of `placement.devices` is a tuple of these."""

    name: str
    cause: Cause


class Decision(NamedTuple):
    setting: str  # of the Request, such as `cache.context`; or `fit`, which it lacks
    value: Any
    cause: Cause
    alternative: Alternative | None = None
