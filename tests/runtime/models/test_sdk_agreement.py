"""The official SDKs say what a well-formed stream means, and what a plain request looks like."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types import responses
from support.provider import Answer, Call, Provider
from wire import ADD, ask, request, user

from tellask.actors.ports.model import Document, Image, Message, Opaque, Text, ToolCall, ToolResult, Usage

HELLO = [{"role": "user", "content": "Hello."}]
ANSWERS = {
    "text": Answer('Grüße, 世界 🌍\n"quoted"\u2028end', piece=3),
    "nothing": Answer(""),
    "one call": Answer(calls=[Call("add", {"a": 1, "note": 'é } {"'})], piece=2),
    "text and calls": Answer("Let me see.", calls=[Call("add", {"a": 1}), Call("add", {"a": 1}), Call("now")]),
    "reasoning": Answer("So.", thinking="First this, and then that.", calls=[Call("now")]),
    "cut off": Answer("One, two,", finish="length"),
    "refused": Answer("I", finish="refusal"),
    "cached": Answer(
        "Hi", input_tokens=900, cached_tokens=800, written_tokens=60, output_tokens=70, reasoning_tokens=9
    ),
}
each_answer = pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)


def counted(read, wrote, read_details, wrote_details):
    return Usage(
        read, wrote, 0, read_details.cached_tokens, wrote_details.reasoning_tokens, read_details.cache_write_tokens
    )


def ours(provider, protocol):
    reports = []
    reply = ask(provider.spec(protocol), reports=reports)
    text = "".join(part.text for part in reply.content if isinstance(part, Text))
    assert "".join(item for item in reports if isinstance(item, str)) == text
    assert [item for item in reports if isinstance(item, Usage)][-1] == reply.usage
    return reply, text


@each_answer
def test_chat_completions_are_read_as_the_openai_sdk_reads_them(answer):
    with Provider(answer) as provider:
        reply, text = ours(provider, "openai")
        with (
            openai.OpenAI(base_url=f"{provider.url}/v1", api_key="unused") as client,
            client.chat.completions.stream(model="mock", messages=HELLO, stream_options={"include_usage": True}) as sdk,
        ):
            theirs = sdk.until_done().current_completion_snapshot
    (choice,) = theirs.choices

    assert text == choice.message.content == answer.text
    assert [(part.name, part.arguments) for part in reply.content if isinstance(part, ToolCall)] == [
        (call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()
    ]
    assert [item for part in reply.content if isinstance(part, Opaque) for item in part.data["reasoning_details"]] == (
        getattr(choice.message, "reasoning_details", [])
    )
    assert reply.finish == {"length": "length", "content_filter": "refusal"}.get(choice.finish_reason, "stop")
    usage = theirs.usage
    assert reply.usage == counted(
        usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details, usage.completion_tokens_details
    )
    assert len({(sent.path, json.dumps(sent.body, sort_keys=True)) for sent in provider.requests}) == 1


@each_answer
def test_messages_are_read_as_the_anthropic_sdk_reads_them(answer):
    with Provider(answer) as provider:
        reply, text = ours(provider, "anthropic")
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hello."}]}]
        with (
            anthropic.Anthropic(base_url=provider.url, api_key="unused") as client,
            client.messages.stream(model="mock", messages=messages, max_tokens=8192) as sdk,
        ):
            theirs = sdk.get_final_message()

    def as_block(part):
        if isinstance(part, ToolCall):
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
        return {"type": "text", "text": part.text} if isinstance(part, Text) else part.data

    assert text == answer.text
    assert [as_block(part) for part in reply.content] == [block.to_dict(exclude_none=True) for block in theirs.content]
    assert reply.finish == {"max_tokens": "length", "refusal": "refusal"}.get(theirs.stop_reason, "stop")
    usage = theirs.usage
    read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    thought = usage.output_tokens_details.thinking_tokens
    assert reply.usage == Usage(usage.input_tokens + read + written, usage.output_tokens, 0, read, thought, written)
    assert len({(sent.path, json.dumps(sent.body, sort_keys=True)) for sent in provider.requests}) == 1


@each_answer
def test_responses_are_read_as_the_openai_sdk_reads_them(answer):
    with Provider(answer) as provider:
        reply, text = ours(provider, "responses")
        asked = {"input": [{"type": "message", **HELLO[0]}], "store": False, "include": ["reasoning.encrypted_content"]}
        with (
            openai.OpenAI(base_url=f"{provider.url}/v1", api_key="unused") as client,
            client.responses.stream(model="mock", **asked) as sdk,
        ):
            *before, last = sdk
    theirs = last.response

    assert text == theirs.output_text == answer.text
    assert text == "".join(event.delta for event in before if event.type == "response.output_text.delta")
    assert [(part.name, part.arguments) for part in reply.content if isinstance(part, ToolCall)] == [
        (item.name, item.arguments) for item in theirs.output if item.type == "function_call"
    ]
    assert [part.data for part in reply.content if isinstance(part, Opaque)] == [
        item.to_dict(exclude_none=True) for item in theirs.output if item.type == "reasoning"
    ]
    reason = theirs.incomplete_details and theirs.incomplete_details.reason
    assert reply.finish == {"max_output_tokens": "length", "content_filter": "refusal", None: "stop"}[reason]
    usage = theirs.usage
    assert reply.usage == counted(
        usage.input_tokens, usage.output_tokens, usage.input_tokens_details, usage.output_tokens_details
    )
    assert len({(sent.path, json.dumps(sent.body, sort_keys=True)) for sent in provider.requests}) == 1


def test_a_request_over_responses_has_only_forms_that_the_sdk_declares():
    def check(sdk_type, value):
        """Validation drops the keys that a type does not declare, so the result shows that there were none."""
        assert pydantic.TypeAdapter(sdk_type).validate_python(value) == value

    files = (Image("image/gif", "R0lGODlh"), Document.from_bytes(b"%PDF-1.7"), Document(url="https://example.com/a"))
    with Provider(ANSWERS["reasoning"]) as provider:
        reply = ask(provider.spec("responses"))
        results = Message("tool", (ToolResult("call_0", "now", (Text("Noon."), *files)),))
        history = (Message("user", (Text("Look."), *files)), Message("assistant", reply.content), results, user("And?"))
        schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
        ask(provider.spec("responses"), request(*history, instruction="Be brief.", tools=[ADD]))
        ask(provider.spec("responses"), request(schema=schema))
    rich, typed = (sent.body for sent in provider.requests[1:])

    declared = responses.response_create_params.ResponseCreateParamsStreaming.__annotations__
    assert {*rich, *typed} <= declared.keys()
    check(responses.FunctionToolParam, *rich["tools"])
    check(responses.ResponseTextConfigParam, typed["text"])
    prompt, reasoning, said, call, output, _ = rich["input"]
    check(responses.EasyInputMessageParam, prompt)
    check(responses.EasyInputMessageParam, said)
    check(responses.ResponseFunctionToolCallParam, call)
    check(responses.response_input_item_param.FunctionCallOutput, output)
    assert reasoning.keys() <= responses.ResponseReasoningItemParam.__annotations__.keys()
    assert len(prompt["content"]) == len(output["output"]) == 4
