"""Release 0.1.0 logged all of a graph node's ancestors. Its runs go on beside nodes that log only the nearest."""

from pathlib import Path

import pytest
from graph import GRAPH
from support import WAIT, check_log, completed, events, survivor

import tellask

LINES = (Path(__file__).parent / "graph-0.1.0.jsonl").read_bytes().splitlines()


@pytest.mark.slow
def test_cut_after_each_append_a_graph_goes_on_and_retries_just_the_descendants_of_a_failure():
    for length in range(1, len(LINES) + 1):
        with tellask.System(survivor(LINES[:length])) as system:
            assert system.resume(GRAPH, "s", deps="old").result().get(WAIT).status == "waiting"
            run = system.resume(GRAPH, "s", deps="new", retry_failed=True)
            run.result().get(WAIT)
            run.send("go", "end")
            output = completed(run.result().get(WAIT))
            check_log(events(system, "s"))
        assert output == ["go", ["each by new", "a by new", "b by new", "aside by old", "c by new"]], length
