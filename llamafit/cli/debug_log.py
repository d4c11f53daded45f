"""--debug: sends llamafit's log to stderr."""

import logging
import sys

from llamafit.core.secrets import without_typed_keys
from llamafit.core.text import printable


class _SafeFormatter(logging.Formatter):
    """A message may hold a model's name, or a word of the command line."""

    def format(self, record: logging.LogRecord) -> str:
        return f"debug: {printable(without_typed_keys(record.getMessage(), sys.argv))}"


def start_debug_log() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_SafeFormatter())
    logger = logging.getLogger("llamafit")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG)
