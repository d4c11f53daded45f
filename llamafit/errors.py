"""The errors that end a command with a message and an exit status, never a traceback."""


class LlamafitError(Exception):
    """The message names the cause and the way out."""

    status = 1


class InputError(LlamafitError):
    status = 2


class DoesNotFitError(LlamafitError):
    status = 3


class ServerError(LlamafitError):
    status = 4
