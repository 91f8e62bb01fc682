"""The projection of real runs, which must agree with what `Result` says of them."""

import asyncio

import pytest
from support import WAIT, Gate, completed, events, finish, forever, survivor, topology
from support.entities import Handler, collect, entities

import tellask
from tellask.actors.log.events import encode_event
from tellask.actors.log.folds.projection import OPEN, Projection
from tellask.actors.log.progress import is_progress
from tellask.testing import ScriptedModel, VirtualClock, call


@tellask.tool(needs_approval=True)
def pay(amount: int) -> str:
    """Pay."""
    return f"paid {amount}"


def failing_once():
    failures = [ValueError("not yet")]

    def flaky(ctx, input):
        if input == "bad" and failures:
            raise failures.pop()
        return input

    return flaky


class Projected:
    """A session's log up to a result. Making one checks the updates against each other and against that result."""

    def __init__(self, system, result):
        self.projection = Projection()
        self.updates = [(e, self.projection.apply(e)) for e in events(system, result.session) if e.seq <= result.seq]
        self.statuses, open_activities = {}, set()
        for _, update in self.updates:
            for change in update.transitions:
                seen = self.statuses.setdefault(change.branch, [])
                assert change.before == (seen[-1] if seen else None) != change.after
                seen.append(change.after)
            assert open_activities >= set(update.ended)
            open_activities = (open_activities - set(update.ended)) | set(update.began)
        assert {activity.id for activity in open_activities} == {wait.id for wait in result.waiting}
        assert list(self.projection.waits.values()) == result.waiting
        assert all(self.statuses[wait.branch][-1] == "waiting" for wait in result.waiting)
        assert (self.projection.status, self.projection.usage) == (result.status, result.usage)
        assert self.projection.seconds(now=2e10) == self.updates[-1][0].seconds
        if result.status in ("completed", "failed", "cancelled"):
            assert self.statuses["main"][-1] == result.status
            assert not [seen for seen in self.statuses.values() if seen[-1] in OPEN]

    @property
    def run_statuses(self):
        return [update.run_status for _, update in self.updates if update.run_status]

    def activities(self, branch):
        return [each.kind for _, update in self.updates for each in update.began if each.branch == branch]


def payer(system):
    reply = tellask.Reply((tellask.Text("Done."),), usage=tellask.Usage(3, 2, 0.5))
    models = {"default": ScriptedModel({"main": [call("pay", amount=7), reply]})}
    return system.start(topology(main=tellask.LLM(tools=[pay])), models=models)


def test_a_retry_reopens_a_failed_branch(system):
    agents = topology(main=tellask.Function(run=failing_once(), retry=tellask.Retry(backoff=0)))
    assert Projected(system, finish(system, agents, "bad")).statuses == {
        "main": ["running", "failed", "running", "completed"]
    }


@pytest.mark.parametrize(("decision", "ending", "work"), [("approve", "completed", ["tool"]), ("deny", "denied", [])])
def test_an_agent_waits_with_its_tool_call_until_that_is_decided(system, decision, ending, work):
    run = payer(system)
    waiting = run.result().get(WAIT)
    assert Projected(system, waiting).statuses == {path: ["running", "waiting"] for path in ("main", "main/pay#1")}
    getattr(run, decision)(waiting.waiting[0].id).get(WAIT)
    done = Projected(system, run.result().get(WAIT))
    assert done.statuses["main/pay#1"] == ["running", "waiting", "running", ending]
    assert done.run_statuses == ["running", "waiting", "running", "completed"]
    assert done.activities("main") == ["queue", "model", "queue", "model"]
    assert done.activities("main/pay#1") == ["approval", *work]


def test_cancelling_ends_the_waits(system):
    run = payer(system)
    run.result().get(WAIT)
    run.cancel().get(WAIT)
    assert Projected(system, run.result().get(WAIT)).statuses["main/pay#1"] == ["running", "waiting", "cancelled"]


def test_a_message_ends_only_the_wait_that_takes_it(system):
    async def listen(ctx, input):
        return (await ctx.receive()).data

    run = system.start(topology(main=tellask.Parallel(branches=["a", "b"]), a=listen, b=listen))
    assert len(Projected(system, run.result().get(WAIT)).projection.waits) == 2
    run.send("hello", "a").get(WAIT)
    statuses = Projected(system, run.result().get(WAIT)).statuses
    assert [statuses[path][-1] for path in ("main", "main/a", "main/b")] == ["running", "completed", "waiting"]


def test_a_called_agent_ends_once_and_an_invalid_call_fails(system):
    model = ScriptedModel({"main": [[call("helper", input="x"), call("missing")], "Done."], "helper": "Helped."})
    agents = topology(main=tellask.LLM(calls=["helper"]), helper=tellask.LLM())
    done = Projected(system, finish(system, agents, model=model))
    assert sorted(done.statuses.values()) == [["failed"], ["running", "completed"], ["running", "completed"]]
    assert [branch.status for branch in done.projection._branches.values()] == ["failed"]


def test_a_crash_ends_the_work_in_flight_at_the_last_event_before_it(system):
    gate = Gate()

    async def work(ctx, input):
        await ctx.step(gate.wait)

    agents = topology(main=work)
    run = system.start(agents, session="s")
    gate.reached()
    log = events(system, "s")
    gate.open()
    completed(run.result().get(WAIT))
    with tellask.System(survivor([encode_event(event) for event in log])) as second:
        done = Projected(second, second.resume(agents, "s").result().get(WAIT))
    _, crash = done.updates[len(log)]
    assert (crash.time, [activity.kind for activity in crash.ended]) == (log[-1].time, ["step"])
    assert done.run_statuses == ["running", "interrupted", "running", "completed"]
    assert (done.statuses["main"], done.activities("main")) == (["running", "completed"], ["step", "step"])


def test_retry_failed_reopens_a_completed_map_and_only_the_failure_is_remembered(system):
    agents = topology(main=tellask.Map(agent="item", join="settled"), item=failing_once())
    first = Projected(system, finish(system, agents, ["bad", *range(100)], session="s"))
    assert list(first.projection._branches) == ["main/item[0]"]
    second = Projected(system, system.resume(agents, "s", retry_failed=True).result().get(WAIT))
    assert second.statuses["main"] == ["running", "completed", "running", "completed"]
    assert second.statuses["main/item[0]"] == ["running", "failed", "running", "completed"]
    assert not second.projection._branches


def test_each_run_of_a_session_starts_from_nothing(system):
    reply = tellask.Reply((tellask.Text("Hi"),), usage=tellask.Usage(3, 2))
    for _ in range(2):
        result = finish(system, topology(main=tellask.LLM()), model=ScriptedModel({"main": reply}), session="s")
    projection = Projection()
    spent = [update.usage for update in map(projection.apply, events(system, "s")) if update.usage]
    assert spent == [projection.usage] * 2 == [result.usage] * 2


def test_a_cancelled_step_receive_or_call_ends_at_once(system):
    started = Gate()

    async def main(ctx, input):
        futures = [ctx.step(forever), ctx.receive(), ctx.call("slow")]
        await ctx.step(started.reached)
        for future in futures:
            future.cancel()
        await ctx.receive()

    agents = topology(main=tellask.Function(run=main, calls=["slow"]), slow=started.wait)
    waiting = Projected(system, finish(system, agents))
    cancels = [update for event, update in waiting.updates if event.kind == "effect_cancelled"]
    assert [[each.kind for each in update.ended] for update in cancels] == [["step"], ["message"], []]
    assert waiting.statuses["main"] == ["running", "waiting", "running", "waiting"]
    assert waiting.statuses["main/slow#3"] == ["running", "cancelled"]


def test_sleeps_deadlines_and_asks_are_waits_and_time_asleep_is_not_running_time():
    async def main(ctx, input):
        await ctx.wait([ctx.ask("box", "a", key="k")], timeout=5)
        await asyncio.gather(ctx.sleep(100), ctx.ask("napper", key="k", timeout=300))

    async def nap(ctx, message):
        await ctx.sleep(200)

    asking = tellask.Function(run=main, asks=["box", "napper"])
    shop, clock = entities(root="main", main=asking, box=Handler(collect), napper=Handler(nap)), VirtualClock()
    with tellask.System("memory", clock=clock) as system:
        run = system.start(shop, session="s")
        clock.advance(1).get(WAIT)
        asleep = Projected(system, system.status("s").get(WAIT))
        assert (asleep.projection.asleep, asleep.run_statuses[-1]) == (True, "running")
        assert [wait.kind for wait in asleep.projection.waits.values()] == ["time", "answer"]
        clock.advance(200).get(WAIT)
        done = Projected(system, run.result().get(WAIT))
        assert (done.projection.asleep, done.activities("main")) == (False, ["answer", "time", "time", "answer"])
        waiting = [
            event for event, _ in done.updates if event.kind.startswith("timer_") or event.kind == "entity_asked"
        ]
        assert not any(map(is_progress, waiting))
