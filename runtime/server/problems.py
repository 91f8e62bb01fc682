"""What a client is told when its request fails. It never holds a traceback, a path or a key."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus

from ...actors.errors import CallError, MailboxFull, Refused, SessionBusy, StoreError, SystemClosed, UnknownSession
from ...actors.kernel.actor import logger
from ...topology.errors import NotJSON
from .documents import public_failure

_RETRY_SOON = {"Retry-After": "1"}


class Problem(Exception):
    def __init__(
        self, status: int, message: str, headers: Mapping[str, str] | None = None, *, type: str = "", branch: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.branch = branch
        self._type = type or ("TooLarge" if status == 413 else "")
        self.headers = headers or (_RETRY_SOON if status in (429, 503) else {})

    @property
    def type(self) -> str:
        return self._type or HTTPStatus(self.status).phrase.title().replace(" ", "")

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        """An error that is not the client's fault is logged, and the client gets no details."""
        from starlette.exceptions import HTTPException

        match error:
            case Problem():
                return error
            case HTTPException():
                return cls(error.status_code, str(error.detail), error.headers)
            case NotJSON():
                return cls(400, str(error))
            case UnknownSession():
                return cls(404, str(error))
            case Refused() | SessionBusy():
                return cls(409, str(error))
            case MailboxFull():
                return cls(429, str(error), type="MailboxFull")
            case CallError():
                failure = public_failure(error.failure)
                return cls(422, failure.message, type=failure.type, branch=failure.branch)
            case SystemClosed():
                return cls(503, "the server is shutting down")
            case StoreError():
                logger.error("a request failed: %s", error)
                return cls(503, "the store has failed; the server's log has the cause")
        logger.error("a request failed", exc_info=error)
        return cls(500, "the server failed; its log has the cause")


@contextmanager
def bad_request() -> Iterator[None]:
    """Around a call that checks its arguments at once. What is refused there is 400, and not a conflict."""
    try:
        yield
    except Refused as error:
        raise Problem(400, str(error)) from None
