"""Parses TOML and JSON into nodes.

The standard library checks the syntax and decodes each scalar, but gives no line numbers and cannot list repeated keys.
So `_Scanner` also walks the text. It serves both formats, since TOML's inline values nest as JSON's do.
"""

import json
import re
import tomllib
from collections.abc import Callable
from typing import Any

from .nodes import MAX_DEPTH, TOO_DEEP, Lines, Node, Report

_SPACE = re.compile(r"(?:\s+|#.*)*+")
_STRING = r'"(?:[^"\\\n]|\\.)*+"' + r"|'[^'\n]*+'"
_KEY = re.compile(rf"{_STRING}|[\w-]+")
_SCALAR = re.compile(rf'"""(?:[^\\]|\\[\s\S])*?"{{3,5}}|\'\'\'[\s\S]*?\'{{3,5}}|{_STRING}|[^,\]}}#\n]+')
_LOCATION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)")
_TRAILING_COMMA = re.compile(r",\s*[]}]")
_REPEATED = ("Cannot overwrite", "Cannot declare", "Duplicate inline")


def trailing_comma(error: json.JSONDecodeError) -> int | None:
    """The position of a trailing comma that caused `error`. Before 3.13, Python points at the bracket after it."""
    comma = error.doc.rfind(",", 0, error.pos + 1)
    found = _TRAILING_COMMA.match(error.doc, comma) if comma >= 0 else None
    return comma if found and error.pos < found.end() else None


def parse_json(text: str, report: Report) -> Node:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        lines, after = Lines(text), text[error.pos :]
        if (comma := trailing_comma(error)) is not None:
            report.stop(lines.at(comma), "not valid JSON: a comma cannot come last")
        reason = "it has no comments" if after.startswith(("//", "/*", "#")) else error.msg.removesuffix(" at")
        report.stop(lines.at(error.pos), f"not valid JSON: {reason} (column {error.colno})")
    except (RecursionError, ValueError):
        pass  # Too deep, or a number too long. The scanner below reports that with a line number.
    scanner = _Scanner(text, report, json.loads)
    try:
        return scanner.value(0)
    except ValueError as error:
        report.stop(scanner.line, f"not valid JSON: {error}")


def parse_toml(text: str, report: Report) -> Node:
    refusal: tuple[int | None, str] | None = None
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        location = _LOCATION.search(str(error))
        line = int(location[1]) if location and location[1] else Lines(text).at(len(text))
        refusal = (line, f"not valid TOML: {_LOCATION.sub('', str(error))}")
        if not str(error).startswith(_REPEATED):
            report.stop(*refusal)
    except (RecursionError, ValueError):
        refusal = (None, "not valid TOML: a value is too long or too deeply nested")
    scanner = _Scanner(text, report, lambda token: tomllib.loads(f"value = {token}")["value"])
    try:
        document = scanner.tables()
    except ValueError as error:
        report.stop(scanner.line, f"not valid TOML: {_LOCATION.sub('', str(error))}")
    if refusal and not report.problems:
        report.stop(*refusal)
    return document


class _Scanner:
    """Builds nodes with line numbers from TOML or JSON text. Raises `ValueError` at text that it cannot read."""

    def __init__(self, text: str, report: Report, decode: Callable[[str], Any]) -> None:
        self._text = text
        self._lines = Lines(text)
        self._report = report
        self._decode = decode
        self._position = 0
        self._implied: set[Node] = set()
        """Tables created implicitly, as `a` is by `[a.b]`. TOML lets each still get a header of its own later."""

    @property
    def line(self) -> int:
        return self._lines.at(self._position)

    def tables(self) -> Node:
        """Read a whole TOML document."""
        document = table = Node({}, 1)
        while self._skip() < len(self._text):
            if self._take("[["):
                table = self._header(document, "]]")
            elif self._take("["):
                table = self._header(document, "]")
            else:
                self._member(table, 0)
        return document

    def value(self, depth: int) -> Node:
        start, line = self._skip(), self.line
        if depth > MAX_DEPTH:
            self._report.stop(line, TOO_DEEP)
        if self._take("["):
            node = Node([], line)
            while not self._take("]"):
                node.value.append(self.value(depth + 1))
                self._take(",")
        elif self._take("{"):
            node = Node({}, line)
            while not self._take("}"):
                self._member(node, depth)
                self._take(",")
        else:
            node = Node(self._decode(self._match(_SCALAR)), line, source=self._lines.between(start, self._position))
        return node

    def _header(self, document: Node, closer: str) -> Node:
        members, key, line = self._dotted_key(document)
        self._take(closer)
        table, earlier = Node({}, line), members.get(key)
        if closer == "]]" and earlier and isinstance(earlier.value, list):
            earlier.value.append(table)
        elif closer == "]" and earlier and earlier in self._implied:
            self._implied.remove(earlier)
            earlier.line, table = line, earlier
        else:
            self._report.put(members, key, table if closer == "]" else Node([table], line))
        return table

    def _member(self, table: Node, depth: int) -> None:
        members, key, line = self._dotted_key(table)
        if not self._take("=") and not self._take(":"):
            raise ValueError(f"{key!r} has no value")
        node = self.value(depth + 1)
        node.line = line
        self._report.put(members, key, node)

    def _dotted_key(self, table: Node) -> tuple[dict[str, Node], str, int]:
        """Read `a.b.c`, and give the members of `a.b`, the key `c` and the line."""
        for _ in range(MAX_DEPTH):
            token, line = self._match(_KEY), self.line
            key = self._decode(token) if token[0] in "\"'" else token
            if not self._take("."):
                return table.value, key, line
            inner = table.value.get(key)
            if inner and isinstance(inner.value, list) and inner.value:
                inner = inner.value[-1]
            if inner is None or not isinstance(inner.value, dict):
                inner = Node({}, line)
                self._implied.add(inner)
                self._report.put(table.value, key, inner)
            table = inner
        raise ValueError(TOO_DEEP)

    def _skip(self) -> int:
        if space := _SPACE.match(self._text, self._position):
            self._position = space.end()
        return self._position

    def _take(self, mark: str) -> bool:
        found = self._text.startswith(mark, self._skip())
        self._position += len(mark) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._skip())
        if found is None:
            raise ValueError("expected a key" if pattern is _KEY else "expected a value")
        self._position = found.end()
        return found[0]
