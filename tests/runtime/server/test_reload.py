"""`tellask serve --reload`."""

import signal

import pytest
from support.servers import Server

STEPS = "async def main(ctx, _):\n    return [{!r}, (await ctx.receive()).data]\n"


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_edits_are_taken_up_on_the_same_port_and_waiting_runs_go_on(tmp_path, ending):
    steps, file = tmp_path / "steps.py", tmp_path / "t.yaml"
    steps.write_text(STEPS.format("old"))
    file.write_text(topology := "agents: {main: {kind: function, run: 'steps:main'}}")
    with Server("t.yaml", "--reload", "--no-a2a", cwd=tmp_path) as server:
        assert server.http.post("/runs?wait=true", json={"session": "s"}).json()["status"] == "waiting"
        if ending is signal.SIGTERM:
            steps.write_text(STEPS.format("new"))
            server.until("serving t at")
            server.http.post("/sessions/s/send", json={"data": "hi"}).raise_for_status()
            assert server.http.get("/sessions/s?wait=true").json()["output"] == ["new", "hi"]

            file.write_text(topology.replace("function", "funktion"))
            server.until("funktion")
            assert "cannot be loaded" in server.http.get("/sessions").json()["error"]["message"]
            file.write_text(f"name: renamed\n{topology}")
            server.until("serving renamed at")
            assert server.http.get("/v1/models").json()["data"][0]["id"] == "renamed"
        # This returns only once the child has ended too, since that holds the log's pipe.
        assert server.stop(ending) == (0 if ending is signal.SIGTERM else -signal.SIGKILL)
        assert not server._reader.is_alive()
    assert "Traceback" not in server.log
