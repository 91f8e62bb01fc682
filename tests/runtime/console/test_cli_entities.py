"""`tell`, `ask` and `entities`, and what the other commands do about entities and sleeping runs."""

import signal
import time

import pytest
from cli_support import STORE, project  # noqa: F401
from support import WAIT
from support.provider import Answer, Call, Provider

import tellask
from tellask.testing import VirtualClock

BOXES = """
name: shop
agents:
  box: {kind: entity, agent: keep, keep: 1d}
  keep: {kind: function, run: 'steps:keep'}
  napper: {kind: entity, agent: nap}
  nap: {kind: function, run: 'steps:nap'}
"""
DEPS = ("--deps", "steps:own_deps")


@pytest.fixture
def shop(project):  # noqa: F811
    project.write(BOXES)
    return project


def with_root(project, name):  # noqa: F811
    project.write(f"root: main{BOXES}  main: {{kind: function, run: 'steps:{name}', tells: [box]}}")


def box(shop, *more):
    return shop.call("entities", "t.yaml", "box", "k", "--json", *more).json


def test_a_tell_is_handled_and_an_ask_prints_the_answer_with_the_commands_deps(shop):
    told = shop.call("tell", "t.yaml", "box", "k", "007")
    assert (told.status, told.out, told.err) == (0, "", "box/k has handled the message\n")
    for _ in "12":
        asked = shop.call("ask", "t.yaml", "box", "k", "--input-json", "[7]", "--request-id", "r", *DEPS)
        assert (asked.status, asked.json) == (0, {"key": "k", "count": 2, "deps": "the command's"})
    other = shop.call("ask", "t.yaml", "box", "k", "--input-file", "-", "--tenant", "a b", "--json", typed="hi").json
    assert (other["session"], other["status"], other["output"]["count"]) == ("a%20b:@entity:shop:box:k", "completed", 1)
    assert (box(shop)["state"], box(shop, "--tenant", "a b")["state"]) == ({"seen": ["007", [7]]}, {"seen": ["hi"]})
    assert shop.call("sessions", "--prune", "0s", "--json").json == {"deleted": []}


def test_delayed_messages_are_listed_and_unscheduled(shop):
    for timing in (
        ["--after", "3d"],
        ["--at", "2099-01-01T09:00+01:00"],
        ["--cron", "0 7 1 1 *", "--timezone", "Asia/Tokyo"],
    ):
        told = shop.call("tell", "t.yaml", "box", "k", "\x1b[5m", *timing, "--name", timing[0][2:], "--json")
        assert (told.status, told.json["status"]) == (0, "pending")
    due = {each["name"]: each["due"] for each in box(shop)["pending"]}
    assert (due["at"], round((due["after"] - time.time()) / 86400)) == (4070937600, 3)
    shown = shop.call("entities", "t.yaml", "box", "k", "--limit", 3).out
    assert "as 'cron'  on '0 7 1 1 *' in Asia/Tokyo" in shown
    assert "\x1b" not in shown
    assert "more pending" in shop.call("entities", "t.yaml", "box", "k", "--limit", 2).err
    assert [shop.call("entities", "t.yaml", "box", "k", "--unschedule", "at").status for _ in "12"] == [0, 2]


def test_a_failed_message_is_reported_resent_and_discarded(shop):
    asked, told = (shop.call(verb, "t.yaml", "box", "k", "boom") for verb in ("ask", "tell"))
    assert (asked.status, told.status, asked.out) == (1, 1, "")
    assert "error: keep: ValueError: it went off" in asked.err
    (failed,) = box(shop)["failed"]
    assert f"keeps the failed message {failed['id']}" in told.err
    assert shop.call("entities", "t.yaml", "box", "k", "--resend", failed["id"]).status == 0
    assert [each["id"] for each in box(shop)["pending"]] == [failed["id"]]
    shop.call("tell", "t.yaml", "box", "other")
    assert [each["failures"] for each in box(shop)["failed"]] == [2]
    assert [shop.call("entities", "t.yaml", "box", "k", "--discard", failed["id"]).status for _ in "12"] == [0, 2]


def test_entities_are_listed_in_pages(shop):
    for key in "abc":
        shop.call("tell", "t.yaml", "box", key)
    first = shop.call("entities", "--limit", 2)
    assert [line.split()[:5] for line in first.out.splitlines()[1:]] == [["shop", "box", key, "0", "0"] for key in "ab"]
    rest = shop.call("entities", "t.yaml", "box", "--json", *first.err.split()[-2:]).json
    assert ([each["key"] for each in rest["entities"]], rest["next"]) == (["c"], None)
    assert shop.call("entities", "t.yaml", "napper", "--json").json["entities"] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tell", "t.yaml", "bxo", "k"], "did you mean 'box'"),
        (["tell", "t.yaml", "box", ""], "cannot be empty"),
        (["tell", "t.yaml", "box", "k", "--after", "soon"], "such as 30d"),
        (["tell", "t.yaml", "box", "k", "--after", "nan"], "number of seconds"),
        (["tell", "t.yaml", "box", "k", "--at", "2030-01-01T09:00"], "offset"),
        (["tell", "t.yaml", "box", "k", "--cron", "* * * * *", "--timezone", "Mars"], "Mars"),
        (["ask", "t.yaml", "box", "k", "a", "--input-json", "1"], "only one of MESSAGE"),
        (["entities", "t.yaml", "box", "--resend", "1"], "FILE ENTITY KEY"),
        (["run", "t.yaml"], "try `tellask ask t.yaml box KEY MESSAGE`"),
        (["chat", "t.yaml"], "no root"),
        (["simulate", "t.yaml"], "no root"),
    ],
)
def test_a_wrong_call_is_explained(shop, arguments, cause):
    done = shop.call(*arguments)
    assert (done.status, cause in done.err) == (2, True), done.err


def test_an_ask_stops_at_an_approval_and_its_repeat_gets_the_answer(shop):
    def clerk(request):
        return Answer("Paid.") if len(provider.requests) > 1 else Answer(calls=[Call("pay", {"amount": 5})])

    shop.write("agents: {till: {kind: entity, agent: clerk}, clerk: {kind: llm, tools: ['steps:pay']}}")
    with Provider(clerk) as provider:
        ask = ("ask", "t.yaml", "till", "a/b c", "Pay.", "--model", "ollama/mock", "--base-url", provider.url)
        waiting = shop.call(*ask)
        assert (waiting.status, "waits for approval" in waiting.err) == (3, True)
        assert shop.call(*waiting.hint).out == "Paid.\n"
        request_id = waiting.err.partition("--request-id ")[2].split()[0]
        assert (shop.call(*ask, "--request-id", request_id).out, len(provider.requests)) == ("Paid.\n", 2)


def test_an_ask_that_times_out_leaves_its_message(shop):
    late = shop.call("ask", "t.yaml", "box", "k", "a", "--timeout", 0, "--json")
    assert (late.status, late.json["status"], late.json["error"]["type"]) == (3, "pending", "TimeoutError")
    assert shop.call("ask", "t.yaml", "box", "k", "b").json["count"] == 2


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_run_waits_for_the_messages_that_it_caused_and_takes_up_no_other_run(shop, command):
    shop.write(f"root: main{BOXES}  main: {{kind: function, run: 'steps:nap'}}")
    with tellask.System(STORE, clock=VirtualClock(1000)) as system:
        system.start(tellask.load("t.yaml"), 1, session="overdue").accepted().get(WAIT)
        system.idle().get(WAIT)
    before = shop.events("overdue")
    with_root(shop, "pass_on")
    assert shop.call(command, "t.yaml", *["hi"] * (command == "run"), *DEPS, typed="hi\n").out == "told\n"
    assert shop.events("@entity:shop:box:k", "run_finished")[0]["output"]["deps"] == "the command's"
    assert shop.events("overdue") == before
    assert "overdue  asleep" in " ".join(shop.call("sessions", "--prefix", "overdue").out.splitlines())


def test_a_run_warns_of_a_tell_that_has_failed(shop):
    with_root(shop, "pass_on")
    done = shop.call("run", "t.yaml", "boom")
    assert (done.status, "warning: box/k failed: keep: ValueError: it went off" in done.err) == (0, True)


def test_the_log_of_a_trimmed_entity_says_so(shop):
    clock = VirtualClock()
    with tellask.System(STORE, clock=clock) as system:
        for message in "ab":
            system.entity(tellask.load("t.yaml"), "box", "k").ask(message).get(WAIT)
        clock.advance(2 * 86400).get(WAIT)
    log = shop.call("log")
    assert log.err == "the first 5 events have been trimmed\n"
    assert log.out.splitlines()[0].endswith('shop, box/k: "b"')
    assert log.out.endswith("the events up to 5\n")
    assert shop.call("show").status == 0


@pytest.mark.slow
def test_ctrl_c_leaves_a_sleeping_run_asleep_and_says_how_it_goes_on(shop):
    shop.function("nap")
    live = shop.start("run", "t.yaml", "86400", "--session", "s")
    live.until("main waits until 2")
    live.signal(signal.SIGINT)
    stopped = live.end()
    assert (stopped.status, stopped.hint) == (3, ["resume", "t.yaml", "--session", "s"])
    assert "It wakes by itself under `tellask serve`" in stopped.err
    assert [(info["status"], info["asleep"]) for info in shop.call("sessions", "--json").json] == [("running", True)]
    assert "sleeps for 24h00m" in shop.call("log").out


@pytest.mark.parametrize("again", [["resume", "--session", "s"], ["run", "--session", "s", "--request-id", "r"]])
def test_an_overdue_sleeper_is_woken_by_resume_and_by_a_repeat_of_its_request(shop, again):
    shop.function("nap")
    with tellask.System(STORE, clock=VirtualClock(1000)) as system:
        system.start(tellask.load("t.yaml"), 1, session="s", request_id="r").accepted().get(WAIT)
        system.idle().get(WAIT)
    assert shop.call(again[0], "t.yaml", *again[1:]).out == "rested\n"


@pytest.mark.slow
def test_ctrl_c_pauses_a_run_that_waits_for_a_message_with_a_timeout(shop):
    with_root(shop, "listen_for_a_day")
    live = shop.on_terminal("run", "t.yaml", "--session", "s")
    live.shows(r"^([2-9]|\d\d)\.\ds[\s\S]*main waits for a message until 2")
    live.signal(signal.SIGINT)
    assert (live.end().status, shop.statuses()) == (3, {"s": "paused"})
    assert shop.call("resume", "t.yaml", "--session", "s", "--send", "hi").out == "hi\n"


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["run", "t.yaml"], ["tell", "t.yaml", "box", "k"]])
def test_ctrl_c_lets_an_entitys_call_in_flight_finish(shop, arguments):
    with_root(shop, "pass_on")
    live = shop.start(*arguments, "gate")
    live.until("at the gate")
    live.signal(signal.SIGINT)
    live.until("calls in flight will finish first")
    live.type("x")
    assert live.end().status == 0
    assert len(shop.events("@entity:shop:box:k", "step_finished")) == 1


@pytest.mark.slow
def test_an_ask_says_what_its_entity_sleeps_for_until_ctrl_c(shop):
    live = shop.start("ask", "t.yaml", "napper", "k", "86400")
    live.until("nap waits until 2")
    live.signal(signal.SIGINT)
    stopped = live.end()
    assert (stopped.status, "repeat this command with --request-id" in stopped.err) == (3, True)
