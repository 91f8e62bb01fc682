"""What the agents of the cluster's tests do. Workers get this file from the driver."""

import asyncio
import dataclasses
import os
import signal
import socket
import threading
import time

import msgspec

import tellask

MADE = []


class Item(msgspec.Struct):
    n: int
    gate: int | None = None


@dataclasses.dataclass
class Doubled:
    n: int

    def __post_init__(self):
        self.n *= 2


def make_doubled(ctx, n):
    return Doubled(n)


class Score(msgspec.Struct):
    points: int


def pass_gate(port):
    """Wait until the test lets this process go on, or has it die."""
    if port:
        with socket.create_connection(("127.0.0.1", port)) as line:
            if line.recv(1) == b"k":
                os.kill(os.getpid(), signal.SIGKILL)


def prepare(ctx, item: Item):
    ctx.set("seen", item.n)
    ctx.emit({"n": item.n}).get()
    ctx.step(pass_gate, item.gate).get()
    return ctx.call("double", item.n).get() + ctx.state["base"]


async def double(ctx, n):
    await ctx.set("total", 1)
    return n * 2


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def risky(port: int) -> str:
    """Do something that must not happen twice."""
    pass_gate(port)
    return "done"


@tellask.tool(needs_approval=True)
def refund(amount: int) -> str:
    """Give money back."""
    return f"refunded {amount}"


@tellask.tool(needs_approval=True, name="pay")
def pay_euros(amount: int, currency: str = "EUR") -> str:
    """Pay."""
    return f"{amount} {currency}"


@tellask.tool(needs_approval=True, name="pay")
def pay_dollars(amount: int, currency: str = "USD") -> str:
    """Pay."""
    return f"{amount} {currency}"


def gated(ctx, port):
    ctx.step(pass_gate, port).get()
    ctx.emit("through").get()
    return os.getpid()


def freeze_once(ctx, path):
    if not os.path.exists(path):
        with open(path, "w") as file:
            file.write(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
    return os.getpid()


async def hog(ctx, seconds):
    """Keeps the worker's loop to itself."""
    await ctx.emit(os.getpid())
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    return os.getpid()


def task_and_place(ctx, number):
    ctx.set("total", 1)
    return [ctx.task, os.getpid()]


def where(ctx, input):
    return os.getpid()


def node(ctx, input):
    import ray

    return ray.get_runtime_context().get_node_id()


async def listen(ctx, input):
    return (await ctx.receive()).data


async def stall(ctx, input):
    await ctx.emit("stalled")
    await asyncio.Event().wait()


def fail(ctx, input):
    raise ValueError("no good")


def make_deps(label):
    MADE.append(label)
    return {"label": label, "lock": threading.Lock(), "pid": os.getpid()}


async def make_deps_async(label):
    return make_deps(label)


def deps_from(path):
    with open(path) as file:
        return make_deps(file.read())


def use_deps(ctx, input):
    return [ctx.deps["label"], ctx.deps["pid"] == os.getpid(), MADE.count(ctx.deps["label"])]


class Shout:
    def after_tool(self, site, tool, args, result):
        return result.text.upper()


async def never(ctx=None, input=None):
    await asyncio.Event().wait()


def hurry(ctx, input):
    stragglers = [ctx.step(never), ctx.call("never"), ctx.receive()]
    done, _ = ctx.wait([*stragglers, ctx.call("double", 2), ctx.step(add, 1, 2)], count=2).get()
    late, _ = ctx.wait(stragglers, timeout=0).get()
    seen = [[future.get() for future in done], len(late), [each.cancel() for each in stragglers], ctx.patched("new")]
    ctx.emit(seen)
    ctx.receive().get()
    return seen


async def buy(ctx, sku):
    await ctx.tell("stock", 5, key=sku)
    await ctx.sleep(3600)
    return [os.getpid(), await ctx.ask("stock", -1, key=sku)]


def keep_stock(ctx, change):
    ctx.set("left", left := ctx.state.get("left", 0) + change)
    return [os.getpid(), ctx.key, left]
