"""The phrases that error messages share."""

import difflib
import re
from collections.abc import Iterable

_PARTS = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    folded = {choice.lower(): choice for choice in choices}
    word = word.lower()[:100]
    if matches := difflib.get_close_matches(word, folded, n=1, cutoff=0.7):
        return folded[matches[0]]
    return next((choice for key, choice in folded.items() if _one_typo_apart(word, key)), None)


def _one_typo_apart(word: str, other: str) -> bool:
    """Whether one letter differs, or only the letters' order. difflib scores such typos too low in short words."""
    if len(word) != len(other) or len(word) < 3:
        return False
    return sorted(word) == sorted(other) or sum(a != b for a, b in zip(word, other, strict=True)) == 1


def is_typo(word: str, other: str) -> bool:
    """Whether two names are so alike that one must be a typo of the other. This is stricter than `closest`.

    Names that differ by a number, a tag or a word are taken as deliberate: `model1` and `model2`, `modelA` and
    `modelB`, `fast` and `last`, `large` and `xlarge`.
    """
    ours, theirs = ([part.lower() for part in _PARTS.findall(name)] for name in (word, other))
    if len(ours) != len(theirs):
        return "".join(ours) == "".join(theirs) and "".join(ours).isalpha()  # `v1.1` is not `v11`.
    different = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    return not different or (len(different) == 1 and _misspelt(*different[0]))


def _misspelt(word: str, other: str) -> bool:
    """Whether two adjacent letters are swapped, or one letter other than the first is added, dropped or changed."""
    short, long = sorted((word, other), key=len)
    if len(long) < 4 or not long.isalpha() or long == f"{short}r":  # As in `large` and `larger`.
        return False
    at = next((index for index, letter in enumerate(short) if letter != long[index]), len(short))
    if len(short) < len(long):
        return at > 0 and short[at:] == long[at + 1 :]
    swapped = short[at : at + 2] == long[at : at + 2][::-1] and short[at + 2 :] == long[at + 2 :]
    return swapped or (at > 0 and short[at + 1 :] == long[at + 1 :])


def suggest(word: str, choices: Iterable[str], plural: str | None = None) -> str:
    """A suffix for an error: "did you mean" the closest choice, or else, given their `plural` noun, all choices."""
    choices = list(choices)
    if match := closest(word, choices):
        return f"; did you mean {match!r}?"
    return f"; the {plural} are {listing(choices)}" if plural and choices else ""


def listing(words: Iterable[str], last: str = "and", most: int = 16) -> str:
    """Join words as `a, b and c`. Those beyond the first `most` are only counted."""
    items = list(words)
    if len(items) > most:
        items[most:] = [f"{len(items) - most} more"]
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else "".join(items)


def explain_cycle(cycle: Iterable[str]) -> str:
    return f"this makes a cycle, {' -> '.join(cycle)}; to repeat an agent, use a loop"


def excerpt(text: str, most: int = 60) -> str:
    """Quote text on one line, cut short if it is long."""
    return repr(text if len(text) <= most else text[: most - 3] + "...")


def keyword_repr(instance: object, fields: Iterable[tuple[str, object]]) -> str:
    return f"{type(instance).__name__}({', '.join(f'{name}={value!r}' for name, value in fields)})"


def public_url(url: str) -> str:
    """A URL without the parts that may hold credentials."""
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)
