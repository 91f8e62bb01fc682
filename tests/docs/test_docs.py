"""The README and docs/ are true of the code: their samples run, their links lead somewhere, their lists are whole."""

import ast
import asyncio
import builtins
import inspect
import json
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
import tomllib
from contextlib import closing, suppress
from pathlib import Path
from typing import get_args
from urllib.request import ProxyHandler, build_opener

import click
import msgspec
import pytest
import yaml
from cli_support import project  # noqa: F401
from docs_pages import FENCE, PAGES, README, ROOT, TUTORIAL, blocks, read
from docs_prelude import USES, prelude
from support.provider import Provider

import tellask
import tellask.testing
from tellask.actors.log import events
from tellask.cli import main
from tellask.runtime.server.routes.sessions import OPERATIONS
from tellask.topology.specs import TopologySpec

SAMPLE_PAGES = [page for page in PAGES if page != TUTORIAL]
"""The tutorial's samples need each other and a shell, so test_tutorial.py runs them."""

ONLY_COMPILED = {
    "cluster=": "it needs a Ray cluster, which `make test-ray` has",
    "tellask.PerWorker(": "it needs a database, and a cluster to be of use",
    "from openai": "it needs a server, which the tests of the chat API have",
    "from langgraph": "LangGraph is not a dependency",
    "from langchain_core": "LangChain is not a dependency",
    "from pydantic_ai": "Pydantic AI is not a dependency",
}
"""By text that the sample holds."""
OWN_PROCESS = "trace.set_tracer_provider("
"""A process can do this only once."""


def each_page(pages):
    return pytest.mark.parametrize("page", sorted(set(pages)), ids=lambda page: page.name)


def write_files(page):
    """The files that a page shows or takes for granted, in the current folder."""
    shutil.copy(Path(__file__).with_name("docs_steps.py"), "steps.py")
    Path("src").mkdir()
    Path("src/a.py").write_text("1 / 0\n")
    for block in blocks("python", [page]) + blocks("yaml", [page]):
        if block.file:
            Path(block.file).write_text(block.text, encoding="utf-8")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def provider(no_developer_settings, monkeypatch):
    """Every provider's address is a mock on loopback."""
    with Provider("It is fine.") as provider:
        for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "OLLAMA_HOST"):
            monkeypatch.setenv(name, provider.url)
        yield provider


def test_every_fence_is_found_and_names_a_known_language():
    for page in PAGES:
        languages = [found[2] for found in FENCE.finditer(read(page))]
        assert read(page).count("```") == 2 * len(languages), page.name
        assert set(languages) <= {"python", "yaml", "sh", "console", "sql", "json", "js", "mermaid", ""}, page.name


@each_page(block.page for block in blocks("python", SAMPLE_PAGES))
def test_a_pages_python_runs_from_top_to_bottom(page, provider, system):
    write_files(page)
    names = {"__name__": "sample", **prelude(system)}
    for block in blocks("python", [page]):
        code = compile("\n" * (block.line - 1) + block.text, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if any(mark in block.text for mark in ONLY_COMPILED):
            continue
        if OWN_PROCESS in block.text:
            subprocess.run([sys.executable, "-c", block.text], check=True)
            continue
        if (awaitable := eval(code, names)) is not None:
            asyncio.run(awaitable)
        if result := names.pop("result", None):
            assert result.status == "completed", f"{block}: {result}"
    for name, use in USES.get(page.name, {}).items():
        use(system, names[name])
    assert not system.sessions("failed").get(30)


def test_each_exemption_is_needed():
    for mark in [*ONLY_COMPILED, OWN_PROCESS]:
        assert any(mark in block.text for block in blocks("python")), mark


def whole(text):
    """A fragment as a topology. It may be a graph's edges, some agents, or keys of the top level."""
    keys = set(yaml.safe_load(text) or ())
    if keys == {"edges"}:
        text, keys = "main:\n  kind: graph\n" + textwrap.indent(text, "  "), {"main"}
    if not keys <= set(TopologySpec.__struct_fields__):
        agents = yaml.safe_load(text)
        edges = [edge for agent in agents.values() for edge in agent.get("edges", ())]
        ends = [[edge["from"], edge["to"]] if isinstance(edge, dict) else edge.split(" -> ") for edge in edges]
        nodes = "".join(f"{node}: {{kind: llm}}\n" for node in {node for each in ends for node in each} - keys)
        # Agents that only lead to each other have no root of their own.
        return f"root: {next(iter(agents))}\nagents:\n" + textwrap.indent(text + nodes, "  ")
    return text if "agents" in keys else text + "agents: {main: {kind: llm}}\n"


@pytest.mark.parametrize("block", blocks("yaml", SAMPLE_PAGES), ids=str)
def test_yaml_loads(block):
    write_files(block.page)
    Path("sample.yaml").write_text(whole(block.text), encoding="utf-8")
    tellask.load("sample.yaml")


def test_the_readmes_program_is_among_those_that_the_type_checkers_see():
    (block,) = [block for block in blocks("python", [README]) if "run.events(" in block.text]
    program = block.text.removeprefix("import tellask\n\n")
    assert textwrap.indent(program, "    ") in read(ROOT / "tests/typed/events_loop.py")


def commands(pages=PAGES):
    """The arguments of each `tellask` line in an `sh` block."""
    lines = [line for block in blocks("sh", pages) for line in block.text.replace("\\\n", " ").splitlines()]
    found = [re.match(r"(?:\w+=\S+ +)*(?:\S*/)?tellask (.*?)(?: [|>&].*)?$", line.strip()) for line in lines]
    return [shlex.split(each[1], comments=True) for each in found if each]


@pytest.mark.parametrize("arguments", commands(), ids=" ".join)
def test_a_command_parses(arguments):
    name, *rest = arguments
    with suppress(click.exceptions.Exit):  # --help
        main.commands[name].make_context(name, rest)


def test_the_readmes_commands_work_in_turn(project, provider):  # noqa: F811
    write_files(README)
    for arguments in commands([README]):
        if arguments[0] == "serve":
            server = project.start(*arguments, "--port", "0", "--no-a2a")  # Its SDK takes a second to import.
            server.until("sessions)")
            address = re.search(r"http://\S+", server.heard)[0]
            with build_opener(ProxyHandler({})).open(f"{address}/sessions/s1", timeout=30) as answer:
                assert json.load(answer)["status"] == "completed"
            server.signal(signal.SIGTERM)
            ended = server.end()
        else:
            fewer = ["--seeds", "5"] if arguments[0] == "simulate" else []
            ended = project.call(*arguments, *fewer)
        assert ended.status == 0, (arguments, ended)
    assert len(provider.requests) == 1, "the file under review is asked about only once"


@each_page(ROOT / f"docs/{name}.md" for name in ("calls", "llm-agents", "topology-files"))
def test_the_commands_that_open_a_page_reach_the_model(page, project, provider):  # noqa: F811
    write_files(page)
    for arguments in commands([page]):
        ended = project.call(*arguments, typed="Hello\n")
        assert ended.status == 0, (arguments, ended)
    assert "It is fine." in ended.out


def test_the_recipe_for_a_batch_asks_once_for_each_row(project, provider):  # noqa: F811
    recipes = ROOT / "docs/recipes.md"
    write_files(recipes)
    Path("tickets.csv").write_text("id,text\n1,Charged twice\n2,No parcel\n")
    assert [project.call(*arguments).status for arguments in commands([recipes]) if "label.yaml" in arguments] == [0, 0]
    assert [json.loads(line)["output"] for line in read(Path("labels.jsonl")).splitlines()] == ["It is fine."] * 2
    assert len(provider.requests) == 2


def test_the_steps_of_an_upgrade_migrate_an_old_store_only_when_they_say_so(project):  # noqa: F811
    def store_format():
        with closing(sqlite3.connect("runs.db")) as connection:
            return connection.execute("PRAGMA user_version").fetchone()[0]

    shutil.copy(ROOT / "tests/contract/golden/format1.db", "runs.db")
    Path("shop.yaml").write_text("{name: other, agents: {main: {kind: llm}}}")  # tests/contract replays the real one.
    steps = commands([ROOT / "docs/upgrading.md"])
    assert [(arguments[0], project.call(*arguments).status, store_format()) for arguments in steps] == [
        ("check", 0, 1),
        ("replay", 0, 1),
        ("migrate", 0, 2),
        ("log", 0, 2),
    ]


def test_each_make_target_and_extra_exists():
    targets = re.findall(r"^([\w-]+):", read(ROOT / "Makefile"), re.MULTILINE)
    extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    for page in PAGES:
        assert set(re.findall(r"(?:^|`)make ([\w-]+)(?: *[`#]| +[A-Z]+=|$)", read(page), re.MULTILINE)) <= set(targets)
        for named in re.findall(r"'\.\[(.*?)\]'", read(page)):
            assert set(named.split(",")) <= set(extras), page.name
    assert [extra for extra in extras if f"`{extra}`" not in read(README)] == []


def prose(page):
    return FENCE.sub("", read(page))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{before}" if (before := slugs[:n].count(slug)) else slug for n, slug in enumerate(slugs)}


@each_page(PAGES)
def test_links_lead_somewhere(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} - set(links(README)) == set()


def test_the_page_of_events_has_every_kind_and_exactly_its_fields():
    def fields(kind):
        return {field.encode_name for field in msgspec.structs.fields(kind)}

    page, common = read(ROOT / "docs/events.md"), fields(events.Event)
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", page, re.MULTILINE)
    assert {kind: set(re.findall(r"`(\w+)`", cell)) for kind, cell in rows} == {
        kind.__struct_config__.tag: fields(kind) - common
        for kind in (*get_args(events.Logged), events.Token, events.ReasoningToken)
    }
    assert all(f"`{name}`" in page.partition("|")[0] for name in common)


def test_the_page_of_the_api_has_every_public_name():
    named = set(re.findall(r"`(\w+)[`(]", prose(ROOT / "docs/python.md")))
    methods = [name for kind in (tellask.System, tellask.Run) for name in vars(kind) if not name.startswith("_")]
    assert {*tellask.__all__, *tellask.testing.__all__, *methods} - named == set()
    assert {name for name in named if name[0].isupper()} <= {*tellask.__all__, *tellask.testing.__all__, *dir(builtins)}


def test_the_page_of_the_api_has_the_systems_arguments():
    shown = re.search(r"^`System\((.*)\)`$", read(ROOT / "docs/python.md"), re.MULTILINE)[1]
    taken = [name for name in inspect.signature(tellask.System).parameters if not name.startswith("_")]
    assert re.findall(r"(\w+)=", shown) == taken


def test_the_page_on_serving_has_every_route():
    rows = re.findall(r"^\| `(\w+) (/\S*)`(?:, `(/\w+)`)?", read(ROOT / "docs/serving.md"), re.MULTILINE)
    routes = {(method, path) for method, path, _ in rows}
    routes |= {(method, path.rpartition("/")[0] + other) for method, path, other in rows if other}
    assert {(each.method, each.path.replace("{session}", "ID")) for each in OPERATIONS} - routes == set()
