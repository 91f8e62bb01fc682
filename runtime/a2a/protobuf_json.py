"""Undoes the changes that JSON suffers in passing through protobuf. Used by the A2A client and server."""

from typing import Any

EXACT_INTEGER = 2**53
"""Protobuf stores every JSON number as a double, which holds integers exactly up to this size."""


def restored(value: Any) -> Any:
    """A copy of `value` in which whole floats are integers again, and the keys of objects are sorted."""
    match value:
        case float() if value.is_integer() and abs(value) <= EXACT_INTEGER:  # An `int` parameter would reject 3.0.
            return int(value)
        case list():
            return [restored(item) for item in value]
        case dict():  # Protobuf's key order varies between processes, which would make prompts vary.
            return {key: restored(value[key]) for key in sorted(value)}
    return value
