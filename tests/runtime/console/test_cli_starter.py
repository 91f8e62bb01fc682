"""What a newcomer meets first: init, the schema and the drawings."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from cli_support import EXAMPLES
from cli_support import project as project
from support import WAIT


@pytest.mark.slow
def test_a_new_project_runs_at_once_passes_its_tests_and_is_never_overwritten(project):
    Path("pyproject.toml").write_text("[tool.pytest.ini_options]\naddopts = '--only-for-the-folder-above'")
    assert project.call("init", "shop").status == 0
    counted = project.call("run", "shop/topology.yaml", "--input-file", "shop/tickets.csv")
    assert counted.json == {"billing": 2, "shipping": 1, "other": 1}
    assert project.call("run", "shop/topology.yaml", "It is late").json == {"shipping": 1}
    assert project.call("run", "shop/topology.yaml", "--input-json", "[]").json == {}
    assert sum(project.call("run", "shop/topology.yaml").json.values()) == 2
    assert project.call("eval", "shop/topology.yaml", "shop/cases.jsonl").out.startswith("mean      0.800")
    tested = subprocess.run([sys.executable, "-m", "pytest"], cwd="shop", capture_output=True, text=True, timeout=WAIT)
    assert "3 passed" in tested.stdout
    mine = Path("steps.py").read_text()
    refused = project.call("init")
    assert (refused.status, "has steps.py already" in refused.err) == (2, True)
    assert (Path("steps.py").read_text(), Path("topology.yaml").exists()) == (mine, False)


def test_init_leaves_a_project_its_own_settings_for_pytest(project):
    Path("mine").mkdir()
    Path("mine/pyproject.toml").touch()
    assert project.call("init", "mine").status == 0
    assert not Path("mine/pytest.ini").exists()


def test_the_schema_takes_every_example_and_finds_an_editors_mistakes(project):
    schema = project.call("schema").json
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    files = list(EXAMPLES.glob("*/*.yaml"))
    assert len(files) > 5
    for file in files:
        validator.validate(yaml.safe_load(file.read_text()))
    for agent in ({"kind": "mapp"}, {"kind": "map"}, {"kind": "llm", "tool": []}, {"kind": "llm", "max_turns": 0}):
        assert len(list(validator.iter_errors({"agents": {"a": agent}, "x-mine": 1}))) == 1


HOSTILE = '"]; x --> y <b>&amp;</b> `z` \\ \x1b[31m\n%%{init}'
DRAWN = {
    "name": HOSTILE,
    "agents": {
        "main": {"kind": "router", "routes": [{"when": 'input == "a|b"', "to": "graph"}], "default": "end"},
        "graph": {"kind": "graph", "edges": ["a -> end"]},
        "a": {"kind": "llm", "calls": ["end"], "description": HOSTILE},
        "end": {"kind": "llm"},
    },
}


def test_mermaid_has_every_edge_and_labels_stay_text(project):
    Path("t.json").write_text(json.dumps(DRAWN))
    assert project.call("graph", "t.json").out.splitlines() == [
        "flowchart TD",
        '  n0(["main<br/>(router)"])',
        '  n1(["graph<br/>(graph)"])',
        '  n2["a<br/>(llm)<br/>#34;]#59; x --#62; y #60;b#62;#38;amp#59;#60;/b#62; #96;z#96; #92; [31m'
        ' #37;#37;#123;init#125;"]',
        '  n3["end<br/>(llm)"]',
        '  n0 -->|"when input == #34;a#124;b#34;"| n1',
        '  n0 -->|"otherwise"| n3',
        '  n1 -->|"starts"| n2',
        '  n2 -->|"then"| n3',
        '  n2 -.->|"calls"| n3',
        "  style n0 stroke-width:3px",
    ]


def test_dot_labels_stay_text(project):
    Path("t.json").write_text(json.dumps(DRAWN))
    drawing = project.call("graph", "t.json", "--format", "dot").out
    assert r'n2 [label="a\n(llm)\n\"]; x --> y <b>&amp;amp;</b> `z` \\ [31m %%{init}"];' in drawing
    if shutil.which("dot"):
        laid_out = json.loads(subprocess.run(["dot", "-Tjson"], input=drawing.encode(), capture_output=True).stdout)
        assert (len(laid_out["objects"]), len(laid_out["edges"])) == (4, 5)
        assert laid_out["objects"][2]["_ldraw_"][-1]["text"] == '"]; x --> y <b>&amp;</b> `z` \\ [31m %%{init}'
