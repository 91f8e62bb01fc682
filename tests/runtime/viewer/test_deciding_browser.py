"""Approvals, messages and commands in real Chromium: in a session, and in the inbox."""

import json
import runpy
from pathlib import Path

import pytest
from browsing import approve, button, details, expect_status, give_name, message_box, open_timeline, remember_name
from studio import MEMO, ORDERS, SUPPORT, SURVEY, studio
from support import WAIT, Gate, events, finish, forever, topology
from support.chromium import SIZES, at_both_sizes, check_layout, expect

import tellask
from tellask.testing import ScriptedModel, call

pytestmark = pytest.mark.browser

VIEWS = pytest.mark.parametrize("view", ["session=s", "view=inbox"])


def decisions(agents, session="s"):
    return [(event.approved, event.by) for event in events(agents.system, session, "approval_decided")]


def card(page, text):
    return page.locator(".card").filter(has_text=text)


@at_both_sizes
def test_the_inbox_has_all_that_waits_with_its_context(page, serve):
    url = serve(agents := studio())
    answer = agents.system.entity(ORDERS, "desk", "north").ask("Refund N-9")
    agents.system.idle().get(WAIT)
    finish(agents.system, SURVEY, "A shirt", session="fitting")
    finish(agents.system, SUPPORT, "Refund A-1", session="s")
    page.goto(f"{url}/#view=inbox")
    expect(page.get_by_text("3 requests wait.")).to_be_visible()
    for text in ("support", "Called by clerk", "Refund A-1", "so I will refund it", "amount40", 'currency"EUR"default'):
        expect(card(page, "A-1")).to_contain_text(text)
    check_layout(page, "inbox")
    approve(card(page, "N-9"))
    assert answer.get(WAIT) == "Refunded 40 EUR for N-9."
    expect(card(page, "N-9")).to_contain_text("Approved by Ann")
    for question, text in (("Which size?", "M"), ("Which colour?", "red")):
        expect(card(page, "fitting")).to_contain_text(question)
        message_box(page).fill(text)
        page.keyboard.press("Enter")
    expect(page.get_by_text("1 request waits.")).to_be_visible()
    assert agents.system.attach(SURVEY, "fitting").result().get(WAIT).output == ["M", "red"]


@VIEWS
@at_both_sizes
def test_a_card_that_someone_else_decides_stays_under_the_pointer(page, serve, view):
    url = serve(agents := studio())
    first, _ = finish(agents.system, SUPPORT, "Refund A-1 A-2", session="s").waiting
    page.goto(f"{url}/#{view}")
    remember_name(page, url)
    expect(page.locator(".card")).to_have_count(2)
    button(page.locator(".card").first, "Approve").hover()
    spot, second = button(page, "Approve").first.bounding_box(), page.locator(".card").last.bounding_box()
    agents.system.attach(SUPPORT, "s").deny(first.id, "It was paid already. " * 20, by="Max").get(WAIT)
    expect(page.locator(".card").first).to_contain_text("Denied by Max")
    assert page.locator(".card").last.bounding_box() == second
    page.mouse.click(spot["x"] + 20, spot["y"] + 10)
    check_layout(page, f"decided-{view.removeprefix('view=').removesuffix('=s')}")
    assert not [each for each in page.urls if each.endswith("/approve")]


def test_a_later_call_does_not_take_the_place_of_a_decided_one(page, serve):
    model = ScriptedModel({"clerk": [call("refund", order=order, amount=1, memo=MEMO) for order in ("A-1", "A-2")]})
    url = serve(agents := studio(model=model))
    (first,) = finish(agents.system, SUPPORT, session="s").waiting
    page.goto(f"{url}/#session=s")
    button(page, "Approve").hover()
    place = card(page, "A-1").bounding_box()
    agents.system.attach(SUPPORT, "s").approve(first.id).get(WAIT)
    expect(card(page, "A-2")).to_be_attached()
    assert card(page, "A-1").bounding_box() == place
    button(page, "1 call waits below").click()
    expect(card(page, "A-2")).to_be_focused()


@at_both_sizes
def test_long_arguments_can_all_be_read_and_the_short_ones_are_by_the_button(page, serve):
    url = serve(agents := studio())
    finish(agents.system, SUPPORT, "Explain A-1", session="s")
    page.goto(f"{url}/#session=s")
    expect(page.locator(".card")).to_contain_text(MEMO)
    button(page, "Approve").scroll_into_view_if_needed()
    for name in ("order", "amount", "currency"):
        expect(page.get_by_role("term").filter(has_text=name)).to_be_in_viewport(ratio=1)
    assert not page.evaluate("[...document.querySelectorAll('.card pre')].some((e) => e.scrollHeight > e.clientHeight)")
    check_layout(page, "long-arguments")


@VIEWS
@at_both_sizes
def test_an_edit_that_does_not_fit_is_refused_and_one_that_does_is_run(page, serve, view):
    url = serve(agents := studio())
    finish(agents.system, SUPPORT, "Refund A-1", session="s")
    page.goto(f"{url}/#{view}")
    button(page, "Edit").click()
    editor = page.get_by_label("Edited arguments")
    assert '"amount": 40' in editor.input_value()
    remember_name(page, url)
    for text, cause in (
        ("{", "not JSON"),
        ('{"amount": 4, "order": "A-1", "amount": 40}', "the same key twice"),
        ('{"order": "A-1", "amount": "lots"}', "do not fit refund"),
    ):
        editor.fill(text)
        expect(page.get_by_role("alert")).to_have_count(0)
        button(page, "Approve edited").click()
        expect(page.get_by_role("alert")).to_contain_text(cause)
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=0.95)
    check_layout(page, f"edit-{view.removeprefix('view=').removesuffix('=s')}")
    editor.fill(f'{{"order": "A-1", "amount": {2**63 - 1}}}')
    button(page, "Approve edited").click()
    expect(page.locator(".card")).to_contain_text("Edited and approved by Ann")
    assert f"Refunded {2**63 - 1} EUR" in agents.system.attach(SUPPORT, "s").result().get(WAIT).output
    if view == "session=s":
        open_timeline(page)
        expect(details(page, "clerk/refund#1")).to_contain_text("as a person edited them")


def pays(arguments):
    """An app whose model calls a tool that gives back, as Python has it, what it was called with."""

    @tellask.tool(needs_approval=True)
    def pay(to: str, terms: dict) -> str:
        """Pay."""
        return ascii((to, terms))

    model = ScriptedModel({"main": [call("pay", **arguments), lambda request: request.messages[-1].text]})
    return studio(shop := topology(main=tellask.LLM(tools=[pay])), model=model), shop


@VIEWS
def test_arguments_are_shown_exactly_and_an_edit_changes_only_what_was_edited(page, serve, view):
    to, terms = "bob\u200b\u202e\U000e0041", {"rate": 5.0, "floor": -0.0, "id": 2**53 + 1}
    agents, shop = pays({"to": to, "terms": terms})
    url = serve(agents)
    finish(agents.system, shop, session="s")
    page.goto(f"{url}/#{view}")
    escaped = r'"bob\u200b\u202e\udb40\udc41"'
    expect(page.locator(".arguments pre")).to_have_text([escaped, json.dumps(terms, indent=2)])
    button(page, "Edit").click()
    editor = page.get_by_label("Edited arguments")
    assert escaped in editor.input_value()
    editor.fill(editor.input_value().replace("bob", "ann"))
    button(page, "Approve edited").click()
    give_name(page)
    expect(page.locator(".decision pre")).to_contain_text(escaped.replace("bob", "ann"))
    output = agents.system.attach(shop, "s").result().get(WAIT).output
    assert output.endswith(ascii((to.replace("bob", "ann"), terms)))


def test_a_browser_that_would_round_a_number_says_so_and_offers_no_edit(browser, serve):
    agents, shop = pays({"to": "bob", "terms": {"id": 2**53 + 1}})
    url = serve(agents)
    finish(agents.system, shop, session="s")
    with browser.tab("desktop", own=True) as page:
        page.add_init_script("delete JSON.rawJSON")
        page.goto(f"{url}/#session=s")
        expect(page.locator(".arguments")).to_contain_text("cannot read all its digits")
        expect(button(page, "Edit")).to_have_count(0)
        page.get_by_label("To", exact=True).select_option(label="To main")
        page.get_by_label("JSON").check()
        message_box(page).fill(str(2**53 + 1))
        button(page, "Send").click()
        expect(page.get_by_role("alert")).to_contain_text("would round")


def test_a_call_that_comes_under_a_resting_pointer_takes_a_second_press(page, serve):
    url = serve(agents := studio())
    finish(agents.system, SUPPORT, "Refund A-1", session="s")
    page.goto(f"{url}/#session=s")
    remember_name(page, url)
    button(page, "Approve").hover()
    agents.system.delete("s").get(WAIT)
    finish(agents.system, SUPPORT, "Refund Z-9", session="s")
    expect(card(page, "Z-9")).to_be_visible()
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_role("alert")).to_contain_text("just come under the pointer")
    assert not [each for each in page.urls if each.endswith("/approve")]
    button(page, "Approve").click()
    expect(card(page, "Z-9")).to_contain_text("Approved by Ann")


def test_the_inbox_follows_a_replaced_session_and_a_right_that_is_taken_away(page, serve):
    closed = set()
    url = serve(agents := studio(authorize=lambda request, action, session: session not in closed))
    finish(agents.system, SUPPORT, "Refund A-1", session="s", request_id="same")
    finish(agents.system, SUPPORT, "Refund B-2", session="private")
    page.goto(f"{url}/#view=inbox")
    expect(page.locator(".card")).to_have_count(2)
    closed.add("private")
    expect(card(page, "B-2")).to_contain_text("It no longer waits")
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true, configurable: true }).title")
    agents.system.delete("s").get(WAIT)
    finish(agents.system, SUPPORT, "Refund Z-9", session="s", request_id="same")
    page.evaluate("delete document.hidden")
    expect(card(page, "A-1")).to_contain_text("It no longer waits")
    expect(button(card(page, "Z-9"), "Approve")).to_be_visible()


def test_a_card_in_the_inbox_says_that_its_run_is_paused_only_while_it_is(page, serve):
    gate = Gate()

    async def slow(ctx, input):
        await ctx.step(gate.wait)

    job = topology(
        main=tellask.Parallel(branches=["clerk", "work"]),
        clerk=SUPPORT.agents["clerk"],
        work=tellask.Sequence(steps=["slow", "slow"]),
        slow=slow,
    )
    url = serve(agents := studio(job))
    run = agents.system.start(job, "Refund A-1", session="s")
    gate.reached()
    page.goto(f"{url}/#view=inbox")
    expect(button(page, "Approve")).to_be_visible()
    run.pause().get(WAIT)
    gate.open()
    expect(page.get_by_text("paused: it goes on only when resumed")).to_be_visible()
    agents.system.resume(job, "s")
    expect(page.get_by_text("paused")).to_have_count(0)


@at_both_sizes
def test_who_decided_is_asked_once_logged_and_shown_and_an_empty_reason_denies_nothing(page, serve):
    url = serve(agents := studio())
    finish(agents.system, SUPPORT, "Refund A-1 A-2", session="s")
    page.goto(f"{url}/#session=s")
    button(card(page, "A-1"), "Approve").click()
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("needs your name")
    approve(card(page, "A-1"))
    expect(card(page, "A-1")).to_contain_text("Approved by Ann")
    page.reload()
    reason = page.get_by_label("Reason to deny")
    reason.press("Enter")
    reason.fill("too late")
    reason.press("Enter")
    expect(card(page, "A-2")).to_contain_text("Denied by Ann too late")
    assert decisions(agents) == [(True, "Ann"), (False, "Ann")]
    expect(page.locator("#person")).to_have_text("Ann")


@VIEWS
def test_a_front_ends_tool_cannot_be_approved_but_can_be_answered(page, serve, view):
    url = serve(agents := studio(model=ScriptedModel({"clerk": [call("locate"), lambda r: r.messages[-1].text]})))
    tool = {"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}
    finish(agents.system, SUPPORT, "Where am I?", session="s", tools=[tool])
    page.goto(f"{url}/#{view}")
    expect(page.locator(".card")).to_contain_text("locate waits for the front end to run it")
    expect(button(page, "Approve")).to_have_count(0)
    page.get_by_label("Result").fill("Oslo")
    button(page, "Answer for it").click()
    give_name(page)
    expect(page.locator(".card")).to_contain_text("Answered by Ann")
    assert agents.system.attach(SUPPORT, "s").result().get(WAIT).output == "Oslo"


@VIEWS
@at_both_sizes
def test_a_draft_and_its_focus_outlast_the_wait_for_which_it_was_begun(page, serve, view):
    url = serve(agents := studio())
    finish(agents.system, SURVEY, session="s")
    page.goto(f"{url}/#{view}")
    expect(page.get_by_text("Which size?")).to_be_visible()
    if view == "session=s":
        expect(page.get_by_label("To", exact=True)).to_contain_text("To interview")
    message_box(page).fill("dark ")
    agents.system.attach(SURVEY, "s").send("M").get(WAIT)
    expect(page.get_by_text("Which colour?")).to_be_visible()
    page.keyboard.type("green\n")
    expect(message_box(page)).to_be_empty()
    expect(page.get_by_text("completed" if view == "session=s" else "Nothing waits").first).to_be_visible()
    assert agents.system.attach(SURVEY, "s").result().get(WAIT).output == ["M", "dark green"]


@at_both_sizes
def test_a_draft_for_a_run_that_has_ended_does_not_start_another(page, serve):
    url = serve(agents := studio())
    finish(agents.system, SURVEY, session="s")
    page.goto(f"{url}/#session=s")
    expect(page.get_by_label("To", exact=True)).to_contain_text("To interview")
    message_box(page).fill("M")
    agents.system.cancel("s").get(WAIT)
    expect(page.get_by_text("That run has ended")).to_be_visible()
    page.keyboard.press("Enter")
    expect(message_box(page)).to_have_value("M")
    page.get_by_label("To", exact=True).select_option(label="New run")
    button(page, "Send").click()
    expect_status(page, "waiting")
    assert [event.input for event in events(agents.system, "s", "run_started")] == [None, "M"]


@at_both_sizes
def test_cancel_is_for_the_run_that_was_shown(page, serve):
    gate = Gate()
    first, second = topology(main=gate.wait), topology(main=forever)
    url = serve(agents := studio(first))
    run = agents.system.start(first, session="s")
    run.accepted().get(WAIT)
    page.goto(f"{url}/#session=s")
    button(page, "Cancel run").click()
    gate.open()
    run.result().get(WAIT)
    agents.system.start(second, session="s")
    expect(page.locator(".turn")).to_have_count(2)
    check_layout(page, "cancel")
    button(page, "Cancel it").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was cancelled: run 1 had already completed")
    assert agents.system.status("s").get(WAIT).status == "running"


@at_both_sizes
def test_a_pause_shows_at_once_and_a_limit_gives_its_reason_each_time(page, serve):
    gate = Gate()

    async def slow(request):
        await gate.wait()
        return "One two three."

    steps = {"main": tellask.Sequence(steps=["a", "b"]), "a": tellask.LLM(), "b": tellask.LLM()}
    limited = topology(**steps, limits=tellask.Limits(max_tokens=2))
    url = serve(agents := studio(limited, model=ScriptedModel(slow)))
    agents.system.start(limited, "Count.", session="s")
    gate.reached()
    page.goto(f"{url}/#session=s")
    button(page, "Pause").click()
    expect_status(page, "pausing")
    check_layout(page, "pausing")
    gate.open()
    expect_status(page, "paused")
    button(page, "Resume").click()
    expect(page.get_by_role("alert")).to_contain_text("It paused again. LimitReached")
    expect(page.locator(".cause")).to_contain_text("its limit of max_tokens: 2")
    check_layout(page, "limit")
    resume = button(page, "Resume").bounding_box()
    assert page.evaluate("document.getElementById('notices').offsetTop") >= resume["y"] + resume["height"]


@pytest.mark.parametrize("size", SIZES)
def test_a_notice_goes_with_its_button_with_the_view_or_by_itself(browser, size, serve):
    url = serve(agents := studio(authorize=lambda request, action, session: action == "read"))
    finish(agents.system, SURVEY, session="s")
    with browser.tab(size, own=True) as page:
        page.clock.install()
        page.goto(f"{url}/#session=s")
        expect_status(page, "waiting")
        page.clock.pause_at(page.evaluate("Date.now() / 1000") + 3600)  # Far enough not to pass before this arrives.
        for end in (
            button(page, "Dismiss").click,
            lambda: page.clock.fast_forward(11_000),
            page.get_by_text("Inbox").click,
        ):
            button(page, "Cancel run").click()
            button(page, "Cancel it").click()
            expect(page.get_by_role("alert")).to_contain_text("you may not cancel here")
            check_layout(page, "notice")
            end()
            expect(page.get_by_role("alert")).to_have_count(0)


@at_both_sizes
def test_the_fastapi_example_takes_its_key_in_its_own_header(page, serve, monkeypatch):
    model = ScriptedModel({"support": [call("cancel_order", order="A-1"), "It is cancelled."]})
    system = tellask.System("memory", {"default": model})
    monkeypatch.setitem(tellask.App.__init__.__kwdefaults__, "system", system)
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/fastapi_service/app.py"))
    page.goto(f"{serve(example['agents'], example['app'])}/#view=topologies")
    expect(page.get_by_label("Header")).to_have_value("X-API-Key")
    check_layout(page, "login")
    page.get_by_label("Token", exact=True).fill("max-key")
    page.keyboard.press("Enter")
    page.get_by_label("Session").fill("s")
    page.get_by_label("Input").fill("Cancel A-1.")
    button(page, "Start run").click()
    button(page, "Approve").click()
    expect(page.locator(".card")).to_contain_text("Approved by max")
    expect(page.locator(".outcome")).to_contain_text("It is cancelled.")
