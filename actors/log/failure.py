"""Errors as the log stores them."""

import traceback
from contextlib import suppress
from types import TracebackType

from ...topology.errors import TellaskError
from ..masking import masked
from ..message import Frozen, Name

MAX_TEXT = 20_000
TOO_MANY_FAILURES = "TooManyFailures"
PACKAGE = __name__.partition(".")[0]


class Failure(Frozen, frozen=True, omit_defaults=True):
    """What went wrong, and in which branch. Only a fault in the user's own code has a traceback."""

    type: Name
    message: str
    branch: Name = ""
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
            with suppress(Exception):  # Formatting looks at the exception and its causes, which runs their code.
                trace = storable(masked("".join(traceback.format_exception(type(error), error, frames))))
        return cls(type(error).__name__, storable(masked(_message(error))), branch, trace)


class Failed(Exception):
    """Raises a `Failure` that exists already, such as a child's, out of an agent's coroutine.

    `uncaught`, `unseen`, `effects`, `departed` and `ambiguous` go into the `AgentFinished` fields of those names.
    """

    effects = 0
    departed: int | None = None
    ambiguous = False

    def __init__(self, failure: Failure, uncaught: tuple[int, ...] = (), unseen: tuple[int, ...] = ()) -> None:
        super().__init__(failure)
        self.failure = failure
        self.uncaught = uncaught
        self.unseen = unseen


def _users_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and str(frames.tb_frame.f_globals.get("__name__")).partition(".")[0] in (PACKAGE, "asyncio"):
        frames = frames.tb_next
    return frames


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message could not be printed)"


def storable(text: str) -> str:
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 2]}\n[...]\n{text[-MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
