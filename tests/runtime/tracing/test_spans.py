import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import Span, SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode
from support import WAIT, Gate, HookedStore, completed, finish, forever, holds, topology
from support.entities import Handler, collect, entities

import tellask
from tellask import LLM, Function, Map, Parallel, Sequence
from tellask.testing import ScriptedModel, VirtualClock, call

VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Host(SpanProcessor):
    """A host with a provider, which also knows the spans that began and never ended."""

    def __init__(self):
        self.exporter, self.provider, self.started = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False), 0
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.provider.add_span_processor(self)
        self.span = self.provider.get_tracer("host").start_as_current_span
        self._lock = threading.Lock()

    def on_start(self, span, parent_context=None):
        with self._lock:
            self.started += 1

    def spans(self, prefix=""):
        spans = self.exporter.get_finished_spans()
        assert len(spans) == self.started
        return [span for span in spans if span.name.startswith(prefix)]

    def lineages(self):
        by_id = {span.context.span_id: span for span in self.spans()}

        def lineage(span):
            return [*lineage(by_id[span.parent.span_id]), span] if span.parent else [span]

        return [lineage(span) for span in by_id.values()]

    def paths(self):
        return sorted(" > ".join(span.name.split()[-1] for span in lineage) for lineage in self.lineages())

    def ends(self, prefix=""):
        spans = self.spans(prefix)
        assert all((span.status.status_code is StatusCode.ERROR) == ("error.type" in span.attributes) for span in spans)
        return [(s.name.split()[-1], s.attributes["tellask.status"], s.attributes.get("error.type")) for s in spans]

    def text(self):
        return "".join(span.to_json() for span in self.spans())


@pytest.fixture
def host(monkeypatch):
    host = Host()
    # `set_tracer_provider` works once in a process, and cannot be undone.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", host.provider)
    monkeypatch.delenv(VARIABLE, raising=False)
    return host


def echo(text: str) -> str:
    """Say it again."""
    return f"{text} RESULT"


def chat(tool=echo, **options):
    model = ScriptedModel({"main": [call(tool.__name__, text="ARGUMENT"), "REPLY"]})
    return topology(main=LLM(instruction="INSTRUCTION", tools=[tool], **options)), model


def converse(system, tool=echo, **options):
    agents, model = chat(tool, **options)
    return finish(system, agents, "PROMPT", model=model, session="s")


def test_spans_follow_the_conventions_under_the_hosts_span_though_the_provider_came_after_the_system(system, host):
    with host.span("request"):
        result = converse(system, params={"temperature": 1, "max_tokens": 9})
    assert [(span.name, span.kind) for span in host.spans()[:-1]] == [
        ("chat ScriptedModel", SpanKind.CLIENT),
        ("execute_tool echo", SpanKind.INTERNAL),
        ("chat ScriptedModel", SpanKind.CLIENT),
        ("invoke_agent main", SpanKind.INTERNAL),
        ("invoke_workflow topology", SpanKind.INTERNAL),
    ]
    assert "request > topology > main > echo" in host.paths()
    first, tool, second, *_ = ours = [span.attributes for span in host.spans()[:-1]]
    assert {(a["gen_ai.conversation.id"], a["tellask.run"], a["tellask.status"]) for a in ours} == {
        ("s", result.run, "completed")
    }
    assert [a["gen_ai.response.finish_reasons"] for a in (first, second)] == [("tool_call",), ("stop",)]
    assert sum(a.get("gen_ai.usage.input_tokens", 0) for a in ours) == result.usage.input_tokens
    assert sum(a.get("gen_ai.usage.output_tokens", 0) for a in ours) == result.usage.output_tokens
    assert (first["gen_ai.request.temperature"], first["gen_ai.request.max_tokens"]) == (1, 9)
    assert tool["gen_ai.tool.call.id"]


def test_each_gen_ai_attribute_is_one_of_the_conventions(host):
    with tellask.System("memory", trace_content=True) as system:
        converse(system, description="Echoes.", params={"top_p": 1, "top_k": 2, "seed": 3, "presence_penalty": 0})
    used = {key for span in host.spans() for key in span.attributes if key.startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


def test_spans_never_cross_branches_and_users_own_spans_are_children(system, host):
    gate, width = Gate(), 30

    def mark(name, branch):
        with host.span(name, attributes={"tellask.branch": branch}):
            return name

    def plain_tool(ctx) -> str:
        """Runs on a thread."""
        return mark("own", ctx.branch)

    async def async_tool(ctx) -> str:
        """Runs on the loop."""
        await gate.wait()
        return mark("own", ctx.branch)

    def respond(request):
        mark("own", request.branch)
        return "done" if len(request.messages) > 1 else [call("plain_tool"), call("async_tool")]

    def item(ctx, input):
        ctx.step(mark, "step", ctx.branch).get()
        with host.span("around", attributes={"tellask.branch": ctx.branch}):
            return ctx.call("ask", input).get()

    agents = topology(
        main=Map(agent="item"), item=Function(run=item, calls=["ask"]), ask=LLM(tools=[plain_tool, async_tool])
    )
    run = system.start(agents, list(range(width)), models={"default": ScriptedModel(respond)})
    gate.reached(width)
    gate.open()
    completed(run.result().get(WAIT))
    ask = "topology > main > item > around > ask"
    leaves = [f"{ask} > {name} > own" for name in ("plain_tool", "async_tool", "ScriptedModel", "ScriptedModel")]
    assert [path for path in host.paths() if path.endswith(("own", "step"))] == sorted(
        [*leaves, "topology > main > item > step"] * width
    )
    for *ancestors, span in host.lineages():
        for ancestor in ancestors[1:]:
            assert f"{span.attributes['tellask.branch']}/".startswith(f"{ancestor.attributes['tellask.branch']}/")


def test_each_attempt_and_each_try_has_a_span(system, host):
    faults = [ValueError("no"), tellask.ModelError("busy", throttled=True, retry_after=0.001)]
    model = ScriptedModel(lambda request: faults.pop() if faults else "fine")
    completed(finish(system, topology(main=LLM(retry=tellask.Retry(attempts=2, backoff=0))), model=model))
    assert host.ends() == [
        ("ScriptedModel", "failed", "ModelError"),
        ("ScriptedModel", "failed", "ValueError"),
        ("main", "failed", "ValueError"),
        ("ScriptedModel", "completed", None),
        ("main", "completed", None),
        ("topology", "completed", None),
    ]
    assert [span.attributes["tellask.attempt"] for span in host.spans()[:-1]] == [1, 2, 1, 1, 2]


def test_a_run_that_wakes_has_a_new_span_and_none_for_what_is_replayed(system, host):
    @tellask.tool(needs_approval=True)
    def pay() -> str:
        """Pay."""
        return "paid"

    agents = topology(
        main=Sequence(steps=["before", "ask"]),
        before=Sequence(steps=["f"]),
        f=lambda ctx, _: 1,
        ask=LLM(tools=[echo, pay]),
    )
    model = ScriptedModel({"ask": [call("echo", text=""), call("pay"), "done"]})
    waiting = finish(system, agents, model=model, session="s")
    assert sorted(host.ends()[-3:]) == [
        ("ask", "stopped", None),
        ("main", "stopped", None),
        ("topology", "waiting", None),
    ]
    host.exporter.clear()
    host.started = 0
    with host.span("approval"):
        run = system.attach(agents, "s", models={"default": model})
    run.approve(waiting.waiting[0].id)
    completed(run.result().get(WAIT))
    ask = "approval > topology > main > ask"
    assert host.paths()[3:] == [ask, f"{ask} > ScriptedModel", f"{ask} > pay"]


@pytest.mark.parametrize("status", ["cancelled", "interrupted"])
def test_every_span_ends_without_an_error_when_a_run_is_stopped(system, host, status):
    gate = Gate()

    def stuck() -> None:
        """Holds a thread."""
        gate.block()

    agents = topology(main=Parallel(branches=["a", "b", "c"]), a=LLM(), b=LLM(tools=[stuck]), c=gate.wait)
    run = system.start(agents, models={"default": ScriptedModel({"a": gate.wait, "b": call("stuck")})})
    gate.reached(3)
    run.cancel() if status == "cancelled" else system.close()
    assert run.result().get(WAIT).status == status
    gate.open()
    stopped = [(name, "stopped", None) for name in ("ScriptedModel", "stuck", "a", "b", "c", "main")]
    assert sorted(host.ends()) == sorted([*stopped, ("ScriptedModel", "completed", None), ("topology", status, None)])


def test_a_spent_budget_pauses_without_an_error(system, host):
    agents = topology(main=LLM(tools=[echo]), limits=tellask.Limits(max_tokens=1))
    assert finish(system, agents, model=chat()[1]).status == "paused"
    assert host.ends("invoke") == [("main", "stopped", None), ("topology", "paused", None)]
    assert host.spans()[-1].attributes["tellask.reason"] == "LimitReached"


def test_a_timeout_is_the_error_of_the_agent_or_tool_that_had_it(system, host):
    @tellask.tool(timeout=0.001)
    async def slow(text: str) -> None:
        """Never ends."""
        await forever()

    completed(converse(system, slow))
    assert host.ends("execute") == [("slow", "failed", "TimeoutError")]
    finish(system, topology(main=Function(run=forever, timeout=0.001)))
    assert host.ends()[-2:] == [("main", "failed", "TimeoutError"), ("topology", "failed", "TimeoutError")]


def test_the_span_of_an_abandoned_coroutine_ends_with_its_run(system, host, monkeypatch):
    monkeypatch.setattr("tellask.actors.agents.branch.UNWIND_SECONDS", 0.001)
    gate, left = Gate(), tellask.Future()

    async def deaf(ctx, input):
        try:
            await gate.wait()
        except asyncio.CancelledError:
            await gate.wait()
            left.resolve()

    run = system.start(topology(main=deaf))
    gate.reached()
    run.cancel()
    run.result().get(WAIT)
    assert host.ends() == [("main", "stopped", None), ("topology", "cancelled", None)]
    gate.open()
    left.get(WAIT)


@pytest.mark.logs_errors
def test_a_run_whose_end_is_not_committed_is_not_traced_as_completed(host):
    def refuse(batches):
        if holds(batches, "run_finished"):
            raise OSError("the disk is full")

    with tellask.System(HookedStore(before=refuse)) as system:
        result = finish(system, topology(main=lambda ctx, _: 1))
    assert host.ends()[-1] == ("topology", "interrupted", result.error.type)


@pytest.mark.parametrize(
    ("option", "variable", "recorded"),
    [
        (None, "", False),
        (True, "", True),
        (None, "true", True),
        (None, "SPAN_ONLY", True),
        (None, "EVENT_ONLY", False),
        (False, "true", False),
    ],
)
def test_content_is_recorded_only_on_request(host, monkeypatch, option, variable, recorded):
    def fails(ctx, input):
        raise ValueError("MESSAGE")

    monkeypatch.setenv(VARIABLE, variable)
    with tellask.System("memory", trace_content=option) as system:
        converse(system)
        finish(system, topology(main=fails))
    words = ("INSTRUCTION", "PROMPT", "ARGUMENT", "RESULT", "REPLY", "MESSAGE")
    assert {word in host.text() for word in words} == {recorded}


def test_content_is_what_the_hooks_left(host):
    class Redact:
        def before_model(self, site, request):
            return request.map_text(lambda text: text.replace("PROMPT", "asked"))

        def after_model(self, site, request, reply):
            return reply.map_text(lambda text: text.replace("REPLY", "said").replace("ARGUMENT", "given"))

        def before_tool(self, site, tool, args):
            return {"text": "checked"}

        def after_tool(self, site, tool, args, result):
            return "withheld"

    def leaks(text: str) -> None:
        """Fails."""
        raise ValueError("RESULT")

    with tellask.System("memory", hooks=[Redact()], trace_content=True) as system:
        completed(converse(system, leaks))
    assert [word for word in ("PROMPT", "ARGUMENT", "RESULT", "REPLY") if word in host.text()] == []
    _, tool, last, *_ = (span.attributes for span in host.spans())
    id = tool["gen_ai.tool.call.id"]
    assert (tool["gen_ai.tool.call.arguments"], tool["error.type"]) == ('{"text":"checked"}', "tool_error")
    assert [message["parts"] for message in json.loads(last["gen_ai.input.messages"])] == [
        [{"type": "text", "content": "asked"}],
        [{"type": "tool_call", "id": id, "name": "leaks", "arguments": {"text": "given"}}],
        [{"type": "tool_call_response", "id": id, "response": "withheld"}],
    ]
    assert json.loads(last["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "said"}], "finish_reason": "stop"}
    ]


@pytest.mark.parametrize("method", ["get_tracer", "start_span", "end"])
def test_a_tracer_that_raises_fails_no_run_and_is_reported_once(system, host, caplog, monkeypatch, method):
    def broken(*args, **kwargs):
        raise RuntimeError("broken")

    monkeypatch.setattr({"get_tracer": TracerProvider, "start_span": Tracer, "end": Span}[method], method, broken)
    assert completed(converse(system)) == "REPLY"
    assert [record.levelname for record in caplog.records if record.name == "tellask"] == ["WARNING"]


def test_a_wrong_trace_content_is_refused():
    with pytest.raises(tellask.Refused, match="trace_content"):
        tellask.System("memory", trace_content="false")


def python(*arguments, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done


def test_without_a_provider_nothing_is_imported(tmp_path):
    program = """
import sys, tellask
with tellask.System("memory") as system:
    agents = tellask.Topology(agents={"main": tellask.Function(run=lambda ctx, _: 1)})
    print(system.start(agents).result().get(30).status, "opentelemetry" in sys.modules)
    import opentelemetry.trace
    print(system.start(agents).result().get(30).status, "tellask.runtime.tracing.spans" in sys.modules)
"""
    assert python("-c", program, cwd=tmp_path).stdout == "completed False\ncompleted False\n"


def test_a_module_of_the_topology_gives_the_command_line_a_provider(tmp_path):
    (tmp_path / "hello.yaml").write_text("name: hello\nagents:\n  main: {kind: function, run: 'steps:greet'}\n")
    (tmp_path / "steps.py").write_text("""
import sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter(out=sys.stderr)))
trace.set_tracer_provider(provider)

def greet(ctx, input):
    return "hi"
""")
    done = python("-c", "from tellask.cli import main; main()", "run", "hello.yaml", cwd=tmp_path)
    assert done.stdout == "hi\n"
    assert '"invoke_workflow hello"' in done.stderr
    assert '"invoke_agent main"' in done.stderr


def test_a_served_run_joins_the_trace_that_its_request_names(host):
    from starlette.testclient import TestClient

    app = tellask.App(topology(main=lambda ctx, _: 1), system=tellask.System("memory"), a2a=False)
    with TestClient(app) as http:
        http.post("/runs?wait=true", headers={"traceparent": f"00-{7:032x}-{9:016x}-01"})
    (run,) = host.spans("invoke_workflow")
    assert (run.context.trace_id, run.parent.span_id) == (7, 9)


def test_a_requests_span_has_the_parts_of_its_usage(host, system):
    usage = tellask.Usage(100, 20, cached_tokens=70, cache_write_tokens=10, reasoning_tokens=5)
    finish(
        system, topology(main=LLM()), model=ScriptedModel({"main": tellask.Reply((tellask.Text("Hi"),), usage=usage)})
    )
    (span,) = host.spans("chat")
    names = ("cache_read.input_tokens", "cache_creation.input_tokens", "reasoning.output_tokens")
    assert [span.attributes[f"gen_ai.usage.{name}"] for name in names] == [70, 10, 5]


def test_the_span_of_a_cancelled_call_ends_as_stopped(host, system):
    gate = Gate()

    async def main(ctx, input):
        slow = ctx.call("slow")
        await ctx.step(gate.reached)
        slow.cancel()

    completed(finish(system, topology(main=Function(run=main, calls=["slow"]), slow=gate.wait)))
    assert sorted(host.ends("invoke_agent")) == [("main", "completed", None), ("slow", "stopped", None)]


def test_a_run_that_sleeps_has_a_span_for_each_time_awake_and_an_entitys_run_has_a_trace_of_its_own(host):
    async def main(ctx, input):
        await ctx.sleep(60)
        await ctx.tell("box", "a", key="k")

    shop, clock = entities(root="main", main=Function(run=main, tells=["box"]), box=Handler(collect)), VirtualClock()
    with tellask.System("memory", clock=clock) as system, host.span("request"):
        system.start(shop).accepted().get(WAIT)
        clock.advance(60).get(WAIT)
    runs = [
        (s.attributes["tellask.status"], s.attributes.get("tellask.entity"), bool(s.parent))
        for s in host.spans("invoke_workflow")
    ]
    assert sorted(runs, key=str) == [("asleep", None, True), ("completed", "box", False), ("completed", None, True)]
    assert not [end for end in host.ends("invoke") if end[2]]


def test_a_streaming_maps_items_source_and_sink_are_inside_its_span(host):
    def rows(ctx, input):
        with host.span("read"):
            numbers = [1, 2]
        yield from numbers

    async def sink(ctx, result):
        host.span("write")(lambda: None)()

    agents = topology(main=Map(agent="work", source=rows, sink=sink, isolate=True), work=lambda ctx, number: number)
    with tellask.System("memory") as system:
        completed(finish(system, agents))
    inside = [path.split(" > ")[1:] for path in host.paths()]
    assert inside == [[], ["main"], ["main", "read"], *[["main", "work"]] * 2, *[["main", "write"]] * 2]
