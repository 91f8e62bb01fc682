"""The answers that a run may reuse, in a temporary SQLite file, so that memory does not grow with the source.

Equal requests can have several answers, and who gets which must not depend on who asks first. So each answer has a
*scope*: the longest part of its lineage that the new run is known to have too. Only a branch inside that scope can
take it. When three samples become five, the old three are reserved before any of the five asks, and the new two find
nothing. The answers of an item that has changed or gone stay in its parent's scope, for any of that parent's children.
"""

import sqlite3
from collections.abc import Iterable

from ...actors.agents.lineage import Siblings, ancestors
from ...actors.agents.llm.request_keys import KEY_CHARACTERS
from ...actors.errors import StoreError
from ...actors.kernel.actor import BlockingActor
from ...actors.kernel.dispatcher import Kernel
from ...actors.log.events import Event, ModelFailed, RunResumed, RunStarted, decode_event
from ...actors.message import Frozen
from ...actors.ports.reuse import Reserve, ReserveItems, TakeAnswer
from ...actors.session.reuse import answers_in

# `head` is a path up to its first index, and `tail` is the rest of it, with the ordinal. A later answer at the same
# place replaces an earlier one, which a retry has rejected.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -8192;
    CREATE TABLE answers (
        seq INTEGER PRIMARY KEY, key TEXT, scope TEXT, tail TEXT, head TEXT, run INTEGER, lineage TEXT,
        UNIQUE (key, scope, tail, head, run) ON CONFLICT REPLACE
    );
    CREATE INDEX by_lineage ON answers (lineage);
    CREATE TABLE events (seq INTEGER PRIMARY KEY, line BLOB);
    BEGIN;
"""
_RESERVE = "UPDATE answers SET scope = :at WHERE lineage >= :at AND lineage < :at || '~' AND scope < :at"
_BEST_FIRST = [
    f"SELECT seq FROM answers WHERE key = :key AND scope = :scope {same} "
    "ORDER BY tail DESC, head DESC, run DESC LIMIT 1"
    for same in (
        "AND tail = :tail AND head = :head AND run = :run",
        "AND tail = :tail AND head = :head",
        "AND tail = :tail",
        "",
    )
]


class AddAnswers(Frozen, frozen=True):
    """The next page of the source's log. Gives how many of its replies have no key, and so cannot be reused."""

    lines: tuple[bytes, ...]


class DropTaken(Frozen, frozen=True):
    """The next page of the reusing run's own log, which says what it has taken before."""

    lines: tuple[bytes, ...]


class AnswerIndex(BlockingActor):
    def __init__(self, kernel: Kernel, source: str, run_number: int) -> None:
        super().__init__(kernel)
        self._source = source
        self._run_number = run_number
        self._source_runs = 0
        self._is_on_source = False
        """Whether the run was reusing this source, at the place to which its own log has been read."""
        self._error: StoreError | None = None

    def on_start(self) -> None:
        self._db = sqlite3.connect("", isolation_level=None)  # SQLite unlinks the file at once, so a kill leaves none.
        self._db.executescript(_SCHEMA)

    def on_stop(self) -> None:
        self._db.close()

    def on_receive(self, message: Frozen) -> object:
        """Nobody hears the answer to a reservation, so the next request gets its error."""
        try:
            if self._error is None:
                return self._serve(message)
        except sqlite3.Error as error:
            self._error = StoreError(f"the temporary file of answers to reuse has failed: {error}")
        if isinstance(message, Reserve | ReserveItems):
            return None
        raise self._error

    def _serve(self, message: Frozen) -> object:
        match message:
            case TakeAnswer():
                return self._take(message)
            case Reserve(lineage):
                self._db.execute(_RESERVE, {"at": lineage})
            case ReserveItems(lineage, agent, items):
                siblings = Siblings(lineage)
                self._db.executemany(_RESERVE, ({"at": siblings.next(agent, item)} for item in items))
            case AddAnswers(lines):
                return self._add(lines)
            case DropTaken(lines):
                self._drop_taken(lines)
        return None

    def _add(self, lines: Iterable[bytes]) -> int:
        unusable, answers, events = 0, [], []
        for line in lines:
            self._source_runs += b'"run_started"' in line and isinstance(decode_event(line), RunStarted)
            for event in answers_in((line,)):
                if not event.request:
                    unusable += not isinstance(event, ModelFailed)
                    continue
                key, lineage = event.request[:KEY_CHARACTERS], event.request[KEY_CHARACTERS:]
                answers.append((event.seq, key, *_split(event.branch, event.ordinal), self._source_runs, lineage))
                events.append((event.seq, line))
        self._db.executemany("INSERT INTO answers VALUES (?, ?, '', ?, ?, ?, ?)", answers)
        self._db.executemany("INSERT INTO events VALUES (?, ?)", events)
        return unusable

    def _drop_taken(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            if b'"reuse"' in line and isinstance(event := decode_event(line), RunStarted | RunResumed):
                self._is_on_source = self._is_on_source if event.reuse is None else event.reuse == self._source
            for answer in answers_in((line,)):
                if answer.reused and self._is_on_source:
                    self._db.execute("DELETE FROM answers WHERE seq = ?", (answer.reused,))
                # A branch that has finished is not started again, and what it left is still not for others.
                self._db.executemany(_RESERVE, ({"at": at} for at in ancestors(answer.request[KEY_CHARACTERS:])[:-1]))

    def _take(self, request: TakeAnswer) -> Event | None:
        execute = self._db.execute
        keys = [key for key in request.keys if execute("SELECT 1 FROM answers WHERE key = ?", (key,)).fetchone()]
        tail, head = _split(request.branch, request.ordinal)
        place = {"tail": tail, "head": head, "run": self._run_number}
        for scope in ancestors(request.lineage):
            for query in _BEST_FIRST:
                for key in keys:
                    if found := execute(query, place | {"key": key, "scope": scope}).fetchone():
                        execute("DELETE FROM answers WHERE seq = ?", found)
                        return decode_event(execute("SELECT line FROM events WHERE seq = ?", found).fetchone()[0])
        return None


def _split(branch: str, ordinal: int) -> tuple[str, str]:
    head, _, tail = branch.partition("]")
    return f"{tail}:{ordinal}", head
