"""A run's `history`, `instruction` and `tools`, and reading a conversation."""

import pytest
from support import WAIT, Gate, check_conversation, check_log, completed, events, finish, survivor, topology
from support.chat import see_chat_through

import tellask
from tellask import LLM, Message, Text, ToolCall, ToolResult
from tellask.actors.log.events import encode_event
from tellask.testing import ScriptedModel, call, replay, simulate
from tellask.topology.values import encode

CHAT = topology(main=LLM(instruction="Be brief."))
EARLIER = [{"role": "user", "content": "I am Ann."}, {"role": "assistant", "content": "Hello."}]
LOCATE = {"name": "locate", "description": "Where the user is.", "parameters": {"properties": {"exact": {}}}}


def texts(messages):
    return [message.text for message in messages]


def heard(model):
    return {request.agent: texts(request.messages) for request in model.requests}


def test_a_history_replaces_the_memory_for_this_run_and_later_ones(system):
    model = ScriptedModel({"main": "Yes."})
    finish(system, CHAT, "I am Bo.", session="s", model=model)
    finish(system, CHAT, "Who am I?", session="s", model=model, history=EARLIER)
    assert heard(model)["main"] == ["I am Ann.", "Hello.", "Who am I?"]
    finish(system, CHAT, "Sure?", session="s", model=model)
    assert texts(system.conversation("s").get(WAIT)) == ["I am Ann.", "Hello.", "Who am I?", "Yes.", "Sure?", "Yes."]
    finish(system, CHAT, "Anew", session="s", model=model, history=[])
    assert heard(model)["main"] == ["Anew"]


def test_a_conversation_that_was_read_can_be_given_to_another_session(system):
    def look() -> str:
        """Look."""
        return "seen"

    looker = topology(main=LLM(tools=[look]))
    turn = [tellask.Opaque("anthropic", encode({"signature": "c2ln"})), call("look")]
    model = ScriptedModel(lambda request: "Done." if request.messages[-1].role == "tool" else turn)
    finish(system, looker, "Go", session="a", model=model)
    conversation = system.conversation("a", agent="main").get(WAIT)
    finish(system, looker, "Again", session="b", model=model, history=conversation)
    messages = model.requests[-1].messages
    assert texts(messages) == [*texts(conversation), "Again", "", "seen"]
    assert len({each.id for message in messages for each in message.calls}) == 2
    assert messages[1].content[0] == conversation[1].content[0]
    (wait,) = finish(system, CHAT, model=model, tools=model.requests[0].tools).waiting
    assert (wait.kind, wait.tool) == ("tool", "look")
    with pytest.raises(tellask.UnknownSession):
        system.conversation("c").get(WAIT)


def test_only_the_agents_that_talk_with_the_user_get_them(system):
    desk = topology(
        main=tellask.Sequence(steps=["both", "front", "terse"]),
        both=tellask.Parallel(branches=["worker", "keeper"]),
        worker=LLM(),
        keeper=LLM(memory=True),
        front=LLM(calls=["expert"], hands_off_to=["sales"]),
        expert=LLM(memory=True),
        sales=LLM(),
        terse=LLM(memory=False),
    )
    script = dict.fromkeys(desk.agents, "ok") | {"front": ["", call("expert", input="?"), call("transfer_to_sales")]}
    options = {"history": EARLIER, "instruction": "In Norwegian.", "tools": [LOCATE]}
    completed(finish(system, desk, "Hi", session="s", model=(model := ScriptedModel(script)), **options))
    assert {agent for agent, said in heard(model).items() if "I am Ann." in said} == {"keeper", "front", "sales"}
    for request in model.requests:
        expected = request.agent not in ("worker", "expert")
        assert (request.instruction == "In Norwegian.") == ("locate" in [t.name for t in request.tools]) == expected
    with pytest.raises(tellask.Refused, match="say which agent's conversation is meant: expert, front, keeper"):
        system.conversation("s").get(WAIT)


def test_an_instruction_is_added_for_one_run(system):
    model = ScriptedModel({"main": "Ja."})
    finish(system, CHAT, "Hi", session="s", model=model, instruction="In {{ Norwegian }}.")
    finish(system, CHAT, "Hi", session="s", model=model)
    assert [request.instruction for request in model.requests] == ["Be brief.\n\nIn {{ Norwegian }}.", "Be brief."]


def test_last_turns_applies_to_a_history(system):
    history = [{"role": role, "content": f"{role} {n}"} for n in range(3) for role in ("user", "assistant")]
    model = ScriptedModel({"main": "ok"})
    finish(system, topology(main=LLM(memory=tellask.Memory(last_turns=1))), "now", model=model, history=history)
    assert heard(model)["main"] == ["user 2", "assistant 2", "now"]


def calls(*ids):
    return Message("assistant", tuple(ToolCall("look up", "{", id) for id in ids))


def result(id):
    return Message("tool", (ToolResult(id, "", (Text(id),)),))


def test_a_history_from_elsewhere_is_put_in_a_form_that_providers_take_and_none_of_its_calls_run(system):
    history = [calls("call_1", "call_2"), result("call_2"), result("call_1"), calls("call_1"), result("call_1")]
    completed(finish(system, CHAT, "Hi", session="s", model=(model := ScriptedModel({"main": "ok"})), history=history))
    messages = model.requests[0].messages
    check_conversation(messages)
    assert texts(messages) == ["(no input)", "", "call_1\ncall_2", "", "call_1", "Hi"]
    assert all(len(each.id) == 9 and each.arguments == "{}" and " " not in each.name for each in messages[1].calls)
    assert not events(system, "s", "tool_returned")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"history": "Hi"}, "must be a list"),
        ({"history": [{"role": "system", "content": "x"}]}, "item 1 of `history` .* as `instruction`"),
        ({"history": [*EARLIER, {"role": "user", "text": "x"}]}, "item 3 .* not 'text'"),
        ({"history": [{"role": "robot", "content": "x"}]}, "'robot'"),
        ({"history": [Message("user", (ToolCall("f", "{}"),))]}, "cannot hold a ToolCall"),
        ({"history": [calls("a")]}, "lacks the result of the call 'a'"),
        ({"history": [calls("a"), EARLIER[0], result("a")]}, "lacks the result"),
        ({"history": [result("a")]}, "which no call awaits"),
        ({"history": [calls("a", "a")]}, "two calls with the id"),
        ({"instruction": 5}, "must be text"),
        ({"tools": [{"name": "a b"}]}, "a tool's name must be"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "Schema of an object"),
        ({"tools": [LOCATE, LOCATE]}, "two of the `tools`"),
        ({"tools": [{"name": "transfer_to_b"}]}, "has a tool named 'transfer_to_b' already"),
        ({"tools": [{"name": f"t{n}"} for n in range(129)]}, "at most 128"),
    ],
)
def test_what_does_not_fit_is_refused_at_once(system, options, cause):
    with pytest.raises(tellask.Refused, match=cause):
        finish(system, topology(a=LLM(hands_off_to=["b"]), b=LLM()), model=ScriptedModel({}), **options)


@pytest.mark.parametrize("options", [{"history": EARLIER}, {"instruction": "x"}, {"tools": [LOCATE]}])
def test_what_no_agent_would_get_is_refused(system, options):
    with pytest.raises(tellask.Refused, match="no agent of 'topology' would get"):
        system.start(topology(main=lambda ctx, input: input), **options)


def locator():
    def reply(request):
        last = request.messages[-1]
        return f"{texts(request.messages)[0]} {last.text}" if last.role == "tool" else call("locate", exact=True)

    return {"default": ScriptedModel(reply)}


def located(system, **options):
    run = system.start(CHAT, "Where?", session="s", models=locator(), tools=[LOCATE], **options)
    (wait,) = run.result().get(WAIT).waiting
    assert (wait.kind, wait.tool, wait.args) == ("tool", "locate", {"exact": True})
    return run, wait.id


def test_a_call_to_a_clients_tool_waits_for_its_result(system):
    run, id = located(system)
    with pytest.raises(tellask.Refused, match="waits for a result and not for approval"):
        run.approve(id).get(WAIT)
    ack = run.answer(id, {"city": "Oslo"}).get(WAIT)
    assert completed(run.result().get(WAIT)) == 'Where? {"city":"Oslo"}'
    assert run.answer(id, {"city": "Oslo"}).get(WAIT) == ack
    with pytest.raises(tellask.Refused, match="already answered with another result"):
        run.answer(id, "Rome").get(WAIT)
    check_log(events(system, "s"))


def test_a_client_may_refuse_a_call(system):
    run, id = located(system)
    run.deny(id, "no permission")
    assert completed(run.result().get(WAIT)) == "Where? The call was denied: no permission"


def test_a_result_cannot_stand_for_an_approval(system):
    @tellask.tool(needs_approval=True)
    def locate(exact: bool) -> str:
        """Locate."""

    run = system.start(topology(main=LLM(tools=[locate])), models=locator())
    (wait,) = run.result().get(WAIT).waiting
    with pytest.raises(tellask.Refused, match="waits for a client's result; those that do: none"):
        run.answer(wait.id, None).get(WAIT)


def test_hooks_see_a_clients_calls_and_results():
    class Coarse:
        def before_tool(self, site, name, args):
            return {"exact": False}

        def after_tool(self, site, name, args, result):
            return result.text.upper()

    with tellask.System("memory", locator(), hooks=[Coarse()]) as system:
        run = system.start(CHAT, "Where?", tools=[LOCATE])
        (wait,) = run.result().get(WAIT).waiting
        run.answer(wait.id, "Oslo")
        assert (wait.args, completed(run.result().get(WAIT))) == ({"exact": False}, "Where? OSLO")


def test_a_result_reaches_a_run_that_is_live_in_another_system(tmp_path):
    gate = Gate()
    both = topology(both=tellask.Parallel(branches=["main", "hold"]), main=LLM(memory=True), hold=gate.wait)
    with tellask.System(tmp_path / "db", locator()) as owner, tellask.System(tmp_path / "db", locator()) as other:
        run = owner.start(both, "Where?", session="s", tools=[LOCATE])
        id = next(event.id for event in run.events() if event.kind == "approval_requested")
        other.attach(both, "s").answer(id, "Oslo").get(WAIT)
        gate.open()
        assert completed(run.result().get(WAIT))["main"] == "Where? Oslo"


def test_they_outlast_a_crash_at_any_event_and_hold_in_replay_and_simulation(system):
    run, id = located(system, history=EARLIER, instruction="Kindly.")
    run.answer(id, "Oslo")
    assert completed(run.result().get(WAIT)) == "I am Ann. Oslo"
    log, conversation = events(system, "s"), system.conversation("s").get(WAIT)
    for count in range(1, len(log)):
        with tellask.System(survivor([encode_event(event) for event in log[:count]]), models := locator()) as after:
            run = after.resume(CHAT, "s")
            if run.result().get(WAIT).waiting:
                run.answer(id, "Oslo")
            assert completed(run.result().get(WAIT)) == "I am Ann. Oslo"
            assert after.conversation("s").get(WAIT) == conversation
            assert all(request.instruction.endswith("Kindly.") for request in models["default"].requests)
            check_log(events(after, "s"))
        replay(CHAT, log[:count])
    replay(CHAT, log)
    simulate(CHAT, recorded=(system, "s"), seeds=10)


def test_each_step_of_a_conversation_may_be_taken_by_another_system(shared):
    see_chat_through(lambda: tellask.System(shared))
