"""A waiting or sleeping run whose actors and fold are kept, so that waking it replays nothing.

The log says so and the lease is released, exactly as if the actors had stopped. So evicting the run is always
safe, and whatever is in doubt evicts it: the next wake-up then replays.
"""

from contextvars import Context
from typing import Any

from msgspec.structs import replace

from ..agents.activation import HAS_OWN_TIMER, HOLDS_THREAD, BoundModel, Idle, RunConfig
from ..kernel.actor import Terminated
from ..kernel.future import Future
from ..log.folds.history import History
from ..message import Frozen
from .live_run import LiveRun
from .messages import Cancel, Command, Decide, Delete, Pause, Resume, Send

RUN_BYTES, BRANCH_BYTES, THREAD_BYTES = 32 << 10, 8 << 10, 512 << 10
"""Estimates. That of a thread is high, since a process may run out of threads before it runs out of memory."""


class CachedRun:
    def __init__(self, live: LiveRun, history: History, idle: Idle) -> None:
        self.live = live
        self.history = history
        self.idle = idle
        self.stopped: Future[None] = Future()
        """Answered when the run has been evicted, and its root has terminated."""

    @property
    def is_evicted(self) -> bool:
        return self.live.stopping

    def size(self) -> int:
        """Roughly how many bytes it takes."""
        branches, threads = len(self.live.run.branches), self.idle.waits.count(HOLDS_THREAD)
        return RUN_BYTES + self.history.size + branches * BRANCH_BYTES + threads * THREAD_BYTES

    def evict(self) -> None:
        self.live.stop("waiting")

    def receive(self, message: Frozen, reply: Future[Any]) -> None:
        """An agent has moved by itself, as on an event of its own. A run with no actors would not have."""
        self.evict()
        if isinstance(message, Terminated):
            self.live.clean_up()
            self.stopped.resolve()
        else:
            self.live.hold(reply)

    def survives(self, command: Command) -> bool:
        """Whether the actors are still of use after this command."""
        match command:
            case Send(handle=handle) | Decide(handle=handle):
                return handle is None or self.fits(handle.config)
            case Resume(if_interrupted=True) | Pause():
                return self.live.run.status == "waiting"
        return not isinstance(command, Resume | Cancel | Delete)

    def fits(self, config: RunConfig) -> bool:
        return _is_same(self.live.config, config)


def is_worth_caching(live: LiveRun, seq: int, idle: Idle) -> bool:
    """A timer of the code's own would run on in the cache, where a replay starts it again."""
    is_large = seq - live.run.started.seq >= live.config.cache_from
    return is_large and _can_cache(live.config) and HAS_OWN_TIMER not in idle.waits


def _can_cache(config: RunConfig) -> bool:
    """Workers hold actors that we do not count, and a trace ends the spans of all agents when its run stops."""
    return bool(config.cache_seconds) and config.spawn is None and not (config.tracer and config.tracer.is_enabled())


def _is_same(old: RunConfig, new: RunConfig) -> bool:
    """A user's objects are compared by identity: two that are equal may still be changed apart."""
    return _can_cache(new) and (
        old is new
        or (
            old.topology is new.topology
            and old.deps is new.deps
            and _identities(old.context) == _identities(new.context)
            and _models(old) == _models(new)
        )
    )


def _identities(context: Context) -> dict[object, int]:
    return {variable: id(value) for variable, value in context.items()}


def _models(config: RunConfig) -> list[BoundModel]:
    return [replace(each, model=id(each.model)) for binding in config.bindings.values() for each in binding.models]
