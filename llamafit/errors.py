"""The errors that end a command with a message and an exit status, never a traceback."""


class LlamafitError(Exception):
    """The message names the cause and the way out."""

    status = 1


class InputError(LlamafitError):
    status = 2


class OptionError(InputError):
    """One of llamafit's own options does not suit the machine or the line."""


class AccessError(InputError):
    """The hub wants a token that was not given, or refuses the one that was."""


class AllowanceError(AccessError):
    """The account has downloaded all that the hub allows it."""

    status = 1


class CannotPlanError(InputError):
    """llamafit does not understand the line or its model, but the server may well run it."""

    def __init__(self, why: str) -> None:
        self.why = why.rstrip(".")
        super().__init__(f"cannot plan: {self.why}. `llamafit serve` starts such a line as it is.")


class DoesNotFitError(LlamafitError):
    status = 3


class ServerError(LlamafitError):
    status = 4


class UnreachableError(LlamafitError):
    """The network or the hub failed, so trying again may work."""
