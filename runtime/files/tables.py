"""A table as records: the names of its columns, and the rows that fit them. Values stay strings."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice

from msgspec import Struct

from ...topology.values import MAX_BYTES
from ...topology.wording import excerpt, listing
from .rows import BadTable, Row

MAX_OMITTED_CELLS = 10_000_000
"""How many empty cells a file may leave to the reader to fill in. They take memory, but no room in the file."""

_JSON_BYTES_A_CELL = len('"":"",')


class Layout(Struct, frozen=True, kw_only=True):
    """What the user has said about a table."""

    no_header: bool = False
    header_line: int | None = None
    delimiter: str | None = None
    sheet: str | None = None

    def header_among(self, first: list[Row], find: Callable[[list[Row]], int]) -> int:
        """The index of the header in a table's first rows, or of the first record if there is no header."""
        if self.header_line is None:
            if not first:
                raise BadTable(1, "the table is empty" + ("" if self.no_header else "; it needs a header"))
            return 0 if self.no_header else find(first)
        for index, row in enumerate(first):
            if row.line == self.header_line:
                return index
        raise BadTable(self.header_line, "it is empty, or too far down for a header; check --header-line")


class Table:
    """Iterating gives each row below the header, once, with its line. `record` makes an object of one.

    `rows[start]` is the header. `delimiter` is None for a workbook, where no value can have spilled into another cell.
    """

    def __init__(
        self, rows: Iterator[Row], start: int, layout: Layout, delimiter: str | None, note: Callable[[str], None]
    ) -> None:
        for title in islice(rows, start):
            text = (delimiter or ",").join(title.cells[: title.width])
            note(f"line {title.line} is above the header, and is left out: {excerpt(text)}")
        self._top = top = next(rows)
        self._rows = chain([top], rows) if layout.no_header else rows
        self._top_is = "the first row" if layout.no_header else "the header"
        self._delimiter = delimiter
        self._names = {} if layout.no_header else {n: cell.strip() for n, cell in enumerate(top.cells) if cell.strip()}
        self._taken = dict.fromkeys(self._names.values(), 1)
        """Each name in use, and the last number that was added to it."""
        self._generated: list[int] = []
        self.columns: dict[int, str] = {}
        """The names by position. A column with no name is added when its first value is read."""
        seen = set[str]()
        for position, name in self._names.items():
            self.columns[position] = self._generate_name(position, name) if name in seen else name
            seen.add(name)
        if layout.no_header:
            self.columns = {position: f"column_{position + 1}" for position in range(len(top.cells))}
        self._named = len(self.columns)
        self._first_unnamed = next(n for n in range(len(top.cells) + 1) if n not in self.columns)

    def __iter__(self) -> Iterator[Row]:
        for row in self._rows:
            if self._delimiter is not None:
                self._require_fit(row)
            for position in range(self._first_unnamed, row.width):
                if position not in self.columns and row.cells[position].strip():
                    self.columns[position] = self._generate_name(position, f"column_{position + 1}")
            yield row

    def record(self, row: Row) -> dict[str, str]:
        cells, length = row.cells, len(row.cells)
        return {name: cells[n] if n < length else "" for n, name in self.columns.items()}

    def streamed_record(self, row: Row) -> dict[str, str]:
        """For any row, in any order. A column that has had neither a name nor a value is only in rows that fill it."""
        self._require_fit(row)
        record = self.record(row)
        for position in range(self._first_unnamed, row.width):
            if position not in self.columns and row.cells[position].strip():
                name = f"column_{position + 1}"
                while name in record:
                    name += "_2"
                record[name] = row.cells[position]
        return record

    def learn_columns(self) -> None:
        """Name the columns that its rows fill, passing over the rows that do not fit."""
        while True:
            with suppress(BadTable):
                deque(self, 0)
                self.columns = dict(sorted(self.columns.items()))
                return

    def records(self) -> list[dict[str, str]]:
        """All the records, each with every column. Their size is checked before any is made."""
        rows: list[Row] = []
        cells = characters = names = known = 0
        for row in self:
            rows.append(row)
            if known < len(self.columns):
                names += sum(map(len, islice(reversed(self.columns.values()), len(self.columns) - known)))
                known = len(self.columns)
            cells, characters = cells + min(len(row.cells), known), characters + sum(map(len, row.cells))
            if len(rows) * known - cells > MAX_OMITTED_CELLS:
                raise too_many_omitted(row.line)
            if len(rows) * (names + known * _JSON_BYTES_A_CELL) + characters > MAX_BYTES:
                raise BadTable(row.line, f"as JSON, the rows up to here pass the limit of {MAX_BYTES >> 20} MiB")
        self.columns = dict(sorted(self.columns.items()))
        return [self.record(row) for row in rows]

    def generated_names_note(self) -> str | None:
        def why(n: int) -> str:
            return f"repeats {excerpt(self._names[n])}" if n in self._names else "has no name"

        named = (f"column {n + 1} {why(n)}, and is read as {excerpt(self.columns[n])}" for n in sorted(self._generated))
        shown = list(islice(named, 5))
        return "; ".join(shown + [f"and {len(self._generated) - 5:,} more"] * (len(self._generated) > 5)) or None

    def summary(self, rows: int) -> str:
        return f"read {rows:,} row{'s' * (rows != 1)} of {self.column_list()}"

    def column_list(self) -> str:
        names, count = listing(map(excerpt, self.columns.values()), most=8), len(self.columns)
        header = f", named on line {self._top.line}" if self._names else ""
        return f"{count:,} column{'s' * (count != 1)}{header}: {names}"

    def _generate_name(self, position: int, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 1
        self._generated.append(position)
        return name

    def _require_fit(self, row: Row) -> None:
        top = self._top
        if row.width > top.width and len(row.cells) > len(top.cells) and (self._names or row.width > len(top.cells)):
            advice = "name every column, or give --header-line" if self._names else "remove any title"
            raise BadTable(
                row.line,
                f"it has {row.width} values, and {self._top_is} on line {top.line} has {top.width}; "
                f"quote a value that holds {self._delimiter!r}, or else {advice}",
            )
        if len(row.cells) == 1 < self._named:
            raise BadTable(
                row.line,
                f"it has no {self._delimiter!r}, and {self._top_is} on line {top.line} has {self._named} columns; "
                "remove it if it is a note",
            )


def too_many_omitted(line: int) -> BadTable:
    return BadTable(line, f"the rows up to here leave out more than the limit of {MAX_OMITTED_CELLS:,} empty cells")
