"""Finds all that a recorded run has caused: the entities' runs for its messages, for theirs in turn, and so on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...actors.errors import Refused
from ...actors.log.addresses import Address
from ...actors.log.events import ApprovalDecided, EntityAsked, EntityTold, Event, MessageSent, RunStarted, ToEntity
from ...actors.log.mail import EntityMessage, derived_id, message_of
from ...actors.log.result import Result
from ...actors.services.mailbox_calls import ListRows
from ..system import System
from .invariants.messages import receiver_of

SETTLED = ("completed", "failed", "waiting")
"""The statuses of a recorded run that was not stopped early, so that a schedule should end the same way."""
_ALL_ROWS = 1 << 30


@dataclass
class Reach:
    """A run, and the entities that it has reached. Each mapping is by session."""

    result: Result
    is_alone: bool
    """Whether the store held nothing else, so that any other entity is known to start from nothing."""
    before: dict[str, list[Event]] = field(default_factory=dict)
    """The events that a schedule starts from. For the run's own session, they end with its `run_started`."""
    logs: dict[str, list[Event]] = field(default_factory=dict)
    """The events after those, which a schedule makes again."""
    pending: set[str] = field(default_factory=set)
    """The ids of the messages that were still in their mailboxes. No schedule delivers them."""
    next_ticks: dict[str, str] = field(default_factory=dict)
    """For the id of each tick of a cron line, that of the next."""
    horizon: float = math.inf
    """When the first pending message is due."""

    @property
    def started(self) -> RunStarted:
        started = self.before[self.result.session][-1]
        assert isinstance(started, RunStarted)
        return started

    @property
    def entities(self) -> list[str]:
        return [session for session in self.logs if session != self.result.session]


def read_reach(system: System, result: Result, *, is_alone: bool) -> Reach:
    """Raises `Refused` if the store's sessions hold something that a schedule could not make again. This blocks."""
    session, reach = result.session, Reach(result, is_alone)
    if Address.of(session):
        raise Refused(f"the session {session!r} is an entity's; simulate a run that sends it its messages")
    log = system.events(session).get()
    start = next((event.seq for event in log if isinstance(event, RunStarted) and event.run == result.run), None)
    if start is None:
        raise Refused(f"the session {session!r} has had no run")
    reach.before[session], reach.logs[session] = log[:start], log[start : result.seq]
    runs: dict[str, list[list[Event]]] = {}
    sent, found, todo = set[str](), set[tuple[str, int]](), [log[start - 1 : result.seq]]
    while todo:
        for receiver, event in _sends(todo.pop()):
            if receiver not in runs:
                runs[receiver] = _runs_of(system, receiver)
            if event.id not in sent and isinstance(event, EntityTold | EntityAsked):
                sent.add(event.id)
                for index in _runs_for(event, runs[receiver], reach):
                    found.add((receiver, index))
                    todo.append(runs[receiver][index])
    for receiver, own in runs.items():
        _add_entity(reach, system, receiver, own, [n for n in range(len(own)) if (receiver, n) in found])
        for row in system._ask(ListRows(receiver, "message", None, _ALL_ROWS)).get():
            _add_pending(reach, message_of(row), sent, own)
    if runs and result.status not in SETTLED:
        raise Refused(f"the run is {result.status}, and one that reaches entities is simulated only once it has ended")
    return reach


def _sends(run: list[Event]) -> Iterator[tuple[str, ToEntity]]:
    started = run[0]
    assert isinstance(started, RunStarted)
    return ((receiver_of(event, started), event) for event in run if isinstance(event, ToEntity))


def _runs_of(system: System, session: str) -> list[list[Event]]:
    runs: list[list[Event]] = []
    log = system.events(session).get()
    if log and (log[0].seq != 1 or not isinstance(log[0], RunStarted)):
        raise _cannot(session, "its log has been trimmed, or does not begin with a message")
    for event in log:
        runs += [[]] if isinstance(event, RunStarted) else []
        runs[-1].append(event)
    return runs


def _message_of(run: list[Event]) -> EntityMessage:
    started = run[0]
    assert isinstance(started, RunStarted)
    assert started.message is not None
    return started.message


def _runs_for(sent: EntityTold | EntityAsked, runs: list[list[Event]], reach: Reach) -> Iterator[int]:
    """The positions of the runs for a message: its own, an ask's retries, and a cron line's further ticks."""
    id = sent.id
    for index, message in enumerate(map(_message_of, runs)):
        if message.cron and message.id == derived_id(id, message.due):
            reach.next_ticks[id] = id = message.id
        if message.id == id and (message.reply_to or not message.failures):
            yield index


def _add_entity(reach: Reach, system: System, session: str, runs: list[list[Event]], caused: list[int]) -> None:
    began = reach.started.time
    first = caused[0] if caused else sum(run[-1].time <= began and run[-1].kind == "run_finished" for run in runs)
    if caused and caused[-1] - first + 1 != len(caused):
        raise _cannot(session, "between this run's messages it handled one that the run did not cause")
    own = runs[first : first + len(caused)]
    reach.before[session] = [event for run in runs[:first] for event in run]
    reach.logs[session] = log = [event for run in own for event in run]
    if any(isinstance(e, ApprovalDecided) or (isinstance(e, MessageSent) and not e.branch) for e in log):
        raise _cannot(session, "one of its runs was given an approval or a message from outside")
    for run in own:
        status = getattr(next(event for event in reversed(run) if event.run), "status", "")
        if status not in SETTLED or (run[-1].run and run[-1].branch):
            status = system.status(session, run[0].run).get().status
            raise _cannot(session, f"its run {run[0].run} is {status}")


def _add_pending(reach: Reach, message: EntityMessage, sent: set[str], runs: list[list[Event]]) -> None:
    for tick in (each.id for each in map(_message_of, runs) if message.cron and each.name == message.name):
        if message.id == derived_id(tick, message.due) and (tick in sent or tick in reach.next_ticks.values()):
            reach.next_ticks[tick] = message.id
            sent.add(message.id)
    if message.id in sent:
        reach.pending.add(message.id)
        reach.horizon = min(reach.horizon, message.due)


def _cannot(session: str, why: str) -> Refused:
    return Refused(f"the run reaches the entity {Address.of(session)}, which cannot be simulated: {why}")
