"""Inputs from files as people save them, and outputs to files."""

import csv
import io
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from cli_support import STORE, TELLASK
from cli_support import echo as echo
from cli_support import project as project
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import WAIT, finish, topology

import tellask
from tellask.runtime.files.delimited import delimited_table
from tellask.runtime.files.outputs import _render
from tellask.runtime.files.rows import BadTable
from tellask.runtime.files.tables import Layout
from tellask.topology.values import MAX_BYTES, Json

ROWS = [{"id": "007", "text": "Café; hot, please", "sum": "1,50"}, {"id": "008", "text": 'two\n"lines"', "sum": ""}]
COMMAS = 'id,text,sum\n007,"Café; hot, please","1,50"\n008,"two\n""lines""",\n'
SEMICOLONS = 'id;text;sum\n007;"Café; hot, please";1,50\n008;"two\n""lines""";\n'
TABS = 'id\ttext\tsum\n007\tCafé; hot, please\t1,50\n008\t"two\n""lines"""\t\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read_table(text, delimiter, note):
    return delimited_table(io.StringIO(text, newline=""), delimiter, Layout(), note).records()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", COMMAS.encode()),
        ("A.CSV", COMMAS.replace("\n", "\r\n").replace("two\r", "two").encode("utf-8-sig")),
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
        ("People\nname;city\nAnn;Oslo", [{"name": "Ann", "city": "Oslo"}]),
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
        ("a.csv", "id,text,\n1,one, two,\n", "line 2: it has 3 values"),
        ("a.csv", "Cities\n\ncity\nParis\nRome\n", "line 1: this could be a title or the header"),
        ("a.csv", "city\nParis\nParis, TX\nRome\n", "line 3: it has 2 values"),
        ("a.csv", "", "the table is empty"),
        ("a.csv", "```csv\na\n```", "line 1: remove the Markdown fence"),
        ("a.json", '{\n"a": 1,\n}', "line 2, column 7: not valid JSON: a comma cannot come last"),
        ("a.json", '{"a": 1}\n{"a": 2}', "--input-format jsonl"),
        ("a.json", "[\nNaN]", "line 2: JSON has no NaN"),
        ("a.jsonl", '{}\n\n{"a": 1, "a": 2}', "line 3: an object has the key 'a' twice"),
        ("a.json", '[{"a": "{\\"a\\":"},\n{"a": {"a": 1},\n"a": 2}]', "line 3: an object has the key 'a' twice"),
        pytest.param("a.json", "[" * 100_000, "line 1: it is nested more than 200 deep", id="deep"),
        ("a.xls", "", "save it as .xlsx, or its sheet as CSV"),
        ("a.xlsx", "a,b", "is no .xlsx workbook"),
        ("a.csv.gz", "a,b", "not in gzip's format"),
        ("a.json", '{\n// why\n"a": 1}', "line 2, column 1: not valid JSON: it has no comments"),
        ("a.json", "[1]\n# why", "line 2, column 1: not valid JSON: it has no comments"),
        ("a.json", "[\n{'a': 1}]", "line 2, column 2: not valid JSON: text goes in straight double quotes"),
        ("a.json", "[\nNone]", "line 2, column 1: not valid JSON: write true, false and null"),
        ("a.json", '[\n"C:\\data"]', "line 2, column 4: not valid JSON: write a backslash as"),
        ("a.json", '[1,\n"two\nlines"]', "line 2, column 5: not valid JSON: a quote is not closed, or the text"),
        ("a.json", "[1,\n2\n", "line 2, column 2: not valid JSON: it ends before its value is complete"),
        ("a.json", '["NaN",\nNaN, NaN]', "line 2: JSON has no NaN"),
        ("a.json", "[1,\n1e999]", "line 2: the number '1e999' is too large"),
        pytest.param("a.json", f"[1,\n{'9' * 5000}]", "line 2: the number '999", id="digits"),
        ("a.json", '["\\ud83d\\ude00",\n"\\ud83d"]', "line 2: the text holds half of a surrogate pair"),
        ("a.jsonl", '[\n{"a": 1},\n{"a": 2}\n]', "line 1, column 2: not valid JSON: it ends before its value is"),
        ("a.jsonl", '{\n"a": 1\n}', "for one over many lines give --input-format json"),
        ("a.jsonl", '{}\n{"a": 1}{"a": 2}', "line 2, column 9: not valid JSON: a second value follows the first"),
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


@pytest.mark.parametrize("name", ["out.json", "out.jsonl", "out.csv", "out.tsv", "out.jsonl.gz", "OUT.CSV.GZ"])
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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("text", "table", "titles"),
    [
        ("id, name, city\n1,Ann,Oslo\n2,Bob,Rome", "id/name/city 1/Ann/Oslo 2/Bob/Rome", 0),
        ('a, b, c\n1, x,"y"\n2, z,"w"', "a/b/c 1/x/y 2/z/w", 0),
        ("text\na; b\nc; d", "text a;_b c;_d", 0),
        ("title\nHome | Shop\nAbout | Shop", "title Home_|_Shop About_|_Shop", 0),
        ("name,score\nAnn,none\nBob,3", "name/score Ann/none Bob/3", 0),
        ("id,text\n\n1,a\n\n2,b\n3,c", "id/text 1/a 2/b 3/c", 0),
        ("a,b\nc,d\n\ne,f\ng,h", "a/b c/d e/f g/h", 0),
        ("a,b\n\nc,d\n\ne,f", "a/b c/d e/f", 0),
        ("Top 1,000 customers\n\nid,name\n1,a\n2,b", "id/name 1/a 2/b", 1),
        ("Account,12345\nPeriod,2024\n\nid,text\n1,a", "id/text 1/a", 2),
        ("My list\n\nemail\na@b\n\nc@d", "email a@b c@d", 1),
        ("People\nname,city\nAnn,Oslo", "name/city Ann/Oslo", 1),
        ("People\n\nname;city\nAnn;Oslo", "name/city Ann/Oslo", 1),
        ("Prices\nname;price\na;1,5\nb;2,5", "name/price a/1,5 b/2,5", 1),
        ("Sales\nregion,2023,2024\nNorth,1,2", "region/2023/2024 North/1/2", 1),
    ],
)
def test_lines_are_dropped_as_titles_only_on_evidence(text, table, titles):
    notes = []
    header, *rows = (row.replace("_", " ").split("/") for row in table.split())
    assert read_table(text, ",", notes.append) == [dict(zip(header, row, strict=True)) for row in rows]
    assert sum("above the header" in note for note in notes) == titles


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("price\n1,5\n2,5", "line 2: it has 2 values, and the header on line 1 has 1"),
        ("name\nSmith, John\nDoe, Jane", "line 2: it has 2 values, and the header on line 1 has 1"),
        ("id,text\n\n1,a,extra\n2,b,x", "line 3: it has 3 values, and the header on line 1 has 2"),
        ("Owner,Bob\nTeam,Red\n\nid,text\n1,a", "line 1: this could be a title or the header; if the header is line 4"),
        ("My list\n\nname\nAnn\n\nBob", "line 1: this could be a title or the header; if the header is line 3"),
        ("| id | name |\n|---|---|\n| 1 | a |", "line 2: this is a Markdown table"),
        ('id\ttext\n1\t"open\n2\tok\n3\tsize 5"\n', "line 2: a quote here makes one value of the rows down to line 4"),
    ],
)
def test_a_table_with_two_readings_is_refused(text, cause):
    with pytest.raises(BadTable, match=cause):
        read_table(text, ",", print)


PIECES = st.sampled_from([*',;\t|"\r\n =-a1', ", ", "# ", "2024", "a@b", "---", "```"])
CELLS = st.lists(PIECES | st.characters(codec="utf-8", exclude_characters="\0"), max_size=5).map("".join)
TABLES = st.lists(CELLS.map(str.strip).filter(bool), min_size=1, max_size=3, unique_by=lambda name: bare(name)).flatmap(
    lambda names: st.lists(
        st.fixed_dictionaries(dict.fromkeys(names, CELLS)).filter(lambda row: "".join(row.values()).strip()),
        min_size=1,
        max_size=5,
    )
)


def bare(text):
    return re.sub(r"(?<![^;\t])'+", "", text)


@settings(deadline=None)
@given(TABLES, st.sampled_from(["csv", "tsv"]))
@example([{"text": "a; b"}, {"text": "c; d"}], "csv")
@example([{"id": "1", "text": "open\n2\tsize 5"}], "tsv")
@example([{"text": "| a | b |\n|---|---|\n| 1 | 2 |"}], "csv")
@pytest.mark.slow
def test_any_table_of_text_reads_back_the_same_but_for_apostrophes(rows, form):
    text = _render(f"out.{form}", Json(json.dumps(rows).encode()))
    read = read_table(text, "," if form == "csv" else "\t", pytest.fail)
    assert [{bare(k): bare(v) for k, v in row.items()} for row in read] == [
        {bare(k): bare(v) for k, v in row.items()} for row in rows
    ]


def test_no_formula_appears_when_a_spreadsheet_splits_on_another_delimiter(echo):
    echo("--input-json", json.dumps(["x;=1+1", "x\t@a", "1;-2", ["x;=1"]]), "--output", "out.csv")
    assert Path("out.csv").read_text().splitlines()[1:] == ['"x;\'=1+1"', '"x\t\'@a"', '"1;-2"', '"[""x;\'=1""]"']


def test_the_store_and_workbooks_are_refused_as_outputs(echo, project):
    assert "the store's file" in project.call("run", "t.yaml", "--store", "new.db", "--output", "./new.db").err
    project.call("run", "t.yaml", "--session", "s")
    os.symlink(STORE, "link")
    for command in (["run", "t.yaml"], ["resume", "t.yaml", "--session", "s"], ["show"]):
        for path, cause in ((STORE, "store's"), (f"{STORE}-wal", "store's"), ("link", "store's"), ("a.XLSX", ".csv")):
            ended = project.call(*command, "--output", path)
            assert (ended.status, cause in ended.err) == (2, True)
    assert project.statuses() == {"s": "completed"}


def test_the_topology_is_refused_as_an_output(echo, project):
    before = Path("t.yaml").read_bytes()
    project.call("run", "t.yaml", "--session", "s")
    os.symlink("t.yaml", "link")
    for command in (["run", "t.yaml"], ["resume", "t.yaml", "--session", "s"]):
        for path in ("./t.yaml", "link"):
            ended = project.call(*command, "--output", path)
            assert (ended.status, "it is the topology's file" in ended.err) == (2, True)
    assert (Path("t.yaml").read_bytes(), project.statuses()) == (before, {"s": "completed"})


@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/fd/1"])
def test_the_names_of_standard_output_mean_a_dash(echo, project, path):
    assert project.call("run", "t.yaml", "hello", "--output", path).out == "hello\n"
    assert project.call("show", "-o", path).out == project.call("show", "-o", "-").out


def test_a_closed_standard_input_is_refused(echo, project):
    ended = project.run("run", "t.yaml", "--input-file", "-", before=["sh", "-c", '"$@" <&-', "sh"])
    assert (ended.status, ended.err) == (2, "error: standard input: it is closed\n")
