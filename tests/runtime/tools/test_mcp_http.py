"""Streamable HTTP, against servers on this machine."""

import base64
import itertools

import pytest
from mcp_sdk_server import LARGE_PNG, serving
from mcp_stub import OverHttp
from mcp_support import begin, failure, last_request, offered, script, told, use, using
from support import WAIT, events

import tellask
from tellask import McpServer, McpTool
from tellask.actors.ports.model import Image, Text
from tellask.testing import call

NO_SESSION = 400, "Bad Request: No valid session ID provided"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    server = OverHttp()
    yield server
    server.stop()


@pytest.fixture
def agent(server):
    return using(McpServer(url=server.url))


def test_the_sdks_own_server_gives_results_large_images_and_news_of_its_tools():
    with serving() as url, tellask.System("memory") as system:
        agent = using(McpServer(url=url))
        request = last_request(system, agent, [call("add", a=2, b=3), call("photo"), call("add", a="x", b=1)])
        total, photo, wrong = request.messages[-1].content
        assert [tool.name for tool in request.tools] == ["add", "photo", "grow"]
        assert (total.content, wrong.is_error) == ((Text("5"),), True)
        assert photo.content == (Image("image/png", base64.b64encode(LARGE_PNG).decode()),)
        use(system, agent, call("grow"))
        # The news comes on a stream of its own, so it may arrive after the result.
        assert any("plus" in offered(system, agent) for _ in range(1000))
        assert use(system, agent, call("plus", a=1, b=1)) == [("ok", "2")]


def test_a_key_from_the_environment_is_sent_and_never_stored(system, server, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-secret\n")
    agent = using(McpServer(url=server.url, headers={"Authorization": "Bearer ${SHOP_KEY}"}))
    server.stub.complaint = "bad key sk-secret"
    run = begin(system, agent, call("refuse"), session="s")
    assert told(system, run) == [("error", "the MCP server 's' answered with an error: bad key ${SHOP_KEY}")]
    assert server.keys == {"Bearer sk-secret"}
    assert "sk-secret" not in repr([events(system, "s"), agent.mcp])


def test_a_header_that_http_forbids_is_refused_without_being_shown(system, server, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-\nsecret")
    with pytest.raises(tellask.Refused) as caught:
        begin(system, using(McpServer(url=server.url, headers={"Key": "${SHOP_KEY}"})))
    assert str(caught.value) == "the header 'Key' of the MCP server 's' holds a character that HTTP forbids"


def test_a_refused_connection_gives_the_status_and_the_next_run_tries_again(system, server, agent):
    server.status = 401
    assert failure(system, agent).startswith("the MCP server 's' answered with HTTP 401")
    server.status = 200
    assert use(system, agent, call("say")) == [("ok", "say")]


@pytest.mark.parametrize(("status", "outcome"), [(403, "error"), (504, "unknown")])
def test_only_a_gateway_that_gave_up_leaves_a_calls_outcome_in_doubt(system, server, agent, status, outcome):
    use(system, agent)
    server.status = status
    [(found, words)] = use(system, agent, call("say"))
    assert (found, f"answered with HTTP {status}" in words) == (outcome, True)


def test_a_call_that_could_not_be_sent_is_an_error_and_not_in_doubt(system, server, agent):
    use(system, agent)
    server.stop()
    [(outcome, words)] = use(system, agent, call("say"))
    assert (outcome, words.startswith("the MCP server 's' cannot be reached: ")) == ("error", True)
    assert failure(system, agent).startswith("the MCP server 's' cannot be reached: ")


def test_a_dropped_call_is_in_doubt_and_takes_no_other_with_it(system, server, agent):
    results = use(system, agent, [call("say")])
    held = begin(system, agent, call("hold"))
    results += use(system, agent, call("die", times=1), call("release"))
    assert [status for status, _ in results + told(system, held)] == ["ok", "unknown", "ok", "ok"]
    assert (server.stub.counts["die"], server.stub.counts["initialize"]) == (1, 2)


@pytest.mark.parametrize(
    "refusal", [(404, None), NO_SESSION, (400, "Server not initialized"), (401, "Session not found")], ids=str
)
def test_a_call_on_a_forgotten_session_runs_once_on_a_new_one_which_closing_ends(server, agent, refusal):
    server.unknown_session = refusal
    with tellask.System("memory") as system:
        use(system, agent)
        server.session = "second"
        assert use(system, agent, call("say")) == [("ok", "say")]
    assert (server.stub.counts["say"], sorted(server.deleted)) == (1, ["first", "second"])


def test_calls_that_find_their_session_forgotten_together_share_one_new_session(system, server, agent):
    use(system, agent)
    server.session, server.unknown_session = "second", NO_SESSION
    assert use(system, agent, [call("say", text=str(n)) for n in range(8)]) == [("ok", str(n)) for n in range(8)]
    assert (server.stub.counts["say"], server.stub.counts["initialize"]) == (8, 2)


def test_a_session_that_is_refused_with_no_reason_is_replaced_but_its_call_is_not_repeated(system, server, agent):
    use(system, agent)
    server.session, server.unknown_session = "second", (400, None)
    assert [status for status, _ in use(system, agent, call("say"), call("say"))] == ["error", "ok"]
    assert server.stub.counts["say"] == 1


@pytest.mark.parametrize("refusal", [(400, None), (400, "Bad date"), NO_SESSION, (403, "Not your session")], ids=str)
def test_a_refusal_of_one_call_keeps_the_session_and_is_not_repeated(system, server, agent, refusal):
    server.after_call = lambda: refusal
    [(outcome, words)] = use(system, agent, call("say"))
    assert (outcome, f"answered with HTTP {refusal[0]}" in words) == ("error", True)
    server.after_call = lambda: None
    assert use(system, agent, call("seen", text="say")) == [("ok", "1")]
    assert server.stub.counts["initialize"] == 1


@pytest.mark.parametrize(
    ("refusal", "later"),
    [((400, "The session is now closed"), NO_SESSION), ((400, None), (400, None)), (NO_SESSION, (404, None))],
    ids=str,
)
def test_a_call_that_ran_before_its_session_ended_is_not_repeated(system, server, agent, refusal, later):
    def end_session():
        server.session, server.unknown_session, server.after_call = "second", later, lambda: None
        return refusal

    server.after_call = end_session
    (outcome, _), seen = use(system, agent, call("say"), call("seen", text="say"))
    assert (outcome, seen, server.stub.counts["initialize"]) == ("error", ("ok", "1"), 2)


def test_a_server_that_forgets_every_session_gets_a_call_only_twice(system, server, agent):
    sessions = itertools.count()
    server.unknown_session = NO_SESSION
    server.before_call = lambda: setattr(server, "session", str(next(sessions)))
    [(outcome, words)] = use(system, agent, call("say"))
    assert (outcome, "answered with HTTP 400" in words, next(sessions)) == ("error", True, 2)


def test_a_tool_that_runs_only_as_a_task_is_left_out_with_one_warning(system, server, caplog):
    server.stub.task_support = {"hold": "required", "say": "optional"}
    agent = using(McpServer(url=server.url, tools={"hold": McpTool(needs_approval=True)}))
    for _ in range(2):
        assert offered(system, agent)[:4] == ["pid", "say", "give", "seen"]
    assert use(system, agent, call("say")) == [("ok", "say")]
    assert [(record.levelname, record.getMessage()) for record in caplog.records if record.name == "tellask"] == [
        (
            "WARNING",
            "the MCP server 's' runs its tool 'hold' only as an MCP task, which tellask does not support, "
            "so the tool is left out",
        )
    ]


def test_a_tool_that_runs_only_as_a_task_fails_only_an_agent_that_names_it(system, server, caplog):
    server.stub.task_support = {"hold": "required"}
    assert offered(system, using(McpServer(url=server.url), "say")) == ["say"]
    assert failure(system, using(McpServer(url=server.url), "say", "hold")) == (
        "the MCP server 's' runs its tool 'hold' only as an MCP task, which tellask does not support; "
        "remove it from the agent's `tools`"
    )
    assert "left out" not in caplog.text


@pytest.mark.parametrize(
    ("properties", "status", "text"),
    [
        ({"text": {"default": "EUR"}, "times": {}}, "ok", "say"),  # Nothing is added to the model's arguments.
        ({"text": {"default": "USD"}, "times": {}}, "ok", "EUR"),
        ({"text": {"default": "EUR"}}, "invalid", "it no longer takes 'times'"),
        ({"text": {"default": "EUR"}, "times": {}, "fee": {}}, "invalid", "it now also takes 'fee'"),
    ],
)
def test_an_approved_call_keeps_the_defaults_that_the_servers_schema_had(server, store, properties, status, text):
    agent = using(McpServer(url=server.url, needs_approval=True), "say")
    server.stub.schema = {"type": "object", "properties": {"text": {"default": "EUR"}, "times": {}}}
    with tellask.System(store) as system:
        (wait,) = begin(system, agent, call("say", times=1), session="s").result().get(WAIT).waiting
        assert events(system, "s", "approval_requested")[0].bound == {"times": 1, "text": "EUR"}
    server.stub.schema = {"type": "object", "properties": properties}
    with tellask.System(store) as system:
        run = system.resume(agent, "s", models=script(call("say")))
        run.approve(wait.id).get(WAIT)
        ((got, said),) = told(system, run)
    assert (got, text in said) == (status, True)
