"""The official client through failed requests, lost tokens, dropped connections, replicas and drains."""

import pytest
from support import WAIT, Gate, events, topology, wait_for_event

import tellask
from tellask import LLM, Map, ModelError, Reply, Text
from tellask.actors.services import subscriber
from tellask.runtime.ag_ui.state import UNFINISHED
from tellask.testing import ScriptedModel, VirtualClock

pytestmark = pytest.mark.browser

CHAT = topology(main=LLM())


class Halting:
    """A model that stops at a gate in the middle of each reply."""

    def __init__(self):
        self.gate, self.requests = Gate(), []

    async def respond(self, request, report):
        self.requests.append(request)
        report("First, ")
        await self.gate.wait()
        report("second.")
        return Reply((Text("First, second."),))


class Flaky:
    """Each branch's first request fails after some text."""

    def __init__(self):
        self.failed = set()

    async def respond(self, request, report):
        if request.branch not in self.failed:
            self.failed.add(request.branch)
            report("Wrong ")
            raise ModelError("the connection was reset", retryable=True, retry_after=0)
        report("Right.")
        return Reply((Text("Right."),))


def runs(ui):
    return len(events(ui.system, "t", "run_started"))


def test_the_text_of_a_request_that_fails_midway_is_taken_back(serve):
    ui = serve(CHAT, Flaky())
    ui.add("Be brief.", "system").add("earlier").add("answer", "assistant", metadata={"rating": 5})
    before = list(ui.add("hi").messages)
    ui.run()
    assert [event["delta"] for event in ui.of("TEXT_MESSAGE_CONTENT")] == ["Wrong ", "Right."]
    assert (ui.messages[:-1], ui.said[-1]) == (before, "Right.")


def test_a_failed_run_is_an_error_and_the_same_message_may_be_tried_again(serve):
    replies = [ModelError("the key sk-abcdefghijklmnopqrstuvwx was refused"), "Here."]
    ui = serve(CHAT, ScriptedModel(lambda _: replies.pop(0)))
    error = ui.say("hi")
    assert (error["type"], error["code"], ui.state) == ("RUN_ERROR", "ModelError", {})
    assert "was refused" in error["message"]
    assert ui.run()["result"] == "Here."


def test_the_logged_text_replaces_a_draft_that_has_lost_tokens(serve, monkeypatch):
    words = [f"{number} " for number in range(2000)]

    class Quick:
        async def respond(self, request, report):
            for word in words:
                report(word)
            return Reply((Text("".join(words)),))

    monkeypatch.setattr(subscriber, "MAX_BUFFERED", 20)
    ui = serve(CHAT, Quick())
    ui.say("count")
    assert len(ui.of("TEXT_MESSAGE_CONTENT")) < len(words)
    assert ui.said == ["count", "".join(words)]


def test_a_wide_fan_out_with_a_failure_in_each_branch_takes_one_snapshot(serve):
    ui = serve(topology(main=Map(agent="item", over="input.split()"), item=LLM()), Flaky())
    assert ui.say("x " * 150)["result"] == ["Right."] * 150
    texts = {each["subagentRunId"]: each["content"] for each in ui.messages if "subagentRunId" in each}
    assert texts == {each["subagentRunId"]: "Right." for each in ui.of("SUBAGENT_STARTED")}
    assert (len(texts), len(ui.messages), len(ui.of("MESSAGES_SNAPSHOT"))) == (150, 152, 1)


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_client_that_drops_in_a_reply_gets_the_rest_of_the_same_run(serve, has_finished):
    ui = serve(CHAT, model := Halting())
    ui.add("hi").begin().until("TEXT_MESSAGE_CONTENT")
    ui.drop()
    assert ui.said == ["hi", "First, "]
    if not has_finished:
        ui.begin().until("MESSAGES_SNAPSHOT")
    model.gate.open()
    if has_finished:
        wait_for_event(ui.system, "t", "run_finished")
        ui.begin()
    assert (ui.end()["result"], ui.said, ui.state, runs(ui)) == ("First, second.", ["hi", "First, second."], {}, 1)


def test_a_client_that_drops_before_any_message_is_not_taken_to_regenerate(serve):
    gate = Gate()

    async def work(ctx, _):
        await gate.wait()
        return "done"

    ui = serve(topology(main=work))
    ui.add("go").begin(runId="r1").until("STATE_SNAPSHOT")
    ui.drop()
    gate.open()
    wait_for_event(ui.system, "t", "run_finished")
    ui.run()
    assert (ui.said, runs(ui)) == (["go", "done"], 1)
    ui.messages.pop()  # As if no byte had come.
    ui.run(runId="r1")
    assert (ui.said, runs(ui)) == (["go", "done"], 1)


def test_a_message_after_a_stopped_reply_waits_its_turn_and_the_model_sees_what_the_user_saw(serve):
    ui = serve(CHAT, model := Halting())
    ui.add("hi").begin().until("TEXT_MESSAGE_CONTENT")
    ui.drop()
    ui.add("Shorter.").begin()
    model.gate.open()
    ui.end()
    assert [message.text for message in model.requests[-1].messages] == ["hi", "First, ", "Shorter."]
    assert [event.status for event in events(ui.system, "t", "run_finished")] == ["completed"] * 2


def test_a_run_that_is_live_in_another_replica_gives_its_logged_text(serve, tmp_path):
    ui = serve(CHAT, first := Halting(), tmp_path / "runs.db")
    other = serve(CHAT, Halting(), tmp_path / "runs.db")
    ui.add("hi").begin().until("TEXT_MESSAGE_CONTENT")
    ui.drop()
    ui.url = other.url
    ui.begin().until("MESSAGES_SNAPSHOT")
    first.gate.open()
    ui.end()
    assert [event["delta"] for event in ui.of("TEXT_MESSAGE_CONTENT")] == ["First, second."]
    assert (ui.said, runs(ui)) == (["hi", "First, second."], 1)


def test_a_drain_ends_the_stream_with_an_error_and_the_next_server_gives_the_rest(serve, tmp_path):
    ui = serve(CHAT, Halting(), tmp_path / "runs.db")
    ui.add("hi").begin().until("TEXT_MESSAGE_CONTENT")
    ui.app.drain().get(WAIT)
    assert (ui.end()["code"], ui.said, list(ui.state)) == ("Interrupted", ["hi"], [UNFINISHED])
    (model := Halting()).gate.open()
    other = serve(CHAT, model, tmp_path / "runs.db")
    wait_for_event(other.system, "t", "run_finished")
    ui.url = other.url
    assert (ui.run()["result"], ui.said, runs(other)) == ("First, second.", ["hi", "First, second."], 1)


def test_the_stream_waits_through_a_sleep(serve):
    async def nap(ctx, _):
        await ctx.sleep(3600)
        return "awake"

    flow = topology(main=nap, limits=tellask.Limits(max_seconds=60))  # With that limit it falls asleep at once.
    ui = serve(flow, clock=(clock := VirtualClock()))
    asleep = ui.add("go").begin().until("CUSTOM", name="tellask.asleep")
    assert asleep["value"] == {"until": ui.system.status("t").get(WAIT).waiting[0].until}
    clock.advance(3600).get(WAIT)
    assert ui.end()["result"] == "awake"
