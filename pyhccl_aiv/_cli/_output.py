"""Prints tables and JSON. Cells are plain text, never markup."""

import json
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

import click

_PIPE_WIDTH = 1 << 16


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> None:
    """`right` names the columns to align to the right."""
    _render_table(columns, rows, right, show_header=True)


def print_fields(fields: Mapping[str, object]) -> None:
    """Prints a name and its value on each line."""
    _render_table(("name", "value"), fields.items(), (), show_header=False)


def format_size(size: int) -> str:
    """Formats bytes in the largest unit that is exact, such as `36 MiB` or `6178 B`."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size and size % 1024**power == 0:
            return f"{size // 1024**power} {unit}"
    return f"{size} B"


def _render_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str], *, show_header: bool
) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=show_header)
    for column in columns:
        table.add_column(Text(column), justify="right" if column in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_escape_text(str(cell))) for cell in row))
    # In a pipe each row stays on one line, for grep.
    console = Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _escape_text(text: str) -> str:
    """Escapes control characters, so that text from a file cannot send commands to the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
