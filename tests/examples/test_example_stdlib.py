from pathlib import Path

import pytest
from cli_support import EXAMPLES
from support import completed, finish

import tellask

SHAPES = '''\
import os.path, math
from os import sep
from . import sibling

class Shape:
    """Documented."""

    def area(self, n):
        def _inner():
            return 1 if n else 2
        if n and sep or math:
            return [i for i in range(n) if i]
'''


@pytest.fixture(scope="module")
def survey():
    return tellask.load(EXAMPLES / "stdlib/topology.yaml")


@pytest.fixture
def folder(tmp_path):
    files = {
        "shapes.py": SHAPES.encode(),
        "lib/latin.py": b'# coding: latin-1\r\nimport os\r\ndef f():\r\n    "caf\xe9 \\d"\r\n',
        "lib/broken.py": b"def f(:\n",
        "lib/binary.py": b"\0\xff",
        "notes.txt": b"import nothing\n",
        ".venv/hidden.py": b"import hidden\n",
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    return str(tmp_path.resolve())


def test_the_report_sums_up_a_folder_and_names_what_does_not_parse(system, survey, folder):
    *report, binary, broken = completed(finish(system, survey, folder)).splitlines()
    assert report == [
        folder,
        "2 files, 16 lines, 3 functions, 1 classes",
        "67% of public functions and classes have a docstring",
        "",
        "Largest files, in lines",
        "      12  shapes.py",
        "       4  lib/latin.py",
        "",
        "Most complex functions, in paths through them",
        "       6  shapes.py:8 area",
        "       2  shapes.py:9 _inner",
        "       1  lib/latin.py:3 f",
        "",
        "Most imported modules, in files",
        "       2  os",
        "       1  math",
        "",
        "Files that could not be parsed: 2",
    ]
    assert binary.startswith("  lib/binary.py: ")
    assert broken.startswith("  lib/broken.py: invalid syntax")


def test_a_second_run_in_one_session_counts_from_nothing(system, survey, folder):
    first, second = (finish(system, survey, folder, session="s") for _ in range(2))
    assert second.state["totals"]["files"] == 2
    assert (completed(second), second.state) == (first.output, first.state)


def test_an_empty_folder_has_an_empty_report_and_a_missing_one_is_an_error(system, survey, tmp_path):
    assert completed(finish(system, survey, str(tmp_path))).endswith("\n0 files, 0 lines, 0 functions, 0 classes")
    error = finish(system, survey, str(Path(tmp_path, "gone"))).error
    assert (error.message, error.traceback) == (f"{tmp_path}/gone is not a folder", None)
