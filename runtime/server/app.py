"""The ASGI app that a host mounts: its options, its start, and its drain."""

import asyncio
import contextvars
import importlib.util
import re
import signal
import threading
from collections.abc import AsyncIterator, Callable, MutableMapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

from ...actors.errors import Refused
from ...actors.kernel.actor import logger
from ...actors.kernel.future import Future
from ...topology.topology import Topology
from ..arguments import count, seconds
from ..extras import extra
from ..system import System
from .service import Service


class App:
    """Serves topologies over HTTP and A2A. Mount it in a host's app, or give it to any ASGI server.

    Its agents run on the server's loop. Without `tenant`, `authorize`, `token` or `public`, it answers only on
    localhost. The host's functions may be plain or async, and may raise Starlette's `HTTPException`. If `tenant` or
    `authorize` returns a response, an exception, a container or something to await or call, it lets nobody in.

    Args:
        system: A `System`, or a function that makes one when the server starts. The app closes it.
        deps: `deps(tenant, session)` gives `ctx.deps`, each time that a run starts or goes on.
        tenant: `tenant(request)` names whose request it is. Each tenant has sessions of its own.
        authorize: `authorize(request, action, session)` says whether that is allowed. If it answers with a name,
            that is logged as who approved or denied.
        authorize_metrics: `authorize_metrics(request)` says who may read `/metrics`, in place of `tenant` and
            `authorize`. An app that has either of those, and not this, lets nobody read them.
        token: A bearer token that each request must have.
        public: Answer anyone, on any address. It is refused beside `token`, `tenant` or `authorize`.
        origins: Other sites whose pages may call, such as `https://app.example.com`. It is refused beside `token`.
        a2a: Whether to serve A2A too. By default it does if that extra is installed.
        url: The app's address as clients see it, for the agent card. By default it is that of the request.
        accept: The media types of files that A2A clients may send besides images, such as `application/pdf` or `*/*`.
        max_body_bytes: A larger request gets 413.
        max_live_runs: A request for one more gets 429. Runs that wait or sleep, and those of entities, do not count.
        max_resuming: How many interrupted runs it resumes at a time. With 0 it resumes none.
        grace: Seconds that calls in flight get to finish, when the server shuts down.
    """

    def __init__(
        self,
        *topologies: Topology,
        system: System | Callable[[], System] = System,
        deps: Callable[[Any, str], object] | None = None,
        tenant: Callable[[Any], object] | None = None,
        authorize: Callable[[Any, str, str], object] | None = None,
        authorize_metrics: Callable[[Any], object] | None = None,
        token: str | None = None,
        public: bool = False,
        origins: Sequence[str] = (),
        a2a: bool | None = None,
        url: str | None = None,
        accept: Sequence[str] = (),
        max_body_bytes: int = 16 << 20,
        max_live_runs: int = 1000,
        max_resuming: int = 100,
        grace: float = 20,
    ) -> None:
        with extra("server", "serving"):
            from .guard import Guard

        functions = {"deps": deps, "tenant": tenant, "authorize": authorize, "authorize_metrics": authorize_metrics}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise Refused(f"an app's `{name}` must be a function, not {function!r:.80}")
        if not isinstance(system, System) and not callable(system):
            raise Refused(f"an app's `system` must be a System, or a function that makes one, not {system!r:.80}")
        if token is not None and not (isinstance(token, str) and token.isascii() and token.split() == [token]):
            raise Refused("a token must be one or more ASCII characters, with no space")
        if public and not isinstance(public, int):  # The text "false" is true.
            raise Refused(f"an app's `public` must be True or False, not {public!r:.80}")
        if isinstance(origins, str):
            raise Refused(f"an app's `origins` must be a list, such as [{origins!r}]")
        origins = tuple(map(_origin, origins))
        if origins and token:
            raise Refused("`origins` is for an app with no `token`: with one, any page that has the token may call")
        guarded_by = {"token": token, "tenant": tenant, "authorize": authorize}
        if public and (guards := [name for name, given in guarded_by.items() if given]):
            raise Refused(f"`public` lets anyone call, and `{guards[0]}` only some; give one or the other")
        served = _by_name(topologies)
        self._make_system = system
        self._a2a = importlib.util.find_spec("a2a") is not None if a2a is None else a2a
        if isinstance(accept, str) or not all(re.fullmatch(r"[\w.+*-]+/[\w.+*-]+", str(each)) for each in accept):
            raise Refused(f"`accept` must be a list of media types, such as application/pdf or */*, not {accept!r:.80}")
        if (accept or url) and not self._a2a:
            raise Refused("`accept` and `url` are for A2A, which is turned off or not installed")
        if (accept or url) and not any(topology.root for topology in topologies):
            raise Refused("`accept` and `url` are for A2A, which serves only topologies that have a root")
        self._needs_a2a = bool(a2a or accept or url)
        self._make_service = partial(
            Service,
            topologies=served,
            make_deps=deps,
            tenant_of=tenant,
            authorize=authorize,
            authorize_metrics=authorize_metrics,
            needs_token=token is not None,
            url=url,
            max_live_runs=count(max_live_runs, "max_live_runs", 1),
            files=tuple(each.lower() for each in accept),
        )
        self._max_resuming = count(max_resuming, "max_resuming")
        self._grace = seconds(grace, "grace")
        self._guard = Guard(
            token=token,
            local_only=not (public or token or tenant or authorize),
            origins=origins,
        )
        self._max_body_bytes = count(max_body_bytes, "max_body_bytes", 1)
        self._service: Service | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stack = AsyncExitStack()

    @property
    def system(self) -> System:
        """The app's system, for the host's own routes. It exists once the server has started."""
        return self._started.system

    @property
    def _started(self) -> Service:
        if self._service is None:
            raise Refused("the app has not started; give the host its lifespan, as in FastAPI(lifespan=app.lifespan)")
        return self._service

    async def metrics(self) -> str:
        """The text of `/metrics`, for a route of the host's own. No guard applies."""
        return await self._started.metrics()

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """For the host's `lifespan=`. A host that has a lifespan of its own puts `async with app:` inside that."""
        async with self:
            yield

    async def __aenter__(self) -> Self:
        """Open the store, and begin to resume interrupted runs. It never suspends, so two calls cannot overlap."""
        from .web import Web

        if self._loop is not None:
            raise Refused("the app is running already, on another loop or in another lifespan")
        async with AsyncExitStack() as stack:
            system = self._make_system if isinstance(self._make_system, System) else self._make_system()
            await stack.enter_async_context(system)
            stack.callback(system.close, self._grace)
            service = self._make_service(system)
            for topology in service.topologies.values():
                system.check(topology)
            self._web = Web(service, self._guard, self._max_body_bytes, self._a2a_routes(service))
            self._service, self._loop = service, asyncio.get_running_loop()
            self._drain_on_signals(stack, self._loop)
            contextvars.Context().run(service.start_meter)
            contextvars.Context().run(service.host, self._max_resuming)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self.drain()
        finally:
            self._loop = None
            await self._stack.aclose()

    def drain(self) -> Future[None]:
        """Take no more requests, let calls in flight finish, leave the runs resumable, and end the streams."""
        return self.system.close(self._grace)

    async def __call__(self, scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            from starlette.routing import Router

            await Router(lifespan=self.lifespan)(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            if self._service is None or self._loop not in (None, asyncio.get_running_loop()):
                await self.__aenter__()  # The host has not passed its lifespan on.
            await self._web(scope, receive, partial(self._send, send))

    def _send(self, send: Any, message: MutableMapping[str, Any]) -> Any:
        if message.get("status") == 429:
            self._started.throttled += 1
        return send(message)

    def _a2a_routes(self, service: Service) -> list[Any]:
        if not (self._a2a and service.startable):
            return []
        try:
            with extra("a2a", "serving A2A"):
                from ..a2a.server.routes import a2a_routes
        except Refused as error:
            if self._needs_a2a:
                raise
            logger.warning("A2A is not served: %s", error)
            return []
        return a2a_routes(service)

    def _drain_on_signals(self, stack: AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
        """Draining at the end of the lifespan is too late: a server waits for open streams, which only a drain ends."""
        if threading.current_thread() is not threading.main_thread():
            return

        def stop(number: int) -> None:
            # Only a second SIGINT ends the grace. A worker gets SIGTERM twice: for its group, then from its parent.
            self.system.close(0 if self.system.closed and number == signal.SIGINT else self._grace)

        def chain(number: int, previous: Callable[..., object]) -> None:
            def handle(*arguments: object) -> None:
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(stop, number)
                previous(*arguments)

            signal.signal(number, handle)
            stack.callback(lambda: signal.getsignal(number) is handle and signal.signal(number, previous))

        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                chain(number, handler)


def _origin(given: object) -> str:
    """Require the form in which a browser sends an origin. Any other would never match."""
    if not isinstance(given, str) or not re.fullmatch(r"null|[\w+.-]+://[^\s/*?#@]+", given):
        raise Refused(f"an origin is a scheme and a host with no path, such as https://app.example, not {given!r:.80}")
    return given.lower()


def _by_name(topologies: Sequence[Topology]) -> dict[str, Topology]:
    if not topologies or not all(isinstance(each, Topology) for each in topologies):
        raise Refused("an app needs one or more topologies, such as tellask.load gives")
    served: dict[str, Topology] = {}
    for topology in topologies:
        if served.setdefault(topology.name, topology) is not topology:
            raise Refused(f"two topologies have the name {topology.name!r}; sessions know theirs by it")
    return served
