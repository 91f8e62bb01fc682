"""Opens CSV or TSV as a table. What the options do not give, the delimiter and the header, is found from its start."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from itertools import chain, islice, tee
from typing import NamedTuple

from ...topology.load.text import with_newlines
from .headers import find_header, is_marked_as_header, is_prose
from .rows import SAMPLE_ROWS, BadTable, Row, sample_rows, text_rows
from .tables import Layout, Table

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS = 1 << 20
_QUOTED = re.compile(r'(?<![^,;\t|\n])"[^"]*+(?:""[^"]*+)*+"(?![^,;\t|\n])')
_MARKDOWN_RULE = re.compile(r"^(?=.*\|)(?=.*---)[-|: ]+$", re.MULTILINE)
_COMMENTS = re.compile(r"(?:# .*\n++)*+")
_EXCEL_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n')


class Dialect(NamedTuple):
    first_line: int
    delimiter: str
    spaced: bool
    last_comment: int
    may_merge: bool
    """Whether a quote may be part of a value, as in unquoted TSV."""

    @property
    def sample_size(self) -> int:
        return self.last_comment + 2 * SAMPLE_ROWS

    def header_among(self, first: list[Row], layout: Layout, note: Callable[[str], None]) -> int:
        start = layout.header_among(first, self._find_header)
        if self.spaced and first[start].width > 1:
            note(f"the spaces after each {self.delimiter!r} are left out")
        return start

    def _find_header(self, first: list[Row]) -> int:
        start = find_header(first, self.last_comment)
        # It could also be one column of "Smith, John".
        return 0 if self.spaced and not is_marked_as_header(first, start, self.last_comment) else start


def delimited_table(lines: Iterable[str], usual_delimiter: str, layout: Layout, note: Callable[[str], None]) -> Table:
    """The lines keep their ends. Only the first of them are read now, and the rest as the table is iterated."""
    dialect, lines = find_dialect(lines, usual_delimiter, layout)
    rows = text_rows(lines, dialect.first_line, dialect.delimiter, spaced=dialect.spaced)
    first = list(islice(rows, dialect.sample_size))
    start = dialect.header_among(first, layout, note)
    rows = chain(first, rows)
    if dialect.may_merge:
        rows = (unmerged(row, first[start]) for row in rows)
    return Table(rows, start, layout, dialect.delimiter, note)


def find_dialect(lines: Iterable[str], usual_delimiter: str, layout: Layout) -> tuple[Dialect, Iterator[str]]:
    """Also gives the lines from its first on, as a tee: a copy starts at the same line, and holds what it reads."""
    first_line = layout.header_line or 1
    (lines,) = tee(islice(lines, first_line - 1, None), 1)
    top = _top(copy(lines))
    unquoted = _QUOTED.sub(lambda value: "x" + "\nx" * value[0].count("\n"), top)
    if rule := _MARKDOWN_RULE.search(unquoted):
        raise BadTable(unquoted.count("\n", 0, rule.start()) + first_line, "this is a Markdown table; save it as CSV")
    comments = _COMMENTS.match(top)
    last_comment = comments[0].count("\n") if comments else 0
    delimiter = layout.delimiter
    if hint := _EXCEL_SEP_LINE.match(top):
        next(lines)
        first_line, delimiter = first_line + 1, delimiter or hint[1]
    if delimiter is None:
        candidates = [usual_delimiter, *(each for each in _DELIMITERS if each in unquoted)]
        samples = {each: sample_rows(copy(lines), each) for each in dict.fromkeys(candidates)}
        delimiter = _find_delimiter(samples, usual_delimiter, last_comment)
    sample = [row for row in sample_rows(copy(lines), delimiter) if row.width > 1]
    with_spaces = sum(any(cell.startswith(" ") for cell in row.cells[1:]) for row in sample)
    spaced = with_spaces * 2 > len(sample) and is_prose(sample[0])
    return Dialect(first_line, delimiter, spaced, last_comment, delimiter == "\t" and not top.startswith('"')), lines


def _top(lines: Iterator[str]) -> str:
    top, size = [], 0
    while size < _SAMPLE_CHARACTERS and (line := next(lines, "")):
        top.append(with_newlines(line[:_SAMPLE_CHARACTERS]))
        size += len(top[-1])
    return "".join(top)[:_SAMPLE_CHARACTERS]


def _find_delimiter(samples: dict[str, list[Row]], usual: str, last_comment: int) -> str:
    best = max(samples, key=lambda each: _score(samples[each], each))
    rows = samples[best]
    if best == usual or not rows or len(rows[0].cells) > 1 or any(row.width > 1 for row in samples[usual]):
        return best
    # The file is also valid as one column. Equal row lengths alone are too little to treat line 1 as a title.
    with suppress(BadTable):
        if start := find_header(rows, last_comment):
            table = rows[start:]
            # Prose never has the same number of semicolons or tabs in every line, with no space after them.
            even = best in ";\t" and len({len(row.cells) for row in table}) == 1 and not any(map(is_prose, table))
            if is_marked_as_header(rows, start, last_comment) or (even and len(table) > 1):
                return best
    return usual


def _usual_length(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts.items(), key=lambda pair: pair[::-1], default=(0, 0))


def _score(rows: list[Row], delimiter: str) -> tuple[bool, int, int]:
    """Score a delimiter. The right one gives rows of equal length, and is not followed by a space as in prose."""
    length, count = _usual_length(rows)
    even = [row for row in rows if len(row.cells) == length]
    if length < 2 or (delimiter not in ",;" and count == 1 < len(rows)):
        return False, 0, 0
    return True, count * 2 - is_prose(even[0]), length


def unmerged(row: Row, header: Row) -> Row:
    """Raise if quotes seem to have merged rows. In unquoted TSV, a value may simply begin or end with a quote."""
    if row.source and row.line > header.line:
        tabs = {line.count("\t") for line in row.source if line.strip("\r\n")}
        if tabs == {len(header.cells) - 1} and any("\t" in cell and {*cell} & {*"\r\n"} for cell in row.cells):
            raise BadTable(
                row.line,
                f"a quote here makes one value of the rows down to line {row.line + len(row.source) - 1}; write a "
                'value such as "a as """a", or, if they are one value, put the header\'s names in quotes',
            )
    return row
