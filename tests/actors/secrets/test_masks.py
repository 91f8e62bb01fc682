"""What is masked in a value, in a reply and in a stream, as a run's caller sees it."""

import html
import json
import re
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import completed, events, finish, topology
from support.leaky import MASK, MATCH, PATTERN, STRING, shows

import tellask
from tellask import LLM, ModelError, Reasoning, Reply, System, Text, ToolCall
from tellask.actors.secrets import text as masks
from tellask.runtime.secrets import checked_secrets
from tellask.topology.values import Json, encode

PICTURE = {"type": "image", "media_type": "image/png", "data": "AAAA/tok_".replace("_", "+") + "B" * 60}
DATA_URL = f"data:image/png;base64,{PICTURE['data']}"
OPEN_ENDED = re.compile(r"BEGIN[^-]*")


@pytest.fixture(scope="module")
def masking():
    with System("memory", secrets=[STRING, "12345678", "5678abcd", PATTERN, re.compile("tok[+]|ske")]) as system:
        yield system


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([repr(STRING)[1:-1], quote(STRING), html.escape(STRING), json.dumps(STRING)[1:-1]], [MASK] * 4),
        (json.dumps([json.dumps(STRING)], ensure_ascii=False), json.dumps([json.dumps(MASK)])),
        (json.dumps(f"a\n{MATCH}"), json.dumps(f"a\n{MASK}")),
        ("x12345678abcdy", f"x{MASK}y"),
        (f"12345678{MATCH}", MASK * 2),
        ({STRING: 1, MATCH: 2, MASK: 3, "b": 4}, {"[masked 2]": 1, "[masked 3]": 2, MASK: 3, "b": 4}),
        ([12345678, 1.5, None, MASK], [12345678, 1.5, None, MASK]),
        ([PICTURE, DATA_URL], [PICTURE, DATA_URL]),
        (
            {"type": "image", "url": f"https://a.example/?k={MATCH}"},
            {"type": "image", "url": f"https://a.example/?k={MASK}"},
        ),
    ],
    ids=["quoted", "twice", "escape", "overlap", "next to a mask", "keys", "no text", "files", "url"],
)
def test_an_input_is_masked_and_keeps_its_shape(masking, value, expected):
    assert completed(finish(masking, topology(main=lambda ctx, input: input), value)) == expected


class Streams:
    """Each try streams its pieces, and all but the last fail."""

    def __init__(self, *tries, reply=None):
        self._tries, self._reply = list(tries), reply

    async def respond(self, request, report):
        if len(request.messages) > 1:
            return Reply((Text("done"),))
        for piece in (pieces := self._tries.pop(0)):
            report(piece)
        if self._tries:
            raise ModelError("cut off", throttled=True, retry_after=0)
        return self._reply or Reply((Text("".join(each for each in pieces if isinstance(each, str))),))


def streamed(secrets, model):
    with System("memory", {"default": model}, secrets=secrets) as system:
        with system.subscribe("s", tokens=True, reasoning=True) as subscription:
            output, tokens = completed(finish(system, topology(main=LLM()), session="s")), []
            while (event := next(subscription)).kind != "run_finished":
                tokens += [event] if event.kind.endswith("token") else []
        return [token.text for token in tokens], output, events(system, "s")


def test_a_stream_holds_back_only_what_may_begin_a_string():
    tokens, output, _ = streamed([STRING], Streams(["One Z", "oo, one ", STRING[:7], STRING[7:], " and Zq"]))
    assert tokens == ["One ", "Zoo, one ", MASK, " and ", "Zq"]
    assert output == "".join(tokens)


def test_a_stream_holds_back_256_characters_for_a_pattern_and_any_longer_word_or_match():
    signed = re.compile(r"ey\w+\.\w+")
    pieces = [*["word "] * 60, "ey", *["Zq7vXk"] * 300, ".x BEGIN", *[" Lm4Tw8"] * 300, "-end"]
    tokens, output, _ = streamed([signed, OPEN_ENDED], Streams(pieces))
    assert tokens[:8] == ["word "] * 8
    assert "".join(tokens) == output == f"{'word ' * 60}{MASK} {MASK}-end"


def test_a_match_that_shows_only_later_is_masked_in_the_log_and_warned_of(caplog):
    tokens, output, _ = streamed([re.compile("BEGIN.*END")], Streams(["BEGIN", *[" a"] * 200, " Zq7vXk END"]))
    assert output == tokens[-1] == MASK
    assert not shows(tokens)
    assert "main has streamed text that a secret's pattern matched only later" in caplog.text


def test_a_request_that_fails_within_a_secret_streams_none_of_it():
    assert streamed([STRING], Streams([f"So {STRING[:9]}"], ["Again"]))[0] == ["So ", "Again"]


def test_the_reasoning_that_was_held_back_comes_before_the_answer():
    assert streamed([PATTERN], Streams([Reasoning(f"Use {MATCH}."), "Yes"]))[0] == [f"Use {MASK}.", "Yes"]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": "' + "".join(f"\\u{ord(each):04x}" for each in MATCH) + '"}',
        f'{{"a": "{MATCH}", "a": 1}}',
        f'{{"a": "{MATCH}',
        f"{{a: {MATCH}}}",
        '{"a": "\\u0074' + MATCH[1:] + '", ',
    ],
)
def test_a_calls_arguments_are_masked_however_they_are_written(arguments):
    opaque = tellask.Opaque("x", encode(MATCH))
    _, _, log = streamed([PATTERN], Streams([], reply=Reply((ToolCall("f", arguments, opaque=opaque),))))
    replied = next(event for event in log if event.kind == "model_replied")
    assert replied.masked
    assert "\\u005f" not in replied.content[0].arguments
    assert not shows(log)


def test_an_opaque_part_with_no_secret_stays_and_one_with_a_secret_leaves_its_event_masked():
    kept, dropped = (tellask.Opaque("x", Json(json.dumps([each]).encode())) for each in ("fine", STRING))
    _, _, log = streamed([STRING], Streams([], reply=Reply((dropped, kept, Text("hi")))))
    (replied,) = [event for event in log if event.masked]
    assert [getattr(part, "data", None) for part in replied.content] == [["fine"], None]


PIECES = st.lists(
    st.sampled_from([*"ab ]k\n", "aaaabbbb", "abab", MASK, "[masked 2]", "\\n", "k=", " " * 90]), max_size=40
)
ODD_PATTERNS = [r"\bab\b", r"k=\S+", r"(?<=k=)\w+", r"^a", r"\]a", "masked", r"\d", r"a(?=b)", r"\b|ab", r"\S+", "b$"]


@pytest.mark.slow
@settings(max_examples=400, deadline=None, derandomize=True)
@given(PIECES, st.lists(st.sampled_from(ODD_PATTERNS), max_size=3))
def test_masking_leaves_no_secret_and_doing_it_twice_changes_nothing(pieces, patterns):
    secrets, text = checked_secrets(["aaaabbbb", "abababab", *map(re.compile, patterns)]), "".join(pieces)
    for value in (text, encode(dict.fromkeys([text, *pieces], text))):
        assert not secrets.are_in(secrets.mask(value))
    assert "aaaabbbb" not in secrets.mask(text)
    assert len(json.loads(bytes(secrets.mask(value)))) == len({text, *pieces})


@pytest.mark.slow
@settings(max_examples=400, deadline=None, derandomize=True)
@given(PIECES, st.lists(st.sampled_from([*ODD_PATTERNS[:3], "masked", r"\S+", "b$"]), max_size=2), st.integers(1, 40))
def test_a_stream_adds_up_to_the_masked_text_wherever_it_is_cut(pieces, patterns, size):
    secrets, text = checked_secrets(["aaaabbbb", "abababab", *map(re.compile, patterns)]), "".join(pieces * 3)
    stream = secrets.stream()
    given = [stream.add(text[at : at + size]) for at in range(0, len(text), size)]
    assert "".join([*given, stream.end()]) == secrets.mask(text)


@pytest.mark.parametrize("piece", ["word ", "word", "BEGIN ", f"{MATCH} "])
def test_a_stream_searches_each_character_a_bounded_number_of_times(piece, monkeypatch):
    searched, spans = [], masks.Matcher.spans
    monkeypatch.setattr(
        masks.Matcher, "spans", lambda self, text, start: searched.append(len(text)) or spans(self, text, start)
    )

    def work(count):
        searched.clear()
        stream = checked_secrets([STRING, PATTERN, OPEN_ENDED]).stream()
        for _ in range(count):
            stream.add(piece)
        stream.end()
        return sum(searched)

    assert work(3000) < 13 * work(300)
