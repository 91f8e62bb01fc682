"""The rows of a table, and the parser that cuts lines of text into them."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ...topology.errors import UnreadableFile
from ...topology.values import MAX_BYTES

MAX_ROW_DELIMITERS = 1_000_000
"""Those inside quotes count too, since a row is measured before it is parsed."""
SAMPLE_ROWS = 200
"""How many rows are looked at to find the delimiter and the header."""


class BadTable(UnreadableFile):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class Row(NamedTuple):
    line: int
    """The line on which it starts."""
    cells: list[str]
    width: int
    """The number of cells, not counting empty ones at the end."""
    gap: bool
    """Whether an empty row comes directly before this row."""
    source: tuple[str, ...] = ()
    """The lines of a row that has several."""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def width_of(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def text_rows(lines: Iterable[str], first_line: int, delimiter: str, *, spaced: bool) -> Iterator[Row]:
    """The rows that are not empty. With `spaced`, for a table typed by hand, spaces after a delimiter are dropped."""
    return (row for row in _parse(lines, first_line, delimiter, spaced=spaced, strict=True) if row.width)


def sample_rows(lines: Iterable[str], delimiter: str) -> list[Row]:
    """The first rows, by a delimiter that may be the wrong one. So nothing is refused."""
    rows: list[Row] = []
    with suppress(BadTable):
        rows += islice(_parse(lines, 1, delimiter, spaced=False, strict=False), SAMPLE_ROWS)
    return [row for row in rows if row.width]


def _parse(lines: Iterable[str], number: int, delimiter: str, *, spaced: bool, strict: bool) -> Iterator[Row]:
    source: list[str] = []
    gap, delimiters = False, 0

    def measured() -> Iterator[str]:
        nonlocal delimiters
        for line in lines:
            source.append(line)
            delimiters += line.count(delimiter)
            if delimiters > MAX_ROW_DELIMITERS:
                hint = "; is a quote not closed?" if len(source) > 1 else ""
                raise BadTable(number, f"the row has more than the limit of {MAX_ROW_DELIMITERS:,} {delimiter!r}{hint}")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    try:
        for cells in csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=strict):
            row = Row(number, cells, width_of(cells), gap, tuple(source) if len(source) > 1 else ())
            number, gap, delimiters = number + len(source), not row.width, 0
            source.clear()
            yield row
    except csv.Error:
        raise BadTable(
            number, 'a quote is not closed, or text follows it; write a quote inside a value as ""'
        ) from None
