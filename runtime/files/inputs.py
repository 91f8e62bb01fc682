"""Reads the file of `--input-file`: text, JSON, JSON Lines, CSV or TSV."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Literal, NoReturn, TypeAlias

from ...topology.errors import UnreadableFile
from ...topology.load.text import read_text
from ...topology.load.toml_json_syntax import trailing_comma
from ...topology.values import MAX_DEPTH, nested_deeper
from ...topology.wording import excerpt
from .tables import BadTable, read_table

Form: TypeAlias = Literal["text", "json", "jsonl", "csv", "tsv"]

_SUFFIXES: dict[str, Form] = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_STRING_OR_BRACE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[{}]')


def form_of(path: str) -> Form:
    return _SUFFIXES.get(PurePath(path).suffix.lower(), "text")


def read_input(path: str, form: Form | None, note: Callable[[str], None]) -> object:
    """Read a file in `form`, or as its suffix says. `-` is standard input: JSON if it starts with { or [, or text."""
    if path.lower().endswith(WORKBOOKS):
        raise UnreadableFile(f"{path}: this is a workbook; save its sheet as CSV")
    name = "standard input" if path == "-" else path
    if path == "-" and sys.stdin is None:
        raise UnreadableFile(f"{name}: it is closed")
    text = read_text(name, stream=sys.stdin.buffer if path == "-" else None)
    if form is None and path == "-" and text.lstrip().startswith(("{", "[")):
        for read in (_json, _json_lines):
            with suppress(UnreadableFile):
                return read(text)
        note(f"{name} is not valid JSON, so it is taken as text")
    if (form := form or form_of(path)) != "text" and text.startswith("```"):
        raise UnreadableFile(f"{name}: line 1: remove the Markdown fence, here and at the end")
    try:
        match form:
            case "json":
                return _json(text)
            case "jsonl":
                return _json_lines(text)
            case "csv" | "tsv" as table:
                return read_table(text, "," if table == "csv" else "\t", lambda what: note(f"{name}: {what}"))
    except (UnreadableFile, BadTable) as error:
        raise UnreadableFile(f"{name}: {error}") from None
    return text


def _json_lines(text: str) -> list[object]:
    return [_json(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _json(text: str, line: int | None = None) -> object:
    """Parse with the standard library, since msgspec gives no line numbers and cannot detect a repeated key."""

    def refuse(token: str, cause: str) -> NoReturn:
        only = text.count("\n", 0, text.find(token)) + 1 if text.count(token) == 1 else None
        raise UnreadableFile(f"line {line or only}: {cause}" if line or only else cause)

    def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            key, position = _repeated_key(text)
            number = line or text.count("\n", 0, position) + 1
            raise UnreadableFile(f"line {number}: an object has the key {excerpt(key)} twice; keep one")
        return found

    if nested_deeper(text.encode(), MAX_DEPTH):
        refuse("\0", f"it is nested more than {MAX_DEPTH} deep")
    try:
        return json.loads(text, object_pairs_hook=members, parse_constant=lambda n: refuse(n, f"JSON has no {n}"))
    except json.JSONDecodeError as error:
        cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
        if (comma := trailing_comma(error)) is not None:
            cause, error = "a comma cannot come last", json.JSONDecodeError("", text, comma)
        elif error.msg == "Extra data" and line is None:
            cause = "a second value follows the first; for one value a line, give --input-format jsonl"
        raise UnreadableFile(f"line {line or error.lineno}, column {error.colno}: not valid JSON: {cause}") from None
    except ValueError:
        refuse("\0", "a number has too many digits")


def _repeated_key(text: str) -> tuple[str, int]:
    """The first key that an object repeats, and its offset. The text must be valid JSON up to that point."""
    objects: list[set[str]] = []
    for token in _STRING_OR_BRACE.finditer(text):
        if token[0] == "{":
            objects.append(set())
        elif token[0] == "}":
            objects.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in objects[-1]:
                return key, token.start()
            objects[-1].add(key)
    raise AssertionError("no key is repeated")
