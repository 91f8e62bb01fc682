"""The errors of running systems."""

from ..topology.errors import TellaskError
from .log.failure import Failure


class SystemClosed(TellaskError):
    """The system was closed before it could do what was asked."""

    def __init__(self, message: str = "the system is closed") -> None:
        super().__init__(message)


class StoreError(TellaskError):
    """The store could not be opened, read or written."""


class StoreCorrupt(StoreError):
    """What the store holds is damaged, so trying again cannot help."""


class SessionBusy(TellaskError):
    """Another writer owns the session."""


class UnknownSession(TellaskError, LookupError):
    """The store has no such session."""


class Refused(TellaskError):
    """The call does not fit the session, the run or the topology as they are. Nothing was changed."""


class StateConflict(TellaskError):
    """Two branches wrote different values to a key that has no reducer."""


class StateError(TellaskError):
    """A value does not fit its key's reducer."""


class ContextError(TellaskError):
    """A context was used in a way that could not be recorded or replayed."""


class ReplayError(TellaskError):
    """Resumed code asked for another effect than the one that the log holds."""


class AgentError(TellaskError):
    """An agent cannot run, because of its spec or its input."""


class Cancelled(TellaskError):
    """The agent was stopped, so its context takes no more calls."""


class StepError(TellaskError):
    """Replaces a step's exception whose own class cannot be rebuilt from the log."""


class CallError(TellaskError):
    """An agent that was called, or an entity that was asked, has failed. `failure` has the details."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class Deadlock(TellaskError):
    """An ask would have closed a cycle of entities that wait for each other. Its message is not delivered."""


class MailboxFull(TellaskError):
    """The entity has `max_mailbox` messages, so this one was not sent."""


class Blocked(TellaskError):
    """Raised by a hook, to refuse a model call or a tool call, or the result of one."""


class ToolError(TellaskError):
    """A tool reports a failure in its own words, which go to the model as they are."""


class OutcomeUnknown(TellaskError):
    """A tool's call was sent and no answer came, so it may or may not have taken effect."""


class ModelError(TellaskError):
    """A request to a model failed.

    The limiter tries it again if it is `retryable`. `throttled` means that the provider asked for less traffic,
    and holds back every request to that model, for `retry_after` seconds if the provider said how long. `overflow`
    means that the request is too long for the model, so the agent shortens its conversation and asks again.
    """

    unavailable = False
    """Whether no request can succeed and a retry is useless, as when credit has run out. A fallback takes over."""
    adapted = False
    """Whether the client has adapted to this error, and would now encode the same request differently."""

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        throttled: bool = False,
        retry_after: float | None = None,
        overflow: bool = False,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable or throttled
        self.throttled = throttled
        self.retry_after = retry_after
        self.overflow = overflow
