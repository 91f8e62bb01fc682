"""What a model is offered and told by an MCP server's tools, and what their options do."""

import json
import subprocess
import sys

import pytest
from mcp_stub import TOOLS
from mcp_support import STUB, begin, failure, last_request, offered, script, stub, told, use, using
from support import WAIT, events

import tellask
from tellask import McpTool
from tellask.actors.ports.model import Image, Text
from tellask.testing import call

PICTURE = {"type": "image", "mimeType": "image/png", "data": "iVBORw=="}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.slow
def test_a_server_that_we_did_not_write_converts_a_time_and_reports_a_bad_zone(system, tmp_path):
    (tmp_path / "t.yaml").write_text(
        "mcp:\n  time: {command: [mcp-server-time, --local-timezone, UTC]}\n"
        "agents:\n  main: {kind: llm, tools: [mcp:time]}\n"
    )
    convert = call("convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
    request = last_request(
        system, tellask.load(tmp_path / "t.yaml"), [convert, call("get_current_time", timezone="Oz")]
    )
    required = {tool.name: tool.parameters["required"] for tool in request.tools}
    assert required == {
        "get_current_time": ["timezone"],
        "convert_time": ["source_timezone", "time", "target_timezone"],
    }
    converted, refused = request.messages[-1].content
    assert json.loads(converted.text)["target"]["datetime"].endswith("T21:00:00+09:00")
    assert (converted.is_error, refused.is_error, "Invalid timezone" in refused.text) == (False, True, True)


def test_every_page_of_tools_is_offered_under_names_that_providers_accept(system, tmp_path):
    agent = using(stub(tmp_path))
    *plain, marked, kept, mended = offered(system, agent)
    assert (plain, marked[:4], len(marked), kept, mended) == (TOOLS[:-3], "a_b_", 12, "a_b", "c_d")
    assert use(system, agent, [call(marked), call(kept), call(mended)]) == [("ok", n) for n in ("a.b", "a_b", "c.d")]


def test_an_agent_that_names_tools_gets_only_those(system, tmp_path):
    tools = last_request(system, using(stub(tmp_path), "c.d", "say")).tools
    schema = {"type": "object", "properties": {}}
    assert [(tool.name, tool.description, tool.parameters) for tool in tools] == [
        ("c_d", "The c.d tool.", schema),
        ("say", "The say tool.", schema),
    ]


def test_a_tool_that_the_server_lacks_fails_the_agent_with_the_likely_intent(system, tmp_path):
    message = failure(system, using(stub(tmp_path), "relaese"))
    assert message == "the MCP server 's' has no tool 'relaese'; did you mean 'release'?"
    message = failure(system, using(stub(tmp_path, tools={"relaese": McpTool(needs_approval=True)}), "say"))
    assert message.endswith("has no tool 'relaese', for which its `tools` sets options; did you mean 'release'?")


def test_the_list_is_fetched_once_until_the_server_says_that_it_has_changed(system, tmp_path):
    agent, pages = using(stub(tmp_path)), call("seen", text="tools/list")
    runs = [begin(system, agent, pages) for _ in range(10)]
    assert [told(system, run) for run in runs] == [[("ok", "3")]] * 10
    use(system, agent, call("grow", text="new"))
    assert offered(system, agent)[-1] == "new"
    assert use(system, agent, pages) == [("ok", "6")]


def test_each_kind_of_content_reaches_the_model_as_text_or_as_an_image(system, tmp_path):
    image = Image("image/png", "iVBORw==")
    blob = {"uri": "file:///a", "mimeType": "image/png", "blob": "iVBORw=="}
    bitmap = {"type": "image", "mimeType": "image/bmp", "data": "Qk0AAA=="}
    cases = [
        ({"content": [text("a"), text("b"), PICTURE, text("c")]}, (Text("a\nb"), image, Text("c"))),
        ({"content": [{"type": "resource", "resource": blob}]}, (image,)),
        ({"content": [], "structuredContent": {"n": 1}}, (Text('{"n":1}'),)),
        ({"content": [text("one")], "structuredContent": {"n": 1}}, (Text("one"),)),
        ({"content": []}, (Text("[no content]"),)),
        (
            {"content": [bitmap, {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="}]},
            (Text("[image of type image/bmp, 4 bytes, not shown]\n[audio of type audio/wav, 4 bytes, not shown]"),),
        ),
        (
            {"content": [{"type": "resource_link", "name": "a", "uri": "file:///a"}]},
            (Text("[link to the resource a, file:///a]"),),
        ),
        (
            {"content": [{"type": "resource", "resource": {"uri": "file:///a", "text": "Hi"}}]},
            (Text("[resource file:///a]\nHi"),),
        ),
    ]
    request = last_request(system, using(stub(tmp_path)), [call("give", **given) for given, _ in cases])
    assert [result.content for result in request.messages[-1].content] == [parts for _, parts in cases]


def test_errors_go_to_the_model_and_leave_the_connection_as_it_was(system, tmp_path):
    bad = [
        call("give", content=[text("No such city.")], isError=True),
        call("refuse"),
        tellask.ToolCall("say", "[1]"),
        call("give", content=7),
    ]
    before, error, refusal, invalid, garbled, after = use(system, using(stub(tmp_path)), call("pid"), bad, call("pid"))
    assert error == ("error", "No such city.")
    assert refusal == ("error", "the MCP server 's' answered with an error: not now")
    assert invalid == ("invalid", "The tool did not run: wrong arguments for say: they must be a JSON object")
    assert (garbled[0], "gave no answer that can be read" in garbled[1]) == ("unknown", True)
    assert before == after


def test_a_tools_own_needs_approval_overrides_the_servers(system, tmp_path):
    agent = using(stub(tmp_path, needs_approval=True, tools={"seen": McpTool(needs_approval=False)}))
    run = begin(system, agent, call("say", text="hello"))
    [wait] = run.result().get(WAIT).waiting
    assert (wait.tool, wait.args) == ("say", {"text": "hello"})
    assert use(system, agent, call("seen", text="say")) == [("ok", "0")]
    run.approve(wait.id).get(WAIT)
    assert told(system, run) == [("ok", "hello")]


def test_a_tools_own_max_output_overrides_the_servers(system, tmp_path):
    agent = using(stub(tmp_path, max_output=1000, tools={"say": McpTool(max_output=5000)}))
    long = "x" * 3000
    request = last_request(system, agent, [call("say", text=long), call("a_b", text=long)])
    whole, cut = request.messages[-1].content
    assert (whole.text, "of 3000 are not shown" in cut.text) == (long, True)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "failed"),
        ({"polls": True}, "completed"),
        ({"tools": {"say": McpTool(polls=True)}}, "completed"),
        ({"polls": True, "tools": {"say": McpTool(polls=False)}}, "failed"),
    ],
)
def test_only_a_tool_that_polls_may_be_called_again_and_again(system, tmp_path, options, status):
    run = begin(system, using(stub(tmp_path, **options)), *[call("say")] * 5)
    assert run.result().get(WAIT).status == status


def test_a_call_that_times_out_is_cancelled_at_the_server_and_harms_no_other(system, tmp_path):
    agent = using(stub(tmp_path, timeout=WAIT, tools={"hold": McpTool(timeout=0.1)}))
    turn = [call("hold"), call("seen", text="notifications/cancelled", times=1)]
    before, held, cancellations, after = use(system, agent, call("pid"), turn, call("pid"))
    assert (held[0], "timed out" in held[1], cancellations, before) == ("unknown", True, ("ok", "1"), after)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "unknown"),
        ({"idempotent": True}, "ok"),
        ({"tools": {"hold": McpTool(idempotent=True)}}, "ok"),
        ({"idempotent": True, "tools": {"hold": McpTool(idempotent=False)}}, "unknown"),
    ],
)
def test_an_interrupted_call_runs_again_only_if_the_topology_says_that_it_may(tmp_path, options, status):
    agent, store = using(stub(tmp_path, **options)), tellask.open_store("memory")
    with tellask.System(store) as system:
        begin(system, agent, call("hold"), session="s")
        use(system, agent, call("seen", text="hold", times=1))
    with tellask.System(store) as system:
        use(system, agent, call("release"))
        assert told(system, system.resume(agent, "s", models=script(call("hold"))))[-1][0] == status
        assert use(system, agent, call("seen", text="hold")) == [("ok", "1" if status == "ok" else "0")]


def test_a_command_runs_in_its_files_folder_and_sees_only_the_variables_given_to_it(system, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-secret")
    server = {"command": [sys.executable, STUB], "env": {"KEY": "is ${SHOP_KEY}"}}
    (tmp_path / "t.json").write_text(
        json.dumps({"mcp": {"s": server}, "agents": {"main": {"kind": "llm", "tools": ["mcp:s"]}}})
    )
    calls = [call("getenv", text="KEY"), call("getenv", text="SHOP_KEY"), call("pid")]
    given, other, pid = use(system, tellask.load(tmp_path / "t.json"), calls)
    assert (given[1], other[1], pid[1]) == ("is sk-secret", "None", (tmp_path / "pids").read_text().strip())


def test_a_variable_that_is_not_set_refuses_the_start(system, tmp_path, monkeypatch):
    monkeypatch.delenv("SHOP_KEY", raising=False)
    with pytest.raises(tellask.Refused, match="server 's' needs the environment variable SHOP_KEY, which is not set"):
        begin(system, using(stub(tmp_path, env={"KEY": "${SHOP_KEY}"})), session="s")
    assert events(system, "s") == []


def test_a_missing_sdk_refuses_the_start_with_the_command_that_installs_it(system, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(tellask.Refused, match=r"pip install 'mcp>=2\.4,<3'"):
        begin(system, using(stub(tmp_path)))


def test_the_sdk_is_not_imported_until_a_server_is_used():
    code = "import sys, tellask; tellask.System('memory').close().get(); print({'mcp', 'anyio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
