"""The context that a function agent or a tool is given. It numbers their effects, and replays the recorded ones.

It belongs to the one task or thread that runs the user's function, which is why it needs no lock.
"""

import asyncio
import contextvars
import hashlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ....topology import specs
from ....topology.functions.signatures import skipped_safeguards
from ....topology.values import decode, encode
from ...errors import Cancelled, ContextError, ReplayError
from ...kernel.actor import ask
from ...kernel.future import Future, answered
from ...log.events import (
    AgentCalled,
    Emitted,
    Event,
    MessageAwaited,
    MessageReceived,
    MessageSent,
    StateSet,
    StepStarted,
    effect_name,
)
from ...log.result import Ack
from ...log.state import Workspace, Write
from ...session.messages import Append, BranchHistory
from ..agent import AgentActor
from .calls import Calls
from .pending import EffectFuture, Waiter
from .steps import name_of

if TYPE_CHECKING:
    from .execution import Execution

T = TypeVar("T")

MAX_OUTSTANDING = 1000

_running_step: contextvars.ContextVar[tuple[str, int] | None] = contextvars.ContextVar("tellask_step", default=None)


class Context:
    """Each effect returns a future: `await` it in an async function, or `.get()` it in a plain one."""

    __slots__ = (
        *("__weakref__", "_agent", "_backlog", "_caller", "_calls", "_fault", "_last", "_ordinal", "_history", "_path"),
        *("_recorded", "_run", "_execution", "_state", "_task", "_thread"),
    )

    def __init__(
        self,
        execution: "Execution",
        state: Workspace,
        history: BranchHistory,
        agent: str,
        caller: AgentActor[specs.Function] | None,
    ) -> None:
        self._execution = execution
        self._run = execution.actor.run
        self._path = execution.actor.path
        self._state = state
        self._agent = agent
        self._caller = caller
        self._calls: Calls | None = None
        self._history = history
        self._recorded = history.effects
        self._ordinal = 0
        self._last: Future[Ack] | None = None
        self._backlog: deque[Future[Ack]] | None = None
        """The appends before the last that were outstanding when another was made."""
        self._thread = 0
        self._task: asyncio.Task[Any] | None = None
        self._fault: Exception | None = None
        """An error that fails the agent even if its code catches it."""

    def __repr__(self) -> str:
        return f"<tellask.Context {self._path}>"

    @property
    def state(self) -> Mapping[str, Any]:
        """The state at this branch's fork, plus its own writes. Each read gives a copy; write with `set`."""
        if self._calls and not self._execution.closed:
            self._merge_calls()
        return MappingProxyType(self._state)

    @property
    def task(self) -> Any:
        """The run's input."""
        return decode(self._run.task)

    @property
    def session(self) -> str:
        return self._run.session_id

    @property
    def run(self) -> str:
        return self._run.id

    @property
    def branch(self) -> str:
        return self._path

    @property
    def deps(self) -> Any:
        """The object that the caller gave to `start` or `resume`. It is never stored."""
        return self._run.config.deps

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt. Inside a step it is that step's, and elsewhere that of the next effect."""
        step = _running_step.get()
        ordinal = step[1] if step and step[0] == self._identity() else self._ordinal
        return hashlib.blake2b(f"{self._identity()}\0{ordinal}".encode(), digest_size=16).hexdigest()

    def emit(self, data: object) -> Future[Ack]:
        """Append an `emitted` event. The future answers once it is committed."""
        value = encode(data, "the data of ctx.emit")
        self._check()
        return self._append(Emitted(run=self._run.id, branch=self._path, data_json=value, ordinal=self._ordinal))

    def set(self, key: str, value: object) -> Future[Ack]:
        """Write to the state, or contribute to a key that has a reducer. This branch sees it at once."""
        if not isinstance(key, str):
            raise ContextError(f"a state key is text, not {key!r}")
        encode(key, "the key of ctx.set")
        data = encode(value, f"the value of ctx.set({key!r})")
        self._check()
        write = Write(key, data, self._path)
        self._state.apply((write,))
        if self._calls:
            self._calls.wrote(write, self._ordinal)
        event = StateSet(run=self._run.id, branch=self._path, ordinal=self._ordinal, key=key, value_json=data)
        return self._append(event)

    def tell(self, agent: str, data: object) -> Future[Ack]:
        """Put a message in another agent's queue. The future answers once it is committed."""
        value = encode(data, "the data of ctx.tell")
        self._check()
        self._require_edge("tell", agent, self._as_agent("tell").spec.tells)
        event = MessageSent(
            run=self._run.id, branch=self._path, ordinal=self._ordinal, to=agent, sender=self._agent, data_json=value
        )
        return self._append(event)

    def receive(self, timeout: float | None = None) -> Future[MessageReceived]:
        """Take the next message for this agent, which has `.sender` and `.data`, or fail with `TimeoutError`."""
        if timeout is not None and not timeout >= 0:
            raise ContextError(f"the timeout of ctx.receive is a number of seconds, not {timeout!r}")
        self._check()
        self._as_agent("receive")
        event = MessageAwaited(run=self._run.id, branch=self._path, ordinal=self._ordinal)
        return self._execution.receive(event, self._claim(event), timeout)

    def call(self, agent: str, input: object = None) -> Future[Any]:
        """Run an agent that `calls` names, on the state as it is now. Its failure raises `CallError`.

        Calls' writes merge, in call order, once the function has the results of all that are outstanding.
        """
        value = encode(input, "the input of ctx.call")
        self._check()
        caller = self._as_agent("call")
        self._require_edge("call", agent, caller.spec.calls)
        event = AgentCalled(run=self._run.id, branch=self._path, ordinal=self._ordinal, agent=agent, input_json=value)
        recorded = self._claim(event)
        # A child that has begun keeps its input, unless it failed and mended code gives it another.
        if isinstance(recorded, AgentCalled) and (
            recorded.input_json == value or event.ordinal not in self._history.failed_calls
        ):
            event = recorded
        calls = self._calls = self._calls or Calls(caller.me.exchanges)
        child = caller.child(
            agent, event.child, event.ordinal, event.input_json, exchanges=calls.exchanges, round=None, concurrent=True
        )
        return calls.add(self._execution.call(None if event is recorded else event, child))

    @overload
    def step(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Future[T]: ...
    @overload
    def step(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]: ...
    def step(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run a plain or async function and record how it ended, so that resuming does not run it again."""
        if not callable(fn):
            raise ContextError(f"ctx.step takes a function and its arguments, as in ctx.step(fetch, url), not {fn!r}")
        if reason := skipped_safeguards(fn):
            raise ContextError(f"ctx.step cannot run this function: {reason}")
        self._check()
        event = StepStarted(run=self._run.id, branch=self._path, ordinal=self._ordinal, name=name_of(fn))
        recorded = self._claim(event)
        context = contextvars.copy_context()
        context.run(_running_step.set, (self._identity(), event.ordinal))
        return self._execution.step(event, recorded, fn, partial(fn, *args, **kwargs), context)

    def _identity(self) -> str:
        return f"{self._run.session_id}\0{self._run.id}\0{self._path}"

    def _as_agent(self, operation: str) -> AgentActor[specs.Function]:
        if self._caller is None:
            raise ContextError(f"a tool cannot use ctx.{operation}; only a function agent can")
        return self._caller

    def _require_edge(self, verb: str, agent: str, edges: Sequence[str]) -> None:
        if agent not in edges:
            raise ContextError(
                f"{self._agent} may not {verb} {agent!r}: its `{verb}s` names {', '.join(edges) or 'nobody'}"
            )

    def _awaits_call(self, pending: EffectFuture[Any], waiter: Waiter) -> None:
        if self._calls and threading.get_ident() == self._thread:
            self._calls.awaited(pending, waiter, self._task)

    def _took_call(self, pending: EffectFuture[Any], waiter: Waiter) -> None:
        if self._calls:
            self._awaits_call(pending, waiter)
            self._calls.took(pending, by_owner=waiter in (self._task, self._thread))
            self._merge_calls()

    def _merge_calls(self, *, returning: bool = False) -> None:
        """Only the function's own thread may change its state. What another has read merges at the next effect."""
        if self._calls and (returning or threading.get_ident() == self._thread):
            try:
                self._calls.merge(self._state, self._ordinal, returning=returning)
            except Exception as error:
                self._fault = self._fault or error

    def _adopt(self, task: "asyncio.Task[Any] | None") -> None:
        """From now on the context belongs to this thread, and on it to this task, if there is one."""
        self._thread = threading.get_ident() if task is None else self._execution.actor.kernel.thread
        self._task = task

    def _check(self) -> None:
        if self._execution.closed:
            raise Cancelled(f"{self._path} has ended or was cancelled, so its context takes no more calls")
        task = self._task
        if threading.get_ident() != self._thread or (
            task is not None and asyncio.current_task(task.get_loop()) is not task
        ):
            raise ContextError(
                "only the task or thread that runs the agent or tool may start an effect, so that the order is the "
                "same on replay. Call ctx there and gather the futures, as in gather(ctx.step(a), ctx.step(b)); put "
                "a chain of work inside one step, or make it an agent of its own"
            )
        if self._calls is not None:
            self._merge_calls()
        if self._fault is not None:
            raise self._fault
        if (backlog := self._backlog) is not None:
            while backlog and backlog[0].done:
                backlog.popleft()
            if len(backlog) + 1 >= MAX_OUTSTANDING:
                raise ContextError(
                    f"more than {MAX_OUTSTANDING:,} appends would be outstanding; wait for one now and then"
                )

    def _claim(self, event: Event) -> Event | None:
        """Take the next ordinal, and give what the log holds there."""
        ordinal = self._ordinal
        self._ordinal += 1
        recorded = self._recorded[ordinal] if ordinal < len(self._recorded) else None
        if recorded is None or effect_name(recorded) == effect_name(event):
            return recorded
        self._depart(ordinal, effect_name(event))
        return None

    def _depart(self, ordinal: int, instead: str) -> None:
        """Leave the record. Only a new attempt may, because its code may have been mended."""
        recorded = self._recorded[ordinal]
        if recorded is not None and ordinal >= self._history.inherited:
            self._fault = ReplayError(
                f"{self._path} departs from the log at ordinal {ordinal}: the log has {effect_name(recorded)}, but "
                f"the code now does {instead}. Keep what can vary inside ctx.step; resuming again goes on from here"
            )
            raise self._fault
        self._recorded = ()

    def _append(self, event: Event) -> Future[Ack]:
        if not self._recorded:
            self._ordinal += 1
        elif (recorded := self._claim(event)) is not None and _writes_alike(recorded, event):
            return answered(Ack(recorded.seq))
        execution = self._execution
        future = ask(self._run.session, Append(event)) if execution.on_loop else execution.append_from_thread(event)
        last, self._last = self._last, future
        if last is not None and not last.done:
            self._backlog = self._backlog or deque()
            self._backlog.append(last)
        return future

    async def _settle(self) -> tuple[int, tuple[tuple[int, int], ...]]:
        """The function has returned: wait for its appends, and give the number of its effects and its merges."""
        if self._calls:
            self._merge_calls(returning=True)
        if self._fault:
            raise self._fault
        if len(self._recorded) > max(self._ordinal, self._history.inherited):
            self._depart(max(self._ordinal, self._history.inherited), "nothing more")
        if (last := self._last) is not None and (last.error is not None or not last.done):
            await last
        return self._ordinal, tuple(self._calls.merged) if self._calls else ()


def _writes_alike(recorded: Event, event: Event) -> bool:
    """What the code writes now is what its siblings and successors will see, so the log has to agree."""
    return not isinstance(event, StateSet) or getattr(recorded, "value_json", None) == event.value_json
