"""A store that keeps its logs in memory."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from ....actors.errors import SessionBusy
from ....actors.ports.counting import MailboxCounts, Resting, RunCounts, counts_of
from ....actors.ports.store import Batch, Lease, SessionInfo, Status
from ..blobs.splitting import may_split
from ..refusals import check_form, check_trim, locked, refusal, replaced, row_gone
from .blobs import MemoryBlobs, Packed
from .listing import MemoryListing
from .mailboxes import MemoryMailboxes


@dataclass(slots=True)
class _Log:
    epoch: int = 0
    events: list[bytes | Packed] = field(default_factory=list)
    marks: dict[str, bytes | Packed] = field(default_factory=dict)
    status: Status = "idle"
    topology: str | None = None
    created: float = 0.0
    updated: float = 0.0
    asleep: bool = False
    trimmed: int = 0

    def lease(self) -> Lease:
        return Lease(self.epoch, self.trimmed + len(self.events))

    def append(self, batch: Batch, blobs: MemoryBlobs) -> None:
        if not self.events:
            self.created = batch.time
        self.updated = batch.time
        if may_split(batch.events):
            self.events += [blobs.pack(batch.session, event) for event in batch.events]
        else:
            self.events += batch.events
        for key, value in batch.marks:
            self.marks[key] = blobs.pack(batch.session, value)
        if batch.status is not None:
            self.status = batch.status
            self.asleep = batch.asleep and batch.status == "running"
        if batch.topology is not None:
            self.topology = batch.topology


class MemoryStore(MemoryListing, MemoryMailboxes):
    """A `Store` in this process's memory. Its logs survive `close`, so a later system can use the same object."""

    def __init__(self) -> None:
        super().__init__()
        self._logs: dict[str, _Log] = {}
        self._blobs = MemoryBlobs()
        self._locked: set[str] = set()
        # The sessions that are `running` or `interrupted`, without those that sleep, and those that sleep.
        self._unsettled: set[str] = set()
        self._sleeping: set[str] = set()
        # Epochs come from one counter, so a session that is deleted and created again never reuses an epoch.
        self._epoch = 0

    def acquire(self, sessions: Sequence[str]) -> list[Lease | SessionBusy]:
        self._epoch += 1
        answers: list[Lease | SessionBusy] = []
        for session in sessions:
            if session in self._locked:
                answers.append(locked(session))
                continue
            self._locked.add(session)
            log = self._logs.setdefault(session, _Log())
            log.epoch = self._epoch
            answers.append(log.lease())
        return answers

    def release(self, *sessions: str) -> None:
        self._locked.difference_update(sessions)

    def commit(self, batches: Sequence[Batch]) -> list[SessionBusy | None]:
        check_form(batches)
        answers = []
        for batch in batches:
            log = self._logs.get(batch.session)
            answer = refusal(batch, log.lease() if log else None)
            if answer is None and batch.mailbox and self._apply(batch.mailbox).outcome != "done":
                answer = row_gone(batch.session)
            if log and answer is None:
                if batch.marks:
                    self._sort_marks(batch.session, log.marks, batch.marks)
                log.append(batch, self._blobs)
                if batch.status is not None:
                    self._index_status(batch.session, log)
                if batch.session not in self._unsettled:
                    self._list_session(batch.session, (log.status, log.updated))
                elif batch.status is not None:
                    self._list_session(batch.session, None)
            answers.append(answer)
        return answers

    def read(self, session: str, after: int, limit: int) -> list[bytes]:
        return list(map(bytes, self._stored(session, after, limit)))

    def fitting(self, session: str, after: int, limit: int, max_bytes: int) -> int:
        totals = list(accumulate(map(len, self._stored(session, after, limit))))
        return bisect_left(totals, max_bytes) + 1 if totals and totals[-1] >= max_bytes else limit

    def mark(self, session: str, key: str) -> bytes | None:
        log = self._logs.get(session)
        return bytes(log.marks[key]) if log and key in log.marks else None

    def sessions(self, prefix: str, status: Status | None = None) -> list[SessionInfo]:
        candidates: Iterable[str] = self._logs
        if status in ("running", "interrupted"):
            candidates = self._unsettled | self._sleeping if status == "running" else self._unsettled
        infos = (self.info(session) for session in candidates if session.startswith(prefix))
        found = [info for info in infos if info and status in (None, info.status)]
        return sorted(found, key=lambda info: (-info.updated, info.session))

    def info(self, session: str) -> SessionInfo | None:
        log = self._logs.get(session)
        if log is None or not log.events:
            return None
        cut_off = log.status == "running" and not log.asleep and session not in self._locked
        return SessionInfo(
            session=session,
            status="interrupted" if cut_off else log.status,
            topology=log.topology,
            events=log.trimmed + len(log.events),
            created=log.created,
            updated=log.updated,
            asleep=log.asleep,
            trimmed=log.trimmed,
        )

    def unsettled(self) -> list[SessionInfo]:
        return list(filter(None, map(self.info, self._unsettled)))

    def count_runs(self, state: Resting, before: float, limit: int) -> RunCounts:
        status, topologies, last = "running" if state == "asleep" else state, list[str | None](), before
        for scope, found, time, session in self._recent.starting_at(
            ("", status, math.nextafter(-before, math.inf), "")
        ):
            if scope or found != status:
                break
            if len(topologies) >= limit and -time != last:
                return RunCounts(tuple(Counter(topologies).items()), last)
            topologies.append(self._logs[session].topology)
            last = -time
        return RunCounts(tuple(Counter(topologies).items()), None)

    def count_mailboxes(self, after: str, limit: int) -> MailboxCounts:
        return counts_of(self.mailboxes("", after, limit), limit)

    def delete(self, session: str, epoch: int) -> None:
        log = self._logs.get(session)
        if log is None or log.epoch != epoch:
            raise replaced(session)
        del self._logs[session]
        self._unlist_session(session, log.marks)
        self._index_status(session, _Log())
        self._delete(session)

    def trim(self, session: str, epoch: int, through: int, marks: Sequence[str]) -> None:
        log = self._logs.get(session, _Log())
        check_trim(session, epoch, through, log.lease() if session in self._logs else None)
        if through > log.trimmed:
            del log.events[: through - log.trimmed]
            log.trimmed = through
        self._sort_marks(session, log.marks, dict.fromkeys(marks).items())
        for key in marks:
            log.marks.pop(key, None)

    def close(self) -> None:
        self._locked.clear()

    def _stored(self, session: str, after: int, limit: int) -> list[bytes | Packed]:
        log = self._logs.get(session)
        start = max(after - log.trimmed, 0) if log else 0
        return log.events[start : start + max(limit, 0)] if log else []

    def _index_status(self, session: str, log: _Log) -> None:
        self._unsettled.discard(session)
        self._sleeping.discard(session)
        if log.status in ("running", "interrupted"):
            (self._sleeping if log.asleep else self._unsettled).add(session)
