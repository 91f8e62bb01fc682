"""Measures how large a SQLite store gets when values are repeated, and what looking for repeats costs.

    .venv/bin/python benchmarks/stored_values.py [--only batch,text,rows,documents,unique]

Sizes are those of the closed file, in units of 2^20 bytes. Every run's output is checked.
"""

import argparse
import json
import random
import tempfile
import time
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from resume_batch import ANSWER, Case, topology_for

import tellask
from tellask.testing import ScriptedModel, call

MB = 1 << 20
AGENTS = 20
RANDOM = random.Random(0)
WORDS = [RANDOM.randbytes(RANDOM.randint(1, 5)).hex() for _ in range(5000)]


def text(size: int) -> str:
    lines = (" ".join(RANDOM.choices(WORDS, k=12)) + ' "so"' for _ in range(size // 80))
    return "\n".join(lines)[:size]


def rows(size: int) -> list[dict[str, Any]]:
    made: list[dict[str, Any]] = []
    while size > 0:
        made.append({"id": len(made), "name": RANDOM.choice(WORDS), "city": "Oslo", "score": RANDOM.randrange(100)})
        size -= len(json.dumps(made[-1], separators=(",", ":"))) + 1
    return made


def documents(size: int) -> list[dict[str, Any]]:
    """Rows that hardly compress."""
    return [{"id": n, "data": b64encode(RANDOM.randbytes(750)).decode()} for n in range(size // 1020)]


def same(value: Any) -> Any:
    """Gives the value back."""
    return value


async def passing(ctx: tellask.Context, value: Any) -> Any:
    return value


async def stepping(ctx: tellask.Context, value: Any) -> Any:
    return (await ctx.step(same, {"by": ctx.branch, "value": value}))["value"]


class Repeating:
    """A model that gives the value, first to a tool if it has one. `ScriptedModel` would stream a million words."""

    def __init__(self, value: Any) -> None:
        self._call = call("same", value=value)
        self._text = tellask.Text(value if isinstance(value, str) else json.dumps(value, separators=(",", ":")))

    async def respond(self, request: tellask.Request, report: object) -> tellask.Reply:
        return tellask.Reply((self._call if request.tools and len(request.messages) == 1 else self._text,))


def chain(agent: Callable[[int], tellask.Function | tellask.LLM]) -> tellask.Topology:
    agents = {f"agent{number}": agent(number) for number in range(AGENTS)}
    return tellask.Topology(agents={"main": tellask.Sequence(steps=list(agents)), **agents})


def measure(name: str, topology: tellask.Topology, input: Any, model: Any, is_right: Callable[[Any], bool]) -> None:
    # The system's temporary folder is often in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".tellask-bench-", dir=".") as folder:
        began = time.process_time()
        with tellask.System(store := Path(folder, "store.db"), {"default": model}) as system:
            result = system.start(topology, input).result().get()
        seconds = time.process_time() - began
        if result.status != "completed" or not is_right(result.output):
            raise SystemExit(f"{name}: the run is {result.status}, without the right output: {result.error}")
        print(f"{name:55} {store.stat().st_size / MB:7.1f} MB {seconds:6.1f} s of CPU", flush=True)


def batch() -> None:
    tickets = [
        {"id": str(n), "text": f"Order {n} was due on Monday, and it has still not arrived."} for n in range(50_000)
    ]
    for padding in 8000, 0:
        topology = topology_for(Case(len(tickets), 16, padding))
        name = f"{len(tickets):,} rows, {padding:,} characters more of instruction"
        measure(
            name,
            topology,
            tickets,
            ScriptedModel(lambda _: ANSWER),
            lambda output: len(output["labels"]) == len(tickets),
        )


def chains(make: Callable[[int], Any]) -> None:
    prompt = "Step {}. Check this:\n{{{{ input }}}}\nThen give it back."
    wrappings = {
        "output": chain(lambda n: tellask.Function(run=passing)),
        "save_as": chain(lambda n: tellask.Function(run=passing, save_as=f"key{n}")),
        "within a step's result": chain(lambda n: tellask.Function(run=stepping)),
        "within a prompt, and the reply": chain(lambda n: tellask.LLM(prompt=prompt.format(n))),
        "a tool's arguments and result, and the reply": chain(lambda n: tellask.LLM(prompt="Go on.", tools=[same])),
    }
    value = make(5 * MB)
    forms = value, json.dumps(value, separators=(",", ":"))
    for name, topology in reversed(wrappings.items()):
        measure(f"{make.__name__}: {name}", topology, value, Repeating(value), forms.__contains__)


def unique() -> None:
    async def emit(ctx: tellask.Context, size: int) -> None:
        await ctx.emit(random.Random(ctx.branch).randbytes(size // 2).hex())

    agents = {"main": tellask.Map(agent="emit", max_concurrency=16, collect=False), "emit": tellask.Function(run=emit)}
    for size, count in (2000, 10_000), (8000, 10_000), (50_000, 2000), (MB, 100):
        name = f"{count:,} different values of {size:,} bytes"
        measure(name, tellask.Topology(agents=agents), [size] * count, ScriptedModel({}), lambda output: output is None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts: dict[str, Callable[[], None]] = {"batch": batch, "unique": unique}
    parts |= {make.__name__: partial(chains, make) for make in (text, rows, documents)}
    parser.add_argument("--only", default=",".join(parts))
    for name in parser.parse_args().only.split(","):
        parts[name]()


if __name__ == "__main__":
    main()
