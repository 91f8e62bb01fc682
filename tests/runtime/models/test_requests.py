"""The encoders, with no socket."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.provider import PROTOCOLS, Received, chat_chunk, event, fault_in, provider_of
from wire import ADD, read, request, user

from tellask.actors.ports.model import Image, Message, Opaque, Text, ToolCall, ToolResult
from tellask.runtime.models.protocols import anthropic, openai, responses
from tellask.runtime.models.protocols.schemas import strict_schema
from tellask.runtime.models.providers import Endpoint
from tellask.topology.values import decode, encode

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
THINKING = Opaque("anthropic", encode({"type": "thinking", "thinking": "Hm.", "signature": "s"}))
REASONING = Opaque("openai", encode({"reasoning_content": "Hm."}))
ENCRYPTED = Opaque("responses", encode({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"}))


def body(protocol, asked, *, url="http://h/v1", name="m", schema=None):
    encoder = {"anthropic": anthropic, "responses": responses, "openai": openai}[protocol]
    address = Endpoint(provider_of(protocol), name, url, (), 1)
    made = encoder.request_body(asked, address, schema and encode(schema), frozenset())
    return json.loads(msgspec.json.encode(made))


def assistant(*parts):
    return Message("assistant", parts)


def results(*parts):
    return Message("tool", parts)


CALL = ToolCall("add", '{"a":1}', "a1")
RESULT = ToolResult("a1", "add", (Text("1"),))
CONVERSATION = request(
    user("One."),
    user("Two."),
    assistant(REASONING, THINKING, Text("Adding."), CALL, ToolCall("add", "{}", "a2")),
    results(RESULT, ToolResult("a2", "add", (Text("no a"),), is_error=True)),
    user("And?"),
    instruction="Be brief.",
    tools=[ADD],
)


def test_a_conversation_becomes_chat_completions_messages():
    sent = body("openai", CONVERSATION)
    assert sent["tools"] == [
        {"type": "function", "function": {"name": "add", "description": ADD.description, "parameters": ADD.parameters}}
    ]
    assert sent["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One.\n\nTwo."},
        {
            "role": "assistant",
            "content": "Adding.",
            "reasoning_content": "Hm.",
            "tool_calls": [
                {"id": "a1", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}},
                {"id": "a2", "type": "function", "function": {"name": "add", "arguments": "{}"}},
            ],
        },
        {"role": "tool", "tool_call_id": "a1", "content": "1"},
        {"role": "tool", "tool_call_id": "a2", "content": "Error: no a"},
        {"role": "user", "content": "And?"},
    ]


def test_a_conversation_becomes_anthropic_messages():
    sent = body("anthropic", CONVERSATION)
    assert sent["system"] == "Be brief."
    assert sent["tools"] == [{"name": "add", "description": ADD.description, "input_schema": ADD.parameters}]
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "user"]
    assert [block for message in sent["messages"] for block in message["content"]] == [
        {"type": "text", "text": "One.\n\nTwo."},
        THINKING.data,
        {"type": "text", "text": "Adding."},
        {"type": "tool_use", "id": "a1", "name": "add", "input": {"a": 1}},
        {"type": "tool_use", "id": "a2", "name": "add", "input": {}},
        {"type": "tool_result", "tool_use_id": "a1", "content": "1"},
        {"type": "tool_result", "tool_use_id": "a2", "content": "no a", "is_error": True},
        {"type": "text", "text": "And?"},
    ]


@st.composite
def conversations(draw):
    texts = st.sampled_from(["", " \n", "words"]).map(Text)
    images = [Image("image/gif", "R0lGODlh"), Image(url="https://example.com/a.png"), Image("image/bmp", "Qk0=")]
    contents = st.lists(texts | st.sampled_from(images), max_size=3).map(tuple)
    messages = []
    for turn in range(draw(st.integers(0, 6))):
        if draw(st.booleans()):
            messages.append(Message("user", draw(contents)))
            continue
        names = draw(st.lists(st.sampled_from(["add", "made.up name"]), max_size=2))
        calls = [ToolCall(name, "{}", f"c{turn}{index}") for index, name in enumerate(names)]
        reasoning = draw(st.lists(st.sampled_from([THINKING, REASONING, ENCRYPTED]), max_size=1))
        messages.append(assistant(*reasoning, *draw(st.lists(texts, max_size=2)), *calls))
        if calls:
            answers = (ToolResult(call.id, call.name, draw(contents), draw(st.booleans())) for call in calls)
            messages.append(results(*answers))
    return messages


@each_protocol
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(messages=conversations(), tools=st.sampled_from([[], [ADD]]))
@pytest.mark.slow
def test_every_conversation_is_one_that_a_provider_accepts(protocol, messages, tools):
    sent = body(protocol, request(*messages, tools=tools))
    received = Received(0, {"anthropic": "/v1/messages"}.get(protocol, f"/v1/{protocol}"), {}, sent)
    roles = [message["role"] for message in received.messages]
    assert fault_in(received) is None
    assert roles[0] == "user"
    assert all(role == "tool" or role != roles[index + 1] for index, role in enumerate(roles[:-1]))
    assert len(received.results) == sum(len(message.calls) for message in messages)
    parts = [inner for m in messages for part in m.content for inner in getattr(part, "content", [part])]
    assert len(received.images) == sum(isinstance(part, Image) and part.media_type != "image/bmp" for part in parts)


def test_anthropic_is_told_not_to_call_the_tools_that_only_the_history_has():
    sent = body("anthropic", request(user("Go."), assistant(CALL), results(RESULT)))
    assert sent["tools"] == [{"name": "add", "input_schema": {"type": "object"}}]
    assert sent["tool_choice"] == {"type": "none"}


def test_a_mistral_model_gets_a_turn_between_a_tool_and_the_user():
    roles = [message["role"] for message in body("openai", CONVERSATION, name="Devstral-Small")["messages"]]
    assert roles[-3:] == ["tool", "assistant", "user"]


def test_a_signature_on_a_call_goes_back_on_that_call_and_only_in_its_own_protocol():
    extra = {"google": {"thought_signature": "sig"}}
    fragments = [{"function": {"name": "f", "arguments": "{}"}}, {"extra_content": extra}, {"function": {"name": "g"}}]
    reply = read("openai", [event(chat_chunk("stop", tool_calls=fragments))])
    asked = request(user("Go."), assistant(*reply.content), results(RESULT))
    assert [call.get("extra_content") for call in body("openai", asked)["messages"][1]["tool_calls"]] == [extra, None]
    assert "sig" not in json.dumps(body("anthropic", asked))


def test_reasoning_content_goes_back_and_is_then_on_every_assistant_message():
    chunks = [chat_chunk(reasoning_content="Hm"), chat_chunk(reasoning_content="m."), chat_chunk("stop", content="A")]
    reply = read("openai", map(event, chunks))
    sent = body("openai", request(user("1"), assistant(*reply.content), user("2"), assistant(Text("B")), user("3")))
    assert [message.get("reasoning_content") for message in sent["messages"]] == [None, "Hmm.", None, " ", None]


FORMAT = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
THINK = {"type": "enabled", "budget_tokens": 10000}


@pytest.mark.parametrize(
    ("protocol", "params", "key", "value"),
    [
        ("openai", {"temperature": 0}, "temperature", 0),
        ("openai", {"max_tokens": 5}, "max_tokens", 5),
        ("openai", {"stream_options": None}, "stream_options", "absent"),
        ("openai", {"stream": False}, "stream_options", "absent"),
        ("openai", {"parallel_tool_calls": False}, "parallel_tool_calls", "absent"),
        ("openai", {"response_format": None}, "response_format", "absent"),
        ("openai", {"response_format": {"type": "json_object"}}, "response_format", {"type": "json_object"}),
        ("responses", {}, "store", False),
        ("responses", {"max_tokens": 50}, "max_output_tokens", 50),
        ("responses", {"max_completion_tokens": 50, "max_tokens": 60}, "max_output_tokens", 50),
        (
            "responses",
            {"reasoning_effort": "low", "reasoning": {"summary": "auto"}},
            "reasoning",
            {"effort": "low", "summary": "auto"},
        ),
        ("responses", {"reasoning_effort": None}, "reasoning", "absent"),
        ("responses", {"response_format": None, "verbosity": "low"}, "text", {"verbosity": "low"}),
        ("responses", {"response_format": None}, "text", "absent"),
        ("responses", {"response_format": {"type": "json_object"}}, "text", {"format": {"type": "json_object"}}),
        (
            "responses",
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}}},
            "text",
            {"format": {"type": "json_schema", "name": "n", "schema": {}}},
        ),
        ("responses", {"stream_options": {"include_usage": True}}, "stream_options", "absent"),
        ("responses", {"n": 1}, "n", "absent"),
        ("responses", {"include": ["x"]}, "include", ["x", "reasoning.encrypted_content"]),
        ("responses", {"include": None}, "include", "absent"),
        ("responses", {"web_search_options": {}}, "tools", [{"type": "web_search"}]),
        (
            "responses",
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "function", "function": {"name": "f"}}},
            "tool_choice",
            {"type": "function", "name": "f"},
        ),
        ("anthropic", {}, "max_tokens", 8192),
        ("anthropic", {"thinking": THINK}, "max_tokens", 18192),
        ("anthropic", {"thinking": THINK, "max_tokens": 12000}, "max_tokens", 12000),
        ("anthropic", {"tool_choice": {"type": "any"}}, "tool_choice", "absent"),
        ("anthropic", {"output_config": {"effort": "low"}}, "output_config", {**FORMAT, "effort": "low"}),
        ("anthropic", {"output_config": {"format": None}}, "output_config", "absent"),
        ("anthropic", {"output_config": None}, "output_config", "absent"),
    ],
)
def test_params_go_into_the_body_and_a_null_removes_a_default(protocol, params, key, value):
    assert body(protocol, request(params=params), schema={"type": "object"}).get(key, "absent") == value


def test_tools_in_params_add_to_the_agents():
    sent = body("anthropic", request(tools=[ADD], params={"tools": [{"type": "web_search_20250305", "name": "web"}]}))
    assert [tool["name"] for tool in sent["tools"]] == ["add", "web"]


def test_openai_itself_gets_max_tokens_under_its_new_name():
    sent = body("openai", request(params={"max_tokens": 5}), url="https://api.openai.com/v1/chat/completions")
    assert (sent["max_completion_tokens"], "max_tokens" in sent) == (5, False)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def test_a_schema_is_inlined_closed_and_rid_of_bounds():
    line = {"type": "object", "title": "Line", "properties": {"n": {"type": "integer", "minimum": 1, "default": 1}}}
    fields = {
        "level": {"enum": ["low", "high"], "description": "How bad."},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}, "maxItems": 3},
        "title": {"anyOf": [{"type": "string", "pattern": "^a"}, {"type": "null"}]},
    }
    schema = {"$ref": "#/$defs/Top", "$defs": {"Top": {"type": "object", "properties": fields}, "Line": line}}
    assert decode(strict_schema(bytes(encode(schema)))) == closed(
        level={"type": "string", "enum": ["low", "high"], "description": "How bad."},
        lines={"type": "array", "items": closed(n={"type": "integer"})},
        title={"anyOf": [{"type": "string"}, {"type": "null"}]},
    )


@pytest.mark.parametrize(
    "schema",
    [
        None,
        {"type": "array", "items": {"type": "string"}},
        closed(anything={}),
        closed(mapping={"type": "object", "additionalProperties": {"type": "integer"}}),
        closed(pair={"type": "array", "prefixItems": [{"type": "string"}], "items": False}),
        closed(mixed={"enum": ["a", 1]}),
        closed(**{f"f{n}": {"anyOf": [{"type": "string"}, {"type": "null"}]} for n in range(17)}),
        {"$ref": "#/$defs/Tree", "$defs": {"Tree": closed(left={"$ref": "#/$defs/Tree"})}},
        {"$ref": "#/$defs/Loop", "$defs": {"Loop": {"$ref": "#/$defs/Loop"}}},
    ],
)
def test_a_schema_that_some_provider_would_refuse_gives_no_constraint(schema):
    assert strict_schema(bytes(encode(schema))) is None
