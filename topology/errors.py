"""The base of every error that tellask raises on purpose, and the errors of pure data."""

from collections.abc import Iterable
from typing import NamedTuple


class TellaskError(Exception):
    """An error whose message names the cause in full, so that it needs no traceback."""


class NotJSON(TellaskError, TypeError):
    """A value that has to be recorded has no JSON form."""


class ShapeError(TellaskError, ValueError):
    """A JSON value does not fit the type that it should be decoded as."""


class TemplateError(TellaskError):
    """A template or an expression could not be compiled or evaluated."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        """The line of the template at fault, counted from 1."""


class SignatureError(TellaskError, TypeError):
    """A function's signature does not suit its use as an agent, a tool or a reducer."""


class UnreadableFile(TellaskError):
    """A file cannot be opened, or is not text."""


class BadReference(TellaskError):
    """A `module:name` is malformed, or names nothing that exists."""


class BadModule(BadReference):
    """The module of a `module:name` is missing, or raised an exception while it was imported."""


class Problem(NamedTuple):
    """One mistake in a topology. Specs that were built in Python have no file and no line."""

    file: str | None
    line: int | None
    message: str

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        return f"{location}: {self.message}" if location else self.message


class TopologyError(TellaskError):
    """Every mistake that was found in a topology, in line order."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(sorted(problems, key=lambda problem: problem.line or 0))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))
