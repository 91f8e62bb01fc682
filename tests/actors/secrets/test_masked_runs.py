"""A secret that comes in by any way is nowhere in what a system keeps or shows."""

import logging
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import WAIT, Gate, completed, events, finish, survivor, topology
from support.entities import Handler, collect, entities, seen
from support.leaky import KINDS, MASK, MATCH, PATTERN, STRING, Leaker, leaky, see_through, shows, sqlite_bytes

import tellask
from tellask import LLM, Map, Refused, System, tool
from tellask.actors.log.events import encode_event
from tellask.testing import Departure, ScriptedModel, VirtualClock, call, check_log, replay, simulate

both_kinds = pytest.mark.parametrize(("secret", "secrets"), KINDS.values(), ids=KINDS)


def start(system, agents, secret, **options):
    if agents.entities:
        system.host(agents, deps=secret).get(WAIT)
    return system.start(agents, {secret: secret}, session="s", state={"given": secret}, deps=secret, **options)


def stored_bytes(where, request):
    if not where.startswith("postgres"):
        return sqlite_bytes(where)
    server, (schema,) = request.getfixturevalue("postgres"), parse_qs(urlsplit(where).query)["schema"]
    tables = server.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", schema)
    cells = [cell for (name,) in tables for row in server.sql(f'SELECT * FROM {schema}."{name}"') for cell in row]
    return [b"".join(cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells)]


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda: [span.to_json() for span in exporter.get_finished_spans()]


@pytest.mark.parametrize("kind", [*KINDS, "unmasked"])
def test_a_secret_is_nowhere_in_the_store_the_spans_or_the_streams(kind, shared, spans, request):
    secret, secrets = KINDS.get(kind, (MATCH, []))
    model, agents = Leaker(secret), leaky()
    if not secrets:
        agents = agents.replace(agents={**agents.agents, "batch": Map(agent="measure", over="[]")})
    with System(shared, {"default": model}, secrets=secrets, trace_content=True) as system:
        run = start(system, agents, secret)
        with system.subscribe("s", tokens=True, reasoning=True) as subscription:
            result = see_through(run, secret)
            system.entity(agents, "vault", "b").tell(secret, after=3600).get(WAIT)
            last = system.publish("s", secret).get(WAIT).seq
            streamed = []
            while not streamed or streamed[-1].seq < last:
                streamed.append(next(subscription))
        stored, log = stored_bytes(shared, request), events(system, "s")
    text, reasoning = ("".join(e.text for e in streamed if e.kind == kind) for kind in ("token", "reasoning_token"))
    places = [b"".join(stored), stored[-1], spans(), streamed, text, reasoning, result, model.requests]
    assert list(map(shows, places)) == [not secrets] * len(places)
    assert completed(result)[0] == text == result.state["said"]
    assert check_log(log, secrets=secrets) == []
    if secrets:
        assert text.startswith(f"It is {MASK} and")
        assert reasoning == f"I could say {MASK} now."
        assert [event.masked for event in log] == [MASK.encode() in encode_event(event) for event in log]
        assert not [
            part for e in log if e.kind == "model_replied" for part in e.content if type(part) is tellask.Opaque
        ]
    else:
        assert not any(event.masked for event in log)
        assert {violation.rule for violation in check_log(log, secrets=[PATTERN])} == {"it holds a secret"}


@pytest.mark.slow
@both_kinds
def test_killed_after_each_append_a_masked_run_ends_as_an_unbroken_one_does(secret, secrets):
    store, agents, models = tellask.open_store("memory"), leaky(with_entity=False), {"default": Leaker(secret)}
    with System(store, models, secrets=secrets) as system:
        expected = see_through(start(system, agents, secret), secret)
        whole = events(system, "s")
    lines = store.read("s", 0, len(whole))
    for count in range(1, len(lines)):
        open_calls = {e.id for e in whole[:count] if e.kind == "tool_called"}
        if open_calls - {e.id for e in whole[:count] if e.kind == "tool_returned"}:
            continue  # The call's outcome would be unknown.
        with System(survivor(lines[:count]), models, secrets=secrets) as system:
            result = see_through(system.resume(agents, "s", deps=secret), secret)
            log = events(system, "s")
        assert (completed(result), result.state) == (completed(expected), expected.state), count
        assert sum(event.kind in ("state_set", "prompted") for event in log) == 3, count
        assert check_log(log, secrets=secrets) == [], count


@pytest.mark.slow
@both_kinds
def test_replay_and_the_simulator_agree_with_a_masked_run(secret, secrets):
    agents = leaky()
    with System("memory", {"default": Leaker(secret)}, secrets=secrets) as system:
        run = start(system, agents, secret)
        assert run.result().get(WAIT).status == "waiting"
        assert replay(agents, unfinished=system, deps=secret).runs == 1
        completed(see_through(run, secret))
        assert replay(agents, recorded=(system, "s"), deps=secret).runs == 1
        assert simulate(agents, recorded=(system, "s"), deps=secret, seeds=12).compared
        log = events(system, "s")
        assert events(system, system.fork("s").get(WAIT)) == log
    assert replay(agents, log, session="s", deps=secret, secrets=secrets).runs == 1
    with pytest.raises(Departure, match="the replay needs its secrets"):
        replay(agents, log, session="s", deps=secret)


def test_the_simulator_masks_its_own_real_run_and_refuses_one_that_was_not():
    agents = topology(main=lambda ctx, input: input)
    assert simulate(agents, STRING, secrets=[STRING], seeds=1).result.output == MASK
    with System("memory") as system:
        finish(system, agents, STRING, session="s")
        with pytest.raises(Refused, match="event 1 was logged with one of the secrets"):
            simulate(agents, recorded=(system, "s"), secrets=[STRING])


def test_a_pattern_that_matches_every_name_leaves_the_structure_of_the_log_whole():
    """Only the run's own input and output are text, and they are all mask."""
    picture = tellask.Image.from_bytes(b"\x89PNG" + bytes(range(200)))
    anything = re.compile(r"[A-Za-z0-9]+")

    async def main(ctx, input):
        await ctx.tell("main", 7)
        return [(await ctx.receive()).data, await ctx.step(float, 2), await ctx.call("each", [[picture]]), True]

    @tool(needs_approval=True)
    def look() -> list:
        """Look."""
        return [picture]

    agents = topology(
        main=tellask.Function(run=main, calls=["each"], tells=["main"]), each=Map(agent="see"), see=LLM(tools=[look])
    )
    model = ScriptedModel({"see": [call("look"), "done"]})
    with System("memory", {"default": model}, secrets=[anything]) as system:
        run = system.start(agents)
        assert completed(see_through(run, "me")) == [7, 2.0, [MASK], True]
        assert check_log(events(system, run.session), secrets=[anything]) == []
    prompt, _, results = model.requests[-1].messages
    assert prompt.content[-1] == results.content[0].content[0] == picture


@pytest.mark.parametrize(("before", "after"), [([], [STRING]), ([STRING], [])], ids=["added", "removed"])
def test_a_run_goes_on_when_its_secrets_have_changed(store, before, after):
    async def main(ctx, input):
        await ctx.set("key", await ctx.step(lambda: STRING))
        await ctx.receive()
        return [ctx.state["key"], await ctx.step(lambda: STRING)]

    with System(store, secrets=before) as system:
        waiting = finish(system, topology(main=main), session="s")
    with System(store, secrets=after) as system:
        result = see_through(system.resume(topology(main=main), "s"), "go")
        assert completed(result) == [MASK, MASK if after else STRING]
        assert not (after and shows(events(system, "s")[waiting.seq :]))


class Payments:
    def __init__(self, note, default="none"):
        self.made = made = []

        @tool(needs_approval=True)
        def pay(note: str, account: str = default) -> None:
            """Pay."""
            made.append((note, account))

        self.topology = topology(main=LLM(tools=[pay]))
        self.models = {"default": ScriptedModel({"main": [call("pay", note=note), lambda r: r.messages[-1].text]})}


def test_an_approved_call_runs_with_the_masks_that_were_shown_and_an_edit_may_hold_no_secret():
    world = Payments(STRING)
    with System("memory", world.models, secrets=[STRING]) as system:
        run = system.start(world.topology)
        (wait,) = run.result().get(WAIT).waits
        with pytest.raises(Refused, match="edited arguments hold a secret"):
            run.approve(wait.id, args={"note": STRING})
        completed(see_through(run, "me"))
    assert world.made == [(wait.args["note"], "none")] == [(MASK, "none")]


def test_a_call_whose_default_is_a_secret_is_not_put_up_for_approval():
    world = Payments("rent", default=STRING)
    with System("memory", world.models, secrets=[STRING]) as system:
        assert "cannot be shown for approval" in completed(finish(system, world.topology, session="s"))
        assert not world.made
        assert not shows(events(system, "s"))


def test_a_call_that_was_shown_before_its_value_became_a_secret_neither_runs_nor_is_forked(store):
    world = Payments(STRING)
    with System(store, world.models) as system:
        assert finish(system, world.topology, STRING, session="s").status == "waiting"
    with System(store, world.models, secrets=[STRING]) as system:
        with pytest.raises(Refused, match="an approval that holds a secret"):
            system.fork("s").get(WAIT)
        before = events(system, "s", "approval_requested")[0].seq - 1
        fork = system.fork("s", before).get(WAIT)
        assert "has become a secret" in completed(see_through(system.resume(world.topology, "s"), "me"))
        assert not world.made
        completed(see_through(system.resume(world.topology, fork), "me"))
        assert world.made == [(MASK, "none")]
        assert not shows(events(system, fork))


def test_a_reused_answer_is_masked(store):
    agents, models = topology(main=LLM()), {"default": ScriptedModel({"main": f"it is {STRING}"})}
    with System(store, models) as system:
        finish(system, agents, session="old")
    with System(store, models, secrets=[STRING]) as system:
        run = system.start(agents, reuse="old")
        streamed = list(run.events(tokens=True))
    assert [event.reused > 0 for event in streamed if event.kind == "model_replied"] == [True]
    assert not shows(streamed)


def test_a_history_an_instruction_and_a_clients_tool_are_masked():
    model = ScriptedModel({"main": ["", call("locate"), "done"]})
    history = [{"role": "user", "content": STRING}, {"role": "assistant", "content": STRING}]
    with System("memory", {"default": model}, secrets=[STRING]) as system:
        tools = [{"name": "locate", "description": STRING}]
        run = system.start(topology(main=LLM()), history=history, instruction=STRING, tools=tools)
        (wait,) = run.result().get(WAIT).waits
        assert run.answer(wait.id, {"at": STRING}).get(WAIT) == run.answer(wait.id, {"at": STRING}).get(WAIT)
        completed(run.result().get(WAIT))
        assert not shows([events(system, run.session), model.requests])
    assert model.requests[-1].messages[-1].text == f'{{"at":"{MASK}"}}'


def test_what_hooks_add_and_what_a_summary_says_is_masked(spans):
    class Adds:
        def before_model(self, site, request):
            return request.replace(instruction=STRING)

        def after_model(self, site, request, reply):
            assert not shows(reply)
            return reply.map_text(lambda text: f"{text} {STRING}")

        def before_tool(self, site, tool, args):
            return {"text": STRING}

        def after_tool(self, site, tool, args, result):
            return f"{result.text} {STRING}"

    def size(text: str) -> int:
        """Measure."""
        return len(text)

    model = ScriptedModel(lambda r: call("size") if r.tools and r.messages[-1].role == "user" else f"so {STRING} " * 9)
    agents = topology(main=LLM(tools=[size], memory=tellask.Memory(summarize_after_tokens=40)))
    with System("memory", {"default": model}, hooks=[Adds()], secrets=[STRING], trace_content=True) as system:
        for _ in range(2):
            completed(finish(system, agents, "go", session="s"))
        assert events(system, "s", "summarized")
        assert events(system, "s", "tool_returned")[0].content[0].text == f"{len(MASK)} {MASK}"
        assert not shows([events(system, "s"), spans()])


def test_a_command_that_is_relayed_to_another_system_is_masked_in_its_mail(tmp_path):
    gate, path = Gate(), tmp_path / "store.db"

    async def main(ctx, input):
        await gate.wait()
        return (await ctx.receive()).data

    agents = topology(main=main)
    with System(path) as owner, System(path, secrets=[STRING]) as other:
        run = owner.start(agents, session="s")
        gate.reached()
        other.attach(agents, "s").send(STRING).get(WAIT)
        gate.open()
        assert completed(run.result().get(WAIT)) == MASK
        assert not any(map(shows, sqlite_bytes(path)))


def test_the_message_of_a_schedule_is_masked():
    schedule = tellask.Schedule(entity="box", key="a", message={"key": STRING}, cron="* * * * *")
    agents, clock = entities(box=Handler(collect), schedules={"tick": schedule}), VirtualClock()
    with System("memory", secrets=[STRING], clock=clock) as system:
        system.host(agents).get(WAIT)
        box = system.entity(agents, "box", "a")
        assert [message.data for message in box.pending().get(WAIT)] == [{"key": MASK}]
        clock.advance(60).get(WAIT)
        assert seen(system, box) == [{"key": MASK}]


SHOP = entities("main", main=lambda ctx, input: None, box=Handler(collect))
CHAT, MODELS = topology(main=LLM()), {"default": ScriptedModel({})}
NAMED = {
    "a session id": lambda system, name: system.start(SHOP, session=name),
    "a session id, of a fork": lambda system, name: system.fork("s", into=name),
    "a session id, to publish": lambda system, name: system.publish(name, 1),
    "a request id": lambda system, name: system.start(SHOP, request_id=name),
    "a request id, of a message": lambda system, name: system.start(SHOP).send(1, request_id=name),
    "a request id, of a tell": lambda system, name: system.entity(SHOP, "box", 1).tell(request_id=name),
    "a tool's name": lambda system, name: system.start(CHAT, models=MODELS, tools=[{"name": name.split()[1]}]),
    "a tenant": lambda system, name: system.start(SHOP, tenant=name),
    "a state key": lambda system, name: system.start(SHOP, state={name: 1}),
    "an entity's key": lambda system, name: system.entity(SHOP, "box", name),
    "a message's name": lambda system, name: system.entity(SHOP, "box", 1).tell(name=name, after=9),
}


@pytest.mark.parametrize("what", NAMED)
def test_a_name_that_addresses_something_may_hold_no_secret(what):
    with System("memory", secrets=[PATTERN]) as system, pytest.raises(Refused) as refusal:
        NAMED[what](system, f"user {MATCH}")
    assert str(refusal.value).startswith(f"{what.partition(',')[0]} must not hold a secret")
    assert not shows(refusal.value)


@pytest.mark.parametrize(
    "effect",
    [lambda ctx, key: ctx.set(key, 1), lambda ctx, key: ctx.tell("box", 1, key=key), lambda ctx, key: ctx.patched(key)],
)
@pytest.mark.parametrize("is_masked_already", [False, True])
def test_a_function_cannot_address_anything_by_a_secret_or_by_its_mask(effect, is_masked_already):
    """Otherwise all the users whose keys match a pattern would share one entity."""
    main = tellask.Function(run=lambda ctx, input: effect(ctx, input if is_masked_already else MATCH), tells=["box"])
    with System("memory", secrets=[PATTERN]) as system:
        error = finish(system, entities("main", main=main, box=Handler(collect)), MATCH).error
    assert error.type == "ContextError"
    assert "must not hold a secret" in error.message


@pytest.mark.parametrize("end", ["source", "sink"])
def test_a_cursor_that_holds_a_secret_fails_its_map(end):
    def source(ctx, input):
        yield tellask.Item(ctx.cursor, cursor=STRING if end == "source" else 1)

    agents = topology(main=Map(agent="one", source=source, sink=lambda ctx, result: STRING), one=lambda ctx, input: 1)
    with System("memory", secrets=[STRING]) as system:
        assert re.match(
            f"its `{end}` .* a cursor that holds a secret", finish(system, agents, session="s").error.message
        )
        assert not shows(events(system, "s"))


def test_a_failed_item_of_a_list_is_retried_with_its_masked_history():
    tries = []

    async def one(ctx, item):
        tries.append([item, await ctx.step(lambda: STRING)])
        assert len(tries) > 1

    agents = topology(main=Map(agent="one", over=lambda: [STRING], sink=lambda ctx, r: None, join="settled"), one=one)
    with System("memory", secrets=[STRING, re.compile("step_|main")]) as system:
        assert completed(finish(system, agents, session="s"))["failed"] == 1
        assert completed(system.resume(agents, "s", retry_failed=True).result().get(WAIT))["failed"] == 0
        assert not shows(events(system, "s"))
    assert tries == [[MASK, MASK]] * 2


def test_an_error_is_masked_before_it_is_cut_short_and_before_the_environments_keys_are(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", STRING)

    def main(ctx, input):
        raise ValueError(f"{'.' * 9990}{MATCH} {STRING}{'.' * 30_000}{STRING}")

    with System("memory", secrets=[PATTERN, STRING]) as system:
        assert finish(system, topology(main=main), session="s").error.message.endswith(MASK)
        assert events(system, "s")[-1].masked
        assert not shows(events(system, "s"))


@pytest.mark.logs_errors
def test_the_python_log_is_masked_while_the_system_is_open(caplog):
    gate = Gate()

    def callback(event):
        if event.seq == 1:
            raise ValueError(STRING)
        gate.open()

    with System("memory", secrets=[STRING]) as system:
        system.subscribe("s", callback=callback)
        system.publish("s", 1), system.publish("s", 2)
        gate.block()
        logging.getLogger("tellask").warning("about %r", STRING)
    assert f"ValueError: {MASK}" in caplog.text
    assert not shows([caplog.text, [vars(record) for record in caplog.records]])


@pytest.mark.parametrize(
    ("secrets", "cause"),
    [
        (STRING, "must be a list"),
        ([STRING, "Zq7vXk "], "secret 2 of 2 has fewer than 8 characters"),
        ([None], "is a NoneType"),
        ([STRING.encode()], "is a bytes"),
        ([f"{STRING}{MASK}"], "holds a mask"),
        ([f"{STRING}\udcff"], "not valid Unicode"),
        ([re.compile("(Zq7vXk)*")], "matches the empty string"),
        ([re.compile(b"Zq7vXk")], "a pattern for bytes"),
    ],
    ids=range(8),
)
def test_a_secret_that_cannot_be_masked_is_refused_and_not_quoted(secrets, cause):
    with pytest.raises(Refused, match=cause) as refusal:
        System("memory", secrets=secrets)
    assert not shows(refusal.value)
