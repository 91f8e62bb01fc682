"""What the manual's Python samples take for granted, and a use for each thing that a sample only defines."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from support import forever

import tellask
from tellask import LLM, Function, Topology
from tellask.testing import ScriptedModel, call

SUPPORT = """
models: {default: {provider: openai, name: mock}}
agents: {clerk: {kind: llm, tools: ["docs_steps:refund"]}}
"""


class RateLimit(Exception):
    seconds = 0


def charge(card, key):
    return {"card": card}


def prelude(system):
    """`run` waits for an approval. Files go in the current folder."""
    Path("support.yaml").write_text(SUPPORT)
    Path("dent.jpg").write_bytes(b"\xff\xd8\xff")
    topology = tellask.load("support.yaml")
    model = ScriptedModel({"clerk": [call("refund", amount=500), "It is paid."]})
    return {
        "tellask": tellask,
        "system": system,
        "topology": topology,
        "run": system.start(topology, "A refund, please", models={"default": model}),
        "shop": SimpleNamespace(limit=50),
        "charge": charge,
        "send_receipt": lambda receipt: None,
        "my_client": SimpleNamespace(complete=lambda *args, **params: asyncio.sleep(0, "wrapped")),
        "MyRateLimit": RateLimit,
    }


def _output(system, input=None, *, deps=None, model=None, **agents):
    models = {"default": model} if model else None
    result = system.start(Topology(agents=agents), input, deps=deps, models=models).result().get(30)
    assert result.status == "completed", result
    return result.output


def _boss(system, boss):
    research = Function(run=lambda ctx, topic: topic.upper())
    assert _output(system, ["a", "b"], main=Function(run=boss, calls=["research"]), research=research) == ["A", "B"]


def _fastest(system, fastest):
    main = Function(run=fastest, calls=["quick", "careful"])
    quick, careful = Function(run=lambda ctx, text: text.upper()), Function(run=forever)
    assert _output(system, "a", main=main, quick=quick, careful=careful) == "A"


def _checkout(system, checkout):
    _output(system, {"card": "1"}, main=Function(run=checkout))


def _confirm(system, confirm):
    run = system.start(Topology(agents={"main": Function(run=confirm)}), "draft")
    run.send("yes")
    assert run.result().get(30).output == "draft"


def _stock(system, stock):
    model = ScriptedModel({"main": [call("stock", sku="A1"), lambda request: request.messages[-1].text]})
    deps = SimpleNamespace(count=lambda sku, warehouse: {sku: warehouse})
    assert _output(system, deps=deps, model=model, main=LLM(tools=[stock])) == '{"A1":1}'


def _book(system, book):
    model = ScriptedModel(
        {"main": [call("book", page="https://example.com", nights=400), lambda r: r.messages[-1].text]}
    )
    assert "less than or equal to 14" in _output(system, model=model, main=LLM(tools=[book]))


def _get_order(system, get_order):
    import httpx

    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(404)))
    main = Function(run=lambda ctx, url: [ctx.step(get_order, client, url).get()])
    assert _output(system, "http://in-process/order", main=main) == [None]


def _wrapped(system, wrapped):
    assert _output(system, model=wrapped(), main=LLM()) == "wrapped"


def _guard(system, guard):
    model = ScriptedModel({"clerk": [(call("refund", amount=5), call("refund", amount=60)), "Done."]})
    with tellask.System("memory", {"default": model}, hooks=[guard()]) as guarded:
        guarded.start(tellask.load("support.yaml"), deps=SimpleNamespace(limit=50)).result().get(30)
    paid, blocked = model.requests[-1].messages[-1].content
    assert paid.text == "paid 5 to [card]"
    assert "above the limit" in blocked.text


def _app(system, app):
    import httpx

    async def ask():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://in-process:8000")
        async with app.router.lifespan_context(app), client:
            return (await client.post("/agents/runs?wait=true", json={"input": "Hello"})).json()

    answer = asyncio.run(ask())
    assert answer.get("status") == "completed", answer


def _own_route(system, app):
    import httpx

    async def ask():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://in-process:8000")
        async with app.router.lifespan_context(app), client:
            return (await client.get("/answer", params={"question": "Hello"})).json()

    assert asyncio.run(ask()) == {"status": "completed", "answer": "It is fine."}


def _counter(system, topology):
    assert system.start(topology, ["a b", "c"]).result().get(30).output == 3


USES = {
    "agents.md": {"topology": _counter, "fastest": _fastest},
    "calls.md": {"boss": _boss},
    "control.md": {"checkout": _checkout, "confirm": _confirm},
    "hooks.md": {"Guard": _guard},
    "llm-agents.md": {"stock": _stock, "Wrapped": _wrapped},
    "recipes.md": {"app": _own_route, "test_the_clerk_looks_at_the_stock": lambda system, test: test()},
    "serving.md": {"app": _app},
    "values.md": {"book": _book, "get_order": _get_order},
    "testing.md": {"test_no_schedule_changes_the_result": lambda system, test: test()},
}
