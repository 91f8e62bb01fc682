import json
from collections import Counter

from cli_support import EXAMPLES
from msgspec.structs import replace
from support import WAIT, completed, events, finish

import tellask
from tellask.runtime.files.inputs import read_input
from tellask.testing import ScriptedModel

BATCH = tellask.load(EXAMPLES / "batch/topology.yaml")
TICKETS = read_input(str(EXAMPLES / "batch/tickets.csv"), None, print, quiet=True)
IDS = [f"{n:03}" for n in range(1, 11)]


def label(request):
    text = request.messages[0].text
    answer = json.dumps({"topic": "billing" if "charged" in text else "other", "urgent": text.endswith("!")})
    return tellask.Reply((tellask.Text(answer),), usage=tellask.Usage(90, 10))


def with_model(**changes):
    return BATCH.replace(models={"default": replace(BATCH.models["default"], **changes)})


def test_every_row_is_labelled_under_the_rate_limit(system):
    result = finish(system, BATCH, TICKETS, model=ScriptedModel(label))
    output = completed(result)
    assert (output["topics"], output["failed"]) == ({"billing": 1, "other": 9}, [])
    assert [each["id"] for each in output["labels"]] == IDS
    assert output["labels"][6] == {"id": "007", "topic": "other", "urgent": True}
    # Ten requests at 600 a minute have nine gaps of 0.1 s. A slow machine only makes them longer.
    began, last = events(system, result.session, "fanned_out")[0], events(system, result.session, "model_called")[-1]
    assert last.time - began.time > 0.8


def test_a_spent_budget_pauses_the_run_and_a_higher_one_finishes_it_without_paying_twice(store):
    model, topology = ScriptedModel(label), with_model(rpm=None, max_concurrency=1)
    with tellask.System(store, {"default": model}) as system:
        paused = finish(system, topology.replace(limits=tellask.Limits(max_tokens=400)), TICKETS, session="s")
    assert (paused.status, paused.error.type, len(model.requests)) == ("paused", "LimitReached", 4)

    with tellask.System(store, {"default": model}) as system:
        result = system.resume(topology, "s").result().get(WAIT)
    assert [each["id"] for each in completed(result)["labels"]] == IDS
    assert list(Counter(request.branch for request in model.requests).values()) == [1] * 10
    assert result.usage.total_tokens == 1000


def test_a_row_whose_answers_never_fit_fails_alone(system):
    model = ScriptedModel(lambda r: {"topic": "gifts"} if "gift" in r.messages[0].text else label(r))
    output = completed(finish(system, with_model(rpm=None), TICKETS, model=model))
    assert [each["id"] for each in output["failed"]] == ["006"]
    assert len(output["labels"]) == 9
