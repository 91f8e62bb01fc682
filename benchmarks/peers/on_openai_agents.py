"""The OpenAI Agents SDK, which takes part only in model turns, since it has no other kind of agent.

It does less than tellask: it commits once for each turn, with a call and its result together, so a tool runs before
its call is stored. Each agent has a session of its own, with no parent.

It is helped in one way: its sessions share one connection, where each stock one opens a connection on each thread.
"""

import asyncio
import json
import sqlite3
from contextlib import closing

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
)
from openai import AsyncOpenAI, DefaultAioHttpClient
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from trial import Record, Trial, entry
from work import ANSWER, INSTRUCTION, MODEL, PRAGMAS, PROMPT, look_up


class Scripted(Model):
    def __init__(self, pages: int) -> None:
        self._pages = pages

    async def get_response(self, system_instructions: str, input: list, *args, **kwargs) -> ModelResponse:
        page = len(input) // 2
        if page < self._pages:
            arguments = json.dumps({"page": page})
            item = ResponseFunctionToolCall(
                type="function_call", call_id=f"call_{page}", name="look_up", arguments=arguments
            )
        else:
            text = ResponseOutputText(type="output_text", text=ANSWER, annotations=[])
            item = ResponseOutputMessage(
                type="message", id="last", role="assistant", status="completed", content=[text]
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


async def turns(trial: Trial) -> Record:
    class OneConnection(SQLiteSession):
        # The sessions of one file already take turns under one lock.
        def _get_connection(self) -> sqlite3.Connection:
            return db

    config = RunConfig(tracing_disabled=True)

    async def run(session: SQLiteSession) -> None:
        if trial.work.http:
            async for _ in Runner.run_streamed(agent, PROMPT, session=session, run_config=config).stream_events():
                pass
        else:
            await Runner.run(agent, PROMPT, session=session, run_config=config)

    async with AsyncOpenAI(base_url=trial.url, http_client=DefaultAioHttpClient()) as client:
        model = OpenAIChatCompletionsModel(MODEL, client) if trial.work.http else Scripted(trial.work.steps - 1)
        agent = Agent(name="worker", instructions=INSTRUCTION, model=model, tools=[function_tool(look_up)])
        with closing(sqlite3.connect(trial.path, check_same_thread=False)) as db:
            db.executescript(PRAGMAS)
            sessions = [OneConnection(str(n), trial.path) for n in range(trial.work.agents)]
            with trial.clock():
                await asyncio.gather(*map(run, sessions))
            return [(each.session_id, _entry(item)) for each in sessions for item in (await each.get_items())[1:]]


def _entry(item: dict) -> str:
    if item["type"] == "function_call":
        return "call"
    return entry(item["content"][0]["text"] if item["type"] == "message" else item["output"])
