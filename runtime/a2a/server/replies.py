"""Turns a message to an unfinished task into a command. An unclear one is refused, and so approves nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from a2a.types import Message
from a2a.utils.errors import InvalidParamsError, UnsupportedOperationError

from ....actors.log.events import ApprovalDecided, MessageSent
from ....actors.log.result import Result, Wait
from ...server.caller import Caller
from .parts import value_of
from .tasks import TaskView

_BY = "a2a:"
"""A decision's `by` is this prefix and its message's id, so that a repeat of the message can be recognised."""
_WORDS = {"yes": True, "no": False}
_FORMS = 'a data part, {"approve": ID} or {"deny": ID, "reason": TEXT}'


class _Decision(NamedTuple):
    id: str
    approved: bool
    reason: str | None = None


async def deliver(caller: Caller, view: TaskView, message: Message) -> None:
    (session, run), result = view.id, view.result
    value, to, by = value_of(message, caller.service.files), _addressee(message), _BY + message.message_id
    if any(isinstance(each, MessageSent) and each.request_id == message.message_id for each in view.history):
        return
    decided = [each for each in view.history if isinstance(each, ApprovalDecided)]
    is_repeat = any(each.by == by for each in decided)
    # Repeated decisions that name their calls are made again, since the first attempt may have made only some.
    if is_repeat and (view.is_final or isinstance(value, str)):
        return
    if view.is_final:
        raise UnsupportedOperationError(
            f"the task is {result.status}, so it takes no more messages; leave out taskId to start another"
        )
    if result.status in ("paused", "interrupted") and value == {"resume": True}:
        await caller.resume(session, retry_failed=False)
    elif result.status == "paused":
        raise UnsupportedOperationError('the task is paused; send the data {"resume": true} first, or cancel it')
    elif to is None and (decisions := _decisions(result, decided, value)):
        for id, approved, reason in decisions:
            await (caller.approve(session, id, by, run) if approved else caller.deny(session, id, reason, by, run))
    else:
        await caller.send(session, value, to, run, message.message_id)


def _addressee(message: Message) -> str | None:
    if "to" not in message.metadata:
        return None
    if not isinstance(to := message.metadata["to"], str):
        raise InvalidParamsError("the metadata `to` must be an agent's name")
    return to


def _decisions(result: Result, decided: Sequence[ApprovalDecided], value: Any) -> list[_Decision]:
    """Empty if the value is a message for an agent."""
    approvals = [wait for wait in result.waits if wait.kind == "approval"]
    known = {wait.id: None for wait in approvals} | {each.id: each.approved for each in decided}
    items = value if isinstance(value, list) else [value]
    if known and any(isinstance(item, dict) and item.keys() & {"approve", "deny"} for item in items):
        decisions = [_decision(item) for item in items]
        for id, approved, _ in decisions:  # All are checked before any is made.
            if id not in known:
                raise _unclear(f"no call {id!r:.80} waits for approval", approvals)
            if known[id] not in (None, approved):
                raise _unclear(f"the call {id} cannot be both approved and denied", approvals)
            known[id] = approved
        return decisions
    if not approvals:
        return []
    if isinstance(value, str) and (word := value.strip().rstrip(".!").lower()) in _WORDS:
        if len(result.waits) > 1 or result.status != "waiting":
            raise _unclear(f"it is not clear what {word!r} answers", approvals)
        # This message could be a repeat of any earlier decision that was logged without its message's id.
        if _WORDS[word] and any(not (each.by or "").startswith(_BY) for each in decided):
            raise _unclear("this could answer an earlier question, so say which call is meant", approvals)
        return [_Decision(approvals[0].id, _WORDS[word])]
    if not any(wait.kind == "message" for wait in result.waits):
        raise _unclear("the task waits for a decision", approvals)
    return []


def _decision(item: Any) -> _Decision:
    match item:
        case {"approve": str(id), **rest} if not rest:
            return _Decision(id, True)
        case {"deny": str(id), **rest} if not rest:
            return _Decision(id, False)
        case {"deny": str(id), "reason": str() | None as reason, **rest} if not rest:
            return _Decision(id, False, reason)
    raise InvalidParamsError(f"each part of a message with a decision must be {_FORMS}")


def _unclear(why: str, approvals: Sequence[Wait]) -> InvalidParamsError:
    pending = ", ".join(wait.id for wait in approvals) or "none"
    return InvalidParamsError(f"{why}; answer with {_FORMS}. The calls that wait: {pending}")
