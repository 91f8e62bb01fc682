"""A topology that lets a secret in by every way, and a search for that secret."""

import re
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import tellask
from tellask import LLM, Entity, Function, Map, Opaque, Reasoning, Reply, Sequence, StateKey, Text, tool
from tellask.testing import call

STRING = 'Zq7vXk"9\\é/Lm4Tw8'
"""It has another form in JSON, in a repr and in a URL."""
MATCH = "tok_Zq7vXkLm4Tw8"
PATTERN = re.compile(r"\btok_\w+")
KINDS = {"string": (STRING, [STRING]), "pattern": (MATCH, [PATTERN])}
MASK = "[masked]"


def shows(data):
    """Whether either end of a secret is in it, in any form."""
    data = data if isinstance(data, bytes) else str(data).encode()
    return b"Zq7vXk" in data or b"Lm4Tw8" in data


def sqlite_bytes(path):
    """The file and its write-ahead log, and each blob inflated. This is for a store that is still open."""
    files = [each.read_bytes() for each in (Path(path), Path(f"{path}-wal"))]
    with closing(sqlite3.connect(path)) as connection:
        blobs = [zlib.decompress(data) for (data,) in connection.execute("SELECT data FROM blobs WHERE deflated")]
    return [*files, b"".join(blobs)]


class Refusal(Exception):
    def __init__(self, token):
        super().__init__(f"refused {token!r}")
        self.token = token


def refuse(secret):
    raise Refusal(secret)


async def first(ctx, input):
    """Returns the length of all that it has seen, which no later masking could put right."""
    secret = ctx.deps
    fetched = await ctx.step(lambda: {"key": secret, secret: [f"a\n{secret}"], "long": f'"{secret}" ' * 6000})
    try:
        await ctx.step(refuse, secret)
    except Refusal as error:
        caught = [str(error), error.token, error.args]
    await ctx.emit(secret)
    await ctx.set("kept", secret)
    await ctx.set("reduced", secret[::-1])
    await ctx.tell("first", secret)
    told, sent = await ctx.receive(), await ctx.receive()
    called = await ctx.call("pair", secret)
    seen = [input, ctx.state["given"], fetched, caught, ctx.state["kept"], told.data, sent.data, called]
    return {"lengths": [len(str(each)) for each in seen], "own": secret}


def measure(ctx, input):
    return [len(str(input)), ctx.deps]


def rows(ctx, input):
    yield from (ctx.deps, tellask.Item(None, error=f"cannot read {ctx.deps}"))


def keep(ctx, result):
    assert not shows(result)


def fetch(ctx) -> dict:
    """Fetch the settings."""
    return {"settings": f"line\n{ctx.deps}"}


def fail(ctx) -> None:
    """Fail."""
    refuse(ctx.deps)


@tool(needs_approval=True)
def pay(note: str) -> int:
    """Pay."""
    return len(note)


async def asker(ctx, input):
    await ctx.tell("vault", ["later", ctx.deps], key="a", after=3600)
    return [input, await ctx.ask("vault", ctx.deps, key="a")]


class Leaker:
    """A model that knows the secret, and streams it a few characters at a time."""

    reuse_key = "leaker"

    def __init__(self, secret):
        self.secret, self.requests = secret, []

    async def respond(self, request, report):
        self.requests.append(request)
        secret = self.secret
        if request.messages[-1].role != "tool":
            calls = call("fetch"), call("fail"), call("pay", note=f"use {secret}"), call(secret)
            return Reply((Opaque("x", tellask.topology.values.encode({"thinking": secret})), *calls))
        text = f"It is {secret} and {[len(part.text) for part in request.messages[-1].content[::2]]}."
        for kind, whole in ((Reasoning, f"I could say {secret} now."), (str, text)):
            for at in range(0, len(whole), 3):
                report(kind(whole[at : at + 3]))
        return Reply((Text(text[:14]), Text(text[14:])))


def leaky(*, with_entity=True, **placed):
    """Its run waits for a message, and then for an approval."""
    agents = {
        "main": Sequence(steps=["first", "batch", "talk", *(["asker"] if with_entity else [])]),
        "first": Function(run=first, tells=["first"], calls=["pair"], save_as="first", **placed),
        "pair": Sequence(steps=["measure"], save_as="pair"),
        "measure": Function(run=measure),
        "batch": Map(agent="measure", source=rows, sink=keep, join="settled"),
        "talk": LLM(prompt="{{ state.first }} {{ state.reduced }}", tools=[fetch, fail, pay], save_as="said", **placed),
    }
    if with_entity:
        agents |= {"asker": Function(run=asker, asks=["vault"], tells=["vault"]), "vault": Entity(agent="measure")}
    state = {"reduced": StateKey(reduce=lambda old, new: new[::-1])}
    return tellask.Topology(name="leaky", root="main", agents=agents, state=state)


def see_through(run, secret):
    while (result := run.result().get(60)).status == "waiting":
        (wait,) = result.waits
        (run.approve(wait.id, by=secret) if wait.kind == "approval" else run.send({"pin": secret})).get(60)
    return result
