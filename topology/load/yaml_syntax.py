"""Parses YAML into nodes, from the parser's events: no tag constructs an object, and size limits apply early."""

import re
from dataclasses import replace
from typing import Any, NoReturn

import yaml

from ..wording import excerpt, suggest
from .indentation import misplaced
from .keys import AGENT_KEYS, TOP_KEYS
from .nodes import BAD, MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, Lines, Node, Report

MAX_ALIASED = 100_000
"""How many values aliases may add to a file. Nested aliases could otherwise expand exponentially."""
MAX_ALIASED_CHARACTERS = 64 << 20
"""How much text aliases may add. Each use of a string is copied as it is read."""

# Each parser refuses some valid YAML. Only libyaml takes `{a: Why?}` and a tab before `#`. Only PyYAML's own takes an
# escaped surrogate pair, `{a:, b: c}`, and a tab at the start of a `|` block.
_LOADERS = (yaml.CSafeLoader, yaml.SafeLoader) if yaml.__with_libyaml__ else (yaml.SafeLoader,)

_STANDARD = "tag:yaml.org,2002:"
_TAGS = (None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge")))
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_HEX_OR_OCTAL = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_KEY = re.compile(r"( *)([\w-]+):(?: +(.*)|$)")
_BROKEN_KEY = re.compile(r" *(?:- +)?([\w-]+)(:\xa0|:(?=\S)|\s++)\s*+(\S.*)")
_QUOTE_STAR = 'text that starts with * must be in quotes, as in cron: "*/5 * * * *", or YAML takes it for an alias'
_QUOTE_TEMPLATE = "text that starts with {{ must be in quotes, or YAML takes it for a mapping"


def parse_yaml(text: str, report: Report) -> Node:
    failed: list[tuple[int, _Builder, Exception]] = []
    for loader in _LOADERS:
        builder = _Builder(text, Report(report.file), loader)
        try:
            document = builder.document()
        # PyYAML does not check the range of an escape such as \UFFFFFFFF.
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            mark = getattr(error, "problem_mark", None)
            failed.insert(0, (mark.line if mark else len(text), builder, error))
        else:
            report.adopt(builder.report)
            return document
    # The parser that got further has found the real mistake. On the same line, PyYAML's own says more.
    _, builder, failure = max(failed, key=lambda each: each[0])
    return builder.explain(failure)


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
    def __init__(self, text: str, report: Report, loader: Any) -> None:
        self._lines = Lines(text)
        self.report = report
        self._events = yaml.parse(text, Loader=loader)
        self._line = 1
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        """Each anchor's node, and how many values and characters it stands for."""
        self._values = self._characters = self._aliased_values = self._aliased_characters = 0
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
                    self.report.stop(node.line, "a second YAML document starts here, but a file holds one topology")
        return document

    def _next(self) -> Any:
        event: Any = next(self._events)
        self._line = self._lines.at(event.start_mark.index)
        return event

    def _node(self, event: Any, depth: int) -> Node:
        line, values, characters = self._line, self._values, self._characters
        if depth > MAX_DEPTH:
            self.report.stop(line, TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor))
        self._values += 1
        if self._values - self._aliased_values - len(self._keys_seen) > MAX_VALUES:
            self.report.stop(line, TOO_MANY)
        if isinstance(event, yaml.ScalarEvent):
            self._characters += len(event.value)
            node = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([], line)
            while not isinstance(item := self._next(), yaml.SequenceEndEvent):
                node.value.append(self._node(item, depth + 1))
        else:
            node = Node(self._mapping(depth), line)
        if event.tag not in _TAGS:
            message = f"the YAML tag {event.tag.replace(_STANDARD, '!!')!r} is not supported; if it is text, quote it"
            node = Node(self.report.add(node, (), message), line)
        if event.anchor is not None:
            self._anchors[event.anchor] = (node, self._values - values, self._characters - characters)
        return node

    def _scalar(self, event: Any) -> Node:
        source = self._lines.between(event.start_mark.index, event.end_mark.index)
        if event.tag in ("!", _STANDARD + "str") or (event.style and event.tag is None):
            return Node(event.value, self._line, source=source)
        return Node(_plain_value(event.value), self._line, event.value, source)

    def _alias(self, name: str) -> Node:
        if name not in self._anchors:
            self.report.stop(self._line, f"no anchor &{name} ends above this alias{suggest(name, self._anchors)}")
        node, values, characters = self._anchors[name]
        self._values += values
        self._characters += characters
        self._aliased_values += values
        self._aliased_characters += characters
        if self._aliased_characters > MAX_ALIASED_CHARACTERS:
            self.report.stop(self._line, f"the aliases expand to more than {MAX_ALIASED_CHARACTERS:,} characters")
        if self._aliased_values > MAX_ALIASED:
            self.report.stop(self._line, f"the aliases expand to more than {MAX_ALIASED:,} values")
        return replace(node, line=self._line)

    def _mapping(self, depth: int) -> Any:
        members: dict[str, Node] = {}
        bases: list[dict[str, Node]] = []
        broken = False
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            key = self._node(event, depth + 1)
            name = key.value if key.spelling is None else key.spelling
            if isinstance(name, str):
                self._keys_seen.append((depth, name, self._line))
            value = replace(self._node(self._next(), depth + 1), line=key.line)
            if not isinstance(name, str):
                broken = True
                self.report.add(key, (), _QUOTE_TEMPLATE if isinstance(name, dict) else "a key must be text")
            elif key.spelling == "<<":
                for base in value.items() or [value]:
                    if isinstance(base.value, dict):
                        bases.append(base.value)
                    else:
                        self.report.add(base, (), f"'<<' merges mappings, not {base.describe()}")
            else:
                self.report.put(members, name, value)
        merged = {name: node for base in reversed(bases) for name, node in base.items()}
        return BAD if broken else merged | members

    def explain(self, error: Any) -> NoReturn:
        if isinstance(error, yaml.reader.ReaderError):
            self.report.stop(
                self._lines.at(error.position), f"YAML does not allow the character U+{error.character:04X}"
            )
        if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
            self.report.stop(self._line, f"not valid YAML: {error}")
        line = self._lines.at(error.problem_mark.index)
        opened = self._lines.at(error.context_mark.index) if error.context_mark else line
        problem, context = str(error.problem), error.context or ""
        text, column = self._lines.texts[line - 1], error.problem_mark.column
        if re.search(r"'\\t'|\btab\b", problem) or ("any token" in problem and text[column : column + 1] == "\t"):
            self.report.stop(line, "YAML does not allow a tab here; use spaces")
        if re.match(r"\s*(- +|[\w-]+: +)\{[{%]", text):
            self.report.stop(line, _QUOTE_TEMPLATE)
        if "scanning an alias" in context:
            self.report.stop(line, _QUOTE_STAR)
        if "quoted scalar" in context and "unexpected" in problem:
            self.report.stop(opened, "not valid YAML: the quote that opens here is never closed")
        if "simple key" in context:
            self._stop_at_colon(opened)
        # If a mapping's first line lacks ': ', YAML reads it as text and fails only at the next line's colon.
        above = self._lines.texts[self._line - 1].partition(" #")[0]
        if "mapping values" in problem and self._line < line and not re.search(r":( |$)", above):
            self._stop_at_colon(self._line)
        if context.startswith("while parsing a flow") and opened != line:
            self.report.stop(opened, f"not valid YAML: the bracket that opens here is still open on line {line}")
        hint = ""
        if "mapping values" in problem and text.rstrip().count(": ") + text.rstrip().endswith(":") > 1:
            hint = "; text that holds ': ' must be in quotes"
        elif "block" in context or "mapping values" in problem:
            self._stop_at_indentation(line)
            hint = "; check the quotes and the indentation"
        self.report.stop(line, f"not valid YAML: {problem}{hint}")

    def _stop_at_colon(self, line: int) -> NoReturn:
        found = _BROKEN_KEY.match(self._lines.texts[line - 1])
        advice = "expected 'key: value' here; is the colon missing?"
        if found and ":" in found[2]:
            advice = f"a plain space must follow the colon; write {excerpt(f'{found[1]}: {found[3]}')}"
        elif found and (found[1] in AGENT_KEYS or found[1] in TOP_KEYS):
            advice += f" Write {excerpt(f'{found[1]}: {found[3]}')}"
        self.report.stop(line, f"not valid YAML: {advice}")

    def _stop_at_indentation(self, error_line: int) -> None:
        """Raise if the syntax error is at, or just after, an agent's key that is indented unlike the others."""
        section = agent = column = None
        keys = [_KEY.match(text) for text in self._lines.texts]
        for depth, name, line in self._keys_seen:
            found = keys[line - 1]
            if depth == 0 and name in TOP_KEYS:
                section = name
            elif section != "agents" or found is None or found[2] != name:
                continue
            elif depth < 2 and name in AGENT_KEYS and agent is not None and self._has_simple_value(line, found[3]):
                self.report.stop(line, misplaced(name, agent))
            elif depth == 1:
                agent, column = name, None
            elif depth == 2 and column is None:
                column = len(found[1])
        found = keys[error_line - 1]
        if section == "agents" and found and found[2] in AGENT_KEYS and column not in (None, len(found[1])):
            self.report.stop(error_line, misplaced(found[2], agent))

    def _has_simple_value(self, line: int, rest: str | None) -> bool:
        """Whether a key's value is a scalar or a list. If so it is an agent's key, not an agent with that name."""
        if rest and not rest.startswith("#"):
            return not rest.startswith(("{", "&", "*"))
        return "".join(self._lines.texts[line : line + 1]).lstrip().startswith("- ")
