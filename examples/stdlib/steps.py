"""The agents and reducers of the survey."""

import ast
import os
import sysconfig
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import tellask

TOP = 5
NOT_SOURCE = {"site-packages", "dist-packages", "node_modules", "__pycache__"}
STDLIB_TESTS = {"test", "tests", "idle_test"}

Function = ast.FunctionDef | ast.AsyncFunctionDef
Fork = ast.If | ast.IfExp | ast.For | ast.AsyncFor | ast.While | ast.ExceptHandler | ast.match_case
Ranking = list[tuple[int, str]]

# Warning filters belong to the whole process, and the parser of some Python releases is not safe across threads.
_parser = threading.Lock()


def list_files(ctx: tellask.Context, folder: str | None) -> list[str]:
    root = Path(folder or sysconfig.get_path("stdlib")).resolve()
    if not root.is_dir():
        raise tellask.TellaskError(f"{folder} is not a folder")
    skipped = NOT_SOURCE if folder else NOT_SOURCE | STDLIB_TESTS
    found = []
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in skipped and not name.startswith(".")]
        found += [Path(parent, name).relative_to(root).as_posix() for name in names if name.endswith(".py")]
    ctx.set("root", str(root))
    return sorted(found)


def analyse(ctx: tellask.Context, name: str) -> None:
    try:
        source = Path(ctx.state["root"], name).read_bytes()
        with _parser, warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source, name)))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        ctx.set("unreadable", f"{name}: {error}")
        return
    lines = len(source.splitlines())
    functions = [node for node in nodes if isinstance(node, Function)]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    public = [node for node in functions + classes if not node.name.startswith("_")]
    totals = {"files": 1, "lines": lines, "functions": len(functions), "classes": len(classes), "public": len(public)}
    ctx.set("totals", totals | {"documented": sum(bool(ast.get_docstring(node)) for node in public)})
    ctx.set("imports", dict.fromkeys(sorted(set(imported(nodes))), 1))
    ctx.set("largest", [(lines, name)])
    ctx.set("complex", highest([(complexity(node), f"{name}:{node.lineno} {node.name}") for node in functions]))


def report(ctx: tellask.Context, _: None) -> str:
    state = ctx.state
    totals, unreadable = Counter(state["totals"]), state["unreadable"]
    lines = [
        f"{state['root']}",
        f"{totals['files']:,} files, {totals['lines']:,} lines, "
        f"{totals['functions']:,} functions, {totals['classes']:,} classes",
    ]
    if totals["public"]:
        lines.append(f"{totals['documented'] / totals['public']:.0%} of public functions and classes have a docstring")
    rankings = {
        "Largest files, in lines": state["largest"],
        "Most complex functions, in paths through them": state["complex"],
        "Most imported modules, in files": highest([(count, name) for name, count in state["imports"].items()]),
    }
    for title, ranking in rankings.items():
        lines += ["", title, *(f"{score:>8,}  {name}" for score, name in ranking)] if ranking else []
    if unreadable:
        lines += ["", f"Files that could not be parsed: {len(unreadable):,}"]
        lines += [f"  {reason}" for reason in unreadable[:TOP]] + ["  ..."] * (len(unreadable) > TOP)
    return "\n".join(lines)


def add_counts(old: dict[str, int], new: dict[str, int]) -> dict[str, int]:
    return old | {key: old.get(key, 0) + count for key, count in new.items()}


def keep_highest(old: Ranking, new: Ranking) -> Ranking:
    return highest(old + new)


def highest(ranking: Ranking) -> Ranking:
    return sorted(ranking, key=lambda entry: (-entry[0], entry[1]))[:TOP]


def complexity(function: Function) -> int:
    """McCabe's measure: one, plus one for each place where control can fork. A nested function counts by itself."""
    paths, pending = 1, list[ast.AST](function.body)
    while pending:
        node = pending.pop()
        if isinstance(node, Function):
            continue
        if isinstance(node, ast.BoolOp):
            paths += len(node.values) - 1
        elif isinstance(node, ast.comprehension):
            paths += 1 + len(node.ifs)
        elif isinstance(node, Fork):
            paths += 1
        pending += ast.iter_child_nodes(node)
    return paths


def imported(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
