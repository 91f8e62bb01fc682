"""The life of a server's process: sharing, failing to start, dying, and closing."""

import asyncio
import os
import signal

import pytest
from mcp_support import begin, exists, failure, offered, pids, stub, told, use, using
from support import WAIT, completed

import tellask
from tellask import LLM, McpServer, Topology
from tellask.runtime.tools.mcp.address import Address
from tellask.runtime.tools.mcp.messages import ListTools
from tellask.testing import call


def test_sessions_share_one_process_and_their_calls_run_at_once(system, tmp_path):
    runs = [begin(system, using(stub(tmp_path), "hold"), call("hold")) for _ in range(20)]
    assert use(system, using(stub(tmp_path)), call("seen", text="hold", times=20), call("release"))[0] == ("ok", "20")
    assert [told(system, run) for run in runs] == [[("ok", "hold")]] * 20
    assert len(pids(tmp_path)) == 1


def test_a_server_starts_only_when_an_agent_that_uses_it_does(system, tmp_path):
    agents = {"main": LLM(), "spare": LLM(tools=["mcp:s"])}
    assert use(system, Topology(mcp={"s": stub(tmp_path)}, agents=agents)) == []
    assert not (tmp_path / "pids").exists()


def test_cancelling_a_run_cancels_its_call_and_keeps_the_connection(system, tmp_path):
    agent = using(stub(tmp_path))
    run = begin(system, agent, call("hold"))
    use(system, agent, call("seen", text="hold", times=1))
    run.cancel().get(WAIT)
    assert use(system, agent, call("seen", text="notifications/cancelled", times=1)) == [("ok", "1")]
    assert len(pids(tmp_path)) == 1


@pytest.mark.parametrize("victim", ["first", "second"])
def test_of_two_servers_one_dies_in_a_call_and_both_are_closed_from_another_task(tmp_path, victim):
    folders = {name: tmp_path / name for name in ("first", "second")}
    agents = {name: using(stub(folder)) for name, folder in folders.items()}
    [survivor] = set(folders) - {victim}
    for folder in folders.values():
        folder.mkdir()

    async def main():
        async with tellask.System("memory") as system:
            for agent in agents.values():
                completed(await begin(system, agent, call("pid")).result())
            held = begin(system, agents[survivor], call("hold"))
            turns = [call("hold"), call("die", times=1)], call("pid")
            results = await asyncio.to_thread(use, system, agents[victim], *turns)
            completed(await begin(system, agents[survivor], call("seen", text="hold", times=1)).result())
            stopped = held.result()

            async def close():
                await system.close()

            await asyncio.wait_for(asyncio.create_task(close()), WAIT)
            assert not any(exists(pid) for folder in folders.values() for pid in pids(folder))
            assert asyncio.all_tasks() == {asyncio.current_task()}
            return results, (await stopped).status

    (*lost, again), status = asyncio.run(main())
    for outcome, words in lost:
        assert outcome == "unknown"
        assert "the MCP server 's' was disconnected before it answered; its stderr ends with:\nout of memory" in words
    assert again == ("ok", str(pids(folders[victim])[1]))
    assert (len(lost), len(pids(folders[survivor])), status) == (2, 1, "interrupted")


def test_a_server_that_dies_while_idle_is_started_again_and_asked_for_its_tools(system, tmp_path):
    agent = using(stub(tmp_path))
    use(system, agent, call("grow", text="new"))
    assert "new" in offered(system, agent)
    os.kill(pids(tmp_path)[0], signal.SIGKILL)
    while "new" in offered(system, agent):  # Until the client has seen the end of its pipe.
        pass
    assert use(system, agent, call("pid")) == [("ok", str(pids(tmp_path)[1]))]


def test_a_program_that_does_not_exist_fails_the_agent(system, tmp_path):
    message = failure(system, using(McpServer(command=["./no-such-server"], cwd=str(tmp_path))))
    assert message == "the MCP server 's' could not be started: No such file or directory: ./no-such-server"


def test_a_server_that_exits_at_once_is_quoted_without_its_key_and_tried_again(system, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-secret")
    agent = using(stub(tmp_path, "exits", env={"KEY": "${SHOP_KEY}"}))
    for attempt in (1, 2):
        message = failure(system, agent)
        assert message.startswith("the MCP server 's' ended before it was ready; its stderr ends with:\n")
        assert message.endswith("noise \nbad key ${SHOP_KEY}")
        assert (len(message) < 2100, len(pids(tmp_path))) == (True, attempt)


def test_a_server_that_never_answers_fails_the_agent_and_is_ended(system, tmp_path):
    assert failure(system, using(stub(tmp_path, "mute", connect_timeout=0.3))) == (
        "the MCP server 's' did not answer within its connect_timeout of 0.3 s; "
        "its stderr ends with:\nwaiting for a login"
    )
    assert not exists(*pids(tmp_path))


def test_closing_does_not_wait_for_a_server_that_is_still_starting(tmp_path):
    os.mkfifo(tmp_path / "pids")
    system = tellask.System("memory")
    stopped = begin(system, using(stub(tmp_path, "mute", connect_timeout=600))).result()
    [pid] = pids(tmp_path)
    system.close().get(WAIT)
    assert (stopped.get(WAIT).status, exists(pid)) == ("interrupted", False)


@pytest.mark.slow
def test_a_server_that_ignores_the_end_of_its_input_is_killed(tmp_path):
    with tellask.System("memory") as system:
        use(system, using(stub(tmp_path, "lingers")))
    assert not exists(*pids(tmp_path))


def test_a_request_that_is_printed_shows_no_secret(monkeypatch):
    monkeypatch.setenv("KEY", "s3cret-value")
    servers = {
        "local": McpServer(command=["server"], env={"KEY": "${KEY}"}),
        "remote": McpServer(url="https://example.com/${KEY}", headers={"Authorization": "Bearer ${KEY}"}),
    }
    topology = Topology(mcp=servers, agents={"main": LLM(tools=["mcp:local", "mcp:remote"])})
    for name in servers:
        address = Address.of(name, topology.mcp[name])
        assert "s3cret" not in f"{ListTools('id', address)!r} {list(address.__rich_repr__())}"
