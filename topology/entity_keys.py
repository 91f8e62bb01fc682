"""The key that, with an entity's name, makes its address."""

from uuid import UUID

from .wording import excerpt

MAX_KEY_LENGTH = 200


def entity_key(value: object) -> str:
    """The text of a key. An integer or a UUID is taken as its text. Raises `ValueError` for anything else but text."""
    if isinstance(value, str):
        key = str.__str__(value)  # Unlike `str()`, this gives the value of an enum's member, not its name.
    elif isinstance(value, int) and not isinstance(value, bool):
        if abs(value) >= 10**MAX_KEY_LENGTH:
            raise ValueError(f"an entity's key may have {MAX_KEY_LENGTH} characters, but this number has more digits")
        key = str(int(value))
    elif isinstance(value, UUID):
        key = str(value)
    else:
        given = "null (None)" if value is None else f"a value of type {type(value).__name__}"
        raise ValueError(f"an entity's key must be text, an integer or a UUID, not {given}")
    if not key:
        raise ValueError("an entity's key cannot be empty")
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(f"an entity's key may have {MAX_KEY_LENGTH} characters, but {excerpt(key)} has {len(key):,}")
    if not key.isprintable():
        culprit = next(character for character in key if not character.isprintable())
        raise ValueError(f"an entity's key must be printable, but {excerpt(key)} holds U+{ord(culprit):04X}")
    return key
