"""A table as a spreadsheet or a person saved it, as a list of objects. Every value stays the text that was typed."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from itertools import islice, pairwise
from typing import NamedTuple

from ...topology.wording import excerpt

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n')


class BadTable(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class _Row(NamedTuple):
    line: int
    cells: list[str]
    width: int
    """Up to its last cell that is not empty."""
    gap: bool
    """Whether an empty row is above it."""


def read_table(text: str, usual_delimiter: str, note: Callable[[str], None]) -> list[dict[str, str]]:
    """`note` hears of each line that is left out as a title."""
    if hint := _EXCELS_HINT.match(text):
        text, delimiter = text[hint.end() - 1 :], hint[1]
    else:
        delimiter = max(dict.fromkeys(usual_delimiter + _DELIMITERS), key=lambda each: _fit(text, each))
    sample = [row for row in _rows(text, delimiter, _SAMPLE_ROWS) if row.width > 1]
    rows = _rows(text, delimiter, spaced=sum(map(_is_prose, sample)) * 2 > len(sample) and _is_prose(sample[0]))
    if not rows:
        raise BadTable(1, "the table is empty; it needs a header")
    start = _find_header(rows, delimiter)
    header, body = rows[start], rows[start + 1 :]
    columns = _columns(header, body, delimiter)
    for row in rows[:start]:
        note(f"line {row.line} is above the header, and is left out: {excerpt(delimiter.join(row.cells[: row.width]))}")
    return [{name: row.cells[n] if n < len(row.cells) else "" for name, n in columns.items()} for row in body]


def _rows(text: str, delimiter: str, sample: int | None = None, *, spaced: bool = False) -> list[_Row]:
    """In a `spaced` table, which was typed by hand, a space after the delimiter is part of it."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=sample is None)
    rows, line, gap = [], 1, False
    try:
        for cells in islice(reader, sample):
            width = len(cells)
            while width and not cells[width - 1].strip():
                width -= 1
            if width:
                rows.append(_Row(line, cells, width, gap))
            line, gap = reader.line_num + 1, not width
    except csv.Error:
        raise BadTable(line, 'a quote is not closed, or text follows it; write a quote inside a value as ""') from None
    return rows


def _usual_length(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows[:_SAMPLE_ROWS])
    return max(counts.items(), key=lambda pair: pair[::-1], default=(0, 0))


def _fit(text: str, delimiter: str) -> tuple[bool, int, int]:
    """The right delimiter cuts the rows evenly, the header too, and no space follows it as one does in prose."""
    rows = _rows(text, delimiter, _SAMPLE_ROWS)
    length, count = _usual_length(rows)
    even = [row for row in rows if len(row.cells) == length]
    if length < 2 or (delimiter not in ",;" and count == 1 < len(rows)):
        return False, 0, 0
    return True, count * 2 - _is_prose(even[0]), length


def _is_prose(row: _Row) -> bool:
    return row.width > 1 and all(cell.startswith(" ") for cell in row.cells[1 : row.width])


def _find_header(rows: list[_Row], delimiter: str) -> int:
    """The first row that cannot be a title. A title has one cell, or reads as a sentence, or stands apart."""
    sample = rows[:_SAMPLE_ROWS]
    filled = Counter(sum(bool(cell.strip()) for cell in row.cells) for row in sample)
    columns = max(filled)
    spaced = all(row.gap for row in sample[1:])
    for start, (row, below) in enumerate(pairwise(sample)):
        own = sum(bool(cell.strip()) for cell in row.cells)
        if row.cells[0].startswith("# ") and own == 1:
            continue
        if columns == 1:
            if (
                below.gap
                and not spaced
                and len(sample) - start > 2
                and not any(each.gap for each in sample[start + 2 :])
            ):
                raise BadTable(row.line, "this could be a title or the header; remove it, or the empty line below it")
            return start
        if own == 1:
            # Alone in a later column it is a header, whose first column has no name.
            is_title = all(not cell.strip() for cell in below.cells[: row.width - 1])
        else:
            apart = own < columns and not spaced and any(each.gap for each in sample[start + 1 : start + 8])
            shorter = all(row.width < each.width for each in sample[start + 1 :] if each.gap)
            is_title = (_is_prose(row) and not _is_prose(sample[-1])) or (apart and shorter)
        if not is_title:
            return start
        if own == 1 and _usual_length(rows)[0] == 1 and not below.gap and below.width == 1:
            return start  # It is a single column, in which some value has the delimiter.
    if len(sample) > 1 and not sample[-1].gap:
        raise BadTable(sample[-1].line, f"no header fits this row; quote a value that holds {delimiter!r}")
    return len(sample) - 1


def _columns(header: _Row, body: list[_Row], delimiter: str) -> dict[str, int]:
    columns: dict[str, int] = {}
    for position, cell in enumerate(header.cells[: header.width]):
        if name := cell.strip():
            if columns.setdefault(name, position) != position:
                raise BadTable(header.line, f"the header has the column {excerpt(name)} twice; rename one")
        elif used := next((row for row in body if "".join(row.cells[position : position + 1]).strip()), None):
            raise BadTable(header.line, f"column {position + 1} has no name, though line {used.line} has a value there")
    for row in body:
        if row.width > header.width:
            raise BadTable(
                row.line,
                f"it has {row.width} values, and the header on line {header.line} has {header.width}; "
                f"name every column, and quote a value that holds {delimiter!r}",
            )
        if len(row.cells) == 1 < len(columns):
            raise BadTable(
                row.line,
                f"it has no {delimiter!r}, and the header on line {header.line} has {len(columns)} columns; "
                "remove it if it is a note",
            )
    return columns
