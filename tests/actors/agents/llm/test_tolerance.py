"""What models really write is taken where it can mean only one thing, and goes back where it cannot."""

from dataclasses import dataclass, field
from typing import Literal

import pytest
from support import completed, events, finish, topology

import tellask
from tellask import LLM, Function, ToolCall
from tellask.testing import ScriptedModel

SPAM = {"label": "spam", "tags": []}


@dataclass
class Label:
    label: Literal["ham", "spam"]
    tags: list[str] = field(default_factory=list)


@dataclass
class Review:
    problems: list[str] = field(default_factory=list)


def first_answer(system, text, output):
    return finish(system, topology(main=LLM(output=output, max_turns=1)), model=ScriptedModel({"main": text}))


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Label, '<think>\n```json\n{"label": "ham"}\n```\n</think>\n{"label": "spam"}', SPAM),
        (Label, 'Perhaps\n```json\n{"label": "ham"}\n```\n</think>\n{"label": "spam"}', SPAM),
        (Label, 'Say {"label": "ham"}?</think>{"label": "spam"}', SPAM),
        (Label, 'As rule [2] says: {"label": "spam"}', SPAM),
        (Label, 'Given {"subject": "Win!"}, it is {"label": "spam"}, so {"label":"spam"}.', SPAM),
        (
            Label,
            'It\'s "odd :-[ but {see below}: {"label": "spam", "tags": ["}</think>"]}',
            SPAM | {"tags": ["}</think>"]},
        ),
        (Label, '{"label": "spam", "tags": null}', SPAM),
        (Label, '{"label": "spam", "tags": "[\\"a\\"]"}', SPAM | {"tags": ["a"]}),
        (list[int], "As rule [2] says, they are: [3, 5].", [3, 5]),
        (list[int], "By rule [2], only one:\n[3]", [3]),
        (list[int], "For [1, 2] the squares are:\n```json\n[1, 4]\n```", [1, 4]),
        (list[Label], 'I found [{"label": "spam"}] in it.', [SPAM]),
        (str, "Close it with </think> and answer.", "Close it with </think> and answer."),
        (Literal["ham", "spam"], "<think>ham?</think>\nspam", "spam"),
        (None, "<think>Be kind.</think>\n\nHello.", "Hello."),
        (None, "Use <think>a</think> tags.", "Use <think>a</think> tags."),
        (None, "<think> is a tag.", "<think> is a tag."),
    ],
)
def test_an_answer_that_can_mean_only_one_thing_is_taken(system, output, text, value):
    assert completed(first_answer(system, text, output)) == value


@pytest.mark.parametrize(
    ("output", "text", "reason"),
    [
        (Label, 'Either {"label": "ham"} or {"label": "spam"}.', "several different values"),
        (Label, '```json\n{"label": "ham"}\n```\nor\n```json\n{"label": "spam"}\n```', "several different values"),
        (Label, 'Like this:\n```json\n{"label": "ham"}\n```\nSo: {"label": "spam"}', "several different values"),
        (Label, 'Not {"label": "ham"} but {"label": "junk"}.', "junk"),
        (Label, 'Not {"label": "ham"} but {"label": "sp', "not valid JSON"),
        (Label, 'Here: {"all": [{"label": "ham"}, {"lab', "not valid JSON"),
        (Label, 'Here: {"result": {"label": "ham"}}', "missing required field"),
        (Label, '<think>Perhaps {"label": "ham"}', "inside its <think> block"),
        (list[int], "I cannot tell; see [2] for why.", "not valid JSON"),
        (list[int], "No outliers: all lie in [0, 100].", "not valid JSON"),
        (list[int], "The ids are 4 and 8.\nSource: [1]", "not valid JSON"),
        (list[str], 'No names; row["author"] is empty.', "not valid JSON"),
        (Review, 'The setting {"debug": true} is unsafe.', "unknown field 'debug'"),
        (Review, "It returns {} for all of them.", "not valid JSON"),
        (Label, 'So: {kind: "outer", inner: {"label": "ham"}}', "not valid JSON"),
        (Label, '```json\n{ // mine\n"inner": {"label": "ham"}}\n```', "not valid JSON"),
        (Label, 'Not {"label": "ham"} but {label: "spam"}', "not valid JSON"),
        (Label, tellask.Reply((tellask.Text('Perhaps {"label": "ham"}, but it is'),), "length"), "cut off"),
        (Label, '{"label": null}', "got `null`"),
    ],
)
def test_an_answer_that_leaves_doubt_is_not(system, output, text, reason):
    error = first_answer(system, text, output).error
    assert (error.type, reason in error.message) == ("InvalidOutput", True), error


def test_a_reply_that_is_cut_off_while_it_thinks_is_no_answer(system):
    reply = tellask.Reply((tellask.Text("<think>First,"),), "length")
    assert first_answer(system, reply, None).error.type == "TokenLimit"


async def search(tags: list[str], limit: int = 10, note: str | None = "none", where: list[Label] | str = "") -> list:
    """Search."""
    return [tags, limit, note, where]


def called(system, arguments, name="search", **agents):
    model = ScriptedModel({"main": [ToolCall(name, arguments), lambda request: request.messages[-1].text]})
    return finish(system, topology(**agents or {"main": LLM(tools=[search])}), model=model)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ('{"tags": "[\\"a\\"]", "limit": null}', '[["a"],10,"none",""]'),
        ('{"tags": ["[1]"], "note": null}', '[["[1]"],10,null,""]'),
        ('{"tags": [], "note": "[1]", "where": "[]"}', '[[],10,"[1]","[]"]'),
        (
            '{"tags": [], "where": ["{\\"label\\": \\"ham\\", \\"tags\\": null}"]}',
            '[[],10,"none",[{"label":"ham","tags":[]}]]',
        ),
        ('"{\\"tags\\": [\\"a\\"]}"', '[["a"],10,"none",""]'),
        ('{"tags": "a"}', "The tool did not run"),
        ('{"tags": "[a"}', "The tool did not run"),
        ('{"tags": null}', "The tool did not run"),
        ('{"tags": [], "limt": null}', "The tool did not run"),
    ],
)
def test_nested_json_as_text_and_null_for_a_default_are_mended_and_nothing_else_is(system, arguments, told):
    assert completed(called(system, arguments)).startswith(told)


def test_a_guard_and_the_log_see_the_arguments_that_the_tool_gets():
    seen = []

    class Guard:
        def before_tool(self, site, tool, args):
            seen.append(args)

    with tellask.System("memory", hooks=[Guard()]) as system:
        result = called(system, '{"tags": "[\\"secret\\"]", "limit": null}')
        assert seen == [events(system, result.session, "tool_called")[0].args] == [{"tags": ["secret"]}]


def test_the_input_of_a_called_agent_is_mended_too(system):
    def total(ctx, numbers: list[int]):
        return sum(numbers)

    result = called(system, '{"input": "[1, 2]"}', "total", main=LLM(calls=["total"]), total=Function(run=total))
    assert completed(result) == "3"
