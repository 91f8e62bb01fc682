"""LangGraph, with `durability="sync"`, so that a step's checkpoint is committed before the next step.

Within one superstep no node can wait for a commit of its own, so each of an agent's events is a superstep. The fan-out
is one thread whose agents are `Send`s and move in step, which is faster than a thread for each. For sessions and model
turns each agent is a thread, and nothing records or joins the whole.

It does more than tellask for each event: it commits the node's writes, and then the superstep's checkpoint. The state
holds only the latest events, to keep checkpoints small, but a conversation is stored whole in each.
"""

import asyncio
from collections.abc import Callable
from typing import Annotated, TypedDict

import aiosqlite
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels import Topic
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send
from trial import Record, Trial, entry, steps_in
from work import ANSWER, INSTRUCTION, MODEL, PRAGMAS, PROMPT, look_up


class Latest(TypedDict):
    event: dict


class Round(TypedDict):
    events: Annotated[list, Topic(dict)]


class Conversation(TypedDict):
    # `add_messages` would also match ids, which this work does not need.
    messages: Annotated[list, lambda old, new: old + new]


class Scripted(BaseChatModel):
    pages: int

    @property
    def _llm_type(self) -> str:
        return MODEL

    def _generate(self, messages: list, *args, **kwargs) -> ChatResult:
        page = len(messages) // 2 - 1
        call = {"name": "look_up", "args": {"page": page}, "id": f"call_{page}"}
        message = AIMessage("", tool_calls=[call]) if page < self.pages else AIMessage(ANSWER)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, messages: list, *args, **kwargs) -> ChatResult:
        return self._generate(messages)


async def sessions(trial: Trial) -> Record:
    async def worker(state: Latest) -> Command:
        step = state["event"]["step"] + 1
        event = await trial.event(state["event"]["agent"], step)
        return Command(update={"event": event}, goto="worker" if trial.goes_on(step + 1) else END)

    graph = StateGraph(Latest).add_node(worker).add_edge(START, "worker")
    states = await _run(trial, graph, lambda agent: {"event": {"agent": agent, "step": -1}})
    return steps_in(state["event"] for _, state in states if "padding" in state.get("event", ()))


async def fan_out(trial: Trial) -> Record:
    async def worker(place: tuple[int, int]) -> Command:
        agent, step = place
        update = {"events": await trial.event(agent, step)}
        return Command(update=update, goto=[Send("worker", (agent, step + 1))] if trial.goes_on(step + 1) else [])

    graph = StateGraph(Round).add_node("worker", worker)
    graph.add_conditional_edges(START, lambda _: [Send("worker", (agent, 0)) for agent in range(trial.work.agents)])
    states = await _run(trial, graph, lambda _: {"events": []}, threads=1)
    return steps_in(event for _, state in states for event in state.get("events", ()))


async def turns(trial: Trial) -> Record:
    # Imported late, so that they take no memory in the work that has no use for them.
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from openai import DefaultAioHttpClient

    pages = tool(look_up)

    async def ask(state: Conversation) -> Command:
        reply = await model.ainvoke([SystemMessage(INSTRUCTION), *state["messages"]])
        return Command(update={"messages": [reply]}, goto="use" if reply.tool_calls else END)

    async def use(state: Conversation) -> Conversation:
        return {"messages": [await pages.ainvoke(call) for call in state["messages"][-1].tool_calls]}

    graph = StateGraph(Conversation).add_node(ask).add_node(use).add_edge(START, "ask").add_edge("use", "ask")
    async with DefaultAioHttpClient() as http:
        model = Scripted(pages=trial.work.steps - 1)
        if trial.work.http:
            model = ChatOpenAI(
                model=MODEL, base_url=trial.url, streaming=True, stream_usage=True, http_async_client=http
            ).bind_tools([pages])
        states = await _run(trial, graph, lambda agent: {"messages": [HumanMessage(PROMPT)]})
    return [
        (thread, "call" if getattr(message, "tool_calls", None) else entry(message.content))
        for thread, state in dict(states).items()
        for message in state["messages"][1:]
    ]


async def _run(
    trial: Trial, graph: StateGraph, input_of: Callable[[int], dict], threads: int = 0
) -> list[tuple[str, dict]]:
    """Gives each checkpoint's thread and state, oldest first."""
    async with aiosqlite.connect(trial.path) as db:
        await db.executescript(PRAGMAS)
        saver = InMemorySaver()
        if trial.work.durable:
            saver = AsyncSqliteSaver(db)
            await saver.setup()
        app = graph.compile(checkpointer=saver)

        async def run(agent: int) -> None:
            config = {"configurable": {"thread_id": str(agent)}, "recursion_limit": 2 * trial.work.steps + 2}
            await app.ainvoke(input_of(agent), config, durability="sync")

        with trial.clock():
            await asyncio.gather(*map(run, range(threads or trial.work.agents)))
    with SqliteSaver.from_conn_string(trial.path) as on_disk:
        saved = list((on_disk if trial.work.durable else saver).list(None))
    return [(each.config["configurable"]["thread_id"], each.checkpoint["channel_values"]) for each in reversed(saved)]
