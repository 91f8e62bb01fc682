"""Topology files that are right, in every form that people save them in."""

import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tellask import LLM, Limits, Map, Memory, ModelSpec, Price, Retry, Route, StateKey, TopologyError, load
from tellask.topology.errors import TellaskError
from tellask.topology.load.text import read_text

STEPS = '''
from __future__ import annotations
from dataclasses import dataclass

@dataclass
class Finding:
    line: int

def report(ctx: NotImported, input: list[Finding]):
    return len(input)

def read_file(path: str) -> str:
    """Read a file."""
    return path
'''

YAML = """\
models:
  default: {provider: openai, name: small, price: {input: 0.25, output: 2}, params: {stop: [END]}}
state:
  findings: {reduce: append, default: [], scope: run}
limits: {max_tokens: 2000000}
agents:
  main: {kind: sequence, steps: [each, pick]}
  each: {kind: map, agent: review, max_concurrency: 200}
  review:
    kind: llm
    instruction: |
      You review the café's files.
      Look under {{ task }}.
    tools: [steps:read_file]
    output: steps:Finding
    memory: {last_turns: 2}
    retry: {attempts: 5}
  pick:
    kind: router
    routes:
      - {when: input, to: report}
  report: {kind: function, run: "steps:report"}
"""

TOML = '''\
limits.max_tokens = 2_000_000  # a comment, with [brackets]
state = {findings = {reduce = "append", default = [], scope = 'run'}}

[models.default]
provider = "openai"
name = "small"
price = {input = 0.25, output = 2}
params.stop = [
    "END",  # and a comma
]

[agents.review.retry]
attempts = 5

[agents]
main = {kind = "sequence", steps = ["each", "pick"]}
"each" = {kind = "map", agent = "review", max_concurrency = 200}
report = {kind = "function", run = "steps:report"}

[agents.review]
kind = "llm"
instruction = """
You review the café's files.
Look under {{ task }}.
"""
tools = ["steps:read_file"]
output = "steps:Finding"
memory.last_turns = 2

[agents.pick]
kind = "router"

[[agents.pick.routes]]
when = "input"
to = "report"
'''

FORMS = {"yaml": YAML, "toml": TOML, "json": json.dumps(yaml.safe_load(YAML), indent=2, ensure_ascii=False)}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "windows-1252"]


def load_yaml(folder, text):
    (folder / "t.yaml").write_text(text, encoding="utf-8")
    return load(folder / "t.yaml")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("form", FORMS)
def test_every_format_and_encoding_gives_the_same_specs(tmp_path, form, encoding):
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / f"review.{form}").write_text(FORMS[form], encoding=encoding, newline="\r\n")
    topology = load(tmp_path / f"review.{form}")

    assert (topology.name, topology.root, topology.limits) == ("review", "main", Limits(max_tokens=2_000_000))
    price = Price(input=0.25, output=2)
    assert topology.models == {
        "default": ModelSpec(provider="openai", name="small", price=price, params={"stop": ("END",)})
    }
    assert topology.state == {"findings": StateKey(reduce="append", default=(), scope="run")}
    assert topology.agents["each"] == Map(agent="review", max_concurrency=200)
    assert topology.agents["pick"].routes == (Route(when="input", to="report"),)
    review = topology.agents["review"]
    assert review.instruction == "You review the café's files.\nLook under {{ task }}.\n"
    assert (review.memory, review.retry) == (Memory(last_turns=2), Retry(attempts=5))
    assert [signature.name for signature in topology.tools["review"]] == ["read_file"]
    assert topology.outputs["review"].decode('{"line": 3}') == review.output(line=3)
    assert topology.inputs["report"].decode('[{"line": 3}]') == [review.output(line=3)]


def test_a_mapping_may_hold_functions_and_types_or_references():
    def work(ctx, input):
        return input

    agents = {
        "main": {"kind": "sequence", "steps": ["a", "b", "c"]},
        "a": {"kind": "function", "run": work},
        "b": {"kind": "function", "run": "operator:add"},
        "c": {"kind": "llm", "output": list[int]},
    }
    topology = load({"agents": agents})
    assert (topology.name, topology.agents["a"].run, topology.agents["b"].run(1, 2)) == ("topology", work, 3)
    assert topology.outputs["c"].decode("[1]") == [1]
    assert agents["a"] == {"kind": "function", "run": work}


def test_yaml_words_and_numbers_stay_text_where_text_is_expected(tmp_path):
    topology = load_yaml(
        tmp_path,
        """
        name: 3.10
        models: {default: {provider: OpenAI, name: 4.10, headers: {X-Version: 2023-06-01, X-On: on}}}
        agents:
          on: {kind: Parallel, branches: [no, 007]}
          no: {kind: LLM, prompt: true, save_as: 1e3}
          007: {kind: llm, prompt: "\\ud83d\\ude00", description: null}
        """,
    )
    assert (topology.name, topology.root, topology.agents["on"].branches) == ("3.10", "on", ("no", "007"))
    assert topology.agents["no"] == LLM(prompt="true", save_as="1e3")
    assert topology.agents["007"] == LLM(prompt="😀")
    assert topology.models["default"].name == "4.10"
    assert topology.models["default"].headers == {"X-Version": "2023-06-01", "X-On": "on"}


def test_yaml_numbers_and_truth_values_take_their_usual_spellings(tmp_path):
    topology = load_yaml(
        tmp_path,
        """
        limits: {max_tokens: 1e3, max_cost: .5, max_seconds: 1_000}
        state:
          notes:
        agents:
          a: {kind: llm, memory: no, tools: , params: {top_p: 1e-1, on: TRUE, day: 2024-01-02, at: 1:30, n: "3"}}
        """,
    )
    assert topology.limits == Limits(max_tokens=1000, max_cost=0.5, max_seconds=1000)
    assert type(topology.limits.max_tokens) is int
    assert topology.state == {"notes": StateKey()}
    params = {"top_p": 0.1, "on": True, "day": "2024-01-02", "at": "1:30", "n": "3"}
    assert topology.agents["a"] == LLM(memory=False, params=params)


def test_a_key_overrides_a_merged_one_and_the_first_merge_wins(tmp_path):
    topology = load_yaml(
        tmp_path,
        """
        x-base: &base {kind: llm, max_turns: 3, prompt: base}
        x-more: &more {max_turns: 4, timeout: 9}
        agents:
          main: {kind: sequence, steps: [a, b]}
          a: &a {prompt: own, <<: [*base, *more]}
          b: *a
        """,
    )
    assert topology.agents["a"] == topology.agents["b"] == LLM(prompt="own", max_turns=3, timeout=9)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.yaml", b"", "the file is empty; a topology needs at least 'agents'"),
        ("t.toml", b"# only a comment\n", "the file is empty; a topology needs at least 'agents'"),
        ("t.json", codecs.BOM_UTF8 + b"\n", "the file is empty; a topology needs at least 'agents'"),
        ("t.yaml", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "this is not a text file: line 3 has a NUL character"),
        ("t.yaml", "a: éé\nb: ".encode() + b"\xe9", "line 2 is not valid UTF-8; save the file as UTF-8"),
        ("t.py", b"import os", "the name of a topology file must end in .yaml, .yml, .toml or .json"),
    ],
)
def test_a_file_that_holds_no_topology_gets_one_message(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(TopologyError) as caught:
        load(tmp_path / name)
    assert str(caught.value) == f"{tmp_path / name}: {message}"


@pytest.mark.parametrize(("read", "error"), [(load, TopologyError), (read_text, TellaskError)])
def test_a_missing_file_and_a_folder_are_named_as_such(tmp_path, monkeypatch, read, error):
    monkeypatch.chdir(tmp_path)
    Path("review.yaml").touch()
    with pytest.raises(error, match=r"^review\.yml: no such file; did you mean 'review\.yaml'\?$"):
        read("review.yml")
    with pytest.raises(error, match=r"^\.: this is a folder, not a file$"):
        read(".")


def test_a_topology_with_no_templates_imports_neither_jinja_nor_yaml():
    program = (
        "import sys, tellask;"
        "tellask.load({'agents': {'m': {'kind': 'map', 'agent': 'a'}, 'a': {'kind': 'llm', 'prompt': 'Hi'}}});"
        "print({'jinja2', 'yaml', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("form", "text", "prompt"),
    [
        ("yaml", "agents:\n  a: {kind: llm, prompt: Is it spam?}", "Is it spam?"),
        ("yaml", "agents:\n  a:\n    kind: llm\t# why\n    prompt:\tHi\tthere\t\n", "Hi\tthere"),
        ("yaml", "agents:\n  a:\n    kind: llm\n    prompt: |\n      \tHi\n", "\tHi\n"),
        ("yaml", "agents:\n  a: {kind: llm, tools:, prompt: Hi}", "Hi"),
        ("toml", '[agents]\na = {\n  kind = "llm",  # why\n  prompt = "\\x48i",\n}', "Hi"),
    ],
)
def test_valid_yaml_and_toml_that_some_parsers_refuse_is_loaded(tmp_path, form, text, prompt):
    (tmp_path / f"t.{form}").write_text(text)
    assert load(tmp_path / f"t.{form}").agents["a"] == LLM(prompt=prompt)


def test_a_mistake_is_found_on_its_line_below_what_only_one_yaml_parser_takes(tmp_path):
    start = "agents:\n  a: {kind: llm, prompt: %s}\n  b:\n"
    for prompt in ("荷物荷物 🌍🌍🌍?", '"\\ud83d\\ude00"'):
        with pytest.raises(TopologyError, match=r"t.yaml:4: YAML does not allow a tab here"):
            load_yaml(tmp_path, start % prompt + "\tkind: llm\n")
        with pytest.raises(TopologyError, match=r"t.yaml:4: .* text that holds ': ' must be in quotes"):
            load_yaml(tmp_path, start % prompt + "    prompt: Say: hi\n")


def test_a_topology_whose_code_page_is_a_guess_gets_a_warning(tmp_path, caplog):
    for encoding in ("utf-8", "utf-16", "cp1251"):
        (tmp_path / f"{encoding}.yaml").write_text("agents: {a: {kind: llm, prompt: Посылка}}", encoding=encoding)
        load(tmp_path / f"{encoding}.yaml")
    [warning] = caplog.messages
    assert "cp1251.yaml: it is not UTF-8, so it is read as Windows-1252" in warning
