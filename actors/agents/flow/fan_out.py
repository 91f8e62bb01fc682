"""Agents that run their children side by side, and the policies by which they join: parallel and map."""

import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ....topology import specs
from ....topology.values import NULL, Json, array, record
from ...errors import AgentError, ReplayError
from ...log.effect_names import effect_name
from ...log.events import Discarded, Event, FannedOut, Joined
from ...log.failure import Failed, Failure
from ...log.folds.branch import Outcome
from ...session.messages import Append
from ..activation import Activation
from .composite import Composite
from .items import listed, settled, too_many
from .streaming.map import StreamingMap

S = TypeVar("S", specs.Parallel, specs.Map)


class FanOut(Composite[S]):
    async def run_all(
        self,
        inputs: Sequence[Json],
        name: Callable[[int], tuple[str, str]],
        *,
        limit: int,
        max_failures: int | None = None,
        digest: int = 0,
        collect: bool = True,
    ) -> dict[int, Json]:
        """The results that the join gives, by index, in declared order. `name` gives an index's agent and label."""
        join = self.spec.join
        count: int = len(inputs)
        needed = 1 if join == "first" else join if isinstance(join, int) else None
        if needed is not None and needed > count:
            raise AgentError(f"`join: {join}` needs {needed} to succeed, but it has only {count} to run")
        if join == "all":
            max_failures = max_failures or 0
        same_items = await self._begin(count, digest, tolerant=max_failures != 0, collect=collect)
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
            outcomes[index := indexes[position]] = outcome if collect else replace(outcome, output=NULL)
            if error := outcome.error:
                failures += 1
                if max_failures == 0 or index in winners:
                    raise Failed(error)
                if max_failures is not None and failures > max_failures:
                    raise too_many(self.path, f"{failures} items failed, and max_failures is {max_failures}", error)
                if needed is not None and count - failures < needed:
                    raise too_many(self.path, f"{failures} of {count} failed, and {needed} must succeed", error)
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
        if join == "settled" and collect:
            return {index: settled(inputs[index], outcomes[index].output, outcomes[index].error) for index in counted}
        return {index: outcomes[index].output for index in counted}

    async def _begin(self, count: int, digest: int, *, tolerant: bool, collect: bool) -> bool:
        """Log the fan-out, or check it against the log. False if the recorded children were for other items."""
        fan = FannedOut(
            run=self.run.id, branch=self.path, ordinal=0, count=count, digest=digest, tolerant=tolerant, collect=collect
        )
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
        if spec.streams:
            counts = await StreamingMap(self).run()
            return counts if spec.collect else NULL
        whole, items = listed(self)
        self.reserve_answers(spec.agent, items)
        results = await self.run_all(
            items,
            lambda index: (spec.agent, f"{spec.agent}[{index}]"),
            limit=spec.max_concurrency,
            max_failures=spec.max_failures,
            digest=zlib.crc32(bytes(whole)) or 1,
            collect=spec.collect,
        )
        if not spec.collect:
            return NULL
        return next(iter(results.values())) if spec.join == "first" else array(results.values())
