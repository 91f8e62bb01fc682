"""The JSON that the routes take and give. The OpenAPI description is made from these types."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from ...actors.log.events import Event, ItemRetried, StepFinished, ToolReturned, decode_event, encode_event
from ...actors.log.failure import Failure
from ...actors.log.mail import EntityMessage
from ...actors.log.result import Result, Wait
from ...actors.masking import masked, masked_json
from ...actors.ports.model import Text
from ...actors.ports.store import SessionInfo, Status
from ...topology.values import Json
from ..arguments import MAX_ID_LENGTH

MAX_PAGE = 1000

Seq = Annotated[int, Meta(ge=0, lt=2**62)]
Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE)]

_SETTLED_ERROR = re.compile(rb'(?<=,)"error":("[^"\\]*(?:\\.[^"\\]*)*")')


class StrictInput(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class StartRun(StrictInput, frozen=True, kw_only=True):
    """`topology` may be left out if only one is served, and `session` to get a new one."""

    input: Any = None
    topology: str | None = None
    session: str | None = None


class SendMessage(StrictInput, frozen=True, kw_only=True):
    """`to` may be left out when only one agent can take the message. With `run`, no later run can get it."""

    data: Any
    to: str | None = None
    run: Id | None = None


class ForRun(StrictInput, frozen=True, kw_only=True):
    """With `run`, the command cannot reach a later run. Without it, it is for the session's last."""

    run: Id | None = None


class _Decision(ForRun, frozen=True, kw_only=True):
    id: Id
    by: str | None = None


class Approve(_Decision, frozen=True, kw_only=True):
    """`args` replace all of the model's arguments."""

    args: dict[str, Any] | None = None


class Deny(_Decision, frozen=True, kw_only=True):
    reason: str | None = None


class AnswerCall(_Decision, frozen=True, kw_only=True):
    result: Any


class ResumeRun(ForRun, frozen=True, kw_only=True):
    retry_failed: bool = False


class Tell(StrictInput, frozen=True, kw_only=True):
    """Give at most one of `after` (seconds), `at` and `cron`. A `name` replaces the pending message of that name."""

    message: Any = None
    after: float | None = None
    at: datetime | float | None = None
    cron: str | None = None
    timezone: str | None = None
    name: str | None = None


class Ask(StrictInput, frozen=True, kw_only=True):
    """After `timeout` seconds the answer is 504, and the message is still handled."""

    message: Any = None
    timeout: float | None = None


class FailedMessage(StrictInput, frozen=True, kw_only=True):
    id: Id


class Unschedule(StrictInput, frozen=True, kw_only=True):
    name: Id


class EntityQuery(StrictInput, frozen=True, kw_only=True):
    topology: Annotated[str | None, Meta(description="Needed if several that are served have this entity.")] = None


class MessagesQuery(EntityQuery, frozen=True, kw_only=True):
    limit: PageSize = 100


class EntitiesQuery(MessagesQuery, frozen=True, kw_only=True):
    entity: str | None = None
    after: str = ""


class WaitQuery(StrictInput, frozen=True, kw_only=True):
    wait: Annotated[bool, Meta(description="Answer only when the run has stopped.")] = False


class StartQuery(WaitQuery, frozen=True, kw_only=True):
    stream: Annotated[bool, Meta(description="Answer with the run's events as they come, until it stops.")] = False
    tokens: Annotated[bool, Meta(description="Stream the events, and streamed text too.")] = False
    reasoning: Annotated[bool, Meta(description="Stream the events, and streamed reasoning too.")] = False


class SessionsQuery(StrictInput, frozen=True, kw_only=True):
    status: Status | None = None
    prefix: str = ""
    offset: Seq = 0
    limit: PageSize = 100


class AfterQuery(StrictInput, frozen=True, kw_only=True):
    after: Seq = 0


class TimelineQuery(AfterQuery, frozen=True, kw_only=True):
    """`time` is that of the event `after`. With `new`, the session need not exist yet."""

    time: float | None = None
    tokens: bool = False
    new: bool = False


class EventsQuery(AfterQuery, frozen=True, kw_only=True):
    limit: PageSize = MAX_PAGE


class StreamQuery(StrictInput, frozen=True, kw_only=True):
    after: Annotated[Seq, Meta(description="The header Last-Event-ID takes its place.")] = 0
    tokens: Annotated[bool, Meta(description="Also give streamed text, in events that have no id.")] = False
    reasoning: Annotated[bool, Meta(description="Also give streamed reasoning, in events that have no id.")] = False
    until: Literal["finished", "stopped", "never"] = "finished"


class Error(Struct, frozen=True, omit_defaults=True):
    type: str
    message: str
    branch: str = ""


class Refusal(Struct, frozen=True):
    error: Error


class Spent(Struct, frozen=True):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    cost: float
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0


class Waiting(Struct, frozen=True):
    id: str
    kind: Literal["message", "approval", "time", "answer", "tool"]
    branch: str
    agent: str
    tool: str | None
    args: Any
    until: float | None
    entity: str | None
    key: str | None

    @classmethod
    def of(cls, wait: Wait) -> "Waiting":
        fields = asdict(wait)
        return cls(args=fields.pop("args_json"), **fields)


class RunStatus(Struct, frozen=True, kw_only=True):
    """A run as it stands at the event `seq`. Its own events follow the event `after`."""

    session: str
    run: str | None
    status: Status
    after: int
    seq: int
    output: Any
    state: Any
    error: Error | None
    usage: Spent
    waiting: list[Waiting]

    @classmethod
    def of(cls, session: str, result: Result) -> "RunStatus":
        usage = result.usage
        return cls(
            session=session,
            run=result.run,
            status=result.status,
            after=max(0, result.first_seq - 1),
            seq=result.seq,
            output=public_json(result.output_json),
            state=public_json(result.state_json),
            error=_public_error(result.error),
            usage=Spent(total_tokens=usage.total_tokens, **asdict(usage)),
            waiting=[Waiting.of(wait) for wait in result.waits],
        )


class SessionPage(Struct, frozen=True):
    """Most recently updated first. `next` is the `offset` of the next page, if there may be one."""

    sessions: list[SessionInfo]
    next: int | None


class EventPage(Struct, frozen=True):
    """Each event has `seq`, `time`, `run`, `branch` and `kind`. `next` is the `after` of the next page, if any."""

    events: list[Any]
    next: int | None


class Committed(Struct, frozen=True):
    seq: int


class Queued(Struct, frozen=True):
    """The message is in the mailbox of the entity that has this session."""

    session: str


class Answered(Struct, frozen=True):
    session: str
    output: Any


class Removed(Struct, frozen=True):
    """Whether there was such a message."""

    removed: bool


class EntityState(Struct, frozen=True):
    """The state after the last message that completed."""

    session: str
    state: Any


class EntitySummary(Struct, frozen=True, kw_only=True):
    """It is `busy` with an unfinished run, and next `due` at that time, or with 0, now."""

    session: str
    topology: str
    entity: str
    key: str
    pending: int
    failed: int
    busy: bool
    due: float | None


class EntityPage(Struct, frozen=True):
    """In the order of their sessions' ids. `next` is the `after` of the next page, if there is one."""

    entities: list[EntitySummary]
    next: str | None


class MailboxMessage(Struct, frozen=True, kw_only=True):
    """`sender` is the session whose run sent it."""

    id: str
    data: Any
    due: float
    sender: str | None
    name: str | None
    cron: str | None
    timezone: str | None
    error: Error | None
    failures: int

    @classmethod
    def of(cls, message: EntityMessage, sender: str | None) -> "MailboxMessage":
        same = {name: getattr(message, name) for name in ("id", "due", "name", "cron", "timezone", "failures")}
        return cls(data=public_json(message.data_json), sender=sender, error=_public_error(message.error), **same)


class MessageList(Struct, frozen=True):
    """`more` says whether `limit` has left some out."""

    messages: list[MailboxMessage]
    more: bool


class Health(Struct, frozen=True):
    ok: bool = True


def public_failure(failure: Failure) -> Failure:
    if failure.type in ("StoreError", "StoreCorrupt"):
        return Failure(failure.type, "the store has failed")
    return Failure(failure.type, masked(failure.message), failure.branch)


def _public_error(failure: Failure | None) -> Error | None:
    shown = failure and public_failure(failure)
    return Error(shown.type, shown.message, shown.branch) if shown else None


def public_event(event: Event) -> bytes:
    """An event's JSON, without tracebacks, and with secrets masked in its errors."""
    if (failure := getattr(event, "error", None)) is not None:
        event = replace(event, error=public_failure(failure))
        if isinstance(event, StepFinished):
            event = replace(event, raised=None)
    if isinstance(event, ItemRetried):
        event = replace(event, history=tuple(Json(public_event(decode_event(bytes(line)))) for line in event.history))
    if isinstance(event, ToolReturned) and event.status != "ok":
        parts = (Text(masked(part.text)) if isinstance(part, Text) else part for part in event.content)
        event = replace(event, content=tuple(parts))
    return bytes(public_json(Json(encode_event(event))))


def public_json(value: Json) -> Json:
    """Masks the errors in a `settled` join's output, since release 0.1.0 recorded errors with their secrets."""

    def mask(match: re.Match[bytes]) -> bytes:
        return b'"error":%b' % bytes(masked_json(Json(match[1])))

    data = bytes(value)
    return Json(_SETTLED_ERROR.sub(mask, data)) if b'"status":"failed"' in data else value
