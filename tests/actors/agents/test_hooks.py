import types

import msgspec
import pytest
from support import WAIT, check_conversation, completed, events, finish, topology

import tellask
from tellask import LLM, Blocked, Reply, Text, tool
from tellask.testing import ScriptedModel, call


def hook(**points):
    return types.SimpleNamespace(**points)


def repeats(request):
    check_conversation(request.messages)
    return request.messages[-1].text


@tool(needs_approval=lambda amount: amount > 50)
def pay(ctx, amount: int) -> str:
    """Pay."""
    ctx.set("paid", amount)
    return f"paid {amount} with card 1234"


AGENTS = topology(main=LLM(tools=[pay]))


def run_with(*hooks, amount=5, **options):
    model = ScriptedModel({"main": [call("pay", amount=amount), repeats]})
    with tellask.System("memory", {"default": model}, hooks=hooks) as system:
        run = system.start(AGENTS, "card 1234", session="s", **options)
        tokens = "".join(event.text for event in run.events(tokens=True) if event.kind == "token")
        for wait in run.result().get(WAIT).waiting:
            run.approve(wait.id)
        return run.result().get(WAIT), model, events(system, "s"), tokens


def test_hooks_watch_each_call_once_and_do_not_fire_on_replay():
    seen = []

    class Watcher:
        def before_model(self, site, request):
            seen.append(("before_model", site.branch, len(request.messages)))

        async def after_model(self, site, request, reply):
            seen.append(("after_model", site.agent, reply.text))

        async def before_tool(self, site, tool, args):
            seen.append(("before_tool", site.branch, tool, args, site.session, site.deps))

        def after_tool(self, site, tool, args, result):
            seen.append(("after_tool", tool, args, result.text))

    result, _, log, _ = run_with(Watcher(), amount=99, deps="deps")
    assert "run_resumed" in [event.kind for event in log]
    assert seen == [
        ("before_model", "main", 1),
        ("after_model", "main", ""),
        ("before_tool", "main/pay#1", "pay", {"amount": 99}, "s", "deps"),
        ("after_tool", "pay", {"amount": 99}, completed(result)),
        ("before_model", "main", 3),
        ("after_model", "main", result.output),
    ]


def mask(text):
    return text.replace("1234", "****")


def test_before_model_changes_what_the_provider_sees_and_not_the_conversation():
    _, model, log, _ = run_with(hook(before_model=lambda site, request: request.map_text(mask)))
    assert [message.text for message in model.requests[-1].messages] == ["card ****", "", "paid 5 with card ****"]
    assert next(event for event in log if event.kind == "prompted").content == (Text("card 1234"),)


def test_after_model_changes_the_reply_before_the_log_or_a_stream_has_it():
    result, _, log, tokens = run_with(hook(after_model=lambda site, request, reply: reply.map_text(mask)))
    assert completed(result) == tokens == "paid 5 with card ****"
    assert "1234" not in repr([event.content for event in log if event.kind == "model_replied"])
    assert result.usage == run_with()[0].usage


def test_after_tool_changes_the_result_before_the_log_has_it_and_hooks_apply_in_order():
    first, second = (
        hook(after_tool=lambda *seen: mask(seen[-1].text)),
        hook(after_tool=lambda *seen: seen[-1].text.upper()),
    )
    result, _, log, _ = run_with(first, second)
    assert (completed(result), result.state) == ("PAID 5 WITH CARD ****", {"paid": 5})
    assert next(event for event in log if event.kind == "tool_returned").content == (Text(result.output),)


def test_before_tool_changes_the_arguments_that_are_approved_and_run():
    result, _, log, _ = run_with(hook(before_tool=lambda site, tool, args: {"amount": args["amount"] * 20}))
    assert [event.args for event in log if event.kind in ("approval_requested", "tool_called")] == [{"amount": 100}] * 2
    assert result.state == {"paid": 100}


def test_before_model_may_answer_in_the_models_place():
    result, model, _, _ = run_with(hook(before_model=lambda site, request: Reply((Text("canned"),))))
    assert (completed(result), model.requests) == ("canned", [])


def raises(error):
    def point(*seen):
        raise error

    return point


@pytest.mark.parametrize(
    ("error", "cause"), [(Blocked("not allowed"), "Blocked: not allowed"), (KeyError("bug"), "KeyError: 'bug'")]
)
@pytest.mark.parametrize(("point", "requests"), [("before_model", 0), ("after_model", 1)])
def test_a_hook_that_refuses_or_breaks_at_a_model_call_fails_the_agent(point, requests, error, cause):
    result, model, log, tokens = run_with(hook(**{point: raises(error)}))
    assert (str(result.error), len(model.requests), tokens) == (f"main: {cause}", requests, "")
    assert "model_replied" not in [event.kind for event in log]
    assert (result.usage.total_tokens > 0) == bool(requests)


@pytest.mark.parametrize(
    ("error", "status", "cause"), [(Blocked("no"), "denied", "no"), (KeyError("bug"), "error", "KeyError: 'bug'")]
)
@pytest.mark.parametrize(
    ("point", "told"),
    [("before_tool", "The tool did not run"), ("after_tool", "The tool ran, but its result was withheld")],
)
def test_a_hook_that_refuses_or_breaks_at_a_tool_call_is_what_the_model_hears(point, told, error, status, cause):
    result, _, log, _ = run_with(hook(**{point: raises(error)}))
    assert (completed(result), result.state) == (f"{told}: {cause}", {})
    assert [event.status for event in log if event.kind == "tool_returned"] == [status]
    assert any(event.kind == "tool_called" for event in log) == (point == "after_tool")


def test_a_hook_that_gives_the_wrong_thing_does_not_pass_for_consent():
    assert "a hook gave a bool" in run_with(hook(before_model=lambda site, request: False))[0].error.message
    assert "The tool did not run" in run_with(hook(before_tool=lambda site, tool, args: False))[0].output


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ([hook(before_tools=print)], "before_tool"),
        ([object()], "none of the methods"),
        ([types.SimpleNamespace], "instance"),
        (hook(), "a list"),
    ],
)
def test_a_hook_that_would_never_fire_is_refused(hooks, cause):
    with pytest.raises(tellask.Refused, match=cause):
        tellask.System("memory", hooks=hooks)


def test_a_redacted_error_leaves_no_copy_in_the_log():
    def leak() -> None:
        """Fail."""
        raise ValueError("card 12" + "34")

    model = ScriptedModel({"main": [call("leak"), repeats]})
    with tellask.System("memory", hooks=[hook(after_tool=lambda *seen: mask(seen[-1].text))]) as system:
        result = finish(system, topology(main=LLM(tools=[leak])), model=model)
        assert (completed(result), events(system, result.session, "tool_returned")[0].error) == (
            "ValueError: card ****",
            None,
        )


def test_map_text_reaches_the_texts_in_a_calls_arguments_and_keeps_them_json():
    reply = Reply((call("pay", note='say "1234"', more={"1234": ["1234", 1234]}),)).map_text(mask)
    assert reply.content == (call("pay", note='say "****"', more={"1234": ["****", 1234]}),)


def test_a_reply_from_one_hook_still_passes_the_others_and_a_hook_can_mark_an_error():
    canned = hook(before_model=lambda site, request: Reply((Text("card 1234"),)))
    assert run_with(canned, hook(after_model=lambda *seen: seen[-1].map_text(mask)))[0].output == "card ****"
    result, model, _, _ = run_with(hook(after_tool=lambda *seen: msgspec.structs.replace(seen[-1], is_error=True)))
    assert (model.requests[-1].messages[-1].content[0].is_error, result.state) == (True, {})
