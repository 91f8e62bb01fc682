"""A kind of agent needs only its spec and its entry in `KINDS` to be loaded, checked, drawn and described."""

from collections import abc
from typing import ClassVar

import pytest

from tellask import Function, Sequence, Topology, TopologyError, load
from tellask.topology.export.drawing import mermaid
from tellask.topology.export.file_schema import file_schema
from tellask.topology.specs import KINDS, Agent, AgentName, Callee, Traits


class Shell(Agent, frozen=True, kw_only=True):
    kind: ClassVar[str] = "shell"
    _traits = Traits(leaf=True)
    script: str
    calls: abc.Sequence[Callee] = ()


class Vote(Agent, frozen=True, kw_only=True):
    kind: ClassVar[str] = "vote"
    _traits = Traits(positional=True, runs_all=True)
    voters: abc.Sequence[AgentName]

    @property
    def children(self):
        return self.voters


class Pipeline(Sequence, frozen=True, kw_only=True):
    kind: ClassVar[str] = "pipeline"


@pytest.fixture(autouse=True)
def new_kinds(monkeypatch):
    for cls in (Shell, Vote, Pipeline):
        monkeypatch.setitem(KINDS, cls.kind, cls)


def echo(ctx, input):
    return input


AGENTS = {
    "poll": {"kind": "vote", "voters": ["a", "b"]},
    "a": {"kind": "shell", "script": "true", "calls": ["b"]},
    "b": {"kind": "function", "run": echo, "tells": ["a"]},
}


def test_new_kinds_are_loaded_and_the_root_is_found():
    topology = load({"agents": AGENTS})
    assert (topology.root, topology.agents["poll"]) == ("poll", Vote(voters=("a", "b")))


def test_a_kind_that_extends_another_keeps_its_own_class():
    topology = Topology(agents={"main": Pipeline(steps=["a"]), "a": Function(run=echo)})
    assert topology.agents["main"].kind == "pipeline"


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ({"poll": {"kind": "vote", "voters": ["c"]}}, "there is no agent 'c'"),
        ({"poll": {"kind": "vote", "voters": ["poll"]}}, "this makes a cycle"),
        ({"a": {"kind": "shell", "scrpt": "true"}}, "did you mean 'script'"),
        ({"b": Function(run=echo, tells=["poll"])}, "only function, llm, a2a, entity and shell agents can be told"),
    ],
)
def test_mistakes_in_new_kinds_are_reported(agents, message):
    with pytest.raises(TopologyError, match=message):
        load({"agents": AGENTS | agents})


def test_new_kinds_are_drawn_with_their_arrows():
    arrows = [line.strip() for line in mermaid(load({"agents": AGENTS})).splitlines() if "->" in line]
    assert arrows == ["n0 --> n1", "n0 --> n2", 'n1 -.->|"calls"| n2', 'n2 -.->|"tells"| n1']


def test_new_kinds_are_in_the_file_schema():
    definitions = file_schema()["definitions"]
    assert (definitions["Shell"]["required"], definitions["Vote"]["required"]) == (["script"], ["voters"])
