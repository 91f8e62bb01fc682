"""The actor that owns one app's numbers, and gives a frozen copy of them to each scrape."""

import asyncio
import math
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from ...errors import StoreError, SystemClosed
from ...kernel.actor import Ref, Service, Stop, Wake, ask, logger, tell
from ...kernel.dispatcher import Kernel
from ...kernel.future import Future
from ...kernel.tasks import TaskSet
from ...message import Frozen
from ..limiter import GetLoad, Permitted, Throttled
from ..store import GetInfo, Stored
from .census import Census
from .figures import AddMeter, Figures, Sample, Scope
from .totals import Totals

WAIT_SECONDS = 3.0
"""How long a scrape waits for the store. Prometheus gives up after 10 seconds, unless it is told otherwise."""
QUICK_SECONDS = 0.1
"""A count that takes no more of the store's time is made again for each scrape."""
REST_FACTOR = 50
"""A longer one is kept for this many times as long as it took, so counting gets at most 2% of the store's time."""


class StartMeter(Frozen, frozen=True):
    """To the system actor. Answered with the ref of a new meter."""

    scope: Scope


class Scrape(Frozen, frozen=True):
    """Answered with `Figures`. They include all that was acknowledged before this was sent."""


class Meter(Service):
    def __init__(self, kernel: Kernel, parent: Ref, store: Ref, limiter: Ref, scope: Scope) -> None:
        super().__init__(kernel, parent)
        self._store, self._limiter, self._scope = store, limiter, scope
        self._totals = Totals(scope)
        tasks = partial(TaskSet, SystemClosed, partial(self.tell_self, Wake()))
        self._scrapes, self._counts = tasks(), tasks()
        self._counted: Figures | None = ()
        """The last count of the store, or None if that failed."""
        self._count_again_at = -math.inf
        self._stopping = False
        tell(store, AddMeter(self.actor_ref))
        tell(limiter, AddMeter(self.actor_ref))

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case _ if type(message) is Stored:
                now = self.kernel.now()
                for commit in message.done:
                    self._totals.committed(commit, now)
                for commit in message.failed:
                    self._totals.failed(commit)
            case Permitted(bucket, seconds):
                self._totals.permitted(bucket, seconds)
            case Throttled(bucket):
                self._totals.throttled(bucket)
            case Scrape() if self._stopping:
                raise SystemClosed
            case Scrape():
                self._scrapes.start(self, self._scrape(), self.defer())
            case Stop():
                self._stopping = True
                self.clean_up()
        if self._stopping and not (self._scrapes or self._counts):
            self.terminate()
        return None

    def clean_up(self) -> None:
        self._scrapes.cancel()
        self._counts.cancel()

    async def _scrape(self) -> Figures:
        return (*await self._of_store(), *await self._of_limiter(), *self._totals.samples())

    async def _of_store(self) -> Figures:
        """If the store fails or hangs, the scrape goes on without it: that is when the other figures matter most."""
        answers = False
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                await ask(self._store, GetInfo("metrics"))
                answers = True
                if not self._counts and self.kernel.loop.time() >= self._count_again_at:
                    self._counts.start(self, self._count(), Future())
                await self._counts.join(None)
        if answers and self._counted is not None:
            return (Sample("store_up", (), 1), *self._counted)
        return (Sample("store_up", (), 0),)

    async def _count(self) -> None:
        census, began = Census(self._store, self._scope), self.kernel.now()
        try:
            self._counted = (Sample("store_counted_timestamp_seconds", (), began), *await census.take())
        except StoreError as error:
            logger.warning("the store's runs and messages could not be counted: %s", error)
            self._counted = None
            return
        if census.seconds > QUICK_SECONDS:
            self._count_again_at = self.kernel.loop.time() + census.seconds * REST_FACTOR

    async def _of_limiter(self) -> Figures:
        models = dict.fromkeys((self._totals.model_of(use.bucket) for use in self._scope.models), 0)
        in_flight, queued = Counter(models), Counter(models)
        for bucket, running, waiting in await ask(self._limiter, GetLoad()):
            if running or waiting:
                in_flight[self._totals.model_of(bucket)] += running
                queued[self._totals.model_of(bucket)] += waiting
        return (
            *(Sample("model_requests_in_flight", (model,), count) for model, count in in_flight.items()),
            *(Sample("model_requests_queued", (model,), count) for model, count in queued.items()),
        )
