"""The timeline in real Chromium. Any error in the page, breach of its policy or request to elsewhere fails a test."""

import asyncio
import base64
import re
import signal
from pathlib import Path
from urllib.parse import urlencode

import pytest
from browsing import approve, button, details, give_name, row
from msgspec.structs import replace
from support import WAIT, Gate, completed, events, finish, forever, topology, wait_for_event
from support.chromium import expect
from support.entities import Handler, collect, entities
from support.servers import Server
from viewed import ACCOUNT, CLERK, MARKUP, SHOP, app

import tellask
from tellask.actors.log.events import Discarded, RunResumed, RunSuspended
from tellask.actors.log.failure import Failure
from tellask.testing import ScriptedModel, VirtualClock, call

pytestmark = pytest.mark.browser

LISTEN = Path(__file__).with_name("listen.yaml")
PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


def painted(page, color):
    """The share of the time axis in which some bar has this color of the legend."""
    return page.evaluate(
        """(color) => {
          const wanted = parseInt(getComputedStyle(document.body).getPropertyValue(`--${color}`).slice(1), 16);
          const canvas = document.getElementById("canvas");
          const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
          const columns = new Set();
          for (let i = 0; i < data.length; i += 4) {
            if ((data[i] << 16) + (data[i + 1] << 8) + data[i + 2] === wanted) columns.add((i / 4) % width);
          }
          return columns.size / (width - document.querySelector(".label").offsetWidth);
        }""",
        color,
    )


def test_an_approval_is_clicked_through_from_the_list(page, serve):
    url = serve(agents := app())
    finish(agents.system, SHOP, "Pay them.", session="s")
    page.goto(url)
    page.get_by_role("link", name="s", exact=True).click()
    expect(page.locator(".card .arguments")).to_have_text(f"account{ACCOUNT}")
    expect(row(page, "clerk/pay#1")).to_contain_text("waiting")
    approve(page)
    expect(page.locator("#status")).to_have_text("completed")
    expect(details(page, "clerk/pay#1")).to_contain_text(
        re.compile(f"Approved.*State written: paid.*paid {ACCOUNT}", re.S)
    )
    expect(details(page, "clerk")).to_contain_text(re.compile("Pay them.*Calls pay.*tokens in", re.S))


def test_any_session_but_a_dot_has_a_link_and_controls_are_shown_as_escapes(page, serve):
    url = serve(agents := app())
    for session in ("a/b%2F", ".."):
        finish(agents.system, SHOP, "Pay \u202eevil\x1b", session=session)
    page.goto(url)
    expect(page.locator("#listed tr")).to_have_count(2)
    page.locator("#listed a").click()
    approve(page)
    expect(page.locator("#status")).to_have_text("completed")
    expect(details(page, "clerk")).to_contain_text(r"Pay \u202eevil\x1b")
    finish(agents.system, SHOP, session="timeline")  # Its stream's path is what a browser makes of that of ".".
    page.goto(f"{url}/#session=.")
    expect(page.locator("#connection")).to_contain_text('cannot reach what is named "."')


def test_a_denial_tells_the_model_its_reason(page, serve):
    url = serve(agents := app())
    finish(agents.system, SHOP, session="s")
    page.goto(f"{url}/#session=s")
    page.get_by_label("Reason to deny").fill("too much")
    button(page, "Deny").click()
    give_name(page)
    expect(page.locator("#status")).to_have_text("completed")
    assert agents.system.status("s").get(WAIT).output == "The call was denied: too much"
    expect(row(page, "clerk/pay#1")).to_contain_text("denied")


def test_the_hosts_rules_apply_to_the_buttons(page, serve):
    url = serve(agents := app(authorize=lambda request, action, session: action in ("read", "cancel")))
    finish(agents.system, SHOP, session="s")
    page.goto(f"{url}#session=s")
    approve(page)
    expect(page.get_by_role("alert")).to_contain_text("you may not approve here")
    button(page, "Cancel run").click()
    button(page, "Cancel it").click()
    expect(page.locator("#status")).to_have_text("cancelled")
    expect(button(page, "Approve")).to_have_count(0)
    assert not events(agents.system, "s", "approval_decided")


def test_the_token_is_asked_for_once_and_stays_out_of_addresses(page, serve):
    url = serve(agents := app(token="sesame"))
    finish(agents.system, SHOP, session="s")
    page.goto(f"{url}/#session=s")
    for token, hint in (("wrong", "this tab only"), ("sesame", "was refused")):
        expect(page.locator("#login")).to_contain_text(hint)
        page.get_by_label("Token", exact=True).fill(token)
        page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("waiting")
    page.reload()
    approve(page)
    expect(page.locator("#status")).to_have_text("completed")
    assert not [each for each in (*page.urls, page.url) if "sesame" in each]


def test_sessions_are_paged_and_filtered_and_their_ids_stay_text(page, serve):
    url = serve(agents := app())
    odd = '<img src=x onerror="window.ran = 1"> ?#&%20+'
    for session in (odd, *map(str, range(50))):
        finish(agents.system, SHOP, session=session)
    agents.system.attach(SHOP, "7").cancel().get(WAIT)
    page.goto(url)
    expect(page.locator("#listed tr")).to_have_count(50)
    page.get_by_label("Status").select_option("cancelled")
    expect(page.locator("#listed a")).to_have_text(["7"])
    page.get_by_label("Status").select_option("")
    button(page, "Older").click()
    page.get_by_role("link", name=odd).click()
    expect(page.locator("h1")).to_have_text(odd)
    expect(page.locator("#status")).to_have_text("waiting")
    assert page.url.endswith(urlencode({"session": odd}))
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_the_page_goes_on_after_the_server_restarts(page, tmp_path):
    arguments = (LISTEN, "--store", "runs.db", "--no-a2a")
    with Server(*arguments, cwd=tmp_path) as server:
        server.http.post("/runs?wait=true", json={"session": "s", "input": 2})
        page.goto(f"{server.url}/#session=s")
        expect(page.get_by_label("To", exact=True)).to_contain_text("To main")
        page.get_by_label("Message").fill("one")
        button(page, "Send").click()
        expect(details(page, "main")).to_contain_text("Received from outside")
        server.stop(signal.SIGKILL)
        expect(page.locator("#connection")).to_contain_text("cannot be reached")
    with Server(*arguments, cwd=tmp_path, port=server.port) as server:
        expect(page.locator("#connection")).to_be_hidden()
        page.get_by_label("Message").fill('{"n": 2}')
        page.get_by_label("JSON").check()
        button(page, "Send").click()
        expect(page.locator("#status")).to_have_text("completed")
        status = server.http.get("/sessions/s").json()
        assert status["output"] == ["one", {"n": 2}]
        expect(page.locator("#totals")).to_contain_text(f"{status['seq']} events")
        expect(page.get_by_text("Received from outside")).to_have_count(2)


def test_a_hidden_tab_gives_up_its_stream_and_catches_up(page, serve):
    def set_hidden(hidden):
        page.evaluate(
            "(value) => Object.defineProperty(document, 'hidden', { value, configurable: true }).title", hidden
        )
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    url = serve(agents := app())
    finish(agents.system, SHOP, session="s")
    page.goto(f"{url}/#session=s")
    expect(page.locator("#status")).to_have_text("waiting")
    with page.expect_event("requestfailed", lambda request: "/stream" in request.url):
        set_hidden(True)
    agents.system.attach(SHOP, "s").cancel().get(WAIT)
    set_hidden(False)
    expect(page.locator("#status")).to_have_text("cancelled")


def test_markup_stays_text_and_only_inline_images_show(page, system, show):
    def note(ctx, text: str):
        """Note."""
        ctx.set(text, text)
        return [tellask.Image.from_bytes(PIXEL), tellask.Image(url="http://127.0.0.1:1/seen.png")]

    model = ScriptedModel({"main": [[call("note", text=MARKUP), call(MARKUP)], MARKUP]})
    completed(finish(system, topology(main=tellask.LLM(tools=[note])), MARKUP, model=model, session=MARKUP))
    show(MARKUP)
    expect(page.locator("h1")).to_have_text(MARKUP)
    for index in range(4):
        page.get_by_role("treeitem").nth(index).click()
        assert page.evaluate("[window.ran, document.querySelector('#bold, img[onerror]')]") == [None, None]
    expect(details(page, "main").locator("h4:text-is('Answer') + pre")).to_have_text(MARKUP)
    tool = details(page, "main/note#1")
    expect(tool.locator("h4:text-is('Arguments') + pre")).to_contain_text("</script><!--<script>")
    expect(tool).to_contain_text(f"State written: {MARKUP}")
    expect(tool).to_contain_text("http://127.0.0.1:1/seen.png")
    expect(tool.locator("img")).to_have_js_property("naturalWidth", 1)
    assert not [url for url in page.urls if url.startswith("http")]


def test_the_critical_path_follows_what_each_join_waited_for(page, system, show):
    def quick(ctx, input):
        return None

    slow, late = Gate(), Gate()
    agents = topology(
        main=tellask.Sequence(steps=["both", "race", "graph"]),
        both=tellask.Parallel(branches=["slow", "a"]),
        race=tellask.Parallel(branches=["loser", "a"], join="first"),
        graph=tellask.Graph(edges=["a -> late -> end", "b -> end"]),
        **{"slow": slow.wait, "late": late.wait, "loser": forever, "a": quick, "b": quick, "end": quick},
    )
    run = system.start(agents, session="s")
    for gate, branch in ((slow, "main/both/a"), (late, "main/graph/b")):
        wait_for_event(system, "s", "agent_finished", branch=branch)
        gate.open()
    completed(run.result().get(WAIT))
    show()
    page.get_by_label("Show").select_option("critical")
    path = ["run 1", "main", "both", "slow", "race", "a", "graph", "a", "late", "end"]
    expect(page.locator(".row .name")).to_have_text(path)


def test_hours_of_waiting_leave_room_for_the_work(page, system, show):
    run = system.start(SHOP, session="s", models={"default": CLERK})
    run.approve(run.result().get(WAIT).waiting[0].id)
    completed(run.result().get(WAIT))
    decided = events(system, "s", "approval_decided")[0].seq
    show(log=[replace(e, time=e.seq + (36_000 if e.seq >= decided else 0)) for e in events(system, "s")])
    assert min(painted(page, color) for color in ("model", "tool", "approval")) > 0.05
    page.get_by_label("Shorten idle time").uncheck()
    assert painted(page, "model") < 0.02
    row(page, "clerk").dblclick()
    assert painted(page, "approval") > 0.8
    button(page, "Zoom in").click()
    assert painted(page, "model") == 0


def test_the_time_after_a_crash_is_not_shown_as_work(page, system, show):
    completed(finish(system, topology(main=tellask.LLM()), model=ScriptedModel({"main": "Hi."}), session="s"))
    log = events(system, "s")
    cut = events(system, "s", "model_called")[0].seq
    place = {"run": log[0].run, "branch": ""}
    crash = RunSuspended(**place, status="interrupted", seconds=1, error=Failure("CutOff", "its process ended"))
    log[cut:cut] = [crash, RunResumed(**place), log[cut - 1]]
    show(log=[replace(event, seq=seq, time=seq + (36_000 if seq > cut else 0)) for seq, event in enumerate(log, 1)])
    assert 0.05 < painted(page, "model") < 0.2


def test_the_keyboard_walks_the_runs_and_their_attempts(page, system, show):
    failures = [ValueError("not yet")]

    def flaky(ctx, input):
        if failures:
            raise failures.pop()
        return input

    agents = topology(main=tellask.Function(run=flaky, retry=tellask.Retry(backoff=0), save_as="kept"))
    for input in ("first", "second"):
        completed(finish(system, agents, input, session="s"))
    show()
    expect(page.locator(".row .name")).to_have_text(["run 1", "main", "run 2", "main"])
    page.get_by_role("tree").focus()
    for key in ("ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#details")).to_contain_text(re.compile("not yet.*Attempt 2.*State written: keptfirst", re.S))
    for key in ("ArrowLeft", "ArrowLeft", "Escape"):
        page.keyboard.press(key)
    expect(page.locator(".row .name")).to_have_text(["run 1", "run 2", "main"])
    expect(page.locator("#details")).to_be_hidden()


def test_ten_thousand_branches_take_a_screenful_of_rows(page, system, show):
    async def item(ctx, number):
        await asyncio.gather(*(ctx.emit(each) for each in range(8)))
        return 1 / (number - 7777)

    agents = topology(main=tellask.Map(agent="item", join="settled"), item=item)
    completed(finish(system, agents, list(range(10_000)), session="s"))
    show()
    expect(page.locator("#totals")).to_contain_text("10,001 branches · 100,005 events")
    page.get_by_role("tree").press("End")
    expect(row(page, "main/item[9999]")).to_be_in_viewport()
    assert page.get_by_role("treeitem").count() < 50
    assert page.evaluate("document.querySelectorAll('*').length") < 600
    page.get_by_label("Show").select_option("failures")
    expect(details(page, "main/item[7777]")).to_contain_text("ZeroDivisionError")
    page.get_by_label("Show").select_option("")
    page.get_by_label("Find a branch").fill("[4321]")
    expect(page.locator(".row .name")).to_have_text(["run 1", "main", "item[4321]"])


def test_a_cost_has_no_currency_and_a_small_one_keeps_its_digits(page, system, show):
    reply = tellask.Reply((tellask.Text("Hi"),), usage=tellask.Usage(3, 2, 0.000012))
    finish(system, topology(main=tellask.LLM()), session="s", model=ScriptedModel({"main": reply}))
    show()
    expect(page.locator("#totals")).to_contain_text("3 tokens in, 2 out · cost 0.000012")


def test_deadlines_cancels_and_changes_of_code_are_put_in_words(page, system, show):
    async def main(ctx, input):
        ctx.patched("retry-less")
        step = ctx.step(forever)
        await ctx.wait([step], timeout=0)
        await asyncio.wait([step], timeout=0.01)
        step.cancel()
        await ctx.receive()

    finish(system, topology(main=main), session="s")
    *log, last = events(system, "s")
    show(log=[*log, Discarded(seq=last.seq, time=last.time, run=last.run, branch="main", ordinals=(2,))])
    words = "new side of retry-less.*Set a deadline.*deadline passed.*Woken by.*Cancelled effect 0.*discarded 1 effect"
    expect(details(page, "main")).to_contain_text(re.compile(words, re.S))
    assert page.evaluate("document.getElementById('details').querySelectorAll('pre').length") == 1  # No raw events.


def test_a_streaming_maps_events_are_put_in_words(page, system, show):
    def rows(ctx, input):
        yield from (MARKUP, tellask.Item(2, cursor="row 2", total=3), tellask.Item(3, error="torn"))

    main = tellask.Map(agent="work", source=rows, sink=lambda ctx, result: ctx.index, join="settled", max_concurrency=1)
    agents = topology(main=main, work=lambda ctx, input: input + "!")
    finish(system, agents, session="s")
    system.resume(agents, "s", retry_failed=True).result().get(WAIT)
    show()
    panel = details(page, "main")
    for words in (
        "from item 0",
        "3 items expected",
        "source has ended",
        "Item 0 completed",
        "Item 2 could not be read",
    ):
        expect(panel).to_contain_text(words)
    expect(panel).to_contain_text(
        re.compile("Item 1 failed.*Queued item 1 again.*replaces its.*Delivered 1 result", re.S)
    )
    expect(panel).not_to_contain_text('"kind"')


def test_an_approver_sees_the_defaults(page, serve):
    @tellask.tool(needs_approval=True)
    def pay(account: int, currency: str = "EUR") -> None:
        """Pay."""

    shop = topology(main=tellask.LLM(tools=[pay]))
    agents = tellask.App(shop, system=tellask.System("memory", {"default": CLERK}), a2a=False, grace=0)
    url = serve(agents)
    finish(agents.system, shop, "Pay them.", session="s")
    page.goto(url)
    page.get_by_role("link", name="s", exact=True).click()
    expect(page.locator(".card .arguments")).to_contain_text('currency"EUR"default')


def test_an_entitys_trimmed_log_shows_its_asks_and_its_sleep_and_is_approved_live(page, serve):
    async def desk(ctx, message):
        await ctx.tell("box", MARKUP, key=MARKUP[:100], after=60, name="later")
        await ctx.unschedule("box", "later", key=MARKUP[:100])
        await ctx.wait([ctx.ask("box", MARKUP, key="k")], timeout=5)
        if message:
            await ctx.sleep(message)

    agents = {"desk": Handler(desk, asks=["box"], tells=["box"], keep="1d"), "box": Handler(collect)}
    shop, clock = entities(**agents, clerk=Handler(tellask.LLM(tools=[pay]))), VirtualClock()
    system = tellask.System("memory", {"default": ScriptedModel({"on_clerk": [call("pay"), "Paid."]})}, clock=clock)
    url = serve(tellask.App(shop, system=system, a2a=False, grace=0))
    ref = system.entity(shop, "desk", "a/b %2F ..")
    ref.ask(0).get(WAIT)
    ref.ask(0).get(WAIT)
    clock.advance(2 * 86400).get(WAIT)
    ref.tell(3600).get(WAIT)
    system.idle().get(WAIT)
    page.goto(f"{url}/")
    expect(page.get_by_role("row").filter(has_text=ref.session)).to_contain_text("asleep")
    page.get_by_role("link", name=ref.session).click()
    expect(page.locator("#status")).to_have_text("asleep")
    expect(page.locator("#totals")).to_contain_text(re.compile(r"2 runs.* trimmed"))
    row(page, "on_desk").last.locator(".name").click()
    for heading in (
        "Told ",
        "Unscheduled later",
        "Asked box/k",
        "Answer from box/k",
        "before its deadline",
        "Slept for",
    ):
        expect(page.locator("#details")).to_contain_text(heading)
    clock.advance(3600).get(WAIT)
    expect(page.locator("#status")).to_have_text("completed")

    clerk = system.entity(shop, "clerk", "../雪:%")
    answer = clerk.ask("Pay.")
    page.goto(f"{url}/#{urlencode({'session': clerk.session})}")
    approve(page)
    assert answer.get(WAIT) == "Paid."


@tellask.tool(needs_approval=True)
def pay() -> str:
    """Pay."""
    return "paid"
