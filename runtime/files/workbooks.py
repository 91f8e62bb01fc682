"""Opens a sheet of an Excel workbook as a table. A row's number stands for its line."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, time, timedelta
from itertools import chain, islice
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from ...topology.errors import UnreadableFile
from ...topology.wording import excerpt, listing, suggest
from .archives import require_zip_size
from .headers import find_header
from .rows import SAMPLE_ROWS, BadTable, Row, width_of
from .tables import MAX_OMITTED_CELLS, Layout, Table, too_many_omitted


def workbook_table(data: bytes, layout: Layout, note: Callable[[str], None]) -> Table:
    with _reading():
        require_zip_size(data)
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
        visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        name = visible[0] if layout.sheet is None else layout.sheet
        if name not in (names := [sheet.title for sheet in book.worksheets]):
            raise UnreadableFile(f"it has no sheet {excerpt(name)}{suggest(name, names, 'sheets')}")
    if layout.sheet is None and visible[1:]:
        note(f"the sheet {excerpt(name)} is read; for {listing(map(excerpt, visible[1:]), 'or')}, give --sheet")
    rows = _rows(_cells(book[name]), _formulas(data, name))
    first = list(islice(rows, 2 * SAMPLE_ROWS))
    # Titles are found as in the sheet's CSV, where all rows have the same length.
    length = max((row.width for row in first), default=0)
    first = [row._replace(cells=(row.cells + [""] * length)[:length]) for row in first]
    return Table(chain(first, rows), layout.header_among(first, lambda rows: find_header(rows, 0)), layout, None, note)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # They name features that would be lost by saving the file.
            yield
    except (UnreadableFile, MemoryError):
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file.
        cause = excerpt(str(error.__cause__ or error), 100)
        raise UnreadableFile(f"it is damaged, has a password, or is no .xlsx workbook: {cause}") from None


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs declare too small a size, and the rest would be cut off.
    rows = sheet.iter_rows()
    while True:
        with _reading():
            batch = list(islice(rows, 100))
        if not batch:
            return
        yield from batch


def _formulas(data: bytes, name: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The same rows with formulas in place of their results. openpyxl gives only one or the other."""
    with _reading():
        sheet = openpyxl.load_workbook(io.BytesIO(data), read_only=True, keep_links=False)[name]
    yield from enumerate(_cells(sheet), 1)


def _rows(results: Iterator[tuple[Any, ...]], formulas: Iterator[tuple[int, tuple[Any, ...]]]) -> Iterator[Row]:
    gap, omitted = False, 0
    for line, row in enumerate(results, 1):
        stored = [cell for cell in row if cell is not EMPTY_CELL]
        omitted += len(row) - len(stored) if row else 10  # An empty row costs as much time as about ten cells.
        if omitted > MAX_OMITTED_CELLS:
            raise too_many_omitted(line)
        if blank := [cell for cell in stored if cell.value is None and cell.data_type == "n"]:
            written = next(cells for number, cells in formulas if number == line)
            if cell := next((cell for cell in blank if written[cell.column - 1].data_type == "f"), None):
                advice = "open the file in a spreadsheet, and save it"
                raise BadTable(line, f"the formula in {cell.coordinate} has no saved result; {advice}")
        cells = [""] * len(row)
        if stored:
            with _reading():
                for cell in stored:
                    cells[cell.column - 1] = _text(cell)
        if width := width_of(cells):
            yield Row(line, cells[:width], width, gap)
        gap = not width


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return value.replace("_x000D_", "\r")
        case bool():
            return str(value).upper()
        case int() if set(cell.number_format) == {"0"}:  # A code such as 007.
            return "-" * (value < 0) + str(abs(value)).zfill(min(len(cell.number_format), 255))
        case float():
            return f"{value:.15g}"  # A spreadsheet has 15 digits. Any more are the noise of binary fractions.
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return "-" * (value < timedelta()) + f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
