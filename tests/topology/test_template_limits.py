"""A template or an expression that would take gigabytes, or never end, is refused by the limit that it passes."""

import pytest
from support import finish, topology
from support.capped import capped

import tellask
from tellask import LLM, Entity, Function
from tellask.testing import ScriptedModel
from tellask.topology.errors import TemplateError
from tellask.topology.templates import budget, evaluate, render

DIGITS, SIZE, STEPS = "limit of 4,300 digits", "limit of 100,000,000 characters", "limit of 20,000,000 steps"
LOOP = "{% for a in range(100000) %}"
DOUBLED = "{% set n = namespace(x=START) %}{% for _ in range(99) %}{% set n.x = NEXT %}{% endfor %}{{ n.x }}"


def doubled(start, next):
    return DOUBLED.replace("START", start).replace("NEXT", next)


EXPRESSIONS = {
    "9**(9**9)": DIGITS,
    "(9**4000) * (9**4000)": DIGITS,
    "5 | round(-10**9)": DIGITS,
    "range(100001)": "(100000)",
    "'x' * 10**10": SIZE,
    "10**10 * [0]": SIZE,
    "[[[0] * 10**4] * 10**4] * 10**4": SIZE,
    "'%10000000000d' % 1": SIZE,
    "'%*d' % (10**10, 1)": SIZE,
    "'%10000000000d' | format(1)": SIZE,
    "'{:10000000000}'.format(1)": SIZE,
    "'{:{}}'.format(1, 10**10)": SIZE,
    "('{a}' * 10**4).format_map({'a': 'x' * 10**6})": SIZE,
    "'x' | center(10**10)": SIZE,
    "'x'.ljust(10**10)": SIZE,
    "'\t'.expandtabs(10**9)": SIZE,
    "'a\nb' | indent(10**10)": SIZE,
    "[1] | tojson(10**10)": SIZE,
    "('x' * 10**5) | replace('x', 'y' * 10**5)": SIZE,
    "('x' * 10**5).replace('', 'y' * 10**5)": SIZE,
    "('x' * 10**5).translate({120: 'y' * 10**5})": SIZE,
    "('x ' * 10**4) | wordwrap(1, wrapstring='y' * 10**6)": SIZE,
    "range(10**5) | join('x' * 10**5)": SIZE,
    "('x' * 10**5).join(['a'] * 10**5)": SIZE,
    "range(10**5) | map('center', 10**5)": SIZE,
    "[1] | batch(10**10, 0)": SIZE,
    "[1] | slice(10**10)": SIZE,
    "('x ' * 4 * 10**7).split()": SIZE,
    "('x' * 9 * 10**7) | list": STEPS,
    "([[0]] * 10**6) | sum(start=[])": STEPS,
}
GROWTH = {
    LOOP * 3 + "{% endfor %}" * 3: STEPS,
    doubled("'x'", "n.x ~ n.x"): SIZE,
    doubled("'x'", "n.x + n.x"): SIZE,
    doubled("[0]", "[n.x, n.x]"): SIZE,
    doubled("[0]", "(n.x, n.x)"): SIZE,
    doubled("[0]", "{'a': n.x, 'b': n.x}"): SIZE,
    doubled("[0]", "dict(a=n.x, b=n.x)"): SIZE,
    doubled("3", "n.x * n.x"): DIGITS,
    LOOP + "x" * 10_000 + "{% endfor %}": SIZE,
    "{% set all %}" + LOOP + "{{ 'x' * 10**4 }}{% endfor %}{% endset %}": SIZE,
    "{% set text = 'x' * 10**7 %}" + LOOP + "{% if 'y' in text %}{% endif %}{% endfor %}": STEPS,
}
LOOPS = [
    LOOP * 3 + "{% endfor %}" * 3,
    LOOP + "{% for b in range(100000) if false %}{% endfor %}{% endfor %}",
    "{% for a in range(99) %}{{ range(100000) | max }}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for a in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
]


def errors_of(results, prompts):
    topologies = [topology(main=Function(run=lambda ctx, input: 1, result=source)) for source in results]
    topologies += [topology(main=LLM(prompt=source)) for source in prompts]
    with tellask.System("memory") as system:
        return [str(finish(system, each, model=ScriptedModel({"main": "ok"})).error) for each in topologies]


def unrefused(limits, errors):
    pairs = zip(limits.items(), errors, strict=True)
    return {source[:99]: error for (source, limit), error in pairs if not ("TemplateError" in error and limit in error)}


@pytest.mark.slow
def test_a_huge_power_or_text_fails_its_agent_and_names_the_limit():
    digits, size = capped(errors_of, ["9**(9**9)"], ["{{ 'x' * 10**10 }}"])
    assert ("in `result`" in digits, DIGITS in digits, "in `prompt`" in size, SIZE in size) == (True,) * 4


@pytest.mark.slow
def test_each_way_to_build_a_huge_value_or_never_end_is_refused_by_its_limit():
    errors = capped(errors_of, list(EXPRESSIONS), list(GROWTH), megabytes=600)
    assert unrefused(EXPRESSIONS | GROWTH, errors) == {}


@pytest.mark.parametrize("source", LOOPS)
def test_each_way_to_loop_is_counted(source, monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 100_000)
    with pytest.raises(TemplateError, match="limit of 100,000 steps"):
        render(source, {})


def test_a_constant_key_is_held_to_the_limits_while_it_loads():
    with pytest.raises(tellask.TopologyError, match=DIGITS):
        topology(main=Entity(agent="a", key="9**9999"), a=lambda ctx, input: 1)


def test_each_evaluation_has_the_same_budget(monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 1000)

    def passes(count):
        try:
            return render("{% for n in range(input) %}{{ n }}{% endfor %}", {"input": count}) is not None
        except TemplateError:
            return False

    first = [passes(count) for count in range(0, 400, 10)]
    assert first == sorted(first, reverse=True) == [passes(count) for count in range(0, 400, 10)]
    assert set(first) == {True, False}


@pytest.mark.slow
def test_large_honest_work_is_within_the_limits():
    rows = {"input": [{"id": n, "text": "x" * 100} for n in range(5000)]}
    gathered = (
        "{% set all = namespace(ids=[], text='') %}{% for row in input %}{% if row.id not in all.ids %}"
        "{% set all.ids = all.ids + [row.id] %}{% set all.text = all.text ~ row.text %}{% endif %}"
        "{{ loop.cycle('', '') }}{% endfor %}{{ all.ids | length }} {{ all.text | length }}"
    )
    assert render(gathered, rows) == "5000 500000"
    assert evaluate("input | map(attribute='id') | batch(10) | sum(start=[]) | length", rows) == 5000
    assert evaluate("'{{\"id\": 123456789012}} {}'.format(2**64)", {}) == f'{{"id": 123456789012}} {2**64}'
