"""Tables in the terminal. Every cell is plain text."""

import sys

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from tokenlift.bench.tables import Table


def print_table(table: Table) -> None:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(table.head):
        drawn.add_column(_plain(title), justify="right" if index else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(_plain, row))
    Console(width=None if sys.stdout.isatty() else 200).print(drawn, "")


def _plain(text: str) -> Text:
    return Text("".join(c if c.isprintable() else " " for c in text))
