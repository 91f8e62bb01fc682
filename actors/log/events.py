"""Every kind of event in a session's log. Their tags and fields are the stored format.

A user's value is held as JSON, in a field whose name ends in `_json`. The property without that ending decodes it,
so each reader gets a copy of its own.
"""

from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

import msgspec
from msgspec import field

from ...topology.values import NULL, Json
from ..errors import StoreCorrupt
from ..message import EntityKey, MessageName, Name, PatchName, Readable, RequestId, StateKeyName, Tenant, decoded
from ..ports.model import Content, Finish, Message, Opaque, Text, ToolCall, ToolDefinition, Usage
from .failure import Failure
from .mail import EntityMessage, Outcome
from .raised import Raised
from .state import Change, Write


class Event(Readable, frozen=True, kw_only=True, tag_field="kind", omit_defaults=True, gc=False):
    """The session gives each event its `seq` and `time`. `branch` is empty where no agent is concerned."""

    seq: int = 0
    time: float = 0
    run: Name | None
    branch: Name
    masked: bool = False
    """Whether it holds a mask in place of a secret, or has lost an opaque part that held one."""

    if TYPE_CHECKING:  # Each class narrows this to its tag, so that a test of `kind` tells a checker the class.
        kind: ClassVar[str]
    else:

        @property
        def kind(self) -> str:
            return str(self.__struct_config__.tag)


class Effect(Event, frozen=True, kw_only=True):
    ordinal: int
    """Counts a branch's effects, from 0. Replay finds the record of an effect by its branch and its ordinal."""


class ModelAnswer(Effect, frozen=True, kw_only=True):
    """How a request to a model has ended."""

    request: Name = ""
    """The request's key and then the branch's lineage, by which another run finds this answer, if it may reuse it."""
    reused: int = 0
    """The seq of the event that this one repeats, in the session that the run reuses. No request was sent."""


class _WithData(Event, frozen=True, kw_only=True):
    data_json: Json = field(name="data")
    data = decoded("data_json")


class _WithOutput(Event, frozen=True, kw_only=True):
    output_json: Json = field(name="output", default=NULL)
    error: Failure | None = None
    output = decoded("output_json")


class _OfToolCall(Event, frozen=True, kw_only=True):
    id: Name
    tool: Name
    index: int


class _WithArgs(_OfToolCall, frozen=True, kw_only=True):
    args_json: Json = field(name="args")
    bound_json: Json = field(name="bound", default=NULL)
    """For a call that needs approval, the arguments as the tool gets them, with their defaults."""
    digests: tuple[tuple[Name, int], ...] | None = None
    """For such a call, each parameter's name and a checksum of its value. It runs only with values that match."""
    args = decoded("args_json")
    bound = decoded("bound_json")


class RunStarted(Event, frozen=True, kw_only=True, tag="run_started"):
    """`changes` lead from the session's state to the run's first. The `local` keys end with the run."""

    kind: ClassVar[Literal["run_started"]]
    topology: Name
    input_json: Json = field(name="input")
    changes: tuple[Change, ...] = ()
    local: tuple[Name, ...] = ()
    request_id: RequestId | None = None
    ordered: bool = False
    """Whether functions get their results in the order of the log. They did not in release 0.1.0."""
    tenant: Tenant | None = None
    message: EntityMessage | None = None
    """In an entity, the message that the run handles. Its data is the run's input."""
    keep: float | None = None
    """For how many seconds after its end the run stays in an entity's log."""
    reuse: Name | None = None
    """The session whose answers the run reuses."""
    history: tuple[Message, ...] = ()
    history_for: tuple[Name, ...] = ()
    """The agents whose conversation is `history` from here on."""
    instruction: str = ""
    tools: tuple[ToolDefinition, ...] = ()
    """Tools that the client runs itself. The agents that talk with the user get these, and `instruction`."""
    input = decoded("input_json")


class RunSuspended(Event, frozen=True, kw_only=True, tag="run_suspended"):
    """The run needs no process, and can be resumed. `seconds` is its running time so far."""

    kind: ClassVar[Literal["run_suspended"]]
    status: Literal["waiting", "paused", "interrupted"]
    seconds: float
    error: Failure | None = None


class RunSlept(Event, frozen=True, kw_only=True, tag="run_slept"):
    """The run only waits for a time or an answer, until `run_resumed`. Its status stays `running`.

    With `released` it holds no lock. `timeouts` has the deadline of each open attempt that has a `timeout`, by branch.
    """

    kind: ClassVar[Literal["run_slept"]]
    seconds: float
    released: bool = False
    timeouts: tuple[tuple[Name, float], ...] = ()


class Trimmed(Event, frozen=True, kw_only=True, tag="trimmed"):
    """The events up to the seq `through` are removed, because they are older than the entity's `keep`."""

    kind: ClassVar[Literal["trimmed"]]
    through: int


class RunResumed(Event, frozen=True, kw_only=True, tag="run_resumed"):
    kind: ClassVar[Literal["run_resumed"]]
    retry_failed: bool = False
    ordered: bool = False
    reuse: Name | None = None
    """The session whose answers the run reuses from here on, if that was given. It is empty for none."""


class RunFinished(_WithOutput, frozen=True, kw_only=True, tag="run_finished"):
    """`changes` lead from the run's first state to its last."""

    kind: ClassVar[Literal["run_finished"]]
    status: Literal["completed", "failed", "cancelled"]
    seconds: float
    changes: tuple[Change, ...] = ()


class AgentStarted(Event, frozen=True, kw_only=True, tag="agent_started"):
    """One attempt begins. `type` is the agent's kind, and `index` its place among its parent's children."""

    kind: ClassVar[Literal["agent_started"]]
    agent: Name
    type: Name
    index: int
    attempt: int
    call: Name | None = None
    """The id of the model's call that this agent answers."""
    after: tuple[int, ...] = ()
    """In a graph, the indexes of its nearest ancestors that ran. Release 0.1.0 listed all of its ancestors."""


class AgentFinished(_WithOutput, frozen=True, kw_only=True, tag="agent_finished"):
    """One attempt ends. Only function and llm agents, and those with `save_as`, record an output.

    The attempt made `effects` effects. The `uncaught` ones caused its failure, and a new attempt does them again.
    """

    kind: ClassVar[Literal["agent_finished"]]
    agent: Name
    status: Literal["completed", "failed", "cancelled"]
    saved_as: Name | None = None
    effects: int = 0
    uncaught: tuple[int, ...] = ()
    unseen: tuple[int, ...] = ()
    """The ordinals of calls whose result the attempt never read. A new attempt reruns those that failed.

    If it has completed, they are those of its unread receives, whose messages go back to the queue.
    """
    stale: tuple[Name, ...] = ()
    """Children that an earlier attempt ran and this one did not, which no longer count."""
    merged: tuple[tuple[int, int], ...] = ()
    """For each `ctx.call` whose writes count: its ordinal, and how many effects had begun when they were merged."""
    final: bool = False
    """The failure went to the function that called this agent, so a changed `retry` gives it no more attempts."""
    departed: int | None = None
    """The ordinal from which a new attempt may discard the log. The error has said what would then run again."""
    ambiguous: bool = False
    """The error has said that release 0.1.0 did not log what the function saw. A new attempt takes the log's order."""
    input_json: Json = field(name="input", default=NULL)
    """That of a map's item or a loop's round that has failed, which no other event need hold."""
    input = decoded("input_json")


class FannedOut(Effect, frozen=True, kw_only=True, tag="fanned_out"):
    """A map or a parallel has `count` children. `digest` is a checksum of a map's items."""

    kind: ClassVar[Literal["fanned_out"]]
    count: int
    digest: int = 0
    tolerant: bool = False
    """Whether the join may succeed although a child fails."""
    collect: bool = True
    """False if the children's outputs are of no use, so that the fold need not keep them."""


class Joined(Effect, frozen=True, kw_only=True, tag="joined"):
    """The indexes of the children that won a `first` or a quorum."""

    kind: ClassVar[Literal["joined"]]
    winners: tuple[int, ...]


SOURCE_ORDINAL, SINK_ORDINAL = 0, 1
"""A streaming map's `agent_finished` has one of these as `uncaught` if its source or its sink has failed it."""


class SourceItem(Readable, frozen=True, omit_defaults=True, gc=False):
    """With an `error`, the source could not read it, so it fails without running."""

    input_json: Json = field(name="input")
    error: Failure | None = None
    input = decoded("input_json")


class SourcePosition(Readable, frozen=True, omit_defaults=True):
    """Where a source is: `skip` items after its last `cursor`, or after its start. `digest` is their checksum."""

    cursor_json: Json = field(name="cursor", default=NULL)
    skip: int = 0
    digest: int = 0
    cursor = decoded("cursor_json")


class ItemsRead(Event, frozen=True, kw_only=True, tag="items_read"):
    """A streaming map has these items, from the index `first` on. With `last`, its source has ended."""

    kind: ClassVar[Literal["items_read"]]
    first: int
    items: tuple[SourceItem, ...]
    position: SourcePosition
    total: int | None = None
    """How many items the source expects to have in all."""
    last: bool = False
    tolerant: bool = False
    isolate: bool = False


class ItemFinished(_WithOutput, frozen=True, kw_only=True, tag="item_finished"):
    """A streaming map has an item's result. From here on, the fold does not hold that item's branches."""

    kind: ClassVar[Literal["item_finished"]]
    index: int
    input_json: Json = field(name="input")
    child: Name = ""
    """The item's branch. One that could not be read has none."""
    since: int = 0
    """The seq of its `items_read` or `item_retried`."""
    retried: bool = False
    writes: tuple[Write, ...] = ()
    input = decoded("input_json")


class ItemRetried(Event, frozen=True, kw_only=True, tag="item_retried"):
    """A failed item is queued again. `history` repeats the events of its branches, so that it goes on from those."""

    kind: ClassVar[Literal["item_retried"]]
    index: int
    input_json: Json = field(name="input")
    history: tuple[Json, ...]
    input = decoded("input_json")


class ItemsDelivered(Event, frozen=True, kw_only=True, tag="items_delivered"):
    """The sink has had the next `count` results, and last returned `cursor`.

    Of their writes, `totals` has one for each key that needs no more, which stands for all its earlier ones.
    """

    kind: ClassVar[Literal["items_delivered"]]
    count: int
    cursor_json: Json = field(name="cursor", default=NULL)
    writes: tuple[Write, ...] = ()
    totals: tuple[Write, ...] = ()
    cursor = decoded("cursor_json")


class Skipped(Effect, frozen=True, kw_only=True, tag="skipped"):
    """The nodes of a graph to which no edge was taken."""

    kind: ClassVar[Literal["skipped"]]
    agents: tuple[Name, ...]


class AgentCalled(Effect, frozen=True, kw_only=True, tag="agent_called"):
    """From `ctx.call`."""

    kind: ClassVar[Literal["agent_called"]]
    agent: Name
    input_json: Json = field(name="input")
    input = decoded("input_json")

    @property
    def child(self) -> str:
        return f"{self.branch}/{self.agent}#{self.ordinal + 1}"


class HandedOff(Effect, frozen=True, kw_only=True, tag="handed_off"):
    """An llm agent's conversation goes on in another agent, whose output becomes its own."""

    kind: ClassVar[Literal["handed_off"]]
    to: Name

    @property
    def child(self) -> str:
        return f"{self.branch}/{self.to}"


class Emitted(_WithData, frozen=True, kw_only=True, tag="emitted"):
    """From `ctx.emit`, or from `system.publish`, which has no run, branch or ordinal."""

    kind: ClassVar[Literal["emitted"]]
    ordinal: int | None = None


class StateSet(Effect, frozen=True, kw_only=True, tag="state_set"):
    kind: ClassVar[Literal["state_set"]]
    key: StateKeyName
    value_json: Json = field(name="value")
    value = decoded("value_json")


class StepStarted(Effect, frozen=True, kw_only=True, tag="step_started"):
    """`digest` is a checksum of the arguments. It is kept only where tasks await the function's effects."""

    kind: ClassVar[Literal["step_started"]]
    name: Name
    digest: int = 0


class StepFinished(_WithOutput, frozen=True, kw_only=True, tag="step_finished"):
    kind: ClassVar[Literal["step_finished"]]
    ordinal: int
    name: Name
    raised: Raised | None = None
    digest: int = 0


class TimerStarted(Effect, frozen=True, kw_only=True, tag="timer_started"):
    """From `ctx.sleep`, or `ctx.wait` with a timeout. The deadline is this many seconds after the event's time."""

    kind: ClassVar[Literal["timer_started"]]
    seconds: float
    sleep: bool = False


class TimerFired(Effect, frozen=True, kw_only=True, tag="timer_fired"):
    """The deadline has passed. The function gets the results that come before this event in the log."""

    kind: ClassVar[Literal["timer_fired"]]
    sleep: bool = False


class TimerStopped(Effect, frozen=True, kw_only=True, tag="timer_stopped"):
    """A `ctx.wait` has ended before its timeout."""

    kind: ClassVar[Literal["timer_stopped"]]


class EffectCancelled(Event, frozen=True, kw_only=True, tag="effect_cancelled"):
    """The function cancelled its step, call or wait with this ordinal, and never gets that one's result."""

    kind: ClassVar[Literal["effect_cancelled"]]
    ordinal: int


class Woken(Event, frozen=True, kw_only=True, tag="woken"):
    """Something that is not in the log, such as an asyncio timer, moved a function on while it awaited results.

    The function had started `effects` effects, had the results up to the seq `after`, and had waited for `seconds`.
    Replay holds back later results until it has moved on again.
    """

    kind: ClassVar[Literal["woken"]]
    effects: int
    after: int
    seconds: float
    cut_short: bool = False
    """Whether that ended a wait for a result. Otherwise the function was sleeping or doing I/O."""
    missed: bool = False
    """Whether the next result had come at that instant, too late for the wait."""


class Patched(Event, frozen=True, kw_only=True, tag="patched"):
    """From `ctx.patched`. It has no ordinal, so the check can later be taken out of the code."""

    kind: ClassVar[Literal["patched"]]
    name: PatchName


class Discarded(Event, frozen=True, kw_only=True, tag="discarded"):
    """Changed code has taken over, and the effects with these ordinals no longer count.

    Their messages go back to the queue, and what takes their place gets new idempotency keys.
    """

    kind: ClassVar[Literal["discarded"]]
    ordinals: tuple[int, ...]


class Prompted(Effect, frozen=True, kw_only=True, tag="prompted"):
    """An llm agent's instruction and prompt, as rendered. With `memory`, what follows joins its conversation."""

    kind: ClassVar[Literal["prompted"]]
    instruction: str
    content: tuple[Content, ...]
    """Empty if the conversation was handed to this agent."""
    memory: bool = False
    last_turns: int | None = None


class ModelCalled(Effect, frozen=True, kw_only=True, tag="model_called"):
    kind: ClassVar[Literal["model_called"]]
    model: Name


class ModelReplied(ModelAnswer, frozen=True, kw_only=True, tag="model_replied"):
    kind: ClassVar[Literal["model_replied"]]
    content: tuple[Text | Opaque | ToolCall, ...]
    finish: Finish
    usage: Usage
    model: Name = ""


class ModelFailed(ModelAnswer, frozen=True, kw_only=True, tag="model_failed"):
    """A request failed or was cancelled. `usage` is what it is known to have spent.

    With `overflow`, the request was too long. That uses up its ordinal, and the next events shorten the conversation.
    """

    kind: ClassVar[Literal["model_failed"]]
    error: Failure
    usage: Usage
    retrying: bool = False
    overflow: bool = False


class AnswerRejected(Effect, frozen=True, kw_only=True, tag="answer_rejected"):
    """An answer did not fit the agent's `output`, and went back to the model with this reason."""

    kind: ClassVar[Literal["answer_rejected"]]
    reason: str


class Nudged(Effect, frozen=True, kw_only=True, tag="nudged"):
    """The model seemed stuck, and was told this."""

    kind: ClassVar[Literal["nudged"]]
    text: str


class Summarized(ModelAnswer, frozen=True, kw_only=True, tag="summarized"):
    """From here on, this text stands for all of the conversation but its last `kept` messages.

    `digest` identifies the conversation that was summarised. If a join later adds turns from a parallel branch to
    that conversation, the digest no longer matches, and the summary is not used.
    """

    kind: ClassVar[Literal["summarized"]]
    text: str
    kept: int
    usage: Usage
    digest: Name
    model: Name = ""


class Truncated(Effect, frozen=True, kw_only=True, tag="truncated"):
    """From here on, the model is shown only so many characters of the results of the calls with these ids."""

    kind: ClassVar[Literal["truncated"]]
    limits: tuple[tuple[Name, int], ...]


class ToolCalled(_WithArgs, frozen=True, kw_only=True, tag="tool_called"):
    """The tool is about to run. `index` counts the agent's calls, from 1."""

    kind: ClassVar[Literal["tool_called"]]
    edited: bool = False
    """Whether these arguments are those of its approval, in place of the model's."""


ToolStatus: TypeAlias = Literal["ok", "error", "invalid", "denied", "cancelled", "unknown"]


class ToolReturned(_OfToolCall, frozen=True, kw_only=True, tag="tool_returned"):
    """What the model is told. An `invalid` or `denied` call never ran, so it has no `tool_called`."""

    kind: ClassVar[Literal["tool_returned"]]
    status: ToolStatus
    content: tuple[Content, ...]
    error: Failure | None = None
    effects: int = 0


class ApprovalRequested(_WithArgs, frozen=True, kw_only=True, tag="approval_requested"):
    """With `client`, the tool is one of the run's `tools`, and the call waits for the client to give its result."""

    kind: ClassVar[Literal["approval_requested"]]
    client: bool = False


class ApprovalDecided(Event, frozen=True, kw_only=True, tag="approval_decided"):
    kind: ClassVar[Literal["approval_decided"]]
    id: Name
    approved: bool
    by: str | None = None
    reason: str | None = None
    args_json: Json = field(name="args", default=NULL)
    """The arguments with which the call is to run, if they were edited."""
    result: tuple[Content, ...] = ()
    """What a client's tool has returned."""
    args = decoded("args_json")


class MessageSent(_WithData, frozen=True, kw_only=True, tag="message_sent"):
    """From `ctx.tell`, or from `run.send`, which has no sender, branch or ordinal."""

    kind: ClassVar[Literal["message_sent"]]
    to: Name
    sender: Name | None = None
    ordinal: int | None = None
    request_id: RequestId | None = None


class MessageAwaited(Effect, frozen=True, kw_only=True, tag="message_awaited"):
    """From `ctx.receive`. Any deadline is `timeout` seconds after the event's time."""

    kind: ClassVar[Literal["message_awaited"]]
    timeout: float | None = None


class MessageReceived(_WithData, frozen=True, kw_only=True, tag="message_received"):
    """`sent` is the seq of the message that was taken, or None if the wait timed out."""

    kind: ClassVar[Literal["message_received"]]
    ordinal: int
    sent: int | None
    sender: Name | None = None


class ToEntity(Event, frozen=True, kw_only=True):
    """With `repeat`, an earlier attempt has sent the message of this id, so it is not sent again."""

    ordinal: int
    entity: Name
    key: EntityKey
    id: Name
    repeat: bool = False


class EntityTold(ToEntity, frozen=True, kw_only=True, tag="entity_told"):
    """From `ctx.tell`. With an `error`, the mailbox had no room."""

    kind: ClassVar[Literal["entity_told"]]
    data_json: Json = field(name="data")
    data = decoded("data_json")
    after: float | None = None
    at: float | None = None
    cron: Name | None = None
    timezone: Name | None = None
    name: MessageName | None = None
    error: Failure | None = None


class EntityAsked(ToEntity, frozen=True, kw_only=True, tag="entity_asked"):
    """From `ctx.ask`. The answer goes to the session `sender`, which differs from this one after a fork."""

    kind: ClassVar[Literal["entity_asked"]]
    data_json: Json = field(name="data")
    data = decoded("data_json")
    sender: Name
    timeout: float | None = None


class EntityAnswered(_WithOutput, frozen=True, kw_only=True, tag="entity_answered"):
    kind: ClassVar[Literal["entity_answered"]]
    ordinal: int
    entity: Name
    key: EntityKey
    id: Name
    outcome: Outcome


class Unscheduled(ToEntity, frozen=True, kw_only=True, tag="unscheduled"):
    """From `ctx.unschedule`."""

    kind: ClassVar[Literal["unscheduled"]]
    name: MessageName


class Streamed(Event, frozen=True, kw_only=True):
    """It is never logged and may be dropped; `seq` is that of the last event before it."""

    agent: Name
    text: str


class Token(Streamed, frozen=True, kw_only=True, tag="token"):
    """Streamed text. After a `model_failed` in the same branch, the text starts over."""

    kind: ClassVar[Literal["token"]]


class ReasoningToken(Streamed, frozen=True, kw_only=True, tag="reasoning_token"):
    """Streamed reasoning, for the subscribers that ask for it."""

    kind: ClassVar[Literal["reasoning_token"]]


Logged: TypeAlias = (
    RunStarted
    | RunSuspended
    | RunSlept
    | Trimmed
    | RunResumed
    | RunFinished
    | AgentStarted
    | AgentFinished
    | FannedOut
    | Joined
    | ItemsRead
    | ItemFinished
    | ItemRetried
    | ItemsDelivered
    | Skipped
    | AgentCalled
    | HandedOff
    | Nudged
    | Summarized
    | Truncated
    | Emitted
    | StateSet
    | StepStarted
    | StepFinished
    | TimerStarted
    | TimerFired
    | TimerStopped
    | EffectCancelled
    | Woken
    | Patched
    | Discarded
    | Prompted
    | ModelCalled
    | ModelReplied
    | ModelFailed
    | AnswerRejected
    | ToolCalled
    | ToolReturned
    | ApprovalRequested
    | ApprovalDecided
    | MessageSent
    | MessageAwaited
    | MessageReceived
    | EntityTold
    | EntityAsked
    | EntityAnswered
    | Unscheduled
)
AnyEvent: TypeAlias = Logged | Token | ReasoningToken

_encoder = msgspec.json.Encoder()
encode_event, encode_event_into, encode_events = _encoder.encode, _encoder.encode_into, _encoder.encode_lines
_decoder = msgspec.json.Decoder(Logged)


def decode_event(line: bytes) -> Event:
    try:
        event: Event = _decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StoreCorrupt(f"the store holds an event that cannot be read: {error}") from None
    return event
