"""The session actor's protocol. Every answer waits until what it reports is committed."""

from types import MappingProxyType

from ...topology.values import Json
from ..agents.activation import RunConfig
from ..kernel.actor import Ref
from ..kernel.future import Future
from ..log.events import AgentFinished, AgentStarted, ApprovalRequested, Event, MessageAwaited, ToolReturned
from ..log.failure import Failure
from ..message import Frozen

# From agents.


class Append(Frozen, frozen=True, gc=False):
    """Answered with `Ack`. While the run is pausing, an event that would begin something is held back."""

    event: Event


class Held(Frozen, frozen=True):
    """The answer to a `model_called` or `tool_called` that was held back, so that its permit or thread can go."""


class StartBranch(Frozen, frozen=True, gc=False):
    """Log the event if the branch needs a new attempt: a failed one only with `retry`. Gives `BranchHistory`."""

    event: AgentStarted
    retry: bool


class GetCallHistory(Frozen, frozen=True):
    """Gives the `CallHistory` of a branch."""

    branch: str


class FinishBranch(Frozen, frozen=True, gc=False):
    """End a branch, and cancel what is still open inside it. Gives its `BranchHistory` or `CallHistory`.

    With `unless_messages`, it gives None and logs nothing if a message is waiting for the agent.
    """

    event: AgentFinished | ToolReturned
    unless_messages: bool = False
    children: tuple[str, ...] | None = None
    """The branches that this attempt ran, if an earlier one may have run others."""


class TakeMessages(Frozen, frozen=True):
    """Take all the messages that are waiting for a branch's agent. Gives their `message_received` events."""

    branch: str
    ordinal: int


class AwaitInput(Frozen, frozen=True):
    """Log the event unless the log has it, and give the event that ends the wait."""

    event: MessageAwaited | ApprovalRequested
    timeout: float | None = None


class BranchLost(Frozen, frozen=True):
    """A branch has no actors, so nothing inside it is in flight. With a `reason`, the run pauses."""

    branch: str
    reason: Failure | None = None


# From callers, by way of the system actor.


class Opened(Frozen, frozen=True):
    """A run is in the log, after the event `after`."""

    run: str
    after: int


class Ticket(Frozen, frozen=True):
    """A caller's claim on a run, which exists before the session has accepted the run."""

    config: RunConfig
    opened: Future[Opened | None]
    """None if the run was cancelled before its turn."""


class Command(Frozen, frozen=True):
    session: str


class Start(Command, frozen=True):
    """Answered with the `Result` of the run's first stop."""

    ticket: Ticket
    run: str
    input: Json
    state: MappingProxyType[str, Json]
    request_id: str | None


class Resume(Command, frozen=True):
    """Answered with the `Result` of the run's next stop."""

    ticket: Ticket
    retry_failed: bool
    if_interrupted: bool = False


class Attach(Command, frozen=True):
    """Open the ticket on a run that the log holds, by default the last, and leave that run as it is."""

    ticket: Ticket
    run: str | None


class Control(Command, frozen=True):
    """A command for one run. With no ticket, it is for the session's last run."""

    ticket: Ticket | None


class AwaitStop(Control, frozen=True):
    pass


class Send(Control, frozen=True):
    data: Json
    to: str | None
    request_id: str | None = None


class Decide(Control, frozen=True):
    id: str
    approved: bool
    by: str | None
    reason: str | None


class Pause(Control, frozen=True):
    reason: str | None = None


class Cancel(Control, frozen=True):
    pass


class Publish(Command, frozen=True):
    data: Json


class GetStatus(Command, frozen=True):
    run: str | None = None


class CopyFrom(Command, frozen=True):
    """Fill this new session with another's events, up to and including `at`."""

    source: str
    at: int | None


class Delete(Command, frozen=True):
    """With `before`, only a session that has no unfinished run and no event since that time. Gives whether it went."""

    before: float | None = None


class Close(Command, frozen=True):
    grace: float


# Between the session, the system actor and subscribers.


class Watchers(Frozen, frozen=True):
    """The session's subscribers are now these."""

    refs: tuple[Ref, ...]


class Published(Frozen, frozen=True):
    """Events that were just committed, or a token."""

    events: tuple[Event, ...]


class Passivate(Frozen, frozen=True):
    """The session has nothing left to do after this many commands. If no more are on their way, it may be stopped."""

    session: str
    commands: int
