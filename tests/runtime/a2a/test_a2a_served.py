"""The official client against real server processes."""

import base64
import json
import sys
import uuid
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urljoin

import pytest
from a2a import types
from a2a.utils import errors
from a2a_served import GATES, STEPS, STORY, Peer, message, output, parts, respond, state, waits, write_topologies
from starlette.testclient import TestClient
from support.provider import Provider
from support.servers import Server

import tellask
from tellask.runtime.server.adapters.output_branches import gives_the_output
from tellask.topology.specs import Agent

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n0000").decode()
ENV = {"SHOP_API_KEY": "sk-very-secret", "OPENAI_API_KEY": "none"}
TOKEN = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def provider():
    with Provider(respond) as provider:
        yield provider


@pytest.fixture(scope="module")
def site(tmp_path_factory, provider):
    folder = tmp_path_factory.mktemp("a2a")
    return folder, write_topologies(folder, provider)


@pytest.fixture(scope="module")
def server(site):
    with Server(*site[1], "--store", "shared.db", cwd=site[0], env=ENV) as server:
        yield server


@pytest.fixture(scope="module")
def desk(server):
    with Peer(server.url) as peer:
        yield peer


@pytest.fixture(scope="module")
def chat(server):
    with Peer(f"{server.url}/a2a/chat") as peer:
        yield peer


@pytest.fixture(scope="module")
def tenant(site):
    with ExitStack() as stack:
        host = stack.enter_context(Server(*site[1], cwd=site[0], env=ENV, command=(sys.executable, STEPS)))

        def peer(name, path=""):
            return stack.enter_context(Peer(f"{host.url}/agents{path}", TOKEN | {"X-Tenant": name}))

        peer.host = host
        yield peer


@pytest.fixture
def name():
    return uuid.uuid4().hex


def logged(server, task, kind):
    events = server.http.get(f"/sessions/{task.context_id}/events").json()["events"]
    return [event for event in events if event["kind"] == kind]


def rpc(server, method, params, path="/", headers=None):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return server.http.post(path, json=body, headers={"A2A-Version": "1.0"} if headers is None else headers)


def assembled(updates):
    """The artifact's text after each update to it."""
    texts = []
    for update in (each.artifact_update for each in updates if each.HasField("artifact_update")):
        texts.append((texts[-1] if update.append else "") + update.artifact.parts[0].text)
    return texts


def test_each_topology_has_a_card_and_the_first_has_the_root(server, desk, chat):
    assert [(skill.id, skill.description) for skill in desk.card.skills] == [("desk", "Answers at the desk.")]
    assert {each.url for each in desk.card.supported_interfaces} == {f"{server.url}/"}
    assert {each.url for each in chat.card.supported_interfaces} == {f"{server.url}/a2a/chat/"}
    assert not desk.card.security_schemes
    assert server.http.get("/a2a/other/.well-known/agent-card.json").status_code == 404
    with pytest.raises(errors.TaskNotFoundError):
        chat.get(desk.send("hi"))


def test_a_client_that_resolves_the_cards_path_as_javascript_does_finds_its_agent_or_is_told_how(server):
    def card(http, base, version=None):
        headers = {"A2A-Version": version} if version else {}
        return http.get(urljoin(base, ".well-known/agent-card.json"), headers=headers)

    for base in "/a2a/chat/0.3", "/a2a/chat/0.3/":
        assert card(server.http, base).json()["url"] == f"{server.url}/a2a/chat/"
    new = card(server.http, "/a2a/chat/", "1.0")
    assert (new.json()["name"], "url" in new.json(), new.headers["vary"]) == ("chat", False, "A2A-Version")
    assert "end the address with a slash" in card(server.http, "/a2a/chat", "1.0").json()["error"]["message"]
    alone = tellask.Topology(name="alone", agents={"main": tellask.Function(run=lambda ctx, input: input)})
    with TestClient(tellask.App(alone, system=tellask.System("memory"), token="t")) as http:
        (interface,) = card(http, "/a2a/alone", "1.0").json()["supportedInterfaces"]
    assert interface["url"] == "http://testserver/a2a/alone/"


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (["one", "two"], [{"text": "one\ntwo"}]),
        ([{"data": {"repr": {"n": 3, "x": 0.5}}}], [{"text": "{'n': 3, 'x': 0.5}"}]),
        ([{"data": {"a": [1, None]}}], [{"data": {"a": [1, None]}}]),
        (["see", {"raw": PNG}], [{"text": "see"}, {"raw": PNG, "mediaType": "image/png"}]),
        (["large"], [{"text": json.dumps({"id": 2**60 + 1}), "mediaType": "application/json"}]),
        (
            ["kinds"],
            [{"raw": "aGk=", "filename": "a.csv", "mediaType": "text/csv"}, {"text": "note"}, {"data": {"n": 1}}],
        ),
    ],
)
def test_parts_become_the_input_and_the_output_becomes_parts(desk, sent, expected):
    task = desk.send(*sent)
    assert (state(task), parts(task.artifacts[0])) == ("completed", expected)


def test_an_image_part_reaches_the_model(chat, provider):
    chat.send("look", {"raw": PNG, "mediaType": "image/png"})
    assert provider.requests[-1].images == [base64.b64decode(PNG)]


def test_an_output_may_ask_to_be_a_message(desk):
    reply = desk.answer(message("direct")).message
    assert parts(reply) == parts(desk.get(types.Task(id=reply.task_id)).status.message) == [{"text": "hello"}]


@pytest.mark.parametrize(
    ("part", "error"),
    [
        ({"raw": "aGk=", "mediaType": "application/pdf"}, errors.ContentTypeNotSupportedError),
        ({"raw": "aGk=", "mediaType": "image/png"}, errors.ContentTypeNotSupportedError),
        ({"url": "a.png", "mediaType": "image/png"}, errors.InvalidParamsError),
        ({"filename": "empty"}, errors.InvalidParamsError),
    ],
)
def test_content_that_is_not_supported_starts_nothing(desk, name, part, error):
    with pytest.raises(error):
        desk.send(part, contextId=name)
    assert not desk.list(context_id=name).tasks


def test_a_file_of_a_type_that_the_server_accepts_reaches_the_agent(tmp_path):
    (tmp_path / "t.yaml").write_text("agents: {main: {kind: function, run: 'echo:echo'}}")
    (tmp_path / "echo.py").write_text("def echo(ctx, file): return {'got': file}")
    with Server("t.yaml", "--accept", "application/*", cwd=tmp_path) as server, Peer(server.url) as peer:
        task = peer.send({"raw": "aGk=", "mediaType": "application/pdf", "filename": "a.pdf"})
        file = {"type": "file", "media_type": "application/pdf", "filename": "a.pdf", "data": "aGk="}
        assert parts(task.artifacts[0]) == [{"data": {"got": file}}]
        assert "application/*" in server.http.get("/.well-known/agent-card.json").json()["defaultInputModes"]
        with pytest.raises(errors.ContentTypeNotSupportedError):
            peer.send({"raw": "aGk=", "mediaType": "audio/wav"})


def test_what_the_card_does_not_offer_is_refused(server, desk):
    with pytest.raises(errors.PushNotificationNotSupportedError):
        desk.answer(message("hi"), task_push_notification_config={"url": server.url})
    with pytest.raises(errors.PushNotificationNotSupportedError):
        desk.call("list_task_push_notification_configs", types.ListTaskPushNotificationConfigsRequest(task_id="a:b"))
    assert rpc(server, "GetExtendedAgentCard", {}).json()["error"]["code"] == -32004
    assert rpc(server, "GetTask", {"id": "a:b", "tenant": "other"}).json()["error"]["code"] == -32602


def test_an_unknown_task_is_not_found(desk):
    for id in ("plain", "no:such", f"{desk.send('hi').context_id}:other", "x" * 600 + ":1"):
        with pytest.raises(errors.TaskNotFoundError):
            desk.get(types.Task(id=id))


def test_a_repeated_message_makes_no_second_run(server, desk, name):
    first = desk.send("one", messageId=name)
    assert desk.send("one", messageId=name) == first
    assert assembled(desk.stream("one", messageId=name)) == ["one"]
    assert len(logged(server, first, "run_started")) == 1


def test_a_failure_says_why_without_a_key_or_a_traceback(desk):
    task = desk.send("fail")
    assert (state(task), parts(task.status.message)) == ("failed", [{"text": "RuntimeError: the key ... was refused"}])


def test_a_waiting_task_asks_and_a_follow_up_answers(desk):
    task = desk.send("ask")
    assert (state(task), task.status.message.parts[0].text) == ("input_required", "Which city?")
    with pytest.raises(errors.InvalidParamsError):
        desk.send("Oslo", task=task, contextId="another")
    with pytest.raises(errors.UnsupportedOperationError):
        desk.send("a new task", contextId=task.context_id)
    assert output(desk.send("Oslo", task=task)) == "to Oslo"
    for length, texts in [(None, ["ask", "Which city?", "Oslo"]), (1, ["Oslo"]), (0, [])]:
        assert [each.parts[0].text for each in desk.get(task, history_length=length).history] == texts
    with pytest.raises(errors.UnsupportedOperationError):
        desk.send("Rome", task=task)
    with pytest.raises(errors.UnsupportedOperationError):
        list(desk.subscribe(task))


def test_tasks_are_listed_latest_first_by_filter_and_page(desk, name):
    made = [desk.send(text, contextId=name) for text in ("one", "fail", "two", "ask")]
    desk.send("elsewhere", contextId=f"{name}-longer")
    tasks = sorted(made, key=lambda task: (task.status.timestamp.ToNanoseconds(), task.id), reverse=True)
    first = desk.list(context_id=name, page_size=3, include_artifacts=True)
    second = desk.list(context_id=name, page_size=3, include_artifacts=True, page_token=first.next_page_token)
    assert ([*first.tasks, *second.tasks], first.total_size, second.next_page_token) == (tasks, 4, "")
    assert not any(task.artifacts or task.history for task in desk.list(context_id=name, history_length=0).tasks)
    for task in (made[1], made[3]):
        assert list(desk.list(context_id=name, status=task.status.state).tasks) == [task]
    since = tasks[1].status.timestamp
    later = [task.id for task in tasks if task.status.timestamp.ToNanoseconds() >= since.ToNanoseconds()]
    assert [task.id for task in desk.list(context_id=name, status_timestamp_after=since).tasks] == later
    for wrong in ({"page_size": 0}, {"page_token": "nonsense"}, {"history_length": -1}):
        with pytest.raises(errors.InvalidParamsError):
            desk.list(**wrong)


def test_a_stream_gives_tokens_as_they_come_and_then_the_exact_output(chat, name):
    stream = chat.stream(f"hold {name}")
    assert state(next(stream).task) == "working"
    early = next(stream)
    GATES[name].open()
    *chunks, last = [early, *stream]
    texts = assembled(chunks)
    assert all(STORY.startswith(text) for text in texts)
    assert texts[0] != texts[-2] == texts[-1] == STORY
    assert (chunks[-1].artifact_update.last_chunk, state(last.status_update)) == (True, "completed")


def test_text_that_is_not_the_output_does_not_stay_in_the_artifact(server, chat):
    with Peer(f"{server.url}/a2a/piped") as piped:
        assert assembled(piped.stream("hi")) == [STORY]
    first, *updates = chat.stream("refund 1")
    assert (assembled(updates)[-1], state(updates[-1].status_update)) == ("", "input_required")
    assert assembled(chat.stream("yes", task=first.task))[-1] == "paid 0"


@pytest.mark.parametrize(
    ("branch", "expected"),
    [
        ("main/route/talk", True),
        ("main/route/talk/expert", True),
        ("main/route/talk/expert#1", False),
        ("main/first", False),
        ("main/route/typed", False),
        ("main/route/changed", False),
    ],
)
def test_only_a_reply_that_becomes_the_output_is_streamed(tmp_path, branch, expected):
    (tmp_path / "shapes.py").write_text("import msgspec\nclass Verdict(msgspec.Struct):\n    ok: bool\n")
    (tmp_path / "t.yaml").write_text("""
root: main
agents:
  main: {kind: sequence, steps: [first, route]}
  first: {kind: llm}
  route: {kind: router, routes: [{when: input, to: typed}, {when: task, to: changed}], default: talk}
  typed: {kind: llm, output: "shapes:Verdict"}
  changed: {kind: llm, result: task}
  talk: {kind: llm, hands_off_to: [expert]}
  expert: {kind: llm}
""")
    assert gives_the_output(tellask.load(tmp_path / "t.yaml"), branch) == expected


@pytest.mark.parametrize("branch", ["main", "main/talk"])
def test_no_reply_in_or_under_an_unknown_kind_of_agent_is_streamed(branch):
    class Debate(Agent, frozen=True, kw_only=True):
        pass

    assert not gives_the_output(SimpleNamespace(agents={"main": Debate(), "talk": tellask.LLM()}), branch)


def test_subscribers_follow_a_task_that_was_sent_without_waiting(chat, name):
    task = chat.send(f"hold {name}", now=True)
    streams = [chat.subscribe(task), chat.subscribe(task)]
    assert [state(each) for each in (task, *(next(stream).task for stream in streams))] == ["working"] * 3
    GATES[name].open()
    for *chunks, last in streams:
        assert (assembled(chunks)[-1], state(last.status_update)) == (STORY, "completed")


def test_nothing_unclear_approves(server, chat):
    task = chat.send("refund 1")
    [wait] = waits(task)
    assert (wait["kind"], wait["tool"], wait["args"]) == ("approval", "refund", {"amount": 0})
    approve = {"data": {"approve": wait["id"]}}
    for unclear in (
        ["yes, but less"],
        ["yes?"],
        ["yes", "no"],
        ["no", approve],
        [{"data": {"approve": True}}],
        [{"data": {"approve": wait["id"], "amount": 5}}],
        [approve, {"data": {"deny": wait["id"]}}],
        [approve, {"data": {"approve": "other"}}],
    ):
        with pytest.raises(errors.InvalidParamsError):
            chat.send(*unclear, task=task)
    assert not logged(server, task, "approval_decided")
    assert "paid" not in output(chat.send("No.", task=task))


def test_several_approvals_are_answered_by_id(chat):
    task = chat.send("refunds 2")
    first, second = sorted(waits(task), key=lambda wait: wait["args"]["amount"])
    with pytest.raises(errors.InvalidParamsError):
        chat.send("yes", task=task)
    assert waits(chat.send({"data": {"deny": second["id"], "reason": "too much"}}, task=task)) == [first]
    paid, denied = output(chat.send({"data": {"approve": first["id"]}}, task=task)).split("; ", 1)
    assert (paid, "too much" in denied) == ("paid 0", True)


def test_a_repeated_yes_does_not_approve_the_next_call(chat, tenant, name):
    task = chat.send("refund 2")
    assert chat.send("yes", task=task, messageId=name) == chat.send("yes", task=task, messageId=name)
    assert output(chat.send("yes", task=task)) == "paid 0; paid 1"

    named = tenant("a", "/a2a/chat")
    task = named.send("yes", task=named.send("refund 2"), messageId=name)
    with pytest.raises(errors.InvalidParamsError):
        named.send("yes", task=task, messageId=name)


def test_a_yes_that_went_to_an_agent_does_not_approve_when_it_is_repeated(server, chat, name):
    task = chat.send("refund 1")
    assert state(chat.send("yes", task=task, messageId=name, metadata={"to": "main"})) == "input_required"
    assert chat.send("yes", task=task, messageId=name).history[-1].message_id == name
    assert [event["data"] for event in logged(server, task, "message_sent")] == ["yes"]
    assert not logged(server, task, "approval_decided")


@pytest.mark.parametrize("moment", ["running", "waiting", *["finishing"] * 5])
def test_a_cancelled_task_has_exactly_one_final_state(server, chat, name, moment):
    stream = chat.stream("refund 1" if moment == "waiting" else f"hold {name}")
    task = next(stream).task
    if moment == "waiting":
        list(stream)
        stream = chat.subscribe(task)
    next(stream)
    if moment == "finishing":
        GATES[name].open()
    try:
        final = state(chat.cancel(task))
        assert final == state(chat.cancel(task)) == "canceled"
    except errors.TaskNotCancelableError:
        assert moment == "finishing"
        final = "completed"
    assert [state(each.status_update) for each in stream if each.HasField("status_update")] == [final]
    assert state(chat.get(task)) == final
    assert [event["status"] for event in logged(server, task, "run_finished")] == [final.replace("led", "lled")]


def test_a_finished_task_cannot_be_cancelled_and_the_next_is_left_alone(desk):
    done = desk.send("one")
    waiting = desk.send("ask", contextId=done.context_id)
    with pytest.raises(errors.TaskNotCancelableError):
        desk.cancel(done)
    assert (desk.get(done), desk.get(waiting)) == (done, waiting)


def test_a_paused_task_needs_input_and_can_be_resumed(server, chat, name):
    stream = chat.stream(f"hold {name}")
    task, _ = next(stream).task, next(stream)
    server.http.post(f"/sessions/{task.context_id}/send", json={"data": "and then?"}).raise_for_status()
    server.http.post(f"/sessions/{task.context_id}/pause").raise_for_status()
    GATES[name].open()
    last = list(stream)[-1].status_update
    assert (state(last), parts(last.status.message)[1]) == ("input_required", {"data": {"paused": True}})
    with pytest.raises(errors.UnsupportedOperationError):
        chat.send("yes", task=task)
    assert output(chat.send({"data": {"resume": True}}, task=task)) == STORY


def test_version_0_3_is_served(server):
    sent = {"kind": "message", "messageId": "old", "role": "user", "parts": [{"kind": "text", "text": "ask"}]}
    task = rpc(server, "message/send", {"message": sent}, headers={}).json()["result"]
    assert (task["kind"], task["status"]["state"]) == ("task", "input-required")
    with Peer(f"{server.url}/0.3", version="0.3") as old:
        assert assembled(old.stream("Oslo", taskId=task["id"])) == ["to Oslo"]
        assert state(old.cancel(old.send("ask"))) == "canceled"


@pytest.mark.slow
def test_tasks_outlive_a_server_and_any_replica_serves_them(site, server, desk, chat, name):
    with (
        Server(*site[1], "--store", "shared.db", cwd=site[0], env=ENV) as doomed,
        Peer(doomed.url) as its_desk,
        Peer(f"{doomed.url}/a2a/chat") as its_chat,
    ):
        done, waiting = its_desk.send("one", messageId=name), its_desk.send("ask")
        cancelled, running = its_desk.cancel(its_desk.send("ask")), its_chat.send(f"hold {name}", now=True)
        stream = chat.subscribe(running)
        assert state(next(stream).task) == "working"
    GATES[name].open()
    with Server(*site[1], "--store", "shared.db", cwd=site[0], env=ENV) as again, Peer(again.url) as new_desk:
        assert [new_desk.get(task) for task in (done, waiting, cancelled)] == [done, waiting, cancelled]
        assert new_desk.send("one", messageId=name) == done
        assert output(new_desk.send("Oslo", task=waiting)) == output(desk.get(waiting)) == "to Oslo"
        assert assembled(stream)[-1] == STORY


@pytest.mark.parametrize(
    ("method", "prefix", "status"),
    [
        *((method, prefix, 200) for method in ("GET", "HEAD") for prefix in ("", "/0.3", "/a2a/chat", "/a2a/chat/0.3")),
        *((method, prefix, 401) for method in ("POST", "DELETE") for prefix in ("", "/a2a/chat")),
        *(("GET", prefix, 401) for prefix in ("/other", "/sessions", "/sessions/s")),
    ],
)
def test_only_reading_a_card_needs_no_token(tenant, method, prefix, status):
    assert tenant.host.http.request(method, f"/agents{prefix}/.well-known/agent-card.json").status_code == status


def test_a_mounted_card_has_its_prefix_and_names_the_token(tenant):
    card = tenant.host.http.get("/agents/.well-known/agent-card.json").json()
    assert card["supportedInterfaces"][0]["url"] == f"{tenant.host.url}/agents/"
    assert "url" not in card
    old = tenant.host.http.get("/agents/a2a/chat/0.3/.well-known/agent-card.json").json()
    assert (old["url"], old["security"]) == (f"{tenant.host.url}/agents/a2a/chat/", [{"bearer": []}])
    assert card["securitySchemes"]["bearer"]["httpAuthSecurityScheme"] == {"scheme": "Bearer"}
    for headers in ({"X-Tenant": "a"}, TOKEN):
        assert rpc(tenant.host, "ListTasks", {}, "/agents/", headers).status_code == 401


def test_tenants_are_kept_apart(tenant, name):
    one, other = tenant("one"), tenant("other")
    assert [output(peer.send("deps", messageId=name)) for peer in (one, other)] == ["pool of one", "pool of other"]
    task = one.send("ask")
    for attempt in (other.get, other.cancel, lambda task: other.send("x", task=task), other.subscribe):
        with pytest.raises(errors.TaskNotFoundError):
            list(attempt(task))
    assert [peer.list().total_size for peer in (one, other)] == [2, 1]


def test_the_hosts_refusals_and_limits_have_their_http_status(tenant, name):
    chat = tenant("busy", "/a2a/chat")
    task = chat.send(f"hold {name}", now=True)
    stream = chat.subscribe(task)
    next(stream)
    headers = TOKEN | {"X-Tenant": "busy", "A2A-Version": "1.0"}
    another = {"message": {"messageId": name, "role": "ROLE_USER", "parts": [{"text": "one too many"}]}}
    forbidden = rpc(tenant.host, "CancelTask", {"id": task.id}, "/agents/a2a/chat", headers)
    crowded = rpc(tenant.host, "SendStreamingMessage", another, "/agents/", headers)
    GATES[name].open()
    assert assembled(stream)[-1] == STORY
    assert (forbidden.status_code, forbidden.json()["error"]["message"]) == (403, "you may not cancel here")
    assert (crowded.status_code, crowded.headers["retry-after"]) == (429, "1")


@pytest.mark.parametrize("streaming", [False, True])
def test_the_hosts_exception_is_not_echoed(tenant, streaming):
    peer = tenant("a")
    with pytest.raises(errors.InternalError, match=r"^the server failed; its log has the cause$"):
        list((peer.stream if streaming else peer.send)("hi", contextId="broken"))
