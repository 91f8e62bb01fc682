"""Finds the header among a table's first rows, below any titles."""

import re
from itertools import takewhile

from .rows import SAMPLE_ROWS, BadTable, Row

_MAX_TITLES = 20
_DATUM = re.compile(r"[-+$€£]?\d[\d.,:/ -]*[%€]?|[^\s@]+@[^\s@]+|https?://\S+")
_YEAR = re.compile(r"(?:19|20)\d\d")


def is_prose(row: Row) -> bool:
    return row.width > 1 and all(cell.startswith(" ") for cell in row.cells[1 : row.width])


def _is_datum(cell: str) -> bool:
    """Whether a cell is a number, a date, an email address or a URL, and so is unlikely to be a column's name."""
    return len(cell) < 200 and _DATUM.fullmatch(cell.strip()) is not None


def _has_data(row: Row) -> bool:
    """Whether any cell looks like data. A year does not count, since it may be a column's name."""
    return any(_is_datum(cell) and not _YEAR.fullmatch(cell.strip()) for cell in row.cells)


def _starts_with_header(rows: list[Row]) -> bool:
    """Whether the first row looks like a header: it holds no data, and some column has only data below it."""
    top, *body = rows
    named = [n for n, cell in enumerate(top.cells) if cell.strip()]
    body.sort(key=lambda row: -row.width)  # So that a column costs only as much as the rows that reach it.

    def column(n: int) -> list[str]:
        return [row.cells[n] for row in takewhile(lambda row: n < row.width, body) if row.cells[n].strip()]

    return not _has_data(top) and any(cells and all(map(_is_datum, cells)) for cells in map(column, named))


def find_header(rows: list[Row], last_comment: int) -> int:
    """The index of the header row: the first row, unless the rows before a later one look like titles.

    `last_comment` is the number of lines at the top that start with `# `, or are empty and follow one that does.
    """
    first = next((n for n, row in enumerate(rows) if row.line > last_comment or row.filled > 1), 0)
    sample = rows[first : first + SAMPLE_ROWS]
    if len(sample) > 2 and all(row.gap for row in sample[1:]):  # In a double-spaced file, empty rows are no clue.
        sample = [row._replace(gap=False) for row in sample]
    start = 0
    for later in range(1, min(len(sample), _MAX_TITLES + 1)):
        if _starts_with_header(sample[start:]) and sample[start].filled > 1:
            break
        if _are_titles(sample[start:later], sample[later:]):
            start = later
    _refuse_ambiguous_header(sample[start:])
    return first + start


def _are_titles(above: list[Row], table: list[Row]) -> bool:
    header = table[0]
    apart = any(row.gap for row in (*above[1:], header))
    if _starts_with_header(table):
        fits = all(row.width <= header.width for row in table)
        return fits and all(_cannot_be_header(row, header, apart=apart) for row in above)
    if _has_data(header) or header.filled < 2 or (not apart and (is_prose(header) or len(table) == 1)):
        return False
    # A row with one cell, in a later column, may not be a title but a header whose first column is unnamed.
    indent = next(n for n, cell in enumerate(header.cells) if cell.strip())
    return all(
        row.width <= indent + 1 or (apart and row.width < header.width and len(row.cells) == len(header.cells))
        for row in above
    )


def _cannot_be_header(row: Row, header: Row, *, apart: bool) -> bool:
    """Whether `row` cannot be the header: it is too short, is prose, or is set `apart` and is not a list of names."""
    if row.width < header.width or row.filled == 1 < header.filled or (is_prose(row) and not is_prose(header)):
        return True
    return apart and (row.filled == 1 or any(map(_is_datum, " ".join(row.cells).split())))


def _refuse_ambiguous_header(table: list[Row]) -> None:
    """Raise if the header is ambiguous: the row after the first empty row could be the header too."""
    header = table[0]
    position = next((n for n, row in enumerate(table[1:_MAX_TITLES], 1) if row.gap), None)
    if position is None or position == len(table) - 1 or _starts_with_header(table):
        return
    later = table[position]
    if (
        not _has_data(later)
        and not _is_datum(later.cells[0])
        and (position == 1 or _has_data(header) or _starts_with_header(table[position:]))
    ):
        raise BadTable(
            header.line,
            f"this could be a title or the header; if the header is line {later.line}, "
            f"give --header-line {later.line}, and otherwise --header-line {header.line}",
        )


def is_marked_as_header(rows: list[Row], start: int, last_comment: int) -> bool:
    """Whether `rows[start]` is marked as the header by a comment or an empty row above, or by data below."""
    return last_comment > 0 or rows[start].gap or _starts_with_header(rows[start : start + SAMPLE_ROWS])
