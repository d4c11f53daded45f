"""Lines, paragraphs and tables for a person to read. No text is ever taken as markup."""

import contextlib
import io
import os
import re
import shutil
import textwrap
from collections.abc import Callable, Iterable, Sequence
from math import ceil
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llamafit.launch.flags import NO_PIPELINE, NO_PIPELINE_NOTE
from llamafit.shell import ShellCommand
from llamafit.text import is_ascii, printable

# Only the terminal's own colours, which its theme keeps readable on light and dark.
GOOD, CAUTION, BAD, HEADING, QUIET = "green", "yellow", "bold red", "bold", "dim"

_ASCII = str.maketrans("·×→█▉▊▋▌▍▎▏░▄▀", "-x>#####....ae")
_EIGHTHS = ["", *"▏▎▍▌▋▊▉"]
_NARROWEST, _USUAL_WIDTH, _WIDEST = 20, 80, 100
_SCREEN_LINES = 48
_GAP = 2  # before each column of a table
_UNBOUNDED = 10_000

Cell = str | Text


def styled(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def titles(*texts: str) -> list[Cell]:
    return [styled(text, HEADING) for text in texts]


def bar(share: float, width: int, style: str) -> Text:
    full, part = divmod(round(min(share, 1) * width * 8), 8)
    filled = "█" * full + _EIGHTHS[part]
    return Text.assemble((filled, style), ("░" * (width - len(filled)), QUIET))


def _wrapped(text: str, width: int) -> list[str]:
    """A command in backquotes stays on one line, so that it can be copied."""
    joined = re.sub("`[^`]*`", lambda command: command[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(joined, width, break_on_hyphens=False, break_long_words=False)
    return [line.replace("\0", " ") for line in lines]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit, and so keep `serve` from starting


def console_for(stream: TextIO) -> Console:
    """Its size is given, since rich prints nothing where COLUMNS or a terminal says 0."""
    columns = shutil.get_terminal_size((0, 0)).columns  # COLUMNS, or else stdout's terminal
    with contextlib.suppress(OSError, ValueError):
        columns = columns or os.get_terminal_size(stream.fileno()).columns
    width = min(max(columns or _USUAL_WIDTH, _NARROWEST), _WIDEST)
    return _Console(file=stream, highlight=False, width=width, height=25)


class Page:
    """Paragraphs wrap only on a terminal, so that a log keeps each on one line."""

    def __init__(self, stream: TextIO) -> None:
        self.console = console_for(stream)
        self.wraps = self.console.is_terminal
        self.width = self.console.width if self.wraps else _USUAL_WIDTH
        self._ascii = is_ascii(stream)

    def line(self, text: Cell = "", style: str = "") -> None:
        line = styled(text, style) if isinstance(text, str) else text
        line.rstrip()
        if self._ascii:
            line.plain = line.plain.translate(_ASCII).encode("ascii", "backslashreplace").decode()
        self.console.print(line, soft_wrap=True)

    def prose(self, text: str, indent: int = 2, style: str = "", label: Cell = "") -> None:
        """Lines after the first hang under the end of the label."""
        label = styled(label) if isinstance(label, str) else label
        lines, hang = [printable(text)], indent + label.cell_len
        if self.wraps:
            lines = _wrapped(lines[0], max(self.width - hang, 20))
        for index, line in enumerate(lines):
            start = (" " * hang,) if index else (" " * indent, label)
            self.line(Text.assemble(*start, (line, style)))

    def warnings(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.prose(warning, label=styled("Warning: ", CAUTION))

    def heading(self, text: str) -> None:
        self.line()
        self.prose(text, 0, HEADING)

    def command(self, command: ShellCommand, indent: int = 2) -> None:
        """Never wrapped, so that it can be copied."""
        self.line(Text(" " * indent + command.line(self._ascii)))
        self.explain_odd_flags(command.words, indent)

    def explain_odd_flags(self, words: Sequence[str], indent: int = 2) -> None:
        if NO_PIPELINE in words:
            self.prose(NO_PIPELINE_NOTE, indent, QUIET)

    def table(self, rows: Sequence[Sequence[Cell]], align: str, indent: int = _GAP) -> None:
        """`align` has < or > for each column, and its last stands for the rest. Columns that
        do not fit go to a further table, under the same first column."""
        texts = [[styled(c) if isinstance(c, str) else c for c in row] for row in rows]
        for index, columns in enumerate(self._column_groups(texts)):
            if index:
                self.line()
            table = Table.grid(padding=(0, 0, 0, _GAP))
            for column in columns:
                is_right = align[min(column, len(align) - 1)] == ">"
                table.add_column(justify="right" if is_right else "left", no_wrap=True)
            for row in texts:
                if len(columns) == 1 or any(row[column].plain for column in columns[1:]):
                    table.add_row(*(row[column] for column in columns))
            # Line by line, so that each loses its trailing spaces and is never cut short.
            options = self.console.options.update_width(_UNBOUNDED)
            for segments in self.console.render_lines(table, options, pad=False):
                parts = ((part.text, part.style or "") for part in segments)
                self.line(Text.assemble(" " * indent, *parts))

    def _column_groups(self, rows: list[list[Text]]) -> list[list[int]]:
        widths = [_GAP + max(cell.cell_len for cell in cells) for cells in zip(*rows, strict=True)]
        groups = [[0]]
        for column in range(1, len(widths)):
            is_full = sum(widths[other] for other in [*groups[-1], column]) > self.width
            if is_full and len(groups[-1]) > 1:
                groups.append([0])
            groups[-1].append(column)
        return groups


def _fits_on_a_screen(show: Callable[[Page], None]) -> bool:
    """Always at 80 columns, so that a pipe and every terminal get the same parts."""
    page = Page(text := io.StringIO())
    page.wraps, page.width = True, _USUAL_WIDTH
    show(page)
    lines = Text.from_ansi(text.getvalue()).plain.splitlines()
    return sum(max(ceil(cell_len(line) / _USUAL_WIDTH), 1) for line in lines) <= _SCREEN_LINES


def first_that_fits(long_to_short: Iterable[Callable[[Page], None]]) -> Callable[[Page], None]:
    """Of several ways to show the same thing. The last, if none fits on a screen."""
    for show in long_to_short:
        if _fits_on_a_screen(show):
            break
    return show
