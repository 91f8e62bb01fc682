"""What `tellask check` says of a topology that loads."""

import pytest
from cli_support import project as project

AGENTS = """
root: triage
agents:
  triage:  {kind: llm, hands_off_to: [target]}
  billing: {kind: llm}
  echo:    {kind: function, run: "steps:echo"}
  nested:  {kind: loop, body: billing}
  target:  %s
"""


@pytest.mark.parametrize(
    ("target", "blind"),
    [
        ("{kind: sequence, steps: [echo, billing]}", "billing"),
        ("{kind: parallel, branches: [echo, nested]}", "billing"),
        ("{kind: map, agent: billing}", "billing"),
        ("{kind: router, routes: [{when: input, to: echo}], default: billing}", "billing"),
        ("{kind: graph, edges: [echo -> billing]}", "billing"),
        ("{kind: function, run: 'steps:echo', calls: [billing]}", "billing"),
        ("{kind: a2a, url: 'http://127.0.0.1:1'}", "target"),
    ],
)
def test_a_handoff_that_keeps_the_conversation_from_a_model_gets_a_warning(project, target, blind):
    project.write(AGENTS % target)
    ended = project.call("check", "t.yaml")
    assert (ended.status, ended.out) == (0, "t.yaml: ok, 5 agents\n")
    assert ended.err.startswith("t.yaml: warning: 'triage' hands off to the ")
    assert f"so {blind!r} will not see the conversation" in ended.err


@pytest.mark.parametrize("target", ["{kind: llm, calls: [nested]}", "{kind: sequence, steps: [echo]}"])
def test_a_handoff_to_an_llm_agent_or_to_plain_code_gets_none(project, target):
    project.write(AGENTS % target)
    assert project.call("check", "t.yaml").err == ""
