"""What a topology may do, but probably does not mean. `tellask check` prints these, and loading ignores them."""

from collections.abc import Iterator

from ..specs import traits_of
from ..topology import Topology
from ..wording import listing
from . import digraphs


def warnings_of(topology: Topology) -> Iterator[str]:
    """Only an llm agent takes over a conversation. That is a surprise where the target leads to a model."""
    agents = topology.agents
    runs = digraphs.successors(
        ((name, other) for name, spec in agents.items() for other in (*spec.children, *getattr(spec, "calls", ()))),
        agents,
    )
    for name, spec in agents.items():
        for target in getattr(spec, "hands_off_to", ()):
            kind = agents[target].kind
            if traits_of(kind).converses:
                continue
            inside = {target, *digraphs.reachable(runs, [target])}
            blind = [n for n in sorted(inside) if (traits := traits_of(agents[n].kind)).converses or traits.remote]
            if blind:
                yield (
                    f"{name!r} hands off to the {kind} agent {target!r}, which gets only the first agent's input, so "
                    f"{listing(map(repr, blind))} will not see the conversation; hand off to an llm agent, or list "
                    f"{target!r} under 'calls' so that the model writes its input"
                )
