"""Where a user's function runs, and how its requests reach its actor from there."""

import asyncio
import threading
from typing import Any

import pykka

from ...errors import SystemClosed
from ...kernel.actor import tell
from ...kernel.future import Future
from ...log.folds.branch import BranchHistory
from ...log.state import Workspace
from ...message import Frozen
from ...session.messages import Append
from ..agent import AgentActor
from ..branch import BranchActor, FromFunction, ended
from .effects import Effects


class _ThreadReply(Future[Any]):
    """A thread can outlive its actor. Its requests then fail as they do when the attempt has ended."""

    def fail(self, error: BaseException) -> None:
        super().fail(ended() if isinstance(error, pykka.ActorDeadError | SystemClosed) else error)


class Channel:
    """The part of an `Execution` that its futures share. It is a base class, so a live agent needs no more objects."""

    __slots__ = ("actor", "attempt", "closed", "effects", "fault", "history", "ordinal", "state", "task", "thread")

    def __init__(self, actor: BranchActor, state: Workspace, history: BranchHistory) -> None:
        self.actor = actor
        self.state = state
        self.history = history
        self.attempt = history.failures
        self.ordinal = 0
        """How many effects the function has started."""
        self.fault: Exception | None = None
        """An error that fails the agent even if its code catches it."""
        self.thread = 0
        self.task: asyncio.Task[Any] | None = None
        """The task that runs the function, or None while a pool thread does."""
        self.closed = False
        self.effects: Effects | None = None

    @property
    def is_tool(self) -> bool:
        return not isinstance(self.actor, AgentActor)

    def is_on_its_thread(self) -> bool:
        """Whether the caller is on the function's thread, which for an async function is the loop's."""
        return threading.get_ident() == self.thread

    def handle(self, request: Frozen, reply: Future[Any]) -> None:
        """The actor's end of the channel. It runs on the loop."""
        if type(request) is Append:
            tell(self.actor.run.session, request, reply)
            return
        if self.effects is None:
            self.effects = Effects(self.actor, self.history, is_tool=self.is_tool)
            self.effects.order.owner = self.task
        self.effects.handle(request, reply)
        if self.task:
            self.effects.order.started(self.ordinal)

    def send(self, request: Frozen) -> Future[Any]:
        """For the function itself. An async one is its actor's own coroutine, so it can skip the mailbox."""
        if self.task is None:
            return self.post(request)
        self.handle(request, reply := Future[Any]())
        return reply

    def post(self, request: Frozen) -> Future[Any]:
        """For any thread."""
        self.actor.kernel.fail_on_close(reply := _ThreadReply())
        tell(self.actor.actor_ref, FromFunction(self.attempt, request), reply)
        return reply

    def before_cancel(self, ordinal: int) -> None:
        """Raise if the function may not go on to cancel this effect."""
        raise NotImplementedError

    def cancel(self, ordinal: int) -> None:
        raise NotImplementedError
