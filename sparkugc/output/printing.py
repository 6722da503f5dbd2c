"""Rows as a table for a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any, TextIO


def print_rows(columns: Sequence[str], rows: Iterable[Iterable[Any]], out: TextIO) -> None:
    lines = [[printable(cell) for cell in row] for row in [columns, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in [lines[0], ["-" * width for width in widths], *lines[1:]]:
        print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip(), file=out)


def printable(cell: Any) -> str:
    """An id must not be able to steer the terminal."""
    text = "NULL" if cell is None else str(cell)
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
