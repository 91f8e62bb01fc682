"""The official client against `tellask serve`, as a real process that is killed."""

import pytest
from front_end import FrontEnd
from support.provider import Answer, Call, Provider
from support.servers import Server

pytestmark = pytest.mark.browser

TOPOLOGY = """
name: travel
models:
  default: {{provider: anthropic, name: mock, base_url: "{url}", api_key_env: MOCK_KEY}}
agents:
  main: {{kind: sequence, steps: [plan, sum_up]}}
  plan: {{kind: parallel, branches: [flights, hotels]}}
  flights: {{kind: llm, instruction: flights, tools: ["booking:book"]}}
  hotels: {{kind: llm, instruction: hotels}}
  sum_up: {{kind: llm, instruction: sum_up}}
"""
BOOKING = """
import tellask

@tellask.tool(needs_approval=True)
def book(seats: int) -> str:
    "Book a flight."
    return f"booked {seats} seats"
"""


def respond(request):
    if request.instruction == "flights" and not request.results:
        return Answer("One moment.", calls=[Call("book", {"seats": 1})], thinking="There is one flight.")
    if request.instruction == "flights":
        return request.results[-1].splitlines()[-1]
    return "The Grand has rooms." if request.instruction == "hotels" else f"All set: {request.prompt}"


def test_parallel_subagents_and_an_edited_approval_that_is_answered_after_a_restart(node, tmp_path):
    def serve():
        return Server("travel.yaml", "--store", "runs.db", "--no-a2a", cwd=tmp_path, env={"MOCK_KEY": "key"})

    with Provider(respond) as provider:
        (tmp_path / "travel.yaml").write_text(TOPOLOGY.format(url=provider.spec("anthropic").base_url))
        (tmp_path / "booking.py").write_text(BOOKING)
        with serve() as server:
            ui = FrontEnd(node, f"{server.url}/ag-ui")
            ui.say("Oslo in May")
        agents = {each["name"]: each["subagentRunId"] for each in ui.of("SUBAGENT_STARTED")}
        assert {(each["subagentRunId"], each["content"]) for each in ui.messages[1:]} == {
            (agents["flights"], "There is one flight."),
            (agents["flights"], "One moment."),
            (agents["hotels"], "The Grand has rooms."),
        }
        assert [each["subagentRunId"] for each in ui.interrupts] == [agents["flights"]]
        with serve() as server:
            ui.url = f"{server.url}/ag-ui/travel"
            finished = ui.answer({"approved": True, "editedArgs": {"seats": 2}})
    assert [each["subagentRunId"] for each in ui.of("SUBAGENT_STARTED")] == [agents["plan"], agents["flights"]]
    assert ui.said == ["Oslo in May", finished["result"]]
    assert finished["result"] == 'All set: {"flights":"booked 2 seats","hotels":"The Grand has rooms."}'
    assert (len(provider.requests), sum(each["inputTokens"] for each in finished["usage"])) == (4, 20)
