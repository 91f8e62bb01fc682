"""Reading events. `make lint` checks this folder with mypy and pyright, and each `ignore` is an expected error."""

from typing import Literal, assert_type

import tellask
from tellask.events import AnyEvent, MessageReceived, ReasoningToken, RunFinished, Token, ToolCalled


async def as_in_the_readme() -> None:
    topology = tellask.load("review.yaml")

    async with tellask.System(store="runs.db") as system:
        run = system.start(topology, "src")
        async for event in run.events(tokens=True):
            if event.kind == "token":  # mypy and pyright now know its fields
                print(event.text, end="")
        result = await run.result()
    assert_type(result, tellask.Result)


def by_kind(system: tellask.System) -> None:
    for event in system.subscribe("s1"):
        print(event.seq, event.branch, event.kind)
        if event.kind == "reasoning_token":
            assert_type(event, ReasoningToken)
        elif event.kind == "run_finished":
            assert_type(event.status, Literal["completed", "failed", "cancelled"])
            print(event.output)
        elif event.kind == "emitted":
            _ = event.text  # type: ignore[attr-defined]  # pyright: ignore
        elif event.kind == "tokens":  # type: ignore[comparison-overlap]  # pyright: ignore[reportUnnecessaryComparison]
            pass


def by_class(event: AnyEvent) -> None:
    match event:
        case Token(text=text):
            assert_type(text, str)
        case ToolCalled(tool=tool):
            assert_type(tool, str)
        case tellask.events.ModelReplied():
            assert_type(event.usage, tellask.Usage)
        case _:
            pass


def log_of(system: tellask.System) -> list[tellask.Event]:
    return system.events("s1").get()


def by_base_class(event: tellask.Event) -> None:
    assert_type(event.kind, str)
    if isinstance(event, RunFinished):
        assert_type(event.error, tellask.Failure | None)


def callbacks(system: tellask.System) -> None:
    system.subscribe("s1", callback=by_class)
    system.subscribe("s1", callback=by_base_class)


async def receiving(ctx: tellask.Context) -> None:
    assert_type(await ctx.receive(), MessageReceived)
