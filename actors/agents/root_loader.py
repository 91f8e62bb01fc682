"""The base of an actor that sits between the session and a run's root agent, and starts it once something is ready."""

import contextvars

from msgspec.structs import replace

from ..kernel.actor import LoopActor, Ref, Stop, Terminated, Wake, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..log.failure import Failure
from ..message import Frozen
from ..session.messages import BranchLost
from .activation import AcquireSlot, Activation, Idle, RunContext


class RootLoader(LoopActor):
    """A subclass implements `load`. If that fails, the run pauses with its error."""

    parent: Ref

    def __init__(self, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> None:
        super().__init__(kernel, parent)
        self.run = run
        self._me = me
        self._context = contextvars.copy_context()
        self._root: Ref | None = None

    def load(self) -> Future[RunContext]:
        """Gives the context in which the root is to start."""
        raise NotImplementedError

    def on_start(self) -> None:
        self._loaded = self.load()
        self.tell_when_done(self._loaded, Wake())

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Wake() if self._loaded.error:
                tell(self.run.session, BranchLost(self._me.branch, Failure.of(self._loaded.error)))
            case Wake():
                run = self._loaded.get()
                self._root = self._context.run(run.spawn, self.kernel, self.actor_ref, run, self._me)
            case Idle() | AcquireSlot():
                tell(self.parent, replace(message, child=self.actor_ref), self.defer())
            case Stop() if self._root:
                tell(self._root, message)
            case Stop():
                self.terminate()
            case Terminated(outcome=outcome):
                self.outcome = outcome
                self.terminate()
