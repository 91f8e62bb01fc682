"""The ways into `Running`: a new run, a replay of a stopped one, and the wake-up of one from the cache."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

from msgspec.structs import asdict

from ....topology.values import Json
from ....topology.views import SharedJson
from ...agents.activation import Activation, ReuseSource, RunConfig, RunContext
from ...agents.chat_options import ChatOptions
from ...kernel.future import Future
from ...log.conversation import Exchanges
from ...log.events import Event, RunResumed, RunStarted
from ...log.folds.run import RunRecord
from ...log.mail import EntityMessage
from ...log.result import Result
from ...log.state import Snapshot, changes_between, first_state
from .. import sleeping
from ..cached_run import CachedRun
from ..live_run import LiveRun
from ..messages import Chat
from ..remotes import cancel_abandoned_task
from . import runs
from .phase import Session
from .running import Running


def start_run(
    session: Session,
    config: RunConfig,
    id: str,
    input: Json,
    state: Mapping[str, Json] = MappingProxyType({}),
    request_id: str | None = None,
    tenant: str | None = None,
    message: EntityMessage | None = None,
    reuse: str | None = None,
    chat: Chat | None = None,
) -> None:
    journal, topology = session.journal, config.topology
    kept, entity = journal.replayed.next_state(), topology.entities.get(message.entity) if message else None
    journal.append(
        RunStarted(
            run=id,
            branch="",
            topology=topology.name,
            input_json=input,
            changes=changes_between(kept, first_state(kept, topology.state, state)),
            local=tuple(key for key, spec in topology.state.items() if spec.scope == "run"),
            request_id=request_id,
            ordered=True,
            tenant=tenant,
            message=message,
            keep=entity.keep_seconds if entity else None,
            reuse=reuse,
            **(asdict(chat) if chat else {}),
        )
    )
    _start_root(session, config)


def resume_run(
    session: Session, run: RunRecord, config: RunConfig, *, retry_failed: bool = False, reuse: str | None = None
) -> None:
    """Go on with a run that has no actors, by replay."""
    journal = session.journal
    run.require_fit(config.topology)
    runs.log_interruption(journal, run)
    # The fold is about to discard what came after each failure, so no branch may be left open.
    for event in run.cancellations(run.branches.root) if retry_failed else ():
        cancel_abandoned_task(journal, run, config, journal.append(event))
    list(sleeping.expire(journal, run, journal.now()))
    _log_resumption(session, run, retry_failed=retry_failed, reuse=reuse)
    _start_root(session, config)


def wake_run(session: Session, cached: CachedRun, ended_waits: list[Event]) -> None:
    """Go on with a run from the cache. If none of its agents was in one of those waits, it is still idle."""
    live = cached.live
    ended_waits += sleeping.expire(session.journal, live.run, session.journal.now())
    _log_resumption(session, live.run, retry_failed=False)
    running = Running(session, live)
    live.notify(ended_waits)
    running.receive(cached.idle)


def _log_resumption(session: Session, run: RunRecord, *, retry_failed: bool, reuse: str | None = None) -> None:
    had_slept = run.slept is not None
    sleeping.end_sleep(session.journal, run)
    session.journal.append(RunResumed(run=run.id, branch="", retry_failed=retry_failed, ordered=True, reuse=reuse))
    if had_slept:
        session.tell_of_waking()


def _start_root(session: Session, config: RunConfig) -> None:
    """Start the root agent of the session's last run."""
    actor, journal, services = session.actor, session.journal, session.services
    history, run = journal.replayed, runs.last_run(journal)
    name, task, context = run.root_in(config.topology), SharedJson(run.started.input_json), config.context.copy()
    me, spawn, message = actor.actor_ref, services.spawn, run.started.message
    trace = context.run(config.tracer.start, config.topology.name, session.id, run.id) if config.tracer else None
    chat = ChatOptions.of(run.started, config.topology)
    number, limiter = history.runs, services.limiter
    shared = RunContext(
        config, session.id, run.id, number, task, me, limiter, spawn, trace, message, chat, takes_unlogged=True
    )
    activation = Activation(name, name, 0, task.json, Snapshot.of(history.last_state()), Exchanges(history.exchanges))
    if run.reuse and config.start_reusing:
        spawn = partial(config.start_reusing, ReuseSource(run.reuse, services.store, run.started.seq))
    root = context.run(spawn, actor.kernel, me, shared, activation)
    session.delay_commit()  # For the root's `agent_started`.
    live = LiveRun(actor, journal, run, config, root, services.mailboxes)
    Running(session, live)
    if trace is not None:
        # As the first caller, the trace hears only what is committed, and ends before any other caller hears.
        stop: Future[Result] = Future()
        stop.on_done(lambda: trace.end(stop.error or stop.get()))
        live.callers.append(stop)
