"""`module:name` finds the module beside the file, and each file runs once."""

import importlib
import pickle
import subprocess
import sys
import threading
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest

import tellask
from tellask.topology.errors import BadReference
from tellask.topology.load.imports import resolve


def write(folder, **modules):
    for name, source in modules.items():
        path = folder / f"{name.replace('__', '/', 1)}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return folder


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """A folder that the host program can import from too."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("hosted")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "source",
    [
        "import helpers\ndef get(): return helpers.NAME",
        "from . import helpers\ndef get(): return helpers.NAME",
        "from helpers import NAME\ndef get(): return NAME",
        "def get():\n    import helpers\n    return helpers.NAME",
        "import lib.deep\ndef get(): return lib.deep.NAME",
        "import lib.deep as deep\ndef get(): return deep.NAME",
        "from lib import deep\ndef get(): return deep.NAME",
    ],
)
def test_two_folders_share_neither_modules_nor_their_siblings(tmp_path, source):
    path_before = list(sys.path)
    getters = [
        resolve("steps:get", write(tmp_path / name, steps=source, helpers=f"NAME = {name!r}", lib__deep=deep))
        for name, deep in [("one", "from helpers import NAME"), ("two", "from ..helpers import NAME")]
    ]
    assert [get() for get in getters] == ["one", "two"]
    assert sys.path == path_before
    assert not {"helpers", "lib"} & set(sys.modules)


def test_the_folder_comes_before_the_normal_path_but_a_plain_subfolder_does_not(tmp_path):
    write(tmp_path, string="digits = 'mine'", json__notes="")
    assert resolve("string:digits", tmp_path) == "mine"
    assert resolve("string:digits", None) == "0123456789"
    assert resolve("json.decoder:JSONDecoder.__name__", tmp_path) == "JSONDecoder"


def test_a_module_runs_once_however_many_threads_load_it(tmp_path):
    write(tmp_path, counts="runs = []", steps="import counts\ncounts.runs.append(1)\nsum(range(10**6))\nit = object()")
    barrier = threading.Barrier(16)

    def fetch(_):
        barrier.wait()
        return resolve("steps:it", tmp_path)

    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(fetch, range(16)))) == 1
    assert resolve("counts:runs", tmp_path / ".") == [1]


def test_siblings_may_import_each_other(tmp_path):
    write(tmp_path, one="import two\nNAME = 1", two="import one\ndef get(): return one.NAME")
    assert resolve("one:two.get", tmp_path)() == 1


def test_classes_can_be_inspected_and_pickled_for_another_process(tmp_path):
    source = "from __future__ import annotations\nimport dataclasses\nN = int\n@dataclasses.dataclass\nclass P:\n  x: N"
    point = resolve("steps:P", write(tmp_path, steps=source))
    assert typing.get_type_hints(point) == {"x": int}
    program = (
        "import pathlib, pickle, sys; from tellask.topology.load.imports import resolve;"
        "resolve('steps:P', pathlib.Path(sys.argv[1])); print(pickle.load(sys.stdin.buffer), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], input=pickle.dumps(point(3))) == b"P(x=3)"


@pytest.mark.parametrize("host_first", [True, False])
@pytest.mark.parametrize("module", ["hosted", "hosted_package.inner"])
def test_the_host_and_the_topology_share_a_module_whichever_imports_it_first(on_path, module, host_first):
    write(on_path, hosted="seen = []", hosted_package____init__="", hosted_package__inner="seen = []")
    if host_first:
        importlib.import_module(module)
    assert resolve(f"{module}:seen", on_path) is importlib.import_module(module).seen


def test_a_module_that_the_host_knows_by_a_longer_name_is_shared_with_siblings_too(on_path):
    write(on_path, hosted____init__="", hosted__shared="seen = []", hosted__steps="from shared import seen")
    host = importlib.import_module("hosted.shared")
    assert resolve("steps:seen", on_path / "hosted") is host.seen


def test_a_script_that_names_itself_does_not_run_twice(tmp_path):
    source = (
        "import pathlib\nfrom tellask.topology.load.imports import resolve\nmine = []\n"
        "print(resolve('app:mine', pathlib.Path(__file__).parent) is mine)"
    )
    assert subprocess.check_output([sys.executable, write(tmp_path, app=source) / "app.py"], text=True) == "True\n"


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("import not_installed", "ModuleNotFoundError: No module named 'not_installed'"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("def f(:", "SyntaxError: invalid syntax"),
    ],
)
def test_a_module_that_fails_can_be_mended_and_loaded_again(tmp_path, source, ending):
    with pytest.raises(BadReference, match=r"(?s)^importing 'steps' failed:.*steps\.py\", line 1") as caught:
        resolve("steps:x", write(tmp_path, steps=source))
    assert str(caught.value).endswith(ending)
    assert "importlib" not in str(caught.value)
    assert resolve("steps:x", write(tmp_path, steps="x = 1")) == 1


def loadable(folder, module):
    (folder / "t.yaml").write_text(f"agents: {{main: {{kind: function, run: '{module}:run'}}}}")
    return folder / "t.yaml"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("edited", ["steps", "helpers"])
def test_loading_again_after_an_edit_warns_and_names_the_file(tmp_path, edited):
    sources = {"steps": "import helpers\ndef run(ctx, input): return 1", "helpers": "N = 1"}
    file = loadable(write(tmp_path, **sources), "steps")
    tellask.load(file)
    write(tmp_path, **sources)
    tellask.load(file)
    write(tmp_path, **{edited: sources[edited].replace("1", "2")})
    with pytest.warns(RuntimeWarning, match=rf"{edited}\.py has changed since it was imported") as warned:
        tellask.load(file)
    assert [each.filename for each in warned] == [__file__]


@pytest.mark.filterwarnings("error")
def test_an_edit_to_a_module_of_the_host_warns_until_it_is_reloaded(on_path):
    write(on_path, hosted="def run(ctx, input): return 1")
    agents = {"agents": {"main": {"kind": "function", "run": "hosted:run"}}}
    tellask.load(agents)
    write(on_path, hosted="def run(ctx, input): return 22")
    with pytest.warns(RuntimeWarning, match=r"hosted\.py has changed"):
        tellask.load(agents)
    importlib.reload(sys.modules["hosted"])
    assert tellask.load(agents).agents["main"].run(None, None) == 22
