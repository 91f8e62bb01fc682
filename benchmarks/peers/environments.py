"""Where each system runs: a peer or the first release in an environment of its own, and some in a namespace too."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from work import FIRST_COMMIT, NAMES, OFFLINE, PEERS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HOME = (ROOT / ".bench").resolve()
NAMESPACE = ROOT / ".ci" / "offline"
FROM_NPM = {"restate": ["@restatedev/restate-server@1.8.1"]}
INSTALLED = ("first", *PEERS)


def command_of(system: str) -> list[Path | str]:
    """The command that starts the system's Python."""
    return [NAMESPACE, _python_of(system)] if system in OFFLINE else [_python_of(system)]


def lacks(peer: str) -> str | None:
    """Names what the peer needs and this machine does not have."""
    if peer == "first":
        found = shutil.which("git") and not _git("cat-file", "-e", FIRST_COMMIT, check=False).returncode
        return None if found else f"git, and a clone whose history has the commit {FIRST_COMMIT[:7]}"
    programs = (["node", "npm"] if peer in FROM_NPM else []) + (["unshare", "ip"] if peer in OFFLINE else [])
    if missing := [program for program in programs if not shutil.which(program)]:
        return " and ".join(missing)
    if peer in OFFLINE and (tried := subprocess.run([NAMESPACE, "true"], capture_output=True, text=True)).returncode:
        return f"a network namespace ({tried.stderr.strip()})"
    return None


def install(system: str) -> str:
    """Makes the system's environment unless it is up to date, and gives the versions that are asked for."""
    if system == "first":
        pins = f"commit {FIRST_COMMIT[:7]}"
    else:
        pins = "\n".join([*FROM_NPM.get(system, []), _requirements_of(system).read_text()])
    stamp = HOME / system / "installed.txt"
    wanted = f"{sys.version}\n{pins}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"installing {NAMES[system]}", file=sys.stderr)
        _uv("venv", "--clear", "--python", sys.executable, HOME / system)
        if system == "first":
            _install_first()
        else:
            _install_peer(system)
        stamp.write_text(wanted)
    return ", ".join(line for line in pins.splitlines() if line and not line.startswith("#"))


def _install_first() -> None:
    """With the dependencies of its own lock file."""
    source = HOME / "first" / "source"
    source.mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=_git("archive", FIRST_COMMIT).stdout, check=True)
    flags = ["--frozen", "--no-dev", "--no-editable", "--python", sys.executable, "--project", source]
    _uv("sync", *flags, UV_PROJECT_ENVIRONMENT=str(HOME / "first"))
    shutil.rmtree(source)


def _install_peer(peer: str) -> None:
    _uv("pip", "install", "--python", _python_of(peer), "-r", _requirements_of(peer))
    if packages := FROM_NPM.get(peer):
        # Restate's package depends on one whose install script reports the installation.
        flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
        subprocess.run(["npm", "install", *flags, "--prefix", HOME / peer, *packages], check=True, stdout=sys.stderr)


def _uv(*arguments: Path | str, **variables: str) -> None:
    subprocess.run([os.environ.get("UV", "uv"), "--quiet", *arguments], env=os.environ | variables, check=True)


def _git(*arguments: str, check: bool = True) -> subprocess.CompletedProcess:
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, check=check)


def _requirements_of(peer: str) -> Path:
    return HERE / "requirements" / f"{peer}.txt"


def _python_of(system: str) -> str:
    return str(HOME / system / "bin" / "python") if system in INSTALLED else sys.executable
