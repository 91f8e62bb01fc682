"""What a described topology must give, worked out one agent at a time from the documented rules.

It imports nothing of tellask. A branch's view is the tuple of the writes that it has seen, in the order of their
folding. Retries are left out: a planned failure comes back in each attempt, and a flaky step passes in its second.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field

from leaves import contribution, digest

CONDITIONS = {
    "state.total is odd": lambda state, output: state["total"] % 2 == 1,
    "state.notes | length > 0": lambda state, output: len(state["notes"]) > 0,
    "state.latest is undefined": lambda state, output: "latest" not in state,
    "output is number and output is even": lambda state, output: isinstance(output, int) and output % 2 == 0,
}
RESULTS = {
    "state.total": lambda state, input, output: state["total"],
    "[output, state.notes]": lambda state, input, output: [output, state["notes"]],
    "{'was': input, 'flag': state.get('flag')}": lambda state, input, output: {"was": input, "flag": state.get("flag")},
}
REDUCERS = {
    "notes": lambda old, value: [*old, value],
    "total": lambda old, value: old + value,
    "table": lambda old, value: old | value,
    "latest": lambda old, value: value,
    "chain": digest,
}
FIRST_STATE = {"notes": [], "total": 1, "table": {}}
_deliveries = ContextVar("deliveries")


class Undetermined(Exception):
    """The run never ends, or its outcome is up to timing."""


class Hangs(Undetermined):
    """This agent never ends, which does no harm if it loses a race."""


class Failed(Exception):
    """Its arguments are the types of error that may be reported. Timing chooses among them."""


@dataclass(frozen=True)
class Expected:
    status: str
    output: object
    state: dict
    errors: tuple = ()
    deliveries: tuple = field(default=(), repr=False)
    """All that a sink may get, each as the map's name, the item's index and the result."""


@dataclass(frozen=True, eq=False)
class Write:
    """A value for a key of the state, or for `("memory", agent)` what that agent heard."""

    key: object
    value: object
    saw: tuple = field(repr=False)


def interpret(description):
    _deliveries.set(deliveries := [])
    try:
        output, view = run(description["root"], description["input"], ())
    except Failed as failure:
        return Expected("failed", None, FIRST_STATE, failure.args, tuple(deliveries))
    return Expected("completed", output, state_of(view), (), tuple(deliveries))


def state_of(view):
    state = dict(FIRST_STATE)
    for write in view:
        if write.key in REDUCERS:
            state[write.key] = REDUCERS[write.key](state.get(write.key), write.value)
        elif isinstance(write.key, str):
            state[write.key] = write.value
    return state


def written(view, key, value):
    return (*view, Write(key, value, view))


def joined(*views):
    """Each write once, in the order given. Without a reducer, the writes that nobody replaced must agree."""
    view = tuple(dict.fromkeys(write for each in views for write in each))
    for key in ("flag", "plain"):
        writes = [write for write in view if write.key == key]
        standing = [write.value for write in writes if not any(write in other.saw for other in writes)]
        if any(value != standing[0] for value in standing):
            raise Failed("StateConflict")
        if len(standing) > 1 and "some error" in str(standing):
            raise Undetermined("whether these agree depends on the words of an error")
    return view


def outcome(work, *args):
    try:
        return work(*args)
    except (Failed, Hangs) as end:
        return end


def survivors(view, outcomes, tolerant):
    """The view after a join of those that completed."""
    errors = [error for each in outcomes if isinstance(each, Failed) for error in each.args]
    if any(isinstance(each, Hangs) for each in outcomes):
        raise Undetermined("it waits for an agent that never ends")
    merged = outcome(joined, view, *(each[1] for each in outcomes if isinstance(each, tuple)))
    if errors and not tolerant:
        raise Failed(*errors, *(merged.args if isinstance(merged, Failed) else ()))
    if isinstance(merged, Failed):
        raise merged
    return merged


def run(agent, input, view, *conversation):
    """The agent's output, and its view when it ends."""
    output, view = KINDS[agent["kind"]](agent, input, view, *conversation)
    if agent.get("result"):
        output = RESULTS[agent["result"]](state_of(view), input, output)
    return output, written(view, agent["save_as"], output) if agent.get("save_as") else view


def function(agent, input, view):
    seen = digest(agent["name"], input, state_of(view))
    for op in agent["ops"]:
        got = []
        match op["op"]:
            case "set":
                view = written(view, op["key"], contribution(op["key"], seen))
            case "steps":
                got = [digest(seen + n) for n in range(op["count"])]
            case "ask":
                got = [digest(seen)]
            case "caught":
                got = ["caught"]
            case "fail" | "broken" if seen % op["every"] == 0:
                raise Failed("PlannedError")
            case "hang":
                raise Hangs
            case "call":
                outcomes = [outcome(run, callee, seen + n, view) for n, callee in enumerate(op["agents"])]
                if key := op["meanwhile"]:
                    view = written(view, key, contribution(key, seen))
                view, got = survivors(view, outcomes, op["catch"]), outputs_of(outcomes, "failed")
        seen = digest(seen, got, state_of(view))
    return seen, view


def outputs_of(outcomes, failed):
    return [each[0] if isinstance(each, tuple) else failed for each in outcomes]


def tool_call(call, number, view):
    if "agent" in call:
        return run(call["agent"], number, view)
    if call["fails"]:
        raise Failed("PlannedError")
    number = digest(number, state_of(view))
    return number, written(view, call["key"], contribution(call["key"], number))


def llm(agent, input, view, handed=None):
    memory = ("memory", agent["name"])
    remembered = [item for write in view if write.key == memory for item in write.value]
    instruction = [state_of(view)["notes"], state_of(view)["total"]]
    heard = handed or [[input]]
    for calls in agent["turns"]:
        seen = digest(agent["name"], instruction, remembered + heard)
        outcomes = [outcome(tool_call, call, seen + n, view) for n, call in enumerate(calls)]
        view, heard = survivors(view, outcomes, tolerant=True), heard + outputs_of(outcomes, "failed")
    if agent["refuses"]:
        raise Failed("ModelError")
    if successor := agent.get("handoff"):
        return run(successor, input, view, *([heard] if successor["kind"] == "llm" else []))
    answer = f"answer {digest(agent['name'], instruction, remembered + heard)}"
    return answer, written(view, memory, heard) if agent["memory"] else view


def sequence(agent, input, view):
    for step in agent["steps"] + agent["steps"][: agent["again"]]:
        input, view = run(step, input, view)
    return input, view


def fan_out(agent, children, view):
    """The results by the children's indexes, and the view after the join."""
    outcomes = [outcome(run, child, input, view) for child, input in children]
    failures = sum(isinstance(each, Failed) for each in outcomes)
    join, allowed = agent["join"], agent.get("max_failures")
    if join not in ("all", "settled"):
        needed = 1 if join == "first" else join
        winners = {index: each for index, each in enumerate(outcomes) if isinstance(each, tuple)}
        if len(outcomes) - failures < needed:
            raise Failed("TooManyFailures")
        if len(winners) != needed:
            raise Undetermined("the race has too many winners, or waits for ever")
        return {index: each[0] for index, each in winners.items()}, survivors(view, winners.values(), tolerant=False)
    if allowed is not None and failures > allowed:
        raise Failed("TooManyFailures")
    view = survivors(view, outcomes, tolerant=join == "settled" or allowed is not None)
    return dict(enumerate(results_of(join, [input for _, input in children], outcomes))), view


def results_of(join, inputs, outcomes):
    if join != "settled":
        return outputs_of(outcomes, None)
    return [
        {"status": "completed", "input": input, "output": each[0], "error": None}
        if isinstance(each, tuple)
        else {"status": "failed", "input": input, "output": None, "error": "some error"}
        for input, each in zip(inputs, outcomes, strict=True)
    ]


def parallel(agent, input, view):
    results, view = fan_out(agent, [(branch, input) for branch in agent["branches"]], view)
    output = {agent["branches"][index]["name"]: result for index, result in results.items()}
    return next(iter(output.values())) if agent["join"] == "first" else output, view


def map_(agent, input, view):
    results, view = fan_out(agent, [(agent["agent"], [index, input]) for index in range(agent["items"])], view)
    output = list(results.values()) if agent.get("collect", True) else None
    return output[0] if agent["join"] == "first" else output, view


def stream(agent, input, view):
    """An item's conversations end with it, and under `isolate` so do its writes."""
    inputs, outcomes = [[index, input] for index in range(agent["items"])], []
    for index, item in enumerate(inputs):
        end = Failed("Unreadable") if index == agent["unreadable"] else outcome(run, agent["agent"], item, view)
        if isinstance(end, tuple):
            kept = (write for write in end[1][len(view) :] if isinstance(write.key, str) and not agent["isolate"])
            end = end[0], (*view, *kept)
        outcomes.append(end)
    for index, result in enumerate(results_of(agent["join"], inputs, outcomes)):
        _deliveries.get().append((agent["name"], index, result))
    failures, allowed = sum(isinstance(each, Failed) for each in outcomes), agent["max_failures"]
    end = outcome(survivors, view, outcomes, agent["join"] == "settled" or allowed is not None)
    errors = [*(end.args if isinstance(end, Failed) else ())]
    errors += ["TooManyFailures"] * (allowed is not None and failures > allowed)
    if errors:
        raise Failed(*errors, *["PlannedError"] * ("flaky" in agent))
    return {"items": len(inputs), "failed": failures} if agent["collect"] else None, end


def loop(agent, input, view):
    until = agent["until"]
    for round in range(1, agent["rounds"] + 1):
        input, view = run(agent["body"], input, view)
        if until == f"round == {round}" or (until in CONDITIONS and CONDITIONS[until](state_of(view), input)):
            return input, view
    if agent["on_exhausted"] == "fail":
        raise Failed("AgentError")
    return input, view


def router(agent, input, view):
    for when, to in agent["routes"]:
        if CONDITIONS[when](state_of(view), None) if when in CONDITIONS else when == f"input[0] == {input[0]}":
            return run(to, input, view)
    if agent["default"] is None:
        raise Failed("AgentError")
    return run(agent["default"], input, view)


def graph(agent, input, view):
    nodes, edges = agent["nodes"], agent["edges"]
    mentioned = list(dict.fromkeys(node for edge in edges for node in edge[:2]))
    sources = {node: [source for source, to, _ in edges if to == node] for node in mentioned}
    order = []
    while len(order) < len(mentioned):
        order.append(next(node for node in mentioned if node not in order and set(sources[node]) <= set(order)))

    outputs, writes, ancestors, taken, failures = {}, {}, {}, set(), {}

    def after(some):
        return joined(view, *(writes[node] for node in order if node in some and node in writes))

    def shaped(declared, present):
        if len(declared) == 1:
            return outputs.get(declared[0])
        return {nodes[node]["name"]: outputs[node] for node in present}

    for node in order:
        ancestors[node] = {each for source in sources[node] for each in (source, *ancestors[source])}
        arrived = [source for source in sources[node] if (source, node) in taken]
        if ancestors[node] & failures.keys() or (sources[node] and not arrived):
            continue
        try:
            before = after(ancestors[node])
            outputs[node], end = run(nodes[node], shaped(sources[node], arrived) if arrived else input, before)
        except Failed as failure:
            failures[node] = failure.args
            continue
        writes[node] = end[len(before) :]
        for source, to, when in edges:
            if source == node and (when is None or CONDITIONS[when](state_of(end), outputs[node])):
                taken.add((source, to))
    if failures:
        raise Failed(*(error for errors in failures.values() for error in errors))
    ends = [node for node in order if not any(source == node for source, _, _ in edges)]
    return shaped(ends, [node for node in ends if node in outputs]), after(order)


KINDS = {
    each.__name__.rstrip("_"): each for each in (function, llm, sequence, parallel, map_, stream, loop, router, graph)
}
