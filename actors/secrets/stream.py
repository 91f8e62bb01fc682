"""Masks text that comes in pieces, by holding back what may be the start of a secret."""

from .text import MASK, Matcher, with_masks

HELD_FOR_PATTERNS = 256
"""In characters. What a pattern may yet match is not known, so this much is always held, in whole words."""

_SHORT = 4 * HELD_FOR_PATTERNS
_WORD_CHARACTERS = "".join(map(chr, range(ord("!"), ord("~") + 1)))


class MaskedStream:
    """What its methods give adds up to the whole text, masked, unless it `has_leaked`."""

    def __init__(self, matcher: Matcher) -> None:
        self.has_leaked = False
        """Whether a pattern came to match only after the start of that match had been given out."""
        self._matcher = matcher
        self._before = ""
        """The end of the text that is no longer held, for patterns that look behind."""
        self._held: list[str] = []
        self._skip = 0
        """A long text is searched again only once it has grown by an eighth, so that the time stays linear."""
        self._received: list[str] = []
        self._given: list[str] = []

    def add(self, piece: str) -> str:
        self._received.append(piece)
        self._held.append(piece)
        self._skip -= len(piece)
        return "" if self._skip > 0 else self._release(for_patterns=bool(self._matcher.patterns))

    def pause(self) -> str:
        """The text has probably ended. Gives all but the start of a string secret."""
        return self._release(for_patterns=False) if self._held else ""

    def end(self) -> str:
        whole, given = self._matcher.mask("".join(self._received)), "".join(self._given)
        self.has_leaked = not whole.startswith(given)
        return MASK if self.has_leaked else whole[len(given) :]

    def _release(self, *, for_patterns: bool) -> str:
        text, start = self._before + "".join(self._held), len(self._before)
        cut = min(_start_of_prefix(text, start, form) for form in (MASK, *self._matcher.forms))
        if for_patterns:
            cut = len(text[: max(0, min(cut, len(text) - HELD_FOR_PATTERNS))].rstrip(_WORD_CHARACTERS))
        spans = self._matcher.spans(text, start) if cut > start else []
        cut = max(start, next((first for first, end in spans if first < cut < end), cut))
        released = text[start:cut]
        if spans and released:
            whole = self._matcher.mask(text, start)
            rest = with_masks(text[cut:], ((first - cut, end - cut) for first, end in spans if first >= cut))
            released, cut = (whole[start : len(whole) - len(rest)], cut) if whole.endswith(rest) else ("", start)
        held = text[cut:]
        self._before, self._held = text[max(0, cut - HELD_FOR_PATTERNS) : cut], [held] if held else []
        self._skip = len(held) // 8 if len(held) > _SHORT else 0
        self._given.append(released)
        return released


def _start_of_prefix(text: str, start: int, form: str) -> int:
    """Where the text ends in a beginning of the form, or else its length."""
    at = max(start, len(text) - len(form) + 1)
    while (at := text.find(form[0], at)) >= 0:
        if form.startswith(text[at:]):
            return at
        at += 1
    return len(text)
