"""The official SDKs say what a well-formed stream means, and what a plain request looks like."""

import json

import anthropic
import openai
import pytest
from provider import Answer, Call, Provider
from wire import ask

from tellask.actors.model import Opaque, Text, ToolCall, Usage

HELLO = [{"role": "user", "content": "Hello."}]
ANSWERS = {
    "text": Answer('Grüße, 世界 🌍\n"quoted"\u2028end', piece=3),
    "nothing": Answer(""),
    "one call": Answer(calls=[Call("add", {"a": 1, "note": 'é } {"'})], piece=2),
    "text and calls": Answer("Let me see.", calls=[Call("add", {"a": 1}), Call("add", {"a": 1}), Call("now")]),
    "reasoning": Answer("So.", thinking="First this, and then that.", calls=[Call("now")]),
    "cut off": Answer("One, two,", finish="length"),
    "refused": Answer("I", finish="refusal"),
    "cached": Answer("Hi", input_tokens=900, cached_tokens=800, output_tokens=70),
}
each_answer = pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)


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
    assert reply.usage == Usage(theirs.usage.prompt_tokens, theirs.usage.completion_tokens)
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
    assert reply.usage == Usage(usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens)
    assert len({(sent.path, json.dumps(sent.body, sort_keys=True)) for sent in provider.requests}) == 1
