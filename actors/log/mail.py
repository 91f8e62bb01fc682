"""What the rows of a mailbox hold. These structs are part of the stored format."""

import hashlib
from collections.abc import Sequence
from heapq import merge
from typing import Literal, TypeAlias

import msgspec
from msgspec import field

from ...topology.values import NULL, Json
from ..errors import StoreError
from ..message import EntityKey, Frozen, MessageName, Name, Readable, decoded
from ..ports.mailbox import Row
from .addresses import Address
from .failure import Failure

Outcome: TypeAlias = Literal["answered", "failed", "timeout", "deadlock", "full", "lost"]
"""How an ask ended. After `deadlock` and `full`, the entity never gets the message. A `lost` answer was trimmed."""

ASK = "ask:"
WAKE = "wake"
"""The name of the signal that is due at a sleeping run's first deadline."""


class ReplyTo(Frozen, frozen=True, array_like=True):
    """Where an answer goes: to a session's ask at the seq `token`, or with no topology, to a system's own caller."""

    address: Name
    topology: Name
    token: int


class Sent(Frozen, frozen=True, array_like=True):
    """A message that a run has sent, and a checksum of it. It is `open` if its sender cannot know what came of it."""

    id: Name
    digest: int
    state: Literal["open", "done", "failed"]


class EntityMessage(Readable, frozen=True, kw_only=True, omit_defaults=True):
    """A message to an entity. `due` is when it was sent, or the time for which it was."""

    id: Name
    entity: Name
    key: EntityKey
    due: float
    data_json: Json = field(name="data", default=NULL)
    data = decoded("data_json")
    sender: Name | None = None
    """The session whose run sent it."""
    name: MessageName | None = None
    cron: Name | None = None
    timezone: Name | None = None
    declared: bool = False
    """Whether it is a tick of one of the topology's `schedules`."""
    error: Failure | None = None
    """Why it failed."""
    failures: int = 0
    reply_to: ReplyTo | None = None
    repeat: Literal["never", "possible", "answer", "retry"] = "never"
    """An ask that was made before wants the first `answer`, or after a failure a `retry`. One that may be made again
    later is `possible`, so that its run is indexed."""
    earlier: tuple[Sent, ...] = ()
    """What its failed runs have sent, which is not sent again."""


class Answer(Frozen, frozen=True, kw_only=True, tag="answer", omit_defaults=True):
    id: Name
    token: int
    time: float
    outcome: Outcome
    output_json: Json = field(name="output", default=NULL)
    error: Failure | None = None


class Wake(Frozen, frozen=True, tag="wake"):
    pass


class Search(Frozen, frozen=True, tag="search"):
    """The entity has fallen asleep while it waits for answers, and has yet to look for a deadlock."""


class Trim(Frozen, frozen=True, tag="trim"):
    """The events up to this seq are older than the entity's `keep`."""

    through: int


Signal: TypeAlias = Answer | Wake | Search | Trim

_messages, _signals = msgspec.json.Decoder(EntityMessage), msgspec.json.Decoder(Signal)


def run_id(id: str, failures: int) -> str:
    """The id of the run for a message that has failed this often."""
    return f"{id}-{failures + 1}" if failures else id


def derived_id(*parts: object) -> str:
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=12).hexdigest()


# Rows of one mailbox share their names, so each use has a prefix.
def given_name(name: str, *, declared: bool = False) -> str:
    return f"schedule:{name}" if declared else f"name:{name}"


def ask_name(reply_to: str, token: int) -> str:
    return f"{ASK}{derived_id(reply_to, token)}"


def answer_name(token: int) -> str:
    return f"answer:{token}"


def failed_name(id: str) -> str:
    return f"failed:{id}"


def message_row(to: Address, message: EntityMessage, now: float) -> Row:
    name = None
    if message.name is not None and not message.failures:
        name = given_name(message.name, declared=message.declared)
    elif message.reply_to and message.reply_to.topology:  # It may have to be withdrawn, to end a deadlock.
        name = ask_name(message.reply_to.address, message.reply_to.token)
    data, due = msgspec.json.encode(message), message.due if message.due > now else 0
    return Row(address=to.session, topology=to.topology, kind="message", data=data, due=due, name=name)


def failed_row(at: Address, message: EntityMessage) -> Row:
    data = msgspec.json.encode(message)
    return Row(address=at.session, topology=at.topology, kind="failed", data=data, name=failed_name(message.id))


def answer_row(to: ReplyTo, answer: Answer) -> Row:
    """An answer to a system's caller is due from its time, so that it can expire if nobody takes it."""
    return signal_row(to.address, to.topology, answer, answer_name(to.token), 0 if to.topology else answer.time)


def signal_row(address: str, topology: str, signal: Signal, name: str, due: float) -> Row:
    return Row(address=address, topology=topology, kind="signal", data=msgspec.json.encode(signal), due=due, name=name)


def message_of(row: Row) -> EntityMessage:
    try:
        return _messages.decode(row.data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _unreadable(row, error) from None


def signal_of(row: Row) -> Signal:
    try:
        signal: Signal = _signals.decode(row.data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _unreadable(row, error) from None
    return signal


def in_order(rows: Sequence[Row]) -> list[tuple[Row, EntityMessage]]:
    """The first messages of a mailbox, from what `peek` gave.

    Those that were sent for at once keep the order of their commits, whatever their senders' clocks said, and a
    delayed one goes before the first that was sent after it fell due. The page ends with the first of those two
    groups to end, since that one may have more. It also ends before a message that may yet be replaced by name.
    """
    decoded = [(row, message_of(row)) for row in rows if row.kind == "message"]
    groups = [[pair for pair in decoded if pair[0].due], [pair for pair in decoded if not pair[0].due]]
    lasts, page = {group[-1][0].position for group in groups if group}, list[tuple[Row, EntityMessage]]()
    for row, message in merge(*groups, key=lambda pair: pair[1].due):
        if page and message.name is not None:
            break
        page.append((row, message))
        if row.position in lasts:
            break
    return page


def _unreadable(row: Row, error: Exception) -> StoreError:
    return StoreError(f"the mailbox of {row.address!r} holds a row that cannot be read: {error}")
