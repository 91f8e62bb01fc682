"""AutoGen core, with a minimal store added as one more agent, whose reply is the acknowledgment.

It does less than tellask: the store keeps only the counted events, and nothing could resume from it. The runtime has
no sessions and no parents, so the fan-out and the sessions are the same work.

The store groups its commits, as tellask's does: when the runtime has no more to deliver, it commits all that waits.
It does so on the loop's own thread, which blocks the loop but is faster than a thread. An agent that wrote to the
database itself would be faster still, but no event would then pass through AutoGen.
"""

import asyncio
import json
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass

from autogen_core import AgentId, BaseAgent, FunctionCall, MessageContext, SingleThreadedAgentRuntime
from autogen_core.models import (
    AssistantMessage,
    CreateResult,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    RequestUsage,
    SystemMessage,
    UserMessage,
)
from autogen_core.tools import FunctionTool
from trial import Record, Trial, entry, steps_in
from work import ANSWER, INSTRUCTION, MODEL, PRAGMAS, PROMPT, look_up

STORE = AgentId("store", "only")


@dataclass
class Note:
    body: object


class Handler(BaseAgent):
    """A `BaseAgent`, which saves the routing of a `RoutedAgent`."""

    def __init__(self, handle: Callable[..., Awaitable[None]]) -> None:
        super().__init__("")
        self._handle = handle

    async def on_message_impl(self, message: Note, ctx: MessageContext) -> None:
        await self._handle(self, message.body, ctx)


async def sessions(trial: Trial) -> Record:
    async def worker(me: Handler, agent: int, ctx: MessageContext) -> None:
        step = 0
        while trial.goes_on(step):
            await me.send_message(Note(await trial.event(agent, step)), STORE)
            step += 1

    return steps_in(await _run(trial, worker))


fan_out = sessions


async def turns(trial: Trial) -> Record:
    tool = FunctionTool(look_up, look_up.__doc__)

    async def scripted(messages: list) -> CreateResult:
        page = len(messages) // 2 - 1
        call = FunctionCall(f"call_{page}", json.dumps({"page": page}), tool.name)
        content, finish = ([call], "function_calls") if page < trial.work.steps - 1 else (ANSWER, "stop")
        return CreateResult(finish_reason=finish, content=content, usage=RequestUsage(50, 10), cached=False)

    async def streamed(messages: list) -> CreateResult:
        return [piece async for piece in client.create_stream(messages, tools=[tool], include_usage=True)][-1]

    async def worker(me: Handler, agent: int, ctx: MessageContext) -> None:
        messages = [SystemMessage(content=INSTRUCTION), UserMessage(content=PROMPT, source="user")]

        async def record(message: AssistantMessage | FunctionExecutionResultMessage) -> None:
            messages.append(message)
            await me.send_message(Note([agent, message.model_dump()]), STORE)

        while True:
            reply = await (streamed if trial.work.http else scripted)(messages)
            await record(AssistantMessage(content=reply.content, source="worker"))
            if isinstance(reply.content, str):
                return
            (call,) = reply.content
            text = await tool.run_json(json.loads(call.arguments), ctx.cancellation_token)
            result = FunctionExecutionResult(content=text, name=call.name, call_id=call.id)
            await record(FunctionExecutionResultMessage(content=[result]))

    client = _client(trial.url) if trial.work.http else None
    stored = await _run(trial, worker)
    if client:
        await client.close()
    return [(agent, _entry(message["content"])) for agent, message in stored]


def _entry(content: str | list[dict]) -> str:
    return entry(content if isinstance(content, str) else content[0].get("content", "call"))


def _client(url: str):
    # Imported late, so that it takes no memory in the work that has no use for it.
    from autogen_ext.models.openai import OpenAIChatCompletionClient
    from openai import DefaultAioHttpClient

    info = {"function_calling": True, "vision": False, "json_output": False, "structured_output": False}
    return OpenAIChatCompletionClient(
        model=MODEL, base_url=url, model_info={"family": "unknown", **info}, http_client=DefaultAioHttpClient()
    )


async def _run(trial: Trial, worker: Callable[..., Awaitable[None]]) -> list:
    kept: list[str] = []
    committed = asyncio.Event()

    async def store(me: Handler, body: object, ctx: MessageContext) -> None:
        kept.append(json.dumps(body))
        if trial.work.durable:
            await (commit() if len(kept) == 1 else committed.wait())

    async def commit() -> None:
        while runtime.unprocessed_messages_count:
            await asyncio.sleep(0)
        with db:
            db.executemany("INSERT INTO events VALUES (?)", zip(kept))
        kept.clear()
        committed.set()
        committed.clear()

    with closing(sqlite3.connect(trial.path)) as db:
        db.executescript(f"{PRAGMAS} CREATE TABLE events (body TEXT)")
        runtime = SingleThreadedAgentRuntime()
        await Handler.register(runtime, "store", lambda: Handler(store))
        await Handler.register(runtime, "worker", lambda: Handler(worker))
        runtime.start()
        with trial.clock():
            agents = range(trial.work.agents)
            await asyncio.gather(*(runtime.send_message(Note(n), AgentId("worker", str(n))) for n in agents))
        await runtime.stop()
        kept += (body for (body,) in db.execute("SELECT body FROM events ORDER BY rowid"))
    return [json.loads(body) for body in kept]
