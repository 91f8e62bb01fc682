"""The routes that the page has brought: topologies, the inbox, commands that name a run, and its own stream."""

import asyncio
import sqlite3
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice

import pytest
from served import CLERK, SHOP, WORK
from starlette.testclient import TestClient
from support import WAIT, Gate, finish, topology, wait_for_event
from support.servers import sse

import tellask
from tellask.runtime.server.routes import inbox
from tellask.testing import ScriptedModel, call


def app(*topologies, store="memory", model=CLERK, **options):
    system = tellask.System(store, {"default": model})
    return tellask.App(*topologies or (WORK, SHOP), system=system, a2a=False, grace=0, **options)


@pytest.fixture
def client():
    with ExitStack() as stack:
        yield lambda agents, **options: stack.enter_context(TestClient(agents, **options))


def run(http, name, session, input=None, **options):
    return http.post("/runs?wait=true", json={"topology": name, "session": session, "input": input}, **options).json()


def pages(http, **query):
    found = [http.get("/inbox", params=query).json()]
    while after := found[-1]["next"]:
        found.append(http.get("/inbox", params=query | {"after": after}).json())
    return [[(each["session"], each["branch"]) for each in page["waiting"]] for page in found]


def test_a_topology_has_its_drawing_and_the_schema_of_what_its_root_passes_on(client):
    @dataclass
    class Line:
        count: int

    def total(ctx, lines: list[Line]):
        return None

    shop = topology(main=tellask.Sequence(steps=["each"]), each=tellask.Map(agent="total"), total=total)
    http = client(app(shop, SHOP))
    first = http.get("/topologies?limit=1").json()
    (drawn,) = first["topologies"]
    assert [(node["id"], node["role"]) for node in drawn["nodes"]] == [
        ("main", "flow"),
        ("each", "flow"),
        ("total", "code"),
    ]
    assert drawn["edges"][0] == {"source": "main", "target": "each", "label": "step 1", "dynamic": False}
    assert drawn["input_schema"]["items"]["items"]["required"] == ["count"]
    second = http.get("/topologies", params={"offset": first["next"]}).json()
    assert ([(each["name"], each["input_schema"]) for each in second["topologies"]], second["next"]) == (
        [("shop", None)],
        None,
    )


def test_a_secret_is_masked_in_a_drawing_and_in_a_schema(client):
    @dataclass
    class Login:
        key: str = "hunter2-hunter2"

    def enter(ctx, login: Login):
        return None

    door = topology(main=tellask.Function(run=enter, description="Uses hunter2-hunter2."))
    http = client(tellask.App(door, system=tellask.System("memory", secrets=["hunter2-hunter2"]), a2a=False))
    text = http.get("/topologies").text
    assert (text.count("[masked]"), "hunter2" in text) == (2, False)


def test_the_inbox_asks_a_session_with_no_wait_again_only_when_its_log_has_grown(client, monkeypatch):
    gate, asked = Gate(), []

    async def slow(ctx, input):
        await ctx.step(gate.wait)
        await ctx.receive()

    http = client(agents := app(job := topology(main=slow)))
    started = agents.system.start(job, session="s")
    gate.reached()
    wait_for_event(agents.system, "s", "step_started")
    status = agents.system.status
    monkeypatch.setattr(agents.system, "status", lambda session: asked.append(session) or status(session))
    assert (pages(http), pages(http), asked) == ([[]], [[]], ["s"])
    gate.open()
    started.result().get(WAIT)
    assert pages(http) == [[("s", "main")]]


def test_the_hosts_rules_and_a_drain_apply_to_topologies_and_the_inbox(client):
    def authorize(request, action, session):
        return "ann" if action == "start" or session in ("@topology:shop", "open") else None

    agents = app(tenant=lambda request: request.headers.get("tenant"), authorize=authorize)
    http = client(agents, headers={"tenant": "a"})
    for tenant, session in (("a", "open"), ("a", "hidden"), ("b", "open")):
        run(http, "shop", session, tenant, headers={"tenant": tenant})
    assert [each["name"] for each in http.get("/topologies").json()["topologies"]] == ["shop"]
    page = http.get("/inbox").json()
    assert ([(each["session"], each["input"]) for each in page["waiting"]], page["user"]) == ([("open", "a")], "ann")
    assert http.get("/inbox?session=hidden").status_code == 403
    within_hidden = inbox._Position("waiting", 0, "hidden", 1).encode()
    assert http.get("/inbox", params={"after": within_hidden}).json()["waiting"] == []
    assert http.get("/inbox?after=nonsense").status_code == 400
    assert [http.get(path, headers={"tenant": ""}).status_code for path in ("/topologies", "/inbox")] == [401, 401]
    agents.drain().get(WAIT)
    assert [http.get(path).status_code for path in ("/topologies", "/inbox")] == [503, 503]


def test_the_inbox_is_paged_within_a_session_and_across_statuses(client, shared, monkeypatch):
    async def busy(ctx, input):
        await asyncio.gather(ctx.receive(), ctx.receive(), ctx.step(asyncio.sleep, 3600))

    model = ScriptedModel(lambda request: [call("pay", amount=amount) for amount in (1, 2, 3)])
    http = client(agents := app(SHOP, WORK, topology(main=busy), store=shared, model=model))
    run(http, "work", "done", [])
    run(http, "work", "listens", [["receive", None]])
    run(http, "shop", "pays")
    http.post("/runs", json={"topology": "topology", "session": "busy"})
    wait_for_event(agents.system, "busy", "step_started")
    everything = [*(("pays", f"clerk/pay#{n}") for n in (1, 2, 3)), ("listens", "main"), ("busy", "main")]
    assert pages(http) == [everything]
    assert pages(http, limit=2) == [everything[:2], everything[2:4], everything[4:]]
    assert pages(http, limit=2, session="pays") == [everything[:2], everything[2:3]]
    monkeypatch.setattr(inbox, "MAX_SESSIONS", 1)
    assert pages(http) == [everything[:3], everything[3:4], everything[4:], []]
    monkeypatch.setattr(inbox, "MAX_PAGE_BYTES", 1)
    assert [page for page in pages(http) if page] == [[each] for each in everything]


def test_a_request_has_what_the_model_said_and_a_long_input_is_cut(client):
    http = client(app(SHOP, model=ScriptedModel(lambda request: ["It is due.", call("pay", amount=5)])))
    run(http, None, "s", "é" * 9000)
    (found,) = http.get("/inbox").json()["waiting"]
    context = [found[key] for key in ("kind", "agent", "tool", "args", "said", "input_is_cut")]
    assert context == ["approval", "clerk", "pay", {"amount": 5}, "It is due.", True]
    assert found["input"] == '"' + "é" * 4095


@pytest.mark.logs_errors
def test_a_damaged_session_is_named_and_hides_no_other(client, tmp_path):
    with tellask.System(store := tmp_path / "runs.db") as system:
        for session in ("damaged", "sound"):
            finish(system, SHOP, session=session, model=CLERK)
    with closing(sqlite3.connect(store)) as database, database:
        database.execute("UPDATE events SET checksum = checksum + 1 WHERE session = (SELECT min(session) FROM events)")
    page = client(app(store=store)).get("/inbox").json()
    assert ([each["session"] for each in page["waiting"]], page["damaged"]) == (["sound"], ["damaged"])


def test_a_command_for_an_earlier_run_leaves_the_last_one_alone(client):
    http = client(app())
    old = run(http, "shop", "s")
    http.post("/sessions/s/cancel")
    (wait,) = run(http, "shop", "s")["waiting"]
    for command in ("cancel", "pause"):
        assert http.post(f"/sessions/s/{command}", json={"run": old["run"]}).json()["run"] == old["run"]
    for command, body in (("resume", {}), ("approve", {"id": wait["id"]}), ("deny", {"id": wait["id"]})):
        assert http.post(f"/sessions/s/{command}", json={"run": old["run"], **body}).status_code == 409
    assert http.get("/sessions/s").json()["waiting"] == [wait]


def test_the_pages_stream_says_when_its_log_is_another(listen):
    http = listen(app())
    run(http, "shop", "s")
    last = http.get("/sessions/s/events").json()["events"][-1]
    for plan in ([], [["emit", 20]]):
        http.delete("/sessions/s")
        run(http, "work", "s", plan)
        response = http.get("/sessions/s/timeline/stream", params={"after": last["seq"], "time": last["time"]})
        assert [event for _, event in sse(response)] == [{"kind": "replaced"}]


def test_the_pages_stream_waits_for_a_new_session_only_if_that_is_served(listen):
    http = listen(agents := app(SHOP))
    assert http.get("/sessions/s/timeline/stream").status_code == 404
    with http.stream("GET", "/sessions/s/timeline/stream?new=true") as response:
        run(http, "shop", "s")
        assert [event["kind"] for _, event in islice(sse(response), 1)] == ["run_started"]
    with http.stream("GET", "/sessions/other/timeline/stream?new=true") as response:
        finish(agents.system, WORK, [], session="other")
        assert list(sse(response)) == []
    assert http.get("/sessions/other/timeline/stream?new=true").status_code == 404
