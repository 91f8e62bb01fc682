"""Finds secrets in text, and puts masks in their place."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

MASK = "[masked]"
ANY_MASK = re.compile(r"\[masked(?: [0-9]{1,7})?\]")

_ROUNDS = 4
_ESCAPED_SPACE = re.compile(r"\\[nrt]")

TextRange: TypeAlias = tuple[int, int]


class Matcher:
    """`forms` are the secrets that were given as strings, in each way that they may be quoted."""

    def __init__(self, forms: Sequence[str], patterns: Sequence[re.Pattern[str]]) -> None:
        self.forms = tuple(forms)
        self.patterns = tuple(patterns)

    def mask(self, text: str, start: int = 0) -> str:
        """The text itself if it holds no secret from `start` on. What this gives holds none.

        A mask can make a match where there was none, as next to a `\\b`, so the result is searched again. A pattern
        that keeps finding more would take quadratic time, and costs the whole text instead.
        """
        for _ in range(_ROUNDS):
            if not (spans := self.spans(text, start)) or (changed := with_masks(text, spans)) == text:
                return text
            text = changed
        return text[:start] + MASK

    def spans(self, text: str, start: int = 0) -> list[TextRange]:
        """Where the secrets are, in order. Those that overlap each other, or a mask, count as one."""
        found: list[TextRange] = []
        for form in self.forms:
            end = start
            while (at := text.find(form, end)) >= 0:
                found.append((at, end := at + len(form)))
        if self.patterns:
            # In JSON or a repr, the `n` of a line break would hide the start of a word from a pattern.
            for view in {text, _ESCAPED_SPACE.sub("  ", text)} if "\\" in text else (text,):
                for pattern in self.patterns:
                    if first := pattern.search(view, start):
                        found += [each.span() for each in pattern.finditer(view, first.start()) if each[0]]
        return found and _merged([*found, *(mask.span() for mask in ANY_MASK.finditer(text, start))])


def numbered_mask(number: int) -> str:
    """For a key of an object that would otherwise become the same as another."""
    return f"[masked {number}]"


def with_masks(text: str, spans: Iterable[TextRange]) -> str:
    pieces, done = [], 0
    for start, end in spans:
        if not ANY_MASK.fullmatch(text, start, end):
            pieces += [text[done:start], MASK]
            done = end
    return "".join([*pieces, text[done:]])


def _merged(spans: list[TextRange]) -> list[TextRange]:
    merged: list[TextRange] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
