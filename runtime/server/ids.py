"""Ids that the server makes for sessions and requests.

An id is refused if a secret's pattern matches in it, as one for a key or a card number would in a run of hex digits.
So these are short groups of letters: with no vowel they spell no word, and with no `s` no `sk-`.
"""

import hashlib

ID_PATTERN = r"(?:[a-z]{5}-){3}[a-z]{5}"

_LETTERS = (b"bcdfghjklmnpqrtvwxyz" * 13)[:256]


def id_of(data: bytes) -> str:
    """A digest of 86 bits, in 23 characters."""
    letters = hashlib.blake2b(data, digest_size=20).digest().translate(_LETTERS).decode()
    return "-".join(letters[start : start + 5] for start in range(0, 20, 5))
