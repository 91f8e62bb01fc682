"""A run that reuses: its sources, its costs, and what happens when it stops and goes on."""

import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from reuse_support import look, prompts, resume, run, sampler
from support import WAIT, Gate, HookedStore, completed, events, survivor, topology

import tellask
from tellask import LLM, Limits, Map, ModelError, ModelSpec, Refused, Retry, Sequence, UnknownSession, Usage
from tellask.actors.log.events import encode_event
from tellask.testing import call, check_log, replay, simulate

BATCH = topology(main=Map(agent="ask"), ask=LLM())


def test_a_chain_of_sessions_needs_only_its_last(shared):
    with tellask.System(shared) as system:
        a, _ = run(system, BATCH, ["x", "x"], session="a")
        b, _ = run(system, BATCH, ["y", "x", "x"], session="b", reuse="a")
        system.delete("a").get(WAIT)
        c, sent = run(system, BATCH, ["x", "x", "y"], session="c", reuse="b")
    assert (completed(c), sent) == ([*a.output, b.output[0]], [])
    with tellask.System(shared) as system:
        assert [system.status(each).get(WAIT).reused for each in "bc"] == [2, 3]


def test_a_session_may_reuse_its_own_earlier_runs(system):
    first, _ = run(system, BATCH, ["x"], session="s")
    again, sent = run(system, BATCH, ["x", "x"], session="s", reuse="s")
    assert (again.output[0], prompts(sent)) == (first.output[0], ["x"])
    assert run(system, BATCH, ["x"], session="s")[0].reused == 0


def test_a_reused_answer_takes_no_budget_and_no_permit(system):
    def limited(**limits):
        model = ModelSpec(provider="openai", name="any", **({"rpm": 0.001} if limits else {}))
        return topology(
            main=Map(agent="ask", max_concurrency=1), ask=LLM(), limits=Limits(**limits), models={"default": model}
        )

    first, _ = run(system, limited(), list("abc"))
    again, sent = run(system, limited(max_tokens=1), list("xabc"), reuse=first.session)
    assert (completed(again)[1:], prompts(sent), again.usage) == (first.output, ["x"], Usage(1, 3))
    assert len(events(system, again.session, "model_called")) == 1


def test_subscribers_get_the_text(system):
    agents = topology(main=LLM())
    first, _ = run(system, agents, "Hi")
    with system.subscribe("b", tokens=True) as subscription:
        run(system, agents, "Hi", session="b", reuse=first.session)
        text = ""
        while (event := next(subscription)).kind != "model_replied":
            text += event.text if event.kind == "token" else ""
    assert text == first.output


def test_a_source_that_failed_or_is_still_running_gives_what_it_has(system):
    agents, gate = topology(main=Map(agent="ask", max_concurrency=1), ask=LLM()), Gate()
    run(
        system,
        agents,
        list("abc"),
        model=sampler(lambda r: r.messages[0].text == "b" and ModelError("no")),
        session="f",
    )
    slow = sampler(lambda request: request.messages[0].text == "b" and gate.wait())
    system.start(agents, list("abc"), models={"default": slow}, session="live")
    gate.reached()
    assert [prompts(run(system, agents, list("abc"), reuse=each)[1]) for each in ("f", "live")] == [["b", "c"]] * 2


def test_an_answer_that_a_retry_replaced_is_left_out_and_a_last_bad_one_fails_again_once(system):
    refusal = tellask.Reply((tellask.Text("No."),), "refusal")
    replies = iter([refusal, "Yes."])
    run(
        system,
        topology(main=LLM(retry=Retry(attempts=2, backoff=0))),
        model=sampler(lambda _: next(replies)),
        session="a",
    )
    agents = topology(main=LLM())
    assert completed(run(system, agents, reuse="a")[0]) == "Yes."
    run(system, agents, model=sampler(lambda _: refusal), session="b")
    again, sent = run(system, agents, reuse="b")
    assert (again.error.type, sent) == ("ModelRefusal", [])
    mended, sent = resume(system, agents, again.session)
    assert (mended.status, len(sent)) == ("completed", 1)


@pytest.mark.slow
def test_killed_after_any_event_it_goes_on_reusing_each_answer_once(system):
    def script(request):
        return len(request.messages) == 1 and call("look", key=request.messages[0].text)

    agents = topology(main=Map(agent="ask", max_concurrency=2), ask=LLM(tools=[look]))
    first, _ = run(system, agents, ["q", "q"], model=sampler(script), session="a")
    run(system, agents, ["q", "q", "q"], model=sampler(script), session="s", reuse="a")
    source, lines = ([encode_event(event) for event in events(system, each)] for each in "as")
    for end in range(1, len(lines)):
        store = survivor(lines[:end])
        (lease,) = store.acquire(["a"])
        store.commit([tellask.Batch(session="a", epoch=lease.epoch, first_seq=1, events=tuple(source), time=0)])
        store.release("a")
        with tellask.System(store) as revived:
            result, sent = resume(revived, agents, "s", model=sampler(script))
        assert (completed(result)[:2], result.reused) == (first.output, 4)
        assert result.output[2] not in first.output
        assert {request.branch for request in sent} <= {"main/ask[2]"}


async def wait(ctx, events):
    for _ in range(events or 0):
        await ctx.emit(None)
    return (await ctx.receive()).data


WAITS = topology(main=Sequence(steps=["wait", "ask"]), wait=wait, ask=LLM())


def waiting(system, **options):
    return run(system, WAITS, **options)[0].session


def wake(system, session, model=None):
    handle = system.attach(WAITS, session, models={"default": model or sampler()})
    handle.send("Hi").get(WAIT)
    return handle.result().get(WAIT)


@pytest.mark.parametrize("events", [0, 100], ids=["replayed", "cached"])
def test_a_run_that_a_message_wakes_goes_on_reusing(system, events):
    first, model = wake(system, waiting(system)), sampler()
    again = wake(system, waiting(system, input=events, model=model, reuse=first.session), model)
    assert (completed(again), again.reused) == (first.output, 1)


@pytest.mark.parametrize(("choice", "reused"), [("b", 1), (False, 0)])
def test_a_run_whose_source_has_gone_pauses_until_it_is_told_what_to_do(system, choice, reused):
    for name in "ab":
        wake(system, waiting(system, session=name))
    session = waiting(system, reuse="a")
    system.delete("a").get(WAIT)
    paused = wake(system, session)
    assert (paused.status, paused.error.type) == ("paused", "ReuseUnavailable")
    assert "'a' cannot be reused: it has been deleted" in paused.error.message
    result, sent = resume(system, WAITS, session, reuse=choice)
    assert (result.status, result.reused, len(sent)) == ("completed", reused, 1 - reused)


def test_a_source_that_cannot_be_used_is_refused_before_anything_is_logged(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "contract/golden/format1.db", tmp_path / "old.db")
    with tellask.System(tmp_path / "old.db") as system:
        old = next(i.session for i in system.sessions().get(WAIT) if events(system, i.session, "model_replied"))
        with pytest.raises(Refused, match=r"release 0\.1\.0 did not log what identifies a request"):
            run(system, BATCH, [], session="new", reuse=old)
        with pytest.raises(UnknownSession, match="there is no session 'typo' to reuse"):
            run(system, BATCH, [], session="new", reuse="typo", request_id="r")
        with pytest.raises(Refused, match="must be the id of a session"):
            run(system, BATCH, [], session="new", reuse=True)
        assert system.info("new").get(WAIT) is None


def test_what_a_live_run_reuses_cannot_change(system):
    gate = Gate()
    run(system, BATCH, [], session="a")
    system.start(topology(main=gate.wait), session="s")
    gate.reached()
    with pytest.raises(Refused, match="the run is live"):
        system.resume(topology(main=gate.wait), "s", reuse="a").result().get(WAIT)


def test_a_run_can_be_cancelled_while_its_source_is_read_and_leaves_no_thread():
    class Slow(HookedStore):
        def read(self, session, after, limit):
            if session == "a" and limit > 100:
                gate.block()
            return super().read(session, after, limit)

    gate = Gate()
    with closing(Slow()) as store, tellask.System(store) as system:
        system.start(BATCH, list(range(20)), models={"default": sampler()}, session="a").result().get(WAIT)
        threads = set(threading.enumerate())
        handle = system.start(BATCH, [1], models={"default": sampler()}, reuse="a")
        gate.reached()
        (index,) = set(threading.enumerate()) - threads
        handle.cancel()
        index.join(WAIT)
        assert not index.is_alive()
        gate.open()
        assert handle.result().get(WAIT).status == "cancelled"


def test_replay_and_the_simulator_need_no_source(system):
    first, _ = run(system, BATCH, ["x", "y"])
    again, _ = run(system, BATCH, ["x", "y", "z"], reuse=first.session)
    system.delete(first.session).get(WAIT)
    log = events(system, again.session)
    replay(BATCH, log)
    simulate(BATCH, recorded=(system, again.session), seeds=3)


def test_the_checker_finds_an_answer_that_is_reused_wrongly(system):
    first, _ = run(system, BATCH, ["x", "y"])
    log = events(system, run(system, BATCH, ["x", "y"], reuse=first.session)[0].session)

    def rules(kind, **changes):
        return {v.rule for v in check_log([replace(e, **changes) if e.kind == kind else e for e in log])}

    assert rules("model_replied", reused=5) == {f"the answer at event 5 of {first.session} is reused twice"}
    assert rules("model_replied", usage=Usage(1)) == {"a reused answer has a cost"}
    assert rules("run_started", reuse=None) == {"it reuses an answer in a run that reuses no session"}


def test_a_streams_checkpoint_keeps_the_source_and_the_count(system):
    async def rows(ctx, input):
        yield "x" * 600_000
        yield "y"

    stream = Map(agent="ask", source=rows, collect=False)
    agents = topology(main=Sequence(steps=["wait", "all", "wait", "ask"]), all=stream, wait=wait, ask=LLM())
    for session, source in {"a": None, "b": "a"}.items():
        run(system, agents, session=session)
        resume(system, agents, session, reuse=source)  # So the run's first event does not name it.
        for _ in range(2):
            handle = system.attach(agents, session, models={"default": sampler()})
            handle.send("Hi", "wait").get(WAIT)
            result = handle.result().get(WAIT)
    assert (result.status, result.reused) == ("completed", 3)
