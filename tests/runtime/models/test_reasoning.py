"""Reasoning goes back to the model that wrote it, and a history that a provider refuses for it is adapted."""

import json
import re
from itertools import permutations

import msgspec
import pytest
from support import WAIT, check_log, completed, events, finish, survivor, topology
from support.provider import PROTOCOLS, SIGNATURE, Answer, Call, Held, Provider
from support.vendors import Claude, chat_stream, deepseek, gemini, mistral, refusal, replies_in

import tellask
from tellask import LLM, Memory
from tellask.testing import ScriptedModel, call


async def look(n: int = 0) -> str:
    """Look something up."""
    return f"found {n}"


def with_a_tool(request):
    """Calls the tool once for each prompt, and then answers."""
    last = request.messages[-1]
    has_result = last["role"] == "tool" or (isinstance(last["content"], list) and "tool_use_id" in last["content"][0])
    if "transfer_to_second" in request.tools:
        return Answer(calls=[Call("transfer_to_second")], thinking="Not mine.")
    if not request.tools or (has_result and request.results[-1].startswith("found")):
        return "Done."
    return Answer(calls=[Call("look", {"n": len(request.messages)})])


def handoff(system, first, second, session="s"):
    agents = topology(
        first=LLM(instruction="Route.", hands_off_to=["second"], model="first"),
        second=LLM(instruction="Work.", tools=[look], model="second"),
        models={"first": first, "second": second},
    )
    result = finish(system, agents, "Go.", session=session)
    check_log(events(system, session))
    return completed(result)


BOUND_CASES = {
    "a handoff": {"main": LLM(instruction="Route.", hands_off_to=["second"]), "second": LLM(tools=[look])},
    "a window": {"main": LLM(tools=[look], memory=Memory(last_turns=1))},
    "a summary": {"main": LLM(tools=[look], memory=Memory(summarize_after_tokens=250))},
    "an instruction with the input": {"main": LLM(instruction="About {{ input }}", tools=[look])},
}


@pytest.mark.parametrize("case", BOUND_CASES)
@pytest.mark.parametrize("thinking", [None, {"type": "adaptive"}, {"type": "enabled", "budget_tokens": 1024}])
def test_claude_is_refused_once_for_thinking_that_is_bound_to_another_prefix(system, case, thinking):
    claude = Claude(with_a_tool)
    with Provider(claude) as provider:
        headers = {"anthropic-beta": "another"}
        model = provider.spec("anthropic", params={"thinking": thinking}, headers=headers, max_retries=0)
        for number in range(5):
            result = finish(system, topology(**BOUND_CASES[case]), f"Task {number}.", session="s", model=model)
            assert completed(result) == "Done."
    assert (claude.refused, provider.rejections) == ([Claude.BOUND], [])
    assert provider.requests[-1].headers["anthropic-beta"] == f"another,{Claude.BETA}"
    (failed,) = events(system, "s", "model_failed")
    assert failed.retrying
    assert failed.error.message.endswith("(asking again with leave to drop such thinking)")
    check_log(events(system, "s"))


def test_where_block_binding_is_unknown_the_stale_thinking_is_left_out_and_new_thinking_goes_back(system):
    claude = Claude(with_a_tool, knows_binding=False)
    with Provider(claude) as provider:
        assert handoff(system, *[provider.spec("anthropic")] * 2) == "Done."
    assert len(claude.refused) == 3
    kinds = [[block["type"] for block in reply["content"]] for reply in replies_in(provider.requests[-1])]
    assert kinds == [["tool_use"], ["thinking", "tool_use"]]


def test_claude_with_thinking_enabled_takes_over_a_turn_that_another_model_began(system):
    claude = Claude(with_a_tool)
    with Provider(with_a_tool) as first, Provider(claude) as second:
        params = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
        for session in "ab":
            assert handoff(system, first.spec(), second.spec("anthropic", params=params), session) == "Done."
    assert claude.refused == [Claude.MISSING]


VENDORS = {"deepseek": deepseek, "mistral": mistral, "gemini": gemini, "gpt": lambda respond: respond}


@pytest.mark.parametrize(("before", "after"), list(permutations(VENDORS, 2)))
def test_a_conversation_is_handed_between_vendors_and_a_mend_is_learned_once(system, before, after):
    with Provider(VENDORS[before](with_a_tool)) as first, Provider(VENDORS[after](with_a_tool)) as second:
        models = first.spec(name=before, max_retries=0), second.spec(name=after, max_retries=0)
        assert [handoff(system, *models, session) for session in "ab"] == ["Done."] * 2
    refusals = [len(events(system, session, "model_failed")) for session in "ab"]
    assert refusals == [after in ("deepseek", "gemini"), 0]
    own = {"deepseek": "Deeply.", "mistral": "Bien", "gemini": SIGNATURE, "gpt": "Not mine."}
    foreign, mine = (json.dumps(reply) for reply in replies_in(second.requests[-1]))
    assert own[before] not in foreign
    assert own[after] in mine or after == "gpt"


@pytest.mark.parametrize(("before", "after"), [(a, b) for a in PROTOCOLS for b in PROTOCOLS])
def test_no_model_gets_anothers_reasoning_in_any_protocol(system, before, after):
    with Provider(with_a_tool) as provider:
        assert handoff(system, provider.spec(before, name="one"), provider.spec(after, name="two")) == "Done."
    assert provider.rejections == []
    assert "Not mine." not in json.dumps([request.body for request in provider.requests])


def test_a_model_of_ones_own_gets_no_other_models_reasoning(system):
    model = ScriptedModel({"second": "Done."})
    agents = topology(main=LLM(hands_off_to=["second"], model="first"), second=LLM())
    with Provider(with_a_tool) as provider:
        run = system.start(agents, models={"first": provider.spec("anthropic"), "default": model})
        completed(run.result().get(WAIT))
    assert [type(part) for part in model.requests[0].messages[1].content] == [tellask.ToolCall]
    assert events(system, run.session, "model_replied")[0].content[0].model == "anthropic/mock"


@pytest.mark.parametrize(
    ("deltas", "back"),
    [
        ([{"reasoning": "Hm"}, {"reasoning": "m."}], {"reasoning": "Hmm."}),
        (
            [{"reasoning": "Hmm.", "reasoning_details": [{"type": "reasoning.text", "text": "Hmm."}]}],
            {"reasoning_details": [{"type": "reasoning.text", "text": "Hmm."}]},
        ),
    ],
)
def test_reasoning_goes_back_with_its_call_in_the_field_that_it_came_in(system, deltas, back):
    with Provider(lambda request: chat_stream(with_a_tool(request), *deltas)) as provider:
        completed(finish(system, topology(main=LLM(tools=[look])), model=provider.spec()))
    (reply,) = replies_in(provider.requests[1])
    assert {key: value for key, value in reply.items() if key.startswith("reasoning")} == back


def test_mistrals_signed_chunks_go_back_as_one_before_the_text(system):
    with Provider(mistral(lambda request: "Oui.")) as provider:
        for _ in range(2):
            assert completed(finish(system, topology(main=LLM()), session="s", model=provider.spec())) == "Oui."
    assert replies_in(provider.requests[1])[0]["content"] == [
        {"type": "thinking", "signature": SIGNATURE, "thinking": [{"type": "text", "text": "Bien sûr."}]},
        {"type": "text", "text": "Oui."},
    ]


def test_a_server_that_refuses_its_own_reasoning_gets_none_from_then_on(system):
    def groq(request):
        if any("reasoning" in reply for reply in replies_in(request)):
            return refusal("'messages.1' : property 'reasoning' is unsupported")
        return chat_stream(with_a_tool(request), {"reasoning": "Hm."})

    with Provider(groq) as provider:
        for _ in range(3):
            completed(finish(system, topology(main=LLM(tools=[look])), session="s", model=provider.spec()))
    assert len(events(system, "s", "model_failed")) == 1


def test_encrypted_reasoning_from_another_account_is_left_out_and_later_reasoning_is_not(system):
    def account(key):
        def respond(request):
            if any(item.get("encrypted_content", key) != key for item in request.body["input"]):
                return refusal("The encrypted content for item rs_1 could not be verified.")
            return Answer("Done.", thinking="Hm.", signature=key)

        return respond

    with Provider(account("old")) as old, Provider(account("new")) as new:
        for provider in (old, new, new, new):
            completed(finish(system, topology(main=LLM()), session="s", model=provider.spec("responses")))
    assert len(new.requests) == 4
    assert [item["encrypted_content"] for item in new.requests[-1].body["input"] if "id" in item] == ["new", "new"]


def test_a_refusal_that_a_mend_does_not_end_fails_after_one_mended_request(system):
    script = Answer(calls=[Call("look")], thinking="Hm."), refusal("Invalid `signature` in `thinking` block")
    with Provider(*script) as provider:
        result = finish(system, topology(main=LLM(tools=[look])), model=provider.spec("anthropic"))
    assert (result.error.type, len(provider.requests)) == ("ModelError", 3)
    assert result.error.message.endswith("in `thinking` block")


@pytest.mark.parametrize(("heir", "refusals", "kept"), [("deepseek", 0, True), ("mistral", 1, False)])
def test_reasoning_that_an_older_log_holds_with_no_author_goes_on(heir, refusals, kept):
    agents, store = topology(main=LLM(tools=[look])), tellask.open_store("memory")
    with Provider(deepseek(with_a_tool)) as provider, tellask.System(store) as system:
        completed(finish(system, agents, session="s", model=provider.spec(name="deepseek")))
    older = [
        line if b"model_called" in line else re.sub(rb',"model":"[^"]*"', b"", line) for line in store.read("s", 0, 99)
    ]
    with Provider(VENDORS[heir](with_a_tool)) as provider, tellask.System(survivor(older)) as system:
        completed(finish(system, agents, session="s", model=provider.spec(name=heir)))
        assert len(events(system, "s", "model_failed")) == refusals
    assert ("reasoning_content" in replies_in(provider.requests[-1])[0]) == kept


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("tokens", "reasoning"), [(False, True), (True, False), (True, True)])
def test_reasoning_is_streamed_only_to_those_who_ask(system, protocol, tokens, reasoning):
    held = Held(Answer("The answer.", thinking="Let me think about it."), after=None)
    with Provider(held) as provider:
        run = system.start(topology(main=LLM()), models={"default": provider.spec(protocol)})
        with run.events(tokens=tokens, reasoning=reasoning) as stream:
            next(stream)
            held.gate.open()
            heard = list(stream)
    said = ["".join(event.text for event in heard if event.kind == kind) for kind in ("token", "reasoning_token")]
    assert said == ["The answer." * tokens, "Let me think about it." * reasoning]
    assert events(system, run.session, "reasoning_token") == []


def test_two_model_objects_of_one_class_are_told_apart(system):
    thought = tellask.Opaque("own", msgspec.Raw(b"1"))
    first, second = ScriptedModel({"main": (thought, call("transfer_to_heir"))}), ScriptedModel({"heir": "Done."})
    agents = topology(main=LLM(hands_off_to=["heir"]), heir=LLM(model="other"))
    run = system.start(agents, models={"default": first, "other": second})
    completed(run.result().get(WAIT))
    assert [type(part) for part in second.requests[0].messages[1].content] == [tellask.ToolCall]
    assert [e.model for e in events(system, run.session, "model_replied")] == ["ScriptedModel", "ScriptedModel:other"]
