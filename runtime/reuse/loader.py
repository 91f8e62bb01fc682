"""The actor between the session and the root agent of a run that reuses. It fills the index, then starts the root.

So no agent's `timeout` runs while a large source is read, and the index lasts exactly as long as the run's actors.
"""

import contextvars

from msgspec.structs import replace

from ...actors.agents.activation import AcquireSlot, Activation, Idle, ReuseSource, RunContext
from ...actors.errors import Cancelled, UnknownSession
from ...actors.kernel.actor import LoopActor, Ref, Stop, Terminated, Wake, ask, logger, tell
from ...actors.kernel.dispatcher import Kernel
from ...actors.kernel.future import Future
from ...actors.kernel.tasks import TaskSet
from ...actors.log.failure import Failure
from ...actors.message import Frozen
from ...actors.services.store import GetInfo
from ...actors.session.messages import AwaitCommit, BranchLost
from ...actors.session.reading import pages
from ...actors.session.reuse import WHY_NO_KEY
from .index import AddAnswers, AnswerIndex, DropTaken


class ReuseLoader(LoopActor):
    parent: Ref

    def __init__(self, source: ReuseSource, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> None:
        super().__init__(kernel, parent)
        self._source = source
        self._index = kernel.start_blocking(AnswerIndex, kernel, source.session, run.number)
        self._run = replace(run, answers=self._index)
        self._me = me
        self._context = contextvars.copy_context()
        self._root: Ref | None = None
        self._loaded: Future[None] = Future()
        self._tasks = TaskSet(Cancelled, lambda: None)

    def on_start(self) -> None:
        self._tasks.start(self, self._load(), self._loaded)
        self.tell_when_done(self._loaded, Wake())

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Wake() if error := self._loaded.error:
                why = f"the session {self._source.session!r} cannot be reused: {error}"
                advice = "resume with another session to reuse, or with none (--no-reuse, or reuse=False)"
                tell(self._run.session, BranchLost(self._me.branch, Failure("ReuseUnavailable", f"{why}; {advice}")))
            case Wake():
                self._root = self._context.run(self._run.spawn, self.kernel, self.actor_ref, self._run, self._me)
            case Idle() | AcquireSlot():
                tell(self.parent, replace(message, child=self.actor_ref), self.defer())
            case Stop() if self._root:
                tell(self._root, message)
            case Stop():
                self.terminate()
            case Terminated(outcome=outcome):
                self.outcome = outcome
                self.terminate()

    def clean_up(self) -> None:
        self._tasks.cancel()
        self._index.stop(block=False)

    async def _load(self) -> None:
        run, (source, store, first_seq) = self._run, self._source
        await ask(run.session, AwaitCommit())
        if (info := await ask(store, GetInfo(source))) is None:
            raise UnknownSession("it has been deleted")
        # The source may still be growing. If it is this very session, only the earlier runs count.
        count = first_seq - 1 if source == run.session_id else info.events - info.trimmed
        unusable = 0
        async for page in pages(store, source, 0, count):
            unusable += await ask(self._index, AddAnswers(page))
        async for page in pages(store, run.session_id, first_seq - 1):
            await ask(self._index, DropTaken(page))
        if unusable:
            logger.warning("%s of the answers in %r cannot be reused: %s", f"{unusable:,}", source, WHY_NO_KEY)
