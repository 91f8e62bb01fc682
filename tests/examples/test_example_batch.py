import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from cli_support import EXAMPLES, project  # noqa: F401
from support.provider import Answer, Provider

BATCH = ["run", "topology.yaml", "--each", "tickets.csv", "--output", "out.jsonl"]
TOPICS = {"charged": "billing", "invoice": "billing", "parcel": "shipping", "checkout": "bug"}


def agent_of(request):
    return {"Classify": "classify", "You": "reply", "Score": "judge"}[request.instruction.split()[0]]


def respond(request):
    """Short replies are worse, for parcels."""
    prompt = request.prompt
    if agent_of(request) == "classify":
        topic = next((topic for word, topic in TOPICS.items() if word in prompt), "other")
        text = json.dumps(
            {"topic": "lamps" if "crushed" in str(request.messages) else topic, "urgent": prompt.endswith("!")}
        )
    elif agent_of(request) == "reply":
        text = "It comes today." if "one sentence" in request.instruction else "Sorry. We will look into it."
    else:
        text = json.dumps({"reason": "As asked.", "score": int("parcel" not in prompt or "today" not in prompt)})
    return Answer(text, input_tokens=90, output_tokens=10, piece=100)


def edit(old, new):
    text = Path("topology.yaml").read_text()
    assert old in text
    Path("topology.yaml").write_text(text.replace(old, new))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def provider(project, no_developer_settings, monkeypatch):  # noqa: F811
    shutil.copytree(EXAMPLES / "batch", ".", dirs_exist_ok=True)
    edit("rpm: 600, ", "")
    with Provider(respond) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        yield provider


def test_the_readmes_loop_pays_only_for_what_changed_and_finds_what_got_worse(project, provider):  # noqa: F811
    Path("tickets.csv").write_text(Path("tickets.csv").read_text().replace("crushed", "dented"))
    commands, ended, asked = re.findall(r"^tellask (.*)", Path("README.md").read_text(), re.MULTILINE), [], []
    for command in commands:
        if "--session v2" in command:
            edit("Reply to the customer.", "Reply to the customer in one sentence.")
        before = len(provider.requests)
        ended.append(project.call(*shlex.split(command)))
        asked.append(sorted(map(agent_of, provider.requests[before:])))
    assert [each.status for each in ended] == [0, 0, 0, 0, 1, 0]
    assert asked == [["classify"] * 10 + ["reply"] * 10, [], ["judge"] * 6, ["reply"] * 10, [], ["judge"] * 6]
    assert lines("v2.jsonl")[6]["output"] == {"topic": "other", "urgent": True, "reply": "It comes today."}
    assert ended[1].out.startswith("mean      1.000")
    assert "in one sentence" in ended[4].out
    assert "1 worse, 0 better" in ended[5].out
    assert "case 2 (1 -> 0)" in ended[5].out
    assert "It comes today." in Path("report.html").read_text()


def test_a_spent_budget_pauses_it_and_a_row_whose_answers_never_fit_fails_alone(project, provider):  # noqa: F811
    edit("max_tokens: 100000", "max_tokens: 400")
    paused = project.call(*BATCH, "--concurrency", 1)
    assert (paused.status, len(provider.requests)) == (3, 4)
    edit("max_tokens: 400", "max_tokens: 100000")
    assert project.call(*paused.hint).status == 1
    assert [line["input"]["id"] for line in lines("out.jsonl") if line["error"]] == ["005"]
    assert (len(lines("out.jsonl")), len(provider.requests)) == (10, 9 * 2 + 3)
