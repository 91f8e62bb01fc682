"""Starts the root agent of a run that reuses, once the index has the source's answers.

So no agent's `timeout` runs while a large source is read, and the index lasts exactly as long as the run's actors.
"""

from msgspec.structs import replace

from ...actors.agents.activation import Activation, ReuseSource, RunContext
from ...actors.agents.root_loader import RootLoader
from ...actors.errors import Cancelled, StoreError, UnknownSession
from ...actors.kernel.actor import Ref, ask, logger
from ...actors.kernel.dispatcher import Kernel
from ...actors.kernel.future import Future
from ...actors.kernel.tasks import TaskSet
from ...actors.log.failure import Failed, Failure
from ...actors.services.store import GetInfo
from ...actors.session.messages import AwaitCommit
from ...actors.session.reading import pages
from ...actors.session.reuse import WHY_NO_KEY
from .index import AddAnswers, AnswerIndex, DropTaken

_ADVICE = "resume with another session to reuse, or with none (--no-reuse, or reuse=False)"


class ReuseLoader(RootLoader):
    def __init__(self, source: ReuseSource, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> None:
        super().__init__(kernel, parent, run, me)
        self._source = source
        self._index = kernel.start_blocking(AnswerIndex, kernel, source.session, run.number)
        self._tasks = TaskSet(Cancelled, lambda: None)

    def load(self) -> Future[RunContext]:
        loaded: Future[RunContext] = Future()
        self._tasks.start(self, self._load(), loaded)
        return loaded

    def clean_up(self) -> None:
        self._tasks.cancel()
        self._index.stop(block=False)

    async def _load(self) -> RunContext:
        await ask(self.run.session, AwaitCommit())
        try:
            await self._fill_index()
        except (StoreError, UnknownSession) as error:
            why = f"the session {self._source.session!r} cannot be reused: {error}; {_ADVICE}"
            raise Failed(Failure("ReuseUnavailable", why)) from None
        return replace(self.run, answers=self._index)

    async def _fill_index(self) -> None:
        own, (source, store, first_seq) = self.run.session_id, self._source
        if (info := await ask(store, GetInfo(source))) is None:
            raise UnknownSession("it has been deleted")
        # The source may still be growing. If it is this very session, only the earlier runs count.
        count = first_seq - 1 if source == own else info.events - info.trimmed
        unusable = 0
        async for page in pages(store, source, 0, count):
            unusable += await ask(self._index, AddAnswers(page))
        async for page in pages(store, own, first_seq - 1):
            await ask(self._index, DropTaken(page))
        if unusable:
            logger.warning("%s of the answers in %r cannot be reused: %s", f"{unusable:,}", source, WHY_NO_KEY)
