from contextlib import closing

import pytest
from remote_agent import RemoteAgent
from support import WAIT, completed, events, topology

from tellask import A2A
from tellask.testing import Departure, replay


def test_a_replay_never_contacts_a_remote_agent(system):
    with closing(RemoteAgent()) as remote:
        flow = topology(main=A2A(url=remote.url))
        run = system.start(flow, "ask", session="s")
        assert run.result().get(WAIT).status == "waiting"
        run.send("blue").get(WAIT)
        assert completed(run.result().get(WAIT)) == "blue"
        log, before = events(system, "s"), len(remote.requests)
        for end in range(1, len(log) + 1):
            replay(flow, log[:end])
        with pytest.raises(Departure, match="the output of main differs"):
            replay(topology(main=A2A(url=remote.url, result="[output]")), log)
        assert len(remote.requests) == before
