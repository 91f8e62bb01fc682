"""Inputs from files as people save them, and outputs to files."""

import csv
import json
import os
import subprocess
from pathlib import Path

import pytest
from cli_support import TELLASK
from cli_support import project as project
from support import WAIT, finish, topology

import tellask
from tellask.topology.values import MAX_BYTES

ROWS = [{"id": "007", "text": "Café; hot, please", "sum": "1,50"}, {"id": "008", "text": 'two\n"lines"', "sum": ""}]
COMMAS = 'id,text,sum\n007,"Café; hot, please","1,50"\n008,"two\n""lines""",\n'
SEMICOLONS = 'id;text;sum\n007;"Café; hot, please";1,50\n008;"two\n""lines""";\n'
TABS = 'id\ttext\tsum\n007\tCafé; hot, please\t1,50\n008\t"two\n""lines"""\t\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def echo(project):
    Path("echo.py").write_text("def echo(ctx, input): return input")
    project.write("agents: {main: {kind: function, run: 'echo:echo'}}")
    return lambda *arguments: project.call("run", "t.yaml", "--store", "memory", *arguments)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", COMMAS.encode()),
        ("A.CSV", COMMAS.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", SEMICOLONS.encode("windows-1252")),
        ("a.csv", ("sep=;\n" + SEMICOLONS).encode()),
        ("a.csv", TABS.encode("utf-16")),
        ("a.tsv", TABS.encode()),
        ("a.csv", ("Tickets\n" + COMMAS).encode()),
        ("a.csv", ("Tickets, May, all shops\n" + COMMAS).encode()),
        ("a.csv", ("Tickets, May, all shops\n\n" + SEMICOLONS).encode()),
        ("a.csv", ("Tickets;;\nFrom;May;\n;;\n" + SEMICOLONS + ";;\n\n").encode()),
        ("a.csv", b',id,text,sum,\n\n,007,"Caf\xe9; hot, please","1,50",\n\n,008,"two\n""lines""",,\n'),
        ("a.csv", 'id, text, sum\n007, "Café; hot, please", "1,50"\n008, "two\n""lines"""\n'.encode()),
        ("a.json", json.dumps(ROWS, indent=1).encode("utf-16")),
        ("a.jsonl", (LINES + "\n").replace("}\n", "}\r\n").encode("utf-8-sig")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gives_the_same_input_however_it_was_saved(echo, name, data):
    Path(name).write_bytes(data)
    ended = echo("--input-file", name)
    assert ended.json == ROWS, ended.err
    assert ("is above the header" in ended.err) == data.startswith(b"Tickets")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("city\nParis\nRome", [{"city": "Paris"}, {"city": "Rome"}]),
        ('# made today\ncity\n"Paris, TX"\na|b', [{"city": "Paris, TX"}, {"city": "a|b"}]),
        ("a,b\n", []),
        ("a,b\n1,\n2,", [{"a": "1", "b": ""}, {"a": "2", "b": ""}]),
        ("a,b,c\n1,2\n 3 ,4,5", [{"a": "1", "b": "2", "c": ""}, {"a": " 3 ", "b": "4", "c": "5"}]),
        pytest.param("a,b\n1," + "x" * 200_000, [{"a": "1", "b": "x" * 200_000}], id="long"),
    ],
)
def test_narrow_and_sparse_tables(echo, text, rows):
    Path("a.csv").write_text(text)
    assert echo("--input-file", "a.csv").json == rows


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id,text\n1,fine\n2,one, two\n", "line 3: it has 3 values, and the header on line 1 has 2"),
        ("a.csv", "id,text\n1,a,b\n2,c,d\n3,e,f\n", "line 2: it has 3 values"),
        ("a.csv", 'id,text\n1,"never closed\n2,next\n', "line 2: a quote is not closed"),
        ("a.csv", "id,text\n1,a\n2,b\nEnd of report\n", "line 4: it has no ','"),
        ("a.csv", "id,id\n1,2\n", "line 1: the header has the column 'id' twice"),
        ("a.csv", ",text\n0,a\n1,b\n", "line 1: column 1 has no name"),
        ("a.csv", "Cities\n\ncity\nParis\nRome\n", "line 1: this could be a title or the header"),
        ("a.csv", "city\nParis\nParis, TX\nRome\n", "line 3: it has 2 values"),
        ("a.csv", "", "the table is empty"),
        ("a.csv", "```csv\na\n```", "line 1: remove the Markdown fence"),
        ("a.json", '{\n"a": 1,\n}', "line 3, column 1: not valid JSON"),
        ("a.json", '{"a": 1}\n{"a": 2}', "--input-format jsonl"),
        ("a.json", "[\nNaN]", "line 2: JSON has no NaN"),
        ("a.jsonl", '{}\n\n{"a": 1, "a": 2}', "line 3: an object has the key 'a' twice"),
        pytest.param("a.json", "[" * 100_000, "nested more than 200 deep", id="deep"),
        ("a.xlsx", "", "save its sheet as CSV"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_its_line(echo, name, text, cause):
    Path(name).write_text(text)
    ended = echo("--input-file", name)
    assert (ended.status, ended.out) == (2, "")
    assert ended.err.startswith(f"error: {name}: ")
    assert cause in ended.err


@pytest.mark.parametrize(
    ("text", "options", "value"),
    [(LINES, [], ROWS), (COMMAS, ["--input-format", "csv"], ROWS), ("[draft] 12", [], "[draft] 12")],
    ids=["lines", "table", "text"],
)
def test_a_dash_reads_standard_input(echo, text, options, value):
    command = [TELLASK, "run", "t.yaml", "--store", "memory", "--json", "--input-file", "-", *options]
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=WAIT)
    assert json.loads(done.stdout)["output"] == value


@pytest.mark.parametrize("name", ["out.json", "out.jsonl", "out.csv", "out.tsv"])
def test_an_output_can_be_read_back(echo, name):
    assert echo("--input-json", json.dumps(ROWS), "--output", name).out == ""
    assert echo("--input-file", name).json == ROWS


def test_no_cell_is_a_formula_and_numbers_stay_numbers(echo):
    value = [{"=key": "=1+1", "b": "@SUM(A1)"}, {"b": " +cmd", "c": -5, "d": "-5", "e": {"x": None}}, "-2+3", None]
    echo("--input-json", json.dumps(value), "--output", "out.csv")
    with open("out.csv", newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=key", "b", "c", "d", "e", "value"],
            ["'=1+1", "'@SUM(A1)", "", "", "", ""],
            ["", "' +cmd", "-5", "-5", '{"x":null}', ""],
            ["", "", "", "", "", "'-2+3"],
            [""] * 6,
        ]


def test_a_file_is_replaced_whole_keeps_its_mode_and_stays_if_the_run_fails(echo, project):
    Path("out.txt").write_text("old")
    os.chmod("out.txt", 0o600)
    with open("out.txt") as reader:
        echo("new", "--output", "out.txt")
        assert (reader.read(), Path("out.txt").read_text(), os.stat("out.txt").st_mode & 0o777) == (
            "old",
            "new\n",
            0o600,
        )
    project.write("agents: {main: {kind: function, run: 'echo:echo', result: input.missing}}")
    failed = project.call("run", "t.yaml", "--output", "out.txt")
    assert (failed.status, Path("out.txt").read_text(), failed.hint[-2:]) == (1, "new\n", ["--output", "out.txt"])
    assert not list(Path().glob(".*.tmp"))


@pytest.mark.parametrize(("path", "cause"), [("no/such.csv", "its folder does not exist"), (".", "it is a folder")])
def test_an_output_that_could_not_be_written_is_refused_before_any_work(echo, project, path, cause):
    ended = project.call("run", "t.yaml", "--output", path)
    assert (ended.status, ended.err, os.path.exists(".tellask")) == (2, f"error: cannot write {path}: {cause}\n", False)


def test_files_above_the_limits_are_refused(echo, project):
    for name, size in (("big.txt", MAX_BYTES), ("big.yaml", 4 << 20)):
        with open(name, "wb") as file:
            file.truncate(size + 1)
    assert "larger than the limit of 256 MiB" in echo("--input-file", "big.txt").err
    assert "larger than the limit of 4 MiB" in project.call("check", "big.yaml").err


@pytest.mark.parametrize("items", [[2000], [600, 600]])
def test_a_value_above_the_limit_fails_its_run_with_the_cause(system, monkeypatch, items):
    monkeypatch.setattr("tellask.topology.values.MAX_BYTES", 1000)
    result = finish(system, topology(main=tellask.Map(agent="a"), a=lambda ctx, n: "x" * n), items)
    assert (result.status, "bytes as JSON, and the limit is" in result.error.message) == ("failed", True)
