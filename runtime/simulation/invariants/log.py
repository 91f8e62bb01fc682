"""Checks the invariants of a log. It shares no code with the fold in actors/log, so it can catch the fold's bugs."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ....actors.errors import StoreCorrupt
from ....actors.log import events
from ....actors.log.events import Event
from ....actors.ports.model import ToolCall, Usage
from ....topology.specs import traits_of
from ...secrets import GivenSecrets, checked_secrets
from .streams import ITEM_EVENTS, StreamChecker

_ONCE_IN_AN_ATTEMPT = (
    events.Emitted,
    events.StepFinished,
    events.TimerFired,
    events.TimerStopped,
    events.EntityTold,
    events.EntityAnswered,
    events.Unscheduled,
    events.MessageSent,
    events.MessageReceived,
    events.ModelReplied,
    events.Truncated,
)
_CANCELLABLE = (events.StepStarted, events.AgentCalled, events.MessageAwaited, events.TimerStarted, events.EntityAsked)
_WHILE_ASLEEP = (
    events.EntityAnswered,
    events.TimerFired,
    events.MessageReceived,
    events.ApprovalDecided,
    events.RunResumed,
    events.RunSuspended,
    events.RunFinished,
)


class Violation(NamedTuple):
    seq: int
    branch: str
    rule: str

    def __str__(self) -> str:
        return f"event {self.seq}{f' in {self.branch}' if self.branch else ''}: {self.rule}"


class _Broken(Exception):
    pass


class _Branch:
    """What the log has said about one branch so far."""

    def __init__(self, kind: str, index: int) -> None:
        self.kind = kind
        self.index = index
        self.attempt = 0
        self.open = False
        self.children: set[str] = set()
        """The paths of the children that have started and not ended."""
        self.done: set[int | None] = set()
        self.announced: set[int] = set()
        self.unanswered: set[str] = set()
        self.cancelled: set[str] = set()
        self.cancellable: set[int] = set()
        """The ordinals of the steps, calls and waits that have begun, in any attempt."""
        self.given_up: set[int | None] = set()
        """The ordinals of those that the function has cancelled in this attempt."""
        self.timers: set[int] = set()
        self.asks: dict[int, str] = {}
        """By ordinal, the id of each ask that waits for its answer."""
        self.patches: set[str] = set()
        self.inside: set[str] = set()
        """The paths of all its children that the checker knows, open or not."""
        self.received: set[int] = set()
        self.status = ""
        self.stream: StreamChecker | None = None


def check_log(log: Iterable[Event], *, secrets: GivenSecrets = ()) -> list[Violation]:
    """Every violation in a session's log, which must be all that the store has. The last run may be unfinished.

    It reads the events one at a time, and forgets each item of a streaming map once that has finished.
    An event that holds any of the `secrets` is a violation.
    """
    hidden = checked_secrets(secrets)
    checker, violations, missing = _Checker(), list[Violation](), None
    for event in log:
        if missing is None:
            missing = event.seq - 1 if isinstance(event, events.RunStarted) else 0
        elif missing > 0 and isinstance(event, events.Trimmed) and event.through == missing:
            missing, violations = 0, violations[1:]  # That accounts for the gap before the first event.
        if hidden.are_in(event):
            violations.append(Violation(event.seq, event.branch, "it holds a secret"))
        for check in (checker.check_seq, checker.check):
            try:
                check(event)
            except _Broken as broken:
                violations.append(Violation(event.seq, event.branch, str(broken)))
    return violations


def trimmed_through(log: Sequence[Event]) -> int:
    """How many events are missing from the start of a log, if a `trimmed` event in it accounts for that, or else 0."""
    missing = log[0].seq - 1 if log and isinstance(log[0], events.RunStarted) else 0
    is_trimmed = missing and any(isinstance(event, events.Trimmed) and event.through == missing for event in log)
    return missing if is_trimmed else 0


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise _Broken(rule)


class _Checker:
    def __init__(self) -> None:
        self._seq = 0
        self._asleep = False
        self._withdrawn: set[str] = set()
        self._sent: set[str] = set()
        """The ids of the messages that the run, or a failed one for the same message, has sent to entities."""
        self._run: str | None = None
        self._finished = False
        self._branches: dict[str, _Branch] = {}
        self._client_calls: set[str] = set()
        self._approvals: dict[str, bool | None] = {}
        self._messages: set[int | None] = set()
        """The seqs of those that nobody has taken."""
        self._senders: dict[int | None, str] = {}
        """By seq, the branch that sent a message."""
        self._taken: dict[tuple[str, int], int] = {}
        """The seq of the message that was taken at each branch and ordinal."""
        self._source: str | None = None
        self._reused: set[tuple[str | None, int]] = set()

    def check_seq(self, event: Event) -> None:
        expected, self._seq = self._seq + 1, event.seq
        _require(event.seq == expected, f"the log has a gap or a repeat: event {expected} should be here")

    def check(self, event: Event) -> None:
        if isinstance(event, events.RunStarted):
            overlaps = self._run is not None and not self._finished
            self._run, self._finished, self._branches, self._messages = event.run, False, {}, set()
            self._taken, self._senders, self._asleep, self._withdrawn = {}, {}, False, set()
            self._source, self._reused = event.reuse, set()
            self._sent = {sent.id for sent in event.message.earlier} if event.message else set()
            _require(not overlaps, "a run starts before the one before it has finished")
            return
        if isinstance(event, events.Trimmed):
            _require(0 < event.through < event.seq, "it trims events that do not come before it")
        if event.run is None:
            return
        _require(event.run == self._run, "it belongs to a run that is not the latest")
        _require(not self._finished or isinstance(event, events.RunResumed), "it comes after its run has finished")
        if self._asleep:
            self._while_asleep(event)
        match event:
            case events.RunSlept():
                self._asleep = True
                for path, _ in event.timeouts:
                    self._open(path)
            case events.RunResumed():
                self._finished = False
                self._source = self._source if event.reuse is None else event.reuse
            case events.RunFinished():
                self._finished = True
                left = [path for path, seen in self._branches.items() if seen.open]
                _require(not left, f"the run finishes while {left[:1]} is open")
            case events.AgentStarted():
                self._start_agent(event)
            case events.AgentFinished():
                seen = self._open(event.branch)
                seen.status = event.status
                self._end(event.branch)
                for ordinal in event.unseen if event.status == "completed" else ():
                    self._give_back(event.branch, ordinal)
                _require(
                    event.status != "completed" or not seen.unanswered, "it completes with a call that has no result"
                )
                if seen.stream and event.status == "completed":
                    _require(seen.stream.is_done, "it completes before all of its items are read and delivered")
            case _ if isinstance(event, ITEM_EVENTS):
                self._stream(event, self._open(event.branch))
            case events.ToolCalled() | events.ApprovalRequested() | events.ToolReturned():
                self._use_tool(event)
            case events.ApprovalDecided():
                _require(self._approvals.get(event.id, True) is None, "it decides a call that does not wait for that")
                is_clients = event.id in self._client_calls
                _require(bool(event.result) == (is_clients and event.approved), "only a client's tool gets a result")
                self._approvals[event.id] = event.approved
            case events.MessageSent() if not event.branch:
                self._messages.add(event.seq)
            case events.EffectCancelled():
                self._cancel(event, self._open(event.branch))
            case events.Discarded():
                self._discard(event, self._open(event.branch))
            case _ if event.branch:
                self._effect(event, self._open(event.branch))

    def _while_asleep(self, event: Event) -> None:
        """A sleeping run's waits may end, and it may be sent a message or be cancelled."""
        is_from_outside = isinstance(event, events.MessageSent) and not event.branch
        is_allowed = isinstance(event, _WHILE_ASLEEP) or is_from_outside or getattr(event, "status", "") == "cancelled"
        self._asleep = is_allowed and not isinstance(
            event, events.RunResumed | events.RunSuspended | events.RunFinished
        )
        _require(is_allowed, "it happens while the run sleeps")

    def _open(self, path: str) -> _Branch:
        seen = self._branches.get(path)
        if seen is None or not seen.open:
            raise _Broken(f"{path} is not open")
        return seen

    def _begin(self, path: str, kind: str, index: int) -> _Branch:
        seen = self._branches.setdefault(path, _Branch(kind, index))
        seen.open = True
        if parent := path.rpartition("/")[0]:
            self._open(parent).children.add(path)
            self._branches[parent].inside.add(path)
        return seen

    def _end(self, path: str) -> None:
        seen = self._branches[path]
        seen.open, seen.timers, seen.asks = False, set(), {}
        if parent := self._branches.get(path.rpartition("/")[0]):
            parent.children.discard(path)
        _require(not seen.children, f"it ends while its child {min(seen.children, default='')} is open")

    def _start_agent(self, event: events.AgentStarted) -> None:
        earlier = self._branches.get(event.branch)
        _require(earlier is None or not earlier.open, "it starts twice in one attempt")
        if event.attempt == 1:  # Attempt 1 also restarts a branch whose earlier history was discarded.
            self._branches.pop(event.branch, None)
        seen = self._begin(event.branch, event.type, event.index)
        seen.inside, seen.received = (earlier or seen).inside, (earlier or seen).received
        last, seen.attempt, seen.done, seen.announced = seen.attempt, event.attempt, set(), set()
        seen.given_up = set()
        _require(event.attempt == last + 1, f"attempt {event.attempt} follows attempt {last}")
        if parent := self._branches.get(event.branch.rpartition("/")[0]):
            if (sequential := traits_of(parent.kind).sequential) or event.after:
                running = (self._branches[path].index for path in parent.children if path != event.branch)
                awaited = [index for index in running if sequential or index in event.after]
                _require(not awaited, "it starts before a step that it depends on has ended")
            if event.call:
                self._reopen_call(parent, event.call)
            _require(not parent.stream or parent.stream.is_queued(event.index), "it starts an item that is not queued")

    def _stream(self, event: Event, seen: _Branch) -> None:
        _require(traits_of(seen.kind).per_item, "its branch is not a map")
        seen.stream = seen.stream or StreamChecker()
        broken = seen.stream.check(event)
        if isinstance(event, events.ItemRetried):
            self._restore_item(event, seen)
        elif isinstance(event, events.ItemFinished) and event.child:
            item = self._branches.get(event.child) if event.child in seen.inside else None
            if item is None or item.open or item.index != event.index:
                raise _Broken("it gives the result of an item whose branch has not ended")
            seen.inside.remove(event.child)
            self._forget(event.child, f"{event.branch}/")
            ends_alike = item.status == ("failed" if event.error else "completed")
            _require(ends_alike, f"the item's result does not fit its branch, which has {item.status}")
        _require(not broken, broken or "")

    def _forget(self, path: str, within: str) -> None:
        """A message from outside the map is still known as taken, since a discard may give it back."""
        seen = self._branches.pop(path)
        for ordinal in seen.received:
            if self._senders.get(self._taken.get((path, ordinal)), "").startswith(within):
                del self._senders[self._taken.pop((path, ordinal))]
        for child in seen.inside:
            self._forget(child, within)

    def _restore_item(self, event: events.ItemRetried, seen: _Branch) -> None:
        """Learn the item's branches again from its `history`, whose events were checked where they first stood."""
        apart = _Checker()
        apart._run = event.run
        top = apart._branches[event.branch] = _Branch(seen.kind, seen.index)
        top.open = True
        try:
            history = [events.decode_event(bytes(line)) for line in event.history]
        except StoreCorrupt:
            raise _Broken("its history holds something that is not an event") from None
        for earlier in history:
            with suppress(_Broken):
                apart.check(earlier)
        del apart._branches[event.branch]
        self._branches |= apart._branches
        seen.inside |= top.inside
        for place, sent in apart._taken.items():
            self._taken.setdefault(place, sent)
        items = [(apart._branches[path].index, apart._branches[path].status) for path in top.inside]
        _require(items == [(event.index, "failed")], "its history is not that of this item, up to a failure")

    def _reopen_call(self, parent: _Branch, id: str) -> None:
        if id in parent.cancelled:
            parent.cancelled.remove(id)
            parent.unanswered.add(id)
        _require(id in parent.unanswered, "it belongs to a call that has its result already, or was never made")

    def _use_tool(self, event: events.ToolCalled | events.ApprovalRequested | events.ToolReturned) -> None:
        parent = self._open(event.branch.rpartition("/")[0])
        self._reopen_call(parent, event.id)
        seen = self._branches.get(event.branch)
        if isinstance(event, events.ToolReturned):
            parent.unanswered.remove(event.id)
            if event.status == "cancelled":
                parent.cancelled.add(event.id)
            else:
                self._approvals.pop(event.id, None)
            if seen and seen.kind == "tool":
                self._end(event.branch)
            _require(not (seen and seen.open), "a called agent's result comes before its end")
            return
        self._begin(event.branch, "tool", event.index).done = set()
        if isinstance(event, events.ApprovalRequested):
            self._approvals[event.id] = None
            self._client_calls.update([event.id] if event.client else [])
        else:
            _require(self._approvals.get(event.id, True), "the tool runs without its approval")
            _require(event.id in self._approvals or not event.edited, "its arguments are edited with no approval")
            _require(event.id not in self._client_calls, "a client's tool runs here")

    def _cancel(self, event: events.EffectCancelled, seen: _Branch) -> None:
        _require(event.ordinal in seen.cancellable, "it cancels an effect that has not begun")
        _require(event.ordinal not in seen.given_up, f"the effect at ordinal {event.ordinal} is cancelled twice")
        seen.given_up.add(event.ordinal)
        self._give_back(event.branch, event.ordinal)

    def _give_back(self, branch: str, ordinal: int) -> None:
        if sent := self._taken.pop((branch, ordinal), None):
            self._messages.add(sent)

    def _discard(self, event: events.Discarded, seen: _Branch) -> None:
        """A function discards some of its effects, with the agents that those called. A map discards all its items."""
        ordinals, inside = set(event.ordinals), f"{event.branch}/"
        for known in (seen.done, seen.announced, seen.cancellable, seen.given_up, seen.timers):
            known.difference_update(ordinals)
        for branch, ordinal in list(self._taken):
            if branch.startswith(inside):
                child = self._branches.get(inside + branch.removeprefix(inside).partition("/")[0])
                is_discarded = child is not None and (child.index in ordinals or not traits_of(seen.kind).leaf)
            else:
                is_discarded = branch == event.branch and ordinal in ordinals
            if is_discarded:
                self._messages.add(self._taken.pop((branch, ordinal)))

    def _send(self, event: events.ToEntity, seen: _Branch) -> None:
        was_sent, may_be_new = event.id in self._sent, event.id in self._withdrawn
        if isinstance(event, events.EntityAsked):
            seen.asks[event.ordinal] = event.id
        if not getattr(event, "error", None):
            self._sent.add(event.id)
            self._withdrawn.discard(event.id)
        _require(event.repeat or may_be_new or not was_sent, f"the message {event.id} is sent twice")
        _require(was_sent or not event.repeat, "it repeats a message that was never sent")

    def _reuse(self, event: events.ModelReplied | events.Summarized | events.ModelFailed) -> None:
        is_repeat = (self._source, event.reused) in self._reused
        self._reused.add((self._source, event.reused))
        _require(self._source, "it reuses an answer in a run that reuses no session")
        _require(not is_repeat, f"the answer at event {event.reused} of {self._source} is reused twice")
        _require(event.usage == Usage(), "a reused answer has a cost")

    def _effect(self, event: Event, seen: _Branch) -> None:
        ordinal = getattr(event, "ordinal", None)
        _require(ordinal not in seen.given_up, f"the effect at ordinal {ordinal} goes on after it was cancelled")
        if isinstance(event, _CANCELLABLE):
            seen.cancellable.add(event.ordinal)
        match event:
            case events.StepStarted() | events.ModelCalled():
                _require(
                    ordinal not in seen.done, f"the effect at ordinal {ordinal} begins again after it has finished"
                )
                seen.announced.add(event.ordinal)
                _require(not seen.unanswered, "the model is asked before each of its calls has a result")
            case events.StepFinished():
                _require(ordinal in seen.announced, "the step ends without having begun")
            case events.TimerStarted():
                _require(ordinal not in seen.timers, f"the timer at ordinal {ordinal} starts twice in one attempt")
                seen.timers.add(event.ordinal)
            case events.TimerFired():
                _require(ordinal in seen.timers, "the timer fires without having started")
            case events.TimerStopped():
                _require(ordinal in seen.timers, "the timer stops without having started")
            case events.ToEntity():
                self._send(event, seen)
            case events.EntityAnswered():
                _require(seen.asks.pop(event.ordinal, None) == event.id, "it answers no ask that is waiting")
                if event.outcome in ("deadlock", "full"):
                    self._withdrawn.add(event.id)
            case events.Woken():
                _require(event.after < event.seq, "the function has had a result that is not in the log yet")
            case events.Patched():
                _require(event.name not in seen.patches, f"the patch {event.name!r} is logged twice")
                seen.patches.add(event.name)
            case events.ModelReplied():
                ids = {part.id for part in event.content if isinstance(part, ToolCall)}
                seen.unanswered |= ids
                for id in ids:
                    self._approvals.pop(id, None)
            case events.Truncated():
                _require(not seen.unanswered, "results are cut before each of the model's calls has one")
            case events.MessageSent():
                self._messages.add(event.seq)
                self._senders[event.seq] = event.branch
            case events.MessageReceived() if event.sent is not None:
                _require(event.sent in self._messages, "it takes a message that was never sent, or was taken before")
                self._messages.remove(event.sent)
                self._taken[event.branch, event.ordinal] = event.sent
                seen.received.add(event.ordinal)
        if isinstance(event, _ONCE_IN_AN_ATTEMPT) or (isinstance(event, events.ModelFailed) and event.overflow):
            _require(ordinal not in seen.done, f"the effect at ordinal {ordinal} happens twice in one attempt")
            seen.done.add(ordinal)
        if isinstance(event, events.ModelReplied | events.Summarized | events.ModelFailed) and event.reused:
            self._reuse(event)
