"""Shows how two values differ, in a bounded number of lines: by line, and by word where lines are long. Pure."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import TypeAlias

import msgspec
from msgspec import UNSET

MAX_LINES = 16
MAX_LONG_LINES = 3
SHORT_LINE = 100
"""In characters, as are the next two."""
CONTEXT = 30
MAX_CHANGE = 200
MAX_COMPARED = 1000
"""How many lines or words are aligned, from the first that differs. Aligning them takes quadratic time."""

Line: TypeAlias = tuple[str, str]
"""A sign and a text. The sign is `-` or `+` for one side, `~` for changed words, and a space for what is unchanged."""
_Change: TypeAlias = tuple[int, int, int, int]

_WORD = re.compile(r"\w+|\s+|.")
_MORE: Line = " ", "... (--json gives the whole values)"


def diff_lines(a: object, b: object) -> list[Line]:
    as_json = not all(isinstance(value, str) or value is UNSET for value in (a, b))
    old, new = (_lines_of(value, as_json=as_json) for value in (a, b))
    if as_json and (len(old) == 1) != (len(new) == 1) and old and new:
        old, new = (_lines_of(value, as_json=True, short=0) for value in (a, b))
    lines = list(islice(_by_line(old, new), MAX_LINES + 1))
    return lines if len(lines) <= MAX_LINES else [*lines[:MAX_LINES], _MORE]


def _lines_of(value: object, *, as_json: bool, short: int = SHORT_LINE) -> list[str]:
    if value is UNSET:
        return []
    if not as_json:
        return str(value).split("\n")
    data = msgspec.json.encode(value, order="sorted")
    return msgspec.json.format(data, indent=0 if len(data) <= short else 2).decode().split("\n")


def _changes(old: Sequence[str], new: Sequence[str]) -> tuple[list[_Change], bool]:
    """The ranges that differ, and whether those are all."""
    start, end, shorter = 0, 0, min(len(old), len(new))
    while start < shorter and old[start] == new[start]:
        start += 1
    while end < shorter - start and old[-1 - end] == new[-1 - end]:
        end += 1
    x, y = (each[start : min(len(each) - end, start + MAX_COMPARED)] for each in (old, new))
    is_whole = max(len(old), len(new)) - start - end <= MAX_COMPARED
    codes = SequenceMatcher(None, x, y).get_opcodes()
    changes = [(i + start, j + start, k + start, m + start) for tag, i, j, k, m in codes if tag != "equal"]
    # The last change may come only from where the two were cut.
    return changes if is_whole else changes[:-1] or changes, is_whole


def _by_line(old: list[str], new: list[str]) -> Iterator[Line]:
    (changes, is_whole), shown = _changes(old, new), 0
    for i, j, k, m in changes:
        if i - 1 > shown:
            yield " ", "..."
        if i > shown:
            yield " ", _head(old[i - 1], SHORT_LINE)
        shown = j
        if i < j and k < m and any(len(line) > SHORT_LINE for line in (*old[i:j], *new[k:m])):
            yield from _long_lines(old[i:j], new[k:m])
            continue
        for sign, lines in (("-", old[i:j]), ("+", new[k:m])):
            room = len(lines) if len(lines) <= MAX_LINES // 2 else MAX_LINES // 2 - 2
            yield from ((sign, _head(line, MAX_CHANGE)) for line in lines[:room])
            if len(lines) > room:
                yield sign, f"... ({len(lines) - room:,} more lines)"
    if not is_whole:
        yield _MORE


def _long_lines(old: list[str], new: list[str]) -> Iterator[Line]:
    if len(old) != len(new):
        old, new = ["\n".join(old)], ["\n".join(new)]
    for a, b in islice(zip(old, new, strict=True), MAX_LONG_LINES):
        yield from _by_word(a, b)
    if len(old) > MAX_LONG_LINES:
        yield "~", f"... ({len(old) - MAX_LONG_LINES:,} more lines)"


def _by_word(a: str, b: str) -> Iterator[Line]:
    old, new = _WORD.findall(a), _WORD.findall(b)
    found, is_whole = _changes(old, new)
    changes = found[:1]
    for i, j, k, m in found[1:]:
        last = changes[-1]
        if len("".join(old[last[1] : i])) < CONTEXT // 2:  # Two changes that are close read better as one.
            changes[-1] = last[0], j, last[2], m
        else:
            changes.append((i, j, k, m))
    for i, j, k, m in changes:
        gone, come = (_head("".join(words), MAX_CHANGE) for words in (old[i:j], new[k:m]))
        before, after = "".join(new[max(0, k - CONTEXT - 1) : k]), "".join(new[m : m + CONTEXT + 1])
        before = before if len(before) <= CONTEXT else f"...{before[-CONTEXT:]}"
        yield "~", f"{before}{gone and f'[-{gone}-]'}{come and f'{{+{come}+}}'}{_head(after, CONTEXT)}"
    if not is_whole:
        yield _MORE


def _head(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[:characters]}..."
