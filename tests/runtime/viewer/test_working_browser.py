"""Starting runs, chatting, reading outcomes and handling entities in real Chromium."""

import itertools
import re
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from browsing import approve, button, details, expect_status, message_box, open_runs, open_timeline, row
from msgspec.structs import replace
from studio import ORDERS, SUPPORT, SURVEY, studio
from support import WAIT, Gate, completed, events, finish, topology
from support.chromium import SIZES, at_both_sizes, check_layout, expect
from support.servers import Server
from viewed import MARKUP

import tellask
from tellask.testing import ScriptedModel

pytestmark = pytest.mark.browser


@at_both_sizes
def test_a_topology_is_picked_drawn_and_run_on_json(page, serve):
    page.goto(serve(studio()))
    page.get_by_role("link", name="New run").click()
    page.get_by_label("Topology").select_option("orders")
    page.reload()
    expect(page.locator(".node .caption")).to_have_text(list(ORDERS.agents))
    expect(page.locator(".edge")).to_have_count(11)
    expect(page.locator(".edge.dynamic")).to_have_count(6)
    boxes = [each.bounding_box() for each in page.locator(".node rect, .condition").all()]
    for a, b in itertools.combinations(boxes, 2):
        assert any(
            a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in (("x", "width"), ("y", "height"))
        )
    expect(page.locator("h4:text('schema') + pre")).to_contain_text('"items"')
    expect(page.get_by_label("JSON")).to_be_checked()
    check_layout(page, "topology")
    page.get_by_label("Input").fill("{")
    button(page, "Start run").click()
    expect(page.get_by_role("alert")).to_contain_text("not JSON")
    page.get_by_label("Input").fill(f'{{"id": {2**63 - 1}, "items": ["cup", "pot"]}}')
    page.keyboard.press("Control+Enter")
    expect(page.locator(".outcome")).to_contain_text(f"packed {2**63 - 1} pot")
    open_timeline(page)
    expect(row(page, "main/each/pack[1]")).to_be_visible()
    check_layout(page, "run")


@at_both_sizes
def test_a_chat_has_a_run_for_each_message_with_its_approvals_and_survives_a_reload(page, serve):
    page.goto(f"{serve(studio())}/#view=topologies")
    button(page, "Open a chat").click()
    expect(message_box(page)).to_be_focused()
    check_layout(page, "chat-empty")
    for text, answer in (("Hello", "That makes 1 from you."), (MARKUP, "That makes 2 from you.")):
        page.keyboard.insert_text(text)
        page.keyboard.press("Enter")
        expect(page.locator(".outcome").last).to_contain_text(answer)
        expect(button(page, "Send")).to_be_enabled()
    page.keyboard.type("Refund A-1\n")
    expect(button(page, "Approve")).to_be_in_viewport()
    expect_status(page, "waiting")
    page.reload()
    expect(button(page, "Approve")).to_be_in_viewport(ratio=1)
    check_layout(page, "chat")
    approve(page)
    expect(page.locator(".outcome").last.get_by_text("Refunded 40 EUR")).to_be_in_viewport()
    shown = page.locator("#turns").text_content()
    page.reload()
    expect(page.locator("#turns")).to_have_text(shown)
    expect(page.locator(".sent pre")).to_have_text(["Hello", MARKUP, "Refund A-1"])
    assert page.evaluate("[window.ran, document.querySelector('#bold')]") == [None, None]


@at_both_sizes
def test_a_reply_is_streamed_from_its_first_word_and_a_late_reader_is_shown_the_gap(page, serve):
    gates = [Gate(), Gate()]

    class Halting:
        async def respond(self, request, report):
            for words, gate in zip(("Once upon ", "a time"), gates, strict=True):
                report(words)
                await gate.wait()
            return tellask.Reply((tellask.Text("Once upon a time."),))

    page.goto(f"{serve(studio(model=Halting()))}/#session=s&topology=support")
    message_box(page).fill("A story")
    page.keyboard.press("Enter")
    expect(page.locator(".streaming pre").last).to_have_text("Once upon ")
    check_layout(page, "streaming")
    open_timeline(page)
    expect(row(page, "clerk")).to_contain_text("running")
    open_runs(page)
    page.reload()
    expect(page.locator(".sent")).to_be_visible()
    gates[0].open()
    expect(page.locator(".streaming pre").last).to_have_text("…a time")
    gates[1].open()
    expect(page.locator(".reply")).to_have_text("Once upon a time.")


@at_both_sizes
def test_an_entity_is_told_asked_and_mended(page, serve):
    url = serve(agents := studio())
    stock = agents.system.entity(ORDERS, "stock", "cup/blue")
    for change in (-7, -900):
        stock.tell(change).get(WAIT)
    agents.system.idle().get(WAIT)
    page.goto(f"{url}/#view=entities")
    expect(page.locator("#listed .failed")).to_have_text("2")
    check_layout(page, "entities")
    page.get_by_role("link", name="cup/blue").click()
    state, failed, timers = (page.get_by_role("region", name=name) for name in ("State", "Failed", "Timers"))
    expect(page.get_by_label("JSON")).to_be_checked()
    expect(page.get_by_text('"type": "integer"')).to_be_hidden()  # A long schema would push the state out of sight.
    message_box(page).fill("-1")
    button(page, "Ask").click()
    expect(page.get_by_role("alert")).to_contain_text("not enough in stock")
    message_box(page).fill("10")
    button(page, "Ask").click()
    expect(page.locator("h4:text('Answer') + pre")).to_have_text("10")
    page.get_by_text("Tell it later").click()
    page.get_by_label("After, in seconds").fill("3600")
    page.get_by_label("Name", exact=True).fill("restock")
    message_box(page).fill("50")
    button(page, "Tell").click()
    expect(timers).to_contain_text("Named restock")
    check_layout(page, "entity")
    button(failed, "Resend").first.click()
    expect(state).to_contain_text('"level": 3')
    for panel, verb in ((failed, "Discard"), (timers, "Unschedule")):
        button(panel, verb).last.click()
        button(page, f"{verb} it").click()
        expect(panel.get_by_role("heading")).to_contain_text("none")
    assert (stock.failed().get(WAIT), stock.pending().get(WAIT)) == ([], [])


def test_an_entity_is_opened_by_its_key_shows_its_mailbox_and_can_be_chatted_with(page, serve):
    url = serve(agents := studio())
    page.goto(f"{url}/#view=entities&topology=orders&entity=desk")
    expect(page.get_by_text("None has had a message yet")).to_be_visible()
    page.get_by_label("Key").fill("north")
    page.keyboard.press("Enter")
    for text in ("Refund N-1", "Hello"):
        message_box(page).fill(text)
        page.keyboard.press("Enter")
        expect(page.get_by_text("It is in the mailbox")).to_be_visible()
    expect(page.get_by_role("region", name="Mailbox")).to_contain_text("Hello")
    page.get_by_role("link", name="Its runs").click()
    approve(page)
    expect(page.locator(".outcome").last).to_contain_text("That makes 2")
    message_box(page).fill("Bye")
    page.keyboard.press("Enter")
    expect(page.locator(".outcome").last).to_contain_text("That makes 3")
    assert len(agents.system.sessions().get(WAIT)) == 1


@at_both_sizes
def test_failed_items_show_at_once_with_their_inputs_and_are_retried(page, serve):
    broken = {"row 7", "row 90", "row 191"}

    def label(ctx, text):
        if text in broken:
            raise ValueError("it has no date")
        return len(text)

    rows = topology(main=tellask.Map(agent="label", join="settled"), label=label)
    url = serve(agents := studio(rows))
    finish(agents.system, rows, [f"row {number}" for number in range(200)], session="s")
    page.goto(f"{url}/#session=s")
    expect_status(page, "completed, 3 failed")
    expect(page.locator(".failed-items h4 + pre")).to_have_text(["row 7", "row 90", "row 191"])
    expect(page.locator(".failed-items li").first).to_be_in_viewport()
    check_layout(page, "failed-items")
    button(page, "main/label[90]").click()
    expect(page.locator("#details")).to_contain_text("ValueError: it has no date")
    assert page.locator("#details").bounding_box()["height"] > 250
    check_layout(page, "details")
    broken.clear()
    open_runs(page)
    button(page, "Retry the 3 that failed").click()
    expect_status(page, "completed")


def test_an_item_has_its_input_also_if_its_maps_output_is_not_logged(page, system, show):
    steps = {"each": tellask.Map(agent="divide", join="settled"), "size": lambda ctx, results: len(results)}
    agents = topology(main=tellask.Sequence(steps=list(steps)), **steps, divide=lambda ctx, number: 1 / number)
    finish(system, agents, [2, 0], session="s")
    show()
    expect(page.locator(".failed-items h4 + pre")).to_have_text(["0"])


@at_both_sizes
def test_a_failed_run_shows_its_cause_and_goes_on_when_retried(page, serve):
    failures = [OSError("the printer is on fire")]

    def send(ctx, input):
        if failures:
            raise failures.pop()
        return "Sent."

    job = topology(main=tellask.Sequence(steps=["write", "send"]), write=lambda ctx, input: input, send=send)
    url = serve(agents := studio(job))
    finish(agents.system, job, "A letter", session="s")
    page.goto(f"{url}/#session=s")
    expect(page.locator(".cause")).to_have_text("OSError: the printer is on firemain/send")
    check_layout(page, "failed")
    button(page, "Retry").click()
    expect(page.locator(".reply")).to_have_text("Sent.")


@pytest.fixture(scope="module")
def log_of_734_items():
    """Item 512 is slow, and item 3 has waited for hours."""

    async def item(ctx, number):
        return (await ctx.receive()).data if number == 3 else await ctx.call("summarize_the_document", str(number))

    def answer(request):
        number = request.messages[-1].text
        return tellask.Reply(
            (tellask.Text("Fine."),), usage=tellask.Usage(9 if number == "80" else 1, 1, float(number == "9"))
        )

    agents = topology(
        main=tellask.Map(agent="item", max_concurrency=1, collect=False, result="'All done.'"),
        item=tellask.Function(run=item, calls=["summarize_the_document"]),
        summarize_the_document=tellask.LLM(),
    )
    with tellask.System("memory", {"default": ScriptedModel(answer)}) as system:
        run = system.start(agents, list(range(734)), session="s")
        assert run.result().get(WAIT).status == "waiting"
        run.send("Go on.")
        completed(run.result().get(WAIT))
        log = events(system, "s")
    (slow,) = (event.seq for event in log if event.kind == "model_replied" and "[512]" in event.branch)
    (woken,) = (event.seq for event in log if event.kind == "message_sent")
    return [replace(e, time=e.seq / 1000 + 30 * (e.seq >= slow) + 9000 * (e.seq >= woken)) for e in log]


@at_both_sizes
def test_a_saved_page_shows_the_outcome_and_ranks_734_items_without_their_idle_time(page, show, log_of_734_items):
    show(log=log_of_734_items)
    expect(page.locator(".outcome .reply")).to_have_text("All done.")
    check_layout(page, "saved")
    for link, first, figure in (("Costliest", 9, "1"), ("Most tokens", 80, "10 tokens"), ("Slowest", 512, "30 s")):
        open_runs(page)
        button(page, link).click()
        expect(page.locator(".row .name").nth(2)).to_have_text(f"item[{first}]")
        expect(page.locator(".row .took").nth(3)).to_have_text(figure)
    assert not page.evaluate("[...document.querySelectorAll('.name')].some((e) => e.scrollWidth > e.clientWidth)")
    check_layout(page, "slowest")
    page.reload()
    expect(page.locator(".row .name").nth(2)).to_have_text("item[512]")


@at_both_sizes
def test_a_session_that_is_deleted_and_made_again_shows_only_the_new_log(page, serve):
    url = serve(agents := studio())
    finish(agents.system, SUPPORT, "Refund Z-9", session="s")
    page.goto(f"{url}/#session=s")
    expect(page.locator(".card")).to_contain_text("Z-9")
    for shorter_then_longer in ("Hi", "Refund A-1 A-2 A-3 A-4"):
        agents.system.delete("s").get(WAIT)
        result = finish(agents.system, SUPPORT, shorter_then_longer, session="s")
        expect(page.locator(".sent pre")).to_have_text([shorter_then_longer])
        expect(page.locator("#totals")).to_contain_text(re.compile(f"^1 run.* {result.seq} events"))


@at_both_sizes
def test_a_reload_keeps_a_lists_filter(page, serve):
    url = serve(agents := studio())
    for session, text in (("ticket-1041", "Hi"), ("ticket-1042", "Refund A-1"), ("other", "Refund A-2")):
        finish(agents.system, SUPPORT, text, session=session)
    finish(agents.system, SURVEY, session="fitting")
    page.goto(url)
    expect(page.locator("#listed a")).to_have_count(4)
    check_layout(page, "sessions")
    page.get_by_label("Id starts with").fill("ticket")
    page.get_by_label("Status").select_option("waiting")
    page.reload()
    expect(page.locator("#listed a")).to_have_text(["ticket-1042"])
    expect(page.get_by_label("Status")).to_have_value("waiting")


def test_an_event_in_which_a_secret_was_masked_says_so(page, show):
    with tellask.System("memory", secrets=["hunter2-hunter2"]) as system:
        finish(system, topology(main=lambda ctx, input: "It is hunter2-hunter2."), session="s")
        show(log=events(system, "s"))
    expect(details(page, "main").locator("section").last).to_contain_text("A secret was masked")
    assert "hunter2" not in page.content()


def test_the_page_takes_up_a_topology_that_the_server_has_reloaded_at_both_sizes(browser, tmp_path):
    file = tmp_path / "steps.yaml"
    shutil.copy(Path(__file__).with_name("viewed.py"), tmp_path)
    file.write_text('name: old\nagents:\n  before: {kind: function, run: "viewed:listen"}\n')
    with ExitStack() as stack:
        server = stack.enter_context(Server(file, "--store", "runs.db", "--no-a2a", "--reload", cwd=tmp_path))
        stack.callback(server.stop, signal.SIGTERM)
        pages = [stack.enter_context(browser.tab(size)) for size in SIZES]
        for page in pages:
            page.goto(f"{server.url}/#view=topologies")
            expect(page.locator(".node .caption")).to_have_text(["before"])
            page.get_by_label("Input").fill("a draft")
        file.write_text(file.read_text().replace("before", "after"))
        for page in pages:
            expect(page.locator(".node .caption")).to_have_text(["after"])
            expect(page.get_by_label("Input")).to_have_value("a draft")
            expect(page.locator("#connection")).to_be_hidden()
            check_layout(page, "reloaded")


def test_a_draft_does_not_pass_to_another_topology_when_its_own_has_gone(page, serve):
    gone = set()
    page.goto(f"{serve(studio(authorize=lambda request, action, session: session not in gone))}/#view=topologies")
    page.get_by_label("Input").fill("a draft")
    gone.add("@topology:support")
    expect(page.get_by_text('No topology "support" is served')).to_be_visible()
    expect(button(page, "Start run")).to_be_hidden()
    page.get_by_label("Topology").select_option("survey")
    expect(page.get_by_label("Input")).to_have_value("a draft")
    expect(button(page, "Start run")).to_be_visible()
