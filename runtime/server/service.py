"""What an app serves, the host's functions, and the runs that are live here. Only the server's loop may use it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any
from urllib.parse import unquote

from ...actors.errors import SessionBusy, SystemClosed
from ...actors.kernel.actor import Ref, ask_from_outside
from ...actors.kernel.future import Future
from ...actors.log.addresses import tenant_prefix
from ...actors.log.result import Result
from ...actors.services.metrics.figures import Figures, ModelUse, Sample, Scope
from ...actors.services.metrics.meter import Scrape, StartMeter
from ...topology.errors import TellaskError
from ...topology.specs import NoPrice
from ...topology.topology import Topology
from ..extras import extra
from ..hosting import call_host
from ..run import Run
from ..system import System
from .problems import Problem

BUSY_RETRY_SECONDS = 0.2
ROOM_TRIES = 3


@dataclass(eq=False)
class Service:
    system: System
    topologies: Mapping[str, Topology]
    make_deps: Callable[[str | None, str], object] | None
    tenant_of: Callable[..., Any] | None
    authorize: Callable[..., Any] | None
    authorize_metrics: Callable[..., Any] | None
    needs_token: bool
    url: str | None
    max_live_runs: int
    files: tuple[str, ...]
    """The media types of the files that A2A clients may send, besides images."""
    live: Counter[str] = field(default_factory=Counter)
    """For each session, by its name in the store, how many runs are live or queued."""
    guard_mistakes: set[tuple[str, type]] = field(default_factory=set)
    """The kinds of wrong answer from `tenant` and `authorize` that have been logged."""
    resumes: bool = False
    """Whether it resumes interrupted runs."""
    throttled: int = 0
    """How many requests have been answered with 429."""
    figures_of_workers: Callable[[], Awaitable[Figures]] | None = None
    """Those of all the processes behind its port, each with its worker as one more label."""
    _meter: Future[Ref] = field(default_factory=Future)
    _trackers: dict[object, set[asyncio.Task[None]]] = field(default_factory=dict)
    """For each live run, a task for each request. Requests that repeat an idempotency key share a run."""

    @property
    def startable(self) -> dict[str, Topology]:
        """The topologies that have a root. The others have only entities."""
        return {name: topology for name, topology in self.topologies.items() if topology.root}

    @property
    def is_full(self) -> bool:
        return len(self._trackers) >= self.max_live_runs

    def require_room(self) -> None:
        if self.is_full:
            raise Problem(429, f"this server has its limit of {self.max_live_runs:,} live runs; try again")

    async def start(
        self, topology: Topology, input: object, session: str, deps: object, key: str | None, **given: Any
    ) -> Run:
        """Gives the run once it is in the log. It waits while the session is busy, also in another process."""

        tenant = self.tenant_in(session)

        async def start_when_free() -> Result:
            while True:
                run = self.system.start(
                    topology, input, session=session, deps=deps, request_id=key, tenant=tenant, **given
                )
                try:
                    await run.accepted()
                except SessionBusy:
                    await asyncio.sleep(BUSY_RETRY_SECONDS)
                else:
                    accepted.resolve(run)
                    return await run._halt()

        accepted: Future[Run] = Future()
        task = asyncio.create_task(start_when_free())
        task.add_done_callback(lambda _: accepted.fail((not task.cancelled() and task.exception()) or SystemClosed()))
        self.track(session, task, key)
        return await accepted

    def track(self, session: str, stop: Awaitable[object], key: str | None = None) -> "asyncio.Task[None]":
        """Count a run as live until it stops or falls asleep."""

        async def wait() -> None:
            try:
                with suppress(TellaskError):
                    await stop
            finally:
                self._trackers[run].discard(task)
                self.live[session] -= 1
                if not self._trackers[run]:
                    del self._trackers[run]
                if not self.live[session]:
                    del self.live[session]

        run, task = (session, key or object()), asyncio.create_task(wait())
        self._trackers.setdefault(run, set()).add(task)
        self.live[session] += 1
        return task

    def owner_of(self, session: str) -> tuple[str | None, str] | None:
        """A stored session's tenant and the tenant's name for it, or None if it belongs to no tenant."""
        if self.tenant_of is None:
            return None, session
        tenant, colon, name = session.partition(":")
        return (unquote(tenant), name) if colon and tenant_prefix(unquote(tenant)) == tenant + colon else None

    async def deps(self, tenant: str | None, session: str) -> object:
        return None if self.make_deps is None else await call_host(self.make_deps, tenant, session)

    def tenant_in(self, session: str) -> str | None:
        return owner[0] if (owner := self.owner_of(session)) else None

    def host(self, max_resuming: int) -> None:
        """Have the system deliver to the served entities, and take up the served runs while there is room."""
        loop = asyncio.get_running_loop()

        async def on_our_loop(work: Callable[..., Coroutine[Any, Any, Any]], *arguments: object) -> Any:
            if asyncio.get_running_loop() is loop:
                return await work(*arguments)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(*arguments), loop))

        self.resumes, self.system._hosting.tenant_of = max_resuming > 0, self.tenant_in
        options = {"max_resuming": max_resuming, "serves": self.owner_of, "admit": partial(on_our_loop, self._admit)}
        for topology in self.topologies.values():
            self.system._hosting.host(topology, None, None, partial(on_our_loop, self.deps), **options)

    def start_meter(self) -> None:
        """Measure from now on, with the names of the served topologies, their entities and their models as labels."""
        models = dict.fromkeys(
            ModelUse(name, model.label, model.quota.bucket, not isinstance(model.price, NoPrice))
            for name, topology in self.topologies.items()
            for binding in self.system._bind(topology, None, None).bindings.values()
            for model in binding.models
        )
        entities = {name: tuple(topology.entities) for name, topology in self.topologies.items()}
        self._meter = self.system._ask(StartMeter(Scope(MappingProxyType(entities), tuple(models))))

    async def metrics(self) -> str:
        with extra("server", "giving metrics"):
            from .metrics.exposition import as_text

        if self.system.closed:
            raise SystemClosed
        if self.figures_of_workers:
            return as_text(await self.figures_of_workers(), "worker")
        return as_text(await self.figures())

    async def figures(self) -> Figures:
        figures = await ask_from_outside(await self._meter, Scrape())
        own = (
            Sample("live_runs", (), len(self._trackers)),
            Sample("max_live_runs", (), self.max_live_runs),
            Sample("http_throttled_total", (), self.throttled),
        )
        return (*figures, *own)

    async def _admit(self, session: str, stop: Future[object]) -> None:
        """Count a run that wakes or is resumed. It waits only briefly for room, since its session waits with it."""
        for _ in range(ROOM_TRIES):
            if not self.is_full:
                self.track(session, stop)
                return
            await asyncio.sleep(BUSY_RETRY_SECONDS)
        raise SessionBusy("this server has its limit of live runs")
