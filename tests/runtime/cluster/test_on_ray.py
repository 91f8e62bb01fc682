import asyncio
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import cluster_steps as steps
import msgspec
import pytest
from local_ray import local_ray
from support import WAIT, Gate, check_log, completed, events, finish, topology, wait_for_event
from support.chat import see_chat_through
from support.entities import check_logs
from support.leaky import KINDS, Leaker, leaky, see_through, shows
from support.metrics import serving

import tellask
from tellask import A2A, LLM, Function, Graph, Loop, Map, Parallel, PerWorker, Refused, Route, Router, Sequence
from tellask.testing import ScriptedModel, VirtualClock, call, evaluate

pytestmark = pytest.mark.ray

RAY = {"placement": "ray"}


@pytest.fixture(scope="module")
def address():
    with local_ray() as address:
        yield address


@pytest.fixture(scope="module")
def shared(address):
    with tellask.System("memory", cluster=address, hooks=[steps.Shout()]) as system:
        yield system


@pytest.fixture
def wide(shared):
    yield shared
    for info in shared.sessions().get(WAIT):
        check_log(events(shared, info.session))
        shared.delete(info.session).get(WAIT)


class Turnstile:
    """A gate for other processes: the far side of `steps.pass_gate`."""

    def __init__(self, listener):
        self._listener = listener
        self.port = listener.getsockname()[1]

    def reached(self):
        self._line, _ = self._listener.accept()
        return self

    def open(self):
        self._line.close()

    def kill(self):
        self._line.sendall(b"k")
        self._line.close()


@pytest.fixture
def gate():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(WAIT)
        yield Turnstile(listener)


EVERY_KIND = topology(
    state={
        "seen": tellask.StateKey(reduce="append"),
        "total": tellask.StateKey(reduce=lambda old, new: (old or 0) + new),
        "base": tellask.StateKey(default=100),
    },
    main=Map(agent="item"),
    item=Sequence(steps=["prepare", "again", "choose"], **RAY),
    prepare=Function(run=steps.prepare, calls=["double"]),
    double=Function(run=steps.double, **RAY),
    again=Loop(body="double", max_rounds=2),
    choose=Router(routes=[Route(when="input > 410", to="both")], default="chain"),
    both=Parallel(branches=["double", "judge"]),
    chain=Graph(edges=["double -> judge"]),
    judge=LLM(tools=[steps.add], calls=["double"], output=steps.Score),
)
JUDGE = {"judge": [[call("add", a=1, b=2), call("double", input=4)], {"points": 3}]}


def items(gate=None):
    return [{"n": n, "gate": gate if n == 3 else None} for n in range(8)]


def test_every_kind_gives_what_it_gives_locally(wide, system):
    here, there = (finish(each, EVERY_KIND, items(), model=ScriptedModel(JUDGE)) for each in (system, wide))
    assert (completed(there), there.state, there.usage) == (completed(here), here.state, here.usage)


def test_a_killed_worker_changes_nothing(wide, system, gate):
    here = finish(system, EVERY_KIND, items(), model=ScriptedModel(JUDGE))
    run = wide.start(EVERY_KIND, items(gate.port), models={"default": ScriptedModel(JUDGE)})
    gate.reached().kill()
    gate.reached().open()
    there = run.result().get(WAIT)
    assert (completed(there), there.state) == (completed(here), here.state)
    assert len(events(wide, there.session, "emitted")) == 8


def test_items_are_shared_evenly_among_the_workers(wide):
    agents = topology(main=Map(agent="where"), where=Function(run=steps.where, **RAY))
    assert list(Counter(completed(finish(wide, agents, [0] * 6))).values()) == [3, 3]


def test_more_shared_values_than_a_worker_caches_stay_apart(wide):
    agents = topology(
        main=Map(agent="item"),
        item=Sequence(steps=["note", "read"]),
        note=Function(run=lambda ctx, n: n, save_as="n"),
        read=Function(run=lambda ctx, n: [ctx.state["n"], len(ctx.task)], **RAY),
        state={"n": tellask.StateKey(reduce="last")},
    )
    assert completed(finish(wide, agents, list(range(300)))) == [[n, 300] for n in range(300)]


def test_functions_in_place_of_templates_travel_only_with_their_agents(wide):
    lock = threading.Lock()  # It cannot be pickled.
    agents = topology(
        main=Map(agent="rounds", over=lambda input: input["rows"] if lock else []),
        rounds=Loop(body="both", until=lambda state: len(state["all"]) == 2, result=lambda state: state["all"], **RAY),
        both=Sequence(steps=["say", "box"]),
        say=LLM(prompt=lambda task, round: f"{task['question']} {round}"),
        box=tellask.Entity(agent="keep", key=lambda task: task["question"], save_as="all"),
        keep=Function(run=lambda ctx, said: f"{ctx.key} {said}", result=lambda output: lock and output),
        state={"all": tellask.StateKey(reduce="append")},
    )
    model = ScriptedModel(lambda request: "/".join(message.text for message in request.messages).lower())
    (answers,) = completed(finish(wide, agents, {"question": "Why?", "rows": [0]}, model=model))
    assert [answer.lower() for answer in answers] == ["why? why? 1", "why? why? 2"]


def test_a_placed_root_and_a_placed_judge_are_evaluated(wide):
    judge = Function(run=lambda ctx, case: case["output"] == case["expected"], **RAY)
    tested = topology(main=Function(run=lambda ctx, n: [n, ctx.task], **RAY), judge=judge)
    cases = [{"input": n, "expected": [1, 1]} for n in range(2)]
    assert [case.score for case in evaluate(tested, cases, score="judge", system=wide).cases] == [0, 1]


def test_a_placed_agent_remembers_the_earlier_rounds(wide):
    agents = topology(main=Loop(body="say", max_rounds=3), say=LLM(prompt="{{ round }}", **RAY))
    model = ScriptedModel(lambda request: "".join(each.text for each in request.messages if each.role == "user"))
    assert completed(finish(wide, agents, model=model)) == "123"


def test_a_tool_in_flight_at_a_death_has_an_unknown_outcome(wide, gate):
    model = ScriptedModel({"main": [call("risky", port=gate.port), "Sorry."]})
    run = wide.start(topology(main=LLM(tools=[steps.risky], **RAY)), session="s", models={"default": model})
    gate.reached().kill()
    assert completed(run.result().get(WAIT)) == "Sorry."
    assert [event.status for event in events(wide, "s", "tool_returned")] == ["unknown"]


def test_a_death_frees_permits_and_does_not_hold_up_a_pause(wide, gate):
    asked, cancelled = Gate(), tellask.Future()

    async def reply(request):
        if cancelled.done:
            return "Fine."
        try:
            await asked.wait()
        finally:
            cancelled.resolve()

    agents = topology(
        models={"default": tellask.ModelSpec(provider="openai", name="m", max_concurrency=1)},
        main=Parallel(branches=["ask", "gated"], **RAY),
        ask=LLM(),
        gated=steps.gated,
    )
    models = {"default": ScriptedModel(reply)}
    run = wide.start(agents, gate.port, session="s", models=models)
    asked.reached()
    gate.reached()
    run.pause().get(WAIT)
    gate.kill()
    assert run.result().get(WAIT).status == "paused"
    cancelled.get(WAIT)
    run = wide.resume(agents, "s", models=models)
    gate.reached().open()
    assert completed(run.result().get(WAIT))["ask"] == "Fine."


def test_a_branch_that_keeps_killing_its_worker_pauses_the_run(wide, gate):
    agents = topology(main=Function(run=steps.gated, **RAY))
    run = wide.start(agents, gate.port, session="s")
    for _ in range(3):
        gate.reached().kill()
    result = run.result().get(WAIT)
    assert (result.status, result.error.type, result.error.branch) == ("paused", "WorkerLost", "main")
    run = wide.resume(agents, "s")
    gate.reached().open()
    assert completed(run.result().get(WAIT)) != os.getpid()


def test_a_waiting_branch_survives_its_worker(wide, gate):
    listening = Gate()

    async def after(ctx, port):
        await listening.wait()
        return port

    agents = topology(
        main=Sequence(steps=["both"]),
        both=Parallel(branches=["each", "local", "gated"]),
        each=Map(agent="listen", over="[1, 2]"),
        listen=Function(run=steps.listen, **RAY),
        local=steps.where,
        gated=Sequence(steps=["after", "step"]),
        after=after,
        step=Function(run=steps.gated, **RAY),
    )
    run = wide.start(agents, gate.port, session="s")
    wait_for_event(wide, "s", "message_awaited", 2)  # One on each worker.
    listening.open()
    gate.reached().kill()
    gate.reached().open()
    assert run.result().get(WAIT).status == "waiting"
    run.send("hello", to="listen")
    run.send("hello", to="listen")
    output = completed(run.result().get(WAIT))
    assert (output["each"], output["local"]) == (["hello"] * 2, os.getpid())


def test_a_pause_lets_a_step_finish(wide, gate):
    agents = topology(main=Function(run=steps.gated, **RAY))
    run = wide.start(agents, gate.port, session="s")
    gate.reached()
    run.pause().get(WAIT)
    gate.open()
    assert run.result().get(WAIT).status == "paused"
    assert (len(events(wide, "s", "step_finished")), events(wide, "s", "emitted")) == (1, [])
    completed(wide.resume(agents, "s").result().get(WAIT))


def test_a_cancel_reaches_agents_and_their_model_calls(wide):
    asked = Gate()
    agents = topology(main=Parallel(branches=["stall", "ask"]), stall=Function(run=steps.stall, **RAY), ask=LLM(**RAY))
    run = wide.start(agents, session="s", models={"default": ScriptedModel(asked.wait)})
    asked.reached()
    wait_for_event(wide, "s", "emitted")
    run.cancel()
    assert run.result().get(WAIT).status == "cancelled"
    assert [event.error.type for event in events(wide, "s", "model_failed")] == ["Cancelled"]


@pytest.mark.parametrize("timed", ["main", "stall"])
def test_a_timeout_holds_on_either_side(wide, timed):
    limit = {name: {"timeout": 0.2} if name == timed else {} for name in ("main", "stall")}
    agents = topology(
        main=Sequence(steps=["stall"], **limit["main"]), stall=Function(run=steps.stall, **limit["stall"], **RAY)
    )
    error = finish(wide, agents).error
    assert (error.type, error.branch.rpartition("/")[2]) == ("TimeoutError", timed)


def test_a_failure_keeps_its_traceback(wide):
    result = finish(wide, topology(main=Function(run=steps.fail, **RAY)))
    assert result.status == "failed"
    assert 'raise ValueError("no good")' in result.error.traceback


def test_approvals_wait_and_hooks_run(wide):
    model = ScriptedModel({"clerk": [call("refund", amount=5), lambda request: request.messages[-1].text]})
    agents = topology(main=Map(agent="clerk", max_concurrency=1), clerk=LLM(tools=[steps.refund], **RAY))
    run = wide.start(agents, ["a", "b"], models={"default": model})
    first, second = run.result().get(WAIT).waiting
    run.approve(first.id)
    run.deny(second.id, "too much")
    assert completed(run.result().get(WAIT)) == ["REFUNDED 5", "The call was denied: too much"]


def test_an_approved_call_keeps_its_defaults_across_a_deploy(wide):
    models = {"default": ScriptedModel({"main": [call("pay", amount=5), lambda request: request.messages[-1].text]})}
    old, new = (topology(main=LLM(tools=[tool], **RAY)) for tool in (steps.pay_euros, steps.pay_dollars))
    (wait,) = wide.start(old, session="s", models=models).result().get(WAIT).waiting
    run = wide.resume(new, "s", models=models)
    run.approve(wait.id).get(WAIT)
    assert completed(run.result().get(WAIT)) == "5 EUR"


def test_tokens_stream_and_a_retryable_error_is_retried(wide):
    replies = iter([tellask.ModelError("busy", throttled=True, retry_after=0), "one two three"])
    with wide.subscribe("s", tokens=True) as subscription:
        wide.publish("s", "ready")
        stream = iter(subscription)
        next(stream)
        finish(wide, topology(main=LLM(**RAY)), session="s", model=ScriptedModel(lambda request: next(replies)))
        seen = []
        while (event := next(stream)).kind != "run_finished":
            seen.append(event)
    assert "".join(event.text for event in seen if event.kind == "token") == "one two three"
    assert [event.retrying for event in seen if event.kind == "model_failed"] == [True]


def test_fallback_caching_reasoning_and_a_request_that_is_too_long_work_on_a_worker(wide):
    class Backup:
        def __init__(self):
            self.requests = []

        async def respond(self, request, report):
            self.requests.append(request)
            report(tellask.Reasoning("Hm."))
            if len(request.messages) == 1:
                return tellask.Reply((call("echo", input="x" * 50_000),))
            if len(request.messages[-1].text) > 20_000:
                raise tellask.ModelError("too long", overflow=True)
            return tellask.Reply((tellask.Text("Done."),), usage=tellask.Usage(10, 0, cached_tokens=10))

    price = tellask.Price(input=1e6, cached_input=1e5)
    specs = {
        "default": tellask.ModelSpec(provider="openai", name="a", fallback="backup", max_retries=0),
        "backup": tellask.ModelSpec(provider="openai", name="b", cache=True, price=price),
    }
    agents = topology(
        main=LLM(instruction="Be long. " * 999, calls=["echo"], **RAY), echo=lambda ctx, input: input, models=specs
    )
    models = {"default": ScriptedModel({"main": tellask.ModelError("down", retryable=True)}), "backup": Backup()}
    with wide.subscribe("s", reasoning=True) as subscription:
        wide.publish("s", "ready")
        next(subscription)
        result = wide.start(agents, session="s", models=models).result().get(WAIT)
        assert (completed(result), result.usage.cost) == ("Done.", 1)
        kinds = [event.kind for event in takewhile(lambda event: event.seq < result.seq, subscription)]
    assert (kinds.count("reasoning_token"), kinds.count("truncated")) == (3, 1)
    assert [request.cache for request in models["backup"].requests] == ["conversation"] * 3


def test_the_requests_of_workers_are_in_the_drivers_metrics(address):
    agents = topology(main=Map(agent="ask"), ask=LLM(**RAY))
    with serving(agents, models={"default": ScriptedModel({"ask": "two words"})}, system={"cluster": address}) as app:
        completed(finish(app.system, agents, ["a", "b", "c"]))
        figures = app.scrape()
    names = "output_tokens_total", "request_duration_seconds_count", "permit_wait_seconds_count"
    assert [figures(f"model_{name}", model="ScriptedModel") for name in names] == [6, 3, 3]


def test_a_models_own_exception_fails_the_agent_as_locally(wide, system):
    agents, model = topology(main=LLM(**RAY)), ScriptedModel({"main": KeyError(threading.Lock())})
    here, there = (finish(each, agents, model=model).error for each in (system, wide))
    assert (there.type, there.message, there.branch) == (here.type, here.message, here.branch)


def test_max_concurrency_holds_across_workers(wide):
    held, running, peak = Gate(), set(), []

    async def reply(request):
        running.add(request.branch)
        peak.append(len(running))
        await held.wait()
        await asyncio.sleep(0)
        running.remove(request.branch)
        return "ok"

    agents = topology(
        models={"default": tellask.ModelSpec(provider="openai", name="m", max_concurrency=3)},
        main=Map(agent="ask"),
        ask=LLM(**RAY),
    )
    run = wide.start(agents, ["x"] * 12, session="s", models={"default": ScriptedModel(reply)})
    wait_for_event(wide, "s", "prompted", 12)
    held.reached(3)
    held.open()
    assert completed(run.result().get(WAIT)) == ["ok"] * 12
    assert max(peak) == 3


def test_mcp_and_a2a_clients_run_on_the_worker(wide, system, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "a2a")
    from remote_agent import RemoteAgent

    remote = RemoteAgent()
    agents = tellask.Topology(
        mcp={"time": tellask.McpServer(command=[sys.executable, "-S", str(STUB)], cwd=str(tmp_path))},
        agents={
            "main": Sequence(steps=["far", "ask"], **RAY),
            "far": A2A(url=remote.url),
            "ask": LLM(tools=["mcp:time"]),
        },
    )
    model = ScriptedModel(lambda request: [request.messages[0].text, *(tool.name for tool in request.tools)])
    try:
        here, there = (completed(finish(each, agents, "hello", model=model)) for each in (system, wide))
    finally:
        remote.close()
    assert there == here


STUB = Path(__file__).parents[1] / "tools" / "mcp_stub.py"
FILES = {
    "t.yaml": "agents:\n  main: {kind: function, run: 'steps:main', placement: ray}\n",
    "steps.py": """
import msgspec
from helpers import NAME
class Box(msgspec.Struct):
    n: int
def main(ctx, box: Box):
    from pack import late
    return [NAME, late.plus(box.n)]
""",
    "pack/__init__.py": "",
    "pack/late.py": "from .deep import ONE\ndef plus(n): return n + ONE",
    "pack/deep.py": "ONE = 1",
}


def folder(path, **more):
    for name, text in (FILES | {f"{name}.py": text for name, text in more.items()}).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return tellask.load(path / "t.yaml")


def test_modules_reach_workers_that_have_no_files(wide, tmp_path):
    for name in ("one", "two"):
        agents = folder(tmp_path / name, helpers=f"NAME = {name!r}")
        wide.check(agents)
        shutil.rmtree(tmp_path / name)
        assert completed(finish(wide, agents, {"n": 1})) == [name, 2]


def test_code_that_a_worker_cannot_load_pauses_the_run(wide, tmp_path):
    agents = folder(tmp_path, helpers=f"import os\nassert os.getpid() == {os.getpid()}, 'not here'\nNAME = 1")
    result = finish(wide, agents, {"n": 1})
    assert (result.status, result.error.type) == ("paused", "CodeUnavailable")
    assert "not here" in result.error.message


USERS = topology(
    main=Parallel(branches=["each", "local"]),
    each=Map(agent="use"),
    use=Function(run=steps.use_deps, **RAY),
    local=steps.use_deps,
)


@pytest.mark.parametrize("factory", [steps.make_deps, steps.make_deps_async])
def test_each_process_makes_its_deps_once(wide, factory):
    own = [factory.__name__, True, 1]
    for _ in range(2):
        result = finish(wide, USERS, [0] * 4, deps=PerWorker(factory, factory.__name__))
        assert completed(result) == {"each": [own] * 4, "local": own}


def test_a_recipe_stays_the_same_when_what_its_factory_refers_to_changes(wide):
    changing = []

    def factory():
        return [len(changing), os.urandom(8).hex()]

    agents = topology(main=Map(agent="use"), use=Function(run=lambda ctx, _: ctx.deps, **RAY))
    first = completed(finish(wide, agents, [0, 0], deps=PerWorker(factory, local=None)))
    changing.append(1)
    assert sorted(completed(finish(wide, agents, [0, 0], deps=PerWorker(factory, local=None)))) == sorted(first)


def test_a_frozen_worker_is_replaced_and_a_busy_one_is_not(address, tmp_path):
    with tellask.System("memory", cluster=tellask.Cluster(address, workers=1, lease=2)) as system:
        busy = finish(system, topology(main=Function(run=steps.hog, **RAY)), 5)
        (first,) = (event.data for event in events(system, busy.session, "emitted"))
        assert completed(busy) == first
        frozen = finish(system, topology(main=Function(run=steps.freeze_once, **RAY)), str(tmp_path / "pid"))
        assert completed(frozen) != first == int((tmp_path / "pid").read_text())
        with suppress(ProcessLookupError), open(os.pidfd_open(first)) as ended:
            assert select.select([ended], [], [], WAIT)[0]


def test_deps_that_a_worker_cannot_make_pause_the_run(wide, tmp_path):
    deps = PerWorker(steps.deps_from, tmp_path / "label", local=steps.make_deps("given"))
    result = finish(wide, USERS, [0], deps=deps)
    assert (result.status, result.error.type) == ("paused", "DepsUnavailable")
    (tmp_path / "label").write_text("mended")
    assert completed(wide.resume(USERS, result.session, deps=deps).result().get(WAIT))["each"] == [["mended", True, 1]]


def test_a_streaming_maps_items_run_on_workers_and_outlive_one(wide, system, gate):
    def streamed(results, port):
        lock = threading.Lock()  # Neither the source nor the sink has to travel.
        main = Map(agent="item", source=lambda *_: lock and items(port), sink=lambda _, r: lock and results.append(r))
        return EVERY_KIND.replace(agents={**EVERY_KIND.agents, "main": main})

    expected, got = [], []
    here = finish(system, streamed(expected, None), model=ScriptedModel(JUDGE))
    run = wide.start(streamed(got, gate.port), models={"default": ScriptedModel(JUDGE)})
    gate.reached().kill()
    gate.reached().open()
    there = run.result().get(WAIT)
    assert (completed(there), there.state, got) == ({"items": 8, "failed": 0}, here.state, expected)


def test_an_isolated_item_is_the_task_on_a_worker_too(wide):
    from tellask.runtime.cluster.driver.channel import CACHE_ENTRIES  # It needs Ray.

    results, count = [], 2 * CACHE_ENTRIES + 10
    main = Map(agent="work", sink=lambda ctx, result: results.append(result), isolate=True)
    result = finish(wide, topology(main=main, work=Function(run=steps.task_and_place, **RAY)), list(range(count)))
    tasks, places = zip(*results, strict=True)
    assert (tasks, result.state, os.getpid() in places) == (tuple(range(count)), {}, False)


def test_a_streaming_map_is_refused_on_a_worker(wide):
    agents = topology(main=Sequence(steps=["each"], **RAY), each=Map(agent="work", sink=print), work=steps.where)
    with pytest.raises(Refused, match="the map 'each' has a `source` or a `sink`, so it cannot run on a worker"):
        wide.start(agents, [1])


def test_what_cannot_travel_is_refused_at_the_start(wide, address):
    lock = threading.Lock()

    def locked(ctx, input):
        return lock.locked()

    class Local(msgspec.Struct):
        n: int

    with pytest.raises(Refused, match=r"'main' has `placement: ray`, but the agent 'inner' cannot travel.*lock"):
        wide.start(topology(main=Sequence(steps=["inner"], **RAY), inner=locked))
    with pytest.raises(Refused, match=r"'use' runs on the cluster.*PerWorker"):
        wide.check(USERS, deps={})
    with pytest.raises(Refused, match="the factory of deps cannot travel"):
        wide.start(USERS, deps=PerWorker(steps.make_deps, lock))
    models = {"default": ScriptedModel({})}
    with pytest.raises(Refused, match="the Struct Local"):
        wide.start(topology(main=LLM(output=Local, **RAY)), models=models)
    hook = steps.Shout()
    hook.lock = lock
    with tellask.System("memory", cluster=address, hooks=[hook]) as other, pytest.raises(Refused, match="hook Shout"):
        other.check(topology(main=LLM(**RAY)), models)
    unreached = topology(main=Sequence(steps=["inner", "far"]), inner=locked, far=Function(run=steps.where, **RAY))
    assert completed(finish(wide, unreached)) != os.getpid()


def test_a_system_spreads_its_workers_and_closing_ends_them_and_leaves_the_run_resumable(wide, address, gate, tmp_path):
    agents = topology(main=Function(run=steps.gated, **RAY))
    with tellask.System(tmp_path / "runs.db", cluster=address) as other:
        nodes = topology(main=Map(agent="node"), node=Function(run=steps.node, **RAY))
        for each in (other, wide):
            assert len(set(completed(finish(each, nodes, [0, 0])))) == 2
        run = other.start(agents, gate.port, session="s")
        gate.reached()._line.settimeout(WAIT)
    assert run.result().get(WAIT).status == "interrupted"
    assert gate._line.recv(1) == b""
    gate.open()
    with tellask.System(tmp_path / "runs.db") as local:
        run = local.resume(agents, "s")
        gate.reached().open()
        assert completed(run.result().get(WAIT)) == os.getpid()
    completed(finish(wide, agents))


SCRIPT = """
import dataclasses, os, socket, sys, ray, tellask
@dataclasses.dataclass
class Box:
    n: int
def main(ctx, box: Box):
    return [box.n, os.environ["GREETING"], os.path.exists("sent.txt")]
agents = tellask.Topology(agents={"main": tellask.Function(run=main, placement="ray")})
def run(address, **more):
    cluster = tellask.Cluster(address, workers=1, runtime_env={"env_vars": {"GREETING": "hi"}, **more})
    with tellask.System("memory", cluster=cluster) as system:
        result = system.start(agents, {"n": 1}).result().get(60)
    print(result.status, result.error.type if result.error else result.output, ray.is_initialized())
with socket.socket() as closed:
    closed.bind(("127.0.0.1", 0))
    nowhere = "127.0.0.1:%d" % closed.getsockname()[1]
    run(nowhere)
    run(sys.argv[1], working_dir="missing")
    run(sys.argv[1], working_dir="data")
    ray.init(address=sys.argv[1])
    run("auto")
    run("auto", working_dir="data")
    run(nowhere)
"""


def test_a_script_connects_only_if_its_host_has_not_and_pauses_if_it_cannot(address, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/sent.txt").touch()
    command = [sys.executable, "-c", SCRIPT, address]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.stdout.splitlines() == [
        "paused ClusterUnavailable False",
        "paused ClusterUnavailable False",
        "completed [1, 'hi', True] False",
        "completed [1, 'hi', False] True",
        "paused ClusterUnavailable True",
        "paused ClusterUnavailable True",
    ], done.stderr


def test_waits_cancels_and_patches_on_a_worker_replay_as_they_ran(wide):
    hurry = Function(run=steps.hurry, calls=["never", "double"], **RAY)
    run = wide.start(topology(main=hurry, never=steps.never, double=steps.double), session="s")
    assert run.result().get(WAIT).status == "waiting"
    run.send("go", "main").get(WAIT)
    done, *rest = seen = completed(run.result().get(WAIT))
    assert (sorted(done), rest) == ([3, 4], [0, [True, True, True], True])
    assert [event.data for event in events(wide, "s", "emitted")] == [seen]
    kinds = Counter(event.kind for event in events(wide, "s"))
    assert (kinds["timer_fired"], kinds["effect_cancelled"], kinds["patched"]) == (1, 3, 1)


def test_a_placed_agent_tells_sleeps_and_asks_and_a_placed_handler_has_its_key(address):
    agents = topology(
        main=Function(run=steps.buy, tells=["stock"], asks=["stock"], **RAY),
        stock=tellask.Entity(agent="keep"),
        keep=Function(run=steps.keep_stock, **RAY),
    )
    with tellask.System("memory", cluster=address, clock=(clock := VirtualClock())) as system:
        run = system.start(agents, "A1", session="s")
        system.idle().get(WAIT)
        assert system.info("s").get(WAIT).asleep
        clock.advance(3600).get(WAIT)
        buyer, (handler, key, left) = completed(run.result().get(WAIT))
        assert (key, left) == ("A1", 4)
        assert os.getpid() not in (buyer, handler)
        check_logs(system)


def test_a_worker_refuses_a_record_that_would_change_on_its_way_to_the_driver(wide):
    def take(ctx, input: steps.Doubled):
        return input.n

    agents = topology(main=Sequence(steps=["make", "take"]), make=Function(run=steps.make_doubled, **RAY), take=take)
    error = finish(wide, agents, 1).error
    assert (error.type, error.branch) == ("NotJSON", "main/make")


def test_placed_agents_reuse_answers(wide):
    agents = topology(main=Map(agent="votes"), votes=Map(agent="ask", **RAY), ask=LLM())
    first = finish(wide, agents, [["q", "q"]], model=ScriptedModel(lambda request: request.branch))
    model = ScriptedModel({"ask": "new"})
    again = finish(wide, agents, [["r"], ["q", "q"]], model=model, reuse=first.session)
    assert (completed(again), again.reused, len(model.requests)) == ([["new"], *first.output], 2, 1)


def test_agents_on_workers_see_and_stream_the_same_masked_values_as_here(address):
    (secret, strings), (_, patterns) = KINDS.values()
    outcomes, agents = [], leaky(with_entity=False, **RAY)
    for cluster in (None, address):
        with tellask.System(
            "memory", {"default": Leaker(secret)}, secrets=strings + patterns, cluster=cluster
        ) as system:
            with system.subscribe("s", tokens=True, reasoning=True) as subscription:
                run = system.start(agents, secret, session="s", state={"given": secret}, deps=PerWorker(str, secret))
                result = see_through(run, secret)
                streamed = list(takewhile(lambda event: event.kind != "run_finished", subscription))
            assert "".join(event.text for event in streamed if event.kind == "token") == completed(result)
            assert not shows([streamed, result])
            outcomes.append((result.output, result.state))
    assert outcomes[0] == outcomes[1]


def test_a_history_a_clients_tool_and_an_edited_approval_reach_a_worker(address, tmp_path):
    see_chat_through(lambda: tellask.System(tmp_path / "db", cluster=address), **RAY)
