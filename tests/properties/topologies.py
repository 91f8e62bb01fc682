"""Small topologies of every kind: a strategy for their descriptions, and what builds one from its description.

A description is JSON: `{"input": ..., "root": agent}`. An agent has a `kind` and a `name`, and holds its children.
"""

import asyncio
import itertools
import json

from hypothesis import strategies as st
from interpreter import CONDITIONS, RESULTS, Undetermined, interpret
from leaves import contribution, digest, scrubbed

import tellask
from tellask.testing import ScriptedModel, call

STATE = {
    "notes": tellask.StateKey(reduce="append"),
    "total": tellask.StateKey(reduce="sum", default=1),
    "table": tellask.StateKey(reduce="merge", scope="run"),
    "latest": tellask.StateKey(reduce="last"),
    "chain": tellask.StateKey(reduce=lambda old, value: digest(old, value)),
}
KEYS = ["notes", "notes", "total", "table", "latest", "chain", "flag", "flag", "plain"]
KEYS_FOR_OUTPUTS = ["notes", "notes", "latest", "chain", "plain"]
COMPOSITES = ["parallel", "map", "graph", "sequence", "loop", "router", "function", "llm", "stream"]


class Drawing:
    """Draws one tree. A `size` is roughly how many activations of function and llm agents a subtree may cost.

    If it is `attended`, its agents may wait for approvals and messages, and fail until they are mended.
    """

    def __init__(self, draw, *, attended=False):
        self.draw, self.attended = draw, attended
        self.numbers = itertools.count()

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def one_in(self, n):
        return self.pick(*[False] * (n - 1), True)

    def named(self, kind, **keys):
        return {"kind": kind, "name": f"{kind}{next(self.numbers)}", **keys}

    def agent(self, size, depth, kind=None):
        composites = COMPOSITES + ["stream"] * 5 * self.attended
        kind = kind or self.pick(*(composites if size > 1 and depth < 4 else ("function", "function", "llm")))
        agent = self.named(kind, **getattr(self, kind)(size if depth < 4 else 1, depth + 1))
        if self.one_in(4):
            agent["save_as"] = self.pick(*KEYS_FOR_OUTPUTS)
        if self.one_in(8):
            agent["result"] = self.pick(*RESULTS)
        if self.one_in(8):
            agent["attempts"] = 2
        return agent

    def agents(self, count, size, depth):
        return [self.agent((size + index) // count, depth) for index in range(count)]

    def fallible(self, agent):
        """Makes failures common where something is there to tolerate them."""
        if agent["kind"] == "function" and self.one_in(2):
            agent["ops"].append({"op": "fail", "every": self.pick(1, 2), "in_step": self.one_in(2)})
        return agent

    def loser(self):
        """It writes, so that a merge which wrongly takes it in shows, and then fails or never ends."""
        end = self.pick({"op": "fail", "every": 1, "in_step": False}, *[{"op": "hang"}] * (not self.attended))
        return self.named("function", plain=False, ops=[{"op": "set", "key": "notes", "wait": True}, dict(end)])

    def function(self, size, depth):
        keys = {"plain": self.one_in(4), "ops": [self.op() for _ in range(self.pick(1, 0, 2))]}
        if size > 1:
            catch, callees = self.one_in(3), self.agents(self.pick(2, 1), size - 1, depth)
            callees = [self.fallible(callee) if catch else callee for callee in callees]
            meanwhile = self.pick(*KEYS) if self.one_in(4) else None
            op = {"op": "call", "agents": callees, "catch": catch, "meanwhile": meanwhile}
            keys["ops"].insert(self.pick(0, 1), op)
        if self.attended and self.one_in(6):
            keys["ops"].insert(self.pick(0, 1), {"op": "receive"})
        if self.attended and self.one_in(4):
            keys["ops"].append({"op": "broken", "every": self.pick(2, 1, 3)})
        if self.one_in(12):
            keys["ops"].append({"op": "flaky"})
            keys["attempts"] = 2
        if self.one_in(25):
            keys["ops"].append({"op": "fail", "every": self.pick(1, 2), "in_step": self.one_in(2)})
        return keys

    def op(self):
        match self.pick("set", "set", "set", "emit", "steps", "caught", "entity"):
            case "set":
                return {"op": "set", "key": self.pick(*KEYS), "wait": self.one_in(2)}
            case "emit":
                return {"op": "emit", "wait": self.one_in(2)}
            case "steps":
                return {"op": "steps", "count": self.pick(1, 2), "plain": self.one_in(3)}
            case "entity":
                return {"op": self.pick("ask", "tell", "sleep"), "seconds": self.pick(0, 0.01, 3600)}
        return {"op": "caught"}

    def llm(self, size, depth, handed=False):
        turns = [[self.tool_call() for _ in range(self.pick(2, 1))] for _ in range(self.pick(1, 0, 0, 1, 2))]
        keys = {"turns": turns, "max_concurrency": self.pick(16, 1), "refuses": self.one_in(30)}
        if size > 1 and self.one_in(2):
            return {**keys, "handoff": self.successor(size - 1, depth + 1)}
        if size > 1:
            callees = [{"agent": self.fallible(each)} for each in self.agents(self.pick(2, 1), size - 1, depth)]
            keys["turns"] = [callees + (turns[0][:1] if turns else [])]
        return {**keys, "memory": not handed and self.one_in(2)}

    def successor(self, size, depth):
        kind = self.pick("llm", "llm", "function", "parallel")
        keys = self.llm(size, depth, handed=True) if kind == "llm" else getattr(self, kind)(size, depth)
        return self.named(kind, **keys, save_as=self.pick(None, "notes"))

    def tool_call(self):
        tool = "write_once" if self.one_in(5) else "write"
        tool = "write_approved" if self.attended and self.one_in(3) else tool
        return {"tool": tool, "key": self.pick(*KEYS), "fails": self.one_in(6)}

    def sequence(self, size, depth):
        again = size > 2 and self.one_in(4)
        return {"steps": self.agents(self.pick(2, 3), size - again, depth), "again": again}

    def parallel(self, size, depth):
        join = self.pick("all", "all", "all", "settled", "first", 2)
        branches = self.agents({"first": 1, 2: 2}.get(join) or self.pick(2, 3), size - (join in ("first", 2)), depth)
        if join == "settled":
            branches = [self.fallible(branch) for branch in branches]
        elif join != "all":
            branches.insert(self.pick(0, 1, 2), self.loser())
        return {"branches": branches, "join": join}

    def map(self, size, depth):
        join = self.pick("all", "all", "all", "settled", "first", 2)
        if join in ("first", 2):
            wins = 1 if join == "first" else 2
            losing = [f"input[0] == {self.pick(*range(wins + 1))}", self.loser()]
            agent = self.named("router", routes=[losing], default=self.agent((size - 1) // wins, depth))
            return {"agent": agent, "items": wins + 1, "join": join}
        items, tolerated = self.pick(2, 2, 3, 3, 1, 0), self.pick(None, None, 1, 2)
        agent = self.agent(size // max(items, 1), depth)
        return {
            "agent": self.fallible(agent) if tolerated or join == "settled" else agent,
            "items": items,
            "join": join,
            "max_failures": tolerated,
            "max_concurrency": self.pick(1000, 1, 2),
            "collect": not self.one_in(6),
        }

    def stream(self, size, depth):
        items, join = self.pick(2, 3, 3, 5, 1, 0), self.pick("all", "settled", "settled")
        tolerated, agent = self.pick(None, None, 1, 2), self.agent(size // min(max(items, 1), 2), depth)
        source, sink = self.pick("async", "plain", None), self.pick("async", "plain")
        flaky = self.pick(None, None, None, "sink", source and "source")
        sink = None if source and flaky != "sink" and self.one_in(6) else sink
        return {
            "agent": self.fallible(agent) if tolerated or join == "settled" else agent,
            "items": items,
            "join": join,
            "max_failures": tolerated,
            "max_concurrency": self.pick(1, 2, 1000),
            "collect": bool(sink) and not self.one_in(6),
            "isolate": self.one_in(3),
            "source": source,
            "cursor_every": self.pick(0, 1, 2),
            "unreadable": self.pick(0, 1) if source and self.one_in(6) else None,
            "sink": sink,
            **({"flaky": [flaky, self.pick(1, 0, 2)], "attempts": 2} if flaky else {}),
        }

    def loop(self, size, depth):
        rounds, until = self.pick(2, 3), self.pick(None, "round == 2", *CONDITIONS)
        exhausted = "fail" if until and self.one_in(6) else "last"
        return {"body": self.agent(size // rounds, depth), "rounds": rounds, "until": until, "on_exhausted": exhausted}

    def router(self, size, depth):
        tests = [text for text in CONDITIONS if "output" not in text]
        routes = [[self.pick(*tests), self.agent(size - 1, depth)] for _ in range(self.pick(1, 2))]
        return {"routes": routes, "default": None if self.one_in(12) else self.agent(size - 1, depth)}

    def graph(self, size, depth):
        count = max(2, min(size, self.pick(4, 3, 5)))
        pairs = [pair for pair in itertools.combinations(range(count), 2) if self.one_in(2)]
        for node in range(count):
            if not any(node in pair for pair in pairs):
                pairs.append((0, node or 1))
        pairs = self.draw(st.permutations(pairs))
        edges = [[source, to, self.pick(*CONDITIONS) if self.one_in(4) else None] for source, to in pairs]
        return {"nodes": self.agents(count, size, depth), "edges": edges}


def determined(description):
    try:
        interpret(description)
    except Undetermined:
        return False
    return True


@st.composite
def _descriptions(draw, *, attended=False):
    drawing = Drawing(draw, attended=attended)
    root = drawing.agent(drawing.pick(4, 3, 5, 6), 0, "stream" if attended and drawing.one_in(2) else None)
    options = {"attended": True, "keeps_results": drawing.one_in(2)} if attended else {}
    return {"root": root, "input": drawing.pick(0, 1, "text", [2, {"a": None}]), **options}


descriptions = _descriptions().filter(determined)
"""Descriptions of runs that end, and whose outcome does not depend on timing."""
attended_descriptions = _descriptions(attended=True).filter(lambda it: "stream" in str(it) and determined(it))
"""The same for runs that have a streaming map, and that somebody has to answer and to mend."""


class World(set):
    """A run's `deps`. Its members are the keys of what has had its one failure."""

    def __init__(self):
        self.is_mended = False
        self.sources_begun = 0
        self.delivered = []


class PlannedError(Exception):
    """The failure that a description asks for."""


def plain_step(number):
    return digest(number)


async def async_step(number):
    return digest(number)


async def echo(ctx, message):
    return await ctx.step(async_step, message)


async def failing_step():
    raise PlannedError("in a step")


def fail_once(tried, key):
    if key not in tried:
        tried.add(key)
        raise PlannedError("only the first time")


async def flaky_step(tried, key):
    fail_once(tried, key)


async def broken_step(world):
    if not world.is_mended:
        raise PlannedError("until it is mended")


@tellask.tool(idempotent=True)
async def write(ctx, key: str, number: int, fails: bool) -> int:
    """Write to the state."""
    number = digest(number, dict(ctx.state))
    await ctx.set(key, contribution(key, number))
    if fails:
        raise PlannedError("in a tool")
    return number


@tellask.tool(idempotent=True, needs_approval=True)
async def write_approved(ctx, key: str, number: int, fails: bool) -> int:
    """Write to the state, once somebody has approved."""
    return await write(ctx, key, number, fails)


def write_once(ctx, key: str, number: int, fails: bool) -> int:
    """Write to the state, from a thread, and never again after a crash."""
    number = digest(number, dict(ctx.state))
    ctx.set(key, contribution(key, number))
    if fails:
        raise PlannedError("in a tool")
    return number


def perform(agent, ctx, input):
    """A function agent's body. It yields lists of futures, for a plain or an async driver to wait for."""
    seen = digest(agent["name"], input, dict(ctx.state))
    for op in agent["ops"]:
        got = []
        match op["op"]:
            case "set" | "emit":
                ack = ctx.set(op["key"], contribution(op["key"], seen)) if "key" in op else ctx.emit(seen)
                if op["wait"]:
                    yield [ack]
            case "steps":
                got = yield [ctx.step(plain_step if op["plain"] else async_step, seen + n) for n in range(op["count"])]
            case "caught":
                try:
                    yield [ctx.step(failing_step)]
                except PlannedError:
                    got = ["caught"]
            case "ask":
                got = yield [ctx.ask("echo", seen, key=seen % 2)]
            case "tell":
                yield [ctx.tell("echo", seen, key=seen % 2, after=op["seconds"])]
            case "sleep":
                yield [ctx.sleep(op["seconds"])]
            case "flaky":
                yield [ctx.step(flaky_step, ctx.deps, ctx.idempotency_key)]
            case "receive":
                yield [ctx.receive()]
            case "broken" if seen % op["every"] == 0:
                yield [ctx.step(broken_step, ctx.deps)]
            case "fail" if seen % op["every"] == 0:
                if op["in_step"]:
                    yield [ctx.step(failing_step)]
                raise PlannedError(agent["name"])
            case "hang":
                yield [asyncio.Event().wait()]
            case "call":
                calls = [ctx.call(callee["name"], seen + n) for n, callee in enumerate(op["agents"])]
                if key := op["meanwhile"]:
                    ctx.set(key, contribution(key, seen))
                if op["catch"]:
                    for each in calls:
                        try:
                            got += yield [each]
                        except tellask.CallError:
                            got.append("failed")
                else:
                    got = yield calls
        seen = digest(seen, got, dict(ctx.state))
    return seen


def function_of(agent):
    def plain(ctx, input):
        body = perform(agent, ctx, input)
        go_on, value = body.send, None
        while True:
            try:
                futures = go_on(value)
            except StopIteration as end:
                return end.value
            try:
                go_on, value = body.send, [future.get() for future in futures]
            except (PlannedError, tellask.CallError) as error:
                go_on, value = body.throw, error

    async def awaiting(ctx, input):
        body = perform(agent, ctx, input)
        go_on, value = body.send, None
        while True:
            try:
                futures = go_on(value)
            except StopIteration as end:
                return end.value
            try:
                go_on, value = body.send, await asyncio.gather(*futures) if futures[1:] else [await futures[0]]
            except (PlannedError, tellask.CallError) as error:
                go_on, value = body.throw, error

    return plain if agent["plain"] else awaiting


def source_of(agent):
    def plain(ctx, input):
        ctx.deps.sources_begun += 1
        every, first = agent["cursor_every"], 0 if ctx.cursor is None else ctx.cursor + 1
        for index in range(first, agent["items"]):
            if agent.get("flaky") == ["source", index]:
                fail_once(ctx.deps, (ctx.run, ctx.branch))
            cursor, error = index if every and not index % every else None, "torn" * (index == agent["unreadable"])
            yield tellask.Item([index, input], cursor, error=error or None)

    async def awaiting(ctx, input):
        for item in plain(ctx, input):
            yield item

    return {"plain": plain, "async": awaiting}.get(agent["source"])


def sink_of(agent):
    def plain(ctx, result):
        if agent.get("flaky") == ["sink", ctx.index]:
            fail_once(ctx.deps, (ctx.run, ctx.branch))
        ctx.deps.delivered.append((agent["name"], ctx.index, scrubbed(result)))

    async def awaiting(ctx, result):
        plain(ctx, result)

    return {"plain": plain, "async": awaiting}.get(agent["sink"])


def items_of(agent):
    return f"[{', '.join(f'[{index}, input]' for index in range(agent['items']))}]"


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def reply(agent, request):
    """The agent's next turn. It depends on the instruction, and on every prompt and result in the conversation."""
    heard, turn = [], 0
    for message in request.messages:
        if message.role == "user":
            heard.append(parsed(message.text))
            turn = 0
        elif message.role == "assistant":
            turn = 0 if any(each.name.startswith("transfer_to_") for each in message.calls) else turn + 1
        else:
            results = [part for part in message.content if not part.name.startswith("transfer_to_")]
            heard += ["failed" if part.is_error else parsed(part.text) for part in results]
    seen = digest(agent["name"], json.loads(request.instruction), heard)
    if turn < len(agent["turns"]):
        return tuple(
            call(each["agent"]["name"], input=seen + n)
            if "agent" in each
            else call(each["tool"], key=each["key"], number=seen + n, fails=each["fails"])
            for n, each in enumerate(agent["turns"][turn])
        )
    if agent["refuses"]:
        return tellask.ModelError("the description says so")
    return call(f"transfer_to_{agent['handoff']['name']}") if "handoff" in agent else f"answer {seen}"


def build(description):
    """The topology, and the model that plays its llm agents. A run needs a `World` as its `deps`."""
    specs, agents = {}, {}

    def add(agent):
        cls, keys = own_keys(agent)
        retry = tellask.Retry(attempts=agent["attempts"], backoff=0.001) if "attempts" in agent else None
        specs[agent["name"]] = cls(**keys, save_as=agent.get("save_as"), result=agent.get("result"), retry=retry)
        agents[agent["name"]] = agent
        return agent["name"]

    def own_keys(agent):
        match agent["kind"]:
            case "function":
                calls = [add(callee) for op in agent["ops"] for callee in op.get("agents", ())]
                edges = ["echo"] * any(op["op"] in ("ask", "tell") for op in agent["ops"])
                if edges:
                    specs.update(echo=tellask.Entity(agent="on_echo"), on_echo=tellask.Function(run=echo))
                return tellask.Function, {"run": function_of(agent), "calls": calls, "asks": edges, "tells": edges}
            case "llm":
                return tellask.LLM, {
                    "instruction": "{{ [state.notes, state.total] | tojson }}",
                    "prompt": "{{ [input] | tojson }}",
                    "tools": [write, write_once, write_approved],
                    "calls": [add(each["agent"]) for turn in agent["turns"] for each in turn if "agent" in each],
                    "hands_off_to": [add(agent["handoff"])] if "handoff" in agent else [],
                    "max_concurrency": agent["max_concurrency"],
                    "memory": agent.get("memory", False),
                }
            case "sequence":
                steps = [add(step) for step in agent["steps"]]
                return tellask.Sequence, {"steps": steps + steps[: agent["again"]]}
            case "parallel":
                return tellask.Parallel, {"branches": [add(each) for each in agent["branches"]], "join": agent["join"]}
            case "map" | "stream":
                options = {key: agent[key] for key in agent.keys() & {"max_failures", "max_concurrency", "collect"}}
                if agent["kind"] == "stream":
                    options |= {"source": source_of(agent), "sink": sink_of(agent), "isolate": agent["isolate"]}
                options |= {} if agent.get("source") else {"over": items_of(agent)}
                return tellask.Map, {"agent": add(agent["agent"]), "join": agent["join"], **options}
            case "loop":
                ending = {"until": agent["until"], "max_rounds": agent["rounds"], "on_exhausted": agent["on_exhausted"]}
                return tellask.Loop, {"body": add(agent["body"]), **ending}
            case "router":
                routes = [tellask.Route(when=when, to=add(to)) for when, to in agent["routes"]]
                return tellask.Router, {"routes": routes, "default": agent["default"] and add(agent["default"])}
        names = [add(node) for node in agent["nodes"]]
        edges = [tellask.Edge(source=names[source], to=names[to], when=when) for source, to, when in agent["edges"]]
        return tellask.Graph, {"edges": edges}

    topology = tellask.Topology(root=add(description["root"]), agents=specs, state=STATE)
    return topology, ScriptedModel(lambda request: reply(agents[request.agent], request))
