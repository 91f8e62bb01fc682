"""What a function's future gives or raises, from the event or the outcome with which its effect has ended."""

from typing import Any

from ....topology.values import decode
from ...errors import CallError, Deadlock, MailboxFull
from ...log.events import EntityAnswered, EntityTold, MessageReceived, Unscheduled
from ...log.folds.branch import Outcome
from ...log.result import Ack

_REFUSALS = {"timeout": TimeoutError, "deadlock": Deadlock, "full": MailboxFull}


def message_of(received: MessageReceived) -> MessageReceived:
    if received.sent is None:
        raise TimeoutError("no message came in time")
    return received


def output_of(outcome: Outcome) -> Any:
    if outcome.error:
        raise CallError(outcome.error)
    return decode(outcome.output)


def answer_of(answered: EntityAnswered) -> Any:
    if error := answered.error:
        raise _REFUSALS[answered.outcome](error.message) if answered.outcome in _REFUSALS else CallError(error)
    return answered.output


def ack_of(sent: EntityTold | Unscheduled) -> Ack:
    if isinstance(sent, EntityTold) and sent.error:
        raise MailboxFull(sent.error.message)
    return Ack(sent.seq)
