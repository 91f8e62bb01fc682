"""Images, from a run's input or a tool to the body that a provider receives."""

import base64
import json
from dataclasses import dataclass
from itertools import permutations

import pytest
from support import completed, events, finish, topology
from support.provider import PROTOCOLS, Answer, Call, Provider

import tellask
from tellask import LLM, Image, Text

PNG, JPEG, GIF, WEBP = b"\x89PNG\r\n\x1a\n\xfb\xff", b"\xff\xd8\xff\xe0\0", b"GIF89a\0", b"RIFF\n\0\0\0WEBPVP8 "
ADDRESS = "https://example.com/cat.png"
PICTURE = Image.from_bytes(PNG)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def sent(system, protocol):
    """Run some agents against a provider, and give the last request that it received."""

    def run(input, *script, **agents):
        with Provider(*script, "Seen.") as provider:
            result = finish(system, topology(**agents or {"main": LLM()}), input, model=provider.spec(protocol))
        assert (completed(result), provider.rejections) == ("Seen.", [])
        return provider.requests[-1]

    return run


def test_an_input_that_is_an_image_is_attached(sent):
    request = sent(PICTURE)
    assert (request.prompt, request.images) == ("[image 1]", [PNG])


def test_images_anywhere_in_the_input_are_numbered_and_attached_in_order(sent):
    request = sent({"ask": "Same?", "shots": [{"old": PICTURE}, Image(url=ADDRESS)], "again": PICTURE})
    assert request.prompt == '{"ask":"Same?","shots":[{"old":"[image 1]"},"[image 2]"],"again":"[image 3]"}'
    assert request.images == [PNG, ADDRESS, PNG]


def test_templates_see_a_marker_and_images_that_they_leave_out_are_attached_too(sent):
    main = LLM(instruction="You get {{ input.a }}.", prompt="Is {{ input.b }} a cat?")
    request = sent({"a": PICTURE, "b": Image.from_bytes(GIF), "c": Image(url=ADDRESS)}, main=main)
    assert (request.instruction, request.prompt) == ("You get [image 1].", "Is [image 2] a cat?")
    assert request.images == [PNG, GIF, ADDRESS]


@dataclass
class Claim:
    photo: Image


def test_an_image_passes_through_function_agents_as_data_or_as_its_type(sent):
    def plain(ctx, photo):
        assert photo == {"type": "image", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
        return {"photo": photo}

    def typed(ctx, claim: Claim):
        assert claim.photo == PICTURE
        return [claim, Image.from_bytes(JPEG)]

    request = sent(
        PICTURE, main=tellask.Sequence(steps=["plain", "typed", "look"]), plain=plain, typed=typed, look=LLM()
    )
    assert (request.prompt, request.images) == ('[{"photo":"[image 1]"},"[image 2]"]', [PNG, JPEG])


def photo() -> Image:
    """Take a photo."""
    return PICTURE


def count() -> int:
    """Count the pages."""
    return 2


def pages() -> list[Text | Image]:
    """Scan the pages."""
    return [Text("Front"), Image.from_bytes(JPEG), Text("Back"), Image(url=ADDRESS)]


def test_each_image_from_a_turn_of_several_calls_is_tied_to_its_call(sent, protocol):
    calls = Answer(calls=[Call("photo"), Call("count"), Call("pages")])
    request = sent("Look.", calls, main=LLM(tools=[photo, count, pages]))
    assert request.images == [PNG, JPEG, ADDRESS]
    last = request.messages[-1]["content"]
    if protocol == "anthropic":
        assert request.results == ["[image 1]", "2", "FrontBack"]
        assert [part["type"] for part in last[0]["content"]] == ["text", "image"]
        assert [part["type"] for part in last[2]["content"]] == ["text", "image", "text", "image"]
    elif protocol == "responses":
        assert request.results == ["[image 1]", "2", "FrontBack"]
        assert [part["type"] for part in last] == ["text", "image_url", "text", "image_url"]
    else:
        assert request.results == ["[image 1]", "2", "Front\nBack"]
        assert [message["role"] for message in request.messages[2:]] == ["tool", "tool", "tool", "user"]
        first, _, third = (call["id"] for call in request.messages[1]["tool_calls"])
        assert [part.get("text") for part in last] == [
            *(f"Image 1 of the call {first} to photo:", None),
            *(f"Image 1 of the call {third} to pages:", None),
            *(f"Image 2 of the call {third} to pages:", None),
        ]


def test_a_called_agent_can_answer_with_an_image(sent):
    calls = Answer(calls=[Call("draw", {"input": "a cat"})])
    request = sent("Draw.", calls, main=LLM(calls=["draw"]), draw=lambda ctx, subject: {subject: PICTURE})
    assert (request.results, request.images) == (['{"a cat":"[image 1]"}'], [PNG])


def test_images_go_with_a_conversation_that_is_handed_off(sent):
    calls = Answer(calls=[Call("pages"), Call("transfer_to_expert")])
    request = sent(PICTURE, calls, main=LLM(tools=[pages], hands_off_to=["expert"]), expert=LLM(instruction="Judge."))
    assert (request.instruction, request.images) == ("Judge.", [PNG, JPEG, ADDRESS])


@pytest.mark.parametrize(("before", "after"), list(permutations(PROTOCOLS, 2)))
def test_memory_keeps_images_across_a_restart_and_a_change_of_protocol(tmp_path, before, after):
    agent = topology(main=LLM(tools=[pages]))
    with Provider(Answer(calls=[Call("pages")]), "Seen.") as provider:
        with tellask.System(tmp_path / "store.db") as system:
            completed(finish(system, agent, PICTURE, model=provider.spec(before), session="s"))
        with tellask.System(tmp_path / "store.db") as system:
            assert events(system, "s", "prompted")[0].content == (Text("[image 1]"), PICTURE)
            completed(finish(system, agent, Image.from_bytes(GIF), model=provider.spec(after), session="s"))
    assert [request.images for request in provider.requests] == [[PNG], [PNG, JPEG, ADDRESS], [PNG, JPEG, ADDRESS, GIF]]


LOOK_ALIKES = [
    {"type": "image"},
    {"type": "image", "url": ADDRESS, "alt": "A cat"},
    {"type": "image", "url": "/static/cat.png"},
    {"type": "image", "url": 7},
    {"type": "image", "data": "AAAA"},
    {"type": "image", "media_type": "image/svg+xml", "data": "<svg/>"},
    {"type": "video", "url": ADDRESS},
    '{"type":"image","url":"https://example.com/cat.png"}',
]


def test_what_only_looks_like_an_image_stays_text(sent):
    def blocks() -> list:
        """List the page's blocks."""
        return LOOK_ALIKES

    request = sent(LOOK_ALIKES, Answer(calls=[Call("blocks")]), main=LLM(tools=[blocks]))
    assert request.images == []
    assert json.loads(request.prompt) == json.loads(request.results[0]) == LOOK_ALIKES


def test_an_image_inside_a_look_alike_is_still_found(sent):
    request = sent({"type": "image", "data": PICTURE})
    assert (request.prompt, request.images) == ('{"type":"image","data":"[image 1]"}', [PNG])


def test_common_ways_to_spell_an_image_are_sent_in_the_form_that_providers_take(sent):
    long = JPEG + bytes(100)
    spellings = [
        Image(url=f"data:image/png;base64,{PICTURE.data}"),
        Image("image/jpg", base64.encodebytes(long).decode()),
    ]
    assert sent(spellings).images == [PNG, long]


def test_an_image_that_no_provider_takes_is_named_and_does_not_end_the_conversation(sent):
    def scan() -> list[Image]:
        """Scan the page."""
        return [Image(url="file:///page.png")]

    request = sent(Image("image/bmp", "Qk0="), Answer(calls=[Call("scan")]), main=LLM(tools=[scan]))
    assert request.prompt.endswith("[image of type image/bmp, not shown]")
    assert (request.results, request.images) == (["[image at file:///page.png, not shown]"], [])


@pytest.mark.parametrize(("content", "kind"), [(PNG, "png"), (JPEG, "jpeg"), (GIF, "gif"), (WEBP, "webp")])
def test_from_bytes_tells_the_type_by_the_content(content, kind):
    assert Image.from_bytes(content) == Image(f"image/{kind}", base64.b64encode(content).decode())


@pytest.mark.parametrize("content", [b"", b"<svg/>", b"RIFF\0\0\0\0WAVE", b" " + PNG, base64.b64encode(PNG)])
def test_from_bytes_refuses_any_other_content(content):
    with pytest.raises(ValueError, match="not a PNG, JPEG, GIF or WebP image"):
        Image.from_bytes(content)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"data": "AAAA"},
        {"media_type": "image/png"},
        {"media_type": "text/plain", "data": "AAAA"},
        {"media_type": "image/png", "data": "AAAA", "url": ADDRESS},
    ],
)
def test_an_image_needs_a_url_or_else_data_and_its_type(fields):
    with pytest.raises(ValueError, match="an image has a `url`, or else base64 `data`"):
        Image(**fields)
