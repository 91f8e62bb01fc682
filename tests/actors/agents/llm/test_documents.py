"""PDFs, and files that a model cannot take: they are refused or named, and never sent as base64 text."""

import base64
import json

import pytest
from support import WAIT, Gate, completed, events, finish, topology
from support.provider import PROTOCOLS, Answer, Call, Provider, Status

import tellask
from tellask import LLM, Document, Image
from tellask.runtime.a2a.client import parts as calling
from tellask.runtime.a2a.server import parts as serving
from tellask.testing import ScriptedModel
from tellask.topology.values import decode, encode

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
PDF, PNG = b"%PDF-1.7 a contract" * 3, b"\x89PNG\r\n\x1a\n a picture" * 3
BASE64 = base64.b64encode(PDF).decode()
CONTRACT, ADDRESS = Document.from_bytes(PDF, "contract"), "https://example.com/terms.pdf"


async def fetch() -> dict:
    """Fetch the files."""
    return {"signed": CONTRACT, "photo": Image.from_bytes(PNG)}


@each_protocol
def test_a_document_reaches_the_model_from_the_input_and_from_a_tool_and_is_remembered(store, protocol):
    with Provider(Answer(calls=[Call("fetch")]), "Read.") as provider:
        for input in ({"draft": CONTRACT}, "Again."):
            with tellask.System(store) as system:
                agents = topology(main=LLM(tools=[fetch]))
                assert completed(finish(system, agents, input, session="s", model=provider.spec(protocol))) == "Read."
    first, _, last = provider.requests
    assert (first.prompt, first.documents, "contract" in str(first.body)) == ('{"draft":"[document 1]"}', [PDF], True)
    assert last.results == ['{"signed":"[document 1]","photo":"[image 1]"}']
    assert (last.documents, last.images, provider.rejections) == ([PDF, PDF], [PNG], [])


@each_protocol
def test_a_document_at_an_address_is_fetched_by_the_provider_or_named(system, protocol):
    with Provider("Read.") as provider:
        completed(finish(system, topology(main=LLM()), Document(url=ADDRESS), model=provider.spec(protocol)))
    (sent,) = provider.requests
    named = protocol == "openai"
    assert (sent.documents, sent.prompt) == (
        ([], f"[document at {ADDRESS}, not shown]") if named else ([ADDRESS], "[document 1]")
    )


def text_only(request):
    if request.documents:
        return Status(400, "unsupported content[].type")
    if request.images:
        return Status(500, "image input is not supported - hint: you may need to provide the mmproj")
    return "Read." if request.results else Answer(calls=[Call("fetch")])


def test_a_tools_files_that_the_model_refuses_are_named_and_the_conversation_goes_on(system):
    with Provider(text_only) as provider:
        for _ in range(2):
            result = finish(system, topology(main=LLM(tools=[fetch])), session="s", model=provider.spec(max_retries=0))
            assert completed(result) == "Read."
    assert len(events(system, "s", "model_failed")) == 2
    (told,) = provider.requests[-1].results
    assert "[document contract of type application/pdf, not shown: the model cannot take it][image of" in told


def test_a_file_in_the_prompt_that_the_model_refuses_fails_the_agent(system):
    with Provider(text_only) as provider:
        error = finish(system, topology(main=LLM()), CONTRACT, model=provider.spec()).error
    assert (error.type, "unsupported content" in error.message, len(provider.requests)) == ("ModelError", True, 1)


@pytest.mark.parametrize(
    "words", ["Output of tool call should be 'Input text'", "At least one of the image dimensions exceed 8000 pixels"]
)
def test_a_refusal_of_a_file_in_any_words_is_mended(system, words):
    with Provider(lambda request: Status(400, words) if request.images else text_only(request)) as provider:
        assert completed(finish(system, topology(main=LLM(tools=[fetch])), model=provider.spec())) == "Read."


def test_the_prompts_file_is_not_left_out_after_a_corrected_answer(system):
    with Provider("no JSON", text_only, "[1]") as provider:
        result = finish(system, topology(main=LLM(output=list[int])), CONTRACT, model=provider.spec())
    assert (result.status, len(provider.requests)) == ("failed", 2)


def test_files_that_were_not_the_cause_of_a_refusal_are_sent_again(system):
    with Provider(
        lambda request: Status(400, "Could not process image") if b"GIF8" in request.images else "Seen."
    ) as provider:
        inputs = Image.from_bytes(PNG), Image.from_bytes(b"GIF8"), "And the first?"
        results = [finish(system, topology(main=LLM()), each, session="s", model=provider.spec()) for each in inputs]
    assert ([result.status for result in results], provider.requests[-1].images) == (
        ["completed", "failed", "completed"],
        [PNG],
    )


def test_the_file_of_an_earlier_run_is_named_for_a_model_that_cannot_take_it(system):
    with Provider("Read.", lambda request: text_only(request) if request.documents else "Fine.") as provider:
        for input in (CONTRACT, "And now?"):
            completed(finish(system, topology(main=LLM()), input, session="s", model=provider.spec()))
    assert "not shown" in provider.requests[-1].messages[0]["content"]


def first_request(system, input, **agent):
    model = ScriptedModel({"main": "Read."})
    completed(finish(system, topology(main=LLM(**agent)), input, model=model, state={"kept": CONTRACT}))
    return model.requests[0]


def test_a_file_in_the_task_or_the_state_is_named(system):
    asked = first_request(system, [Image.from_bytes(PNG)], instruction="{{ state.kept }}", prompt="{{ task }}")
    assert json.loads(asked.instruction)["data"] == f"[{len(PDF)} bytes, not shown]"
    assert json.loads(asked.messages[0].text)[0]["data"] == f"[{len(PNG)} bytes, not shown]"


def test_a_file_in_a_message_is_named(system):
    gate = Gate()

    async def reply(request):
        await gate.wait()
        return request.messages[-1].text

    run = system.start(topology(main=LLM()), models={"default": ScriptedModel(reply)})
    gate.reached()
    run.send(CONTRACT).get(WAIT)
    gate.open()
    assert json.loads(completed(run.result().get(WAIT)))["data"] == f"[{len(PDF)} bytes, not shown]"


def test_a_file_from_a2a_is_attached_if_it_is_a_pdf_and_else_named(system):
    files = [
        {"type": "file", "media_type": kind, "filename": "a", "data": BASE64}
        for kind in ("application/pdf", "audio/wav")
    ]
    (prompt,) = first_request(system, files).messages
    assert [each["data"] for each in json.loads(prompt.text)] == ["[document 1]", f"[{len(PDF)} bytes, not shown]"]
    assert prompt.content[1:] == (Document.from_bytes(PDF, "a"),)


@pytest.mark.parametrize(
    "record", [{"type": "document", "url": ADDRESS}, {"type": "file", "media_type": "x", "data": "approved"}]
)
def test_a_users_own_record_of_a_like_shape_stays_data(system, record):
    (prompt,) = first_request(system, record).messages
    assert (json.loads(prompt.text), len(prompt.content)) == (record, 1)


def test_a_file_is_named_whatever_its_name_holds(system):
    file = {"type": "file", "filename": 'a{1}".zip', "media_type": "application/zip", "data": BASE64}
    assert json.loads(first_request(system, file).messages[0].text) == file | {"data": f"[{len(PDF)} bytes, not shown]"}


def test_a_document_goes_over_a2a_as_a_file():
    marker, sent = calling.parts_of(encode({"signed": CONTRACT}))
    (served,) = serving.parts_of(decode(encode(CONTRACT)))
    assert marker.HasField("data")
    assert {(part.raw, part.media_type, part.filename) for part in (sent, served)} == {
        (PDF, "application/pdf", "contract")
    }


def test_what_is_not_a_pdf_is_refused():
    with pytest.raises(ValueError, match="not a PDF"):
        Document.from_bytes(b"PK\x03\x04")
    with pytest.raises(TypeError, match="as bytes"):
        Document.from_bytes("contract.pdf")
    with pytest.raises(ValueError, match="application/pdf"):
        Document("text/plain", BASE64)
