"""The System: what a program holds in order to run topologies."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, Self, get_args

from ..actors.agents.activation import RunConfig
from ..actors.agents.hooks import checked_hooks
from ..actors.errors import Refused, SystemClosed
from ..actors.kernel.actor import ask_from_outside, tell
from ..actors.kernel.collector import raise_threshold
from ..actors.kernel.dispatcher import Kernel, Scheduler
from ..actors.kernel.future import Future, answered, copy_of, mapped
from ..actors.log.addresses import Address, entity_prefix
from ..actors.log.events import AnyEvent, Event
from ..actors.log.result import Ack, Result
from ..actors.message import Frozen
from ..actors.ports.listing import SessionQuery
from ..actors.ports.model import Message
from ..actors.ports.store import MailboxStore, SessionInfo, Status, Store
from ..actors.services.listing_calls import ListPage
from ..actors.services.mailbox_calls import ListMailboxes
from ..actors.services.senders import SendMessage
from ..actors.services.store import GetInfo
from ..actors.services.system import AwaitIdle, GetEvents, ReadConversation, Shutdown, SystemActor
from ..actors.session.inputs import masked_command
from ..actors.session.messages import (
    Attach,
    Cancel,
    Command,
    CopyFrom,
    Delete,
    GetStatus,
    Publish,
    Resume,
    Start,
)
from ..topology.entity_keys import entity_key
from ..topology.topology import Topology
from ..topology.values import encode
from ..topology.wording import suggest
from .arguments import checked_topology, count, own_session_id, run_id, seconds, session_id, tenant_name, text
from .chat_arguments import GivenMessage, GivenTool, checked_chat
from .cluster.options import Cluster
from .cluster.placer import Placer, checked_cluster
from .entity import EntityInfo, EntityRef
from .hosting import Hosting, call_host, is_function
from .resources import ModelChoice, Resources, checked_models
from .reuse import start_reusing
from .reuse.models import checked_source
from .run import Run, new_handle
from .secrets import GivenSecrets, checked_secrets, mask_python_log
from .stores import open_store
from .subscription import Subscription, new_request
from .tracing.host import HostTracer
from .virtual_clock import VirtualClock

DEFAULT_STORE = ".tellask/sessions.db"


def default_store() -> str:
    return os.environ.get("TELLASK_STORE") or DEFAULT_STORE


class System:
    """Runs topologies, and keeps their sessions in one store.

    Under `async with` its actors live on the caller's loop, and otherwise on a thread of its own. Every method is
    safe from any thread and returns at once. A wrong argument or a closed system raises there and then; all else comes
    through a future.

    Args:
        store: `"memory"`, the path of a SQLite file, a `postgresql://` URL, or a `Store`, which stays the caller's
            to close. The default is `$TELLASK_STORE`, or else `.tellask/sessions.db`.
        models: Models that replace those of the same names in every topology.
        threads: How many plain functions may run at a time.
        hooks: Objects with any of `before_model`, `after_model`, `before_tool` and `after_tool`, which watch, change
            or refuse each call.
        trace_content: Whether OpenTelemetry spans hold prompts, replies, tools' arguments and results, and errors'
            messages. The default follows `$OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT`, or else is no.
        cluster: The Ray cluster on which agents with `placement: ray` run, or its address. Without one they run here.
        cache_seconds: How long a waiting run stays in memory, so that waking it here replays nothing.
        secrets: Strings and compiled patterns that are masked in all that is stored, traced or streamed. The code of
            a run gets the masked values too, so credentials belong in `deps`.
        gc_threshold: Raises the first threshold of Python's cyclic collector to this, for the whole process, until the
            system closes. 100,000 makes very wide runs much faster.
        clock: A `tellask.testing.VirtualClock`, in place of the real time.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        models: Mapping[str, ModelChoice] | None = None,
        *,
        hooks: Sequence[object] = (),
        threads: int = 64,
        trace_content: bool | None = None,
        cluster: Cluster | str | None = None,
        cache_seconds: float = 300,
        secrets: GivenSecrets = (),
        gc_threshold: int | None = None,
        clock: VirtualClock | None = None,
        _scheduler: Scheduler | None = None,
    ) -> None:
        self._hooks = checked_hooks(hooks)
        threshold = None if gc_threshold is None else min(count(gc_threshold, "gc_threshold", 1), 2**31 - 1)
        self._cache_seconds = seconds(cache_seconds, "cache_seconds")
        self._secrets, self._given_secrets = checked_secrets(secrets), tuple(secrets)
        self._tracer = HostTracer(trace_content, self._secrets)
        if not isinstance(clock, VirtualClock | None):
            raise Refused(f"the clock must be a tellask.testing.VirtualClock, not {clock!r:.80}")
        manual = clock._clock if clock else None
        self._kernel = Kernel(_scheduler or Scheduler(), count(threads, "threads", 1), SystemClosed, manual)
        choices, cluster = checked_models(models), checked_cluster(cluster)
        where = default_store() if store is None else store
        if not isinstance(where, str | os.PathLike | Store):
            raise Refused(f"the store must be 'memory', a path, a URL or a Store, not {where!r:.80}")
        opened = open_store(where) if isinstance(where, str | os.PathLike) else where
        self._closing = False
        self._root = SystemActor.start(self._kernel, opened, opened is not where, self._secrets)
        self._resources = Resources(self._kernel, self._root, choices)
        self._placer = Placer(self._kernel, self._root, cluster, threads)
        self._hosting = Hosting(self._ask, self._bind, self._placer, isinstance(opened, MailboxStore))
        if self._secrets:
            self._kernel.ended.on_done(mask_python_log(self._secrets))
        if threshold:
            self._kernel.ended.on_done(raise_threshold(threshold))
        if clock:
            clock._systems.append(self.idle)

    def __enter__(self) -> Self:
        self._kernel.run_on_thread()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close().get()

    async def __aenter__(self) -> Self:
        self._kernel.run_here()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def start(
        self,
        topology: Topology,
        input: object = None,
        *,
        session: str | None = None,
        state: Mapping[str, object] | None = None,
        deps: object = None,
        models: Mapping[str, ModelChoice] | None = None,
        request_id: str | None = None,
        tenant: str | None = None,
        reuse: str | None = None,
        history: Sequence[GivenMessage] | None = None,
        instruction: str | None = None,
        tools: Sequence[GivenTool] = (),
    ) -> Run:
        """Begin a run, in a new session unless one is named. A session's runs take turns.

        `state` replaces those keys of the session's state. A repeated `request_id` gives the run that it first made.
        The run reaches only the entities of its `tenant`. A model request that the session `reuse` has had is answered
        from its log.

        The last three are for the llm agents that talk with the user. `history` replaces what those remember. For this
        run, `instruction` is added to theirs, and they may call `tools`, which the caller runs and `Run.answer`s.
        """
        run = self._new_id() if request_id is None else run_id(request_id)
        session, tenant = run if session is None else self._new_session(session), tenant_name(tenant)
        if not isinstance(state, Mapping | None) or not all(
            text(key, "a state key") is not None for key in state or ()
        ):
            raise Refused(f"the state must be a mapping from text keys to values, not {state!r:.80}")
        for key in state or ():
            self._secrets.check_identifier(key, "a state key")
        given = {key: encode(value, f"the state key {key!r}") for key, value in (state or {}).items()}
        handle = new_handle(self._config(topology, deps, models))
        data = topology.readers.encode_input(topology.root, input, "the input")
        if not topology.root:
            raise Refused(
                f"the topology {topology.name!r} has only entities, so it has no root to start; tell or ask one"
            )
        source, chat = checked_source(reuse, handle.config), checked_chat(topology, history, instruction, tools)
        command = Start(session, handle, run, data, MappingProxyType(given), request_id, tenant, source, chat)
        self._secrets.check_identifiers(command)  # A refusal must come before the session hears of the handle.
        self._hosting.deliver(topology)
        return Run(self._ask, self._root, command)

    def resume(
        self,
        topology: Topology,
        session: str,
        *,
        deps: object = None,
        models: Mapping[str, ModelChoice] | None = None,
        retry_failed: bool = False,
        if_interrupted: bool = False,
        reuse: str | Literal[False] | None = None,
    ) -> Run:
        """Go on with the session's last run, or attach to it if it is live. What it has finished is not done again.

        `retry_failed` also reruns the failures that a join had tolerated, and all the steps after them. With
        `if_interrupted`, a run in any other status stays as it is. The two are refused together.

        A run goes on reusing the session that it did, unless `reuse` is another session, or False for none.
        """
        if retry_failed and if_interrupted:
            raise Refused("`retry_failed` reopens a run that `if_interrupted` would leave alone; give one or the other")
        handle = new_handle(self._config(topology, deps, models))
        source = "" if reuse is False else checked_source(reuse, handle.config)
        self._hosting.deliver(topology)
        return Run(self._ask, self._root, Resume(session_id(session), handle, retry_failed, if_interrupted, source))

    def attach(
        self,
        topology: Topology,
        session: str,
        *,
        run: str | None = None,
        deps: object = None,
        models: Mapping[str, ModelChoice] | None = None,
    ) -> Run:
        """A handle on the session's last run, or on the run with that id. Unlike `resume`, it changes nothing.

        The topology, `deps` and `models` are for when a message or a decision wakes the run.
        """
        handle = new_handle(self._config(topology, deps, models))
        return Run(self._ask, self._root, Attach(session_id(session), handle, text(run, "a run's id")))

    def entity(
        self, topology: Topology, name: str, key: str | int, *, tenant: str | None = None, deliver: bool = True
    ) -> EntityRef:
        """A handle on one entity. With `deliver`, this system runs all of the topology's entities from now on."""
        ref = self._entity(topology, name, key, tenant)
        if deliver:
            self._hosting.deliver(topology)
        return ref

    def entities(
        self,
        topology: Topology | str | None = None,
        name: str | None = None,
        *,
        tenant: str | None = None,
        after: str = "",
        limit: int = 1000,
    ) -> Future[list[EntityInfo]]:
        """A page of a tenant's entities in the order of their sessions' ids, from the one after that id on."""
        if topology is None and name is not None:
            raise Refused("an entity's name needs its topology")
        within = topology.name if isinstance(topology, Topology) else text(topology, "the topology")
        prefix = entity_prefix(tenant_name(tenant), within, text(name, "the name"))
        page = self._ask(ListMailboxes(prefix, text(after, "after") or "", count(limit, "limit")))
        return mapped(page, lambda found: [EntityInfo.of(each) for each in found.get()])

    def host(
        self,
        topology: Topology,
        *,
        deps: object = None,
        models: Mapping[str, ModelChoice] | None = None,
        max_resuming: int = 100,
    ) -> Future[None]:
        """Run the topology's entities with these `deps` and `models`, and take up its interrupted and sleeping runs.

        If `deps` is a function, `deps(tenant, session)` makes them, each time that a run starts or goes on. At most
        `max_resuming` interrupted runs are resumed at a time. The future answers once the schedules are stored.
        """
        make_deps = partial(call_host, deps) if is_function(deps) else None  # type: ignore[arg-type]
        return self._hosting.host(topology, None if make_deps else deps, models, make_deps, max_resuming=max_resuming)

    def idle(self) -> Future[None]:
        """Answers when nothing is due or at work in this system. Runs that wait or sleep do not count."""
        return self._ask(AwaitIdle())

    def check(
        self, topology: Topology, models: Mapping[str, ModelChoice] | None = None, *, deps: object = None
    ) -> None:
        """Raise what `start` would for this topology, such as a missing model or key."""
        self._config(topology, deps, models)

    def status(self, session: str, run: str | None = None) -> Future[Result]:
        """The session's last run as it stands now, or the run with that id."""
        return self._ask(GetStatus(session_id(session), text(run, "a run's id")))

    def conversation(self, session: str, agent: str | None = None) -> Future[list[Message]]:
        """What an llm agent remembers from the session's finished runs. Name it if several remember anything."""
        return self._ask(ReadConversation(session_id(session), text(agent, "the agent")))

    def info(self, session: str) -> Future[SessionInfo | None]:
        """What `sessions` says of one session, or None if there is no such session. This reads no events."""
        return self._ask(GetInfo(session_id(session)))

    def sessions(
        self,
        status: Status | None = None,
        prefix: str = "",
        *,
        topologies: Sequence[str] | None = None,
        after: SessionInfo | None = None,
        limit: int | None = None,
    ) -> Future[list[SessionInfo]]:
        """The store's sessions, most recently updated first. For the next page, give the last one as `after`.

        With `topologies`, it leaves out the sessions whose last run was of a topology with another name.
        """
        if status is not None and status not in get_args(Status):
            raise Refused(f"there is no status {status!r}; there are {', '.join(get_args(Status))}")
        if not isinstance(after, SessionInfo | None):
            raise Refused(f"`after` must be the last SessionInfo of the page before, not {after!r:.80}")
        if isinstance(topologies, str):
            raise Refused(f"`topologies` must be a list of names, such as [{topologies!r}]")
        query = SessionQuery(
            prefix=text(prefix, "the prefix") or "",
            status=status,
            topologies=None
            if topologies is None
            else tuple(text(each, "a topology's name") or "" for each in topologies),
            after=(after.updated, after.session) if after else None,
            limit=None if limit is None else min(count(limit, "limit"), sys.maxsize),
        )
        return mapped(self._ask(ListPage(query)), lambda page: list(page.get()))

    def cancel(self, session: str) -> Future[None]:
        """Cancel the session's last run, unless it has finished. This needs no topology."""
        return self._ask(Cancel(session_id(session), None))

    def fork(self, session: str, at: int | None = None, *, into: str | None = None) -> Future[str]:
        """Copy a session's events, up to and including the seq `at`, into a new session. Gives the new one's id."""
        at = None if at is None else count(at, "at", 1)
        return self._ask(CopyFrom(self._new_id() if into is None else self._new_session(into), session_id(session), at))

    def delete(self, session: str, *, idle_since: float | None = None) -> Future[bool]:
        """Remove a session that has no live run, and say whether there was one to remove.

        With `idle_since`, a time in seconds since the epoch, it stays if it has a later event or an unfinished run.
        """
        return self._ask(Delete(session_id(session), None if idle_since is None else float(idle_since)))

    def events(self, session: str, after: int = 0, limit: int | None = None) -> Future[list[Event]]:
        """The committed events whose seq is above `after`."""
        limit = None if limit is None else count(limit, "limit")
        return self._ask(GetEvents(session_id(session), count(after, "after"), limit))

    def publish(self, session: str, data: object) -> Future[Ack]:
        """Append an `emitted` event from outside. The future answers once it is committed."""
        self._secrets.check_identifier(session, "a session id")
        return self._ask(Publish(session_id(session), encode(data, "the published data")))

    def subscribe(
        self,
        session: str,
        after: int = 0,
        callback: Callable[[AnyEvent], object] | None = None,
        *,
        tokens: bool = False,
        reasoning: bool = False,
    ) -> Subscription:
        """Follow a session from a seq on, also when another process writes it.

        A plain callback runs on a thread of its own and an async one on the system's loop, one event at a time.
        With `tokens`, it also gives the text that is streamed in this process, and with `reasoning` the reasoning.
        """
        if callback is not None and not callable(callback):
            raise Refused(f"the callback must be a function of an event, not {callback!r:.80}")
        request = new_request(session_id(session), after, tokens, reasoning, has_callback=callback is not None)
        subscription = Subscription(self._root, request, self._ask(request))
        if callback is not None:
            subscription._feed(callback, self._kernel)
        return subscription

    def close(self, grace: float = 0) -> Future[None]:
        """Stop, leaving live runs `interrupted` and resumable. Effects in flight get `grace` seconds to finish.

        It may be called again, from anywhere, also with a shorter grace. Other calls now fail with `SystemClosed`.
        """
        seconds(grace, "grace")
        self._closing = True
        if self._kernel.closed:
            return answered(None)
        self._kernel.run_on_thread()
        tell(self._root, Shutdown(grace))
        return copy_of(self._kernel.ended)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called. A system that a forked process has inherited is closed there."""
        return self._closing or self._kernel.closed

    def _ask(self, message: Frozen) -> Future[Any]:
        if self.closed:
            raise SystemClosed
        if self._secrets and isinstance(message, Command | SendMessage):
            # Here, since it may reach the store as mail or in a mailbox.
            message = masked_command(message, self._secrets)
        self._kernel.run_on_thread()
        return ask_from_outside(self._root, message)

    def _config(self, topology: Topology, deps: object, models: Mapping[str, ModelChoice] | None) -> RunConfig:
        return self._placer.arrange(self._bind(topology, deps, models))

    def _bind(
        self, topology: Topology, deps: object, models: Mapping[str, ModelChoice] | None, only: list[str] | None = None
    ) -> RunConfig:
        self._hosting.require_mailboxes(checked_topology(topology))
        return RunConfig(
            topology,
            self._resources.bind(topology, checked_models(models), only),
            deps,
            self._secrets.context(),
            self._hooks,
            remotes=self._resources.remotes(topology),
            clients=self._resources.clients,
            tracer=self._tracer,
            cache_seconds=self._cache_seconds,
            hosted=topology.name in self._hosting.hosted,
            tenant_of=self._hosting.tenant_of,
            start_reusing=start_reusing,
            secrets=self._secrets,
        )

    def _entity(self, topology: Topology, name: str, key: str | int, tenant: str | None) -> EntityRef:
        """A handle that does not make this system deliver."""
        if name not in checked_topology(topology).entities:
            hint = suggest(str(name), topology.entities, "entities")
            raise Refused(f"the topology {topology.name!r} has no entity {name!r:.80}{hint}")
        try:
            address = Address(tenant_name(tenant), topology.name, name, entity_key(key))
        except ValueError as error:
            raise Refused(str(error)) from None
        return EntityRef(self._ask, self._kernel, topology, self._secrets.checked(address), self._secrets)

    def _new_session(self, session: str) -> str:
        self._secrets.check_identifier(session, "a session id")
        return own_session_id(session)

    def _new_id(self) -> str:
        return f"{self._kernel.random.getrandbits(64):016x}"
