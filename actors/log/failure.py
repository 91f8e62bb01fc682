"""Exceptions as data, and back again."""

import sys
import traceback
from contextlib import suppress
from types import TracebackType
from typing import Any

from msgspec import field

from ...topology.errors import NotJSON, TellaskError
from ...topology.values import NULL, Json, decode, encode
from ..errors import StepError
from ..message import Frozen, Readable

MAX_TEXT = 20_000
_PACKAGE = __name__.partition(".")[0]


class Failure(Frozen, frozen=True, omit_defaults=True):
    """What went wrong, and in which branch. Only a fault in the user's own code has a traceback."""

    type: str
    message: str
    branch: str = ""
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.branch}: {self.cause}" if self.branch else self.cause

    @property
    def cause(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @classmethod
    def of(cls, error: BaseException, branch: str = "") -> "Failure":
        if isinstance(error, Failed):
            return error.failure
        trace = None
        if not isinstance(error, TellaskError) and (frames := _users_frames(error.__traceback__)):
            trace = _storable("".join(traceback.format_exception(type(error), error, frames)))
        return cls(type(error).__name__, _storable(_message(error)), branch, trace)


class Raised(Readable, frozen=True):
    """Enough of an exception to raise it again: its classes as `module:name`, nearest first, and its JSON parts."""

    classes: tuple[str, ...]
    args_json: Json = field(name="args")
    attributes_json: Json = field(name="attributes")

    @property
    def args(self) -> Any:
        return decode(self.args_json)

    @property
    def attributes(self) -> Any:
        return decode(self.attributes_json)

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        classes = tuple(f"{base.__module__}:{base.__qualname__}" for base in type(error).__mro__[:-2])
        attributes = {name: value for name, value in vars(error).items() if _json_or_null(value) != NULL}
        return cls(classes, _json_or_null(error.args), encode(attributes))

    def rebuild(self, failure: Failure) -> Exception:
        """An exception with the same message, of the nearest class that is loaded and can carry that message."""
        for name in self.classes:
            module, _, path = name.partition(":")
            found: object = sys.modules.get(module)
            for part in path.split("."):
                found = getattr(found, part, None)
            if not isinstance(found, type) or not issubclass(found, Exception) or found is Exception:
                continue
            if (error := self._instance(found, failure.message)) is not None:
                return error
        return Exception(failure.message) if self.classes == ("builtins:Exception",) else StepError(failure.cause)

    def _instance(self, kind: type[Exception], message: str) -> Exception | None:
        # The constructor is never called: what it takes has no fixed relation to `args`.
        for args in (self.args, [message]):
            with suppress(Exception):
                error = kind.__new__(kind, *args)
                error.args = tuple(args)
                vars(error).update(self.attributes)
                if _storable(str(error)) == message:
                    return error
        return None


class Failed(Exception):
    """Carries a failure that is already described, such as a child's, out of an agent's coroutine.

    `uncaught` names the ordinals of the effects that caused it, which a new attempt does again, and `unseen`
    those of the calls whose result the agent never got to handle.
    """

    def __init__(self, failure: Failure, uncaught: tuple[int, ...] = (), unseen: tuple[int, ...] = ()) -> None:
        super().__init__(failure)
        self.failure = failure
        self.uncaught = uncaught
        self.unseen = unseen


def _users_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and str(frames.tb_frame.f_globals.get("__name__")).partition(".")[0] in (_PACKAGE, "asyncio"):
        frames = frames.tb_next
    return frames


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message could not be printed)"


def _storable(text: str) -> str:
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 2]}\n[...]\n{text[-MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _json_or_null(value: object) -> Json:
    try:
        return encode(value)
    except NotJSON:
        return NULL
