"""Events that no user code waits between share a commit, and nothing is answered before that commit."""

import asyncio
import json

import pytest
from support import WAIT, Gate, HookedStore, completed, events, finish, holds, topology

import tellask
from tellask import Entity, Function, Topology
from tellask.runtime.stores.memory.store import MemoryStore

START, END = ["run_started", "agent_started"], ["agent_finished", "run_finished"]


class RecordingStore(MemoryStore):
    """Keeps the kinds of events in each batch, and fails the first batch that has those in `fail_at`."""

    def __init__(self, fail_at=None):
        super().__init__()
        self.kinds, self.fail_at = [], fail_at

    def commit(self, batches):
        kinds = [[json.loads(line)["kind"] for line in batch.events] for batch in batches]
        if self.fail_at in kinds:
            self.fail_at = None
            raise tellask.StoreError("the disk is full")
        self.kinds += kinds
        return super().commit(batches)


async def add(ctx, amount):
    await ctx.set("count", count := ctx.state.get("count", 0) + amount)
    return count


COUNTER = Topology(agents={"counter": Entity(agent="add"), "add": Function(run=add)})


async def queue_three(system):
    """They are in the mailbox together before the system begins to deliver."""
    counter = system.entity(COUNTER, "counter", "k", deliver=False)
    await counter.tell(1)
    await counter.tell(1)
    await counter.tell(1)
    return system.entity(COUNTER, "counter", "k")


def test_a_function_takes_a_commit_to_start_one_for_each_awaited_append_and_one_to_end():
    async def work(ctx, input):
        await ctx.emit(1)
        await asyncio.gather(ctx.set("a", 1), ctx.emit(2), ctx.emit(3))
        return "done"

    with tellask.System(store := RecordingStore()) as system:
        assert completed(finish(system, topology(work=work))) == "done"
    assert store.kinds == [START, ["emitted"], ["state_set", "emitted", "emitted"], END]


def test_a_run_has_no_result_until_its_end_is_committed():
    gate = Gate()
    store = HookedStore(before=lambda batches: holds(batches, "agent_finished") and gate.block())
    with tellask.System(store) as system:
        result = system.start(topology(add=add), 1).result()
        gate.reached()
        was_done = result.done
        gate.open()
        assert (was_done, completed(result.get(WAIT))) == (False, 1)


def test_a_run_whose_end_is_lost_is_interrupted_and_ends_on_resuming():
    with tellask.System(RecordingStore(fail_at=END)) as system:
        assert finish(system, adding := topology(add=add), 1, session="s").status == "interrupted"
        assert completed(system.resume(adding, "s").result().get(WAIT)) == 1
        assert len(events(system, "s", "state_set")) == 1


@pytest.mark.parametrize("fail_at", [None, END + START])
def test_the_end_of_an_entitys_run_shares_a_commit_with_the_start_of_its_next(fail_at):
    async def main():
        async with tellask.System(store) as system:
            return await (await queue_three(system)).ask(1)

    store = RecordingStore(fail_at)
    assert asyncio.run(main()) == 4
    assert END + START in store.kinds
    assert store.fail_at is None
    assert store.kinds.count(["state_set"]) == 4
