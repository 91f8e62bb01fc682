"""Which protocol is spoken, and what Responses has that the others lack."""

import json
from typing import TypedDict

import pytest
from support import completed, events, finish, topology
from support.provider import Answer, Call, Provider, Raw, event, responses_ending
from support.vendors import refusal
from wire import ADD, read, request

import tellask
from tellask import LLM, Map, ModelSpec
from tellask.runtime.models.fixes import RequestEncoder
from tellask.runtime.models.providers import endpoint

NO_TOOLS_HERE = (
    "Function tools with reasoning_effort are not supported for gpt-5.6-terra in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)


async def look() -> str:
    """Look something up."""
    return "found"


def current_gpt(request):
    if request.protocol == "openai" and request.tools:
        return refusal(NO_TOOLS_HERE)
    return Answer(calls=[Call("look")], thinking="Hm.") if request.tools and not request.results else "Done."


@pytest.mark.parametrize(
    ("options", "params", "protocol"),
    [
        ({}, {}, "responses"),
        ({"base_url": "https://eu.api.openai.com/v1"}, {"max_tokens": 100, "reasoning_effort": "low"}, "responses"),
        ({}, {"n": 1, "frequency_penalty": 0, "seed": None}, "responses"),
        ({}, {"seed": 0}, "chat"),
        ({}, {"stop": ["\n"]}, "chat"),
        ({}, {"max_tokens": 1}, "chat"),
        ({}, {"web_search_options": {}}, "chat"),
        ({"protocol": "chat"}, {}, "chat"),
        ({"base_url": "https://api.openai.com/v1/chat/completions"}, {}, "chat"),
        ({"base_url": "https://example.com/v1"}, {}, "chat"),
        ({"base_url": "https://example.com/v1/responses"}, {}, "responses"),
        ({"base_url": "https://example.com/v1/chat/completions", "protocol": "responses"}, {"seed": 1}, "responses"),
        ({"provider": "ollama"}, {}, "chat"),
    ],
)
def test_the_protocol_follows_the_spec_the_address_and_the_params(monkeypatch, options, params, protocol):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    address = endpoint(ModelSpec(**{"provider": "openai", "name": "m", **options}))
    wire = RequestEncoder(address).draft(request(tools=[ADD], params=params)).wire
    assert (wire.protocol, "input" in json.loads(wire.data)) == (protocol, protocol == "responses")
    assert address.url_for(protocol).endswith("/v1/responses" if protocol == "responses" else "/v1/chat/completions")


def test_a_server_that_names_responses_is_asked_there_from_then_on(system):
    agents = topology(main=Map(agent="ask"), ask=LLM(tools=[look]))
    with Provider(current_gpt) as provider:
        model = provider.spec(params={"reasoning_effort": "high", "max_tokens": 500}, max_retries=0, max_concurrency=2)
        for _ in range(2):
            assert completed(finish(system, agents, [1, 2, 3], model=model)) == ["Done."] * 3
    protocols = [sent.protocol for sent in provider.requests]
    assert (protocols.count("openai") in (1, 2), protocols.count("responses"), provider.rejections) == (True, 12, [])
    last = provider.requests[-1].body
    assert (last["reasoning"], last["max_output_tokens"], last["store"]) == ({"effort": "high"}, 500, False)


def test_an_agent_with_no_tools_keeps_the_params_that_responses_lacks(system):
    agents = topology(main=tellask.Sequence(steps=["a", "b"]), a=LLM(tools=[look]), b=LLM(params={"seed": 7}))
    with Provider(current_gpt) as provider:
        completed(finish(system, agents, model=provider.spec()))
    assert (provider.requests[-1].protocol, provider.requests[-1].body["seed"]) == ("openai", 7)


def test_a_chosen_protocol_is_kept_and_the_error_says_what_to_set(system):
    with Provider(current_gpt) as provider:
        result = finish(system, topology(main=LLM(tools=[look])), model=provider.spec(protocol="chat"))
    assert len(provider.requests) == 1
    assert result.error.message.endswith("(set `protocol: responses` on the model)")


def test_a_model_that_responses_lacks_goes_back_to_chat_completions(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    encoder = RequestEncoder(endpoint(ModelSpec(provider="openai", name="m")))
    assert encoder.learn(
        encoder.draft(request()), 400, "The requested model 'm' is not supported with the Responses API."
    )
    assert encoder.draft(request()).wire.protocol == "chat"
    assert not encoder.learn(encoder.draft(request()), 400, NO_TOOLS_HERE)


def test_under_json_mode_the_instruction_is_part_of_the_input(system):
    agent = LLM(instruction="Answer in JSON.", params={"response_format": {"type": "json_object"}})
    with Provider("{}") as provider:
        completed(finish(system, topology(main=agent), model=provider.spec("responses")))
    assert "JSON" in json.dumps(provider.requests[0].body["input"])


def test_a_reply_that_takes_all_its_tokens_is_cut_off_whatever_the_server_says(system):
    with Provider(Answer("One, two,", output_tokens=40)) as provider:
        result = finish(system, topology(main=LLM(params={"max_tokens": 40})), model=provider.spec("responses"))
    assert events(system, result.session, "model_replied")[0].finish == "length"


def test_nothing_that_was_streamed_is_lost_to_an_ending_that_lacks_it():
    def item(stage, **fields):
        return event({"type": f"response.output_item.{stage}", "item": fields})

    said, ending = event({"type": "response.output_text.delta", "delta": "Hi"}), event(responses_ending())
    assert read("responses", [said, item("done", type="message", content=[]), ending]).text == "Hi"
    with pytest.raises(tellask.ModelError, match="middle of a tool call"):
        read("responses", [said, item("added", type="function_call", name="f"), ending])


def test_a_model_with_no_reasoning_to_encrypt_is_not_asked_for_it_again(system):
    def respond(request):
        return refusal("Encrypted content is not supported with this model.") if "include" in request.body else "Hi."

    with Provider(respond) as provider:
        for _ in range(2):
            assert completed(finish(system, topology(main=LLM()), model=provider.spec("responses"))) == "Hi."
    assert len(provider.requests) == 3


def message(text, phase=None):
    return {"type": "message", "id": "m", "role": "assistant", "phase": phase, "content": [{"text": text}]}


SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "q"}}


def two_runs(system, *script, **agent):
    with Provider(*script) as provider:
        model = provider.spec("responses", params={"tools": [{"type": "web_search"}]})
        results = [finish(system, topology(main=LLM(**agent)), "Go.", session="s", model=model) for _ in range(2)]
    assert provider.rejections == []
    return results[0], provider.requests


def test_the_providers_own_tools_and_commentary_go_back_and_are_no_part_of_the_answer(system):
    reply = Raw([responses_ending(message("I will search.", "commentary"), SEARCH, message("42", "final_answer"))])
    result, requests = two_runs(system, reply, "Again.", tools=[look])
    assert (completed(result), requests[0].tools) == ("42", ["look", "web_search"])
    assert requests[1].body["input"][1:-1] == [
        {"type": "message", "role": "assistant", "content": "I will search.", "phase": "commentary"},
        SEARCH,
        {"type": "message", "role": "assistant", "content": "42", "phase": "final_answer"},
    ]


def test_a_reply_that_is_only_commentary_goes_on(system):
    result, requests = two_runs(system, Raw([responses_ending(message("I will search.", "commentary"))]), "42")
    assert (completed(result), requests[1].body["input"][-1]["phase"]) == ("42", "commentary")


def test_a_call_to_the_providers_own_tool_that_it_will_not_take_back_is_left_out(system):
    def respond(request):
        if SEARCH in request.body["input"]:
            return refusal("Item with id 'ws_1' not found. Items are not persisted when `store` is set to false.", 404)
        return Raw([responses_ending(SEARCH, message("42"))])

    two_runs(system, respond)
    assert [event.status for event in events(system, "s", "run_finished")] == ["completed"] * 2


@pytest.mark.parametrize(
    ("ending", "kind", "words"),
    [
        (responses_ending({"type": "mcp_approval_request", "id": "a"}), "ModelError", "mcp_approval_request"),
        (responses_ending({"type": "message", "content": [{"refusal": "No."}]}), "ModelRefusal", "No."),
        (
            responses_ending(status="failed", error={"code": "bio_policy", "message": "Not that."}),
            "ModelRefusal",
            "that",
        ),
        (responses_ending(status="failed", error={"code": "invalid_image", "message": "Torn."}), "ModelError", "Torn."),
        (
            responses_ending(message("So"), status="incomplete", incomplete_details={"reason": "steered"}),
            "ModelError",
            "steered",
        ),
        ({"type": "error", "code": "insufficient_quota", "message": "Pay."}, "ModelError", "Pay."),
    ],
)
def test_a_response_that_is_no_answer_fails_once_with_its_cause(system, ending, kind, words):
    with Provider(Raw([ending])) as provider:
        error = finish(system, topology(main=LLM()), model=provider.spec("responses")).error
    assert (error.type, words in error.message, len(provider.requests)) == (kind, True, 1)


def test_typed_output_is_enforced_and_checked(system):
    class Label(TypedDict):
        text: str

    with Provider('{"text": "spam"}') as provider:
        result = finish(system, topology(main=LLM(output=Label)), model=provider.spec("responses"))
    assert completed(result) == {"text": "spam"}
    assert provider.requests[0].body["text"]["format"]["schema"]["required"] == ["text"]
