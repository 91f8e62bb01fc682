"""What one request may do. The HTTP routes and A2A both go through this, so they share the host's rules."""

import asyncio
import hashlib
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Literal, Self, TypeAlias

from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ...actors.errors import SessionBusy, StoreError, SystemClosed, UnknownSession
from ...actors.kernel.future import Future
from ...actors.log.addresses import Address, tenant_prefix
from ...actors.log.events import Event
from ...actors.log.result import Ack, Result
from ...actors.ports.store import SessionInfo, Status
from ...actors.session.phases.runs import CUT_OFF
from ...actors.session.reading import POLL_SECONDS
from ...topology.topology import Topology
from ..arguments import identifier, run_id
from ..chat_arguments import checked_chat
from ..entity import EntityInfo, EntityRef
from ..hosting import call_host
from ..reading import read_page
from ..run import Run
from ..subscription import Subscription
from .ids import id_of
from .problems import Problem, bad_request
from .service import Service
from .verdicts import admits

EntityAction: TypeAlias = Literal["tell", "ask", "resend", "discard", "unschedule", "read", "delete"]
Action: TypeAlias = Literal["start", "send", "approve", "edit", "deny", "pause", "resume", "cancel"] | EntityAction

RESUME_SECONDS = 10.0
"""How long a request that waits for a run gives the servers to resume it, once its process has ended."""
_LARGEST_READ = 10_000
"""Reads double up to this many sessions, since each costs a store that has no index all of its sessions."""


class Caller:
    """Methods take the client's name for a session. Results and runs carry the stored one, with a tenant's prefix."""

    def __init__(self, service: Service, request: Request, tenant: str | None) -> None:
        self.service = service
        self._system = service.system
        self._request = request
        self.tenant = tenant
        self.prefix = tenant_prefix(tenant)
        self.user_name: str | None = None
        """What `authorize` called the caller when it last allowed something."""

    @classmethod
    async def of(cls, service: Service, request: Request) -> Self:
        if service.tenant_of is None:
            return cls(service, request, None)
        tenant = await call_host(service.tenant_of, request)
        if not admits("tenant", tenant, service.guard_mistakes):
            raise Problem(401, "the request does not say whose it is")
        return cls(service, request, str(tenant))

    def name_of(self, holder: Run | Result | EntityRef | EntityInfo | str) -> str:
        """The client's name for a stored session."""
        return (holder if isinstance(holder, str) else holder.session).removeprefix(self.prefix)

    @property
    def has_host_rules(self) -> bool:
        return self.tenant is not None or self.service.authorize is not None

    def explain(self, error: Exception) -> Problem:
        """The error as the client should see it, without the tenant's prefix on the names of sessions."""
        problem = Problem.of(error)
        message = problem.message.replace(f"'{self.prefix}", "'")
        return Problem(problem.status, message, problem.headers, type=problem.type, branch=problem.branch)

    def topology(self, name: str | None) -> Topology:
        served = self.service.topologies
        if name is None and len(served) == 1:
            return next(iter(served.values()))
        if name is None or name not in served:
            wrong = "say which topology to run" if name is None else f"no topology {name!r:.80} is served"
            raise Problem(400 if name is None else 404, f"{wrong}; there are {', '.join(served)}")
        return served[name]

    async def start(self, name: str | None, input: object, session: str | None, key: str | None, **given: Any) -> Run:
        """Gives the run once it is in the log. A repeated idempotency `key` gives the run that it first made.

        `given` is any of `state`, `history`, `instruction` and `tools`, as `System.start` takes them.
        """
        topology, service = self.topology(name), self.service
        _check_id(key, "an idempotency key")
        with bad_request():
            checked_chat(topology, given.get("history"), given.get("instruction"), given.get("tools", ()))
        if session is None:
            same = f"{topology.name}\0{key}".encode()
            session = uuid.uuid4().hex if key is None else hashlib.blake2b(same, digest_size=16).hexdigest()
            if self._system._secrets.are_in(self.prefix + session):  # A pattern may match hex digits.
                session = id_of(session.encode())
        if Address.of(self.prefix + session):
            raise Problem(409, f"the session {session!r:.80} is an entity's, which takes only messages; tell or ask it")
        if "/" in session or session in (".", ".."):
            raise Problem(400, f"a served session's id is part of a URL, so it cannot be {session!r:.80}")
        stored = await self.allow("start", session)
        if (info := await self._system.info(stored)) and not self.is_served(info):
            raise Problem(409, f"the session {session!r} belongs to a topology that is not served here")
        if service.is_full and info and key is not None:
            with suppress(UnknownSession):  # A repeated key starts no run, so it succeeds even on a full server.
                await (first := self._system.attach(topology, stored, run=run_id(key))).accepted()
                return first
        service.require_room()
        deps = await service.deps(self.tenant, session)
        service.require_room()
        return await service.start(topology, input, stored, deps, key, **given)

    async def info(self, session: str, action: Action = "read") -> SessionInfo:
        """Raises unless the action is allowed, and the session exists and is served."""
        info = await self._system.info(await self.allow(action, session))
        if info is None or not self.is_served(info):
            raise Problem(404, f"there is no session {session!r}")
        return info

    async def sessions(self, status: Status | None, prefix: str, offset: int, limit: int) -> list[SessionInfo]:
        """A page of those that this caller may read."""
        found = list[SessionInfo]()
        async with aclosing(self.listed(status, prefix, None, offset + limit)) as listed:
            async for info in listed:
                found.append(info)
                if len(found) == offset + limit:
                    break
        return found[offset:]

    async def listed(
        self, status: Status | None, prefix: str, after: SessionInfo | None, expected: int
    ) -> AsyncGenerator[SessionInfo, None]:
        """All that this caller may read, under the caller's names. `after` has the stored name."""
        served, size = list(self.service.topologies), min(expected, _LARGEST_READ)
        while True:
            page = await self._system.sessions(status, self.prefix + prefix, topologies=served, after=after, limit=size)
            for info in page:
                if self.is_served(info) and await self.may_list(name := self.name_of(info.session)):
                    yield replace(info, session=name)
            if len(page) < size:
                return
            after, size = page[-1], min(2 * size, _LARGEST_READ)

    async def topologies(self) -> list[Topology]:
        """Those that this caller may read. A topology is no session, so `authorize` gets a name in place of one."""
        if self._system.closed:
            raise SystemClosed
        return [each for each in self.service.topologies.values() if await self.may_list(f"@topology:{each.name}")]

    async def status(self, session: str, run: str | None = None, *, wait: bool = False) -> Result:
        info = await self.info(session)
        result = await self._system.status(info.session, run)
        if wait and result.status in ("running", "interrupted"):
            return await self.stop_of(self._attach(info, result.run))
        return result

    async def stop_of(self, run: Run) -> Result:
        """A run that another process has left interrupted has not stopped, if it is resumed soon."""
        result = await run.result()
        with suppress(StoreError, SystemClosed, TimeoutError):
            while result.status == "interrupted" and result.error in (None, CUT_OFF) and self.service.resumes:
                async with asyncio.timeout(RESUME_SECONDS):
                    while (info := await self._system.info(run.session)) and info.events == result.seq:
                        await asyncio.sleep(POLL_SECONDS)
                result = await run.result()
        return result

    async def events(self, session: str, after: int, limit: int) -> list[Event]:
        """A page, which has fewer than `limit` events if they are large. Only the end of the log gives none."""
        return await read_page(self._system, (await self.info(session)).session, after, limit)

    async def subscribe(
        self, session: str, after: int, *, tokens: bool, reasoning: bool = False
    ) -> tuple[SessionInfo, Subscription]:
        """Also gives the session's info as it was just before the subscription began."""
        info = await self.info(session)
        return info, self._system.subscribe(info.session, after, tokens=tokens, reasoning=reasoning)

    async def subscribe_ahead(self, session: str, *, tokens: bool) -> tuple[SessionInfo | None, Subscription]:
        """From the start of a session that need not exist yet. If not, ask for its `info` once it has events."""
        info = await self._system.info(stored := await self.allow("read", session))
        if info and not self.is_served(info):
            raise Problem(404, f"there is no session {session!r}")
        return info, self._system.subscribe(stored, tokens=tokens, reasoning=tokens)

    async def send(
        self, session: str, data: object, to: str | None, run: str | None = None, key: str | None = None
    ) -> Ack:
        _check_id(key, "an idempotency key")
        return await self._wake(session, "send", run, lambda handle: handle.send(data, to, request_id=key))

    async def approve(
        self, session: str, id: str, by: str | None, run: str | None = None, args: Mapping[str, object] | None = None
    ) -> Ack:
        """An edit can make the call do anything that its tool can, so it needs the action `edit` as well."""
        _check_id(id, "an approval's id")
        if args is not None:
            await self.allow("edit", session)
        return await self._wake(
            session, "approve", run, lambda handle: handle.approve(id, self.user_name or by, args=args)
        )

    async def answer(self, session: str, id: str, result: object, run: str | None = None, by: str | None = None) -> Ack:
        """Give the result of a call to a client's tool."""
        _check_id(id, "a call's id")
        return await self._wake(session, "send", run, lambda handle: handle.answer(id, result, self.user_name or by))

    async def deny(self, session: str, id: str, reason: str | None, by: str | None, run: str | None = None) -> Ack:
        _check_id(id, "an approval's id")
        return await self._wake(session, "deny", run, lambda handle: handle.deny(id, reason, self.user_name or by))

    async def pause(self, session: str, run: str | None = None) -> Run:
        handle = self._attach(await self.info(session, "pause"), run)
        await handle.pause()
        return handle

    async def cancel(self, session: str, run: str | None = None) -> Result:
        """Gives the run's final result, which is not `cancelled` if the run had finished first."""
        handle = self._attach(await self.info(session, "cancel"), run)
        await handle.cancel()
        return await handle.result()

    async def resume(self, session: str, only: str | None = None, *, retry_failed: bool) -> Run:
        """`only` is the id of the run that is meant."""
        info, deps, is_new = await self._admit(session, "resume")
        if only is not None and only != (await self._system.status(info.session)).run:
            raise Problem(409, f"the run {only!r} is not the session's last, so it cannot be resumed")
        run = self._system.resume(self.topology(info.topology), info.session, deps=deps, retry_failed=retry_failed)
        if is_new:
            self.service.track(info.session, run._halt())
        try:
            await run.accepted()
        except SessionBusy:  # It is live in another process.
            return self._attach(info)
        return run

    async def delete(self, session: str) -> None:
        await self._system.delete((await self.info(session, "delete")).session)

    def _attach(self, info: SessionInfo, run: str | None = None, deps: object = None) -> Run:
        return self._system.attach(self.topology(info.topology), info.session, run=run, deps=deps)

    async def _wake(self, session: str, action: Action, run: str | None, command: Callable[[Run], Future[Ack]]) -> Ack:
        info, deps, is_new = await self._admit(session, action)
        handle = self._attach(info, run, deps)
        ack = command(handle)
        if is_new:
            self.service.track(info.session, handle._halt())
        return await ack

    async def _admit(self, session: str, action: Action) -> tuple[SessionInfo, object, bool]:
        """A session's info and deps, and whether waking it adds a live run, in which case there must be room."""
        info = await self.info(session, action)
        if Address.of(info.session):  # It gets its deps from its host, and does not count as a live run.
            return info, None, False
        deps = await self.service.deps(self.tenant, session)
        if is_new := not (info.status == "running" and info.session in self.service.live):
            self.service.require_room()
        return info, deps, is_new

    async def allow(self, action: Action, session: str) -> str:
        """Raises unless the host allows the action. Returns the session's name in the store."""
        if not (Address.of(stored := self.prefix + session) and session.isprintable()):  # An entity's may be longer.
            _check_id(session, "a session id")
            _check_id(stored, "a session id")
        if not await self._is_allowed(action, session):
            raise Problem(403, f"you may not {action} here")
        return stored

    async def _is_allowed(self, action: Action, session: str) -> bool:
        if (authorize := self.service.authorize) is None:
            return True
        answer = await call_host(authorize, self._request, action, session)
        if is_allowed := admits("authorize", answer, self.service.guard_mistakes):
            self.user_name = answer if isinstance(answer, str) else None
        return is_allowed

    async def may_list(self, session: str) -> bool:
        try:
            return await self._is_allowed("read", session)
        except HTTPException as refusal:
            if refusal.status_code not in (403, 404):
                raise
            return False

    def is_served(self, info: SessionInfo) -> bool:
        if address := Address.of(info.session):  # Without tenants there is no prefix to keep a caller from theirs.
            return address.tenant == self.tenant and address.topology in self.service.topologies
        return info.topology is None or info.topology in self.service.topologies


def _check_id(value: str | None, what: str) -> None:
    if value is not None:
        with bad_request():
            identifier(value, what)
