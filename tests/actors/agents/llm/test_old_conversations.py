"""Conversations and runs that the first release stored go on."""

import json
import shutil
from pathlib import Path

import pytest
from support import WAIT, check_log, completed, events, finish, survivor, topology
from support.provider import PROTOCOLS, Provider

import tellask
from tellask.testing import ScriptedModel, call

GOLDEN = Path(__file__).parents[3] / "contract" / "golden" / "format1.db"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_conversation_in_an_old_store_goes_on(tmp_path, protocol):
    with Provider("Fine.") as provider, tellask.System(shutil.copy(GOLDEN, tmp_path)) as system:
        result = finish(
            system, topology(clerk=tellask.LLM()), "And?", session="finished", model=provider.spec(protocol)
        )
    assert (completed(result), provider.requests[0].results) == ("Fine.", ["refunded 30", "refunded 70"])


@pytest.mark.parametrize(
    ("text", "finish_reason"),
    [("<think>hmm</think>", "stop"), ("<think>long", "length"), ('I think {"label": "draft"}, but wait.', "stop")],
)
def test_an_answer_that_was_rejected_stays_rejected_though_it_would_be_read_otherwise_now(text, finish_reason):
    charged = []

    def charge() -> None:
        """Charge the card."""
        charged.append(True)

    agents, store = topology(main=tellask.LLM(tools=[charge], output=dict[str, str])), tellask.open_store("memory")
    model = ScriptedModel({"main": ["DRAFT", call("charge"), {"label": "final"}]})
    with tellask.System(store) as system:
        finish(system, agents, session="s", model=model)
        (returned,) = events(system, "s", "tool_returned")
    said = f'{json.dumps(text)}}}],"finish":"{finish_reason}"'.encode()
    lines = [line.replace(b'"DRAFT"}],"finish":"stop"', said) for line in store.read("s", 0, returned.seq)]
    with tellask.System(survivor(lines), {"default": model}) as system:
        assert events(system, "s", "model_replied")[0].content[0].text == text
        assert (completed(system.resume(agents, "s").result().get(WAIT)), charged) == ({"label": "final"}, [True])
        check_log(events(system, "s"))
