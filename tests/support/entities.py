"""Parts that the tests of entities share."""

import tellask
from support import WAIT, check_log, events
from tellask import Entity, Function


def entities(root=None, name="shop", state=None, limits=None, schedules=None, **agents):
    """A topology in which a bare function is a function agent. `Handler(...)` stands for an entity and its handler."""
    specs = {}
    for each, spec in agents.items():
        if isinstance(spec, Handler):
            specs[each], specs[f"on_{each}"] = Entity(agent=f"on_{each}", **spec.options), spec.agent
        else:
            specs[each] = Function(run=spec) if callable(spec) else spec
    limits, schedules = limits or tellask.Limits(), schedules or {}
    return tellask.Topology(name=name, root=root, agents=specs, state=state or {}, limits=limits, schedules=schedules)


class Handler:
    def __init__(self, run, asks=(), tells=(), retry=None, timeout=None, **options):
        is_function = callable(run)
        self.agent = Function(run=run, asks=asks, tells=tells, retry=retry, timeout=timeout) if is_function else run
        self.options = options


async def collect(ctx, message):
    """Keeps its messages, and answers with their number. It fails on "boom"."""
    await ctx.set("seen", seen := [*ctx.state.get("seen", []), message])
    if message == "boom":
        raise ValueError("it went off")
    return len(seen)


def seen(system, ref):
    system.idle().get(WAIT)
    return ref.state().get(WAIT).get("seen", [])


def check_logs(system):
    logs = {info.session: events(system, info.session) for info in system.sessions().get(WAIT)}
    for log in logs.values():
        check_log(log)
    assert tellask.testing.check_messages(logs) == {}
