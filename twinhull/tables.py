"""Plain tables that survive a paste into a bug report."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_WIDTH_WHEN_PIPED = 120


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_WHEN_PIPED
    console.print(title, style="bold", soft_wrap=True)
    console.print(table)
    console.print()


def print_problems(problems: Iterable[dict[str, str]]) -> None:
    for problem in problems:
        print("Problem: {problem}\n  Next step: {next_step}".format(**problem))


def readable_bytes(size: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size} B"
