import json
from collections import Counter

import pytest
from cli_support import EXAMPLES
from msgspec.structs import replace
from support import WAIT, completed, events, finish

import tellask
from tellask.testing import ScriptedModel

BATCH = tellask.load(EXAMPLES / "batch/topology.yaml")
TICKETS = str(EXAMPLES / "batch/tickets.csv")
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


def read(system, tmp_path, data):
    (tmp_path / "rows.csv").write_bytes(data)
    return finish(system, tellask.Topology(agents={"rows": BATCH.agents["rows"]}), str(tmp_path / "rows.csv"))


@pytest.mark.parametrize(
    "data",
    [
        'id,text\n007,"Café; hot, please\nnow"'.encode(),
        'id,text\r\n007,"Café; hot, please\r\nnow"\r\n\r\n'.encode("utf-8-sig"),
        'sep=;\nID;Text;\n;;\n007;"Café; hot, please\nnow";\n'.encode(),
        'Tickets, May\n\ntext\tid\n"Café; hot, please\nnow"\t007\n'.encode("utf-16"),
    ],
    ids=["plain", "windows", "semicolons", "title-and-tabs"],
)
def test_a_file_reads_the_same_however_it_was_saved(system, tmp_path, data):
    assert completed(read(system, tmp_path, data)) == [{"id": "007", "text": "Café; hot, please\nnow"}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"id,text\n1,fine\n2,one, two\n", "line 3: a row needs an id and a text, quoted if it holds ','"),
        (b'id,text\n1,"never closed\n2,next\n', "line 3: unexpected end of data"),
        (b"id,text\n1\n", "line 2: a row needs an id and a text"),
        (b"number,message\n1,hello\n", "has no header with one column `id` and one column `text`"),
        (b"id,text\n1,caf\xe9\n", "is not in UTF-8"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(system, tmp_path, data, cause):
    error = read(system, tmp_path, data).error
    assert (cause in error.message, error.traceback) == (True, None)
