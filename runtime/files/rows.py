"""The rows of a table, and the parser that cuts lines of text into them."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ...topology.errors import UnreadableFile
from ...topology.values import MAX_BYTES

MAX_ROW_DELIMITERS = 1_000_000
"""Those inside quotes count too, since a row is measured before it is parsed."""
MAX_STREAMED_ROW = 16 << 20
"""In characters, for a row of a file that is not read whole."""
SAMPLE_ROWS = 200
"""How many rows are looked at to find the delimiter and the header."""


class BadTable(UnreadableFile):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class _BadRow(BadTable):
    """The parser cannot go on. It has taken the `source` lines, from `line` on."""

    def __init__(self, line: int, cause: str, source: list[str]) -> None:
        super().__init__(line, cause)
        self.line, self.source = line, source


class Unparsed(NamedTuple):
    line: int
    text: str
    error: BadTable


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
    return (row for row in _parse(lines, first_line, delimiter, spaced, True) if row.width)


def recovering_rows(
    lines: Iterable[str], number: int, delimiter: str, *, spaced: bool
) -> Iterator[tuple[Row | Unparsed, bool]]:
    """As `text_rows`, but a bad quote costs only its own line, and the lines that it took in are parsed again.

    Each row comes with whether it is among those, and so may be only a part of a value.
    """
    rest, again, last_taken = iter(lines), deque[str](), 0

    def next_line() -> str | None:
        return again.popleft() if again else next(rest, None)

    while True:
        try:
            for row in _parse(iter(next_line, None), number, delimiter, spaced, True, MAX_STREAMED_ROW):
                if row.width:
                    yield row, row.line <= last_taken
            return
        except _BadRow as error:
            first, *taken = error.source
            again.extendleft(reversed(taken))
            number, last_taken = error.line + 1, max(last_taken, error.line + len(taken))
            yield Unparsed(error.line, first, error), error.line < last_taken


def sample_rows(lines: Iterable[str], delimiter: str) -> list[Row]:
    """The first rows, by a delimiter that may be the wrong one. So nothing is refused."""
    rows: list[Row] = []
    with suppress(BadTable):
        rows += islice(_parse(lines, 1, delimiter, False, False), SAMPLE_ROWS)
    return [row for row in rows if row.width]


def _parse(
    lines: Iterable[str], number: int, delimiter: str, spaced: bool, strict: bool, most: int = MAX_BYTES
) -> Iterator[Row]:
    source: list[str] = []
    gap, delimiters, characters = False, 0, 0

    def measured() -> Iterator[str]:
        nonlocal delimiters, characters
        for line in lines:
            source.append(line)
            delimiters, characters = delimiters + line.count(delimiter), characters + len(line)
            if delimiters > MAX_ROW_DELIMITERS or characters > most:
                limit = f"{most:,} characters" if characters > most else f"{MAX_ROW_DELIMITERS:,} {delimiter!r}"
                hint = "; is a quote not closed?" if len(source) > 1 else ""
                raise _BadRow(number, f"the row has more than the limit of {limit}{hint}", source)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    try:
        for cells in csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=strict):
            row = Row(number, cells, width_of(cells), gap, tuple(source) if len(source) > 1 else ())
            number, gap, delimiters, characters = number + len(source), not row.width, 0, 0
            source.clear()
            yield row
    except csv.Error:
        cause = 'a quote is not closed, or text follows it; write a quote inside a value as ""'
        raise _BadRow(number, cause, source) from None
