"""The user's code in the tests of the command line."""

import asyncio
import os
import subprocess
import sys

import tellask

ESCAPES = "\x1b]0;title\x07\x1b[5m\x9b5m\u202e"


def note(text):
    with open("notes", "a") as notes:
        notes.write(f"{text}\n")


def gate():
    """Each byte on standard input lets one caller through, and its end lets all through."""
    os.write(2, b"at the gate\n")
    os.read(0, 1)


def echo(ctx, input):
    note(input)
    return input


def count(ctx, input):
    ctx.set("runs", ctx.state.get("runs", 0) + 1)
    return ctx.state["runs"]


def square(ctx, n):
    return ctx.step(_square, n).get()


def _square(n):
    if n >= 20:
        gate()
    note(n)
    return n * n


def uneven(ctx, n):
    """0 fails, 20 waits for standard input, and the rest print."""
    if n == 20:
        os.read(0, 1)
    elif 1 / n:
        sys.stdout.write(f"[red]item {n}\n")


def greet(ctx, input):
    ctx.emit("Who is there?")
    return f"{input}, {ctx.receive().get().data}"


async def block_the_loop(ctx, input):
    await ctx.step(note, "before")
    gate()
    return "through"


async def block_a_thread(ctx, input):
    await ctx.step(note, "before")
    await ctx.step(asyncio.to_thread, gate)
    return "through"


def listen(ctx, input):
    return ctx.receive().get().data


def listen_while_live(ctx, input):
    """A wait with a timeout keeps the run in its process."""
    message = ctx.receive(timeout=60)
    os.write(2, b"listening\n")
    return message.get().data


def chatter(ctx, input):
    print("from print")
    os.write(1, b"from a descriptor\n")
    subprocess.run([sys.executable, "-c", "print('from a child')"], check=True)
    return "the result"


def bulky(ctx, n):
    return len(ctx.step(_bulk, n).get())


def _bulk(n):
    note(n)
    return "x" * 20_000


def crash(ctx, input):
    return _divide(input)


def _divide(n):
    if not os.path.exists("mended"):
        return 1 / n
    return 0


def not_json(ctx, input):
    return {"when": object()}


def escapes(ctx, n):
    ctx.emit(ESCAPES)
    if n:
        raise ValueError(ESCAPES + "\nsecond line")
    return ESCAPES


def use_deps(ctx, input):
    return ctx.deps["greeting"]


async def make_deps():
    return {"greeting": "hello", "password": "not-for-the-log"}


def broken_deps():
    raise ConnectionError("the database is down")


@tellask.tool(needs_approval=True)
def pay(amount: int, memo: str = "") -> str:
    """Pay an amount."""
    note(f"paid {amount}")
    return f"paid {amount}"


async def keep(ctx, message):
    if message == "boom":
        raise ValueError("it went off")
    if message == "gate":
        await ctx.step(gate)
    await ctx.set("seen", [*ctx.state.get("seen", []), message])
    return {"key": ctx.key, "count": len(ctx.state["seen"]), "deps": ctx.deps}


async def pass_on(ctx, message):
    await ctx.tell("box", message, key="k")
    return "told"


async def nap(ctx, seconds):
    await ctx.sleep(float(seconds))
    return "rested"


async def listen_for_a_day(ctx, input):
    os.write(2, b"listening\n")
    return (await ctx.receive(timeout=86400)).data


def own_deps():
    return "the command's"
