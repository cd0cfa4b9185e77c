"""Tables on the terminal. Cells are text, never markup."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pandfog.errors import one_line

Rows = Sequence[Mapping[str, object]]


def table(rows: Rows) -> Table:
    """Make a table whose columns are the first row's keys. Numbers are aligned right."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in rows[0] if rows else ():
        numeric = any(isinstance(row[name], int | float) for row in rows)
        made.add_column(
            name.replace("_", " "), justify="right" if numeric else "left", overflow="fold"
        )
    for row in rows:
        made.add_row(*(Text(_cell(value)) for value in row.values()))
    return made


def console() -> Console:
    """Return a plain console, which does not fold lines that go to a file or a pipe."""
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 400
    return plain


def print_table(rows: Rows) -> None:
    console().print(table(rows))


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.1f}" if isinstance(value, float) else one_line(str(value))
