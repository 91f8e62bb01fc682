"""tellask, and its first release, through the public API.

It does more than is counted: it also logs the start and end of each run and agent, each prompt, and the intent of
each model and tool call. Its store commits all waiting appends together, and each agent waits for that commit.

It does less in one way: it decodes streamed tokens and sends them to the session, but nobody subscribes to them there,
where most peers hand each piece to a loop that drops it.

An ask is committed to the entity's mailbox, and is then a run in the entity's log, which is kept. Embedded, it crosses
no socket, where each of Restate's crosses two.
"""

import asyncio
import json
from pathlib import Path

from asking import ask_all
from trial import Record, Trial, entry, steps_in
from work import ANSWER, INSTRUCTION, MODEL, PROMPT, look_up

from tellask import LLM, Context, Function, Map, ModelSpec, Reply, Request, System, Text, ToolCall, Topology, load

COUNTER = Path(__file__).with_name("counter_tellask.yaml")


class Scripted:
    """As lean as the peers' models. `testing.ScriptedModel` also counts words, streams them and keeps each request."""

    def __init__(self, pages: int) -> None:
        self._pages = pages

    async def respond(self, request: Request, report: object) -> Reply:
        page = len(request.messages) // 2
        return Reply((ToolCall("look_up", json.dumps({"page": page})) if page < self._pages else Text(ANSWER),))


async def fan_out(trial: Trial) -> Record:
    agents = {"main": _each(trial), "worker": _worker(trial)}
    events = await _run(trial, Topology(name="bench", agents=agents), [list(range(trial.work.agents))])
    return steps_in(event.data for event in events if event.kind == "emitted")


async def sessions(trial: Trial) -> Record:
    events = await _run(trial, Topology(name="bench", agents={"main": _worker(trial)}), range(trial.work.agents))
    return steps_in(event.data for event in events if event.kind == "emitted")


async def turns(trial: Trial) -> Record:
    work = trial.work
    spec = ModelSpec(provider="openai", name=MODEL, base_url=trial.url, max_concurrency=work.agents)
    agents = {"main": _each(trial), "worker": LLM(instruction=INSTRUCTION, tools=[look_up])}
    topology = Topology(name="bench", agents=agents, models={"default": spec})
    models = None if work.http else {"default": Scripted(work.steps - 1)}
    record: Record = []
    for event in await _run(trial, topology, [[PROMPT] * work.agents], models):
        if event.kind in ("model_replied", "tool_returned"):
            part = event.content[0]
            record.append((event.branch.split("/")[1], entry(part.text) if hasattr(part, "text") else "call"))
    return record


async def asks(trial: Trial) -> Record:
    topology = load(COUNTER)

    async def ask(key: str) -> int:
        return await system.entity(topology, "counter", key).ask(1)

    async def read(key: str) -> int:
        return (await system.entity(topology, "counter", key).state())["count"]

    async with System(trial.path) as system:
        return await ask_all(trial, ask, read)


def _each(trial: Trial) -> Map:
    return Map(agent="worker", max_concurrency=trial.work.agents)


def _worker(trial: Trial) -> Function:
    async def worker(ctx: Context, agent: int) -> None:
        step = 0
        while trial.goes_on(step):
            await ctx.emit(await trial.event(agent, step))
            step += 1

    return Function(run=worker)


async def _run(trial: Trial, topology: Topology, inputs, models: dict | None = None) -> list:
    work = trial.work
    options = {"gc_threshold": work.gc_threshold} if work.gc_threshold and trial.system == "tellask" else {}
    async with System(trial.path if work.durable else "memory", models=models, **options) as system:
        # As for the peers, the database is open before the clock starts.
        await system.sessions()
        with trial.clock():
            results = await asyncio.gather(*(system.start(topology, input).result() for input in inputs))
        for result in results:
            if result.status != "completed":
                raise SystemExit(f"a run is {result.status}: {result.error}")
        return [event for result in results for event in await system.events(result.session)]
