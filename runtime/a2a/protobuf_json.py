"""What A2A's client and server both have to mend in JSON that has passed through protobuf."""

from typing import Any

EXACT_INTEGER = 2**53
"""A data part's numbers are doubles."""


def restored(value: Any) -> Any:
    """With whole numbers as integers, and keys in order."""
    match value:
        case float() if value.is_integer() and abs(value) <= EXACT_INTEGER:  # An annotation of `int` would refuse 3.0.
            return int(value)
        case list():
            return [restored(item) for item in value]
        case dict():  # Protobuf's own order differs between processes, and so would the prompts.
            return {key: restored(value[key]) for key in sorted(value)}
    return value
