"""Parts that the tests of MCP tools share."""

import os
import sys
from pathlib import Path

from support import WAIT, check_conversation, check_log, completed, events

from tellask import LLM, McpServer, Topology
from tellask.testing import ScriptedModel

STUB = str(Path(__file__).with_name("mcp_stub.py"))


def stub(folder, *manner, **options):
    return McpServer(command=[sys.executable, "-S", STUB, *manner], cwd=str(folder), **options)


def using(server, *tools):
    """One agent with the named tools of a server called `s`, or with all of them."""
    return Topology(mcp={"s": server}, agents={"main": LLM(tools=[f"mcp:s/{name}" for name in tools] or ["mcp:s"])})


def script(*turns):
    return {"default": ScriptedModel({"main": [*turns, "Done."]})}


def begin(system, topology, *turns, **options):
    return system.start(topology, "Go.", models=script(*turns), **options)


def told(system, run):
    """The status and the text of each call's result, once the run has completed."""
    result = run.result().get(WAIT)
    completed(result)
    check_log(events(system, result.session))
    returned = sorted(events(system, result.session, "tool_returned"), key=lambda event: event.index)
    return [(event.status, "".join(getattr(part, "text", "") for part in event.content)) for event in returned]


def use(system, topology, *turns):
    return told(system, begin(system, topology, *turns))


def last_request(system, topology, *turns):
    models = script(*turns)
    completed(system.start(topology, "Go.", models=models).result().get(WAIT))
    request = models["default"].requests[-1]
    check_conversation(request.messages)
    return request


def offered(system, topology):
    return [tool.name for tool in last_request(system, topology).tools]


def failure(system, topology):
    result = begin(system, topology).result().get(WAIT)
    assert result.status == "failed"
    return result.error.message


def pids(folder):
    """Every process that the stub has had in this folder."""
    return [int(line) for line in (folder / "pids").read_text().split()]


def exists(pid):
    """True also of a process that has ended but has not been reaped."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
