"""The decoders, with no socket."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.provider import PROTOCOLS, SIGNATURE, Answer, Call, chat_chunk, event
from wire import read

from tellask.actors.errors import ModelError
from tellask.actors.ports.model import Opaque, Reply, Text, ToolCall, Usage

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
RICH = Answer("Grüße, 世界 🌍\u2028\x85", thinking="Hm, é.", calls=[Call("f", {"a": "ü"}), Call("g")], piece=4)


def chat(*deltas, finish="stop"):
    return read("openai", [*(event(chat_chunk(**delta)) for delta in deltas), event(chat_chunk(finish))])


def messages(*events, stop="end_turn"):
    ending = [{"type": "message_delta", "delta": {"stop_reason": stop}}, {"type": "message_stop"}]
    return read("anthropic", map(event, [*events, *ending]))


def start(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def extend(index, **delta):
    return {"type": "content_block_delta", "index": index, "delta": delta}


def piece(name=None, arguments=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


def calls(reply):
    return [(part.name, part.arguments) for part in reply.content if isinstance(part, ToolCall)]


A, B = '{"a":1}', '{"b":2}'
TWO = [("f", A), ("g", B)]
TWICE = [("f", A), ("f", B)]


def in_halves(names, **fields):
    return [
        fragment
        for name, text in zip(names, (A, B), strict=True)
        for fragment in (piece(name, "", **fields), piece(None, text[:3], **fields), piece("", text[3:], **fields))
    ]


ODD_CALLS = {
    "all index 0": ([piece("f", A, index=0, id="x"), piece("g", B, index=0, id="y")], TWO),
    "all index 0, no id": (in_halves("fg", index=0), TWO),
    "all index 0, one name, an empty id": (in_halves("ff", index=0, id=""), TWICE),
    "all index 0, one name, one id": (in_halves("ff", index=0, id="x"), TWICE),
    "no index": ([piece("f", A, id="x"), piece("f", B, id="y")], TWICE),
    "no index, no id": (in_halves("ff"), TWICE),
    "the same call twice": ([piece("f", A, id=""), piece("f", A, id="")], [("f", A), ("f", A)]),
    "an empty id": ([piece("f", A, index=0, id=""), piece("g", B, index=1, id="")], TWO),
    "one id for all": ([piece("f", A, index=0, id="x"), piece("f", A, index=1, id="x")], [("f", A), ("f", A)]),
    "arguments as an object": ([piece("f", {"a": 1}, index=0), piece("f", {"b": 2}, index=0)], TWICE),
    "interleaved by index": (
        [piece("f", A[:3], index=1), piece("g", B[:3], index=2), piece("", A[3:], index=1), piece("", B[3:], index=2)],
        TWO,
    ),
    "interleaved by id": (
        [piece("f", A[:3], id="x"), piece("g", B[:3], id="y"), piece("", A[3:], id="x"), piece("", B[3:], id="y")],
        TWO,
    ),
    "a new id on each fragment": ([piece("f", A[:3], index=0, id="x"), piece("", A[3:], index=0, id="y")], [("f", A)]),
    "a new index on each fragment": ([piece("f", A[:3], index=0), piece("", A[3:], index=1)], [("f", A)]),
    "the name on each fragment": ([piece("f", text, index=0) for text in (A[:3], A[3:], "")], [("f", A)]),
    "the name in pieces": ([piece("get_", index=0, id="x"), piece("it", A, index=0)], [("get_it", A)]),
    "the name last": ([piece(None, A, index=0, id="x"), piece("f", index=0)], [("f", A)]),
    "restated at the end": ([piece("f", A, index=0, id="x")] * 2, [("f", A)]),
    "an empty object first": ([piece("f", "{}", index=0), piece(None, A, index=0)], [("f", A)]),
    "no arguments": ([piece("f", index=0), piece("g", index=0)], [("f", ""), ("g", "")]),
    "a cut call, then a whole one": ([piece("f", A[:3], id="x"), piece("f", B, id="y")], [("f", A[:3]), ("f", B)]),
}


@pytest.mark.parametrize(("fragments", "expected"), ODD_CALLS.values(), ids=ODD_CALLS)
def test_each_streamed_call_is_recovered_whole(fragments, expected):
    assert calls(chat(*({"tool_calls": [fragment]} for fragment in fragments))) == expected
    assert calls(chat({"tool_calls": fragments})) == expected


def test_messages_calls_survive_one_index_no_id_and_arguments_as_an_object():
    reply = messages(
        start(0, type="tool_use", id="", name="f", input={}),
        extend(0, type="input_json_delta", partial_json=A),
        start(0, type="tool_use", name="g", input={"b": 2}),
        start(0, type="tool_use", name="h", input={}),
    )
    assert calls(reply) == [*TWO, ("h", "")]


def test_a_call_with_no_name_is_a_failure_to_retry():
    with pytest.raises(ModelError, match="no name") as caught:
        chat({"tool_calls": [piece(None, A, index=0)]})
    assert caught.value.retryable


@each_protocol
@pytest.mark.parametrize(("said", "finish"), [("stop", "stop"), (None, "stop"), ("length", "length")])
def test_arguments_are_passed_on_as_written_whatever_the_finish(protocol, said, finish):
    reply = read(protocol, Answer(calls=[Call("f", A), Call("g", '{"b": "cut')], finish=said).chunks(protocol))
    assert (calls(reply), reply.finish) == ([("f", A), ("g", '{"b": "cut')], finish)


def test_a_later_finish_reason_does_not_hide_a_token_limit():
    assert read("openai", [event(chat_chunk("length")), event(chat_chunk("tool_calls"))]).finish == "length"


def test_a_refusal_keeps_its_words():
    assert chat({"refusal": "I can"}, {"refusal": "not."}) == Reply((Text("I cannot."),), "refusal")


def test_content_may_be_a_list_of_parts():
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Hi"}]
    assert chat({"content": parts}).content == (Text("Hi"),)


@each_protocol
def test_a_stream_cut_anywhere_before_its_finish_is_a_failure_to_retry(protocol):
    chunks = Answer("Hi", calls=[Call("f")]).chunks(protocol)
    # In Chat Completions only the usage and [DONE] follow the finish reason.
    body = b"".join(chunks[:-2] if protocol == "openai" else chunks).rstrip()
    assert calls(read(protocol, [body])) == [("f", "{}")]
    for end in range(len(body)):
        with pytest.raises(ModelError, match="ended before") as caught:
            read(protocol, [body[:end]])
        assert caught.value.retryable


@each_protocol
def test_a_closing_event_with_no_finish_reason_is_a_failure_to_retry(protocol):
    chunks = Answer("Half an ans").chunks(protocol)
    with pytest.raises(ModelError, match="ended before"):
        read(protocol, [*chunks[:3], event("[DONE]") if protocol == "responses" else chunks[-1]])


def failure(type, **fields):
    return {"type": "error", "error": {"type": type, "message": "why", **fields}}


@each_protocol
@pytest.mark.parametrize(
    ("chunk", "retryable", "throttled"),
    [
        (event(failure("api_error")), True, False),
        (event(failure("overloaded_error")), True, True),
        (event(failure("rate_limit_error")), True, True),
        (event(failure("invalid_request_error")), False, False),
        (event(failure("tokens", code="insufficient_quota")), False, False),
        (event({"error": {"code": 502, "message": "why"}}), True, False),
        (event({"error": {"code": 429, "message": "why"}}), True, True),
        (event({"error": "why"}), True, False),
        (b"event: error\ndata: why\n\n", True, False),
    ],
)
def test_an_error_after_a_200_is_never_taken_for_an_answer(protocol, chunk, retryable, throttled):
    *body, closing = Answer("All of it.").chunks(protocol)
    with pytest.raises(ModelError, match=r"broke off with an error: why$") as caught:
        read(protocol, [*body, chunk, closing])
    assert (caught.value.retryable, caught.value.throttled) == (retryable, throttled)


@pytest.mark.parametrize(
    ("protocol", "reason"),
    [
        ("openai", "error"),
        ("openai", "abort"),
        ("openai", "function_call_filter: MALFORMED_FUNCTION_CALL"),
        ("anthropic", "schema_enforcement_failed"),
    ],
)
def test_a_finish_reason_that_means_failure_is_retried(protocol, reason):
    with pytest.raises(ModelError) as caught:
        read(protocol, Answer("Some", finish=reason).chunks(protocol))
    assert caught.value.retryable


@each_protocol
@pytest.mark.parametrize("data", [b"{oops", b"[1]", b'{"choices": 1, "delta": 1, "item": 1}', b'{"error": "\xff"}'])
def test_an_event_that_cannot_be_read_is_a_failure_to_retry(protocol, data):
    with pytest.raises(ModelError, match="cannot be read") as caught:
        read(protocol, [b"data: " + data + b"\n\n"])
    assert caught.value.retryable


def test_cumulative_usage_is_reported_as_it_grows_and_counts_the_cache():
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300, "output_tokens": 1}
    events = [
        {"type": "message_start", "message": {"usage": usage}},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 4}},
        {"type": "message_delta", "delta": {}, "usage": {"input_tokens": 2, "output_tokens": 9}},
    ]
    reports = []
    with pytest.raises(ModelError):
        read("anthropic", map(event, events), reports)
    assert reports == [
        Usage(*totals, cached_tokens=20, cache_write_tokens=300) for totals in ((321, 1), (321, 4), (322, 9))
    ]


def test_reasoning_that_is_counted_only_in_the_total_is_output():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    assert read("openai", [event({**chat_chunk("stop"), "usage": usage})]).usage == Usage(10, 105, reasoning_tokens=100)


def test_reasoning_details_are_joined_block_by_block():
    def text(**fields):
        return {"type": "reasoning.text", "index": 0, **fields}

    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "xy"]
    details = [
        text(text="a", signature=""),
        text(text="b"),
        text(signature="1"),
        text(text="c", signature="2"),
        *sealed,
    ]
    (part,) = chat(*({"reasoning_details": [detail]} for detail in details)).content
    assert part.data == {"reasoning_details": [text(text="ab", signature="1"), text(text="c", signature="2"), *sealed]}


def test_blocks_and_events_of_unknown_types_do_no_harm():
    reply = messages(
        start(0, type="redacted_thinking", data="xyz"),
        {"type": "news"},
        start(1, type="server_tool_use", id="s", name="search", input={}),
        extend(1, type="input_json_delta", partial_json=A),
        start(2, type="compaction", content=None),
        extend(2, type="compaction_delta", content="short"),
        start(3, type="text", text="Hi"),
        extend(3, type="citations_delta", citation={}),
    )
    assert [part.data if isinstance(part, Opaque) else part for part in reply.content] == [
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "server_tool_use", "id": "s", "name": "search", "input": {"a": 1}},
        {"type": "compaction", "content": "short"},
        Text("Hi"),
    ]


WHOLE = {
    "responses": {
        "output": [
            {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
            *[{"type": "function_call", "name": "f", "arguments": A}] * 2,
        ],
        "status": "incomplete",
        "incomplete_details": {"reason": "max_output_tokens"},
        "usage": {"input_tokens": 3, "output_tokens": 4},
    },
    "openai": {
        "choices": [{"message": {"content": "Hi", "tool_calls": [piece("f", A)] * 2}, "finish_reason": "length"}],
        "usage": {"prompt_tokens": 3, "completion_tokens": 4},
    },
    "anthropic": {
        "content": [{"type": "text", "text": "Hi"}, *[{"type": "tool_use", "name": "f", "input": {"a": 1}}] * 2],
        "stop_reason": "max_tokens",
        "usage": {"input_tokens": 3, "output_tokens": 4},
    },
}


@each_protocol
def test_a_server_that_ignores_stream_is_understood(protocol):
    body, reports = json.dumps(WHOLE[protocol], indent=2).encode(), []
    reply = read(protocol, [b"\n\n", body[:9], body[9:]], reports)
    assert reply == Reply((Text("Hi"), ToolCall("f", A), ToolCall("f", A)), "length", Usage(3, 4))
    assert reports == [Usage(3, 4), "Hi"]


@each_protocol
@pytest.mark.parametrize("body", ["<html>Sign in</html>", "OK", '{"status": "up"}', '{"choices": 1, "content": 1}'])
def test_a_body_that_is_no_reply_is_quoted_and_not_retried(protocol, body):
    with pytest.raises(ModelError) as caught:
        read(protocol, [body.encode()])
    assert str(caught.value) == f"the answer is not a model's reply, so check the base URL: {body}"
    assert not caught.value.retryable


@each_protocol
@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(data=st.data(), newline=st.sampled_from([b"\n", b"\r\n", b"\r"]), opening=st.sampled_from(["", "\ufeff", ":\n"]))
def test_the_reply_is_the_same_however_the_bytes_are_split(protocol, data, newline, opening):
    plain_reports, reports = [], []
    plain = read(protocol, RICH.chunks(protocol), plain_reports)
    body = (opening.encode() + b": still here\n\n".join(RICH.chunks(protocol))).replace(b"\n", newline)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=40)))
    chunks = [body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert (read(protocol, chunks, reports), reports) == (plain, plain_reports)


@each_protocol
def test_a_stream_may_come_a_byte_at_a_time_with_events_over_several_lines(protocol):
    body = b"".join(RICH.chunks(protocol)).replace(b'"index":', b'"index":\ndata:').replace(b"\n", b"\r\n")
    reasoning, *rest = read(protocol, [bytes([byte]) for byte in body]).content
    assert rest == [Text(RICH.text), ToolCall("f", '{"a": "ü"}', "call_0"), ToolCall("g", "{}", "call_1")]
    assert SIGNATURE.encode() in bytes(reasoning.data_json)
