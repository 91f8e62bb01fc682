"""Checks tellask as its users get it: from a wheel and from a git URL, each in a new environment of its own.

Usage: check_package.py UV. Both are made from the last commit, so that no leftover of an earlier build gets in.
"""

import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOT_SOURCE = (".ci/", "benchmarks/", "docs/", "examples/", "tests/")

INSTALLED = """
import importlib.metadata, json, sys
print(json.dumps({"files": [str(file) for file in importlib.metadata.files("tellask")], "path": sys.path}))
"""


def output(*command: str | Path, cwd: Path) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"packaging: {fault}")


def check_files(what: str, names: list[str]) -> None:
    """Every source file and py.typed, all under `tellask/`, and nothing else."""
    tracked = output("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT).splitlines()
    modules = [name for name in tracked if ("/" in name or name.endswith(".py")) and not name.startswith(NOT_SOURCE)]
    wanted = {f"tellask/{name}" for name in [*modules, "py.typed"]}
    held = {name for name in names if ".dist-info/" not in name and not name.endswith((".pyc", "/bin/tellask"))}
    require(not wanted - held, f"{what} lacks {sorted(wanted - held)}; does pyproject.toml list every subpackage?")
    require(not held - wanted, f"{what} should not hold {sorted(held - wanted)}")


def check_install(uv: str, requirement: str, home: Path) -> None:
    home.mkdir()
    python, tellask = home / "venv/bin/python", home / "venv/bin/tellask"
    output(uv, "venv", "--quiet", "--python", sys.executable, "venv", cwd=home)
    output(uv, "pip", "install", "--quiet", "--python", python, requirement, cwd=home)
    installed = json.loads(output(python, "-c", INSTALLED, cwd=home))
    check_files(requirement, installed["files"])
    require(not any(entry.startswith(str(ROOT)) for entry in installed["path"]), "the checkout is on the import path")
    require(output(tellask, "--version", cwd=home).startswith("tellask "), "--version gives no version")
    result = json.loads(output(tellask, "run", ROOT / "examples/stdlib/topology.yaml", "--json", cwd=home))
    require(result["state"]["totals"]["files"] > 100, f"the demo found too little: {result['output']}")
    print(f"packaging: {requirement} runs the demo, and adds only `tellask` to the import path", flush=True)


def main(uv: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        output("git", "clone", "--quiet", ROOT, "source", cwd=scratch)
        # By default the wheel is built from the source distribution, which is then checked too.
        output(uv, "build", "--quiet", "--python", sys.executable, "--out-dir", "dist", "source", cwd=scratch)
        (wheel,) = scratch.glob("dist/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            check_files(wheel.name, archive.namelist())
        check_install(uv, str(wheel), scratch / "from-wheel")
        check_install(uv, f"git+{ROOT.as_uri()}", scratch / "from-git")


if __name__ == "__main__":
    main(*sys.argv[1:])
