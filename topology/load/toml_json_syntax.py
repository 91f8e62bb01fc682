"""Parses TOML and JSON into nodes.

tomli and `json` check the syntax and decode each scalar, but give no line numbers and cannot list repeated keys.
So `_Scanner` also walks the text. It serves both formats, since TOML's inline values nest as JSON's do.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import tomli

from .json_errors import explain
from .nodes import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, Lines, Node, Report

_SPACE = re.compile(r"(?:\s+|#.*)*+")
_STRING = r'"(?:[^"\\\n]|\\.)*+"' + r"|'[^'\n]*+'"
_KEY = re.compile(rf"{_STRING}|[\w-]+")
_SCALAR = re.compile(rf'"""(?:[^\\"]++|\\[\s\S]|"(?!""))*+"{{3,5}}|\'\'\'[\s\S]*?\'{{3,5}}|{_STRING}|[^,\]}}#\n]+')
_REPEATED = ("Cannot overwrite", "Cannot declare", "Duplicate inline")


def parse_json(text: str, report: Report) -> Node:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        plain = explain(error)
        report.stop(plain.lineno, f"not valid JSON: {plain.msg} (column {plain.colno})")
    except (RecursionError, ValueError):
        pass  # Too deep, or a number too long. The scanner below reports that with a line number.
    scanner = _Scanner(text, report, json.loads)
    try:
        return scanner.value(0)
    except ValueError as error:
        report.stop(scanner.line, f"not valid JSON: {error}")


def parse_toml(text: str, report: Report) -> Node:
    """The scanner goes first, since it enforces the limits: tomli's memory is quadratic in the parts of a key."""
    trial, document, fault = Report(report.file), None, ""
    scanner = _Scanner(text, trial, lambda token: tomli.loads(f"value = {token}")["value"])
    try:
        document = scanner.tables()
    except (ValueError, RecursionError) as error:
        fault = getattr(error, "msg", str(error))
    try:
        tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        if not (trial.problems and error.msg.startswith(_REPEATED)):
            report.stop(Lines(text).at(error.pos), f"not valid TOML: {error.msg}")
    except (RecursionError, ValueError) as error:
        document, fault = None, fault or str(error)
    report.adopt(trial)
    return document or report.stop(scanner.line, f"not valid TOML: {fault}")


class _Scanner:
    """Builds nodes with line numbers from TOML or JSON text. Raises `ValueError` at text that it cannot read."""

    def __init__(self, text: str, report: Report, decode: Callable[[str], Any]) -> None:
        self._text = text
        self._lines = Lines(text)
        self._report = report
        self._decode = decode
        self._position = self._values = 0
        self._implied: set[Node] = set()
        """Tables created implicitly, as `a` is by `[a.b]`. TOML lets each still get a header of its own later."""

    @property
    def line(self) -> int:
        return self._lines.at(self._position)

    def tables(self) -> Node:
        """Read a whole TOML document."""
        document = table = Node({}, 1)
        depth = 0
        while self._skip() < len(self._text):
            if self._take("[["):
                table, depth = self._header(document, "]]")
            elif self._take("["):
                table, depth = self._header(document, "]")
            else:
                self._member(table, depth)
        return document

    def value(self, depth: int) -> Node:
        start, line = self._skip(), self.line
        self._count(depth)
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

    def _header(self, document: Node, closer: str) -> tuple[Node, int]:
        members, key, line, depth = self._dotted_key(document, 0)
        self._count(depth)
        self._take(closer)
        table, earlier = Node({}, line), members.get(key)
        if closer == "]]" and earlier and isinstance(earlier.value, list):
            earlier.value.append(table)
        elif closer == "]" and earlier and earlier in self._implied:
            self._implied.remove(earlier)
            earlier.line, table = line, earlier
        else:
            self._report.put(members, key, table if closer == "]" else Node([table], line))
        return table, depth

    def _member(self, table: Node, depth: int) -> None:
        members, key, line, depth = self._dotted_key(table, depth)
        if not self._take("=") and not self._take(":"):
            raise ValueError(f"{key!r} has no value")
        node = self.value(depth)
        node.line = line
        self._report.put(members, key, node)

    def _dotted_key(self, table: Node, depth: int) -> tuple[dict[str, Node], str, int, int]:
        """Read `a.b.c`, and give the members of `a.b`, the key `c`, its line and its depth."""
        while True:
            token, line, depth = self._match(_KEY), self.line, depth + 1
            key = self._decode(token) if token[0] in "\"'" else token
            if not self._take("."):
                return table.value, key, line, depth
            self._count(depth)
            inner = table.value.get(key)
            if inner and isinstance(inner.value, list) and inner.value:
                inner = inner.value[-1]
            if inner is None or not isinstance(inner.value, dict):
                inner = Node({}, line)
                self._implied.add(inner)
                self._report.put(table.value, key, inner)
            table = inner

    def _count(self, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            self._report.stop(self.line, TOO_DEEP if depth > MAX_DEPTH else TOO_MANY)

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
