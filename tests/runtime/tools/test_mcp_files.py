"""A file in a tool's result reaches the model once, as a part or as a description, and never as base64 text."""

import base64
import json

import pytest
from mcp_support import last_request, stub, using

from tellask.actors.ports.model import Document, Image, Text
from tellask.testing import call


def encoded(start):
    """300 bytes, whose base64 has the two characters that serialisers may escape."""
    return base64.b64encode((start + b"\xfb\xff" * 150)[:300]).decode()


PNG, JPEG, PDF, WAV, OTHER = map(encoded, [b"\x89PNG", b"\xff\xd8\xff", b"%PDF-1.7", b"RIFF0000WAVE", b"other"])
IMAGE = Image("image/png", PNG)
FIRST = "[file 1 of this result]"


def text(value):
    return {"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}


def compact(value):
    return Text(json.dumps(value, separators=(",", ":")))


def picture(data=PNG):
    return {"type": "image", "mimeType": "image/png", "data": data}


def blob(data, media_type="application/octet-stream"):
    return {"type": "resource", "resource": {"uri": "file:///a", "mimeType": media_type, "blob": data}}


def described(what, media_type):
    return f"[{what} of type {media_type}, 300 bytes, not shown]"


@pytest.fixture
def shown(system, tmp_path):
    def shown(*content, structured=None, **more):
        result = {"content": content} | ({} if structured is None else {"structuredContent": structured}) | more
        [returned] = last_request(system, using(stub(tmp_path)), call("give", **result)).messages[-1].content
        return list(returned.content)

    return shown


@pytest.mark.parametrize(
    ("block", "part"),
    [
        (picture(), IMAGE),
        ({"type": "audio", "mimeType": "audio/wav", "data": WAV}, Text(described("audio", "audio/wav"))),
        (blob(OTHER), Text(described("resource file:///a", "application/octet-stream"))),
        (blob(PDF, "application/pdf"), Document("application/pdf", PDF)),
    ],
    ids=["image", "audio", "blob", "pdf"],
)
def test_a_file_is_given_once_wherever_the_result_repeats_it(shown, block, part):
    structured = {"content": [block]}
    escaped = json.dumps(structured, indent=2).replace("/", r"\/").replace("+", r"\u002B")
    assert shown(block, structured=structured) == [part]
    assert shown(block, structured=block | {"annotations": None}) == [part]
    assert shown(text(structured), block, structured=structured) == [part]
    assert shown(text(escaped), block) == [part]
    assert shown(text(structured), structured=structured) == [part]
    assert shown(structured=structured) == [part]


def test_a_bare_copy_of_a_files_data_is_left_out(shown):
    assert shown(picture(), structured={"result": PNG}) == [IMAGE]
    assert shown(picture(), structured={"url": f"data:image/png;base64,{PNG}"}) == [IMAGE]
    assert shown(text(PNG), picture()) == [IMAGE]
    assert shown(text(f"Saved {PNG} today"), picture()) == [Text(f"Saved {FIRST} today"), IMAGE]


def test_what_structured_content_says_beside_a_file_is_kept(shown):
    structured = {"width": 3, "tags": [], "shot": picture() | {"caption": "Sea"}}
    kept = compact({"width": 3, "tags": [], "shot": picture(FIRST) | {"caption": "Sea"}})
    assert shown(picture(), structured=structured) == [kept, IMAGE]
    assert shown(text(structured), picture(), structured=structured) == [kept, IMAGE]
    assert shown(picture(), structured={"faces": []}) == [compact({"faces": []}), IMAGE]


def test_structured_content_still_tells_two_files_apart(shown):
    parts = shown(picture(), picture(JPEG), structured={"new": picture(JPEG), "old": picture()})
    assert parts == [compact({"new": "[file 2 of this result]", "old": FIRST}), IMAGE, Image("image/jpeg", JPEG)]


def test_a_file_that_is_only_a_string_in_structured_content_is_described(shown):
    structured = {"a": WAV, "b": f"data:font/woff;base64,{OTHER}", "c": {"mimeType": "video/mp4", "data": encoded(b"")}}
    a, b, c = (described("file", media_type) for media_type in ("audio/wav", "font/woff", "video/mp4"))
    expected = [compact({"a": a, "b": b, "c": {"mimeType": "video/mp4", "data": c}})]
    assert shown(structured=structured) == expected
    assert shown(text(structured), structured=structured) == expected


def test_base64_that_is_no_file_and_the_text_of_a_source_file_are_unchanged(shown):
    structured = {"cursor": OTHER, "genes": "ACGT" * 500, "note": {"mimeType": "text/plain", "data": "Hello"}}
    structured |= {
        "git": {"uri": "file:///a.py", "blob": "9f" * 20},
        "remote": picture("https://example.com/a.png"),
        "words": {"mimeType": "text/plain", "data": "apple\nbanana\n" * 20},
    }
    assert shown(structured=structured) == [compact(structured)]
    notebook = json.dumps({"outputs": [{"image/png": PNG}]}, indent=1)
    assert shown(text(notebook), structured={"content": notebook}) == [Text(notebook)]


def test_a_link_that_holds_its_file_is_shortened(shown):
    link = {"type": "resource_link", "name": "a", "uri": f"data:audio/wav;base64,{WAV}"}
    assert shown(link) == [Text("[link to the resource a, data:audio/wav;base64,...]")]


def test_a_files_content_decides_its_type(shown):
    assert shown(picture(JPEG)) == [Image("image/jpeg", JPEG)]
    assert shown(blob(PNG)) == [IMAGE]
    assert shown(picture(f"{PNG[:76]}\n{PNG[76:]}\n")) == [IMAGE]
    assert shown(picture(OTHER)) == [Text(described("image", "image/png"))]
    assert shown(picture("!" * 400)) == [Text(described("image", "image/png"))]


def test_a_pdf_is_a_document_whatever_it_is_called_and_nothing_else_is(shown):
    late = encoded(b"\r\n%PDF-1.4")
    assert shown(blob(PDF)) == [Document("application/pdf", PDF)]
    assert shown(blob(late, "application/pdf")) == [Document("application/pdf", late)]
    assert shown(blob(late, "text/plain")) == [Text(described("resource file:///a", "text/plain"))]
    assert shown(blob(OTHER, "application/pdf")) == [Text(described("resource file:///a", "application/pdf"))]


def test_an_error_names_its_files(shown):
    [part] = shown(picture(), blob(PDF), structured={"content": [picture()]}, isError=True)
    assert part == Text("[image, not shown]\n[document, not shown]")
