"""Finds the branches whose streamed text is the run's answer."""

from ....topology import specs
from ....topology.topology import Topology


def gives_the_output(topology: Topology, branch: str) -> bool:
    """Whether the text that this branch answers with becomes the run's output as it is.

    No trait says whether an agent passes a child's output on. For other kinds than these the answer is no, which is
    safe: the client gets no draft, and gets the output when the run ends.
    """
    names = branch.split("/")
    for name, child in zip(names, [*names[1:], None], strict=True):
        match topology.agents.get(name):  # Items, rounds, repeats and calls have a suffix, so they are not found.
            case specs.Sequence(result=None, steps=steps) if child == steps[-1] and steps.count(child) == 1:
                pass
            case specs.Router(result=None) if child is not None:
                pass
            case specs.LLM(result=None, output=output) if child is not None or output is None:
                pass
            case _:
                return False
    return True
