"""The app's routes, guard and recovery, under uvicorn on a thread of this process."""

from itertools import islice

import pytest
from fastapi import FastAPI, HTTPException
from openapi_spec_validator import validate
from served import CLERK, SHOP, WORK, leak
from starlette.testclient import TestClient
from support import WAIT, Gate, HookedStore, events, finish, holds, topology, wait_for_event
from support.servers import sse

import tellask
from tellask.testing import ScriptedModel


def app(*topologies, store="memory", **options):
    system = tellask.System(store, {"default": CLERK})
    return tellask.App(*topologies or (WORK, SHOP), system=system, **{"a2a": False, "grace": 0, **options})


def run(http, *plan, session="s", topology="work", wait=True, **options):
    body = {"topology": topology, "session": session, "input": plan}
    return http.post("/runs", json=body, params={"wait": wait}, **options)


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def test_a_conversation_is_steered_through_every_route(listen):
    http = listen(app(deps=lambda tenant, session: f"the till of {session}"))
    waiting = run(http, topology="shop").json()
    (wait,) = waiting["waiting"]
    assert (waiting["status"], wait["tool"], wait["args"]) == ("waiting", "pay", {"amount": 5})
    seq = http.post("/sessions/s/approve", json={"id": wait["id"], "by": "ops"}).json()["seq"]
    assert http.post("/sessions/s/approve", json={"id": wait["id"]}).json() == {"seq": seq}
    first = http.get("/sessions/s?wait=true").json()
    assert first["output"] == "paid 5 from the till of s"

    second = run(http, topology="shop").json()
    assert second["after"] == first["seq"]
    http.post("/sessions/s/deny", json={"id": second["waiting"][0]["id"], "reason": "twice"})
    assert http.get("/sessions/s?wait=true").json()["output"] == "The call was denied: twice"

    run(http, ["hang", None], wait=False)
    assert refusal(http.delete("/sessions/s")) == (409, "the session 's' has a live run; cancel it first")
    assert http.post("/sessions/s/pause?wait=true").json()["status"] == "paused"
    assert http.post("/sessions/s/send", json={"data": "later"}).status_code == 200
    assert http.get("/sessions/s").json()["status"] == "paused"
    assert http.post("/sessions/s/resume").json()["status"] == "running"
    assert http.post("/sessions/s/cancel").json()["status"] == "cancelled"

    log, after = [], 0
    while after is not None:
        page = http.get("/sessions/s/events", params={"after": after, "limit": 7}).json()
        log, after = log + page["events"], page["next"]
    assert [event["seq"] for event in log] == list(range(1, http.get("/sessions/s").json()["seq"] + 1))
    assert log[seq - 1]["by"] == "ops"
    assert (http.delete("/sessions/s").status_code, http.get("/sessions/s").status_code) == (204, 404)


def test_sessions_are_listed_by_status_and_prefix_a_page_at_a_time(listen):
    http = listen(app())
    for session in ("a1", "a2", "a3", "b1"):
        run(http, *[["receive", None]] * (session == "a2"), session=session)

    def names(**query):
        page = http.get("/sessions", params=query).json()
        return [each["session"] for each in page["sessions"]], page["next"]

    assert names(prefix="a", limit=2) == (["a3", "a2"], 2)
    assert names(prefix="a", limit=2, offset=2) == (["a1"], None)
    assert names(status="waiting") == (["a2"], None)


def test_a_repeated_idempotency_key_gives_the_same_run_with_or_without_a_session(listen):
    http = listen(app())
    for session in (None, "s"):
        first, again, other = (run(http, session=session, headers={"Idempotency-Key": key}).json() for key in "aab")
        assert first == again
        assert first["run"] != other["run"]


def test_tokens_come_on_request_and_have_no_id(listen):
    http = listen(app())
    id = run(http, topology="shop").json()["waiting"][0]["id"]
    with (
        http.stream("GET", "/sessions/s/stream?tokens=true") as with_tokens,
        http.stream("GET", "/sessions/s/stream") as without,
    ):
        http.post("/sessions/s/approve", json={"id": id})
        seen, plain = list(sse(with_tokens)), list(sse(without))
    assert "".join(event["text"] for id, event in seen if id is None) == "paid 5 from None"
    assert [each for each in seen if each[0]] == plain


def test_a_run_can_be_started_as_a_stream_that_has_its_first_tokens():
    system = tellask.System("memory", {"default": ScriptedModel({"clerk": "one two three"})})
    with TestClient(tellask.App(SHOP, system=system, a2a=False)) as http:
        response = http.post("/runs?tokens=true")
        seen = [event for _, event in sse(response)]
        assert http.get(f"/sessions/{response.headers['tellask-session']}").json()["seq"] == seen[-1]["seq"]
    assert "".join(event.get("text", "") for event in seen) == seen[-1]["output"] == "one two three"


@pytest.mark.parametrize(("query", "expected"), [("reasoning", ["reasoning_token"]), ("tokens", ["token"])])
def test_a_stream_has_reasoning_only_on_request(query, expected):
    class Thinker:
        async def respond(self, request, report):
            report(tellask.Reasoning("Hm."))
            report("Yes.")
            return tellask.Reply((tellask.Text("Yes."),))

    with TestClient(tellask.App(SHOP, system=tellask.System("memory", {"default": Thinker()}), a2a=False)) as http:
        assert [event["kind"] for id, event in sse(http.post(f"/runs?{query}=true")) if id is None] == expected


def test_a_message_that_is_repeated_with_its_key_arrives_once():
    with TestClient(app()) as http:
        run(http, ["receive", None], ["receive", None])
        seqs = [http.post("/sessions/s/send", json={"data": k}, headers={"Idempotency-Key": k}).json() for k in "aabb"]
        assert (seqs[0], seqs[2], http.get("/sessions/s?wait=1").json()["output"]) == (seqs[1], seqs[3], ["a", "b"])


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/runs", "{", 400, "truncated"),
        ("/runs", b"\xff", 400, "malformed"),
        ("/runs", '{"topology": "work", "inptu": 1}', 400, "unknown field `inptu`"),
        ("/runs", '{"topology": "work", "input": "\\ud800"}', 400, "does not fit"),
        ("/runs", "{}", 400, "say which topology to run; there are work, shop"),
        ("/runs", '{"topology": "../other.yaml"}', 404, "no topology '../other.yaml' is served"),
        ("/runs", '{"topology": "work", "session": "a/b"}', 400, "part of a URL"),
        ("/runs", '{"topology": "work", "session": ""}', 400, "1 to 512 printable characters"),
        ("/runs?wait=perhaps", "{}", 400, "wait"),
        pytest.param("/runs", '{"input": ' + "[" * 101, 400, "nested 100 deep", id="deep"),
        pytest.param("/runs", '{"input": "' + "x" * 2000, 413, "2,000 bytes at most", id="large"),
        pytest.param("/runs", [b"x" * 1500] * 2, 413, "2,000 bytes at most", id="chunked"),
        ("/sessions/nobody/send", '{"data": 1}', 404, "no session 'nobody'"),
    ],
)
def test_a_bad_request_is_told_why_and_starts_nothing(path, body, status, message):
    with TestClient(app(max_body_bytes=2000)) as http:
        got, said = refusal(http.post(path, content=iter(body) if isinstance(body, list) else body))
        assert (got, message in said) == (status, True), said
        assert http.get("/sessions").json()["sessions"] == []


def test_brackets_in_text_do_not_count_as_nesting():
    with TestClient(app()) as http:
        assert run(http, ['\\"[' * 500, "\\"], ["[" * 500, None]).json()["status"] == "completed"


def test_a_run_above_the_limit_gets_429_and_one_that_waits_does_not_count(listen):
    http = listen(app(max_live_runs=1))
    run(http, ["receive", None], session="waits")
    for _ in range(2):
        assert (
            run(http, ["hang", None], session="busy", wait=False, headers={"Idempotency-Key": "k"}).status_code == 200
        )
    for refused in (run(http), http.post("/sessions/waits/send", json={"data": 1})):
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert http.post("/sessions/busy/send", json={"data": 1}).status_code == 200
    http.post("/sessions/busy/cancel")
    assert run(http).json()["status"] == "completed"


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({}, {"Host": "[::1]:1"}, 200),
        ({}, {"Host": "rebound.example"}, 403),
        ({}, {"Host": "127.0.0.1.example"}, 403),
        ({}, {"Origin": "https://other.example"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({"origins": ["https://app.example"]}, {"Origin": "https://app.example"}, 200),
        ({"public": True}, {"Host": "agents.example"}, 200),
        ({"public": True}, {"Origin": "https://other.example"}, 403),
        ({"token": "t0k"}, {}, 401),
        ({"token": "t0k"}, {"Authorization": "Bearer t0"}, 401),
        ({"token": "t0k"}, {"Authorization": "bearer t0k", "Host": "agents.example"}, 200),
    ],
)
def test_who_is_let_in(options, headers, status):
    with TestClient(app(**options), "http://127.0.0.1") as http:
        assert http.get("/sessions", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"public": True, "token": "t0k"}, "`public` lets anyone call, and `token` only some"),
        ({"public": True, "tenant": print}, "`public` lets anyone call, and `tenant` only some"),
        ({"public": True, "authorize": print}, "`public` lets anyone call, and `authorize` only some"),
        ({"origins": ["https://app.example"], "token": "t0k"}, "`origins` is for an app with no `token`"),
        *(
            ({"origins": [each]}, "an origin is a scheme and a host")
            for each in ("*", "a.example", "http://a.example/")
        ),
    ],
)
def test_a_rule_of_access_that_would_do_nothing_is_refused(options, message):
    with pytest.raises(tellask.Refused, match=message):
        tellask.App(WORK, **options)


def test_an_unprotected_app_that_is_reached_on_another_address_refuses_whatever_the_host_header_says():
    with TestClient(app(), "http://192.0.2.1") as http:  # In process: no packet is sent.
        assert http.get("/sessions", headers={"Host": "localhost"}).status_code == 403


def test_probes_need_no_token_and_readiness_ends_with_the_drain():
    served = app(token="t0k")
    with TestClient(served, headers={"Authorization": "Bearer t0k"}) as http:
        assert [http.get(path, headers={"Authorization": ""}).status_code for path in ("/health", "/ready")] == [
            200
        ] * 2
        served.drain().get(WAIT)
        assert [each.status_code for each in (http.get("/health"), http.get("/ready"), run(http))] == [200, 503, 503]


@pytest.mark.parametrize("passes_lifespan", [True, False])
@pytest.mark.slow
def test_mounted_in_a_host_each_tenant_has_its_own_sessions_keys_and_deps(passes_lifespan):
    def tenant(request):
        if request.headers.get("tenant") == "banned":
            raise HTTPException(402, "pay first")
        return request.headers.get("tenant")

    agents = app(tenant=tenant, deps=lambda tenant, session: [tenant, session])
    host = FastAPI(lifespan=agents.lifespan if passes_lifespan else None)
    host.mount("/agents", agents)
    with TestClient(host, "http://shop.example/agents") as http:
        for name, session in (("a", "b:c"), ("a:b", "c")):
            headers = {"tenant": name, "Idempotency-Key": "k"}
            assert run(http, ["deps", None], session=session, headers=headers).json()["output"] == [[name, session]]
            assert [each["session"] for each in http.get("/sessions", headers=headers).json()["sessions"]] == [session]
        assert http.get("/sessions/c?the_hosts=own", headers={"tenant": "a"}).status_code == 404
        _, refused = (run(http, ["receive", None], headers={"tenant": "a"}) for _ in range(2))
        assert "the session 's' is waiting" in refused.text
        assert refusal(http.get("/sessions", headers={"tenant": "banned"})) == (402, "pay first")
        assert http.get("/sessions").status_code == 401
        description = http.get("/openapi.json").json()
        agents.drain().get(WAIT)
    validate(description)
    assert description["servers"] == [{"url": "/agents"}]


def test_the_host_decides_each_action_and_names_who_approved():
    async def authorize(request, action, session):
        return session != "secret" or action == "start" if action != "approve" else request.headers.get("manager")

    with TestClient(app(authorize=authorize)) as http:
        id = run(http, topology="shop").json()["waiting"][0]["id"]
        run(http, session="secret")
        assert [each["session"] for each in http.get("/sessions").json()["sessions"]] == ["s"]
        refused = [http.get(f"/sessions/secret{tail}") for tail in ("", "/events", "/stream")]
        refused += [http.post(f"/sessions/secret/{verb}") for verb in ("pause", "resume", "cancel")]
        refused += [http.delete("/sessions/secret"), http.post("/sessions/s/approve", json={"id": id})]
        assert {each.status_code for each in refused} == {403}
        seq = http.post("/sessions/s/approve", json={"id": id, "by": "ceo"}, headers={"manager": "m1"}).json()["seq"]
        assert http.get("/sessions/s/events").json()["events"][seq - 1]["by"] == "m1"


def test_sessions_of_other_topologies_in_the_store_are_out_of_reach(store):
    with tellask.System(store) as system:
        finish(system, topology(main=lambda ctx, _: "private"), session="s")
    with TestClient(app(store=store)) as http:
        assert (http.get("/sessions").json()["sessions"], http.get("/sessions/s").status_code) == ([], 404)
        assert run(http).status_code == 409


@pytest.mark.logs_errors
def test_a_fault_of_the_host_or_the_store_goes_to_the_log_and_not_to_the_client(caplog):
    def deps(tenant, session):
        assert session != "bug", "in /srv/shop.py"

    def before(batches):
        raise tellask.StoreError("/srv/runs.db is full")

    with TestClient(app(store=HookedStore(before=before), deps=deps)) as http:
        answers = [run(http, session=session) for session in ("bug", "s")]
    assert [(each.status_code, "/srv" in each.text) for each in answers] == [(500, False), (503, False)]
    assert "/srv/shop.py" in caplog.text
    assert "/srv/runs.db" in caplog.text


def test_interrupted_runs_are_resumed_a_few_at_a_time_with_their_deps_and_no_others_are(store):
    gate, live, most = Gate(), set(), []

    async def main(ctx, input):
        live.add(ctx.session)
        most.append(len(live))
        await (gate.wait() if ctx.deps else Gate().wait())
        live.discard(ctx.session)
        return ctx.deps

    agents, sessions = topology(main=main), [f"t:{n}" for n in range(5)]
    with tellask.System(store) as system:
        for session in [*sessions, "t:paused", "nobody's"]:
            system.start(agents, session=session)
            wait_for_event(system, session, "agent_started")
    with tellask.System(store) as system:
        system.attach(agents, "t:paused").pause().get(WAIT)
    live.clear()
    most.clear()
    served = app(agents, store=store, max_resuming=2, tenant=lambda _: "t", deps=lambda *owner: owner)
    with TestClient(served):
        gate.reached(2)
        gate.open()
        outputs = [wait_for_event(served.system, session, "run_finished").output for session in sessions]
        left = [served.system.info(session).get(WAIT).status for session in ("t:paused", "nobody's")]
    assert (outputs, max(most), left) == ([["t", str(n)] for n in range(5)], 2, ["paused", "interrupted"])


@pytest.mark.parametrize("max_resuming", [1, 0])
def test_a_request_waits_for_a_run_that_another_process_has_left_if_this_one_resumes_it(store, max_resuming):
    async def main(ctx, input):
        if ctx.deps == "other":
            await Gate().wait()
        return "done"

    agents = topology(main=main)
    with TestClient(app(agents, store=store, max_resuming=max_resuming)) as http:
        with tellask.System(store) as other:
            for session in "ab":
                other.start(agents, session=session, deps="other", request_id="key")
                wait_for_event(other, session, "agent_started")
        repeated = http.post("/runs?wait=true", json={"session": "a"}, headers={"Idempotency-Key": "key"})
        statuses = [each.json()["status"] for each in (repeated, http.get("/sessions/b?wait=true"))]
    assert statuses == ["completed" if max_resuming else "interrupted"] * 2


def test_a_client_is_not_told_where_a_damaged_store_is():
    def before(batches):
        if holds(batches, "emitted"):
            raise tellask.StoreCorrupt("cannot write to the store /srv/runs.db: it is corrupt")

    with TestClient(app(store=HookedStore(before=before), max_resuming=0)) as http:
        assert run(http, ["emit", 1]).json()["error"] == {"type": "StoreCorrupt", "message": "the store has failed"}


def test_a_run_that_a_failing_store_interrupted_goes_on_when_the_store_is_back():
    faults = [tellask.StoreError("full")]

    def before(batches):
        if holds(batches, "emitted") and faults:
            raise faults.pop()

    served = app(store=HookedStore(before=before))
    with TestClient(served) as http:
        assert run(http, ["emit", 1]).json()["error"] == {"type": "StoreError", "message": "the store has failed"}
        assert wait_for_event(served.system, "s", "run_finished").status == "completed"
        assert len(events(served.system, "s", "emitted")) == 1


def test_a_topology_that_could_not_run_stops_the_server_from_starting():
    with (
        pytest.raises(tellask.Refused, match="needs the model"),
        TestClient(tellask.App(SHOP, system=tellask.System("memory"))),
    ):
        pass


def test_a_run_that_is_accepted_as_the_drain_begins_is_never_answered_with_a_refusal():
    def after(batches):
        if holds(batches, "run_started"):
            served.drain()

    call = {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}}
    requests = [("/runs", {}), ("/runs?stream=true", {})]
    requests += [("/", {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": call})]
    for path, body in requests:
        store = HookedStore(after=after)
        with TestClient(served := app(SHOP, store=store, a2a=True), headers={"A2A-Version": "1.0"}) as http:
            response = http.post(path, json=body)
        assert response.status_code == 200
        assert store.sessions("")[0].session in response.text + str(response.headers)


def test_the_errors_in_a_settled_joins_results_lose_their_keys_too(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-very-secret")
    agents = topology(main=tellask.Map(agent="a", join="settled", save_as="all"), a=lambda ctx, _: leak())
    with TestClient(app(agents)) as http:
        status = http.post("/runs?wait=true", json={"session": "s", "input": [1]})
        assert status.json()["output"][0]["error"] == "OSError: ... was refused by postgres://shop:...@db/shop"
        assert "secret" not in status.text + http.get("/sessions/s/events").text


def test_the_mount_may_have_path_parameters_of_its_own():
    agents = app(tenant=lambda request: request.path_params["org"], deps=lambda tenant, session: tenant)
    host = FastAPI(lifespan=agents.lifespan)
    host.mount("/orgs/{org}/agents", agents)
    with TestClient(host, "http://shop.example/orgs/acme/agents") as http:
        assert run(http, ["deps", None]).json()["output"] == ["acme"]


def test_the_repeats_of_one_key_take_one_place():
    with TestClient(app(max_live_runs=2)) as http:
        for _ in range(3):
            run(http, ["hang", None], session="busy", wait=False, headers={"Idempotency-Key": "k"})
        assert run(http).json()["status"] == "completed"


def test_the_pages_stream_is_undescribed_redacted_resumable_and_under_the_hosts_rules(listen, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-very-secret")
    agents = app(
        tenant=lambda request: request.headers.get("tenant"),
        authorize=lambda request, action, session: "banned" not in request.headers,
    )
    http, path = listen(agents, headers={"tenant": "a"}), "/sessions/s/timeline/stream"
    last = run(http, ["raise", None]).json()["seq"]

    def read(after):
        with http.stream("GET", path, params={"after": after}) as response:
            return [event for _, event in islice(sse(response), last - after)]

    whole = read(0)
    assert read(3) == whole[3:]
    updates = [event.pop("update") for event in whole]
    assert whole == http.get("/sessions/s/events").json()["events"]
    assert "secret" not in str([whole, updates])
    assert updates[-1]["run_status"] == "failed"
    others = [{"tenant": "b"}, {"tenant": ""}, {"banned": "yes"}]
    assert [http.get(path, headers=headers).status_code for headers in others] == [404, 401, 403]
    assert "timeline" not in http.get("/openapi.json").text


def test_a_page_of_large_events_is_short_and_leads_on_to_the_rest():
    async def chatter(ctx, _):
        for number in range(12):
            await ctx.emit([number, "x" * (1 << 20)])

    with TestClient(app(topology(main=chatter))) as http:
        http.post("/runs?wait=true", json={"session": "s"})
        pages, after = [], 0
        while after is not None:
            page = http.get("/sessions/s/events", params={"after": after}).json()
            pages.append([event["data"][0] for event in page["events"] if event["kind"] == "emitted"])
            after = page["next"]
    assert [number for page in pages for number in page] == list(range(12))
    assert max(map(len, pages)) <= 5
