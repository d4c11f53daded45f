"""The help of a command, with the few everyday options set apart from the rest."""

from typing import Any

from typer.core import TyperCommand

from llamafit.options import OPTIONS

_EVERYDAY = ("--users", "--gpu-only", "--details", "--dry-run", "--json")
_SELDOM = {option.name for option in OPTIONS}.difference(_EVERYDAY)
_OTHER_HARDWARE = ("--gpu", "--unified", "--system-ram", "--machine")
_EVERYDAY_FLAGS = [
    ("-c TOKENS", "The context, such as 32k. Default: as long as is worth it."),
    ("--port PORT", "The port to listen on."),
]


class GroupedHelp(TyperCommand):
    def __init__(self, name: str, **arguments: Any) -> None:
        super().__init__(name, **arguments)
        self._flags = _EVERYDAY_FLAGS if name == "serve" else _EVERYDAY_FLAGS[:1]
        if "LLAMA-SERVER FLAGS" not in (self.options_metavar or ""):
            self._flags = []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        everyday, hardware, others = list(self._flags), [], []
        for parameter in self.get_params(ctx):
            if not (row := parameter.get_help_record(ctx)):
                continue
            if set(parameter.opts) & set(_OTHER_HARDWARE):
                hardware.append(row)
            elif parameter.opts[0] in _SELDOM:
                others.append(row)
            else:
                everyday.append(row)
        for title, rows in (
            ("Everyday options", everyday),
            ("For other hardware than this", hardware),
            ("More options", others),
        ):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
