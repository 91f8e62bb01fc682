import json
from pathlib import Path

import pytest
from cli_support import STORE, project  # noqa: F401

OLD = """
def note(text):
    with open("notes", "a") as notes:
        notes.write(text + "\\n")

def ask(ctx, input):
    print("asking")
    ctx.step(note, "charged").get()
    return input if input == "quick" else ctx.receive().get().data

def ask_first(ctx, input):
    if input != "spared":
        ctx.emit("new")
    return ask(ctx, input)

def echo(ctx, input):
    return input

def with_deps(ctx, input):
    return ctx.deps["answer"]

async def make_deps():
    return {"answer": 42}
"""


@pytest.fixture
def shop(project):  # noqa: F811
    Path("steps.py").write_text(OLD)
    project.function("ask")
    for input in ("quick", "spared", "stranded"):
        project.call("run", "t.yaml", input, "--session", input)
    return project


def test_it_names_what_a_change_would_strand_and_changes_nothing(shop):
    Path("other.yaml").write_text(Path("t.yaml").read_text())
    shop.call("run", "other.yaml")
    before = {path: path.read_bytes() for path in Path(STORE).parent.iterdir()}
    assert shop.call("replay", "t.yaml", "--unfinished").status == 0
    shop.function("ask_first")
    ended = shop.run("replay", "t.yaml", "--unfinished")
    first, why, *summary = ended.out.splitlines()
    assert (ended.status, first) == (1, "stranded: run 1 (waiting) departs at main")
    assert "the log has step(note), but the code now does emit()" in why
    assert summary == ["runs replayed: 2, departed: 1", "runs of other topologies, passed over: other (1)"]
    assert {path: path.read_bytes() for path in Path(STORE).parent.iterdir()} == before
    assert shop.notes() == ["charged"] * 4


def test_a_session_may_be_finished_and_json_is_one_object(shop):
    assert shop.call("replay", "t.yaml", "--session", "quick", "--json").json["findings"] == []
    shop.function("ask_first")
    ended = shop.call("replay", "t.yaml", "--session", "quick", "--json")
    assert (ended.status, list(ended.json)) == (1, ["runs", "findings", "passed_over", "unused_branches"])
    (found,) = ended.json["findings"]
    assert (found["kind"], found["session"], found["branch"]) == ("departure", "quick", "main")


def test_deps_are_given(shop):
    shop.function("with_deps")
    shop.call("run", "t.yaml", "--session", "s", "--deps", "steps:make_deps")
    assert shop.call("replay", "t.yaml", "--session", "s", "--deps", "steps:make_deps").status == 0
    assert "ctx.deps" in shop.call("replay", "t.yaml", "--session", "s").out


SAVED = {
    "as written": str.encode,
    "with a BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with blank lines": lambda text: f"\n{text}\n \n".encode(),
    "with no last newline": lambda text: text.rstrip().encode(),
    "by json.dumps": lambda text: "\n".join(json.dumps(json.loads(line)) for line in text.splitlines()).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_log_needs_no_store(shop, form):
    shop.write("agents: {main: {kind: map, agent: item}, item: {kind: function, run: 'steps:echo'}}")
    shop.call("run", "t.yaml", "--input-json", json.dumps(["é\u202e\u2028", 1e22, 2**70]), "--session", "s")
    Path("s.jsonl").write_bytes(SAVED[form](shop.call("log", "s", "--json").out))
    Path(STORE).parent.rename("gone")
    assert shop.call("replay", "t.yaml", "--log", "s.jsonl").out == "runs replayed: 1, departed: 0\n"
    assert not Path(STORE).parent.exists()


def test_a_log_may_come_on_standard_input(shop):
    log = shop.call("log", "stranded", "--json").out
    shop.function("ask_first")
    ended = shop.call("replay", "t.yaml", "--log", "-", typed=log)
    assert (ended.status, ended.out.splitlines()[0]) == (1, "standard input: run 1 (waiting) departs at main")


def test_a_log_that_is_not_whole_is_refused(shop):
    def log(*options):
        return shop.call("log", "quick", *options).out

    whole = log("--json")
    for text, cause in [
        ("", "the log is empty"),
        (log(), "line 1 is not a JSON object"),
        (log("--json", "--kind", "run_*"), "event 2 is missing, so the log is cut or filtered"),
        (log("--json", "--branch", "main"), "event 1 is missing"),
        (whole[:-20], "line 6 is cut short"),
        ("\n".join(whole.splitlines()[:-1]), "it ends at event 5, in the middle of a run"),
        (whole * 2, "event 1 comes after event 6"),
        (f"[{','.join(whole.splitlines())}]", "line 1 is not an event"),
    ]:
        Path("s.jsonl").write_text(text)
        ended = shop.call("replay", "t.yaml", "--log", "s.jsonl")
        assert (ended.status, ended.out) == (2, "")
        assert f"error: s.jsonl: {cause}" in ended.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give one of"),
        (["--unfinished", "--session", "quick"], "give one of"),
        (["--unfinished", "--log", "s.jsonl"], "give one of"),
        (["--log", "s.jsonl", "--store", STORE], "takes no --store"),
        (["--log", "s.jsonl"], "no such file"),
        (["--session", "nobody"], "there is no session 'nobody'"),
        (["--unfinished", "--store", "missing.db"], "it does not exist"),
    ],
)
def test_a_wrong_call_is_refused(shop, arguments, cause):
    ended = shop.call("replay", "t.yaml", *arguments)
    assert ended.status == 2
    assert cause in ended.err
    assert not Path("missing.db").exists()
