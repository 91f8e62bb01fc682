import signal
import time
from contextlib import ExitStack

import pytest
from cli_support import EXAMPLES
from support.provider import Answer, Call, Held, Provider
from support.servers import PROGRAM, Server, sse

ANN, MAX, ZOE = ({"X-API-Key": f"{name}-key"} for name in ("ann", "max", "zoe"))
UVICORN = (PROGRAM.with_name("uvicorn"), "app:app", "--app-dir", EXAMPLES / "fastapi_service")
PROMPT_SECONDS = 10
"""Half of the app's grace, which a stream must not use up."""


class Deployment(ExitStack):
    """The tests share it, since a process takes seconds to start. `server` is the latest one."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.provider = self.enter_context(Provider(clerk))

    def deploy(self):
        env = {"OPENAI_BASE_URL": self.provider.url, "OPENAI_API_KEY": "unused", "TELLASK_STORE": "store.db"}
        self.server = self.enter_context(Server(cwd=self.folder, command=UVICORN, env=env))
        return self.server


def say(server, user, session, text, *, wait=True):
    body = {"session": session, "input": text}
    return server.http.post("/agents/runs", params={"wait": wait}, json=body, headers=user).raise_for_status().json()


def stream(server, headers, session, **query):
    return server.http.stream("GET", f"/agents/sessions/{session}/stream", params=query, headers=headers)


def approve(server, user, session, id, **more):
    return server.http.post(f"/agents/sessions/{session}/approve", json={"id": id, **more}, headers=user)


def log(server, user, session):
    return server.http.get(f"/agents/sessions/{session}/events", headers=user).json()["events"]


GREETING = Held(Answer("Hello, how can I help?", piece=5), after=2)
BEFORE_GREETING = Held(GREETING, after=None)


def clerk(request):
    if request.messages[-1]["role"] == "tool":
        return request.results[-1]
    match request.prompt.split():
        case ["Cancel", order]:
            return Answer(calls=[Call("cancel_order", {"order": order})])
        case ["List"]:
            return Answer(calls=[Call("list_orders")])
    return BEFORE_GREETING


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("fastapi")) as deployment:
        deployment.deploy()
        yield deployment


@pytest.fixture
def server(deployment):
    yield deployment.server
    assert "Traceback" not in deployment.server.log


def test_tokens_arrive_while_the_model_is_still_answering(server):
    say(server, ANN, "greeting", "Hello", wait=False)
    with stream(server, ANN, "greeting", tokens=True) as response:
        BEFORE_GREETING.gate.open()
        tokens = (event["text"] for _, event in sse(response) if event["kind"] == "token")
        assert next(tokens) == "Hello"
        GREETING.gate.open()
        assert "".join(tokens) == ", how can I help?"


def test_tenants_have_their_own_sessions_and_deps(server):
    acme, zenith = (say(server, user, "same-name", "List")["output"] for user in (ANN, ZOE))
    assert ("A-2" in acme, "Z-1" in acme) == (True, False)
    assert ("A-2" in zenith, "Z-1" in zenith) == (False, True)
    assert "A-2" not in str(log(server, ZOE, "same-name"))

    say(server, ANN, "private", "List")
    listed = server.http.get("/agents/sessions", headers=ZOE).json()["sessions"]
    assert [each["session"] for each in listed] == ["same-name"]
    for path in ("private", "private/events", "private/stream", "acme:private"):
        assert server.http.get(f"/agents/sessions/{path}", headers=ZOE).status_code == 404
        assert server.http.get(f"/agents/sessions/{path}").status_code == 401


def test_only_a_manager_of_the_same_shop_can_approve(server):
    (wait,) = say(server, ANN, "cancel", "Cancel A-1")["waiting"]
    assert [approve(server, user, "cancel", wait["id"]).status_code for user in ({}, ANN, ZOE)] == [401, 403, 404]
    assert server.http.get("/agents/sessions/cancel", headers=ANN).json()["status"] == "waiting"
    assert server.http.get("/orders", headers=ANN).json()["A-1"] == "paid"

    assert approve(server, MAX, "cancel", wait["id"], by="someone else").status_code == 200
    assert server.http.get("/agents/sessions/cancel?wait=true", headers=ANN).json()["output"] == "Cancelled A-1."
    assert server.http.get("/orders", headers=ANN).json()["A-1"] == "cancelled"
    assert [event["by"] for event in log(server, ANN, "cancel") if event["kind"] == "approval_decided"] == ["max"]


@pytest.mark.slow
def test_a_conversation_and_its_stream_go_on_after_a_redeploy(deployment, server):
    earlier = len(deployment.provider.requests)
    (wait,) = say(server, ANN, "chat", "Cancel A-2")["waiting"]
    with stream(server, ANN, "chat") as response:
        frames = sse(response)
        seen = [next(frames)]
        began = time.monotonic()
        server.process.send_signal(signal.SIGTERM)
        seen += frames
    assert server.ended() == -signal.SIGTERM  # Uvicorn raises the signal again once it has shut down.
    assert time.monotonic() - began < PROMPT_SECONDS
    assert "Application shutdown complete" in server.log
    assert "Traceback" not in server.log

    new = deployment.deploy()
    with stream(new, ANN | {"Last-Event-ID": str(seen[-1][0])}, "chat") as response:
        approve(new, MAX, "chat", wait["id"]).raise_for_status()
        seen += sse(response)
    assert seen == [(event["seq"], event) for event in log(new, ANN, "chat")]
    assert seen[-1][1]["output"] == "Cancelled A-2."

    assert "cancelled" in say(new, ANN, "chat", "List")["output"]
    requests = deployment.provider.requests[earlier:]
    assert len(requests) == 4
    assert [name for name, _ in requests[-1].calls] == ["cancel_order", "list_orders"]
