"""The session actor's protocol. Every answer waits until what it reports is committed."""

from types import MappingProxyType

from ...topology.errors import TellaskError
from ...topology.values import NULL, Json, same
from ..agents.activation import RunConfig
from ..kernel.actor import Ref
from ..log.events import AgentFinished, AgentStarted, ApprovalDecided, Event, ToEntity, ToolReturned
from ..log.failure import Failure
from ..log.folds.branch import Outcome
from ..log.folds.waits import WaitStart
from ..message import Frozen, Name, RequestId, Tenant
from ..ports.mailbox import Row
from ..ports.model import Content, Message, ToolDefinition

# From agents.


class Append(Frozen, frozen=True, gc=False):
    """Answered with `Ack`. While the run is draining, an event that would begin an effect is held back."""

    event: Event


class Held(Frozen, frozen=True):
    """The answer to a `model_called` or `tool_called` that was held back. The sender frees its permit or thread."""


class StartBranch(Frozen, frozen=True, gc=False):
    """Log the event if the branch needs an attempt, which a failed one gets only with `retry`. Gives its history."""

    event: AgentStarted
    retry: bool


class GetCallHistory(Frozen, frozen=True):
    """Gives the `CallHistory` of a branch."""

    branch: Name


class FinishBranch(Frozen, frozen=True, gc=False):
    """End a branch, and cancel what is still open inside it. Gives its `BranchHistory` or `CallHistory`.

    With `unless_messages`, it gives None and logs nothing if a message is waiting for the agent.
    """

    event: AgentFinished | ToolReturned
    unless_messages: bool = False
    children: tuple[Name, ...] | None = None
    """The branches that this attempt ran, if an earlier one may have run others."""
    retrying: bool = False
    """Whether the agent will make another attempt."""


class Unlogged(Outcome, frozen=True, kw_only=True):
    """The outcome in a root's `Terminated`, if it leaves its end for the session to log together with the run's."""

    end: FinishBranch


class AwaitCommit(Frozen, frozen=True):
    """Answered when all that has been appended is committed, and after the answers that were due by now."""


class AwaitEnd(Frozen, frozen=True):
    """From a function, about an agent that it has called. Gives the `Ack` of the event with which that one ends."""

    branch: Name


class CancelBranch(Frozen, frozen=True):
    """A called agent has been stopped. Log the end of all that it has left open."""

    branch: Name


class TakeMessages(Frozen, frozen=True):
    """Take all the messages that are waiting for a branch's agent. Gives their `message_received` events."""

    branch: Name
    ordinal: int


class AwaitInput(Frozen, frozen=True):
    """Log the event unless the log has it, and give the event that ends the wait."""

    event: WaitStart


class SendToEntity(Frozen, frozen=True):
    """Log the event, and change the entity's mailbox. Gives the event as logged, or for an ask, its answer."""

    event: ToEntity


class StartDelivery(Frozen, frozen=True):
    """Gives the seqs of a streaming map's next results. If there are any, a pause waits for `items_delivered`."""

    branch: Name
    limit: int


class DeliveryFailed(Frozen, frozen=True):
    """The delivery that `StartDelivery` began has ended with no `items_delivered`."""

    branch: Name


class ReadResults(Frozen, frozen=True):
    """Gives the `item_finished` events at these seqs, by seq."""

    seqs: tuple[int, ...]


class ReadRetries(Frozen, frozen=True):
    """Gives an `item_retried` to log for each failed `item_finished` at these seqs, which are of one streaming map."""

    seqs: tuple[int, ...]


class BranchLost(Frozen, frozen=True):
    """A branch has no actors, so nothing inside it is in flight. With a `reason`, the run pauses."""

    branch: Name
    reason: Failure | None = None


# From callers, by way of the system actor.


class Opened(Frozen, frozen=True):
    """A run is in the log, after the event `after`."""

    run: Name
    after: int


class Handle(Frozen, frozen=True):
    """Stands for a caller's `Run`, which exists before the session has said which run it is for.

    Until then the handle has an `id`. Afterwards it has none, and has the session's answer in `opened`.
    """

    config: RunConfig
    id: int | None
    opened: Opened | None = None


class ForgetHandle(Frozen, frozen=True):
    """No later command will name this handle by its id."""

    session: Name
    id: int


class Command(Frozen, frozen=True):
    session: Name


class AwaitAccepted(Command, frozen=True):
    """Comes before a `Start` or a `Resume`. Answered with `Opened`, or None if the run is cancelled before its turn."""

    handle: Handle


class Chat(Frozen, frozen=True):
    """The fields of `RunStarted` that come from a chat client."""

    history: tuple[Message, ...]
    history_for: tuple[Name, ...]
    instruction: str
    tools: tuple[ToolDefinition, ...]


class Start(Command, frozen=True):
    """Answered with the `Result` of the run's first stop."""

    handle: Handle
    run: Name
    input: Json
    state: MappingProxyType[str, Json]
    request_id: RequestId | None
    tenant: Tenant | None = None
    reuse: Name | None = None
    chat: Chat | None = None


class Resume(Command, frozen=True):
    """Answered with the `Result` of the run's next stop."""

    handle: Handle
    retry_failed: bool
    if_interrupted: bool = False
    reuse: Name | None = None
    """As in `RunResumed`."""


class Attach(Command, frozen=True):
    """Answered with `Opened` for a run that the log holds, by default the last. The run is left as it is."""

    handle: Handle
    run: Name | None


class Control(Command, frozen=True):
    """A command for one run. With no handle, it is for the session's last run."""

    handle: Handle | None


class AwaitStop(Control, frozen=True):
    """Answered with the `Result` when the run stops or falls asleep. `through_sleep` awaits one that sleeps."""

    through_sleep: bool = False


class Send(Control, frozen=True):
    data: Json
    to: Name | None
    request_id: RequestId | None = None


class Decide(Control, frozen=True):
    id: Name
    approved: bool
    by: str | None
    reason: str | None
    args: Json = NULL
    result: tuple[Content, ...] = ()

    def repeats(self, earlier: ApprovalDecided) -> bool:
        is_same = (earlier.id, earlier.approved, earlier.result) == (self.id, self.approved, self.result)
        return is_same and same(earlier.args_json, self.args)


class Pause(Control, frozen=True):
    reason: str | None = None

    @property
    def cause(self) -> Failure | None:
        return None if self.reason is None else Failure("Paused", self.reason)


class Cancel(Control, frozen=True):
    pass


class Publish(Command, frozen=True):
    data: Json


class GetStatus(Command, frozen=True):
    run: Name | None = None


class CopyFrom(Command, frozen=True):
    """Fill this new session with another's events, up to and including `at`."""

    source: Name
    at: int | None


class Delete(Command, frozen=True):
    """Gives whether the session was deleted. With `before`, it stays if it has a later event or an unfinished run."""

    before: float | None = None


class Deliver(Command, frozen=True):
    """Serve what is due in the mailbox. With `resume`, the run has been found interrupted, and goes on in any case.

    Answered once the runs that this begins have stopped: with "more" if more may be due, and with "interrupted" if the
    run is left to the host's recovery.
    """

    has_signals: bool
    resume: bool = False


class AwaitQuiet(Command, frozen=True):
    """Answered when the session has nothing to do until a time, a message or a command comes."""


class Close(Command, frozen=True):
    grace: float


# Between the session, the system actor and subscribers.


class SetSubscribers(Frozen, frozen=True):
    refs: tuple[Ref, ...]


class Published(Frozen, frozen=True):
    """Events that were just committed, or a token, and the size of each in bytes."""

    events: tuple[Event, ...]
    sizes: tuple[int, ...]


class RunCached(Frozen, frozen=True):
    """The session keeps a waiting run of about this many bytes in memory."""

    session: Name
    size: int


class Evict(Frozen, frozen=True):
    """Stop the actors of the waiting run, if it is still cached."""


class Passivate(Frozen, frozen=True):
    """The session has nothing left to do after this many commands. If no more are on their way, it may be stopped."""

    sender: Ref
    session: Name
    commands: int


# From the session to the delivery actor.


class NotHosted(TellaskError):
    """This system has no code for the session's run."""


class GetConfig(Frozen, frozen=True):
    """Gives the `RunConfig` with which a run starts or goes on by itself, or fails with `NotHosted`."""

    session: Name
    topology: Name
    tenant: Tenant | None


class RowsAdded(Frozen, frozen=True):
    """These rows were in a commit. Answers for this system's own callers are among them, and are not stored."""

    rows: tuple[Row, ...]
    error: Failure | None


class CheckMailbox(Frozen, frozen=True):
    """An entity's run has stopped, so its next message may be due."""

    session: Name


class Slept(Frozen, frozen=True):
    """A run has fallen asleep, and wakes with this config."""

    session: Name
    config: RunConfig


class Woke(Frozen, frozen=True):
    session: Name
