"""What every kind of agent shares: attempts, timeouts, `result`, `save_as`, and its entries in the log."""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from ...topology import templates
from ...topology.errors import TemplateError
from ...topology.specs import Agent
from ...topology.values import NULL, Json, encode, require_size
from ...topology.views import SharedJson, ordinary
from ..errors import ReplayError
from ..kernel.actor import Ref, tell
from ..kernel.dispatcher import Kernel
from ..log.events import AgentFinished, AgentStarted
from ..log.failure import Failed, Failure
from ..log.folds.branch import BranchHistory, Outcome
from ..log.state import Workspace, Write
from ..ports.reuse import Reserve, ReserveItems
from ..ports.tracing import Trace
from ..session.messages import BranchLost, FinishBranch, StartBranch
from .activation import Activation, RunContext
from .branch import BranchActor, is_teardown, outcome_of
from .lineage import Siblings
from .variables import variables_for

S = TypeVar("S", bound=Agent)

_NO_OUTPUT = SharedJson(NULL)


class Restart(Exception):
    """The attempt has to replay again, from the history as it is now. That is no failure."""


class AgentActor(BranchActor, Generic[S]):
    """A kind of agent implements `attempt`, and ends it by calling `finish`.

    Only a leaf logs its output. Any other kind is replayed through its children even when it has completed, so that
    an output is not stored once for each level of nesting.
    """

    spec: S
    state: Workspace
    history: BranchHistory
    last_round: int | None = None
    """A loop's own round, which its `until` and `result` see."""
    ran: list[str] | None = None
    """The paths of the children that this attempt has run. Those of earlier attempts may differ, and then go stale."""
    _input: SharedJson | None = None
    _siblings: Siblings | None = None

    def __init__(self, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> None:
        super().__init__(kernel, parent, run, me.branch)
        self.me = me
        self.spec = run.config.topology.agents[me.agent]  # type: ignore[assignment]
        self.history = self.state = None  # type: ignore[assignment]

    @property
    def input(self) -> SharedJson:
        """Its input, which is decoded once for all its templates and expressions."""
        if self._input is None:
            self._input = self.run.task if self.me.input is self.run.task.json else SharedJson(self.me.input)
        return self._input

    def attempt(self) -> Awaitable[Outcome]:
        raise NotImplementedError

    async def work(self) -> Outcome:
        me, again = self.me, False
        while True:
            try:
                history: BranchHistory = await self.ask_session(StartBranch(self._started(), again))
            except ReplayError as error:
                return Outcome(error=Failure.of(error, me.branch))
            if history.status == "open" or (history.status == "completed" and not self.spec._traits.leaf):
                self.history = history
                if self._siblings:
                    self._siblings = None
                self.state = Workspace(me.state, self.run.config.topology.state)
                try:
                    if me.depth > (limit := self.run.config.topology.limits.max_depth):
                        raise Failed(Failure("TooDeep", f"it is nested deeper than max_depth: {limit}", me.branch))
                    if self.run.trace is not None and history.status == "open":
                        return await self._attempt_in_span(self.run.trace)
                    return await (self.attempt() if self.spec.timeout is None else self._attempt_in_time())
                except Restart:
                    await self.stop_children()
                    tell(self.run.session, BranchLost(self.path))
                    continue
                except BaseException as error:
                    history = await self._fail(error)
            if not (again := await self._retry(history)):
                return outcome_of(history)

    async def _retry(self, history: BranchHistory) -> bool:
        """If the agent gets another attempt, wait for its backoff."""
        failure, retry = outcome_of(history).error, self.spec.retry
        if failure is None or retry is None or history.final or not self._may_retry(failure, history.failures):
            return False
        seconds = min(retry.backoff * 2 ** min(history.failures - 1, 64), retry.max_backoff)
        await asyncio.sleep(seconds * (1 - retry.jitter * self.kernel.random.random()))
        await self.acquire_slot()
        return True

    def _may_retry(self, failure: Failure, failures: int) -> bool:
        """Decide whether the agent gets another attempt under its `retry`, after this many have failed."""
        if self.spec.retry is None or failures >= self.spec.retry.attempts:
            return False
        if failure.type == ReplayError.__name__:
            return False  # A new attempt may depart from the log, so a retry would hide the departure.
        # Otherwise the attempts of each agent in a chain of handoffs would multiply.
        return not (self.me.handoff and failure.branch.startswith(f"{self.path}/"))

    def _started(self) -> AgentStarted:
        me = self.me
        return AgentStarted(
            run=self.run.id,
            branch=me.branch,
            agent=me.agent,
            type=self.spec.kind,
            index=me.index,
            attempt=1,
            call=me.call,
            after=me.after,
        )

    def final(self, output: Json) -> Json:
        """Apply the spec's `result` expression, if it has one."""
        source = self.spec.result
        output = output if source is None else self.evaluate("result", source, SharedJson(output))
        return output if self.spec.save_as is None else self.secrets.mask(output)

    def finish(
        self, output: Json, effects: int, *, unless_messages: bool = False, merged: tuple[tuple[int, int], ...] = ()
    ) -> Awaitable[BranchHistory | None]:
        """Log that the attempt has completed with this `final` output. See `FinishBranch` for `unless_messages`."""
        end = self.completion(output, effects, unless_messages, merged)
        return self.ask_session(end) if self.clock is None else self._finish_in_time(end, self.clock)

    def completion(
        self, output: Json, effects: int, unless_messages: bool = False, merged: tuple[tuple[int, int], ...] = ()
    ) -> FinishBranch:
        spec = self.spec
        if spec.save_as is not None:
            require_size(len(output), "its output")
            # Try the write on a copy, so that a value which the reducer refuses fails this agent and not its parent.
            trial = Workspace(self.state.fork(), self.run.config.topology.state)
            trial.apply([Write(spec.save_as, output, self.path)])
        event = AgentFinished(
            run=self.run.id,
            branch=self.path,
            agent=self.me.agent,
            status="completed",
            output_json=output if spec._traits.leaf or spec.save_as else NULL,
            saved_as=spec.save_as,
            effects=effects,
            merged=merged,
            unseen=self.unread,
        )
        return FinishBranch(event, unless_messages, tuple(self.ran) if self.ran else None)

    async def _finish_in_time(self, end: FinishBranch, clock: asyncio.Timeout) -> BranchHistory | None:
        if clock.expired():  # The user's code swallowed the cancellation.
            raise asyncio.CancelledError
        # Stop the timeout while the end is committed, or the attempt could be logged as completed and as failed.
        deadline = clock.when()
        clock.reschedule(None)
        history: BranchHistory | None = await self.ask_session(end)
        if history is None:
            clock.reschedule(deadline)
        return history

    def child(self, agent: str, path: str, index: int, input: Json, **differences: Any) -> Activation:
        """The activation of a child, with this agent's current state. `differences` replace any of its fields."""
        me = self.me
        state = differences.pop("state", None) or self.state.fork()
        child = Activation(agent, path, index, input, state, me.exchanges, me.round, me.concurrent, me.depth + 1)
        return replace(child, lineage=me.lineage, **differences)

    def spawn(self, child: Activation, run: RunContext | None = None) -> Ref:
        """Children that run side by side get lineages of their own. Only a model's answers are recorded with one."""
        traits, run = self.spec._traits, run or self.run
        if run.config.bindings and not (traits.sequential or traits.converses):
            self._siblings = self._siblings or Siblings(self.me.lineage)
            child = replace(child, lineage=self._siblings.next(child.agent, b"" if traits.positional else child.input))
            if run.answers:
                tell(run.answers, Reserve(child.lineage))
        return super().spawn(child, run)

    def reserve_answers(self, agent: str, items: Sequence[Json]) -> None:
        """Keep the recorded answers of these items for them, also while they wait for their turn to start."""
        if self.run.answers:
            tell(self.run.answers, ReserveItems(self.me.lineage, agent, tuple(items)))

    def evaluate(
        self, key: str, source: templates.Source, output: SharedJson = _NO_OUTPUT, input: SharedJson | None = None
    ) -> Json:
        with self._variables(key, source, input or self.input, output, self.state, expression=True) as variables:
            return encode(ordinary(templates.evaluate(source, variables)), f"the value of `{key}`")

    def holds(
        self, key: str, source: templates.Source, output: SharedJson = _NO_OUTPUT, state: Workspace | None = None
    ) -> bool:
        state = self.state if state is None else state
        with self._variables(key, source, self.input, output, state, expression=True) as variables:
            return bool(templates.evaluate(source, variables))

    def render(self, key: str, source: templates.Source, input: SharedJson) -> str:
        with self._variables(key, source, input, _NO_OUTPUT, self.state, expression=False) as variables:
            return templates.render(source, variables)

    @contextmanager
    def _variables(
        self,
        key: str,
        source: templates.Source,
        input: SharedJson,
        output: SharedJson,
        state: Workspace,
        *,
        expression: bool,
    ) -> Iterator[dict[str, Any]]:
        variables = variables_for(source, state, expression=expression, input=input, task=self.run.task, output=output)
        if round := self.last_round or self.me.round:
            variables["round"] = round
        try:
            yield variables
        except TemplateError as error:
            raise TemplateError(f"in `{key}`: {error}") from None

    async def _attempt_in_span(self, trace: Trace) -> Outcome:
        span = self.span = trace.agent(self.me.agent, self.spec, self.path, self.history.failures + 1)
        try:
            with span:
                outcome = await (self.attempt() if self.spec.timeout is None else self._attempt_in_time())
            span.record(outcome.error)
            return outcome
        except BaseException as error:
            if not (self.stopping or is_teardown(error) or isinstance(error, Restart)):
                span.record(Failure.of(error, self.path))
            raise
        finally:
            span.end()

    async def _attempt_in_time(self) -> Outcome:
        deadline = self.history.notes.deadline
        self.clock = clock = asyncio.timeout(self.spec.timeout if deadline is None else deadline - self.kernel.now())
        try:
            async with clock:
                return await self.attempt()
        except (Exception, asyncio.CancelledError):
            if not clock.expired() or self.stopping:
                raise
            failure = Failure("TimeoutError", f"it took longer than its timeout of {self.spec.timeout:g} s", self.path)
            raise Failed(failure) from None

    async def _fail(self, error: BaseException) -> BranchHistory:
        if self.stopping or is_teardown(error):
            raise error
        failed = error if isinstance(error, Failed) else Failed(Failure.of(error, self.path))
        await self.stop_children()
        event = AgentFinished(
            run=self.run.id,
            branch=self.path,
            agent=self.me.agent,
            status="failed",
            error=failed.failure,
            uncaught=failed.uncaught,
            unseen=failed.unseen,
            effects=failed.effects,
            departed=failed.departed,
            ambiguous=failed.ambiguous,
            input_json=self.me.input if self.path.endswith("]") else NULL,
        )
        retrying = self._may_retry(failed.failure, self.history.failures + 1)
        history: BranchHistory = await self.ask_session(FinishBranch(event, retrying=retrying))
        return history
