"""What the search must report although timing is involved, and what it must not take for a race."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pykka
import pytest
from support import WAIT, finish, forever, topology

from tellask import LLM, Function, Map, ModelError, ModelSpec, Parallel, Refused, Retry, Sequence
from tellask.testing import Divergence, ScriptedModel, simulate


def racy(use):
    """An agent that gives `use` a value which a sibling may have replaced."""
    shared = {}

    async def run(ctx, n):
        shared["n"] = n
        await ctx.step(int)
        return await use(ctx, n, shared["n"])

    return run


async def gives(ctx, n, seen):
    return seen


async def works(ctx, input):
    return await ctx.step(str, ctx.branch)


async def hears(ctx, input):
    return (await ctx.receive()).data


@pytest.mark.parametrize(
    ("beside", "what"), [([], "waiting, not completed|completed, not waiting"), (["race"], "the message to hears is")]
)
def test_a_race_that_leaves_a_message_unsent_is_reported(system, beside, what):
    ready = set()

    async def prepares(ctx, input):
        ready.clear()
        await ctx.step(int)
        ready.add(True)

    async def tells(ctx, input):
        await ctx.step(int)
        if ready or ctx.deps:
            await ctx.tell("hears", "go")

    agents = topology(
        main=Parallel(branches=["prepares", "tells", "hears", *beside]),
        **({"race": Map(agent="b", over="range(30) | list", join=15), "b": works} if beside else {}),
        prepares=prepares,
        tells=Function(run=tells, tells=["hears"]),
        hears=hears,
    )
    finish(system, agents, session="s", deps=True)
    with pytest.raises(Divergence, match=what):
        simulate(agents, recorded=(system, "s"), seeds=20, faults=False)


@pytest.mark.parametrize("hearer", [hears, LLM(prompt="hello")])
@pytest.mark.slow
def test_a_message_that_comes_late_or_whose_sender_lost_is_timing(hearer):
    async def tells(ctx, input):
        await ctx.step(int)
        await ctx.tell("hears", "go")
        await forever()

    agents = topology(
        main=Parallel(branches=["race", "hears"]),
        race=Parallel(branches=["tells", "works"], join="first"),
        tells=Function(run=tells, tells=["hears"]),
        works=works,
        hears=hearer,
    )
    reports = [simulate(agents, seed=n, models={"default": ScriptedModel(lambda request: "ok")}) for n in range(20)]
    assert {report.compared for report in reports[1:]} == {0, 1}  # Seed 0 is the reference itself.
    logs = [report.log for report in reports]
    assert {any(event.kind == "message_sent" for event in log) for log in logs} == {True, False}


@pytest.mark.parametrize("main", [Sequence(steps=["each", "race"]), Parallel(branches=["race", "each"])])
def test_a_race_before_or_beside_a_timing_decision_is_found(main):
    agents = topology(
        main=main, each=Map(agent="a"), a=racy(gives), race=Map(agent="b", over="range(30) | list", join=15), b=works
    )
    with pytest.raises(Divergence, match="the output of a differs"):
        simulate(agents, [1, 2, 3], seeds=20, faults=False)


def test_a_search_that_compared_nothing_in_full_says_so():
    agents = topology(main=Map(agent="a", join=15), a=works)
    with pytest.warns(RuntimeWarning, match="NO SCHEDULE WAS COMPARED IN FULL"):
        report = simulate(agents, list(range(30)), seeds=3)
    assert "NO SCHEDULE WAS COMPARED IN FULL" in str(report)


@pytest.mark.parametrize(
    ("use", "what"),
    [
        (lambda ctx, n, seen: ctx.step(lambda pool, n: None, object(), n=seen), "the arguments of the step"),
        (lambda ctx, n, seen: ctx.tell("b", seen), "the message to b differs"),
    ],
)
def test_a_race_is_found_beside_an_argument_that_is_not_json_and_in_an_unread_message(use, what):
    async def quietly(*arguments):
        await use(*arguments)

    agents = topology(
        main=Sequence(steps=["each", "b"]), each=Map(agent="a"), a=Function(run=racy(quietly), tells=["b"]), b=works
    )
    with pytest.raises(Divergence, match=what):
        simulate(agents, [1, 2, 3], seeds=20, faults=False)


def test_what_is_emitted_may_vary():
    async def emits(ctx, n, seen):
        await ctx.emit(seen)

    assert simulate(topology(main=Map(agent="a"), a=racy(emits)), [1, 2, 3], seeds=10).compared == 10


@pytest.mark.parametrize("kind", [asyncio.Lock, asyncio.Semaphore])
def test_a_race_that_is_mended_with_a_lock_passes_each_time(kind):
    lock, unsafe = kind(), racy(gives)

    async def safe(ctx, n):
        async with lock:
            return await unsafe(ctx, n)

    for _ in range(2):
        assert simulate(topology(main=Map(agent="a"), a=safe), [1, 2, 3], seeds=15).compared == 15


def test_an_object_of_another_loop_is_named_and_is_no_divergence(system):
    async def waits(ctx, input):
        if ctx.deps:
            await ctx.deps.create_future()

    agents, other = topology(main=waits), asyncio.new_event_loop()
    finish(system, agents, session="s")
    with pytest.raises(Refused, match="belongs to another event loop"):
        simulate(agents, recorded=(system, "s"), deps=other)
    other.close()


def test_the_loop_of_the_commands_deps_runs_during_the_search(tmp_path):
    (tmp_path / "t.yaml").write_text("name: t\nagents:\n  main: {kind: function, run: 'steps:main'}\n")
    (tmp_path / "steps.py").write_text(
        "import asyncio\n"
        "async def deps():\n"
        "    return asyncio.get_running_loop()\n"
        "async def main(ctx, input):\n"
        "    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 7), ctx.deps))\n"
    )
    program = Path(sys.executable).with_name("tellask")
    arguments = ["simulate", "t.yaml", "--deps", "steps:deps", "--seeds", "3", "--json"]
    done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout).get("compared")) == (0, 3)


async def with_wait_for(ctx, input):
    try:
        return await asyncio.wait_for(ctx.step(int), 0.5)
    except TimeoutError:
        return await ctx.step(str)


async def with_timeout(ctx, input):
    async with asyncio.timeout(0.5):
        return await ctx.step(int)


def with_get(ctx, input):
    try:
        return ctx.step(int).get(timeout=0.5)
    except pykka.Timeout:
        return "late"


@pytest.mark.parametrize("run", [with_wait_for, with_timeout, with_get])
def test_a_timeout_in_the_users_own_code_is_timing(run):
    report = simulate(topology(main=Map(agent="a"), a=run), [1, 2, 3], seeds=20, allow_failure=True)
    assert 0 < report.compared < 20


def test_a_timeout_that_does_not_run_out_hides_no_race():
    async def patiently(ctx, n, seen):
        await asyncio.wait_for(ctx.step(int), 0.5)
        return seen

    with pytest.raises(Divergence, match="differs"):
        simulate(topology(main=Map(agent="a"), a=racy(patiently)), [1, 2, 3], seeds=20, faults=False)


def test_which_attempts_timed_out_is_timing():
    async def counts(ctx, input):
        ctx.deps.append(None)
        if len(ctx.deps) == 1:
            await forever()
        await ctx.step(int)
        await ctx.step(str)
        return len(ctx.deps)

    agents = topology(
        main=Sequence(steps=["reset", "a"]),
        reset=lambda ctx, input: ctx.deps.clear(),
        a=Function(run=counts, timeout=0.2, retry=Retry(attempts=50, backoff=0.001)),
    )
    report = simulate(agents, seeds=30, faults=False, deps=[])
    # Some schedules time out in the same attempts as the reference, and must agree with it. The rest need not.
    assert 0 < report.compared < report.schedules == 30


def test_a_session_that_was_mended_and_resumed_is_replayed_with_todays_code(system):
    def broken():
        raise OSError("down")

    def mended():
        return "up"

    before, after = (topology(main=lambda ctx, _, fn=fn: ctx.step(fn).get()) for fn in (broken, mended))
    assert system.start(before, session="s").result().get(WAIT).status == "failed"
    assert system.resume(after, "s").result().get(WAIT).output == "up"
    assert simulate(after, recorded=(system, "s"), seeds=10).compared == 10


def test_a_real_thread_or_subprocess_is_waited_for():
    async def outside(ctx, input):
        child = await asyncio.create_subprocess_exec(sys.executable, "-Sc", "")
        return await child.wait(), await asyncio.wrap_future(ctx.deps.submit(sum, range(100_000)))

    with ThreadPoolExecutor(1) as threads:
        assert simulate(topology(main=outside), seeds=2, faults=False, deps=threads).compared == 2


def test_a_recorded_run_that_failed_does_not_pass_unless_it_is_meant_to():
    agents = topology(main=lambda ctx, input: 1 / 0)
    with pytest.raises(AssertionError, match=r"the recorded run failed.*ZeroDivisionError"):
        simulate(agents, seeds=2)
    assert simulate(agents, seeds=2, allow_failure=True).result.status == "failed"


def test_a_coroutine_is_told_how_to_simulate():
    async def main():
        with pytest.raises(Refused, match=r"asyncio\.to_thread"):
            simulate(topology(main=works))
        return await asyncio.to_thread(simulate, topology(main=works), seeds=2)

    assert asyncio.run(main()).compared == 2


def test_a_request_that_was_cancelled_in_the_recording_does_not_starve_the_one_that_failed_first():
    model = ScriptedModel(lambda request: ModelError("no") if request.agent == "a" else forever())
    only_one = {"default": ModelSpec(provider="openai", name="m", max_concurrency=1)}
    agents = topology(main=Parallel(branches=["a", "b"]), a=LLM(), b=LLM(), models=only_one)
    report = simulate(agents, seeds=10, faults=False, models={"default": model}, allow_failure=True)
    assert (report.result.error.branch, report.schedules) == ("main/a", 10)
    assert report.compared > 0


@pytest.mark.slow
def test_what_a_plain_function_emitted_just_before_it_raised_is_logged_under_every_schedule():
    def fails(ctx, input):
        ctx.emit("last words")
        raise ValueError

    agents = topology(main=Map(agent="a", join="settled"), a=fails)
    for seed in range(30):
        log = simulate(agents, [0] * 5, seed=seed, faults=False).log
        assert sum(event.kind == "emitted" for event in log) == 5
