"""What is assumed about an input file is said, and an option overrides it."""

import gzip
import io
import sys
from datetime import date, datetime, time, timedelta
from itertools import chain, count, islice
from pathlib import Path

import openpyxl
import pytest
from cli_support import echo as echo
from cli_support import project as project
from support.workbooks import workbook_of

from tellask.runtime.files.delimited import delimited_table
from tellask.runtime.files.json_values import json_lines
from tellask.runtime.files.tables import Layout


@pytest.fixture
def read(echo):
    def read(name, data, *options):
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
        return echo("--input-file", name, *options)

    return read


@pytest.mark.parametrize(
    ("text", "row", "said"),
    [
        (",text\n0,late\n", {"column_1": "0", "text": "late"}, "column 1 has no name, and is read as 'column_1'"),
        ('"","text"\n"1","late"\n', {"column_1": "1", "text": "late"}, "column 1 has no name"),
        ("q,,q,q,\na,b,c,d,e", {"q": "a", "column_2": "b", "q_2": "c", "q_3": "d", "column_5": "e"}, "3 repeats 'q'"),
        ("q,q,q_2\n1,2,3", {"q": "1", "q_3": "2", "q_2": "3"}, "column 2 repeats 'q', and is read as 'q_3'"),
        (",column_1\n1,2", {"column_1_2": "1", "column_1": "2"}, "is read as 'column_1_2'"),
    ],
)
def test_unnamed_and_repeated_columns_get_made_up_names(read, text, row, said):
    ended = read("a.csv", text, "--quiet")
    assert [list(record.items()) for record in ended.json] == [list(row.items())]
    assert said in ended.err


def test_an_unnamed_column_is_in_every_record_however_late_its_first_value(read):
    records = read("a.csv", "a,,,b\n" + "1,,,2\n" * 1000 + "1,,x,2\n").json
    assert {tuple(record) for record in records} == {("a", "column_3", "b")}
    assert [record["column_3"] for record in records] == [""] * 1000 + ["x"]


@pytest.mark.parametrize(("word", "encoding"), [("Посылка", "cp1251"), ("荷物", "shift-jis"), ("Łódź", "iso-8859-2")])
@pytest.mark.parametrize(("name", "text"), [("a.csv", "text\n%s"), ("a.jsonl", '{"text": "%s"}')])
def test_a_local_code_page_is_read_by_its_name_and_never_guessed_silently(read, name, text, word, encoding):
    data = (text % word).encode(encoding)
    assert "--encoding" in read(name, data, "--quiet").err
    ended = read(name, data, "--quiet", "--encoding", encoding)
    assert (ended.json, ended.err) == ([{"text": word}], "")


def test_any_encoding_but_utf_8_is_noted(read):
    said = {name: read("a.txt", "Café".encode(name), "-q").err for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252")}
    assert (said["utf-8"], said["utf-8-sig"], said["utf-16"]) == ("", "", "a.txt: it is read as UTF-16\n")
    assert said["cp1252"].startswith("a.txt: it is not UTF-8, so it is read as Windows-1252")
    assert "line 2 is not valid UTF-8; check --encoding" in read("a.txt", b"a\r\xe9", "--encoding", "utf-8").err


def test_dropped_spaces_are_noted(read):
    ended = read("a.csv", "a, b\n1, 2", "--quiet")
    assert (ended.json, ended.err) == ([{"a": "1", "b": "2"}], "a.csv: the spaces after each ',' are left out\n")


def test_a_table_with_no_header_keeps_its_first_row(read):
    text = "spam\tWin now\nham\tLunch?\n"
    assert "a.tsv: read 1 row of 2 columns, named on line 1: 'spam' and 'Win now'\n" in read("a.tsv", text).err
    ended = read("a.tsv", text, "--no-header")
    assert ended.json == [{"column_1": "spam", "column_2": "Win now"}, {"column_1": "ham", "column_2": "Lunch?"}]
    assert "a.tsv: read 2 rows of 2 columns: 'column_1' and 'column_2'\n" in ended.err
    assert (
        "line 3: it has 3 values, and the first row on line 1 has 2"
        in read("a.csv", "a,b\nc,d\ne,f,g", "--no-header").err
    )


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("Cities\n\ncity\nParis", ["--header-line", "3"], [{"city": "Paris"}]),
        ("Cities\n\ncity\nParis", ["--header-line", "1"], [{"Cities": "city"}, {"Cities": "Paris"}]),
        ('"A" and B\nand C, D\nand E, F\na;b\nx;y', ["--header-line", "4"], [{"a": "x", "b": "y"}]),
        ("price\n1,5", ["--delimiter", ";"], [{"price": "1,5"}]),
        ("a,b\tc\n1,2\t3", ["--delimiter", "tab"], [{"a,b": "1,2", "c": "3"}]),
        ("a:b\n1:2", ["--delimiter", ":"], [{"a": "1", "b": "2"}]),
    ],
)
def test_an_option_settles_what_has_two_readings(read, text, options, rows):
    assert read("a.csv", text, *options).json == rows


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.json", ["--no-header"], "--no-header does not apply to the form json"),
        ("a.csv", ["--sheet", "A"], "--sheet does not apply to the form csv"),
        ("a.xlsx", ["--encoding", "gbk"], "--encoding does not apply to a workbook"),
        ("a.csv", ["--encoding", "russian"], "expected a name such as"),
        ("a.csv", ["--encoding", "hex"], "expected a name such as"),
        ("a.csv", ["--delimiter", "::"], "one character"),
        ("a.csv", ["--header-line", "9"], "line 9: it is empty"),
        ("a.csv", ["--header-line", "1", "--no-header"], "not both"),
        (None, ["--no-header"], "--no-header goes with --input-file"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(read, echo, name, options, cause):
    ended = read(name, "1\n2", *options) if name else echo(*options)
    assert (ended.status, cause in ended.err) == (2, True), ended.err


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_ends_inside_quotes_are_kept(read, end):
    assert read("a.csv", f'id,text{end}1,"a\r\nb\nc\rd"{end}').json == [{"id": "1", "text": "a\r\nb\nc\rd"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl.gz", '{"a": "é"}\n'), ("a.json.gz", '[{"a": "é"}]'), ("A.CSV.GZ", "a\né"), ("a.tsv.gz", "a\t\né\t")],
)
def test_a_gzipped_file_is_read_as_what_it_holds(read, name, text):
    data = text.encode()
    assert read(name, gzip.compress(data[:3]) + gzip.compress(data[3:])).json == [{"a": "é"}]
    assert f"{name}: it is damaged, cut short" in read(name, gzip.compress(data)[:-5]).err
    assert "a.jsonl: this is not a text file" in read("a.jsonl", gzip.compress(data)).err


def saved(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.active = len(sheets) - 1
    book.save(file)
    return file.getvalue()


def test_a_workbooks_cells_are_text_as_in_a_csv(read):
    cells = [
        *[("007", "007"), (3, "3"), (0.1 + 0.2, "0.3"), (True, "TRUE"), (None, ""), ("a\nb", "a\nb")],
        *[(date(2030, 1, 31), "2030-01-31"), (datetime(2030, 1, 31), "2030-01-31 00:00:00")],
        *[(time(9, 30), "09:30:00"), (timedelta(hours=26), "26:00:00")],
    ]
    rows = [["Tickets"], [], ["id", "value"], *([n, value] for n, (value, _) in enumerate(cells))]
    ended = read("a.xlsx", saved(Data=rows))
    assert ended.json == [{"id": str(n), "value": text} for n, (_, text) in enumerate(cells)]
    assert "line 1 is above the header" in ended.err


def test_a_workbook_gives_padded_codes_and_saved_results_and_all_rows_whatever_size_it_declares(read):
    rows = b'<row><c s="2"><v>7</v></c><c><f>1+1</f><v>2</v></c><c t="str"><f>""</f><v/></c><c s="1"/></row>'
    ended = read("a.xlsx", workbook_of(rows + b'<row><c t="s"><v>0</v></c></row>', ["a_x000D_\nb"]), "--no-header")
    assert ended.json == [{"column_1": "007", "column_2": "2"}, {"column_1": "a\r\nb", "column_2": ""}]


def test_a_formula_that_was_never_calculated_is_refused(read):
    assert "line 2: the formula in B2 has no saved result" in read("a.xlsx", saved(A=[["a", "b"], [1, "=A2"]])).err


def test_the_first_visible_sheet_is_read_and_the_others_are_named(read):
    data = saved(Hidden=[["h"], [0]], May=[["a"], [1]], June=[["b"], [2]])
    ended = read("a.xlsx", data, "--quiet")
    assert (ended.json, ended.err) == ([{"a": "1"}], "a.xlsx: the sheet 'May' is read; for 'June', give --sheet\n")
    assert read("a.xlsx", data, "--sheet", "June").json == [{"b": "2"}]
    assert "no sheet 'june'; did you mean 'June'?" in read("a.xlsx", data, "--sheet", "june").err


def test_a_workbook_without_the_extra_says_what_to_install(read, monkeypatch):
    monkeypatch.delitem(sys.modules, "tellask.runtime.files.workbooks", raising=False)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "pip install openpyxl" in read("a.xlsx", "").err


def test_records_come_with_their_lines_before_the_input_ends():
    endless = chain(["id,text\n", "\n", '0,"a\n', 'b"\n'], (f"{n},{'x' * 999}\n" for n in count(1)))
    table = delimited_table(endless, ",", Layout(), pytest.fail)
    assert [(row.line, table.record(row)["id"]) for row in islice(table, 3)] == [(3, "0"), (5, "1"), (6, "2")]
    assert list(islice(json_lines(f"{n}\n" if n % 2 else "\n" for n in count()), 2)) == [(2, 1), (4, 3)]
