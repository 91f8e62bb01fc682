"""Reads CSV or TSV as a list of objects, guessing the delimiter and the header row. Values stay strings."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ...topology.wording import excerpt

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 20
_MAX_TITLES = 20
_QUOTED = re.compile(r'(?<![^,;\t|\n])"[^"]*(?:""[^"]*)*"(?![^,;\t|\n])')
_MARKDOWN_RULE = re.compile(r"^(?=.*\|)(?=.*---)[-|: ]+$", re.MULTILINE)
_COMMENTS = re.compile(r"(?:# .*\n+)*")
_DATUM = re.compile(r"[-+$€£]?\d[\d.,:/ -]*[%€]?|[^\s@]+@[^\s@]+|https?://\S+")
_YEAR = re.compile(r"(?:19|20)\d\d")
_EXCEL_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n')


class BadTable(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class _Row(NamedTuple):
    line: int
    cells: list[str]
    width: int
    """The number of cells, not counting empty ones at the end."""
    gap: bool
    """Whether an empty row comes directly before this row."""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_table(text: str, usual_delimiter: str, note: Callable[[str], None]) -> list[dict[str, str]]:
    """Parse a table. Rows above the header are titles: they are dropped, and `note` is called for each."""
    unquoted = _QUOTED.sub(lambda value: "x" + "\nx" * value[0].count("\n"), text[:_SAMPLE_CHARACTERS])
    if rule := _MARKDOWN_RULE.search(unquoted):
        raise BadTable(unquoted.count("\n", 0, rule.start()) + 1, "this is a Markdown table; save it as CSV")
    if hint := _EXCEL_SEP_LINE.match(text):
        text, delimiter = text[hint.end() - 1 :], hint[1]
    else:
        delimiter = _find_delimiter(text, usual_delimiter, [each for each in _DELIMITERS if each in unquoted])
    sample = [row for row in _rows(text, delimiter, _SAMPLE_ROWS) if row.width > 1]
    with_spaces = sum(any(cell.startswith(" ") for cell in row.cells[1:]) for row in sample)
    spaced = with_spaces * 2 > len(sample) and _is_prose(sample[0])
    rows = _rows(text, delimiter, spaced=spaced)
    if not rows:
        raise BadTable(1, "the table is empty; it needs a header")
    start = _find_header(rows, text)
    if spaced and not _is_marked_as_header(rows, start, text):  # It could also be one column of "Smith, John".
        start = 0
    header, body = rows[start], rows[start + 1 :]
    if delimiter == "\t" and not text.startswith('"'):
        _refuse_merged_rows(text, header, body)
    columns = _columns(header, body, delimiter)
    for row in rows[:start]:
        note(f"line {row.line} is above the header, and is left out: {excerpt(delimiter.join(row.cells[: row.width]))}")
    return [{name: row.cells[n] if n < len(row.cells) else "" for name, n in columns.items()} for row in body]


def _rows(text: str, delimiter: str, sample: int | None = None, *, spaced: bool = False) -> list[_Row]:
    """Parse the non-empty rows. With `spaced`, for a table typed by hand, spaces after a delimiter are dropped."""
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


def _find_delimiter(text: str, usual: str, others: list[str]) -> str:
    best = max(dict.fromkeys([usual, *others]), key=lambda each: _score(text, each))
    rows = _rows(text, best, _SAMPLE_ROWS)
    if (
        best == usual
        or not rows
        or len(rows[0].cells) > 1
        or any(row.width > 1 for row in _rows(text, usual, _SAMPLE_ROWS))
    ):
        return best
    # The file is also valid as one column. Equal row lengths alone are too little to treat line 1 as a title.
    with suppress(BadTable):
        if start := _find_header(rows, text):
            table = rows[start:]
            # Prose never has the same number of semicolons or tabs in every line, with no space after them.
            even = best in ";\t" and len({len(row.cells) for row in table}) == 1 and not any(map(_is_prose, table))
            if _is_marked_as_header(rows, start, text) or (even and len(table) > 1):
                return best
    return usual


def _is_marked_as_header(rows: list[_Row], start: int, text: str) -> bool:
    """Whether `rows[start]` is marked as the header by a comment or an empty row above, or by data below."""
    return text.startswith("# ") or rows[start].gap or _starts_with_header(rows[start : start + _SAMPLE_ROWS])


def _usual_length(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows[:_SAMPLE_ROWS])
    return max(counts.items(), key=lambda pair: pair[::-1], default=(0, 0))


def _score(text: str, delimiter: str) -> tuple[bool, int, int]:
    """Score a delimiter. The right one gives rows of equal length, and is not followed by a space as in prose."""
    rows = _rows(text, delimiter, _SAMPLE_ROWS)
    length, count = _usual_length(rows)
    even = [row for row in rows if len(row.cells) == length]
    if length < 2 or (delimiter not in ",;" and count == 1 < len(rows)):
        return False, 0, 0
    return True, count * 2 - _is_prose(even[0]), length


def _is_prose(row: _Row) -> bool:
    return row.width > 1 and all(cell.startswith(" ") for cell in row.cells[1 : row.width])


def _is_datum(cell: str) -> bool:
    """Whether a cell is a number, a date, an email address or a URL, and so is unlikely to be a column's name."""
    return len(cell) < 200 and _DATUM.fullmatch(cell.strip()) is not None


def _has_data(row: _Row) -> bool:
    """Whether any cell looks like data. A year does not count, since it may be a column's name."""
    return any(_is_datum(cell) and not _YEAR.fullmatch(cell.strip()) for cell in row.cells)


def _starts_with_header(rows: list[_Row]) -> bool:
    """Whether the first row looks like a header: it holds no data, and some column has only data below it."""
    top, *body = rows
    named = [n for n, cell in enumerate(top.cells) if cell.strip()]
    columns = ([row.cells[n] for row in body if n < row.width and row.cells[n].strip()] for n in named)
    return not _has_data(top) and any(column and all(map(_is_datum, column)) for column in columns)


def _find_header(rows: list[_Row], text: str) -> int:
    """The index of the header row: the first row, unless the rows before a later one look like titles."""
    comments = _COMMENTS.match(text)
    last_comment = comments[0].count("\n") if comments else 0
    first = next((n for n, row in enumerate(rows) if row.line > last_comment or row.filled > 1), 0)
    sample = rows[first : first + _SAMPLE_ROWS]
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


def _are_titles(above: list[_Row], table: list[_Row]) -> bool:
    header = table[0]
    apart = any(row.gap for row in (*above[1:], header))
    if _starts_with_header(table):
        fits = all(row.width <= header.width for row in table)
        return fits and all(_cannot_be_header(row, header, apart=apart) for row in above)
    if _has_data(header) or header.filled < 2 or (not apart and (_is_prose(header) or len(table) == 1)):
        return False
    # A row with one cell, in a later column, may not be a title but a header whose first column is unnamed.
    indent = next(n for n, cell in enumerate(header.cells) if cell.strip())
    return all(
        row.width <= indent + 1 or (apart and row.width < header.width and len(row.cells) == len(header.cells))
        for row in above
    )


def _cannot_be_header(row: _Row, header: _Row, *, apart: bool) -> bool:
    """Whether `row` cannot be the header: it is too short, is prose, or is set `apart` and is not a list of names."""
    if row.width < header.width or row.filled == 1 < header.filled or (_is_prose(row) and not _is_prose(header)):
        return True
    return apart and (row.filled == 1 or any(map(_is_datum, " ".join(row.cells).split())))


def _refuse_ambiguous_header(table: list[_Row]) -> None:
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
            f"this could be a title or the header; if the header is line {later.line}, remove the lines above that, "
            f"and otherwise remove the empty line {later.line - 1}",
        )


def _refuse_merged_rows(text: str, header: _Row, body: list[_Row]) -> None:
    """Raise if quotes seem to have merged rows. In unquoted TSV, a value may simply begin or end with a quote."""
    suspects = [row for row in body if any("\n" in cell and "\t" in cell for cell in row.cells)]
    lines = text.split("\n") if suspects else []
    for row in suspects:
        last = row.line + sum(cell.count("\n") for cell in row.cells)
        if all(line.count("\t") == len(header.cells) - 1 for line in lines[row.line - 1 : last] if line):
            raise BadTable(
                row.line,
                f'a quote here makes one value of the rows down to line {last}; write a value such as "a as """a", '
                "or, if they are one value, put the header's names in quotes",
            )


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
                f"name every column, quote a value that holds {delimiter!r}, and remove any title above the header",
            )
        if len(row.cells) == 1 < len(columns):
            raise BadTable(
                row.line,
                f"it has no {delimiter!r}, and the header on line {header.line} has {len(columns)} columns; "
                "remove it if it is a note",
            )
    return columns
