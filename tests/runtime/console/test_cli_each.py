"""`tellask run --each`, and resuming it."""

import csv
import gzip
import json
import os
import signal
from pathlib import Path

import pytest
from cli_support import STORE, project  # noqa: F401

import tellask
from tellask.actors.log.folds import history

STEPS = """
import os, sys

async def echo(ctx, row):
    await ctx.set("row", row)
    return ctx.task

async def work(ctx, n):
    await ctx.step(note, n)
    if os.path.exists(f"fail-{n}"):
        raise ValueError(f"no {n}")
    if os.path.exists(f"wait-{n}"):
        await ctx.receive()
    return n * 2

async def note(n):
    with open("notes", "a") as notes:
        print(n, file=notes)

def hold(ctx, n):
    if os.path.exists(f"hold-{n}"):
        sys.stdin.readline()
    return n * 2
"""


@pytest.fixture
def batch(project):  # noqa: F811
    def use(function, rows=0):
        Path("each_steps.py").write_text(STEPS)
        project.write(f"agents: {{batch: {{kind: function, run: 'each_steps:{function}'}}}}")
        Path("in.jsonl").write_text("".join(f"{n}\n" for n in range(rows)))
        return project

    return use


RUN = ["run", "t.yaml", "--each", "in.jsonl", "--session", "s", "--output", "out.jsonl"]
RESUME = ["resume", "t.yaml", "--session", "s", "--output", "out.jsonl"]


def lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def outputs(path="out.jsonl"):
    return [line["output"] for line in lines(path)]


def each(batch, name, data, *options):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    done = batch("echo").call("run", "t.yaml", "--store", "memory", "--each", name, *options)
    return done, [row["error"] or row["output"] for row in map(json.loads, done.out.split("\n")[:-1])]


def test_each_record_is_a_run_of_its_own_with_a_line_in_order(batch):
    done = batch("echo", 300).call(*RUN, "--concurrency", 7)
    assert (done.status, done.out) == (0, "")
    assert "completed 300 records after" in done.err
    assert lines() == [{"status": "completed", "input": n, "output": n, "error": None} for n in range(300)]


TABLE = 'Export\r\n\r\n,id,text\r\n0,007,"Café, ""hot""\r\nor not"\r\n\r\n1,8\r\n'


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.csv", TABLE.encode(), []),
        ("a.csv", TABLE.encode("utf-8-sig"), []),
        ("a.csv", TABLE.encode("utf-16"), []),
        ("a.csv", TABLE.encode("cp1252"), []),
        ("a.csv", "id;text\r1;Посылка\r".encode("cp1251"), ["--encoding", "cp1251"]),
        ("a.csv", b"sep=|\na|b\n1|2\n", []),
        ("a.csv", b"a,b\n1,2\n3,4\n5,6", ["--header-line", "2"]),
        ("a.CSV.gz", gzip.compress(TABLE.encode(), mtime=0), []),
        ("a.tsv", b"1\t2\n3\t4\n", ["--no-header"]),
        ("a.csv", b"a,b\n", []),
        ("a.jsonl", b'\xef\xbb\xbf{"a": 1}\r\n\r\n[2]\n"\xe2\x80\xa8"', []),
        ("a.jsonl", b"", []),
        ("a.json", b"[1,\n2]", []),
        ("a.dat", b"1\n2\n", ["--input-format", "jsonl"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gives_the_records_that_it_gives_when_it_is_read_whole(batch, name, data, options):
    done, records = each(batch, name, data, *options)
    whole = batch("echo").call("run", "t.yaml", "--store", "memory", "--input-file", name, *options)
    assert (done.status, records) == (0, whole.json)


def test_a_line_that_cannot_be_read_is_a_failed_record(batch):
    done, records = each(batch, "a.jsonl", '{"a": 1,}\n"é é é"\n{"a": 1, "a": 2}\n'.encode() + b'"\xff"\n\0\n5\n')
    assert (done.status, records[1], records[5]) == (1, "é é é", 5)
    causes = {0: "line 1, column", 2: "line 3: an object has the key", 3: "line 4: it is not valid in", 4: "line 5"}
    assert all(records[index].startswith(f"Unreadable: {cause}") for index, cause in causes.items())
    assert "completed 6 records, of which 4 failed" in done.err


def test_a_bad_row_or_a_stray_quote_costs_only_its_own_line(batch):
    done, records = each(batch, "a.csv", 'a,b\n1,2\n1,2,3\n3,"open\n4,5\nrest\n6,"x"\n7,8\n')
    good = [{"a": a, "b": b} for a, b in ("12", "45", "6x", "78")]
    assert [each for each in records if isinstance(each, dict)] == good
    assert [each[:19] for each in records if isinstance(each, str)] == [f"Unreadable: line {n}:" for n in (3, 4, 6)]
    assert json.loads(done.out.splitlines()[2])["input"] == '3,"open'


@pytest.mark.parametrize(
    ("name", "data", "options", "says"),
    [
        ("a.jsonl", b"[\n1,\n2\n]", [], "give --input-format json"),
        ("a.jsonl.gz", gzip.compress(b"1\n" * 99, mtime=0)[:-9], [], "cut short"),
        ("a.csv", b'"a,b\n1,2\n', [], "a.csv: line 1: a quote is not closed"),
        ("a.csv", b"", [], "the table is empty"),
        ("a.json", b"{}", [], "it must hold a list"),
        ("a.jsonl", b"1", ["--delimiter", ";"], "--delimiter does not apply"),
        ("a.jsonl", b"1", ["--output", "a.jsonl"], "it is the file of --each"),
        ("a.jsonl", b"1", ["--json"], "with --json give --output too"),
        ("a.jsonl", b"1", ["words"], "--each takes the place of INPUT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_as_a_whole_is_refused_before_any_work(batch, name, data, options, says):
    done, records = each(batch, name, data, *options)
    assert (done.status, records, says in done.err) == (2, [], True), done.err
    assert Path(name).read_bytes() == data


def test_failed_records_stop_nothing_and_are_redone_from_where_they_failed(batch):
    cli = batch("work", 40)
    for number in 3, 30:
        Path(f"fail-{number}").touch()
    done = cli.call(*RUN)
    assert (done.status, lines()[3]["error"], outputs()[4]) == (1, "ValueError: no 3", 8)
    assert "--output out.jsonl --retry-failed" in done.err
    Path("in.jsonl").unlink()
    for number, status in (3, 1), (30, 0):
        Path(f"fail-{number}").unlink()
        before = Path("out.jsonl").stat().st_ino
        assert cli.call(*RESUME, "--retry-failed").status == status
        assert Path("out.jsonl").stat().st_ino != before
    assert (outputs(), len(cli.notes())) == (list(range(0, 80, 2)), 40)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: None,
        lambda path: path.write_bytes(path.read_bytes() + b'{"status":"comp'),
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_bytes(path.read_bytes().replace(b":8,", b":9,")),
        Path.unlink,
    ],
    ids=["whole", "longer", "shorter", "edited", "lost"],
)
def test_whatever_became_of_the_output_a_resumed_batch_leaves_each_line_once(batch, monkeypatch, damage):
    monkeypatch.setattr(history, "STREAM_CHECKPOINT_BYTES", 0)
    monkeypatch.setattr("tellask.actors.agents.flow.streaming.map.MAX_UNDELIVERED", 20)
    cli = batch("work", 100)
    Path("wait-30").touch()
    assert (cli.call(*RUN, "--concurrency", 4).status, len(lines())) == (3, 30)
    damage(Path("out.jsonl"))
    assert cli.call(*RESUME, "--send", "go").status == 0
    assert (outputs(), len(cli.notes())) == (list(range(0, 200, 2)), 100)


def test_a_batch_goes_on_only_with_the_records_that_it_began_with(batch, monkeypatch):
    monkeypatch.setattr("tellask.actors.agents.flow.streaming.map.MAX_UNDELIVERED", 1)
    cli = batch("work", 100)
    Path("wait-3").touch()
    assert cli.call(*RUN, "--concurrency", 4).status == 3
    Path("in.jsonl").rename("moved.jsonl")
    Path("in.jsonl").write_text("7\n" * 100)
    refused = cli.call(*RESUME, "--send", "go")
    assert (refused.status, "in.jsonl: it has changed since the batch began" in refused.err) == (2, True)
    assert cli.call(*RESUME, "--send", "go", "--each", "moved.jsonl").status == 0
    assert outputs() == list(range(0, 200, 2))


def test_the_output_can_be_a_table_or_json_or_gzipped_and_is_written_again_for_a_finished_batch(batch):
    cli = batch("echo")
    Path("in.jsonl").write_text('"=1+1"\n{"a": "b\\tc\\nd"}\n')
    assert cli.call(*RUN[:-1], "out.csv").status == 0
    with open("out.csv", newline="") as file:
        assert [row["output"] for row in csv.DictReader(file)] == ["'=1+1", '{"a":"b\\tc\\nd"}']
    for path in "again.csv", "out.json", "out.jsonl.gz", "out.jsonl":
        assert cli.call(*RESUME[:-1], path).status == 0
    assert Path("again.csv").read_bytes() == Path("out.csv").read_bytes()
    assert json.loads(Path("out.json").read_text()) == lines()
    assert gzip.decompress(Path("out.jsonl.gz").read_bytes()).decode() == cli.call(*RESUME[:-2]).out
    assert cli.call(*RESUME[:-2]).out == Path("out.jsonl").read_text()


@pytest.mark.slow
def test_lines_come_as_they_finish_and_survive_a_kill_in_any_store(batch, shared):
    cli, store = batch("hold", 200), ("--store", shared)
    Path("hold-50").touch()
    first = cli.start(*RUN[:-2], *store, "--concurrency", "4", follow="stdout")
    first.until('"output":98,')
    assert cli.call(*RESUME, *store).status == 2
    assert not Path("out.jsonl").exists()
    first.signal(signal.SIGKILL)
    first.popen.wait()
    Path("hold-50").unlink()
    while (done := cli.call(*RESUME, *store)).status == 2:  # A server takes a moment to see that a client has gone.
        assert "another" in done.err
    assert (done.status, outputs()) == (0, list(range(0, 400, 2)))


@pytest.mark.slow
def test_a_pipe_is_read_as_it_comes_and_must_be_given_again(batch):
    cli = batch("work", 3)
    piped = cli.start("run", "t.yaml", "--each", "-", "--session", "s", follow="stdout")
    piped.type("0\n1\n")
    piped.until('"output":2,')
    piped.signal(signal.SIGINT)
    assert piped.end().status == 3
    assert "was read from a pipe" in cli.call(*RESUME).err
    assert cli.call(*RESUME, "--each", "in.jsonl").status == 0
    assert (outputs(), cli.notes()) == ([0, 2, 4], ["0", "1", "2"])


@pytest.mark.slow
def test_the_live_tree_counts_a_batch_also_from_a_checkpoint(batch, monkeypatch):
    monkeypatch.setattr(history, "STREAM_CHECKPOINT_BYTES", 0)
    cli = batch("work", 100)
    for name in "fail-3", "fail-4", "wait-90":
        Path(name).touch()
    assert cli.call(*RUN).status == 3
    Path("fail-3").unlink()
    Path("each_steps.py").write_text(STEPS.replace("await ctx.receive()", "await __import__('asyncio').Future()"))
    terminal = cli.on_terminal(*RESUME, "--retry-failed", "--store", STORE)
    terminal.shows(r"batch_2 .* 98/100  1 failed")


def test_a_batch_is_replayed_and_simulated_with_its_own_file_and_without_its_records(batch):
    cli = batch("work", 4)
    Path("wait-2").touch()
    assert cli.call(*RUN).status == 3
    Path("in.jsonl").unlink()
    assert "runs replayed: 1, departed: 0" in cli.call("replay", "t.yaml", "--unfinished").out
    assert cli.call(*RESUME, "--send", "go").status == 0
    Path("out.jsonl").unlink()
    for command in ["replay"], ["simulate", "--seeds", "3"]:
        done = cli.call(*command, "t.yaml", "--session", "s")
        assert done.status == 0, done.out + done.err
    assert (len(cli.notes()), Path("out.jsonl").exists()) == (4, False)
    batch("echo")
    assert cli.call("replay", "t.yaml", "--session", "s").status == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("path", ["full.jsonl", "full.json"])
def test_a_full_disk_is_named_with_the_command_that_goes_on(batch, path):
    cli = batch("work", 3)
    Path(path).symlink_to("/dev/full")
    done = cli.call(*RUN[:-1], path)
    assert done.status == 1
    assert f"cannot write {path}: No space left on device" in done.err
    assert "tellask resume t.yaml --session s" in done.err
    assert "Traceback" not in done.err
    assert cli.call(*RESUME).status == 0
    assert (outputs(), sorted(cli.notes())) == ([0, 2, 4], ["0", "1", "2"])


@pytest.mark.parametrize(("waits", "expected"), [(2, [0, 2]), (0, ["earlier"])])
def test_a_cancelled_batch_gives_the_lines_that_it_has(batch, waits, expected):
    cli = batch("work", 4)
    Path(f"wait-{waits}").touch()
    Path("out.jsonl").write_text('{"output": "earlier"}\n')
    assert cli.call(*RUN[:-1], "out.json").status == 3
    assert cli.call("cancel", "s").status == 0
    assert cli.call(*RESUME).status == 1
    assert outputs() == expected


@pytest.mark.parametrize("has_started", [True, False])
def test_the_plain_topology_cannot_resume_a_batch(batch, monkeypatch, has_started):
    async def fail(self):
        raise tellask.StoreError("it is away")

    cli = batch("work", 3)
    assert cli.call("run", "t.yaml", "--each", "in.jsonl", "--session", "first").status == 0
    Path("wait-1").touch()
    with monkeypatch.context() as patch:
        if not has_started:
            patch.setattr("tellask.runtime.reuse.loader.ReuseLoader._fill_index", fail)
        assert cli.call(*RUN, "--reuse", "first").status == 3
    with tellask.System(STORE) as system, pytest.raises(tellask.Refused, match="only with `tellask resume`"):
        system.resume(tellask.load("t.yaml"), "s").result().get()
    assert cli.call(*RESUME).status == 3
    assert outputs() == [0]
