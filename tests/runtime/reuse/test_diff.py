"""`tellask diff`, and `--reuse` on the command line."""

import json
from pathlib import Path

import pytest
from cli_support import STORE, project  # noqa: F401
from reuse_support import look, resume, run, sampler
from support import WAIT, shuffled, topology
from support.provider import Provider

import tellask
from tellask import LLM, Function, Loop, Map, Parallel, Retry, Route, Router, Sequence, StateKey
from tellask.runtime.diff.texts import MAX_LINES, diff_lines
from tellask.testing import call

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def system(project):  # noqa: F811
    with tellask.System(STORE) as system:
        yield system


@pytest.fixture
def diff(project):  # noqa: F811
    return lambda *arguments: project.call("diff", *(arguments or "ab"))


def found(diff, *more):
    ended = diff("a", "b", "--json", *more)
    lines = [json.loads(line) for line in ended.out.splitlines()]
    assert (ended.status, ended.err) == (1 if lines else 0, "")
    return [(each["run"], each["branch"], each["field"], each.get("a", ...), each.get("b", ...)) for each in lines]


def echo():
    return sampler(lambda request: request.messages[-1].text.upper())


def test_edit_a_prompt_run_with_reuse_and_see_what_changed(project):  # noqa: F811
    def batch(session, verb, *more):
        project.write(
            f"models: {{default: {{provider: openai, name: mock, base_url: '{provider.url}'}}}}\n"
            "agents: {main: {kind: map, agent: row, collect: false}, row: {kind: sequence, steps: [read, tag]},\n"
            f"  read: {{kind: llm}}, tag: {{kind: llm, instruction: {verb} it.}}}}"
        )
        return project.call("run", "t.yaml", "--input-json", json.dumps(list(range(12))), "--session", session, *more)

    with Provider(lambda request: f"{request.instruction} {request.prompt}".strip()) as provider:
        batch("a", "Label")
        edited = batch("b", "Tag", "--reuse", "a")
        assert len(provider.requests) == 36
    assert "120 tokens in, 60 out, 12 answers reused; session b" in edited.err
    assert batch("c", "Tag", "--reuse", "b", "--json").json["reused"] == 24
    assert "(reused from event" in project.call("log", "c", "--kind", "model_replied").out
    same = project.call("diff", "b", "c")
    assert (same.status, same.out.splitlines()[-1]) == (0, "no differences")
    shown = project.call("diff", "a", "b", "--limit", "2")
    assert (shown.status, shown.out.splitlines()) == (
        1,
        [
            *("--- a", "+++ b", ""),
            *("main/row[0]/tag", "  instruction", "    - Label it.", "    + Tag it."),
            *("  output", "    - Label it. 0", "    + Tag it. 0", ""),
            *("main/row[1]/tag", "  instruction: as the instruction of main/row[0]/tag"),
            *("  output", "    - Label it. 1", "    + Tag it. 1", ""),
            *("10 more of main/row[*]/tag: instruction 10, output 10", ""),
            *("- in all 240 tokens in, 120 out", "+ in all 120 tokens in, 60 out, 12 answers reused"),
            "12 of 37 branches differ; --limit shows more, and --json all",
        ],
    )
    unknown = batch("d", "Tag", "--reuse", "typo")
    assert (unknown.status, unknown.err) == (2, "error: there is no session 'typo' to reuse\n")


def test_resume_takes_up_a_source_or_leaves_it(project):  # noqa: F811
    with Provider("Yes.") as provider:
        Path("wait.py").write_text("async def wait(ctx, input): return (await ctx.receive()).data")
        project.write(
            f"models: {{default: {{provider: openai, name: mock, base_url: '{provider.url}'}}}}\n"
            "agents: {main: {kind: sequence, steps: [w, ask]}, w: {kind: function, run: 'wait:wait'}, ask: {kind: llm}}"
        )

        def reused(session, at_start, at_resume):
            project.call("run", "t.yaml", "--session", session, *at_start)
            return project.call("resume", "t.yaml", "--session", session, "--send", "Hi", "--json", *at_resume).json

        flags = [([], []), (["--reuse", "0"], []), ([], ["--reuse", "0"]), (["--reuse", "0"], ["--no-reuse"])]
        assert [reused(n, *each)["reused"] for n, each in enumerate(flags)] == [0, 1, 1, 0]


async def note(ctx, text):
    await ctx.set("notes", text)
    return {"text": text, "length": len(text)}


def test_prompts_tools_outputs_state_and_cost(system, diff):
    def script(request):
        return len(request.messages) == 1 and call("look", key=request.messages[0].text)

    agents = topology(
        main=Sequence(steps=["note", "ask"]),
        note=note,
        ask=LLM(prompt="{{ input.text }}", tools=[look]),
        state={"notes": StateKey(reduce="append")},
    )
    for session, text in {"a": "x", "b": "y z"}.items():
        run(system, agents, text, model=sampler(lambda request: script(request) or "Done."), session=session)
    *start, cost, arguments, result, written, output, state = found(diff)
    assert start == [(1, "", "input", "x", "y z"), (1, "main/ask", "prompt", "x", "y z")]
    assert (cost[:3], cost[3]["input_tokens"], cost[4]["input_tokens"]) == ((1, "main/ask", "cost"), 4, 7)
    assert arguments == (1, "main/ask/look#1", "arguments", {"key": "x"}, {"key": "y z"})
    assert result == (1, "main/ask/look#1", "output", "found x", "found y z")
    assert written == (1, "main/note", "state.notes", "x", "y z")
    assert output[2:] == ("output", {"text": "x", "length": 1}, {"text": "y z", "length": 3})
    assert state == (None, "", "state.notes", ["x"], ["y z"])
    assert found(diff, "--branch", "main/note") == [written, output]


def test_the_order_of_the_log_does_not_count(diff):
    agents = topology(
        main=Map(agent="row"),
        row=Parallel(branches=["note", "ask"]),
        note=note,
        ask=LLM(),
        state={"notes": StateKey(reduce="append")},
    )
    orders = set()
    for seed, session in enumerate("ab"):
        with tellask.System(STORE, _scheduler=shuffled(seed)) as system:
            run(system, agents, list("abcdefghijkl"), model=echo(), session=session)
            orders.add(tuple(event.branch for event in system.events(session).get(WAIT)))
    assert (len(orders), found(diff)) == (2, [])


def failing(times):
    left = [times]

    async def work(ctx, input):
        if left[0] and input == "b":
            left[0] -= 1
            raise ValueError("not yet")
        return input

    return work


def test_only_the_last_attempt_counts(system, diff):
    for session, failures in {"a": 0, "b": 2}.items():
        agents = topology(
            main=Map(agent="work"), work=Function(run=failing(failures), retry=Retry(attempts=2, backoff=0))
        )
        run(system, agents, ["a", "b"], session=session)
    assert (1, "main/work[1]", "error", ..., "ValueError: not yet") in found(diff)
    resume(system, agents, "b")
    assert found(diff) == []


def test_steps_that_saw_a_failure_which_was_redone_do_not_count(system, diff):
    for session, failures in {"a": 0, "b": 1}.items():
        agents = topology(
            main=Sequence(steps=["all", "then"]),
            all=Map(agent="work", join="settled"),
            work=failing(failures),
            then=Router(routes=[Route(when="input[0].error", to="mend")], default="keep"),
            mend=lambda ctx, input: "mended",
            keep=lambda ctx, input: "kept",
        )
        run(system, agents, ["b"], session=session)
    assert (1, "main/then/mend", "output", ..., "mended") in found(diff)
    resume(system, agents, "b", retry_failed=True)
    assert found(diff) == []


def test_runs_are_paired_by_their_number(system, diff):
    agents = topology(main=Loop(body="note", max_rounds=1), note=note, state={"notes": StateKey(reduce="append")})
    for session, texts in {"a": "xy", "b": "xyz"}.items():
        for text in texts:
            run(system, agents, text, session=session)
    *extra, state = found(diff)
    assert ({each[0] for each in extra}, state) == ({3}, (None, "", "state.notes", list("xy"), list("xyz")))
    assert "run 3 main/note[1]: only in b" in diff().out


def test_users_text_cannot_control_the_terminal(system, diff):
    for session in "ab":
        run(system, topology(main=LLM()), f"\x1b[2J{session}\u202e", model=echo(), session=session)
    for out in (diff().out, diff("a", "b", "--json").out):
        assert "[2J" in out
        assert not {"\x1b", "\u202e"} & set(out)


def test_an_error_has_a_status_of_its_own(system, diff):
    run(system, topology(main=LLM()), session="a")
    for arguments, message in {
        ("a", "typo"): "there is no session 'typo'",
        ("a", "a", "--store", "none.db"): "none.db",
        ("a", "a", "--branch", "mian"): "no branch matches",
    }.items():
        ended = diff(*arguments)
        assert (ended.status, message in ended.err, "no differences" in ended.out) == (2, True, False)


WORDS = " ".join(f"word{n}" for n in range(300))
LINES = "\n".join(f"line {n}" for n in range(300))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("1", 1, ['- "1"', "+ 1"]),
        (LINES, LINES.replace("line 150", "new"), ["  ...", "  line 149", "- line 150", "+ new"]),
        (
            WORDS,
            WORDS.replace("word150", "new"),
            ["~ ...rd146 word147 word148 word149 [-word150-]{+new+} word151 word152 word153 word1..."],
        ),
        (
            [f"{'x' * 99} old"] * 5,
            [f"{'x' * 99} new"] * 5,
            ["  [", *[f'~ ...{"x" * 29} [-old-]{{+new+}}",'] * 3, "~ ... (2 more lines)"],
        ),
    ],
    ids=["types", "lines", "words", "long lines"],
)
def test_a_long_text_shows_only_what_changed(a, b, expected):
    assert [" ".join(line) for line in diff_lines(a, b)] == expected


def test_a_difference_of_any_size_takes_a_few_lines():
    for a, b in [(list(range(50_000)), list(range(0, 100_000, 2))), (WORDS * 50, WORDS.replace("1", "2") * 50)]:
        lines = diff_lines(a, b)
        assert len(lines) <= MAX_LINES + 1
        assert max(len(text) for _, text in lines) < 500


def test_a_batch_of_records_is_reused_and_compared(project, diff):  # noqa: F811
    def batch(session, lines, *more):
        Path(f"{session}.in.jsonl").write_text("\n".join(lines))
        files = "--each", f"{session}.in.jsonl", "--output", f"{session}.jsonl"
        ended = project.call("run", "t.yaml", *files, "--session", session, *more)
        return ended, [json.loads(line)["output"] for line in Path(f"{session}.jsonl").read_text().splitlines()]

    with Provider(lambda request: f"{request.prompt} {len(provider.requests)}") as provider:
        project.write(
            f"models: {{default: {{provider: openai, name: mock, base_url: '{provider.url}'}}}}\n"
            "agents: {main: {kind: llm}}"
        )
        _, old = batch("a", ['"q"', '"q"', '"r"'], "--concurrency", "1")
    ended, new = batch("b", ['"r"', '"q"', '"q"', "{"], "--reuse", "a")
    assert (new, "3 answers reused" in ended.err) == ([old[2], old[0], old[1], None], True)
    differences = found(diff)
    assert (1, "batch/main[0]", "input", "q", "r") in differences
    assert (1, "batch/[3]", "status", ..., "failed") in differences
    batch("c", ['"q"', '"q"', '"r"'], "--reuse", "a")
    assert diff("a", "c").status == 0


def test_a_history_and_a_clients_tools_are_compared(system, diff):
    for session, name, tools in [("a", "Ann", []), ("b", "Bob", [{"name": "locate"}])]:
        history = [{"role": "user", "content": f"I am {name}."}, {"role": "assistant", "content": "Hello."}]
        run(system, topology(main=LLM()), "hi", model=echo(), session=session, history=history, tools=tools)
    history, tools = found(diff)
    assert history == (1, "", "history", "user: I am Ann.\nassistant: Hello.", "user: I am Bob.\nassistant: Hello.")
    assert (tools[2:4], tools[4][0]["name"]) == (("tools", ...), "locate")
