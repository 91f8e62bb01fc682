"""Entities and sleeping runs over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from openapi_spec_validator import validate
from served import CLERK, leak, pay
from support import WAIT, Gate, topology, wait_for_event
from support.entities import Handler, collect, entities

import tellask
from tellask.testing import VirtualClock

NOW, DAY = 1_900_000_000, 86400
KEYS = ["a/b", "a:b", "100%", "%2F", "..", "x/../y", "blå 雪?#", "b:@entity:shop:clerk:k", "雪" * 200]


async def count(ctx, amount: int):
    return [ctx.key, amount, ctx.deps]


async def nap(ctx, seconds):
    await ctx.sleep(seconds)
    return "rested"


async def fail(ctx, message):
    await ctx.step(leak)


async def order(ctx, key):
    return await ctx.ask("napper", DAY, key=key, timeout=2 * DAY)


SHOP = entities(
    root="main",
    main=tellask.Function(run=order, asks=["napper"]),
    box=Handler(collect, max_mailbox=3, keep="1d"),
    counter=Handler(count),
    napper=Handler(nap),
    leaky=Handler(fail),
    clerk=Handler(tellask.LLM(tools=[pay])),
)
DEPOT = entities(name="depot", box=Handler(collect), shelf=Handler(collect))


@pytest.fixture
def clock():
    return VirtualClock(NOW)


@pytest.fixture
def serve(clock, listen):
    with ExitStack() as stack:

        def serve(*topologies, store="memory", **options):
            system = tellask.System(store, {"default": CLERK}, clock=clock)
            app = tellask.App(*topologies or [SHOP], system=system, **{"a2a": False, "grace": 0, **options})
            http = listen(app)
            http.app = app
            assert http.get("/ready").is_success
            stack.callback(app.drain)
            return http

        yield serve


def idle(http):
    http.app.system.idle().get(WAIT)


def refusal(response):
    return response.status_code, response.json()["error"]["type"]


def escaped(text):
    return quote(text, safe="").replace(".", "%2E")


def by_header(request):
    return request.headers.get("tenant")


def test_an_entity_is_steered_through_every_route(serve, clock):
    http, box = serve(), "/entities/box/k"
    assert http.post(f"{box}/tell", json={"message": "a"}).json() == {"session": "@entity:shop:box:k"}
    assert http.post(f"{box}/ask", json={"message": "b"}).json()["output"] == 2
    http.post(f"{box}/tell", json={"message": "at", "at": "2030-03-17T19:46:40+01:00"})
    http.post(f"{box}/tell", json={"message": "after", "after": 60})
    http.post(f"{box}/tell", json={"message": "tick", "cron": "0 7 * * *", "timezone": "Europe/Oslo", "name": "n"})
    assert refusal(full := http.post(f"{box}/tell", json={})) == (429, "MailboxFull")
    assert full.headers["retry-after"] == "1"
    page = http.get(f"{box}/pending?limit=2").json()
    assert [(each["data"], each["due"] - NOW) for each in page["messages"]] == [("after", 60), ("at", 3600)]
    assert page["more"]
    assert [http.post(f"{box}/unschedule", json={"name": "n"}).json()["removed"] for _ in "12"] == [True, False]
    clock.advance(3600).get(WAIT)
    assert http.get(box).json()["state"] == {"seen": ["a", "b", "after", "at"]}

    http.post(f"{box}/tell", json={"message": "boom"})
    idle(http)
    (failed,) = http.get(f"{box}/failed").json()["messages"]
    assert failed["error"] == {"type": "ValueError", "message": "it went off", "branch": "on_box"}
    assert http.post(f"{box}/resend", json={"id": failed["id"]}).status_code == 200
    idle(http)
    assert [each["failures"] for each in http.get(f"{box}/failed").json()["messages"]] == [2]
    assert [(each["key"], each["failed"]) for each in http.get("/entities").json()["entities"]] == [("k", 1)]
    assert http.post(f"{box}/discard", json={"id": failed["id"]}).json() == {"removed": True}
    assert http.post(f"{box}/resend", json={"id": failed["id"]}).status_code == 409
    assert http.delete(box).status_code == 204
    assert (http.get(box).json()["state"], http.get("/entities").json()["entities"]) == ({}, [])


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("bxo/k/tell", {}, 404, "did you mean 'box'"),
        (f"box/{'k' * 201}/tell", {}, 400, "200 characters"),
        ("box/a%0Ab/tell", {}, 400, "U+000A"),
        ("box/%FF/tell", {}, 400, "UTF-8"),
        ("box/k/tell", {"cron": "often"}, 400, "often"),
        ("box/k/tell", {"after": 1, "at": 2}, 400, "only one"),
        ("box/k/tell", {"at": "2030-01-01T00:00:00"}, 400, "no time zone"),
        ("box/k/ask", {"after": 1}, 400, "after"),
        ("box/k/ask", {"timeout": -1}, 400, "timeout"),
        ("box/k/tell?topology=other", {}, 404, "other"),
        ("counter/k/ask", {"message": "five"}, 400, "annotation"),
        ("box/k/tell", {"message": "x" * 1000}, 413, "500 bytes"),
    ],
)
def test_a_bad_request_is_explained_and_sends_nothing(serve, path, body, status, cause):
    http = serve(max_body_bytes=500)
    answer = http.post(f"/entities/{path}", json=body)
    assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True), answer.text
    assert http.get("/entities").json()["entities"] == []


def test_a_handlers_failure_has_no_traceback_or_secret_and_a_timeout_withdraws_nothing(serve, clock):
    http = serve()
    http.post("/entities/leaky/k/tell")
    answer = http.post("/entities/leaky/k/ask")
    assert refusal(answer) == (422, "OSError")
    for each in (answer, http.get("/entities/leaky/k/failed"), http.get("/sessions/@entity:shop:leaky:k/events")):
        assert "shop:...@db" in each.text
        assert "hunter2" not in each.text
        assert "Traceback" not in each.text
    again = {"Idempotency-Key": "1"}
    late = http.post("/entities/napper/k/ask", json={"message": 60, "timeout": 0}, headers=again)
    assert refusal(late) == (504, "TimeoutError")
    clock.advance(60).get(WAIT)
    assert http.post("/entities/napper/k/ask", json={"message": 60}, headers=again).json()["output"] == "rested"


def test_an_idempotency_key_counts_once_for_each_entity_of_each_tenant(serve):
    http = serve(tenant=by_header)
    for tenant, key in [("a", "k"), ("a", "l"), ("b", "k")]:
        headers, path = {"tenant": tenant, "Idempotency-Key": "1"}, f"/entities/box/{key}"
        for _ in "12":
            http.post(f"{path}/tell", json={"message": "told"}, headers=headers)
            assert http.post(f"{path}/ask", json={"message": "asked"}, headers=headers).json()["output"] == 2


@pytest.mark.slow
def test_the_token_the_drain_and_the_description_cover_the_routes(serve):
    http = serve(token="t")
    assert http.post("/entities/box/k/tell").status_code == http.get("/entities").status_code == 401
    http.headers["Authorization"] = "Bearer t"
    validate(described := http.get("/openapi.json").json())
    names = [each["name"] for each in described["paths"]["/entities/{entity}/{key}/ask"]["post"]["parameters"]]
    assert names == ["entity", "key", "Idempotency-Key", "topology"]
    http.app.drain()
    assert http.post("/entities/box/k/tell").status_code == 503


def test_several_topologies_are_told_apart_and_a_listing_is_paged_by_what_may_be_read(serve):
    asked = []

    def authorize(request, action, session):
        asked.append((action, session))
        return action != "read" or "hidden" not in session

    http = serve(SHOP, DEPOT, authorize=authorize)
    assert "shop, depot" in http.post("/entities/box/k/tell").json()["error"]["message"]
    for path in ["shelf/a/ask", *(f"shelf/hidden{n}/ask" for n in range(5)), "shelf/z/ask", "box/k/ask?topology=shop"]:
        assert http.post(f"/entities/{path}").status_code == 200
    assert asked[0] == ("ask", "@entity:depot:shelf:a")
    pages, after = [], ""
    while after is not None:
        page = http.get("/entities", params={"limit": 1, "after": after}).json()
        pages, after = [*pages, [each["key"] for each in page["entities"]]], page["next"]
    assert pages == [["a"], ["z"], ["k"]]
    assert [each["key"] for each in http.get("/entities?topology=shop").json()["entities"]] == ["k"]
    assert [each["key"] for each in http.get("/entities?entity=shelf").json()["entities"]] == ["a", "z"]
    assert "no root" in http.post("/runs", json={"topology": "depot"}).json()["error"]["message"]


@pytest.mark.slow
def test_whatever_its_key_an_entity_is_read_and_approved_by_its_own_tenant_only(serve, shared):
    long, deps = "t" * 300, "{} {}".format
    http = serve(store=shared, tenant=by_header, deps=deps)
    untenanted, own = serve(store=shared, deps=deps), {"tenant": long}
    for key in KEYS:
        session = http.post(f"/entities/clerk/{escaped(key)}/tell", json={"message": "Pay."}, headers=own).json()[
            "session"
        ]
        assert session == f"@entity:shop:clerk:{key}"
        wait_for_event(http.app.system, f"{long}:{session}", "run_suspended")
        path = f"/sessions/{escaped(session)}"
        decision = {"id": http.get(path, headers=own).json()["waiting"][0]["id"]}
        for client, headers in [(http, {"tenant": "b"}), (http, {"tenant": f"{long}:"}), (untenanted, {})]:
            for name in (session, f"{long}:{session}"):
                other = f"/sessions/{escaped(name)}"
                answers = [client.get(other + end, headers=headers) for end in ("", "/events", "/timeline/stream")]
                answers += [client.post(f"{other}/approve", json=decision, headers=headers)]
                answers += [client.delete(other, headers=headers)]
                assert {each.status_code for each in answers} <= {400, 404}
        assert http.post("/runs", json={"session": session}, headers=own).status_code == 409
        assert untenanted.post("/runs", json={"session": f"{long}:{session}"}).status_code == 409
        assert http.post(f"{path}/approve", json=decision, headers=own).status_code == 200
        assert http.get(f"{path}?wait=true", headers=own).json()["output"] == f"paid 5 from {long} {session}"
    assert sorted(each["key"] for each in http.get("/entities", headers=own).json()["entities"]) == sorted(KEYS)
    assert http.get("/entities", headers={"tenant": "b"}).json()["entities"] == []
    assert untenanted.get("/sessions").json()["sessions"] == untenanted.get("/entities").json()["entities"] == []


def test_a_run_asks_its_own_tenants_entity_and_its_document_says_what_it_waits_for(serve, clock):
    http = serve(tenant=by_header)
    http.headers["tenant"] = "a"
    http.post("/runs", json={"session": "s", "input": "k"})
    idle(http)
    run = http.get("/sessions/s").json()
    shown = [(each["kind"], each["until"], each["entity"], each["key"]) for each in run["waiting"]]
    assert (run["status"], shown) == ("running", [("answer", NOW + 2 * DAY, "napper", "k")])
    listed = {each["session"]: each["asleep"] for each in http.get("/sessions").json()["sessions"]}
    assert listed == {"s": True, "@entity:shop:napper:k": True}
    clock.advance(DAY)
    assert http.get("/sessions/s?wait=true").json()["output"] == "rested"


@pytest.mark.slow
def test_sleeping_runs_leave_room_and_wake_after_a_restart_as_live_ones(serve, clock, tmp_path):
    gate, store = Gate(), tmp_path / "store.db"

    async def remind(ctx, seconds):
        await ctx.sleep(seconds)
        await ctx.step(gate.wait)

    reminders = topology(main=remind)
    http = serve(reminders, store=store, max_live_runs=5)
    for session in "abcdefg":
        assert http.post("/runs", json={"session": session, "input": DAY}).status_code == 200
        idle(http)
    http.app.drain().get(WAIT)

    http = serve(reminders, store=store, max_live_runs=5)
    advanced = clock.advance(DAY)
    gate.reached(5)
    assert http.post("/runs", json={"input": 0}).status_code == 429
    assert sum(each["asleep"] for each in http.get("/sessions").json()["sessions"]) == 2
    assert {http.get(f"/sessions/{session}").json()["status"] for session in "abcdefg"} == {"running"}
    gate.open()
    advanced.get(WAIT)
    assert {http.get(f"/sessions/{session}?wait=true").json()["status"] for session in "abcdefg"} == {"completed"}


def test_a_run_waits_for_its_turn_behind_one_that_sleeps(serve, clock):
    napping, arrived = topology(main=nap), Gate()
    arrived.open()
    http = serve(napping, deps=lambda tenant, session: arrived.block())
    http.post("/runs", json={"session": "s", "input": DAY})
    arrived.reached()
    idle(http)
    with pytest.raises(tellask.SessionBusy, match="is asleep"):
        http.app.system.start(napping, 0, session="s").result().get(WAIT)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(http.post, "/runs?wait=true", json={"session": "s", "input": 0})
        arrived.reached()
        clock.advance(DAY).get(WAIT)
        assert second.result(WAIT).json()["output"] == "rested"


def test_pages_and_streams_of_a_trimmed_log_begin_at_the_first_event_that_is_kept(serve, clock):
    http, path = serve(), "/sessions/@entity:shop:box:k"
    for message in "ab":
        http.post("/entities/box/k/ask", json={"message": message})
    clock.advance(2 * DAY).get(WAIT)
    (info,) = http.get("/sessions").json()["sessions"]
    kept = list(range(info["trimmed"] + 1, info["events"] + 1))
    assert kept[0] > 2
    seqs, after = [], 0
    while after is not None:
        page = http.get(f"{path}/events", params={"after": after, "limit": 2}).json()
        seqs, after = seqs + [each["seq"] for each in page["events"]], page["next"]
    assert seqs == kept
    for last in range(kept[0] + 2):
        lines = http.get(f"{path}/stream", headers={"Last-Event-ID": str(last)}).text.splitlines()
        assert [json.loads(line[6:])["seq"] for line in lines if line.startswith("data: ")] == [
            n for n in kept if n > last
        ]


def test_a2a_leaves_entities_out_and_says_what_a_sleeping_task_waits_for(serve, clock):
    def send(method, **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return http.post("/", json=body, headers={"A2A-Version": "1.0"}).json()

    assert serve(DEPOT, a2a=None).get("/.well-known/agent-card.json").status_code == 404
    http = serve(DEPOT, SHOP, a2a=True)
    assert http.get("/.well-known/agent-card.json").json()["name"] == "shop"
    assert http.get("/a2a/depot/.well-known/agent-card.json").status_code == 404
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "k"}]}
    id = send("SendMessage", message=message, configuration={"returnImmediately": True})["result"]["task"]["id"]
    idle(http)
    status = send("GetTask", id=id)["result"]["status"]
    assert status["state"] == "TASK_STATE_WORKING"
    assert status["message"]["parts"][0]["text"] == "main waits for an answer from napper/k."
    assert [task["id"] for task in send("ListTasks")["result"]["tasks"]] == [id]
    session = "@entity:shop:napper:k"
    assert "an entity's" in send("SendMessage", message=message | {"contextId": session})["error"]["message"]
    task = f"{session}:{http.get(f'/sessions/{session}').json()['run']}"
    assert send("GetTask", id=task)["error"]["code"] == send("CancelTask", id=task)["error"]["code"] == -32001
    clock.advance(DAY).get(WAIT)
    assert send("GetTask", id=id)["result"]["status"]["state"] == "TASK_STATE_COMPLETED"
