"""`--output`: a run's output as text, JSON, JSON Lines, CSV or TSV. A file is replaced whole, or not at all."""

import csv
import io
import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ...actors.errors import Refused
from ...topology.values import Json, as_text, decode
from .inputs import form_of

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)*(?:[eE][+-]?\d+)?")


def require_writable(path: str) -> None:
    """Asked before the work, so that none is paid for in vain."""
    target = Path(os.path.realpath(path))
    if target.is_dir() or path.endswith(("/", os.sep)):
        raise Refused(f"cannot write {path}: it is a folder")
    if not target.exists() and not target.parent.is_dir():
        raise Refused(f"cannot write {path}: its folder does not exist")
    needed = [target, target.parent] if target.is_file() else [target] if target.exists() else [target.parent]
    if not all(os.access(each, os.W_OK) for each in needed):
        raise Refused(f"cannot write {path}: it or its folder is read-only")


def write_atomically(path: str, data: bytes) -> None:
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device cannot be replaced.
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def write_output(path: str, output: Json) -> None:
    write_atomically(path, _render(path, output).encode())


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
    table = io.StringIO()
    if columns:
        rows = [columns, *([record.get(name) for name in columns] for record in records)]
        csv.writer(table, "excel" if form == "csv" else "excel-tab").writerows(map(_cell, row) for row in rows)
    return table.getvalue()


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula. An apostrophe before it keeps it text."""
    if not isinstance(value, str):
        return "" if value is None else msgspec.json.encode(value).decode()
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
