"""`Context[Deps]` and `ctx.step`."""

from dataclasses import dataclass
from functools import partial
from typing import Any, assert_type

import tellask
from tellask import Context, EffectFuture, Site


@dataclass
class Deps:
    url: str


class MoreDeps(Deps):
    pass


def fetch(url: str, *, retries: int = 0) -> list[str]:
    return [url] * retries


async def count(text: str, fn: str = "") -> int:
    return len(text + fn)


async def agent(ctx: Context[Deps], input: str) -> int:
    assert_type(ctx.deps, Deps)
    assert_type(await ctx.step(fetch, ctx.deps.url, retries=2), list[str])
    assert_type(await ctx.step(count, input, fn="a keyword of the step's own"), int)
    assert_type(await ctx.step(partial(fetch, input)), list[str])
    pending: list[EffectFuture[int]] = [ctx.step(count, word) for word in input.split()]
    done, _ = await ctx.wait(pending)
    return done[0].result()


def plain_agent(ctx: Context[Deps], input: str) -> None:
    assert_type(ctx.step(fetch, input).get(), list[str])
    assert_type(ctx.step(count, input).get(), int)


def bare(ctx: Context, input: object) -> None:
    assert_type(ctx.deps, Any)
    plain_agent(ctx, "")


def with_more(ctx: Context[MoreDeps], other: Context[int]) -> None:
    plain_agent(ctx, "")
    plain_agent(other, "")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


def mistakes(ctx: Context[Deps]) -> None:
    _ = ctx.deps.uri  # type: ignore[attr-defined]  # pyright: ignore
    ctx.step(fetch, 17)  # type: ignore[call-overload]  # pyright: ignore[reportCallIssue, reportArgumentType]
    ctx.step(count, 17)  # type: ignore[call-overload]  # pyright: ignore[reportCallIssue, reportArgumentType]
    ctx.step(fetch)  # type: ignore[call-overload]  # pyright: ignore[reportCallIssue]
    ctx.step(count, "text", tries=1)  # type: ignore[call-arg]  # pyright: ignore[reportCallIssue]
    _wrong: str = ctx.step(count, "text").get()  # type: ignore[assignment]  # pyright: ignore[reportAssignmentType]


@tellask.tool(timeout=5)
def look_up(ctx: Context[Deps], order: int) -> str:
    """Find an order."""
    return f"{ctx.deps.url}/{order}"


class Hook:
    def before_tool(self, site: Site[Deps], tool: str, args: dict[str, Any]) -> None:
        assert_type(site.deps, Deps)

    def before_model(self, site: Site, request: tellask.Request) -> None:
        assert_type(site.deps, Any)


def prompt(input: str, task: dict[str, Any]) -> str:
    return f"{task['question']} {input}"


def is_done(output: int) -> bool:
    return output > 3


topology = tellask.Topology(
    agents={
        "main": tellask.Loop(body="ask", until=is_done),
        "ask": tellask.LLM(prompt=prompt, tools=[look_up], calls=["work"]),
        "work": tellask.Function(run=agent),
    }
)
system = tellask.System(hooks=[Hook()])
not_text = tellask.LLM(prompt=is_done)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
