"""The store of one schedule. It injects faults, indexes what is committed, and holds back some messages."""

import math
from collections import Counter, deque
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ...actors.errors import SessionBusy, StoreError
from ...actors.kernel.future import Future
from ...actors.log.addresses import Address
from ...actors.log.events import EntityAsked, Event, RunStarted, TimerFired, decode_event
from ...actors.log.mail import derived_id, message_of
from ...actors.ports.mailbox import Applied, Due, Request, Row
from ...actors.ports.store import Batch, Lease
from ..stores.memory.store import MemoryStore
from .recording import Recording, Scenario
from .scheduling import VirtualLoop

FAULTS = ("refused commit", "lost reply", "crash")
NEVER = 1e15
"""The due time of a message that lies beyond the horizon."""
PATIENCE_SECONDS = 600.0
"""How long a mailbox is held up for the message that the recording has next."""
MAX_UNRECORDED = 1000
"""How many more runs and timers than the recording has a schedule may have, before it is taken not to end."""


class SimulatedStore(MemoryStore):
    def __init__(self, scenario: Scenario, loop: VirtualLoop, faults: Counter[str], *, in_order: bool) -> None:
        """With `in_order`, each entity gets its messages in the recorded order, as far as they come."""
        super().__init__()
        self.plan: dict[int, str] = {}
        """Maps a number n to the fault to inject into the commit that holds the schedule's n-th event, from 0."""
        self.crashed: Future[None] = Future()
        self.changed: Future[None] = Future()
        reach, self._scenario = scenario.reach, scenario
        self.logs: dict[str, list[Event]] = {reach.result.session: []}
        self.runs = {str(reach.result.run): Recording()}
        self.last_run = {reach.result.session: str(reach.result.run)}
        self._loop, self._faults = loop, faults
        self._events = 0
        self._left: float = MAX_UNRECORDED + 10 * sum(map(_is_occasion, scenario.events()))
        self._touched: dict[str, None] = {}
        self._turns = {session: deque(runs) for session, runs in scenario.order.items() if in_order}
        self._held_since: dict[str, float] = {}
        for session, lines in scenario.before.items():
            (lease,) = self.acquire([session])
            assert isinstance(lease, Lease)
            first = Batch(session=session, epoch=lease.epoch, first_seq=1, events=lines, time=loop.epoch)
            super().commit([replace(first, status="running" if session in self.logs else "completed")])
            self.release(session)

    def busy_entity(self) -> str | None:
        """The session of one that has a run to finish or a message to handle."""
        while self._touched:
            session = next(reversed(self._touched))
            info, (mailbox,) = self.info(session), self.mailbox([session])
            has_messages = mailbox and not mailbox.blocked and mailbox.messages and (mailbox.due or 0) < NEVER
            if has_messages or (info and info.status in ("running", "interrupted")):
                return session
            del self._touched[session]
        return None

    def commit(self, batches: Sequence[Batch]) -> list[SessionBusy | None]:
        self._require_process()
        batches, fault, count = list(batches), None, self._events
        for n, batch in enumerate(batches):
            due = min((each for each in self.plan if each < count + len(batch.events)), default=None)
            if fault is None and due is not None:
                fault = self.plan.pop(due)
                if fault == "crash" and Address.of(batch.session) is None and _can_be_cut(batch):
                    batches[n] = replace(
                        batch, events=batch.events[: max(1, due - count + 1)], status="running", marks=()
                    )
            count += len(batch.events)
        answers: list[SessionBusy | None] = []
        for batch in batches if fault != "refused commit" else ():
            events = list(map(decode_event, batch.events))
            answers += super().commit([self._within_horizon(batch, events)])
            if answers[-1] is None:
                self._index_events(batch.session, events)
        self._note_change()
        if fault:
            self._faults[fault] += 1
            if fault == "crash":
                self.crashed.resolve()
            raise StoreError(f"a simulated fault: {fault}")
        return answers

    def edit(self, requests: Sequence[Request]) -> list[Applied]:
        self._require_process()
        self._note_change()
        return super().edit(requests)

    def due(self, topology: str, now: float, after: tuple[float, str] | None, limit: int) -> Due:
        """A mailbox that is held up is due again when its next message is, or when the patience ends."""
        page, held, times = super().due(topology, now, after, limit), set(), []
        for address, since in list(self._held_since.items()):
            if self._turns[address] and not self.peek([(address, 1)], now)[0]:
                held.add(address)
                later = self.rows(address, "message", (now, 1 << 62), 1) + self.rows(address, "signal", None, 1)
                times += [since + PATIENCE_SECONDS, *(row.due for row in later)]
        next = min((time for time in (page.next, *times) if time is not None and now < time < NEVER), default=None)
        return replace(page, mailboxes=tuple(each for each in page.mailboxes if each[1] not in held), next=next)

    def peek(self, wanted: Sequence[tuple[str, int]], now: float) -> list[list[Row]]:
        found = super().peek(wanted, now)
        for n, (address, limit) in enumerate(wanted):
            if limit and self._turns.get(address):
                found[n] = [row for row in found[n] if row.kind != "message"] + self._next_in_turn(address, now)
        return found

    def _next_in_turn(self, address: str, now: float) -> list[Row]:
        due = [row for row in self.rows(address, "message", None, 1 << 30) if row.due <= now]
        turns = self._turns[address]
        for row in due:
            # An ask that is made again gets its first answer, and has no run or turn of its own.
            if (message := message_of(row)).id == turns[0] or message.repeat == "answer":
                self._held_since.pop(address, None)
                return [row]
        if due and now >= self._held_since.setdefault(address, now) + PATIENCE_SECONDS:
            turns.clear()
            return due[:1]
        return []

    def _within_horizon(self, batch: Batch, events: list[Event]) -> Batch:
        """Also gives each tick of a cron line its recorded id, which would otherwise depend on the time."""
        if batch.mailbox is None:
            return batch
        reach, rows = self._scenario.reach, list(batch.mailbox.put)
        ticks = [e.message.id for e in events if isinstance(e, RunStarted) and e.message and e.message.cron]
        for n, row in enumerate(rows):
            if row.kind != "message":
                continue
            message, self._touched[row.address] = message_of(row), None
            for tick in ticks:
                if message.id == derived_id(tick, message.due):
                    message = replace(message, id=reach.next_ticks.get(tick) or derived_id(tick, "tick"))
                    rows[n] = replace(row, data=msgspec.json.encode(message))
            is_late = row.due >= reach.horizon and row.due > 0 and message.id not in self._scenario.recordings
            if message.id in reach.pending or is_late:
                rows[n] = replace(rows[n], due=NEVER)
        return replace(batch, mailbox=replace(batch.mailbox, put=tuple(rows)))

    def _index_events(self, session: str, events: list[Event]) -> None:
        self._loop.clock.silent_turns = 0
        self._events += len(events)
        self.logs.setdefault(session, []).extend(events)
        if session != self._scenario.reach.result.session:
            self._touched[session] = None
        for event in events:
            self._left -= _is_occasion(event)
            if isinstance(event, RunStarted):
                self.last_run[session], self.runs[str(event.run)] = str(event.run), Recording()
                if event.message and (turns := self._turns.get(session)) and turns[0] == event.message.id:
                    turns.popleft()
            self.runs[self.last_run[session]].add(event)
        if self._left < 0:
            self._left = math.inf
            self._loop.clock.stuck.resolve("its messages or timers go on far beyond those of the recorded run")

    def _require_process(self) -> None:
        if self.crashed.done:
            raise StoreError("the process has been killed")

    def _note_change(self) -> None:
        changed, self.changed = self.changed, Future()
        changed.resolve()


def _can_be_cut(batch: Batch) -> bool:
    """A change to a mailbox, a sleep and the refusal of an ask are never committed apart from their events."""
    return not (batch.mailbox or batch.asleep or any(type(decode_event(line)) is EntityAsked for line in batch.events))


def _is_occasion(event: Event) -> bool:
    return isinstance(event, RunStarted | TimerFired)
