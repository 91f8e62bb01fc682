"""The served topologies, and the runs that this process has live. It belongs to the server's loop."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from ...actors.errors import SessionBusy, SystemClosed
from ...actors.kernel.future import Future
from ...actors.log.result import Result
from ...topology.errors import TellaskError
from ...topology.functions.signatures import is_async
from ...topology.topology import Topology
from ..run import Run
from ..system import System
from .problems import Problem

TURN_SECONDS = 0.2


async def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the host's function. A plain one may block, so it gets a thread."""
    answer = function(*arguments) if is_async(function) else await asyncio.to_thread(function, *arguments)
    return await answer if inspect.isawaitable(answer) else answer


def prefix_of(tenant: str | None) -> str:
    """What a tenant's sessions start with in the store. No tenant's prefix starts another's."""
    return "" if tenant is None else f"{quote(tenant, safe='')}:"


class Service:
    def __init__(
        self,
        system: System,
        topologies: Mapping[str, Topology],
        deps: Callable[[str | None, str], object] | None,
        *,
        has_tenants: bool,
        max_live_runs: int,
        files: tuple[str, ...],
    ) -> None:
        self.system = system
        self.topologies = topologies
        self.has_tenants = has_tenants
        self.files = files
        """The media types of the files that A2A clients may send, besides images."""
        self.live: Counter[str] = Counter()
        """For each session, by its name in the store, the runs that are live or wait for their turn."""
        self._deps = deps
        self._max_live_runs = max_live_runs
        self._following: set[asyncio.Task[None]] = set()
        self._runs: Counter[object] = Counter()
        """How many requests follow each run. Those that repeat an idempotency key follow the same one."""

    @property
    def is_full(self) -> bool:
        return len(self._runs) >= self._max_live_runs

    def require_room(self) -> None:
        if self.is_full:
            raise Problem(429, f"this server has its limit of {self._max_live_runs:,} live runs; try again")

    async def start(self, topology: Topology, input: object, session: str, deps: object, key: str | None) -> Run:
        """Gives the run once it is in the log. It waits for its turn, also behind a run in another process."""

        async def take_turn() -> Result:
            while True:
                run = self.system.start(topology, input, session=session, deps=deps, request_id=key)
                try:
                    await run.accepted()
                except SessionBusy:
                    await asyncio.sleep(TURN_SECONDS)
                else:
                    accepted.resolve(run)
                    return await run.result()

        accepted: Future[Run] = Future()
        turn = asyncio.create_task(take_turn())
        turn.add_done_callback(lambda _: accepted.fail((not turn.cancelled() and turn.exception()) or SystemClosed()))
        self.follow(session, turn, key)
        return await accepted

    def follow(self, session: str, stop: Awaitable[Result], key: str | None = None) -> "asyncio.Task[None]":
        """Count a run as live until it stops."""

        async def wait() -> None:
            try:
                with suppress(TellaskError):
                    await stop
            finally:
                self._following.discard(task)
                for counter, name in counted:
                    counter[name] -= 1
                    if not counter[name]:
                        del counter[name]

        counted: list[tuple[Counter[Any], object]] = [(self.live, session), (self._runs, (session, key or object()))]
        for counter, name in counted:
            counter[name] += 1
        task = asyncio.create_task(wait())
        self._following.add(task)
        return task

    def owner_of(self, session: str) -> tuple[str | None, str] | None:
        """A stored session's tenant and its name for them, or None if it is nobody's."""
        if not self.has_tenants:
            return None, session
        tenant, colon, name = session.partition(":")
        return (unquote(tenant), name) if colon and prefix_of(unquote(tenant)) == tenant + colon else None

    async def deps(self, tenant: str | None, session: str) -> object:
        return None if self._deps is None else await call(self._deps, tenant, session)
