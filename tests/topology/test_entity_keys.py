"""What can be an entity's key."""

import enum
from uuid import UUID

import pytest

from tellask.topology.entity_keys import entity_key

Color = enum.Enum("Color", {"RED": "red"}, type=str)
Size = enum.Enum("Size", {"LARGE": 3}, type=int)


@pytest.mark.parametrize(
    ("value", "key"),
    [
        ("007", "007"),
        ("Zoë / 東京", "Zoë / 東京"),
        ("k" * 200, "k" * 200),
        (0, "0"),
        (-7, "-7"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (Color.RED, "red"),
        (Size.LARGE, "3"),
    ],
)
def test_a_key_is_plain_text(value, key):
    assert (entity_key(value), type(entity_key(value))) == (key, str)


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        ("", "cannot be empty"),
        ("k" * 201, "may have 200 characters, but .* has 201"),
        pytest.param(10**5000, "may have 200 characters", id="huge"),
        ("a\n", r"holds U\+000A"),
        ("\ud800", r"holds U\+D800"),
        (None, "not null"),
        (True, "type bool"),
        (1.0, "type float"),
        (b"a", "type bytes"),
    ],
)
def test_a_bad_key_is_refused_with_the_cause(value, phrase):
    with pytest.raises(ValueError, match=phrase):
        entity_key(value)
