"""Who gets which recorded answer does not depend on the schedule, nor on where the items now stand."""

import asyncio

import pytest
from reuse_support import prompts, run
from support import completed, events, shuffled, topology

import tellask
from tellask import LLM, Function, Map, Parallel, Sequence

NEW = object()


async def later_first(ctx, item):
    """So that the items ask in about the opposite order to the one in which they start."""
    for _ in range(max(0, 6 - int(ctx.branch.partition("]")[0].rpartition("[")[2]))):
        await ctx.emit(None)
    return item


def batch(prompt="{{ input }}", **options):
    return topology(
        main=Map(agent="row", **options), row=Sequence(steps=["wait", "ask"]), wait=later_first, ask=LLM(prompt=prompt)
    )


def check(agents, before, after, expected, then=None):
    """`expected` has, for each new item, the index of the old one whose answer it gets."""
    store = tellask.open_store("memory")
    with tellask.System(store) as system:
        old = completed(run(system, agents, before, session="a")[0])
    for seed in range(3):
        with tellask.System(store, _scheduler=shuffled(seed)) as system:
            new = completed(run(system, then or agents, after, reuse="a")[0])
        old, new = (list(each.values()) if isinstance(each, dict) else each for each in (old, new))
        assert [old.index(answer) if answer in old else NEW for answer in new] == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("qqq", "qqq", [0, 1, 2]),
        ("qqq", "qqqqq", [0, 1, 2, NEW, NEW]),
        ("qqq", "qq", [0, 1]),
        ("abc", "xabc", [NEW, 0, 1, 2]),
        ("abc", "cab", [2, 0, 1]),
        ("aqbq", "xaqbq", [NEW, 0, 1, 2, 3]),
        ("aqbq", "qq", [1, 3]),
    ],
)
def test_an_item_keeps_its_answer(before, after, expected):
    check(batch(), list(before), list(after), expected)


@pytest.mark.parametrize("limit", [1, 2, 100])
def test_a_new_item_does_not_take_the_answer_of_one_that_has_yet_to_start(limit):
    check(batch("The same", max_concurrency=limit), [1, 2, 3], [9, 3, 1, 2, 8], [NEW, 2, 0, 1, NEW])


def test_an_item_that_has_changed_keeps_its_answer_if_the_request_is_the_same():
    def rows(texts, **more):
        return [{"line": n, "q": text, **more} for n, text in enumerate(texts)]

    check(batch("{{ input.q }}"), rows("abc"), rows("xabc"), [NEW, 0, 1, 2])
    check(batch("{{ input.q }}"), rows("qqq"), rows("qqq", checked=True), [0, 1, 2])


@pytest.mark.parametrize("renumbered", [False, True])
def test_the_samples_of_a_row_move_with_it(renumbered):
    agents = topology(main=Map(agent="votes"), votes=Map(agent="ask", over="[input.q] * 3"), ask=LLM())
    before, after = ([{"q": q, "n": n * renumbered} for n, q in enumerate(each)] for each in ("ab", "xab"))
    check(agents, before, after, [NEW, 0, 1])


def test_the_items_of_a_streaming_map_keep_their_answers(system):
    def answers(items, **options):
        async def rows(ctx, input):
            for item in items:
                yield item

        result, _ = run(system, topology(main=Map(agent="ask", source=rows, collect=False), ask=LLM()), **options)
        replies = sorted(events(system, result.session, "model_replied"), key=lambda event: event.branch)
        return [event.content for event in replies]

    old = answers("qqq", session="a")
    assert answers("xqqq", reuse="a")[1:] == old


def test_more_samples_from_a_function():
    async def main(ctx, count):
        return await asyncio.gather(*(ctx.call("ask", "q") for _ in range(count)))

    check(topology(main=Function(run=main, calls=["ask"]), ask=LLM()), 2, 4, [0, 1, NEW, NEW])


def test_more_branches_of_a_parallel():
    def panel(names):
        return topology(main=Parallel(branches=list(names)), **dict.fromkeys(names, Sequence(steps=["ask"])), ask=LLM())

    check(panel("bc"), "q", "q", [NEW, 0, 1], then=panel("abc"))


def test_editing_one_of_three_prompts_sends_its_requests_and_those_that_depend_on_them(system):
    def pipeline(label):
        return topology(
            main=Map(agent="row"),
            row=Parallel(branches=["summarise", "triage"]),
            triage=Sequence(steps=["label", "reply"]),
            summarise=LLM(prompt="Summarise {{ input }}"),
            label=LLM(prompt=label),
            reply=LLM(prompt="Reply to {{ input }}"),
        )

    rows = list(range(20))
    first, _ = run(system, pipeline("Label {{ input }}"), rows)
    again, sent = run(system, pipeline("Tag {{ input }}"), rows, reuse=first.session)
    assert sorted(request.agent for request in sent) == ["label"] * 20 + ["reply"] * 20
    assert [row["summarise"] for row in completed(again)] == [row["summarise"] for row in first.output]
    one, sent = run(system, pipeline("{{ 'Tag' if input == 7 else 'Label' }} {{ input }}"), rows, reuse=first.session)
    assert ([text.partition(" ->")[0] for text in prompts(sent)], one.reused) == (["Reply to Tag 7", "Tag 7"], 58)
