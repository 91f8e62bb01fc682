"""Each topology on the page of patterns does what the page says."""

import asyncio
import re

import pytest
from cli_support import EXAMPLES
from support import completed, finish

import tellask
from tellask.testing import ScriptedModel, call

PAGE = (EXAMPLES.parent / "docs/patterns.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"^## ([^\n]+)\n.*?^```yaml\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


@pytest.fixture
def pattern(tmp_path):
    def load(heading):
        (tmp_path / "team.yaml").write_text(BLOCKS[heading])
        return tellask.load(tmp_path / "team.yaml")

    return load


def heard(model, agent):
    """The texts of each conversation that an agent sent."""
    return [[message.text for message in request.messages] for request in model.requests if request.agent == agent]


def last_text(request):
    return request.messages[-1].text


def together(count, reply):
    """A reply that comes only once so many requests are open at the same time."""
    barrier = asyncio.Barrier(count)

    async def respond(request):
        await barrier.wait()
        return reply(request)

    return respond


def test_every_block_on_the_page_has_a_test_here():
    assert list(BLOCKS) == ["Hub and spoke", "Hierarchy", "Pipeline", "Mesh", "Debate"]
    assert PAGE.count("```yaml") == len(BLOCKS)


def test_a_hubs_spokes_work_in_parallel_and_see_only_their_own_question(system, pattern):
    spoke = together(2, lambda request: f"{request.agent}: yes")
    asks = (call("legal", input="Allowed?"), call("finance", input="Cheap?"))
    model = ScriptedModel({"hub": [asks, last_text], "legal": spoke, "finance": spoke})
    assert completed(finish(system, pattern("Hub and spoke"), "Move?", model=model)) == "legal: yes\nfinance: yes"
    assert (heard(model, "legal"), heard(model, "finance")) == ([["Allowed?"]], [["Cheap?"]])
    assert {request.agent for request in model.requests if request.tools} == {"hub"}


def test_a_hierarchy_grows_a_tree_and_its_top_sees_only_the_reports(system, pattern):
    def delegate(request):
        return tuple(call("worker", input=f"{last_text(request)}{n}") for n in (1, 2, 3))

    model = ScriptedModel(
        {
            "director": [(call("manager", input="a"), call("manager", input="b")), "Go."],
            "manager": [delegate, lambda request: f"{last_text(request).count('did')} done"],
            "worker": lambda request: f"did {last_text(request)}",
        }
    )
    assert completed(finish(system, pattern("Hierarchy"), "Move?", model=model)) == "Go."
    assert sorted(heard(model, "worker")) == [["a1"], ["a2"], ["a3"], ["b1"], ["b2"], ["b3"]]
    assert heard(model, "director")[-1] == ["Move?", "", "3 done\n3 done"]


def test_a_hierarchy_pauses_when_its_budget_is_spent(system, pattern):
    model = ScriptedModel({"director": tellask.Reply((call("manager", input="a"),), usage=tellask.Usage(500_000, 1))})
    result = finish(system, pattern("Hierarchy"), "Move?", model=model)
    assert (result.status, result.error.type, len(model.requests)) == ("paused", "LimitReached", 1)


def test_each_step_of_a_pipeline_gets_the_output_of_the_one_before(system, pattern):
    model = ScriptedModel(lambda request: f"{request.agent}({last_text(request)})")
    output = completed(finish(system, pattern("Pipeline"), "bees", model=model))
    assert output == "edit(draft(Subject: bees\nOutline: outline(bees)))"


def test_a_mesh_passes_the_conversation_around_and_the_next_run_starts_with_whoever_had_it(system, pattern):
    def respond(request):
        wanted = next(message.text for message in reversed(request.messages) if message.role == "user")
        return f"{wanted} here" if request.agent == wanted else call(f"transfer_to_{wanted}")

    model, mesh = ScriptedModel(respond), pattern("Mesh")
    route = ["billing", "shipping", "sales", "shipping", "billing", "sales"]
    for wanted in route:
        assert completed(finish(system, mesh, wanted, model=model, session="s")) == f"{wanted} here"
    hops = zip(["sales", *route], route, strict=False)
    assert [request.agent for request in model.requests] == [agent for hop in hops for agent in hop]
    assert [message.text for message in model.requests[-1].messages if message.role == "user"] == route


def test_the_sides_of_a_debate_speak_at_once_and_see_only_earlier_rounds(system, pattern):
    side = together(2, lambda request: request.agent + ("1" if "[]" in last_text(request) else "2"))
    model = ScriptedModel({"pro": side, "con": side, "judge": "Pro wins."})
    assert completed(finish(system, pattern("Debate"), "Move?", model=model)) == "Pro wins."
    first, second = '{"pro": "pro1", "con": "con1"}', '{"pro": "pro2", "con": "con2"}'
    assert heard(model, "pro") == heard(model, "con") == [["Move?\nSo far: []"], [f"Move?\nSo far: [{first}]"]]
    assert heard(model, "judge") == [[f"Move?\nThe debate: [{first}, {second}]"]]
