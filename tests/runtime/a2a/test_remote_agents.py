import itertools
import re
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from remote_agent import RemoteAgent
from support import (
    WAIT,
    Gate,
    HookedStore,
    check_log,
    completed,
    events,
    finish,
    holds,
    survivor,
    topology,
    wait_for_event,
)
from support.servers import Server
from support.work import faster_than_linear

import tellask
from tellask import A2A, Retry
from tellask.testing import ScriptedModel, simulate

AGAIN = Retry(attempts=20, backoff=0)
WIDE = 30
DIALECTS = ["", "/old", "/polled", "/rest"]
PICTURE = {"type": "image", "media_type": "image/png", "data": "aGVsbG8="}


@pytest.fixture(scope="module")
def served():
    agent = RemoteAgent()
    yield agent
    agent.close()


@pytest.fixture
def remote(served):
    served.reset()
    yield served
    served.gate.open()


def one(remote, path="", **keys):
    return topology(main=A2A(url=remote.url + path, **keys))


def held(system, remote, agents, input="hold"):
    """A run whose remote task is at work, with its id in the log."""
    run = system.start(agents, input, session="s")
    wait_for_event(system, "s", "step_finished")
    remote.gate.reached()
    return run


@pytest.mark.parametrize("path", [*DIALECTS, "/.well-known/agent-card.json"])
def test_values_make_the_round_trip(system, remote, path):
    for value in ("héllo", {"n": 3, "x": [1.5, None]}, [1, 2], None, PICTURE):
        assert repr(completed(finish(system, one(remote, path), value))) == repr(value)
    assert [m.parts[0].WhichOneof("content") for m in remote.messages] == ["text", "data", "data", "data", "raw"]
    assert len({message.context_id for message in remote.messages}) == 5
    assert sum(path.endswith(".json") for _, path, _ in remote.requests) == 1


@pytest.mark.parametrize(
    ("input", "output"),
    [("direct", "at once"), ("chunks", "Hello\n\nBye"), ({"see": PICTURE}, [{"see": "[image 1]"}, PICTURE])],
)
def test_the_output_is_what_the_message_or_the_artifacts_hold(system, remote, input, output):
    result = finish(system, one(remote, save_as="kept"), input)
    assert completed(result) == result.state["kept"] == output


@pytest.mark.parametrize(
    ("input", "words"),
    [("failed", "failed"), ("reject", "was rejected"), ("cancel", "was cancelled"), ("requires_auth", "authorization")],
)
def test_a_task_that_does_not_succeed_fails_the_agent_with_its_reason(system, remote, input, words):
    error = finish(system, one(remote), input).error
    assert (error.type, error.traceback) == ("RemoteError", None)
    assert error.message.endswith(f"{words}: out of ink")


def test_a_retry_makes_a_new_task_with_a_new_message_id(system, remote):
    assert completed(finish(system, one(remote, retry=AGAIN), "fail once", session="s")) == "fail once"
    assert len(remote.tasks) == len({message.message_id for message in remote.messages}) == 2
    check_log(events(system, "s"))


def test_after_a_timeout_the_next_attempt_makes_a_new_task(system, remote):
    run = held(system, remote, one(remote), "hold once")
    run.pause()
    run.result().get(WAIT)
    assert system.resume(one(remote, timeout=0.01), "s").result().get(WAIT).error.type == "TimeoutError"
    assert remote.cancelled.get(timeout=WAIT) == remote.tasks[0]
    assert completed(system.resume(one(remote), "s").result().get(WAIT)) == "hold once"
    assert len(remote.tasks) == len({message.message_id for message in remote.messages}) == 2
    check_log(events(system, "s"))


@pytest.mark.parametrize("path", DIALECTS)
def test_a_question_waits_for_an_answer_across_a_restart(store, remote, path):
    agents = one(remote, path)
    with tellask.System(store) as system:
        result = finish(system, agents, "ask", session="s")
        assert (result.status, result.waiting[0].kind) == ("waiting", "message")
        assert events(system, "s", "emitted")[0].data == {"question": "Which colour?"}
    with tellask.System(store) as system:
        run = system.attach(agents, "s")
        run.send("ask")
        assert run.result().get(WAIT).status == "waiting"
        run.send("blue")
        assert completed(run.result().get(WAIT)) == "blue"
        check_log(events(system, "s"))
    assert (len(remote.messages), len(remote.tasks)) == (3, 1)


def test_an_answer_that_arrived_before_a_crash_is_not_sent_again(remote):
    def fail_once(batches):
        if holds(batches, "step_finished"):
            store.before = None
            raise tellask.StoreError("the disk is full")

    store = HookedStore()
    with tellask.System(store) as system:
        run = system.start(one(remote), "ask", session="s")
        run.result().get(WAIT)
        store.before = fail_once
        run.send("hold")
        assert run.result().get(WAIT).status == "interrupted"
        run = system.resume(one(remote), "s")
        wait_for_event(system, "s", "run_resumed", 2)
        remote.gate.open()
        assert completed(run.result().get(WAIT)) == "hold"
    assert len(remote.messages) == 2


def see_through(run):
    result = run.result().get(WAIT)
    if result.status == "waiting":
        run.send("blue").get(WAIT)
        result = run.result().get(WAIT)
    return result


def cut_short(agents, count):
    """The first events of a conversation that gets no further, or None if it has no more than that."""
    lines = []

    def cut(batches):
        lines.extend(line for batch in batches for line in batch.events)
        if len(lines) > count:
            raise tellask.StoreError("killed")

    with tellask.System(HookedStore(before=cut)) as system, suppress(tellask.StoreError):
        see_through(system.start(agents, "ask", session="s"))
    return lines[:count] if len(lines) > count else None


@pytest.mark.slow
def test_killed_after_each_append_in_turn_a_conversation_ends_as_an_unbroken_one_does(remote):
    agents = one(remote)
    # A remote task cannot be wound back, so each cut is of a conversation of its own.
    for count in itertools.count(1):
        remote.reset()
        if (lines := cut_short(agents, count)) is None:
            break
        with tellask.System(survivor(lines)) as system:
            task_was_logged = bool(events(system, "s", "step_finished"))
            assert completed(see_through(system.resume(agents, "s"))) == "blue", count
            check_log(events(system, "s"))
        sent = [message.parts[0].text for message in remote.messages]
        assert sent == ["ask", "blue"] or (sent == ["ask", "ask", "blue"] and not task_was_logged), count
        assert len({message.message_id for message in remote.messages}) == 2, count
    assert count > 12


@pytest.mark.slow
def test_after_a_kill_the_run_follows_the_same_task(remote, tmp_path):
    file, path = tmp_path / "t.yaml", tmp_path / "store.db"
    file.write_text(f"agents:\n  main: {{kind: a2a, url: '{remote.url}'}}\n")
    program = "import sys, tellask as t; t.System(sys.argv[1]).start(t.load(sys.argv[2]), 'hold', session='s'); input()"
    with tellask.System(path) as system:
        with subprocess.Popen([sys.executable, "-c", program, path, file], stdin=subprocess.PIPE) as process:
            try:
                wait_for_event(system, "s", "step_finished")
            finally:
                process.kill()
        run = system.resume(tellask.load(file), "s")
        remote.gate.open()
        assert completed(run.result().get(WAIT)) == "hold"
    assert len(remote.messages) == 1


@pytest.mark.parametrize("how", ["pause", "close"])
def test_a_pause_or_a_close_leaves_the_task_at_work(store, remote, how):
    with tellask.System(store) as system:
        run = held(system, remote, one(remote))
        if how == "pause":
            run.pause()
            assert run.result().get(WAIT).status == "paused"
    remote.gate.open()
    with tellask.System(store) as system:
        assert completed(system.resume(one(remote), "s").result().get(WAIT)) == "hold"
    assert len(remote.messages) == 1
    assert remote.cancelled.empty()


@pytest.mark.parametrize("status", ["running", "paused", "waiting"])
def test_cancelling_the_run_cancels_the_task_even_if_the_system_then_closes(remote, status):
    with tellask.System("memory") as system:
        run = system.start(one(remote), "ask") if status == "waiting" else held(system, remote, one(remote))
        if status == "paused":
            run.pause()
        if status != "running":
            assert run.result().get(WAIT).status == status
        run.cancel()
        assert run.result().get(WAIT).status == "cancelled"
    assert remote.cancelled.get(timeout=WAIT) == remote.tasks[0]


def test_a_siblings_failure_cancels_the_task_and_a_retry_makes_another(system, remote):
    gate, faults = Gate(), [ValueError("once")]

    async def near(ctx, input):
        await gate.wait()
        if faults:
            raise faults.pop()

    agents = topology(main=tellask.Parallel(branches=["far", "near"], retry=AGAIN), far=A2A(url=remote.url), near=near)
    run = held(system, remote, agents, "hold once")
    gate.open()
    assert completed(run.result().get(WAIT)) == {"far": "hold once", "near": None}
    assert remote.cancelled.get(timeout=WAIT) == remote.tasks[0]
    assert len(remote.tasks) == 2


def test_an_attempt_that_only_lost_touch_goes_on_with_its_task(system, remote, monkeypatch):
    monkeypatch.setattr("tellask.runtime.a2a.client.client.OUTAGE_SECONDS", 0)
    run = held(system, remote, one(remote, "/polled"))
    remote.refuses = 503
    assert "HTTP 503" in run.result().get(WAIT).error.message
    remote.refuses = None
    remote.gate.open()
    assert completed(system.resume(one(remote, "/polled"), "s").result().get(WAIT)) == "hold"
    assert len(remote.messages) == 1


@pytest.mark.slow
def test_the_tasks_of_a_fan_out_are_at_work_together(system, remote):
    run = system.start(topology(main=tellask.Map(agent="far"), far=A2A(url=remote.url)), ["hold"] * WIDE)
    remote.gate.reached(WIDE)
    remote.gate.open()
    assert completed(run.result().get(WAIT)) == ["hold"] * WIDE


def test_functions_and_models_can_call_it(system, remote):
    async def main(ctx, input):
        return [await ctx.call("far", input), await ctx.call("thinker", input)]

    def reply(request):
        if request.messages[-1].role == "tool":
            return request.messages[-1].content[0].content[0].text
        return tellask.Reply((tellask.ToolCall(name="far", arguments='{"input": "chunks"}'),))

    agents = topology(
        main=tellask.Function(run=main, calls=["far", "thinker"]),
        thinker=tellask.LLM(calls=["far"]),
        far=A2A(url=remote.url),
    )
    assert completed(finish(system, agents, "hi", model=ScriptedModel(reply))) == ["hi", "Hello\n\nBye"]


def test_headers_come_from_the_environment_and_are_never_shown(system, remote, monkeypatch):
    agents = one(remote, headers={"Authorization": "Bearer ${FAR_KEY}"})
    with pytest.raises(tellask.Refused, match="'main' needs the environment variable FAR_KEY"):
        system.start(agents)
    remote.token = "Bearer sesame-right"
    monkeypatch.setenv("FAR_KEY", "sesame-wrong")
    assert "HTTP 401 for its card; check the credentials" in finish(system, agents, "hi", session="s").error.message
    monkeypatch.setenv("FAR_KEY", "sesame-right")
    assert completed(system.resume(agents, "s").result().get(WAIT)) == "hi"
    assert "sesame" not in repr(events(system, "s")) + repr(A2A(url=remote.url, headers={"Key": "sesame"}))


def test_headers_do_not_follow_a_card_to_another_origin(system, remote):
    remote.token = "Bearer sesame"
    error = finish(system, one(remote, "/elsewhere", headers={"Authorization": remote.token}), "hi").error
    assert f"its card points to {remote.other_url}" in error.message
    assert [(origin, token) for origin, _, token in remote.requests] == [
        (remote.url, remote.token),
        (remote.other_url, ""),
    ]


@pytest.mark.parametrize(("path", "words"), [("/broken", "no usable agent card"), ("/none?key=sesame", "HTTP 404")])
def test_a_bad_card_gives_one_clear_message(system, remote, path, words):
    message = finish(system, one(remote, path), "hi").error.message
    assert words in message
    assert "sesame" not in message


def test_an_unreachable_server_gives_one_clear_message(system):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        error = finish(system, topology(main=A2A(url=url)), "hi").error
    assert error.message.startswith(f"the agent at {url} cannot be reached")


@pytest.mark.parametrize("input", ["hi", "fail once", "hold once", "ask"])
def test_the_simulator_replays_the_log_and_never_contacts_the_agent(system, remote, input):
    agents = one(remote, retry=AGAIN, timeout=0.3 if input == "hold once" else None)
    run = system.start(agents, input, session="s")
    if run.result().get(WAIT).status == "waiting":
        run.send("blue")
    completed(run.result().get(WAIT))
    remote.requests.clear()
    assert simulate(agents, recorded=(system, "s"), seeds=12).compared
    assert not remote.requests


def test_loading_names_the_line_of_a_mistake(tmp_path):
    file = tmp_path / "t.yaml"
    file.write_text("agents:\n  main:\n    kind: a2a\n    url: shop.example\n    headers: Bearer sesame\n")
    with pytest.raises(tellask.TopologyError) as raised:
        tellask.load(file)
    assert [problem.line for problem in raised.value.problems] == [4, 5]
    assert "sesame" not in str(raised.value)


@pytest.mark.slow
def test_tellask_calls_a_served_tellask(system, tmp_path):
    (tmp_path / "steps.py").write_text(
        "async def paint(ctx, input):\n"
        "    first, second = await ctx.receive(), await ctx.receive()\n"
        "    return {'colours': [first.data, second.data], **input}\n"
    )
    (tmp_path / "t.yaml").write_text("agents:\n  main: {kind: function, run: 'steps:paint'}\n")
    with Server("t.yaml", "--store", "memory", "--a2a", cwd=tmp_path) as server:
        run = system.start(topology(main=A2A(url=server.url)), {"doors": 2})
        for colour in ("blue", "red"):
            result = run.result().get(WAIT)
            assert result.status == "waiting", result.error
            run.send(colour)
        assert completed(run.result().get(WAIT)) == {"colours": ["blue", "red"], "doors": 2}


@pytest.mark.slow
def test_ten_times_the_tasks_take_about_ten_times_the_work(remote):
    def tasks(system, size):
        agents = topology(main=tellask.Loop(body="a", max_rounds=size), a=A2A(url=remote.url))
        return system.start(agents, "direct").result()

    assert faster_than_linear(tasks, 10) == {}


def test_a_secret_in_a_remote_agents_answer_is_masked_and_one_in_its_ids_is_refused(remote):
    with tellask.System("memory", secrets=["out of ink"]) as system:
        assert "[masked]" in finish(system, one(remote), "failed", session="s").error.message
        assert "out of ink" not in str(events(system, "s"))
    with tellask.System("memory", secrets=[re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}")]) as system:
        assert "a secret is in the remote task's ids" in finish(system, one(remote), "hello").error.message
