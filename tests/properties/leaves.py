"""The arithmetic that generated agents do. It stands for users' code, so the runtime and the interpreter share it."""

import json
import zlib


def scrubbed(value):
    """The value with the text of each settled failure blanked, since which of two failures is named is timing."""
    if isinstance(value, list):
        return [scrubbed(item) for item in value]
    if isinstance(value, dict):
        return {key: "some error" if key == "error" and item else scrubbed(item) for key, item in value.items()}
    return value


def digest(*seen):
    """A number that changes with anything in what was seen."""
    return zlib.crc32(json.dumps(scrubbed(list(seen)), sort_keys=True).encode()) % 10_000


def contribution(key, number):
    """A value that suits the key. `flag` has only two, so that its concurrent writes agree as often as they clash."""
    return {"table": {f"k{number % 3}": number}, "flag": number % 2}.get(key, number)
