"""Printing metrics on stdout, as tables or as JSON."""

import json
import sys

import rich.box
import rich.table

from foveate.console import EscapingConsole
from foveate.tables import Table, TabularResult, format_cell


def print_metrics(metrics: TabularResult, as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(metrics.to_json()))
        return
    width = None if sys.stdout.isatty() else 1000  # Redirected output is not wrapped.
    console = EscapingConsole(width=width)
    for table in metrics.tables():
        console.print(_create_rich_table(table))


def _create_rich_table(table: Table) -> rich.table.Table:
    rich_table = rich.table.Table(title=table.title, title_justify="left", box=rich.box.SIMPLE_HEAD)
    for index, column in enumerate(table.columns):
        rich_table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in table.rows:
        rich_table.add_row(*map(format_cell, row))
    return rich_table
