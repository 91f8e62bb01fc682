"""`Node`, the tree that files and Python objects are both read as, and `Report`, which collects mistakes."""

import bisect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from ..errors import Problem, TopologyError
from ..wording import excerpt

MAX_DEPTH = 64
TOO_DEEP = f"this is nested more than {MAX_DEPTH} levels deep"
MAX_VALUES = 500_000
TOO_MANY = f"the file has more than the limit of {MAX_VALUES:,} values"
MAX_PROBLEMS = 100
"""Finding what was meant compares a name with all the others, so mistakes without end would take quadratic time."""

BAD: Any = object()
"""Replaces a value whose mistake has been reported. Code that meets it must not report a second error."""

Path: TypeAlias = tuple[str | int, ...]


@dataclass(eq=False, slots=True)
class Node:
    """A value and its line. Parsed lists and dicts hold nodes. Items of Python objects are wrapped on access."""

    value: Any
    line: int | None = None
    """For a member of a mapping, the line of its key."""
    spelling: str | None = None
    """The source text of an unquoted YAML scalar, so that `name: 1.10` can be read as the string "1.10"."""
    source: tuple[tuple[int, str], ...] = ()
    """For a string that spans several lines of the file: each of those lines, with its number."""

    def members(self) -> dict[Any, "Node"] | None:
        return {key: _wrap(item) for key, item in self.value.items()} if isinstance(self.value, Mapping) else None

    def items(self) -> list["Node"] | None:
        return [_wrap(item) for item in self.value] if isinstance(self.value, list | tuple) else None

    def line_of(self, text_line: int | None) -> int | None:
        """Map a line number within this node's string to a line number in the file, or else give the node's line."""
        lines = self.value.split("\n") if isinstance(self.value, str) else []
        if text_line is None or text_line > len(lines) or not (wanted := lines[text_line - 1].strip()):
            return self.line
        found = [number for number, text in self.source if wanted in text]
        earlier = sum(wanted in text for text in lines[: text_line - 1])
        return found[earlier] if earlier < len(found) else self.line

    def describe(self) -> str:
        match self.value:
            case None:
                return "nothing"
            case str():
                return f"the text {excerpt(self.value)}"
            case bool():
                return str(self.value).lower()
            case int() if self.value.bit_length() > 64:
                return "so large a number"
            case int() | float():
                return self.spelling or str(self.value)
            case list() | tuple():
                return "a list"
            case Mapping():
                return "a mapping"
            case type():
                return f"the class {self.value.__name__}"
        return f"a value of type {type(self.value).__name__}"


def _wrap(value: Any) -> Node:
    return value if isinstance(value, Node) else Node(value)


class Lines:
    """Finds the line of a position in a text."""

    def __init__(self, text: str) -> None:
        self._starts = [0, *(match.end() for match in re.finditer("\n", text.rstrip("\n")))]
        self.texts = text.split("\n")

    def at(self, position: int) -> int:
        return bisect.bisect_right(self._starts, position)

    def between(self, start: int, end: int) -> tuple[tuple[int, str], ...]:
        first, last = self.at(start), self.at(end - 1)
        return tuple((number, self.texts[number - 1]) for number in range(first, last + 1)) if last > first else ()


class Report:
    """Collects the mistakes in one topology, so that they can all be raised together."""

    def __init__(self, file: str | None = None) -> None:
        self.file = file
        self.problems: list[Problem] = []
        self.structure_known = True
        """False once a mistake hides which agents run which others. Checks that need that structure are skipped."""
        self._seen: set[tuple[Node, str]] = set()

    def add(self, node: Node, path: Path, message: str, line: int | None = None) -> Any:
        """Record a mistake and return `BAD`. A node that several YAML aliases refer to is reported only once."""
        if node.value is not BAD and (node, message) not in self._seen:
            self._seen.add((node, message))
            where = "".join(f"[{part}]" if isinstance(part, int) else f".{_show(part)}" for part in path)[1:]
            self.problems.append(Problem(self.file, line or node.line, f"{where}: {message}" if where else message))
            if len(self.problems) > MAX_PROBLEMS:
                self.stop(self.problems.pop().line, f"checking stops here, at the limit of {MAX_PROBLEMS} mistakes")
        return BAD

    def adopt(self, other: "Report") -> None:
        """Take over the mistakes of a trial reading."""
        self.problems += other.problems
        self.structure_known &= other.structure_known

    def put(self, members: dict[str, Node], key: str, node: Node) -> None:
        """Add a member to a parsed mapping. If the key is there already, report the duplicate instead."""
        if (first := members.setdefault(key, node)) is not node:
            self.structure_known = False
            self.add(Node(None, node.line), (), f"{excerpt(key)} is given twice, first on line {first.line}; keep one")

    def stop(self, line: int | None, message: str) -> NoReturn:
        """Raise `TopologyError` now, for a mistake that makes the rest of the file unreadable."""
        last = Problem(self.file, line, message)
        raise TopologyError([*(problem for problem in self.problems if problem != last), last]) from None

    def raise_if_any(self) -> None:
        if self.problems:
            raise TopologyError(self.problems)


def _show(key: str) -> str:
    return key if key.isprintable() and 0 < len(key) <= 80 else excerpt(key)
