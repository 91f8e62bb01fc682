"""Parses YAML into nodes, from the parser's events: no tag constructs an object, and size limits apply early."""

import re
from dataclasses import replace
from typing import Any, NoReturn

import yaml

from ..wording import excerpt, suggest
from .indentation import misplaced
from .keys import AGENT_KEYS, TOP_KEYS
from .nodes import BAD, MAX_DEPTH, TOO_DEEP, Lines, Node, Report

MAX_ALIASED = 100_000
"""How many values aliases may add to a file. Nested aliases could otherwise expand exponentially."""

_STANDARD = "tag:yaml.org,2002:"
_TAGS = (None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge")))
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_HEX_OR_OCTAL = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_KEY = re.compile(r"( *)([\w-]+):(?: +(.*)|$)")
_BROKEN_KEY = re.compile(r" *(?:- +)?([\w-]+)(:\xa0|:(?=\S)|\s+)\s*(\S.*)")
_QUOTE_STAR = 'text that starts with * must be in quotes, as in cron: "*/5 * * * *", or YAML takes it for an alias'
_QUOTE_TEMPLATE = "text that starts with {{ must be in quotes, or YAML takes it for a mapping"


def parse_yaml(text: str, report: Report) -> Node:
    return _Builder(text, report).document()


def _plain_value(spelling: str) -> Any:
    """What an unquoted scalar means in YAML 1.2, where `no`, `1:30` and dates are text."""
    word = spelling.lower()
    if word in _WORDS:
        return _WORDS[word]
    if len(word) > 400:
        return spelling
    if _INTEGER.fullmatch(word):
        return int(word)
    if _HEX_OR_OCTAL.fullmatch(spelling):
        return int(word, 0)
    if word in (".nan", ".inf", "+.inf", "-.inf"):
        return float(word.replace(".", ""))
    return float(word) if _FLOAT.fullmatch(word) else spelling


class _Builder:
    def __init__(self, text: str, report: Report) -> None:
        self._lines = Lines(text)
        self._report = report
        self._events = yaml.parse(text, Loader=yaml.SafeLoader)
        self._line = 1
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._size = 0
        self._aliased = 0
        self._keys_seen: list[tuple[int, str, int]] = []
        """The depth, name and line of each key read so far. Used to explain a syntax error."""

    def document(self) -> Node:
        document = Node(None)
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if document.value is None:
                    document = node
                elif node.value is not None:
                    self._report.stop(node.line, "a second YAML document starts here, but a file holds one topology")
        return document

    def _next(self) -> Any:
        try:
            event: Any = next(self._events)
        except yaml.MarkedYAMLError as error:
            self._explain(error)
        except yaml.reader.ReaderError as error:
            self._report.stop(
                self._lines.at(error.position), f"YAML does not allow the character U+{error.character:04X}"
            )
        except (ValueError, OverflowError) as error:  # PyYAML does not check the range of an escape such as \UFFFFFFFF.
            self._report.stop(self._line, f"not valid YAML: {error}")
        self._line = self._lines.at(event.start_mark.index)
        return event

    def _node(self, event: Any, depth: int) -> Node:
        line, size_before = self._line, self._size
        if depth > MAX_DEPTH:
            self._report.stop(line, TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor))
        self._size += 1
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([], line)
            while not isinstance(item := self._next(), yaml.SequenceEndEvent):
                node.value.append(self._node(item, depth + 1))
        else:
            node = Node(self._mapping(depth), line)
        if event.tag not in _TAGS:
            message = f"the YAML tag {event.tag.replace(_STANDARD, '!!')!r} is not supported; if it is text, quote it"
            node = Node(self._report.add(node, (), message), line)
        if event.anchor is not None:
            self._anchors[event.anchor] = (node, self._size - size_before)
        return node

    def _scalar(self, event: Any) -> Node:
        source = self._lines.between(event.start_mark.index, event.end_mark.index)
        if event.tag in ("!", _STANDARD + "str") or (event.style and event.tag is None):
            return Node(event.value, self._line, source=source)
        return Node(_plain_value(event.value), self._line, event.value, source)

    def _alias(self, name: str) -> Node:
        if name not in self._anchors:
            self._report.stop(self._line, f"no anchor &{name} ends above this alias{suggest(name, self._anchors)}")
        node, size = self._anchors[name]
        self._size += size
        self._aliased += size
        if self._aliased > MAX_ALIASED:
            self._report.stop(self._line, f"the aliases expand to more than {MAX_ALIASED:,} values")
        return replace(node, line=self._line)

    def _mapping(self, depth: int) -> Any:
        members: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        broken = False
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            key = self._node(event, depth + 1)
            name = key.value if key.spelling is None else key.spelling
            if isinstance(name, str):
                self._keys_seen.append((depth, name, self._line))
            value = replace(self._node(self._next(), depth + 1), line=key.line)
            if not isinstance(name, str):
                broken = True
                self._report.add(key, (), _QUOTE_TEMPLATE if isinstance(name, dict) else "a key must be text")
            elif key.spelling == "<<":
                for base in value.items() or [value]:
                    if isinstance(base.value, dict):
                        merged = base.value | merged
                    else:
                        self._report.add(base, (), f"'<<' merges mappings, not {base.describe()}")
            else:
                self._report.put(members, name, value)
        return BAD if broken else merged | members

    def _explain(self, error: Any) -> NoReturn:
        line = self._lines.at(error.problem_mark.index)
        opened = self._lines.at(error.context_mark.index) if error.context_mark else line
        problem, context = str(error.problem), error.context or ""
        text = self._lines.texts[line - 1]
        if "'\\t'" in problem:
            self._report.stop(line, "YAML does not allow a tab here; use spaces")
        if re.match(r"\s*(- +|[\w-]+: +)\{[{%]", text):
            self._report.stop(line, _QUOTE_TEMPLATE)
        if "scanning an alias" in context:
            self._report.stop(line, _QUOTE_STAR)
        if "quoted scalar" in context and "unexpected" in problem:
            self._report.stop(opened, "not valid YAML: the quote that opens here is never closed")
        if "simple key" in context:
            self._stop_at_colon(opened)
        # If a mapping's first line lacks ': ', YAML reads it as text and fails only at the next line's colon.
        above = self._lines.texts[self._line - 1].partition(" #")[0]
        if "mapping values" in problem and self._line < line and not re.search(r":( |$)", above):
            self._stop_at_colon(self._line)
        if context.startswith("while parsing a flow") and opened != line:
            self._report.stop(opened, f"not valid YAML: the bracket that opens here is still open on line {line}")
        hint = ""
        if "mapping values" in problem and text.rstrip().count(": ") + text.rstrip().endswith(":") > 1:
            hint = "; text that holds ': ' must be in quotes"
        elif "block" in context or "mapping values" in problem:
            self._stop_at_indentation(line)
            hint = "; check the quotes and the indentation"
        self._report.stop(line, f"not valid YAML: {problem}{hint}")

    def _stop_at_colon(self, line: int) -> NoReturn:
        found = _BROKEN_KEY.match(self._lines.texts[line - 1])
        advice = "expected 'key: value' here; is the colon missing?"
        if found and ":" in found[2]:
            advice = f"a plain space must follow the colon; write {excerpt(f'{found[1]}: {found[3]}')}"
        elif found and (found[1] in AGENT_KEYS or found[1] in TOP_KEYS):
            advice += f" Write {excerpt(f'{found[1]}: {found[3]}')}"
        self._report.stop(line, f"not valid YAML: {advice}")

    def _stop_at_indentation(self, error_line: int) -> None:
        """Raise if the syntax error is at, or just after, an agent's key that is indented unlike the others."""
        section = agent = column = None
        for depth, name, line in self._keys_seen:
            found = _KEY.match(self._lines.texts[line - 1])
            if depth == 0 and name in TOP_KEYS:
                section = name
            elif section != "agents" or found is None or found[2] != name:
                continue
            elif depth < 2 and name in AGENT_KEYS and agent is not None and self._has_simple_value(line, found[3]):
                self._report.stop(line, misplaced(name, agent))
            elif depth == 1:
                agent, column = name, None
            elif depth == 2 and column is None:
                column = len(found[1])
        found = _KEY.match(self._lines.texts[error_line - 1])
        if section == "agents" and found and found[2] in AGENT_KEYS and column not in (None, len(found[1])):
            self._report.stop(error_line, misplaced(found[2], agent))

    def _has_simple_value(self, line: int, rest: str | None) -> bool:
        """Whether a key's value is a scalar or a list. If so it is an agent's key, not an agent with that name."""
        if rest and not rest.startswith("#"):
            return not rest.startswith(("{", "&", "*"))
        return "".join(self._lines.texts[line : line + 1]).lstrip().startswith("- ")
