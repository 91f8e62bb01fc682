"""The figures at /metrics, after real runs."""

import asyncio
from pathlib import Path
from unittest.mock import patch

import pytest
from support import WAIT, Gate, HookedStore, completed, events, finish, holds, wait_for_event
from support.metrics import serving
from support.postgres import copy_format_1

import tellask
from tellask import LLM, Entity, Function, ModelError, ModelSpec, Price, Reply, Text, Topology, Usage
from tellask.actors.services.metrics import census, meter
from tellask.testing import VirtualClock

USAGE = Usage(100, 20, cached_tokens=60, reasoning_tokens=5, cache_write_tokens=10)
DAY = 86400


async def act(ctx, plan):
    for verb, value in plan:
        match verb:
            case "raise":
                raise ValueError(value)
            case "receive":
                await ctx.receive(timeout=value)
            case "sleep":
                await ctx.sleep(value)
            case "chat":
                await ctx.call("chat", value)
            case "tell":
                await ctx.tell("box", [], key=value)
            case "gate":
                await ctx.deps.wait()


class Model:
    """Does each of its steps in turn, and then always replies."""

    reuse_key = "model"

    def __init__(self, *steps, usage=USAGE):
        self.steps, self.usage = list(steps), usage

    async def respond(self, request, report):
        if self.steps:
            if isinstance(step := self.steps.pop(0), Exception):
                report(Usage(7, 0))
                raise step
            await step()
        return Reply((Text("hello"),), usage=self.usage)


def shop(name="shop", *, entities=True, **spec):
    agents = {"main": Function(run=act, calls=["chat"], tells=["box"] * entities), "chat": LLM()}
    if entities:
        agents |= {"box": Entity(agent="handle", any_key=True), "handle": Function(run=act)}
    return Topology(
        name=name, root="main", agents=agents, models={"default": ModelSpec(provider="openai", name="m", **spec)}
    )


SHOP, PLAIN = shop(price=Price(input=1000, cached_input=100, output=5000)), shop(entities=False)
CHAT = [["chat", "hi"]]


def served(topology=SHOP, model=None, **options):
    return serving(topology, models={"default": model or Model()}, **options)


def box(app, key="k", **options):
    return app.system.entity(SHOP, "box", key, **options)


def counters(scraped):
    return {key: value for key, value in scraped.items() if key[0].endswith(("_total", "_count"))}


def test_runs_are_counted_by_how_they_stop_and_each_event_has_one_acknowledgment():
    with served() as app:
        for session, plan in enumerate([[], [["tell", "k"]], [["raise", "no"]], *[[["receive", None]]] * 2]):
            finish(app.system, SHOP, plan, session=str(session))
        app.system.cancel("4").get(WAIT)
        with pytest.raises(tellask.CallError):
            box(app).ask([["raise", "no"]]).get(WAIT)
        app.system.idle().get(WAIT)
        figures = app.scrape()
        assert figures.by("runs_started_total", "entity", topology="shop") == {"": 5, "box": 2}
        assert figures.by("runs_finished_total", "status", entity="") == {"completed": 2, "failed": 1, "cancelled": 1}
        assert figures.by("runs_finished_total", "status", entity="box") == {"completed": 1, "failed": 1}
        assert figures.by("runs_finished_total", "topology") == {"shop": 6}
        assert figures.by("runs_suspended_total", "status") == {"waiting": 2}
        logged = sum(info.events for info in app.system.sessions().get(WAIT))
        assert figures("ack_latency_seconds_count") == figures("ack_latency_seconds_bucket", le="+Inf") == logged
        assert figures("ack_latency_seconds_sum") > 0


@pytest.mark.slow
def test_the_series_are_the_same_before_any_session_and_after_10_and_100():
    def run(numbers):
        runs = [
            app.system.start(
                SHOP, [["chat", f"{n}"], ["tell", f"key{n}"], *[["receive", None]] * (n % 2)], tenant=f"t{n}"
            )
            for n in numbers
        ]
        assert {each.result().get(WAIT).status for each in runs} == {"completed", "waiting"}
        app.system.idle().get(WAIT)
        return app.scrape()

    with served() as app:
        none, few, many = app.scrape(), run(range(10)), run(range(10, 100))
    assert none.keys() == few.keys() == many.keys()
    assert [each("runs_started_total") for each in (none, few, many)] == [0, 20, 200]


def test_topologies_and_models_that_the_app_does_not_serve_share_the_empty_label():
    with served() as app:
        for n in range(3):
            completed(finish(app.system, shop(f"made{n}", entities=False), CHAT))
            completed(finish(app.system, SHOP, CHAT, model=type(f"Made{n}", (Model,), {})()))
        figures = app.scrape()
    assert figures.by("runs_finished_total", "topology") == {"shop": 3, "": 3}
    assert figures.by("model_output_tokens_total", "model") == {"": 120}
    assert "made" not in repr(figures).lower()


def test_tokens_and_cost_are_those_of_the_log_with_what_failed_requests_spent():
    with served(model=Model(ModelError("slow down", throttled=True, retry_after=0))) as app:
        usage = finish(app.system, SHOP, CHAT * 2).usage
        figures = app.scrape()
    kinds = "input", "cached", "cache_write", "output", "reasoning"
    tokens = [figures(f"model_{kind}_tokens_total", topology="shop", model="Model") for kind in kinds]
    assert tokens == [207, 120, 20, 40, 10]
    assert figures("model_cost_total") == pytest.approx(usage.cost) == pytest.approx(0.299)
    assert figures.by("model_request_duration_seconds_count", "outcome") == {"replied": 2, "failed": 1}
    assert figures.by("model_throttled_total", "model") == {"Model": 1}
    assert figures.by("model_permit_wait_seconds_count", "model") == {"Model": 3}


@pytest.mark.parametrize(
    ("price", "reported", "cost"),
    [(None, 0, None), (Price(), 0, 0), (None, 0.5, 0.5)],
    ids=["none", "free", "reported"],
)
def test_a_model_with_no_price_has_no_cost(price, reported, cost):
    topology = shop(price=price)
    with served(topology, Model(usage=Usage(1, 1, reported))) as app:
        completed(finish(app.system, topology, CHAT))
        assert app.scrape()("model_cost_total") == cost


def test_a_request_lasts_from_its_call_to_its_end_and_those_behind_it_are_queued():
    gate, clock, topology = Gate(), VirtualClock(1000), shop(max_concurrency=1)
    with served(topology, Model(gate.wait, asyncio.Event().wait), system={"clock": clock}) as app:
        first = app.system.start(topology, CHAT)
        gate.reached()
        second = app.system.start(topology, CHAT, session="second")
        wait_for_event(app.system, "second", "prompted")
        while not (figures := app.scrape())("model_requests_queued"):
            pass  # Nothing is logged as a request joins the queue.
        assert (figures("model_requests_in_flight"), figures("model_requests_queued")) == (1, 1)
        clock._clock.step(1007)  # `advance` would wait for the request.
        gate.open()
        completed(first.result().get(WAIT))
        wait_for_event(app.system, "second", "model_called")
        second.cancel().get(WAIT)
        figures = app.scrape()
    assert figures.by("model_request_duration_seconds_count", "outcome") == {"replied": 1, "cancelled": 1}
    assert figures.by("model_request_duration_seconds_sum", "outcome") == {"replied": 7}
    assert [figures("model_request_duration_seconds_bucket", outcome="replied", le=le) for le in ("5.0", "10.0")] == [
        0,
        1,
    ]
    assert (figures("model_requests_in_flight"), figures("model_requests_queued")) == (0, 0)
    assert figures("model_permit_wait_seconds_sum") > 0


def test_what_is_replayed_forked_reused_or_answered_by_a_hook_is_not_counted_again(store):
    class Cache:
        def before_model(self, ctx, request):
            return Reply((Text("cached"),), usage=USAGE) if request.messages[-1].text == "known" else None

    plan = [*CHAT, ["receive", None], *CHAT]
    with served(store=store) as app:
        assert finish(app.system, SHOP, plan, session="s").status == "waiting"
    with served(store=store, system={"hooks": [Cache()]}) as app:
        run = app.system.attach(SHOP, "s")
        run.send("go").get(WAIT)
        completed(run.result().get(WAIT))
        replayed = app.scrape()
        assert (replayed("runs_started_total"), replayed("runs_finished_total", topology="shop")) == (0, 1)
        assert replayed("model_output_tokens_total", topology="shop") == 20

        app.system.fork("s").get(WAIT)
        assert counters(app.scrape()) == counters(replayed)

        # These two share a commit.
        app.system.fork("s", events(app.system, "s", "run_suspended")[0].seq, into="cut")
        app.system.cancel("cut").get(WAIT)
        assert app.scrape().by("runs_finished_total", "status", topology="shop") == {"completed": 1, "cancelled": 1}

        completed(finish(app.system, SHOP, [*CHAT, ["chat", "known"]], session="again", reuse="s"))
        assert [bool(event.reused) for event in events(app.system, "again", "model_replied")] == [True, False]
        figures = app.scrape()
        assert (figures("model_output_tokens_total"), figures("model_request_duration_seconds_count")) == (20, 1)


def test_a_failed_commit_counts_only_as_a_failure():
    def fail(batches):
        if holds(batches, "model_replied"):
            raise OSError("the disk is full")

    with served(PLAIN, store=HookedStore(before=fail), max_resuming=0) as app:
        assert finish(app.system, PLAIN, CHAT, session="s").status == "interrupted"
        figures = app.scrape()
        assert figures("ack_latency_seconds_count") == len(events(app.system, "s"))
    assert [figures(f"{name}_total") for name in ("commit_failures", "model_output_tokens", "runs_finished")] == [
        1,
        0,
        0,
    ]
    assert figures.by("store_runs", "status") == {"interrupted": 1}


def test_timers_are_late_by_the_time_for_which_no_process_ran(store):
    clock = VirtualClock(1000 * DAY)
    with served(store=store, system={"clock": clock}) as app:
        for plan in [["sleep", 100]], [["receive", 200]]:
            app.system.start(SHOP, plan).accepted().get(WAIT)
        paused = app.system.start(SHOP, [["sleep", 100]], session="paused")
        box(app).tell([]).get(WAIT)
        box(app).tell([], after=300).get(WAIT)
        box(app, "other").tell([], cron="0 1 * * *").get(WAIT)
        app.system.idle().get(WAIT)
        paused.pause().get(WAIT)
        assert app.scrape()("timer_lateness_seconds_count") == 0
    clock.advance(4000).get(WAIT)
    with served(store=store, system={"clock": clock}) as app:
        app.system.idle().get(WAIT)
        completed(app.system.resume(SHOP, "paused").result().get(WAIT))
        late = {"sleep": 3900, "timeout": 3800, "delayed": 3700, "cron": 400}
        assert app.scrape().by("timer_lateness_seconds_sum", "kind", topology="shop") == late
        clock.advance(DAY).get(WAIT)
        figures = app.scrape()
    assert figures.by("timer_lateness_seconds_sum", "kind") == late
    assert figures.by("timer_lateness_seconds_count", "kind") == {"sleep": 1, "timeout": 1, "delayed": 1, "cron": 2}


def test_a_timer_that_fires_in_a_live_run_counts():
    with served() as app:
        completed(finish(app.system, SHOP, [["sleep", 0.001]]))
        assert app.scrape().by("timer_lateness_seconds_count", "kind", topology="shop") == {"sleep": 1}


class Uncounting:
    """A user's store that has mailboxes, and cannot count."""

    def __init__(self):
        inner = tellask.open_store("memory")
        for name in dir(tellask.actors.ports.store.MailboxStore):
            if not name.startswith("_"):
                setattr(self, name, getattr(inner, name))


@pytest.mark.parametrize(
    "kind", ["memory", "uncounting", "sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]
)
def test_the_stores_unfinished_runs_and_messages_are_counted_in_pages(kind, request, tmp_path, monkeypatch):
    monkeypatch.setattr(census, "PAGE", 2)
    store = {"memory": "memory", "uncounting": Uncounting(), "sqlite": tmp_path / "s.db"}.get(kind)
    gate, other = Gate(), shop("not: served")
    with served(store=store or request.getfixturevalue("postgres").url(), system={"clock": VirtualClock()}) as app:
        for topology, plan in *[(SHOP, [["receive", None]])] * 3, (other, [["receive", None]]), (SHOP, []):
            finish(app.system, topology, plan)
        sleepers = [app.system.start(SHOP, [["sleep", DAY]]) for _ in range(3)]
        for key, tenant in ("a", None), ("a", None), ("a", None), ("a", "x:y"), ("@entity:shop:b:c", None):
            box(app, key, tenant=tenant).tell([], after=DAY).get(WAIT)
        box(app, "failing").tell([["raise", "no"]]).get(WAIT)
        box(app, "idle").ask([]).get(WAIT)
        app.system.entity(other, "box", "a").tell([], after=DAY).get(WAIT)
        app.system.idle().get(WAIT)
        sleepers[0].pause().get(WAIT)
        app.system.start(SHOP, [["gate", None]], deps=gate)
        gate.reached()
        figures = app.scrape()
    assert figures.by("store_runs", "status") == {"running": 1, "waiting": 3, "asleep": 2, "paused": 1}
    depths = [
        figures(f"store_mailbox_{name}messages", topology="shop", entity="box") for name in ("", "max_", "failed_")
    ]
    assert depths == [5, 3, 1]
    assert (figures("store_mailbox_messages"), figures("store_up")) == (5, 1)


def test_a_store_with_only_the_first_releases_methods_gives_all_but_mailboxes():
    with served(PLAIN, store=HookedStore()) as app:
        assert finish(app.system, PLAIN, [*CHAT, ["receive", None]]).status == "waiting"
        figures = app.scrape()
    assert (figures.by("store_runs", "status"), figures("model_output_tokens_total")) == ({"waiting": 1}, 20)
    assert (figures("store_up"), figures("store_mailbox_messages")) == (1, None)


def test_a_store_of_format_1_is_counted_as_it_is(shared):
    copy_format_1(Path(__file__).parents[2] / "contract" / "golden" / "format1.db", shared)
    with tellask.System(shared) as system:
        waiting = system.sessions("waiting").get(WAIT)
    with served(shop(waiting[0].topology, entities=False), store=shared, max_resuming=0) as app:
        assert app.scrape()("store_runs", status="waiting") == len(waiting)
        assert app.system.sessions("waiting").get(WAIT) == waiting


def test_a_count_that_was_slow_is_kept_while_the_other_figures_go_on():
    with served() as app, patch.multiple(meter, QUICK_SECONDS=-1, REST_FACTOR=1e12):
        first = app.scrape()
        finish(app.system, SHOP, [["receive", None]])
        second = app.scrape()
    assert (second("store_runs"), second("runs_suspended_total"), second("store_up")) == (0, 1, 1)
    assert second("store_counted_timestamp_seconds") == first("store_counted_timestamp_seconds")


@pytest.mark.parametrize("method", ["info", "sessions"])
def test_while_the_store_fails_a_scrape_says_so_and_has_the_rest(method):
    def fail(*arguments):
        raise OSError("it is down")

    store = HookedStore()
    with served(PLAIN, store=store) as app:
        completed(finish(app.system, PLAIN, []))
        setattr(store, method, fail)
        down = app.scrape()
        setattr(store, method, getattr(store.inner, method))
        up = app.scrape()
    assert [(each("store_up"), each("store_runs"), each("runs_started_total")) for each in (down, up)] == [
        (0, None, 1),
        (1, 0, 1),
    ]


def test_a_scrape_does_not_wait_for_a_store_that_hangs():
    gate = Gate()
    with served(PLAIN, store=HookedStore(before=lambda batches: gate.block())) as app:
        app.system.start(PLAIN, [])
        gate.reached()
        with patch.object(meter, "WAIT_SECONDS", 0.01):
            figures = app.scrape()
        gate.open()
    assert (figures("store_up"), figures("runs_started_total")) == (0, 0)


def test_live_runs_and_the_servers_own_refusals():
    gate = Gate()
    with served(max_live_runs=1, deps=lambda tenant, session: gate) as app:
        assert [app.post("/runs", json={"input": [["gate", None]]}).status_code for _ in range(3)] == [200, 429, 429]
        figures = app.scrape()
    assert [figures(name) for name in ("live_runs", "max_live_runs", "http_throttled_total")] == [1, 1, 2]
