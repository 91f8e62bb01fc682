"""`tellask.testing.evaluate`: what is run, what is a score, and what is compared."""

import itertools
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import TypedDict

import pytest
from support import WAIT, events, topology

import tellask
from tellask import LLM, Function, Loop, Refused
from tellask.testing import EvaluationFailed, ScriptedModel, check_log, evaluate


async def echo(ctx, input):
    if input == "fail":
        raise ValueError("no answer")
    return input


ECHO = topology(main=Function(run=echo))
ASK = topology(main=LLM())


def cases(*pairs):
    return [{"input": input, "expected": expected} for input, expected in pairs]


def failing(*arguments, **options):
    with pytest.raises(EvaluationFailed) as raised:
        evaluate(*arguments, **options)
    return raised.value.evaluation


def scores(evaluation):
    return [case.score for case in evaluation.cases]


def giving(outputs):
    return topology(main=Function(run=lambda ctx, input: outputs[input]))


def test_a_case_is_as_a_run_of_its_own_and_never_sees_what_is_expected(system):
    def look(ctx, input):
        return [input, ctx.task, dict(ctx.state)]

    model = ScriptedModel(lambda request: f"{len(request.messages)}")
    agents = {"talk": Loop(body="say", max_rounds=2), "say": LLM(save_as="said"), "look": Function(run=look)}
    # `case` is a name that an evaluation would give an agent of its own.
    tested = topology(main=tellask.Sequence(steps=["case", "talk", "look"]), case=Function(run=look), **agents)
    tested = tested.replace(limits=tellask.Limits(max_depth=2))
    alone = system.start(tested, "a", models={"default": model}).result().get(WAIT).output
    assert alone == ["3", "a", {"said": "3"}]
    given = cases(("a", alone), ("b", ["SECRET"]))
    evaluation = evaluate(tested, given, repeat=2, system=system, models={"default": model})
    assert scores(evaluation) == [1, 0]
    assert "SECRET" not in repr([model.requests, evaluation.cases[1].trials])
    assert check_log(events(system, evaluation.session)) == []


def test_equality_is_that_of_json():
    same = [({"a": 1, "b": [2]}, {"b": [2.0], "a": 1}), (None, None), ("é", "é")]
    other = [(True, 1), ([0], [False]), ("a ", "a"), (None, "a"), ("a", None), ([True], [["True"]])]
    assert scores(evaluate(ECHO, cases(*same, *other))) == [1] * len(same) + [0] * len(other)


def test_text_is_not_compared_with_another_type_unless_it_is_parsed():
    given = cases((42, "42"), ({"a": 1}, '{"a": 2}'), (None, "null"), ("7", 7), (1000, "1,000"))
    refused = failing(ECHO, given)
    assert (scores(refused), refused.mean) == ([None] * 5, None)
    assert "parse_json=['expected']" in refused.cases[0].trials[0].error
    assert "the output is text and `expected` is a number" in refused.cases[3].trials[0].error
    parsed = failing(ECHO, given, parse_json=["expected"])
    assert (scores(parsed), parsed.cases[4].trials[0].status) == ([1, 0, 1, None, None], "unreadable")


@dataclass
class Graded:
    score: float
    reason: str


def test_a_scorer_gets_what_its_parameters_name_and_gives_a_number_or_an_object():
    async def later(expected, input, output, state, deps):
        return {"score": deps * output + expected, "reason": f"{input} {state}"}

    tested = topology(main=Function(run=lambda ctx, n: n + 1, save_as="n"))
    (trial,) = evaluate(tested, cases((1, 5)), score=later, deps=10).cases[0].trials
    assert (trial.score, trial.reason, trial.output) == (25, "1 {'n': 2}", 2)
    given = [True, Decimal("0.5"), Graded(-2, "bad")]
    assert scores(evaluate(ECHO, [{"input": n} for n in range(3)], score=lambda output: given[output])) == [1, 0.5, -2]


def test_what_has_no_score_is_left_out_and_fails_the_evaluation_whatever_its_mean():
    wrong = [float("nan"), float("inf"), 10**400, "1", None, [1], {"score": "1"}, {"grade": 1}]

    def score(output, expected):
        return 1 if output == "good" else wrong[output]

    given = [*cases(("good", 0), ("fail", 0), *((n, 0) for n in range(len(wrong) + 1))), {"input": 1}, "text"]
    evaluation = failing(ECHO, given, score=score, min_score=0.5)
    trials = [case.trials[0] for case in evaluation.cases]
    assert [trial.status for trial in trials] == ["scored", "failed", *["scorer_failed"] * 9, *["unreadable"] * 2]
    assert [trial.output for trial in trials[2:11]] == list(range(9))
    assert all(trial.error.startswith("NoScore: the scorer gave") for trial in trials[2:10])
    assert (evaluation.mean, evaluation.scored) == (1, 1)
    assert [each.split(",")[0] for each in evaluation.problems] == [
        "1 case failed",
        "9 cases could not be scored",
        "2 cases could not be read",
    ]


def test_failed_score_is_only_for_failures_of_the_topology():
    evaluation = evaluate(ECHO, cases(("a", "a"), ("fail", "a")), failed_score=0)
    assert (evaluation.mean, evaluation.warnings) == (0.5, ("1 case failed, and got 0",))
    assert scores(failing(ECHO, cases((1, "1")), failed_score=0)) == [None]


def test_the_least_score_ignores_rounding_and_no_cases_is_no_pass():
    given = [{"input": 0.1}, {"input": 0.7}]
    assert evaluate(ECHO, given, score=lambda output: output, min_score=0.4).passed
    assert "below" in failing(ECHO, given, score=lambda output: output, min_score=0.40001).problems[0]
    assert failing(ECHO, []).problems == ("there are no cases",)


class Grade(TypedDict):
    score: int


def test_a_judges_requests_are_logged_and_paid_for_and_its_failure_is_not_the_topologys(system):
    def respond(request):
        text = request.messages[0].text
        answer = text if request.agent == "main" else "Fine!" if "b" in text else {"score": len(text)}
        return tellask.Reply((tellask.Text(str(answer).replace("'", '"')),), usage=tellask.Usage(1, 1))

    judge = LLM(prompt="{{ input.input }}{{ input.output }}{{ input.expected }}", output=Grade)
    options = {"system": system, "models": {"default": ScriptedModel(respond)}, "failed_score": 0}
    evaluation = failing(topology(main=LLM(), judge=judge), cases(("a", "xy"), ("b", "")), score="judge", **options)
    assert (scores(evaluation), evaluation.cases[1].trials[0].output) == ([4, None], "b")
    assert evaluation.usage.total_tokens == 2 * len(events(system, evaluation.session, "model_replied")) == 12


def test_repeats_of_a_case_do_not_narrow_the_interval_as_more_cases_would():
    given = cases(*((n, n if n % 2 else None) for n in range(4)))
    once, often, doubled = evaluate(ECHO, given), evaluate(ECHO, given, repeat=3), evaluate(ECHO, given + given[:1])
    assert (once.mean, once.interval) == (often.mean, often.interval) == (doubled.mean, doubled.interval)
    assert [len(case.trials) for case in doubled.cases] == [2, 1, 1, 1]
    assert "1 case came more than once" in doubled.warnings[0]


def test_a_baseline_is_matched_by_content_and_the_rest_is_counted(system):
    def run(outputs, given, **options):
        return failing(giving(outputs), given, system=system, **options)

    first = cases(("same", {"a": 1, "b": 2}), ("falls", 1), ("rises", 1), ("breaks", 1), ("goes", 1), ("edited", 1))
    run({"same": 0, "falls": 1, "rises": 0, "breaks": 1, "goes": 1, "edited": 1}, [*first, 5], session="a")
    second = cases(("edited", 2), ("breaks", 1), ("rises", 1.0), ("falls", 1), ("same", {"b": 2, "a": 1}), ("new", 1))
    evaluation = run({"same": 0, "falls": 0, "rises": 1, "edited": 2, "new": 1}, [*second, 5], baseline="a")
    assert [case.change for case in evaluation.cases] == ["new", "unscored", "better", "worse", "same", "new", "new"]
    found = evaluation.baseline
    assert (found.paired, found.new, found.removed, found.unscored, found.difference) == (3, 3, 3, 1, 0)
    assert (found.mean, evaluation.mean) == (pytest.approx(1 / 3), 0.6)
    assert [(case.input, case.baseline.number, case.baseline.score) for case in evaluation.worse] == [("falls", 2, 1)]
    unrelated = run({"x": 1}, cases(("x", 1)), baseline="a", score=lambda output: 1)
    assert "no case has a score both here and in the baseline" in unrelated.problems
    assert "the baseline was scored by equality" in unrelated.warnings[0]


def test_each_repeat_reuses_its_own_answer_wherever_its_case_has_moved(system):
    numbers = itertools.count()
    model = ScriptedModel(lambda request: f"sample {next(numbers)}")

    def samples(inputs, **options):
        given = cases(*((input, "") for input in inputs))
        evaluation = evaluate(ASK, given, system=system, models={"default": model}, **options)
        return {case.input: [trial.output for trial in case.trials] for case in evaluation.cases}, evaluation.reused

    first, _ = samples("abc", repeat=3, session="first")
    assert len({*itertools.chain(*first.values())}) == 9
    assert samples("cab", repeat=3, reuse="first") == (first, 9)
    more, reused = samples("xbca", repeat=4, reuse="first")
    assert ({name: more[name][:3] for name in first}, reused) == (first, 9)
    assert len({*itertools.chain(*more.values())}) == len(model.requests) == 16


@pytest.mark.slow
def test_after_a_crash_at_any_event_it_goes_on_to_the_same_scores(system):
    model, given = ScriptedModel(lambda request: request.messages[-1].text), cases(("a", "a"), ("b", "c"))
    options = {"system": system, "models": {"default": model}, "score": lambda output, expected: output == expected}
    whole = evaluate(ASK, given, session="s", **options)
    log = events(system, "s")
    for seq in range(1, len(log) + 1):
        model.requests.clear()
        resumed = evaluate(ASK, given, session=system.fork("s", seq).get(WAIT), resume=True, **options)
        assert resumed.cases == whole.cases
        assert len(model.requests) == sum(event.kind == "model_replied" for event in log[seq:])
    with pytest.raises(Refused, match="a change to its cases"):
        evaluate(ASK, given[:1], session="s", resume=True, **options)


def test_one_that_stops_early_raises_and_a_mended_scorer_needs_no_new_answers(system):
    model, verdicts = ScriptedModel({"main": "two words"}), {"a": 1, "b": "good", "c": 0}
    options = {"system": system, "models": {"default": model}, "session": "s", "concurrency": 1}
    options |= {"cases": [{"input": each} for each in verdicts], "score": lambda output, input: verdicts[input]}
    with pytest.raises(EvaluationFailed, match=r"is paused: .*LimitReached") as raised:
        evaluate(ASK.replace(limits=tellask.Limits(max_tokens=2)), **options)
    assert (raised.value.evaluation, raised.value.result.status) == (None, "paused")
    assert scores(failing(ASK, resume=True, **options)) == [1, None, 0]
    verdicts["b"] = 1
    assert scores(evaluate(ASK, resume=True, retry_failed=True, **options)) == [1, 1, 0]
    assert len(model.requests) == 3


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"score": lambda got, wanted: 1}, "this one has (got, wanted)"),
        ({"score": lambda output, case: 1}, "this one has (output, case)"),
        ({"score": "juge"}, "did you mean 'judge'"),
        ({"score": "judge"}, "answers in text"),
        ({"score": 1}, "must be a function"),
        ({"repeat": 0}, "repeat must be"),
        ({"min_score": float("nan")}, "finite number"),
        ({"parse_json": ["output"]}, "parse_json takes"),
        ({"baseline": "run"}, "is not an evaluation"),
        ({"session": "run"}, "needs a new session"),
        ({"report": "report.json"}, "must end in .html"),
        ({"retry_failed": True}, "goes with `resume`"),
        ({"system": None, "reuse": "run"}, "need the `system`"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(system, options, says):
    system.start(ECHO, session="run").result().get(WAIT)
    with pytest.raises(Refused, match=re.escape(says)):
        evaluate(topology(main=LLM(), judge=LLM()), cases((1, 1)), **{"system": system, **options})
    assert len(system.sessions().get(WAIT)) == 1
