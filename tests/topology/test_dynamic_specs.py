"""Calls, handoffs, graphs, quorums and MCP servers, as a topology holds them."""

import pickle

import pytest
from rich.pretty import pretty_repr

from tellask import A2A, LLM, Function, Loop, Map, ModelSpec, Parallel, Sequence, Topology, TopologyError, load, tool
from tellask.topology.functions.tool_names import safe_name
from tellask.topology.specs import Edge, Graph, McpServer, McpTool

PRIVATE_URL = "http://me:sk-3@localhost/@team/v1?key=sk-4"


def work(ctx, input): ...


def look(path: str):
    """Look at a file."""


def leaves(names):
    return {name: LLM() for name in names}


def only_problem(**agents):
    with pytest.raises(TopologyError) as caught:
        Topology(agents=agents)
    [problem] = caught.value.problems
    return problem.message


def test_calls_and_handoffs_may_form_cycles_and_are_not_children():
    agents = {"main": LLM(calls=["main", "team"], hands_off_to=["team"]), "team": Sequence(steps=["main"])}
    main = Topology(agents=agents).agents["main"]
    assert (main.calls, main.hands_off_to, main.children) == (("main", "team"), ("team",), ())


@pytest.mark.parametrize(
    ("agents", "root"),
    [
        ({"worker": LLM(), "boss": Function(run=work, calls=["boss", "worker"])}, "boss"),
        ({"a": LLM(calls=["b"]), "b": LLM(calls=["a"]), "desk": LLM(hands_off_to=["b"])}, "desk"),
        ({"billing": LLM(hands_off_to=["main"]), "main": LLM(hands_off_to=["billing"])}, "main"),
        ({"spare": LLM(), "billing": LLM(hands_off_to=["main"]), "main": LLM(hands_off_to=["billing"])}, "main"),
        ({"team": Sequence(steps=["main"]), "main": LLM(calls=["team"])}, "main"),
        ({"main": LLM(), "boss": LLM(calls=["main"])}, "boss"),
    ],
)
def test_the_root_is_the_only_way_in_or_else_main(agents, root):
    assert Topology(agents=agents).root == root


def test_agents_that_lead_to_each_other_need_a_root():
    agents = {"help": LLM(), "triage": LLM(hands_off_to=["billing"]), "billing": LLM(calls=["triage", "help"])}
    assert only_problem(**agents) == "'root' is missing, and it could be 'triage' or 'billing'"
    assert Topology(root="billing", agents=agents).root == "billing"


@pytest.mark.parametrize("key", ["calls", "hands_off_to"])
def test_a_loops_round_does_not_reach_an_agent_through_a_call_or_a_handoff(key):
    message = only_problem(main=Loop(body="a"), a=LLM(**{key: ["b"]}), b=LLM(prompt="{{ round }}"))
    assert message == "agents.b.prompt: 'round' is available only in an agent that is inside a loop"


def test_a_tools_name_is_unique_across_functions_calls_and_handoffs():
    assert "two tools named 'look', from 'tools' and from 'calls'" in only_problem(
        main=LLM(tools=[look], calls=["look"]), look=LLM()
    )
    assert "two tools named 'transfer_to_a', from 'tools' and from 'hands_off_to'" in only_problem(
        main=LLM(tools=[tool(name="transfer_to_a")(look)], hands_off_to=["a"]), a=LLM()
    )
    assert "two tools named 'transfer_to_a', from 'calls' and from 'hands_off_to'" in only_problem(
        main=LLM(calls=["transfer_to_a"], hands_off_to=["a"]), a=LLM(), transfer_to_a=LLM()
    )


def test_a_handoffs_tool_has_at_most_64_characters():
    assert Topology(agents={"main": LLM(hands_off_to=["a" * 52]), "a" * 52: LLM()}).root == "main"
    assert only_problem(main=LLM(hands_off_to=["a" * 53]), **{"a" * 53: LLM()}).endswith("shorten this name to 52")


@pytest.mark.parametrize("join", ["all", "settled", "first", 1, 2])
def test_any_join_goes_with_a_parallel_and_with_max_failures(join):
    agents = {"main": Parallel(branches=["a", "each"], join=join), "each": Map(agent="a", join=join, max_failures=1)}
    checked = Topology(agents=agents | leaves("a")).agents
    assert (checked["main"].join, checked["each"].join) == (join, join)


def test_a_graph_holds_only_edges_whichever_way_they_were_written(tmp_path):
    (tmp_path / "t.yaml").write_text(
        "agents:\n  main:\n    kind: graph\n    edges:\n      - a -> b->c\n      - {from: a, to: c, when: output}\n"
        "  a: {kind: llm}\n  b: {kind: llm}\n  c: {kind: llm}\n"
    )
    edges = (Edge(source="a", to="b"), Edge(source="b", to="c"), Edge(source="a", to="c", when="output"))
    written = Graph(edges=["a -> b -> c", edges[2]])
    assert written.links == edges
    for topology in (load(tmp_path / "t.yaml"), Topology(agents={"main": written} | leaves("abc"))):
        assert topology.agents["main"].edges == topology.replace(name="again").agents["main"].links == edges


def test_a_graphs_children_are_in_topological_order_and_then_by_first_mention():
    assert Graph(edges=["e -> a", "d -> e", "c -> a", "d -> b"]).children == ("d", "e", "c", "a", "b")


def test_an_edge_sees_its_sources_output_and_a_loops_round():
    graph = Graph(edges=[Edge(source="a", to="b", when="output and input and task and state and round")])
    assert Topology(agents={"main": Loop(body="graph"), "graph": graph} | leaves("ab")).root == "main"


def test_a_very_long_chain_needs_no_recursion():
    names = [f"n{index}" for index in range(3000)]
    topology = Topology(agents={"all": Graph(edges=[" -> ".join(names)])} | leaves(names))
    assert (topology.root, topology.agents["all"].children) == ("all", tuple(names))


def test_a_server_runs_in_its_files_folder_also_after_replace(tmp_path):
    (tmp_path / "t.yaml").write_text(
        "mcp:\n  time: {command: [clock, 1.10], tools: {now: {idempotent: yes}}}\n  sub: {command: [x], cwd: sub}\n"
        "agents:\n  main: {kind: llm, tools: [mcp:time/now]}\n"
    )
    topology = load(tmp_path / "t.yaml").replace(name="again")
    assert topology.mcp == {
        "time": McpServer(command=("clock", "1.10"), cwd=str(tmp_path), tools={"now": McpTool(idempotent=True)}),
        "sub": McpServer(command=("x",), cwd=str(tmp_path / "sub")),
    }
    assert pickle.loads(pickle.dumps(topology.mcp)) == topology.mcp


def test_a_topologys_tools_are_only_the_functions():
    topology = Topology(mcp={"time": McpServer(command=["clock"])}, agents={"main": LLM(tools=["mcp:time", look])})
    assert topology.agents["main"].tools == ("mcp:time", look)
    assert [each.name for each in topology.tools["main"]] == ["look"]


@pytest.mark.parametrize(
    "spec",
    [
        McpServer(url=PRIVATE_URL, headers={"Key": "sk-1"}, env={"KEY": "sk-2"}),
        A2A(url=PRIVATE_URL, headers={"Key": "sk-1"}),
        ModelSpec(provider="openai", name="m", base_url=PRIVATE_URL, headers={"Key": "sk-1"}),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_a_spec_does_not_show_its_credentials(spec):
    for shown in (repr(spec), pretty_repr(spec, max_width=1000)):
        assert "sk-" not in shown
        assert "url='http://localhost/@team/v1'" in shown
        assert "headers={'Key': '...'}" in shown


def test_names_that_providers_refuse_become_safe_and_stay_apart():
    assert [safe_name(name) for name in ("get-time", "files.read", "a/b c")] == ["get-time", "files_read", "a_b_c"]
    hard = ["x" * 70 + "a", "x" * 70 + "b", "時間", "天気", ""]
    assert len({safe_name(name) for name in hard}) == 5
    assert [len(safe_name(name)) for name in hard] == [64, 64, 11, 11, 9]
