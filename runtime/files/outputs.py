"""Writes the file of `--output`: text, JSON, JSON Lines, CSV or TSV. The file is replaced atomically."""

import gzip
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ...actors.errors import Refused
from ...topology.values import Json, as_text, decode
from .inputs import WORKBOOKS, Form, form_of

STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")

_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"
_NUMBER = r"[+-]?\d+(?:[.,]\d+)*(?:[eE][+-]?\d+)?"
# Matches where a spreadsheet would see a formula start. That includes after a ; or a tab inside a value, since a
# spreadsheet that splits on that delimiter ignores our quotes.
_FORMULA = re.compile(rf'\A(?!{_NUMBER}\Z)(?=\s*{_SIGN}|[\t\r])|(?<=[;\t])(?! *{_NUMBER}(?:[;\t]|\Z))(?=[ "]*{_SIGN})')
# A leading #, ` or U+FEFF is quoted too, or it could be read as a comment, a Markdown fence or a byte order mark.
_NEEDS_QUOTES = re.compile(r'[,;\t|"\r\n]|\A[#`\ufeff]')


def require_writable(path: str, store: str) -> None:
    """Refuse a path that cannot be written. Called before the run, so that no paid output is lost."""
    target = Path(os.path.realpath(path))
    if path.lower().removesuffix(".gz").endswith(WORKBOOKS):
        raise Refused(f"cannot write {path}: tellask writes no workbooks; use .csv, which a spreadsheet opens")
    if any(is_same_file(path, os.path.realpath(store) + end) for end in ("", "-wal", "-shm", "-journal")):
        raise Refused(f"cannot write {path}: it is the store's file")
    if target.is_dir() or path.endswith(("/", os.sep)):
        raise Refused(f"cannot write {path}: it is a folder")
    if not target.exists() and not target.parent.is_dir():
        raise Refused(f"cannot write {path}: its folder does not exist")
    needed = [target, target.parent] if target.is_file() else [target] if target.exists() else [target.parent]
    if not all(os.access(each, os.W_OK) for each in needed):
        raise Refused(f"cannot write {path}: it or its folder is read-only")


def is_same_file(path: str, other: str) -> bool:
    """Also through a link, and if neither exists yet."""
    try:
        return os.path.samefile(path, other)
    except OSError:
        return os.path.realpath(path) == os.path.realpath(other)


def is_special(path: str) -> bool:
    """Whether it is a pipe or a device, which cannot be replaced or read again."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def write_atomically(path: str, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """The system's error does not say what was being written. One without a number has been named already."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(f"cannot write {name}: {error.strerror}") from None


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` in one step, if the block ends well."""
    if is_special(path):
        with naming_errors(path), open(path, "wb") as special:
            yield special
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with naming_errors(path):
            with temporary.open("xb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(target, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_output(path: str, output: Json) -> None:
    inner_name = path.lower().removesuffix(".gz")
    data = _render(inner_name, output).encode()
    write_atomically(path, data if inner_name == path.lower() else gzip.compress(data, 6, mtime=0))


def _render(path: str, output: Json) -> str:
    form, data = form_of(path), bytes(output)
    if form == "text" and data.startswith(b'"'):
        return as_text(output).removesuffix("\n") + "\n"
    if form in ("text", "json"):
        return msgspec.json.format(data, indent=2).decode() + "\n"
    value = decode(output)
    items = value if isinstance(value, list) else [] if value is None else [value]
    if form == "jsonl":
        return msgspec.json.Encoder().encode_lines(items).decode()
    records = [item if isinstance(item, dict) else {} if item is None else {"value": item} for item in items]
    columns = list({name: None for record in records for name in record})
    if not columns:
        return ""
    rows = [[_cell(name) for name in columns], *([_cell(record.get(name)) for name in columns] for record in records)]
    # A value with tabs and newlines looks like several rows. A quoted header tells the reader that it is one value.
    all_quoted = form == "tsv" and any("\t" in cell and ("\n" in cell or "\r" in cell) for row in rows for cell in row)
    return "".join(_line(row, form, all_quoted=all_quoted) for row in rows)


def table_line(values: Iterable[object], form: Form) -> str:
    """One row, for a table whose other rows are not known."""
    return _line(map(_cell, values), form, all_quoted=form == "tsv")


def _line(cells: Iterable[str], form: Form, *, all_quoted: bool) -> str:
    return (("," if form == "csv" else "\t").join(_quoted(cell, always=all_quoted) for cell in cells) or '""') + "\r\n"


def _cell(value: Any) -> str:
    """The text of a cell. An apostrophe is put before anything that a spreadsheet would run as a formula."""
    text = value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()
    return _FORMULA.sub("'", text)


def _quoted(cell: str, *, always: bool) -> str:
    return '"' + cell.replace('"', '""') + '"' if always or _NEEDS_QUOTES.search(cell) else cell
