"""A batch's output, with a line for each record, once and in order.

The log is the truth, and the file is derived from it. The sink's cursor says what the file held at the last delivery.
A resumed batch cuts the file back to that, or, if the file does not begin with it, writes it again from the log.
"""

import gzip
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import msgspec

from ...actors.agents.flow.items import settled
from ...actors.agents.flow.streaming.contexts import SinkContext
from ...actors.errors import AgentError
from ...actors.log.events import ItemFinished
from ...actors.log.result import Result
from ...topology.values import decode
from ..files.inputs import form_of
from ..files.outputs import is_special, naming_errors, replacing, table_line
from ..system import System
from .results import results_of

_COLUMNS = ("status", "input", "output", "error")
_BLOCK = 1 << 20


class _Written(NamedTuple):
    records: int = 0
    size: int = 0
    checksum: int = 0
    is_stale: bool = False
    """Whether a record in it has been retried since."""

    def then(self, data: bytes, records: int = 1) -> "_Written":
        return _Written(self.records + records, self.size + len(data), zlib.crc32(data, self.checksum), self.is_stale)


class OutputFile:
    """Its methods block. Only a sink may touch the file before the end, since only then is the session this process's.

    Without a `path` it goes to `stream`. What cannot be cut back, or appended to, is written at the end.
    """

    def __init__(self, system: System, path: str | None, stream: Callable[[bytes], None], *, is_new: bool) -> None:
        name = (path or "").lower()
        self._system, self._path, self._stream = system, path, stream
        self._form, self._is_gzipped = form_of(name.removesuffix(".gz")), name.endswith(".gz")
        self._is_regular = path is not None and not is_special(path)
        self._is_written_at_end = self._is_gzipped or self._form == "json" or not (is_new or self._is_regular)
        self._file: BinaryIO | None = None
        self._written: _Written | None = None
        self._pending: list[bytes] = []

    def sink(self, ctx: SinkContext[Any], result: dict[str, Any]) -> _Written | None:
        if self._is_written_at_end:
            return None
        try:
            with naming_errors(self._path or "to standard output"):
                return self._add(ctx, result)
        except OSError as error:  # A full disk or a closed pipe needs no traceback.
            raise AgentError(str(error)) from None

    def finish(self, run: Result) -> None:
        """The run has stopped. If it has completed or is cancelled, leave all the output that it will ever have."""
        if self._file:
            # Unless the run has completed, this would only repeat the error that has stopped the sink.
            errors = naming_errors(self._file.name) if run.status == "completed" else suppress(OSError)
            with errors, self._file:
                if self._is_regular:
                    os.fsync(self._file.fileno())
        if run.status in ("completed", "cancelled") and (self._written is None or self._written.is_stale):
            results = results_of(self._system, run)
            if first := next(results, None):
                self._write_again(chain([first], results))
            elif run.status == "completed":
                self._write_again(())

    def _add(self, ctx: SinkContext[Any], result: dict[str, Any]) -> _Written:
        if ctx.retried and self._written is None:  # The file is left as it is until it is replaced.
            return _Written(*ctx.cursor or ())._replace(is_stale=True)
        written = self._written or self._open(ctx)
        if ctx.retried:
            written = written._replace(is_stale=True)
        elif ctx.index == written.records:  # A file that was written again from the log may be ahead.
            self._pending.append(line := self._line(result))
            written = written.then(line)
        self._written = written
        if not ctx.more:
            self._flush()
        return written

    def _open(self, ctx: SinkContext[Any]) -> _Written:
        written = _Written(*ctx.cursor or ())
        if self._path is not None:
            if ctx.index and not (written.records and self._begins_with(self._path, written)):
                run = self._system.status(ctx.session, ctx.run).get()
                written = self._write_again(results_of(self._system, run))._replace(is_stale=written.is_stale)
            self._file = open(self._path, "ab")  # noqa: SIM115
            if self._is_regular:
                self._file.truncate(written.size)
        if not written.size:
            self._pending.append(header := self._header())
            written = written.then(header, 0)
        return written

    def _begins_with(self, path: str, written: _Written) -> bool:
        """The header is compared too, since the same bytes are wrong under another ending."""
        size = checksum = 0
        with suppress(FileNotFoundError), open(path, "rb") as file:
            if not file.peek(100).startswith(self._header() or b"{"):
                return False
            while block := file.read(min(_BLOCK, written.size - size)):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
        return (size, checksum) == (written.size, written.checksum)

    def _flush(self) -> None:
        data, self._pending = b"".join(self._pending), []
        if self._file is None:
            self._stream(data)
        else:
            self._file.write(data)
            self._file.flush()

    def _write_again(self, results: Iterable[ItemFinished]) -> _Written:
        written = _Written(-1)
        with nullcontext() if self._path is None else replacing(self._path) as file:
            zipped = gzip.GzipFile("", "wb", 6, file, 0) if file and self._is_gzipped else None
            with zipped or nullcontext(file) as target:
                for data in self._content(results):
                    (target.write if target else self._stream)(data)
                    written = written.then(data)
        return written

    def _content(self, results: Iterable[ItemFinished]) -> Iterator[bytes]:
        """The header, and then each record."""
        lines = (self._line(decode(settled(each.input_json, each.output_json, each.error))) for each in results)
        if self._form == "json":
            yield b"["
            yield from (b"%s\n  %s" % (b"," * bool(number), line[:-1]) for number, line in enumerate(lines))
            yield b"\n]\n"
        else:
            yield self._header()
            yield from lines

    def _header(self) -> bytes:
        return table_line(_COLUMNS, self._form).encode() if self._form in ("csv", "tsv") else b""

    def _line(self, result: dict[str, Any]) -> bytes:
        if self._form in ("csv", "tsv"):
            return table_line(map(result.get, _COLUMNS), self._form).encode()
        return msgspec.json.encode(result) + b"\n"
