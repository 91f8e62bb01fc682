"""Cuts lines of text into records, one at a time. What cannot be read is a record with an error."""

import codecs
import re
from collections.abc import Iterator
from copy import copy
from itertools import islice
from typing import NamedTuple, TextIO

from ...topology.errors import UnreadableFile
from ...topology.values import MAX_BYTES
from ..files.delimited import Dialect, find_dialect, unmerged
from ..files.inputs import ENCODING_ADVICE, Form, Note
from ..files.json_values import json_value
from ..files.rows import BadTable, Row, Unparsed, recovering_rows
from ..files.tables import Layout, Table

MAX_SHOWN = 10_000
"""How much of an unreadable record's text is kept as its input."""

MARK_ERRORS = "tellask.mark"
"""With these `errors`, bytes that cannot be decoded become a character that no valid text has."""
_UNDECODED, _TOO_LONG = "\udcfe", "\udcff"
codecs.register_error(MARK_ERRORS, lambda error: (_UNDECODED, getattr(error, "end", 0)))
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Record(NamedTuple):
    value: object
    error: str | None
    next_line: int | None
    """Where reading can start again, if it can just after this record."""


def lines_of(file: TextIO) -> Iterator[str]:
    """Each line with its end, and without a byte order mark."""
    line = file.readline(MAX_BYTES).lstrip("\ufeff")
    while line:
        if len(line) >= MAX_BYTES:
            start = line[:MAX_SHOWN]
            while line and not line.endswith(("\r", "\n")):
                line = file.readline(1 << 20)
            line = f"{start}{_TOO_LONG}\n"
        yield line
        line = file.readline(MAX_BYTES)


def records_of(lines: Iterator[str], form: Form, layout: Layout, first_line: int, note: Note) -> Iterator[Record]:
    """The records from this line on. Raises `UnreadableFile` if the file as a whole does not have this form."""
    if form in ("csv", "tsv"):
        return _table_records(*find_dialect(lines, "," if form == "csv" else "\t", layout), layout, first_line, note)
    return _line_records(lines, form, first_line)


def _line_records(lines: Iterator[str], form: Form, first_line: int) -> Iterator[Record]:
    is_first = first_line == 1
    for number, line in enumerate(islice(lines, first_line - 1, None), first_line):
        if line.isspace():
            continue
        text = line.rstrip("\r\n")
        try:
            _require_text(text, number)
            yield Record(json_value(text, number) if form == "jsonl" else text, None, number + 1)
        except UnreadableFile as error:
            if is_first and text.startswith("```"):
                raise UnreadableFile(f"line {number}: remove the Markdown fence, here and at the end") from None
            if is_first and ("\0" in text or text.strip() == "{" or text.lstrip().startswith("[")):
                raise  # The other lines of a value over many could pass for records.
            yield _unreadable(text, error, number + 1)
        is_first = False


def _table_records(
    dialect: Dialect, lines: Iterator[str], layout: Layout, first_line: int, note: Note
) -> Iterator[Record]:
    table, top = _open_table(dialect, copy(lines), layout, note)
    start = max(first_line, top.line if layout.no_header else _line_after(top))
    lines = islice(lines, start - dialect.first_line, None)
    for row, was_taken_in in recovering_rows(lines, start, dialect.delimiter, spaced=dialect.spaced):
        if isinstance(row, Unparsed):
            yield _unreadable(row.text.rstrip("\r\n"), row.error, None if was_taken_in else row.line + 1)
            continue
        next_line = None if was_taken_in else _line_after(row)
        try:
            _require_text("".join(row.cells), row.line)
            if was_taken_in and len(row.cells) != len(top.cells):
                raise BadTable(row.line, "it follows a quote that is not closed, and may be part of that value")
            yield Record(table.streamed_record(unmerged(row, top) if dialect.may_merge else row), None, next_line)
        except UnreadableFile as error:
            yield _unreadable("".join(row.source) or dialect.delimiter.join(row.cells), error, next_line)


def _open_table(dialect: Dialect, lines: Iterator[str], layout: Layout, note: Note) -> tuple[Table, Row]:
    """A table of the first rows, which knows the columns, and its top row."""
    rows = recovering_rows(lines, dialect.first_line, dialect.delimiter, spaced=dialect.spaced)
    sample = [row for row, _ in islice(rows, dialect.sample_size)]
    first = [row for row in sample if isinstance(row, Row)]
    start = dialect.header_among(first, layout, note) if first or not sample else None
    for row in sample:
        if isinstance(row, Unparsed) and (start is None or row.line < first[start].line):
            raise row.error
    assert start is not None
    _require_text("" if layout.no_header else "".join(first[start].cells), first[start].line)
    table = Table(iter(first), start, layout, dialect.delimiter, note)
    table.learn_columns()
    if names := table.generated_names_note():
        note(names)
    note(f"it has {table.column_list()}")
    return table, first[start]


def _line_after(row: Row) -> int:
    return row.line + (len(row.source) or 1)


def _require_text(text: str, line: int) -> None:
    if ("\0" in text or not text.isascii()) and (found := _NOT_TEXT.search(text)):
        causes = {"\0": "it has a NUL character", _TOO_LONG: f"it is longer than the limit of {MAX_BYTES >> 20} MiB"}
        raise BadTable(line, causes.get(found[0], f"it is not valid in the file's encoding; {ENCODING_ADVICE}"))


def _unreadable(text: str, error: UnreadableFile, next_line: int | None) -> Record:
    return Record(_NOT_TEXT.sub("\ufffd", text[:MAX_SHOWN]), str(error), next_line)
