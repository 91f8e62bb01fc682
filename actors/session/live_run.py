"""A run while it has actors: the session's side of what its agents ask, and the decision to stop them.

running --> draining --> stopping        Draining begins nothing new, and waits for the effects in flight.
    `--------------------^               Stopping has told the root to stop, and waits for it to end.
"""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from typing import Any, Literal, TypeAlias, cast

from msgspec.structs import replace

from ..agents.activation import Idle, RunConfig
from ..errors import Cancelled, Refused, ReplayError
from ..kernel.actor import Envelope, LoopActor, Ref, Stop, tell
from ..kernel.future import Future
from ..log.effect_names import effect_name
from ..log.events import (
    AgentFinished,
    ApprovalRequested,
    Discarded,
    EffectCancelled,
    Emitted,
    EntityAsked,
    Event,
    ItemsDelivered,
    MessageSent,
    ModelCalled,
    ModelFailed,
    ModelReplied,
    RunResumed,
    StepFinished,
    StepStarted,
    Summarized,
    TimerStopped,
    ToEntity,
    ToolCalled,
)
from ..log.failure import Failure
from ..log.folds.branch import CallHistory
from ..log.folds.run import RunRecord
from ..log.folds.waits import WaitEnd, WaitStart, wait_id
from ..log.result import Ack, Result
from ..message import Frozen
from . import inputs, sleeping
from .budget import limit_reached, overspent, unpriced
from .journal import Journal
from .mailbox.outbox import Outbox
from .messages import (
    AwaitCommit,
    AwaitEnd,
    AwaitInput,
    BranchLost,
    CancelBranch,
    DeliveryFailed,
    FinishBranch,
    GetCallHistory,
    Held,
    SendToEntity,
    StartBranch,
    StartDelivery,
    TakeMessages,
)
from .remotes import cancel_abandoned_task
from .timers import RunTimers, Timeout

Halt: TypeAlias = Literal["waiting", "paused", "interrupted", "cancelled", "asleep"]

_ENDINGS = {StepFinished, EffectCancelled, ModelReplied, Summarized, ModelFailed, ItemsDelivered}
_BEGINNINGS = {StepStarted, ModelCalled, ToolCalled}


class LiveRun:
    def __init__(
        self, actor: LoopActor, journal: Journal, run: RunRecord, config: RunConfig, root: Ref, mailboxes: Ref
    ) -> None:
        self.run = run
        self.config = config
        self.root = root
        self.callers: list[Future[Result]] = []
        """The replies that get the result when the run stops."""
        self.cancellers: list[Future[None]] = []
        self.halt: Halt | None = None
        """The status that the run is draining or stopping for."""
        self.reason: Failure | None = None
        self.stopping = False
        self.lost: Result | Exception | None = None
        """What callers get if a commit has failed. Nothing more is logged then."""
        self.timers = RunTimers(actor)
        self._journal = journal
        self._in_flight: dict[str, set[int]] = {}
        """By branch, the ordinals of the effects that have begun and not ended. A call of a tool is -1."""
        self._held: list[Future[Any]] = []
        self._listeners: dict[str, Future[Any]] = {}
        """The replies to `AwaitInput` by wait id, and to `AwaitEnd` by branch."""
        self._outbox = Outbox(actor, journal, mailboxes, run, config)
        self.stalled = self._outbox.stalled
        self.idle: Idle | None = None
        """The root's last report, while the run only waits for something that will come by itself."""

    def start_clock(self) -> None:
        """The run has gone live, for the first time or from the cache."""
        self.timers.serial = self._journal.seq
        self._limit_seconds()
        self._watch_deadlines()

    def _limit_seconds(self) -> None:
        if (seconds := self.config.topology.limits.max_seconds) is not None:
            if (left := seconds - self.run.seconds()) > 0:
                self.timers.set(left, "max_seconds")
            else:
                self.on_timeout(Timeout(self.timers.serial, "max_seconds"))

    def append(self, event: Event, reply: Future[Any]) -> None:
        if self.idle:
            self.work()
        kind = type(event)
        if kind is ModelCalled and not self.halt and (reason := overspent(self.run, self.config)):
            self.drain("paused", reason)
        elif kind is TimerStopped and wait_id(cast(TimerStopped, event)) not in self.run.waits:  # It has just fired.
            self._journal.answer(reply, None)
            return
        if self.halt is not None and not self._is_logged_while_halting(event, reply):
            return
        self._journal.append(event, None, reply)
        if kind is Emitted:
            return
        if kind in _BEGINNINGS:
            self._in_flight.setdefault(event.branch, set()).add(getattr(event, "ordinal", -1))
        elif kind in _ENDINGS:
            if self.config.topology.limits.max_cost is not None and isinstance(event, ModelReplied | Summarized):
                self._check_priced(event)
            self._effect_ended(event.branch, getattr(event, "ordinal", None))
        elif isinstance(event, MessageSent):
            self.notify(inputs.deliver(self._journal, self.run, event.to))
        elif isinstance(event, TimerStopped):
            self._listeners.pop(wait_id(event), None)
        if kind is EffectCancelled or kind is Discarded:  # Either may have put messages back.
            if isinstance(event, EffectCancelled):
                self._listeners.pop(wait_id(event), Future()).fail(_stopped())
            self._deliver_queued()

    def append_all(self, appends: list[Envelope]) -> None:
        """Emits need no decision while the run is at work, so a series of them is logged in one step."""
        events, replies = [each.message.event for each in appends], [each.reply_to for each in appends]
        if set(map(type, events)) == {Emitted} and not (self.idle or self.halt):
            try:
                self._journal.append_emits(events, replies)
            except Exception as error:
                for reply in replies:
                    reply.fail(error)
            return
        for event, reply in zip(events, replies, strict=True):
            try:
                self.append(event, reply)
            except Exception as error:  # The others may be other agents', and those before it are in the log.
                reply.fail(error)

    def receive(self, message: Frozen, reply: Future[Any]) -> None:
        if self.lost is not None:
            reply.fail(_stopped())
            return
        if self.idle:
            self.work()
        match message:
            case _ if type(message) is StartBranch:
                self._start_branch(message, reply)
            case _ if type(message) is FinishBranch:
                self._finish_branch(message, reply)
            case TakeMessages():
                self._take_messages(message, reply)
            case GetCallHistory(path) if path in self.run.branches:
                self._journal.answer(reply, self.run.branches[path].call_history())
            case GetCallHistory():
                reply.resolve(CallHistory())
            case AwaitInput(event):
                self._await_input(event, reply)
            case SendToEntity():
                self.stall(message, reply)
            case StartDelivery():
                self._start_delivery(message, reply)
            case DeliveryFailed(path):
                self._effect_ended(path, None)
            case AwaitCommit():
                self._journal.answer(reply, None)
            case AwaitEnd(path):
                self._listeners[path] = reply
            case CancelBranch(path):
                self._listeners.pop(path, Future()).fail(_stopped())
                self._cancel(self.run.cancellations(self.run.branches.get(path)))
                self._effect_ended(path, None)
                self._journal.answer(reply, None)
            case BranchLost():
                self._lose_branch(message)

    def notify(self, events: list[Event]) -> None:
        """Pass on the events that end waits."""
        for event in events:
            if isinstance(event, WaitEnd) and (listener := self._listeners.pop(wait_id(event), None)):
                self._journal.answer(listener, event)
        if events and self.idle and sleeping.idleness_of(self.idle, self.run) is None:
            self.work()

    def stall(self, message: Frozen, reply: Future[Any]) -> None:
        self._outbox.stall(message, reply)

    def receive_stalled(self) -> Iterator[tuple[Frozen, Future[Any]]]:
        """Send the messages to entities whose mailboxes have answered, and give those that were stalled behind them."""
        while stalled := self._outbox.next():
            message, reply, has_room = stalled
            if not isinstance(message, SendToEntity):
                yield message, reply
                continue
            if self.lost is None:
                self._send(message.event, reply, has_room)
            else:
                reply.fail(_stopped())
            self._outbox.unreserve(message.event, has_room, self._journal.settled())

    def work(self) -> None:
        """The run is no longer idle. If it was sleeping here, its time counts again."""
        self.idle = None
        self.timers.cancel("idle")
        if self.run.slept and self.lost is None:
            sleeping.end_sleep(self._journal, self.run)
            self._journal.append(RunResumed(run=self.run.id, branch="", ordered=True))
            self._limit_seconds()

    def hold(self, reply: Future[Any]) -> None:
        self._held.append(reply)

    def on_timeout(self, timeout: Timeout) -> None:
        if timeout.serial != self.timers.serial or self.stopping:
            return
        match timeout.reason:
            case "max_seconds":
                self.drain("paused", limit_reached("max_seconds", self.config.topology.limits.max_seconds))
            case "grace":
                self.stop(self.halt or "interrupted")
            case "deadline":
                self.timers.cancel("deadline")
                self.notify(list(sleeping.expire(self._journal, self.run, max(timeout.time, self._journal.now()))))
                self._watch_deadlines()

    def drain(self, halt: Halt, reason: Failure | None = None, grace: float | None = None) -> None:
        """Begin nothing new, and stop when the effects in flight have finished, or after `grace` seconds."""
        if not self.halt:
            self.halt, self.reason = halt, reason
        if not self._in_flight or grace == 0:
            self.stop(self.halt)
        elif grace is not None:
            self.timers.set(grace, "grace")

    def stop(self, halt: Halt) -> None:
        if not self.stopping:
            self.halt, self.stopping = halt, True
            tell(self.root, Stop())

    def clean_up(self) -> None:
        """The root has terminated, but a thread that was abandoned may still be waiting for an answer."""
        self.timers.cancel_all()
        self.stopping = True
        self._held += self._outbox.abandon()
        for future in (*self._held, *self._listeners.values()):
            future.fail(_stopped())

    def _start_branch(self, message: StartBranch, reply: Future[Any]) -> None:
        event, branches = message.event, self.run.branches
        branch = branches.get(event.branch)
        parent = branches.get(event.branch.rpartition("/")[0])
        if branch is not None and branch.status == "failed" and parent is not None and parent.status == "completed":
            self._journal.answer(reply, replace(branch.history(), final=True))
            return
        if branch is None or branch.status in ("cancelled", "void") or (branch.status == "failed" and message.retry):
            if parent is not None and parent.status == "completed":
                reply.fail(ReplayError(f"the log has {parent.path} as finished, without {event.agent!r} there"))
                return
            if self.halt:
                self._held.append(reply)
                return
            self._journal.append(replace(event, attempt=branch.attempt + 1) if branch else event)
        self._journal.answer(reply, branches[event.branch].history())

    def _finish_branch(self, message: FinishBranch, reply: Future[Any]) -> None:
        event, journal = message.event, self._journal
        branch = self.run.branches.get(event.branch)
        if branch is not None:
            if message.unless_messages and self.run.queues and self.run.next_message(branch.path):
                reply.resolve(None)
                return
            if branch.status == "completed" and isinstance(event, AgentFinished) and event.status == "completed":
                journal.answer(reply, branch.history())
                return
            if self.halt and isinstance(event, AgentFinished) and event.error and not self._has_effects(event.branch):
                # It may have failed only because it was held back, as by a timeout. If not, it fails again later.
                self._held.append(reply)
                return
            if message.children is not None and isinstance(event, AgentFinished):
                event = replace(event, stale=tuple(sorted(branch.children.keys() - message.children)))
            if branch.children:
                self._cancel(self.run.cancellations(branch, inside=True))
        caller = self._listeners.pop(event.branch, None) if self._listeners and not message.retrying else None
        logged = journal.append(replace(event, final=True) if caller and event.error else event)
        if caller:
            journal.answer(caller, Ack(logged.seq))
        if getattr(event, "unseen", ()):
            self._deliver_queued()
        if self.config.remotes:
            cancel_abandoned_task(journal, self.run, self.config, event)
        branch = self.run.branches[event.branch]
        journal.answer(
            reply,
            branch.history()
            if isinstance(event, AgentFinished)
            else branch.call_history(no_messages=not self.run.queues),
        )
        self._effect_ended(event.branch, None)

    def _start_delivery(self, message: StartDelivery, reply: Future[Any]) -> None:
        if self.halt:
            self._held.append(reply)
            return
        stream = self.run.branches[message.branch].stream
        if seqs := stream.deliverable(message.limit) if stream else ():
            self._in_flight[message.branch] = {0}
        self._journal.answer(reply, seqs)

    def _deliver_queued(self) -> None:
        for agent in self.run.queues:
            self.notify(inputs.deliver(self._journal, self.run, agent))

    def _cancel(self, endings: Iterable[Event]) -> None:
        for ending in endings:
            self._in_flight.pop(self._journal.append(ending).branch, None)
            cancel_abandoned_task(self._journal, self.run, self.config, ending)

    def _take_messages(self, message: TakeMessages, reply: Future[Any]) -> None:
        if not self.run.queues or not self.run.next_message(message.branch):
            reply.resolve(())
        elif self.halt:
            self._held.append(reply)
        else:
            taken = (inputs.take(self._journal, self.run, message.branch, n) for n in count(message.ordinal))
            self._journal.answer(reply, tuple(takewhile(bool, taken)))

    def _await_input(self, event: WaitStart, reply: Future[Any]) -> None:
        run, id = self.run, wait_id(event)
        ended: Event | None
        if isinstance(event, ApprovalRequested):
            # A call that is made afresh, after its branch was voided, needs a decision of its own.
            ended = run.decisions.get(id) if event.branch in run.branches else None
        elif (ended := run.branches[event.branch].effect(event.ordinal)) and effect_name(ended) != effect_name(event):
            ended = None
        if isinstance(ended, WaitEnd):
            self._journal.answer(reply, ended)
            return
        # Release 0.1.0 logged no timeout.
        is_new = id not in run.waits or (getattr(event, "timeout", None) is not None and id not in run.waits.timed)
        if is_new and self.halt and not self._is_running_tool(event.branch):
            self._held.append(reply)
            return
        self._listeners[id] = reply
        if not isinstance(event, EntityAsked):
            if is_new:
                self._journal.append(event)
        elif id not in run.waits:
            self.notify([self._outbox.send(event, has_room=True)])
        elif isinstance(asked := run.waits.timed[id], EntityAsked) and asked.sender != self._journal.session:
            self._outbox.put_ask(asked, "answer")  # This is a fork, and the answer would go to the original.
        if id in run.waits:
            self.notify(inputs.deliver(self._journal, run, run.waits[id].agent))
        self._watch_deadlines()

    def _send(self, event: ToEntity, reply: Future[Any], has_room: Future[bool]) -> None:
        if error := has_room.error:
            self._held.append(reply)
            self.drain("paused" if isinstance(error, Refused) else "interrupted", Failure.of(error), grace=0)
        elif self.halt and not self._is_running_tool(event.branch):
            self._held.append(reply)
        elif event.branch not in self.run.branches or self.run.branches[event.branch].status != "open":
            reply.fail(_stopped())
        elif isinstance(event, EntityAsked):
            self._listeners[wait_id(event)] = reply
            self.notify([self._outbox.send(event, has_room=has_room.get())])
            self._watch_deadlines()
        else:
            self._journal.answer(reply, self._outbox.send(event, has_room=has_room.get()))

    def _watch_deadlines(self) -> None:
        if first := self.run.waits.first_deadline():
            self.timers.set_deadline(first[0])

    def _is_running_tool(self, branch: str) -> bool:
        return -1 in self._in_flight.get(branch, ()) and not self.stopping

    def _lose_branch(self, message: BranchLost) -> None:
        for path in [path for path in self._in_flight if f"{path}/".startswith(f"{message.branch}/")]:
            self._effect_ended(path, None)
        if message.reason is not None:
            self.drain("paused", message.reason)

    def _is_logged_while_halting(self, event: Event, reply: Future[Any]) -> bool:
        """While halting, log only what ends an effect, and what a running tool needs in order to end."""
        if self.lost is not None:
            reply.fail(_stopped())
            return False
        if self._is_running_tool(event.branch):
            return True
        if isinstance(event, EffectCancelled):  # It may rest on events that were held, so a replay decides it again.
            self._effect_ended(event.branch, event.ordinal)
        elif type(event) in _ENDINGS:
            return True
        if isinstance(event, ModelCalled | ToolCalled):
            reply.resolve(Held())
        else:
            self._held.append(reply)
        return False

    def _has_effects(self, branch: str) -> bool:
        return any(f"{path}/".startswith(f"{branch}/") for path in self._in_flight)

    def _effect_ended(self, branch: str, ordinal: int | None) -> None:
        """One of a branch's effects is no longer in flight, or with no ordinal, none of them is."""
        if effects := self._in_flight.get(branch):
            effects.discard(ordinal)
            if ordinal is None or not effects:
                del self._in_flight[branch]
        if self.halt and not self._in_flight:
            self.stop(self.halt)

    def _check_priced(self, event: ModelReplied | Summarized) -> None:
        """A reply that a hook gave was never in flight, and needs no price."""
        if event.branch in self._in_flight and (reason := unpriced(self.run, self.config, event)):
            self.drain("paused", reason)


def _stopped() -> Cancelled:
    return Cancelled("the run has stopped")
