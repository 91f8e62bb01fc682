"""Runs that only wait for a time or an answer: their deadlines, their answers, and their falling asleep and waking."""

from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ...topology.values import NULL
from ..agents.activation import HAS_OWN_TIMER, IN_TOOL, MARKERS, Deadline, Idle
from ..log import mail
from ..log.addresses import Address
from ..log.events import EntityAsked, Event, MessageReceived, RunSlept, TimerFired, TimerStarted
from ..log.failure import Failure
from ..log.folds.run import RunRecord
from ..log.mail import Answer
from ..message import Frozen
from .journal import Journal
from .mailbox.outbox import answer_to

ASKS = "asks"
"""The key of the mark that lists the `OpenAsk`s of an entity while it sleeps. Deadlocks are found from these."""


class OpenAsk(Frozen, frozen=True, array_like=True):
    to: str
    id: str
    token: int
    time: float


class Idleness(NamedTuple):
    """What an idle run waits for. With no `kinds` and no `timeouts`, that is only a message or a decision."""

    kinds: frozenset[str]
    """The kinds of those of its waits that end by themselves."""
    timeouts: tuple[Deadline, ...]
    in_tool: bool
    has_own_timer: bool
    """Whether code waits inside a timeout that the log does not hold, and that would go with the actors."""


def idleness_of(idle: Idle, run: RunRecord) -> Idleness | None:
    """None if the report is out of date, because a wait that it names has ended."""
    others = list(filterfalse(run.waits.__contains__, idle.waits))
    if any(isinstance(each, str) and each not in MARKERS for each in others):
        return None
    timed = filter(run.waits.timed.__contains__, idle.waits) if run.waits.timed else ()
    kinds = frozenset(run.waits[str(id)].kind for id in timed)
    timeouts = tuple(each for each in others if isinstance(each, Deadline))
    return Idleness(kinds, timeouts, IN_TOOL in others, HAS_OWN_TIMER in others)


def sleep(journal: Journal, run: RunRecord, timeouts: Iterable[Deadline], *, release: bool) -> None:
    deadlines, seconds = tuple((each.branch, each.time) for each in timeouts), run.seconds(journal.now())
    journal.append(RunSlept(run=run.id, branch="", seconds=seconds, released=release, timeouts=deadlines))
    if run.waits.asks and (me := Address.of(journal.session)):
        asks = (
            OpenAsk(replace(me, entity=each.entity, key=each.key).session, each.id, each.seq, each.time)
            for each in run.waits.asks.values()
        )
        journal.mark(ASKS, msgspec.json.encode(list(asks)))
        journal.put(mail.signal_row(me.session, me.topology, mail.Search(), f"search:{journal.seq}", 0))
    if release:
        journal.sleep()
        if (when := first_deadline(run)) is not None:
            journal.put(mail.signal_row(journal.session, run.started.topology, mail.Wake(), mail.WAKE, when))


def end_sleep(journal: Journal, run: RunRecord) -> None:
    """Take back what `sleep` has stored. Call this before the event that ends the sleep."""
    if run.slept and journal.has_mailboxes:
        if run.slept.released:
            journal.remove(journal.session, mail.WAKE)
        if run.started.message:
            journal.mark(ASKS, b"[]")


def first_deadline(run: RunRecord) -> float | None:
    times = [time for _, time in run.slept.timeouts] if run.slept else []
    if first := run.waits.first_deadline():
        times.append(first[0])
    return min(times, default=None)


def expire(journal: Journal, run: RunRecord, until: float) -> Iterator[Event]:
    """End the waits whose deadlines have come by this time, in the order of those."""
    while (first := run.waits.first_deadline()) and first[0] <= until:
        match started := first[1]:
            case TimerStarted(ordinal=ordinal):
                end: Event = TimerFired(run=run.id, branch=started.branch, ordinal=ordinal, sleep=started.sleep)
            case EntityAsked():
                late = f"{started.entity}/{started.key} gave no answer within {started.timeout:g} s"
                end = replace(answer_to(started, "timeout"), error=Failure("TimeoutError", late, started.branch))
            case _:
                ordinal = getattr(started, "ordinal", 0)
                end = MessageReceived(run=run.id, branch=started.branch, ordinal=ordinal, sent=None, data_json=NULL)
        if run.status != "paused":  # Otherwise its lateness would be the length of the pause.
            journal.fire("sleep" if getattr(started, "sleep", False) else "timeout", first[0])
        yield journal.append(end)


def is_awaited(run: RunRecord | None, answer: Answer) -> bool:
    return run is not None and (asked := run.waits.asks.get(answer.token)) is not None and asked.id == answer.id


def receive(journal: Journal, run: RunRecord, answer: Answer) -> Iterator[Event]:
    """Log an answer, unless it came after its ask had timed out."""
    yield from expire(journal, run, min(answer.time, journal.now()))
    if is_awaited(run, answer):
        end = answer_to(run.waits.asks[answer.token], answer.outcome)
        yield journal.append(replace(end, output_json=answer.output_json, error=answer.error))
