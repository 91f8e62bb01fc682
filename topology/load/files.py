"""The entry point of loading: picks a parser by the file's suffix, and builds the topology."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import Problem, TopologyError, UnreadableFile
from ..topology import Topology, from_document
from .imports import warn_of_edits
from .nodes import Node, Report
from .text import read_text

MAX_FILE_BYTES = 4 << 20


def load(source: str | os.PathLike[str] | Mapping[str, Any]) -> Topology:
    """Load a YAML, TOML or JSON file, or a mapping of the same form. This imports the modules that it names.

    In a mapping, functions and types may stand in for `module:name`. Raises `TopologyError`, with every mistake.
    """
    if isinstance(source, Mapping):
        warn_of_edits(None)
        return from_document(Node(source), Report(), None)
    if not isinstance(source, str | os.PathLike):
        Report().stop(None, f"expected the path of a file, or a mapping, not {Node(source).describe()}")
    file = os.fsdecode(source)
    if file in ("", "-") or "\n" in file:
        Report().stop(None, f"expected the path of a file, not {Node(file).describe()}")
    path, report = Path(file), Report(file)
    try:
        text = read_text(file, MAX_FILE_BYTES)
    except UnreadableFile as error:
        report.stop(None, str(error).removeprefix(f"{file}: "))
    document = _parse(text, path.suffix.lower(), report)
    if document.value in (None, {}):
        report.stop(None, "the file is empty; a topology needs at least 'agents'")
    if isinstance(document.value, dict):
        document.value.setdefault("name", Node(os.fsencode(path.stem).decode(errors="replace")))
    warn_of_edits(path.resolve().parent)
    return from_document(document, report, path.resolve().parent)


def _parse(text: str, suffix: str, report: Report) -> Node:
    if suffix in (".yaml", ".yml"):
        from .yaml_syntax import parse_yaml as parse
    elif suffix == ".toml":
        from .toml_json_syntax import parse_toml as parse
    elif suffix == ".json":
        from .toml_json_syntax import parse_json as parse
    else:
        report.stop(None, "the name of a topology file must end in .yaml, .yml, .toml or .json")
    try:
        return parse(text, report) if text.strip() else Node(None)
    except TopologyError as error:
        lines = text.split("\n")
        raise TopologyError(_add_pasting_hint(problem, lines) for problem in error.problems) from None


def _add_pasting_hint(problem: Problem, lines: list[str]) -> Problem:
    """Add a hint to a syntax error if its line has a leftover from pasting: a Markdown fence or a no-break space."""
    if problem.line is None or not problem.message.startswith("not valid"):
        return problem
    line = lines[problem.line - 1]
    if line.startswith("```") and "fence" not in problem.message:
        return problem._replace(message=f"{problem.message}; remove the Markdown fence")
    if "\N{NO-BREAK SPACE}" in line and "no-break" not in problem.message:
        return problem._replace(message=f"{problem.message}; this line has a no-break space (U+00A0)")
    return problem
