"""Checks the logs of a store's sessions against each other: what was sent to entities, and what they handled."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from ....actors.log.addresses import Address
from ....actors.log.events import EntityAnswered, EntityAsked, EntityTold, Event, RunFinished, RunStarted, ToEntity
from ....actors.log.mail import EntityMessage
from ....actors.services.senders import RECEIPT_SECONDS
from ....topology.values import same
from .log import Violation

OUT_OF_ORDER = "it is handled after a message that the same session sent later"

_Send = EntityTold | EntityAsked
_Found = Iterator[tuple[Event, str]]


@dataclass
class _Run:
    started: RunStarted
    message: EntityMessage
    finished: RunFinished | None = None

    @property
    def has_failed(self) -> bool:
        return self.finished is not None and self.finished.status != "completed"


def receiver_of(event: ToEntity | EntityAnswered, run: RunStarted) -> str:
    """The session of the entity to which an event of this run refers."""
    return Address(run.tenant, run.topology, event.entity, event.key).session


class _Session:
    def __init__(self, log: Iterable[Event]) -> None:
        self.is_whole = True
        self.runs: dict[str, list[_Run]] = {}
        """By message id, in the order of each message's first run."""
        self.sent: dict[str, tuple[str, _Send]] = {}
        """By id, each message that was put in a mailbox and not withdrawn, with its receiver."""
        self.answers: list[tuple[str, EntityAnswered]] = []
        started: RunStarted | None = None
        for event in log:
            if isinstance(event, RunStarted):
                self.is_whole &= started is not None or event.seq == 1
                started = event
                if event.message:
                    self.runs.setdefault(event.message.id, []).append(_Run(event, event.message))
            elif started:
                self._add(event, started)

    def _add(self, event: Event, started: RunStarted) -> None:
        match event:
            case RunFinished() if started.message:
                self.runs[started.message.id][-1].finished = event
            case EntityTold(repeat=False, error=None) | EntityAsked(repeat=False):
                self.sent[event.id] = receiver_of(event, started), event
            case EntityAnswered(outcome="deadlock" | "full"):
                if (first := self.sent.get(event.id)) and (first[1].run, first[1].ordinal) == (
                    event.run,
                    event.ordinal,
                ):
                    self.sent[event.id] = "", first[1]
            case EntityAnswered(outcome="answered" | "failed"):
                self.answers.append((receiver_of(event, started), event))


def check_messages(logs: Mapping[str, Iterable[Event]], *, delivered: bool = False) -> dict[str, list[Violation]]:
    """By session, each violation among these logs, which are given by their sessions' ids.

    With `delivered`, each message that was sent for at once, with no name, must have started its run. A log that is
    missing or trimmed is not blamed for what it lacks. The logs must be read while nothing writes to them.
    """
    sessions, violations = {id: _Session(log) for id, log in logs.items()}, dict[str, list[Violation]]()
    for id, session in sessions.items():
        found = [*_repeats(session), *_arrivals(id, sessions), *_answers(session, sessions)]
        found += _losses(session, sessions) if delivered else ()
        if found:
            violations[id] = sorted(Violation(event.seq, event.branch, rule) for event, rule in found)
    return violations


def _repeats(session: _Session) -> _Found:
    for id, runs in session.runs.items():
        for before, run in pairwise(runs):
            if run.message.sender is None and run.started.time - runs[0].message.due >= RECEIPT_SECONDS:
                continue  # Its request id may have been forgotten.
            if not before.has_failed:
                yield run.started, f"the message {id} is handled again, though it had not failed"


def _arrivals(id: str, sessions: Mapping[str, _Session]) -> _Found:
    latest: dict[str, int] = {}
    for first, *_ in sessions[id].runs.values():
        message = first.message
        if Address.of(id) is None or (sender := sessions.get(message.sender or "")) is None:
            continue
        receiver, sent = sender.sent.get(message.id, ("", None))
        if sent is None:
            if sender.is_whole and message.cron is None:
                yield first.started, f"{message.sender} never sent the message {message.id}"
        elif not same(sent.data_json, first.started.input_json):
            yield first.started, f"{message.sender} sent other data as the message {message.id}"
        elif receiver and _is_immediate(sent) and not message.failures:
            if sent.seq < latest.get(str(message.sender), 0):
                yield first.started, OUT_OF_ORDER
            latest[str(message.sender)] = sent.seq


def _answers(session: _Session, sessions: Mapping[str, _Session]) -> _Found:
    for id, answer in session.answers:
        if (receiver := sessions.get(id)) is None:
            continue
        runs = receiver.runs.get(answer.id, [])
        if not any(_is_answer_of(answer, run) for run in runs) and (runs or receiver.is_whole):
            yield answer, f"no run of {id} for the message {answer.id} ended with this answer"


def _losses(session: _Session, sessions: Mapping[str, _Session]) -> _Found:
    for id, sent in session.sent.values():
        receiver = sessions.get(id) or _Session(())
        is_owed = id and _is_immediate(sent) and getattr(sent, "name", None) is None
        if is_owed and receiver.is_whole and sent.id not in receiver.runs:
            yield sent, f"the message {sent.id} never reached {id}"


def _is_immediate(sent: _Send) -> bool:
    return isinstance(sent, EntityAsked) or not (sent.after or sent.at or sent.cron)


def _is_answer_of(answer: EntityAnswered, run: _Run) -> bool:
    if (end := run.finished) is None:
        return False
    if answer.outcome == "answered":
        return end.status == "completed" and same(end.output_json, answer.output_json)
    return run.has_failed and (end.status == "cancelled" or end.error == answer.error)
