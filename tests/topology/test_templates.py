"""Templates and expressions over JSON data."""

import contextlib
from types import MappingProxyType

import pytest

from tellask.topology.errors import TemplateError
from tellask.topology.templates import evaluate, names, render


def variables():
    return {
        "input": {"items": [1, 2], "rows": [{"n": 1, "ok": True}, {"n": 2, "ok": False}], "none": None},
        "task": "<é> {{ 7 * 7 }}",
        "state": MappingProxyType({"x": 1, "get": "mine"}),
    }


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ task }}\n", "<é> {{ 7 * 7 }}\n"),
        ('Use {"a": {"b": {{ state.x }}}} and ${NAME}', 'Use {"a": {"b": 1}} and ${NAME}'),
        ("${#x} {{ state.x }} ${y#}", "${#x} 1 ${y#}"),
        ("{% raw %}{{ x }}{% endraw %}", "{{ x }}"),
        ("{{ input.items }} {{ input.rows[0] }} {{ input.none }}", '[1, 2] {"n": 1, "ok": true} null'),
        ("{{ true }} {{ [none] }}", "true [null]"),
        ("{{ 'is ' ~ input.rows[0].ok }}", "is true"),
        ("{{ input.rows | join('; ', attribute='ok') }}", "true; false"),
        ("{{ input.rows[0] | trim }}", '{"n": 1, "ok": true}'),
        ("{{ state }} {{ state | tojson }}", '{"x": 1, "get": "mine"} {"x": 1, "get": "mine"}'),
        ("{{ task | tojson }}", '"<é> {{ 7 * 7 }}"'),
        ("{% for key, value in state.items() %}{{ loop.index }}{{ key }} {% endfor %}", "1x 2get "),
        ("a{{ 'b' if false }}", "a"),
    ],
)
def test_a_template_gives_its_text_as_typed_and_its_values_as_json(source, text):
    assert render(source, variables()) == text


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("state", {"x": 1, "get": "mine"}),
        ("[state.x, state['x'], state.get('x'), state.get('y', 2), state.get]", [1, 1, 1, 2, "mine"]),
        ("['x' in state, state.x is defined, state.y is defined, state.keys is defined]", [True, True, False, False]),
        ("state.y | default(3)", 3),
        ("input.items", [1, 2]),
        ("input.rows | selectattr('ok') | map(attribute='n')", [1]),
        ("input.rows | selectattr('ok') | length", 1),
        ("{'a': range(2), 'b': state.keys(), 'c': (1, 2)}", {"a": [0, 1], "b": ["x", "get"], "c": [1, 2]}),
        ("input.none == null", True),
        ("task.upper()[:3]", "<É>"),
        (" {{ input.items | length > 1 }}\n", True),
    ],
)
def test_an_expression_gives_plain_data(source, value):
    result = evaluate(source, variables())
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("output", "'output' is undefined"),
        ("state.y", "there is no key 'y'; the keys are x and get"),
        ("input.itmes", "there is no key 'itmes'; did you mean 'items'"),
        ("input.values", "there is no key 'values'"),
        ("{'a': [state.y]}", "there is no key 'y'"),
        ("state.y is none", "there is no key 'y'"),
        ("input.rows | map(attribute='y')", "there is no key 'y'"),
        ("input.items[5]", "a list of length 2 has no item 5"),
        ("task.title", "has no key 'title'"),
        ("input.none.x", "null has no key 'x'"),
        ("1 / 0", "division by zero"),
        ("input.items.append(3)", "a template can only read its values"),
        ("input.clear()", "a template can only read its values"),
        ("task.__class__", "a template can only read its values"),
    ],
)
def test_what_cannot_be_evaluated_is_an_error_that_names_the_cause(source, message):
    given = variables()
    with pytest.raises(TemplateError, match=message):
        evaluate(source, given)
    with pytest.raises(TemplateError, match=message):
        render("{{ " + source + " }}", given)
    assert given == variables()


@pytest.mark.parametrize(
    "source",
    ["{% set input.x = 1 %}", "{% set input.x %}1{% endset %}", "{{ [input.items] | map('indent') }}"],
)
def test_a_template_cannot_change_a_value(source):
    given = variables()
    with contextlib.suppress(TemplateError):
        render(source, given)
    assert given == variables()


def test_an_error_quotes_the_line_at_fault():
    with pytest.raises(TemplateError, match=r"^in 'b \{\{ state\.y \}\}': there is no key 'y'"):
        render("a\nb {{ state.y }}\nc", variables())


@pytest.mark.parametrize(
    ("source", "expression", "message"),
    [
        ("{{ state.x }} > 1", True, "an expression is written without"),
        ("state.x = 1", True, "unexpected '='"),
        ("", True, "unexpected 'end of template'"),
        ("(" * 5000, True, "too deeply nested"),
        ("{% if input %}{{ input | nosuch }}{% endif %}", False, "unknown filter 'nosuch'"),
        ("{{ input | random }}", False, "unknown filter 'random'"),
        ("{% include 'other' %}", False, "cannot include"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_compiled_is_found_without_any_values(source, expression, message):
    with pytest.raises(TemplateError, match=message):
        names(source, expression=expression)


def test_names_are_the_variables_that_must_be_given():
    template = "{% for n in range(round) %}{{ n }}{% endfor %}{% if task %}{% set a = 1 %}{% endif %}{{ a }}"
    assert names(template, expression=False) == {"round", "task"}
    assert names("input", expression=False) == set()
    assert names("input", expression=True) == {"input"}
    assert names("state.input | round", expression=True) == {"state"}
