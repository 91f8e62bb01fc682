"""Reads the file of `--input-file`: text, JSON, JSON Lines, CSV or TSV, also gzipped, or an Excel workbook."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Literal, TypeAlias

from msgspec.structs import asdict

from ...topology.errors import UnreadableFile
from ...topology.load.text import WINDOWS_1252, decoded, encoding_of, name_of, read_bytes, with_newlines
from ..extras import extra
from .archives import gunzip
from .delimited import delimited_table
from .json_values import json_lines, json_value
from .tables import Layout, Table

Form: TypeAlias = Literal["text", "json", "jsonl", "csv", "tsv"]
Note: TypeAlias = Callable[[str], None]

_SUFFIXES: dict[str, Form] = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_XLSX = (".xlsx", ".xlsm")
WORKBOOKS = (*_XLSX, ".xlsb", ".xls", ".ods", ".numbers")
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")
ENCODING_ADVICE = "give its encoding, as in --encoding cp1251"


def form_of(path: str) -> Form:
    return _SUFFIXES.get(PurePath(path).suffix.lower(), "text")


def read_input(
    path: str,
    form: Form | None,
    note: Note,
    *,
    encoding: str | None = None,
    layout: Layout | None = None,
    quiet: bool = False,
) -> object:
    """Read a file in `form`, or as its suffix says. `-` is standard input: JSON if it starts with { or [, or text.

    `note` is told what was assumed and, unless `quiet`, the size of a table.
    """

    def named_note(what: str) -> None:
        note(f"{name_of(path)}: {what}")

    try:
        found = _open(path, form, encoding, layout or Layout(), named_note)
        if not isinstance(found, Table):
            return found
        records = found.records()
    except UnreadableFile as error:
        raise UnreadableFile(f"{name_of(path)}: {error}") from None
    if names := found.generated_names_note():
        named_note(names)
    if not quiet:
        named_note(found.summary(len(records)))
    return records


def _open(path: str, form: Form | None, encoding: str | None, layout: Layout, note: Note) -> object:
    """A `Table`, or else the file's value."""
    inner_name = path.lower().removesuffix(".gz")
    given = _given(encoding, layout)
    if inner_name.endswith(WORKBOOKS):
        if not inner_name.endswith(_XLSX):
            raise UnreadableFile("this kind of workbook cannot be read; save it as .xlsx, or its sheet as CSV")
        _refuse_options(given & {"encoding", "delimiter"} | ({"input_format"} if form else set()), "a workbook")
        with extra("xlsx", f"reading {path}"):
            from .workbooks import workbook_table
        return workbook_table(_content(path), layout, note)

    is_unknown, form = form is None and path == "-", form or form_of(inner_name)
    require_options_fit(form, encoding, layout)
    text = _text(_content(path), encoding, note)
    if is_unknown and text.lstrip().startswith(("{", "[")):
        with suppress(UnreadableFile):
            return json_value(with_newlines(text))
        with suppress(UnreadableFile):
            return [value for _, value in json_lines(_lines(text))]
        note("it is not valid JSON, so it is taken as text; --input-format json or jsonl would say why")
    if form != "text" and text.startswith("```"):
        raise UnreadableFile("line 1: remove the Markdown fence, here and at the end")
    match form:
        case "json":
            return json_value(with_newlines(text))
        case "jsonl":
            return [value for _, value in json_lines(_lines(text))]
        case "csv" | "tsv":
            return delimited_table(_lines(text), "," if form == "csv" else "\t", layout, note)
    return with_newlines(text)


def require_options_fit(form: Form, encoding: str | None, layout: Layout) -> None:
    given = _given(encoding, layout)
    _refuse_options(given & {"sheet"} if form in ("csv", "tsv") else given - {"encoding"}, f"the form {form}")


def _given(encoding: str | None, layout: Layout) -> set[str]:
    return {name for name, value in {"encoding": encoding, **asdict(layout)}.items() if value}


def _refuse_options(names: set[str], what: str) -> None:
    if names:
        raise UnreadableFile(f"--{min(names).replace('_', '-')} does not apply to {what}")


def _content(path: str) -> bytes:
    data = read_bytes(path)
    return gunzip(data) if path.lower().endswith(".gz") else data


def _text(data: bytes, encoding: str | None, note: Note) -> str:
    if encoding is not None:
        return decoded(data, encoding, "check --encoding")
    text = decoded(data, encoding := encoding_of(data), ENCODING_ADVICE)
    note_encoding(encoding, note)
    return text


def note_encoding(encoding: str, note: Note) -> None:
    if encoding == WINDOWS_1252:
        note(f"it is not UTF-8, so it is read as Windows-1252; if that is wrong, {ENCODING_ADVICE}")
    elif encoding != "utf-8":
        note(f"it is read as {encoding.upper()}")


def _lines(text: str) -> Iterator[str]:
    """Each line with its end. `splitlines` would also cut at U+2028 and others, and `StringIO` would copy the text."""
    return (line[0] for line in _LINE.finditer(text))
