"""Terminal output. Results go to stdout, and progress and log messages to stderr."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import click

from mnist_bp.utils.text import escape_text, truncate_text

if TYPE_CHECKING:
    from tqdm import tqdm

DEFAULT_TERMINAL_WIDTH = 80
MIN_NAME_WIDTH = 12
CLEAR_BAR = "\r\x1b[J"  # from the start of its line to the end of the screen

Rows = Sequence[Sequence[object]]


def print_lines(*lines: str) -> None:
    click.echo("\n".join(map(escape_text, lines)))


def print_json(document: object, **streamed_lists: Iterable[object]) -> None:
    """`streamed_lists` are additional keys of `document`, which are encoded one item at a time to save memory."""
    import json

    text = json.dumps(document, allow_nan=False)
    click.echo(text[:-1], nl=False)
    for key, items in streamed_lists.items():
        click.echo(f', "{key}": [', nl=False)
        for index, item in enumerate(items):
            click.echo(", " * bool(index) + json.dumps(item), nl=False)
        click.echo("]", nl=False)
    click.echo(text[-1])


def print_stderr(*lines: str) -> None:
    """A closed terminal or pipe must not abort the command, so after an OSError stderr is redirected to os.devnull."""
    try:
        click.echo(CLEAR_BAR * is_terminal(sys.stderr) + _format_lines(lines, sys.stderr), err=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def print_wrapped(*lines: str) -> None:
    """Print a result that is prose, as opposed to a table."""
    click.echo(_format_lines(lines, sys.stdout))


def _format_lines(lines: Iterable[str], stream: TextIO) -> str:
    """Escape `lines`, and word-wrap them on a terminal. An indented line is a command to copy, so it is not wrapped."""
    lines = map(escape_text, lines)
    if is_terminal(stream):
        import textwrap

        wrapper = textwrap.TextWrapper(get_terminal_width(), break_long_words=False, break_on_hyphens=False)
        lines = (line if line.startswith(" ") else wrapper.fill(line) for line in lines)
    return "\n".join(lines)


def get_terminal_width() -> int:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            return os.get_terminal_size(stream.fileno()).columns or DEFAULT_TERMINAL_WIDTH
    return DEFAULT_TERMINAL_WIDTH


def configure_logging() -> None:
    """Send the package's log records to print_stderr. Each command opts in, since importing `logging` takes 4 ms."""
    import logging

    class StderrHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print_stderr(record.getMessage())

    logger = logging.getLogger("mnist_bp")
    logger.handlers, logger.propagate = [StderrHandler()], False
    logger.setLevel(logging.INFO)


def is_terminal(stream: TextIO | None) -> bool:
    """A dumb terminal, such as Emacs's shell, would print the escape codes."""
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def create_progress_bar(**options: Any) -> "tqdm[NoReturn]":
    """The bar tracks the terminal's width, and is disabled if stderr is not a terminal."""
    from tqdm import tqdm

    class TerminalBar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
        monitor_interval = 0  # disables tqdm's monitor thread

        @staticmethod
        def status_printer(file: object) -> Callable[[str], None]:
            # A shrinking terminal wraps the bar onto several lines. The cursor stays on the first, to clear them all.
            return lambda bar: click.echo(f"{CLEAR_BAR}{bar}\r", nl=False, err=True)

    return TerminalBar(dynamic_ncols=True, leave=False, disable=not is_terminal(sys.stderr), **options)


def format_table(rows: Iterable[Sequence[object]], align: str, gap: int = 2) -> list[str]:
    """`align` has a "<" or a ">" for each column."""
    cells = [[escape_text(cell) for cell in row] for row in rows]
    template = create_row_template(cells, align, gap)
    return [(template % tuple(row)).rstrip() for row in cells]


def create_row_template(rows: Sequence[Sequence[str]], align: str, gap: int = 2) -> str:
    """Return a template for the % operator, whose columns are as wide as those of `rows`."""
    widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return (" " * gap).join(f"%{'-' * (side == '<')}{width or ''}s" for side, width in zip(align, widths, strict=True))


def format_truncated_table(rows: Rows, align: str, is_last_optional: bool = False) -> list[str]:
    """Fit a table to the terminal: drop the last column if `is_last_optional`, then truncate the first column."""
    if is_last_optional and _get_overflow(rows, align):
        return format_truncated_table([row[:-1] for row in rows], align[:-1])
    name_width = get_name_width(rows, align)
    return format_table([[truncate_text(escape_text(name), name_width), *cells] for name, *cells in rows], align)


def format_wrapped_table(rows: Rows, align: str) -> list[str]:
    """Fit a table to the terminal by wrapping its first column."""
    from textwrap import wrap

    name_width = get_name_width(rows, align)
    lines: list[list[object]] = []
    for name, *cells in rows:
        first, *rest = wrap(escape_text(name), name_width, subsequent_indent="  ", break_on_hyphens=False)
        lines.append([first, *cells])
        lines += [[line, *[""] * len(cells)] for line in rest]
    return format_table(lines, align)


def get_name_width(rows: Rows, align: str) -> int:
    """Return the width available to the first column."""
    return max(MIN_NAME_WIDTH, max(len(escape_text(row[0])) for row in rows) - _get_overflow(rows, align))


def _get_overflow(rows: Rows, align: str) -> int:
    return max(0, max(map(len, format_table(rows, align))) - get_terminal_width()) if is_terminal(sys.stdout) else 0
