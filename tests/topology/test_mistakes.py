"""Each mistake in a file is reported once, with its line and the likely intent."""

import contextlib
import json
import pickle
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tellask import TopologyError, load
from tellask.topology.load.keys import AGENT_KEYS, TOP_KEYS
from tellask.topology.specs import KINDS

STEPS = '''
def work(ctx, input): ...
def lonely(input): ...
def stream(ctx, input): yield
async def slow(old, x): ...
def look(path: str):
    """Look at a file."""
def mute(path: str): ...
class Opaque: ...
LIMIT = 3
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    (folder / "steps.py").write_text(STEPS)
    (folder / "broken.py").write_text("def divide():\n    return 1 / 0\n\ndivide()\n")
    return folder


def problems_of(folder, text, form="yaml"):
    path = folder / f"t.{form}"
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    with pytest.raises(TopologyError) as caught:
        load(path)
    return [(problem.line, problem.message) for problem in caught.value.problems]


def assert_only(problems, line, phrase):
    assert [(found, phrase if phrase in message else message) for found, message in problems] == [(line, phrase)]


HEAD = "agents:\n  main: {kind: sequence, steps: [write, review]}\n  write: {kind: llm}\n  review:\n    kind: llm\n"


@pytest.mark.parametrize(
    ("tail", "line"),
    [
        ("  tools: [steps:look]\n", 6),
        ("  tools:\n    - steps:look\n", 6),
        ("tools: [steps:look]\n", 6),
        ("  tools: [steps:look]\n    save_as: x\n", 6),
        ("  tools:\n    - steps:look\n    save_as: x\n", 6),
        ("tools: [steps:look]\n  other: {kind: llm}\n", 6),
        ("   tools: [steps:look]\n", 6),
        ("      tools: [steps:look]\n", 6),
        ('    prompt: "Hi"\n      tools: [steps:look]\n', 7),
        ("    retry:\n      attempts: 2\n      tools: [steps:look]\n", 8),
        ("    params:\n      seed: 2\n      tools: [steps:look]\n", 8),
        ("    instruction: |\n      Review.\n      tools: [steps:look]\n", 8),
        ("    instruction: >\n      Review.\n      tools:\n        - steps:look\n", 8),
    ],
)
def test_a_misindented_tools_names_the_agent_that_it_belongs_to(folder, tail, line):
    phrase = "'tools' is at the wrong level: it probably belongs to the agent 'review'"
    assert_only(problems_of(folder, HEAD + tail), line, phrase)


def test_text_and_params_that_only_look_misindented_are_left_alone(folder):
    tail = "    instruction: |\n      tools: none are needed\n    params: {tools: [{type: web_search}]}\n"
    (folder / "fine.yaml").write_text(HEAD + tail)
    assert load(folder / "fine.yaml").agents["review"].params == {"tools": ({"type": "web_search"},)}


@pytest.mark.parametrize(
    ("form", "text", "line"),
    [
        ("yaml", "agents:\n  a:\n    kind: function\n    rnu: steps:work\n", 4),
        ("toml", "[agents.a]\nkind = 'function'\ndescription = '''\nrnu = 1\n'''\nrnu = 'steps:work'\n", 6),
        ("json", '{"agents": {\n"a": {\n"description": "rnu", "kind": "function",\n"rnu":\n"steps:work"}}}', 4),
    ],
)
def test_a_misspelt_key_is_not_also_reported_as_missing(folder, form, text, line):
    assert problems_of(folder, text, form) == [(line, "agents.a: unknown key 'rnu'; did you mean 'run'?")]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("yaml", "agents:\n  a:\n    kind: llm\n    kind: llm\n    max_turns: 0\n"),
        ("toml", "[agents.a]\n\nkind = 'llm'\n'kind' = 'llm'\nmax_turns = 0\n"),
        ("json", '{"agents": {\n"a": {\n"kind": "llm",\n"kind": "llm",\n"max_turns": 0}}}'),
    ],
)
def test_a_key_given_twice_names_both_lines_and_hides_no_other_mistake(folder, form, text):
    assert problems_of(folder, text, form) == [
        (4, "'kind' is given twice, first on line 3; keep one"),
        (5, "agents.a.max_turns: must be at least 1, not 0"),
    ]


def test_all_mistakes_come_at_once_in_line_order(folder):
    path = folder / "many.yaml"
    path.write_text(
        "agents:\n"
        "  main:\n"
        "    kind: sequence\n"
        "    steps:\n"
        "      - write\n"
        "      - reveiw\n"
        "  write: {kind: llm, prompt: '{{ inptu }}', timeout: 0}\n"
        "  review: {kind: function, run: 'steps:wrok'}\n"
        "limit: {}\n"
    )
    with pytest.raises(TopologyError) as caught:
        load(path)
    assert str(caught.value).splitlines() == [
        f"{path}:6: agents.main.steps[1]: there is no agent 'reveiw'; did you mean 'review'?",
        f"{path}:7: agents.write.timeout: must be above 0, not 0",
        f"{path}:7: agents.write.prompt: unknown name 'inptu'; did you mean 'input'?",
        f"{path}:8: agents.review.run: 'steps' has no 'wrok'; did you mean 'work'?",
        f"{path}:9: unknown key 'limit'; did you mean 'limits'?",
    ]
    assert pickle.loads(pickle.dumps(caught.value)).problems == caught.value.problems


@pytest.mark.parametrize(
    ("agent", "phrase"),
    [
        ("{kind: lmm}", "not 'lmm'; did you mean 'llm'?"),
        (
            "{kind: swarm}",
            "expected function, llm, a2a, sequence, parallel, map, loop, router, graph or entity, not 'swarm'",
        ),
        ("{kind: graph, edges: []}", "it is empty"),
        ("{kind: graph, edges: leaf -> b}", "write ['leaf -> b']"),
        ("{kind: graph, edges: [leaf]}", "expected 'a -> b' or {from, to, when}, not the text 'leaf'"),
        ("{kind: graph, edges: [leaf ->]}", "expected 'a -> b' or {from, to, when}"),
        ("{kind: graph, edges: ['leaf -> b, c']}", "write an edge for each"),
        ("{kind: graph, edges: [b -> laef]}", "edges[0]: there is no agent 'laef'; did you mean 'leaf'?"),
        ("{kind: graph, edges: [{source: b, to: leaf}]}", "unknown key 'source'; did you mean 'from'?"),
        ("{kind: graph, edges: [{to: leaf}]}", "edges[0]: 'from' is missing"),
        ("{kind: graph, edges: [b -> leaf], nodes: [b]}", "nodes are the agents that its 'edges' name"),
        ("{kind: graph, edges: [b -> leaf, {from: b, to: leaf}]}", "edges[1]: b -> leaf is an edge twice"),
        ("{kind: graph, edges: [b -> leaf, leaf -> b]}", "edges[1]: this makes a cycle, b -> leaf -> b"),
        ("{kind: graph, edges: [b -> b]}", "this makes a cycle, b -> b"),
        ("{kind: graph, edges: [b -> main, leaf -> main]}", "this makes a cycle, main -> a -> main"),
        ("{kind: graph, edges: [{from: b, to: leaf, when: round}]}", "'round' is available only in an agent that"),
        ("{kind: router, routes: [{when: output, to: b}]}", "'output' is available only in"),
        ("{type: llm}", "unknown key 'type'; did you mean 'kind'?"),
        ("{run: steps:work}", "'kind' is missing; its keys are those of 'kind: function'"),
        ("steps:work", "expected an agent, with a 'kind', not the text 'steps:work'"),
        ("{kind: function}", "'run' is missing"),
        ("{kind: function, run: steps:work, tools: []}", "'tools' is a key of llm agents, not of function agents"),
        ("{kind: parallel, steps: [leaf]}", "not of parallel agents; did you mean 'branches'?"),
        ("{kind: llm, temperature: 0}", "goes under 'params'"),
        ("{kind: llm, handoffs: [leaf]}", "did you mean 'hands_off_to'?"),
        ("{kind: llm, hands_off_to: [a]}", "'a' cannot hand off to itself"),
        ("{kind: llm, hands_off_to: [laef]}", "did you mean 'leaf'?"),
        ("{kind: llm, hands_off_to: [leaf, leaf]}", "hands_off_to[1]: 'leaf' is listed twice"),
        ("{kind: llm, calls: [leaf, leaf]}", "calls[1]: 'leaf' is listed twice"),
        ("{kind: function, run: steps:work, calls: [b, b]}", "calls[1]: 'b' is listed twice"),
        ("{kind: function, run: steps:work, calls: [laef]}", "did you mean 'leaf'?"),
        ("{kind: function, run: steps:work, hands_off_to: [b]}", "is a key of llm agents, not of function agents"),
        ("{kind: llm, tools: [mcp:tiem]}", "there is no server 'tiem' under 'mcp'; did you mean 'time'?"),
        ("{kind: llm, tools: [mcp:time.now]}", "did you mean 'mcp:time/now'?"),
        ("{kind: llm, tools: [mcp:time/]}", "expected mcp:server or mcp:server/tool, not 'mcp:time/'"),
        ("{kind: llm, tools: [mcp:time/now, mcp:time/now]}", "'mcp:time/now' is listed twice"),
        ("{kind: llm, tools: [mcp:time/now, mcp:time]}", "tools[0]: 'mcp:time' gives this tool already"),
        ("{kind: llm, tools: [mcp:time/look, steps:look]}", "there are two tools named 'look'"),
        ("{kind: llm, tools: [mcp:time/b], calls: [b]}", "two tools named 'b', from 'tools' and from 'calls'"),
        ("{kind: llm, memory: {}}", "it needs 'last_turns' or 'summarize_after_tokens'"),
        ("{kind: llm, memory: {last_turns: 1, summarize_after_tokens: 9}}", "not both"),
        ("{kind: llm, memory: {summarise_after_tokens: 9}}", "did you mean 'summarize_after_tokens'?"),
        ("{kind: llm, max_turns: true}", "expected a whole number, not true"),
        ("{kind: llm, max_turns: 2.5}", "expected a whole number, not 2.5"),
        ("{kind: llm, max_turns: '2'}", "leave out the quotes"),
        ("{kind: llm, max_turns: 1e30}", "the number is too large"),
        ("{kind: llm, timeout: .nan}", "expected a number, not .nan"),
        ("{kind: llm, retry: 3}", "expected a mapping of attempts, backoff, max_backoff and jitter, not 3"),
        ("{kind: llm, retry: {jitter: 2}}", "retry.jitter: must be from 0 to 1, not 2"),
        ("{kind: llm, retry: {backoff: 60}}", "retry.backoff: no wait is longer than 'max_backoff', which is 30"),
        ("{kind: llm, retry: {backoff: 60, max_bakoff: 90}}", "did you mean 'max_backoff'?"),
        ("{kind: loop, body: leaf, on_exhausted: fail}", "on_exhausted: with no 'until', the loop would"),
        ("{kind: loop, body: leaf, on_exhausted: fail, untill: output}", "did you mean 'until'?"),
        ("{kind: llm, memory: 3}", "expected true or false, not 3"),
        ("{kind: llm, params: {top_p: .inf}}", "params.top_p: it is not JSON"),
        ("{kind: llm, params: {think: off}}", 'write false, or "off" in quotes'),
        ("{kind: llm, prompt: !env HOME}", "the YAML tag '!env' is not supported"),
        ("{kind: llm, prompt: {{ input }}}", "text that starts with {{ must be in quotes"),
        ("{kind: llm, prompt: '{{ input'}", "unexpected end of template"),
        ("{kind: llm, prompt: '{{ input | uper }}'}", "unknown filter 'uper'; did you mean 'upper'?"),
        ("{kind: llm, prompt: '{{ topic }}'}", "perhaps state.topic or input.topic"),
        ("{kind: llm, prompt: '{{ output }}'}", "'output' is available only in 'until', 'result' and an edge's"),
        ("{kind: loop, body: leaf, result: round}", "'round' is available only in an agent that is inside a loop"),
        ("{kind: llm, tools: steps:look}", "expected a list, not the text 'steps:look'; write ['steps:look']"),
        ("{kind: llm, tools: [steps: look]}", "leave no space after the colon"),
        ("{kind: llm, tools: [steps:mute]}", "mute cannot be a tool: it has no docstring"),
        ("{kind: llm, tools: [steps:look, steps:look]}", "there are two tools named 'look'"),
        ("{kind: llm, output: steps:Opaque}", "Opaque cannot be decoded from JSON"),
        ("{kind: llm, output: steps:work}", "work cannot be decoded from JSON"),
        ("{kind: function, run: steps.work}", "did you mean 'steps:work'?"),
        ("{kind: function, run: steps.py:work}", "did you mean 'steps:work'?"),
        ("{kind: function, run: stpes:work}", "no module 'stpes' beside the file or on Python's path; did you mean"),
        ("{kind: function, run: steps:LIMIT}", "expected a function, not a value of type int"),
        ("{kind: function, run: steps:lonely}", "lonely(input) cannot be called with (ctx, input)"),
        ("{kind: function, run: steps:stream}", "stream is a generator"),
        ("{kind: function, run: steps:work, tells: [main]}", "'main' is a sequence, but only function, llm"),
        ("{kind: sequence, steps: []}", "it is empty"),
        ("{kind: sequence, steps: [main]}", "this makes a cycle, main -> a -> main"),
        ("{kind: parallel, branches: [leaf, leaf]}", "'leaf' is a branch twice"),
        ("{kind: parallel, branches: [leaf], join: frist}", "first or a whole number, not 'frist'; did you mean"),
        ("{kind: parallel, branches: [leaf, b], join: 3}", "3 cannot be reached: there are only 2 branches"),
        ("{kind: map, agent: leaf, join: 0}", "join: must be at least 1, not 0"),
        ("{kind: map, agent: leaf, join: '2'}", "leave out the quotes"),
        ("{kind: map, agent: leaf, join: true}", "expected all, settled, first or a whole number, not true"),
        ("{kind: router, routes: [{when: input}]}", "routes[0]: 'to' is missing"),
        ("{kind: router, routes: [{when: input, to: leaf}], default: laef}", "did you mean 'leaf'?"),
    ],
)
def test_a_mistake_in_an_agent_gets_one_message(folder, agent, phrase):
    text = f"agents:\n  main: {{kind: sequence, steps: [a, leaf]}}\n  a: {agent}\n  leaf: {{kind: llm}}\n"
    text += "  b: {kind: llm}\nmcp: {time: {command: [clock]}}\n"
    assert_only(problems_of(folder, text), 3, phrase)


@pytest.mark.parametrize(
    ("section", "phrase"),
    [
        ("root: b", "root: there is no agent 'b'; the agents are a"),
        ("mcpServers: {}", "did you mean 'mcp'?"),
        ("mcp: {t: {}}", "mcp.t: it needs 'command' or 'url'"),
        ("mcp: {t: {comand: [x]}}", "did you mean 'command'?"),
        ("mcp: {t: {command: [x], url: 'http://localhost'}}", "give 'command' or 'url', not both"),
        ("mcp: {t: {command: []}}", "needs at least the program"),
        ("mcp: {t: {command: uvx clock}}", "write ['uvx', 'clock']"),
        ("mcp: {t: {command: [uvx], args: [clock]}}", "they follow the program in 'command'"),
        ("mcp: {t: {command: [x], headers: {a: b}}}", "a command takes 'env'"),
        ("mcp: {t: {url: 'http://localhost', env: {a: b}}}", "a url takes 'headers'"),
        ("mcp: {t: {url: 'http://localhost', headers: Bearer sk-1}}", "expected a mapping, not text"),
        ("mcp: {t: {command: [x], tools: {now: {timeout: 0}}}}", "mcp.t.tools.now.timeout: must be above 0"),
        ("mcp: {a/b: {command: [x]}}", "'a/b' cannot name a server"),
        ("limits: {max_depth: 201}", "must be from 1 to 200, not 201"),
        ("description: mine", "'description' is a key of an agent"),
        ("state: {n: {reduce: apend}}", "did you mean 'append'?"),
        ("state: {n: {reduce: append, default: {}}}", "'append' needs a list here, not a mapping"),
        ("state: {n: {reduce: sum, default: true}}", "'sum' needs a number here, not true"),
        ("state: {n: {reduce: merge, default: null}}", "'merge' needs a mapping here, not nothing"),
        ("state: {n: {reduce: steps:lonely}}", "cannot be called with (old, x)"),
        ("state: {n: {reduce: steps:slow}}", "a reducer must be a plain function"),
        ("models: {m: {provider: openai, name: x, base_url: localhost}}", "starts with http://"),
        ("models: {m: {provider: openai, name: x, api_key_env: sk-1}}", "variable, not the key itself"),
        ("models: {m: {provider: openai, model: x}}", "unknown key 'model'; did you mean 'name'?"),
        ("limits: {max_depth: }", "expected a whole number, not nothing"),
    ],
)
def test_a_mistake_outside_the_agents_gets_one_message(folder, section, phrase):
    assert_only(problems_of(folder, f"{section}\nagents:\n  a: {{kind: llm}}\n"), 1, phrase)


@pytest.mark.parametrize(
    ("form", "text", "line", "phrase"),
    [
        ("yaml", "agnets:\n  a: {kind: llm}\nroot: a", 1, "did you mean 'agents'?"),
        ("yaml", "agents:\n  a/b: {kind: llm}", 2, "'a/b' cannot name an agent"),
        ("yaml", f"agents:\n  {'a' * 65}: {{kind: llm}}", 2, "cannot name an agent"),
        ("yaml", "agents:\n  a: {kind: llm}\n  b: {kind: llm}", 1, "'root' is missing, and it could be 'a' or 'b'"),
        ("yaml", "agents:\n  a:\n    kind: function\n  run: steps:work", 4, "belongs to the agent 'a'"),
        ("yaml", "agents:\n  a: {kind: map, agent: b}\nb: {kind: llm}", 3, "belongs directly under 'agents'"),
        ("yaml", "agents:\n  a:\n    kind: map\n    agent: b\n    b: {kind: llm}", 5, "directly under 'agents'"),
        ("yaml", "agents:\n  a: {kind: llm}\n  limits: {max_depth: 3}", 3, "it belongs at the top"),
        ("yaml", "agents:\n  a: {kind: loop, body: bb}\n  b: {kind: llm, prompt: '{{ round }}'}", 2, "no agent 'bb'"),
        ("yaml", "agents:\n  a:\n    kind: llm\n    prompt: |\n      Hi\n\n      {{ x }}\n", 7, "unknown name 'x'"),
        ("yaml", "x-a: &a\n  kind: llm\n  timeout: -1\nagents: {main: *a, b: {<<: *a}}", 3, "must be above 0"),
        ("yaml", "agents:\n\ta: {kind: llm}", 2, "use spaces"),
        ("yaml", "agents:\n  a:\n    prompt: {{ input }} please", 3, "must be in quotes"),
        ("yaml", "agents:\n  a:\n    prompt: Review: this", 3, "text that holds ': ' must be in quotes"),
        ("yaml", "agents:\n  a:\n    prompt: 'Review\n    kind: llm\n", 3, "never closed"),
        ("yaml", "agents:\n  a: {kind: llm\n  b: {kind: llm}\n", 2, "the bracket that opens here"),
        ("yaml", "agents:\n  a:\n    kind sequence\n    steps: [b]", 3, "Write 'kind: sequence'"),
        ("yaml", "agents:\n  a:\n    kind:map\n\n    agent: b", 3, "write 'kind: map'"),
        ("yaml", "agents:\n  a:\n    agent: b\n    kind:map\n    over: x", 4, "write 'kind: map'"),
        ("yaml", "agents:\n  a:\n    kind:\xa0map\n    agent: b", 3, "this line has a no-break space"),
        ("yaml", "name:shop\nagents: {}", 1, "write 'name: shop'"),
        ("yaml", "agents:\n  a: *b", 2, "no anchor &b"),
        ("yaml", "agents: &a\n  a: *a", 2, "no anchor &a"),
        ("yaml", "agents: {}\n---\nagents: {}", 3, "a second YAML document"),
        ("yaml", "name: a\nagents: \x07", 2, "U+0007"),
        ("yaml", "- a\n- b", 1, "not a list"),
        ("toml", "[agents.a]\nkind = llm\n", 2, "not valid TOML"),
        ("toml", "[agents.a]\nkind = 'llm'\nroot = 'a'\n", 3, "it belongs at the top"),
        ("toml", "[agents.a]\nkind = 'llm'\nprompt = 3\n", 3, "expected text, not 3; put it in quotes"),
        ("toml", "[agents.a]\nkind = 'llm'\n[agents.a]\nkind = 'llm'\n", 3, "'a' is given twice, first on line 1"),
        ("toml", "[agents.a]\nkind = 'llm'\n[agents.a.retry]\ntools = ['steps:look']", 4, "belongs to the agent 'a'"),
        ("toml", "[agents]\nb.kind = 'llm'\na.kind = 'sequence'\na.steps = [\n'b',\n'c',\n]", 6, "no agent 'c'"),
        ("json", '{"agents": {\n"a": {"kind": "llm"},\n}}', 2, "a comma cannot come last"),
        ("toml", "[agents.a]\nkind =\xa0'llm'\n", 2, "this line has a no-break space"),
        ("json", "```json\n{}\n```", 1, "remove the Markdown fence"),
        ("json", '{\n// note\n"agents": {}}', 2, "it has no comments"),
        ("json", '{"agents": {"a": {"kind": "llm",\n"timeout": NaN}}}', 2, "expected a number, not nan"),
        ("json", '{"agents": {"a": {"kind": "llm",\n"prompt": "\\ud83d"}}}', 2, "half of a surrogate pair"),
    ],
)
def test_a_mistake_in_the_shape_of_a_file_gets_one_message(folder, form, text, line, phrase):
    assert_only(problems_of(folder, text, form), line, phrase)


def test_an_exception_in_a_module_is_shown_once_with_only_the_users_frames(folder):
    text = "agents:\n  main: {kind: function, run: 'broken:a'}\n  b: {kind: function, run: 'broken:b'}"
    [(line, message)] = problems_of(folder, text)
    assert line == 2
    assert [part.strip() for part in message.splitlines() if "File" in part] == [
        f'File "{folder / "broken.py"}", line 4, in <module>',
        f'File "{folder / "broken.py"}", line 2, in divide',
    ]
    assert message.endswith("ZeroDivisionError: division by zero")


def test_an_alias_bomb_is_refused_before_it_expands(folder):
    levels = [f"x-{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(20)]
    assert_only(problems_of(folder, "\n".join(["x-0: &a0 x", *levels])), 7, "the aliases expand to more than 100,000")


@pytest.mark.parametrize(("form", "start"), [("yaml", "a: "), ("toml", "a = "), ("json", "")])
def test_very_deep_nesting_is_refused(folder, form, start):
    assert_only(problems_of(folder, start + "[" * 100_000, form), 1, "nested more than 64 levels")


KEYS = st.sampled_from(
    sorted({*AGENT_KEYS, *TOP_KEYS, "a", "reduce", "from", "command", "url", "to", "when", "provider"})
)
WORDS = st.sampled_from(
    [*KINDS, "a", "", "{{", "{{ round }}", "input.", "steps:look", "steps:work", "sum", "\ud800", "a -> a", "mcp:a"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
AGENTS = st.builds(
    lambda kind, keys: {"kind": kind, **keys}, st.sampled_from(list(KINDS)), st.dictionaries(KEYS, VALUES, max_size=3)
)
PIECES = ["", "\n", "  ", ": ", "[", "]", "{", "}", '"', "'", "*a", "&a ", "!", "- ", ",", "=", ".", "\\", "<<: ", "? "]
SAMPLES = {
    "yaml": HEAD + "    retry: {attempts: 2}\n    prompt: |\n      {{ input }}\n",
    "toml": "[agents.a]\nkind = 'router'\nretry = {attempts = 2}\n[[agents.a.routes]]\nwhen = '''input'''\nto = 'b'\n",
    "json": '{"agents": {"a": {"kind": "sequence", "steps": ["b"]}, "b": {"kind": "llm", "params": {"n": 1}}}}',
}
FUZZ = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@FUZZ
@given(st.dictionaries(KEYS, AGENTS | VALUES, max_size=3), st.dictionaries(KEYS, VALUES, max_size=2))
def test_no_document_ends_in_a_traceback(folder, agents, rest):
    document = {"agents": agents, **rest}
    (folder / "fuzz.json").write_text(json.dumps(document))
    for source in (document, folder / "fuzz.json"):
        with contextlib.suppress(TopologyError):
            load(source)


@FUZZ
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 5), st.sampled_from(PIECES)), min_size=1, max_size=4))
def test_no_damage_to_a_file_ends_in_a_traceback(folder, edits):
    for form, text in SAMPLES.items():
        for position, length, piece in edits:
            text = text[:position] + piece + text[position + length :]
        (folder / f"fuzz.{form}").write_text(text)
        with contextlib.suppress(TopologyError):
            load(folder / f"fuzz.{form}")


@pytest.mark.parametrize("key", ["result", "prompt"])
def test_a_mapping_in_place_of_a_template_is_named(key):
    with pytest.raises(TopologyError, match=f"{key}: expected"):
        load({"agents": {"a": {"kind": "llm", key: {}}}})
