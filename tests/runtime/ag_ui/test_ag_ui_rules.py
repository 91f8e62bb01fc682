"""The AG-UI routes under the server's guards and limits, and with requests that the official client never makes."""

import re

import pytest
from starlette.testclient import TestClient
from support import WAIT, events, forever, topology
from support.servers import sse

import tellask
from tellask import LLM, Map, StateKey
from tellask.runtime.server.adapters import pending_input
from tellask.testing import ScriptedModel, call


@tellask.tool(needs_approval=True)
def pay(amount: int) -> str:
    """Pay."""
    return f"paid {amount}"


async def ask(ctx, _):
    return (await ctx.receive()).data


SHOP = topology(main=LLM(tools=[pay]), state={"notes": StateKey(reduce="append", from_client=True)})
FORM = topology(main=Map(agent="ask", over="[1, 2]"), ask=ask).replace(name="forms/new")
CLERK = ScriptedModel(
    lambda request: last.text if (last := request.messages[-1]).role == "tool" else call("pay", amount=5)
)


def app(*topologies, store="memory", secrets=(), **options):
    system = tellask.System(store, {"default": CLERK}, secrets=secrets)
    return tellask.App(*topologies or [SHOP], system=system, a2a=False, grace=0, **options)


def post(http, path="/ag-ui", headers=None, **fields):
    body = {"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": "Pay."}], **fields}
    return http.post(path, json=body, headers=headers)


def last(response):
    assert response.status_code == 200, response.text
    return list(sse(response))[-1][1]


def answers(response, payload):
    interrupts = last(response)["outcome"]["interrupts"]
    return [{"interruptId": each["id"], "status": "resolved", "payload": payload} for each in interrupts]


def refusal(response):
    return f"{response.status_code} {response.json()['error']['message']}"


def test_a_topology_is_chosen_by_its_name_and_the_routes_are_described():
    with TestClient(app(SHOP, FORM)) as http:
        assert refusal(post(http)) == "400 say which topology to run, as /ag-ui/NAME; there are topology, forms/new"
        assert post(http, "/ag-ui/other").status_code == 404
        assert len(answers(post(http, "/ag-ui/forms/new"), None)) == 2
        description = http.get("/openapi.json").json()
    for path in ("/ag-ui", "/ag-ui/{topology}"):
        operation = description["paths"][path]["post"]
        assert "RunAgentInput" in str(operation["requestBody"])
        assert list(operation["responses"]["200"]["content"]) == ["text/event-stream"]


def test_a_thread_belongs_to_its_tenant():
    with TestClient(agents := app(tenant=lambda request: request.headers.get("tenant"))) as http:
        assert post(http).status_code == 401
        resume = answers(post(http, headers={"tenant": "a"}), {"approved": True})
        assert last(post(http, headers={"tenant": "b"}, resume=resume))["outcome"]["type"] == "interrupt"
        assert not events(agents.system, "a:t", "approval_decided") + events(agents.system, "b:t", "approval_decided")
        finished = last(post(http, headers={"tenant": "a"}, resume=resume))
        assert (finished["threadId"], finished["result"]) == ("t", "paid 5")


def test_the_host_decides_each_action_and_names_who_approved():
    def authorize(request, action, session):
        return action in request.headers["may"].split() and "manager"

    with TestClient(agents := app(authorize=authorize)) as http:
        assert refusal(post(http, headers={"may": "read"})) == "403 you may not start here"
        resume = answers(post(http, headers={"may": "start"}), {"approved": True, "editedArgs": {"amount": 1}})
        for action in ("read", "edit", "approve"):
            may = {"may": "start read edit approve".replace(action, "")}
            assert refusal(post(http, headers=may, resume=resume)) == f"403 you may not {action} here"
        assert last(post(http, headers={"may": "read edit approve"}, resume=resume))["result"].endswith("paid 1")
        assert [event.by for event in events(agents.system, "t", "approval_decided")] == ["manager"]


def test_the_token_the_limits_and_a_drain_apply():
    agents = app(topology(main=forever), token="key", max_live_runs=1, max_body_bytes=500)
    with TestClient(agents) as http:
        assert post(http).status_code == 401
        http.headers["Authorization"] = "Bearer key"
        assert post(http, state="x" * 500).status_code == 413
        http.post("/runs", json={"session": "busy"})
        assert post(http).status_code == 429
        agents.drain().get(WAIT)
        assert post(http).status_code == 503


def test_any_replica_takes_an_answer_and_the_next_message(shared):
    with TestClient(app(store=shared)) as one, TestClient(app(store=shared)) as other:
        resume = answers(post(one), {"approved": True})
        assert last(post(other, resume=resume))["result"] == "paid 5"
        assert last(post(one, resume=resume))["result"] == "paid 5"
        assert answers(post(one, runId="regenerate"), {"approved": True}) != resume


def test_an_answer_cannot_pass_over_an_earlier_wait_of_its_agent_and_one_that_is_left_out_is_asked_again():
    with TestClient(app(FORM)) as http:
        first, second = answers(post(http), "x")
        assert refusal(post(http, resume=[second])).startswith("409")
        assert refusal(post(http, resume=[first, first])).startswith("400")
        assert answers(post(http, resume=[first]), "x") == [second]


def test_a_client_with_no_messages_gets_the_last_run_whoever_started_it():
    with TestClient(agents := app()) as http:
        http.post("/runs?wait=true", json={"session": "t", "input": "Pay."})
        resume = answers(post(http, messages=[]), {"approved": True})
        assert last(post(http, messages=[], resume=resume))["result"] == "paid 5"
        assert last(post(http, messages=[]))["result"] == "paid 5"
        assert len(events(agents.system, "t", "run_started")) == 1


@pytest.fixture(scope="module")
def http():
    with TestClient(app()) as http:
        yield http


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"threadId": ""}, "400 the body does not fit"),
        ({"threadId": "a\nb"}, "400 a thread's id must be"),
        ({"threadId": "a/b"}, "400 a served session's id"),
        ({"threadId": "@entity:topology:stock:1"}, "409 the session"),
        ({"runId": "\n"}, "400 a run's id must be"),
        ({"protocolVersion": "2.0"}, "400 this server speaks AG-UI 1.0"),
        ({"messages": [{"id": "1", "role": "user", "content": {}}]}, "400 the content of the message '1'"),
        ({"tools": [{"name": "pay", "description": ""}]}, "400 the agent 'main' has a tool named 'pay'"),
        ({"tools": [{"name": "no good", "description": ""}]}, "400 item 1 of `tools`"),
        ({"state": {"notes": 5}}, "400 the state key 'notes' starts as 5"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause_and_starts_nothing(http, fields, cause):
    assert refusal(post(http, **fields)).startswith(cause)
    assert not [each for each in http.get("/sessions").json()["sessions"] if each["events"]]


def test_what_a_later_version_adds_is_no_error():
    messages = [{"id": "0", "role": "narrator"}, {"id": "1", "role": "user", "content": [{"type": "smell"}], "new": 1}]
    with TestClient(app()) as http:
        assert answers(post(http, messages=messages, protocolVersion="1.7", new=1), None)


def test_an_approval_under_a_timeout_is_an_interrupt_though_its_run_stays_live(monkeypatch):
    monkeypatch.setattr(pending_input, "QUIET_SECONDS", 0.01)
    timed = topology(main=LLM(tools=[pay], timeout=3600), limits=tellask.Limits(max_seconds=7200))
    with TestClient(app(timed)) as http:
        resume = answers(post(http), {"approved": True})
        more = [{"id": "1", "role": "user", "content": "Pay."}, {"id": "2", "role": "user", "content": "Well?"}]
        assert refusal(post(http, messages=more)).startswith("409 the thread has open interrupts")
        assert last(post(http, resume=resume))["result"] == "paid 5"


def test_a_result_that_was_copied_from_another_thread_does_not_answer_the_same_call_in_this_one():
    tools, said = [{"name": "pay"}], [{"id": "1", "role": "user", "content": "Pay."}]
    with TestClient(app(topology(main=LLM()))) as http:
        for thread in ("first", "copy"):
            (id,) = last(post(http, threadId=thread, messages=said, tools=tools))["outcome"]["pendingToolCallIds"]
            assert last(post(http, threadId=thread, messages=said))["outcome"]["pendingToolCallIds"] == [id]
            assert id not in str(said)
            made = {"id": id, "type": "function", "function": {"name": "pay", "arguments": '{"amount":5}'}}
            said.append({"id": f"{thread} 1", "role": "assistant", "toolCalls": [made]})
            said.append({"id": f"{thread} 2", "role": "tool", "toolCallId": id, "content": thread})
            assert last(post(http, threadId=thread, messages=said))["result"] == thread
            said.append({"id": f"{thread} 3", "role": "user", "content": "Again."})


def test_a_secret_does_not_come_back_in_a_snapshot_or_a_warning():
    secret = "correct-horse-battery"
    image = {"type": "image", "source": {"type": "url", "value": f"https://a.invalid/?{secret}"}, "metadata": [secret]}
    said = [{"id": "1", "role": "user", "name": secret, "metadata": {secret: secret}, "content": [image]}]
    with TestClient(app(secrets=[secret])) as http:
        first, again = (post(http, messages=said, state={secret: 1}).text for _ in range(2))
    assert ("tellask.warning" in first, "MESSAGES_SNAPSHOT" in again, secret in first + again) == (True, True, False)


def test_no_pattern_for_a_key_or_a_number_matches_a_request_id():
    with TestClient(app(FORM, secrets=[re.compile(r"[0-9a-f]{12}|\w{16}|\d{4}|sk-")])) as http:
        resume = answers(post(http, runId="59860483-1209-4baa-a5a5-1e69222afecf"), "PIN 1234")
        assert last(post(http, resume=resume))["result"] == ["PIN [masked]"] * 2
