"""The base of every error that tellask raises on purpose, and the errors of pure data."""


class TellaskError(Exception):
    """An error whose message names the cause in full, so that it needs no traceback."""


class NotJSON(TellaskError, TypeError):
    """A value that has to be recorded has no JSON form."""


class ShapeError(TellaskError, ValueError):
    """A JSON value does not fit the type that it should be decoded as."""


class TemplateError(TellaskError):
    """A template or an expression could not be compiled or evaluated."""
