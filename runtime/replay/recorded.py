"""Folds a session's log into what is needed to replay each of its runs."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec import Struct

from ...actors.errors import StoreError
from ...actors.log.events import (
    AgentFinished,
    AgentStarted,
    ApprovalRequested,
    EntityAsked,
    Event,
    ItemFinished,
    ItemRetried,
    RunStarted,
    RunSuspended,
    ToolCalled,
    ToolReturned,
)
from ...actors.log.folds.branch import Branch, BranchHistory, CallHistory
from ...actors.log.folds.history import History
from ...actors.log.folds.run import RunRecord
from ...actors.log.folds.waits import WaitEnd
from ...actors.log.state import changed


class Attempt(Struct, frozen=True):
    """An agent's last attempt. The fold drops a completed leaf's effects and children, so they are kept here."""

    kind: str
    index: int
    before: BranchHistory
    """Its history just before it ended."""
    end: AgentFinished
    after: BranchHistory
    children: dict[str, bool]
    """Its children's paths, each with whether the attempt had joined that child."""
    results: dict[int, ItemFinished]
    """For a streaming map, the last result of each item that has one, by index."""


class Trimmed(Struct, frozen=True):
    """What the store has in place of a log's first events. Each history stands just before the start of a run."""

    first: History
    """That of the first run that is left. It has the state, and no conversations."""
    whole: History
    """That of the checkpoint's run."""


class RecordedRun:
    """One run. `history` is the session's, and stands at this run's last event only until the next run is read."""

    def __init__(self, history: History, *, keeps_attempts: bool) -> None:
        assert history.record is not None
        self.history = history
        self.record: RunRecord = history.record
        self.number = history.runs
        self.state, self.exchanges = changed(history.first_state, self.record.started.changes), history.exchanges
        """As they were when the run began."""
        self.is_last = True
        self.lacks_conversations = False
        """Whether its agents remembered turns that have been trimmed from the log."""
        self.asks: dict[tuple[str, int], EntityAsked] = {}
        """By branch and ordinal. The fold keeps only an ask's answer."""
        self.attempts: dict[str, Attempt] = {}
        self.calls: dict[str, CallHistory] = {}
        """By branch, the calls of models that have a result."""
        self.tool_uses: dict[tuple[type, str], ToolCalled | ApprovalRequested] = {}
        """One event for each tool that was used. An MCP server's tools are known only from these."""
        self._results: dict[str, dict[int, ItemFinished]] = {}
        self._keeps_attempts = keeps_attempts
        self._suspended = 0
        """The seq of its last `run_suspended`, unless that lies before the checkpoint."""
        for branch in self.record.branches.values():  # It has some if it comes from a checkpoint.
            if branch.intent:
                self.tool_uses[type(branch.intent), branch.intent.tool] = branch.intent

    @property
    def can_go_on(self) -> bool:
        """An entity's failed run is never reopened."""
        is_over = self.record.finished and (self.record.status != "failed" or self.record.started.message)
        return self.is_last and not is_over

    def waiting_branches(self) -> set[str]:
        """The open branches of a run that waits or sleeps, but for those whose wait has ended since it began to."""
        run = self.record
        if not (run.slept or run.status == "waiting"):
            return set()
        since = run.slept.seq if run.slept else self._suspended

        def has_its_answer(branch: Branch) -> bool:
            last = max(branch.in_order(), key=attrgetter("seq"), default=None)
            return isinstance(last, WaitEnd) and last.seq > since

        return {path for path, branch in run.branches.items() if branch.status == "open" and not has_its_answer(branch)}

    def apply(self, event: Event) -> None:
        branches = self.record.branches
        if isinstance(event, RunSuspended):
            self._suspended = event.seq
        if isinstance(event, ToolCalled | ApprovalRequested):
            self.tool_uses[type(event), event.tool] = event
        elif isinstance(event, EntityAsked) and self._keeps_attempts:
            self.asks[event.branch, event.ordinal] = event
        elif self._keeps_attempts:
            self._keep_result(event)
        if not (self._keeps_attempts and isinstance(event, AgentFinished)):
            self.history.apply(event, 0)
            if self._keeps_attempts and isinstance(event, ToolReturned):
                self.calls[event.branch] = branches[event.branch].call_history()
            return
        branch, stale = branches[event.branch], set(event.stale)
        children = dict.fromkeys((path for path in branch.children if path not in stale), False)
        children |= {c.path: c.status != "cancelled" for c in branch.joined_children() if c.path in children}
        before, results = branch.history(), self._results.get(branch.path, {})
        children |= {result.child: True for result in results.values() if result.child}
        self.history.apply(event, 0)
        after = branch.history()
        self.attempts[branch.path] = Attempt(branch.kind, branch.index, before, event, after, children, dict(results))

    def _keep_result(self, event: Event) -> None:
        if isinstance(event, ItemFinished):
            self._results.setdefault(event.branch, {})[event.index] = event
        elif isinstance(event, ItemRetried):
            del self._results[event.branch][event.index]
        elif isinstance(event, AgentStarted) and event.attempt == 1:
            self._results.pop(event.branch, None)


def runs_in(
    log: Iterable[Event], *, keep_attempts: bool, trimmed: Trimmed | None = None, saved: History | None = None
) -> Iterator[RecordedRun]:
    """Each run, once all of its events have been read. Only a finished run's replay needs its attempts.

    With `saved`, a checkpoint that holds a run's record, the log follows on that.
    """
    history = saved or (trimmed.first if trimmed else History())
    run = RecordedRun(saved, keeps_attempts=keep_attempts) if saved else None
    for event in log:
        if type(event) is RunStarted and run:
            run.is_last = False
            yield run
        if trimmed and event.seq == trimmed.whole.seq + 1:
            history, trimmed = trimmed.whole, None
        try:
            if run and type(event) is not RunStarted:
                run.apply(event)
            else:
                history.apply(event, 0)
        except LookupError as error:
            raise StoreError(f"the log is damaged: event {event.seq} refers to {error}, which it lacks") from None
        if type(event) is RunStarted:
            run = RecordedRun(history, keeps_attempts=keep_attempts)
            run.lacks_conversations = bool(trimmed and trimmed.whole.exchanges)
    if run:
        yield run
