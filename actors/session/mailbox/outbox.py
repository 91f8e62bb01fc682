"""A live run's messages to entities. Each one's row is inserted by the commit that logs its sending."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ....topology.cron import next_tick
from ...agents.activation import RunConfig
from ...kernel.actor import LoopActor, Ref, Wake, ask, logger, tell
from ...kernel.future import Future, answered, value_of
from ...log import mail
from ...log.addresses import Address
from ...log.events import EntityAnswered, EntityAsked, EntityTold, Event, ToEntity, Unscheduled
from ...log.failure import Failure
from ...log.folds.run import RunRecord
from ...log.folds.waits import digest_of
from ...log.mail import EntityMessage, ReplyTo
from ...message import Frozen
from ...services.mailboxes import Reserve, Unreserve
from ..journal import Journal
from ..messages import SendToEntity


class Stalled(NamedTuple):
    message: Frozen
    reply: Future[Any]
    has_room: Future[bool]


class Outbox:
    """A sender must hear of a full mailbox before its message is logged, and only the store knows.

    While it is being asked, all that the run's agents send is stalled, so that the log has it in the same order.
    """

    def __init__(self, actor: LoopActor, journal: Journal, mailboxes: Ref, run: RunRecord, config: RunConfig) -> None:
        self.stalled: deque[Stalled] = deque()
        self._actor = actor
        self._journal = journal
        self._mailboxes = mailboxes
        self._run = run
        self._topology = config.topology
        self._tenant = run.started.tenant or (config.tenant_of(journal.session) if config.tenant_of else None)

    def stall(self, message: Frozen, reply: Future[Any]) -> None:
        has_room = answered(True)
        if isinstance(message, SendToEntity):
            limit = self._topology.entities[message.event.entity].max_mailbox
            has_room = ask(self._mailboxes, Reserve(self.address_of(message.event).session, limit))
            self._actor.tell_when_done(has_room, Wake())
        self.stalled.append(Stalled(message, reply, has_room))

    def next(self) -> Stalled | None:
        return self.stalled.popleft() if self.stalled and self.stalled[0].has_room.done else None

    def abandon(self) -> Iterator[Future[Any]]:
        """Gives the replies to all that is still stalled."""
        while self.stalled:
            message, reply, has_room = self.stalled.popleft()
            if isinstance(message, SendToEntity):
                self.unreserve(message.event, has_room, has_room)
            yield reply

    def unreserve(self, event: ToEntity, has_room: Future[bool], when: Future[Any]) -> None:
        mailboxes, message = self._mailboxes, Unreserve(self.address_of(event).session)
        when.on_done(lambda: tell(mailboxes, message) if value_of(has_room) else None)

    def address_of(self, event: ToEntity) -> Address:
        return Address(self._tenant, self._topology.name, event.entity, event.key)

    def send(self, event: ToEntity, *, has_room: bool) -> Event:
        """Log the message and put it in its mailbox. Gives the last event, which for an ask may be a refusal."""
        event, earlier = self._identify(event)
        journal, to = self._journal, self.address_of(event)
        limit = self._topology.entities[to.entity].max_mailbox
        full = None if has_room or earlier else Failure("MailboxFull", mailbox_full(to, limit), event.branch)
        if isinstance(event, EntityTold) and full:
            return journal.append(replace(event, error=full))
        logged = journal.append(event)
        if isinstance(logged, EntityAsked):
            if full:
                return self._refuse(logged, "full", full)
            if to.session == journal.session:
                return self._refuse(logged, "deadlock", Failure("Deadlock", deadlock([to, to])))
            self.put_ask(logged, "possible" if earlier is None else "retry" if earlier == "failed" else "answer")
        elif isinstance(logged, Unscheduled) and earlier is None:
            journal.remove(to.session, mail.given_name(logged.name))
        elif isinstance(logged, EntityTold) and earlier is None:
            message = scheduled(
                self._message(logged), logged.after, logged.at, logged.cron, logged.timezone, logged.name
            )
            journal.put(mail.message_row(to, message, logged.time))
        return logged

    def put_ask(self, event: EntityAsked, repeat: Literal["possible", "retry", "answer"]) -> None:
        reply_to = ReplyTo(self._journal.session, self._run.started.topology, event.seq)
        message = replace(self._message(event), reply_to=reply_to, repeat=repeat)
        self._journal.put(mail.message_row(self.address_of(event), message, event.time))

    def _message(self, event: EntityTold | EntityAsked) -> EntityMessage:
        data, sender = event.data_json, self._journal.session
        return EntityMessage(
            id=event.id, entity=event.entity, key=event.key, due=event.time, data_json=data, sender=sender
        )

    def _identify(self, event: ToEntity) -> tuple[ToEntity, str | None]:
        """Tell a repeat from a new message that has taken another's place. Also gives the state of the first one.

        If the sender knew the first to be done and now sends something else, it has taken another path.
        """
        sent, digest = self._run.sent, digest_of(event)
        if (first := sent.get(event.id)) and first.state == "done" and first.digest != digest:
            event = replace(event, id=mail.derived_id(event.id, digest))
            first = sent.get(event.id)
        if first is None:
            return event, None
        if first.state == "open" and first.digest != digest:
            logger.warning(
                "%s sends %s other data than its earlier attempt did at this place. The earlier message stands, and "
                "this one is not sent",
                event.branch,
                self.address_of(event),
            )
        return replace(event, repeat=True), first.state

    def _refuse(self, asked: EntityAsked, outcome: mail.Outcome, error: Failure) -> Event:
        return self._journal.append(replace(answer_to(asked, outcome), error=replace(error, branch=asked.branch)))


def scheduled(
    message: EntityMessage,
    after: float | None,
    at: float | None,
    cron: str | None,
    timezone: str | None,
    name: str | None,
) -> EntityMessage:
    """A message whose `due` is now, put off as its sender asked. A schedule with no name gets its first id as one."""
    if cron is not None:
        due = next_tick(cron, timezone or "UTC", message.due)
        return replace(message, due=due, cron=cron, timezone=timezone, name=message.id if name is None else name)
    return replace(message, due=max(message.due + (after or 0), at or 0), name=name)


def answer_to(asked: EntityAsked, outcome: mail.Outcome) -> EntityAnswered:
    return EntityAnswered(
        run=asked.run,
        branch=asked.branch,
        ordinal=asked.ordinal,
        entity=asked.entity,
        key=asked.key,
        id=asked.id,
        outcome=outcome,
    )


def mailbox_full(to: object, limit: int) -> str:
    return f"the mailbox of {to} holds its max_mailbox of {limit:,} messages"


def deadlock(cycle: list[Address]) -> str:
    return f"these entities wait for each other: {' -> '.join(map(str, cycle))}"
