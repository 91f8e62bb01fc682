"""A small file that would take gigabytes or hours is refused, by a limit's name, under a cap on memory and time."""

import gzip
import random
from pathlib import Path

import pytest
from support.capped import capped
from support.workbooks import workbook_of

from tellask import load
from tellask.runtime.files.inputs import read_input
from tellask.topology.errors import TellaskError

AGENT = "agents: {a: {kind: llm}}\n"
WIDE = ",".join(f"c{n}" for n in range(10_000)) + "\n"
CELL = b'<row><c t="s"><v>0</v></c></row>'


def noise(size):
    return random.Random(0).randbytes(size // 2).hex()


def entities():
    levels = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    return workbook_of(b"<row><c><v>&e10;</v></c></row>", prolog=f'<!DOCTYPE a [<!ENTITY e0 "1">{levels}]>'.encode())


def dotted(parts):
    return ".".join("a" * parts)


FILES = {
    "wide.csv": (lambda: WIDE + "1,2\n" * 20_000, "the limit of 10,000,000 empty cells"),
    "long name.csv": (lambda: "n" * 100_000 + "\n" + "1\n" * 20_000, "the limit of 256 MiB"),
    "long line.csv": (lambda: "a,b\n" + "," * 50_000_000, "the limit of 1,000,000 ','"),
    "bomb.jsonl.gz": (lambda: gzip.compress(b"1\n" * 500_000) * 5000, "unpacks to more than the limit of 256 MiB"),
    "repeats.jsonl.gz": (lambda: gzip.compress(b"{}\n" * 500_000) * 100, "the limit of 300 times its size"),
    "deep.jsonl": (lambda: "1\n" + '{"a":' * 1_000_000, "line 2: it is nested more than 200 deep"),
    "bomb.xlsx": (lambda: workbook_of(b"<row>" + b"<c/>" * 5_000_000 + b"</row>"), "the limit of 100 times its size"),
    "far column.xlsx": (lambda: workbook_of(b'<row><c r="XFD1"><v>1</v></c></row>' * 20_000), "10,000,000 empty cells"),
    "far row.xlsx": (lambda: workbook_of(CELL + b'<row r="9999999999"/>', ["a"]), "10,000,000 empty cells"),
    "shared text.xlsx": (lambda: workbook_of(CELL * 5000, [noise(1_000_000)]), "the limit of 256 MiB"),
    "entities.xlsx": (entities, "limit on input amplification"),
    "topology key.toml": (lambda: f"{dotted(50_000)} = 1", "nested more than 64 levels"),
    "topology header.toml": (lambda: f"[{dotted(50_000)}]", "nested more than 64 levels"),
    "topology header and key.toml": (lambda: f"[{dotted(60)}]\n{dotted(60)} = 1", "nested more than 64 levels"),
    "topology many keys.toml": (
        lambda: "".join(f"k{n}.{dotted(60)} = 1\n" for n in range(30_000)),
        "the limit of 500,000 values",
    ),
    "topology aliased.yaml": (
        lambda: f"x-a: &a {'x' * 1_000_000}\nstate: {{n: {{default: [{'*a, ' * 5000}]}}}}\n{AGENT}",
        "more than 67,108,864 characters",
    ),
    "topology aliased key.yaml": (
        lambda: f"x-a: &a\n  ? {'x' * 1_000_000}\n  : 1\nstate: {{n: {{default: [{'*a, ' * 5000}]}}}}\n{AGENT}",
        "more than 67,108,864 characters",
    ),
    "topology deep.yaml": (lambda: "- " * 1_000_000, "nested more than 64 levels"),
    "topology values.yaml": (lambda: f"x-a: [{'1,' * 2_000_000}]", "the limit of 500,000 values"),
    "topology values.json": (lambda: f"[{'[],' * 1_000_000}1]", "the limit of 500,000 values"),
    "topology mistakes.yaml": (
        lambda: "agents:\n" + "".join(f"  a{n}: {{kind: map, agent: b{n}}}\n" for n in range(3000)),
        "the limit of 100 mistakes",
    ),
}
QUICK = ["wide.csv", "topology key.toml", "topology aliased.yaml"]
GROUPS = {
    end: [name for name in FILES if name.endswith(end) and name not in QUICK]
    for end in dict.fromkeys(Path(name).suffix for name in FILES)
}
"""Files share a process, since starting one takes longer than most refusals."""


def refusal(path):
    try:
        load(path) if Path(path).name.startswith("topology") else read_input(path, None, print)
    except TellaskError as error:
        return str(error)
    return "it was read"


def refusals(paths):
    return list(map(refusal, paths))


@pytest.mark.parametrize(
    "names", [QUICK, *(pytest.param(names, marks=pytest.mark.slow, id=end) for end, names in GROUPS.items())]
)
def test_a_file_past_a_limit_is_refused_by_its_name(tmp_path, names):
    for name in names:
        data = FILES[name][0]()
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    for name, said in zip(names, capped(refusals, [str(tmp_path / name) for name in names]), strict=True):
        assert FILES[name][1] in said, name


def shape(path):
    records = read_input(path, None, print)
    return len(records), len(records[-1]), max(map(len, records[-1].values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: WIDE + ("1," * 9999 + "1\n") * 50, (50, 10_000, 1)),
        (lambda: "a," * 100_000 + "\n1,2\n", (1, 100_000, 1)),
        (lambda: f'a,b\n1,"{"word, " * 500_000}{"x" * 10_000_000}"', (1, 2, 13_000_000)),
    ],
    ids=["wide", "one name", "long cell"],
)
def test_a_large_table_within_the_limits_is_read(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content())
    assert capped(shape, str(tmp_path / "a.csv")) == expected
