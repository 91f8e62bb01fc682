"""All that waits for a person, across the sessions that a caller may read, with what is needed to decide."""

import base64
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Annotated, Any, Literal, get_args
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ....actors.errors import Refused, StoreCorrupt, UnknownSession
from ....actors.log import events
from ....actors.log.folds.branch import Branch
from ....actors.log.folds.run import RunRecord
from ....actors.log.result import Wait
from ....actors.ports.model import Text
from ....actors.ports.store import SessionInfo, Status
from ....topology.values import NULL, Json
from ...reading import read_page, record_of, saved_history
from ..caller import Caller
from ..documents import PageSize, StrictInput, public_json
from ..problems import Problem
from ..service import Service

MAX_SESSIONS = 200
"""How many sessions one page looks into. A run that is at work may have a wait too, so each has to be asked."""
MAX_PAGE_BYTES = 4 << 20
MAX_INPUT_BYTES = 8 << 10
"""Every wait of a run repeats its input."""

_Unfinished = Literal["waiting", "paused", "interrupted", "running"]
_STATUSES: tuple[_Unfinished, ...] = get_args(_Unfinished)
_FOR_PEOPLE = ("approval", "message", "tool")

_MAX_WAITLESS = 100_000
_waitless = WeakKeyDictionary[Service, dict[str, tuple[float, int]]]()
"""By stored name, the `created` and `events` of the sessions that had no wait for a person at that point.

Without it, each poll of the page would read the log of every sleeping run. Only a server's loop touches its entry.
"""


class InboxQuery(StrictInput, frozen=True, kw_only=True):
    session: Annotated[str | None, Meta(description="Only the waits of this session.")] = None
    after: Annotated[str, Meta(description="The `next` of the page before.")] = ""
    limit: PageSize = 100


class OpenRequest(Struct, frozen=True, kw_only=True):
    """A wait that began at the event `seq`. Of an agent's waits for a message, it is the one that gets the next.

    `bound` has the arguments with their defaults. `said` is the model's text beside its call, or the agent's last emit
    since its last message. With `input_is_cut`, `input` is the start of the run's input, as JSON text.
    """

    session: str
    topology: str
    run: str
    status: Status
    id: str
    kind: Literal["approval", "message", "tool"]
    branch: str
    agent: str
    seq: int
    since: float
    until: float | None
    tool: str | None
    args: Any
    bound: Any
    said: Any
    input: Any
    input_is_cut: bool


class InboxPage(Struct, frozen=True, kw_only=True):
    """Runs that only wait come first, the latest first. A page may be short or empty, and still have a `next`.

    `damaged` has the sessions whose logs cannot be read. `user` is the name that `authorize` has given the caller.
    """

    waiting: list[OpenRequest]
    next: str | None
    damaged: list[str]
    user: str | None


class _Position(Struct, frozen=True, array_like=True):
    """After this session in the list of its status. With a `seq`, the session's later waits are still to come."""

    status: _Unfinished
    updated: float
    session: str
    seq: int = 0

    @classmethod
    def decode(cls, text: str) -> "_Position":
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(text), type=cls)
        except (ValueError, msgspec.DecodeError):
            raise Problem(400, "`after` must be the `next` of an earlier page") from None

    def encode(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()


async def read_inbox(caller: Caller, query: InboxQuery) -> InboxPage:
    found, damaged = list[OpenRequest](), list[str]()
    size = sessions = 0

    def page(next: _Position | None) -> InboxPage:
        return InboxPage(waiting=found, next=next.encode() if next else None, damaged=damaged, user=caller.user_name)

    async with aclosing(_sessions(caller, query)) as positions:
        async for at, info in positions:
            try:
                async with aclosing(_requests(caller, at.session, at.seq, info)) as requests:
                    async for request in requests:
                        found.append(request)
                        size += len(msgspec.json.encode(request))
                        if len(found) == query.limit or size >= MAX_PAGE_BYTES:
                            return page(replace(at, seq=request.seq))
            except StoreCorrupt:
                damaged.append(at.session)
            except (UnknownSession, Refused):  # It has been deleted since it was listed.
                pass
            if (sessions := sessions + 1) == MAX_SESSIONS:
                return page(replace(at, seq=0))
    return page(None)


async def _sessions(caller: Caller, query: InboxQuery) -> AsyncGenerator[tuple[_Position, SessionInfo], None]:
    """Each session that may have a wait, with the position from which to read it."""
    start = _Position.decode(query.after) if query.after else None
    if query.session is not None:
        yield _Position("waiting", 0, query.session, start.seq if start else 0), await caller.info(query.session)
        return
    if start and start.seq and (begun := await _info_if_readable(caller, start.session)):
        yield start, begun
    for status in _STATUSES[_STATUSES.index(start.status) if start else 0 :]:
        after = None
        if start and start.status == status:
            stored, time = caller.prefix + start.session, start.updated
            after = SessionInfo(session=stored, status=status, topology=None, events=0, created=time, updated=time)
        async with aclosing(caller.listed(status, "", after, min(query.limit, MAX_SESSIONS) + 1)) as listed:
            async for info in listed:
                yield _Position(status, info.updated, info.session), info


async def _info_if_readable(caller: Caller, session: str) -> SessionInfo | None:
    """A position comes from the client, so its session is checked as any other."""
    try:
        return await caller.info(session) if await caller.may_list(session) else None
    except Problem:
        return None


async def _requests(caller: Caller, session: str, after: int, info: SessionInfo) -> AsyncGenerator[OpenRequest, None]:
    system, stored = caller.service.system, caller.prefix + session
    waitless, version = _waitless.setdefault(caller.service, {}), (info.created, info.events)
    if waitless.get(stored) == version:
        return
    result = await system.status(stored)
    if not any(wait.kind in _FOR_PEOPLE for wait in result.waits):
        if len(waitless) >= _MAX_WAITLESS:
            waitless.clear()
        waitless[stored] = version
        return
    record, _ = await record_of(system, result, await saved_history(system, result))
    input = bytes(public_json(record.started.input_json))
    is_cut = len(input) > MAX_INPUT_BYTES
    for wait in _for_people(record):
        started = record.waits.started[wait.id]
        if started.seq <= after:
            continue
        call = started if isinstance(started, events.ApprovalRequested) else None
        speaker = wait.branch.rpartition("/")[0] if call else wait.branch
        said: Json | str | int | None = _last_said(record.branches[speaker])
        if isinstance(said, int):
            emitted = await read_page(system, result.session, said - 1, 1)
            said = next((public_json(e.data_json) for e in emitted if isinstance(e, events.Emitted)), None)
        yield OpenRequest(
            session=session,
            topology=record.started.topology,
            run=record.id,
            status=result.status,
            id=wait.id,
            kind="message" if wait.kind == "message" else "tool" if wait.kind == "tool" else "approval",
            branch=wait.branch,
            agent=wait.agent,
            seq=started.seq,
            since=started.time,
            until=wait.until,
            tool=call.tool if call else None,
            args=call.args_json if call else NULL,
            bound=call.bound_json if call else NULL,
            said=said,
            input=input[:MAX_INPUT_BYTES].decode(errors="ignore") if is_cut else Json(input),
            input_is_cut=is_cut,
        )


def _for_people(record: RunRecord) -> Iterator[Wait]:
    """A message is addressed to an agent, and goes to its oldest wait. The others cannot be answered yet."""
    for wait in record.waits.values():
        is_behind = wait.kind == "message" and wait.id != next(iter(record.waits.receivers[wait.agent]))
        if wait.kind in _FOR_PEOPLE and not is_behind:
            yield wait


def _last_said(branch: Branch) -> str | int | None:
    """The text of its model's last reply, or the seq of its last emit since it took a message."""
    for ordinal in sorted(branch.effects, reverse=True):
        match effect := branch.effects[ordinal]:
            case int():
                return effect
            case events.ModelReplied():
                return "".join(part.text for part in effect.content if isinstance(part, Text)) or None
            case events.MessageReceived():
                break
    return None
