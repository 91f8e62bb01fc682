"""An answer is reused only for the very request that it answered."""

import pytest
from reuse_support import look, prompts, run, sampler
from support import completed, events, finish, topology
from support.provider import PROTOCOLS, Answer, Call, Provider, Status

import tellask
from tellask import LLM, Image, Map, Memory, ModelError, Refused, Reply, Text, Usage
from tellask.testing import ScriptedModel, call

PNG = b"\x89PNG\r\n\x1a\n"


def tool_named_look(annotation, doc):
    def look(key):
        return "found"

    look.__annotations__, look.__doc__ = {"key": annotation}, doc
    return look


BASE = {"instruction": "Be brief.", "prompt": "{{ input.q }}", "params": {"temperature": 0}}
BASE["tools"] = [tool_named_look(str, "Look.")]
INPUT = {"q": "Why?", "picture": Image.from_bytes(PNG + b"1")}


@pytest.mark.parametrize(
    ("spec", "input", "is_same"),
    [
        ({}, {}, True),
        ({"description": "Not sent.", "timeout": 60}, {"unused": 1}, True),
        ({"instruction": "Be brief. "}, {}, False),
        ({}, {"q": "why?"}, False),
        ({}, {"picture": Image.from_bytes(PNG + b"2")}, False),
        ({"params": {"temperature": 1}}, {}, False),
        ({"params": {"temperature": False}}, {}, False),
        ({"tools": []}, {}, False),
        ({"tools": [tool_named_look(int, "Look.")]}, {}, False),
        ({"tools": [tool_named_look(str, "Look again.")]}, {}, False),
        ({"output": int}, {}, False),
    ],
)
def test_each_part_of_a_request_counts(system, spec, input, is_same):
    first, _ = run(system, topology(main=LLM(**BASE)), INPUT, model=sampler(lambda _: "1"))
    again, sent = run(
        system, topology(main=LLM(**BASE | spec)), INPUT | input, model=sampler(lambda _: "2"), reuse=first.session
    )
    assert (str(completed(again)), len(sent), again.reused) == (("1", 0, 1) if is_same else ("2", 1, 0))


def test_the_earlier_turns_of_a_conversation_count(system):
    chat = topology(main=LLM())
    said = [run(system, chat, text, session="a")[0].output for text in ("Hi", "And?")]
    assert [run(system, chat, text, session="b", reuse="a")[0].output for text in ("Hi", "And?")] == said
    assert [run(system, chat, text, session="c", reuse="a")[0].reused for text in ("Hello", "And?")] == [0, 0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_reused_conversation_needs_no_server_and_its_tools_run(system, protocol):
    looked = []

    def find(key: str) -> str:
        """Find it."""
        looked.append(key)
        return "found"

    with Provider(Answer(calls=[Call("find", {"key": "k"})], thinking="Hm."), "Done.") as provider:
        agents = topology(main=LLM(tools=[find]), models={"default": provider.spec(protocol)})
        first = finish(system, agents, "Go")
    again = finish(system, agents, "Go", reuse=first.session)
    assert (completed(again), again.reused, again.usage, looked) == ("Done.", 2, Usage(), ["k", "k"])
    old, new = (events(system, each.session, "model_replied") for each in (first, again))
    assert [(e.reused, e.content, e.model) for e in new] == [(e.seq, e.content, e.model) for e in old]


def test_a_model_is_its_provider_name_address_and_headers_but_not_its_key_or_limits(system, monkeypatch):
    def reused(spec, agent="main"):
        return finish(system, topology(**{agent: LLM()}, models={"default": spec}), "Hi", reuse="a").reused

    with Provider("Yes.") as here, Provider("Yes.") as there:
        finish(system, topology(main=LLM(), models={"default": here.spec()}), "Hi", session="a")
        monkeypatch.setenv("OPENAI_API_KEY", "another")
        assert reused(here.spec(timeout=5, max_concurrency=1, price=tellask.Price(input=1)), "renamed") == 1
        others = [
            there.spec(),
            here.spec(name="other"),
            here.spec(headers={"x-route": "b"}),
            here.spec(params={"n": 1}),
        ]
        assert [reused(spec) for spec in (*others, here.spec("anthropic"), here.spec("responses"))] == [0] * 6


def test_a_fallbacks_answer_is_reused_only_behind_the_same_first_model(system):
    with Provider(Status(503, "down")) as down, Provider("From the backup.") as up:

        def ask(default, backup="spare", **options):
            models = {"default": default, "backup": up.spec(name=backup)}
            return finish(system, topology(main=LLM(), models=models), "Hi", **options)

        primary = down.spec(max_retries=0, fallback="backup")
        ask(primary, session="a")
        assert (ask(primary, reuse="a").reused, len(down.requests)) == (1, 1)
        assert ask(primary, "other", reuse="a").reused == 0
        assert ask(up.spec(name="new", fallback="backup"), reuse="a").reused == 0
        assert ask(down.spec(max_retries=0), reuse="a").status == "failed"


class Own:
    async def respond(self, request, report):
        return Reply((Text("Yes."),))


def test_a_model_object_must_say_what_it_is(system):
    def model(key):
        own = Own()
        own.reuse_key = key
        return own

    agents = topology(main=LLM())
    finish(system, agents, model=model("large"), session="a")
    assert [finish(system, agents, model=model(key), reuse="a").reused for key in ("large", "small")] == [1, 0]
    with pytest.raises(Refused, match="its model, a Own, has no `reuse_key`"):
        finish(system, agents, model=Own(), reuse="a")
    finish(system, agents, model=Own(), session="unnamed")
    with pytest.raises(Refused, match="has no answer that can be reused"):
        finish(system, agents, model=model("large"), reuse="unnamed")


class Rewrite:
    def __init__(self, before=str, after=str):
        self.before, self.after = before, after

    async def before_model(self, site, request):
        return request.map_text(self.before)

    async def after_model(self, site, request, reply):
        return reply.map_text(self.after)


def test_the_request_that_hooks_made_is_compared_and_hooks_see_a_reused_reply(store):
    def ask(hook, input, **options):
        with tellask.System(store, hooks=[hook]) as system:
            result = run(system, topology(main=LLM()), input, model=sampler(lambda _: "Yes"), **options)[0]
            return result.output, result.reused

    ask(Rewrite(str.upper), "hi", session="a")
    assert ask(Rewrite(), "hi", reuse="a") == ("Yes", 0)
    assert ask(Rewrite(), "HI", reuse="a") == ("Yes", 1)
    assert ask(Rewrite(after=str.lower), "HI", reuse="a") == ("yes", 1)


def test_a_reply_that_a_hook_changed_is_not_taken_for_the_models(store, caplog):
    agents, script = topology(main=Map(agent="ask"), ask=LLM()), lambda request: request.messages[0].text
    with tellask.System(store, hooks=[Rewrite(after=lambda text: text.replace("secret", "***"))]) as system:
        run(system, agents, ["secret", "plain"], model=sampler(script), session="a")
    with tellask.System(store) as system:
        again, sent = run(system, agents, ["secret", "plain"], model=sampler(script), reuse="a")
    assert (completed(again), prompts(sent)) == (["secret", "plain"], ["secret"])
    assert "1 of the answers in 'a' cannot be reused" in caplog.text


def test_the_ids_of_tool_calls_do_not_count_unless_the_reply_quotes_one(system):
    def script(request):
        if len(request.messages) == 1:
            return call("look", key=request.messages[0].text)
        return f"See {request.messages[1].calls[0].id}." if request.messages[0].text == "quote" else None

    agents = topology(main=Map(agent="ask"), ask=LLM(tools=[look]))
    first, _ = run(system, agents, ["plain", "quote"], model=sampler(script))
    same, sent = run(system, agents, ["plain", "quote"], reuse=first.session)
    assert (completed(same), sent) == (first.output, [])
    swapped, sent = run(system, agents, ["quote", "plain"], model=sampler(script), reuse=first.session)
    assert (swapped.output[1], prompts(sent)) == (first.output[0], ["found quote"])
    assert swapped.output[0] == f"See {sent[0].messages[1].calls[0].id}." != first.output[1]


def test_a_tools_new_result_makes_a_new_request(system):
    results = iter(["old", "new"])

    def peek() -> str:
        """Peek."""
        return next(results)

    agents = topology(main=LLM(tools=[peek]))
    first, _ = run(system, agents, model=ScriptedModel({"main": [call("peek"), "Done."]}))
    again, sent = run(system, agents, reuse=first.session)
    assert (again.reused, prompts(sent)) == (1, ["new"])


def test_summaries_are_reused(system):
    chat = topology(main=LLM(memory=Memory(summarize_after_tokens=50)))
    texts = [f"{n} {'word ' * 30}" for n in range(4)]
    said = [run(system, chat, text, session="a")[0].output for text in texts]
    again = [run(system, chat, text, session="b", reuse="a") for text in texts]
    assert [(result.output, sent) for result, sent in again] == [(each, []) for each in said]
    assert (
        [event.reused for event in events(system, "b", "summarized")]
        == [event.seq for event in events(system, "a", "summarized")]
        != []
    )


def test_a_request_that_was_too_long_is_not_sent_again(system):
    def dump() -> str:
        """Give it all."""
        return "x" * 40_000

    def script(request):
        if len(request.messages) == 1:
            return call("dump")
        return ModelError("too long", overflow=True) if len(request.messages[-1].text) > 20_000 else "Done."

    agents = topology(main=LLM(tools=[dump]))
    first, _ = run(system, agents, model=sampler(script))
    again, sent = run(system, agents, reuse=first.session)
    assert (completed(again), again.reused, sent) == ("Done.", 3, [])
