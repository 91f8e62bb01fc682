"""`ctx`, the public face of an `Execution`. It checks its arguments, and turns each call into an event."""

import contextvars
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar, overload

from msgspec import UNSET, UnsetType

from ....topology import specs, timing
from ....topology.functions.signatures import skipped_safeguards
from ....topology.values import NULL, encode
from ....topology.views import SharedJson
from ...errors import ContextError
from ...kernel.future import Future
from ...log.events import (
    AgentCalled,
    Emitted,
    EntityAsked,
    EntityTold,
    MessageAwaited,
    MessageReceived,
    MessageSent,
    Patched,
    StateSet,
    StepStarted,
    TimerStarted,
    Unscheduled,
)
from ...log.mail import derived_id
from ...log.result import Ack
from ...log.state import StateView, Workspace
from ...message import Deps
from ..agent import AgentActor
from ..base_context import BaseContext
from ..entity_keys import key_for
from .execution import Execution
from .futures import EffectFuture
from .outputs import answer_of, message_of
from .steps import StepCode, name_of
from .tracker import Waited

T = TypeVar("T")
P = ParamSpec("P")

_NO_INPUT = SharedJson(NULL)
_running_step: contextvars.ContextVar[tuple[str, int] | None] = contextvars.ContextVar("tellask_step", default=None)


class Context(BaseContext[Deps]):
    """Each effect returns a future: `await` it in an async function, or `.get()` it in a plain one.

    `Context[Deps]` gives `deps` a type.
    """

    __slots__ = ("__weakref__", "_agent", "_caller", "_execution", "_input")

    def __init__(
        self,
        execution: Execution,
        agent: str,
        caller: AgentActor[specs.Function] | None = None,
        input: SharedJson = _NO_INPUT,
    ) -> None:
        """A tool's context has no `caller`, and has its agent's `input`."""
        self._input = input
        self._execution = execution
        self._run = execution.actor.run
        self._path = execution.actor.path
        self._agent = agent
        self._caller = caller

    def __repr__(self) -> str:
        return f"<tellask.Context {self._path}>"

    @property
    def state(self) -> Mapping[str, Any]:
        """The state at this branch's fork, plus its own writes. Each read gives a copy; write with `set`."""
        return MappingProxyType(self._workspace())

    @property
    def state_view(self) -> Mapping[str, Any]:
        """`state`, with read-only values in place of copies. A read costs the same, however large the value is."""
        return StateView(self._workspace())

    @property
    def task_view(self) -> Any:
        """`task`, read-only and not copied. It is decoded once for all the run's agents."""
        return self._run.task.view()

    @property
    def key(self) -> str | None:
        """The key of the entity in which this runs, if it runs in one."""
        return self._run.message.key if self._run.message else None

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt. Inside a step it is that step's, and elsewhere that of the next effect."""
        step = _running_step.get()
        key = self._execution.key_of(step[1] if step and step[0] == self._identity() else None)
        return hashlib.blake2b(f"{self._identity()}\0{key}".encode(), digest_size=16).hexdigest()

    def emit(self, data: object) -> Future[Ack]:
        """Append an `emitted` event. The future answers once it is committed."""
        value = encode(data, "the data of ctx.emit")
        ordinal = self._execution.next_ordinal()
        return self._execution.append(Emitted(run=self._run.id, branch=self._path, data_json=value, ordinal=ordinal))

    def set(self, key: str, value: object) -> Future[Ack]:
        """Write to the state, or contribute to a key that has a reducer. This branch sees it at once."""
        if not isinstance(key, str):
            raise ContextError(f"a state key is text, not {key!r}")
        encode(key, "the key of ctx.set")
        data = encode(value, f"the value of ctx.set({key!r})")
        return self._execution.write(self._masked(StateSet(**self._position(), key=key, value_json=data)))

    def tell(
        self,
        agent: str,
        data: object,
        *,
        key: str | int | UnsetType = UNSET,
        after: float | timedelta | None = None,
        at: datetime | float | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        name: str | None = None,
    ) -> Future[Ack]:
        """Put a message in an entity's mailbox, or in the queue of another agent of this run.

        The future answers once it is committed. An entity's may be for later, or for each tick of a cron line, and
        with a `name` it replaces that entity's pending message of the name.
        """
        value = self._run.config.topology.readers.encode_message(agent, data, "the data of ctx.tell")
        if agent in self._run.config.topology.entities:
            when = _checked(timing.checked, after, at, cron, timezone, name)
            return self._execution.tell_entity(
                self._masked(EntityTold(**self._to("tell", agent, key), data_json=value, **when._asdict()))
            )
        event = MessageSent(**self._position(), to=agent, sender=self._agent, data_json=value)
        self._require_edge("tell", agent, self._as_agent("tell").spec.tells)
        if key is not UNSET or any(each is not None for each in (after, at, cron, timezone, name)):
            raise ContextError(f"{agent!r} is no entity, so a message to it takes no key, time or name")
        return self._execution.append(event)

    def ask(
        self,
        entity: str,
        message: object = None,
        *,
        key: str | int | UnsetType = UNSET,
        timeout: float | timedelta | None = None,
    ) -> EffectFuture[Any]:
        """An entity's answer to a message. Its failure raises `CallError`, and a cycle of asks `Deadlock`.

        A `timeout` raises `TimeoutError`. Neither that nor a cancel withdraws the message.
        """
        value = self._run.config.topology.readers.encode_input(entity, message, "the message of ctx.ask")
        seconds = _checked(timing.seconds, timeout, "the timeout of ctx.ask")
        event = EntityAsked(**self._to("ask", entity, key), data_json=value, sender=self.session, timeout=seconds)
        return self._execution.await_input(self._masked(event), answer_of)

    def unschedule(self, entity: str, name: str, *, key: str | int | UnsetType = UNSET) -> Future[Ack]:
        """Remove the pending message of that name from an entity that `tells` names, if it has one."""
        name = _checked(timing.message_name, name)
        return self._execution.tell_entity(self._masked(Unscheduled(**self._to("tell", entity, key), name=name)))

    def sleep(self, seconds: float | timedelta) -> EffectFuture[None]:
        """Wait until a deadline that is logged, so that no restart moves it. A long wait holds no process."""
        if (span := _checked(timing.seconds, seconds, "the time of ctx.sleep")) is None:
            raise ContextError("ctx.sleep takes a number of seconds or a timedelta, not None")
        return self._execution.await_input(TimerStarted(**self._position(), seconds=span, sleep=True), lambda _: None)

    def receive(self, timeout: float | timedelta | None = None) -> EffectFuture[MessageReceived]:
        """Take the next message for this agent, which has `.sender` and `.data`, or fail with `TimeoutError`."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not seconds >= 0:
            raise ContextError(f"the timeout of ctx.receive is a number of seconds, not {timeout!r}")
        event = MessageAwaited(**self._position(), timeout=seconds and float(min(seconds, timing.MAX_SECONDS)))
        self._as_agent("receive")
        return self._execution.await_input(event, message_of)

    def call(self, agent: str, input: object = None) -> EffectFuture[Any]:
        """Run an agent that `calls` names, on the state as it is now. Its failure raises `CallError`.

        Calls' writes merge, in call order, once the function has the results of all that are outstanding.
        """
        value = self._run.config.topology.readers.encode_input(agent, input, "the input of ctx.call")
        event, caller = AgentCalled(**self._position(), agent=agent, input_json=value), self._as_agent("call")
        self._require_edge("call", agent, caller.spec.calls)
        return self._execution.call(self._masked(event), caller)

    @overload
    def step(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> EffectFuture[T]: ...
    @overload
    def step(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> EffectFuture[T]: ...
    def step(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> EffectFuture[Any]:
        """Run a plain or async function and record how it ended, so that resuming does not run it again."""
        if not callable(fn):
            raise ContextError(f"ctx.step takes a function and its arguments, as in ctx.step(fetch, url), not {fn!r}")
        if reason := skipped_safeguards(fn):
            raise ContextError(f"ctx.step cannot run this function: {reason}")
        event, context = StepStarted(**self._position(), name=name_of(fn)), contextvars.copy_context()
        context.run(_running_step.set, (self._identity(), event.ordinal))
        return self._execution.step(event, StepCode(fn, partial(fn, *args, **kwargs), context))

    def wait(
        self, futures: Iterable[EffectFuture[T]], count: int = 1, timeout: float | timedelta | None = None
    ) -> Future[Waited[T]]:
        """Wait until `count` of these steps, calls and receives are done, or all of them, or for `timeout` seconds.

        Gives two lists: those that are done, in the order in which they finished, and the others, which go on.
        """
        if isinstance(futures, Future) or not isinstance(futures, Iterable):
            raise ContextError(f"ctx.wait takes a list of futures, not {futures!r:.80}")
        self._execution.next_ordinal(starting=False)
        given, tracker = list(futures), self._execution.tracker
        for future in given:
            if not (isinstance(future, EffectFuture) and future.can_cancel and future.watcher is tracker):
                raise ContextError(
                    f"ctx.wait takes the futures of this function's own steps, calls, asks and other waits, with no "
                    f"task around them, not {future!r:.80}"
                )
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ContextError(f"the count of ctx.wait is a whole number from 1, not {count!r}")
        seconds = _checked(timing.seconds, timeout, "the timeout of ctx.wait")
        given = list(dict.fromkeys(given))
        timer = None if seconds is None else TimerStarted(**self._position(), seconds=seconds)
        return self._execution.wait(given, min(count, len(given)), timer)

    def patched(self, name: str) -> bool:
        """Whether this branch takes the new side of a change: false if its record had already gone past this point.

        The answer is the same for the rest of the branch, on every replay.
        """
        if not isinstance(name, str) or not name:
            raise ContextError(f"ctx.patched takes the name of a change, not {name!r:.80}")
        encode(name, "the name of ctx.patched")
        self._execution.next_ordinal(starting=False)
        self._as_agent("patched")
        return self._execution.patched(self._masked(Patched(run=self._run.id, branch=self._path, name=name)))

    def _workspace(self) -> Workspace:
        if tracker := self._execution.tracker:
            tracker.merge_calls()
        return self._execution.state

    def _masked(self, event: T) -> T:
        """For an event that has identifiers, or whose value is used before it is logged."""
        return self._run.config.secrets.checked(event, ContextError)

    def _position(self) -> dict[str, Any]:
        return {"run": self._run.id, "branch": self._path, "ordinal": self._execution.next_ordinal()}

    def _identity(self) -> str:
        """A message that is sent again has a new run, and the same keys."""
        run = self._run
        return f"{run.session_id}\0{run.message.id if run.message else run.id}\0{self._path}"

    def _to(self, verb: str, entity: str, key: object) -> dict[str, Any]:
        """A message's id comes from its place among this branch's to that entity, which other effects do not shift."""
        position, topology, spec = (
            self._position(),
            self._run.config.topology,
            self._run.config.topology.agents[self._agent],
        )
        edges = [self._agent] if isinstance(spec, specs.Entity) else getattr(spec, f"{verb}s", ())
        self._require_edge(verb, entity, [name for name in edges if name in topology.entities])
        input = self._caller.input if self._caller else self._input
        key = key_for(self._run, entity, key, input, self._execution.state)
        id = derived_id(self._identity(), verb, entity, key, self._execution.count_message(f"{verb} {entity}", key))
        return {**position, "entity": entity, "key": key, "id": id}

    def _as_agent(self, operation: str) -> AgentActor[specs.Function]:
        if self._caller is None:
            raise ContextError(f"a tool cannot use ctx.{operation}; only a function agent can")
        return self._caller

    def _require_edge(self, verb: str, agent: str, edges: Sequence[str]) -> None:
        if agent not in edges:
            raise ContextError(
                f"{self._agent} may not {verb} {agent!r}: its `{verb}s` names {', '.join(edges) or 'nobody'}"
            )


def _checked(check: Callable[..., T], *arguments: object) -> T:
    try:
        return check(*arguments)
    except ValueError as error:
        raise ContextError(str(error)) from None
