"""The open waits of one run, and the messages that it has sent to entities."""

import heapq
import zlib
from typing import TypeAlias

from msgspec.structs import replace

from .. import events
from ..events import EntityAnswered, EntityAsked, MessageAwaited, ToEntity
from ..mail import Sent
from ..result import Wait

WaitStart: TypeAlias = MessageAwaited | events.ApprovalRequested | events.TimerStarted | EntityAsked
WaitEnd: TypeAlias = (
    events.MessageReceived | events.ApprovalDecided | events.TimerFired | events.TimerStopped | EntityAnswered
)


def wait_id(event: WaitStart | WaitEnd | events.EffectCancelled) -> str:
    is_approval = isinstance(event, events.ApprovalRequested | events.ApprovalDecided)
    return event.id if is_approval else f"{event.branch}:{event.ordinal}"  # type: ignore[union-attr]


def wait_of(event: WaitStart, agent: str) -> Wait:
    id, branch = wait_id(event), event.branch
    if isinstance(event, events.ApprovalRequested):
        return Wait(id, "tool" if event.client else "approval", branch, agent, event.tool, event.args_json)
    if isinstance(event, events.TimerStarted):
        return Wait(id, "time", branch, agent, until=event.time + event.seconds)
    until = None if event.timeout is None else event.time + event.timeout
    if isinstance(event, EntityAsked):
        return Wait(id, "answer", branch, agent, until=until, entity=event.entity, key=event.key)
    return Wait(id, "message", branch, agent, until=until)


class Waits(dict[str, Wait]):
    """By id, oldest first."""

    def __init__(self) -> None:
        self.receivers: dict[str, dict[str, MessageAwaited]] = {}
        """By agent and then by wait id, the waits for a message."""
        self.timed: dict[str, WaitStart] = {}
        """Those that end without anybody's doing: each that has a deadline, and each ask."""
        self.asks: dict[int, EntityAsked] = {}
        """By seq."""
        self.started: dict[str, WaitStart] = {}
        self._of_branch: dict[str, set[str]] = {}
        self._deadlines: list[tuple[float, int, str]] = []

    def open(self, event: WaitStart, agent: str) -> None:
        wait = wait_of(event, agent)
        self[wait.id], self.started[wait.id] = wait, event
        self._of_branch.setdefault(wait.branch, set()).add(wait.id)
        if isinstance(event, MessageAwaited):
            self.receivers.setdefault(agent, {})[wait.id] = event
        elif isinstance(event, EntityAsked):
            self.asks[event.seq] = self.timed[wait.id] = event
        if wait.until is not None:
            self.timed[wait.id] = event
            heapq.heappush(self._deadlines, (wait.until, event.seq, wait.id))

    def end(self, id: str) -> None:
        if wait := self.pop(id, None):
            del self.started[id]
            self.receivers.get(wait.agent, {}).pop(id, None)
            if started := self.timed.pop(id, None):
                self.asks.pop(started.seq, None)
            self._of_branch[wait.branch].discard(id)
            if not self._of_branch[wait.branch]:
                del self._of_branch[wait.branch]

    def end_all(self, path: str) -> None:
        for id in list(self._of_branch.get(path, ())):
            self.end(id)

    def first_deadline(self) -> tuple[float, WaitStart] | None:
        while self._deadlines:
            until, seq, id = self._deadlines[0]
            if (started := self.timed.get(id)) and started.seq == seq:
                return until, started
            heapq.heappop(self._deadlines)
        return None


def digest_of(event: ToEntity) -> int:
    return zlib.crc32(bytes(getattr(event, "data_json", b"")), zlib.crc32((getattr(event, "name", "") or "").encode()))


class SentMessages(dict[str, Sent]):
    """By id. It outlasts attempts and voided effects, since what was sent cannot be recalled."""

    def apply(self, event: ToEntity | EntityAnswered, asked: WaitStart | None) -> None:
        """`asked` is the ask that an answer is for."""
        if isinstance(event, EntityAsked) and event.repeat:
            self[event.id] = replace(self[event.id], state="open")
        elif isinstance(event, ToEntity):
            if not event.repeat and not getattr(event, "error", None):
                self[event.id] = Sent(event.id, digest_of(event), "open" if type(event) is EntityAsked else "done")
        elif event.outcome in ("deadlock", "full"):
            if not getattr(asked, "repeat", False):
                del self[event.id]
        elif event.outcome not in ("timeout", "lost"):
            self[event.id] = replace(self[event.id], state="done" if event.outcome == "answered" else "failed")

    def for_next_run(self) -> tuple[Sent, ...]:
        """Another run of the same message starts from nothing, so it cannot know what came of these."""
        return tuple(replace(each, state="open") if each.state == "done" else each for each in self.values())
