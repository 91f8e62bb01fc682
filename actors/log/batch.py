"""Tells a run of `--each` or of an evaluation from others.

Its input only says where its records are, and its root is a map that was put above the topology's own. So whoever has
the plain topology must not resume it, even if no agent has started yet.
"""

from ...topology.topology import Topology
from .events import RunStarted

BATCH_DESCRIPTION = "Runs the topology for each record of a tellask batch."
"""That of the added map, which may have any name."""

_PREFIXES = (b'{"tellask":"batch",', b'{"tellask":"evaluation",')


def is_batch(started: RunStarted) -> bool:
    return started.message is None and bytes(memoryview(started.input_json)[:24]).startswith(_PREFIXES)


def runs_batches(topology: Topology) -> bool:
    return topology.root in topology.agents and topology.agents[topology.root].description == BATCH_DESCRIPTION
