import asyncio
import json

import pytest
from cli_support import EXAMPLES
from support import completed, events, finish

import tellask
from tellask.testing import ScriptedModel, call

RESEARCH = tellask.load(EXAMPLES / "research/topology.yaml")
ACCEPT, REJECT = {"accepted": True, "feedback": ""}, {"accepted": False, "feedback": "Give an example."}


def last_text(request):
    return request.messages[-1].text


def team(**changes):
    """Two researchers each search, read the best match and report its title. Neither starts without the other."""
    both = asyncio.Barrier(2)

    async def search(request):
        await both.wait()
        return call("search", words=last_text(request))

    scripts = {
        "lead": [(call("researcher", input="with statement"), call("researcher", input="try finally")), last_text],
        "researcher": [
            search,
            lambda request: call("read", topic=next(iter(json.loads(last_text(request))))),
            lambda request: last_text(request).splitlines()[2],
        ],
        "writer": ["First draft.", "Second draft.", "Third draft."],
        "critic": lambda request: ACCEPT if "Second" in last_text(request) else REJECT,
    }
    return ScriptedModel(scripts | changes)


def test_researchers_read_in_parallel_and_the_writer_revises_until_the_critic_accepts(system):
    model = team()
    assert (
        completed(finish(system, RESEARCH, "How to clean up?", model=model))
        == "Second draft.\n\nTopics read: with, try"
    )
    *_, writer, critic = model.requests
    brief = 'Question: How to clean up?\n\nNotes: The "with" statement\nThe "try" statement'
    assert [m.text.strip() for m in writer.messages] == [brief, "First draft.", "Revise your answer: Give an example."]
    assert [m.text.strip() for m in critic.messages] == [f"{brief}\n\nDraft: Second draft."]


def test_a_draft_that_is_never_accepted_comes_with_the_objection(system):
    output = completed(finish(system, RESEARCH, "How?", model=team(critic=REJECT)))
    assert output == "Third draft.\n\nThe critic still objects: Give an example.\n\nTopics read: with, try"


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (call("search", words="zzzz"), "{}"),
        (call("search", words=""), "{}"),
        (call("read", topic="monads"), "There is no topic 'monads'. Use search to find one."),
        (call("read", topic="pass", page=0), "The pages of 'pass' go from 1 to 1."),
        (call("read", topic="pass", page=2), "The pages of 'pass' go from 1 to 1."),
    ],
)
def test_a_researcher_that_finds_nothing_is_told_so_and_leaves_no_source(system, mistake, told):
    result = finish(system, RESEARCH, "How?", model=team(researcher=[mistake, "Nothing."], critic=ACCEPT))
    assert completed(result) == "First draft.\n\nTopics read: none"
    assert events(system, result.session, "tool_returned")[0].content == (tellask.Text(told),)
