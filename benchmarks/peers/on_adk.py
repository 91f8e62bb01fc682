"""Google ADK, whose runner commits each event before it resumes the agent that yielded it.

The fan-out on SQLite is a `ParallelAgent` in one session. Everywhere else each agent has a session of its own, with no
parent, which is less than tellask's map does. In memory that is the faster form, since a session there scans all its
events at each append. Sessions are created inside the clock, as tellask's are.

It is helped in two ways: its SQLite service keeps one connection, where the stock one opens a connection and a thread
for each append, and its service in memory makes light copies. Like tellask, it also stores each run's input.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiosqlite
from google.adk.agents import BaseAgent, InvocationContext, LlmAgent, ParallelAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.sqlite_session_service import CREATE_SCHEMA_SQL, SqliteSessionService
from google.genai.types import Content, Part
from pydantic import SkipValidation
from trial import Record, Trial, entry, steps_in
from work import ANSWER, INSTRUCTION, MODEL, PRAGMAS, PROMPT, look_up

APP = "bench"


class OneConnection(SqliteSessionService):
    def __init__(self, path: str, db: aiosqlite.Connection) -> None:
        super().__init__(path)
        self._db = db
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def _get_db_connection(self) -> AsyncIterator[aiosqlite.Connection]:
        async with self._turn:
            yield self._db


class Scripted(BaseLlm):
    pages: int

    async def generate_content_async(self, request: LlmRequest, stream: bool = False) -> AsyncIterator[LlmResponse]:
        page = len(request.contents) // 2
        part = Part.from_function_call(name="look_up", args={"page": page}) if page < self.pages else Part(text=ANSWER)
        yield LlmResponse(content=Content(role="model", parts=[part]))


class Worker(BaseAgent):
    trial: SkipValidation[Trial]
    number: int | None = None
    """Without one, it is the agent that its session is named for."""

    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncIterator[Event]:
        agent = int(ctx.session.id) if self.number is None else self.number
        step = 0
        while self.trial.goes_on(step):
            event = await self.trial.event(agent, step)
            yield Event(author=self.name, invocation_id=ctx.invocation_id, custom_metadata=event)
            step += 1


async def sessions(trial: Trial) -> Record:
    events = await _run(trial, Worker(name="worker", trial=trial), trial.work.agents)
    return steps_in(event.custom_metadata for _, event in events)


async def fan_out(trial: Trial) -> Record:
    if not trial.work.durable:
        return await sessions(trial)
    workers = [Worker(name=f"worker_{n}", trial=trial, number=n) for n in range(trial.work.agents)]
    events = await _run(trial, ParallelAgent(name="main", sub_agents=workers), 1)
    return steps_in(event.custom_metadata for _, event in events)


async def turns(trial: Trial) -> Record:
    # Imported late, so that they take no memory in the work that has no use for them.
    from google.adk.integrations.openai import OpenAILlm
    from openai import AsyncOpenAI, DefaultAioHttpClient

    async with AsyncOpenAI(base_url=trial.url, http_client=DefaultAioHttpClient()) as client:
        scripted = Scripted(model=MODEL, pages=trial.work.steps - 1)
        model = OpenAILlm(model=MODEL, client=client) if trial.work.http else scripted
        agent = LlmAgent(name="worker", model=model, instruction=INSTRUCTION, tools=[look_up])
        events = await _run(trial, agent, trial.work.agents)
    return [(session, _entry(event.content.parts[0])) for session, event in events]


def _entry(part: Part) -> str:
    if part.function_response:
        return entry(part.function_response.response["result"])
    return "call" if part.function_call else entry(part.text)


async def _run(trial: Trial, agent: BaseAgent, session_count: int) -> list[tuple[str, Event]]:
    ids = [str(n) for n in range(session_count)]
    config = RunConfig(streaming_mode=StreamingMode.SSE if trial.work.http else StreamingMode.NONE)

    async def run(id: str) -> None:
        await service.create_session(app_name=APP, user_id=APP, session_id=id)
        prompt = Content(role="user", parts=[Part(text=PROMPT)])
        async for _ in runner.run_async(user_id=APP, session_id=id, new_message=prompt, run_config=config):
            pass

    async with aiosqlite.connect(trial.path) as db:
        db.row_factory = aiosqlite.Row
        await db.executescript(PRAGMAS + CREATE_SCHEMA_SQL)
        service = OneConnection(trial.path, db) if trial.work.durable else InMemorySessionService()
        runner = Runner(app_name=APP, agent=agent, session_service=service)
        with trial.clock():
            await asyncio.gather(*map(run, ids))
        stored = [await service.get_session(app_name=APP, user_id=APP, session_id=id) for id in ids]
    return [(session.id, event) for session in stored for event in session.events if event.author != "user"]
