"""Sub-agents, and what a run asks of the official client."""

import subprocess

import pytest
from front_end import SCRIPT, FrontEnd, Refused
from support import WAIT, Gate, events, forever, topology

import tellask
from tellask import LLM, Function, Map, Parallel
from tellask.runtime.server.adapters import pending_input
from tellask.testing import ScriptedModel, call

pytestmark = pytest.mark.browser

YES = {"approved": True}


@tellask.tool(needs_approval=True)
def pay(amount: int, currency: str = "EUR") -> str:
    """Pay."""
    return f"paid {amount} {currency}"


SHOP = topology(main=LLM(tools=[pay]))


def paying(*amounts):
    def respond(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.text
        return [call("pay", amount=each) for each in amounts] if last.text == "Pay." else "Hello."

    return ScriptedModel(respond)


def test_each_approval_may_be_given_edited_denied_or_dismissed(serve):
    ui = serve(SHOP, paying(1, 2, 3, 4))
    assert ui.say("Pay.")["outcome"]["type"] == "interrupt"
    assert [each["toolCallId"] for each in ui.interrupts] == [each["id"] for each in ui.messages[1]["toolCalls"]]
    first = ui.interrupts[0]
    assert (first["reason"], first["metadata"]["args"]) == ("tool_call", {"amount": 1, "currency": "EUR"})
    assert first["responseSchema"]["properties"]["editedArgs"]["required"] == ["amount"]
    for wrong, cause in {"editedArgs": "409.*do not fit pay", "edited_args": "400.*unknown field"}.items():
        with pytest.raises(Refused, match=cause):
            ui.answer(YES, YES | {wrong: {"amount": "much"}}, YES, YES)
    assert not events(ui.system, "t", "approval_decided")
    ui.answer(YES, YES | {"editedArgs": {"amount": 20}}, {"approved": False, "reason": "too much"}, ...)
    assert ui.said[-1].splitlines() == [
        "paid 1 EUR",
        'A person edited this call before approving it. Its arguments were: {"amount":20}',
        "paid 20 EUR",
        "The call was denied: too much",
        "The call was denied: the user dismissed the request",
    ]
    assert (ui.of("TOOL_CALL_START"), ui.of("MESSAGES_SNAPSHOT"), len(ui.of("TOOL_CALL_RESULT"))) == ([], [], 4)
    ui.say("Thanks.")
    assert not events(ui.system, "t", "run_started")[-1].history_for


def test_a_page_that_was_reloaded_gets_its_interrupts_again_and_no_message_approves_a_call(serve):
    ui = serve(SHOP, paying(1))
    ui.say("Pay.")
    again = FrontEnd(ui.node, ui.url)
    again.messages = list(ui.messages)
    with pytest.raises(Refused, match=r"409.*open interrupts"):
        again.say("yes")
    again.messages.pop()
    again.add("approved", "tool", toolCallId=ui.interrupts[0]["toolCallId"]).run()
    assert (again.interrupts, again.messages) == (ui.interrupts, ui.messages)
    again.answer(YES)
    ui.answer({"approved": False})
    assert (ui.messages, ui.said[-1]) == (again.messages, "paid 1 EUR")
    assert "already approved" in ui.warnings[0]
    assert len(events(ui.system, "t", "tool_called")) == 1


def test_a_user_may_dismiss_an_approval_by_moving_on(serve):
    ui = serve(SHOP, paying(1))
    ui.say("Pay.")
    assert ui.add("Never mind.").answer(...)["result"] == "Hello."
    assert not events(ui.system, "t", "tool_called")


def test_awaited_messages_go_to_the_branches_that_asked_and_cancelling_one_cancels_the_run(serve):
    async def ask(ctx, name):
        await ctx.emit(f"How old is {name}?")
        return [name, (await ctx.receive()).data]

    ui = serve(topology(main=Map(agent="ask", over="input.split()"), ask=ask))
    ui.say("a b c")
    assert {(each["reason"], each["message"]) for each in ui.interrupts} == {
        ("input_required", f"How old is {name}?") for name in "abc"
    }
    suspended = {each["subagentRunId"]: each["outcome"]["interruptIds"] for each in ui.of("SUBAGENT_FINISHED")}
    assert suspended == {each["subagentRunId"]: [each["id"]] for each in ui.interrupts}
    answers = [{"interruptId": i["id"], "status": "resolved", "payload": i["message"][-2]} for i in ui.interrupts]
    assert ui.run(resume=answers[::-1])["result"] == [["a", "a"], ["b", "b"], ["c", "c"]]
    assert {each["subagentRunId"] for each in ui.of("SUBAGENT_STARTED")} == suspended.keys()
    ui.run(resume=answers)
    assert (len(events(ui.system, "t", "message_sent")), ui.warnings) == (3, [])
    ui.say("d")
    assert ui.answer(...)["outcome"] == {"type": "cancelled"}


@pytest.mark.parametrize("max_seconds", [None, 600], ids=["asleep", "live"])
def test_a_wait_with_a_deadline_is_an_interrupt_that_expires(serve, max_seconds, monkeypatch):
    async def ask(ctx, _):
        return (await ctx.receive(timeout=300)).data

    monkeypatch.setattr(pending_input, "QUIET_SECONDS", 0.01 if max_seconds else WAIT)
    ui = serve(topology(main=ask, limits=tellask.Limits(max_seconds=max_seconds)))
    ui.say("hi")
    assert "expiresAt" in ui.interrupts[0]
    assert ui.answer("in time")["result"] == "in time"


def test_a_paused_run_is_an_interrupt_whose_answer_resumes_it(serve):
    gate = Gate()

    async def work(ctx, _):
        await ctx.step(gate.block)
        return await ctx.step(str, "done")

    ui = serve(flow := topology(main=work))
    ui.add("go").begin()
    gate.reached()
    ui.system.attach(flow, "t").pause("for maintenance").get(WAIT)
    gate.open()
    [interrupt] = ui.end()["outcome"]["interrupts"]
    assert (interrupt["reason"], interrupt["message"]) == ("tellask:paused", "The run is paused: for maintenance")
    assert ui.answer(True)["result"] == "done"


def test_subagents_nest_name_the_call_that_they_answer_and_may_fail(serve):
    def broken(ctx, _):
        raise ValueError("no stock")

    flow = topology(
        main=LLM(calls=["team"]),
        team=Parallel(branches=["writer", "stock"], join="settled", description="Looks things up."),
        writer=LLM(),
        stock=Function(run=broken, retry=tellask.Retry(attempts=2, backoff=0)),
    )
    ui = serve(flow, ScriptedModel({"main": [call("team", input="hats"), "We have none."], "writer": "Hats are warm."}))
    ui.say("Hats?")
    team, *members = ui.of("SUBAGENT_STARTED")
    assert (team["name"], team["description"]) == ("team", "Looks things up.")
    assert (team["parentMessageId"], team["parentToolCallId"]) == (ui.messages[1]["id"], ui.messages[2]["toolCallId"])
    assert sorted(each["name"] for each in members) == ["stock", "stock", "writer"]
    assert {each["parentSubagentRunId"] for each in members} == {team["subagentRunId"]}
    assert [(each["code"], each["message"]) for each in ui.of("SUBAGENT_ERROR")] == [("ValueError", "no stock")] * 2
    [delegated] = [each for each in ui.messages if "subagentRunId" in each]
    assert (delegated["name"], delegated["content"], ui.said[-1]) == ("writer", "Hats are warm.", "We have none.")
    ui.say("Socks?")
    assert not events(ui.system, "t", "run_started")[-1].history_for


def test_a_second_attempt_that_makes_the_same_call_gets_another_id_for_it(serve):
    def ping():
        """Ping."""
        return "pong"

    flow = topology(
        main=Parallel(branches=["stuck"], join="settled"),
        stuck=LLM(tools=[ping], max_turns=1, retry=tellask.Retry(attempts=2, backoff=0)),
    )
    ui = serve(flow, ScriptedModel({"stuck": call("ping")}))
    ui.say("go")
    calls = [each["toolCallId"] for each in ui.of("TOOL_CALL_START")]
    assert len(set(calls)) == 2
    assert [each["toolCallId"] for each in ui.of("TOOL_CALL_RESULT")] == calls


def test_a_cancelled_run_closes_its_subagents(serve):
    ui = serve(topology(main=Parallel(branches=["a", "b"]), a=forever, b=forever))
    ui.add("go").begin().until("SUBAGENT_STARTED", name="b")
    ui.system.cancel("t").get(WAIT)
    assert ui.end()["outcome"] == {"type": "cancelled"}
    assert [each["code"] for each in ui.of("SUBAGENT_ERROR")] == ["Cancelled"] * 2


def test_the_first_sample_of_the_manual_runs(serve):
    ui = serve(SHOP, ScriptedModel({"main": [call("pay", amount=7), "Refunded."]}))
    manual = (SCRIPT.parents[2] / "docs" / "ag-ui.md").read_text()
    sample = manual.split("```js\n")[1].split("```")[0].replace("http://localhost:8000/ag-ui", ui.url)
    command = ["node", "--input-type=module", "--eval", sample]
    assert subprocess.check_output(command, cwd=SCRIPT.parent, text=True, timeout=WAIT) == "Refunded.\n"
