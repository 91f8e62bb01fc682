"""The file that a batch reads: what is known of it when the batch begins, and the source that streams it."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from ...actors.agents.flow.streaming.contexts import Item, SourceContext
from ...topology.errors import UnreadableFile
from ...topology.load.text import cause_of, encoding_of, name_of
from ..files.inputs import WORKBOOKS, Form, Note, form_of, note_encoding, read_input, require_options_fit
from ..files.outputs import is_special
from ..files.tables import Layout
from .records import MARK_ERRORS, Record, lines_of, records_of

_BLOCK = 1 << 20


class InputFile(Struct, frozen=True, kw_only=True):
    """It is logged in the batch's input, so that a resumed batch reads the file in the same way."""

    path: str
    form: Form | None
    """None for a workbook."""
    encoding: str | None
    layout: Layout
    is_gzipped: bool = False
    checksum: int | None = None
    """None for a pipe, which can be read only once."""
    lines: int = 0

    @classmethod
    def examine(cls, path: str, form: Form | None, encoding: str | None, layout: Layout, note: Note) -> Self:
        """Refuse a file that cannot be read as a whole. `note` is told what was assumed."""
        name, is_pipe = path.lower().removesuffix(".gz"), path == "-" or is_special(path)
        if form is None and not name.endswith(WORKBOOKS):
            form = "jsonl" if is_pipe and form_of(name) == "text" else form_of(name)
        file = cls(path=path, form=form, encoding=encoding, layout=layout, is_gzipped=name != path.lower())
        with file._naming_errors():
            if form:
                require_options_fit(form, encoding, layout)
            if form == "text":
                note(f"{name_of(path)}: each line is a record, as text; give --input-format if it has another form")
            if is_pipe:
                return file
            checksum, lines, found = file._survey()
        if encoding is None and file._is_streamed:
            note_encoding(encoding := found, lambda what: note(f"{path}: {what}"))
        file = replace(file, encoding=encoding, checksum=checksum, lines=lines)
        next(file._records(1, note), None)
        return replace(file, path=os.path.abspath(path))

    def require_unchanged(self) -> None:
        with self._naming_errors():
            if self.checksum is not None and self._survey()[0] != self.checksum:
                raise UnreadableFile(
                    "it has changed since the batch began; put it back, give the original with --each, "
                    "or start a new batch with --reuse"
                )

    def items(self, ctx: SourceContext[Any], note: Note) -> Iterator[Item]:
        """A pipe gives no cursors, so the map checks what it reads again."""
        line, count = ctx.cursor or (1, 0)
        is_pipe = self.checksum is None
        for value, error, next_line in self._records(line, note if is_pipe else lambda _: None):
            count += 1
            if is_pipe or next_line is None:
                yield Item(value, None, None, error)
            else:
                yield Item(value, (next_line, count), count + max(self.lines - next_line + 1, 0), error)

    @property
    def _is_streamed(self) -> bool:
        return self.form not in (None, "json")

    def _records(self, first_line: int, note: Note) -> Iterator[Record]:
        if self.form is None or not self._is_streamed:
            values = read_input(self.path, self.form, note, encoding=self.encoding, layout=self.layout)
            if not isinstance(values, list):
                raise UnreadableFile(f"{name_of(self.path)}: it must hold a list, with an item for each record")
            yield from (Record(value, None, n + 1) for n, value in enumerate(values, 1) if n >= first_line)
            return
        with self._naming_errors(), self._open() as binary:
            lines = lines_of(io.TextIOWrapper(binary, self.encoding or "utf-8", MARK_ERRORS, newline=""))
            yield from records_of(
                lines, self.form, self.layout, first_line, lambda what: note(f"{name_of(self.path)}: {what}")
            )

    def _survey(self) -> tuple[int, int, str]:
        """Its checksum, its number of lines, and the encoding of its first block that is not plain ASCII."""
        checksum, feeds, returns, encoding, last = 0, 0, 0, None, b""
        with self._open() as binary:
            while block := binary.read(_BLOCK) + binary.readline(_BLOCK):
                checksum, last = zlib.crc32(block, checksum), block[-1:]
                feeds += block.count(b"\n")
                returns += 0 if feeds else block.count(b"\r")
                if encoding is None and (not block.isascii() or b"\0" in block[:400]):
                    encoding = encoding_of(block)
        lines = (feeds or returns) + (last not in b"\r\n\0")
        return checksum, lines if self._is_streamed else 0, encoding or "utf-8"

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        """Standard input gets a reader of its own, since a thread that is blocked in `sys.stdin` stops an exit."""
        with ExitStack() as stack:
            file: Any = stack.enter_context(open(os.dup(0) if self.path == "-" else self.path, "rb", _BLOCK))
            yield io.BufferedReader(gzip.GzipFile(fileobj=file), _BLOCK) if self.is_gzipped else file

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            cause = f"it is damaged, cut short, or not in gzip's format: {error}"
        except (UnreadableFile, UnicodeError) as error:
            cause = str(error)
        except (OSError, ValueError) as error:
            cause = cause_of(self.path, error)
        else:
            return
        raise UnreadableFile(f"{name_of(self.path)}: {cause}")
