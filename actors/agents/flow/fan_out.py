"""Agents that run their children side by side, and the policies by which they join: parallel and map."""

import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from ....topology import specs, templates
from ....topology.values import NULL, Json, array, encode, record
from ...errors import AgentError, ReplayError
from ...log.branch import Outcome
from ...log.cells import split_array
from ...log.events import Discarded, Event, FannedOut, Joined, effect_name
from ...log.failure import Failed, Failure
from ...session.messages import Append
from ..activation import Activation
from .composite import Composite

S = TypeVar("S", specs.Parallel, specs.Map)

_COMPLETED, _FAILED = encode("completed"), encode("failed")


class FanOut(Composite[S]):
    async def run_all(
        self,
        inputs: Sequence[Json],
        name: Callable[[int], tuple[str, str]],
        *,
        limit: int,
        max_failures: int | None = None,
        digest: int = 0,
    ) -> dict[int, Json]:
        """The results that the join gives, by index, in declared order. `name` gives an index's agent and label."""
        join = self.spec.join
        count: int = len(inputs)
        needed = 1 if join == "first" else join if isinstance(join, int) else None
        if needed is not None and needed > count:
            raise AgentError(f"`join: {join}` needs {needed} to succeed, but it has only {count} to run")
        if join == "all":
            max_failures = max_failures or 0
        same_items = await self._begin(count, digest, tolerant=max_failures != 0)
        decided = next((e for e in self.history.effects if isinstance(e, Joined) and same_items), None)
        # Children that succeeded before a wait or a crash still win, even if others finish while they replay.
        winners: set[int] = set(self.history.succeeded[:needed] if needed and same_items else ())
        if decided:
            winners = set(decided.winners)
        replaying = len(winners)
        indexes: Sequence[int] = sorted(winners)
        if replaying != needed and not decided:
            indexes = (
                [*indexes, *(index for index in range(count) if index not in winners)] if winners else range(count)
            )
        outcomes: dict[int, Outcome] = {}
        failures = 0

        def on_end(position: int, outcome: Outcome) -> bool:
            nonlocal failures, replaying
            outcomes[index := indexes[position]] = outcome
            if error := outcome.error:
                failures += 1
                if max_failures == 0 or index in winners:
                    raise Failed(error)
                if max_failures is not None and failures > max_failures:
                    raise self._too_many(f"{failures} items failed, and max_failures is {max_failures}", error)
                if needed is not None and count - failures < needed:
                    raise self._too_many(f"{failures} of {count} failed, and {needed} must succeed", error)
            elif index in winners:
                replaying -= 1
            elif needed is not None and len(winners) < needed:
                winners.add(index)
            return not decided and len(winners) == needed and not replaying

        me, state = self.me, self.state.fork()
        children = (
            Activation(
                agent, f"{me.branch}/{label}", index, inputs[index], state, me.exchanges, me.round, True, me.depth + 1
            )
            for index in indexes
            for agent, label in (name(index),)
        )
        await self.supervise(map(self.spawn, children), limit, on_end)
        counted = sorted(outcomes if needed is None else winners)
        if needed is not None and not decided:
            # Who won is a matter of timing, so it is logged before it has any effect.
            await self.ask_session(
                Append(Joined(run=self.run.id, branch=self.path, ordinal=1, winners=tuple(sorted(winners))))
            )
            await self.stop_children()
        self.join([outcomes[index] for index in counted if not outcomes[index].error])
        if join == "settled":
            return {index: _settled(inputs[index], outcomes[index]) for index in counted}
        return {index: outcomes[index].output for index in counted}

    async def _begin(self, count: int, digest: int, *, tolerant: bool) -> bool:
        """Log the fan-out, or check it against the log. False if the recorded children were for other items."""
        fan = FannedOut(run=self.run.id, branch=self.path, ordinal=0, count=count, digest=digest, tolerant=tolerant)
        recorded = self.history.effects[0] if self.history.effects else None
        if recorded is None or effect_name(recorded) != effect_name(fan):
            # A parallel's children are checked by name when the run resumes.
            if recorded and digest:
                await self._start_over(recorded)
            await self.ask_session(Append(fan))
            return not digest
        return True

    async def _start_over(self, recorded: Event) -> None:
        """The map has other items than the log. Items that have finished may run again only after an error said so."""
        history, announced = self.history, self.history.notes.announced
        if not history.inherited or (history.worked_at and not (announced and announced.covers(0, history.worked_at))):
            error = ReplayError(
                f"at ordinal 0 the log has {effect_name(recorded)}, but `over` now gives other items. Resuming again "
                f"starts the map over, with new idempotency keys: its {len(history.succeeded):,} finished items, and "
                "the finished steps of the others, will run again if they are still among its items"
            )
            failed = Failed(Failure.of(error, self.path))
            failed.departed = 0
            raise failed
        await self.ask_session(Append(Discarded(run=self.run.id, branch=self.path, ordinals=(0,))))

    def _too_many(self, why: str, last: Failure) -> Failed:
        return Failed(Failure("TooManyFailures", f"{why}; the last was {last}", self.path, last.traceback))


class ParallelActor(FanOut[specs.Parallel]):
    async def compose(self) -> Json:
        names = self.spec.branches
        results = await self.run_all([self.me.input] * len(names), lambda n: (names[n], names[n]), limit=len(names))
        if self.spec.join == "first":
            return next(iter(results.values()))
        return record({names[index]: result for index, result in results.items()})


class MapActor(FanOut[specs.Map]):
    async def compose(self) -> Json:
        spec = self.spec
        whole = self.me.input if spec.over == "input" else self.evaluate("over", spec.over)
        try:
            items = split_array(whole)
        except msgspec.ValidationError:
            shown = bytes(whole)[:60].decode(errors="ignore")
            raise AgentError(f"a map needs a list, but `over: {templates.describe(spec.over)}` gave {shown}") from None
        self.reserve_answers(spec.agent, items)
        results = await self.run_all(
            items,
            lambda index: (spec.agent, f"{spec.agent}[{index}]"),
            limit=spec.max_concurrency,
            max_failures=spec.max_failures,
            digest=zlib.crc32(bytes(whole)) or 1,
        )
        if not spec.collect:
            return NULL
        return next(iter(results.values())) if spec.join == "first" else array(results.values())


def _settled(input: Json, outcome: Outcome) -> Json:
    status, error = (_FAILED, encode(outcome.error.cause)) if outcome.error else (_COMPLETED, NULL)
    return record({"status": status, "input": input, "output": outcome.output, "error": error})
