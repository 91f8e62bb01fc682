"""The forms that images take on the wire, and those that the mock provider refuses."""

import anthropic
import openai
import pytest
from support.provider import Provider, Received, fault_in
from wire import ADD, ask, request, user

from tellask.actors.ports.model import Image, Message, Text, ToolCall, ToolResult

ADDRESS = "https://example.com/a.png"
GIF = Image("image/gif", "R0lGODlh")
CONVERSATION = request(
    Message("user", (Text("Look."), Image(url=ADDRESS))),
    Message("assistant", (ToolCall("add", "{}", "a1"), ToolCall("add", "{}", "a2"))),
    Message("tool", (ToolResult("a1", "add", (GIF,)), ToolResult("a2", "add", (Text("no"), GIF), is_error=True))),
    user("And?"),
    tools=[ADD],
)


def messages(protocol, **options):
    with Provider("Seen.") as provider:
        ask(provider.spec(protocol, **options), CONVERSATION)
    return provider.requests[0].messages


def text(words):
    return {"type": "text", "text": words}


def chat_image(url):
    chat = openai.types.chat
    image_url = chat.chat_completion_content_part_image_param.ImageURL(url=url)
    return declared(chat.ChatCompletionContentPartImageParam, type="image_url", image_url=image_url)


def messages_image(**source):
    kind = anthropic.types.URLImageSourceParam if "url" in source else anthropic.types.Base64ImageSourceParam
    return declared(anthropic.types.ImageBlockParam, type="image", source=declared(kind, **source))


def declared(sdk_type, **fields):
    assert fields.keys() <= sdk_type.__annotations__.keys()
    return fields


CHAT_GIF = chat_image("data:image/gif;base64,R0lGODlh")
MESSAGES_GIF = messages_image(type="base64", media_type="image/gif", data="R0lGODlh")


def test_chat_completions_gets_a_turns_images_after_all_of_its_tool_messages():
    first, _, *rest = messages("openai")
    assert first == {"role": "user", "content": [text("Look."), chat_image(ADDRESS)]}
    assert rest == [
        {"role": "tool", "tool_call_id": "a1", "content": "(see the images that follow)"},
        {"role": "tool", "tool_call_id": "a2", "content": "Error: no"},
        {
            "role": "user",
            "content": [
                *(text("Image 1 of the call a1 to add:"), CHAT_GIF),
                *(text("Image 1 of the call a2 to add:"), CHAT_GIF),
                text("And?"),
            ],
        },
    ]


def test_a_mistral_model_gets_a_turn_between_a_tool_and_its_images():
    roles = [message["role"] for message in messages("openai", name="pixtral-large")]
    assert roles == ["user", "assistant", "tool", "tool", "assistant", "user"]


def test_messages_gets_an_image_inside_its_result_unless_that_is_an_error():
    first, _, last = messages("anthropic")
    assert first["content"] == [text("Look."), messages_image(type="url", url=ADDRESS)]
    assert last["content"] == [
        {"type": "tool_result", "tool_use_id": "a1", "content": [MESSAGES_GIF]},
        {"type": "tool_result", "tool_use_id": "a2", "content": "no", "is_error": True},
        text("Image 1 of the call a2 to add:"),
        MESSAGES_GIF,
        text("And?"),
    ]


def says(role, *parts):
    return {"role": role, "content": list(parts)}


def result(id, *parts, **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": list(parts), **fields}


def tool(id, *parts):
    return says("tool", *parts) | {"tool_call_id": id}


CALLS = says("assistant", *({"type": "tool_use", "id": id, "name": "add", "input": {}} for id in "ab"))
OK = text("ok")


@pytest.mark.parametrize(
    ("path", "conversation", "fault"),
    [
        ("chat", [says("user", MESSAGES_GIF)], "no part of type image"),
        ("messages", [says("user", CHAT_GIF)], "no part of type image_url"),
        ("chat", [says("user", {"type": "image_url", "image_url": ADDRESS})], "no source"),
        ("chat", [says("user", chat_image("a.png"))], "cannot be fetched"),
        ("messages", [says("user", messages_image(type="url", url=CHAT_GIF["image_url"]["url"]))], "cannot be fetched"),
        ("chat", [says("user", chat_image("data:image/bmp;base64,Qk0="))], "not a supported type"),
        ("chat", [says("user", chat_image("data:image/gif;base64,GIF 89a"))], "not base64"),
        ("chat", [says("user", chat_image("data:image/png;base64,R0lGODlh"))], "not image/png"),
        ("chat", [says("assistant", CHAT_GIF), says("user", OK)], "not allowed here"),
        ("chat", [CALLS, tool("a", CHAT_GIF), tool("b", OK)], "not allowed here"),
        ("chat", [CALLS, tool("a", OK), says("user", CHAT_GIF), tool("b", OK)], "['b'] have no result"),
        ("messages", [CALLS, says("user", result("a", OK), MESSAGES_GIF, result("b", OK))], "['b'] have no result"),
        ("messages", [CALLS, says("user", result("a", MESSAGES_GIF, is_error=True))], "not allowed here"),
        ("messages", [CALLS, says("user", result("a", text(" "), MESSAGES_GIF))], "blank"),
    ],
)
def test_the_mock_refuses_an_image_of_the_wrong_form_or_in_the_wrong_place(path, conversation, fault):
    body = {"messages": conversation, "max_tokens": 1, "tools": [{"name": "add"}]}
    assert fault in fault_in(Received(0, f"/v1/{path}", {}, body))
